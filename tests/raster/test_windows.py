"""Splitting windows, and bounding points."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from rasterio.windows import Window

from leansvm.raster.windows import (
    bisect_window,
    compute_bounding_window,
    get_relative_slices,
    list_corner_windows,
    scatter_windows,
    split_rows,
    split_window,
)

WINDOWS = st.builds(Window, *[st.integers(0, 40)] * 2, *[st.integers(2, 40)] * 2)


@given(window=WINDOWS, side=st.integers(1, 50))
def test_splits_cover_each_pixel_once(window, side):
    for parts in (
        split_window(window, side, side),
        scatter_windows(window, side, side),
        split_rows(window, side),
        bisect_window(window),
    ):
        coverage = np.zeros((window.height, window.width), int)
        for part in parts:
            coverage[get_relative_slices(part, window)] += 1
        assert (coverage == 1).all()


def test_corner_windows_stay_inside_the_window():
    assert (
        list_corner_windows(Window(0, 0, 10, 3), 4) == [Window(0, 0, 4, 3), Window(6, 0, 4, 3)] * 2
    )


def test_bounding_window_ignores_nan_and_is_clipped():
    points = np.array([[1.5, 2], [4 + 1e-9, 6.5], [np.nan, 99]])
    assert compute_bounding_window(points) == Window(1, 2, 3, 5)
    assert compute_bounding_window(points, margin=2, clip_to=Window(0, 0, 5, 5)) == Window(
        0, 0, 5, 5
    )
    assert compute_bounding_window(points, clip_to=Window(9, 9, 5, 5)) is None
