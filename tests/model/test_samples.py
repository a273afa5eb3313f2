"""Validation of training samples."""

import numpy as np
import pytest

from leansvm import InputError
from leansvm.model.samples import Samples
from leansvm.model.schema import Class, Feature, InputSchema


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1e39], r"depth, from 0 to 1e\+39, are too large"),
        ([0, 1e-35], "too small for float32"),
        ([7, 7], "every sample has the same values"),
    ],
)
def test_unusable_values_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        Samples(
            rows=np.array(values, float)[:, None],
            labels=np.arange(2),
            groups=np.arange(2),
            classes=(Class(1, "a"), Class(2, "b")),
            text_labels=True,
            schema=InputSchema((Feature("depth", 1),)),
        )
