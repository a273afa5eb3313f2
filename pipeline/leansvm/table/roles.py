"""The role of each column in training: a measurement, a category, or metadata about its row.

A name alone rarely settles the role (`plot_no`, `conc_no`), and neither do the values (a date's
serial number, a thermal band), so most rules test both.

A categorical column is sampled before its categories are known. Each task puts a digest of the text
in its rows, and `Vocabulary` replaces the digests with indices once the sample is complete.
"""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leansvm.arrays import Floats, Integers
from leansvm.errors import InputError
from leansvm.model.schema import (
    MAX_CATEGORIES,
    build_cardinality_error,
    choose_categories,
    encode_categories,
)
from leansvm.table.cells import Cells, compute_numeric_fraction, is_numeric_type, is_string_type

logger = logging.getLogger(__name__)

_MAX_INSPECTED_CELLS = 1_000_000  # enough to infer roles, and fast however wide the table is
_MAX_INSPECTED_ROWS = 20_000
_MIN_INSPECTED_ROWS = 20  # in fewer rows, a measurement may match any rule by chance
_MIN_NUMERIC_FRACTION = 0.8  # above it, other cells are typing errors, reported with their line
_ANNOTATION_CHARACTERS = "()<>-"  # (3), 3- or <0.1 marks a feature to correct, not text to skip
_MIN_UNIT_STEP_FRACTION = 0.75  # of a row counter's steps, which stay 1 when some rows are deleted
_MIN_SERIAL_DATE = 10_000  # 1927 in Excel's day count, and 1997 in R's
_MIN_MAP_COORDINATE = 10_000  # metres; map coordinates are seldom smaller
_DIGEST_BYTES = 6  # a float64 holds that many exactly
_MAX_DISTINCT_TEXTS = 1_000 * MAX_CATEGORIES  # more are rejected before they exhaust memory

# Names are matched as lower-case words with one space between them.
_ENTITY = "plot|sample|site|station|point|record|row|field|parcel|polygon|case|patient|serial|obs"
_IDENTIFIER_NAME = re.compile(
    r"|(.* )?([cfgou]?id|objectid|uuid)( \d+)?|[fo]?id .*"  # a join in a GIS makes FID_1, ORIG_FID
    r"|index|unnamed \d+|index level \d+|system index|col|column"
    rf"|(({_ENTITY}) ?)?(no|nr|num|number|id)|{_ENTITY}"
)
_COUNTER_NAME = re.compile(r".* (no|nr|number)")
_CLASS_NAME = re.compile(r"(class|label) ?(code|id|num|value)?|(grid)?code|predicted.*")
_SPLIT_NAME = re.compile(r"(random|rand|rnd)( ?(\d+|column|number|value))?|k?fold|split")
_AXIS_AFFIX = r"point|cent(er|re|roid)|coord(inate)?s?|gps|utm|wgs ?84|decimal|deg(rees)?|dd"
_COORDINATE_NAME, _XY_NAME = (
    re.compile(rf"(({_AXIS_AFFIX}) ?)*({axis})( ?({_AXIS_AFFIX}))*")
    for axis in ("longitude|latitude|lon|long|lng|lat|easting|northing", "[xy]")
)
_DATE_NAME = re.compile(
    r"date|datum|fecha|time|\b(day|data|when|jd|observed|sampled|acquired|created)\b| (at|on)$"
)

TextsByDigest = dict[float, str]
"""Some values of a categorical column, by their digests."""


class Vocabulary:
    """The texts that tasks have sampled from each categorical feature among `feature_names`."""

    def __init__(self, feature_names: list[str]) -> None:
        self._feature_names = feature_names
        self._texts: defaultdict[int, TextsByDigest] = defaultdict(dict)

    def add_texts(self, texts_by_feature: dict[int, TextsByDigest]) -> None:
        """Merge one task's `texts_by_feature`, which is keyed by feature index."""
        for feature, texts in texts_by_feature.items():
            self._texts[feature] |= texts
            if len(self._texts[feature]) > _MAX_DISTINCT_TEXTS:
                raise build_cardinality_error(self._feature_names[feature], list(texts.values()))

    def encode_rows(self, rows: Floats) -> dict[int, tuple[str, ...]]:
        """Replace the digests in `rows` with category indices; return the categories by feature."""
        return {feature: self._encode_column(feature, rows[:, feature]) for feature in self._texts}

    def _encode_column(self, feature: int, column: Floats) -> tuple[str, ...]:
        is_present = ~np.isnan(column)
        distinct, inverse, counts = np.unique(
            column[is_present], return_inverse=True, return_counts=True
        )
        texts = [self._texts[feature][digest] for digest in distinct.tolist()]
        row_counts = dict(zip(texts, counts.tolist(), strict=True))
        categories = choose_categories(self._feature_names[feature], row_counts)
        column[is_present] = np.array(encode_categories(categories, texts))[inverse]
        return categories


