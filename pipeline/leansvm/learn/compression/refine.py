"""The `refined` method: distil an SVM into a few prototypes that all classes share.

The SVM is the teacher. Its probabilities at the training rows, and at synthetic points between
them, are the soft targets to which the prototypes are fitted.
"""

import logging
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from msgspec.structs import replace
from scipy.special import softmax

from leansvm.arrays import Floats, Mask
from leansvm.learn.compression.descent import fit_expansion
from leansvm.learn.dataset import LabelledRows
from leansvm.learn.geometry import (
    Interpolation,
    draw_interpolation,
    find_cluster_centres,
    find_nearest,
)
from leansvm.learn.svm.machine import Svm
from leansvm.model.expansion import Expansion

logger = logging.getLogger(__name__)

_LOGITS_PER_MARGIN = 4.5
_MIN_LOGIT = -20.0  # avoids slow subnormal numbers
_LABEL_WEIGHT = 0.3  # in a labelled row's target; the teacher gives the rest
# The synthetic points' noise, in distances between neighbours. Laplacian prototypes are more
# flexible, and with less noise would overfit the rows' positions.
_NOISE_SCALES = {"rbf": 0.4, "laplacian": 0.8}
_ROW_FRACTION = 0.25  # of each batch; synthetic points are the rest
_MIN_CLASS_FRACTION = 0.1  # of an even split: a rarer class is oversampled up to this
_POINTS_PER_ROW_RANGE = 16, 64  # four for each column, since more dimensions need more points
_POINT_COUNT_RANGE = 4_000, 100_000  # fewer are overfitted, and more are never drawn
_MAX_KERNEL_EVALUATIONS = 600_000_000  # bounds the time to score the points
_MAX_POINT_VALUES = 22_000_000  # bounds the memory of the points and their targets

_STEP_COUNT_RANGE = 250, 2_000  # fewer do not converge, and more gain nothing in validation
_MAX_WEIGHT_UPDATES = 40_000_000  # bounds a fit's time where prototypes and classes are both many
_INITIALIZATION_POINTS = 5_000  # the sample that positions new prototypes
_JITTER = 0.01  # standard deviations: equal prototypes would never separate

_CONFIDENT_PROBABILITY = 0.7  # a row below it is near the boundary, where any refit may flip it
_MAX_LOST_FRACTION = 0.005  # of a class's rows: losing fewer does not justify another fit
_RECOVERY_OVERSAMPLING = 4  # the factor on a lost row's sampling weight, in each round
_MAX_RECOVERY_ROUNDS = 5  # one usually suffices


@dataclass(frozen=True)
class SoftTargets:
    """The points that a compressed model is fitted to, and its targets there.

    Attributes:
        teacher: The SVM to imitate.
        rows: The labelled rows, followed by any unlabelled ones.
        interpolation: The synthetic points around `rows`.
        probabilities: The (points, classes) targets for `rows` and then the synthetic points.
        sampling_weights: How often to draw each of those, relative to the others.
    """

    teacher: Svm
    rows: Floats
    interpolation: Interpolation
    probabilities: Floats
    sampling_weights: Floats

    def compute_points(self) -> Floats:
        """Return `rows`, followed by the synthetic points."""
        return self.interpolation.append_points(self.rows)


