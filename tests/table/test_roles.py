from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from leansvm import InputError, classify_table, load_model
from leansvm.table.cells import Cells, NumberFormat
from leansvm.table.roles import get_exclusion_reason
from tests import world

RNG = np.random.default_rng(0)
FRACTIONS, INTEGERS, COUNTER = RNG.random(60), RNG.integers(1, 28, 60), np.arange(60)
SOILS = np.random.default_rng(0).choice(["clay", "none", "sandy loam"], 150)
FRAME = pd.DataFrame(
    {"depth": RNG.random(150), "soil": SOILS, "label": np.where(SOILS == "clay", "wet", "dry")}
)
TRAIN = f"train --table t.csv --features depth,soil -o m.json {world.QUICK_TRAINING_FLAGS}"


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("elevation", np.cumsum(INTEGERS), None),
        ("depth", np.sort(FRACTIONS), None),
        ("conc_no", FRACTIONS, None),
        ("conc_no", INTEGERS, None),
        ("leaf area index", FRACTIONS, None),
        ("index", FRACTIONS, None),
        ("ST_B10", 45_000 + INTEGERS, None),
        ("ndvi_date1", 300 * INTEGERS, None),
        ("reaction_time", 900 * INTEGERS, None),
        ("x", FRACTIONS - 0.5, None),
        ("anything", RNG.permutation(COUNTER), "identifiers"),
        ("anything", COUNTER + COUNTER // 10, "identifiers"),
        ("Plot No.", INTEGERS, "identifiers"),
        ("tag_no", np.cumsum(INTEGERS), "identifiers"),
        ("parcelID", INTEGERS, "identifiers"),
        ("survey_date", 45_000 + INTEGERS + FRACTIONS, "dates"),
        ("system:time_start", 1.7e12 + 1e6 * INTEGERS, "dates"),
        ("anything", 20_240_300 + INTEGERS, "dates"),
        ("random", FRACTIONS, "random splits"),
        ("POINT_X", 5e5 + FRACTIONS, "coordinates"),
        ("xcoord", 5e5 + FRACTIONS, "coordinates"),
        ("UTM_Y", 5e6 + FRACTIONS, "coordinates"),
        ("Lat_dd", 50 + FRACTIONS, "coordinates"),
        ("decimalLongitude", FRACTIONS, "coordinates"),
        ("long wave", FRACTIONS, None),
        ("FID_1", INTEGERS, "identifiers"),
        ("ORIG_FID", INTEGERS, "identifiers"),
        ("OBJECTID_12", INTEGERS, "identifiers"),
        ("CID", INTEGERS, "identifiers"),
        ("acid", INTEGERS, None),
    ],
)
def test_role_is_inferred_from_name_and_values(name, values, expected, as_text):
    column = list(map(str, values.tolist())) if as_text else values
    assert (
        get_exclusion_reason(Cells(pa.table({name: column}), "t", NumberFormat(".")), 0) == expected
    )


def test_annotated_numbers_are_rejected_except_in_identifiers():
    columns = {"slope": ["(3)", "3-", "4"] * 10, "plot_id": [*map(str, range(29)), "29a"]}
    cells = Cells(pa.table(columns), "t", NumberFormat("."))
    with pytest.raises(InputError, match=r"column slope holds '\(3\)'"):
        get_exclusion_reason(cells, 0)
    assert get_exclusion_reason(cells, 1) == "identifiers"


@pytest.mark.parametrize("decimal_mark", [".", ",", None])
@pytest.mark.parametrize("cell", ["17.03.2024", "2024-03-17", "1.2.3", "030 123 45"])
def test_malformed_numbers_are_text(cell, decimal_mark):
    assert (
        get_exclusion_reason(
            Cells(pa.table({"a": [cell] * 30}), "t", NumberFormat(decimal_mark)), 0
        )
        == "text"
    )


