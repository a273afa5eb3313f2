"""The columns' relevance weights, against the marginal likelihood written with dense matrices."""

import numpy as np
from scipy.spatial.distance import cdist

from leansvm.learn.preprocessing import compute_likelihood_gradient, fit_relevance


def make_interaction(row_count):
    """Return six columns, and labels that depend on the product of columns 1 and 4."""
    X = np.random.default_rng(0).normal(size=(row_count, 6)).astype(np.float32)
    return X, (X[:, 1] * X[:, 4] > 0).astype(int)


def test_likelihood_gradient_matches_finite_differences():
    X, y = make_interaction(64)
    start, targets = np.log([0.1, 0.2, 0.3, 0.1, 0.4, 0.2, 0.15]), y - y.mean()

    def compute_likelihood(parameters):
        scaled, noise = X * np.exp(parameters[:-1]), np.exp(parameters[-1])
        covariance = np.exp(-cdist(scaled, scaled, "cityblock")) + noise * np.eye(64)
        quadratic_form = targets @ np.linalg.solve(covariance, targets)
        return -(64 * np.log(quadratic_form) + np.linalg.slogdet(covariance)[1]) / 2

    expected = [
        (compute_likelihood(start + step) - compute_likelihood(start - step)) / 2e-5
        for step in 1e-5 * np.eye(7)
    ]
    actual = compute_likelihood_gradient(X, y, np.exp(start[:-1]), 0.15)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_relevance_detects_interacting_columns():
    weights = np.exp(fit_relevance(*make_interaction(300), np.random.default_rng(0)))
    assert weights[[1, 4]].min() > 10 * weights[[0, 2, 3, 5]].max()
