"""Finding the files of a table, and opening them: one CSV or Parquet file, or a directory of them.

Every job uses this module to recognise tables, so only `open_table` imports a table library.
"""

import logging
import re
from collections.abc import Sequence
from urllib.parse import unquote

from leansvm.concurrency import map_concurrently
from leansvm.errors import InputError, format_list
from leansvm.storage.files import (
    ResolvedFile,
    is_directory,
    list_directory,
    resolve_files,
    walk_files,
)
from leansvm.storage.paths import Location
lazy from leansvm.table.chunks import Partition, Table
lazy from leansvm.table.csv.reader import CsvTable
lazy from leansvm.table.parquet.reader import ParquetTable

logger = logging.getLogger(__name__)

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
CSV_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")
TABLE_SUFFIXES = PARQUET_SUFFIXES + CSV_SUFFIXES

_UNREADABLE_PART = re.compile(r"(?i).*\.(csv|tsv|parquet)\.(gz|gzip|zip|bz2|xz|zst)|(part|\d)[^.]*")
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_LOG_DIRECTORIES = {"Delta Lake": "_delta_log", "Hudi": ".hoodie"}  # by table format


def get_table_suffix(location: Location) -> str | None:
    """Return the suffix that makes `location` a table, such as `.csv.gz`, if it has one."""
    name = location.name.lower()
    return next((suffix for suffix in TABLE_SUFFIXES if name.endswith(suffix)), None)


def get_table_stem(location: Location) -> str:
    """Return the name of `location` without its table suffix."""
    return location.name[: len(location.name) - len(get_table_suffix(location) or "")]


def is_directory_name(output: Location) -> bool:
    """Return whether `output` names a directory of parts, even without a trailing slash."""
    return not output.suffix


def list_table_files(location: Location) -> list[Location]:
    """Return the table files in and below the directory `location`, or else `location` itself.

    In a directory, `.txt` files are documentation. Raises `InputError` for a file that seems to be
    a part of the table but cannot be read as one, since skipping it would drop rows.
    """
    if not is_directory(location):
        return [location]
    suffixes = {file: get_table_suffix(file) for file in walk_files(location)}
    other_names = (file.name for file, suffix in suffixes.items() if not suffix)
    if unreadable_names := [name for name in other_names if _UNREADABLE_PART.fullmatch(name)]:
        raise InputError(
            f"the directory {location} holds {format_list(unreadable_names)}; unpack or rename a "
            "part of the table so that it ends in .csv, .csv.gz or .parquet, and move anything "
            "else out"
        )
    return [file for file, suffix in suffixes.items() if suffix and not suffix.startswith(".txt")]


def open_table(
    location: Location,
    *,
    files: Sequence[ResolvedFile] | None = None,
    expected_names: Sequence[str] = (),
    decimal_mark: str | None = None,
) -> Table:
    """Read the headers or footers of the table at `location`.

    `files` are its resolved files, if the caller has them; otherwise they are listed and resolved.
    A CSV's header is the row with any of `expected_names`. `decimal_mark` is inferred if None.
    """
    if files is None:
        files = resolve_files(list_table_files(location), sidecar_patterns=())
    if not files:
        raise InputError(f"the directory {location} holds no CSV or Parquet files")
    is_parquet = [file.location.suffix in PARQUET_SUFFIXES for file in files]
    if any(is_parquet) and not all(is_parquet):
        raise InputError(
            f"the directory {location} holds both Parquet and CSV files; give one format"
        )
    partitions = _parse_partitions(location, files)
    table: Table
    if all(is_parquet):
        if [file.location for file in files] != [location]:
            _check_no_transaction_log(location, files)
        table = ParquetTable(partitions, str(location), decimal_mark)
    else:
        table = CsvTable(partitions, expected_names, decimal_mark)
    logger.info("Opened %s: %d columns in %d files", location, len(table.column_names), len(files))
    return table


def _parse_partitions(
    root: Location, files: Sequence[ResolvedFile]
) -> dict[ResolvedFile, Partition]:
    """Return each file's partition, with None for the keys that only other files have."""
    partitions = {file: _parse_partition(root, file.location) for file in files}
    defaults = dict.fromkeys(key for partition in partitions.values() for key in partition)
    return {file: defaults | partition for file, partition in partitions.items()}


def _parse_partition(root: Location, location: Location) -> Partition:
    """Return the keys and values in the names of the directories between `root` and `location`."""
    if root in (location, location.parent):
        return {}
    partition = _parse_partition(root, location.parent)
    key, separator, value = map(unquote, location.parent.name.partition("="))
    if separator:
        partition[key] = None if value == _NULL_PARTITION_VALUE else value
    return partition


def _check_no_transaction_log(location: Location, files: Sequence[ResolvedFile]) -> None:
    """Reject a directory of Parquet `files` if only a log records which of their rows are live."""
    directories = {location, *(file.location.parent for file in files)}
    roots = list(set(map(_strip_partitions, directories)))
    for root, table_format in zip(roots, map_concurrently(_find_table_format, roots), strict=True):
        if table_format:
            raise InputError(
                f"{root} holds a table in the {table_format} format, whose files keep deleted rows "
                "and old versions; export its current rows as plain Parquet, and give that"
            )


def _strip_partitions(directory: Location) -> Location:
    """Return the nearest of `directory` and its ancestors that is not named `key=value`."""
    return _strip_partitions(directory.parent) if "=" in directory.name else directory


def _find_table_format(root: Location) -> str | None:
    """Return the name of the format whose transaction log governs `root`, if any."""
    metadata = root.with_name("metadata")
    has_metadata = root.name == "data" and is_directory(metadata)
    if has_metadata and any(
        file.name.endswith(".metadata.json") for file in list_directory(metadata)
    ):
        return "Iceberg"
    return next((name for name, log in _LOG_DIRECTORIES.items() if is_directory(root / log)), None)
