"""The missing-value rule, counts, encoding, priors and `Predictor`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leansvm import InputError, LeanSVC
from leansvm.model.predictor import Counts, Encoding, Imputer, Indicator, MissingValueRule

NAMES = np.array(["field", "forest", "water"])
CLASS_MEANS = 1.5 * np.eye(3, 2)


def make_overlapping_classes(row_count, *, priors=(0.4, 0.3, 0.3), seed=1):
    """Return rows from three unit Gaussians at `CLASS_MEANS`, and their labels."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, row_count, p=priors)
    return rng.normal(size=(row_count, 2)) + CLASS_MEANS[y], NAMES[y]


@pytest.fixture(scope="module", params=[None, "balanced"])
def model(request):
    svc = LeanSVC(C=1, gamma=0.2, prototypes=2, class_weight=request.param)
    return svc.fit(*make_overlapping_classes(1_500, priors=[0.6, 0.3, 0.1], seed=0)).model_


@pytest.mark.parametrize(
    ("feature_count", "max_missing", "expected"),
    [(4, None, 0), (4, 0.24, 0), (4, 0.25, 1), (100, 0.29, 29)],
)
def test_max_missing_is_rounded_down(feature_count, max_missing, expected):
    assert MissingValueRule.from_fraction(feature_count, max_missing).max_missing_count == expected


def test_rule_distinguishes_imputed_incomplete_and_empty_rows():
    actual = MissingValueRule(feature_count=4, max_missing_count=1).apply(np.arange(5))
    assert actual.invalid.tolist() == [False, False, True, True, True]
    assert actual.incomplete.tolist() == [False, False, True, True, False]
    assert actual.counts == Counts(total=5, missing=3, incomplete=2, imputed=1)


def test_counts_add_by_field_and_round_trip_as_json():
    left = Counts(total=5, missing=1, unknown_categories={0: 1, 2: 3})
    right = Counts(total=2, sampled=2, unknown_categories={2: 1})
    expected = Counts(total=7, missing=1, sampled=2, unknown_categories={0: 1, 2: 4})
    assert left + right == expected
    assert msgspec.json.decode(msgspec.json.encode(expected), type=Counts) == expected


@given(feature_count=st.integers(1, 30), factor_count=st.integers(0, 16))
def test_imputation_equals_gaussian_conditional_mean(feature_count, factor_count):
    rng, shape = np.random.default_rng([feature_count, factor_count]), (20, feature_count)
    loadings = rng.normal(0, 0.3, (feature_count, factor_count))
    mean, deviation = rng.normal(size=feature_count), rng.uniform(1, 9, feature_count)
    covariance = loadings @ loadings.T + 0.1 * np.eye(feature_count)
    standardized = np.where(rng.random(shape) < 0.3, np.nan, rng.uniform(-3, 3, shape))
    rows = mean + deviation * standardized
    for row in standardized:
        missing = np.isnan(row)
        weights = np.linalg.solve(covariance[np.ix_(~missing, ~missing)], row[~missing])
        row[missing] = covariance[np.ix_(missing, ~missing)] @ weights
    expected = mean + deviation * standardized

    encoding = Encoding(Imputer(mean, deviation, loadings, 0.1), ())
    np.testing.assert_allclose(encoding.encode(rows, impute=True), expected, atol=1e-9)
    raw_encoding = encoding.to_raw_units(np.full(feature_count, -2.0), np.ones(feature_count))
    raw_columns = raw_encoding.encode((1 - rows) / 2, impute=True)
    np.testing.assert_allclose(1 - 2 * raw_columns, expected, atol=1e-9)


def test_indicators_encode_categories_and_missing_values():
    imputer = Imputer(np.array([0, 5.0]), np.array([0, 1.0]), np.zeros((2, 0)), 1.0)
    indicators = Indicator(0, 0, 0.75), Indicator(0, 1, 0.25), Indicator(1, None, 1.0)
    rows = np.array([[0, 2], [1, np.nan], [np.nan, 3]])
    expected = [[0, 2, 1, 0, 0], [1, 5, 0, 1, 1], [0, 3, 0.75, 0.25, 0]]
    assert Encoding(imputer, indicators).encode(rows, impute=True).tolist() == expected


