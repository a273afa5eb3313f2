"""Whole `leansvm` processes on scenes, each compared with its read floor."""

import os
import shutil
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import tifffile
from isal import isal_zlib

from benchmarks import floors, inputs
from benchmarks.measure import (
    LEANSVM,
    measure_interleaved,
    measure_process,
    print_heading,
    print_row,
    repeat_flag,
    time_call,
    time_fastest_call,
)
from leansvm import Model, load_model
from tests.processes import DaskProcesses

MAP_PATH = inputs.DIRECTORY / "map.tif"

_HALF_SIZE = inputs.SCENE_SIZE // 2
_OTHER_SHAPES = (3, 2, 8_000), (12, 5, 4_000), (36, 26, 2_300), (200, 16, 1_000)
"""The band count, class count and size of each simulated scene."""


def main():
    """Print every table of this part."""
    measure_options()
    measure_memory_growth()
    startup_seconds = measure_startup()
    measure_formats(startup_seconds)


def build_classify_command(*paths, model_path=None):
    """Return the command that classifies `paths` with `model_path`, or with the default model."""
    arguments = model_path or inputs.get_model(), *repeat_flag("--image", paths)
    return LEANSVM, "classify", *arguments, "-o", MAP_PATH, "--overwrite"


@contextmanager
def start_cluster(worker_count):
    """Yield a Dask scheduler on loopback with `worker_count` single-threaded workers."""
    with TemporaryDirectory() as directory, DaskProcesses(Path(directory, "dask")) as cluster:
        for _ in range(worker_count):
            cluster.add_worker(OPENBLAS_NUM_THREADS="1")
        yield cluster


def measure_options():
    """Print the cost of classifying the benchmark scene with each option."""
    scene_path = inputs.get_scene()
    command = build_classify_command(scene_path)
    script = (
        "from leansvm import classify_raster, load_model;"
        f"model = load_model('{inputs.get_model()}');"
        f"classify_raster(model, '{scene_path}', '{MAP_PATH}', overwrite=True)"
    )
    with start_cluster(2) as cluster:
        commands = {
            "Read floor": floors.build_command(floors.read_scenes, scene_path),
            "`classify`": command,
            "`--workers 2`": (*command, "--workers", 2),
            "`--scheduler`, two running workers": (*command, "--scheduler", cluster.address),
            "`classify_raster`": (sys.executable, "-c", script),
            "`--confidence`": (*command, "--confidence"),
            "`--novelty`": (*command, "--novelty"),
            "`--majority 3`": (*command, "--majority", 3),
            "`--smooth 5`": (*command, "--smooth", 5),
            "`--min-patch 12`": (*command, "--min-patch", 12),
            "`--probabilities`": (*command, "--probabilities"),
        }
        usages = measure_interleaved(*commands.values())
    floor_seconds, default_seconds = usages[0].seconds, usages[1].seconds
    print_heading("The benchmark scene", "Process", "Seconds", "× floor", "× `classify`", "Peak MB")
    for name, (seconds, megabytes) in zip(commands, usages, strict=True):
        print_row(name, seconds, seconds / floor_seconds, seconds / default_seconds, megabytes)
    model: Model = load_model(inputs.get_model())
    drift_seconds = time_fastest_call(model.region.is_outside, inputs.sample_pixels(40_000).X * 1.0)
    print(f"\nThe drift check takes {drift_seconds / default_seconds:.1%} of the default run.")
    added_seconds = usages[-1].seconds - default_seconds
    for name, compress in {"ISA-L": isal_zlib.compress, "zlib": zlib.compress}.items():
        ratio = added_seconds / _time_compression(
            MAP_PATH.with_suffix(".probabilities.tif"), compress
        )
        print(f"`--probabilities` adds {ratio:.2f} times what {name} takes at level 1.")


