"""Planning a classified table: its rows and columns as they were, plus the predictions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from leansvm.concurrency import order_quasirandomly
from leansvm.config.options import ClassifyOptions, check_table_options
from leansvm.errors import InputError, format_count, format_list
from leansvm.execution.stages import Plan, Stage
from leansvm.maps.metadata import apply_class_styles
from leansvm.model.model import Model
from leansvm.model.predictor import Counts
from leansvm.model.schema import encode_categories
from leansvm.output.checkpoints import BlobIndex, ChunkResult, Segment
from leansvm.output.manifest import Output
from leansvm.storage.files import ResolvedInput
from leansvm.storage.paths import Location
from leansvm.table.cells import from_numpy, from_strings
from leansvm.table.chunks import (
    Chunk,
    ChunkReference,
    SharedChunks,
    Table,
    probe_files,
    share_chunks,
)
from leansvm.table.columns import FeatureColumns, find_columns
from leansvm.table.csv.writer import escape_formula
from leansvm.table.files import get_table_suffix, is_directory_name, open_table
from leansvm.table.predict import (
    ChunkPredictor,
    CsvFormat,
    ParquetFormat,
    create_format,
    get_output_columns,
    sample_valid_rows,
)
lazy from leansvm.drift.check import check_drift

_DRIFT_CHUNK_COUNT = 4  # read again for the drift check, if the rows look out of distribution
_MAX_PROBED_FILES = 8  # that a worker must show it can open
_MIN_UNKNOWN_ROWS = 100  # fewer may well be one new kind of site, and not another spelling
_PART_DIGITS = 5  # as Spark numbers its parts


def plan_table(
    model: Model,
    source: Location,
    table_input: ResolvedInput,
    output: Output,
    options: ClassifyOptions,
) -> Plan:
    """Return the plan that classifies the table at `source` with `model` into `output`.

    It reads only the headers and footers of the files in `table_input`, and raises for anything
    wrong with them or with `options`.
    """
    target, name = output.location, str(source)
    is_directory = output.has_trailing_slash or is_directory_name(target)
    if not (is_directory or get_table_suffix(target)):
        raise InputError(
            f"the output is {target}; expected a name that ends in .csv, .csv.gz or .parquet, or "
            "in / for a directory of parts"
        )
    check_table_options(options)
    requested = options.bands or model.feature_names
    if len(requested) != len(model.features):
        raise InputError(
            f"bands chooses {len(requested)} columns; expected {len(model.features)} (the model's "
            "feature count)"
        )
    table = open_table(
        source,
        files=table_input.files,
        expected_names=[column for column in requested if isinstance(column, str)],
        decimal_mark=options.decimal,
    )
    suffix = get_table_suffix(target) or get_table_suffix(table.files[0].location) or ".csv"
    column_indices = find_columns(requested, table.column_names, name, "the model's features")
    predictor = _create_chunk_predictor(model, table, name, column_indices, suffix, options)
    chunks = table.plan_chunks(chunk_rows=options.chunk_rows)
    shared_chunks, references = share_chunks(chunks)
    keys = [str(index) for index in range(len(chunks))]
    items = order_quasirandomly(list(zip(keys, references, strict=True)))
    predict = partial(_predict_chunk, predictor, shared_chunks)
    drift_chunks = [chunks[int(key)] for key, _ in items[:_DRIFT_CHUNK_COUNT]]
    keys_by_file = _name_parts(target, keys, suffix) if is_directory else {target: keys}
    return Plan(
        input_name=name,
        unit="rows",
        stages=[Stage(f"Classifying {source.name}", "chunk", predict, items)],
        outputs=[target],
        is_remote=table.is_remote,
        is_directory=is_directory,
        probe_input=partial(probe_files, table.files[:: 1 + len(table.files) // _MAX_PROBED_FILES]),
        check_drift=partial(_check_table_drift, model, predictor.columns, name, drift_chunks),
        review_counts=partial(_review_counts, model, name, options),
        list_segments=partial(_list_segments, predictor.output_format, keys_by_file),
    )


def _create_chunk_predictor(
    model: Model,
    table: Table,
    table_name: str,
    column_indices: list[int],
    suffix: str,
    options: ClassifyOptions,
) -> ChunkPredictor:
    """Return the task that reads features at `column_indices`, and writes the format `suffix`."""
    encoders = {
        index: partial(encode_categories, feature.categories)
        for index, feature in enumerate(model.features)
        if feature.categories is not None
    }
    columns = FeatureColumns(column_indices, options, encoders)
    columns.get_units()  # refuses a wrong scale now, and not in every task
    class_names = [item.name for item in apply_class_styles(model.classes, options.classes)]
    new_names = get_output_columns(options, class_names)
    if existing := [name for name in new_names if name in table.column_names]:
        raise InputError(
            f"{table_name} already has a column {existing[0]}; name another with --column"
        )
    if duplicates := [name for name in new_names if new_names.count(name) > 1]:
        raise InputError(
            f"two new columns would be called {duplicates[0]}; rename that class with --class-name"
        )
    output_format = create_format(suffix, [*table.column_names, *new_names], table.dialect)
    is_csv = isinstance(output_format, CsvFormat)
    labels: Any
    if model.text_labels or any(style.name for style in options.classes.values()):
        labels = from_strings(list(map(escape_formula, class_names)) if is_csv else class_names)
    else:
        labels = from_numpy(model.labels, np.ones(len(model.classes), bool))
    numeric_columns = [
        column for index, column in enumerate(column_indices) if index not in encoders
    ]
    return ChunkPredictor(
        columns,
        model.create_predictor(priors=options.priors, max_missing=options.max_missing),
        options,
        labels,
        new_names,
        numeric_columns if table.dialect and not is_csv else [],
        output_format,
    )


def _name_parts(directory: Location, keys: list[str], suffix: str) -> dict[Location, list[str]]:
    """Return a file in `directory` for each chunk in `keys`, with names that sort in order."""
    digit_count = max(_PART_DIGITS, len(keys[-1]))
    return {directory / f"part-{key.zfill(digit_count)}{suffix}": [key] for key in keys}


def _predict_chunk(
    predictor: ChunkPredictor, chunks: SharedChunks, item: tuple[str, ChunkReference]
) -> ChunkResult:
    key, reference = item
    return predictor((key, chunks.get_chunk(reference)))


def _check_table_drift(
    model: Model, columns: FeatureColumns, table_name: str, chunks: list[Chunk]
) -> None:
    samples = []
    for chunk in chunks:
        for cells in chunk.read_batches(column_indices=columns.column_indices):
            rows, completeness = columns.read_rows(cells)
            samples.append(sample_valid_rows(rows, ~completeness.invalid))
    numbers = [index + 1 for index in columns.column_indices]
    check_drift(
        model, np.concatenate(samples), table_name, units=columns.get_units(), band_numbers=numbers
    )


def _review_counts(
    model: Model, table_name: str, options: ClassifyOptions, counts: Counts
) -> list[str]:
    """Return a note on each feature with unknown categories, or raise if they are most of it."""
    notes = ["A table has no quick-look."] if options.quicklook else []
    for index, feature in enumerate(model.features):
        if not (unknown_count := counts.unknown_categories.get(index)):
            continue
        finding = (
            f"{feature.label} has a value that the model does not know in "
            f"{format_count(unknown_count, 'rows')}; it knows "
            f"{format_list(feature.categories or ())}"
        )
        is_majority = 2 * unknown_count > counts.category_values[index]
        if is_majority and unknown_count >= _MIN_UNKNOWN_ROWS and not options.allow_drift:
            raise InputError(
                f"{table_name}: {finding}. Spell the values as in training, or give "
                "--allow-drift to count them as missing"
            )
        notes.append(f"The column {finding}. Such values count as missing.")
    return notes


def _list_segments(
    output_format: CsvFormat | ParquetFormat,
    keys_by_file: Mapping[Location, Sequence[str]],
    blobs: BlobIndex,
) -> dict[Location, list[Segment]]:
    return {file: output_format.build_segments(keys, blobs) for file, keys in keys_by_file.items()}
