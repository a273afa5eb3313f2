"""Reading CSV files in chunks that are planned from the file size alone.

Each task finds the row boundaries of its byte range. A gzipped file can be read only from its
start, so the client decompresses it once, and each task takes its rows along.
"""

import io
import logging
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, SupportsBytes
lazy from gzip import BadGzipFile

import pyarrow as pa
from pyarrow import csv as arrow_csv
lazy from isal import igzip, isal_zlib

from leansvm.concurrency import map_concurrently
from leansvm.errors import InputError, format_count, format_list
from leansvm.storage.files import ResolvedFile
from leansvm.table.cells import MAX_QUOTED_LENGTH, Cells, repeat_string
from leansvm.table.chunks import Chunk, Partition, Table
from leansvm.table.csv.quotes import (
    MAX_CELL_BYTES,
    ByteSource,
    RowScanner,
    UnclosedQuoteError,
    build_unclosed_quote_error,
)
from leansvm.table.csv.sniffing import Layout, check_utf8, sniff_layout
lazy from leansvm.storage.range_cache import Span

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2 * MAX_CELL_BYTES  # so that no chunk need read past its end to look for quotes
_EOF_MARKER = "\x1a"  # old programs write it on a last line


class CsvTable(Table):
    """The CSV files that are the keys of `partitions`, as one table.

    `expected_names` and `decimal_mark` are as for `sniff_layout`.
    """

    def __init__(
        self,
        partitions: Mapping[ResolvedFile, Partition],
        expected_names: Sequence[str],
        decimal_mark: str | None,
    ) -> None:
        gzipped_files = {file for file in partitions if file.location.suffix == ".gz"}
        spool = _Spool() if gzipped_files else None

        def open_file(file: ResolvedFile) -> tuple[_FileParser, ResolvedFile | _SpoolSlice]:
            source = spool.decompress_file(file) if spool and file in gzipped_files else file
            layout = sniff_layout(source, str(file), expected_names, decimal_mark)
            partition = {
                key: value for key, value in partitions[file].items() if key not in layout.header
            }
            return _FileParser(str(file), layout, partition), source

        opened = map_concurrently(open_file, partitions)
        reference = opened[0][0]
        self._sources = [(parser.align_columns(reference), source) for parser, source in opened]
        super().__init__(list(partitions), reference.column_names, reference.layout.dialect)

    def plan_chunks(self, *, chunk_rows: int | None = None) -> list[Chunk]:
        """Split each file into equal byte ranges, of about `chunk_rows` rows if it is given."""
        chunks: list[Chunk] = []
        for parser, source in self._sources:
            layout = parser.layout
            body_size = source.size - layout.body_offset
            max_size = int(chunk_rows * layout.bytes_per_row) if chunk_rows else _CHUNK_BYTES
            chunk_count = max(1, -(-body_size // max(1, max_size)))
            byte_ranges = pairwise(
                layout.body_offset + body_size * index // chunk_count
                for index in range(chunk_count + 1)
            )
            if isinstance(source, _SpoolSlice):
                chunks += _split_decompressed_file(parser, source, byte_ranges)
            else:
                chunks += [_RangeChunk(parser, source, *byte_range) for byte_range in byte_ranges]
        return chunks


@dataclass(frozen=True)
class _FileParser:
    """Parses the rows of one file. `column_order` has its index of each column of the table."""

    source_name: str
    layout: Layout
    partition: Partition
    column_order: Sequence[int] = ()

    @property
    def column_names(self) -> list[str]:
        return [*self.layout.header, *self.partition]

    @property
    def newline(self) -> bytes:
        """The last byte of a line ending."""
        return self.layout.dialect.newline[-1].encode()

    def align_columns(self, reference: _FileParser) -> _FileParser:
        """Return a parser that yields the columns in the order of `reference`."""
        names, reference_names = self.column_names, reference.column_names
        if names == reference_names:
            return replace(self, column_order=range(len(names)))
        indices = {name: index for index, name in enumerate(names)}
        if sorted(indices) != sorted(reference_names) or len(indices) < len(names):
            raise InputError(
                f"{self.source_name} has the columns {format_list(names)}, but "
                f"{reference.source_name} has {format_list(reference_names)}"
            )
        return replace(self, column_order=[indices[name] for name in reference_names])

    def create_scanner(self, source: ByteSource) -> RowScanner:
        delimiter = self.layout.dialect.delimiter.encode()
        return RowScanner(source, self.layout.body_offset, delimiter, self.newline)

    def read_rows(self, source: ByteSource, start: int, stop: int) -> tuple[int, bytes]:
        """Return the offset and the bytes of the rows that begin from `start` up to `stop`."""
        try:
            return self.create_scanner(source).read_rows(start, stop)
        except UnclosedQuoteError as error:
            line_number = self.compute_line_number(source, error.offset)
            raise build_unclosed_quote_error(self.source_name, line_number) from None

    def compute_line_number(self, source: ByteSource, offset: int) -> int:
        """Return the number of the line at `offset`, at the cost of reading every byte before."""
        byte_ranges = pairwise([*range(0, offset, _CHUNK_BYTES), offset])
        blocks = (source.read_range(start, stop) for start, stop in byte_ranges)
        return 1 + sum(block.count(self.newline) for block in blocks)

    def parse_rows(
        self, data: bytes, column_indices: Sequence[int] | None, get_first_line: Callable[[], int]
    ) -> Cells:
        """Parse the whole rows in `data`. Only an error calls `get_first_line`."""
        check_utf8(data, self.source_name, get_first_line)
        find_line = partial(_find_line, data, get_first_line)
        order, names, stored_count = self.column_order, self.column_names, len(self.layout.header)
        requested = order if column_indices is None else [order[index] for index in column_indices]
        stored_indices = sorted({index for index in requested if index < stored_count})
        table = self._split_cells(data, stored_indices, find_line)
        columns = dict(zip(map(int, table.column_names), table.columns, strict=True))
        for index, value in enumerate(self.partition.values(), stored_count):
            columns[index] = repeat_string(value, len(table))
        nulls = pa.nulls(len(table))
        return Cells(
            pa.Table.from_arrays(
                [columns.get(index, nulls) for index in order], [names[index] for index in order]
            ),
            self.source_name,
            self.layout.number_format,
            find_line=find_line,
            partition_columns=self.partition,
        )

    def _split_cells(
        self, data: bytes, column_indices: list[int], find_line: Callable[[int, str], int]
    ) -> Any:
        """Return some columns as strings. Each is named by its index, since names may repeat."""
        keys = [str(index) for index in range(len(self.layout.header))]
        delimiter, ragged_rows = self.layout.dialect.delimiter, []

        def skip_if_blank(row: Any) -> str:
            if row.text.strip(f'{delimiter} \t"{_EOF_MARKER}'):
                ragged_rows.append(row)
            return "error" if ragged_rows else "skip"

        try:
            return arrow_csv.read_csv(
                pa.BufferReader(data or b"\n"),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=keys
                ),
                arrow_csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.string()),
                    check_utf8=False,  # `parse_rows` has checked it
                    include_columns=[keys[index] for index in column_indices],
                ),
            )
        except pa.ArrowInvalid as error:
            if not ragged_rows:
                raise InputError(f"cannot read {self.source_name}: {error}") from None
            row = ragged_rows[0]
            raise InputError(
                f"{self.source_name}, line {find_line(row.number - 1, row.text):,} has "
                f"{format_count(row.actual_columns, 'cells')}, not {len(keys)}: "
                f"{row.text[:MAX_QUOTED_LENGTH]}"
            ) from None


