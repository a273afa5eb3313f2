"""Build the training set: merge duplicates, mask outliers, encode, weigh and assign folds."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from leansvm.arrays import Floats, Integers, Mask
from leansvm.config.options import SvmOptions
from leansvm.errors import format_list
from leansvm.learn.geometry import compute_robust_spread
from leansvm.learn.preprocessing import Scaling, choose_indicators, fit_imputer
from leansvm.model.predictor import Encoding, find_class
from leansvm.model.samples import Samples
from leansvm.model.schema import MIN_CATEGORY_ROWS

logger = logging.getLogger(__name__)

FOLD_COUNT = 4
"""Enough that a fold's model resembles the final one, and a multiple of two and four cores."""

MIN_CLASS_ROWS = 50
"""A subsample keeps at least so many rows of each class, or all that the class has."""

_STATISTICS_ROWS = 5_000  # enough to show a feature's spread and how few values it takes
_MAX_CHANCE_DUPLICATES = 0.5  # that a row would have on average if each feature were shuffled
_NEAR_DUPLICATE_TOLERANCE = 1e-3  # of a feature's spread: no measurement is so precise

_MIN_VALUES_FOR_OUTLIERS = 10  # fewer do not show a feature's normal range
# Each rule is the fraction of a feature's values that can be outliers at either end, and the empty
# interval that separates them, in ranges of the other values. A large fraction may be a real code,
# so it must be extremely far away.
_OUTLIER_RULES = (0.02, 3.0), (0.2, 100.0)
_CHARACTERISTIC_FRACTION = 1 / 3  # of a class: so many extreme values characterise the class
_MIN_CHARACTERISTIC_ROWS = 3  # one or two of a larger class characterise nothing

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Applies a function to independent items and keeps their order, like the built-in `map`.

A cluster sends the function to each worker once, so data that the items have in common is bound
to it with `functools.partial`. Threads share that data, so the function must not mutate it.
"""


@dataclass(frozen=True)
class LabelledRows:
    """(rows, columns) `rows`, with `labels` from 0. A row of weight 2 counts as two rows."""

    rows: Floats
    labels: Integers
    weights: Floats

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, selection: Integers | Mask) -> Self:
        """Return the rows that `selection` indexes."""
        return type(self)(self.rows[selection], self.labels[selection], self.weights[selection])

    def apply_scaling(self, scaling: Scaling) -> Self:
        """Return the rows transformed by `scaling`."""
        return replace(self, rows=scaling.apply(self.rows))

    def multiply_columns(self, factors: Floats) -> Self:
        """Return the rows with each column multiplied by its entry in `factors`."""
        return replace(self, rows=self.rows * factors.astype(self.rows.dtype))


@dataclass(frozen=True)
class TrainingSet:
    """The distinct samples, encoded as a model's columns in the input's units.

    Attributes:
        data: The rows. Their weights are `sample_weights` times the class weights.
        sample_weights: The total weight of the samples that each row stands for.
        groups: Each row's group, numbered from 0.
        folds: Each row's fold.
        sample_indices: For each row, the first of the samples that it stands for.
        row_indices: For each sample, its row, or −1 if the sample was dropped.
        unlabelled: Encoded pixels from all over the training scenes; it may have no rows.
        encoding: The conversion from features to columns.
        class_count: The number of classes.
        notes: Remarks for the user.
    """

    data: LabelledRows
    sample_weights: Floats
    groups: Integers
    folds: Integers
    sample_indices: Integers
    row_indices: Integers
    unlabelled: Floats
    encoding: Encoding
    class_count: int
    notes: list[str]

    @property
    def sample_counts(self) -> Integers:
        """The number of samples that each row stands for."""
        return np.bincount(self.row_indices[self.row_indices >= 0])


class DistinctRows(NamedTuple):
    """The first index of each set of equal rows, and each row's set, as in `numpy.unique`."""

    indices: Integers
    inverse: Integers


