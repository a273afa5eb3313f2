"""The composite kernels, compared with NumPy."""

import warnings

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leansvm.kernels.composite import compute_median, interpolate_missing


@given(st.integers(1, 70), st.integers(1, 300), st.floats(0, 1))
def test_compute_median_matches_nanmedian(observation_count, pixel_count, missing_fraction):
    rng = np.random.default_rng(observation_count)
    raw_values = rng.integers(0, 9_999, (observation_count, 2, pixel_count)).astype("uint16")
    missing = rng.random(raw_values.shape) < missing_fraction
    scale, offset = rng.uniform(-1, 1, (2, observation_count, 2))
    values = np.where(missing, np.nan, raw_values * scale[..., None] + offset[..., None])
    with warnings.catch_warnings(action="ignore"):  # some pixels have no observation
        expected = np.nanmedian(values, axis=0)

    actual = compute_median(raw_values, missing, scale, offset)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-3)


@given(st.integers(1, 12), st.integers(1, 300), st.floats(0, 1))
def test_interpolate_missing_matches_interp(period_count, column_count, missing_fraction):
    rng, shape = np.random.default_rng(column_count), (period_count, column_count)
    series = np.where(rng.random(shape) < missing_fraction, np.nan, rng.random(shape))
    expected, periods = series.copy(), np.arange(period_count)
    for column in expected.T:
        if (is_valid := ~np.isnan(column)).any():
            column[:] = np.interp(periods, periods[is_valid], column[is_valid])

    actual = series.astype(np.float32)
    assert interpolate_missing(actual) == np.isnan(series).sum() - np.isnan(expected).sum()
    np.testing.assert_allclose(actual, expected, atol=1e-6)
