"""An SVM's accuracy at the speed of reading the input.

The public names are imported on first use, so that classifying never imports scikit-learn.
"""

from leansvm.errors import InputError, LeanSVMError
from leansvm.version import __version__
lazy from leansvm.assessment.metrics import geometric_mean_score
lazy from leansvm.estimators import EnclosingBall, LeanSVC, SupportVectorReducer
lazy from leansvm.jobs.api import classify_raster, classify_table
lazy from leansvm.model.model import Model, load_model

__all__ = [
    "EnclosingBall",
    "InputError",
    "LeanSVC",
    "LeanSVMError",
    "Model",
    "SupportVectorReducer",
    "__version__",
    "classify_raster",
    "classify_table",
    "geometric_mean_score",
    "load_model",
]
