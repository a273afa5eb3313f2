"""Outliers, duplicates, folds and subsamples of the training set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_classification

from leansvm import LeanSVC
from leansvm.learn.dataset import (
    assign_folds,
    draw_stratified_sample,
    find_distinct_rows,
    find_outliers,
)


def make_pixels(row_count, *, label_noise=0.0):
    """Return four bands around 1,000, and three well separated classes."""
    shape = {"n_informative": 4, "n_redundant": 0, "n_classes": 3, "n_clusters_per_class": 1}
    X, y = make_classification(
        row_count, 4, **shape, class_sep=2, flip_y=label_noise, random_state=0
    )
    return 1_000 + 100 * X, y


@pytest.mark.parametrize("bands", [slice(None), 2])
def test_outliers_are_reported_and_do_not_change_model(bands):
    X, y = make_pixels(2_000)
    corrupted = X[:1_000].copy()
    for row, value in enumerate([-9_999, 65_535, 1e30, -3.4e38]):
        corrupted[row, bands] = value
    expected, actual = (
        LeanSVC(C=1, gamma=0.25).fit(rows, y[:1_000]).model_ for rows in (X[:1_000], corrupted)
    )
    assert actual.training.notes[0].startswith("4 samples have outliers")
    assert (actual.predict(X) == expected.predict(X)).mean() > 0.99
    np.testing.assert_allclose(actual.region.deviation, expected.region.deviation, rtol=0.1)
    np.testing.assert_allclose(actual.balls.scale, expected.balls.scale, rtol=0.1)


def test_heavy_tail_rare_indicator_and_rare_class_are_not_outliers():
    rng = np.random.default_rng(0)
    labels = (np.arange(3_000) < 8).astype(int)
    rows = np.column_stack(
        [rng.lognormal(size=3_000), rng.random(3_000) < 0.002, rng.random(3_000) + 1e4 * labels]
    )
    assert not find_outliers(rows, labels=labels).any()
    assert find_outliers(rows)[:, 2].sum() == 8


@pytest.mark.parametrize("nodata", [1e30, -3.4e38])
def test_undeclared_nodata_in_tenth_of_feature_is_outlier(nodata):
    X, y = make_pixels(600)
    X[:60, 0] = nodata
    assert np.argwhere(find_outliers(X, labels=y)).tolist() == [[row, 0] for row in range(60)]


@pytest.mark.parametrize("saturated_count", [1, 3])
def test_saturated_tiny_class_does_not_affect_other_classes(saturated_count):
    X, y = make_pixels(1_600)
    X /= 10_000
    rows, labels = X[:600].copy(), np.where(np.arange(600) < 3, 3, y[:600])
    rows[:saturated_count] = 65_535
    svc = LeanSVC().fit(rows, labels)
    assert svc.score(X[600:], y[600:]) > svc.model_.training.validation.accuracy - 0.05


def test_duplicates_do_not_inflate_validation_accuracy():
    X, y = make_pixels(200, label_noise=0.3)
    expected = LeanSVC(C=40, gamma=3, prototypes=2).fit(X, y).model_.training
    duplicated = np.tile(X, (4, 1)), np.tile(y, 4)
    actual = LeanSVC(C=10, gamma=3, prototypes=2).fit(*duplicated).model_.training
    assert actual.validation.svm_accuracy == pytest.approx(
        expected.validation.svm_accuracy, abs=0.01
    )
    assert sum(actual.samples) == np.sum(actual.validation.confusion) == 800


def test_chance_duplicates_are_not_merged():
    rows = np.random.default_rng(0).integers(2, size=(500, 5)) * 1.0
    assert len(find_distinct_rows(rows, np.zeros(500, int)).indices) == 500


def test_float32_copy_shares_fold_with_original():
    X, y = make_pixels(200, label_noise=0.6)
    duplicated = np.vstack([X, X.astype(np.float32)]), np.tile(y, 2)
    validation = LeanSVC(C=100, gamma=10, prototypes=2).fit(*duplicated).model_.training.validation
    assert validation.svm_accuracy < 0.7  # four labels in ten are wrong


def test_feature_of_single_row_is_not_stored():
    X, y = make_pixels(200)
    X[:, 3] = np.where(np.arange(200) == 7, 123_456.789, np.nan)
    model = LeanSVC(C=1, gamma=0.25, prototypes=2, max_missing=0.5).fit(X, y).model_
    assert b"12345" not in model.to_json()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 30)), min_size=1, max_size=40))
def test_folds_keep_groups_together_and_stratify_classes(labels_and_sizes):
    group_labels, sizes = np.array(labels_and_sizes).T
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = group_labels[groups]
    folds = assign_folds(labels, groups, 4, np.random.default_rng(0))
    assert all(len(set(folds[groups == group])) == 1 for group in range(len(sizes)))
    for label in set(labels):
        assert len(set(folds[labels == label])) == min(4, (group_labels == label).sum())


def test_stratified_sample_keeps_proportions_and_rare_class():
    labels = np.repeat([0, 1, 2], [80_000, 20_000, 7])
    indices = draw_stratified_sample(labels, 1_000, np.random.default_rng(0))
    assert np.bincount(labels[indices]).tolist() == [800, 200, 7]