def build_training_set(samples: Samples, options: SvmOptions) -> TrainingSet:
    """Prepare `samples` for training, with the seed and class weights of `options`.

    The order of the samples matters only where a group must be split between folds.
    """
    rng = np.random.default_rng(options.seed)
    sample_indices, inverse = find_distinct_rows(samples.rows, samples.labels)
    rows = samples.rows[sample_indices].astype(np.float64, copy=False)
    labels, weights = samples.labels[sample_indices], np.bincount(inverse, samples.weights) * 1.0

    is_outlier = _find_numeric_outliers(rows, samples, labels=labels)
    outlier_notes = _describe_outliers(is_outlier, np.bincount(inverse), samples)
    indicators = tuple(choose_indicators(rows, labels, samples.features))
    rows[is_outlier] = np.nan
    rows[:, _find_sparse_features(rows)] = np.nan
    is_usable = is_outlier.mean(axis=1) < 0.5  # otherwise too little of the row is left
    rows, labels, weights = rows[is_usable], labels[is_usable], weights[is_usable]
    sample_indices = sample_indices[is_usable]
    logger.info(
        "Kept %d distinct rows of %d samples, and masked %d outliers",
        len(rows),
        len(samples.labels),
        is_outlier.sum(),
    )

    encoding = Encoding(fit_imputer(rows, samples.features, rng), indicators)
    unlabelled = rows[:0] if samples.unlabelled is None else samples.unlabelled.astype(np.float64)
    unlabelled = unlabelled[~_find_numeric_outliers(unlabelled, samples).any(axis=1)]
    groups = _renumber_groups(samples.groups[sample_indices][_find_near_duplicates(rows, labels)])
    folds, fold_notes = _assign_validation_folds(labels, groups, sample_indices, samples, rng)
    class_weights = _compute_class_weights(samples, options, np.bincount(labels, weights) * 1.0)
    return TrainingSet(
        data=LabelledRows(
            _encode_rows(rows, encoding, samples), labels, weights * class_weights[labels]
        ),
        sample_weights=weights,
        groups=groups,
        folds=folds,
        sample_indices=sample_indices,
        row_indices=np.where(is_usable, np.cumsum(is_usable) - 1, -1)[inverse],
        unlabelled=_encode_rows(unlabelled, encoding, samples),
        encoding=encoding,
        class_count=len(samples.classes),
        notes=[*outlier_notes, *fold_notes],
    )


def assign_folds(
    labels: Integers, groups: Integers, fold_count: int, rng: np.random.Generator
) -> Integers:
    """Return each row's fold index in `range(fold_count)`, stratified by `labels`.

    Rows with the same value in `groups` get the same fold. Groups are assigned round-robin, class
    by class and largest first, so a class with two groups or more is never confined to one fold.
    """
    _, first_rows, inverse, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.lexsort((rng.random(len(sizes)), -sizes, labels[first_rows]))
    group_folds = np.empty(len(sizes), np.intp)
    group_folds[order] = np.arange(len(sizes)) % fold_count
    return group_folds[inverse]


def draw_stratified_sample(labels: Integers, size: int, rng: np.random.Generator) -> Integers:
    """Return about `size` sorted row indices, in the proportions of `labels`.

    A rare class keeps `MIN_CLASS_ROWS` rows, or all that it has.
    """
    if len(labels) <= size:
        return np.arange(len(labels))
    selections = []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        row_count = max(round(size * len(members) / len(labels)), min(MIN_CLASS_ROWS, len(members)))
        selections.append(rng.choice(members, row_count, replace=False))
    return np.sort(np.concatenate(selections))


def find_distinct_rows(rows: Floats, labels: Integers) -> DistinctRows:
    """Match the `rows` that have equal values and `labels`, in an order that their values decide.

    Duplicates on both sides of a split would inflate the validation accuracy. But where the
    features take so few values that rows repeat by chance, new rows will repeat them too, and
    every row counts as distinct.
    """
    table = np.column_stack([rows, labels]) + 0.0  # turns −0 into 0
    table[np.isnan(table)] = np.nan  # gives every NaN the same bits
    keys = np.ascontiguousarray(table).view(f"V{table.shape[1] * table.itemsize}")[:, 0]
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    is_first = np.concatenate([[True], sorted_keys[1:] != sorted_keys[:-1]])
    if not is_first.all() and _has_chance_duplicates(rows):
        is_first[:] = True
    inverse = np.empty(len(rows), np.intp)
    inverse[order] = np.cumsum(is_first) - 1
    return DistinctRows(order[is_first], inverse)


def find_outliers(rows: Floats, *, labels: Integers | None = None) -> Mask:
    """Return which values of `rows` are among a few that lie far beyond the rest of their column.

    Undeclared nodata, such as −9999, is the usual cause. A heavy tail has no outliers, since no
    empty interval separates it. With `labels`, values that characterise a class are no outliers.
    """
    is_outlier = np.zeros(rows.shape, bool)
    for column, values in enumerate(rows.T):
        sorted_values = np.sort(values[~np.isnan(values)])
        if len(sorted_values) >= _MIN_VALUES_FOR_OUTLIERS:
            low, high = -_find_max_inlier(-sorted_values[::-1]), _find_max_inlier(sorted_values)
            is_extreme = (values < low) | (values > high)
            if labels is not None and is_extreme.any():
                is_extreme &= ~_find_extreme_classes(is_extreme, labels)[labels]
            is_outlier[:, column] = is_extreme
    return is_outlier


