"""`leansvm run`: what it does again, what it skips, and what it refuses to replace."""

import json
import os
import shutil
import subprocess
import sys
from hashlib import blake2b
from pathlib import Path
from zipfile import ZipFile

import msgspec
import numpy as np
import pandas as pd
import pytest

from tests import world
from tests.processes import FileServer, start_leansvm
from tests.storage.servers import MockServer, Response, serve_bytes
from tests.world import read_raster, write_raster

JOB = """
train: {image: ../scene.tif, labels: ../labels.gpkg, C: 1e1, gamma: 0.25, report: false}
classify: {inputs: in/*, output: "out/{name}.tif"}
"""
VALUES, TRUTH = world.make_pixels()
RUN = "run job[1]/job.yaml --json"


@pytest.fixture
def job():
    world.write_training_data()
    Path("job[1]/in").mkdir(parents=True)
    Path("job[1]/job.yaml").write_text(JOB)
    for name in "ab":
        write_raster(f"job[1]/in/{name}.tif", VALUES)
    return Path("job[1]")


def summarize_work(summary):
    return bool(summary["trained"]), sorted(
        Path(result["input"]).name for result in summary["classified"]
    )


def test_only_changed_inputs_are_recomputed(cli, job):
    assert summarize_work(cli(RUN).json) == (True, ["a.tif", "b.tif"])
    assert summarize_work(cli(RUN).json) == (False, [])
    write_raster(job / "in/b.tif", VALUES[:, ::-1])
    write_raster(job / "in/c.tif", VALUES)
    assert summarize_work(cli(RUN).json) == (False, ["b.tif", "c.tif"])
    assert np.array_equal(read_raster(job / "out/b.tif"), TRUTH[::-1])
    (job / "out/a.tif").unlink()
    assert summarize_work(cli(RUN).json) == (False, ["a.tif"])
    os.utime("labels.gpkg")
    assert summarize_work(cli(RUN).json) == (True, [])  # the same model again, so the maps stand
    all_inputs = ["a.tif", "b.tif", "c.tif"]
    assert summarize_work(cli(f"{RUN} --set classify.confidence=true").json) == (False, all_inputs)
    assert summarize_work(cli(f"{RUN} --set train.C=1").json) == (True, all_inputs)
    assert not list(job.glob("out/*confidence*"))


def test_commands_import_no_unused_library(cli, job):
    def list_imported_modules(command):
        arguments = [sys.executable, "-X", "importtime", "-m", "leansvm", *command.split()]
        lines = subprocess.run(arguments, check=True, capture_output=True, text=True).stderr
        return {line.rpartition("|")[2].strip() for line in lines.splitlines()}

    assert cli(RUN).status == 0
    assert not {"distributed", "numba", "rasterio"} & list_imported_modules(RUN)
    assert not {"sklearn", "matplotlib", "pandas"} & list_imported_modules(
        f"classify {job}/out/model.json --image scene.tif -o map.tif"
    )


def test_truncated_scene_fails_alone_and_is_retried(cli, job):
    whole = (job / "in/a.tif").read_bytes()
    (job / "in/a.tif").write_bytes(whole[:30_000])
    cli(RUN).assert_refused("a.tif", "still being copied")
    assert [path.name for path in job.glob("out/*.tif")] == ["b.tif"]
    (job / "in/a.tif").write_bytes(whole)
    assert summarize_work(cli(RUN).json) == (False, ["a.tif"])


def test_directories_tables_masks_and_outputs_beside_inputs(cli, job):
    (job / "in/stack.v2").mkdir()
    for number, band in enumerate(VALUES, 9):
        write_raster(job / f"in/stack.v2/part{number}.tif", band)
    pd.DataFrame(VALUES[:, 0].T, columns=[f"band {n}" for n in range(1, 5)]).to_csv(
        job / "in/t.csv"
    )
    beside = f"{RUN} --set classify.output=in/{{name}}_map.tif"
    assert summarize_work(cli(beside).json)[1] == ["a.tif", "b.tif", "stack.v2", "t.csv"]
    (job / "in/b.tif").unlink()
    assert summarize_work(cli(beside).json)[1] == []
    assert np.array_equal(read_raster(job / "in/stack.v2_map.tif"), TRUTH)
    assert pd.read_csv(job / "in/t_map.csv").predicted.tolist() == world.NAMES[TRUTH[0]].tolist()
    write_raster(job / "a.clouds.tif", (TRUTH == 1).astype("uint8"))
    assert (
        cli(f"{RUN} --set classify.inputs=in/a.tif --set classify.mask={{name}}.clouds.tif").status
        == 0
    )
    assert np.array_equal(read_raster(job / "out/a.tif"), TRUTH * (TRUTH > 1))


