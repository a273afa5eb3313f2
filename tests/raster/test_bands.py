"""Band names, scales and nodata from the headers of files."""

import numpy as np
import pytest
import rasterio

from leansvm.raster.reading.reader import open_scene
from tests.deliveries import TRUTH, VALUES
from tests.raster.scenes import (
    build_expected_map,
    classify_image,
    list_bands,
    plan_images,
    train_on_images,
)
from tests.world import write_raster


@pytest.mark.parametrize(
    ("file", "description", "name"),
    [
        ("T33UUP_20200101_B8A_20m.tif", None, "B8A"),
        ("LC08_L2SP_SR_B4.TIF", "Band 1", "SR_B4"),
        ("B02.tif", "blue", "blue"),
        ("CUB02_lab12.tif", "", None),
        ("ndvi.tif", "2013-09-14", None),
        ("B2_B3_ratio.tif", "Band 8", None),
    ],
)
def test_band_name_comes_from_description_or_file_name(file, description, name):
    write_raster(file, TRUTH, [description] if description else None)
    assert list_bands([file])[0].feature.name == name


def test_declared_and_configured_scales_are_applied(model):
    with rasterio.open(write_raster("s.tif", VALUES * 2 + 1_000), "r+") as dataset:
        dataset.scales, dataset.offsets = [0.5] * 4, [-500] * 4
    assert np.array_equal(classify_image(model, "s.tif"), TRUTH)
    assert np.array_equal(
        classify_image(model, write_raster("s.tif", VALUES / 1e4), scale=1e4), TRUTH
    )


def test_alpha_tag_masks_only_if_band_holds_transparency():
    byte_values = (VALUES // 16).astype("uint8")
    with rasterio.open(write_raster("nir.tif", byte_values)) as dataset:
        assert dataset.colorinterp[3].name == "alpha"
    assert len(list_bands(["nir.tif"])) == 4
    byte_values[3] = np.where(TRUTH == 1, 0, 255)
    scene = plan_images([write_raster("rgba.tif", byte_values)])
    with open_scene(scene) as reader:
        pixels = reader.read(scene.grid.window)
    assert len(pixels.values) == 3 and np.array_equal(pixels.invalid, TRUTH == 1)


def test_mistagged_alpha_masks_nothing_when_reprojected(cli):
    write_raster("s.tif", (VALUES // 16).astype("uint8"))
    assert train_on_images(cli, "s.tif").status == 0
    summary = cli("classify m.json --image s.tif -o map.tif --crs EPSG:32634 --json").json
    assert summary["classified"] == pytest.approx(TRUTH.size, rel=0.02)


def test_rounded_joint_and_alpha_nodata_are_honoured(model):
    rounded, jointly = VALUES.astype("f4"), VALUES.copy()
    rounded[:, :7], jointly[:, :7] = np.finfo("f4").min, 255
    alpha = np.concatenate([VALUES, np.full((1, *TRUTH.shape), 32767)]).astype("int16")
    alpha[-1, :7] = 0
    write_raster("rounded.tif", rounded, nodata=-3.40282e38)
    with rasterio.open(write_raster("jointly.tif", jointly), "r+") as dataset:
        dataset.update_tags(NODATA_VALUES="255 255 255 255")
    with rasterio.open(write_raster("alpha.tif", alpha), "r+") as dataset:
        dataset.colorinterp = [*dataset.colorinterp[:4], rasterio.enums.ColorInterp.alpha]
    for image in ("rounded.tif", "jointly.tif", "alpha.tif"):
        assert np.array_equal(classify_image(model, image), build_expected_map(np.s_[:7])), image
