"""Rasterizing shapes to run-length encoded pixels.

GDAL's rasterizer visits every edge of a polygon for every row of every window. Runs are computed
once, in time proportional to the outline's length, and their count is bounded by the pixel count.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import shapely
lazy from rasterio.windows import Window

from leansvm.arrays import Floats, Integers, Mask

_CROSSING_BATCH_SIZE = 1 << 20  # a crossing takes about 100 bytes while it is sorted
_LINE_STEP = 0.5  # pixels between the points that sample a line, so that no pixel is skipped

Shapes = NDArray[np.object_]
"""An array of Shapely geometries."""


class Runs(NamedTuple):
    """Horizontal runs of pixels, sorted by row.

    In each run, the columns from `start` up to `stop` of `row` lie in the shape at index `owner`.
    """

    row: Integers
    start: Integers
    stop: Integers
    owner: Integers

    @classmethod
    def concatenate(cls, *run_sets: Runs) -> Runs:
        """Return the runs of all `run_sets`, sorted by row."""
        runs = cls._make(np.concatenate(arrays) for arrays in zip(*run_sets, strict=True))
        return runs.take(np.argsort(runs.row, kind="stable"))

    def take(self, indices: Integers | slice) -> Runs:
        """Return the runs at `indices`."""
        return Runs._make(array[indices] for array in self)

    def clip_to_window(self, window: Window) -> Runs:
        """Return the runs clipped to `window`."""
        (top, bottom), (left, right) = window.toranges()
        runs = self.take(slice(*np.searchsorted(self.row, (top, bottom))))
        runs = runs.take(np.flatnonzero((runs.start < right) & (runs.stop > left)))
        return runs._replace(start=np.maximum(runs.start, left), stop=np.minimum(runs.stop, right))

    def get_bounding_window(self) -> Window:
        """Return the smallest window that holds the runs. There must be at least one run."""
        row_range = int(self.row[0]), int(self.row[-1]) + 1
        return Window.from_slices(row_range, (int(self.start.min()), int(self.stop.max())))

    def compute_mask(self, window: Window) -> Mask:
        """Return which pixels of `window` lie in any run."""
        mask, runs = np.zeros((window.height, window.width), bool), self.clip_to_window(window)
        runs._burn_values([1] * len(runs.row), mask, window)
        return mask

    def compute_owners(self, window: Window) -> tuple[Integers, Integers]:
        """Return the lowest and the highest owner of each pixel of `window`, or −1 for none."""
        runs = self.clip_to_window(window)
        ascending = np.argsort(runs.owner, kind="stable")
        lowest, highest = np.full((2, window.height, window.width), -1, np.int32)
        for out, order in ((lowest, ascending[::-1]), (highest, ascending)):
            runs.take(order)._burn_values(runs.owner[order].tolist(), out, window)
        return lowest, highest

    def _burn_values(self, values: list[int], out: NDArray[np.generic], window: Window) -> None:
        """Write each run's value to `out`, which covers `window`. Later runs overwrite earlier."""
        rows = (self.row - window.row_off).tolist()
        starts, stops = ((columns - window.col_off).tolist() for columns in (self.start, self.stop))
        for row, start, stop, value in zip(rows, starts, stops, values, strict=True):
            out[row, start:stop] = value


def rasterize_shapes(
    shapes: Shapes, window: Window, *, batch_size: int = _CROSSING_BATCH_SIZE
) -> Runs:
    """Return the pixels of `window` in single-part `shapes`, whose coordinates are (column, row).

    A polygon has the pixels whose centres it contains, and a point or a line the pixels beneath
    it. About `batch_size` crossings of an edge with a row are processed at a time.
    """
    dimensions = shapely.get_dimensions(shapes)
    polygon_indices, other_indices = np.flatnonzero(dimensions == 2), np.flatnonzero(dimensions < 2)
    filled = _fill_polygons(shapes[polygon_indices], window, batch_size)
    traced = _trace_points_and_lines(shapes[other_indices], window)
    return Runs.concatenate(
        filled._replace(owner=polygon_indices[filled.owner]),
        traced._replace(owner=other_indices[traced.owner]),
    )


