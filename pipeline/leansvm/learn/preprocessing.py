"""Fit the transforms of the columns: scaling, asinh, relevance weights and imputation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from scipy.linalg import lapack
from scipy.sparse.linalg import svds
from scipy.special import chdtrc, ndtri

from leansvm.arrays import Floats, Integers, Mask
from leansvm.learn.geometry import compute_moments, find_binary_columns
from leansvm.learn.privacy import (
    ANONYMITY_SET_SIZE,
    compute_noisy_mean,
    is_anonymity_set,
    round_significant,
    round_to_magnitude,
)
from leansvm.learn.svm.kernels import (
    BATCH_MULTIPLE,
    compute_laplacian_gradients,
    fill_laplacian_kernel,
)
from leansvm.model.expansion import AsinhTransform, Expansion
from leansvm.model.predictor import Imputer, Indicator
from leansvm.model.schema import Feature

_HEAVY_TAIL_KURTOSIS = 4.5  # a normal distribution has 3, and an exponential 9
_ASINH_ROWS = 2_000  # enough to show a column's distribution
_ASINH_CENTRE_QUANTILES = 0.02, 0.5, 0.98  # for a right tail, two tails, or a left tail
_ASINH_SPREADS = 1 / 64, 1 / 16, 1 / 4, 1  # of the mean absolute deviation from the median

_RELEVANCE_BATCH_SIZE = 384  # rows; a step's cost is cubic in them
_RELEVANCE_STEPS = 30
_RELEVANCE_LEARNING_RATE = 0.15  # the steps can then change a weight about twentyfold either way
_ADAM_BETA1, _ADAM_BETA2 = 0.7, 0.9  # low, because the steps are few
_INITIAL_NOISE = 0.1  # of the signal's variance

_IMPUTER_ROWS = 5_000  # enough for a covariance
_MAX_FACTORS = 16  # the cost of imputing a row is cubic in them
_IMPUTER_ITERATIONS = 3  # of imputing the missing values and fitting the factors again
_MIN_NOISE_VARIANCE = 1e-3  # rounding the loadings adds this much in any case
_MAX_DENSE_COLUMNS = 200  # with more, computing only the leading axes is faster
_MIN_MISSING_ROWS = 10  # fewer are uninformative, and an indicator would identify them
_SIGNIFICANCE_LEVEL = 0.001  # low, since every feature with missing values is tested


class Scaling(NamedTuple):
    """`(x − mean) × factor`, after any `asinh` transform. A constant column has a factor of 0."""

    mean: Floats
    factor: Floats
    asinh: AsinhTransform | None = None

    @classmethod
    def from_rows(
        cls,
        rows: Floats,
        *,
        standardize: bool = True,
        weights: Floats | None = None,
        asinh: AsinhTransform | None = None,
    ) -> Self:
        """Centre `rows` after any `asinh` transform, and with `standardize` give unit variance.

        `weights` weighs the rows in the mean and the variance.
        """
        rows = asinh.apply(rows) if asinh else rows
        mean, deviation = compute_moments(rows, weights=weights)
        is_varying = np.ptp(rows, axis=0) > 0
        return cls(mean, is_varying / np.where(is_varying & standardize, deviation, 1), asinh)

    def rescale_binary_columns(self, rows: Floats) -> Self:
        """Scale each binary column of `rows` as if its two values were equally common.

        Standardised, a rare value would dominate every distance.
        """
        is_binary = find_binary_columns(rows)
        factor = self.factor.copy()
        factor[is_binary] = round_significant(2 / np.ptp(rows, axis=0)[is_binary], 2)
        return self._replace(factor=factor)

    def round_factors(self) -> Self:
        """Round every factor to two significant digits."""
        return self._replace(factor=round_significant(self.factor, 2))

    def round_revealing_factors(self, rows: Floats) -> Self:
        """Round each factor from which one or a few of `rows` could be recovered."""
        max_offset = np.maximum(rows.max(axis=0) - self.mean, self.mean - rows.min(axis=0))
        has_dominant_row = np.square(max_offset) > len(rows) * rows.var(axis=0) / 2
        is_revealing = has_dominant_row | (not is_anonymity_set(rows))
        factor = np.where(is_revealing, self.round_factors().factor, self.factor)
        return self._replace(factor=factor)

    def apply(self, rows: Floats) -> Floats:
        """Return `rows`, which are in the input's units, scaled and as float32."""
        transformed = self.asinh.apply(rows) if self.asinh else rows
        scaled = np.subtract(transformed, self.mean, out=np.empty(rows.shape, np.float32))
        scaled *= self.factor.astype(np.float32)
        return np.asarray(scaled)

    def invert(self, rows: Floats) -> Floats:
        """Return scaled `rows` in the input's units."""
        transformed = np.asarray(self.mean + rows / np.where(self.factor > 0, self.factor, np.inf))
        return self.asinh.invert(transformed) if self.asinh else transformed

    def unscale_expansion(self, expansion: Expansion, prototypes: Floats) -> Expansion:
        """Convert an `expansion` of scaled rows to the input's units, which `prototypes` are in."""
        return replace(
            expansion,
            prototypes=prototypes,
            scale=expansion.scale * self.factor,
            weights=expansion.weights.astype(np.float64),
            bias=expansion.bias.astype(np.float64),
            tails=self.asinh,
            focus=None if expansion.focus is None else expansion.focus.astype(np.float64),
        )


