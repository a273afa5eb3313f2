"""The same jobs from a local disk, and over HTTP with the latency of object storage."""

import os

import numpy as np
import rasterio
import shapely
from pyogrio import raw

from benchmarks import floors, inputs
from benchmarks.measure import (
    LEANSVM,
    measure_interleaved,
    measure_process,
    print_heading,
    print_row,
    repeat_flag,
)
from benchmarks.slow_server import serve_directory

OUTPUT_DIRECTORY = inputs.DIRECTORY / "out"

_SCENE_SIZE = inputs.SCENE_SIZE // 2
_SMALL_SCENE_COUNT = 200
_POLYGON_COUNT, _POLYGON_SIZE = 200, 6
_ODC_THREAD_COUNTS = 2, 8, 16, 32


def main():
    """Print the table of this part."""
    labels_path, band_paths = _write_polygons(), inputs.get_band_files(_SCENE_SIZE, "tif")

    def build_train_command(locations):
        arguments = *repeat_flag("--image", locations), "--labels", labels_path
        return LEANSVM, "train", *arguments, "-o", OUTPUT_DIRECTORY / "model.json"

    table_path = inputs.get_table(20_000_000, "parquet")
    jobs = {  # the files, the function that builds the command, and further options
        "5,490² × 6, one file": ([inputs.get_scene(_SCENE_SIZE)], build_classify_command),
        "The same, six files": (band_paths, build_classify_command),
        "The same, `--workers 2`": (band_paths, build_classify_command, "--workers", 2),
        "The same, `--smooth 5`": (band_paths, build_classify_command, "--smooth", 5),
        "`run`, 200 scenes of 512²": (_get_small_scenes(), _build_run_command),
        "Parquet, 20 million rows": ([table_path], _build_table_command),
        "Training from 200 polygons": (band_paths, build_train_command),
    }
    print_comparison_heading("Behind 50 ms of latency")
    with serve_directory(inputs.DIRECTORY) as server:
        for name, job in jobs.items():
            compare_with_disk(name, server, *job)
        urls = [server.get_url(path) for path in band_paths]
        odc_seconds = {
            count: measure_process(
                *floors.build_command(floors.load_with_odc, count, *urls)
            ).seconds
            for count in _ODC_THREAD_COUNTS
        }
    best_count = min(odc_seconds, key=odc_seconds.get)
    print(
        f"\nodc-stac takes {odc_seconds[best_count]:.2f} s only to load the six files, with its "
        f"best thread count of {best_count}."
    )


def build_classify_command(locations, *options):
    """Return the command that classifies the paths or URLs `locations` with `options`."""
    arguments = inputs.get_model(), *repeat_flag("--image", locations)
    return LEANSVM, "classify", *arguments, "-o", OUTPUT_DIRECTORY / "map.tif", *options


def print_comparison_heading(title):
    """Print `title` and the header for the rows of `compare_with_disk`."""
    columns = "Disk, s", "Remote, s", "Ratio", "Requests", "Bytes ÷ the files'", "Peak MB"
    print_heading(title, "Job", *columns)


def compare_with_disk(name, server, paths, build_command, *options, rounds=3):
    """Print the row `name`, from `rounds` runs on `paths` and on their URLs at `server`.

    `build_command(locations, *options)` returns the command for either.
    """
    urls = [server.get_url(path) for path in paths]
    commands = build_command(paths, *options), build_command(urls, *options)
    server.pop_traffic()
    disk, http = measure_interleaved(*commands, rounds=rounds)
    request_count, byte_count = (total / rounds for total in server.pop_traffic())
    file_size = sum(path.stat().st_size for path in paths)
    times = disk.seconds, http.seconds, http.seconds / disk.seconds
    print_row(name, *times, int(request_count), byte_count / file_size, http.megabytes)


def _build_run_command(locations):
    """Write a job for `locations`, and return the command that runs it without earlier outputs."""
    job_path = inputs.DIRECTORY / ("remote.yaml" if "://" in str(locations[0]) else "local.yaml")
    names = [str(location) for location in locations]
    section = f"{{inputs: {names}, output: 'many-out/{{name}}.tif'}}"
    job_path.write_text(f"model: {inputs.get_model()}\nclassify: {section}")
    return "sh", "-c", f"rm -rf '{inputs.DIRECTORY}/many-out'; exec '{LEANSVM}' run '{job_path}'"


def _build_table_command(locations):
    arguments = inputs.get_model(), "--table", locations[0], "--scale", 10_000
    return LEANSVM, "classify", *arguments, "-o", OUTPUT_DIRECTORY / "table.parquet"


def _get_small_scenes():
    """Return the paths of many hard links to a small scene."""
    paths = [inputs.DIRECTORY / f"small-{index}.tif" for index in range(_SMALL_SCENE_COUNT)]
    for path in paths:
        if not path.exists():
            os.link(inputs.get_scene(512), path)
    return paths


def _write_polygons():
    """Return a new file of random squares over the scene, each with the label of its centre."""
    path, size = inputs.DIRECTORY / "polygons.gpkg", _POLYGON_SIZE
    top, left = np.random.default_rng(0).integers(_SCENE_SIZE - size, size=(2, _POLYGON_COUNT))
    with rasterio.open(inputs.get_scene(_SCENE_SIZE)) as dataset:
        transform, crs = dataset.transform, dataset.crs.to_wkt()
    squares = shapely.box(*transform @ (left, top + size), *transform @ (left + size, top))
    classes = inputs.get_labels(_SCENE_SIZE)[top + size // 2, left + size // 2].clip(max=5)
    raw.write(path, shapely.to_wkb(squares), [classes], ["class"], geometry_type="Polygon", crs=crs)
    return path
