"""The sample keeps proportions and rare classes, whatever the order of its batches."""

from collections import Counter

import numpy as np
import pytest

from leansvm.sampling.reservoir import Reservoir, SampleBatch, SampledRows, count_labels

TEXTS = ["common", "less common", "rare"]
BATCH_LABELS = np.repeat([2, 0, 1], [3, 8_097, 2_700]).reshape(12, -1)


def sample_batches(batch_indices):
    """Return a sample of 2,000 from the rows of `BATCH_LABELS` at `batch_indices`, and notes."""
    reservoir = Reservoir(2_000, 1, seed=0)
    for batch_index in batch_indices:
        labels = BATCH_LABELS[batch_index]
        indices, priorities = reservoir.create_quota(batch_index).select_rows(labels)
        positions = np.column_stack([np.full_like(indices, batch_index), indices, 0 * indices])
        sample = SampledRows(priorities[:, None], labels[indices], indices, positions, priorities)
        reservoir.add(SampleBatch(sample, TEXTS, count_labels(TEXTS, labels), Counter()))
    sample, _, notes = reservoir.finish_sample(Counter(), "rows")
    return sample, notes


def test_sample_keeps_proportions_and_rare_classes():
    sample, notes = sample_batches(range(12))
    common_count, less_common_count, rare_count = np.bincount(sample.labels)
    assert common_count / less_common_count == pytest.approx(3, abs=0.3)
    assert common_count + less_common_count == pytest.approx(2_000, abs=3)
    assert rare_count == 3
    assert "of the 10,800 samples at random" in notes[0]


def test_sample_is_independent_of_batch_order():
    np.testing.assert_equal(sample_batches(reversed(range(12))), sample_batches(range(12)))