def test_categories_merge_across_chunks_and_omit_rare_values(cli):
    frame = FRAME.copy()
    frame.loc[::5, "soil"] = " " + frame.soil[::5].str.upper().str.replace(" ", "  ")
    frame.loc[1:2, "soil"] = "Smith's garden"
    Path("t").mkdir()
    for start in range(0, 150, 30):  # each file is a chunk
        frame[start : start + 30].to_csv(f"t/{start}.csv", index=False)
    summary = cli(TRAIN.replace("t.csv", "t"), "--json").json
    assert summary["samples"] == 150 and "In 2 rows, soil counts" in " ".join(summary["notes"])
    assert "Smith" not in Path("m.json").read_text()
    model = load_model("m.json")
    assert model.features[1].categories == ("clay", "none", "sandy loam")

    assert classify_table(model, "t", "out.csv").incomplete == 2
    assert pd.read_csv("out.csv").predicted.drop([1, 2]).equals(frame.label.drop([1, 2]))
    assert classify_table(model, "t", "out.parquet", max_missing=0.5).gaps == 2
    assert pd.read_parquet("out.parquet").soil.equals(frame.soil)


def test_scale_does_not_apply_to_categories(cli):
    FRAME.to_csv("t.csv", index=False)
    assert cli(TRAIN).status == 0
    scaled = FRAME.assign(depth=FRAME.depth * 100, soil=FRAME.soil.astype("category"))
    scaled.to_parquet("u.parquet")
    classify_table(load_model("m.json"), "u.parquet", "out.csv", scale=0.01)
    assert pd.read_csv("out.csv").predicted.equals(FRAME.label)


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_identifier_is_rejected_as_category(cli, repeat_count):
    frame = FRAME.assign(soil=[f"p{index}" for index in range(150)])
    pd.concat([frame] * repeat_count).to_csv("t.csv")
    cli(TRAIN).assert_refused("soil has too many different values")


def test_training_reports_excluded_columns_and_rows(cli):
    frame = world.make_frame(200).assign(
        plot=np.arange(200) + 5, code="007", site="north", parcel_id=3, x=5e5 + np.arange(200) % 7
    )
    frame.loc[0, "red"], frame.loc[1, "label"] = None, None
    frame.to_csv("t.csv")
    command = f"train --table t.csv -o m.json {world.QUICK_TRAINING_FLAGS}"
    summary = cli(f"{command} --field LABEL --json").json
    assert (summary["features"], summary["samples"]) == (["blue", "green", "red", "nir"], 198)
    notes = " ".join(summary["notes"])
    assert "plot, parcel_id (identifiers); code (classes); site (text); x (coordinates)" in notes
    assert "1 row without a label" in notes and "with a missing" in notes
    assert cli(f"{command} --features nir,red --group plot").status == 0
    assert load_model("m.json").feature_names == ["nir", "red"]


def test_training_suggests_max_missing_and_counts_incomplete_rows(cli):
    FRAME.assign(depth=FRAME.depth.where(FRAME.index >= 10)).to_csv("t.csv", index=False)
    strict, lenient = (cli(f"{TRAIN} --json {flags}").json for flags in ("", "--max-missing 0.5"))
    assert strict["samples"] == 140 and "--max-missing" in " ".join(strict["notes"])
    assert lenient["samples"] == 150 and "10 rows with" in " ".join(lenient["notes"])


def test_real_table_with_categories_and_missing_values_is_fully_classified(cli, data):
    frame = pd.read_csv(data / "tables/credit.csv")
    frame[:600].to_csv("t.csv", index=False)
    frame[600:].to_csv("u.csv", index=False)
    flags = "--max-missing 0.5 --C 1 --gamma 0.05 --prototypes 4 --no-report --features"
    assert cli(f"train --table t.csv -o m.json {flags}", ",".join(frame.columns[:-1])).status == 0
    assert classify_table(load_model("m.json"), "u.csv", "out.csv", max_missing=0.5).missing == 0
    actual = pd.read_csv("out.csv")
    assert (actual.predicted == actual.label).mean() > (actual.label == "good").mean() + 0.03


def test_unknown_categories_are_reported_and_rejected_if_dominant(cli):
    FRAME.to_csv("t.csv", index=False)
    cli(TRAIN)
    command = "classify m.json --table new.csv -o out.csv --max-missing 0.5"
    FRAME.assign(soil=["peat", *SOILS[1:]]).to_csv("new.csv", index=False)
    (note,) = cli(f"{command} --json").json["notes"]
    assert "soil has a value that the model does not know in 1 row; it knows clay" in note
    FRAME.assign(soil=FRAME.soil.str[0]).to_csv("new.csv", index=False)
    cli(command).assert_refused("soil", "150 rows", "sandy loam")
    assert cli(f"{command} --allow-drift --json").json["gaps"] == 150
