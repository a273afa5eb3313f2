"""Metrics match scikit-learn, and estimates match a published example and their coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from leansvm import geometric_mean_score
from leansvm.assessment.metrics import (
    Confusion,
    compute_score_interval,
    compute_stratified_estimates,
)
from leansvm.assessment.stratified import allocate_points

# Table 8 of Olofsson et al. (2014): a row for each map class, and the pixels mapped as each.
OLOFSSON_COUNTS = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
OLOFSSON_PIXELS = np.array([200_000, 150_000, 3_200_000, 6_450_000])


@given(st.integers(0, 999))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    true, predicted = (rng.permutation(np.r_[0:4, rng.integers(4, size=30)]) for _ in range(2))
    confusion = Confusion.from_labels(true, predicted, 4)
    precision, recall, f1, _ = precision_recall_fscore_support(true, predicted, average=None)
    np.testing.assert_allclose(
        [confusion.precision, confusion.recall, confusion.f1], [precision, recall, f1]
    )
    actual_mean = geometric_mean_score(true.astype(str), predicted.astype(str))
    assert actual_mean == pytest.approx(recall.prod() ** 0.25)


def test_estimates_match_published_example():
    actual = compute_stratified_estimates(Confusion(OLOFSSON_COUNTS.T), OLOFSSON_PIXELS * 0.09)
    np.testing.assert_allclose(actual.areas.value, [21_158, 11_686, 285_770, 581_386], atol=1)
    np.testing.assert_allclose(actual.areas.margin, [6_158, 3_756, 15_510, 16_282], atol=1)
    assert actual.users_accuracy.value.round(2).tolist() == [0.88, 0.73, 0.93, 0.96]
    assert actual.users_accuracy.margin.round(2).tolist() == [0.07, 0.10, 0.04, 0.02]
    assert actual.producers_accuracy.value.round(2).tolist() == [0.75, 0.85, 0.93, 0.96]
    assert actual.producers_accuracy.margin.round(2).tolist()[::2] == [0.21, 0.03]
    assert np.round(actual.overall_accuracy, 2).tolist() == [0.95, 0.02]


@pytest.mark.parametrize("success_count", [0, 1, 17, 40])
def test_score_interval_of_one_stratum_is_wilson_interval(success_count):
    expected = binomtest(success_count, 40).proportion_ci(method="wilson")
    actual = compute_score_interval(np.array([success_count]), np.array([40]), np.ones(1))
    assert actual == pytest.approx(tuple(expected), abs=1e-4)


def test_intervals_cover_rare_class_omitted_into_large_stratum():
    areas = np.array([0.8, 0.19, 0.01])
    rates = np.array([[0.9, 0.094, 0.006], [0.2, 0.79, 0.01], [0.1, 0.1, 0.8]])
    sizes, true_areas = allocate_points(400, (areas * 1e6).astype(int), areas), areas @ rates
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(1_000):
        confusion = Confusion(rng.multinomial(sizes, rates).T)
        lower, upper = compute_stratified_estimates(confusion, areas).area_intervals.T
        is_covered.append((lower <= true_areas) & (true_areas <= upper))
    assert np.mean(is_covered, axis=0) == pytest.approx([0.95] * 3, abs=0.03)
