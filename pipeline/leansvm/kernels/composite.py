"""Kernels for composites: the median of clear observations, and interpolation of empty periods."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leansvm.arrays import Floats, Integers, Mask
from leansvm.kernels.jit import compiled
from leansvm.kernels.simd import VECTOR_WIDTH, broadcast_scalar, load, select_greater, store

_BLOCK_SIZE = 8 * VECTOR_WIDTH  # pixels: a few dozen observations of a block fit the L1 cache
_MISSING = np.float32(np.inf)  # the sentinel for a missing value, which sorts last


def compute_median(
    raw_values: NDArray[Any], missing: Mask, scale: Floats, offset: Floats
) -> Floats:
    """Return the float32 median of `raw_values × scale + offset` over the observations.

    `raw_values` and the mask `missing` are (observations, bands, ...), and `scale` and `offset` are
    (observations, bands). The result is (bands, ...), and NaN where every observation is missing
    or not finite.
    """
    flat_shape = *raw_values.shape[:2], -1
    medians = np.empty(raw_values.shape[1:], np.float32)
    dtype = np.result_type(raw_values.dtype, np.float32)
    _compute_flat_median(
        raw_values.reshape(flat_shape),
        missing.reshape(flat_shape),
        np.ascontiguousarray(scale, dtype),
        np.ascontiguousarray(offset, dtype),
        _build_sorting_network(len(raw_values)),
        medians.reshape(flat_shape[1:]),
    )
    return medians


@compiled
def interpolate_missing(series: Floats) -> int:
    """Fill the NaNs of `series` (periods, columns) in place, and return how many were filled.

    A missing value is interpolated linearly along its column, or takes the nearest value if it is
    at either end. A column without any value is unchanged.
    """
    period_count, column_count = series.shape
    filled_count = 0
    last_valid_periods = np.empty(_BLOCK_SIZE, np.intp)
    for start in range(0, column_count, _BLOCK_SIZE):
        block_size = min(_BLOCK_SIZE, column_count - start)
        last_valid_periods[:] = -1
        for period in range(period_count):
            for column in range(start, start + block_size):
                value, previous = series[period, column], last_valid_periods[column - start]
                if np.isnan(value):
                    continue
                last_valid_periods[column - start] = period
                previous_value = series[previous, column] if previous >= 0 else value
                for missing_period in range(previous + 1, period):
                    change = (value - previous_value) * (missing_period - previous)
                    series[missing_period, column] = previous_value + change / (period - previous)
                    filled_count += 1
        for column in range(start, start + block_size):
            previous = last_valid_periods[column - start]
            for missing_period in range(previous + 1, period_count if previous >= 0 else 0):
                series[missing_period, column] = series[previous, column]
                filled_count += 1
    return filled_count


@cache
def _build_sorting_network(size: int) -> Integers:
    """Return the index pairs whose compare-exchanges sort `size` values (Batcher, 1968).

    The sequence does not depend on the values, so it sorts a whole vector of pixels at a time.
    """
    pairs, run_length = [], 1
    while run_length < size:
        stride = run_length
        while stride:
            for start in range(stride % run_length, size - stride, 2 * stride):
                pairs += [
                    (index, index + stride)
                    for index in range(start, min(start + stride, size - stride))
                    if index // (2 * run_length) == (index + stride) // (2 * run_length)
                ]
            stride //= 2
        run_length *= 2
    return np.array(pairs, np.intp).reshape(-1, 2)


@compiled
def _compute_flat_median(
    raw_values: NDArray[Any],
    missing: Mask,
    scale: Floats,
    offset: Floats,
    network: Integers,
    out: Floats,
) -> None:
    """Fill `out` (bands, pixels) with the medians of `raw_values` (observations, bands, pixels)."""
    observation_count, band_count, pixel_count = raw_values.shape
    block = np.zeros((observation_count, _BLOCK_SIZE), np.float32)
    medians = np.empty(_BLOCK_SIZE, np.float32)
    for band in range(band_count):
        for start in range(0, pixel_count, _BLOCK_SIZE):
            # Unsigned indices need no wraparound check, so their loops vectorise.
            first, block_size = np.uintp(start), np.uintp(min(_BLOCK_SIZE, pixel_count - start))
            for row in range(observation_count):
                factor, shift = scale[row, band], offset[row, band]
                for pixel in range(block_size):
                    value = np.float32(raw_values[row, band, first + pixel] * factor + shift)
                    is_valid = (abs(value) < _MISSING) & (not missing[row, band, first + pixel])
                    block[row, pixel] = value if is_valid else _MISSING
            _sort_columns(block, network)
            _select_medians(block, medians)
            for pixel in range(block_size):
                out[band, first + pixel] = medians[pixel]


@compiled
def _sort_columns(block: Floats, network: Integers) -> None:
    """Sort each column of `block` in place with the sorting `network`."""
    for step in range(len(network)):
        lower, upper = network[step, 0] * _BLOCK_SIZE, network[step, 1] * _BLOCK_SIZE
        for pixel in range(0, _BLOCK_SIZE, VECTOR_WIDTH):
            a, b = load(block, lower + pixel), load(block, upper + pixel)
            store(block, lower + pixel, select_greater(a, b, b, a))
            store(block, upper + pixel, select_greater(a, b, a, b))


@compiled
def _select_medians(block: Floats, out: Floats) -> None:
    """Fill `out` with the mean of the two middle valid values in each sorted column of `block`."""
    for pixel in range(0, _BLOCK_SIZE, VECTOR_WIDTH):
        valid_count = broadcast_scalar(0.0)
        for row in range(len(block)):
            is_valid = select_greater(_MISSING, load(block, row * _BLOCK_SIZE + pixel), 1.0, 0.0)
            valid_count = valid_count + is_valid
        lower = upper = broadcast_scalar(np.nan)
        for row in range(len(block) // 2 + 1):
            value = load(block, row * _BLOCK_SIZE + pixel)
            lower = select_greater(valid_count, 2 * row, value, lower)
            upper = select_greater(valid_count, 2 * row - 1, value, upper)
        store(out, pixel, (lower + upper) * 0.5)
