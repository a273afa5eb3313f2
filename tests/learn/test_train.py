"""Training as a whole."""

import numpy as np
import pytest

from leansvm import LeanSVC


# On these seeds, in turn: the loss at 48 prototypes is under six tolerances; the first fold ends in
# a poor local minimum; and the privacy repair loses rows. Other processors may round differently.
@pytest.mark.parametrize("seed", [6, 10, 18])
def test_parity_keeps_svm_accuracy(seed):
    X = np.random.default_rng(seed).integers(2, size=(3_000, 7))
    y = X[:, :6].sum(axis=1) % 2
    svc = LeanSVC(random_state=seed).fit(X[::2], y[::2])
    assert svc.score(X[1::2], y[1::2]) > 0.97
