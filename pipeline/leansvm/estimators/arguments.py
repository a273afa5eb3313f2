"""Conversion of scikit-learn's arguments to the options, samples and `map` that training takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from joblib import Parallel, delayed
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array, check_consistent_length, check_random_state, check_X_y
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController
lazy import pandas as pd

from leansvm.arrays import Floats, Integers, Mask
from leansvm.config.loader import parse_options
from leansvm.errors import InputError, format_count, format_list
from leansvm.learn.dataset import MapFunction
from leansvm.model.adapters import convert_column, convert_frame, is_frame
from leansvm.model.predictor import MissingValueRule
from leansvm.model.samples import Samples, check_feature_count
from leansvm.model.schema import (
    Class,
    Feature,
    InputSchema,
    choose_categories,
    format_rare_values_note,
)

# Prediction takes these dtypes without a copy, and converts any other to the first.
_KERNEL_DTYPES = [np.float64, np.float32, np.int64, np.int32, np.int16, np.uint16, np.uint8]

_get_threadpool_controller = cache(ThreadpoolController)  # creating one scans the loaded libraries


class FitInput(NamedTuple):
    """The `samples` in `X`, their `row_indices` in it, and the label in `y` of each class."""

    samples: Samples
    row_indices: Integers
    class_labels: NDArray[Any]


def parse_parameters[Options](parameters: dict[str, Any], options_type: type[Options]) -> Options:
    """Validate an estimator's `parameters` as `options_type`, like the keys of a job file."""
    values = {name: value for name, value in parameters.items() if name != "n_jobs"}
    seed = values.pop("random_state")
    is_integer = isinstance(seed, int | np.integer)
    values["seed"] = seed if is_integer else check_random_state(seed).randint(2**31)
    return parse_options(options_type, msgspec.to_builtins(values, enc_hook=_to_builtin))


def validate_fit_input(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    max_missing: float = 0.0,
) -> FitInput:
    """Convert the arguments `X`, `y`, `groups` and `sample_weight` of `estimator.fit` to samples.

    Rows of weight 0 are left out, as are those that lack more than the fraction `max_missing` of
    their features. Records the feature count and names on `estimator`.
    """
    validate_data(estimator, X, y, skip_check_array=True)
    text_columns = _find_text_columns(X)
    numeric_X = X
    if text_columns:  # NaN for now, since the categories depend on which rows are used
        numeric_X = convert_frame(X, _build_features(X.columns, dict.fromkeys(text_columns, ())))
    rows, targets = check_X_y(
        numeric_X, y, dtype=np.float64, ensure_all_finite="allow-nan", estimator=estimator
    )
    check_classification_targets(targets)
    check_consistent_length(rows, groups)
    check_feature_count(rows.shape[1])
    weights = _validate_weights(sample_weight, len(rows))
    missing = np.asarray(X.isna()) if text_columns else np.isnan(rows)
    row_indices, notes = _select_rows(missing, weights, max_missing)
    rows = rows if len(row_indices) == len(rows) else rows[row_indices]
    categories = {}
    for index, column in text_columns.items():
        categories[index], rows[:, index] = _encode_text_column(column.iloc[row_indices], notes)

    class_labels, labels = np.unique(targets[row_indices], return_inverse=True)
    labels_are_codes = class_labels.dtype.kind in "biuf" and np.abs(class_labels).max() < 2**31
    codes = class_labels if labels_are_codes else range(1, len(class_labels) + 1)
    names = getattr(estimator, "feature_names_in_", [None] * rows.shape[1])
    samples = Samples(
        rows=rows,
        labels=labels,
        groups=row_indices if groups is None else _encode_groups(groups)[row_indices],
        classes=tuple(
            Class(int(code), format_class_name(label))
            for code, label in zip(codes, class_labels, strict=True)
        ),
        text_labels=not labels_are_codes,
        schema=InputSchema(_build_features(names, categories)),
        notes=tuple(notes),
        weights=weights[row_indices],
    )
    return FitInput(samples, row_indices, class_labels)


def validate_predict_input(
    estimator: Any,
    X: ArrayLike,
    *,
    features: Sequence[Feature] = (),
    ensure_all_finite: bool = True,
) -> NDArray[Any]:
    """Check `X` against the data that `estimator` was fitted to, and return its numeric rows.

    `features` is needed if some are categorical. `ensure_all_finite` is scikit-learn's option.
    """
    check_is_fitted(estimator)
    if all(feature.categories is None for feature in features):
        rows = validate_data(
            estimator, X, reset=False, dtype=_KERNEL_DTYPES, ensure_all_finite=ensure_all_finite
        )
        return np.asarray(rows)
    if not is_frame(X):
        raise InputError(
            f"X has the type {type(X).__name__}; expected a data frame, since the model has text "
            "features"
        )
    return convert_frame(validate_data(estimator, X, reset=False, skip_check_array=True), features)


