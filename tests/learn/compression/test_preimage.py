"""The papers' methods against their equations, written with dense matrices."""

from functools import partial

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.datasets import load_wine, make_blobs
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from leansvm import InputError, LeanSVC
from leansvm.learn.compression.preimage import find_preimage
from leansvm.learn.svm.kernels import Kernel

GAMMA = 0.05
X, Y = load_wine(return_X_y=True)
X = scale(X)


def solve_direct(vectors, beta):
    K = rbf_kernel(vectors, gamma=GAMMA)
    return (beta * (K @ beta)) @ vectors / (beta @ K @ beta)


def solve_fixed_point(vectors, beta):
    z = solve_direct(vectors, beta)
    for _ in range(500):
        weights = beta * rbf_kernel(vectors, z[None], gamma=GAMMA)[:, 0]
        z = weights @ vectors / weights.sum()
    return z


def solve_qp(rows, vectors, beta, kernel):
    K, q = kernel(rows, gamma=GAMMA), kernel(rows, vectors, gamma=GAMMA) @ beta
    mu = minimize(
        lambda mu: (mu @ K @ mu - 2 * mu @ q, 2 * (K @ mu - q)),
        np.full(len(rows), 1 / len(rows)),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * len(rows),
        constraints={"type": "eq", "fun": lambda mu: mu.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    return mu @ rows


@pytest.mark.parametrize(
    ("method", "kernel_name"),
    [("direct", "rbf"), ("qp", "rbf"), ("fixed_point", "rbf"), ("qp", "laplacian")],
)
def test_decision_matches_equation_24(method, kernel_name):
    y, kernel = Y == 1, {"rbf": rbf_kernel, "laplacian": laplacian_kernel}[kernel_name]
    svc = SVC(C=1, kernel=partial(kernel, gamma=GAMMA), tol=1e-6).fit(X, y)
    alpha = np.zeros(len(X))
    alpha[svc.support_] = np.abs(svc.dual_coef_[0])
    expected = svc.intercept_[0]
    for sign, side in ((1, y), (-1, ~y)):
        vectors, side_alpha = X[side & (alpha > 0)], alpha[side & (alpha > 0)]
        beta = side_alpha / side_alpha.sum()
        if method == "qp":
            z = solve_qp(X[side & (alpha < 1)], vectors, beta, kernel)
        else:
            z = {"direct": solve_direct, "fixed_point": solve_fixed_point}[method](vectors, beta)
        norm = np.sqrt(beta @ kernel(vectors, gamma=GAMMA) @ beta)
        expected += sign * side_alpha.sum() * norm * kernel(X, z[None], gamma=GAMMA)[:, 0]
    fitted = LeanSVC(method, C=1, gamma=GAMMA, kernel=kernel_name).fit(X, y)
    np.testing.assert_allclose(fitted.decision_function(X), expected, atol=0.03)
    assert (len(fitted.prototypes_), fitted.n_support_vectors_) == (2, len(svc.support_))


@pytest.mark.parametrize("method", ["direct", "qp", "fixed_point"])
def test_tuned_multiclass_model_has_two_prototypes_per_class(method):
    fitted = LeanSVC(method).fit(X[::2], Y[::2])
    assert len(fitted.prototypes_) == 6
    assert fitted.score(X[1::2], Y[1::2]) > 0.92


def test_qp_handles_all_multipliers_at_bound():
    rows, y = make_blobs(60, 6, centers=2, random_state=0)
    fitted = LeanSVC("qp", C=0.001, gamma=0.1).fit(rows, y)
    assert fitted.n_support_vectors_ == 60
    assert fitted.score(rows, y) == 1


def test_qp_handles_20_000_rows():
    rows = np.random.default_rng(0).normal(size=(20_000, 4)).astype(np.float32)
    alpha = (np.arange(len(rows)) < 500) * 1.0
    point, _ = find_preimage(rows, alpha, alpha == 0, Kernel("rbf", 0.2), "qp")
    np.testing.assert_allclose(point, rows[:500].mean(axis=0), atol=0.05)


def test_preimage_method_rejects_other_prototype_count():
    with pytest.raises(InputError, match="method direct has 2"):
        LeanSVC("direct", prototypes=4).fit(X, Y)


@pytest.mark.parametrize("method", ["direct", "fixed_point"])
def test_gaussian_preimage_method_rejects_laplacian(method):
    with pytest.raises(InputError, match=f"{method} follows from the derivative of the Gaussian"):
        LeanSVC(method, kernel="laplacian").fit(X, Y)
