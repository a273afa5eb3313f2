"""Inferring a CSV's layout from its first rows: the delimiter, the header and the decimal mark."""

import codecs
import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leansvm.errors import InputError
from leansvm.model.schema import normalize_name
from leansvm.table.cells import NumberFormat, infer_decimal_mark
from leansvm.table.csv.quotes import ByteSource, build_unclosed_quote_error

logger = logging.getLogger(__name__)

_INITIAL_HEAD_BYTES = 32 << 10  # some hundred rows of a typical table
_MAX_HEAD_BYTES = 32 << 20  # no real header is longer
_MIN_LINE_COUNT = 20  # enough to outvote the lines of a title
_MAX_RECORD_COUNT = 300  # enough to show the decimal mark, unless nearly all numbers are integers
_MAX_CELL_COUNT = 20_000  # Python inspects each cell, so fewer rows of a wide table are sniffed
_MAX_TITLE_ROWS = 50  # above the header
_DELIMITERS = ",|;\t"  # in order of preference, for ties


@dataclass(frozen=True)
class Dialect:
    """What an output CSV keeps of its input: `delimiter`, `newline` and any byte order mark."""

    delimiter: str = ","
    newline: str = "\n"
    has_byte_order_mark: bool = False


class Layout(NamedTuple):
    """A CSV's format. Its rows begin at `body_offset`, and average about `bytes_per_row`."""

    dialect: Dialect
    number_format: NumberFormat
    header: list[str]
    body_offset: int
    bytes_per_row: float


class _Record(NamedTuple):
    """A row that occupies the lines from index `start_line` up to `stop_line`."""

    cells: list[str]
    start_line: int
    stop_line: int


class _Candidate(NamedTuple):
    """The `records` from the header on, as `delimiter` splits them. The greatest `score` wins."""

    delimiter: str
    records: list[_Record]
    score: tuple[float, ...]


def sniff_layout(
    source: ByteSource, source_name: str, expected_names: Sequence[str], decimal_mark: str | None
) -> Layout:
    """Infer the layout of the CSV in `source`, which error messages call `source_name`.

    A row with any of `expected_names` is the header. `decimal_mark` is inferred if it is None.
    """
    head = _read_head(source)
    raw_lines = head.splitlines(keepends=True)[: None if len(head) == source.size else -1]
    check_utf8(b"".join(raw_lines), source_name, lambda: 1)
    if b"\0" in head:  # valid UTF-8, but invisible in any later message about a name or a cell
        raise InputError(f"{source_name} holds NUL characters; save it as CSV UTF-8")
    lines = [line.decode("utf-8-sig") for line in raw_lines]
    name_keys = {normalize_name(name) for name in expected_names}
    candidates = (_evaluate_delimiter(lines, delimiter, name_keys) for delimiter in _DELIMITERS)
    delimiter, records, _ = max(candidates, key=lambda candidate: candidate.score)
    if not records:
        raise InputError(f"{source_name} is empty")

    (header, start_line, stop_line), *rows = records
    if stop_line - start_line > 1 and not _is_well_quoted(lines[start_line:stop_line], delimiter):
        raise build_unclosed_quote_error(source_name, start_line + 1)
    if not name_keys and any(re.fullmatch(r"[-+]?\d+[.,]\d+", cell.strip()) for cell in header):
        raise InputError(f"{source_name} seems to have no header row; add one")
    last_line = lines[stop_line - 1]
    newline = last_line.removeprefix(last_line.rstrip("\r\n")) or "\n"
    decimal_mark = decimal_mark or infer_decimal_mark(cell for row in rows for cell in row.cells)
    logger.debug(
        "%s has the delimiter %r, the decimal mark %r, and its header on line %d",
        source_name,
        delimiter,
        decimal_mark,
        start_line + 1,
    )
    return Layout(
        Dialect(delimiter, newline, has_byte_order_mark=head.startswith(codecs.BOM_UTF8)),
        NumberFormat(decimal_mark, is_comma_likely=delimiter == ";"),
        header,
        body_offset=sum(map(len, raw_lines[:stop_line])),
        bytes_per_row=len(head) / len(lines),
    )


