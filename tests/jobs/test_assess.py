import numpy as np
import pandas as pd
import pyproj
import pytest
import shapely
from rasterio import Affine
from sklearn import metrics

from tests import world
from tests.assessment.test_metrics import OLOFSSON_COUNTS, OLOFSSON_PIXELS
from tests.world import write_raster, write_vectors


def test_assess_matches_labels_by_name_and_counts_every_pixel(cli, model):
    truth = world.write_training_data()
    names = "--class-name 1=crop --class-name 2=forest --class-name 3=water"
    assert cli(f"classify model.json --image scene.tif -o map.tif {names}").status == 0
    shapes, _ = world.make_squares(1)
    write_vectors(
        "check.gpkg", [*shapes, world.make_box(0, 10, 2, 12)], ["Crop", "water", "water", "cloud"]
    )
    result = cli("assess map.tif --labels check.gpkg --json").json
    assert result["confusion"] == [[36, 0, 0, 0], [0, 0, 0, 0], [0, 36, 36, 0], [0, 4, 0, 0]]
    assert result["overall_accuracy"] == pytest.approx(72 / 112)
    assert [item["mapped_pixels"] for item in result["classes"]] == [
        *np.bincount(truth.ravel())[1:],
        0,
    ]
    assert result["classes"][0]["mapped_hectares"] == pytest.approx((truth == 1).sum() / 100)
    assert "64.3%" in cli("assess map.tif --labels check.gpkg").out


def test_renamed_class_matches_its_original_label(cli):
    world.write_training_data()
    train = f"train --image scene.tif --labels labels.gpkg -o m.json {world.QUICK_TRAINING_FLAGS}"
    assert cli(f"{train} --class-name water=Lake").status == 0
    assert cli("classify m.json --image scene.tif -o map.tif --class-name water=Sea").status == 0
    result = cli("assess map.tif --labels labels.gpkg --probability-sample --json").json
    assert (result["overall_accuracy"], result["classes"][2]["name"]) == (1, "Sea")
    assert "made of points" in result["notes"][0]


@pytest.mark.parametrize(
    ("crs", "grid"),
    [("EPSG:4326", Affine(0.1, 0, 10, 0, -1, 70)), ("EPSG:3857", Affine(1e4, 0, 0, 0, -1e4, 9e6))],
)
def test_areas_are_true_where_pixels_shrink_towards_the_pole(cli, crs, grid):
    write_raster(
        "map.tif", np.repeat([1, 2], 40).reshape(40, 2).astype("uint8"), crs=crs, transform=grid
    )
    classes = cli("assess map.tif --labels map.tif --json").json["classes"]
    to_degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform
    for item, top in zip(classes, (0, 20), strict=True):
        outline = shapely.box(0, top, 2, top + 20).segmentize(0.02).exterior.xy
        area = pyproj.Geod(ellps="WGS84").polygon_area_perimeter(
            *to_degrees(*grid @ np.array(outline))
        )[0]
        assert item["mapped_hectares"] == pytest.approx(abs(area) / 1e4, rel=1e-5)


def test_probability_sample_gives_areas_with_intervals(cli):
    codes = np.repeat([1, 2, 3, 4], OLOFSSON_PIXELS // 1_000).reshape(100, 100).astype("uint8")
    reference = np.zeros(codes.size, "uint8")
    for code, row in enumerate(OLOFSSON_COUNTS, 1):
        reference[np.flatnonzero(codes == code)[: row.sum()]] = np.repeat([1, 2, 3, 4], row)
    for name, values in (("map.tif", codes), ("sample.tif", reference.reshape(100, 100))):
        write_raster(name, values, transform=world.TRANSFORM @ Affine.scale(3))
    command = "assess map.tif --labels sample.tif --probability-sample"
    first = cli(command, "--json").json["estimates"]["classes"][0]
    assert first["area"] == pytest.approx({"value": 21.158, "margin": 6.158}, abs=1e-3)
    assert "21.2 ± 6.2" in cli(command).out


def test_two_maps_of_text_labels_are_compared_by_name(cli):
    truth = world.write_training_data()
    shapes, codes = world.make_squares()
    write_vectors("other.gpkg", shapes, np.array(["", "wheat", "forest", "water"])[codes].tolist())
    for name in ("labels", "other"):
        cli(f"train --image scene.tif --labels {name}.gpkg -o m.json {world.QUICK_TRAINING_FLAGS}")
        assert cli(f"classify m.json --image scene.tif -o {name}.tif").status == 0
    result = cli("assess labels.tif --labels other.tif --json").json
    assert result["overall_accuracy"] == pytest.approx((truth != 1).mean())
    assert [item["name"] for item in result["classes"]] == ["crop", "forest", "water", "wheat"]


def test_area_is_unchanged_across_antimeridian(cli):
    across = pyproj.Transformer.from_crs(4326, 3832, always_xy=True).transform(180, 0)[0]
    areas = []
    for left in (across - 1_050, across - 50_000):
        grid = Affine(100, 0, left, 0, -100, -2e6)
        write_raster("m.tif", np.ones((20, 20), "uint8"), crs="EPSG:3832", transform=grid)
        areas += [cli("assess m.tif --labels m.tif --json").json["classes"][0]["mapped_hectares"]]
    assert areas[0] == pytest.approx(areas[1])


def test_labels_match_trained_classes_after_names_are_swapped(cli):
    world.write_training_data()
    cli(f"train --image scene.tif --labels labels.gpkg -o m.json {world.QUICK_TRAINING_FLAGS}")
    classify = "classify m.json --image scene.tif -o map.tif --class-name crop=Forest"
    cli(classify).assert_refused("two classes the name Forest")
    assert cli(f"{classify} --class-name forest=primary").status == 0
    assert cli("assess map.tif --labels labels.gpkg --json").json["overall_accuracy"] == 1


def test_reference_with_other_codes_requires_recode(cli):
    truth = world.make_pixels()[1]
    write_raster("map.tif", truth), write_raster("other.tif", truth % 3 + 1)
    assess = "assess map.tif --labels other.tif"
    cli(assess).assert_refused("do not seem to be the map's", "--recode")
    recoded = cli(f"{assess} --recode 2=1 --recode 3=2 --recode 1=3 --json").json
    assert recoded["overall_accuracy"] == 1


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_table_confusion_matches_scikit_learn(cli, name):
    rng = np.random.default_rng(0)
    truth, predicted = rng.choice(["crop", "forest", "water", None], (2, 200))
    table = pd.DataFrame({"id": range(200), "truth": truth, "predicted": predicted})
    table.to_csv(name, index=False) if name.endswith("csv") else table.to_parquet(name)
    both = table.dropna()
    result = cli(f"assess --table {name} --field truth --json").json
    assert result["confusion"] == metrics.confusion_matrix(both.truth, both.predicted).tolist()
    assert [item["mapped_rows"] for item in result["classes"]] == [
        *table.predicted.value_counts().sort_index()
    ]
    assert "Predicted rows" in cli(f"assess --table {name} --field truth").out
    cli(f"assess --table {name} --field id").assert_refused("another legend")
    cli(f"assess --table {name} --field truth --column guess").assert_refused("no column guess")