def fit_asinh_transform(rows: Floats, rng: np.random.Generator) -> AsinhTransform | None:
    """Return the transform that makes the heavy-tailed columns of `rows` most nearly normal.

    Return None if no column is heavy-tailed.
    """
    sample = rows[rng.permutation(len(rows))[:_ASINH_ROWS]].astype(np.float64)
    centres, spreads = np.array([_fit_asinh_column(np.sort(column)) for column in sample.T]).T
    return AsinhTransform(centres, spreads) if spreads.any() else None


def fit_relevance(rows: Floats, labels: Integers, rng: np.random.Generator) -> Floats:
    """Return a log weight for each column of the standardised `rows`, with a mean of zero.

    This is automatic relevance determination (Rasmussen and Williams, 2006, section 5.4). A
    Gaussian process with the Laplacian kernel regresses the one-hot `labels` on the rows, and the
    weights maximise its marginal likelihood. That detects interactions between columns, and
    penalises weight on a column that only adds noise. Each step takes a random batch, so the cost
    is independent of the row count.
    """
    row_count, column_count = rows.shape
    batch_size = min(_RELEVANCE_BATCH_SIZE, row_count // BATCH_MULTIPLE * BATCH_MULTIPLE)
    total_deviation = float(rows.std(axis=0).sum())
    if not batch_size or column_count < 2 or not total_deviation:
        return np.zeros(column_count)
    parameters = np.zeros(column_count + 1)  # the logarithms of the weights, then of the noise
    log_weights = parameters[:-1]
    first_moment, second_moment = np.zeros_like(parameters), np.zeros_like(parameters)
    for step in range(1, _RELEVANCE_STEPS + 1):
        batch = rng.choice(row_count, batch_size, replace=False)
        metric = np.exp(log_weights) / total_deviation
        noise = _INITIAL_NOISE * np.exp(parameters[-1])
        gradient = compute_likelihood_gradient(rows[batch], labels[batch], metric, noise)
        gradient = gradient * row_count / batch_size
        gradient[:-1] -= log_weights - log_weights.mean()  # a standard normal prior
        first_moment += (1 - _ADAM_BETA1) * (gradient - first_moment)
        second_moment += (1 - _ADAM_BETA2) * (np.square(gradient) - second_moment)
        magnitude = np.sqrt(second_moment / (1 - _ADAM_BETA2**step) + 1e-18)
        direction = first_moment / (1 - _ADAM_BETA1**step) / magnitude
        decay = min(1, 2 * (1 - step / (_RELEVANCE_STEPS + 1)))
        parameters += _RELEVANCE_LEARNING_RATE * decay * direction
    return np.asarray(log_weights - log_weights.mean())


def compute_likelihood_gradient(
    rows: Floats, labels: Integers, metric: Floats, noise: float
) -> Floats:
    """Differentiate the log marginal likelihood by the logarithms of `metric` and then `noise`.

    With `A = K + noise × I` and the signal's variance at its optimum, the likelihood of n `rows`
    is `−(n log tr(YᵀA⁻¹Y) + log |A|) / 2`, where Y holds the centred one-hot `labels`.
    """
    row_count = len(rows)
    targets = (labels[:, None] == np.unique(labels)).astype(np.float32)
    targets -= targets.mean(axis=0)
    if not targets.any():
        return np.zeros(len(metric) + 1)
    columns = np.ascontiguousarray(rows.T)
    metric = np.tile(metric.astype(np.float32), (row_count, 1))
    kernel = np.empty((row_count, row_count), np.float32)
    fill_laplacian_kernel(columns, rows, metric, kernel)
    covariance = kernel + np.float32(noise) * np.eye(row_count, dtype=np.float32)
    inverse = _invert_positive_definite(covariance)
    solution = inverse @ targets
    kernel_gradient = (row_count / np.sum(solution * targets) * solution @ solution.T - inverse) / 2
    upstream_gradient = np.ascontiguousarray(kernel_gradient * kernel, np.float32)
    _, metric_gradient = compute_laplacian_gradients(columns, rows, metric, upstream_gradient)
    return np.append(metric_gradient.sum(axis=0), noise * np.trace(kernel_gradient))


def fit_imputer(rows: Floats, features: Sequence[Feature], rng: np.random.Generator) -> Imputer:
    """Fit the factor model that imputes missing `features`, from `rows` that may hold NaN.

    There is at most one factor for each `ANONYMITY_SET_SIZE` rows, and every parameter is rounded,
    so that the imputer reveals no row.
    """
    sample = rows[rng.permutation(len(rows))[:_IMPUTER_ROWS]].astype(np.float64)
    is_categorical = np.array([feature.categories is not None for feature in features])
    sample[:, is_categorical | np.isnan(sample).all(axis=0)] = 0
    is_missing = np.isnan(sample)
    deviation = round_significant(np.nanstd(sample, axis=0), 2)
    mean_imputed = np.where(is_missing, np.nanmean(sample, axis=0), sample)
    mean = round_to_magnitude(compute_noisy_mean(mean_imputed, deviation), deviation / 10)
    varying_count = int(np.count_nonzero(deviation))
    factor_count = min(_MAX_FACTORS, varying_count - 1, len(sample) // ANONYMITY_SET_SIZE)
    imputer = Imputer(mean, deviation, np.zeros((len(features), 0)), 1.0)
    if factor_count < 1:
        return imputer
    for _ in range(_IMPUTER_ITERATIONS if is_missing.any() else 1):
        columns = np.array(sample.T, order="C")
        imputer.impute(columns)
        standardized = (columns.T - mean) / np.where(deviation > 0, deviation, np.inf)
        variances, axes = compute_principal_axes(standardized, factor_count)
        residual = standardized.var(axis=0).sum() - variances.sum()
        noise = max(residual / (varying_count - factor_count), _MIN_NOISE_VARIANCE)
        loadings = axes * np.sqrt(np.maximum(variances - noise, 0))
        imputer = Imputer(mean, deviation, loadings.round(2), float(round_significant(noise, 2)))
    return imputer


def compute_principal_axes(centred_rows: Floats, axis_count: int) -> tuple[Floats, Floats]:
    """Return the variances of `centred_rows` along their first `axis_count` principal axes.

    The axes are returned second, as (columns, `axis_count`).
    """
    row_count, column_count = centred_rows.shape
    if column_count <= _MAX_DENSE_COLUMNS or row_count <= axis_count:
        variances, axes = np.linalg.eigh(centred_rows.T @ centred_rows / row_count)
    else:
        start = np.ones(min(row_count, column_count))
        _, singular_values, directions = svds(centred_rows, axis_count, v0=start)
        variances, axes = np.square(singular_values) / row_count, directions.T
    leading = np.argsort(-variances)[:axis_count]
    return variances[leading], axes[:, leading]


def choose_indicators(
    rows: Floats, labels: Integers, features: Sequence[Feature]
) -> Iterator[Indicator]:
    """Yield the indicator columns to append to `rows`.

    There is one for each category of the `features`, and one for each feature whose missingness
    depends on `labels`.
    """
    for index, feature in enumerate(features):
        values = rows[:, index]
        is_missing = np.isnan(values)
        missing_count = int(is_missing.sum())
        for category in range(len(feature.categories or ())):
            fraction = int(np.sum(values == category)) / max(len(values) - missing_count, 1)
            yield Indicator(index, category, if_missing=round(fraction, 2))
        if _MIN_MISSING_ROWS <= missing_count < len(rows) and _depends_on_class(is_missing, labels):
            yield Indicator(index, None, if_missing=1.0)


def _fit_asinh_column(sorted_values: Floats) -> tuple[float, float]:
    """Return a column's centre and spread, rounded so that neither is a sample's value."""
    _, inverse, counts = np.unique(sorted_values, return_inverse=True, return_counts=True)
    if len(counts) < 3:
        return 0.0, 0.0
    kurtosis = np.mean(((sorted_values - sorted_values.mean()) / sorted_values.std()) ** 4)
    if kurtosis < _HEAVY_TAIL_KURTOSIS:
        return 0.0, 0.0
    normal_scores = ndtri((np.cumsum(counts) - counts / 2) / len(sorted_values))[inverse]
    mean_deviation = np.abs(sorted_values - np.median(sorted_values)).mean()
    spreads = round_significant(mean_deviation * np.array(_ASINH_SPREADS), 1)
    spreads = np.tile(spreads, len(_ASINH_CENTRE_QUANTILES))
    centres = np.repeat(np.quantile(sorted_values, _ASINH_CENTRE_QUANTILES), len(_ASINH_SPREADS))
    centres = round_to_magnitude(centres, spreads)
    candidates = np.arcsinh((sorted_values - centres[:, None]) / spreads[:, None])
    best = np.corrcoef(normal_scores, candidates)[0, 1:].argmax()
    return float(centres[best]), float(spreads[best])


def _invert_positive_definite(matrix: Floats) -> Floats:
    """Invert `matrix` in float32, in a third of the time that NumPy takes."""
    lower = lapack.spotri(lapack.spotrf(matrix, lower=True)[0], lower=True)[0]
    return np.asarray(lower + np.tril(lower, -1).T)


def _depends_on_class(is_missing: Mask, labels: Integers) -> bool:
    """Apply Pearson's chi-squared test of independence."""
    expected = np.bincount(labels) * is_missing.mean()
    statistic = np.sum(np.square(np.bincount(labels, is_missing) - expected) / expected)
    p_value = chdtrc(len(expected) - 1, statistic / (1 - is_missing.mean()))
    return bool(p_value < _SIGNIFICANCE_LEVEL)
