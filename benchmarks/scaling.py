"""A scene of ten times the pixels, a second worker, and how busy a large cluster would be."""

import os
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import tifffile
from distributed import Client

from benchmarks import inputs, simulation
from benchmarks.measure import (
    measure_interleaved,
    measure_process,
    print_heading,
    print_row,
    time_call,
)
from benchmarks.rasters import MAP_PATH, build_classify_command, start_cluster
from leansvm import classify_raster, load_model
from leansvm.concurrency import get_cpu_count
from leansvm.config.loader import load_job
from leansvm.config.options import ClassifyOptions, ClusterOptions
from leansvm.execution.executor import Executor, ThreadBackend
from leansvm.jobs.classify import ClassificationRequest, Classified, create_classifier
from leansvm.jobs.run import run_job
from leansvm.output.manifest import Output
from leansvm.storage.paths import Location
from tests.processes import DaskProcesses

_SCENE_COUNT = 20_000  # each the benchmark scene, a Sentinel-2 tile: about the land of the Earth
_LARGE_SCENE_SIZE = 500_000  # 25 million square kilometres at 10 m
_SLEEPING_WORKER_COUNT = 2  # whose task slots stand for the cluster's cores


def main():
    measure_tenfold_scene()
    measure_second_worker()
    measure_large_clusters()


