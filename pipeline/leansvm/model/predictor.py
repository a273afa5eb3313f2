"""Prediction on rows in memory: the one path behind rasters, tables and arrays.

`MissingValueRule` determines which rows get a class, `Encoding` converts their features to the
kernel's columns, and `Predictor` evaluates them. `Counts` records the outcome.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct, field
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from leansvm.arrays import Floats, Integers, Mask
from leansvm.concurrency import get_cpu_count
from leansvm.errors import InputError, format_list
from leansvm.model.expansion import Evaluator, Region
from leansvm.model.schema import Class, InputSchema, Record, find_names, is_missing, normalize_label
lazy from leansvm.kernels.predict import impute_missing

_ENCODING_BATCH_SIZE = 1 << 18  # values: a batch stays in the CPU cache
_MIN_OPERATIONS_PER_THREAD = 20_000_000  # multiplications that outweigh starting a thread
_PRIOR_SUM_TOLERANCE = 0.025  # priors that are rounded to two decimals may not sum to exactly 1
_MIN_DRIFT_SAMPLE_SIZE = 5  # fewer pixels or rows are no evidence
_SUSPECT_FRACTION = 1 / 3  # with two bands swapped, water, and so most of a scene, may look right


class Counts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The numbers of pixels or rows in part of an input, by outcome. `+` combines two parts.

    Attributes
    ----------
    total : all pixels or rows.
    missing : those of `total` that get no class.
    incomplete : those of `missing` that have at least one feature.
    masked, fill : those of `missing` under a mask, and those that hold undeclared nodata.
    imputed : those that get a class although some features are missing.
    white : pixels that hold their data type's maximum in every band.
    composited, interpolated : the values of a time series, and those without an observation.
    sampled, out_of_distribution : the drift check's sample, and those outside the training region.
    category_values, unknown_categories : by the index of a categorical feature, its non-empty
        cells, and those whose value is not one of the model's categories.
    """

    total: int = 0
    missing: int = 0
    incomplete: int = 0
    masked: int = 0
    fill: int = 0
    imputed: int = 0
    white: int = 0
    composited: int = 0
    interpolated: int = 0
    sampled: int = 0
    out_of_distribution: int = 0
    category_values: dict[int, int] = {}
    unknown_categories: dict[int, int] = {}

    def __add__(self, other: Counts) -> Counts:
        sums = map(_add_counts, astuple(self), astuple(other), strict=True)
        return Counts(**dict(zip(self.__struct_fields__, sums, strict=True)))

    @property
    def valid(self) -> int:
        """The number of pixels or rows that get a class."""
        return self.total - self.missing

    @property
    def interpolated_fraction(self) -> float:
        """The fraction of a time series' values that were interpolated."""
        return self.interpolated / max(self.composited, 1)

    @property
    def out_of_distribution_fraction(self) -> float:
        """The fraction of the drift check's sample that is outside the training region."""
        return self.out_of_distribution / max(self.sampled, 1)

    @property
    def suggests_drift(self) -> bool:
        """Whether enough of the sample is out of distribution to warrant the drift check."""
        return (
            self.sampled >= _MIN_DRIFT_SAMPLE_SIZE
            and self.out_of_distribution >= _SUSPECT_FRACTION * self.sampled
        )


class Completeness(NamedTuple):
    """The result of a `MissingValueRule` for some rows or pixels.

    `invalid` marks those that get no class, and `incomplete` those of them that have at least one
    feature. `counts` has `total`, `missing`, `incomplete` and `imputed`.
    """

    invalid: Mask
    incomplete: Mask
    counts: Counts


@dataclass(frozen=True)
class MissingValueRule:
    """A row or pixel is valid if it lacks at most `max_missing_count` of `feature_count` features.

    Prediction and the sampling of training data both use this rule.
    """

    feature_count: int
    max_missing_count: int

    @classmethod
    def from_fraction(cls, feature_count: int, max_missing: float | None) -> Self:
        """Return the rule that lets the fraction `max_missing` of `feature_count` be missing."""
        tolerance = 1e-9  # 0.29 × 100 is just below 29 in floating point
        return cls(feature_count, int((max_missing or 0) * feature_count + tolerance))

    @property
    def allows_missing(self) -> bool:
        """Whether a valid row may contain NaN."""
        return self.max_missing_count > 0

    def find_invalid(self, missing_counts: Integers) -> Mask:
        """Return which rows are invalid, from each row's number of missing features."""
        return missing_counts > self.max_missing_count

    def apply(self, missing_counts: Integers) -> Completeness:
        """Return the masks and counts for `missing_counts`, the missing features of each row."""
        invalid = self.find_invalid(missing_counts)
        incomplete = invalid & (missing_counts < self.feature_count)
        invalid_count = int(np.count_nonzero(invalid))
        imputed_count = 0
        if self.allows_missing:
            imputed_count = int(np.count_nonzero(missing_counts)) - invalid_count
        counts = Counts(
            total=missing_counts.size,
            missing=invalid_count,
            incomplete=int(np.count_nonzero(incomplete)),
            imputed=imputed_count,
        )
        return Completeness(invalid, incomplete, counts)


