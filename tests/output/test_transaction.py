"""The guarantees of an output, on a disk and in buckets."""

from pathlib import Path

import numpy as np
import pytest

from leansvm import InputError, LeanSVMError
from leansvm.errors import WriteError
from leansvm.output.checkpoints import CheckpointStore, ChunkResult
from leansvm.output.manifest import Output, is_up_to_date
from leansvm.output.transaction import open_output
from leansvm.output.writers import create_writer
from leansvm.storage.files import exists, read_bytes, resolve_input, write_bytes
from leansvm.storage.filesystem import get_filesystem
from leansvm.storage.paths import Location
from tests.buckets import list_all_files, list_unfinished_uploads


@pytest.fixture
def output(output_directory):
    return Output.parse(output_directory / "map.tif")


def write_output(output, contents, fingerprint="job", **options):
    is_directory = output.location not in contents
    targets = [output.location] if is_directory else list(contents)
    with open_output(output, targets, is_directory=is_directory, **options) as transaction:
        transaction.write(fingerprint, contents)


def save_blobs(output, *blobs):
    """Save each of `blobs` as a checkpoint, and return their byte ranges."""
    store = CheckpointStore(output.checkpoint_directory, "job")
    store.open()
    results = (ChunkResult({"blob": blob}) for blob in blobs)
    return [store.save(f"c-{index}", result).ranges["blob"] for index, result in enumerate(results)]


def test_slices_are_written_in_any_order(output, output_directory):
    blobs = [np.random.default_rng(size).bytes(size) for size in (5_000_000, 0, 4_000_000)]
    first, empty, second = save_blobs(output, *blobs)
    with open_output(output, [output.location]) as transaction:
        tasks = transaction.stage({output.location: [b"head", second, empty, first, b"foot"]})
        results = [task() for task in reversed(tasks)]
        assert not exists(output.location)
        transaction.commit("job", reversed(results))
    assert read_bytes(output.location) == b"head" + blobs[2] + blobs[0] + b"foot"
    assert is_up_to_date(output, "job", [output.location])
    assert not is_up_to_date(output, "another job", [output.location])
    assert list_all_files(output_directory) == [".leansvm/map.tif.json", "map.tif"]


def test_failed_assembly_keeps_old_files_and_checkpoints(output):
    files = [output.get_companion(".png"), output.location]
    write_output(output, dict.fromkeys(files, (b"old",)))
    (saved_range,) = save_blobs(output, b"new")
    lost_range = (saved_range[0] + "-lost", *saved_range[1:])
    with pytest.raises(LeanSVMError, match="earlier output is intact"):
        write_output(output, {files[0]: [saved_range], files[1]: [lost_range]}, "new")
    assert is_up_to_date(output, "job", files)
    store = CheckpointStore(output.checkpoint_directory, "job")
    assert store.load("c-0").ranges == {"blob": saved_range}


def test_failure_in_late_slice_keeps_old_file(output):
    write_output(output, {output.location: [b"old"]})
    large, small = save_blobs(output, bytes(20_000_000), b"end")
    with (
        pytest.raises(LeanSVMError, match="earlier output is intact"),
        open_output(output, [output.location]) as transaction,
    ):
        signing, *writing = transaction.stage({output.location: [large, small]})
        signature = signing()
        get_filesystem(output.location).delete(Location(small[0]))
        transaction.commit("new", [signature, *(task() for task in writing)])
    assert read_bytes(output.location) == b"old"


def test_next_run_aborts_upload_of_killed_run(s3):
    output = Output.parse(s3 / "map.tif")
    create_writer(output.location, save_blobs(output, b"new"), output.get_state_file("new"))
    assert len(list_unfinished_uploads(s3)) == 1
    write_output(output, {output.location: [b"again"]})
    assert not list_unfinished_uploads(s3)


def test_run_that_lost_its_lock_commits_nothing(output, output_directory):
    with (
        pytest.raises(LeanSVMError, match="took over"),
        open_output(output, [output.location]) as transaction,
    ):
        get_filesystem(output_directory).delete(transaction.lock.file)
        transaction.write("job", {output.location: [b"late"]})
    assert not exists(output.location) and not exists(output.get_state_file("json"))


def test_foreign_file_and_input_are_not_replaced(output, output_directory):
    contents = {output.location: [b"map"]}
    with (
        pytest.raises(InputError, match="--overwrite"),
        open_output(output, [output.location]) as transaction,
    ):
        write_bytes(output.location, b"saved during the run")
        transaction.write("job", contents)
    with pytest.raises(InputError, match="--overwrite"):
        write_output(output, contents)
    for source, reason in ((output.location, "is an input"), (output_directory, "inside an input")):
        with pytest.raises(InputError, match=reason):
            write_output(output, contents, overwrite=True, protected=[source])
    assert read_bytes(output.location) == b"saved during the run"
    write_output(output, contents, overwrite=True)
    assert read_bytes(output.location) == b"map"