def test_inputs_with_same_output_are_refused(cli, job):
    write_raster(job / "in/a.tiff", VALUES)
    cli(RUN).assert_refused("a.tif", "a.tiff", "{folder}")
    assert not (job / "out").exists()


def test_output_colliding_with_input_or_companion_is_refused(cli, job):
    write_raster(job / "in/a_map.tif", VALUES)
    (job / "link").symlink_to("in")
    cli(f"{RUN} --overwrite --set classify.output=link/{{name}}_map.tif").assert_refused(
        "also the input"
    )
    write_raster(job / "in/a.novelty.tif", VALUES)
    cli(f"{RUN} --overwrite --set classify.novelty=true").assert_refused(
        "a.novelty.tif", "also an output"
    )


def test_bad_pattern_is_refused_and_non_utf8_name_fails_alone(cli, job):
    cli(f"{RUN} --set classify.inputs=typo/*.tif").assert_refused("typo does not exist")
    cli(f"{RUN} --set classify.output=out/{{stem}}.tif").assert_refused("not {stem}")
    (job / "in/a.tif").rename(job / os.fsdecode(b"in/caf\xe9.tif"))
    cli(RUN).assert_refused("not UTF-8")
    assert (job / "out/b.tif").exists()


def test_overlapping_run_does_nothing_and_crash_leaves_no_lock(cli, job, gate):
    gate.close_after(0)
    first = start_leansvm(RUN)
    gate.wait_until_blocked()
    idle = {"trained": None, "classified": [], "skipped": [], "failed": []}
    assert cli(RUN, "--threads", 1).json == {"busy": True} | idle
    first.kill()
    first.communicate()
    assert summarize_work(cli(RUN).json) == (False, ["a.tif", "b.tif"])


def write_job(inputs, output="out/{name}.tif"):
    Path("job.yaml").write_text(
        f"model: model.json\nclassify: {{inputs: '{inputs}', output: '{output}'}}"
    )
    return "run job.yaml --json"


@pytest.mark.parametrize("form", ["/vsizip/%s/z.zip/s.tif", "/vsizip/{%s/z.zip}/s.tif"])
def test_change_inside_archive_is_detected(cli, model, form):
    run = write_job(form % Path.cwd())
    for flip in (1, -1):
        with ZipFile("z.zip", "w") as archive:
            archive.write(write_raster("s.tif", VALUES[:, ::flip]))
        assert [summarize_work(cli(run).json)[1] for _ in range(2)] == [["s.tif"], []]
        assert np.array_equal(read_raster("out/s.tif"), TRUTH[::flip])


@pytest.mark.parametrize(("headers", "expected_counts"), [({}, [1, 1]), ({"ETag": '"1"'}, [1, 0])])
def test_only_input_without_version_is_classified_by_every_run(model, headers, expected_counts):
    data = Path(write_raster("s.tif", VALUES)).read_bytes()

    def respond(request):
        return serve_bytes(request, data, headers) if request.path == "/s.tif" else Response(404)

    with MockServer(respond) as server:
        command = write_job(f"{server.url}/s.tif")
        summaries = [json.loads(start_leansvm(command).communicate()[0]) for _ in range(2)]
    assert [len(summary["classified"]) for summary in summaries] == expected_counts
    assert np.array_equal(read_raster("out/s.tif"), TRUTH)


def test_fingerprint_includes_query_but_not_signature(cli, model):
    write_raster("s.tif", VALUES)
    with FileServer() as server:
        queries = "scene=1&token=a", "scene=1&token=b", "scene=2&token=b"
        runs = [cli(write_job(f"http://{server.host}/s.tif?{query}")).json for query in queries]
    assert [len(run["classified"]) for run in runs] == [1, 0, 1]


