"""The prediction kernel, compared with float64 NumPy."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import softmax

from leansvm.kernels.simd import VECTOR_WIDTH
from leansvm.model.expansion import AsinhTransform, Evaluator, Expansion, TrainingSupport
from tests import world

SCORING_SCRIPT = """
import pickle, sys
from leansvm.kernels.simd import VECTOR_WIDTH
compute_scores, rows = pickle.load(sys.stdin.buffer)
pickle.dump((VECTOR_WIDTH, compute_scores(rows)), sys.stdout.buffer)
"""


def create_expansion(rng, band_count, prototype_count, output_count, *, centre=100.0) -> Expansion:
    """Return a random Gaussian expansion whose prototypes are scattered around `centre`."""
    prototypes = rng.normal(centre, 20, (prototype_count, band_count))
    weights, bias = rng.normal(size=(prototype_count, output_count)), rng.normal(size=output_count)
    scale = rng.uniform(0.02, 0.08, band_count)
    return Expansion(prototypes, scale, 0.5 / band_count, weights, bias)


@pytest.mark.parametrize(
    ("dtype", "order"),
    [
        ("uint8", "F"),
        ("int16", "F"),
        ("uint16", "F"),
        ("int64", "C"),
        ("float32", "C"),
        ("float64", "F"),
    ],
)
@given(
    band_count=st.integers(1, 220),
    prototype_count=st.integers(1, 80),
    output_count=st.integers(1, 27),
    row_count=st.integers(0, 450),
    kernel=st.sampled_from(["rbf", "laplacian"]),
    has_asinh=st.booleans(),
)
def test_outputs_match_float64_reference(
    dtype, order, band_count, prototype_count, output_count, row_count, kernel, has_asinh
):
    rng = np.random.default_rng([band_count, row_count])
    transform = None
    if has_asinh:
        centres = rng.normal(100, 20, band_count)
        transform = AsinhTransform(centres, rng.choice([0, 0.5, 30], band_count))
    expansion = create_expansion(rng, band_count, prototype_count, output_count)
    focus = rng.uniform(0, 2, (prototype_count, band_count)) if kernel == "laplacian" else None
    expansion = replace(expansion, kernel=kernel, tails=transform, focus=focus)
    rows = np.asarray(rng.normal(100, 20, (row_count, band_count)).clip(0, 255), dtype, order=order)
    expected_scores = world.compute_scores(expansion, rows)
    expected_probabilities = softmax(expected_scores, axis=1)

    scores = expansion.compute_scores(rows)
    tolerance = 1e-6 * (1 + np.abs(expansion.weights).sum(0).max())
    np.testing.assert_allclose(scores, expected_scores, atol=tolerance)

    evaluator = Evaluator(expansion)
    codes, confidence = np.arange(output_count + 1, dtype=np.uint8), np.empty(row_count, np.float32)
    predictions = evaluator.compute_codes(rows, codes, confidence=confidence)
    assert np.array_equal(predictions, scores.argmax(axis=1))
    np.testing.assert_allclose(confidence, expected_probabilities.max(axis=1), atol=1e-4)
    np.testing.assert_allclose(
        evaluator.compute_probabilities(rows).T, expected_probabilities, atol=1e-4
    )


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_asinh_transform_is_accurate_across_magnitudes_and_units(kernel):
    rows = np.geomspace(1e-3, 1e15, 300)[:, None] * [1, -1]
    scale, offset = np.array([-2, 0.1]), np.array([1.0, 0])
    transform = AsinhTransform(np.zeros(2), np.ones(2))
    expansion = Expansion(rows[::30], np.ones(2), 0.1, np.eye(10), np.zeros(10), kernel, transform)
    actual = expansion.to_raw_units(scale, offset).compute_scores((rows - offset) / scale)
    np.testing.assert_allclose(actual, world.compute_scores(expansion, rows), atol=1e-5)


def test_probabilities_tend_to_uniform_outside_training_clusters():
    rng = np.random.default_rng(0)
    expansion, rows = create_expansion(rng, 3, 9, 4), rng.normal(100, 40, (500, 3))
    centres, scales = rng.normal(100, 20, (5, 3)), rng.uniform(0.02, 0.05, (5, 3))
    distances = np.linalg.norm((rows[:, None] - centres) * scales, axis=2).min(axis=1)
    reliability = np.clip(distances**-4, 1e-3, 1)[:, None]
    expected = reliability * softmax(world.compute_scores(expansion, rows), axis=1)
    expected += (1 - reliability) / 4

    confidence, probabilities = np.empty(500, np.float32), np.empty((4, 500), np.float32)
    codes = np.arange(5, dtype=np.uint8)
    evaluator = Evaluator(expansion, support=TrainingSupport(centres, scales))
    predictions = evaluator.compute_codes(
        rows, codes, confidence=confidence, probabilities=probabilities
    )
    np.testing.assert_allclose(probabilities.T, expected, atol=1e-5)
    np.testing.assert_allclose(confidence, expected.max(axis=1), atol=1e-5)
    assert np.array_equal(predictions, Evaluator(expansion).compute_codes(rows, codes))


@given(start=st.integers(0, 400), row_count=st.integers(1, 400))
def test_score_is_independent_of_index_in_block(start, row_count):
    rng = np.random.default_rng(0)
    expansion, rows = create_expansion(rng, 7, 14, 5), rng.normal(100, 20, (800, 7))
    subset = np.s_[start : start + row_count]
    expected = expansion.compute_scores(rows)[subset]
    assert np.array_equal(expansion.compute_scores(rows[subset]), expected)


def test_large_values_with_small_variance_keep_precision():
    rng = np.random.default_rng(0)
    expansion, rows = create_expansion(rng, 3, 9, 2, centre=5e9), rng.normal(5e9, 20, (200, 3))
    expected = world.compute_scores(expansion, rows)
    np.testing.assert_allclose(expansion.compute_scores(rows), expected, atol=1e-5)


def test_only_non_finite_rows_get_last_code():
    rng = np.random.default_rng(0)
    evaluator, rows = Evaluator(create_expansion(rng, 4, 6, 3)), rng.normal(100, 20, (40, 4))
    codes = np.array([1, 2, 3, 0], np.uint8)
    expected = evaluator.compute_codes(rows, codes)
    rows[3, 0], rows[17, 3], rows[39, 1] = np.nan, np.inf, -np.inf
    expected[[3, 17, 39]] = 0
    assert np.array_equal(evaluator.compute_codes(rows, codes), expected)
    assert (np.isnan(evaluator.compute_probabilities(rows)) == (expected == 0)).all()


def test_score_of_distant_row_equals_bias():
    expansion = create_expansion(np.random.default_rng(0), 2, 5, 3)
    (actual,) = expansion.compute_scores(np.full((1, 2), -3e38))
    np.testing.assert_allclose(actual, expansion.bias, rtol=1e-6)


@pytest.mark.skipif(VECTOR_WIDTH == 16, reason="this CPU has no AVX-512")
def test_scores_are_identical_with_avx2_and_avx512():
    rng = np.random.default_rng(0)
    expansion, rows = create_expansion(rng, 7, 50, 5), rng.normal(100, 20, (999, 7))
    output = subprocess.check_output(
        [sys.executable, "-c", SCORING_SCRIPT],
        input=pickle.dumps((expansion.compute_scores, rows)),
        env=os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"},
    )
    vector_width, actual = pickle.loads(output)
    assert vector_width == 16
    assert np.array_equal(actual, expansion.compute_scores(rows))
