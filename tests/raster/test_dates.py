"""Dates in names, date ranges and periods."""

from datetime import date, datetime

import pandas as pd
import pytest

from leansvm import InputError
from leansvm.raster.dates import DateRange, Period, find_date


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("s2_20230601.tif", datetime(2023, 6, 1)),
        ("ndvi_2023-06-01_10m", datetime(2023, 6, 1)),
        ("img 01.06.2023", datetime(2023, 6, 1)),
        ("T33TWL_20230601T100031_B02", datetime(2023, 6, 1, 10, 0, 31)),
        ("2023-06-01T10:00:31.024Z", datetime(2023, 6, 1, 10, 0, 31)),
        ("LC08_L2SP_190028_20230601_20230607_02_T1", datetime(2023, 6, 1)),
        ("HLS.L30.T33TWL.2023152T100031.v2.0", datetime(2023, 6, 1, 10, 0, 31)),
        ("MOD13Q1.A2023152.h18v04", datetime(2023, 6, 1)),
        ("tile_20231345", None),
        ("s2-0000000000-0000020480", None),
        ("dem_2023", None),
    ],
)
def test_find_date_parses_common_formats(name, expected):
    assert find_date(name) == expected


@pytest.mark.parametrize(
    ("text", "step"), [("16D", "16D"), ("2m", "2MS"), ("1W", "7D"), ("Y", "12MS")]
)
def test_period_starts_match_pandas(text, step):
    starts = Period.parse(text).list_starts(DateRange.parse("2023-10-01/2025-09-30"))
    assert starts == list(pd.date_range("2023-10-01", "2025-09-30", freq=step).date)


def test_period_start_is_clamped_to_month_end():
    assert Period.parse("1M").advance_date(date(2023, 1, 31), 1) == date(2023, 2, 28)


@pytest.mark.parametrize(
    "text", ["2023", "2023-06-01", "2023-12-31/2023-01-01", "2023-02-30/2023-12-31"]
)
def test_invalid_date_range_is_rejected(text):
    with pytest.raises(InputError, match="2023-01-01/2023-12-31"):
        DateRange.parse(text)
