"""The allocation of points to strata."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leansvm import InputError
from leansvm.assessment.stratified import allocate_points


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=30), st.integers(60, 10**6))
def test_allocation_uses_every_point_within_stratum_bounds(pixel_counts, point_count):
    pixel_counts = np.array(pixel_counts)
    sizes = allocate_points(point_count, pixel_counts, pixel_counts * 100.0)
    assert sizes.sum() == min(point_count, pixel_counts.sum())
    assert (np.minimum(pixel_counts, 2) <= sizes).all() and (sizes <= pixel_counts).all()


def test_allocation_is_proportional_above_minimum_of_fifty():
    pixel_counts = np.array([600_000, 300_000, 2_000, 7])
    assert allocate_points(957, pixel_counts, pixel_counts * 1.0).tolist() == [600, 300, 50, 7]


def test_too_few_points_are_rejected_with_minimum_count():
    with pytest.raises(InputError, match=r"--count is 4.*at least 5"):
        allocate_points(4, np.array([9, 9, 1]), np.ones(3))
