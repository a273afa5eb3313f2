"""Label rasters give the expected pixels, classes, groups and notes."""

import numpy as np
import pytest
from rasterio import Affine
from scipy import ndimage

from leansvm import InputError
from leansvm.sampling.raster_labels import plan_raster_labels
from leansvm.storage.files import resolve_file
from leansvm.storage.paths import Location
from tests.sampling.helpers import (
    GRID,
    POSITIONS,
    assert_groups_are_patches,
    build_expected_codes,
    build_label_raster,
    rasterize_samples,
)
from tests.world import TRANSFORM, make_box, write_raster


@pytest.mark.parametrize("is_georeferenced", [True, False])
def test_aoi_keeps_ungeoreferenced_labels_aligned(draw, is_georeferenced):
    no_georeferencing = {"crs": None, "transform": None}
    write_raster("scene.tif", POSITIONS, **({} if is_georeferenced else no_georeferencing))
    write_raster("labels.tif", build_label_raster(), **no_georeferencing)
    expected = build_expected_codes()
    expected[:10], expected[:, :15] = -1, -1
    aoi = make_box(15, 10, 120, 90).bounds if is_georeferenced else (15, 10, 120, 90)
    assert np.array_equal(rasterize_samples(draw("labels.tif", aoi=aoi)), expected)


def test_coarser_raster_has_class_zero_only_with_declared_nodata(draw):
    coarse = np.array([[0, 1, 255], [2, 0, 1]], "uint8")
    transform = TRANSFORM @ Affine.translation(20, 10) @ Affine.scale(5)
    for nodata, unlabelled in ((255, 255), (None, 0)):
        expected = np.full((90, 120), -1)
        expected[10:20, 20:35] = (
            np.where(coarse == unlabelled, -1, coarse.astype(int)).repeat(5, 0).repeat(5, 1)
        )
        assert np.array_equal(
            rasterize_samples(
                draw(write_raster("labels.tif", coarse, transform=transform, nodata=nodata))
            ),
            expected,
        )


def test_classes_lost_by_resampling_are_reported(draw):
    fine = np.zeros((60, 600), "uint8")
    fine[:9, :9], fine[20:29, :9], fine[:9, 500:], fine[39::3, :90] = 1, 2, 7, 9
    transform = TRANSFORM @ Affine.scale(1 / 3)
    notes = " ".join(draw(write_raster("labels.tif", fine, transform=transform)).notes)
    assert "NOT in the model: 7, 9." in notes and "0 is unlabelled" in notes


@pytest.mark.parametrize(("left", "expects_note"), [(20, False), (110, True)])
def test_raster_beyond_scene_is_reported(draw, left, expects_note):
    values = np.tile(np.array([[1], [2]], "uint8"), (1, 30))
    transform = TRANSFORM @ Affine.translation(left, 10)
    notes = draw(write_raster("labels.tif", values, transform=transform)).notes
    assert any("labels.tif beyond the scene" in note for note in notes) == expects_note


@pytest.mark.parametrize("seed", range(3))
def test_connected_patches_are_groups_across_windows(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(90, 120)), 1.5)
    codes = np.digitize(noise, [-0.1, 0.1]).astype("uint8") - 1  # 255, 0 and 1
    file = resolve_file(Location.parse(write_raster("labels.tif", codes)))
    assert_groups_are_patches(plan_raster_labels(file, GRID, (32, 32)).windows, codes)


@pytest.mark.parametrize(("unlabelled", "nodata"), [(0, None), (0, 0), (255, 255)])
def test_each_rgb_colour_is_a_class(draw, unlabelled, nodata):
    colours = np.array([[unlabelled] * 3, [0, 0, 255], [0, 255, 0], [255, 0, 0]], "uint8")
    values = colours[build_label_raster()].transpose(2, 0, 1)
    samples = draw(write_raster("labels.tif", values, nodata=nodata, photometric="RGB"))
    assert np.array_equal(rasterize_samples(samples), build_expected_codes())
    assert [class_.colour for class_ in samples.classes] == ["#0000ff", "#00ff00", "#ff0000"]


def test_black_is_a_class_with_alpha_band(draw):
    colours = np.array([[0, 0, 0, 0], [0, 0, 0, 255], [0, 255, 0, 255], [255, 0, 0, 255]], "uint8")
    values = colours[build_label_raster()].transpose(2, 0, 1)
    assert np.array_equal(
        rasterize_samples(draw(write_raster("labels.png", values, driver="PNG"))),
        build_expected_codes(),
    )


def test_too_many_colours_are_rejected(draw):
    values = np.random.default_rng(0).integers(256, size=(3, 90, 120), dtype="uint8")
    with pytest.raises(InputError, match="over 250 colours"):
        draw(write_raster("labels.tif", values))
