"""`LeanSVC`."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.datasets import make_blobs, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from leansvm import InputError, LeanSVC
from tests import world


def make_checkerboard(row_count, seed):
    """Return a checkerboard, which two prototypes cannot separate."""
    X = np.random.default_rng(seed).uniform(-1, 1, (row_count, 2))
    return X, (np.sin(4 * X[:, 0]) * np.sin(4 * X[:, 1]) > 0).astype(int)


def test_grid_search_over_pipeline_accepts_frames_and_text_labels():
    table = world.make_frame(120)
    pipeline = make_pipeline(
        StandardScaler().set_output(transform="pandas"), LeanSVC(C=1, gamma=0.2)
    )
    search = GridSearchCV(pipeline, {"leansvc__prototypes": np.array([1, 2])}, cv=2)
    search.fit(table.drop(columns="label"), table.label)
    assert search.predict(table.drop(columns="label")).tolist() == table.label.tolist()


def test_auto_size_increases_only_for_accuracy():
    assert len(LeanSVC().fit(*make_blobs(300, 4, centers=2, random_state=0)).prototypes_) == 2
    svc = LeanSVC(C=100, gamma=1).fit(*make_checkerboard(1_500, 0))
    reference = make_pipeline(StandardScaler(), SVC(C=100, gamma=1)).fit(
        *make_checkerboard(1_500, 0)
    )
    assert 2 < len(svc.prototypes_) <= 32
    assert (
        svc.score(*make_checkerboard(5_000, 1))
        > reference.score(*make_checkerboard(5_000, 1)) - 0.01
    )


def make_spirals(rng):
    y, radius = rng.integers(2, size=2_000), np.sqrt(rng.random(2_000))
    points = radius * np.exp(2j * np.pi * (3 * radius + y / 2))
    return np.column_stack([points.real, points.imag]) + rng.normal(0, 0.02, (2_000, 2)), y


def make_parity(rng):
    X = rng.integers(2, size=(3_000, 7))
    return X, X[:, :6].sum(axis=1) % 2


def make_undeclared_nodata(rng):
    X, y = make_classification(3_000, 10, n_informative=6, n_classes=3, random_state=0)
    return np.where(rng.random(X.shape) < 0.003, -999, X), y


@pytest.mark.parametrize("make_dataset", [make_spirals, make_parity, make_undeclared_nodata])
def test_auto_size_matches_svc_where_few_prototypes_underfit(make_dataset):
    X, y = make_dataset(np.random.default_rng(1))
    train, test = (X[::2], y[::2]), (X[1::2], y[1::2])
    lean_svc = LeanSVC().fit(*train)
    search = GridSearchCV(SVC(C=100), {"gamma": [0.1, 1, 10]}, cv=2)
    svc = make_pipeline(StandardScaler(), search).fit(*train)
    assert lean_svc.score(*test) > svc.score(*test) - 0.03


def test_auto_size_warns_if_it_misses_the_tolerance():
    X = np.arange(240)[:, None] % 12  # its 12 support vectors limit the model to 6 prototypes
    with pytest.warns(ConvergenceWarning, match="points below the SVM.*more prototypes"):
        LeanSVC(C=100, gamma=20).fit(X, X[:, 0] % 3)


@pytest.mark.parametrize("magnitude", [1e-25, 1e25])
def test_extreme_magnitudes_require_standardize(magnitude):
    X, y = np.random.default_rng(0).normal(size=(40, 2)) * magnitude, np.arange(40) % 2
    with pytest.raises(ValueError, match="without standardize"):
        LeanSVC(standardize=False).fit(X, y)


def test_missed_tolerance_is_reported_in_notes():
    model = LeanSVC(prototypes=2, C=100, gamma=1).fit(*make_checkerboard(600, 0)).model_
    validation = model.training.validation
    assert validation.loss == pytest.approx(validation.svm_accuracy - validation.accuracy, abs=0.05)
    assert f"{100 * validation.loss:.1f} points below the SVM" in model.training.notes[0]


def test_training_is_reproducible_for_any_n_jobs():
    serial, parallel, other_seed = (
        LeanSVC(n_jobs=job_count, random_state=seed)
        .fit(*make_checkerboard(150, 0))
        .model_.to_json()
        for job_count, seed in ((1, 3), (2, 3), (2, 4))
    )
    assert serial == parallel != other_seed


def test_groups_prevent_leakage_between_folds():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 15)
    X, y = rng.normal(size=(40, 6))[groups] + rng.normal(0, 0.02, (600, 6)), groups % 2
    grouped, ungrouped = (
        LeanSVC(C=10, gamma=1, prototypes=8).fit(X, y, fit_groups).model_.training.validation
        for fit_groups in (groups, None)
    )
    assert grouped.svm_accuracy < 0.7 and ungrouped.svm_accuracy > 0.99


def test_metadata_routing_forwards_groups_in_grid_search():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 5)
    X, y = rng.normal(size=(40, 6))[groups] + rng.normal(0, 0.02, (200, 6)), groups // 20
    search = GridSearchCV(LeanSVC(gamma=1, prototypes=2), {"C": [10]}, cv=GroupKFold(2))
    with config_context(enable_metadata_routing=True):
        search.fit(X, y, groups=groups)
    assert search.best_estimator_.model_.training.validation.svm_accuracy < 0.7


def test_class_weight_of_absent_class_is_ignored_with_warning():
    X, y = make_checkerboard(60, 0)
    with pytest.warns(UserWarning, match="class_weight names 2, which y lacks"):
        svc = LeanSVC("direct", C=1, gamma=1, class_weight={1: 3, 2: 9}).fit(X, y)
    assert svc.model_.training.shares[1] == pytest.approx(3 * y.sum() / (60 + 2 * y.sum()))


def test_sample_weight_matches_libsvm():
    (X, y), weights = make_checkerboard(200, 0), np.random.default_rng(0).uniform(0.1, 5, 200)
    actual = LeanSVC("direct", C=1, gamma=3, standardize=False).fit(X, y, sample_weight=weights)
    expected = SVC(C=1, gamma=3).fit(X, y, sample_weight=weights)
    assert actual.n_support_vectors_ == pytest.approx(len(expected.support_), abs=1)


def make_applicants(row_count, seed):
    """Return a frame whose class depends on a text column, a number, and its being missing."""
    rng = np.random.default_rng(seed)
    home = rng.choice(["rent", "own", "other"], row_count)
    income = np.where(rng.random(row_count) < 0.15, np.nan, rng.normal(size=row_count))
    frame = pd.DataFrame({"home": home, "income": income, "age": rng.normal(size=row_count)})
    return frame, np.where((home == "own") ^ ((income > 1) | np.isnan(income)), "good", "bad")


def test_frame_accepts_text_and_missing_values_and_unknown_category_is_missing():
    with pytest.raises(InputError, match=r"NaN in \d+ rows.*max_missing"):
        LeanSVC().fit(*make_applicants(600, 0))
    svc = LeanSVC(max_missing=0.4, C=10).fit(*make_applicants(600, 0))
    X, y = make_applicants(600, 1)
    assert svc.score(X, y) > 0.96 and svc.prototypes_.shape[1] == 3
    assert np.array_equal(svc.decision_function(X) > 0, svc.predict(X) == "good")
    assert np.array_equal(svc.model_.predict(X, max_missing=0.4), svc.predict(X))
    assert svc.model_.predict(X).isna().equals(X.income.isna().rename("predicted"))
    complete = X.dropna()
    unknown, empty = (svc.predict_proba(complete.assign(home=home)) for home in ("boat", None))
    assert np.array_equal(unknown, empty)
    with pytest.raises(InputError, match=r"lacks home, income\. Raise max_missing"):
        svc.predict(X.assign(home="boat"))


def test_never_predicted_class_is_reported():
    X, y = make_blobs(300, 3, centers=2, random_state=1)
    y[:5] = 7
    (note,) = LeanSVC(C=0.1, gamma=0.1).fit(X, y).model_.training.notes
    assert "never predicted, so maps may lack them: 7." in note


def test_class_within_one_group_is_split_and_reported():
    X, y = make_blobs(200, 3, centers=2, random_state=1)
    svc = LeanSVC(C=1, gamma=0.3).fit(X, y, np.where(y, -1, np.arange(200) % 10))
    assert (
        svc.model_.training.validation.accuracy == 1
        and svc.predict_proba(X).max(axis=1).mean() > 0.95
    )
    assert svc.model_.training.notes[0].endswith("in: 1.")


def test_boolean_labels_have_codes_0_and_1():
    X, y = make_blobs(60, 3, centers=2, random_state=1)
    svc = LeanSVC(C=1, gamma=0.3, class_weight={0: 1, True: 2}).fit(X, y == 1)
    assert svc.predict(X).dtype == bool and np.array_equal(svc.model_.predict(X), y)


def test_class_weight_increases_recall_and_probabilities_are_calibrated():
    X, y = make_classification(6_000, 4, weights=[0.9], class_sep=0.7, flip_y=0.02, random_state=1)
    unweighted, balanced = (
        LeanSVC(C=1, gamma=0.25, class_weight=class_weight).fit(X[:2_000], y[:2_000])
        for class_weight in (None, "balanced")
    )
    X, y = X[2_000:], y[2_000:]
    assert recall_score(y, balanced.predict(X)) > recall_score(y, unweighted.predict(X)) + 0.1
    probabilities = unweighted.predict_proba(X)
    assert probabilities.max(axis=1).mean() == pytest.approx(unweighted.score(X, y), abs=0.02)
    assert log_loss(y, probabilities) < log_loss(y, np.full(len(y), y.mean()))


def test_constant_feature_is_ignored():
    table = world.make_frame().assign(flag=7.0)
    labels = table.pop("label")
    svc = LeanSVC(C=1, gamma=0.2).fit(table, labels)
    assert np.array_equal(svc.predict_proba(table), svc.predict_proba(table.assign(flag=-1e6)))


@pytest.mark.parametrize(
    "parameters",
    [
        {"method": "best"},
        {"prototypes": 0},
        {"C": -1},
        {"tolerance": "low"},
        {"class_weight": {"x": 1}},
    ],
)
def test_invalid_parameter_is_rejected_by_name(parameters):
    with pytest.raises(InputError, match=next(iter(parameters))):
        LeanSVC(**parameters).fit(*make_checkerboard(40, 0))


@pytest.mark.parametrize(("name", "train_count"), [("pendigits", 7_494), ("satimage", 4_435)])
def test_real_table_matches_svc_accuracy_at_a_tenth_of_the_size(data, name, train_count):
    X, y = world.load_table(data, name)
    svc = LeanSVC().fit(pd.DataFrame(X[:train_count]), y[:train_count])
    reference = make_pipeline(StandardScaler(), SVC(C=10, gamma=1 / X.shape[1])).fit(
        X[:train_count], y[:train_count]
    )
    assert (
        svc.score(X[train_count:], y[train_count:])
        > reference.score(X[train_count:], y[train_count:]) - 0.01
    )
    assert 10 * len(svc.prototypes_) <= len(reference[-1].support_)


def test_text_in_numeric_column_is_rejected():
    X, y = make_applicants(100, 0)
    X["age"] = ["n/a", *range(99)]
    with pytest.raises(InputError, match="age holds numbers, but also n/a"):
        LeanSVC(max_missing=0.4).fit(X, y)


def test_zero_weight_rows_add_no_category_and_groups_may_be_none():
    X, y = make_applicants(100, 0)
    X["home"] = ["castle"] * 3 + ["own", "rent"] * 48 + ["own"]
    weights, groups = np.arange(100) >= 3, [*"abcdefghi", None] * 10
    svc = LeanSVC(C=1, gamma=0.3, max_missing=0.4).fit(X, y, groups, weights)
    assert svc.model_.features[0].categories == ("own", "rent")
