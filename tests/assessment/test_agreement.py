"""Reference labels are matched to a map's classes, and another legend is rejected."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from leansvm import InputError
from leansvm.assessment.agreement import match_reference
from leansvm.model.schema import Class

NAMED_CLASSES = [Class(1, "crop"), Class(2, "forest"), Class(3, "water")]
NUMBERED_CLASSES = [Class(code, str(code)) for code in (1, 2, 3)]
COUNTS = np.array([[60, 30, 10], [20, 170, 10], [2, 1, 27]])  # a map that is 78% accurate


def build_pair_counts(labels, *, counts=COUNTS):
    """Return `counts` by (entry of `labels`, code)."""
    return Counter(
        {
            (str(labels[row]), int(column) + 1): counts[row, column]
            for row, column in np.argwhere(counts)
        }
    )


@pytest.mark.parametrize("labels", [(1, 2, 3), ("Crop", "forest", "water"), ("crop", 2, "3.0")])
def test_labels_match_by_name_or_code(labels):
    agreement = match_reference(build_pair_counts(labels), NAMED_CLASSES, {})
    assert np.array_equal(agreement.confusion.counts, COUNTS)


@pytest.mark.parametrize("classes", [NAMED_CLASSES, NUMBERED_CLASSES])
@pytest.mark.parametrize(
    "codes", [*list(permutations((1, 2, 3)))[1:], (0, 1, 2), (2, 3, 4), (1, 20, 30)]
)
def test_codes_of_another_legend_are_rejected_unless_recoded(classes, codes):
    pair_counts = build_pair_counts(codes)
    with pytest.raises(InputError, match="--recode"):
        match_reference(pair_counts, classes, {})
    recode = {str(code): class_.name for code, class_ in zip(codes, classes, strict=True)}
    assert np.array_equal(match_reference(pair_counts, classes, recode).confusion.counts, COUNTS)


def test_permuted_codes_are_rejected_for_inaccurate_map():
    counts = np.array([[50, 25, 25], [10, 5, 5], [100, 450, 250]])
    with pytest.raises(InputError, match="3 on forest"):
        match_reference(build_pair_counts((1, 2, 3), counts=counts), NAMED_CLASSES, {})


def test_correct_codes_are_accepted_for_inaccurate_map():
    counts = np.array([[5, 95, 0], [1, 199, 0], [0, 29, 1]])
    agreement = match_reference(build_pair_counts((1, 2, 3), counts=counts), NAMED_CLASSES, {})
    assert agreement.confusion.accuracy == 205 / 330


def test_recode_merges_drops_and_keeps_labels():
    pair_counts = build_pair_counts(("crop", "pine", "water"))
    pair_counts.update({("oak", 2): 5, ("9", 1): 7, ("8", 1): 3})
    recode = {"Pine": "forest", "oak": "2", "9": "", "8": "8"}
    agreement = match_reference(pair_counts, NAMED_CLASSES, recode)
    assert agreement.confusion.counts[:, :2].tolist() == [[60, 30], [20, 175], [2, 1], [3, 0]]
    assert "Left out 7 reference samples" in agreement.notes[0]


def test_recode_rejects_unknown_class():
    pair_counts = build_pair_counts(("crop", "pine", "water"))
    with pytest.raises(InputError, match="forrest, but the mapped classes are 1 crop, 2 forest"):
        match_reference(pair_counts, NAMED_CLASSES, {"pine": "forrest"})
