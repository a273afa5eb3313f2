"""`leansvm classify`: its summary, and finished work that survives whatever stops a run."""

import resource
import signal
import socket
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from rasterio import MemoryFile

from leansvm import InputError, classify_raster, classify_table
from leansvm.output.checkpoints import CheckpointStore
from leansvm.storage.files import read_bytes
from leansvm.storage.filesystem import get_filesystem
from leansvm.storage.paths import Location
from tests import world
from tests.buckets import list_all_files
from tests.processes import start_leansvm, wait_until
from tests.world import read_raster, write_raster

VALUES, TRUTH = world.make_pixels()
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}
CLASSIFY = "classify model.json --image scene.tif -o map.tif --json"
CLASSIFY_IN_CHUNKS = f"{CLASSIFY} --chunk-size 16"
CHUNK_COUNT = 48


def list_checkpoints(directory=None):
    return [name for name in list_all_files(directory or Location.parse(".")) if "/chunk-" in name]


def start_blocked_job(gate, command, checkpoint_count=10):
    """Start `command`, and return its process once it has saved `checkpoint_count` chunks."""
    gate.close_after(checkpoint_count)
    process = start_leansvm(command)
    gate.wait_until_blocked()
    wait_until(lambda: len(list(Path(".leansvm").glob("*/*/chunk-*"))) == checkpoint_count)
    return process


def test_summary_tells_empty_input_from_masked_input(cli, model):
    write_raster("scene.tif", np.zeros_like(VALUES), nodata=0)
    assert "the input is empty" in cli(CLASSIFY).err
    write_raster("scene.tif", VALUES)
    write_raster("clouds.tif", np.ones_like(TRUTH))
    cloudy = cli(f"{CLASSIFY} --mask clouds.tif")
    assert "is cloud, or masked" in cloudy.err and cloudy.json["masked"] == TRUTH.size


def test_summary_suggests_max_missing_for_incomplete_pixels(cli, model):
    values = VALUES.copy()
    values[0, :10] = 0
    write_raster("scene.tif", values, nodata=0)
    strict, lenient = cli(CLASSIFY), cli(f"{CLASSIFY} --max-missing 0.25")
    assert "--max-missing" in strict.err and "--max-missing" not in lenient.err
    assert (strict.json["incomplete"], lenient.json["gaps"]) == (1_200, 1_200)


def test_array_input_error_suggests_predict(model):
    with pytest.raises(InputError, match=r"not a DataArray.*predict"):
        classify_raster(model, xarray.DataArray(VALUES), "map.tif")


def test_python_function_accepts_numpy_options_and_rejects_empty_list(model):
    write_raster("scene.tif", VALUES)
    classify_raster(model, "scene.tif", "map.tif", min_patch=np.int64(4), scale=np.ones(4))
    assert np.array_equal(read_raster("map.tif"), TRUTH)
    with pytest.raises(InputError, match="at least one path"):
        classify_raster(model, [], "map.tif")


