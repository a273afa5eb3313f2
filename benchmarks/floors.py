"""Baseline processes: reading scenes, copying a table, and loading or compositing with odc-stac.

This file runs as a script. Its imports are lazy, so each process pays only for those that it uses.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
lazy from datetime import datetime

lazy import odc.stac
lazy import pystac
lazy import rasterio
lazy from odc.geo.geobox import GeoBox
lazy from pyarrow import csv, parquet

_RASTER_EXTENSION = "https://stac-extensions.github.io/raster/v1.1.0/schema.json"


def build_command(function, *arguments):
    """Return the command that calls this module's `function` with `arguments`, as strings."""
    return sys.executable, __file__, function.__name__, *arguments


def read_scenes(*paths):
    """Read every pixel of the rasters at `paths` with rasterio, on all cores."""
    tasks = ((path, window) for path in paths for window in _iter_windows(path))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(lambda task: _read_window(*task), tasks))


def copy_table(source, target):
    """Read the CSV or Parquet file `source` with pyarrow, and write it to `target`."""
    if source.endswith(".csv"):
        csv.write_csv(csv.read_csv(source), target)
    else:
        parquet.write_table(parquet.ParquetFile(source).read(), target)


def load_with_odc(thread_count, *urls):
    """Load the single-band rasters at `urls` with odc-stac, on `thread_count` threads."""
    assets = {f"b{number}": (url, 1, "uint16") for number, url in enumerate(urls)}
    cube = _open_odc_cube([assets], urls[0], 2_048).compute(num_workers=int(thread_count))
    assert len(cube.data_vars) == len(urls) and cube["b0"].any()


def compute_odc_median(*paths):
    """Compute a masked median with odc-stac. `paths` lists six-band scenes, then their masks."""
    date_count = len(paths) // 2
    assets_by_item = [
        {"b": (scene_path, 6, "uint16"), "cloud": (mask_path, 1, "uint8")}
        for scene_path, mask_path in zip(paths[:date_count], paths[date_count:], strict=True)
    ]
    cube = _open_odc_cube(assets_by_item, paths[0], 1_024)
    median = cube.drop_vars("cloud").where(cube["cloud"] == 0).median("time").compute()
    assert len(median.data_vars) == 6


def _iter_windows(path):
    """Yield windows that cover a raster, shaped to suit its strips or tiles."""
    with rasterio.open(path) as dataset:
        height, width = dataset.shape
        is_striped = dataset.block_shapes[0][1] == width
    row_step, column_step = (256, width) if is_striped else (1_024, 1_024)
    for top in range(0, height, row_step):
        for left in range(0, width, column_step):
            yield (top, min(top + row_step, height)), (left, min(left + column_step, width))


def _read_window(path, window):
    with rasterio.open(path) as dataset:
        dataset.read(window=window)


def _open_odc_cube(assets_by_item, grid_path, chunk_size):
    """Return a lazy cube. Each item maps its asset names to a path, a band count and a dtype."""
    odc.stac.configure_rio(cloud_defaults=True)
    with (
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"),
        rasterio.open(grid_path) as dataset,
    ):
        geobox = GeoBox(dataset.shape, dataset.transform, dataset.crs)
    footprint = geobox.geographic_extent
    items = []
    for day, assets in enumerate(assets_by_item, 1):
        bounds = list(footprint.boundingbox)
        item = pystac.Item(str(day), footprint.json, bounds, datetime(2023, 1, day), {})
        item.stac_extensions = [_RASTER_EXTENSION]
        for name, (path, band_count, dtype) in assets.items():
            fields = {"raster:bands": [{"data_type": dtype}] * band_count}
            asset = pystac.Asset(path, None, None, pystac.MediaType.COG, ["data"], fields)
            item.add_asset(name, asset)
        items.append(item)
    return odc.stac.load(items, geobox=geobox, chunks={"x": chunk_size, "y": chunk_size})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
