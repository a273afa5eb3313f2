"""Interpreting mask files, and pairing them with images."""

import numpy as np
import pytest
from rasterio import Affine

from leansvm import InputError
from tests.deliveries import CLEAR_MAP, CLOUD, TRUTH, VALUES, write_nested_raster
from tests.raster.scenes import (
    DAYS,
    TIME_SERIES,
    build_expected_map,
    classify_image,
    plan_images,
    read_features,
    train_on_images,
)
from tests.world import TRANSFORM, read_raster, write_raster

SEASONS = VALUES, VALUES[::-1]
EAST = {"transform": TRANSFORM @ Affine.translation(60, 0)}


def test_coarse_mask_excludes_mask_values(model):
    scl = np.full((45, 60), 4, "uint8")
    scl[:5, :5], scl[10, 10] = 9, 3
    write_raster("scl.tif", scl, transform=TRANSFORM @ Affine.scale(2))
    result = classify_image(
        model, write_raster("s.tif", VALUES), mask="scl.tif", mask_values=[3, 9]
    )
    assert np.array_equal(result, build_expected_map(np.s_[:10, :10], np.s_[20:22, 20:22]))


@pytest.mark.parametrize(
    ("name", "cloud", "clear", "rule"),
    [
        ("LC08_QA_PIXEL", 23_888, 21_952, {"mask_bits": [3, 4]}),
        ("T33TWL_SCL_20m", 9, 4, {"mask_values": [9]}),
        ("HLS.S30.T33TWL.Fmask", 66, 96, {"mask_bits": [1]}),
    ],
)
def test_mask_rule_comes_from_file_name_or_options(model, name, cloud, clear, rule):
    codes, image = np.where(CLOUD, cloud, clear).astype("uint16"), write_raster("s.tif", VALUES)
    assert np.array_equal(
        classify_image(model, image, mask=write_raster(f"{name}.tif", codes)), CLEAR_MAP
    )
    with pytest.raises(InputError, match=f"holds.*{clear}.*--mask-values.*--mask-bits"):
        classify_image(model, image, mask=write_raster("flags.tif", codes))
    assert np.array_equal(classify_image(model, image, mask="flags.tif", **rule), CLEAR_MAP)


def test_each_date_has_its_mask_and_max_missing_keeps_the_other(cli):
    files = [write_raster(f"{index}.tif", values) for index, values in enumerate(SEASONS)]
    assert train_on_images(cli, *files).status == 0
    left = np.indices(TRUTH.shape)[1] < 30
    masks = [
        write_raster(f"m{index}.tif", values.astype("uint8"))
        for index, values in enumerate((CLOUD, left))
    ]
    command = (
        "classify m.json -o map.tif --json --image 0.tif --mask m0.tif --image 1.tif --mask m1.tif"
    )
    assert cli(command).json["incomplete"] == (CLOUD ^ left).sum()
    assert np.array_equal(read_raster("map.tif") == 0, CLOUD | left)
    assert cli(command, "--max-missing", 0.5).json["gaps"] == (CLOUD ^ left).sum()
    assert np.array_equal(read_raster("map.tif"), np.where(CLOUD & left, 0, TRUTH))
    cli(command, "--mask", write_raster("m2.tif", read_raster(masks[0]))).assert_refused(
        "3 mask bands", "2 image"
    )


def test_masks_are_paired_by_footprint():
    cloud = np.random.default_rng(0).random(TRUTH.shape) < 0.3
    for tile, columns, georeferencing in (("w", np.s_[:60], {}), ("e", np.s_[60:], EAST)):
        write_nested_raster(f"in/{tile}_{DAYS[0]}.tif", VALUES[..., columns], **georeferencing)
        write_nested_raster(
            f"masks/{tile}_{DAYS[0]}.tif", cloud[:, columns].astype("uint8"), **georeferencing
        )
    actual = read_features(["in"], composite="all", mask="masks")
    np.testing.assert_array_equal(actual, np.where(cloud, np.nan, VALUES))


def test_mask_of_another_day_is_rejected():
    for day, values in zip(DAYS, TIME_SERIES, strict=True):
        write_nested_raster(f"in/s_{day}.tif", values)
    write_nested_raster(f"masks/c_{DAYS[0]}.tif", np.zeros_like(TRUTH))
    with pytest.raises(InputError, match="mask"):
        read_features(["in"], composite="all", mask=f"masks/c_{DAYS[0]}.tif")


def test_mask_values_without_a_mask_are_rejected():
    with pytest.raises(InputError, match="need a mask file"):
        plan_images([write_raster("s.tif", VALUES)], mask_values=(3,))