@pytest.mark.parametrize("name", ["band.tif", "band.tif.msk", "inner.vrt"])
def test_sources_and_sidecars_of_input_are_not_replaced(name):
    vrt = '<VRTDataset><SourceFilename relativeToVRT="1">{}</SourceFilename></VRTDataset>'
    Path("outer.vrt").write_text(vrt.format("inner.vrt"))
    Path("inner.vrt").write_text(vrt.format("band.tif"))
    Path("band.tif").touch()
    Path("band.tif.msk").touch()
    protected = resolve_input([Location.parse("outer.vrt")]).list_plain_locations()
    output = Output.parse(name)
    with pytest.raises(InputError, match="is an input"):
        write_output(output, {output.location: [b"map"]}, protected=protected, overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_earlier_layer_that_is_now_input_is_not_deleted(output, overwrite):
    mask = output.get_companion(".novelty.tif")
    write_output(output, {output.location: [b"old"], mask: [b"clouds"]})
    with pytest.raises(InputError, match=r"novelty\.tif is an input"):
        write_output(output, {output.location: [b"new"]}, overwrite=overwrite, protected=[mask])
    assert read_bytes(mask) == b"clouds"


def test_trailing_slash_names_same_directory(output_directory):
    for fingerprint, slash in zip("abc", ["/", "/", ""], strict=True):
        output = Output.parse((output_directory / "table").text + slash)
        write_output(output, {output.location / "part-0.csv": [b"rows"]}, fingerprint)
        assert is_up_to_date(output, fingerprint, [output.location])


def test_file_with_trailing_slash_is_refused(output_directory):
    output = Output.parse(f"{(output_directory / 'models').text}/")
    with pytest.raises(InputError, match="names a directory"):
        write_output(output, {output.location: [b"model"]})
    assert not exists(output.location)


def test_sidecars_are_deleted_with_their_raster(output, output_directory):
    layers = [output.get_companion(suffix) for suffix in (".confidence.tif", ".novelty.tif")]
    write_output(output, {file: [b"old"] for file in (output.location, *layers)})
    for file in (output.location, *layers):
        for suffix in (".aux.xml", ".ovr"):
            write_bytes(file.with_name(file.name + suffix), b"of the old pixels")
    write_output(output, {output.location: [b"new"], layers[0]: [b"new"]})
    expected = [".leansvm/map.tif.json", "map.confidence.tif", "map.tif"]
    assert list_all_files(output_directory) == expected


def test_directory_of_parts_is_replaced_whole_unless_it_has_other_files(output_directory):
    output = Output.parse(directory := output_directory / "table")
    for part_count in (3, 2):
        ranges = save_blobs(output, *(bytes([part_count, index]) for index in range(part_count)))
        parts = {directory / f"part-{index}.csv": [item] for index, item in enumerate(ranges)}
        write_output(output, parts)
    assert list_all_files(directory) == ["_SUCCESS", "part-0.csv", "part-1.csv"]
    assert read_bytes(directory / "part-1.csv") == b"\2\1"
    assert is_up_to_date(output, "job", [directory])
    get_filesystem(directory).delete(directory / "part-1.csv")
    assert not is_up_to_date(output, "job", [directory])
    write_bytes(directory / "notes.txt", b"mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        write_output(output, {directory / "part-0.csv": [b""]}, overwrite=True)


def test_interrupt_during_directory_swap_restores_old_directory(monkeypatch):
    output, replace = Output.parse("table"), Path.replace
    part = output.location / "part-0.csv"
    write_output(output, {part: [b"old"]})

    def interrupt_second_rename(source, target):
        if source.name == "parts":
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_second_rename)
    with pytest.raises(KeyboardInterrupt):
        write_output(output, {part: [b"new"]})
    assert read_bytes(part) == b"old"


def test_unreadable_checkpoint_is_not_reported_as_bad_input():
    store = CheckpointStore(Location.parse("checkpoints"), "job")
    store.open()
    Path("checkpoints/job/chunk-0").symlink_to("chunk-0")
    with pytest.raises(WriteError, match="chunk-0"):
        store.load("chunk-0")


def test_edit_in_middle_of_file_is_protected_but_touch_is_not():
    output, data = Output.parse("table.csv"), b"3,forest\n" * 1_000_000
    write_output(output, {output.location: [data]})
    Path("table.csv").write_bytes(data)
    write_output(output, {output.location: [data]})
    Path("table.csv").write_bytes(data[:8_640_000] + b"4" + data[8_640_001:])
    with pytest.raises(InputError, match="not as leansvm wrote it"):
        write_output(output, {output.location: [data]})
