"""The three selectors of a training subset."""

import numpy as np
import pytest
from sklearn.datasets import load_wine, make_blobs
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from leansvm import SupportVectorReducer
from leansvm.learn.reduce import select_by_greedy_kpca, select_by_kpca
from leansvm.learn.svm.kernels import Kernel

GAMMA = 0.05
X, Y = load_wine(return_X_y=True)
X = scale(X)


def test_subset_notes_absent_class():
    assert "no row of" in SupportVectorReducer("kpca", 2, C=1, gamma=GAMMA).fit(X, Y).notes_[0]


def test_svm_of_support_vectors_matches_svm_of_all_rows():
    frame, labels = load_wine(return_X_y=True, as_frame=True)
    reducer = SupportVectorReducer(C=10, gamma=GAMMA)
    subset, subset_labels = reducer.fit_resample(frame, labels)
    assert subset.equals(frame.loc[subset_labels.index])
    assert len(subset) < len(frame) / 2
    expected, actual = (
        OneVsRestClassifier(SVC(C=10, gamma=GAMMA, tol=1e-6))
        .fit((rows.to_numpy() - reducer.mean_) / reducer.scale_, y)
        .decision_function(X)
        for rows, y in ((frame, labels), (subset, subset_labels))
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_greedy_kpca_adds_row_with_largest_residual():
    K, expected = rbf_kernel(X, gamma=GAMMA), [0]
    for _ in range(19):
        coefficients = np.linalg.solve(K[np.ix_(expected, expected)], K[expected])
        expected.append(int((K[expected] * coefficients).sum(axis=0).argmin()))
    assert select_by_greedy_kpca(X, Kernel("rbf", GAMMA), 20).tolist() == expected


def test_kpca_selects_centre_of_every_cluster():
    centres = np.array([[0, 0], [8, 0], [0, 8]])
    rows, clusters = make_blobs(600, centers=centres, cluster_std=0.5, random_state=0)
    selected = select_by_kpca(rows, Kernel("rbf", 0.1), 30)
    distances = np.linalg.norm(rows - centres[clusters], axis=1)
    assert np.bincount(clusters[selected]).tolist() == pytest.approx([10, 10, 10], abs=1)
    assert distances[selected].max() < np.quantile(distances, 0.15)


def test_kpca_selects_from_sparse_cluster_beside_dense_cluster():
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.normal(0, 0.1, (300, 2)), rng.normal(5, 0.6, (200, 2))])
    assert 5 <= (select_by_kpca(rows, Kernel("rbf", 0.5), 30) >= 300).sum() <= 15
