"""Reading Parquet files under one schema, in chunks of row groups. Each footer is read once.

`pyarrow.dataset` would combine a directory's files, but it imports pandas, which adds a third to
the time of a small run. Its fragments also read their footer again in every task.

All chunks of a table refer to the same schema, and all chunks of a file to the same footer, so a
pickled list of chunks holds each once. Neither is ever modified, and every read opens its own
stream, so threads can share them.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from leansvm.concurrency import map_concurrently
from leansvm.errors import InputError
from leansvm.storage.files import ResolvedFile
from leansvm.table.cells import Cells, NumberFormat, repeat_string
from leansvm.table.chunks import Chunk, Partition, Table
from leansvm.table.parquet.writer import (
    MAGIC,
    SPARK_SCHEMA_KEY,
    TRAILER_BYTES,
    get_geoarrow_metadata,
    mark_geometry_field,
    parse_footer_size,
)
lazy from leansvm.storage.range_cache import Span

logger = logging.getLogger(__name__)

_CHUNK_CELLS = 4_000_000  # smaller row groups are read together
_MIN_CHUNK_ROWS = 7_500  # each chunk adds all its columns to the footer that the client joins
_MAX_CHUNK_CELLS = 32_000_000  # tasks split a larger local row group, though each decodes its start
_BATCH_CELLS = 16_000_000  # a batch is written as a row group, and small ones enlarge the footer
_INITIAL_TAIL_BYTES = 64 << 10  # holds most footers
_MAX_INITIAL_TAIL_FRACTION = 1 / 16  # of a file, so that little is fetched twice
_PAGE_BUFFER_BYTES = 64 << 10  # for each column, so that a large row group is not read at once
_GEOPARQUET_KEY = b"geo"
_DEFAULT_CRS = "OGC:CRS84"  # in both GeoParquet and Parquet's geometry types


class ParquetTable(Table):
    """The Parquet files that are the keys of `partitions`, as one table named `source_name`.

    `decimal_mark` applies to numbers that are stored as text.
    """

    def __init__(
        self,
        partitions: Mapping[ResolvedFile, Partition],
        source_name: str,
        decimal_mark: str | None,
    ) -> None:
        opened = map_concurrently(lambda file: _open_fragment(file, partitions[file]), partitions)
        self._fragments, schemas = zip(*opened, strict=True)
        self._schema = _unify_schemas(schemas, source_name)
        self._number_format = NumberFormat(decimal_mark)
        for name, count in Counter(self._schema.names).items():
            if count > 1:
                raise InputError(
                    f"{source_name} has {count} columns named {name}; rename all but one"
                )
        super().__init__(list(partitions), self._schema.names, dialect=None)

    def plan_chunks(self, *, chunk_rows: int | None = None) -> list[Chunk]:
        """Combine small row groups and split large ones, to about `chunk_rows` if it is given."""
        column_count = len(self._schema)
        target_rows = chunk_rows or max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // column_count)
        # Tasks that split a remote row group would each fetch all of it.
        default_max_rows = None if self.is_remote else max(1, _MAX_CHUNK_CELLS // column_count)
        selections = [
            (fragment, row_groups, row_range)
            for fragment in self._fragments
            for row_groups, row_range in _batch_row_groups(
                fragment.footer, target_rows, chunk_rows or default_max_rows
            )
        ]
        return [
            _RowGroupChunk(fragment, self._schema, self._number_format, row_groups, row_range)
            for fragment, row_groups, row_range in selections or [(self._fragments[0], [], None)]
        ]


@dataclass(frozen=True)
class _Fragment:
    """One `file` of a table, with its `footer` and the `partition` columns that it lacks."""

    file: ResolvedFile
    footer: Any
    partition: Partition

    @contextmanager
    def open_reader(self) -> Iterator[Any]:
        path = self.file.location.path
        with (
            _translate_errors(self.file),
            pa.OSFile(str(path)) if path else self.file.open() as stream,
        ):
            yield _create_reader(
                stream, metadata=self.footer, pre_buffer=False, buffer_size=_PAGE_BUFFER_BYTES
            )


@dataclass(frozen=True)
class _RowGroupChunk(Chunk):
    """Some `row_groups` of a `fragment`, or the `row_range` of a single one."""

    fragment: _Fragment
    schema: Any
    number_format: NumberFormat
    row_groups: list[int]
    row_range: range | None

    def prefetch(self, column_indices: Sequence[int] | None) -> list[Span]:
        names = set(self._get_stored_names(column_indices))
        byte_ranges = _get_byte_ranges(self.fragment.footer, self.row_groups, names)
        return self.fragment.file.prefetch(byte_ranges)

    def read_batches(
        self, *, column_indices: Sequence[int] | None = None, max_cells: int | None = None
    ) -> Iterator[Cells]:
        names, spans = self._get_stored_names(column_indices), self.prefetch(column_indices)
        batch_rows = max(1, (max_cells or _BATCH_CELLS) // max(1, len(names)))
        with self.fragment.open_reader() as reader:
            for table in self._read_tables(reader, names, batch_rows):
                stored = dict(zip(table.column_names, table.columns, strict=True))
                columns = [self._conform_column(stored, field, len(table)) for field in self.schema]
                yield Cells(
                    pa.Table.from_arrays(columns, schema=self.schema),
                    str(self.fragment.file),
                    self.number_format,
                    absent_columns=set(names) - set(stored),
                    partition_columns=self.fragment.partition,
                )
        del spans  # this reference kept their bytes cached

    def _get_stored_names(self, column_indices: Sequence[int] | None) -> list[str]:
        """Return the distinct names of the requested columns, except partition columns."""
        names = self.schema.names
        if column_indices is not None:
            names = dict.fromkeys([names[index] for index in column_indices])
        return [name for name in names if name not in self.fragment.partition]

    def _read_tables(self, reader: Any, names: list[str], batch_rows: int) -> Iterator[Any]:
        """Yield the chunk's rows as stored, `batch_rows` at a time."""
        if not self.row_groups:
            yield reader.read_row_groups([], names, use_threads=False)
            return
        row_range = self.row_range or range(self.fragment.footer.num_rows)
        offset, batch_rows = 0, min(batch_rows, len(row_range))
        for batch in reader.iter_batches(batch_rows, self.row_groups, names, use_threads=False):
            start = max(offset, row_range.start)
            if offset + len(batch) > start:
                yield pa.Table.from_batches([batch.slice(start - offset, row_range.stop - start)])
            if (offset := offset + len(batch)) >= row_range.stop:
                return

    def _conform_column(self, stored: dict[str, Any], field: Any, row_count: int) -> Any:
        """Return the column for the table's `field`: from the partition, from `stored`, or null."""
        if field.name in self.fragment.partition:
            return repeat_string(self.fragment.partition[field.name], row_count).cast(field.type)
        if (column := stored.get(field.name)) is None:
            return pa.nulls(row_count, field.type)
        try:
            return column if column.type == field.type else column.cast(field.type)
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.fragment.file}: column {field.name} is {column.type}, and would "
                f"change as the {field.type} of the directory's other files; give them all one type"
            ) from None


