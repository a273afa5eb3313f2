"""The minimum enclosing ball and its compression."""

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale
from sklearn.svm import OneClassSVM

from leansvm import EnclosingBall, InputError
from leansvm.learn.novelty import solve_ball_dual

X, Y = load_wine(return_X_y=True)
X = scale(X)


def test_ball_dual_matches_one_class_svm():
    reference = OneClassSVM(nu=0.1, gamma=0.05, tol=1e-7).fit(X)
    expected = np.zeros(len(X))
    expected[reference.support_] = reference.dual_coef_[0] / reference.dual_coef_.sum()
    np.testing.assert_allclose(solve_ball_dual(X, 0.05, 0.1), expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"method": "qp"}, {"prototypes": 3}])
def test_ball_accepts_training_class_and_rejects_other_class(options):
    ball = EnclosingBall(nu=0.1, **options).fit(X[Y == 0])
    assert len(ball.prototypes_) == options.get("prototypes", 1)
    assert (ball.predict(X[Y == 0]) == -1).mean() == pytest.approx(0.1, abs=0.02)
    assert (ball.predict(X[Y == 2]) == -1).all()


def test_narrow_ball_excludes_fraction_nu():
    assert (EnclosingBall(gamma=1).fit_predict(X) == -1).mean() == pytest.approx(0.05, abs=0.01)


def test_ball_rejects_gamma_that_underflows():
    with pytest.raises(InputError, match=r"gamma 5 is .*large"):
        EnclosingBall(gamma=5).fit(X)