def test_foreign_file_requires_overwrite_and_input_is_never_replaced(cli, model):
    write_raster("scene.tif", VALUES)
    Path("map.tif").write_text("mine")
    Path("link.tif").symlink_to("scene.tif")
    command = "classify model.json --image scene.tif -o"
    cli(f"{command} map.tif").assert_refused("--overwrite")
    assert Path("map.tif").read_text() == "mine"
    assert cli(f"{command} map.tif --overwrite").status == cli(f"{command} map.tif").status == 0
    for name in ("scene.tif", "link.tif"):
        cli(f"{command} {name} --overwrite").assert_refused("is an input")


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_remote_inputs_are_not_cached_between_calls(model, server, monkeypatch, scheme):
    frame = world.make_frame().set_axis([*model.feature_names, "label"], axis=1)
    frame.to_parquet("t.parquet")
    frame.to_csv("t.csv", index=False)
    loopback = {"S3_ENDPOINT": server.host, "HTTPS": "NO", "VIRTUAL_HOSTING": "FALSE"}
    anonymous = {"NO_SIGN_REQUEST": "YES", "EC2_METADATA_DISABLED": "true"}
    for name, value in (loopback | anonymous).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    base = server.url if scheme == "http" else "s3://bucket"
    for step in (1, -1):
        write_raster("s.tif", VALUES[:, ::step])
        classify_raster(model, f"{base}/s.tif", "map.tif")
        assert np.array_equal(read_raster("map.tif"), TRUTH[::step])
    for name in ("t.parquet", "t.csv"):
        server.fail_next_reads(1)
        classify_table(model, f"{base}/{name}", "out.csv", scale=8)
        assert world.NAMES[pd.read_csv("out.csv").predicted].tolist() == frame.label.tolist()
    with pytest.raises(InputError, match=r"gone\.tif"):
        classify_raster(model, f"{base}/gone.tif", "map.tif")


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_stopped_run_keeps_old_map_and_resumes(cli, model, gate, stop_signal):
    write_raster("scene.tif", VALUES, **TILED)
    assert cli(f"{CLASSIFY} --aoi 500000,4999900,500100,5000000").status == 0
    old_map = Path("map.tif").read_bytes()
    job = start_blocked_job(gate, CLASSIFY_IN_CHUNKS)
    cli(CLASSIFY_IN_CHUNKS).assert_refused("another run", status=1)
    job.send_signal(stop_signal)
    assert "Traceback" not in job.communicate(timeout=60)[1]
    assert Path("map.tif").read_bytes() == old_map
    damaged = Path(list_checkpoints()[0])
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    expected = {"total": CHUNK_COUNT, "computed": CHUNK_COUNT - 10 + 1}
    assert cli(CLASSIFY_IN_CHUNKS).json["chunks"] == expected
    assert np.array_equal(read_raster("map.tif"), TRUTH)
    assert [path.name for path in Path(".leansvm").iterdir()] == ["map.tif.json"]


def test_checkpoints_are_not_reused_for_changed_input(cli, model, gate):
    write_raster("scene.tif", VALUES, **TILED)
    job = start_blocked_job(gate, CLASSIFY_IN_CHUNKS)
    job.kill()
    job.communicate()
    write_raster("scene.tif", VALUES[:, ::-1], **TILED)
    assert cli(CLASSIFY_IN_CHUNKS).json["chunks"]["computed"] == CHUNK_COUNT
    assert np.array_equal(read_raster("map.tif"), TRUTH[::-1])


def test_input_that_changes_during_run_gives_no_map(model, gate):
    write_raster("scene.tif", VALUES, **TILED)
    job = start_blocked_job(gate, CLASSIFY_IN_CHUNKS)
    Path(write_raster("new.tif", VALUES[:, ::-1], **TILED)).replace("scene.tif")
    gate.open()
    assert "changed while it was read" in job.communicate(timeout=60)[1]
    assert job.returncode == 2 and not Path("map.tif").exists() and not list_checkpoints()


def test_killed_table_run_resumes(cli, gate):
    frame = world.make_frame(2_000)
    frame.to_csv("t.csv", index=False)
    train = f"train --table t.csv --max-samples 300 -o m.json {world.QUICK_TRAINING_FLAGS}"
    assert cli(train).status == 0
    command = "classify m.json --table t.csv -o out.csv --chunk-rows 50 --json"
    job = start_blocked_job(gate, command)
    job.kill()
    job.communicate()
    chunks = cli(command).json["chunks"]
    assert chunks["computed"] == chunks["total"] - 10
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), frame.assign(predicted=frame.label))


