"""Real schedulers and workers, disturbed in every way: the map must not change."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

from leansvm import __version__
from leansvm.storage.files import read_bytes, write_bytes
from tests import world
from tests.buckets import list_all_files, list_unfinished_uploads
from tests.processes import IN_PROCESS_CLUSTER, DaskProcesses, FileServer, start_leansvm, wait_until
from tests.world import read_raster, write_raster

VALUES, TRUTH = world.make_pixels()
CLASSIFY = "classify model.json --image scene.tif -o map.tif --chunk-size 16 --json"
CHUNK_COUNT = 48


@pytest.fixture
def scene(model):
    return Path(write_raster("scene.tif", VALUES, tiled=True, blockxsize=16, blockysize=16))


@pytest.fixture
def dask(tmp_path, gate):
    with DaskProcesses(tmp_path / "elsewhere") as processes:
        yield processes


def count_checkpoints():
    return len(list(Path(".leansvm").glob("*.parts/*/chunk-*")))


def wait_for_computed_count(process):
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    return json.loads(stdout)["chunks"]["computed"]


def test_job_survives_death_of_one_worker_and_then_of_all(dask, gate, scene):
    gate.close_after(5)
    dask.add_worker()
    dask.add_worker()
    job = start_leansvm(f"{CLASSIFY} --scheduler {dask.address}")
    gate.wait_until_blocked()
    dask.workers[0].kill()
    gate.close_after(15)
    wait_until(lambda: count_checkpoints() >= 15)
    dask.workers[1].kill()
    dask.workers[1].wait()
    assert count_checkpoints() < CHUNK_COUNT
    gate.open()
    dask.add_worker()
    assert wait_for_computed_count(job) == CHUNK_COUNT
    assert np.array_equal(read_raster("map.tif"), TRUTH)
    with Client(dask.address) as client:
        wait_until(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
        assert len(client.nthreads()) == 1


def test_lost_scheduler_is_reported_and_next_run_resumes(cli, dask, gate, scene):
    gate.close_after(10)
    dask.add_worker()
    job = start_leansvm(f"{CLASSIFY} --scheduler {dask.address}")
    gate.wait_until_blocked()
    dask.scheduler.kill()
    stderr = job.communicate(timeout=60)[1]
    assert job.returncode == 1 and "scheduler was lost" in stderr and "Traceback" not in stderr
    assert cli(CLASSIFY).json["chunks"]["computed"] == CHUNK_COUNT - 10
    assert np.array_equal(read_raster("map.tif"), TRUTH)


def test_s3_job_resumes_after_death_of_worker_and_client(cli, s3, dask, gate, model, scene):
    write_bytes(s3 / "in/a.tif", scene.read_bytes())
    write_bytes(s3 / "model.json", model.to_json())
    section = {"inputs": f"{s3}/in/*.tif", "output": f"{s3}/out/{{name}}.tif", "chunk_size": 32}
    Path("job.yaml").write_text(json.dumps({"model": f"{s3}/model.json", "classify": section}))
    gate.close_after(5)
    dask.add_worker()
    job = start_leansvm(f"run job.yaml --scheduler {dask.address}")
    wait_until(lambda: sum("/chunk-" in name for name in list_all_files(s3)) == 5)
    dask.workers[0].kill()
    assert cli("run job.yaml --json").json["busy"]
    job.kill()
    job.communicate()
    (result,) = cli("run job.yaml --json").json["classified"]
    assert result["chunks"] == {"total": 12, "computed": 7}
    Path("map.tif").write_bytes(read_bytes(s3 / "out/a.tif"))
    assert np.array_equal(read_raster("map.tif"), TRUTH)
    assert list_all_files(s3 / "out") == [".leansvm/a.tif.json", "a.tif", "a.tif.aux.xml"]
    assert not list_unfinished_uploads(s3) and cli("run job.yaml --json").json["skipped"]


def test_ctrl_c_stops_local_processes_without_traceback(gate, scene):
    gate.close_after(3)
    job = start_leansvm(f"{CLASSIFY} --workers 2", start_new_session=True)
    gate.wait_until_blocked()
    os.killpg(job.pid, signal.SIGINT)
    stderr = job.communicate(timeout=60)[1]
    assert job.returncode == 1 and stderr.endswith("run again to resume.\n")
    assert "Traceback" not in stderr


def test_local_processes_give_same_map(scene):
    assert wait_for_computed_count(start_leansvm(f"{CLASSIFY} --workers 2")) == CHUNK_COUNT
    assert np.array_equal(read_raster("map.tif"), TRUTH)


def test_unusable_cluster_is_reported_before_work_starts(cli, dask, scene):
    command = f"classify model.json -o map.tif --scheduler {dask.address}"
    cli(f"{command} --image scene.tif --timeout 1").assert_refused("no workers", status=1)
    dask.add_worker()
    result = cli(f"{command} --image /proc/self/cwd/scene.tif")
    result.assert_refused("the worker tcp://127.0.0.1", "cannot open", "scene.tif")
    Path("old/leansvm").mkdir(parents=True)
    Path("old/leansvm/__init__.py").write_text("__version__ = '0.0.1'")
    dask.add_worker(PYTHONPATH=str(Path("old").resolve()))
    cli(f"{command} --image scene.tif").assert_refused("runs leansvm 0.0.1", __version__, status=1)
    dask.scheduler.kill()
    cli(f"{command} --image scene.tif --timeout 1").assert_refused("cannot reach", status=1)


def test_cluster_class_starts_any_cluster(cli, scene):
    options = IN_PROCESS_CLUSTER | {"n_workers": 0}
    cluster = {"class": "distributed.LocalCluster", "options": options, "workers": 2}
    job = {"model": "model.json", "classify": {"inputs": "scene.tif"}, "cluster": cluster}
    Path("job.yaml").write_text(json.dumps(job))
    result = cli("run job.yaml --set cluster.class=nowhere.Cluster")
    result.assert_refused("cluster.class", "nowhere")
    assert cli("run job.yaml").status == 0
    assert np.array_equal(read_raster("out/scene.tif"), TRUTH)


def test_urls_are_retried_and_credentials_reach_no_log_or_file(cli, dask):
    world.write_training_data()
    dask.add_worker()
    with FileServer() as server:
        url = f"http://user:hunter2@{server.host}/scene.tif?token=s3cret"
        flags = f"--image {url} --scheduler {dask.address} --json -vv"
        results = [cli(f"train --labels labels.gpkg -o m.json {flags}")]
        server.fail_next_reads(4)
        results.append(cli(f"classify m.json -o map.tif {flags}"))
        assert [result.status for result in results] == [0, 0]
        assert Path("failures").read_text() == "0"
        server.fail_next_reads(10_000)
        results.append(cli(f"classify m.json -o map.tif {flags}"))
        results[-1].assert_refused(f"http://{server.host}/scene.tif")
    assert "Basic dXNlcjpodW50ZXIy /scene.tif?token=s3cret" in server.seen
    assert np.array_equal(read_raster("map.tif"), TRUTH)
    texts = [str(results).encode(), *(p.read_bytes() for p in Path().rglob("*") if p.is_file())]
    assert not [text for text in texts if b"hunter2" in text or b"s3cret" in text]