def _open_fragment(file: ResolvedFile, partition: Partition) -> tuple[_Fragment, Any]:
    """Read the footer of `file`, and return its schema with the columns of `partition` appended."""
    footer_bytes = _read_footer(file)
    with _translate_errors(file):
        reader = _create_reader(pa.BufferReader(MAGIC + footer_bytes))
        footer, schema = reader.metadata, _get_arrow_schema(reader)
    logger.debug("%s has %d rows in %d row groups", file, footer.num_rows, footer.num_row_groups)
    partition = {key: value for key, value in partition.items() if key not in schema.names}
    for key in partition:
        schema = schema.append(pa.field(key, pa.string()))
    return _Fragment(file, footer, partition), schema


def _read_footer(file: ResolvedFile) -> bytes:
    """Return a tail of `file` that holds its footer. pyarrow would fetch a small file whole."""
    size = file.size
    tail_size = max(TRAILER_BYTES, min(_INITIAL_TAIL_BYTES, int(size * _MAX_INITIAL_TAIL_FRACTION)))
    tail = file.read_range(max(0, size - tail_size), size)
    if not tail.endswith(MAGIC) or (footer_size := parse_footer_size(tail)) > size:
        raise InputError(f"cannot read {file} as Parquet; it may be truncated or encrypted")
    if footer_size > len(tail):
        tail = file.read_range(size - footer_size, size - len(tail)) + tail
    return tail


def _create_reader(stream: Any, **options: Any) -> Any:
    # In nanoseconds, the default, Spark's timestamps overflow after the year 2262.
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", **options)


