"""Classifying a table: formats, missing values and appended columns."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from leansvm import InputError, classify_raster, classify_table
from tests import world

TABLE = world.make_frame(90)
FEATURES = TABLE.drop(columns="label")
READERS = {"csv": pd.read_csv, "csv.gz": pd.read_csv, "parquet": pd.read_parquet}


def write_table(name, frame=TABLE):
    """Write `frame` in the format that `name` implies, and return `name`."""
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(name, index=False)
    return name


@pytest.mark.parametrize("input_format", READERS)
@pytest.mark.parametrize("output_format", READERS)
def test_every_input_format_converts_to_every_output_format(model, input_format, output_format):
    classify_table(model, write_table(f"t.{input_format}"), f"out.{output_format}", chunk_rows=20)
    result = READERS[output_format](f"out.{output_format}")
    pd.testing.assert_frame_equal(result, TABLE.assign(predicted=TABLE.label))


def test_errors_in_gzipped_input_are_reported(model):
    compressed = gzip.compress((TABLE.to_csv(index=False) + "1,2,x,4,crop\n").encode())
    for data, message in ((compressed, "line 92: column red"), (compressed[:-30], "cut short")):
        Path("t.csv.gz").write_bytes(data)
        with pytest.raises(InputError, match=message):
            classify_table(model, "t.csv.gz", "out.csv", chunk_rows=20)


@pytest.mark.parametrize(
    ("input_format", "output", "output_format"),
    [("csv", "out", "csv"), ("parquet", "out/", "parquet"), ("csv", "out.parquet/", "parquet")],
)
def test_directory_output_preserves_row_order_and_replaces_old_parts(
    cli, model, input_format, output, output_format
):
    model.save("m.json")
    for chunk_rows, part_count in ((5, 18), (50, 2)):
        command = (
            f"classify m.json --table {write_table(f't.{input_format}')} -o {output} --chunk-rows"
        )
        assert cli(command, chunk_rows).status == 0
        files = sorted(Path(output).glob(f"part-*.{output_format}"))
        result = pd.concat(map(READERS[output_format], files), ignore_index=True)
        pd.testing.assert_frame_equal(result, TABLE.assign(predicted=TABLE.label))
        assert len(files) == pytest.approx(part_count, abs=1)


@pytest.mark.parametrize("input_format", ["csv", "parquet"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("nodata", [-999.9, -3.4028235e38, -3.40282e38])
def test_nodata_matches_in_any_precision(model, input_format, dtype, nodata):
    frame = FEATURES.astype("float32")
    frame.loc[0, "red"] = nodata
    path = write_table(f"t.{input_format}", frame.astype(dtype))
    assert classify_table(model, path, "out.csv", nodata=nodata).missing == 1


def test_valid_range_includes_its_bounds_in_float32(model):
    pq.write_table(pa.table({name: np.float32([0.1, 0.7]) for name in FEATURES}), "t.parquet")
    result = classify_table(model, "t.parquet", "out.csv", valid_range=(0.1, 0.1))
    assert (result.classified, result.missing) == (1, 1)


def test_max_missing_determines_classified_rows_and_counts(model):
    table = TABLE.copy()
    table.loc[0:2, "blue"] = table.loc[1:2, "green"] = table.loc[2, ["red", "nir"]] = np.nan
    strict = classify_table(model, write_table("t.csv", table), "out.csv")
    assert (strict.missing, strict.incomplete, strict.gaps) == (3, 2, 0)
    lenient = classify_table(model, "t.csv", "out.csv", max_missing=0.25)
    assert (lenient.missing, lenient.incomplete, lenient.gaps) == (2, 1, 1)
    assert pd.read_csv("out.csv").predicted.fillna("")[:3].tolist() == [TABLE.label[0], "", ""]


def test_probabilities_are_percentages_and_follow_priors(model):
    midpoints = (FEATURES + FEATURES[::-1].to_numpy()) / 2
    options = {"probabilities": True, "confidence": True, "allow_drift": True}
    classify_table(model, write_table("t.csv", midpoints), "out.csv", **options)
    result = pd.read_csv("out.csv")
    percentages = result[["predicted_crop", "predicted_forest", "predicted_water"]]
    np.testing.assert_allclose(percentages, 100 * model.predict_proba(midpoints), atol=0.51)
    assert result.predicted_confidence.equals(percentages.max(axis=1))
    classify_table(model, "t.csv", "out.csv", priors={"water": 0.99}, **options)
    increase = pd.read_csv("out.csv").predicted_water - result.predicted_water
    assert increase.min() >= 0 and increase.max() > 5


@pytest.mark.parametrize(("missing_count", "expected"), [(1, 30), (3, 30), (4, 0)])
def test_incomplete_count_is_equal_for_table_and_raster(model, missing_count, expected):
    frame = FEATURES.copy()
    frame.iloc[:30, :missing_count] = np.nan
    image = world.write_raster("s.tif", frame.to_numpy().T.reshape(4, 9, 10), list(frame))
    for summary in (
        classify_table(model, write_table("t.csv", frame), "out.csv"),
        classify_raster(model, image, "map.tif"),
    ):
        assert (summary.missing, summary.incomplete) == (30, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smooth": 3}, "smooth applies to scenes and maps"),
        ({"min_patch": 4}, "min_patch applies"),
        ({"composite": "all"}, "composite applies"),
        ({"scale": (1, 2)}, "expected 1 or 4"),
        (
            {"probabilities": True, "novelty": True, "classes": {"crop": {"name": "novelty"}}},
            "two new columns would be called predicted_novelty",
        ),
    ],
)
def test_invalid_table_options_are_rejected(model, options, message):
    with pytest.raises(InputError, match=message):
        classify_table(model, write_table("t.csv"), "out.csv", **options)
