"""The accuracy that smoothing and the filters add, on pixels away from the training pixels."""

from typing import NamedTuple

import numpy as np
import rasterio
from scipy import ndimage
from sklearn.metrics import accuracy_score, recall_score

from benchmarks.datasets import DATA_DIRECTORY, load_slovenia_composite, read_stack
from benchmarks.measure import WORK_DIRECTORY, format_accuracies, print_heading, print_row
from leansvm import LeanSVC, classify_raster

_DIRECTORY = WORK_DIRECTORY / "smoothing"
_OPTIONS = {
    "Plain": {},
    "`--majority 5`": {"majority": 5},
    "`--smooth 5`": {"smooth": 5},
    "`--smooth 9`": {"smooth": 9},
    "`--min-patch 12`": {"min_patch": 12},
    "`--smooth 5 --min-patch 12`": {"smooth": 5, "min_patch": 12},
}
_MAX_SAMPLE_COUNT = 5_000
_BLOCK_SIZE = 64  # pixels: the squares of a checkerboard alternate between training and testing
_BUFFER_SIZE = 4  # pixels between North Carolina's test pixels and its training pixels


class SpatialSplit(NamedTuple):
    """The bands `values`, with NaN for nodata, and label images with 0 for unlabelled pixels."""

    values: np.ndarray
    train_labels: np.ndarray
    test_labels: np.ndarray


def main():
    """Print the table of this part, which needs real data."""
    if not DATA_DIRECTORY:
        return
    _DIRECTORY.mkdir(parents=True, exist_ok=True)
    print_heading("Smoothing: accuracy / balanced accuracy in %", "Split", *_OPTIONS)
    splits = dict([*_iter_north_carolina(), *_iter_indian_pines(), *_iter_slovenia()])
    scores_by_split = {name: _score_options(split) for name, split in splits.items()}
    scores_by_split["Mean"] = np.mean(list(scores_by_split.values()), axis=0)
    for name, scores in scores_by_split.items():
        print_row(name, *format_accuracies(scores))


def _iter_north_carolina():
    values = read_stack(sorted((DATA_DIRECTORY / "scenes/nc_landsat7").glob("lsat7*"))).filled(
        np.nan
    )
    is_valid = ~np.isnan(values).any(axis=0)
    strata = _read_labels("scenes/nc_landsat7/strata.tif") * is_valid
    labelled_pixels = _read_labels("scenes/nc_landsat7/landsat96_labelled_pixels.tif") * is_valid
    rows, columns = np.indices(is_valid.shape) // _BLOCK_SIZE
    checkerboard = strata * ((rows + columns) % 2)
    for name, train_labels in {"labelled pixels": labelled_pixels, "blocks": checkerboard}.items():
        in_buffer = ndimage.maximum_filter(train_labels > 0, 2 * _BUFFER_SIZE + 1)
        yield f"North Carolina, {name}", SpatialSplit(values, train_labels, strata * ~in_buffer)


def _iter_indian_pines():
    values = read_stack([DATA_DIRECTORY / "scenes/indian_pines/indian_pines.tif"]).data
    labels = (_read_labels(f"splits/indian_pines_{subset}.tif") for subset in ("train", "test"))
    yield "Indian Pines, disjoint", SpatialSplit(values, *labels)


def _iter_slovenia():
    values = load_slovenia_composite().astype(np.float32)
    labels = _read_labels("scenes/slovenia_sentinel2/lulc.tif")
    is_west = np.arange(labels.shape[1]) < labels.shape[1] // 2
    yield "Slovenia, west to east", SpatialSplit(values, labels * is_west, labels * ~is_west)
    yield "Slovenia, east to west", SpatialSplit(values, labels * ~is_west, labels * is_west)


def _read_labels(relative_path):
    return read_stack([DATA_DIRECTORY / relative_path])[0].filled(0).astype(int).clip(0)


def _score_options(split):
    """Train on `split`, and return the accuracy and balanced accuracy for each of `_OPTIONS`."""
    labelled_indices = np.flatnonzero(split.train_labels)
    indices = np.random.default_rng(0).permutation(labelled_indices)[:_MAX_SAMPLE_COUNT]
    rows = split.values.reshape(len(split.values), -1).T
    model = LeanSVC().fit(rows[indices], split.train_labels.ravel()[indices]).model_

    scene_path, map_path = _DIRECTORY / "scene.tif", _DIRECTORY / "map.tif"
    shape = dict(zip(("count", "height", "width"), split.values.shape, strict=True))
    with rasterio.open(scene_path, "w", "GTiff", dtype="float32", **shape) as dataset:
        dataset.write(split.values)
    scores = []
    for options in _OPTIONS.values():
        classify_raster(model, scene_path, map_path, overwrite=True, allow_drift=True, **options)
        with rasterio.open(map_path) as dataset:
            scores.append(_score_map(dataset.read(1), split.test_labels))
    return scores


def _score_map(codes, test_labels):
    """Return the accuracy and the balanced accuracy of `codes`, in percent."""
    expected, actual = test_labels[test_labels > 0], codes[test_labels > 0]
    balanced_accuracy = recall_score(expected, actual, labels=np.unique(expected), average="macro")
    return 100 * accuracy_score(expected, actual), 100 * balanced_accuracy