class Imputer(Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """A Gaussian model of the features, which gives a missing value its conditional mean.

    This is probabilistic PCA (Tipping and Bishop, 1999): `(x − mean) / deviation` has the
    covariance `loadings @ loadings.T + noise × I`. `loadings` is (features, factors).
    """

    mean: Floats
    deviation: Floats
    loadings: Floats
    noise: Annotated[float, Meta(gt=0)]

    def __post_init__(self) -> None:
        shapes = {self.mean.shape, self.deviation.shape, self.loadings.shape[:1]}
        if self.loadings.ndim != 2 or len(shapes) > 1:
            raise ValueError(
                f"mean, deviation and loadings have the shapes {self.mean.shape}, "
                f"{self.deviation.shape} and {self.loadings.shape}; expected (features,), "
                "(features,) and (features, factors)"
            )

    def impute(self, values: Floats) -> None:
        """Replace the missing values in C-ordered (features, rows) `values`, in place."""
        loadings = np.ascontiguousarray(self.loadings)
        precision = loadings.T @ loadings + self.noise * np.eye(loadings.shape[1])
        impute_missing(values, self.mean, self.deviation, loadings, precision)


class Indicator(Record, frozen=True):
    """A column that is 1 where `feature` equals `category`, and 0 for any other value.

    Both are indices from 0. Where the feature is missing, the column is `if_missing`. With
    `category` None, it therefore indicates only whether the feature is missing.
    """

    feature: Annotated[int, Meta(ge=0)]
    category: int | None
    if_missing: float


class Encoding(Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """The conversion of features to the kernel's columns: the features, then the `indicators`.

    A categorical feature's column has no weight, since its indicators represent it.
    """

    imputer: Imputer = field(name="gaps")
    indicators: tuple[Indicator, ...]

    def __post_init__(self) -> None:
        for indicator in self.indicators:
            if indicator.feature >= self.feature_count:
                raise ValueError(
                    f"an indicator has the feature index {indicator.feature}; expected less than "
                    f"{self.feature_count} (the feature count)"
                )

    @property
    def feature_count(self) -> int:
        """The number of input features."""
        return len(self.imputer.mean)

    @property
    def column_count(self) -> int:
        """The number of features plus the number of indicators."""
        return self.feature_count + len(self.indicators)

    def to_raw_units(self, scale: Floats, offset: Floats) -> Self:
        """Return the equivalent encoding of raw values, where x = raw × `scale` + `offset`."""
        mean, deviation = (self.imputer.mean - offset) / scale, self.imputer.deviation / scale
        return replace(self, imputer=replace(self.imputer, mean=mean, deviation=deviation))

    def encode(self, rows: NDArray[Any], *, impute: bool) -> Floats:
        """Return (rows, columns) for (rows, features) `rows`. Without `impute`, NaN is kept."""
        columns = np.empty((self.column_count, len(rows)), np.result_type(rows.dtype, np.float32))
        features, indicator_columns = np.split(columns, [self.feature_count])
        features[:] = rows.T
        missing_rows = {
            feature: np.flatnonzero(is_missing(features[feature]))
            for feature in {indicator.feature for indicator in self.indicators}
        }
        for column, indicator in zip(indicator_columns, self.indicators, strict=True):
            category = indicator.category
            column[:] = 0 if category is None else features[indicator.feature] == category
            column[missing_rows[indicator.feature]] = indicator.if_missing
        if impute:
            self.imputer.impute(features)
        return columns.T


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictor:
    """A model prepared for (rows, features) of raw values, in any dtype and either memory order.

    `Model.create_predictor` builds it. It is immutable and caches nothing, so threads can share it.

    The `predict_*` methods apply `missing_rule` to the rows. The `compute_*` methods are for
    readers, which apply the same rule while they read: these make no separate pass over the rows,
    and their result for an invalid row is unspecified if the rule allows missing values.

    Attributes
    ----------
    schema, classes, codes, labels, region : as in `Model`.
    missing_rule : which rows get a class.
    units : the scale and offset that convert raw values to the model's units.
    imputer : imputes values in the model's units.
    encoding, logits, novelty : convert and evaluate raw values.
    parallel : whether `predict_*` may start threads. False in Dask tasks, which share the cores.
    """

    schema: InputSchema
    classes: tuple[Class, ...]
    codes: Integers
    labels: NDArray[Any]
    region: Region
    missing_rule: MissingValueRule
    units: tuple[Floats, Floats]
    imputer: Imputer
    encoding: Encoding
    logits: Evaluator
    novelty: Evaluator
    parallel: bool = True

    def predict_indices(self, rows: NDArray[Any]) -> Integers:
        """Return the class index of each of `rows`, or the class count for an invalid row."""
        return self._predict(self.compute_indices, rows, len(self.classes))

    def predict_labels(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return the label of each of `rows`. An invalid row gets None, or the nodata code."""
        nodata = None if self.labels.dtype.kind == "O" else int(self.codes[-1])
        return np.array([*self.labels, nodata], self.labels.dtype).take(self.predict_indices(rows))

    def predict_probabilities(self, rows: NDArray[Any]) -> Floats:
        """Return float64 (rows, classes) probabilities of `rows`, with NaN for an invalid row."""
        probabilities = self._predict(self.compute_probabilities, rows, np.nan).astype(np.float64)
        probabilities /= probabilities.sum(axis=0)  # so that they sum to 1 in float64 too
        return probabilities.T

    def find_invalid(self, rows: NDArray[Any]) -> Mask:
        """Return which of `rows` lack more features than `missing_rule` allows."""
        return self.missing_rule.find_invalid(is_missing(rows).sum(axis=1))

    def compute_codes(
        self,
        rows: NDArray[Any],
        *,
        confidence: Floats | None = None,
        probabilities: Floats | None = None,
    ) -> Integers:
        """Return the class code of each of `rows`, or `codes[-1]` for a row without a class.

        The same pass fills the float32 outputs that are given: (rows,) `confidence` with the
        probability of the predicted class, and (classes, rows) `probabilities`.
        """
        return self._compute_classes(rows, self.codes, confidence, probabilities)

    def compute_indices(
        self,
        rows: NDArray[Any],
        *,
        confidence: Floats | None = None,
        probabilities: Floats | None = None,
    ) -> Integers:
        """Return the uint8 class index of each of `rows`, or the class count for one without.

        `confidence` and `probabilities` are filled as in `compute_codes`.
        """
        indices = np.arange(len(self.classes) + 1, dtype=np.uint8)
        return self._compute_classes(rows, indices, confidence, probabilities)

    def compute_probabilities(self, rows: NDArray[Any]) -> Floats:
        """Return C-ordered float32 (classes, rows) for `rows`, with NaN for one without a class.

        Far from the training samples, they approach a uniform distribution and keep their order.
        """
        return _concatenate(
            self.logits.compute_probabilities(columns) for _, columns in self._encode(rows)
        )

    def compute_novelty(self, rows: NDArray[Any]) -> Integers:
        """Return uint8 1 for each of `rows` outside every class's enclosing ball, and else 0."""
        codes = np.zeros(len(self.classes) + 2, np.uint8)  # the balls, no ball, and not finite
        codes[-2] = 1
        return _concatenate(
            self.novelty.compute_codes(columns, codes) for _, columns in self._encode(rows)
        )

    def find_out_of_distribution(self, rows: NDArray[Any], *, radius: float = 1) -> Mask:
        """Return which of a few thousand valid `rows` are outside the training region.

        `radius` is a factor by which the region is enlarged.
        """
        scale, offset = self.units
        values = np.array((rows * scale + offset).T, np.float64, order="C")
        if is_missing(values).any():
            self.imputer.impute(values)
        values[self.schema.is_categorical] = 0  # a category has no magnitude that could drift
        return self.region.is_outside(values.T, radius=radius)

    def count_out_of_distribution(self, rows: NDArray[Any]) -> Counts:
        """Return `sampled` and `out_of_distribution` for `rows`, a sample of valid rows."""
        outside_count = int(np.count_nonzero(self.find_out_of_distribution(rows)))
        return Counts(sampled=len(rows), out_of_distribution=outside_count)

    def _predict(
        self, compute: Callable[[NDArray[Any]], NDArray[Any]], rows: NDArray[Any], nodata: float
    ) -> NDArray[Any]:
        """Call `compute`, whose result's last axis is the rows, and give invalid rows `nodata`."""
        self.schema.check_shape(rows.shape)
        thread_count = self._choose_thread_count(len(rows))
        if thread_count > 1:
            with ThreadPoolExecutor(thread_count) as pool:
                result = _concatenate(pool.map(compute, np.array_split(rows, thread_count)))
        else:
            result = compute(rows)
        if self._needs_imputation(rows):  # otherwise the kernel itself has rejected any NaN
            result[..., self.find_invalid(rows)] = nodata
        return result

    def _choose_thread_count(self, row_count: int) -> int:
        """Return how many threads `row_count` rows justify."""
        useful_count = row_count * self.logits.operation_count // _MIN_OPERATIONS_PER_THREAD
        return min(get_cpu_count(), useful_count) if self.parallel and useful_count > 1 else 1

    def _compute_classes(
        self,
        rows: NDArray[Any],
        codes: Integers,
        confidence: Floats | None,
        probabilities: Floats | None,
    ) -> Integers:
        """Return each row's entry in `codes`: one for each class, then one for no class."""
        return _concatenate(
            self.logits.compute_codes(
                columns,
                codes,
                confidence=None if confidence is None else confidence[batch],
                probabilities=None if probabilities is None else probabilities[:, batch],
            )
            for batch, columns in self._encode(rows)
        )

    def _needs_imputation(self, rows: NDArray[Any]) -> bool:
        return self.missing_rule.allows_missing and rows.dtype.kind == "f"

    def _encode(self, rows: NDArray[Any]) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Yield each batch's slice of `rows` and its columns. Most models need no encoding."""
        impute = self._needs_imputation(rows)
        if not (impute or self.encoding.indicators):
            yield slice(None), rows
            return
        batch_size = _ENCODING_BATCH_SIZE // self.encoding.column_count
        for start in range(0, max(len(rows), 1), batch_size):
            batch = slice(start, start + batch_size)
            yield batch, self.encoding.encode(rows[batch], impute=impute)


def check_max_missing(max_missing: object) -> None:
    """Raise `InputError` unless `max_missing` is a number in [0, 1)."""
    if not (isinstance(max_missing, int | float | np.number) and 0 <= max_missing < 1):
        raise InputError(f"max_missing cannot be {max_missing!r}; expected from 0 to below 1")


def compute_prior_shift(
    classes: Sequence[Class], training_priors: Floats, priors: Mapping[Any, float]
) -> Floats:
    """Return the term of each logit that replaces `training_priors` by `priors` (Bayes' rule).

    `priors` is keyed by the name or code of some `classes`. The other classes divide the remaining
    probability in the proportions of `training_priors`.
    """
    fractions = np.zeros(len(classes))
    for name, prior in priors.items():
        index = find_class(classes, name, "priors")
        if not 0 < prior < 1:
            raise InputError(f"priors gives {name} {prior:g}; expected a fraction between 0 and 1")
        if fractions[index]:
            raise InputError(f"priors names the class {classes[index].name} twice")
        fractions[index] = prior
    unnamed, total = fractions == 0, float(fractions.sum())
    if not unnamed.any():
        if abs(total - 1) > _PRIOR_SUM_TOLERANCE:
            raise InputError(f"priors names every class, so they must add up to 1, not {total:g}")
    elif round(total, 9) >= 1:
        names = format_list(classes[index].name for index in np.flatnonzero(unnamed).tolist())
        raise InputError(
            f"the priors add up to {total:g}, which leaves nothing for {names}; lower them"
        )
    else:
        fractions[unnamed] = (1 - total) * training_priors[unnamed] / training_priors[unnamed].sum()
    return np.asarray(np.log(fractions / training_priors))


def find_class(classes: Sequence[Class], name: object, option: str) -> int:
    """Return the index in `classes` of `name`: a class's name, or else its label or its code.

    `option` is the option that gave `name`, for the error message.
    """
    class_names = [class_.name for class_ in classes]
    for spellings in (
        class_names,
        [class_.label or class_.name for class_ in classes],
        [str(class_.code) for class_ in classes],
    ):
        if matches := find_names([str(name)], spellings, key=normalize_label)[0]:
            return matches[0]
    raise InputError(f"{option} names {name}, but the classes are {format_list(class_names)}")


def _add_counts(left: Any, right: Any) -> Any:
    """Add two values of one field of `Counts`: integers, or integers by feature index."""
    return dict(Counter(left) + Counter(right)) if isinstance(left, dict) else left + right


def _concatenate(results: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Join `results` along their last axis, without copying a single one."""
    arrays = list(results)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)
