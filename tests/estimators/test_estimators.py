"""What all the estimators have in common."""

import doctest

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from leansvm import EnclosingBall, LeanSVC, Model, SupportVectorReducer


@parametrize_with_checks([LeanSVC(), SupportVectorReducer(), EnclosingBall()])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("public_class", [LeanSVC, SupportVectorReducer, EnclosingBall, Model])
def test_docstring_examples_pass(public_class):
    example = doctest.DocTestParser().get_doctest(
        public_class.__doc__, {}, public_class.__name__, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