@dataclass(frozen=True)
class _RangeChunk(Chunk):
    """The rows of `file` that begin from the byte `start` up to `stop`."""

    parser: _FileParser
    file: ResolvedFile
    start: int
    stop: int

    def prefetch(self, column_indices: Sequence[int] | None) -> list[Span]:
        scanner = self.parser.create_scanner(self.file)
        return self.file.prefetch([scanner.get_initial_range(self.start, self.stop)])

    def read_batches(
        self, *, column_indices: Sequence[int] | None = None, max_cells: int | None = None
    ) -> Iterator[Cells]:
        offset, data = self.parser.read_rows(self.file, self.start, self.stop)
        get_first_line = partial(self.parser.compute_line_number, self.file, offset)
        yield self.parser.parse_rows(data, column_indices, get_first_line)


@dataclass(frozen=True)
class _DecompressedChunk(Chunk):
    """The rows of a gzipped file in `data`, from the line numbered `first_line`."""

    holds_rows = True

    parser: _FileParser
    data: SupportsBytes
    first_line: int

    def prefetch(self, column_indices: Sequence[int] | None) -> list[Span]:
        return []

    def read_batches(
        self, *, column_indices: Sequence[int] | None = None, max_cells: int | None = None
    ) -> Iterator[Cells]:
        yield self.parser.parse_rows(bytes(self.data), column_indices, lambda: self.first_line)


