"""Which pixels count, and the errors that explain an empty result."""

import numpy as np
import pytest

from leansvm import InputError, classify_raster
from tests.deliveries import TRUTH, VALUES
from tests.raster.scenes import build_expected_map, classify_image, train_on_images
from tests.world import write_raster


def test_pixel_needs_every_band_valid_and_finite(model):
    values = VALUES.astype("float32")
    values[1, 5, 5], values[3, 6, 6], values[0, 7, 7], values[:, 32:64, :32] = (
        np.nan,
        np.inf,
        -1,
        -1,
    )
    expected = build_expected_map((5, 5), (6, 6), (7, 7), np.s_[32:64, :32])
    assert np.array_equal(
        classify_image(model, write_raster("s.tif", values, nodata=-1), chunk_size=32), expected
    )


def test_nodata_and_valid_range_options_exclude_pixels(model):
    values = VALUES.copy()
    values[0, 1, 1], values[2, 2, 2] = 9_999, 20_000
    write_raster("s.tif", values)
    assert np.array_equal(
        classify_image(model, "s.tif", nodata=9_999, valid_range=(0, 10_000)),
        build_expected_map((1, 1), (2, 2)),
    )


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", 255), ("f4", np.nan)])
def test_mask_with_ambiguous_nodata_needs_mask_values(model, dtype, nodata):
    clouds = np.full(TRUTH.shape, nodata, dtype)
    clouds[:7] = 1
    image, mask = write_raster("s.tif", VALUES), write_raster("m.tif", clouds, nodata=nodata)
    with pytest.raises(InputError, match="--mask-values"):
        classify_image(model, image, mask=mask)
    assert np.array_equal(
        classify_image(model, image, mask=mask, mask_values=[1]), build_expected_map(np.s_[:7])
    )


@pytest.mark.parametrize(("factor", "cloud"), [(1, 1), (0, 0)])
def test_fully_masked_or_empty_scene_gives_an_empty_map(model, factor, cloud):
    mask = write_raster("m.tif", np.full(TRUTH.shape, cloud, "uint8"), nodata=255)
    assert not classify_image(model, write_raster("s.tif", factor * VALUES), mask=mask).any()


def test_empty_band_is_reported_with_the_usable_bands(cli):
    values = VALUES.copy()
    values[2] = 0
    train_on_images(cli, write_raster("s.tif", values, nodata=0)).assert_refused(
        "band 3", "--bands 1,2,4"
    )


def test_white_border_gets_a_note(model):
    border = np.indices(TRUTH.shape)[1] > 100
    write_raster("s.tif", np.where(border, 65_535, VALUES).astype("uint16"))
    assert "--nodata 65535" in classify_raster(model, "s.tif", "map.tif").notes[0]
    assert classify_raster(model, "s.tif", "map.tif", nodata=65_535).missing == border.sum()