def _write_tenfold_scene(path):
    """Repeat the benchmark scene's whole tiles, still compressed, over a larger grid."""
    size, tile_count = round(inputs.SCENE_SIZE * 10**0.5), inputs.SCENE_SIZE // 512
    with tifffile.TiffFile(inputs.get_scene()) as source, inputs.get_scene().open("rb") as stream:
        page = source.pages.first

        def read_tile(tile_row, column):
            index = tile_row % tile_count * (tile_count + 1) + column % tile_count
            stream.seek(page.dataoffsets[index])
            return stream.read(page.databytecounts[index])

        tile_indices = range(-(-size // 512))
        layout = {"tile": (512, 512), "planarconfig": "contig", "photometric": "minisblack"}
        tiles = (
            read_tile(tile_row, column) for tile_row in tile_indices for column in tile_indices
        )
        coding = {"compression": "zlib", "predictor": 2, "bigtiff": True, "metadata": None}
        tifffile.imwrite(path, tiles, shape=(size, size, 6), dtype="uint16", **layout, **coding)


def measure_tenfold_scene():
    print_heading("Ten times the pixels", "Scene", "Seconds", "Peak MB", "× time", "× memory")
    (baseline,) = measure_interleaved(build_classify_command(inputs.get_scene()))
    path = inputs.DIRECTORY / "tenfold.tif"
    try:
        _write_tenfold_scene(path)
        large = measure_process(*build_classify_command(path))
    finally:
        path.unlink(missing_ok=True)
    for name, usage in (("The benchmark scene", baseline), ("34,722 × 34,722", large)):
        print_row(
            name, *usage, usage.seconds / baseline.seconds, usage.megabytes / baseline.megabytes
        )


def measure_second_worker():
    print_heading("Running workers of one thread", "Workers", "Seconds", "× faster")
    run = partial(classify_raster, inputs.get_model(), inputs.get_scene(), MAP_PATH, overwrite=True)
    baseline_seconds = None
    for worker_count in (1, 2):
        with start_cluster(worker_count) as cluster, Client(cluster.address):
            runs = [time_call(run)[0] for _ in range(3)]
        baseline_seconds = baseline_seconds or min(runs)
        print_row(worker_count, min(runs), baseline_seconds / min(runs))


def measure_large_clusters():
    cost_model, task_overheads = measure_cost_model(), measure_task_overheads()
    columns = "A scene", "A chunk", "Assembling a megabyte", "Client, a task", "Scheduler, a task"
    print_heading("Measured processor milliseconds", *columns)
    chunk_seconds = cost_model.pixel_seconds * 2_048**2
    costs = cost_model.scene_seconds, chunk_seconds, cost_model.written_byte_seconds * 1e6
    print_row(*(1e3 * seconds for seconds in (*costs, *task_overheads)))
    columns = "Job", "Cores", "Tasks", "Simulated, s", "Busy, %", "Sleeping workers, s", "Busy, %"
    print_heading(
        "Large clusters, simulated, and on a real scheduler whose workers sleep", *columns
    )
    for name, write_inputs, thread_count in (
        (f"{_SCENE_COUNT:,} scenes", _write_many_scenes, 1_000),
        (f"One scene of {_LARGE_SCENE_SIZE:,} × {_LARGE_SCENE_SIZE:,}", _write_large_scene, 250),
    ):
        simulated = _run_simulated(write_inputs, thread_count, cost_model, task_overheads)
        sleeping = _run_on_sleeping_workers(write_inputs, thread_count, cost_model)
        print_row(name, f"{thread_count:,}", *simulated, *sleeping)


class _TimingBackend(ThreadBackend):
    """Adds the processor time of each task to `seconds`, by the first word of its stage."""

    def __init__(self):
        super().__init__(get_cpu_count())
        self.seconds = Counter()

    def bind_stage(self, stage, function, *, io_bound):
        def time_task(batch):
            start_time = time.thread_time()
            result = function(batch)
            self.seconds[stage.split()[0]] += time.thread_time() - start_time
            return result

        return super().bind_stage(stage, time_task, io_bound=io_bound)


def measure_cost_model():
    """Classify the benchmark scene for real, and return the cost of each kind of task."""
    model, backend = load_model(inputs.get_model()), _TimingBackend()
    classify_raster(model, inputs.get_scene(), MAP_PATH, overwrite=True)  # loads the kernels
    sources = (Location.parse(inputs.get_scene()),)
    request = ClassificationRequest(sources, Output.parse(MAP_PATH), ClassifyOptions())
    start_time = time.process_time()
    with Executor(None, backend=backend) as executor:
        create_classifier(model, overwrite=True).classify_input(request, executor)
    scene_seconds = time.process_time() - start_time
    with tifffile.TiffFile(MAP_PATH) as tiff:
        tile_counts = [len(page.dataoffsets) for page in tiff.pages]
    map_size = MAP_PATH.stat().st_size
    return simulation.CostModel(
        scene_seconds=scene_seconds,
        pixel_seconds=backend.seconds["Classifying"] / inputs.SCENE_SIZE**2,
        overview_tile_seconds=backend.seconds["Building"] / tile_counts[2],  # chunks make 3 levels
        written_byte_seconds=backend.seconds["Assembling"] / map_size,
        tile_bytes=map_size // sum(tile_counts),
    )


def measure_task_overheads(task_count=2_000):
    """Return the processor seconds that the client and the scheduler spend on a task."""
    with (
        start_cluster(1) as cluster,
        Executor(ClusterOptions(scheduler=cluster.address)) as executor,
    ):
        scheduler = psutil.Process(cluster.scheduler.pid)
        executor.map("Warming up", abs, range(10))
        before = time.process_time(), sum(scheduler.cpu_times()[:2])
        executor.map("Timing", abs, iter(range(task_count)), batched=True)  # no length: no batches
        after = time.process_time(), sum(scheduler.cpu_times()[:2])
    return [(end - start) / task_count for start, end in zip(before, after, strict=True)]


def _write_many_scenes(directory):
    for number in range(_SCENE_COUNT):
        (directory / f"{number}.tif").symlink_to(inputs.get_scene())


def _write_large_scene(directory):
    """Write a VRT without pixels, since only its header is read."""
    blocks = 'dataType="UInt16" blockXSize="512" blockYSize="512"'
    bands = "".join(f'<VRTRasterBand band="{number}" {blocks}/>' for number in range(1, 7))
    size = f'rasterXSize="{_LARGE_SCENE_SIZE}" rasterYSize="{_LARGE_SCENE_SIZE}"'
    georeferencing = "<SRS>EPSG:3857</SRS><GeoTransform>0, 10, 0, 0, 0, -10</GeoTransform>"
    (directory / "large.vrt").write_text(f"<VRTDataset {size}>{georeferencing}{bands}</VRTDataset>")


@contextmanager
def _create_job(write_inputs):
    """Yield a function that runs the job, from reading its file to the last output's manifest."""
    with TemporaryDirectory() as directory:
        job_path = Path(directory, "job.yaml")
        job_path.write_text(f"model: {inputs.get_model()}\nclassify: {{inputs: in/*}}")
        Path(directory, "in").mkdir()
        write_inputs(Path(directory, "in"))

        def run_on_cluster(options, backend=None):
            with Executor(options, backend=backend) as executor:
                events = list(run_job(load_job(job_path), job_path, executor))
            assert all(isinstance(event, Classified) for event in events), events[0]

        yield run_on_cluster


def _run_simulated(write_inputs, thread_count, cost_model, task_overheads):
    """Return the task count, the simulated seconds, and the percentage of them spent working."""
    with _create_job(write_inputs) as run_on_cluster:
        backend = simulation.SimulatedBackend(thread_count, cost_model, *task_overheads)
        with backend.skip_waits():
            run_on_cluster(None, backend)
        seconds = backend.now
    return backend.task_count, seconds, 100 * backend.busy_seconds / (thread_count * seconds)


def _run_on_sleeping_workers(write_inputs, thread_count, cost_model):
    """Return the seconds on a real scheduler, and the percentage of them spent working."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with (
        _create_job(write_inputs) as run_on_cluster,
        TemporaryDirectory() as directory,
        DaskProcesses(Path(directory, "dask")) as cluster,
        Client(cluster.address, set_as_default=False) as client,
    ):
        for _ in range(_SLEEPING_WORKER_COUNT):
            cluster.add_worker(thread_count // _SLEEPING_WORKER_COUNT, PYTHONPATH=path)
        client.run(simulation.install_sleeping_tasks, cost_model)
        seconds, _ = time_call(run_on_cluster, ClusterOptions(scheduler=cluster.address))
        busy_seconds = sum(client.run(simulation.get_slept_seconds).values())
    return seconds, 100 * busy_seconds / (thread_count * seconds)
