"""The task that classifies one chunk of a table, and the formats in which it encodes the result.

Each task encodes its rows as blobs. An output file is a list of segments: literal bytes, and the
keys of blobs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
lazy from isal import igzip

from leansvm.arrays import Floats, Mask
from leansvm.config.options import ClassifyOptions
from leansvm.model.predictor import Counts, Predictor
from leansvm.output.checkpoints import BlobIndex, ChunkResult, Segment
from leansvm.table.cells import Cells, from_numpy
from leansvm.table.chunks import Chunk, fetch_chunk
from leansvm.table.columns import FeatureColumns
from leansvm.table.csv.sniffing import Dialect
from leansvm.table.files import PARQUET_SUFFIXES
lazy from leansvm.table.csv.writer import encode_header, encode_rows
lazy from leansvm.table.parquet.writer import MAGIC, encode_parquet, join_footers

_GZIP_LEVEL = 1  # higher levels take several times as long, to save a few percent
_DRIFT_SAMPLE_SIZE = 2_000  # rows of each batch


@dataclass(frozen=True)
class CsvFormat:
    """CSV in `dialect`, after `header`. If `is_gzipped`, each segment is a gzip member."""

    dialect: Dialect
    header: bytes
    is_gzipped: bool

    def encode(self, key: str, tables: Iterable[Any]) -> dict[str, bytes]:
        """Return the rows of the Arrow `tables` as the blob `key`."""
        return {key: b"".join(self._compress(encode_rows(table, self.dialect)) for table in tables)}

    def build_segments(self, keys: Sequence[str], blobs: BlobIndex) -> list[Segment]:
        """Return the segments of the file with the rows of the chunks `keys`. `blobs` is unused."""
        return [self._compress(self.header), *keys]

    def _compress(self, data: bytes) -> bytes:
        return igzip.compress(data, _GZIP_LEVEL, mtime=0) if self.is_gzipped else data


class ParquetFormat:
    """Parquet. The chunks' row groups are concatenated, and only their footers are merged."""

    def encode(self, key: str, tables: Iterable[Any]) -> dict[str, bytes]:
        """Return the row groups of the Arrow `tables` as the blob `key`, and the footer too."""
        row_groups, footer = encode_parquet(tables)
        return {key: row_groups, _get_footer_key(key): footer}

    def build_segments(self, keys: Sequence[str], blobs: BlobIndex) -> list[Segment]:
        """Return the segments of the file with the rows of the chunks `keys`, stored in `blobs`."""
        footer_keys = [_get_footer_key(key) for key in keys]
        if len(keys) == 1:
            return [MAGIC, *keys, *footer_keys]
        footers = blobs.read_blobs(footer_keys)
        footer = join_footers((footers[key] for key in footer_keys), map(blobs.get_size, keys))
        return [MAGIC, *keys, footer]


@dataclass(frozen=True)
class ChunkPredictor:
    """Reads a chunk's `columns`, appends predictions, and encodes the rows in `output_format`.

    Attributes
    ----------
    options : which results to append.
    labels : an Arrow array of the value to write for each class.
    added : the names of the appended columns, from `get_output_columns`.
    typed : the indices of the text columns to write as numbers.
    """

    columns: FeatureColumns
    predictor: Predictor
    options: ClassifyOptions
    labels: Any
    output_columns: list[str]
    numeric_columns: list[int]
    output_format: CsvFormat | ParquetFormat

    def __call__(self, task: tuple[str, Chunk]) -> ChunkResult:
        """Return the blobs and counts of `task`: a key for the blobs, and a chunk."""
        key, chunk = task
        counts = Counts()

        def generate_tables() -> Iterator[Any]:  # so that one batch at a time is in memory
            nonlocal counts
            for cells in chunk.read_batches():
                table, batch_counts = self._classify_batch(cells)
                counts += batch_counts
                yield table

        with fetch_chunk(chunk):
            blobs = self.output_format.encode(key, generate_tables())
        return ChunkResult(blobs, counts)

    def _classify_batch(self, cells: Cells) -> tuple[Any, Counts]:
        """Return the Arrow table of `cells` with the results appended, and its counts."""
        rows, completeness = self.columns.read_rows(cells)
        valid = ~completeness.invalid
        counts = (
            completeness.counts
            + self.predictor.count_out_of_distribution(sample_valid_rows(rows, valid))
            + self.columns.count_categories(cells, rows)
        )
        arrays, fields = cells.table.columns, list(cells.table.schema)
        for column in self.numeric_columns:
            numbers = cells.read_matrix([column])[:, 0]
            arrays[column] = from_numpy(numbers, ~np.isnan(numbers))
            fields[column] = fields[column].with_type(arrays[column].type)
        for name, array in zip(
            self.output_columns, self._predict_columns(rows, valid), strict=True
        ):
            arrays.append(array)
            fields.append(pa.field(name, array.type))
        schema = pa.schema(fields, cells.table.schema.metadata)
        return pa.Table.from_arrays(arrays, schema=schema), counts

    def _predict_columns(self, rows: Floats, valid: Mask) -> list[Any]:
        """Return the Arrow arrays to append, which are null where a row is not `valid`."""
        options, class_count, row_count = self.options, len(self.labels), len(rows)
        confidence = np.empty(row_count, np.float32) if options.confidence else None
        probabilities = (
            np.empty((class_count, row_count), np.float32) if options.probabilities else None
        )
        class_indices = self.predictor.compute_indices(
            rows, confidence=confidence, probabilities=probabilities
        )
        valid = valid & (class_indices < class_count)
        arrays = [self.labels.take(from_numpy(class_indices, valid))]
        if confidence is not None:
            arrays.append(_to_percentages(confidence, valid))
        if options.novelty:
            arrays.append(from_numpy(self.predictor.compute_novelty(rows), valid))
        if probabilities is not None:
            arrays += [_to_percentages(column, valid) for column in probabilities]
        return arrays


def create_format(
    suffix: str, column_names: list[str], input_dialect: Dialect | None
) -> CsvFormat | ParquetFormat:
    """Return the format for an output with `suffix` and `column_names`.

    A CSV output keeps the `input_dialect`, if the input has one.
    """
    if suffix in PARQUET_SUFFIXES:
        return ParquetFormat()
    dialect = input_dialect or Dialect()
    if suffix.startswith(".tsv"):
        dialect = replace(dialect, delimiter="\t")
    return CsvFormat(dialect, encode_header(column_names, dialect), suffix.endswith(".gz"))


def get_output_columns(options: ClassifyOptions, class_names: Sequence[str]) -> list[str]:
    """Return the names of the columns that `options` append for `class_names`, in order."""
    suffixes = ["confidence"] if options.confidence else []
    suffixes += ["novelty"] if options.novelty else []
    suffixes += class_names if options.probabilities else []
    return [options.column, *(f"{options.column}_{suffix}" for suffix in suffixes)]


def sample_valid_rows(rows: Floats, valid: Mask) -> Floats:
    """Return an evenly spaced sample of the `rows` that are `valid`, for the drift check."""
    indices = np.flatnonzero(valid)
    return rows[indices[:: 1 + len(indices) // _DRIFT_SAMPLE_SIZE]]


def _get_footer_key(key: str) -> str:
    return f"{key}.footer"


def _to_percentages(probabilities: Floats, valid: Mask) -> Any:
    """Return an Arrow array of rounded uint8 percentages, which is null where not `valid`."""
    return from_numpy(np.where(valid, probabilities * 100 + 0.5, 0).astype(np.uint8), valid)