def test_true_priors_approach_bayes_accuracy(model):
    priors = [0.1, 0.2, 0.7]
    X, y = make_overlapping_classes(2_000, priors=priors)
    posteriors = priors * np.exp(-np.square(X[:, None] - CLASS_MEANS).sum(axis=2) / 2)
    accuracy = (model.predict(X, priors={"Field": 0.1, 2: 0.2, "water": 0.7}) == y).mean()
    assert accuracy > (NAMES[posteriors.argmax(axis=1)] == y).mean() - 0.08
    assert accuracy > (model.predict(X) == y).mean() + 0.05


def test_training_priors_leave_probabilities_unchanged(model):
    X, _ = make_overlapping_classes(50)
    is_balanced = np.ptp(model.training.shares) < 1e-9
    priors = [1 / 3] * 3 if is_balanced else np.divide(model.training.samples, 1_500)
    actual = model.predict_proba(X, priors=dict(zip(NAMES, priors, strict=True)))
    np.testing.assert_allclose(actual, model.predict_proba(X), atol=1e-6)


def test_classes_without_a_prior_keep_their_ratio(model):
    X = make_overlapping_classes(50)[0] / 2
    default, shifted = model.predict_proba(X), model.predict_proba(X, priors={"water": 0.9})
    expected = default[:, 0] / default[:, 1]
    np.testing.assert_allclose(shifted[:, 0] / shifted[:, 1], expected, rtol=1e-4)
    assert (shifted[:, 2] > default[:, 2]).all()


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"town": 0.5}, "names town, but the classes are field, forest, water"),
        ({"field": 0.5, "forest": 0.5}, "leaves nothing for water"),
        ({"field": 0.5, "forest": 0.2, "water": 0.1}, "must add up to 1, not 0.8"),
        ({"field": 60}, "between 0 and 1"),
        ({"field": 0.2, "1": 0.3}, "field twice"),
    ],
)
def test_invalid_priors_are_rejected(model, priors, message):
    with pytest.raises(InputError, match=message):
        model.create_predictor(priors=priors)


def test_probabilities_decay_to_uniform_and_keep_their_order(model):
    outliers = np.array([[30.0, 0], [-12, 12], [1e30, 1e30]])
    probabilities = model.predict_proba(outliers)
    np.testing.assert_allclose(probabilities, 1 / 3, atol=0.01)
    expected = model.logits.compute_scores(outliers).argmax(axis=1)
    assert np.array_equal(probabilities.argmax(axis=1), expected)


def test_results_are_independent_of_units_and_batches(model):
    X, _ = make_overlapping_classes(301)
    X[::7, 0], X[0] = np.nan, [9, 9]
    repeat_count = 1_000  # enough rows for three encoding batches
    expected = np.tile(model.predict_proba(X, max_missing=0.5).T, repeat_count)
    scale, offset = np.array([1e-4, -3]), np.array([-0.1, 7])
    raw_rows = np.tile((X - offset) / scale, (repeat_count, 1))

    predictor = model.create_predictor(units=(scale, offset), max_missing=0.5)
    confidence = np.empty(len(raw_rows), np.float32)
    probabilities = np.empty(expected.shape, np.float32)
    codes = predictor.compute_codes(raw_rows, confidence=confidence, probabilities=probabilities)
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)
    np.testing.assert_allclose(confidence, expected.max(axis=0), atol=1e-4)
    assert np.array_equal(codes, model.codes[expected.argmax(axis=0)])


def test_predictor_is_not_mutated_by_concurrent_use(model):
    X, _ = make_overlapping_classes(8_000)
    X[::7, 0] = np.nan
    predictor = model.create_predictor(max_missing=0.5)
    initial_state = pickle.dumps(predictor)
    with ThreadPoolExecutor(4) as pool:
        actual = np.concatenate(list(pool.map(predictor.predict_labels, np.split(X, 16))))
    assert np.array_equal(actual, model.predict(X, max_missing=0.5))
    assert pickle.dumps(predictor) == initial_state