def compute_soft_targets(
    teacher: Svm, data: LabelledRows, unlabelled: Floats, rng: np.random.Generator
) -> SoftTargets:
    """Score the rows of `data`, and many points between near neighbours, with `teacher`.

    The points concentrate around support vectors and rare classes. They also cover the
    `unlabelled` pixels, so that the whole scene is mapped as the SVM would map it.
    """
    class_count, row_count, support = teacher.problem.class_count, len(data), teacher.support
    class_fractions = np.bincount(data.labels, minlength=class_count) / row_count
    oversampling = np.maximum(1, _MIN_CLASS_FRACTION / class_count / class_fractions[data.labels])
    anchor_weights = np.concatenate([oversampling / oversampling.sum(), np.zeros(len(unlabelled))])
    anchor_weights[support] += oversampling[support] / oversampling[support].sum() / 2
    anchor_weights[row_count:] = 0.5 / max(len(unlabelled), 1)
    rows = np.concatenate([data.rows, unlabelled]) if len(unlabelled) else data.rows
    point_count = _choose_point_count(teacher, row_count)
    anchors = rng.choice(len(rows), point_count, p=anchor_weights / anchor_weights.sum())
    noise_scale = _NOISE_SCALES[teacher.problem.kernel.name]
    interpolation = draw_interpolation(rows, anchors, rng, noise_scale=noise_scale)

    synthetic = slice(len(rows), None)
    probabilities = np.zeros((len(rows) + point_count, class_count), np.float32)
    probabilities[synthetic] = _predict_teacher(
        teacher, interpolation.append_points(rows)[synthetic]
    )
    scored = rng.permutation(row_count)[: point_count // 2]  # any other row's target is its label
    probabilities[scored] = (1 - _LABEL_WEIGHT) * _predict_teacher(teacher, data.rows[scored])
    probabilities[np.arange(row_count), data.labels] += 1 - probabilities[:row_count].sum(axis=1)

    sampling_weights = np.zeros(len(probabilities))
    sampling_weights[:row_count] = oversampling * data.weights
    sampling_weights *= _ROW_FRACTION / sampling_weights.sum()
    sampling_weights[synthetic] = (1 - _ROW_FRACTION) / point_count
    return SoftTargets(teacher, rows, interpolation, probabilities, sampling_weights)


def fit_prototypes(
    targets: SoftTargets,
    prototype_count: int,
    rng: np.random.Generator,
    *,
    start: Expansion | None = None,
    step_multiplier: float = 1.0,
) -> Expansion:
    """Fit `prototype_count` prototypes to `targets`, with one output for each class.

    A `start` model is extended to that size. `step_multiplier` scales the usual number of steps.
    """
    points, weights = targets.compute_points(), targets.sampling_weights
    sample = rng.choice(len(points), _INITIALIZATION_POINTS, p=weights / weights.sum())
    if start is None:
        start = _initialize_model(targets.teacher, points[sample], prototype_count, rng)
    start = _add_prototypes(
        start, points[sample], targets.probabilities[sample], prototype_count, rng
    )
    step_count = round(step_multiplier * _choose_step_count(targets, prototype_count))
    return fit_expansion(
        start, points, targets.probabilities, rng, sampling_weights=weights, step_count=step_count
    )


def refit_weights(
    targets: SoftTargets,
    data: LabelledRows,
    model: Expansion,
    prototypes: Floats,
    rng: np.random.Generator,
) -> Expansion:
    """Move the prototypes of `model` to `prototypes`, and refit its other parameters to `targets`.

    A short fit usually restores the decision. But a prototype that alone covered a few rows of
    `data` may have moved far, and the synthetic points around its new position then outweigh those
    rows. So while a class has lost rows that `model` predicted with confidence, the fit is
    repeated with those rows oversampled. In a class that is lost altogether, the rows that the
    teacher predicts correctly count too. The result with the best balanced accuracy is returned.
    """
    points, sampling_weights = targets.compute_points(), targets.sampling_weights.copy()
    step_count = _choose_step_count(targets, len(prototypes))

    def refit(start: Expansion, step_count: int) -> tuple[Expansion, Mask]:
        """Return the fitted model, and which rows it misclassifies."""
        fitted = fit_expansion(
            start,
            points,
            targets.probabilities,
            rng,
            sampling_weights=sampling_weights,
            step_count=step_count,
            move_prototypes=False,
        )
        return fitted, fitted.compute_scores(data.rows).argmax(axis=1) != data.labels

    def compute_class_fractions(is_selected: Mask) -> Floats:
        return np.bincount(data.labels, is_selected) / np.bincount(data.labels)

    probabilities = softmax(model.compute_scores(data.rows), axis=1)
    is_expected = probabilities[np.arange(len(data)), data.labels] > _CONFIDENT_PROBABILITY
    model, is_error = refit(replace(model, prototypes=prototypes), step_count // 3)
    if (in_lost_class := ~np.isin(data.labels, data.labels[~is_error])).any():
        teacher_labels = targets.teacher.predict(data.rows[in_lost_class])
        is_expected[in_lost_class] |= teacher_labels == data.labels[in_lost_class]
    results = [(model, compute_class_fractions(is_error).mean())]
    for _ in range(_MAX_RECOVERY_ROUNDS):
        is_lost = is_expected & is_error
        if compute_class_fractions(is_lost).max() <= _MAX_LOST_FRACTION:
            break
        logger.info("Refitting to recover %d rows that were lost", is_lost.sum())
        sampling_weights[np.flatnonzero(is_lost)] *= _RECOVERY_OVERSAMPLING
        model, is_error = refit(model, step_count)
        results.append((model, compute_class_fractions(is_error).mean()))
    return min(results, key=itemgetter(1))[0]


def _choose_point_count(teacher: Svm, row_count: int) -> int:
    """Return how many synthetic points to draw, within the limits on time and memory."""
    vector_count, column_count = teacher.vectors.shape
    class_count = teacher.problem.class_count
    requested = row_count * np.clip(4 * column_count, *_POINTS_PER_ROW_RANGE)
    point_cost = vector_count + class_count**2  # a pair of classes costs about one kernel value
    limit = min(
        _MAX_KERNEL_EVALUATIONS // point_cost, _MAX_POINT_VALUES // (column_count + class_count)
    )
    return int(np.clip(min(requested, limit), *_POINT_COUNT_RANGE))


def _predict_teacher(teacher: Svm, points: Floats) -> Floats:
    """Return the (points, classes) probabilities that the SVM's margins imply."""
    logits = np.maximum(_LOGITS_PER_MARGIN * teacher.compute_margins(points), _MIN_LOGIT)
    return np.asarray(softmax(logits, axis=1))


def _choose_step_count(targets: SoftTargets, prototype_count: int) -> int:
    """Return more steps for more support vectors, whose boundary is more detailed."""
    requested = 30 * np.sqrt(len(targets.teacher.support) + len(targets.rows) / 20)
    limit = _MAX_WEIGHT_UPDATES / (prototype_count * targets.teacher.problem.class_count)
    return int(np.clip(min(requested, limit), *_STEP_COUNT_RANGE))


def _initialize_model(
    svm: Svm, points: Floats, prototype_count: int, rng: np.random.Generator
) -> Expansion:
    """Divide the prototypes among the classes, at cluster centres of their support vectors.

    The kernel is the SVM's, widened if necessary to span the median distance from `points` to
    their nearest prototype.
    """
    present_labels = np.unique(svm.labels)
    prototype_labels = np.sort(np.resize(present_labels, prototype_count))
    prototypes = np.concatenate(
        [
            find_cluster_centres(svm.vectors[svm.labels == label], int(centre_count), rng)
            for label, centre_count in zip(
                *np.unique(prototype_labels, return_counts=True), strict=True
            )
        ]
    )
    prototypes += rng.normal(0, _JITTER, prototypes.shape) * points.std(axis=0)
    kernel = svm.problem.kernel
    offsets = np.abs(points - prototypes[find_nearest(points, prototypes)])
    if median_distance := float(np.median(np.sum(offsets**kernel.power, axis=1))):
        kernel = kernel._replace(gamma=min(kernel.gamma, 1 / median_distance))
    one_hot = np.eye(svm.problem.class_count)[prototype_labels]
    weights = one_hot * len(present_labels) / prototype_count
    return kernel.build_expansion(prototypes, weights, np.zeros(weights.shape[1]))


def _add_prototypes(
    model: Expansion,
    points: Floats,
    probabilities: Floats,
    prototype_count: int,
    rng: np.random.Generator,
) -> Expansion:
    """Extend `model` with zero-weight prototypes where it is furthest from `probabilities`."""
    added_count = prototype_count - len(model.prototypes)
    if not added_count:
        return model
    errors = np.abs(softmax(model.compute_scores(points), axis=1) - probabilities).sum(axis=1)
    weights = np.square(errors, dtype=np.float64) + 1e-12
    worst = points[rng.choice(len(points), max(8 * added_count, 200), p=weights / weights.sum())]
    focus = model.focus
    if focus is not None:
        focus = np.vstack([focus, np.ones((added_count, focus.shape[1]))])
    return replace(
        model,
        focus=focus,
        prototypes=np.vstack([model.prototypes, find_cluster_centres(worst, added_count, rng)]),
        weights=np.vstack([model.weights, np.zeros((added_count, len(model.bias)))]),
    )
