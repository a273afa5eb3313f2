"""Layers, priors and smoothing match their references, whatever the chunking."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leansvm import LeanSVC
from leansvm.raster.reading.reader import SceneReader
from leansvm.raster.scene import Scene
from tests import reference_filters, world
from tests.maps.helpers import classify_scene
from tests.world import read_raster, write_raster

ALL_LAYERS = {"confidence": True, "probabilities": True, "novelty": True}
LAYER_FILES = "map.tif", "map.confidence.tif", "map.probabilities.tif", "map.novelty.tif"


def predict_probabilities(model, values):
    """Return (classes, height, width) for `values`, with NaN on nodata."""
    probabilities = model.predict_proba(values.reshape(len(values), -1).T).T
    return np.where(values.any(axis=0), probabilities.reshape(-1, *values.shape[1:]), np.nan)


def read_layers():
    return {path: read_raster(path, None) for path in LAYER_FILES}


def assert_percentages(path, expected_probabilities):
    actual, valid = read_raster(path, None), ~np.isnan(expected_probabilities)
    assert np.abs(actual[valid] - 100 * expected_probabilities[valid]).max() < 0.51
    assert (actual[~valid] == 255).all()


def test_layers_match_model_and_leave_codes_unchanged(model, values):
    codes = classify_scene(model)
    assert np.array_equal(codes, world.compute_expected_map(model, values) * values.any(axis=0))
    assert np.array_equal(classify_scene(model, **ALL_LAYERS), codes)
    expected = predict_probabilities(model, values)
    assert_percentages("map.probabilities.tif", expected)
    assert_percentages("map.confidence.tif", expected.max(axis=0, keepdims=True))
    scores = world.compute_scores(model.balls, values.reshape(4, -1).T)
    margins = scores.max(axis=1).reshape(codes.shape)
    novelty, is_decisive = read_raster("map.novelty.tif"), (codes > 0) & (np.abs(margins) > 1e-5)
    assert np.array_equal(novelty[is_decisive], margins[is_decisive] < 0)
    assert set(novelty[codes == 0]) == {255}


def test_priors_shift_classes_and_probabilities_together(model, values):
    default_codes = classify_scene(model)
    codes = classify_scene(model, priors={"1": 0.9, "2": 0.05, "3": 0.05}, probabilities=True)
    assert np.count_nonzero(codes == 1) > np.count_nonzero(default_codes == 1)
    percentages = read_raster("map.probabilities.tif", None)
    assert np.array_equal(percentages.max(axis=0), np.choose(codes.clip(1) - 1, percentages))


@pytest.mark.parametrize(("size", "chunk_size"), [(3, None), (5, 32), (15, 16)])
def test_smoothing_matches_reference_across_chunks(model, values, size, chunk_size):
    codes = classify_scene(model, smooth=size, chunk_size=chunk_size, **ALL_LAYERS)
    features = values / model.region.deviation[:, None, None]
    expected = reference_filters.smooth_probabilities(
        predict_probabilities(model, values), features, size
    )
    assert_percentages("map.probabilities.tif", expected)
    assert_percentages("map.confidence.tif", expected.max(axis=0, keepdims=True))
    assert np.array_equal(codes, np.where(values.any(axis=0), expected.argmax(axis=0) + 1, 0))


def test_smoothing_measures_distances_in_real_units(model, values):
    expected = classify_scene(model, smooth=5)
    raw_values = np.where(values > 0, (values + 1_000.0) * 4, np.nan).astype("float32")
    scene = write_raster("scaled.tif", raw_values)
    actual = classify_scene(model, scene, smooth=5, scale=0.25, offset=-1_000)
    assert np.array_equal(actual, expected)


def test_smoothing_keeps_thin_line_that_majority_filter_erases(model):
    expected = np.full((40, 40), 2)
    np.fill_diagonal(expected, 3)
    spectra = world.SPECTRA[expected] + np.random.default_rng(0).normal(0, 40, (40, 40, 4))
    write_raster("scene.tif", spectra.transpose(2, 0, 1).astype("uint16"))
    assert np.array_equal(classify_scene(model, smooth=5), expected)
    assert (classify_scene(model, majority=5) == 2).all()


def test_smoothing_reads_each_pixel_once(model, values, monkeypatch):
    read_counts, read_window = np.zeros(values.shape[1:], int), SceneReader.read

    def count_read(reader, window):
        read_counts[window.toslices()] += 1
        return read_window(reader, window)

    monkeypatch.setattr(SceneReader, "read", count_read)
    classify_scene(model, smooth=9, chunk_size=32)
    assert (read_counts == 1).all()


def test_smoothing_ignores_features_missing_in_either_pixel(model, values):
    values = np.where(values > 0, values, np.nan).astype("float32")
    values[1, ::3] = values[3, :, 5:9] = np.nan
    scene = write_raster("incomplete.tif", values)
    codes = classify_scene(model, scene, max_missing=0.25, smooth=5, chunk_size=32, **ALL_LAYERS)
    valid = np.isnan(values).sum(axis=0) <= 1
    predictor = model.create_predictor(max_missing=0.5)
    probabilities = predictor.compute_probabilities(values.reshape(4, -1).T)
    probabilities = np.where(valid, probabilities.reshape(3, *codes.shape), np.nan)
    features = values / model.region.deviation[:, None, None]
    expected = reference_filters.smooth_probabilities(probabilities, features, 5)
    assert_percentages("map.probabilities.tif", expected)
    assert np.array_equal(codes > 0, valid)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    read_shape=st.tuples(st.integers(1, 40), st.integers(3, 40)),
    chunk_size=st.sampled_from([16, 32]),
    smooth=st.sampled_from([None, 3, 5, 15]),
    majority=st.sampled_from([None, 3]),
    min_patch=st.sampled_from([None, 5]),
)
def test_layers_are_independent_of_chunks_and_read_shape(
    model, shape, read_shape, chunk_size, smooth, majority, min_patch
):
    values = reference_filters.simulate_noisy_scene(*shape) + np.uint16(
        shape == (1, 1)
    )  # never all nodata
    write_raster("scene.tif", values, nodata=0)
    options = {"smooth": smooth, "majority": majority, "min_patch": min_patch, **ALL_LAYERS}
    classify_scene(model, **options)
    expected = read_layers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scene, "read_shape", read_shape)
        classify_scene(model, chunk_size=chunk_size, **options)
    np.testing.assert_equal(read_layers(), expected)


@pytest.mark.parametrize("smooth", [None, 5])
def test_block_larger_than_one_batch_gives_same_layers(model, smooth):
    values = reference_filters.simulate_noisy_scene(512, 512)  # two batches' worth of values
    write_raster("scene.tif", values, nodata=0, tiled=True, blockxsize=512, blockysize=512)
    classify_scene(model, smooth=smooth, chunk_size=256, **ALL_LAYERS)
    expected = read_layers()
    classify_scene(model, smooth=smooth, chunk_size=512, **ALL_LAYERS)
    np.testing.assert_equal(read_layers(), expected)


def test_composite_gives_same_layers_as_stack_of_its_features():
    images = np.array(
        [
            reference_filters.simulate_noisy_scene(45, 50, seed=index // 3) + index + 1
            for index in range(18)
        ]
    )
    paths = [
        write_raster(f"2023-{1 + index // 3:02}-{1 + index % 3:02}.tif", image, nodata=0)
        for index, image in enumerate(images)
    ]
    features = np.median(images.reshape(6, 3, 4, 45, 50), axis=1).reshape(24, 45, 50)
    rows = features.reshape(24, -1).T[::9]
    model = LeanSVC("direct", C=1, gamma=0.05).fit(rows, 1 + (rows[:, 3] > 2_000)).model_
    options = {"smooth": 5, "min_patch": 4, **ALL_LAYERS}
    classify_scene(model, write_raster("stack.tif", features.astype("float32")), **options)
    expected = read_layers()
    classify_scene(model, paths, composite="1M", chunk_size=16, **options)
    np.testing.assert_equal(read_layers(), expected)
