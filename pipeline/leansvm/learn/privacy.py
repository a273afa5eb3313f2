"""Keep the training rows out of the model: move prototypes off them, and perturb statistics.

A point is a near copy of a row if it is closer to that row than half of the row's distance to its
nearest distinct neighbour. Distances are measured both in standard deviations and in the input's
units. A point is also a copy if rounding it to the data's precision gives a row that few samples
have. A copy is moved by the shortest of some random steps that satisfies both rules. In a dense
cloud of few features that step is tiny, and where no position satisfies them, being near a row
reveals nothing.

Exact statistics of a few rows would determine those rows, so a model stores them rounded or with
noise added.
"""

import logging
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from leansvm.arrays import Floats, Integers, Mask
from leansvm.learn.geometry import compute_moments, compute_robust_spread, find_nearest

logger = logging.getLogger(__name__)

ANONYMITY_SET_SIZE = 30
"""The number of distinct rows from which their statistics reveal none of them."""

_SUM_NOISE = 2.0  # standard deviations of noise in a sum of rows, which masks any one row
_MAX_MEAN_NOISE = 0.2  # standard deviations of noise in their mean, which must stay useful

_COPY_RATIO = 0.5  # of a row's distance to its neighbour: a nearer point identifies the row
_MIN_CLEARANCE = 1.02 * _COPY_RATIO  # with a margin for rounding in the distances
_DUPLICATE_TOLERANCE = 1e-4  # standard deviations: closer rows differ only by storage precision
# The limit on a column's deviation, in robust spreads. Without it, one distant class would make
# all the other rows look like duplicates.
_MAX_DEVIATION_RATIO = 20
_COMMON_ROW_SAMPLES = 10  # a row that so many samples have identifies none of them
_CANDIDATE_COUNT = 60  # random steps for each copy, each a sixteenth longer than the last
_NEIGHBOURHOOD_ROWS = 2_000  # more than any of those steps can pass
_PRECISION_ROWS = 20_000  # a subsample can only overstate a column's precision step, which is safe


class RepairResult(NamedTuple):
    """The repaired `prototypes`, how many of them moved, and their least clearance.

    A point's clearance is its distance to the nearest row, over that row's distance to its own
    nearest distinct neighbour.
    """

    prototypes: Floats
    moved_count: int
    min_clearance: float


