"""Encoding Parquet on workers, and concatenating the results without decoding them.

Encoding is most of the cost of classifying a table, so workers do it. pyarrow cannot append
encoded row groups, but a Parquet file is only its row groups and a Thrift footer that holds their
offsets: the row groups are copied, and their offsets in the footer are shifted.
"""

import json
import logging
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.Thrift import TType
lazy from thrift.protocol.TCompactProtocol import TCompactProtocol
lazy from thrift.transport.TTransport import TMemoryBuffer

logger = logging.getLogger(__name__)

MAGIC = b"PAR1"
"""The bytes that begin and end a Parquet file."""

TRAILER_BYTES = 8
"""The size of a file's trailer: the footer's length, and `MAGIC`."""

SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
"""The metadata key under which Spark keeps its copy of the schema."""

_SPARK_TYPES = {"string": "string", "int64": "long", "uint8": "short"}
# Other programs' copies of the schema, which would hide any added column.
_STALE_SCHEMA_KEY_PREFIXES = (
    b"parquet.avro.",
    b"avro.schema",
    b"parquet.proto.",
    b"iceberg.schema",
    b"thrift.",
)
_EXTENSION_NAME_KEY = b"ARROW:extension:name"
_EXTENSION_METADATA_KEY = b"ARROW:extension:metadata"
_WKB_EXTENSION_NAME = "geoarrow.wkb"

# Field ids from parquet.thrift.
_NUM_ROWS, _ROW_GROUPS = 3, 4  # of FileMetaData
_COLUMNS, _ROW_GROUP_OFFSET, _ORDINAL = 1, 5, 7  # of RowGroup
_COLUMN_CHUNK_OFFSET, _COLUMN_METADATA = 2, 3  # of ColumnChunk
_PAGE_OFFSETS = 9, 10, 11  # of ColumnMetaData
_THRIFT_SCALAR_NAMES = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}

type _ThriftStruct = dict[int, list[Any]]
"""Each field's [type, value] by its id. The value of a list is [item type, items]."""


class _GeometryType(pa.ExtensionType):  # type: ignore[misc]
    """The Arrow type that pyarrow writes as a native geometry column."""

    def __init__(self, storage_type: Any, metadata: bytes) -> None:
        self._metadata = metadata
        super().__init__(storage_type, _WKB_EXTENSION_NAME)

    def __arrow_ext_serialize__(self) -> bytes:
        return self._metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, metadata: bytes) -> _GeometryType:
        return cls(storage_type, metadata)


def encode_parquet(tables: Iterable[Any]) -> tuple[bytes, bytes]:
    """Return the row groups and the footer of a file that holds one or more Arrow `tables`."""
    sink, writer = pa.BufferOutputStream(), None
    for table in tables:
        table = _update_metadata(_restore_geometry_types(table))
        # Page indexes and Bloom filters hold offsets too, which `join_footers` would not shift.
        writer = writer or pq.ParquetWriter(
            sink, table.schema, write_page_index=False, bloom_filter_options=None
        )
        writer.write_table(table)
    assert writer is not None
    writer.close()
    data = memoryview(sink.getvalue())
    footer_offset = len(data) - parse_footer_size(bytes(data[-TRAILER_BYTES:]))
    return bytes(data[len(MAGIC) : footer_offset]), bytes(data[footer_offset:])


def join_footers(footers: Iterable[bytes], sizes: Iterable[int]) -> bytes:
    """Return the footer of a file that concatenates the row groups of several.

    `footers` are those of the files, whose row groups take `sizes` bytes.
    """
    footer: _ThriftStruct = {}
    row_groups, row_count, shift = [], 0, 0
    for encoded_footer, size in zip(footers, sizes, strict=True):
        footer = _read_thrift(TCompactProtocol(TMemoryBuffer(encoded_footer)), TType.STRUCT)
        for row_group in footer[_ROW_GROUPS][1][1]:
            _shift_offsets(row_group, shift)
            row_groups.append(row_group)
        row_count += footer[_NUM_ROWS][1]
        shift += size
    footer[_NUM_ROWS][1], footer[_ROW_GROUPS][1] = row_count, [TType.STRUCT, row_groups]
    buffer = TMemoryBuffer()
    _write_thrift(TCompactProtocol(buffer), TType.STRUCT, footer)
    joined: bytes = buffer.getvalue()
    return joined + len(joined).to_bytes(4, "little") + MAGIC


def parse_footer_size(tail: bytes) -> int:
    """Return the size of the footer, trailer included, of the file that ends in `tail`."""
    return int.from_bytes(tail[-TRAILER_BYTES : -len(MAGIC)], "little") + TRAILER_BYTES


