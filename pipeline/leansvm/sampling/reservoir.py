"""A bounded, uniform sample of labelled rows that arrive in any order from many tasks.

Every row draws a random priority from a seed that depends only on its window or chunk, and the
rows of lowest priority are kept. The sample is therefore the same on any cluster, and keeps the
classes' proportions. Each class also keeps its lowest few, so that a rare one is never lost.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leansvm.arrays import Floats, Integers
from leansvm.errors import format_count, format_list
from leansvm.model.samples import check_class_count
from leansvm.model.schema import normalize_label
from leansvm.sampling.labels import Legend, build_legend

logger = logging.getLogger(__name__)

_MIN_CLASS_SIZE = 20  # five for each fold of validation
_DEFAULT_MAX_ROWS = 1_000_000  # more no longer improve a model
_DEFAULT_MAX_VALUES = 20_000_000  # 160 MB, of which training makes several copies
_PRUNING_THRESHOLD = 1.25  # times the capacity: the rows that may accumulate between prunings


class SampledRows(NamedTuple):
    """The features in `rows`, and each row's label index, group id, position and priority.

    A position is (scene index, row, column) for a pixel, and (chunk index, row, 0) in a table.
    """

    rows: Floats
    labels: Integers
    groups: Integers
    positions: Integers
    priorities: Floats

    def take(self, indices: Integers) -> SampledRows:
        """Return the rows at `indices`."""
        return SampledRows._make(array[indices] for array in self)


class Quota(NamedTuple):
    """What a task needs to return: at most `capacity` rows, of a priority up to `cutoff`."""

    capacity: int
    cutoff: float
    seed: tuple[int, ...]

    def select_rows(self, labels: Integers) -> tuple[Integers, Floats]:
        """Return the indices in `labels` that may end up in the sample, and their priorities."""
        priorities = np.random.default_rng(self.seed).random(len(labels))
        indices = _select_lowest(labels, priorities, self.capacity, self.cutoff)
        return indices, priorities[indices]


@dataclass(frozen=True)
class SampleBatch:
    """The sample of one window or one batch of a table, and the counts of all its rows.

    Attributes
    ----------
    sample, texts : the selected rows, whose labels are indices in `texts`.
    valid_counts, invalid_counts : by label, the rows that do and do not have enough features.
    unlabelled_count : the rows without a label, or the pixels with conflicting ones.
    links : (pairs, 2) group ids that belong to one group.
    """

    sample: SampledRows
    texts: list[str]
    valid_counts: Counter[str]
    invalid_counts: Counter[str]
    unlabelled_count: int = 0
    links: Integers = field(default_factory=lambda: np.empty((0, 2), np.int64))


class Reservoir:
    """Reduces batches to about `capacity` rows, and sums their counts.

    If `capacity` is None, it is as many rows of `feature_count` as training can use.
    """

    def __init__(self, capacity: int | None, feature_count: int, seed: int) -> None:
        self.valid_counts: Counter[str] = Counter()
        self.invalid_counts: Counter[str] = Counter()
        self.unlabelled_count = 0
        self.links: list[Integers] = [np.empty((0, 2), np.int64)]
        self._capacity = capacity or min(_DEFAULT_MAX_ROWS, _DEFAULT_MAX_VALUES // feature_count)
        self._seed, self._cutoff = seed, 1.0
        self._label_indices: dict[str, int] = {}
        self._samples: list[SampledRows] = []

    def create_quota(self, *indices: int) -> Quota:
        """Return the current quota for the window or chunk that `indices` identify."""
        return Quota(self._capacity, self._cutoff, (self._seed, *indices))

    def add(self, batch: SampleBatch) -> None:
        """Add the rows and counts of `batch`."""
        self.valid_counts += batch.valid_counts
        self.invalid_counts += batch.invalid_counts
        self.unlabelled_count += batch.unlabelled_count
        self.links.append(batch.links)
        check_class_count(len({normalize_label(text) for text in self.valid_counts}))
        for text in batch.valid_counts:
            self._label_indices.setdefault(text, len(self._label_indices))
        indices = np.array([self._label_indices.get(text, -1) for text in batch.texts], np.intp)
        self._samples.append(batch.sample._replace(labels=indices[batch.sample.labels]))
        row_count = sum(len(sample.labels) for sample in self._samples)
        if row_count > _PRUNING_THRESHOLD * self._capacity:
            self._prune_rows()

    def finish_sample(
        self, file_label_counts: Counter[str], invalid_noun: str
    ) -> tuple[SampledRows, Legend, list[str]]:
        """Empty the reservoir, and return its rows in source order, their legend, and notes.

        The rows' labels are indices in the legend's classes. The notes call the invalid rows
        `invalid_noun`, and name any label in `file_label_counts` that has no sample.
        """
        sample, legend = self._pop_rows(), build_legend(self.valid_counts)
        sample_size, valid_count = len(sample.labels), self.valid_counts.total()
        logger.info(
            "Drew %d of %d rows in %d classes", sample_size, valid_count, len(legend.classes)
        )
        notes = []
        if self.invalid_counts:
            notes.append(_format_invalid_note(self.invalid_counts, invalid_noun))
        sampled_keys = {normalize_label(text) for text in self.valid_counts}
        all_labels = sorted(file_label_counts + self.invalid_counts)
        if lost_labels := [
            text for text in all_labels if normalize_label(text) not in sampled_keys
        ]:
            notes.append(
                "These classes lost every sample and are NOT in the model: "
                f"{format_list(lost_labels)}."
            )
        if sample_size < valid_count:
            notes.append(
                f"Drew {sample_size:,} of the {valid_count:,} samples at random; "
                "max_samples sets how many."
            )
        class_indices = np.array([legend.class_indices[text] for text in self._label_indices])
        return sample._replace(labels=class_indices[sample.labels]), legend, notes + legend.notes

    def _pop_rows(self) -> SampledRows:
        """Remove the rows, and return them sorted by position."""
        self._prune_rows()
        # Each field's arrays are popped, so that they are freed as soon as they have been copied.
        arrays_by_field = [list(arrays) for arrays in zip(*self._samples, strict=True)]
        self._samples = []
        joined = [np.concatenate(arrays_by_field.pop(0)) for _ in SampledRows._fields]
        order = np.lexsort(SampledRows._make(joined).positions.T[::-1])
        return SampledRows._make(joined.pop(0)[order] for _ in SampledRows._fields)

    def _prune_rows(self) -> None:
        """Drop the rows that can no longer be among the lowest, copying one batch at a time."""
        labels = np.concatenate([sample.labels for sample in self._samples])
        priorities = np.concatenate([sample.priorities for sample in self._samples])
        self._cutoff = _lower_cutoff(priorities, self._capacity, self._cutoff)
        selected, offset = _select_lowest(labels, priorities, self._capacity, self._cutoff), 0
        for index, sample in enumerate(self._samples):
            start, stop = np.searchsorted(selected, (offset, offset + len(sample.labels)))
            self._samples[index] = sample.take(selected[start:stop] - offset)
            offset += len(sample.labels)
        self._samples = [sample for sample in self._samples if len(sample.labels)]


def count_labels(texts: list[str], labels: Integers) -> Counter[str]:
    """Count `labels`, which are indices in `texts`, by their text."""
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(labels, minlength=len(texts)).tolist(), strict=True):
        counts[text] += count
    return +counts


def _lower_cutoff(priorities: Floats, capacity: int, cutoff: float) -> float:
    """Return `cutoff`, lowered so that at most `capacity` of `priorities` are within it."""
    if len(priorities) <= capacity:
        return cutoff
    return min(cutoff, float(np.partition(priorities, capacity - 1)[capacity - 1]))


def _select_lowest(labels: Integers, priorities: Floats, capacity: int, cutoff: float) -> Integers:
    """Return the indices of the lowest `priorities`, and of the lowest few for every label."""
    selected = priorities <= _lower_cutoff(priorities, capacity, cutoff)
    label_counts = np.bincount(labels)
    selected_counts = np.bincount(labels[selected], minlength=len(label_counts))
    for label in np.flatnonzero(selected_counts < np.minimum(label_counts, _MIN_CLASS_SIZE)):
        indices = np.flatnonzero(labels == label)
        label_cutoff = _lower_cutoff(priorities[indices], _MIN_CLASS_SIZE, 1)
        selected[indices[priorities[indices] <= label_cutoff]] = True
    return np.flatnonzero(selected)


def _format_invalid_note(label_counts: Counter[str], noun: str) -> str:
    total = format_count(label_counts.total(), noun)
    if len(label_counts) == 1:
        return f"Left out {total}, of the class {min(label_counts)}."
    by_class = format_list(
        f"{count:,} of the class {text}" for text, count in sorted(label_counts.items())
    )
    return f"Left out {total}. They were {by_class}."
