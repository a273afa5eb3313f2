from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from pyogrio import raw
from rasterio import Affine

from leansvm.storage.files import read_bytes, write_bytes
from tests import world

TRUTH = np.repeat([1, 2, 3], [200_000, 59_000, 1_000]).reshape(520, 500).astype("uint8")
SAMPLE = "sample map.tif --count 300 -o"


@pytest.fixture(autouse=True)
def mapped(in_empty_directory):
    """A map of the truth, with a tenth of the first class taken for the second, and nodata."""
    codes = TRUTH.copy()
    codes[:40], codes[:, :10] = 2, 0
    world.write_raster("map.tif", codes, nodata=0, tiled=True)
    return codes


def read_point_pixels(path, transform=world.TRANSFORM):
    points = shapely.get_coordinates(shapely.from_wkb(raw.read(path)[2]))
    columns, rows = ~transform @ points.T
    return rows.astype(int), columns.astype(int)


def write_labels(path, classes):
    meta, _, geometry, _ = raw.read(path)
    Path(path).unlink()
    world.write_vectors(path, shapely.from_wkb(geometry), classes, meta["crs"])


def test_points_are_distinct_stratified_blank_and_repeatable(cli, mapped):
    result = cli(SAMPLE, "a.gpkg", "--json").json
    pixels = read_point_pixels("a.gpkg")
    assert np.bincount(mapped[pixels]).tolist() == [0, 174, 76, 50]
    assert [item["points"] for item in result["classes"]] == [174, 76, 50]
    assert len(set(zip(*pixels, strict=True))) == 300 and len(set(mapped[pixels][:20])) == 3
    meta, _, _, (classes,) = raw.read("a.gpkg")
    assert (list(meta["fields"]), set(classes), meta["crs"]) == (["class"], {None}, world.CRS)
    cli(SAMPLE, "b.gpkg", "--threads", 1), cli(SAMPLE, "c.gpkg", "--seed", 1)
    assert np.array_equal(pixels, read_point_pixels("b.gpkg")) and not np.array_equal(
        pixels, read_point_pixels("c.gpkg")
    )


@pytest.mark.parametrize("name", ["p.gpkg", "p.geojson", "p.csv"])
def test_labelled_points_are_assessed_and_never_overwritten(cli, name):
    assert cli(SAMPLE, "same.gpkg").status == cli(SAMPLE, name).status == 0
    assess = f"assess map.tif --probability-sample --labels {name}"
    cli(assess).assert_refused("fill in the field class")
    assert cli(SAMPLE, name).status == 0
    classes = [*map(str, TRUTH[read_point_pixels("same.gpkg")][:250]), *[""] * 50]
    if name.endswith("csv"):
        pd.read_csv(name).assign(**{"class": classes}).to_csv(name, index=False)
    else:
        write_labels(name, classes)
    result = cli(assess, "--json").json
    hectares = np.bincount(TRUTH[:, 10:].ravel())[1:] / 100
    for item, expected in zip(result["estimates"]["classes"], hectares, strict=True):
        assert item["area_interval"][0] <= expected <= item["area_interval"][1]
    assert np.sum(result["confusion"]) == 250 and "never drawn" in result["notes"][-1]
    cli(SAMPLE, name).assert_refused("250 of its points are labelled", "--overwrite")
    assert cli(SAMPLE, name, "--overwrite").status == 0


def test_sampling_probability_is_proportional_to_pixel_area(cli):
    grid = Affine(0.1, 0, 0, 0, -0.1, 90)
    world.write_raster("map.tif", np.ones((900, 100), "uint8"), crs="EPSG:4326", transform=grid)
    assert cli("sample map.tif --count 2000 -o p.gpkg").status == 0
    north_of_30_degrees = read_point_pixels("p.gpkg", grid)[0] < 600
    assert north_of_30_degrees.mean() == pytest.approx(0.5, abs=0.04)


def test_estimates_allow_class_of_one_pixel(cli):
    codes = np.array([[1, 1, 1], [1, 1, 2]], "uint8")
    world.write_raster("map.tif", codes)
    assert "only 6 pixels" in cli(SAMPLE, "p.gpkg", "--json").json["notes"][0]
    write_labels("p.gpkg", codes[read_point_pixels("p.gpkg")].tolist())
    result = cli("assess map.tif --probability-sample --labels p.gpkg --json").json
    assert [item["area"]["value"] for item in result["estimates"]["classes"]] == pytest.approx(
        [0.05, 0.01]
    )


def test_sampling_and_assessing_in_a_bucket(cli, s3):
    map_file, points = s3 / "map.tif", s3 / "p.gpkg"
    write_bytes(map_file, Path("map.tif").read_bytes())
    sample = f"sample {map_file} --count 300 -o {points}"
    assert cli(sample).status == 0
    Path("p.gpkg").write_bytes(read_bytes(points))
    write_labels("p.gpkg", TRUTH[read_point_pixels("p.gpkg")].tolist())
    write_bytes(points, Path("p.gpkg").read_bytes())
    assess = "assess {} --labels {} --probability-sample --json".format
    assert cli(assess(map_file, points)).json == cli(assess("map.tif", "p.gpkg")).json
    cli(sample).assert_refused("labelled", "--overwrite")


def test_confidence_layer_is_rejected_as_map(cli, model):
    world.write_training_data()
    cli("classify model.json --image scene.tif -o z.tif --confidence")
    cli("sample z.confidence.tif -o points.csv --count 500").assert_refused("map of classes")
