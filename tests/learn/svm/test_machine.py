"""The SVM, its solver and the cascade, against libsvm."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from sklearn.metrics import pairwise_kernels
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from leansvm.learn.dataset import LabelledRows
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.machine import SvmProblem, fit_cascade, fit_svm


def make_samples(row_count, class_count, *, seed=0, **options):
    options = {"n_features": 5, "n_informative": 5, "n_redundant": 0} | options
    X, y = make_classification(row_count, n_classes=class_count, random_state=seed, **options)
    return X.astype(np.float32), y


def make_unweighted(X, y):
    return LabelledRows(X, y, np.ones(len(y)))


def make_problem(class_count, *, C, kernel="rbf", gamma=0.2, one_against_rest=False):
    return SvmProblem(
        C=C,
        kernel=Kernel(kernel, gamma),
        class_count=class_count,
        one_against_rest=one_against_rest,
    )


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@given(
    seed=st.integers(0, 99),
    C=st.sampled_from([0.01, 1, 100]),
    gamma=st.sampled_from([0.01, 0.3, 3]),
)
def test_binary_svm_matches_libsvm(kernel, seed, C, gamma):
    X, y = make_samples(30 + 3 * seed, 2, seed=seed)
    svm = fit_svm(LabelledRows(X, y, y + 1.0), make_problem(2, C=C, kernel=kernel, gamma=gamma))
    kernel_function = partial(pairwise_kernels, metric=kernel, gamma=gamma)
    reference = SVC(C=C, kernel=kernel_function, class_weight={1: 2}, tol=1e-6).fit(X, y)
    expected = reference.decision_function(X)
    np.testing.assert_allclose(svm.compute_margins(X)[:, 1], expected, atol=0.02)


def test_working_sets_match_libsvm_on_many_noisy_rows():
    X, y = make_samples(5_000, 2, flip_y=0.3)
    svm = fit_svm(make_unweighted(X, y), make_problem(2, C=5, one_against_rest=True))
    expected = SVC(C=5, gamma=0.2).fit(X, y).decision_function(X)
    np.testing.assert_allclose(svm.compute_margins(X)[:, 1], expected, atol=0.02)


def test_one_against_one_matches_libsvm():
    X, y = make_samples(600, 5)
    svm = fit_svm(make_unweighted(X, y), make_problem(5, C=10))
    is_unambiguous = svm.compute_margins(X).max(axis=1) > 0.01
    assert is_unambiguous.mean() > 0.98
    expected = SVC(C=10, gamma=0.2).fit(X, y).predict(X)
    assert np.array_equal(svm.predict(X)[is_unambiguous], expected[is_unambiguous])


def test_one_against_rest_matches_libsvm():
    X, y = make_samples(600, 5)
    svm = fit_svm(make_unweighted(X, y), make_problem(5, C=10, one_against_rest=True))
    expected = OneVsRestClassifier(SVC(C=10, gamma=0.2)).fit(X, y).decision_function(X)
    np.testing.assert_allclose(svm.compute_margins(X), expected, atol=0.02)


@pytest.mark.parametrize("one_against_rest", [False, True])
@pytest.mark.parametrize("present_labels", [[0], [1], [0, 2]])
def test_class_without_rows_is_never_predicted(one_against_rest, present_labels):
    X, y = make_samples(90, 3)
    data = make_unweighted(X, y).select_rows(np.isin(y, present_labels))
    svm = fit_svm(data, make_problem(3, C=1, one_against_rest=one_against_rest))
    assert sorted(set(svm.predict(X))) == present_labels


@pytest.mark.parametrize("one_against_rest", [False, True])
def test_cascade_matches_direct_fit_and_keeps_rare_class(one_against_rest):
    X, y = make_samples(24_000, 3, class_sep=2.5, flip_y=0)
    X[:4], y[:4] = X[:4] / 10 + 9, 3
    data = make_unweighted(X, y)
    problem = make_problem(4, C=10, gamma=0.1, one_against_rest=one_against_rest)
    svm, row_count = fit_cascade(data, problem, map, seed=0)
    assert row_count == len(X)
    assert svm.predict(X[:4]).tolist() == [3] * 4
    assert np.array_equal(svm.vectors, X[svm.support])
    expected = fit_svm(data, problem).compute_margins(X)
    np.testing.assert_allclose(svm.compute_margins(X), expected, atol=0.03)


def test_cascade_limits_rows_with_noisy_labels():
    X, y = make_samples(30_000, 2, flip_y=0.5)
    data, problem = make_unweighted(X, y), make_problem(2, C=1)
    svm, row_count = fit_cascade(data, problem, map, seed=0, max_rows=3_000)
    assert row_count == 3_000
    reference_accuracy = SVC(gamma=0.2).fit(X[:3_000], y[:3_000]).score(X, y)
    assert (svm.predict(X) == y).mean() > reference_accuracy - 0.01
