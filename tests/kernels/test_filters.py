"""The compiled map filters, compared with their NumPy references."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from leansvm.kernels.filters import apply_majority_filter, merge_patches, smooth_probabilities
from tests import reference_filters

SEEDS = st.integers(0, 999)
NODATA = np.uint8(0)


@given(seed=SEEDS, size=st.sampled_from([3, 5, 9]), width=st.integers(1, 70))
def test_majority_filter_matches_reference(seed, size, width):
    codes = np.random.default_rng(seed).integers(0, 1 + seed % 5, (6, width)).astype("uint8")
    class_codes = np.arange(1, 5, dtype="uint8")
    actual = apply_majority_filter(np.pad(codes, size // 2), class_codes, NODATA, size)
    assert np.array_equal(actual, reference_filters.apply_majority_filter(codes, size))


@given(
    seed=SEEDS, min_size=st.integers(2, 40), width=st.integers(1, 16), class_count=st.integers(2, 6)
)
def test_merge_patches_matches_reference(seed, min_size, width, class_count):
    rng = np.random.default_rng(seed)
    codes = rng.integers(seed % 2, class_count + 1, (9, width)).astype("uint8")
    actual = np.pad(codes, 1)
    merge_patches(actual, NODATA, min_size)
    assert np.array_equal(actual[1:-1, 1:-1], reference_filters.merge_patches(codes, min_size))


@given(
    seed=SEEDS,
    radius=st.integers(1, 7),
    width=st.sampled_from([1, 2, 17, 50, 700]),
    class_count=st.integers(2, 9),
    feature_count=st.integers(1, 40),
    has_missing=st.booleans(),
)
def test_smoothing_matches_reference(seed, radius, width, class_count, feature_count, has_missing):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(feature_count, 5, width))
    features[1:][rng.random(features[1:].shape) < 0.3 * has_missing] = np.nan
    probabilities = rng.dirichlet([0.5] * class_count, (5, width)).transpose(2, 0, 1)
    probabilities[:, rng.random((5, width)) < 0.2] = np.nan
    interior, is_valid = np.s_[..., radius:-radius, radius:-radius], ~np.isnan(probabilities[0])
    expected = reference_filters.smooth_probabilities(probabilities, features, 2 * radius + 1)
    expected = expected[:, is_valid]

    padding = (0, 0), (radius, radius), (radius, radius)
    class_indices, averages = smooth_probabilities(
        np.pad(np.nan_to_num(probabilities), padding).astype("float32"),
        np.pad(features, padding).astype("float32"),
        radius,
        has_missing=has_missing,
        keep_all=True,
    )
    actual = averages[interior][:, is_valid]
    assert np.allclose(actual, [expected.max(axis=0), *expected], atol=1e-5)
    assert np.array_equal(class_indices[interior][is_valid], expected.argmax(axis=0))