@contextmanager
def _translate_errors(file: ResolvedFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise InputError(f"cannot read {file} as Parquet: {error}") from None


def _batch_row_groups(
    footer: Any, target_rows: int, max_rows: int | None
) -> list[tuple[list[int], range | None]]:
    """Combine row groups up to `target_rows`, and split any above `max_rows` into row ranges."""
    selections: list[tuple[list[int], range | None]] = []
    remaining_rows = 0
    for index in range(footer.num_row_groups):
        row_count = footer.row_group(index).num_rows
        if max_rows and row_count > max_rows:
            starts = range(0, row_count, max_rows)
            selections += [([index], range(start, start + max_rows)) for start in starts]
            remaining_rows = 0
        elif 0 < row_count <= remaining_rows:
            selections[-1][0].append(index)
            remaining_rows -= row_count
        elif row_count:
            selections.append(([index], None))
            remaining_rows = target_rows - row_count
    return selections


def _get_byte_ranges(
    footer: Any, row_groups: list[int], names: set[str]
) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each column with one of `names` in each of `row_groups`."""
    for row_group in map(footer.row_group, row_groups):
        for column in map(row_group.column, range(row_group.num_columns)):
            path = column.path_in_schema
            if path in names or path.partition(".")[0] in names:
                start = column.dictionary_page_offset or column.data_page_offset
                yield start, start + column.total_compressed_size


def _get_arrow_schema(reader: Any) -> Any:
    """Return a file's schema, with the CRS of each native geometry column in its metadata.

    pyarrow reads such a column as plain bytes.
    """
    schema = reader.schema_arrow
    for column in reader.schema:
        if column.physical_type != "BYTE_ARRAY" or column.logical_type.type == "STRING":
            continue
        logical_type = json.loads(column.logical_type.to_json())
        if logical_type["Type"] in ("Geometry", "Geography") and column.path in schema.names:
            metadata = {"crs": logical_type.get("crs", _DEFAULT_CRS)}
            if logical_type["Type"] == "Geography":
                metadata["edges"] = logical_type.get("algorithm", "spherical")
            index = schema.get_field_index(column.path)
            schema = schema.set(index, mark_geometry_field(schema.field(index), metadata))
    return schema


def _unify_schemas(schemas: Sequence[Any], source_name: str) -> Any:
    """Return a schema with the columns of all `schemas`, and metadata that is true of them all."""
    if len(schemas) == 1:
        return schemas[0]
    try:
        unified = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"the columns of {source_name} do not agree: {error}") from None
    for name in [field.name for field in unified if get_geoarrow_metadata(field) is not None]:
        fields = [schema.field(name) for schema in schemas if name in schema.names]
        _check_same_crs([get_geoarrow_metadata(field) for field in fields], source_name)

    metadata = dict(unified.metadata or {})
    documents = [(schema.metadata or {}).get(_GEOPARQUET_KEY) for schema in schemas]
    if documents := [document for document in documents if document is not None]:
        metadata[_GEOPARQUET_KEY] = _merge_geoparquet_metadata(documents, source_name)
    if not all(schema.equals(unified) for schema in schemas):
        metadata.pop(SPARK_SCHEMA_KEY, None)  # it has the first file's types
    common_names = set(unified.names).intersection(*(schema.names for schema in schemas))
    fields = [
        field.with_nullable(field.nullable or field.name not in common_names) for field in unified
    ]
    return pa.schema(fields, metadata)


def _merge_geoparquet_metadata(documents: Sequence[Any], source_name: str) -> bytes:
    """Return GeoParquet metadata with the common CRS, and the union of types and of bounds."""
    try:
        descriptions = [json.loads(document) for document in documents]
        for name, merged in descriptions[0]["columns"].items():
            columns = [description["columns"][name] for description in descriptions]
            _check_same_crs([column.get("crs", _DEFAULT_CRS) for column in columns], source_name)
            types = [column.get("geometry_types") for column in columns]
            merged["geometry_types"] = sorted(set().union(*types)) if all(types) else []
            if bounds := _merge_bounds([column.get("bbox") for column in columns]):
                merged["bbox"] = bounds
            else:
                merged.pop("bbox", None)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"the files of {source_name} do not describe the same geometry columns: {error!r}"
        ) from None
    return json.dumps(descriptions[0]).encode()


def _merge_bounds(boxes: list[Any]) -> list[float] | None:
    """Return the box around all `boxes`, unless one is unknown, has heights or crosses 180°."""
    if not all(box and len(box) == 4 and box[0] <= box[2] for box in boxes):
        return None
    west, south, east, north = zip(*boxes, strict=True)
    return [min(west), min(south), max(east), max(north)]


def _check_same_crs(descriptions: list[Any], source_name: str) -> None:
    """Raise unless the CRSs are equal. PROJJSON is compared by its authority code, if any."""
    identifiers = [crs.get("id", crs) if isinstance(crs, dict) else crs for crs in descriptions]
    if any(identifier != identifiers[0] for identifier in identifiers):
        raise InputError(
            f"the files of {source_name} have geometries in different coordinate systems; "
            "reproject them to one, or classify each separately"
        )
