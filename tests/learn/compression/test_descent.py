"""The compiled gradients and optimizer, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from leansvm.learn.compression.descent import (
    BATCH_SIZE,
    L2_PENALTY,
    compute_gradients,
    fit_expansion,
)
from leansvm.model.expansion import Expansion
from tests import world


@pytest.mark.parametrize("power", [2, 1])
@settings(max_examples=12)
@given(
    column_count=st.integers(1, 40),
    prototype_count=st.integers(1, 40),
    output_count=st.integers(2, 9),
)
def test_gradients_match_finite_differences(power, column_count, prototype_count, output_count):
    rng = np.random.default_rng([column_count, prototype_count, output_count])
    batch = rng.normal(size=(BATCH_SIZE, column_count))
    targets = rng.dirichlet(np.ones(output_count), BATCH_SIZE)
    weights = rng.normal(size=(prototype_count + 1, output_count))
    prototypes = rng.normal(size=(prototype_count, column_count))
    metric_shape = prototype_count if power == 1 else 1, column_count
    log_metric = rng.normal(-np.log(2 * column_count), 0.3, metric_shape)

    def compute_loss(weights, prototypes, log_metric):
        distances = (np.exp(log_metric) * np.abs(batch[:, None] - prototypes) ** power).sum(axis=2)
        logits = np.exp(-distances) @ weights[:-1] + weights[-1]
        cross_entropy = -(targets * log_softmax(logits, axis=1)).sum(axis=1)
        return cross_entropy.mean() + L2_PENALTY / 2 * np.square(weights).sum()

    arrays = map(np.float32, (batch, targets, prototypes, np.exp(log_metric)))
    for index, gradient in enumerate(compute_gradients(*arrays, power, np.float32(weights))):
        step = 1e-7 * rng.normal(size=gradient.shape)
        forward, backward = [weights, prototypes, log_metric], [weights, prototypes, log_metric]
        forward[index], backward[index] = forward[index] + step, backward[index] - step
        expected = (compute_loss(*forward) - compute_loss(*backward)) / 2
        actual = (gradient * step).sum()
        assert abs(actual - expected) < 1e-3 * np.linalg.norm(gradient * step) + 1e-12


@pytest.mark.parametrize(("kernel", "max_error"), [("rbf", 0.005), ("laplacian", 0.02)])
def test_fit_recovers_expansion_with_same_kernel(kernel, max_error):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(5_000, 4)).astype(np.float32)
    prototypes, weights = rng.normal(size=(6, 4)), rng.normal(0, 8, (6, 3))
    teacher = Expansion(prototypes, np.array([1.5, 1, 1, 0.3]), 0.2, weights, np.zeros(3), kernel)
    expected = softmax(world.compute_scores(teacher, points), axis=1).astype(np.float32)
    start = Expansion(points[:12], np.ones(4), 0.3, np.zeros((12, 3)), np.zeros(3), kernel)
    fitted = fit_expansion(
        start, points, expected, rng, sampling_weights=np.ones(len(points)), step_count=1_500
    )
    actual = softmax(world.compute_scores(fitted, points), axis=1)
    assert np.abs(actual - expected).mean() < max_error
