"""Training samples from the rows of a table."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from leansvm.arrays import Floats
from leansvm.config.options import SourceOptions, check_table_options
from leansvm.errors import InputError, format_count, format_list
from leansvm.execution.executor import Executor
from leansvm.model.samples import Samples, check_feature_count
from leansvm.model.schema import Feature, InputSchema, format_rare_values_note
from leansvm.sampling.labels import DEFAULT_LABEL_FIELDS, find_field
from leansvm.sampling.reservoir import Quota, Reservoir, SampleBatch, SampledRows, count_labels
from leansvm.storage.files import ResolvedFile
from leansvm.storage.paths import Location
from leansvm.table.cells import Cells
from leansvm.table.chunks import (
    Chunk,
    ChunkReference,
    SharedChunks,
    Table,
    fetch_chunk,
    probe_files,
    share_chunks,
)
from leansvm.table.columns import FeatureColumns, find_columns
from leansvm.table.files import open_table
from leansvm.table.roles import (
    TextsByDigest,
    Vocabulary,
    collect_texts,
    compute_digests,
    get_exclusion_reason,
    get_first_rows,
    is_category,
)

logger = logging.getLogger(__name__)

_MAX_BATCH_CELLS = 2_000_000  # most are discarded, so few are held at a time
_ROW_INDEX_BITS = 32  # an ungrouped row's group id is its chunk index, then its row in these bits
_MAX_MISSING_HINT = "--max-missing 0.5 keeps the rows that lack at most half their features"


class _BatchResult(NamedTuple):
    """A `batch` in which each text value is its digest, and those `texts` by feature index.

    `incomplete_count` is the number of labelled rows that are invalid but have some features.
    """

    batch: SampleBatch
    texts: dict[int, TextsByDigest]
    incomplete_count: int


@dataclass(frozen=True)
class _RowSampler:
    """Samples labelled rows. A row without a value in `group_column` is a group by itself."""

    columns: FeatureColumns
    label_column: int
    group_column: int | None

    @property
    def column_indices(self) -> list[int]:
        """The columns that must be read."""
        group_columns = [] if self.group_column is None else [self.group_column]
        return [*self.columns.column_indices, self.label_column, *group_columns]

    def sample_batches(
        self, chunk_index: int, batches: Iterable[Cells], quota: Quota
    ) -> Iterator[_BatchResult]:
        """Yield the sample of each of `batches`, which are all those of one chunk."""
        row_offset = 0
        for cells in batches:
            batch_quota = quota._replace(seed=(*quota.seed, row_offset))
            yield self._sample_batch(cells, chunk_index, row_offset, batch_quota)
            row_offset += len(cells)

    def _sample_batch(
        self, cells: Cells, chunk_index: int, row_offset: int, quota: Quota
    ) -> _BatchResult:
        rows, completeness = self.columns.read_rows(cells)
        label_texts, labels = cells.read_labels(self.label_column)
        has_label = labels >= 0
        has_features = ~completeness.invalid | completeness.incomplete
        valid_indices = np.flatnonzero(has_label & ~completeness.invalid)
        selected, priorities = quota.select_rows(labels[valid_indices])
        indices = valid_indices[selected]

        groups = (chunk_index << _ROW_INDEX_BITS) + row_offset + indices
        if self.group_column is not None:
            group_names, name_indices = cells.read_labels(self.group_column)
            named_groups = -1 - compute_digests(group_names).astype(np.int64)
            name_indices = name_indices[indices]
            groups = np.where(name_indices < 0, groups, named_groups[name_indices])
        positions = np.column_stack(
            [np.full(len(indices), chunk_index), row_offset + indices, np.zeros_like(indices)]
        )
        batch = SampleBatch(
            SampledRows(rows[indices], labels[indices], groups, positions, priorities),
            label_texts,
            count_labels(label_texts, labels[valid_indices]),
            count_labels(label_texts, labels[has_label & completeness.invalid]),
            int(np.count_nonzero(~has_label & has_features)),
        )
        texts = {
            feature: collect_texts(cells, self.columns.column_indices[feature], indices)
            for feature in self.columns.encoders
        }
        incomplete_count = int(np.count_nonzero(has_label & completeness.incomplete))
        return _BatchResult(batch, texts, incomplete_count)


def draw_table_samples(
    options: SourceOptions, files: Sequence[ResolvedFile], seed: int, executor: Executor
) -> tuple[Samples, str]:
    """Return samples of the table that `options` name, and the name of its label column.

    `files` are the table's. The samples depend on `seed`, but not on `executor`.
    """
    assert options.table is not None
    check_table_options(options)
    location = Location.parse(options.table)
    table = open_table(
        location,
        files=files,
        expected_names=[options.field] if options.field else DEFAULT_LABEL_FIELDS,
        decimal_mark=options.decimal,
    )
    table_name, chunks = str(location), table.plan_chunks()
    label_column = find_field(options.field, table.column_names, table_name)
    group_column = (
        find_field(options.group, table.column_names, table_name) if options.group else None
    )
    requested_names = options.features or options.bands or ()
    requested_columns = find_columns(
        requested_names, table.column_names, table_name, "the features"
    )
    check_feature_count(len(requested_columns))

    # The first rows determine the columns' roles. They are sampled here, so they are read once.
    sampler = _RowSampler(FeatureColumns(requested_columns, options), label_column, group_column)
    first_index, first_batch, later_batches = _read_first_batch(
        chunks, sampler.column_indices if requested_columns else None, table_name
    )
    columns, notes = _choose_features(
        get_first_rows(first_batch), requested_columns, {label_column, group_column}, options
    )
    names = _get_feature_names(table, columns, label_column, table_name)
    logger.info("Sampling %d features of %s in %d chunks", len(names), table_name, len(chunks))
    sampler = _RowSampler(columns, label_column, group_column)
    reservoir, vocabulary = Reservoir(options.max_samples, len(names), seed), Vocabulary(names)
    first_batches = chain([first_batch], later_batches)
    incomplete_count = 0
    for result in chain(
        sampler.sample_batches(first_index, first_batches, reservoir.create_quota(first_index)),
        _sample_on_workers(sampler, table, chunks, first_index + 1, reservoir, executor),
    ):
        reservoir.add(result.batch)
        vocabulary.add_texts(result.texts)
        incomplete_count += result.incomplete_count

    if not (reservoir.valid_counts or reservoir.invalid_counts):
        raise InputError(
            f"the column {table.column_names[label_column]} of {table_name} holds no labels"
        )
    if not reservoir.valid_counts:
        hint = f"; {_MAX_MISSING_HINT}" if incomplete_count else ""
        raise InputError(
            f"no row of {table_name} has a label and all of {format_list(names)}{hint}"
        )
    if reservoir.unlabelled_count:
        notes.append(
            f"Left out {format_count(reservoir.unlabelled_count, 'rows')} without a label."
        )
    sample, legend, sample_notes = reservoir.finish_sample(Counter(), "rows with a missing feature")
    notes += sample_notes
    if incomplete_count and not options.max_missing:
        notes.append(f"To use rows with missing values too, set max_missing: {_MAX_MISSING_HINT}.")
    features, feature_notes = _encode_features(sample.rows, names, vocabulary)
    samples = Samples(
        sample.rows,
        sample.labels,
        np.unique(sample.groups, return_inverse=True)[1],
        legend.classes,
        legend.text_labels,
        InputSchema(features),
        notes=(*notes, *feature_notes),
    )
    return samples, table.column_names[label_column].strip()


def _read_first_batch(
    chunks: Sequence[Chunk], column_indices: list[int] | None, table_name: str
) -> tuple[int, Cells, Iterator[Cells]]:
    """Return the index of the first chunk with rows, its first batch, and its other batches."""
    for chunk_index, chunk in enumerate(chunks):
        batches = chunk.read_batches(column_indices=column_indices, max_cells=_MAX_BATCH_CELLS)
        if len(first_batch := next(batches)):
            return chunk_index, first_batch, batches
    raise InputError(f"{table_name} has no rows")


def _choose_features(
    cells: Cells,
    requested_columns: list[int],
    reserved_columns: Collection[int | None],
    options: SourceOptions,
) -> tuple[FeatureColumns, list[str]]:
    """Return `requested_columns`, or else the measurements in `cells`, and notes on the others."""
    candidates = [
        index for index in range(cells.table.num_columns) if index not in reserved_columns
    ]
    if requested_columns:
        coders = {
            feature: compute_digests
            for feature, column in enumerate(requested_columns)
            if is_category(cells, column)
        }
        names = (
            cells.get_column_name(column)
            for column in sorted(set(candidates) - set(requested_columns))
        )
        unused_names = [name for name in names if name.strip()]
        note = f"Columns not used as features: {format_list(unused_names, 30)}."
        return FeatureColumns(requested_columns, options, coders), [note] if unused_names else []
    feature_columns, names_by_reason = [], defaultdict(list)
    for column in candidates:
        if not (reason := get_exclusion_reason(cells, column)):
            feature_columns.append(column)
        elif cells.get_column_name(column).strip():
            names_by_reason[reason].append(cells.get_column_name(column))
    excluded = "; ".join(
        f"{format_list(names)} ({reason})" for reason, names in names_by_reason.items()
    )
    note = f"These columns are not used as features: {excluded}. To use one, name it in --features."
    return FeatureColumns(feature_columns, options), [note] if excluded else []


def _get_feature_names(
    table: Table, columns: FeatureColumns, label_column: int, table_name: str
) -> list[str]:
    """Return the names of `columns`, or raise `InputError` if they cannot be features."""
    names = [table.column_names[column].strip() for column in columns.column_indices]
    if not names:
        raise InputError(f"{table_name} has no columns of measurements; name some with --features")
    if label_column in columns.column_indices or len(set(names)) < len(names):
        raise InputError(
            f"the features must differ from each other and the label: {format_list(names)}"
        )
    check_feature_count(len(names))
    return names


def _sample_on_workers(
    sampler: _RowSampler,
    table: Table,
    chunks: Sequence[Chunk],
    start: int,
    reservoir: Reservoir,
    executor: Executor,
) -> Iterator[_BatchResult]:
    """Yield the samples of `chunks` from the index `start` on, in any order."""
    shared_chunks, references = share_chunks(chunks[start:])
    if not references:
        return
    executor.check_access(probe_files, table.files[:1])
    # A generator, so that each request gets the reservoir's latest cutoff.
    requests = (
        (chunk_index, reference, reservoir.create_quota(chunk_index))
        for chunk_index, reference in enumerate(references, start)
    )
    task = partial(_sample_chunk, sampler, shared_chunks)
    for _, results in executor.stream(
        "Sampling", task, requests, len(references), io_bound=table.is_remote
    ):
        yield from results


def _sample_chunk(
    sampler: _RowSampler, shared_chunks: SharedChunks, request: tuple[int, ChunkReference, Quota]
) -> list[_BatchResult]:
    """Read and sample one chunk. This is a worker's task."""
    chunk_index, reference, quota = request
    chunk, column_indices = shared_chunks.get_chunk(reference), sampler.column_indices
    with fetch_chunk(chunk, column_indices=column_indices):
        batches = chunk.read_batches(column_indices=column_indices, max_cells=_MAX_BATCH_CELLS)
        return list(sampler.sample_batches(chunk_index, batches, quota))


def _encode_features(
    rows: Floats, names: list[str], vocabulary: Vocabulary
) -> tuple[tuple[Feature, ...], list[str]]:
    """Replace the digests in `rows` by category indices, and return the features and notes."""
    missing, notes = np.isnan(rows), []
    if empty_names := [names[index] for index in np.flatnonzero(missing.all(axis=0))]:
        raise InputError(
            f"no labelled row has a value of {format_list(empty_names)}; leave that out"
        )
    if row_count := int(missing.any(axis=1).sum()):
        notes.append(f"The samples include {format_count(row_count, 'rows')} with missing values.")
    categories = vocabulary.encode_rows(rows)
    for index in categories:
        if rare_count := int(np.isnan(rows[:, index]).sum() - missing[:, index].sum()):
            notes.append(format_rare_values_note(names[index], rare_count))
    features = tuple(
        Feature(name, index + 1, categories=categories.get(index))
        for index, name in enumerate(names)
    )
    return features, notes
