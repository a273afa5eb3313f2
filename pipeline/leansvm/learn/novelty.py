"""Describe where the training data lies: an enclosing ball for each class, and a region.

The balls (SVDD) are compressed to a few prototypes, and detect novel pixels. Equation numbers are
those of FCA-SVM_WPP (Acta Electronica Sinica, 2012).

The region is a union of ellipsoids, and detects drift. The balls cannot do that: bands are
strongly correlated, so real pixels lie near thin manifolds, and an isotropic kernel that is wide
enough to cover a manifold also covers its shifted copy.
"""

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtri

from leansvm.arrays import Floats, Integers, Mask
from leansvm.learn.compression.preimage import PreimageMethod, find_preimage
from leansvm.learn.geometry import compute_squared_distances, find_cluster_centres, find_nearest
from leansvm.learn.preprocessing import Scaling, compute_principal_axes
from leansvm.learn.privacy import (
    ANONYMITY_SET_SIZE,
    PrivacyGuard,
    compute_noisy_mean,
    is_anonymity_set,
    round_significant,
    round_squared_radius,
    round_to_magnitude,
)
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.solver import solve_dual
from leansvm.model.expansion import Expansion, Region

MIN_BALL_SCORE = 1e-16
"""A lower score is near the limit of the kernel's float32 range."""

_CLASS_ROWS = 1_000  # enough for a class's covariance, and to locate its ball's boundary

_NU = 0.025  # the fraction of its class that a ball excludes
_MAX_BALL_PROTOTYPES = 4  # for a multimodal class; each costs as much as one of the decision's
_MIN_ROWS_PER_PROTOTYPE = 10  # a centre of fewer rows would identify them
_MIN_PROTOTYPE_WEIGHT = 0.05  # of the greatest, so that no cluster falls outside its ball
_KERNEL_WIDTH = 10.0  # in mean squared distances from a row to its class's nearest prototype
_THRESHOLD_FACTOR = 0.92  # held-out polygons lie further out than the training rows do
_MIN_SQUARED_DISTANCE = 1e-4  # replaces the spread of classes that have none
_REACH_QUANTILE = 0.995  # of the distances of a class's rows
_REACH_FACTOR = 1.3  # on that distance, again for held-out polygons

_MAX_CLUSTERS = 12  # about as many as a scene has land covers
_MAX_AXES = 12  # later principal axes hold little but noise
_SCENE_ROWS = 6_000  # enough for each cluster's covariance
_SCENE_COVERAGE = 0.95  # the fraction of the scene inside the clusters' ellipsoids
_CLASS_COVERAGE = 0.6  # of each class: enough that a subscene of a rare class passes the check
_MIN_VARIANCE = 0.003  # in any direction, of standardised features


def solve_ball_dual(rows: Floats, gamma: float, nu: float) -> Floats:
    """Solve the dual (7) of the ball around `rows`, which excludes at most a fraction `nu`.

    `gamma` is the Gaussian kernel's. The multipliers that are returned sum to 1.
    """
    row_count = len(rows)
    total = nu * row_count  # the dual is solved at this scale, which suits the solver's tolerance
    solution = solve_dual(
        rows,
        Kernel("rbf", gamma),
        linear_term=np.zeros(row_count),
        lower=np.zeros(row_count),
        upper=np.ones(row_count),
        start=np.clip(total - np.arange(row_count), 0, 1),
        tolerance=1e-3 * min(1, total),
    )
    return solution.coefficients / total


def find_ball_prototypes(
    rows: Floats,
    alpha: Floats,
    gamma: float,
    prototype_count: int,
    method: PreimageMethod,
    rng: np.random.Generator,
) -> Floats:
    """Return `prototype_count` prototypes for the ball of `rows`, multipliers `alpha` and `gamma`.

    A single one is the pre-image of the ball's centre, by `method`. Several are cluster centres.
    """
    if prototype_count > 1:
        return find_cluster_centres(rows, prototype_count, rng)
    point, _ = find_preimage(rows, alpha, alpha < alpha.max(), Kernel("rbf", gamma), method)
    return point[None]


