"""Distances, nearest neighbours, k-means, column statistics and interpolation between rows."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from leansvm.arrays import Floats, Integers, Mask

_DISTANCE_BATCH_SIZE = 1 << 19  # distances that stay in the processor's cache
_MIN_ROW_BATCH_SIZE = 4  # so that a long list of points is not read again for every row
_LLOYD_STEPS = 8  # the centres only initialise a fit, so they need not converge
_NEIGHBOUR_COUNT = 10  # few enough to stay within a class, and enough to vary the direction
_MAX_NEIGHBOUR_CANDIDATES = 10_000  # rows that are searched for neighbours
_LATERAL_DEVIATION = 0.35  # of the step towards the second neighbour, as a fraction of its distance
_MAX_NOISE_VECTORS = 2_000  # noise vectors are reused, which keeps an `Interpolation` small
_MAX_NOISE_VALUES = 400_000
_SWAP_PROBABILITY = 0.4  # that a binary column takes the first neighbour's value


class Interpolation(NamedTuple):
    """Synthetic points near rows, in a form that is small enough to send to workers.

    A point is its anchor row, moved towards two neighbours, plus a noise vector scaled by the
    first neighbour's distance. The noise matters with many features, where new rows lie off the
    lines between the training rows.

    Attributes:
        anchors: The index of each point's anchor row.
        neighbours: The (2, points) indices of its neighbours.
        fractions: The (2, points) fractions of the distance to move towards them.
        noise: The (vectors, columns) noise, which the points use in rotation.
        is_swapped: For each entry of `noise`, whether a binary column takes the first
            neighbour's value.
        is_binary: Which columns have two values, and so are swapped instead of interpolated.
    """

    anchors: Integers
    neighbours: Integers
    fractions: Floats
    noise: Floats
    is_swapped: Mask
    is_binary: Mask

    def append_points(self, rows: Floats) -> Floats:
        """Return a new array of `rows` followed by the synthetic points."""
        result = np.empty((len(rows) + len(self.anchors), rows.shape[1]), rows.dtype)
        result[: len(rows)] = rows
        for start in range(0, len(self.anchors), len(self.noise)):
            batch = slice(start, start + len(self.noise))
            points = rows[self.anchors[batch]]
            offsets = rows[self.neighbours[:, batch]] - points
            lengths = np.linalg.norm(offsets[0], axis=1, keepdims=True)
            steps = np.einsum("np,npf->pf", self.fractions[:, batch], offsets)
            steps += lengths * self.noise[: len(lengths)]
            swaps = offsets[0] * self.is_swapped[: len(lengths)]
            result[len(rows) :][batch] = points + np.where(self.is_binary, swaps, steps)
        return result


def draw_interpolation(
    rows: Floats, anchors: Integers, rng: np.random.Generator, *, noise_scale: float
) -> Interpolation:
    """Draw one synthetic point near each of the `rows` that `anchors` indexes.

    `noise_scale` is the noise's length, as a fraction of the first neighbour's distance.

    A neighbour is the nearest row in a random tenth of the rows. That resembles a random one of
    the ten nearest rows, and is far cheaper to find.
    """
    candidates = rng.permutation(len(rows))[:_MAX_NEIGHBOUR_CANDIDATES]
    subsets = np.array_split(candidates, max(1, min(_NEIGHBOUR_COUNT, len(rows) // 4)))
    subset_indices = rng.integers(len(subsets), size=(2, len(anchors)))
    neighbours = np.stack([anchors, anchors])
    for index, subset in enumerate(subsets):
        uses_subset = subset_indices == index
        distinct, inverse = np.unique(neighbours[uses_subset], return_inverse=True)
        neighbours[uses_subset] = subset[find_nearest(rows[distinct], rows[subset])][inverse]
    fractions = np.stack(
        [rng.uniform(0, 0.5, len(anchors)), rng.normal(0, _LATERAL_DEVIATION, len(anchors))]
    )
    deviation = rows[subsets[0]].std(axis=0)
    vector_count = min(_MAX_NOISE_VECTORS, 1 + _MAX_NOISE_VALUES // len(deviation))
    noise = rng.normal(0, noise_scale, (vector_count, len(deviation))) * deviation
    noise /= max(float(np.linalg.norm(deviation)), 1e-30)
    return Interpolation(
        anchors=anchors,
        neighbours=neighbours,
        fractions=fractions.astype(np.float32),
        noise=noise.astype(np.float32),
        is_swapped=rng.random(noise.shape) < _SWAP_PROBABILITY,
        is_binary=find_binary_columns(rows[candidates]),
    )


def compute_squared_distances(rows: Floats, points: Floats) -> Floats:
    """Return the squared distances from `rows` to `points`, as (rows, points).

    A matrix product computes them, which is fast but inexact near zero.
    """
    partial_sums = np.square(rows).sum(axis=1)[:, None] - 2 * rows @ points.T
    return np.asarray(np.maximum(partial_sums + np.square(points).sum(axis=1), 0))


def find_nearest(rows: Floats, points: Floats, *, min_distance: float | None = None) -> Integers:
    """Return for each of `rows` the index of the nearest of `points`.

    With `min_distance`, distances are exact, and only points strictly beyond it count. A row that
    has no such point gets index 0.
    """
    half_norms = np.einsum("pc,pc->p", points, points) / 2
    batch_size = max(_MIN_ROW_BATCH_SIZE, _DISTANCE_BATCH_SIZE // len(points))
    indices = np.empty(len(rows), np.intp)
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        if min_distance is None:
            costs = half_norms - batch @ points.T
        else:
            costs = cdist(batch, points)
            costs[costs <= min_distance] = np.inf
        indices[start : start + batch_size] = costs.argmin(axis=1)
    return indices


def find_cluster_centres(rows: Floats, centre_count: int, rng: np.random.Generator) -> Floats:
    """Return `centre_count` k-means centres of `rows`; some are equal if the rows are too few.

    For most classes, scikit-learn's input checks and thread pools would cost more than the work.
    """
    centres = np.empty((centre_count, rows.shape[1]), rows.dtype)
    distances = np.full(len(rows), np.inf)
    for index in range(centre_count):  # k-means++
        cumulative = np.cumsum(distances if index and distances.any() else np.ones(len(rows)))
        centres[index] = rows[np.searchsorted(cumulative, rng.random() * cumulative[-1])]
        distances = np.minimum(distances, np.square(rows - centres[index]).sum(axis=1))
    clusters = np.arange(centre_count)[:, None]
    for _ in range(_LLOYD_STEPS if centre_count > 1 else 1):
        membership = (find_nearest(rows, centres) == clusters).astype(rows.dtype)
        sizes = membership.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, membership @ rows / np.maximum(sizes, 1), centres)
    return centres


def find_binary_columns(rows: Floats) -> Mask:
    """Return which columns of `rows` have exactly two distinct values."""
    low, high = rows.min(axis=0), rows.max(axis=0)
    return np.asarray(((rows == low) | (rows == high)).all(axis=0) & (low < high))


def compute_moments(rows: Floats, *, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of each column of `rows`, under any row `weights`."""
    fractions = np.full(len(rows), 1 / len(rows)) if weights is None else weights / weights.sum()
    mean = fractions @ rows
    offsets = rows - mean
    return mean, np.sqrt(fractions @ np.square(offsets, out=offsets))


def compute_robust_spread(rows: Floats) -> Floats:
    """Return the median absolute deviation of the distinct values in each column of `rows`.

    Neither outliers nor a value that most rows have can change it much.
    """
    spreads = np.zeros(rows.shape[1])
    for index, column in enumerate(rows.T):
        if len(distinct := np.unique(column[~np.isnan(column)])):
            spreads[index] = np.median(np.abs(distinct - np.median(distinct)))
    return spreads
