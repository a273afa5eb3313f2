"""The estimate of the compression's loss, and the choice of the model's size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leansvm.learn.holdout import (
    MAX_PROTOTYPES,
    Holdout,
    Loss,
    SizeTrial,
    choose_final_size,
    choose_next_size,
    should_restart,
)

TOLERANCE = 0.005


def run_trials(compute_loss, **options):
    """Return the trials of a search in which `compute_loss` gives each size's loss."""
    options = {"decision_count": 1, "support_count": 3_000, "tolerance": TOLERANCE} | options
    trials = []
    while size := choose_next_size(trials, **options):
        trials.append(SizeTrial(size, Loss(compute_loss(size), 0.0)))
    return trials


def list_sizes(compute_loss, **options):
    return [trial.size for trial in run_trials(compute_loss, **options)]


def estimate_loss(*, disagreeing_points, svm_is_correct):
    """Return the loss of a model that contradicts the SVM on one of 60 labelled rows."""
    labels = np.arange(4_000) % 2
    margins = np.where(np.eye(2)[labels], 1.0, -1.0)
    logits = margins.copy()
    logits[0] *= -1
    logits[-disagreeing_points:] *= -1
    if not svm_is_correct:
        labels[0] ^= 1
    return Holdout(labels, np.ones(4_000), np.arange(4_000), 60, margins).estimate_loss(logits)


def test_one_error_among_few_labels_is_within_tolerance():
    assert not estimate_loss(disagreeing_points=10, svm_is_correct=True).exceeds(TOLERANCE)


def test_one_gain_among_few_labels_does_not_mask_loss():
    assert estimate_loss(disagreeing_points=400, svm_is_correct=False).exceeds(TOLERANCE)


@pytest.mark.parametrize("decision_count", [1, 7])
def test_search_stops_at_two_prototypes_per_decision_within_tolerance(decision_count):
    assert list_sizes(lambda size: 0.001, decision_count=decision_count) == [2 * decision_count]


def test_size_doubles_at_large_loss_then_grows_by_half():
    assert list_sizes(lambda size: 0.1 / size) == [2, 4, 8, 12, 18, 27]


def test_size_limit_rises_with_loss():
    assert list_sizes(lambda size: 0.1 / size**0.45)[-1] == 3_000 // 20
    assert list_sizes(lambda size: 0.4 / size**0.5)[-1] == 3_000 // 10
    assert list_sizes(lambda size: 0.5)[-1] == MAX_PROTOTYPES == 512
    assert list_sizes(lambda size: 0.5, max_prototypes=3) == [2, 3]


def test_steeply_falling_loss_lifts_size_limit():
    steep = {2: 0.5, 4: 0.5, 8: 0.5, 16: 0.35, 32: 0.1, 48: 0.02, 64: 0.0}
    assert list_sizes(steep.get, support_count=128)[-1] == 64
    assert list_sizes((steep | {32: 0.04}).get, support_count=128)[-1] == 48


def test_search_stops_at_plateau_and_keeps_smallest_equivalent_size():
    trials = run_trials(lambda size: max(0.04 / size, 0.01))
    assert trials[-1].size < 20
    assert choose_final_size(trials, TOLERANCE) == 4


def test_model_without_progress_is_reinitialized():
    assert should_restart(run_trials(lambda size: 0.5)[:3])
    assert not should_restart(run_trials(lambda size: 1 / size)[:3])


@given(st.lists(st.floats(-0.1, 1), min_size=1), st.integers(1, 250), st.integers(1, 20_000))
def test_sizes_increase_within_limit_for_any_losses(losses, decision_count, support_count):
    sizes = list_sizes(
        lambda size: losses[size % len(losses)],
        decision_count=decision_count,
        support_count=support_count,
    )
    assert sizes == sorted(set(sizes))
    assert all(size % decision_count == 0 for size in sizes)
    assert sizes[-1] <= max(2 * decision_count, min(support_count // 2, MAX_PROTOTYPES))
