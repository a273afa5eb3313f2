"""Accuracy metrics: the confusion matrix, and stratified estimates of accuracy and area.

NaN stands for a figure that has no samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.optimize import brentq

from leansvm.arrays import Floats, Integers
from leansvm.errors import InputError, format_list
lazy from leansvm.model.schema import Class

MIN_STRATUM_SIZE = 2
"""The samples that a mapped class needs for its variance to be estimated."""

_Z_95 = 1.96
_MAX_LOG_MULTIPLIER = 40.0  # a Lagrange multiplier this large takes every rate to 0 or 1


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix, whose `counts` are indexed by (true class, predicted class)."""

    counts: Integers

    @classmethod
    def from_labels(cls, true: Integers, predicted: Integers, class_count: int) -> Self:
        """Count the pairs of `true` and `predicted`, which are in `range(class_count)`."""
        pair_indices = true.astype(np.intp) * class_count + predicted
        counts = np.bincount(pair_indices, minlength=class_count**2)
        return cls(counts.reshape(class_count, class_count))

    @property
    def accuracy(self) -> float:
        """The fraction of the samples that is predicted correctly."""
        return float(self.counts.trace() / self.counts.sum())

    @property
    def recall(self) -> Floats:
        """Each class's recall, or producer's accuracy."""
        return _divide_or_nan(self.counts.diagonal(), self.counts.sum(axis=1))

    @property
    def precision(self) -> Floats:
        """Each class's precision, or user's accuracy."""
        return _divide_or_nan(self.counts.diagonal(), self.counts.sum(axis=0))

    @property
    def f1(self) -> Floats:
        """Each class's harmonic mean of recall and precision."""
        totals = self.counts.sum(axis=0) + self.counts.sum(axis=1)
        return _divide_or_nan(2 * self.counts.diagonal(), totals)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have samples."""
        return float(np.nanmean(self.recall))

    @property
    def geometric_mean(self) -> float:
        """The geometric mean recall of the classes that have samples."""
        recalls = self.recall[self.counts.any(axis=1)]
        return float(np.prod(recalls ** (1 / len(recalls))))


class MappedTotals(NamedTuple):
    """The `counts` of each predicted class in `unit` (pixels or rows), and `hectares` if known."""

    unit: str
    counts: Integers
    hectares: Floats | None = None


class Estimate(NamedTuple):
    """A `value`, and the half-width of its 95% confidence interval."""

    value: Floats
    margin: Floats

    @classmethod
    def from_variance(cls, value: Any, variance: Any) -> Self:
        """Return the estimate of a normally distributed `value` with `variance`."""
        return cls(np.asarray(value), _Z_95 * np.sqrt(variance))


class StratifiedEstimates(NamedTuple):
    """Estimates for a whole map. `area_intervals` (classes, 2) hold for rare classes too."""

    overall_accuracy: Estimate
    users_accuracy: Estimate
    producers_accuracy: Estimate
    areas: Estimate
    area_intervals: Floats


def geometric_mean_score(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """Return the geometric mean of the recalls that `y_pred` has for the classes in `y_true`."""
    true, predicted = np.asarray(y_true), np.asarray(y_pred)
    if true.shape != predicted.shape:
        raise ValueError(
            f"y_true has shape {true.shape} and y_pred {predicted.shape}; expected the same shape"
        )
    classes, indices = np.unique(np.concatenate([true, predicted]), return_inverse=True)
    true_indices, predicted_indices = np.split(indices, 2)
    return Confusion.from_labels(true_indices, predicted_indices, len(classes)).geometric_mean


def compute_stratified_estimates(confusion: Confusion, mapped_areas: Floats) -> StratifiedEstimates:
    """Estimate accuracy and true areas from a probability sample's `confusion` and `mapped_areas`.

    These are equations 1 to 11 of Olofsson et al. (2014), with the map's classes as strata. Every
    mapped class needs two samples, or the one pixel that it has.
    """
    is_stratum, total_area = mapped_areas > 0, mapped_areas.sum()
    counts = confusion.counts.T[is_stratum]
    sizes = counts.sum(axis=1, keepdims=True)
    weights = mapped_areas[is_stratum, None] / total_area
    rates = _divide_or_nan(counts, sizes)
    fractions, variances = np.zeros((2, len(mapped_areas), len(mapped_areas)))
    fractions[is_stratum] = weights * rates
    variances[is_stratum] = weights**2 * rates * (1 - rates) / np.maximum(sizes - 1, 1)

    true_fractions, true_variances = fractions.sum(axis=0), variances.sum(axis=0)
    correct_variances = variances.diagonal()
    omitted_variances = true_variances - correct_variances
    recall, precision = _divide_or_nan(fractions.diagonal(), true_fractions), confusion.precision
    recall_variances = _divide_or_nan(
        (1 - recall) ** 2 * correct_variances + recall**2 * omitted_variances, true_fractions**2
    )
    precision_variances = _divide_or_nan(
        precision * (1 - precision), confusion.counts.sum(axis=0) - 1
    )
    intervals = [
        compute_score_interval(successes, sizes[:, 0], weights[:, 0]) for successes in counts.T
    ]
    return StratifiedEstimates(
        overall_accuracy=Estimate.from_variance(fractions.trace(), correct_variances.sum()),
        users_accuracy=Estimate.from_variance(precision, precision_variances),
        producers_accuracy=Estimate.from_variance(recall, recall_variances),
        areas=Estimate.from_variance(true_fractions * total_area, true_variances * total_area**2),
        area_intervals=np.array(intervals) * total_area,
    )


def compute_score_interval(
    successes: Integers, sizes: Integers, weights: Floats
) -> tuple[float, float]:
    """Return the 95% score interval of Σ weight × rate, by `successes`, `sizes` and `weights`.

    Each has an entry for every stratum. The usual margin assumes that a stratum without a success
    has none at all, so it is too narrow for rare classes. This interval, which is Wilson's for one
    stratum, holds the sums that a score test accepts.
    """
    estimate = float(weights @ (successes / sizes))
    lower_margin = _compute_lower_margin(successes, sizes, weights)
    upper_margin = _compute_lower_margin(sizes - successes, sizes, weights)
    return estimate - lower_margin, estimate + upper_margin


def summarize_assessment(
    classes: Sequence[Class], confusion: Confusion, mapped: MappedTotals, notes: list[str]
) -> dict[str, Any]:
    """Return the `--json` object for the `confusion` of `classes`, with `mapped` and `notes`."""
    hectares = np.full(len(classes), np.nan) if mapped.hectares is None else mapped.hectares
    columns: dict[str, Any] = {
        f"mapped_{mapped.unit}": mapped.counts,
        **({"mapped_hectares": hectares} if mapped.unit == "pixels" else {}),
        f"reference_{mapped.unit}": confusion.counts.sum(axis=1),
        "producers_accuracy": confusion.recall,
        "users_accuracy": confusion.precision,
        "f1": confusion.f1,
    }
    return {
        "overall_accuracy": confusion.accuracy,
        "balanced_accuracy": confusion.balanced_accuracy,
        "geometric_mean": confusion.geometric_mean,
        "confusion": confusion.counts.tolist(),
        "classes": [
            {"code": class_.code, "name": class_.name}
            | {key: values[index].item() for key, values in columns.items()}
            for index, class_ in enumerate(classes)
        ],
        "notes": notes,
    }


def summarize_estimates(
    classes: Sequence[Class], confusion: Confusion, mapped: MappedTotals
) -> dict[str, Any]:
    """Return the `estimates` of `--json`, for the `confusion` of a probability sample.

    They are the accuracies and true areas of `classes` in all that `mapped` counts.
    """
    is_undersampled = confusion.counts.sum(axis=0) < np.minimum(mapped.counts, MIN_STRATUM_SIZE)
    if is_undersampled.any():
        indices = np.flatnonzero(is_undersampled).tolist()
        raise InputError(
            "area estimates need two labelled samples in every mapped class; add some in "
            f"{format_list(classes[index].name for index in indices)}"
        )
    areas = mapped.counts.astype(float) if mapped.hectares is None else mapped.hectares
    estimates = compute_stratified_estimates(confusion, areas)
    return {
        "unit": mapped.unit if mapped.hectares is None else "hectares",
        "overall_accuracy": _summarize_estimate(estimates.overall_accuracy, ()),
        "classes": [
            {
                "name": class_.name,
                "area": _summarize_estimate(estimates.areas, index),
                "area_interval": estimates.area_intervals[index].tolist(),
                "producers_accuracy": _summarize_estimate(estimates.producers_accuracy, index),
                "users_accuracy": _summarize_estimate(estimates.users_accuracy, index),
            }
            for index, class_ in enumerate(classes)
        ],
    }


def _summarize_estimate(estimate: Estimate, index: int | tuple[()]) -> dict[str, float]:
    return {"value": estimate.value[index].item(), "margin": estimate.margin[index].item()}


def _compute_lower_margin(successes: Integers, sizes: Integers, weights: Floats) -> float:
    """Return the distance from Σ weight × rate down to the lowest sum that a score test accepts.

    For a Lagrange multiplier λ, the most likely rates under a lower sum solve
    `(successes − size × rate) / (rate × (1 − rate)) = λ × weight`.
    """
    if not successes.any():
        return 0.0

    def compute_decrease(log_multiplier: float) -> float:
        slopes = np.exp(log_multiplier) * weights
        root = np.sqrt((sizes - slopes) ** 2 + 4 * slopes * (sizes - successes))
        return float(weights @ (successes / sizes - 2 * successes / (sizes + slopes + root)))

    def compute_excess(log_multiplier: float) -> float:
        """Return the test statistic minus its critical value."""
        return float(np.exp(log_multiplier) * compute_decrease(log_multiplier) - _Z_95**2)

    return compute_decrease(brentq(compute_excess, 0, _MAX_LOG_MULTIPLIER))


def _divide_or_nan(numerator: NDArray[Any], denominator: NDArray[Any]) -> Floats:
    """Divide, with NaN where `denominator` is not positive."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))
