"""Which data passes through the client of a Dask cluster."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest

from leansvm import classify_raster
from leansvm.config.loader import load_job
from leansvm.errors import WriteError
from leansvm.execution.executor import Executor
from leansvm.jobs.run import Failed, run_job
from leansvm.output.lock import Lock
from tests import world
from tests.world import read_raster, write_raster

VALUES, TRUTH = world.make_pixels()


@pytest.fixture
def result_types(client, monkeypatch):
    """The name of each type of result that Dask workers have sent to the client."""
    names, stream = set(), Executor.stream

    def record_stream(executor, *arguments, **options):
        for index, result in stream(executor, *arguments, **options):
            if executor.is_distributed:
                names.add(type(result).__name__)
            yield index, result

    monkeypatch.setattr(Executor, "stream", record_stream)
    return names


def test_pixels_reach_client_only_if_workers_cannot_reach_output(model, result_types, monkeypatch):
    write_raster("scene.tif", VALUES)
    options = {"chunk_size": 16, "majority": 3, "confidence": True}
    classify_raster(model, "scene.tif", "shared.tif", **options)
    assert result_types == {"Checkpoint", "str", "int"}  # references, signatures and checksums

    call_numbers = count()

    def verify_lock(lock):  # as when a worker without the mount joins
        if next(call_numbers) >= 20:
            raise WriteError("its lock is gone")

    monkeypatch.setattr(Lock, "verify", verify_lock)
    assert classify_raster(model, "scene.tif", "unshared.tif", **options).chunks.computed == 48
    assert "ChunkResult" in result_types
    assert Path("shared.tif").read_bytes() == Path("unshared.tif").read_bytes()


def test_workers_classify_small_scenes_whole_and_bad_one_fails_alone(model, result_types):
    Path("in").mkdir()
    for number in range(5):
        write_raster(f"in/{number}.tif", VALUES)
    Path("in/bad.tif").write_text("no raster")
    job_path = Path("job.yaml").absolute()
    job_path.write_text("model: model.json\nclassify: {inputs: in/*.tif}")
    with Executor(None) as executor:
        events = list(run_job(load_job(job_path), job_path, executor))
    assert [Path(event.input).name for event in events if isinstance(event, Failed)] == ["bad.tif"]
    assert result_types == {"Classified", "NoneType"}
    assert all(np.array_equal(read_raster(f"out/{number}.tif"), TRUTH) for number in range(5))
    assert [path.suffix for path in Path("out/.leansvm").iterdir()] == [".json"] * 5
