"""Encoding rows as CSV, in the dialect of their input."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from leansvm.arrays import Integers
from leansvm.errors import InputError
from leansvm.table.cells import from_numpy, from_strings
from leansvm.table.csv.sniffing import Dialect
lazy from leansvm.model.samples import Samples


def escape_formula(name: str) -> str:
    """Prefix an apostrophe to a class or band `name` that a spreadsheet would run as a formula."""
    is_formula = re.match(r"[=@+-].", name) and not re.fullmatch(r"[-+]\d+", name)
    return f"'{name}" if is_formula else name


def encode_samples(samples: Samples, row_indices: Integers, label_column: str) -> bytes:
    """Return the `samples` at `row_indices` as a CSV file, with their classes in `label_column`.

    Categories are written as text, and missing values as empty cells.
    """
    columns = []
    for feature, values in zip(samples.features, samples.rows[row_indices].T, strict=True):
        is_present = ~np.isnan(values)
        if feature.categories is None:
            columns.append(from_numpy(values, is_present))
        else:
            categories = from_strings([escape_formula(name) for name in feature.categories])
            category_indices = from_numpy(np.nan_to_num(values).astype(np.intp), is_present)
            columns.append(categories.take(category_indices))
    class_names = (samples.classes[label].name for label in samples.labels[row_indices])
    columns.append(from_strings([escape_formula(name) for name in class_names]))
    names = [escape_formula(feature.label) for feature in samples.features]
    names.append(escape_formula(label_column))
    table = pa.Table.from_arrays(columns, names)
    return encode_header(names, Dialect()) + encode_rows(table, Dialect())


def encode_header(column_names: Sequence[str], dialect: Dialect) -> bytes:
    """Return the first line of a CSV file with `column_names`, in `dialect`."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=dialect.delimiter, lineterminator=dialect.newline)
    writer.writerow(column_names)
    return buffer.getvalue().encode("utf-8-sig" if dialect.has_byte_order_mark else "utf-8")


def encode_rows(table: Any, dialect: Dialect) -> bytes:
    """Return the rows of the Arrow `table` in `dialect`, quoting only the cells that need it.

    Arrow's CSV writer quotes either every string or none. So if any cell needs quotes, the cells
    are joined by its string kernels, which takes twice as long.
    """
    names, special_characters = table.column_names, f'"\r\n{dialect.delimiter}'
    columns = list(map(_format_column, table.columns, names, strict=True))
    if not any(_contains_any(column, special_characters) for column in columns):
        options = arrow_csv.WriteOptions(
            include_header=False,
            delimiter=dialect.delimiter,
            eol=dialect.newline,
            quoting_style="none",
        )
        sink = pa.BufferOutputStream()
        arrow_csv.write_csv(pa.Table.from_arrays(columns, names), sink, options)
        return bytes(sink.getvalue())
    *columns, last_column = (_quote_cells(column, special_characters) for column in columns)
    terminated = _join_strings([last_column, ""], dialect.newline)
    lines = _join_strings([*columns, terminated], dialect.delimiter)
    return b"".join(map(_get_string_data, lines.chunks))


def _format_column(column: Any, name: str) -> Any:
    """Return `column` as strings with 64-bit offsets, since joined rows may exceed 2 GB."""
    try:
        return column.cast(pa.large_string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise InputError(
            f"a CSV cannot hold column {name}, of {column.type}; write Parquet"
        ) from None


def _contains_any(strings: Any, characters: str) -> bool:
    """Search all the bytes of `strings` at once, which is far faster than each cell."""
    data = b"".join(map(_get_string_data, strings.chunks))
    return any(code in data for code in characters.encode())


def _quote_cells(strings: Any, special_characters: str) -> Any:
    """Quote the cells of `strings` that hold any of `special_characters`."""
    if not _contains_any(strings, special_characters):
        return strings
    needs_quotes = pc.match_substring_regex(strings, f"[{special_characters}]")
    quoted = _join_strings(['"', pc.replace_substring(strings, '"', '""'), '"'], "")
    return pc.if_else(needs_quotes, quoted, strings)


def _join_strings(operands: list[Any], separator: str) -> Any:
    """Join columns and constant strings row by row. A null counts as an empty string."""
    arguments = [
        from_strings([operand]).cast(pa.large_string())[0] if isinstance(operand, str) else operand
        for operand in (*operands, separator)
    ]
    return pc.binary_join_element_wise(*arguments, null_handling="replace")


def _get_string_data(array: Any) -> memoryview:
    """Return the concatenated values of a large string `array`, without copying."""
    if not len(array):
        return memoryview(b"")
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)
    return memoryview(data)[offsets[array.offset] : offsets[array.offset + len(array)]]
