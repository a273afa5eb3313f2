"""A scene's grid, from its files and the area of interest."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio import Affine, warp

from leansvm import InputError, classify_raster
from tests import world
from tests.deliveries import TRUTH, VALUES
from tests.raster.scenes import build_expected_map, classify_image, list_bands, plan_images
from tests.world import TRANSFORM, read_raster, write_raster


def test_bands_of_different_resolutions_and_extents_are_aligned(model):
    coarse = VALUES[0, ::2, ::2].astype("float32")
    coarse[3, 4] = -3.4e38
    shifted = VALUES[2, 10:, :100].astype("int16")
    files = [
        write_raster("0.tif", coarse, transform=TRANSFORM @ Affine.scale(2), nodata=-3.4e38),
        write_raster("1.tif", VALUES[1]),
        write_raster("2.tif", shifted, transform=TRANSFORM @ Affine.translation(0, 10), nodata=-1),
        write_raster("3.tif", VALUES[3, ::-1], transform=TRANSFORM @ Affine(1, 0, 0, 0, -1, 90)),
    ]
    assert np.array_equal(
        classify_image(model, files),
        build_expected_map(np.s_[6:8, 8:10], np.s_[:10], np.s_[:, 100:]),
    )
    with rasterio.open("map.tif") as result:
        assert result.transform == TRANSFORM


def test_aoi_crops_the_map_on_the_scene_grid(model):
    write_raster("s.tif", VALUES)
    assert np.array_equal(
        classify_image(model, "s.tif", aoi=world.make_box(20, 10, 50, 30).bounds),
        TRUTH[10:30, 20:50],
    )
    world.write_vectors(
        "aoi.gpkg", [world.make_box(20, 10, 50, 30) - world.make_box(20, 10, 30, 15)], [1]
    )
    assert np.array_equal(
        classify_image(model, "s.tif", aoi="aoi.gpkg"),
        build_expected_map(np.s_[10:15, 20:30])[10:30, 20:50],
    )
    with rasterio.open("map.tif") as result:
        assert result.bounds == world.make_box(20, 10, 50, 30).bounds


def test_scene_over_the_size_limit_is_rejected(model):
    Path("huge.vrt").write_text(
        '<VRTDataset rasterXSize="2000000" rasterYSize="10">'
        + '<VRTRasterBand dataType="Byte"/>' * 4
        + "</VRTDataset>"
    )
    with pytest.raises(InputError, match="limit of 1,000,000"):
        classify_raster(model, "huge.vrt", "map.tif")


@pytest.mark.parametrize(("degrees", "finest"), [(0.00012, "utm.tif"), (0.0001, "degrees.tif")])
def test_finest_grid_is_chosen_by_ground_area(degrees, finest):
    (west,), (north,) = warp.transform(world.CRS, "EPSG:4326", [TRANSFORM.c], [TRANSFORM.f])
    grid = Affine(degrees, 0, west, 0, -degrees, north)
    files = [
        write_raster("degrees.tif", TRUTH, crs="EPSG:4326", transform=grid),
        write_raster("utm.tif", TRUTH),
    ]
    actual = plan_images(files).grid
    assert actual.transform == list_bands([finest])[0].raster.grid.transform


def test_tiles_are_rejected_as_a_stack_and_joined_by_a_composite(model):
    files = [
        write_raster(
            f"{left}.tif",
            VALUES[..., left:right],
            transform=TRANSFORM @ Affine.translation(left, 0),
        )
        for left, right in ((50, 120), (0, 70))
    ]
    with pytest.raises(InputError, match="--composite all"):
        plan_images(files)
    classify_raster(model, files, "map.tif", composite="all", chunk_size=32)
    assert np.array_equal(read_raster("map.tif"), TRUTH)
    classify_raster(
        model,
        files,
        "map.tif",
        composite="all",
        resolution=30,
        aoi=world.make_box(30, 0, 90, 60).bounds,
    )
    assert np.array_equal(read_raster("map.tif"), TRUTH[1:60:3, 31:90:3])