def _has_chance_duplicates(rows: Floats) -> bool:
    """Return whether `rows` would hold many duplicates even if its features were independent."""
    sample = rows[:: 1 + len(rows) // _STATISTICS_ROWS]
    expected_count = float(len(rows))
    for column in sample.T:
        expected_count *= np.square(np.unique(column, return_counts=True)[1] / len(sample)).sum()
    return expected_count > _MAX_CHANCE_DUPLICATES


def _find_near_duplicates(rows: Floats, labels: Integers) -> Integers:
    """Return for each row the first row that nearly equals it, as its float32 copy does."""
    spread = compute_robust_spread(rows[:: 1 + len(rows) // _STATISTICS_ROWS])
    step = np.where(spread > 0, _NEAR_DUPLICATE_TOLERANCE * spread, np.inf)
    indices, inverse = find_distinct_rows(np.floor(rows / step + 0.5), labels)
    return indices[inverse]


def _find_max_inlier(sorted_values: Floats) -> float:
    """Return the value below the first wide empty interval among the highest `sorted_values`."""
    max_inlier = float(sorted_values[-1])
    for fraction, min_width in _OUTLIER_RULES:
        tail_size = int(np.ceil(fraction * len(sorted_values)))
        tail = sorted_values[-tail_size - 1 :].astype(np.float64)
        ranges = tail[:-1] - sorted_values[tail_size]
        is_wide = (np.diff(tail) > min_width * ranges) & (ranges > 0)
        if is_wide.any():
            max_inlier = min(max_inlier, float(tail[is_wide.argmax()]))
    return max_inlier


def _find_extreme_classes(is_extreme: Mask, labels: Integers) -> Mask:
    """Return which classes have so many extreme values that those characterise the class."""
    sizes = np.bincount(labels)
    required_counts = np.maximum(
        _CHARACTERISTIC_FRACTION * sizes, np.minimum(_MIN_CHARACTERISTIC_ROWS, sizes)
    )
    return np.asarray(np.bincount(labels, is_extreme) >= required_counts)


def _find_numeric_outliers(
    rows: Floats, samples: Samples, *, labels: Integers | None = None
) -> Mask:
    is_outlier = find_outliers(rows, labels=labels)
    is_outlier[:, _find_categorical_features(samples)] = False
    return is_outlier


def _describe_outliers(is_outlier: Mask, sample_counts: Integers, samples: Samples) -> list[str]:
    """Return a note of the sample count and the features. The model must not store the values."""
    sample_count = int(sample_counts[is_outlier.any(axis=1)].sum())
    if not sample_count:
        return []
    features = np.flatnonzero(is_outlier.any(axis=0))
    names = format_list(samples.features[index].label for index in features)
    subject = "1 sample has" if sample_count == 1 else f"{sample_count:,} samples have"
    return [
        f"{subject} outliers, far beyond all other values, in {names}. Training left those "
        "values out. If they mark missing data, give them as nodata."
    ]


def _find_categorical_features(samples: Samples) -> list[int]:
    features = enumerate(samples.features)
    return [index for index, feature in features if feature.categories is not None]


def _find_sparse_features(rows: Floats) -> Mask:
    """Return the features that so few rows have that the imputer would reveal their values."""
    return np.asarray(np.count_nonzero(~np.isnan(rows), axis=0) < min(MIN_CATEGORY_ROWS, len(rows)))


def _encode_rows(rows: Floats, encoding: Encoding, samples: Samples) -> Floats:
    """Return the model's columns, with category indices zeroed: the indicators replace them."""
    columns = np.ascontiguousarray(encoding.encode(rows, impute=True))
    columns[:, _find_categorical_features(samples)] = 0
    return columns


def _renumber_groups(groups: Integers) -> Integers:
    """Number the groups from 0, in the order of their first appearance."""
    _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[inverse]


def _assign_validation_folds(
    labels: Integers,
    groups: Integers,
    sample_indices: Integers,
    samples: Samples,
    rng: np.random.Generator,
) -> tuple[Integers, list[str]]:
    """Return each row's fold, and a note if any group was split.

    A class that lay in a single fold could never be predicted in validation. It is therefore split
    into runs of `sample_indices`, which keeps neighbouring samples together.
    """
    folds = assign_folds(labels, groups, FOLD_COUNT, rng)
    split_names = []
    for label, class_record in enumerate(samples.classes):
        members = np.flatnonzero(labels == label)
        if not np.ptp(folds[members]):
            members = members[np.argsort(sample_indices[members])]
            runs = np.arange(len(members)) * FOLD_COUNT // len(members)
            folds[members] = (label + runs) % FOLD_COUNT
            if len(members) > 1:
                split_names.append(class_record.name)
    if not split_names:
        return folds, []
    names = format_list(split_names)
    return folds, [f"Groups were split for validation, which may overstate accuracy, in: {names}."]


def _compute_class_weights(samples: Samples, options: SvmOptions, class_totals: Floats) -> Floats:
    """Return each class's weight, where `class_totals` is the total weight of its samples."""
    if options.class_weight == "balanced":
        return np.asarray(class_totals.mean() / class_totals)
    weights = np.ones(len(class_totals))
    for name, weight in (options.class_weight or {}).items():
        weights[find_class(samples.classes, name, "class_weight")] = weight
    return weights
