"""Pixel grids, and nearest-neighbour mapping between them."""

import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.windows import Window

from leansvm import classify_raster
from leansvm.raster.grid import Grid
from leansvm.raster.planning.extent import compute_footprint
from leansvm.raster.reading.reader import open_scene
from leansvm.raster.scene import build_band_scene
from tests import world
from tests.deliveries import TRUTH, VALUES
from tests.raster.scenes import list_bands, plan_images, read_features
from tests.world import TRANSFORM, write_raster


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(top=st.integers(0, 80), left=st.integers(0, 110), size=st.integers(1, 10))
def test_reprojected_band_reads_nearest_pixel_in_any_window(top, left, size):
    (west,), (north,) = warp.transform(world.CRS, "EPSG:4326", [500_200], [5_000_050])
    degrees = Affine(2e-4, 0, west, 0, -2e-4, north)
    numbers = np.arange(1, 1_601, dtype="uint16").reshape(40, 40)
    files = [
        write_raster("a.tif", TRUTH),
        write_raster("b.tif", numbers, crs="EPSG:4326", transform=degrees),
    ]
    with open_scene(plan_images(files)) as reader:
        pixels = reader.read(Window(left, top, size, size))
    rows, columns = np.indices((size, size)).reshape(2, -1) + np.array([[top], [left]]) + 0.5
    positions = ~degrees @ np.array(
        warp.transform(world.CRS, "EPSG:4326", *TRANSFORM @ (columns, rows))
    )
    column, row = np.floor(positions).astype(int)
    inside = (column >= 0) & (column < 40) & (row >= 0) & (row < 40)
    assert np.array_equal(pixels.invalid.ravel(), ~inside)
    assert np.array_equal(pixels.values[1].ravel()[inside], numbers[row[inside], column[inside]])


def test_tile_in_another_zone_reads_pixel_under_each_centre():
    (x,), (y,) = warp.transform(world.CRS, "EPSG:32634", [501_100], [5_000_000])
    east = Affine(10, 0, round(x), 0, -10, round(y))
    numbers = np.arange(1, 3_601, dtype="float32").reshape(60, 60)
    files = [write_raster("w.tif", np.full(TRUTH.shape, np.nan, "float32"))]
    files.append(write_raster("e.tif", numbers, crs="EPSG:32634", transform=east))
    grid = plan_images(files, composite="all", crs=32633).grid
    rows, columns = np.indices((grid.height, grid.width)).reshape(2, -1) + 0.5
    centres = warp.transform(world.CRS, "EPSG:32634", *grid.transform @ (columns, rows))
    column, row = np.floor(~east @ np.array(centres)).astype(int)
    inside = (column >= 0) & (column < 60) & (row >= 0) & (row < 60)
    expected = np.where(inside, numbers[row.clip(0, 59), column.clip(0, 59)], np.nan)
    assert inside.sum() > 3_550
    for side in (23, 200):
        np.testing.assert_array_equal(
            read_features(files, side, composite="all", crs=32633).ravel(), expected
        )


def test_world_map_wraps_past_180_degrees():
    numbers = np.arange(360, dtype="uint16")[None]
    georeferencing = {"crs": "EPSG:4326", "transform": Affine(1, 0, -180, 0, -1, 1)}
    band = list_bands([write_raster("world.tif", numbers, **georeferencing)])[0]
    georeferencing["transform"] = Affine(1, 0, 178, 0, -1, 1)
    grid = list_bands([write_raster("s.tif", numbers[:, :4], **georeferencing)])[0].raster.grid
    assert compute_footprint(band.raster, grid) == grid.window
    with open_scene(build_band_scene(band, grid)) as reader:
        assert reader.read(grid.window).values.ravel().tolist() == [358, 359, 0, 1]


@pytest.mark.parametrize(
    "georeferencing",
    [
        {"crs": "+proj=eqearth +lon_0=20"},
        {
            "crs": CRS(),
            "transform": None,
            "gcps": [GroundControlPoint(n, n % 2, n, 1) for n in range(4)],
        },
        {"transform": None, "gcps": [GroundControlPoint(n, n % 2, n, 1) for n in range(12_000)]},
    ],
)
def test_georeferencing_beyond_tiff_tags_is_preserved(model, georeferencing):
    write_raster("s.tif", VALUES, **georeferencing)
    for sidecar in Path().glob("s.tif.aux.xml"):  # rasterio leaves freed memory in the points' ids
        sidecar.write_bytes(re.sub(rb'Id="[^"]*"', b'Id="point"', sidecar.read_bytes()))
    classify_raster(model, "s.tif", "map.tif", confidence=True)
    actual = []
    for name in ("s.tif", "map.tif", "map.confidence.tif"):
        with rasterio.open(name) as dataset:
            actual.append((dataset.crs, [(point.row, point.x) for point in dataset.gcps[0]]))
    assert any(actual[0]) and actual[1:] == [actual[0]] * 2
    assert not re.search(rb'Id="[^"]', Path("map.tif.aux.xml").read_bytes())


def test_only_unprojectable_points_become_nan():
    points = np.array([[15.0, 45.0], [15.0, 95.0], [15.1, 45.0]])
    actual = Grid(1, 1, TRANSFORM, world.CRS).to_pixels(points, "EPSG:4326")
    assert np.isnan(actual).any(axis=1).tolist() == [False, True, False]


def test_points_in_an_unrelated_crs_become_nan():
    local_crs = 'LOCAL_CS["site",UNIT["metre",1]]'
    assert np.isnan(Grid(1, 1, TRANSFORM, world.CRS).to_pixels(np.ones((9, 2)), local_crs)).all()
