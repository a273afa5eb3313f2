"""What a model expects of its input, and how an input's names and values are matched to that.

The records here are stored in the model file, by field name.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import DTypeLike, NDArray

from leansvm.arrays import FLOAT32_MAX, Floats, Mask
from leansvm.config.options import Colour
from leansvm.errors import InputError, format_count, format_list

MAX_CLASSES = 250
MAX_FEATURES = 2000

MAX_CATEGORIES = 100
"""The limit for one categorical feature. Each category costs as much as a feature."""

MIN_CATEGORY_ROWS = 3
"""A category with fewer rows could identify them, so it is left out of the model file."""

_GENERIC_NAME = re.compile(
    r"(?:(?:band|layer|lyr|channel)[\s_.]*\d*|\d+)?"  # a default name that software gives any band
    r"|\D?\d{4}[-_./]?\d\d[-_./]?\d\d(?:[t\s][\d:.z+]+)?|\d\d?[-./]\d\d?[-./]\d{4}",  # a date
    re.IGNORECASE,
)
_NUMBERED_BAND = re.compile(r"(?:s[rt]_)?b0*(\d+a?)")
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")
_FORMULA_ESCAPE = re.compile(r"^'(?=[=@+-])")  # leansvm writes this before such a label in a CSV
_MISSING_LABELS = frozenset({"", "?", "nan", "null", "n/a", "#n/a"})


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Immutable plain data that is validated when it is decoded."""


class Class(Record, frozen=True):
    """A class: its `code` in a map, `name`, optional `colour`, and original `label` if renamed."""

    code: Annotated[int, Meta(ge=-(2**31), lt=2**31)]
    name: str
    colour: Colour | None = None
    label: str | None = None


class Feature(Record, frozen=True):
    """A band or column.

    Attributes
    ----------
    name : its name, if it has one.
    position : its number, from 1, in the training stack or among a table's features.
    file : the part of its file's name that distinguished it from the other band files.
    categories : the values of a categorical feature. A row holds an index into them, or NaN.
    """

    name: str | None
    position: Annotated[int, Meta(ge=1)]
    file: str | None = None
    categories: tuple[str, ...] | None = None

    @property
    def label(self) -> str:
        """The name, or `band <position>` if there is none."""
        return self.name or f"band {self.position}"


class Season(Record, frozen=True):
    """A regular time series: `periods` periods of length `period`, from the day `start` (MM-DD).

    Each period has the same `bands`. The model's features are those of each period in turn, then
    any undated ones. `interpolated` is the fraction of the training values that were interpolated.
    """

    period: str
    start: str
    periods: int
    bands: tuple[Feature, ...]
    interpolated: float = 0.0


class Recipe(Record, frozen=True, kw_only=True):
    """How the features were derived from the training scenes, so that others are read identically.

    Attributes
    ----------
    sensor : the sensor whose band numbers name the features, if known.
    by_date : the positions in the training stack in chronological order, if it had dates.
    season : the time series, if the features are a composite of periods.
    reads_products : False for a version 1 model, which reads a product's directory as plain files.
    """

    sensor: str | None = None
    by_date: tuple[int, ...] = ()
    season: Season | None = None
    reads_products: bool = True


