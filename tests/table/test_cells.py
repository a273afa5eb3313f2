import pandas as pd
import pyarrow as pa
import pytest

from leansvm.table.cells import NumberFormat, NumberParseError, infer_decimal_mark
from tests import world

POINT, COMMA, UNKNOWN = NumberFormat("."), NumberFormat(","), NumberFormat()
COMMA_LIKELY = NumberFormat(is_comma_likely=True)
TRAIN = f"train --table t.parquet -o m.json {world.QUICK_TRAINING_FLAGS} --json"


def parse_cell(number_format, cell):
    return number_format.parse_column(pa.chunked_array([["7", cell, " NA "]])).to_pylist()


@pytest.mark.parametrize(
    ("number_format", "cell", "expected"),
    [
        (COMMA_LIKELY, "0,125", 0.125),
        (COMMA_LIKELY, "0.125", 0.125),
        (COMMA_LIKELY, "1234,567", 1234.567),
        (COMMA_LIKELY, "1.234,5", 1234.5),
        (COMMA_LIKELY, "1 234", 1234),
        (UNKNOWN, "-0,125", -0.125),
        (UNKNOWN, "1.234", 1.234),
        (UNKNOWN, "1,234,567", 1234567),
        (POINT, "1,234", 1234),
        (POINT, "−1'234.5", -1234.5),
        (COMMA, "1.234", 1234),
        (COMMA, "1,5E-3", 0.0015),
        (COMMA, "TRUE", 1),
        (COMMA, "-Inf", -float("inf")),
        (COMMA, "#DIV/0!", None),
    ],
)
def test_parse_column_accepts_formatted_numbers(number_format, cell, expected):
    assert parse_cell(number_format, cell) == [7, expected, None]


@pytest.mark.parametrize(
    ("number_format", "cell", "expected_reason"),
    [
        (COMMA_LIKELY, "1,234", "may be a decimal"),
        (COMMA_LIKELY, "1.234", "may be a decimal"),
        (UNKNOWN, "1,234", "may be a decimal"),
        (POINT, "0,125", "--decimal"),
        (COMMA, "0.125", "--decimal"),
        (COMMA, "17.03.2024", "not a number"),
        (POINT, "<0.1", "not a number"),
    ],
)
def test_parse_column_rejects_ambiguous_and_invalid_cells(number_format, cell, expected_reason):
    with pytest.raises(NumberParseError) as error:
        parse_cell(number_format, cell)
    assert error.value.row_index == 1 and expected_reason in error.value.reason


def test_infer_decimal_mark_counts_only_unambiguous_numbers():
    assert infer_decimal_mark(["17.03.2024", "1,234", "1.234", "a.b", "12"]) is None
    assert infer_decimal_mark(["17.03.2024", "17.03.2024", "0,5"]) == ","


def test_binary_columns_are_decoded_as_utf8(cli):
    frame = world.make_frame(60).assign(geometry=b"\x01\xff")
    frame = frame.assign(
        label=frame.label.str.encode("utf-8"), red=frame.red.map(lambda value: b"%f" % value)
    )
    frame.to_parquet("t.parquet")
    summary = cli(TRAIN).json
    assert [entry["name"] for entry in summary["classes"]] == ["crop", "forest", "water"]
    assert summary["features"] == ["blue", "green", "red", "nir"]
    assert "geometry (no numbers)" in " ".join(summary["notes"])


def test_binary_labels_in_another_encoding_are_rejected(cli):
    labels = [b"for\xeat", b"eau"] * 10
    pd.DataFrame({"red": [0.5, 1.5] * 10, "label": labels}).to_parquet("t.parquet")
    cli(TRAIN).assert_refused("t.parquet: column label is not UTF-8")
