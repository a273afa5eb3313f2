"""Splitting, padding and intersecting pixel windows."""

from collections.abc import Iterator
from math import ceil, floor

import numpy as np
from rasterio.windows import Window

from leansvm.arrays import Floats
from leansvm.concurrency import order_quasirandomly

PIXEL_DECIMALS = 6
"""Decimals kept of a pixel coordinate, so that a transform's rounding adds no row or column."""


def split_window(window: Window, height: int, width: int) -> Iterator[Window]:
    """Split `window` at the multiples of `height` and `width`, in row-major order."""
    (top, bottom), (left, right) = window.toranges()
    for row in range(top - top % height, bottom, height):
        for column in range(left - left % width, right, width):
            first_row, first_column = max(row, top), max(column, left)
            row_stop, column_stop = min(row + height, bottom), min(column + width, right)
            yield Window(first_column, first_row, column_stop - first_column, row_stop - first_row)


def scatter_windows(window: Window, height: int, width: int) -> list[Window]:
    """Split `window` by `height` and `width`, in an order whose every prefix is spread evenly."""
    return order_quasirandomly(list(split_window(window, height, width)))


def split_rows(window: Window, height: int) -> Iterator[Window]:
    """Split `window` into full-width strips of `height` rows, counted from its own top."""
    for top in range(0, window.height, height):
        row_count = min(height, window.height - top)
        yield Window(window.col_off, window.row_off + top, window.width, row_count)


def bisect_window(window: Window) -> tuple[Window, Window]:
    """Split `window` in two: between rows, which most files store together, if it has several."""
    left, top, width, height = window.flatten()
    if height > 1:
        half = height // 2
        return Window(left, top, width, half), Window(left, top + half, width, height - half)
    half = width // 2
    return Window(left, top, half, 1), Window(left + half, top, width - half, 1)


def list_corner_windows(window: Window, side: int) -> list[Window]:
    """Return the four corners of `window` in row-major order, each at most `side` pixels a side."""
    height, width = min(side, window.height), min(side, window.width)
    return [
        Window(window.col_off + left, window.row_off + top, width, height)
        for top in (0, window.height - height)
        for left in (0, window.width - width)
    ]


def get_relative_slices(inner: Window, outer: Window) -> tuple[slice, slice]:
    """Return the rows and columns of `inner` in an array that covers `outer`."""
    top, left = inner.row_off - outer.row_off, inner.col_off - outer.col_off
    return slice(top, top + inner.height), slice(left, left + inner.width)


def pad_window(window: Window, margin: int) -> Window:
    """Return `window` extended by `margin` pixels on every side."""
    (top, bottom), (left, right) = window.toranges()
    return Window(left - margin, top - margin, right - left + 2 * margin, bottom - top + 2 * margin)


def intersect_windows(first: Window, second: Window) -> Window | None:
    """Return the overlap of `first` and `second`, at a tenth of the cost of rasterio's method."""
    top, left = max(first.row_off, second.row_off), max(first.col_off, second.col_off)
    bottom = min(first.row_off + first.height, second.row_off + second.height)
    right = min(first.col_off + first.width, second.col_off + second.width)
    return Window(left, top, right - left, bottom - top) if top < bottom and left < right else None


def compute_bounding_window(
    points: Floats, *, margin: int = 0, clip_to: Window | None = None
) -> Window | None:
    """Return the smallest window around the finite (column, row) `points`, or None if empty.

    It is extended by `margin` pixels, and then intersected with `clip_to`.
    """
    points = points[np.isfinite(points).all(axis=1)].round(PIXEL_DECIMALS)
    if not len(points):
        return None
    left, top = (floor(value) - margin for value in points.min(axis=0))
    right, bottom = (ceil(value) + margin for value in points.max(axis=0))
    window = Window(left, top, right - left, bottom - top)
    return intersect_windows(window, clip_to or window)
