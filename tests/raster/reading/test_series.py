"""Composites, compared with NumPy."""

import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from rasterio import Affine
from rasterio.windows import Window

from leansvm.config.options import ReadOptions
from leansvm.raster.reading.open_files import PROCESS_BUDGET, OpenFiles
from leansvm.raster.reading.reader import open_scene
from leansvm.raster.reading.series import SeriesReader
from tests.deliveries import VALUES
from tests.raster.scenes import plan_images, read_features, write_season
from tests.world import TRANSFORM, write_raster


def compute_reference(stack, period_indices, period_count):
    """Return the median of each period, with empty periods interpolated."""
    periods = np.arange(period_count)
    with warnings.catch_warnings(action="ignore"):
        medians = np.array(
            [np.nanmedian(stack[period_indices == index], axis=0) for index in periods]
        )

    def interpolate_missing(values):
        is_valid = ~np.isnan(values)
        return np.interp(periods, periods[is_valid], values[is_valid]) if is_valid.any() else values

    return np.apply_along_axis(interpolate_missing, 0, medians).reshape(-1, *stack.shape[2:])


@pytest.mark.parametrize("side", [37, 128])
def test_season_matches_numpy_in_any_window(side):
    expected = compute_reference(write_season(2023), [0, 0, 1, 1, 3, 5], 6)
    options = {"composite": "1M", "mask": "2023/masks", "dates": "2023-01-01/2023-06-30"}
    np.testing.assert_allclose(read_features(["2023"], side, **options), expected, rtol=1e-6)


def test_stack_over_the_memory_limit_is_read_in_strips():
    expected = compute_reference(write_season(2023), [0] * 6, 1)
    files = sorted(map(str, Path("2023").glob("*.tif")), reverse=True)
    scene = plan_images(files, composite="all", mask="2023/masks")
    reader = SeriesReader(scene.series, ReadOptions(), max_stack_bytes=20_000)
    actual = np.empty(expected.shape, "float32")
    with ExitStack() as exit_stack:
        reader.read(OpenFiles(scene.grid, exit_stack, PROCESS_BUDGET), scene.grid.window, actual)
    assert max(request.window.height for request in reader.plan_requests(scene.grid.window)) < 9
    np.testing.assert_allclose(actual, expected)


def test_window_opens_only_the_tiles_that_touch_it():
    for left in (0, 60):
        write_raster(
            f"{left}.tif",
            VALUES[..., left : left + 60],
            transform=TRANSFORM @ Affine.translation(left, 0),
        )
    scene = plan_images(["*.tif"], composite="all")
    Path("60.tif").unlink()
    with open_scene(scene) as reader:
        assert np.array_equal(reader.read(Window(0, 0, 60, 90)).values, VALUES[..., :60])
