"""Reading a composite: the observations under a window, reduced to a median for each period."""

from collections.abc import Iterator
from functools import cache
from math import ceil

import numpy as np
from rasterio.windows import Window

from leansvm.arrays import Floats, Mask
from leansvm.concurrency import CPU_SLOTS
from leansvm.config.options import ReadOptions
from leansvm.kernels import composite
from leansvm.model.predictor import Counts
from leansvm.model.schema import resolve_units
from leansvm.raster.reading.open_files import OpenFiles, ReadRequest
from leansvm.raster.reading.stack import StackReader
from leansvm.raster.scene import Series
from leansvm.raster.windows import get_relative_slices, intersect_windows, split_rows

_MAX_STACK_BYTES = 160 << 20  # 34 dates of six bands, without splitting a window


class SeriesReader:
    """Reads `series` with `options`, and opens only the observations that touch a window.

    At most `max_stack_bytes` of one period's observations are in memory at once.
    """

    def __init__(
        self, series: Series, options: ReadOptions, *, max_stack_bytes: int = _MAX_STACK_BYTES
    ) -> None:
        self._series, self._options, self._max_stack_bytes = series, options, max_stack_bytes
        self._dtype = series.dtype
        self._get_reader = cache(self._create_reader)
        self._get_units = cache(self._resolve_units)

    def plan_requests(self, window: Window) -> Iterator[ReadRequest]:
        """Yield the requests that `read` makes for `window`, in order."""
        for _, indices, strip in self._plan_strips(window):
            for index in indices:
                yield from self._get_reader(index).plan_requests(strip)

    def read(self, files: OpenFiles, window: Window, out: Floats) -> tuple[Mask, Counts]:
        """Composite `window` from `files` into (periods × bands, height, width) `out`.

        Return the pixels that are masked in any observation, and the counts.
        """
        period_count = self._series.period_count
        medians = out.reshape(period_count, self._series.band_count, window.height, window.width)
        medians.fill(np.nan)
        masked, counts = np.zeros(out.shape[1:], bool), Counts()
        for period_index, indices, strip in self._plan_strips(window):
            rows = get_relative_slices(strip, window)[0]
            with CPU_SLOTS:
                medians[period_index, :, rows], white_count = self._read_median(
                    files, indices, strip, masked[rows]
                )
            counts += Counts(white=white_count)
        if period_count > 1:
            counts += Counts(
                interpolated=composite.interpolate_missing(medians.reshape(period_count, -1)),
                composited=period_count * int(np.count_nonzero(~np.isnan(medians[0]))),
            )
        return masked, counts

    def _plan_strips(self, window: Window) -> Iterator[tuple[int, list[int], Window]]:
        """Yield each period's index and observations, with strips of `window` that fit memory."""
        indices_by_period: dict[int, list[int]] = {}
        for index, observation in enumerate(self._series.observations):
            if intersect_windows(observation.window, window):
                indices_by_period.setdefault(observation.period_index, []).append(index)
        value_bytes = self._dtype.itemsize + 1  # with its missing flag
        for period_index, indices in indices_by_period.items():
            value_count = len(indices) * self._series.band_count * window.height * window.width
            strip_count = ceil(value_count * value_bytes / self._max_stack_bytes)
            for strip in split_rows(window, ceil(window.height / strip_count)):
                yield period_index, indices, strip

    def _read_median(
        self, files: OpenFiles, indices: list[int], strip: Window, masked: Mask
    ) -> tuple[Floats, int]:
        """Return (bands, height, width) medians and the white pixel count; update `masked`."""
        shape = len(indices), self._series.band_count, strip.height, strip.width
        stack, missing = np.empty(shape, self._dtype), np.zeros(shape, bool)
        white_count = 0
        for index, values, values_missing in zip(indices, stack, missing, strict=True):
            reader = self._get_reader(index)
            causes = reader.read(files, strip, values, values_missing)
            if self._options.nodata is None:
                white_count += reader.nodata_detector.count_white(values, values_missing)
            if causes.masked is not None:
                masked |= causes.masked
        scale, offset = np.array([self._get_units(index) for index in indices]).transpose(1, 0, 2)
        return composite.compute_median(stack, missing, scale, offset), white_count

    def _create_reader(self, index: int) -> StackReader:
        return StackReader(self._series.observations[index].bands, self._options)

    def _resolve_units(self, index: int) -> tuple[Floats, Floats]:
        declared = [(band.scale, band.offset) for band in self._series.observations[index].bands]
        return resolve_units(
            *np.array(declared).T, scale=self._options.scale, offset=self._options.offset
        )