def compress_ball(
    rows: Floats, alpha: Floats, gamma: float, prototypes: Floats, nu: float
) -> Expansion:
    """Project the centre of the ball of `rows`, multipliers `alpha` and `gamma` on `prototypes`.

    The result is negative for a fraction `nu` of the rows. The paper's threshold (11) assumes an
    exact pre-image and rejects far too many rows, so the threshold is set on the compressed score.
    """
    kernel = Kernel("rbf", gamma)
    gram = np.exp(-gamma * compute_squared_distances(prototypes, prototypes))
    similarity = kernel.compute_weighted_sum(prototypes, rows, alpha)
    weights: Floats = np.linalg.solve(gram + 1e-2 * np.eye(len(gram)), similarity)
    weights = weights / max(float(weights.max()), MIN_BALL_SCORE)
    weights = round_significant(np.maximum(weights, _MIN_PROTOTYPE_WEIGHT), 2)
    scores = kernel.compute_weighted_sum(rows, prototypes, weights)
    boundary = float(np.quantile(scores, nu)) / weights.sum()
    threshold = weights.sum() * np.exp(-round_squared_radius(-np.log(boundary), rows))
    return kernel.build_expansion(prototypes, weights[:, None], np.array([-threshold]))


def fit_class_balls(
    rows: Floats, labels: Integers, guard: PrivacyGuard, rng: np.random.Generator
) -> tuple[Expansion, Floats]:
    """Return a compressed ball around the `rows` of each of `labels`, and each prototype's reach.

    The balls share one kernel and are in the input's units, and `guard` repairs their prototypes.
    The reach is the scaled distance within which the rows of the prototype's class lie.
    """
    scaling = Scaling.from_rows(rows).rescale_binary_columns(rows).round_factors()
    classes = [scaling.apply(members) for members in _sample_classes(rows, labels, rng)]
    prototype_counts = [
        int(np.clip(len(members) // _MIN_ROWS_PER_PROTOTYPE, 1, _MAX_BALL_PROTOTYPES))
        for members in classes
    ]
    centres = [
        find_cluster_centres(members, prototype_count, rng)
        for members, prototype_count in zip(classes, prototype_counts, strict=True)
    ]
    prototypes = guard.repair_prototypes(scaling.invert(np.concatenate(centres))).prototypes
    class_prototypes = np.split(scaling.apply(prototypes), np.cumsum(prototype_counts)[:-1])
    squared_distances = [
        np.square(members - points[find_nearest(members, points)]).sum(axis=1)
        for members, points in zip(classes, class_prototypes, strict=True)
    ]
    spread = np.median([distances.mean() for distances in squared_distances])
    gamma = 1 / float(round_significant(_KERNEL_WIDTH * max(spread, _MIN_SQUARED_DISTANCE), 1))
    balls = [
        compress_ball(members, solve_ball_dual(members, gamma, _NU), gamma, points, _NU)
        for members, points in zip(classes, class_prototypes, strict=True)
    ]
    weights = block_diag(*(ball.weights for ball in balls))
    bias = np.minimum(
        _THRESHOLD_FACTOR * np.concatenate([ball.bias for ball in balls]), -MIN_BALL_SCORE
    )
    reach = np.repeat(_compute_class_reach(squared_distances, classes), prototype_counts)
    return Expansion(prototypes, scaling.factor, gamma, weights, bias), reach


def fit_region(
    rows: Floats,
    labels: Integers,
    scene_rows: Floats,
    guard: PrivacyGuard,
    rng: np.random.Generator,
) -> Region:
    """Fit an ellipsoid to each cluster of `scene_rows`, and to the `rows` of each of `labels`.

    `guard` repairs the ellipsoids' centres.
    """
    scene_rows = scene_rows[rng.permutation(len(scene_rows))[:_SCENE_ROWS]]
    classes = _sample_classes(rows, labels, rng)
    all_rows = np.concatenate([scene_rows, *classes])
    origin, axes = _fit_projection(all_rows, is_varying=np.ptp(rows, axis=0) > 0)
    axis_count = axes.shape[1]

    projected = (scene_rows - origin) @ axes
    centre_count = int(np.clip(len(scene_rows) // (3 * ANONYMITY_SET_SIZE), 1, _MAX_CLUSTERS))
    assignment = find_nearest(projected, find_cluster_centres(projected, centre_count, rng))
    clusters = [scene_rows[assignment == cluster] for cluster in np.unique(assignment)]
    components = [*clusters, *classes]
    means = np.array([compute_noisy_mean(members, guard.deviation) for members in components])
    centres = guard.repair_prototypes(means).prototypes
    component_offsets = [
        (members - centre) @ axes for members, centre in zip(components, centres, strict=True)
    ]

    pooled_offsets = np.concatenate(component_offsets)
    if is_anonymity_set(all_rows):
        pooled_covariance = _compute_covariance(pooled_offsets)
    else:
        pooled_covariance = np.eye(axis_count) * round_significant(pooled_offsets.var(), 1)
    whiteners = np.array(
        [_compute_whitener(offsets, pooled_covariance) for offsets in component_offsets]
    )
    squared_distances = [
        np.square(offsets @ whitener).sum(axis=1)
        for offsets, whitener in zip(component_offsets, whiteners, strict=True)
    ]
    cluster_count, normal_quantile = len(clusters), chdtri(axis_count, 1 - _CLASS_COVERAGE)
    cluster_radii = _compute_contour(squared_distances[:cluster_count], whiteners[:cluster_count])
    class_radii = _compute_squared_radii(
        squared_distances[cluster_count:], classes, _CLASS_COVERAGE
    )
    squared_radii = np.concatenate([cluster_radii, np.maximum(class_radii, normal_quantile)])

    is_kept = squared_radii > 0
    radii = np.sqrt(squared_radii[is_kept])
    shapes = round_significant(whiteners[is_kept] / radii[:, None, None], 3)
    deviation = round_significant(scene_rows.std(axis=0), 2)
    mean = round_to_magnitude(compute_noisy_mean(scene_rows, guard.deviation), deviation / 10)
    return Region(mean, deviation, axes, centres[is_kept], shapes)


def _sample_classes(rows: Floats, labels: Integers, rng: np.random.Generator) -> list[Floats]:
    """Return up to `_CLASS_ROWS` random rows of each class."""
    return [
        rows[rng.permutation(np.flatnonzero(labels == label))[:_CLASS_ROWS]]
        for label in np.unique(labels)
    ]


def _compute_squared_radii(
    squared_distances: list[Floats], classes: list[Floats], quantile: float
) -> list[float]:
    """Return a rounded `quantile` of each class's `squared_distances`."""
    return [
        round_squared_radius(float(np.quantile(distances, quantile)), members)
        for distances, members in zip(squared_distances, classes, strict=True)
    ]


def _compute_class_reach(squared_distances: list[Floats], classes: list[Floats]) -> Floats:
    """Return each class's reach. A compact or tiny class gets the median reach."""
    squared_radii = _compute_squared_radii(squared_distances, classes, _REACH_QUANTILE)
    lower_bound = max(float(np.median(squared_radii)), _MIN_SQUARED_DISTANCE)
    return round_significant(_REACH_FACTOR * np.sqrt(np.maximum(squared_radii, lower_bound)), 2)


def _fit_projection(rows: Floats, *, is_varying: Mask) -> tuple[Floats, Floats]:
    """Return the mean of `rows`, and a (features, axes) projection of the varying features.

    It standardises them, and rotates to the principal axes unless those would reveal the rows.
    """
    scaling = Scaling.from_rows(rows)
    factor = round_significant(scaling.factor * is_varying, 2)
    # Nothing varies if every feature is categorical.
    features = np.flatnonzero(factor)[:_MAX_AXES] if factor.any() else [0]
    if is_anonymity_set(rows):
        _, axes = compute_principal_axes((rows - scaling.mean) * factor, len(features))
    else:
        axes = (np.arange(len(factor))[:, None] == features) * 1.0
    return scaling.mean, factor[:, None] * axes.round(3)


def _compute_whitener(offsets: Floats, pooled_covariance: Floats) -> Floats:
    """Return the matrix that whitens `offsets`.

    A few rows get `pooled_covariance`, since their own covariance could reveal them.
    """
    covariance = _compute_covariance(offsets) if is_anonymity_set(offsets) else pooled_covariance
    return np.linalg.inv(np.linalg.cholesky(covariance + _MIN_VARIANCE * np.eye(len(covariance)))).T


def _compute_contour(squared_distances: list[Floats], whiteners: Floats) -> Floats:
    """Return each cluster's squared radius at the density that `_SCENE_COVERAGE` of pixels exceed.

    A sparse, wide cluster thus gets a small ellipsoid or none, and cannot mask a shift.
    """
    sizes = [len(distances) for distances in squared_distances]
    peaks = 2 * (np.log(sizes) + np.linalg.slogdet(whiteners)[1])  # twice the log density
    levels = [peak - distances for peak, distances in zip(peaks, squared_distances, strict=True)]
    return np.asarray(peaks - np.quantile(np.concatenate(levels), 1 - _SCENE_COVERAGE))


def _compute_covariance(offsets: Floats) -> Floats:
    return offsets.T @ offsets / len(offsets)