def test_full_disk_keeps_previous_map(cli, model):
    write_raster("scene.tif", VALUES, **TILED)
    assert cli(CLASSIFY).status == 0
    old_map = Path("map.tif").read_bytes()
    limit = len(old_map) // 2
    job = start_leansvm(
        CLASSIFY_IN_CHUNKS,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    stderr = job.communicate(timeout=120)[1]
    assert job.returncode == 1 and "earlier output is intact" in stderr
    assert "Traceback" not in stderr and Path("map.tif").read_bytes() == old_map


def test_sigterm_stops_run_that_waits_on_silent_server(model):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = "http://{}:{}/s.tif".format(*server.getsockname())
        job = start_leansvm(f"classify model.json --image {url} -o map.tif")
        with server.accept()[0]:
            job.terminate()
            stderr = job.communicate(timeout=30)[1]  # by itself, the read would wait for minutes
    assert job.returncode == 1 and stderr.count("run again to resume.") == 1


class Killed(BaseException):
    pass


def kill_after_writes(patch, filesystem_type, write_count):
    """Allow `write_count` changes to storage and no later one, not even those of cleanup."""
    numbers = count()

    def wrap_write(write):
        def write_unless_killed(*arguments, **options):
            if next(numbers) >= write_count:
                raise Killed
            return write(*arguments, **options)

        return write_unless_killed

    for name in ("put", "put_if", "delete"):
        patch.setattr(filesystem_type, name, wrap_write(getattr(filesystem_type, name)))


def read_remote_map(location):
    with MemoryFile(read_bytes(location)) as memory, memory.open() as dataset:
        return dataset.read(1)


def test_run_resumes_after_kill_at_any_write_to_bucket(model, gs, monkeypatch):
    write_raster("old.tif", VALUES[:, ::-1])
    write_raster("new.tif", VALUES)
    options, filesystem = {"chunk_size": 64, "confidence": True}, get_filesystem(gs)
    for write_count in count():
        directory = gs / str(write_count)
        target = directory / "map.tif"
        classify_raster(model, "old.tif", target.text)
        with monkeypatch.context() as patch:
            kill_after_writes(patch, type(filesystem), write_count)
            try:
                classify_raster(model, "new.tif", target.text, **options)
                break
            except Killed:
                pass
        filesystem.delete(directory / ".leansvm/map.tif.lock")  # its process did not really die
        assert read_remote_map(target).tolist() in (TRUTH.tolist(), TRUTH[::-1].tolist())
        saved_count = len(list_checkpoints(directory))
        result = classify_raster(model, "new.tif", target.text, **options)
        assert result.chunks.computed == 4 - saved_count
        assert np.array_equal(read_remote_map(target), TRUTH)
        state_files = [name for name in list_all_files(directory) if "/" in name]
        assert state_files == [".leansvm/map.tif.json"]
    assert write_count > 15


def test_checkpoints_survive_missing_mount_and_rejected_run(model, monkeypatch):
    Path("mount").mkdir()
    write_raster("mount/scene.tif", VALUES, **TILED)
    save, numbers = CheckpointStore.save, count(1)

    def unmount_and_save(*arguments):
        if next(numbers) == 10:
            Path("mount").rename("away")
        return save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"scene\.tif"):
        patch.setattr(CheckpointStore, "save", unmount_and_save)
        classify_raster(model, "mount/scene.tif", "map.tif", chunk_size=16)
    saved_count = len(list_checkpoints())
    assert saved_count >= 10
    with pytest.raises(InputError, match="does not exist"):
        classify_raster(model, "mount/scene.tif", "map.tif", chunk_size=16)
    Path("away").rename("mount")
    with pytest.raises(InputError, match="allow"):
        classify_raster(model, "mount/scene.tif", "map.tif", chunk_size=16, scale=1_000)
    result = classify_raster(model, "mount/scene.tif", "map.tif", chunk_size=16)
    assert result.chunks.computed == CHUNK_COUNT - saved_count
    assert np.array_equal(read_raster("map.tif"), TRUTH)


def test_rejected_first_run_leaves_no_files(model):
    write_raster("scene.tif", VALUES, **TILED)
    with pytest.raises(InputError, match="allow"):
        classify_raster(model, "scene.tif", "out/deep/map.tif", chunk_size=16, scale=1_000)
    assert not Path("out").exists()
