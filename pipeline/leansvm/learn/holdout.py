"""Estimates from out-of-fold predictions, and the model size that follows from them.

The estimates are the calibration of the probabilities, and the accuracy that compression loses
against the SVM. A size is a prototype count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from leansvm.arrays import Floats, Integers

MAX_PROTOTYPES = 512
"""The largest size that `prototypes: auto` tries. Fitting more takes minutes."""

_FULL_WEIGHT_CLASS_ROWS = 30  # a smaller class counts for less in a balanced score
_PRIOR_GROUP_COUNT = 25  # groups in disagreement whose labels count as much as the prior
_CALIBRATION_ROWS = 10_000  # ample for one parameter

_INITIAL_PROTOTYPES = 2  # for each decision, as in the paper
_LARGE_LOSS = 3  # tolerances: a loss that justifies doubling the size
# Each limit is the support vectors for each prototype that growth may reach, and the loss, in
# tolerances, that justifies it. The larger a model, the less its compression is worth.
_GROWTH_LIMITS = (20, 1), (10, _LARGE_LOSS), (2, 2 * _LARGE_LOSS)
# To the previous size's loss. Below it, the model is about to fit, and may pass the lower limits.
_STEEP_LOSS_RATIO = 1 / 3
_CHEAP_PROTOTYPE_COUNT = 48  # with so many, predicting still costs less than reading
_UNDERFIT_LOSS = 0.05  # a model that loses so much may yet fit at a larger size, if reinitialised
_RESTART_LOSS_RATIO = 0.75  # to the previous size's loss: a model that is learning falls below it
_PLATEAU_SIZE_COUNT = 2  # consecutive sizes without improvement
_PLATEAU_LOSS_RATIO = 0.9  # to the least earlier loss: an improvement falls below it
_MIN_PLATEAU_PROTOTYPES = 8  # for each decision: smaller models often learn nothing, then improve
_EQUIVALENT_LOSS = 0.2  # tolerances: a smaller difference between two sizes is ignored


class Loss(NamedTuple):
    """An estimate of the accuracy lost to compression."""

    mean: float
    standard_error: float

    def exceeds(self, tolerance: float) -> bool:
        """Return whether the loss exceeds `tolerance` by more than its standard error.

        The error counts for at most half of `tolerance`.
        """
        return self.mean - min(self.standard_error, tolerance / 2) > tolerance


class SizeTrial(NamedTuple):
    """A prototype count, and its loss against the SVM."""

    size: int
    loss: Loss


@dataclass(frozen=True)
class Holdout:
    """The SVM's out-of-fold `margins`, as (points, classes).

    The first `labelled_count` points are real rows. Where those are few, synthetic points follow.
    They have their anchor's entry in `labels`, `weights` and `groups`, only to be weighted.
    """

    labels: Integers
    weights: Floats
    groups: Integers
    labelled_count: int
    margins: Floats

    def estimate_loss(self, logits: Floats) -> Loss:
        """Estimate the accuracy or balanced accuracy, whichever is more, that `logits` lose.

        The loss is the fraction of points on which the two models disagree, times the SVM's net
        advantage there. The fraction needs no labels and has little variance. The advantage does
        need labels, so it is shrunk towards a prior, half of what the SVM's probabilities predict,
        until enough independent groups are in disagreement.
        """
        predicted, svm_predicted = logits.argmax(axis=1), self.margins.argmax(axis=1)
        disagrees = predicted != svm_predicted
        if not disagrees.any():
            return Loss(0.0, 0.0)
        is_labelled = np.arange(len(self.labels)) < self.labelled_count
        labels, weights = self.labels[is_labelled], self.weights[is_labelled]
        sharpness = fit_sharpness(self.margins[is_labelled], labels, weights)
        probabilities = softmax(sharpness * self.margins[disagrees], axis=1)
        rivals = probabilities[np.arange(len(probabilities)), predicted[disagrees]]
        expected_advantage = probabilities.max(axis=1) - rivals
        observed = disagrees & is_labelled
        advantage = (svm_predicted == self.labels)[observed] * 1.0
        advantage -= (predicted == self.labels)[observed]
        _, groups = np.unique(self.groups[observed], return_inverse=True)

        def estimate_weighted_loss(point_weights: Floats) -> Loss:
            mean = float(np.average(expected_advantage, weights=point_weights[disagrees])) / 2
            error = 0.0
            if observed.any():
                group_weights = np.bincount(groups, point_weights[observed])
                effective_count = float(group_weights.sum() ** 2 / np.square(group_weights).sum())
                credibility = effective_count / (effective_count + _PRIOR_GROUP_COUNT)
                observed_mean = float(np.average(advantage, weights=point_weights[observed]))
                mean += credibility * (observed_mean - mean)
                error = credibility * (float(np.square(advantage).mean()) / effective_count) ** 0.5
            fraction = float(np.average(disagrees, weights=point_weights))
            return Loss(fraction * mean, fraction * error)

        class_factors = np.zeros(self.margins.shape[1])
        class_factors[labels] = compute_balanced_weights(labels, weights) / weights
        return max(
            estimate_weighted_loss(self.weights),
            estimate_weighted_loss(self.weights * class_factors[self.labels]),
            key=lambda loss: loss.mean - loss.standard_error,
        )


def compute_balanced_weights(labels: Integers, weights: Floats) -> Floats:
    """Rescale the row `weights` so that each class in `labels` has the same total.

    A very small class gets a smaller total, so that a few rows cannot dominate a score.
    """
    class_sizes = np.bincount(labels)[labels]
    within_class = weights / np.bincount(labels, weights)[labels]
    return np.asarray(within_class * np.minimum(class_sizes / _FULL_WEIGHT_CLASS_ROWS, 1))


def fit_sharpness(logits: Floats, labels: Integers, weights: Floats) -> float:
    """Return the inverse temperature at which the softmax of `logits` best predicts `labels`.

    `weights` weighs the rows. The labels are smoothed by about one row's weight, so that a small
    sample without errors does not give probabilities of 1.
    """
    sample = slice(None, None, 1 + len(labels) // _CALIBRATION_ROWS)
    logits, labels, weights = logits[sample].astype(np.float64), labels[sample], weights[sample]
    unit = 1 / max(float(np.ptp(logits, axis=1).mean()), 1e-30)
    smoothing = 1 / (len(labels) + 2)

    def compute_cross_entropy(exponent: float) -> float:
        log_probabilities = log_softmax(unit * np.exp(exponent) * logits, axis=1)
        true_class = np.logaddexp(log_probabilities[np.arange(len(labels)), labels], np.log(1e-4))
        smoothed = (1 - smoothing) * true_class + smoothing * log_probabilities.mean(axis=1)
        return -float(np.average(smoothed, weights=weights))

    optimum = minimize_scalar(
        compute_cross_entropy, bounds=(-4, 8), method="bounded", options={"xatol": 0.02}
    )
    return float(unit * np.exp(optimum.x))


def choose_next_size(
    trials: Sequence[SizeTrial],
    *,
    decision_count: int,
    support_count: int,
    tolerance: float,
    max_prototypes: int = MAX_PROTOTYPES,
) -> int | None:
    """Return the size to try after `trials`, or None to stop.

    The size is a multiple of `decision_count`. It grows while the loss exceeds `tolerance`, up to
    a fraction of the SVM's `support_count`, and never beyond `max_prototypes`. That fraction is
    greater while the loss is large, or is falling steeply.
    """
    if not trials:
        return _INITIAL_PROTOTYPES * decision_count
    per_decision, loss = trials[-1].size // decision_count, trials[-1].loss
    is_steep = len(trials) > 1 and loss.mean < _STEEP_LOSS_RATIO * trials[-2].loss.mean
    limit = 0
    for vectors_per_prototype, tolerance_multiple in _GROWTH_LIMITS:
        min_loss = tolerance if is_steep else tolerance_multiple * tolerance
        if per_decision >= limit and loss.exceeds(min_loss):
            cheap_size = min(support_count // 2, _CHEAP_PROTOTYPE_COUNT)
            max_size = max(support_count // vectors_per_prototype, cheap_size)
            limit = min(max_size, max_prototypes) // decision_count
    if per_decision >= limit:
        return None
    is_fitted = per_decision >= _MIN_PLATEAU_PROTOTYPES and loss.mean < _UNDERFIT_LOSS
    if is_fitted and _has_plateaued(trials):
        return None
    increment = per_decision if loss.mean > _LARGE_LOSS * tolerance else (per_decision + 1) // 2
    return min(per_decision + increment, limit) * decision_count


def should_restart(trials: Sequence[SizeTrial]) -> bool:
    """Return whether the size after `trials` needs a new model, as the last one learned nothing."""
    if len(trials) < 2:
        return not trials
    previous_loss, last_loss = (trial.loss.mean for trial in trials[-2:])
    return last_loss > max(_UNDERFIT_LOSS, _RESTART_LOSS_RATIO * previous_loss)


def choose_final_size(trials: Sequence[SizeTrial], tolerance: float) -> int:
    """Return the last size of `trials` if it meets `tolerance`, or else the smallest near-best."""
    if not trials[-1].loss.exceeds(tolerance):
        return trials[-1].size
    max_loss = min(trial.loss.mean for trial in trials) + _EQUIVALENT_LOSS * tolerance
    return next(trial.size for trial in trials if trial.loss.mean <= max_loss)


def _has_plateaued(trials: Sequence[SizeTrial]) -> bool:
    losses = [trial.loss.mean for trial in trials]
    earlier, recent = losses[:-_PLATEAU_SIZE_COUNT], losses[-_PLATEAU_SIZE_COUNT:]
    return bool(earlier) and min(recent) > _PLATEAU_LOSS_RATIO * min(earlier)
