"""A batch of a table's rows as stored, and the parsing of its cells as numbers and labels.

Text is parsed as people and spreadsheets write numbers: with a decimal point or comma, with
thousands separators, and with several spellings of a missing value.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from leansvm.arrays import Floats, Integers, Mask
from leansvm.errors import InputError
from leansvm.model.schema import clean_label

MAX_QUOTED_LENGTH = 80
"""The number of characters of a cell or a row that an error message quotes."""

_MISSING_PATTERN = r"(?i)^(|na|n/a|nan|null|none|nil|\?|-+|–|—|\.|#[a-z/0]+[!?]?)$"
_KEYWORD_PATTERN = r"^(true|false|[-+]?inf(inity)?)$"
_SPACERS = "_'’ \u00a0\u2009\u202f"
_THOUSANDS_SEPARATORS = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}  # by decimal mark
# A thousands separator is valid only before a group of exactly three digits.
_NUMBER_PATTERNS = {
    mark: (
        rf"^[-+]?((\d+|[1-9]\d{{0,2}}({separator}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?$"
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}
_MAX_VOTE_COUNT = 1_000  # cells that vote for a decimal mark


class NumberParseError(Exception):
    """The cell at `row_index` is not a number; `reason` completes "the cell, which ..."."""

    def __init__(self, row_index: int, reason: str) -> None:
        self.row_index, self.reason = row_index, reason


class NumberFormat(NamedTuple):
    """How a table writes numbers.

    `decimal_mark` is None if it is unknown. Each cell must then be unambiguous, as `0,125` is.
    `1,234` never is, and `1.234` is not if `is_comma_likely`.
    """

    decimal_mark: str | None = None
    is_comma_likely: bool = False

    def parse_column(self, strings: Any) -> Any:
        """Return the Arrow column `strings` as float64, with nulls for missing values.

        Raises `NumberParseError` for the first cell that is ambiguous or not a number.
        """
        try:
            return self._parse_plain(strings)
        except pa.ArrowInvalid:
            return self._parse_formatted(_normalize_strings(strings))

    def _parse_plain(self, strings: Any) -> Any:
        """Parse a column that holds only plain numbers, which is several times faster."""
        if self.decimal_mark == "," or (self.is_comma_likely and not self.decimal_mark):
            # A point may be a thousands separator, so it must make the cast fail.
            strings = pc.replace_substring(strings, ".", "_")
        if self.decimal_mark == ",":
            strings = pc.replace_substring(strings, ",", ".")
        return strings.cast(pa.float64())

    def _parse_formatted(self, strings: Any) -> Any:
        """Parse a column with thousands separators, keywords or missing values."""
        if self.decimal_mark:
            literals = _to_literals(strings, self.decimal_mark)
        else:
            with_point, with_comma = _to_literals(strings, "."), _to_literals(strings, ",")
            is_ambiguous = pc.not_equal(with_point, with_comma)
            if not self.is_comma_likely:
                is_ambiguous = pc.and_(is_ambiguous, pc.match_substring(strings, ","))
            if pc.any(is_ambiguous).as_py():
                raise NumberParseError(
                    _find_first(is_ambiguous),
                    "may be a decimal or have a thousands separator; give the decimal mark with "
                    "--decimal . or --decimal ,",
                )
            literals = pc.coalesce(with_point, with_comma)
        if literals.null_count:
            literals = self._fill_keywords(strings, literals)
        return literals.cast(pa.float64())

    def _fill_keywords(self, strings: Any, literals: Any) -> Any:
        """Fill nulls in `literals` from booleans and infinities, and reject any other text."""
        words = pc.if_else(literals.is_null(), pc.utf8_lower(strings), None)
        is_keyword = pc.match_substring_regex(words, _KEYWORD_PATTERN)
        is_missing = pc.match_substring_regex(words, _MISSING_PATTERN)
        is_invalid = pc.invert(pc.or_(is_keyword, is_missing))
        if pc.any(is_invalid).as_py():
            row_index = _find_first(is_invalid)
            if self.decimal_mark and _find_valid_marks(strings[row_index].as_py()):
                raise NumberParseError(
                    row_index,
                    f"is not a number with '{self.decimal_mark}' as its decimal mark; correct the "
                    "cell, or give --decimal",
                )
            raise NumberParseError(row_index, "is not a number; correct the cell, or empty it")
        numbers = pc.replace_substring(pc.replace_substring(words, "true", "1"), "false", "0")
        return pc.coalesce(literals, pc.if_else(is_keyword, numbers, None))


@dataclass(frozen=True)
class Cells:
    """A batch of rows as an Arrow `table`, in which the columns that were not read are null.

    All columns of a CSV are strings. `source_name` names the file in error messages, and
    `find_line` returns a row's line number in a text file, given its index and some of its text.
    `absent_columns` names the columns that only other files of the table have, and
    `partition_columns` those that come from directory names.
    """

    table: Any
    source_name: str
    number_format: NumberFormat
    _: KW_ONLY
    find_line: Callable[[int, str], int] | None = None
    absent_columns: Collection[str] = ()
    partition_columns: Collection[str] = ()

    def __len__(self) -> int:
        return len(self.table)

    def _describe_column(self, column_index: int) -> str:
        return f"{self.source_name}: column {self.get_column_name(column_index)}"

    def get_column_name(self, column_index: int) -> str:
        """Return the name of the column at `column_index`."""
        return str(self.table.field(column_index).name)

    def is_float32(self, column_index: int) -> bool:
        """Return whether the column at `column_index` is stored as float32."""
        return bool(pa.types.is_float32(self.table.field(column_index).type))

    def decode_column(self, column_index: int) -> Any:
        """Return the column at `column_index` without dictionary encoding, and bytes as strings.

        Older Parquet writers store text as bytes. Raises `InputError` if they are not UTF-8.
        """
        column = self.table[column_index]
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not (pa.types.is_binary(column.type) or pa.types.is_string_view(column.type)):
            return column
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            raise InputError(
                f"{self._describe_column(column_index)} is not UTF-8 text; store it as "
                "UTF-8 strings"
            ) from None

    def read_matrix(self, column_indices: Sequence[int]) -> Floats:
        """Return the columns at `column_indices` as (rows, columns), with NaN if missing."""
        matrix = np.empty((len(column_indices), len(self)))
        for out, column_index in zip(matrix, column_indices, strict=True):
            self.read_numbers(column_index, out)
        return matrix.T

    def read_numbers(self, column_index: int, out: Floats) -> None:
        """Fill `out` with the numbers of the column at `column_index`, with NaN if missing."""
        start = 0
        for array in self._get_numeric_column(column_index).chunks:
            out[start : start + len(array)] = _to_numpy(array)
            start += len(array)

    def read_labels(self, column_index: int) -> tuple[list[str], Integers]:
        """Return the distinct labels at `column_index`, and each row's index into them.

        The index of an empty cell is −1.
        """
        column = self._get_required_column(column_index)
        if pa.types.is_nested(column.type):
            raise InputError(
                f"{self._describe_column(column_index)} holds {column.type}, "
                "not one value for each row"
            )
        encoded = pc.dictionary_encode(column, null_encoding="encode").combine_chunks()
        labels = [clean_label(value) for value in encoded.dictionary.to_pylist()]
        indices = [-1 if label is None else index for index, label in enumerate(labels)]
        row_indices = np.array(indices, np.intp)[_to_numpy(encoded.indices)]
        return [label or "" for label in labels], row_indices

    def _get_required_column(self, column_index: int) -> Any:
        """Return a decoded column, which this batch's file must have."""
        if (name := self.get_column_name(column_index)) in self.absent_columns:
            raise InputError(f"{self.source_name} lacks the column {name}, which other files have")
        return self.decode_column(column_index)

    def _get_numeric_column(self, column_index: int) -> Any:
        """Return a column as integers or floats without nulls."""
        column = self._get_required_column(column_index)
        if is_string_type(column.type):
            try:
                column = self.number_format.parse_column(column)
            except NumberParseError as error:
                cell = column[error.row_index].as_py()
                line = f", line {self.find_line(error.row_index, cell):,}" if self.find_line else ""
                raise InputError(
                    f"{self.source_name}{line}: column {self.get_column_name(column_index)} holds "
                    f"'{cell[:MAX_QUOTED_LENGTH]}', which {error.reason}"
                ) from None
        elif not is_numeric_type(column.type) and not pa.types.is_null(column.type):
            raise InputError(
                f"{self._describe_column(column_index)} holds {column.type}, not numbers"
            )
        is_primitive = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if is_primitive and not column.null_count:
            return column
        return column.cast(pa.float64(), safe=False).fill_null(np.nan)


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of most of the unambiguous `cells`, or None if there are none."""
    valid_marks = (_find_valid_marks(cell.strip()) for cell in cells if "." in cell or "," in cell)
    votes = (marks[0] for marks in valid_marks if len(marks) == 1)
    vote_counts = Counter(islice(votes, _MAX_VOTE_COUNT))
    return vote_counts.most_common(1)[0][0] if vote_counts else None


def compute_numeric_fraction(strings: Any) -> float | None:
    """Return the fraction of numbers among the `strings` that are not missing, if any is not."""
    try:
        strings.cast(pa.float64())  # several times faster than the patterns
    except pa.ArrowInvalid:
        strings = _normalize_strings(strings)
        present = strings.filter(pc.invert(pc.match_substring_regex(strings, _MISSING_PATTERN)))
        is_number = pc.match_substring_regex(present, "|".join(_NUMBER_PATTERNS.values()))
        return pc.mean(is_number).as_py() if len(present) else None
    return 1.0 if strings.null_count < len(strings) else None


def from_numpy(values: NDArray[Any], is_valid: Mask) -> Any:
    """Return `values` as an Arrow array that is null where not `is_valid`.

    `pa.array` would import pandas.
    """
    bitmap = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_strings(strings: Sequence[str]) -> Any:
    """Return `strings` as an Arrow array. `pa.array` would import pandas."""
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    return pa.StringArray.from_buffers(len(encoded), *buffers)


def repeat_string(value: str | None, row_count: int) -> Any:
    """Return an Arrow string array that holds `value`, or null, `row_count` times."""
    if value is None:
        return pa.nulls(row_count, pa.string())
    return pa.repeat(from_strings([value])[0], row_count)


def is_string_type(data_type: Any) -> bool:
    """Return whether the Arrow `data_type` holds strings."""
    return bool(pa.types.is_string(data_type) or pa.types.is_large_string(data_type))


def is_numeric_type(data_type: Any) -> bool:
    """Return whether the Arrow `data_type` holds numbers or booleans."""
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(check(data_type) for check in checks)


def _find_valid_marks(cell: str) -> list[str]:
    """Return the decimal marks with which `cell` is a number."""
    cell = cell.replace("−", "-")
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if re.match(pattern, cell)]


def _normalize_strings(strings: Any) -> Any:
    """Trim whitespace, and replace the Unicode minus sign."""
    return pc.replace_substring(pc.utf8_trim_whitespace(strings), "−", "-")


def _to_literals(strings: Any, decimal_mark: str) -> Any:
    """Rewrite the numbers with `decimal_mark` as Arrow parses them. Other cells become null."""
    is_number = pc.match_substring_regex(strings, _NUMBER_PATTERNS[decimal_mark])
    numbers, separator = pc.if_else(is_number, strings, None), _THOUSANDS_SEPARATORS[decimal_mark]
    if pc.any(pc.match_substring_regex(numbers, separator)).as_py():
        numbers = pc.replace_substring_regex(numbers, separator, "")
    return pc.replace_substring(numbers, decimal_mark, ".")


def _find_first(mask: Any) -> int:
    return int(pc.index(mask, True).as_py())


def _to_numpy(array: Any) -> NDArray[Any]:
    """View an Arrow array without nulls. Unlike `array.to_numpy`, DLPack does not import pandas."""
    return np.from_dlpack(array)
