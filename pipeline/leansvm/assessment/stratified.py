"""A random sample of a map's pixels, stratified by class.

Every pixel draws a random number, which is divided by its area, and each class keeps its lowest.
Within a class, a pixel's probability is thus proportional to its area, as the estimates assume.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from leansvm.arrays import Floats, Integers
from leansvm.assessment.metrics import MIN_STRATUM_SIZE
from leansvm.assessment.pixel_counts import ClassMap, MapWindow, PixelCounts, read_windows
from leansvm.errors import InputError
from leansvm.execution.executor import Executor
from leansvm.raster.scene import Scene

logger = logging.getLogger(__name__)

_RARE_STRATUM_SIZE = 50  # as Olofsson et al. (2014) advise
_EXTRA_CANDIDATES = 50  # beyond twice a stratum's size, so that chance never leaves it short


class Points(NamedTuple):
    """The `rows` and `columns` of pixels, each with its stratum's index and a random priority."""

    rows: Integers
    columns: Integers
    strata: Integers
    priorities: Floats

    @classmethod
    def concatenate(cls, point_sets: Sequence[Points]) -> Self:
        """Return the points of all `point_sets`."""
        return cls._make(np.concatenate(arrays) for arrays in zip(*point_sets, strict=True))

    def take(self, indices: Integers) -> Points:
        """Return the points at `indices`."""
        return Points._make(array[indices] for array in self)


def allocate_points(point_count: int, pixel_counts: Integers, areas: Floats) -> Integers:
    """Divide `point_count` among the classes in proportion to `areas`, within their `pixel_counts`.

    A rare class gets a minimum. At most half of the points go to those minima, since the large
    classes determine the precision of every area.
    """
    if point_count < (min_count := int(np.minimum(pixel_counts, MIN_STRATUM_SIZE).sum())):
        raise InputError(
            f"--count is {point_count}, but each of the map's {len(pixel_counts)} classes needs "
            f"{MIN_STRATUM_SIZE} points; give a --count of at least {min_count}"
        )
    if point_count >= pixel_counts.sum():
        return pixel_counts
    min_size = np.clip(point_count // (2 * len(areas)), MIN_STRATUM_SIZE, _RARE_STRATUM_SIZE)
    min_sizes = np.minimum(pixel_counts, min_size)
    lower, upper = 0.0, float((pixel_counts / areas).max())  # bisect the points per unit of area
    while lower < (density := (lower + upper) / 2) < upper:
        if np.clip(density * areas, min_sizes, pixel_counts).sum() > point_count:
            upper = density
        else:
            lower = density
    exact_sizes = np.clip(lower * areas, min_sizes, pixel_counts)
    sizes: Integers = exact_sizes.astype(np.int64)
    largest_remainders = np.argsort(sizes - exact_sizes, kind="stable")
    sizes[largest_remainders[: point_count - sizes.sum()]] += 1
    return sizes


def draw_points(
    class_map: ClassMap, counts: PixelCounts, point_count: int, seed: int, executor: Executor
) -> Points:
    """Draw `point_count` pixels of `class_map` with `seed`, on `executor`.

    The strata are the codes in `counts`, in ascending order. The points are shuffled, so that any
    prefix of them is a random sample too.
    """
    codes = np.array(sorted(counts.pixels))
    areas = np.array([counts.areas[code] for code in codes])
    sizes = allocate_points(point_count, np.array([counts.pixels[code] for code in codes]), areas)
    logger.info("Allocated %s points to the codes %s", sizes.tolist(), codes.tolist())
    task = partial(_draw_candidates, codes, (2 * sizes + _EXTRA_CANDIDATES) / areas, seed)
    points = Points.concatenate(class_map.process_windows("Drawing points", task, executor))
    points = points.take(np.lexsort((points.priorities, points.strata)))
    ranks = np.arange(len(points.strata)) - np.searchsorted(points.strata, points.strata)
    selected = np.flatnonzero(ranks < sizes[points.strata])
    return points.take(np.random.default_rng(seed).permutation(selected))


def _draw_candidates(
    codes: Integers, cutoffs: Floats, seed: int, scene: Scene, windows: Sequence[MapWindow]
) -> Points:
    """Return the pixels of `windows` whose priority is below their code's entry in `cutoffs`."""
    candidates = []
    for (window, row_areas, _), values, valid in read_windows(scene, windows):
        top, left = window.row_off, window.col_off
        priorities = np.random.default_rng([seed, top, left]).random(values.shape)
        with np.errstate(divide="ignore"):  # a pixel at a pole has no area, and is never drawn
            priorities /= row_areas[:, None]
        rows, columns = np.nonzero(valid & (priorities < cutoffs.max()))
        strata = np.searchsorted(codes, values[rows, columns])
        points = Points(rows + top, columns + left, strata, priorities[rows, columns])
        candidates.append(points.take(np.flatnonzero(points.priorities < cutoffs[strata])))
    return Points.concatenate(candidates)
