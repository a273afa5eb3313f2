"""Matching names, labels and raw values to a model's input schema."""

import numpy as np
import pytest

from leansvm import InputError
from leansvm.arrays import FLOAT32_MAX
from leansvm.model.schema import (
    Validity,
    choose_categories,
    encode_categories,
    is_missing,
    match_columns,
    resolve_units,
)


@pytest.mark.parametrize(
    ("dtype", "declared", "arguments", "values", "expected"),
    [
        ("uint8", [0], {"nodata": 9}, [0, 1, 9], [True, False, True]),
        ("uint8", [0], {"nodata": "none"}, [0, 1], [False, False]),
        ("uint8", [-1, 0.5, None], {}, [0, 255], [False, False]),
        ("float32", [-3.40282e38], {}, [-FLOAT32_MAX, 0], [True, False]),
        ("int16", [], {"valid_range": (1, 2)}, [0, 1, 2, 3], [True, False, False, True]),
    ],
)
def test_validity_marks_nodata_and_out_of_range(dtype, declared, arguments, values, expected):
    actual = np.zeros(len(values), bool)
    Validity.from_nodata(dtype, declared, **arguments).mark_missing(np.array(values, dtype), actual)
    assert actual.tolist() == expected


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_non_finite_values_are_missing(dtype):
    assert is_missing(np.array([1, np.nan, -np.inf], dtype)).tolist() == [False, True, True]


def test_values_beyond_float32_are_missing():
    assert is_missing(np.array([FLOAT32_MAX, 1e39])).tolist() == [False, True]


def test_unit_options_override_declared_units():
    scale, offset = resolve_units(np.array([2.0, 3.0]), np.array([4.0, 5.0]), scale=0.5)
    assert (scale.tolist(), offset.tolist()) == ([0.5, 0.5], [4, 5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": (1, 2)}, r"scale has 2 values \(1, 2\); expected 1 or 4"),
        ({"offset": np.inf}, "offset is inf; expected finite"),
        ({"scale": 0}, "scale cannot be 0"),
    ],
)
def test_invalid_units_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        resolve_units(np.ones(4), np.zeros(4), **arguments)


def test_columns_match_exactly_before_matching_by_normalized_name():
    assert match_columns(["red", "B2"], ["Red", "sr_b02", "red"], "t.csv", "the features") == [2, 1]
    with pytest.raises(InputError, match=r"t\.csv has 2 columns named RED"):
        match_columns(["RED"], ["Red", "red"], "t.csv", "the features")


def test_categories_merge_spellings_and_exclude_rare_values():
    categories = choose_categories("soil", {"Clay": 1, "clay ": 4, "sand": 3, "peat": 2, "NA": 9})
    assert categories == ("clay", "sand")
    actual = encode_categories(categories, ["SAND", "peat", None])
    np.testing.assert_array_equal(actual, [1, np.nan, np.nan])
