"""The choice of the kernel, the columns' weights and the asinh transform."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from leansvm import LeanSVC

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_thresholds(row_count, *, seed):
    """Return data that suits trees: thresholds on two of 22 heavy-tailed features."""
    latent = np.random.default_rng(seed).normal(size=(row_count, 22))
    return np.exp(2 * latent), (latent[:, 0] > 0) ^ (latent[:, 1] > -0.5)


def test_column_weights_and_asinh_beat_forest_where_plain_svm_fails():
    train, test = make_thresholds(500, seed=0), make_thresholds(2_000, seed=1)
    tuned, plain = LeanSVC().fit(*train), LeanSVC(gamma=1 / 22, C=10, prototypes=4).fit(*train)
    forest = RandomForestClassifier(30, random_state=0).fit(*train)
    assert tuned.score(*test) > forest.score(*test)
    assert tuned.kernel_ == "laplacian" and tuned.model_.decision.tails
    assert plain.score(*test) < 0.7
    assert plain.kernel_ == "rbf" and not plain.model_.decision.tails


def test_smooth_oblique_boundary_selects_gaussian():
    X = np.random.default_rng(0).normal(size=(1_000, 8))
    assert LeanSVC(prototypes=2).fit(X, X.sum(axis=1) > 0).kernel_ == "rbf"


def test_few_groups_select_plain_gaussian():
    X, y = make_thresholds(200, seed=0)
    svc = LeanSVC(prototypes=2).fit(X, y, groups=np.arange(200) // 10)
    assert svc.kernel_ == "rbf" and not svc.model_.decision.tails


def test_column_weights_do_not_leak_labels_into_validation():
    X, y = np.random.default_rng(0).normal(size=(200, 100)), np.arange(200) % 2
    validation = LeanSVC(prototypes=2).fit(X, y).model_.training.validation
    assert max(validation.accuracy, validation.svm_accuracy) < 0.62
