"""The real data sets under LEANSVM_DATA as arrays, and simulated ones for when it is not set."""

import os
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import rasterio
from scipy import ndimage
from sklearn.datasets import make_classification

from benchmarks.measure import time_call
from leansvm import LeanSVC
from leansvm.model.schema import Class
from leansvm.sampling.groups import split_dominant_groups

DATA_DIRECTORY = (
    Path(os.environ["LEANSVM_DATA"]).resolve() if os.environ.get("LEANSVM_DATA") else None
)

_REAL_DATASETS = (
    "satimage",
    "pendigits",
    "letter",
    "shuttle",
    "modis_ndvi_mato_grosso",
    "nc",
    "indian_pines",
    "hpc_jobs",
    "credit",
    "slovenia, west to east",
    "slovenia, east to west",
)
_STANDARD_TRAIN_SIZES = {"satimage": 4_435, "pendigits": 7_494, "letter": 16_000, "shuttle": 43_500}
_MIN_ROWS_FOR_SINGLE_SPLIT = 2_000  # with fewer training rows, one split's accuracy is too noisy
_REPEATED_SPLIT_COUNT = 5


class Split(NamedTuple):
    """Training rows `X` with labels `y`, and test rows `X_test` with labels `y_test`."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def to_numeric(self, *, impute=True):
        """Return the split with text one-hot encoded, and with `impute` medians for NaN."""
        train_count = len(self.y)
        frame = pd.get_dummies(pd.concat(map(pd.DataFrame, (self.X, self.X_test)))).astype(float)
        rows = frame.fillna(frame[:train_count].median() if impute else {}).to_numpy()
        return Split(rows[:train_count], self.y, rows[train_count:], self.y_test)


class Fit(NamedTuple):
    """An `estimator` that was fitted to `split`, and the `seconds` that fitting took."""

    split: Split
    estimator: LeanSVC
    seconds: float


def load_table(name):
    """Return the features of the table `name`, with medians for missing values, and its labels."""
    frame = pd.read_csv(DATA_DIRECTORY / "tables" / f"{name}.csv")
    labels = frame.pop("label").to_numpy()
    return frame.fillna(frame.median()).to_numpy(float), labels


def read_stack(paths):
    """Return the bands of the rasters at `paths`, which share a grid, as one masked array."""
    bands = []
    for path in paths:
        with rasterio.open(path) as dataset:
            bands.append(dataset.read(masked=True).astype(float))
    return np.ma.concatenate(bands)


def load_slovenia_composite():
    """Return (periods, height, width) two-month medians of Slovenia's 68 dates of clear NDVI.

    A period without a clear observation is interpolated.
    """
    directory = DATA_DIRECTORY / "scenes/slovenia_sentinel2"
    with rasterio.open(directory / "ndvi_68dates.tif") as dataset:
        ndvi, dates = dataset.read().astype(float), pd.to_datetime(dataset.descriptions)
    ndvi[read_stack([directory / "cloud_mask_68dates.tif"]).data > 0] = np.nan
    months = 12 * dates.year + dates.month
    periods = (months - months[0]) // 2
    with warnings.catch_warnings(action="ignore"):  # some periods are cloudy throughout
        medians = np.array(
            [np.nanmedian(ndvi[periods == period], axis=0) for period in range(periods[-1] + 1)]
        )
    series = pd.DataFrame(medians.reshape(len(medians), -1)).interpolate(limit_direction="both")
    return series.to_numpy().reshape(medians.shape)


def split_in_half(X, y, seed=0):
    """Split the rows `X` and labels `y` into random halves of each class, using `seed`."""
    rng, is_train = np.random.default_rng(seed), np.zeros(len(y), bool)
    for label in np.unique(y):
        members = rng.permutation(np.flatnonzero(y == label))
        is_train[members[: (len(members) + 1) // 2]] = True
    return Split(X[is_train], y[is_train], X[~is_train], y[~is_train])


def load_split(name, *, seed=0):
    """Return the real data set `name` in its standard split, or else in halves drawn by `seed`."""
    if name == "nc":
        return split_in_half(*_load_north_carolina(), seed)
    if name == "indian_pines":
        stack = read_stack(sorted((DATA_DIRECTORY / "scenes/indian_pines").glob("*.tif"))).data
        rows = stack[:, stack[-1] > 0].T
        return split_in_half(rows[:, :-1], rows[:, -1].astype(int), seed)
    if name.startswith("slovenia"):
        return _split_slovenia(train_on_west=name.endswith("east"))
    if name in ("hpc_jobs", "credit"):  # these keep their text and their missing values
        frame = pd.read_csv(DATA_DIRECTORY / "tables" / f"{name}.csv")
        return split_in_half(frame.drop(columns="label"), frame.label.to_numpy(), seed)
    X, y = load_table(name)
    if train_count := _STANDARD_TRAIN_SIZES.get(name):
        return Split(X[:train_count], y[:train_count], X[train_count:], y[train_count:])
    return split_in_half(X, y, seed)


def simulate_split(band_count, class_count, *, row_count=4_000, label_noise=0.02):
    """Return `row_count` training and test rows of `band_count` correlated, reflectance-like bands.

    The `class_count` classes overlap, and have two modes each. A fraction `label_noise` of the
    labels is random.
    """
    latent_count = min(band_count, 10)
    X, y = make_classification(
        2 * row_count,
        latent_count,
        n_informative=latent_count,
        n_redundant=0,
        n_classes=class_count,
        class_sep=1.5,
        flip_y=label_noise,
        random_state=0,
    )
    rng = np.random.default_rng(0)
    mixing = np.eye(latent_count, band_count) + rng.normal(0, 0.3, (latent_count, band_count))
    values = (3_000 + 200 * X @ mixing + rng.normal(0, 20, (len(X), band_count))).clip(1).round()
    return Split(values[:row_count], y[:row_count] + 1, values[row_count:], y[row_count:] + 1)


def add_missing_values(split, fraction):
    """Return `split` with a random `fraction` of its values set to NaN."""
    rng = np.random.default_rng(0)
    X, X_test = (
        np.where(rng.random(rows.shape) < fraction, np.nan, rows)
        for rows in (split.X, split.X_test)
    )
    return split._replace(X=X, X_test=X_test)


def fit_with_defaults(split, *, groups=None):
    """Return a `Fit` to `split` and `groups` with default options, allowing any missing values."""
    estimator = LeanSVC(max_missing=0.5 if pd.isna(split.X).any(axis=None) else 0)
    seconds, _ = time_call(estimator.fit, split.X, split.y, groups)
    return Fit(split, estimator, seconds)


@cache
def fit_all_datasets():
    """Return a `Fit` for each split of each data set, by the data set's name."""
    if DATA_DIRECTORY:
        splits_by_name = {name: _load_splits(name) for name in _REAL_DATASETS}
    else:
        splits_by_name = {
            f"{band_count} bands, {class_count} classes": [simulate_split(band_count, class_count)]
            for band_count, class_count in ((3, 2), (12, 5), (36, 26), (200, 16))
        }
    LeanSVC().fit(*simulate_split(3, 2, row_count=100)[:2])  # loads the kernels before any timing
    return {
        name: [fit_with_defaults(split, groups=_compute_groups(name)) for split in splits]
        for name, splits in splits_by_name.items()
    }


