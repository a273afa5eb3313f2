import pytest

from leansvm import LeanSVC
from tests import world


@pytest.fixture(scope="package")
def model():
    """A model of `world.make_frame`, with named features and text labels."""
    frame = world.make_frame(60)
    estimator = LeanSVC(C=10, gamma=0.25, prototypes=2)
    return estimator.fit(frame.drop(columns="label"), frame.label).model_
