"""A simulated cloudy time series of two years and two tiles, as HLS granules and STAC Items."""

import json
import logging
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio import Affine, warp

from leansvm.demo.scene import (
    CRS,
    SPECTRAL_MODES,
    simulate_landscape,
    simulate_random_field,
    simulate_reflectance,
    write_labels,
    write_raster,
)

logger = logging.getLogger(__name__)

_SIZE = 360  # pixels on a side
_TRANSFORM = Affine(30, 0, 500_010, 0, -30, 5_200_020)
_TILE_COLUMNS = {"T33TWM": (0, 200), "T33TXM": (160, 360)}  # the tiles overlap
_DATES = [date(year, 1, 1) + timedelta(day) for year in (2023, 2024) for day in range(15, 365, 40)]
_BAND_NAMES = "B02", "B03", "B04", "B05", "B06", "B07"
_VEGETATION_RESPONSE = np.array([-0.3, -0.1, -0.6, 1.0, -0.2, -0.4])  # relative change by band
_AMPLITUDES = {"water": 0.0, "forest": 0.15, "grassland": 0.2, "cropland": 0.45, "urban": 0.02}
_PEAK_DAY_OF_YEAR = 190
_CLOUD_THRESHOLD = 0.6  # standard deviations of a random field: about a quarter of each image
_CLOUD_REFLECTANCE = 6_000
_BAND_NODATA = -9_999
_FMASK_CLOUD, _FMASK_CLEAR, _FMASK_NODATA = 66, 64, 255


def write_season(directory: Path) -> None:
    """Write `granules/`, `items.json` and `labels.gpkg` to `directory`."""
    logger.info("simulating %d dates of %d tiles in %s", len(_DATES), len(_TILE_COLUMNS), directory)
    rng = np.random.default_rng(0)
    classes, parcels = simulate_landscape(_SIZE, rng)
    mean_reflectance = simulate_reflectance(classes, parcels, rng)
    amplitudes = np.array([_AMPLITUDES[name] for name in SPECTRAL_MODES])[classes]
    items = []
    for day in _DATES:
        phase = np.cos(2 * np.pi * (day.timetuple().tm_yday - _PEAK_DAY_OF_YEAR) / 365)
        values = mean_reflectance * (1 + phase * amplitudes * _VEGETATION_RESPONSE[:, None, None])
        values += rng.normal(0, 40, values.shape)
        is_cloud = simulate_random_field(_SIZE, 6, rng) > _CLOUD_THRESHOLD
        bands = np.where(is_cloud, _CLOUD_REFLECTANCE, values).astype(np.int16)
        assets = dict(zip(_BAND_NAMES, bands, strict=True))
        assets["Fmask"] = np.where(is_cloud, _FMASK_CLOUD, _FMASK_CLEAR).astype(np.uint8)
        items += [_write_granule(directory, tile, day, assets) for tile in _TILE_COLUMNS]
    collection = {"type": "FeatureCollection", "features": items}
    (directory / "items.json").write_text(json.dumps(collection))
    write_labels(directory / "labels.gpkg", classes, _TRANSFORM, rng)


def _write_granule(
    directory: Path, tile: str, day: date, assets: dict[str, NDArray[Any]]
) -> dict[str, Any]:
    """Write the columns of `assets` that `tile` covers, and return the granule's STAC Item."""
    name = f"HLS.L30.{tile}.{day:%Y%j}T100000.v2.0"
    left, right = _TILE_COLUMNS[tile]
    transform = _TRANSFORM @ Affine.translation(left, 0)
    hrefs = {key: f"granules/{name}/{name}.{key}.tif" for key in assets}
    (directory / "granules" / name).mkdir(parents=True)
    for key, values in assets.items():
        nodata = _FMASK_NODATA if key == "Fmask" else _BAND_NODATA
        write_raster(directory / hrefs[key], values[None, :, left:right], transform, nodata=nodata)
    bounds = *(transform @ (0, _SIZE)), *(transform @ (right - left, 0))
    west, south, east, north = warp.transform_bounds(CRS, "EPSG:4326", *bounds)
    ring = [(west, south), (east, south), (east, north), (west, north), (west, south)]
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": name,
        "bbox": [west, south, east, north],
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"datetime": f"{day}T10:00:00Z", "title": "Simulated by leansvm demo"},
        "assets": {key: {"href": href} for key, href in hrefs.items()},
        "links": [],
    }
