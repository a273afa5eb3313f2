"""Finding row boundaries from the middle of a CSV file, although quoted cells may hold line breaks.

Doubled quotes change nothing, so only a run of an odd number of quotes matters, and the bytes
around it nearly always determine its effect:

    ,"a     only after a separator: it opens the cell
    a",     after other text: it closes a cell, or is a literal as in `5" pipe`
    ,",     between separators: it opens a cell, or closes the open one

So whether an offset is inside quotes follows from the nearest runs, and no task reads the whole
file.
"""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Protocol

import numpy as np

from leansvm.arrays import Integers, Mask
from leansvm.errors import InputError

MAX_CELL_BYTES = 4 << 20
"""The size limit of a cell with line breaks. If no quote lies this far ahead, none is open."""

_READ_AHEAD_BYTES = 64 << 10  # past a chunk's end, which its last row seldom exceeds
_READ_GROWTH_FACTOR = 4  # of each further read, so that a long search takes few requests
_QUOTE = ord('"')


class ByteSource(Protocol):
    """Random access to the bytes of a file."""

    @property
    def size(self) -> int:
        """The number of bytes."""

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop`."""


class UnclosedQuoteError(Exception):
    """The quote at the byte `offset` opens a cell that is not closed properly."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class _QuoteRuns(NamedTuple):
    """The offset of each odd run of quotes, and whether a separator precedes and follows it."""

    offsets: Integers
    starts_cell: Mask
    ends_cell: Mask

    @property
    def is_unambiguous(self) -> Mask:
        """Which runs have the same effect whatever precedes them."""
        return ~(self.starts_cell & self.ends_cell)

    def compute_states(self, *, starts_quoted: bool) -> Mask:
        """Return whether a quoted cell is open before each run, and after the last."""
        opens = np.concatenate([[starts_quoted], self.starts_cell])
        is_unambiguous = np.concatenate([[True], self.is_unambiguous])
        indices = np.arange(len(opens))
        last_unambiguous = np.maximum.accumulate(np.where(is_unambiguous, indices, 0))
        return np.asarray(opens[last_unambiguous] ^ ((indices - last_unambiguous) % 2 == 1))


@dataclass(frozen=True)
class RowScanner:
    """Reads whole rows from `source`, whose first row below the header is at `body_offset`.

    `delimiter` and `newline` are one byte each. A cell with line breaks holds at most
    `max_cell_bytes`, and the first read goes `read_ahead_bytes` past the requested range.
    """

    source: ByteSource
    body_offset: int
    delimiter: bytes
    newline: bytes
    _: KW_ONLY
    max_cell_bytes: int = MAX_CELL_BYTES
    read_ahead_bytes: int = _READ_AHEAD_BYTES

    def get_initial_range(self, start: int, stop: int) -> tuple[int, int]:
        """Return the byte range that nearly always suffices for `read_rows(start, stop)`."""
        end = max(stop, start + self.max_cell_bytes) + self.read_ahead_bytes
        # The byte before `start` may end a row.
        return max(start - 1, self.body_offset), min(end, self.source.size)

    def read_rows(self, start: int, stop: int) -> tuple[int, bytes]:
        """Return the offset and the bytes of the rows that begin from `start` up to `stop`.

        Raises `UnclosedQuoteError` if one of them leaves a quote open.
        """
        offset, end = self.get_initial_range(start, stop)
        data, read_size = self.source.read_range(offset, end), self.read_ahead_bytes
        while True:
            end = offset + len(data)
            is_eof = end >= self.source.size
            lines = data + self.newline if is_eof else data[: data.rfind(self.newline) + 1]
            if bounds := self._find_bounds(lines, offset, start, stop, is_eof=is_eof):
                return offset + bounds[0], data[bounds[0] : bounds[1]]
            read_size *= _READ_GROWTH_FACTOR
            data += self.source.read_range(end, min(end + read_size, self.source.size))

    def _find_bounds(
        self, lines: bytes, offset: int, start: int, stop: int, *, is_eof: bool
    ) -> tuple[int, int] | None:
        """Find those rows in the whole `lines` read from `offset`; None if more must be read."""
        begin = self._find_first_line(lines, start)
        if offset + begin >= stop:
            return begin, begin
        if not is_eof and len(lines) < begin + self.max_cell_bytes:
            return None
        runs = self._find_quote_runs(lines, begin)
        starts_quoted = start > self.body_offset and self._is_quoted(offset + begin, runs)
        is_quoted = runs.compute_states(starts_quoted=starts_quoted)
        if starts_quoted:  # the incomplete row belongs to the previous chunk
            begin = self._find_row_end(lines, begin, runs, is_quoted) or len(lines)
        end = self._find_row_end(lines, stop - 1 - offset, runs, is_quoted)
        unclosed = self._find_unclosed_quote(lines, runs, is_quoted, begin, end, is_eof=is_eof)
        if unclosed is not None:
            raise UnclosedQuoteError(offset + unclosed)
        if end is None and not is_eof:
            return None
        return begin, max(begin, end or 0)

    def _find_first_line(self, data: bytes, start: int) -> int:
        """Return the index of the first whole line in `data`, which was read for `start`."""
        return 0 if start == self.body_offset else data.find(self.newline) + 1

    def _is_quoted(self, line_offset: int, following_runs: _QuoteRuns) -> bool:
        """Return whether the line at `line_offset` begins inside a quoted cell."""
        if not len(following_runs.offsets):
            return False
        if following_runs.starts_cell[0] and not following_runs.ends_cell[0]:
            return False
        start, read_size, preceding = line_offset, self.read_ahead_bytes, b""
        while True:
            start, stop = max(start - read_size, self.body_offset), start
            preceding = self.source.read_range(start, stop) + preceding
            runs = self._find_quote_runs(preceding, self._find_first_line(preceding, start))
            is_past_limit = not len(runs.offsets) and len(preceding) > 2 * self.max_cell_bytes
            if start == self.body_offset or runs.is_unambiguous.any() or is_past_limit:
                return bool(runs.compute_states(starts_quoted=False)[-1])
            read_size *= _READ_GROWTH_FACTOR

    def _find_quote_runs(self, lines: bytes, begin: int) -> _QuoteRuns:
        """Find the odd runs of quotes in the whole `lines`, from the line at index `begin`."""
        codes = np.frombuffer(lines, np.uint8)
        quotes = np.empty(0, np.intp)
        if lines.find(b'"', begin) >= 0:
            quotes = begin + np.flatnonzero(codes[begin:] == _QUOTE)
        # Before the first byte, index −1 finds the line break that ends the last line.
        firsts, lasts = quotes[codes[quotes - 1] != _QUOTE], quotes[codes[quotes + 1] != _QUOTE]
        is_odd = (lasts - firsts) % 2 == 0
        firsts, lasts = firsts[is_odd], lasts[is_odd]
        is_separator = np.isin(np.arange(256), list(self.delimiter + b"\r\n"))
        return _QuoteRuns(firsts, is_separator[codes[firsts - 1]], is_separator[codes[lasts + 1]])

    def _find_row_end(
        self, lines: bytes, start: int, runs: _QuoteRuns, is_quoted: Mask
    ) -> int | None:
        """Return the index after the first unquoted line break from `start`, if there is one."""
        while (end := lines.find(self.newline, start)) >= 0:
            next_run = int(np.searchsorted(runs.offsets, end))
            if not is_quoted[next_run]:
                return end + 1
            if next_run == len(runs.offsets):
                break
            start = int(runs.offsets[next_run])
        return None

    def _find_unclosed_quote(
        self,
        lines: bytes,
        runs: _QuoteRuns,
        is_quoted: Mask,
        begin: int,
        end: int | None,
        *,
        is_eof: bool,
    ) -> int | None:
        """Return the index of the first unclosed quote between `begin` and `end`, if any.

        A quote is unclosed if another cell opens before it closes, or if its cell has several
        lines and is either too long or has text after its closing quote.
        """
        in_range = slice(*np.searchsorted(runs.offsets, [begin, end or len(lines)]))
        opening = in_range.start + np.flatnonzero(runs.starts_cell[in_range] & ~is_quoted[in_range])
        # The end of `lines` counts as one more run, which closes a cell except at the file's end.
        starts, stops = runs.offsets[opening], np.append(runs.offsets, len(lines))[opening + 1]
        closes_cell = np.append(runs.ends_cell, not is_eof)[opening + 1]
        opens_another = np.append(runs.starts_cell, False)[opening + 1] & ~closes_cell
        for index in np.flatnonzero(~closes_cell | (stops - starts > self.max_cell_bytes)):
            if opens_another[index] or lines.find(self.newline, starts[index], stops[index]) >= 0:
                return int(starts[index])
        return None


def build_unclosed_quote_error(source_name: str, line_number: int) -> InputError:
    """Return the error for an unclosed quote at `line_number` of the file `source_name`."""
    return InputError(
        f"{source_name}, line {line_number:,} opens a quote that is not closed at the end of its "
        'cell; close it, and write a quote within it as "". A cell of several lines may hold '
        f"{MAX_CELL_BYTES >> 20} MB"
    )
