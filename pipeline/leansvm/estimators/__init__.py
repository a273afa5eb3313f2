"""The scikit-learn estimators."""

from leansvm.estimators.classifier import LeanSVC
from leansvm.estimators.detector import EnclosingBall
from leansvm.estimators.reducer import SupportVectorReducer

__all__ = ["EnclosingBall", "LeanSVC", "SupportVectorReducer"]