def check_utf8(data: bytes, source_name: str, get_first_line: Callable[[], int]) -> None:
    """Raise `InputError` unless `data`, which is whole lines of `source_name`, is UTF-8.

    `get_first_line` returns the number of the first line, and is called only for an error.
    """
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line_number = get_first_line() + len(data[: error.start + 1].splitlines()) - 1
        raise InputError(
            f"{source_name} is not UTF-8 text: line {line_number:,} has the byte "
            f"{data[error.start]:#04x}; save it as CSV UTF-8. The name of a gzipped file must end "
            "in .csv.gz"
        ) from None


def _read_head(source: ByteSource) -> bytes:
    """Return the first `_MIN_LINE_COUNT` lines or more of `source`."""
    head, stop = b"", _INITIAL_HEAD_BYTES
    max_size = min(source.size, _MAX_HEAD_BYTES)
    while len(head) < max_size and len(head.splitlines()) < _MIN_LINE_COUNT:
        head += source.read_range(len(head), min(stop, source.size))
        stop *= 4
    return head


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        return bool(list(csv.reader(lines, delimiter=delimiter, strict=True)))
    except csv.Error:
        return False


def _evaluate_delimiter(lines: list[str], delimiter: str, name_keys: set[str]) -> _Candidate:
    """Split `lines` at `delimiter`, find the header, and score how consistent the rows are."""
    records = _pad_records(_parse_records(lines, delimiter))
    if not records:
        return _Candidate(delimiter, [], (-1,))
    width = _get_modal_width(records)
    header_index, match_count = _find_header(records, width, name_keys)
    table = records[header_index:]
    header_width = len(table[0].cells)
    consistent_fraction = sum(len(record.cells) == header_width for record in table) / len(records)
    score = match_count, width > 1, round(consistent_fraction, 1), header_width
    return _Candidate(delimiter, table, score)


def _parse_records(lines: list[str], delimiter: str) -> list[_Record]:
    """Return the first rows that are not blank."""
    reader, records = csv.reader(lines, delimiter=delimiter), list[_Record]()
    start_line = 0
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                records.append(_Record(row, start_line, reader.line_num))
            start_line = reader.line_num
            is_wide = len(records) >= _MIN_LINE_COUNT and len(records) * len(row) > _MAX_CELL_COUNT
            if len(records) == _MAX_RECORD_COUNT or is_wide:
                break
    except csv.Error as error:  # a cell exceeds this reader's limit; the rows above it suffice
        logger.debug("Sniffing stopped at line %d: %s", start_line + 1, error)
    return records


def _get_modal_width(records: list[_Record]) -> int:
    """Return the most common cell count, and of equally common ones the greatest."""
    frequencies = Counter(len(record.cells) for record in records)
    return max(frequencies, key=lambda width: (frequencies[width], width), default=0)


def _pad_records(records: list[_Record]) -> list[_Record]:
    """If every row ends in a delimiter, append an empty cell to a header that does not."""
    width = _get_modal_width(records)
    if any(record.cells[-1].strip() for record in records if len(record.cells) == width):
        return records
    return [
        record._replace(cells=[*record.cells, ""]) if len(record.cells) == width - 1 else record
        for record in records
    ]


def _find_header(records: list[_Record], width: int, name_keys: set[str]) -> tuple[int, int]:
    """Return the index of the header in `records`, and how many of `name_keys` it has.

    If no row has any, the header is the first row of `width` cells that is more than half filled.
    """
    rows = [record.cells for record in records[:_MAX_TITLE_ROWS]]
    for min_width in (width, width - 1):  # R writes no name above its row names
        match_counts = [
            len(name_keys & set(map(normalize_name, row))) if len(row) >= min_width else 0
            for row in rows
        ]
        if any(match_counts):
            return int(np.argmax(match_counts)), max(match_counts)
    is_filled = [
        len(row) == width and 2 * sum(bool(cell.strip()) for cell in row) > width for row in rows
    ]
    return int(np.argmax(is_filled)), 0