def mark_geometry_field(field: Any, geoarrow_metadata: dict[str, Any]) -> Any:
    """Return `field` as plain bytes, marked to be written as a native geometry column.

    `geoarrow_metadata` holds its CRS and the interpolation of its edges.
    """
    metadata = {
        _EXTENSION_NAME_KEY: _WKB_EXTENSION_NAME,
        _EXTENSION_METADATA_KEY: json.dumps(geoarrow_metadata),
    }
    return field.with_type(getattr(field.type, "storage_type", field.type)).with_metadata(metadata)


def get_geoarrow_metadata(field: Any) -> bytes | None:
    """Return the JSON that describes a geometry `field`, or None for any other field."""
    metadata: dict[bytes, bytes] = field.metadata or {}
    if metadata.get(_EXTENSION_NAME_KEY) != _WKB_EXTENSION_NAME.encode():
        return None
    return metadata.get(_EXTENSION_METADATA_KEY, b"{}")


def _restore_geometry_types(table: Any) -> Any:
    """Give each marked geometry column the type that pyarrow writes natively."""
    for index, field in enumerate(table.schema):
        if (metadata := get_geoarrow_metadata(field)) is not None:
            geometry_type = _GeometryType(field.type, metadata)
            geometry_field = pa.field(field.name, geometry_type, field.nullable)
            table = table.set_column(index, geometry_field, geometry_type.wrap_array(table[index]))
    return table


def _update_metadata(table: Any) -> Any:
    """Add the new columns to Spark's copy of the schema, and drop other programs' copies."""
    metadata = {
        key: value
        for key, value in (table.schema.metadata or {}).items()
        if not key.startswith(_STALE_SCHEMA_KEY_PREFIXES)
    }
    if spark_schema := metadata.pop(SPARK_SCHEMA_KEY, None):
        try:
            metadata[SPARK_SCHEMA_KEY] = _extend_spark_schema(spark_schema, table.schema)
        except (ValueError, KeyError, TypeError) as error:
            logger.debug("Dropping Spark's schema, so that it reads the Parquet schema: %r", error)
    return table.replace_schema_metadata(metadata)


def _extend_spark_schema(spark_json: bytes, schema: Any) -> str:
    spark_schema = json.loads(spark_json)
    existing_names = {field["name"] for field in spark_schema["fields"]}
    spark_schema["fields"] += [
        {"name": name, "type": _SPARK_TYPES[str(data_type)], "nullable": True, "metadata": {}}
        for name, data_type in zip(schema.names, schema.types, strict=True)
        if name not in existing_names
    ]
    return json.dumps(spark_schema)


def _shift_offsets(row_group: _ThriftStruct, shift: int) -> None:
    """Add `shift` to every file offset in `row_group`, and drop its ordinal."""
    row_group.pop(_ORDINAL, None)
    fields = [row_group.get(_ROW_GROUP_OFFSET)]
    for column in row_group[_COLUMNS][1][1]:
        fields.append(column.get(_COLUMN_CHUNK_OFFSET))
        fields += map(column[_COLUMN_METADATA][1].get, _PAGE_OFFSETS)
    for field in fields:
        if field and field[1]:
            field[1] += shift


def _read_thrift(protocol: Any, thrift_type: int) -> Any:
    """Decode a value without its schema, so that unknown fields are preserved."""
    if thrift_type == TType.STRUCT:
        struct: _ThriftStruct = {}
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            _, field_type, field_id = header
            struct[field_id] = [field_type, _read_thrift(protocol, field_type)]
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return struct
    if thrift_type == TType.LIST:
        item_type, item_count = protocol.readListBegin()
        items = [_read_thrift(protocol, item_type) for _ in range(item_count)]
        protocol.readListEnd()
        return [item_type, items]
    return getattr(protocol, f"read{_THRIFT_SCALAR_NAMES[thrift_type]}")()


def _write_thrift(protocol: Any, thrift_type: int, value: Any) -> None:
    """Encode a value that `_read_thrift` returned."""
    if thrift_type == TType.STRUCT:
        protocol.writeStructBegin("")
        for field_id, (field_type, field_value) in value.items():
            protocol.writeFieldBegin("", field_type, field_id)
            _write_thrift(protocol, field_type, field_value)
            protocol.writeFieldEnd()
        protocol.writeFieldStop()
        protocol.writeStructEnd()
    elif thrift_type == TType.LIST:
        item_type, items = value
        protocol.writeListBegin(item_type, len(items))
        for item in items:
            _write_thrift(protocol, item_type, item)
        protocol.writeListEnd()
    else:
        getattr(protocol, f"write{_THRIFT_SCALAR_NAMES[thrift_type]}")(value)
