"""Cross-tabulating reference labels and predicted classes, unless their legends differ."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from leansvm.arrays import Floats, Integers
from leansvm.assessment.metrics import Confusion
from leansvm.concurrency import call_with_retries
from leansvm.config.options import AssessOptions
from leansvm.errors import InputError, format_count, format_list
from leansvm.execution.executor import Executor
from leansvm.model.samples import check_class_count
from leansvm.model.schema import Class, clean_label, normalize_label, normalize_name
from leansvm.sampling.labels import DEFAULT_LABEL_FIELDS, build_legend, find_field, is_integer
from leansvm.storage.paths import Location
from leansvm.table.files import open_table
lazy from leansvm.table.chunks import ChunkReference, SharedChunks, probe_files, share_chunks

logger = logging.getLogger(__name__)

# Numbers are rejected if another assignment to the classes would gain more than one of these.
_MAX_RECALL_GAIN = 0.75  # summed over the labels: most of one class's recall
_MAX_ACCURACY_GAIN = 0.1  # confusing two similar classes seldom costs as much
_PSEUDOCOUNT = 3  # added to each label's samples, so that a few cannot favour an assignment
_RECODE_HINT = (
    "Name the right --field, or say what each label means with --recode LABEL=CLASS; "
    "--recode LABEL= leaves one out, and --recode LABEL=LABEL keeps it as it is"
)

type PredictionCounts = Counter[tuple[str | None, str | None]]
"""Row counts by (label, prediction), either of which is None for an empty cell."""


class Agreement(NamedTuple):
    """The mapped `classes`, then those only in the reference; their `confusion`; and `notes`."""

    classes: list[Class]
    confusion: Confusion
    notes: list[str]


def match_reference(
    pair_counts: Counter[tuple[str, int]],
    classes: Sequence[Class],
    recode: Mapping[str, str],
    *,
    match_codes: bool = True,
) -> Agreement:
    """Convert `pair_counts` of (reference label, code of one of `classes`) to a confusion matrix.

    `recode` replaces labels, or leaves them out. A label then means the class that was trained
    under it, else the one of that name, else, with `match_codes`, the one of that code.
    """
    lookup = _ClassLookup(classes, match_codes=match_codes)
    replacements = _parse_recode(recode, lookup)
    columns = {class_.code: index for index, class_ in enumerate(classes)}
    rows: dict[str, Integers] = {}
    for (text, code), count in pair_counts.items():
        rows.setdefault(text, np.zeros(len(classes), np.int64))[columns[code]] += count

    unchanged_rows = {
        text: rows[text] for text in sorted(rows) if normalize_label(text) not in replacements
    }
    _check_unknown_labels(unchanged_rows, pair_counts.total(), lookup)
    numeric_rows = {text: row for text, row in unchanged_rows.items() if _is_number(text)}
    _check_code_assignment(numeric_rows, lookup)

    notes = []
    if unused := sorted(replacements.keys() - {normalize_label(text) for text in rows}):
        notes.append(f"No reference sample bears these labels of --recode: {format_list(unused)}.")
    if any(map(lookup.matches_only_code, numeric_rows)):
        notes.append("The labels that are numbers were matched to the map's codes, not its names.")
    recoded = [(replacements.get(normalize_label(text), text), row) for text, row in rows.items()]
    if dropped_count := sum(int(row.sum()) for text, row in recoded if text is None):
        notes.append(
            f"Left out {format_count(dropped_count, 'reference samples')}, as --recode asks."
        )
    return _build_agreement([(text, row) for text, row in recoded if text], lookup, notes)


def count_predictions(
    location: Location, options: AssessOptions, executor: Executor
) -> PredictionCounts:
    """Count the rows of the table at `location` by the two columns that `options` name.

    The table is read by tasks on `executor`.
    """
    label_names = [options.field] if options.field else DEFAULT_LABEL_FIELDS
    table = call_with_retries(
        open_table,
        location,
        expected_names=[options.column, *label_names],
        decimal_mark=options.decimal,
    )
    if normalize_name(options.column) not in map(normalize_name, table.column_names):
        raise InputError(
            f"{location} has no column {options.column}; classify it first, or name the "
            f"predictions with --column. Its columns are {format_list(table.column_names, 30)}"
        )
    prediction_column = find_field(options.column, table.column_names, str(location))
    label_column = find_field(options.field, table.column_names, str(location))
    if label_column == prediction_column:
        raise InputError(f"--field must name the true labels, not the predictions in {location}")
    logger.info(
        "Comparing %s with %s in %s", options.column, table.column_names[label_column], location
    )
    executor.check_access(probe_files, table.files[:1])
    shared_chunks, references = share_chunks(table.plan_chunks())
    task = partial(_count_chunk, shared_chunks, label_column, prediction_column)
    total: PredictionCounts = Counter()
    for _, counts in executor.stream("Comparing", task, references, io_bound=table.is_remote):
        total += counts
    return total


class _ClassLookup:
    """Finds a label among `classes`: by training label, by name, or with `match_codes` by code."""

    def __init__(self, classes: Sequence[Class], *, match_codes: bool) -> None:
        self.classes = classes
        indexed = list(enumerate(classes))
        self._indices = {str(class_.code): index for index, class_ in indexed if match_codes}
        self._indices |= {normalize_label(class_.name): index for index, class_ in indexed}
        self._indices |= {
            normalize_label(class_.label): index for index, class_ in indexed if class_.label
        }

    def find_index(self, text: str) -> int | None:
        """Return the index of the class that the label `text` means, if any."""
        return self._indices.get(normalize_label(text))

    def matches_only_code(self, text: str) -> bool:
        """Return whether `text` matches only the code of a class that was trained from text."""
        if (index := self.find_index(text)) is None:
            return False
        class_ = self.classes[index]
        spellings = class_.name, class_.label or class_.name
        return normalize_label(text) not in map(normalize_label, spellings)

    def format_legend(self) -> str:
        """Return the codes and names of the classes, for error messages."""
        entries = (
            class_.name if class_.name == str(class_.code) else f"{class_.code} {class_.name}"
            for class_ in self.classes
        )
        return format_list(entries, 30)


def _parse_recode(recode: Mapping[str, str], lookup: _ClassLookup) -> dict[str, str | None]:
    """Return the replacement of each normalised label in `recode`, or None to leave it out."""
    replacements = {
        normalize_label(clean_label(old) or ""): clean_label(new) for old, new in recode.items()
    }
    for old, new in replacements.items():
        if new and lookup.find_index(new) is None and normalize_label(new) != old:
            raise InputError(
                f"recode turns {old} into {new}, but the mapped classes are "
                f"{lookup.format_legend()}"
            )
    return replacements


def _build_agreement(
    rows: list[tuple[str, Integers]], lookup: _ClassLookup, notes: list[str]
) -> Agreement:
    """Sum `rows` of counts by the class of their label, adding classes that the map lacks."""
    if not rows:
        raise InputError("recode leaves out every reference label, so there is nothing to assess")
    unmapped = build_legend(Counter(text for text, _ in rows if lookup.find_index(text) is None))
    classes, mapped_count = list(lookup.classes), len(lookup.classes)
    for new_class in unmapped.classes:
        used_codes = [class_.code for class_ in classes]
        keeps_code = not unmapped.text_labels and new_class.code not in used_codes
        classes.append(new_class if keeps_code else Class(max(used_codes) + 1, new_class.name))
    if unmapped.classes:
        names = format_list(class_.name for class_ in unmapped.classes)
        notes = [*notes, f"These classes were never mapped, so they count as errors: {names}."]
    counts = np.zeros((len(classes), len(classes)), np.int64)
    for text, row in rows:
        if (index := lookup.find_index(text)) is None:
            index = mapped_count + unmapped.class_indices[text]
        counts[index, :mapped_count] += row
    return Agreement(classes, Confusion(counts), notes)


def _check_unknown_labels(
    rows: dict[str, Integers], sample_count: int, lookup: _ClassLookup
) -> None:
    """Reject labels that mostly name no mapped class, or that are the codes of another legend.

    The codes of classes that were trained from text are consecutive, so no other number is valid.
    """
    unknown_labels = [text for text in rows if lookup.find_index(text) is None]
    is_majority = 2 * sum(int(rows[text].sum()) for text in unknown_labels) > sample_count
    has_unknown_code = any(map(_is_number, unknown_labels))
    if is_majority or (has_unknown_code and any(map(lookup.matches_only_code, rows))):
        raise InputError(
            f"the reference seems to have another legend: it holds {format_list(unknown_labels)}, "
            f"but the mapped classes are {lookup.format_legend()}. {_RECODE_HINT}"
        )


def _check_code_assignment(rows: dict[str, Integers], lookup: _ClassLookup) -> None:
    """Reject the numeric labels of `rows` if they would agree far better with other classes.

    The gain is in recall, so that all labels weigh the same. Codes that training assigned are
    unlikely to be those of any other legend, so for them a gain in accuracy is enough too.
    """
    if not rows:
        return
    texts, counts = list(rows), np.array(list(rows.values()))
    assignment = {
        row: column
        for row, text in enumerate(texts)
        if (column := lookup.find_index(text)) is not None
    }
    totals = counts.sum(axis=1, keepdims=True) + _PSEUDOCOUNT
    changes = _find_better_assignment(counts / totals, assignment, _MAX_RECALL_GAIN)
    if not changes and any(map(lookup.matches_only_code, texts)):
        changes = _find_better_assignment(counts / totals.sum(), assignment, _MAX_ACCURACY_GAIN)
    if changes:
        examples = (f"{texts[row]} on {lookup.classes[column].name}" for row, column in changes)
        raise InputError(
            f"the reference's codes do not seem to be the map's, which are "
            f"{lookup.format_legend()}: they fall on other classes, such as "
            f"{format_list(examples, 4)}. {_RECODE_HINT}"
        )


def _find_better_assignment(
    scores: Floats, assignment: dict[int, int], max_gain: float
) -> list[tuple[int, int]]:
    """Return the pairs that optimising `assignment` changes, if `scores` gain over `max_gain`."""
    optimum = list(zip(*linear_sum_assignment(scores, maximize=True), strict=True))
    current_score = sum(scores[pair] for pair in assignment.items())
    if sum(scores[pair] for pair in optimum) <= current_score + max_gain:
        return []
    return [
        (row, column)
        for row, column in optimum
        if assignment.get(row) != column and scores[row, column]
    ]


def _is_number(text: str) -> bool:
    return is_integer(normalize_label(text))


def _count_chunk(
    shared_chunks: SharedChunks,
    label_column: int,
    prediction_column: int,
    reference: ChunkReference,
) -> PredictionCounts:
    """Count the rows of one chunk by label and prediction. This is a worker's task."""
    total: PredictionCounts = Counter()
    chunk = shared_chunks.get_chunk(reference)
    for cells in chunk.read_batches(column_indices=[label_column, prediction_column]):
        labels, label_indices = cells.read_labels(label_column)
        predictions, prediction_indices = cells.read_labels(prediction_column)
        check_class_count(max(len(set(labels) - {""}), len(set(predictions) - {""})))
        # An empty cell has the index −1, so it is counted in the last row or column.
        row_keys, column_keys = [*labels, None], [*predictions, None]
        counts = np.zeros((len(row_keys), len(column_keys)), np.int64)
        np.add.at(counts, (label_indices, prediction_indices), 1)
        for row, column in np.argwhere(counts):
            total[row_keys[row], column_keys[column]] += int(counts[row, column])
    return total