class InputSchema(Record, frozen=True):
    """Everything that a model expects of its input.

    Attributes
    ----------
    features : the bands or columns, in the model's order, with any categories.
    scene_bands : the band count of the training scenes; None for a table or an array.
    recipe : how the features were derived from the training scenes.
    """

    features: tuple[Feature, ...]
    scene_bands: int | None = None
    recipe: Recipe = Recipe()

    @property
    def feature_names(self) -> list[str]:
        """The label of each feature."""
        return [feature.label for feature in self.features]

    @property
    def is_categorical(self) -> Mask:
        """Whether each feature is categorical."""
        return np.array([feature.categories is not None for feature in self.features], bool)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` unless `shape` is (rows, features)."""
        if len(shape) != 2 or shape[1] != len(self.features):
            raise InputError(
                f"the input has shape {shape}; expected rows of {len(self.features)} features"
            )


@dataclass(frozen=True)
class Validity:
    """The raw values of one band or column that are missing: `nodata`, or outside `valid_range`."""

    nodata: tuple[Any, ...] = ()
    valid_range: tuple[float, float] | None = None

    @classmethod
    def from_nodata(
        cls,
        dtype: DTypeLike,
        declared: Iterable[float | None] = (),
        *,
        nodata: float | Literal["none"] | None = None,
        valid_range: tuple[float, float] | None = None,
    ) -> Self:
        """Combine a file's `declared` nodata values with the options `nodata` and `valid_range`.

        Each value is converted to `dtype`, and dropped if an integer `dtype` cannot represent it.
        `nodata="none"` disables the declared values.
        """
        if nodata == "none":
            return cls((), valid_range)
        numbers = {value for value in (*declared, nodata) if isinstance(value, int | float)}
        values = [value for value in numbers if np.isfinite(value)]
        # ±FLOAT32_MAX is a common nodata value, and its tag is often rounded.
        values += [
            np.sign(value) * FLOAT32_MAX
            for value in values
            if abs(abs(value) / FLOAT32_MAX - 1) < 1e-3
        ]
        with np.errstate(all="ignore"):
            raw_values = np.array(values, np.float64).astype(dtype)
        if raw_values.dtype.kind == "f":
            return cls(tuple(raw_values), valid_range)
        pairs = zip(raw_values, values, strict=True)
        return cls(tuple(raw for raw, value in pairs if raw == value), valid_range)

    def mark_missing(self, values: NDArray[Any], missing: Mask) -> None:
        """Set `missing` wherever the raw `values` are nodata or out of range."""
        for value in self.nodata:
            missing |= values == value
        if self.valid_range:
            missing |= (values < self.valid_range[0]) | (values > self.valid_range[1])


# Raw values


def is_missing(values: NDArray[Any]) -> Mask:
    """Return which `values` are NaN, or too large for the kernel's float32."""
    if values.dtype.kind == "f" and values.dtype.itemsize <= 4:
        return ~np.isfinite(values)
    return ~(np.abs(values) <= FLOAT32_MAX)


def mark_not_finite(values: NDArray[Any], missing: Mask) -> None:
    """Set `missing` wherever `is_missing(values)`. Integer `values` are not scanned."""
    if values.dtype.kind == "f":
        missing |= is_missing(values)


def resolve_units(
    declared_scale: Floats,
    declared_offset: Floats,
    *,
    scale: float | Sequence[float] | None = None,
    offset: float | Sequence[float] | None = None,
) -> tuple[Floats, Floats]:
    """Return each feature's scale and offset, where x = raw × scale + offset.

    The options `scale` and `offset` have one value, or one for each feature. They override the
    files' `declared_scale` and `declared_offset`.
    """
    scales = _resolve_option("scale", scale, declared_scale)
    offsets = _resolve_option("offset", offset, declared_offset)
    if not scales.all():
        raise InputError("scale cannot be 0; expected a nonzero factor for every feature")
    return scales, offsets


# Names and labels


def is_descriptive_name(description: str | None) -> bool:
    """Return whether a band's `description` is a name, rather than a default or a date."""
    return not _GENERIC_NAME.fullmatch((description or "").strip())


def normalize_name(name: str) -> str:
    """Return the comparison key of a band's or column's `name`: `B2` and `sr_b02` are equal."""
    key = " ".join(name.split()).casefold()
    match = _NUMBERED_BAND.fullmatch(key)
    return f"b{match[1]}" if match else key


def clean_label(value: Any) -> str | None:
    """Return `value` as text with normalized whitespace and Unicode, or None if it is missing."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", " ".join(str("" if value is None else value).split()))
    text = _FORMULA_ESCAPE.sub("", text)
    return None if text.casefold() in _MISSING_LABELS or text == "NA" else text


def normalize_label(text: str) -> str:
    """Return the comparison key of the label `text`: `Oak` equals `oak`, and `03` equals `3.0`."""
    folded = text.casefold()
    if _NUMBER.fullmatch(folded) and (number := float(folded.replace(",", "."))).is_integer():
        return str(int(number))
    return folded


def find_names(
    requested: Sequence[str],
    available: Sequence[str | None],
    *,
    key: Callable[[str], str] = normalize_name,
) -> list[list[int]]:
    """Return the indices in `available` of each `requested` name: exact matches, or else by `key`.

    A name with no index is missing, and one with several is ambiguous.
    """
    by_name: dict[str, list[int]] = {}
    by_key: dict[str, list[int]] = {}
    for index, name in enumerate(available):
        if name is not None:
            by_name.setdefault(name, []).append(index)
            by_key.setdefault(key(name), []).append(index)
    return [by_name.get(name) or by_key.get(key(name), []) for name in requested]


def match_columns(
    requested: Sequence[str], available: Sequence[str], source_name: str, description: str
) -> list[int]:
    """Return the index of each `requested` name among the `available` columns of `source_name`.

    Raises `InputError` for a name that is missing or ambiguous. Its message refers to the
    requested names by `description`, such as "the model's features".
    """
    matches = list(zip(requested, find_names(requested, available), strict=True))
    if missing_names := [name for name, indices in matches if not indices]:
        raise InputError(
            f"{source_name} lacks {description} {format_list(missing_names)}; "
            f"it has {format_list(available)}"
        )
    for name, indices in matches:
        if len(indices) > 1:
            raise InputError(
                f"{source_name} has {len(indices)} columns named {name}; rename all but one"
            )
    return [indices[0] for _, indices in matches]


# Categorical features


def choose_categories(name: str, row_counts: Mapping[str, int]) -> tuple[str, ...]:
    """Return the sorted categories of the column `name`, from the `row_counts` of its values.

    Values that differ only in case or whitespace are one category, with its most frequent
    spelling. Raises `InputError` if there are too many, or if most rows have a rare value.
    """
    spellings_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for value, row_count in sorted(row_counts.items()):
        if text := clean_label(value):
            spellings_by_key[normalize_label(text)][text] += row_count
    categories = spellings_by_key.values()
    frequent = [spellings for spellings in categories if spellings.total() >= MIN_CATEGORY_ROWS]
    frequent_row_count = sum(map(Counter.total, frequent))
    total_row_count = sum(map(Counter.total, categories))
    if len(frequent) > MAX_CATEGORIES or 2 * frequent_row_count < total_row_count:
        raise build_cardinality_error(name, list(row_counts))
    return tuple(sorted(spellings.most_common(1)[0][0] for spellings in frequent))


def encode_categories(categories: Sequence[str], values: Iterable[object]) -> list[float]:
    """Return the index in `categories` of each of `values`, or NaN if it is missing or unknown."""
    indices = {normalize_label(category): index for index, category in enumerate(categories)}
    return [indices.get(normalize_label(clean_label(value) or ""), np.nan) for value in values]


def build_cardinality_error(name: str, values: Sequence[str]) -> InputError:
    """Return the error for the text column `name`, which has too many distinct `values`."""
    return InputError(
        f"the text column {name} has too many different values for a category, such as "
        f"{format_list(values[:3])}; leave it out if it identifies rows, or merge its values into "
        f"at most {MAX_CATEGORIES} that each occur {MIN_CATEGORY_ROWS} times or more"
    )


def format_rare_values_note(name: str, row_count: int) -> str:
    """Return the note that `row_count` rows have a value of `name` too rare to be a category."""
    return (
        f"In {format_count(row_count, 'rows')}, {name} counts as missing: a value in fewer than "
        f"{MIN_CATEGORY_ROWS} rows is left out of the model, to keep those rows private."
    )


def _resolve_option(name: str, option: float | Sequence[float] | None, declared: Floats) -> Floats:
    """Return a value for each feature: from `option` if it is set, and else `declared`."""
    values = declared if option is None else np.array(option, np.float64)
    if values.size not in (1, len(declared)):
        raise InputError(
            f"{name} has {values.size} values ({format_list(f'{value:g}' for value in values)}); "
            f"expected 1 or {len(declared)} (the feature count)"
        )
    if not np.isfinite(values).all():
        raise InputError(f"{name} is {format_list(values.flat)}; expected finite numbers")
    return np.broadcast_to(values, declared.shape)
