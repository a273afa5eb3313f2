"""Composites and mosaics, compared with reading their files and with odc-stac's median."""

import os
import sys
from datetime import date, timedelta

import numpy as np
import rasterio
from rasterio import Affine
from rasterio.windows import Window

from benchmarks import floors, inputs, remote
from benchmarks.measure import (
    measure_interleaved,
    measure_process,
    print_heading,
    print_row,
    repeat_flag,
)
from benchmarks.slow_server import serve_directory

_SCENE_SIZE = 4_096
_DISTINCT_DATE_COUNT = 12
_CLOUD_SIZE, _CLOUD_FRACTION = 96, 0.3
_TILE_COLUMN_COUNT, _TILE_ROW_COUNT = 20, 10
_TILE_SIZE, _TILE_OVERLAP = 1_024, 24


def main():
    """Print every table of this part."""
    short_series, long_series, tiles = _get_time_series(12), _get_time_series(100), _get_tiles()
    script = (
        f"from leansvm import classify_raster; classify_raster('{inputs.get_model()}', "
        f"'{inputs.DIRECTORY}/date12_*.tif', '{remote.OUTPUT_DIRECTORY}/map.tif', composite='all', "
        f"mask='{inputs.DIRECTORY}/cloud12_*.tif')"
    )
    mosaic_command = remote.build_classify_command(tiles, "--composite", "all")
    jobs = {  # the files, the command and the number of rounds
        "12 cloudy dates of 4,096² × 6": (short_series, _build_median_command(short_series), 2),
        "The same, by `classify_raster`": (short_series, (sys.executable, "-c", script), 1),
        "100 dates": (long_series, _build_median_command(long_series), 1),
        "200 overlapping tiles of 1,024² × 6": (tiles, mosaic_command, 1),
    }
    print_heading("Composites", "Job", "Read floor, s", "leansvm, s", "× floor", "Peak MB")
    for name, (paths, command, round_count) in jobs.items():
        floor_command = floors.build_command(floors.read_scenes, *paths)
        floor, usage = measure_interleaved(floor_command, command, rounds=round_count)
        print_row(
            name, floor.seconds, usage.seconds, usage.seconds / floor.seconds, usage.megabytes
        )
    peer = measure_process(*floors.build_command(floors.compute_odc_median, *short_series))
    print(
        f"\nodc-stac with xarray takes {peer.seconds:.1f} s and {peer.megabytes:,.0f} MB "
        "for the median alone."
    )
    remote.print_comparison_heading("A composite behind 50 ms of latency")
    with serve_directory(inputs.DIRECTORY) as server:
        remote.compare_with_disk(
            "12 cloudy dates", server, short_series, _build_median_command, rounds=2
        )


def _build_median_command(locations):
    """Return the command that classifies a median. `locations` lists scenes, then their masks."""
    date_count = len(locations) // 2
    masks = repeat_flag("--mask", locations[date_count:])
    return remote.build_classify_command(locations[:date_count], "--composite", "all", *masks)


def _get_time_series(date_count):
    """Return the paths of dated scenes, then of their cloud masks. Pixels repeat after 12 dates."""
    days = [date(2023, 1, 5) + timedelta(360 // date_count * index) for index in range(date_count)]
    scene_paths = [inputs.DIRECTORY / f"date{date_count}_{day}.tif" for day in days]
    mask_paths = [inputs.DIRECTORY / f"cloud{date_count}_{day}.tif" for day in days]
    for index, (scene_path, mask_path) in enumerate(zip(scene_paths, mask_paths, strict=True)):
        if mask_path.exists():
            continue
        if date_count <= _DISTINCT_DATE_COUNT:
            _write_cloudy_scene(scene_path, mask_path, seed=index)
            continue
        sources = _get_time_series(_DISTINCT_DATE_COUNT)
        os.link(sources[index % _DISTINCT_DATE_COUNT], scene_path)
        os.link(sources[index % _DISTINCT_DATE_COUNT + _DISTINCT_DATE_COUNT], mask_path)
    return [*scene_paths, *mask_paths]


def _write_cloudy_scene(scene_path, mask_path, *, seed):
    """Write a noisy scene with random square clouds, and its cloud mask."""
    rng = np.random.default_rng(seed)
    values, transform = _read_crop(_SCENE_SIZE)
    cells = rng.random((-(-_SCENE_SIZE // _CLOUD_SIZE),) * 2) < _CLOUD_FRACTION
    cloud = cells.repeat(_CLOUD_SIZE, 0).repeat(_CLOUD_SIZE, 1)[None, :_SCENE_SIZE, :_SCENE_SIZE]
    values += rng.integers(40, size=values.shape, dtype=np.uint16) + cloud * np.uint16(5_000)
    _write_raster(scene_path, values, transform, **inputs.DEFLATE, num_threads=2)
    _write_raster(mask_path, cloud.astype(np.uint8), transform, compress="deflate")


def _get_tiles():
    """Return the paths of a grid of overlapping tiles."""
    values, transform = _read_crop(_TILE_SIZE)
    tile_count = _TILE_COLUMN_COUNT * _TILE_ROW_COUNT
    paths = [inputs.DIRECTORY / f"tile-{index}.tif" for index in range(tile_count)]
    for index, path in enumerate(paths):
        if not path.exists():
            offset = np.multiply(divmod(index, _TILE_ROW_COUNT), _TILE_SIZE - _TILE_OVERLAP)
            _write_raster(path, values, transform @ Affine.translation(*offset), **inputs.DEFLATE)
    return paths


def _read_crop(size):
    """Return the top left `size` × `size` pixels of a benchmark scene, and their transform."""
    with rasterio.open(inputs.get_scene(inputs.SCENE_SIZE // 2)) as dataset:
        return dataset.read(window=Window(0, 0, size, size)), dataset.transform


def _write_raster(path, values, transform, **creation_options):
    band_count, height, width = values.shape
    profile = {"crs": inputs.CRS, "transform": transform, "dtype": values.dtype}
    profile |= inputs.TILED | creation_options
    with (
        inputs.create_atomically(path) as temporary_path,
        rasterio.open(temporary_path, "w", "GTiff", width, height, band_count, **profile) as out,
    ):
        out.write(values)
