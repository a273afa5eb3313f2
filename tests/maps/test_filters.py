"""The majority filter and patch merging match their references, also across cell boundaries."""

import numpy as np
import pytest

from leansvm.model.schema import Class
from tests import reference_filters
from tests.maps.helpers import classify_scene
from tests.world import read_raster, write_raster

CELL_SIZE = 2_048  # the side of the windows in which the filters run
CELL_CORNER = np.s_[CELL_SIZE - 60 :, CELL_SIZE - 60 :]


def write_scene_around_cell_corner():
    """Write a scene that is nodata except in `CELL_CORNER`, where four cells meet."""
    values = np.zeros((4, CELL_SIZE + 50, CELL_SIZE + 50), "uint16")
    values[:, *CELL_CORNER] = reference_filters.simulate_noisy_scene(110, 110)
    write_raster("scene.tif", values, nodata=0, tiled=True, sparse_ok=True)


def assert_only_small_patches_merged(codes, merged_codes, min_size):
    is_small = reference_filters.find_mergeable_pixels(codes, min_size)
    assert is_small.mean() > 0.1
    assert not reference_filters.find_mergeable_pixels(merged_codes, min_size).any()
    assert np.array_equal(merged_codes[~is_small], codes[~is_small])


def test_majority_filter_matches_reference_across_chunks(model, values):
    expected = reference_filters.apply_majority_filter(classify_scene(model), 5)
    assert np.array_equal(classify_scene(model, majority=5, chunk_size=16), expected)


def test_majority_filter_matches_reference_across_cells(model):
    write_scene_around_cell_corner()
    expected = reference_filters.apply_majority_filter(classify_scene(model)[CELL_CORNER], 5)
    assert np.array_equal(classify_scene(model, majority=5)[CELL_CORNER], expected)


@pytest.mark.parametrize("min_size", [2, 16])
def test_small_patches_merge_where_four_cells_meet(model, min_size):
    write_scene_around_cell_corner()
    codes, merged_codes = classify_scene(model), classify_scene(model, min_patch=min_size)
    assert_only_small_patches_merged(codes[CELL_CORNER], merged_codes[CELL_CORNER], min_size)


@pytest.mark.parametrize("shape", [(20, CELL_SIZE + 50), (CELL_SIZE + 50, 20)])
def test_small_patches_merge_on_boundaries_of_every_shifted_grid(model, shape):
    write_raster("scene.tif", reference_filters.simulate_noisy_scene(*shape), nodata=0)
    codes, merged_codes = classify_scene(model), classify_scene(model, min_patch=16, chunk_size=64)
    assert_only_small_patches_merged(codes, merged_codes, 16)


def test_small_patches_merge_at_map_edge(model):
    write_raster("scene.tif", reference_filters.simulate_noisy_scene(12, 14), nodata=0)
    expected = reference_filters.merge_patches(classify_scene(model), 6)
    assert np.array_equal(classify_scene(model, min_patch=6), expected)


@pytest.mark.parametrize(
    "options", [{"majority": 3}, {"min_patch": 9}, {"smooth": 3, "majority": 3, "min_patch": 9}]
)
def test_confidence_is_probability_of_filtered_class(model, values, options):
    model = model.with_classes((Class(7, "a"), Class(3, "b"), Class(200, "c")))
    unfiltered_codes = classify_scene(model, smooth=options.get("smooth"), probabilities=True)
    percentages = read_raster("map.probabilities.tif", None)
    codes = classify_scene(model, confidence=True, chunk_size=32, **options)
    assert (codes != unfiltered_codes).any()
    expected = np.select([codes == 7, codes == 3, codes == 200], percentages, 255)
    assert np.array_equal(read_raster("map.confidence.tif"), expected)