def measure_memory_growth():
    """Print the peak memory of some options on scenes of two sizes."""
    sizes = _HALF_SIZE, inputs.SCENE_SIZE
    print_heading(
        "Peak MB as the scene grows", "Options", *(f"{size:,} × {size:,}" for size in sizes)
    )
    for options in ("--smooth 5", "--min-patch 12", "--probabilities"):
        usages = [
            measure_process(*build_classify_command(inputs.get_scene(size)), *options.split())
            for size in sizes
        ]
        print_row(f"`{options}`", *(usage.megabytes for usage in usages))


def measure_startup():
    """Print the time of commands with little work, and return that of classifying a small scene."""
    scene_path, job_path = inputs.get_scene(256), inputs.DIRECTORY / "idle.yaml"
    job_path.write_text(
        f"model: {inputs.get_model()}\nclassify: {{inputs: {scene_path}}}\noverwrite: true"
    )
    measure_process(LEANSVM, "run", job_path)
    commands = {
        "`import numpy, rasterio`": (sys.executable, "-c", "import numpy, rasterio"),
        "`--help`": (LEANSVM, "--help"),
        "`inspect`": (LEANSVM, "inspect", inputs.get_model()),
        "`run` with nothing to do": (LEANSVM, "run", job_path),
        "`classify`, 256 × 256 pixels": build_classify_command(scene_path),
    }
    usages = measure_interleaved(*commands.values(), rounds=5)
    print_heading("Start-up", "Process", "Seconds", "× import")
    for name, usage in zip(commands, usages, strict=True):
        print_row(name, usage.seconds, usage.seconds / usages[0].seconds)
    return usages[-1].seconds


def measure_formats(startup_seconds):
    """Print the time for other formats and shapes, with and without `startup_seconds`."""
    print_heading(
        "Other scenes", "Scene", "Floor, s", "leansvm, s", "× floor", "× floor, start-up aside"
    )

    def compare_with_floor(name, paths, command):
        floor_command = floors.build_command(floors.read_scenes, *paths)
        floor, seconds = (
            usage.seconds for usage in measure_interleaved(floor_command, command, rounds=2)
        )
        print_row(name, floor, seconds, seconds / floor, (seconds - startup_seconds) / floor)

    single_strip = inputs.DEFLATE | {"blockysize": _HALF_SIZE}
    for name, paths in {
        "Tiled": [inputs.get_scene(_HALF_SIZE)],
        "Striped": [inputs.get_scene(_HALF_SIZE, name="striped", profile=inputs.DEFLATE)],
        "Uncompressed": [inputs.get_scene(_HALF_SIZE, name="plain", profile={})],
        "One compressed strip": [inputs.get_scene(_HALF_SIZE, name="strip", profile=single_strip)],
        "One file a band": inputs.get_band_files(_HALF_SIZE, "tif"),
        "JPEG 2000, 2,745 × 2,745": inputs.get_band_files(_HALF_SIZE // 2, "jp2"),
    }.items():
        compare_with_floor(name, paths, build_classify_command(*paths))
    for band_count, class_count, size in _OTHER_SHAPES:
        path = inputs.get_scene(size, band_count=band_count, class_count=class_count)
        model_path = inputs.get_model(band_count=band_count, class_count=class_count)
        name = f"{band_count} bands, {class_count} classes, {size:,} × {size:,}"
        compare_with_floor(name, [path], build_classify_command(path, model_path=model_path))

    directory = inputs.DIRECTORY / "many"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    paths = [shutil.copy(inputs.get_scene(512), directory / f"{index}.tif") for index in range(200)]
    (directory / "job.yaml").write_text(
        f"model: {inputs.get_model()}\nclassify: {{inputs: '*.tif'}}"
    )
    script = f"rm -rf '{directory}/out'; exec '{LEANSVM}' run '{directory}/job.yaml'"
    compare_with_floor("`run`, 200 scenes of 512 × 512", paths, ("sh", "-c", script))


def _time_compression(path, compress):
    """Return the seconds that all cores take to `compress` the decoded tiles of a TIFF."""
    with tifffile.TiffFile(path) as tiff:
        tiles = [tile for page in tiff.pages for tile, _, _ in page.segments()]
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return time_call(lambda: sum(pool.map(lambda tile: len(compress(tile.data, 1)), tiles)))[0]