class _Spool:
    """One anonymous temporary file that holds all the decompressed files of a table."""

    def __init__(self) -> None:
        self._stream = tempfile.TemporaryFile()  # noqa: SIM115 - the finalizer closes it
        self._lock = threading.Lock()
        weakref.finalize(self, self._stream.close)

    def decompress_file(self, file: ResolvedFile) -> _SpoolSlice:
        """Append the decompressed bytes of `file`, and return their slice."""
        logger.info("Decompressing %s in %s", file, tempfile.gettempdir())
        with file.open() as compressed, self._lock:
            start = self._stream.seek(0, io.SEEK_END)
            try:
                shutil.copyfileobj(igzip.open(compressed), self._stream)  # type: ignore[no-untyped-call]
            except (EOFError, BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
                raise InputError(f"{file} is cut short or is not gzipped ({error})") from None
            except OSError as error:
                raise InputError(
                    f"cannot decompress {file} in {tempfile.gettempdir()}: "
                    f"{error.strerror}; set TMPDIR to a directory with enough free space"
                ) from None
            return _SpoolSlice(self, start, self._stream.tell())

    def read_range(self, start: int, stop: int) -> bytes:
        with self._lock:
            self._stream.seek(start)
            return self._stream.read(stop - start)


@dataclass(frozen=True)
class _SpoolSlice:
    """A byte range of a `spool`. Workers cannot open the spool, so it is pickled as its bytes."""

    spool: _Spool
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def get_slice(self, start: int, stop: int) -> _SpoolSlice:
        return _SpoolSlice(self.spool, self.start + start, self.start + stop)

    def read_range(self, start: int, stop: int) -> bytes:
        return bytes(self.get_slice(start, stop))

    def __bytes__(self) -> bytes:
        return self.spool.read_range(self.start, self.stop)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)


def _split_decompressed_file(
    parser: _FileParser, source: _SpoolSlice, byte_ranges: Iterable[tuple[int, int]]
) -> Iterator[_DecompressedChunk]:
    """Yield a chunk with the rows that begin in each of `byte_ranges`."""
    line_number = parser.compute_line_number(source, parser.layout.body_offset)
    for start, stop in byte_ranges:
        offset, data = parser.read_rows(source, start, stop)
        yield _DecompressedChunk(parser, source.get_slice(offset, offset + len(data)), line_number)
        line_number += data.count(parser.newline)


def _find_line(data: bytes, get_first_line: Callable[[], int], row_index: int, text: str) -> int:
    """Return the line number of the row of `data` at `row_index`, which holds `text`.

    Blank lines and cells with line breaks put the row on a later line than its index.
    """
    lines = enumerate(data.splitlines(), get_first_line())
    candidates = [(number, line) for number, line in lines if line][row_index:]
    needle = text.encode().splitlines()[0]
    return next((number for number, line in candidates if needle in line), candidates[0][0])
