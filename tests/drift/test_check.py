"""The drift check, and the corrections that it suggests."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from leansvm import InputError, LeanSVC, classify_raster, classify_table, load_model
from leansvm.drift.check import check_drift
from tests import world
from tests.world import read_raster, write_raster

VALUES, TRUTH = world.make_pixels(seed=9)
LANDSAT = np.round((VALUES / 1e4 + 0.2) / 2.75e-5).astype("uint16")


def measure_drift(model, values):
    """Classify `values` into map.tif, and return their out-of-distribution fraction."""
    return classify_raster(model, write_raster("s.tif", values), "map.tif").unfamiliar


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        (VALUES / 1e4, "--scale 10000"),
        (VALUES + 1_000, "--offset -1000"),
        (VALUES / 1e4 + 0.1, "--scale 10000 --offset -1000"),
        (LANDSAT, "--scale 0.275 --offset -2000"),
        (VALUES[[3, 0, 1, 2]], "--bands 2,3,4,1"),
        (VALUES[::-1] / 1e4, "--bands 4,3,2,1 --scale 10000"),
        (np.concatenate([VALUES[:3] / 1e4, VALUES[3:]]), "--scale 10000,10000,10000,1"),
    ],
)
def test_drift_is_rejected_before_output_with_flags_that_correct_it(cli, model, values, flags):
    write_raster("s.tif", values)
    command = "classify model.json --image s.tif -o out/map.tif --chunk-size 32"
    cli(command).assert_refused(f"s.tif; try {flags}, since", "in training", "--allow-drift")
    assert not Path("out").exists()
    assert cli(f"{command} --allow-drift --json").json["unfamiliar"] > 0.6
    assert cli(f"{command} {flags} --json").json["unfamiliar"] < 0.1
    assert np.array_equal(read_raster("out/map.tif"), TRUTH)


def test_correction_replaces_current_units_and_bands(cli, model):
    rows = VALUES.reshape(4, -1).T.astype(float)
    with pytest.raises(InputError, match="try --scale 1 --offset 0, since"):
        check_drift(model, rows * 0.02 - 7, "s", units=(np.full(4, 0.02), np.full(4, -7)))
    write_raster("s.tif", VALUES[[0, 3, 2, 1, 0]])
    cli("classify model.json --image s.tif -o m.tif --bands 2,3,4,5").assert_refused(
        "try --bands 5,4,3,2"
    )


def test_units_are_suggested_despite_additional_drift(model):
    rows = VALUES.reshape(4, -1).T * [1.9, 1.2, 1.8, 0.6]
    with pytest.raises(InputError, match="No usual change"):
        check_drift(model, rows, "s")
    with pytest.raises(InputError, match=r"try --scale 0\.0001, since"):
        check_drift(model, rows * 1e4, "s")


def test_correction_is_found_despite_missing_values(model):
    rows = VALUES.reshape(4, -1).T + 1_000.0
    rows[::7, 1] = np.nan
    with pytest.raises(InputError, match="try --offset -1000, since"):
        check_drift(model, rows, "s")


def test_alphabetical_table_order_is_not_assumed_for_a_scene(cli):
    table = world.make_frame()
    rows = 8 * table[["blue", "green", "nir", "red"]].set_axis(["B", "G", "NIR", "R"], axis=1)
    LeanSVC(C=10, gamma=0.25, prototypes=2).fit(rows, table.label).model_.save("m.json")
    write_raster("s.tif", VALUES)
    cli("classify m.json --image s.tif -o map.tif").assert_refused("--bands 1,2,4,3", "order")


def test_half_cloud_single_class_and_harmless_shift_are_accepted(model):
    cloudy = VALUES.copy()
    cloudy[:, :45] = 8_000
    assert measure_drift(model, cloudy) == pytest.approx(0.5, abs=0.05)
    assert measure_drift(model, VALUES[:, :10, 20:30]) < 0.2
    hazy = VALUES + np.array([0, 0, 0, 330], "uint16")[:, None, None]
    assert measure_drift(model, hazy) > 0.8
    assert (read_raster("map.tif") == TRUTH).mean() > 0.99


@pytest.mark.parametrize("side_length", [3, 10])
def test_small_crop_in_other_units_is_rejected(model, side_length):
    with pytest.raises(InputError, match="does not fit"):
        classify_raster(
            model, write_raster("s.tif", VALUES[:, :side_length, :side_length] + 1_000), "map.tif"
        )


def test_table_in_other_units_is_rejected():
    table = world.make_frame()
    labels = table.pop("label")
    (table * 8).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match="does not fit"):
        classify_table(LeanSVC(C=1, gamma=1).fit(table, labels).model_, "t.csv", "out.csv")


def test_training_scenes_in_different_units_require_a_scale(cli):
    world.write_training_data()
    write_raster("plain.tif", VALUES / 1e4)
    job = "train: {labels: labels.gpkg, C: 10, gamma: 0.25, prototypes: 2, report: false,"
    job += " scenes: [{image: scene.tif}, {image: plain.tif%s}]}"
    Path("job.yaml").write_text(job % "")
    cli("run job.yaml").assert_refused("different units", "plain.tif", "scale")
    Path("job.yaml").write_text(job % ", scale: 10000")
    assert cli("run job.yaml --json").json["trained"]["validation"]["accuracy"] == 1


def test_real_crops_are_rejected_only_with_an_offset(cli, data):
    directory = data / "scenes/leipzig_sentinel2"
    image, labels = (next(directory.glob(pattern)) for pattern in ("*.tif", "*.gpkg"))
    train = "train -o m.json --no-report --field land_cover --bands 1,2,3,4,5,6,7"
    assert cli(train, "--image", image, "--labels", labels).status == 0
    model, values = load_model("m.json"), read_raster(image, list(range(1, 8)))
    for top, left in product(range(0, 160, 40), range(0, 120, 40)):
        rows = values[:, top : top + 40, left : left + 40].reshape(7, -1).T
        rows = rows[np.isfinite(rows).all(axis=1)].astype(float)
        check_drift(model, rows, "a crop")
        with pytest.raises(InputError, match="try --offset -1000"):
            check_drift(model, rows + 1_000, "a crop")


def test_other_date_is_rejected_unless_included_in_training(cli, data):
    directory = data / "scenes/chiapas_landsat7"
    first, second = map(str, sorted(directory.glob("LE7*.gtif")))
    train = {"labels": str(directory / "training_data.shp"), "field": "class", "report": False}
    train |= {"C": 10, "gamma": 0.1, "prototypes": 2}
    job = {"train": train | {"image": first}, "classify": {"inputs": [first, second]}}
    Path("job.yaml").write_text(json.dumps(job))
    cli("run job.yaml").assert_refused("does not fit", "2002", "reflectance (mean")
    assert len(list(Path("out").glob("*.tif"))) == 1
    job["train"] = train | {"scenes": [{"image": first}, {"image": second}]}
    Path("job.yaml").write_text(json.dumps(job))
    assert len(cli("run job.yaml --json").json["classified"]) == 2