def get_first_rows(cells: Cells) -> Cells:
    """Return the rows of `cells` from which the roles of the columns are inferred."""
    row_count = min(_MAX_INSPECTED_ROWS, _MAX_INSPECTED_CELLS // cells.table.num_columns)
    return replace(cells, table=cells.table.slice(0, max(row_count, _MIN_INSPECTED_ROWS)))


def is_category(cells: Cells, column_index: int) -> bool:
    """Return whether the column of `cells` at `column_index` holds mostly text."""
    column = cells.decode_column(column_index)
    fraction = compute_numeric_fraction(column) if is_string_type(column.type) else None
    return fraction is not None and fraction < 0.5


def get_exclusion_reason(cells: Cells, column_index: int) -> str | None:
    """Return what the column of `cells` at `column_index` holds, or None if it is a feature."""
    if cells.get_column_name(column_index) in cells.partition_columns:
        return "directory names"
    name = _split_words(cells.get_column_name(column_index))
    if _CLASS_NAME.fullmatch(name):
        return "classes"
    if _COORDINATE_NAME.fullmatch(name):
        return "coordinates"
    if _SPLIT_NAME.fullmatch(name):
        return "random splits"
    try:
        column = cells.decode_column(column_index)
    except InputError as error:
        logger.debug("Excluding a binary column, such as a geometry: %s", error)
        return "no numbers"
    if is_string_type(column.type):
        if reason := _classify_strings(name, column):
            return reason
    elif not is_numeric_type(column.type):
        return "dates" if pa.types.is_temporal(column.type) else "no numbers"
    numbers = cells.read_matrix([column_index])[:, 0]
    return _classify_numbers(name, numbers[np.isfinite(numbers)])


def compute_digests(texts: list[str]) -> Floats:
    """Return an integer digest of each of `texts`, which is the same in every process."""
    hashes = (blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest() for text in texts)
    return np.array([int.from_bytes(digest) for digest in hashes], np.float64)


def collect_texts(cells: Cells, column_index: int, row_indices: Integers) -> TextsByDigest:
    """Return the texts at `row_indices` in the column of `cells` at `column_index`."""
    labels, label_indices = cells.read_labels(column_index)
    texts = [labels[index] for index in np.unique(label_indices[row_indices]) if index >= 0]
    return dict(zip(compute_digests(texts).tolist(), texts, strict=True))


def _classify_strings(name: str, strings: pa.ChunkedArray) -> str | None:
    """Return what a string column holds, or None if it is to be parsed as numbers."""
    fraction = compute_numeric_fraction(pc.utf8_trim(strings, _ANNOTATION_CHARACTERS))
    if fraction is None:
        return "nothing in the first rows"
    if fraction <= _MIN_NUMERIC_FRACTION:
        return "text"
    if fraction < 1 and _IDENTIFIER_NAME.fullmatch(name):
        return "identifiers"
    if pc.any(pc.match_substring_regex(strings, r"^\s*0\d+\s*$")).as_py():
        return "identifiers"  # only they keep leading zeros
    return None


def _classify_numbers(name: str, numbers: Floats) -> str | None:
    """Return what a column with the finite `numbers` holds, or None if they are measurements."""
    if not len(numbers):
        return "nothing in the first rows"
    is_integral = not (numbers % 1).any()
    if is_integral and _IDENTIFIER_NAME.fullmatch(name):
        return "identifiers"
    if _DATE_NAME.search(name) and numbers.min() >= _MIN_SERIAL_DATE:
        return "dates"
    if len(numbers) < _MIN_INSPECTED_ROWS:
        return None
    if is_integral and _are_calendar_dates(numbers):
        return "dates"
    if is_integral and _is_row_counter(name, numbers):
        return "identifiers"
    if _XY_NAME.fullmatch(name) and _is_far_from_origin(numbers):
        return "coordinates"
    return None


def _are_calendar_dates(numbers: Floats) -> bool:
    """Return whether all `numbers` have the form YYYYMMDD."""
    year, month, day = numbers // 10_000, numbers // 100 % 100, numbers % 100
    ranges = (year, 1900, 2100), (month, 1, 12), (day, 1, 31)
    return all(low <= values.min() and values.max() <= high for values, low, high in ranges)


def _is_row_counter(name: str, numbers: Floats) -> bool:
    """Return whether `numbers` are unique, and either consecutive or named as a counter."""
    steps = np.diff(np.sort(numbers))
    if not steps.all():
        return False
    return bool((steps == 1).mean() >= _MIN_UNIT_STEP_FRACTION or _COUNTER_NAME.fullmatch(name))


def _is_far_from_origin(numbers: Floats) -> bool:
    return bool(abs(numbers.mean()) >= min(_MIN_MAP_COORDINATE, 10 * float(numbers.std())))


def _split_words(name: str) -> str:
    """Return `plotID` and `Plot_ID` as `plot id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold()
