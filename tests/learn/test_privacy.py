"""No training row can be read from a model."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from leansvm import EnclosingBall, LeanSVC
from leansvm.learn.privacy import PrivacyGuard


def compute_clearance(points, rows):
    """Return the least ratio of a point's distance to a row over that row's to its neighbour."""
    rows = np.unique(rows, axis=0)
    ratios = []
    for unit in (1, np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1)):
        distances = cdist(rows / unit, rows / unit) + np.diag(np.full(len(rows), np.inf))
        ratios.append((cdist(points / unit, rows / unit) / distances.min(axis=1)).min())
    return min(ratios)


def has_rounded_copy(points, rows, decimals):
    """Return whether a point rounds to a row that fewer than ten samples have."""
    match_counts = np.isclose(points.round(decimals)[:, None], rows).all(axis=2).sum(axis=1)
    return bool(((match_counts > 0) & (match_counts < 10)).any())


def list_stored_points(model):
    return model.decision.prototypes, model.balls.prototypes, model.region.centres


def list_stored_floats(model):
    numbers = []
    json.loads(model.to_json(), parse_float=lambda text: numbers.append(float(text)))
    return np.array(numbers)


def make_samples(kind, *, seed=0):
    """Return random labels of the `kind` "plain", "tiny classes" or "duplicates"."""
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(60, 5)) * [1, 10, 100, 1, 1], np.arange(60) % 2
    if kind == "tiny classes":
        X[:3, 0], y[:3] = [9, -9, -9.5], [2, 3, 3]
    if kind == "duplicates":
        X, y = np.repeat(X[:6], 20, axis=0), np.repeat(y[:6], 20)
    return X, y


@pytest.mark.parametrize("method", ["refined", "direct", "qp", "fixed_point"])
@pytest.mark.parametrize(
    ("kind", "gamma"), [("plain", 200), ("tiny classes", 1), ("duplicates", 5)]
)
def test_model_stores_no_near_copy(method, kind, gamma):
    X, y = make_samples(kind)
    model = LeanSVC(method, C=10, gamma=gamma).fit(X, y).model_
    for points in list_stored_points(model):
        assert compute_clearance(points, X) >= 0.5
    assert not np.isclose(list_stored_floats(model)[:, None], X.ravel(), rtol=1e-7, atol=0).any()


def test_statistics_reveal_no_singleton_class_or_outlier():
    X, y = np.random.default_rng(0).normal(size=(80, 1)), np.arange(80) % 2
    X[0], y[0] = 123.456789, 2
    balls = LeanSVC(C=1, gamma=1).fit(X, y).model_.balls
    radius = np.sqrt(-np.log(-balls.bias[2] / 0.92 / balls.weights[-1, 2]) / balls.gamma)
    assert abs(radius / balls.scale[0] - abs(balls.prototypes[-1, 0] - X[0, 0])) > 0.1
    X = np.column_stack([X, np.arange(80) == 7]) * 98_765.43
    model = LeanSVC("direct", C=1, gamma=1).fit(X, y).model_
    for scale in (model.decision.scale, model.balls.scale):
        assert abs(80 / np.sqrt(79) / scale[1] - 98_765.43) > 100


@pytest.mark.parametrize("row_count", [12, 60, 150])
def test_difference_of_means_reveals_no_singleton_class(row_count):
    X, y = np.random.default_rng(0).normal(size=(row_count, 20)), np.arange(row_count) % 2
    y[0] = 2
    region = LeanSVC(C=1, gamma=0.05).fit(X, y).model_.region
    sum_of_other_classes = np.bincount(y)[:2] @ region.centres[-3:-1]
    for overall_mean in (region.centres[0], region.mean):
        assert np.std(row_count * overall_mean - sum_of_other_classes - X[0]) > 1


def test_float32_copy_does_not_count_as_neighbour():
    X, y = make_samples("plain")
    X[0], y[:2] = 3 * X.std(axis=0), 2
    X[1] = X[0].astype(np.float32)
    for points in list_stored_points(LeanSVC(C=10, gamma=1).fit(X, y).model_):
        assert compute_clearance(points, X[1:]) >= 0.499


@pytest.mark.parametrize("seed", range(10))
def test_tiny_classes_are_predicted_after_repair(seed):
    X, y = make_samples("tiny classes", seed=seed)
    svc = LeanSVC(C=10, gamma=0.3, random_state=seed).fit(X, y)
    assert svc.predict(X[:3]).tolist() == [2, 3, 3]
    assert compute_clearance(svc.prototypes_, X) >= 0.5


def test_enclosing_ball_stores_no_near_copy():
    X, _ = make_samples("duplicates")
    assert compute_clearance(EnclosingBall(gamma=2, prototypes=4).fit(X).prototypes_, X) >= 0.5


@given(row_count=st.integers(2, 2_500), feature_count=st.integers(2, 12))
def test_guard_moves_exact_copies(row_count, feature_count):
    rng = np.random.default_rng(row_count)
    X = rng.normal(size=(row_count, feature_count)) * rng.uniform(0.1, 10, feature_count)
    repair = PrivacyGuard(X).repair_prototypes(X[:2])
    assert repair.moved_count == 2
    assert compute_clearance(repair.prototypes, X) >= 0.5


@pytest.mark.parametrize("method", ["refined", "direct"])
@pytest.mark.parametrize("band_count", [1, 3])
def test_dense_integer_data_trains_accurately(method, band_count):
    y = np.arange(3_000) % 2
    X = np.random.default_rng(0).normal(20 + 12 * y[:, None], 3, (3_000, band_count)).round()
    assert LeanSVC(method, C=1, gamma=0.3).fit(X, y).score(X, y) > 0.96


@pytest.mark.parametrize("decimals", [0, 2])
def test_no_stored_point_rounds_to_rare_row(decimals):
    y = np.arange(500) % 2
    X = np.random.default_rng(0).poisson(0.4 + 2 * y[:, None], (500, 5)) / 10**decimals
    near_copies = X[:40] + 0.45 / 10**decimals
    assert has_rounded_copy(near_copies, X, decimals)
    assert not has_rounded_copy(
        PrivacyGuard(X).repair_prototypes(near_copies).prototypes, X, decimals
    )
    for points in list_stored_points(LeanSVC(prototypes=12, C=1).fit(X, y).model_):
        assert not has_rounded_copy(points, X, decimals)


def test_imputer_and_asinh_store_no_sample_value_or_rare_category():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.lognormal(size=(91, 3)) * [1, 1e3, 1e-3], columns=list("abc"))
    y = frame.a > 1
    values = frame.to_numpy().ravel()
    frame.loc[:20, "b"] = np.nan
    frame["town"] = ["Only One", *["north", "south"] * 45]
    model = LeanSVC(C=1, kernel="laplacian", max_missing=0.5).fit(frame, y).model_
    assert model.decision.tails and b"Only One" not in model.to_json()
    assert not np.isclose(list_stored_floats(model)[:, None], values, rtol=1e-6, atol=0).any()