def _trace_points_and_lines(shapes: Shapes, window: Window) -> Runs:
    """Return a run of one pixel for each point, and for each sample along a line."""
    (top, bottom), (left, right) = window.toranges()
    shapes, is_line = shapes.copy(), shapely.get_dimensions(shapes) == 1
    clipped = shapely.clip_by_rect(shapes[is_line], left - 1, top - 1, right + 1, bottom + 1)
    shapes[is_line] = shapely.segmentize(clipped, _LINE_STEP)
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    is_inside = ((points >= (left, top)) & (points < (right, bottom))).all(axis=1)
    columns, rows = np.floor(points[is_inside]).astype(np.int64).T
    return Runs(rows, columns, columns + 1, owners[is_inside])


def _fill_polygons(polygons: Shapes, window: Window, batch_size: int) -> Runs:
    """Scan along the centres of the rows, with the nonzero winding rule.

    By that rule, an outline that intersects itself needs no repair.
    """
    rings, ring_owners = shapely.get_rings(shapely.orient_polygons(polygons), return_index=True)
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    edges = np.flatnonzero(ring_indices[:-1] == ring_indices[1:])
    (top, bottom), (left, right) = window.toranges()
    next_rows = np.ceil(points[:, 1] - 0.5).clip(top, bottom).astype(np.int64)
    first_rows = np.minimum(next_rows[edges], next_rows[edges + 1])
    crossing_counts = np.abs(next_rows[edges + 1] - next_rows[edges])
    key_shape = max(1, len(polygons)), bottom, right + 1  # a key is (owner, row, column), flattened

    batch_sums = []
    batch_ends = np.arange(batch_size, crossing_counts.sum(), batch_size)
    split_indices = np.searchsorted(crossing_counts.cumsum(), batch_ends)
    for batch in np.split(np.arange(len(edges)), split_indices):
        counts = crossing_counts[batch]
        row_offsets = first_rows[batch] - counts.cumsum() + counts
        rows = np.arange(counts.sum()) + np.repeat(row_offsets, counts)
        crossed_edges = np.repeat(edges[batch], counts)
        (x0, y0), (x1, y1) = points[crossed_edges].T, points[crossed_edges + 1].T
        columns = np.floor(_intersect_edges(x0, y0, x1, y1, rows + 0.5) + 0.5).clip(left, right)
        pixels = ring_owners[ring_indices[crossed_edges]], rows, columns.astype(np.int64)
        batch_sums.append(_sum_windings(np.ravel_multi_index(pixels, key_shape), np.sign(y1 - y0)))

    keys, windings = _sum_windings(*map(np.concatenate, zip(*batch_sums, strict=True)))
    inside = np.flatnonzero(windings.cumsum())  # the sum is zero again after each row of a polygon
    owners, rows, starts = np.unravel_index(keys[inside], key_shape)
    return Runs(rows, starts, starts + keys[inside + 1] - keys[inside], owners)


def _intersect_edges(x0: Floats, y0: Floats, x1: Floats, y1: Floats, y: Floats) -> Floats:
    """Return the x at which each edge crosses `y`, with the same rounding in either direction."""
    downwards = x0 + (y - y0) * (x1 - x0) / (y1 - y0)
    upwards = x1 + (y - y1) * (x0 - x1) / (y0 - y1)
    return np.where(y0 < y1, downwards, upwards)


def _sum_windings(keys: Integers, windings: Floats) -> tuple[Integers, Floats]:
    """Return the sorted distinct `keys` whose `windings` do not cancel, and their sums."""
    distinct_keys, inverse = np.unique(keys, return_inverse=True)
    sums = np.bincount(inverse, windings, len(distinct_keys))
    return distinct_keys[sums != 0], sums[sums != 0]