def _load_splits(name):
    """Return the split of the real data set `name`, or several random ones if it is small."""
    first = load_split(name)
    split_count = _REPEATED_SPLIT_COUNT if len(first.y) < _MIN_ROWS_FOR_SINGLE_SPLIT else 1
    return [first, *(load_split(name, seed=seed) for seed in range(1, split_count))]


def _load_north_carolina():
    """Return the valid, labelled pixels of the North Carolina scene, and their labels."""
    directory = DATA_DIRECTORY / "scenes/nc_landsat7"
    paths = [*sorted(directory.glob("lsat7*")), directory / "landsat96_labelled_pixels.tif"]
    stack = read_stack(paths)
    rows = np.ma.compress_rows(stack.reshape(len(stack), -1).T)
    return rows[:, :-1], rows[:, -1].astype(int)


def _split_slovenia(*, train_on_west):
    """Split the Slovenian composite into its western and eastern halves."""
    rows = load_slovenia_composite().transpose(1, 2, 0)
    labels, is_train = _load_slovenia_labels(west=train_on_west)
    _, is_test = _load_slovenia_labels(west=not train_on_west)
    return Split(rows[is_train], labels[is_train], rows[is_test], labels[is_test])


def _load_slovenia_labels(*, west):
    """Return the label raster, and the mask of the labelled pixels in one half of it."""
    labels = read_stack([DATA_DIRECTORY / "scenes/slovenia_sentinel2/lulc.tif"]).data[0].astype(int)
    is_west = np.indices(labels.shape)[1] < labels.shape[1] // 2
    return labels, (labels > 0) & (is_west == west)


def _compute_groups(name):
    """Group Slovenia's training pixels by patch, as `leansvm train` does for a label raster.

    Other data sets have no groups.
    """
    if not name.startswith("slovenia"):
        return None
    labels, is_train = _load_slovenia_labels(west=name.endswith("east"))
    codes, y = np.unique(labels[is_train], return_inverse=True)
    patches = sum(ndimage.label(is_train & (labels == code), np.ones((3, 3)))[0] for code in codes)
    groups = np.unique(patches[is_train] * len(codes) + y, return_inverse=True)[1]
    classes = [Class(int(code), str(code)) for code in codes]
    return split_dominant_groups(groups, y, np.argwhere(is_train), classes)[0]
