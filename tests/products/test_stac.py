"""STAC Items as products, and catalogue searches."""

import json
from pathlib import Path

import numpy as np
import pytest

from leansvm import InputError, classify_raster
from leansvm.config.options import StacOptions
from leansvm.products.stac import search_items
from leansvm.raster.discovery import discover_images
from leansvm.storage.paths import Location
from tests import deliveries, world
from tests.deliveries import CLEAR_MAP, VALUES, write_item
from tests.processes import FileServer
from tests.raster.scenes import (
    write_job,
)
from tests.world import QUICK_TRAINING_FLAGS, read_raster

NEW, OLD = {"s2:processing_baseline": "05.09"}, {"s2:processing_baseline": "02.12"}
DECLARED = {"raster:bands": [{"scale": 1e-4, "offset": -0.1}]}
EARTH_SEARCH = {"keys": deliveries.NAMES, "declared": DECLARED, **NEW}
APPLIED = "earthsearch:boa_offset_applied"


@pytest.fixture(scope="module")
def model():
    return deliveries.make_reflectance_model()


def classify_item(model, item, **options):
    Path("item.json").write_text(json.dumps(item))
    classify_raster(model, "item.json", "map.tif", **options)
    return read_raster("map.tif")


def write_catalogue_job(server, **options):
    search = {
        "url": f"{server.url}/stac",
        "collections": ["s2"],
        "sign": "tests.deliveries.sign_item",
    }
    section = {"stac": search, "dates": "2023-06-01/2023-06-30", "aoi": "aoi.gpkg"} | options
    world.write_vectors("aoi.gpkg", [world.make_box(0, 0, 120, 90)], [1])
    write_job({"model": "model.json", "classify": section})
    return "run job.yaml --json"


@pytest.mark.parametrize(
    "properties",
    [
        NEW,
        OLD | {"added": 0},
        {
            "declared": {"raster:scale": 1e-4, "raster:offset": -0.1},
            "keys": [f"{token}_10m" for token in deliveries.MSI],
        },
        EARTH_SEARCH,
        EARTH_SEARCH | {APPLIED: True, "added": 0},
        EARTH_SEARCH | {APPLIED: False, "added": 0},
        EARTH_SEARCH | {APPLIED: False},
    ],
)
def test_offset_follows_each_catalogue_convention(model, properties):
    assert np.array_equal(classify_item(model, write_item(**properties)), CLEAR_MAP)


def test_undecidable_offset_must_be_configured(model):
    item = write_item(**EARTH_SEARCH | {APPLIED: True})
    with pytest.raises(InputError, match=r"in doubt.*--offset -0\.1"):
        classify_item(model, item)
    assert np.array_equal(classify_item(model, item, offset=-0.1), CLEAR_MAP)


def test_real_items_are_described_without_reading_assets(data):
    files = list((data / "products/stac").iterdir())
    products = [image.product for file in files for image in discover_images(Location.parse(file))]
    assert len(products) > len(files) > 10
    for product in products:
        bands = {
            asset.bands[0].name: asset.bands[0] for asset in product.assets if asset.is_default
        }
        is_new = product.date.year > 2022
        expected = (
            (10, 1e-4, -0.1 * is_new) if product.name.startswith("S2") else (6, 2.75e-5, -0.2)
        )
        assert (len(bands), bands["red"].scale, bands["red"].offset) == expected, product.name
        assert product.quality_files and product.tile and not product.offset_check


def test_search_follows_pages_signs_lazily_and_skips_finished_items(cli, model, server):
    model.save("model.json")
    items = [
        write_item(f"2023-06-{day:02}", base=f"{server.url}/", **NEW) for day in (1, 6, 11, 16)
    ]
    elsewhere = items[0] | {"id": "elsewhere", "bbox": [0, 0, 1, 1]}
    listed = [*items[:3], elsewhere, write_item("2023-07-01", **NEW)]
    Path("items.json").write_text(json.dumps(listed))
    Path("required").write_text("sig=s3cret1")
    run = write_catalogue_job(server, output="out/{date}.tif")
    outcomes = [cli(run)]
    assert len(outcomes[0].json["classified"]) == 3
    Path("required").write_text("sig=s3cret2")
    Path("items.json").write_text(json.dumps([*listed, items[3]]))
    server.pop_requests()
    outcomes.append(cli(run, "--set", "classify.dates=2023-05-01/2023-06-29"))
    assert [result["outputs"][0][-14:] for result in outcomes[1].json["classified"]] == [
        "2023-06-16.tif"
    ]
    assert {path.split("/")[1] for _, _, path in server.pop_requests()} == {"stac", items[3]["id"]}
    assert np.array_equal(read_raster("out/2023-06-16.tif"), CLEAR_MAP)
    written = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not [text for text in (*written, str(outcomes).encode()) if b"s3cret" in text]


def test_training_and_composite_use_a_search(cli, server):
    world.write_training_data()
    items = [write_item(f"2023-06-{day:02}", base=f"{Path.cwd()}/", **NEW) for day in (1, 6, 11)]
    Path("items.json").write_text(json.dumps(items))
    search = {
        "stac": {"url": f"{server.url}/stac"},
        "dates": "2023-06-01/2023-06-30",
        "composite": "all",
    }
    job = {"train": search | {"labels": "labels.gpkg", "C": 10, "gamma": 0.25, "report": False}}
    write_job(job | {"classify": search | {"output": "map.tif"}})
    (result,) = cli("run job.yaml --json").json["classified"]
    assert result["observations"] == 3 and np.array_equal(read_raster("map.tif"), CLEAR_MAP)


def test_unknown_sensor_uses_declared_bands(cli):
    world.write_training_data()
    described = [{"name": name, "raster:scale": 1e-4} for name in deliveries.NAMES]
    assets = {"image": {"href": "scene.tif", "bands": described}, "thumbnail": {"href": "a.png"}}
    Path("item.json").write_text(json.dumps({"id": "x", "properties": {}, "assets": assets}))
    summary = cli(
        f"train --image item.json --labels labels.gpkg -o m.json {QUICK_TRAINING_FLAGS} --json"
    ).json
    assert summary["features"] == list(deliveries.NAMES)
    world.write_raster("plain.tif", VALUES / 1e4)
    assert cli("classify m.json --image plain.tif -o map.tif --json").json["unfamiliar"] < 0.1


def test_search_uses_the_gdal_proxy(server, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_PROXY", server.url)
    monkeypatch.setenv("GDAL_HTTP_MAX_RETRY", "0")
    with FileServer() as catalogue:
        with pytest.raises(InputError, match="cannot search the catalogue"):
            search_items(
                StacOptions(url=f"{catalogue.url}/absent"), bounds=[0, 0, 1, 1], date_range=None
            )
        assert server.pop_requests() and not catalogue.pop_requests()
