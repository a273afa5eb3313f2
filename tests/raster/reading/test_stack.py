"""Undeclared nodata, and zeros that are measurements."""

import numpy as np
import pytest
from rasterio.windows import Window

from leansvm import classify_raster
from leansvm.raster.reading.reader import open_scene
from tests.deliveries import TRUTH, VALUES, write_nested_raster
from tests.raster.scenes import build_expected_map, classify_image, plan_images, read_features
from tests.world import read_raster, write_raster

ROWS, COLUMNS = np.indices(TRUTH.shape)
BORDER = COLUMNS > 100 - ROWS // 4
HEIGHTS = (300 + ROWS + COLUMNS / 7).astype("float32")


def read_invalid(*arrays):
    files = [write_raster(f"{index}.tif", values) for index, values in enumerate(arrays)]
    with open_scene(plan_images(files)) as reader:
        return np.vstack([reader.read(Window(0, top, 120, 30)).invalid for top in (0, 30, 60)])


@pytest.mark.parametrize(
    "arrays",
    [
        (VALUES * ~BORDER, HEIGHTS),
        (VALUES, VALUES * ~BORDER),
        (*VALUES * ~BORDER, HEIGHTS),
        (*VALUES[:3], VALUES[3] * ~BORDER),
        (np.concatenate([VALUES, VALUES * ~BORDER]),),
        (VALUES, np.where(BORDER, -9_999, HEIGHTS)),
    ],
)
def test_undeclared_nodata_is_found_in_one_image_date_or_band(arrays):
    assert np.array_equal(read_invalid(*arrays), BORDER)


@pytest.mark.parametrize(
    "layer",
    [
        np.maximum(100 - ROWS // 4 - COLUMNS, 0).astype("int16"),  # a coast
        (~BORDER).astype("uint8"),  # an indicator
        np.where(BORDER, 0, 3 + ROWS // 3).astype("uint8"),  # a canopy's height
        np.stack(
            [np.where(BORDER, 0, ROWS / 9), np.where(BORDER, 0, COLUMNS / 3)]
        ),  # slope, aspect
    ],
)
def test_measured_zeros_stay_valid(layer):
    assert not read_invalid(VALUES, layer).any()


def test_layer_with_many_zeros_has_no_nodata():
    cover = np.where(TRUTH == 2, VALUES[0] % 70 + 30, 0).astype("uint8")
    actual = read_features(
        [write_nested_raster("scene.tif", VALUES), write_nested_raster("treecover.tif", cover)]
    )
    assert np.array_equal(actual[4], cover)


def test_zero_border_is_nodata_unless_disabled(model):
    values = VALUES.copy()
    values[:, :4], values[0, 50, 50] = 0, 0
    result = classify_raster(model, write_raster("s.tif", values), "map.tif")
    assert (result.fill, result.missing) == (480, 480) and read_raster("map.tif")[50, 50]
    assert classify_image(model, "s.tif", nodata="none").all()


@pytest.mark.parametrize(
    ("dtype", "sentinel"), [("int16", -9999), ("int16", -32768), ("f4", -3.4e38)]
)
def test_sentinels_are_nodata_without_a_tag(model, dtype, sentinel):
    values = VALUES.astype(dtype)
    values[:, :7] = sentinel
    assert np.array_equal(
        classify_image(model, write_raster("s.tif", values)), build_expected_map(np.s_[:7])
    )