class PrivacyGuard:
    """Moves prototypes that copy one of `rows`, which are in the input's units.

    `sample_counts` is the number of samples that each row stands for, and `weights` weighs the
    rows in the attribute `deviation`, each column's standard deviation.
    """

    def __init__(
        self, rows: Floats, *, sample_counts: Integers | None = None, weights: Floats | None = None
    ) -> None:
        sample = rows[:: 1 + len(rows) // _PRECISION_ROWS]
        spread = compute_robust_spread(sample)
        _, deviation = compute_moments(rows, weights=weights)
        limited = np.minimum(deviation, _MAX_DEVIATION_RATIO * spread)
        self.deviation = np.where(spread > 0, limited, deviation)
        self._rows = rows
        self._sample_counts = (
            np.ones(len(rows), np.intp) if sample_counts is None else sample_counts
        )
        self._is_varying = np.ptp(rows, axis=0) > 0
        input_metric: Floats = self._is_varying.astype(np.float64)
        self._standard_metric: Floats = input_metric / np.where(self._is_varying, self.deviation, 1)
        self._metrics = self._standard_metric, input_metric
        differences = np.diff(np.sort(sample, axis=0), axis=0)
        is_distinct = differences > _DUPLICATE_TOLERANCE * self.deviation
        self._precision = differences.min(axis=0, where=is_distinct, initial=np.inf)

    def repair_prototypes(self, prototypes: Floats) -> RepairResult:
        """Return `prototypes`, which are in the input's units, with every copy of a row moved."""
        repaired = prototypes.astype(np.float64)
        if not self._is_varying.any():
            return RepairResult(repaired, 0, 0.0)
        all_rows = slice(None)
        clearance = self._compute_clearance(repaired, all_rows)
        is_copy = (clearance < _MIN_CLEARANCE) | self._find_rounded_copies(repaired, all_rows)
        copies = np.flatnonzero(is_copy)
        for index in copies:
            repaired[index] = self._move_copy(repaired[index])
        clearance[copies] = self._compute_clearance(repaired[copies], all_rows)
        logger.debug("Moved %d of %d points off the training rows", len(copies), len(repaired))
        return RepairResult(repaired, len(copies), float(clearance.min()))

    def _compute_clearance(self, points: Floats, row_indices: Integers | slice) -> Floats:
        """Return each point's clearance from the rows at `row_indices`, in its worse metric."""
        ratios = []
        for metric in self._metrics:
            rows, scaled_points = self._rows[row_indices] * metric, points * metric
            nearest_rows = rows[find_nearest(scaled_points, rows, min_distance=-1)]
            distances = np.linalg.norm(scaled_points - nearest_rows, axis=1)
            ratios.append(distances / self._compute_spacing(nearest_rows, rows, metric))
        return np.asarray(np.min(ratios, axis=0))

    def _compute_spacing(self, queries: Floats, rows: Floats, metric: Floats) -> Floats:
        """Return each query's distance to the nearest distinct row; both are scaled by `metric`."""
        tolerance = float(_DUPLICATE_TOLERANCE * (self.deviation * metric)[self._is_varying].min())
        neighbours = rows[find_nearest(queries, rows, min_distance=tolerance)]
        return np.asarray(np.maximum(np.linalg.norm(queries - neighbours, axis=1), tolerance))

    def _find_rounded_copies(self, points: Floats, row_indices: Integers | slice) -> Mask:
        """Return which points are within half a precision step of a rare row, in every column."""
        rows, sample_counts = self._rows[row_indices], self._sample_counts[row_indices]
        finest_first = np.argsort(self._precision * self._standard_metric.clip(1e-300))
        is_copy = np.zeros(len(points), bool)
        for index, point in enumerate(points):
            matches = np.arange(len(rows))
            for column in finest_first:
                distances = np.abs(rows[matches, column] - point[column])
                matches = matches[distances <= _MIN_CLEARANCE * self._precision[column]]
                if not len(matches):
                    break
            _, inverse = np.unique(rows[matches], axis=0, return_inverse=True)
            match_counts = np.bincount(inverse, sample_counts[matches])
            is_copy[index] = (match_counts < _COMMON_ROW_SAMPLES).any()
        return is_copy

    def _move_copy(self, point: Floats) -> Floats:
        """Try random steps of increasing length, and take the shortest that ends on no copy."""
        neighbourhood, metric = self._find_neighbourhood(point), self._standard_metric
        rng = _create_secret_generator(np.vstack([point, self._rows[neighbourhood]]))
        rows = self._rows[neighbourhood] * metric
        nearest_row = rows[find_nearest(point[None] * metric, rows, min_distance=-1)]
        spacing = self._compute_spacing(nearest_row, rows, metric)[0]
        steps = rng.normal(size=(_CANDIDATE_COUNT, len(point))) * self._is_varying
        lengths = spacing * np.geomspace(0.1, 4, _CANDIDATE_COUNT) / np.linalg.norm(steps, axis=1)
        candidates = point + steps * lengths[:, None] * self.deviation
        scores = np.minimum(self._compute_clearance(candidates, neighbourhood), _MIN_CLEARANCE)
        scores[self._find_rounded_copies(candidates, neighbourhood)] -= _MIN_CLEARANCE
        return np.asarray(candidates[scores.argmax()])

    def _find_neighbourhood(self, point: Floats) -> Integers:
        """Return the rows around `point`. Omitting the others can only understate a clearance."""
        if len(self._rows) <= _NEIGHBOURHOOD_ROWS:
            return np.arange(len(self._rows))
        is_near = np.zeros(len(self._rows), bool)
        for metric in self._metrics:
            distances = cdist(point[None], self._rows, "sqeuclidean", w=metric**2.0)[0]
            radius = np.partition(distances, _NEIGHBOURHOOD_ROWS)[_NEIGHBOURHOOD_ROWS]
            is_near |= distances <= radius
            is_near[np.where(distances > distances.min(), distances, np.inf).argmin()] = True
        return np.flatnonzero(is_near)


def is_anonymity_set(rows: Floats) -> bool:
    """Return whether `rows` has at least `ANONYMITY_SET_SIZE` distinct rows near its start."""
    return len({row.tobytes() for row in rows[: 50 * ANONYMITY_SET_SIZE]}) >= ANONYMITY_SET_SIZE


def round_significant(values: ArrayLike, digits: int) -> Floats:
    """Round `values` to `digits` significant digits."""
    texts = [f"{value:.{digits}g}" for value in np.ravel(values)]
    return np.array(texts, np.float64).reshape(np.shape(values))


def round_to_magnitude(values: Floats, magnitudes: Floats) -> Floats:
    """Round `values` at the leading digit of their `magnitudes`; a magnitude of 0 rounds none."""
    step = 10 ** np.floor(np.log10(np.where(magnitudes > 0, magnitudes, 1)))
    return np.where(magnitudes > 0, np.round(values / step) * step, values)


def round_squared_radius(squared_radius: float, rows: Floats) -> float:
    """Round the `squared_radius` of `rows` about a point: up to a power of two, if they are few."""
    if is_anonymity_set(rows) or squared_radius <= 0:
        return float(round_significant(squared_radius, 4))
    return float(2 ** np.ceil(np.log2(squared_radius)))


def compute_noisy_mean(rows: Floats, deviation: Floats) -> Floats:
    """Return the mean of `rows`, plus noise in proportion to each column's `deviation`.

    The noise keeps the difference between the means of overlapping sets from revealing a row.
    """
    noise = _create_secret_generator(rows).normal(size=rows.shape[1]) * deviation
    return np.asarray(rows.mean(axis=0) + noise * min(_SUM_NOISE / len(rows), _MAX_MEAN_NOISE))


def _create_secret_generator(rows: Floats) -> np.random.Generator:
    """Seed a generator with `rows`, so that only someone who has them can repeat its draws."""
    return np.random.default_rng(list(blake2b(rows.tobytes()).digest()))