def format_class_name(label: Any) -> str:
    """Return the class name for a `label` in `y`. A float or a boolean is named as an integer."""
    return str(int(label) if isinstance(label, float | np.floating | bool | np.bool_) else label)


@contextmanager
def open_parallel_map(n_jobs: int | None) -> Iterator[MapFunction]:
    """Yield a `map` over `n_jobs` joblib workers, with BLAS on one thread for reproducibility."""

    def parallel_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        return parallel(delayed(function)(item) for item in items)  # type: ignore[no-any-return]

    with (
        _get_threadpool_controller().limit(limits=1),
        Parallel(n_jobs, prefer="threads") as parallel,
    ):
        yield parallel_map


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy value to a builtin, and any other to text, which validation rejects."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else repr(value)


def _build_features(
    names: Iterable[Any], categories: dict[int, tuple[str, ...]]
) -> tuple[Feature, ...]:
    return tuple(
        Feature(name, index + 1, categories=categories.get(index))
        for index, name in enumerate(names)
    )


def _validate_weights(sample_weight: ArrayLike | None, row_count: int) -> Floats:
    """Return `sample_weight` as (rows,) floats, or ones if it is None."""
    if sample_weight is None:
        return np.ones(row_count)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight has shape {weights.shape}; expected ({row_count},)")
    if weights.min() < 0:
        raise InputError(f"sample_weight contains {weights.min():g}; expected no negative weight")
    if not weights.any():
        raise InputError("all the weights in sample_weight are zero; expected a positive weight")
    return np.asarray(weights)


def _select_rows(missing: Mask, weights: Floats, max_missing: float) -> tuple[Integers, list[str]]:
    """Return the indices of the valid rows with positive weight, and any note on invalid rows."""
    rule = MissingValueRule.from_fraction(missing.shape[1], max_missing)
    invalid, _, counts = rule.apply(missing.sum(axis=1))
    if counts.missing and not max_missing:
        raise InputError(
            f"Input X contains NaN in {format_count(counts.missing, 'rows')}; to allow that, set "
            "max_missing to the fraction of a row's features that may be missing"
        )
    row_indices = np.flatnonzero((weights > 0) & ~invalid)
    if not len(row_indices):
        raise InputError(f"every row lacks more features than max_missing {max_missing:g} allows")
    note = (
        f"Left out {format_count(counts.missing, 'rows')} with more missing features than "
        "max_missing allows."
    )
    return row_indices, [note] if counts.missing else []


def _encode_groups(groups: ArrayLike) -> Integers:
    """Return group indices. Objects are compared as text, so that None is one group."""
    values = np.asarray(groups)
    comparable = values.astype(str) if values.dtype == object else values
    return np.unique(comparable, return_inverse=True)[1]


def _find_text_columns(X: Any) -> dict[int, Any]:
    """Return the categorical and text columns of `X` by index, if it is a data frame."""
    if not is_frame(X):
        return {}
    if time_names := [name for name, dtype in X.dtypes.items() if dtype.kind in "mM"]:
        raise InputError(
            f"X has dates or times in {format_list(time_names)}; drop them, or convert to numbers"
        )
    return {index: column for index, (_, column) in enumerate(X.items()) if _is_text(column)}


def _is_text(column: Any) -> bool:
    """Return whether `column` is categorical or mostly text. Refuse mostly numeric text."""
    if column.dtype.name == "category":
        return True
    if column.dtype.kind != "O":
        return False
    values = column.dropna()
    texts = values[pd.to_numeric(values, errors="coerce").isna().to_numpy()]
    if 0 < len(texts) <= len(values) / 2:
        raise InputError(
            f"the column {column.name} holds numbers, but also {format_list(texts.unique()[:3])}; "
            "make those NaN if they are missing values, or give the column the dtype 'category'"
        )
    return len(texts) > 0


def _encode_text_column(column: Any, notes: list[str]) -> tuple[tuple[str, ...], Floats]:
    """Return the categories of `column` and each cell's index; append to `notes` if any is rare."""
    name, values = str(column.name), column.dropna().astype(str)
    categories = choose_categories(name, values.value_counts().to_dict())
    indices = convert_column(column, Feature(name, 1, categories=categories))
    if rare_count := len(values) - int(np.count_nonzero(~np.isnan(indices))):
        notes.append(format_rare_values_note(name, rare_count))
    return categories, indices