def test_scene_with_same_name_does_not_replace_earlier_map(cli, model):
    Path("in/monday").mkdir(parents=True)
    write_raster("in/monday/s.tif", VALUES)
    run = write_job("in/*/*.tif")
    assert cli(run).status == 0
    Path("in/monday").rename("in/tuesday")
    write_raster("in/tuesday/s.tif", VALUES[:, ::-1])
    cli(run).assert_refused("made from", "monday", "{folder}")
    assert np.array_equal(read_raster("out/s.tif"), TRUTH)


@pytest.mark.parametrize(
    "other",
    [
        "model: model.json\nclassify: {inputs: 2024/*.tif}",
        "model: model.json\nclassify: {inputs: 2023/*.tif, majority: 3}",
        "model: model.json\nclassify: {inputs: 2024/s.tif, output: out/s.tif}",
    ],
)
def test_job_does_not_replace_map_of_another_job(cli, model, other):
    for year in ("2023", "2024"):
        Path(year).mkdir()
        write_raster(f"{year}/s.tif", VALUES)
    Path("other.yaml").write_text(other)
    assert cli(write_job("2023/*.tif")).status == 0
    cli("run other.yaml").assert_refused("was made", "--overwrite")
    assert cli("run job.yaml --json").json["skipped"]
    assert cli("run other.yaml --overwrite --json").json["classified"]


def test_copied_project_keeps_model_and_another_job_cannot_retrain_it(cli, job):
    assert cli(RUN).status == 0
    shutil.copytree(job, "copy")
    assert summarize_work(cli("run copy/job.yaml --json").json) == (False, ["a.tif", "b.tif"])
    (job / "other.yaml").write_text(JOB.replace("1e1", "1"))
    cli(f"run {job}/other.yaml").assert_refused("model.json was made by another job", "job.yaml")


def test_unreadable_inputs_do_not_stop_others(cli, job):
    (job / "in/loop.tif").symlink_to("loop.tif")
    (job / "in/table").mkdir()
    (job / "in/table/a.csv.gz").touch()
    outcome = cli(RUN)
    assert outcome.status == 2 and len(json.loads(outcome.out)["failed"]) == 2
    assert np.array_equal(read_raster(job / "out/b.tif"), TRUTH)


def test_edited_report_does_not_cause_retraining(cli, job):
    run = f"{RUN} --set train.report=true"
    assert cli(run).json["trained"]
    (job / "out/model.html").write_text("annotated")
    assert summarize_work(cli(run).json) == (False, [])


def compute_released_digest(*parts):
    return blake2b(msgspec.json.encode(parts, order="sorted"), digest_size=16).hexdigest()


def get_released_version(path):
    return [str(path), path.name, path.stat().st_size, path.stat().st_mtime_ns]


def write_released_manifest(path, job, origin=None):
    data = path.read_bytes()
    ends = blake2b(data[: 1 << 16] + data[-(1 << 16) :], digest_size=16).hexdigest()
    manifest = {"version": 1, "job": job, "origin": origin}
    manifest["files"] = {path.name: [f"{len(data)}:{ends}"]}
    (path.parent / f".leansvm/{path.name}.json").write_text(json.dumps(manifest))


def test_outputs_of_version_0_1_are_up_to_date(cli, tmp_path):
    """The manifests are made by that version's own rules, since they hold paths and times."""
    world.write_training_data()
    Path("job.yaml").write_text(
        "train: {image: scene.tif, labels: labels.gpkg, C: 10.0}\n"
        "classify: {inputs: scene*.tif, majority: 3}"
    )
    scene, labels, out = tmp_path / "scene.tif", tmp_path / "labels.gpkg", tmp_path / "out"
    (out / ".leansvm").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "model/released/format_1.json", out / "model.json")
    write_raster(out / "scene.tif", TRUTH)
    train = {"image": str(scene), "labels": str(labels), "C": 10.0}
    versions = [get_released_version(scene), get_released_version(labels)]
    write_released_manifest(out / "model.json", compute_released_digest(versions, train))
    model = compute_released_digest((out / "model.json").read_bytes())
    write_released_manifest(
        out / "scene.tif",
        compute_released_digest(model, versions[:1], {"majority": 3}),
        [compute_released_digest(f"{tmp_path}/scene*.tif"), str(scene)],
    )
    summary = cli("run job.yaml --json").json
    assert (summary["trained"], summary["classified"], summary["skipped"]) == (
        None,
        [],
        [str(scene)],
    )
