"""Finding images, and resolving the files of a scene."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from leansvm.config.options import ReadOptions
from leansvm.raster.discovery import find_images, resolve_scene_input
from leansvm.storage.paths import Location
from tests import deliveries, world
from tests.deliveries import CLEAR_MAP, TRUTH, VALUES, write_nested_raster
from tests.raster.scenes import read_features, write_job
from tests.world import read_raster, write_raster


def resolve_names(names, extra=(), **options):
    read_options = ReadOptions(**options)
    images = find_images(names, read_options)
    return resolve_scene_input(images, read_options, extra=[*map(Location.parse, extra)])


def test_scene_input_lists_images_then_extra_then_masks_then_aoi():
    world.write_training_data()
    write_nested_raster("masks/cloud.tif", TRUTH)
    world.write_vectors("aoi.gpkg", [world.make_box(0, 0, 9, 9)], [1])
    scene_input = resolve_names(["scene.tif"], ["labels.gpkg"], mask="masks", aoi="aoi.gpkg")
    actual = [file.location.name for file in scene_input.files]
    assert actual == ["scene.tif", "labels.gpkg", "cloud.tif", "aoi.gpkg"]


def test_file_with_two_roles_is_requested_once(server):
    url = f"{server.url}/{write_raster('s.tif', TRUTH)}"
    resolve_names([url], [url], mask=url)
    assert [path for _, _, path in server.pop_requests()].count("/s.tif") == 1


@pytest.mark.parametrize("is_archived", [False, True])
def test_remote_product_is_not_requested_again_after_discovery(server, is_archived):
    product = deliveries.write_landsat()
    if is_archived:
        product = Path(shutil.make_archive("download", "zip", product)).name
    images = find_images([f"{server.url}/{product}"], ReadOptions())
    server.pop_requests()
    assert len(resolve_scene_input(images, ReadOptions()).files) >= 5
    assert not server.pop_requests()


def test_tile_delivered_in_two_parts_is_read_whole():
    for strip, absent in (("north", np.s_[:, 46:]), ("south", np.s_[:, :46])):
        values = VALUES.copy()
        values[absent] = 0
        product = deliveries.write_safe("in", baseline="0300", values=values)
        metadata = product / "MTD_MSIL2A.xml"
        metadata.write_text(metadata.read_text().replace("/G/", f"/{strip}/"))
        (product / "GRANULE/G").rename(product / "GRANULE" / strip)
        product.rename(product.with_stem(f"{product.stem}_{strip}"))
    expected = np.where(deliveries.CLOUD, np.nan, VALUES / 1e4)
    np.testing.assert_allclose(read_features(["in"], composite="all"), expected, atol=1e-6)


def test_run_classifies_new_and_reprocessed_products_and_reports_partial_ones(cli):
    deliveries.make_reflectance_model().save("model.json")
    Path("job.yaml").write_text(
        "model: model.json\nclassify: {inputs: in/*, output: 'out/{tile}_{date}.tif'}"
    )
    deliveries.write_safe("in", "20230601", "0400")
    deliveries.write_safe("in", "20230606")
    assert len(cli("run job.yaml --json").json["classified"]) == 2
    deliveries.write_safe("in", "20230601", "0500", values=VALUES[:, :, ::-1])
    deliveries.write_safe("in", "20230611")
    partial = Path(
        shutil.make_archive("in/S2A_half", "zip", ".", deliveries.write_safe(day="20230616"))
    )
    partial.write_bytes(partial.read_bytes()[:20_000])
    outcome = cli("run job.yaml")
    outcome.assert_refused("S2A_half.zip", "truncated")
    assert "2 classified, 1 up to date, 1 failed" in outcome.err
    assert np.array_equal(read_raster("out/T33TWL_2023-06-01.tif"), CLEAR_MAP[:, ::-1])
    assert np.array_equal(read_raster("out/T33TWL_2023-06-11.tif"), CLEAR_MAP)


def test_incomplete_product_is_reported_and_left_out_of_composite(cli):
    deliveries.make_reflectance_model().save("model.json")
    section = {"inputs": "in/*", "output": "out/{tile}.tif", "composite": "all"}
    write_job({"model": "model.json", "classify": section})
    deliveries.write_safe("in")
    next(deliveries.write_safe("in", "20230606").rglob("*B04*")).unlink()
    outcome = cli("run job.yaml")
    assert outcome.status != 0 and "20230606" in outcome.err and "download it again" in outcome.err
    assert np.array_equal(world.read_raster("out/T33TWL.tif"), np.where(deliveries.CLOUD, 0, TRUTH))


def test_new_observation_updates_only_its_tile(cli):
    deliveries.make_reflectance_model().save("model.json")
    section = {
        "inputs": "in/*",
        "output": "out/{tile}.tif",
        "composite": "all",
        "dates": "2023-01-01/2023-12-31",
    }
    write_job({"model": "model.json", "classify": section})
    deliveries.write_safe("in")
    deliveries.write_safe("in", tile="T33TXL")
    assert len(cli("run job.yaml --json").json["classified"]) == 2
    deliveries.write_safe("in", "20230606")
    deliveries.write_safe("in", "20240606", tile="T33TXL")
    (result,) = cli("run job.yaml --json").json["classified"]
    assert (Path(result["outputs"][0]).name, result["observations"]) == ("T33TWL.tif", 2)
