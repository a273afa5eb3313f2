"""The benchmarks' scenes, tables and models. Each file is generated on first use, and reused."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import rasterio
import rasterio.shutil
from pyarrow import csv, parquet
from rasterio.windows import Window
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.datasets import DATA_DIRECTORY, Split, read_stack, simulate_split
from benchmarks.measure import WORK_DIRECTORY
from leansvm import LeanSVC

DIRECTORY = WORK_DIRECTORY / ("real" if DATA_DIRECTORY else "simulated")
DIRECTORY.mkdir(parents=True, exist_ok=True)

SCENE_SIZE = 10_980
"""The width and height of the benchmark scene, which are those of a Sentinel-2 tile."""

CRS = "EPSG:32617"
BAND_NAMES = [f"band {number}" for number in range(1, 7)]
SVM_PARAMETERS = {"C": 10, "gamma": 1 / 6}
TILED = {"tiled": True, "blockxsize": 512, "blockysize": 512}
DEFLATE = {"compress": "deflate", "predictor": 2}

_TEST_PIXEL_COUNT = 20_000
_TABLE_BATCH_SIZE = 1_000_000


@contextmanager
def create_atomically(path):
    """Yield a temporary path that is renamed to `path`, so an interrupted run leaves no input."""
    temporary_path = path.with_name(f"partial-{path.name}")
    yield temporary_path
    temporary_path.rename(path)


def get_labels(size):
    """Return the label of each pixel of the six-band scene of `size` × `size` pixels."""
    labels = _get_base_image(6, 7)[1]
    return labels[np.ix_(*(_reflect_indices(np.arange(size), length) for length in labels.shape))]


def sample_pixels(count, *, band_count=6, class_count=7):
    """Return a `Split` of `count` training pixels and 20,000 other test pixels.

    They come from the scene of `band_count` bands and `class_count` classes.
    """
    values, labels = _get_base_image(band_count, class_count)
    rng = np.random.default_rng(0)
    order = rng.permutation(labels.size)
    train, test = np.resize(order[_TEST_PIXEL_COUNT:], count), order[:_TEST_PIXEL_COUNT]
    rows, labels = values.reshape(band_count, -1).T, labels.ravel()
    return Split(
        _add_noise(rows[train], rng), labels[train], _add_noise(rows[test], rng), labels[test]
    )


def get_scene(
    size=SCENE_SIZE, *, band_count=6, class_count=7, name="tiled", profile=TILED | DEFLATE
):
    """Return the path of a uint16 scene of `size` × `size` pixels.

    It has `band_count` bands and `class_count` classes. `profile` holds GeoTIFF creation options,
    and `name` distinguishes its file from those with other options.
    """
    path = DIRECTORY / f"{name}-{size}-{band_count}.tif"
    if path.exists():
        return path
    values = _get_base_image(band_count, class_count)[0].astype(np.int16)
    rng = np.random.default_rng(size)
    columns = _reflect_indices(np.arange(size), values.shape[2])
    georeferencing = {"crs": CRS, "transform": rasterio.Affine(10, 0, 6e5, 0, -10, 4e6)}
    shape = {"width": size, "height": size, "count": band_count, "dtype": "uint16"}
    with (
        create_atomically(path) as temporary_path,
        rasterio.open(
            temporary_path, "w", "GTiff", **shape, **georeferencing, **profile, num_threads=2
        ) as dataset,
    ):
        for top in range(0, size, 512):
            rows = _reflect_indices(np.arange(top, min(top + 512, size)), values.shape[1])
            block = _add_noise(values[:, rows][:, :, columns], rng)
            dataset.write(block, window=Window(0, top, size, len(rows)))
    return path


def get_band_files(size, suffix):
    """Return the paths of the scene of `size` as one file per band, for `suffix` tif or jp2."""
    profile = {
        "tif": {"driver": "GTiff"} | TILED | DEFLATE,
        "jp2": {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100},
    }[suffix]
    paths = [DIRECTORY / f"band-{size}-{number}.{suffix}" for number in range(1, 7)]
    for number, path in enumerate(paths, 1):
        if not path.exists():
            rasterio.shutil.copy(f"vrt://{get_scene(size)}?bands={number}", path, **profile)
    return paths


@cache
def get_model(*, band_count=6, class_count=7):
    """Return the path of a model for the scene of `band_count` bands and `class_count` classes.

    Each run trains it again on 10,000 pixels, with two prototypes for each decision function.
    """
    path = DIRECTORY / f"model-{band_count}.json"
    X, y, _, _ = sample_pixels(10_000, band_count=band_count, class_count=class_count)
    LeanSVC(prototypes=2, C=SVM_PARAMETERS["C"], gamma=1 / band_count).fit(X, y).model_.save(path)
    return path


def get_table(row_count, suffix):
    """Return the path of `row_count` rows of an id and six bands, for `suffix` csv or parquet."""
    path = DIRECTORY / f"table-{row_count}.{suffix}"
    if path.exists():
        return path
    pixels, rng = _get_base_image(6, 7)[0].reshape(6, -1).T, np.random.default_rng(0)
    schema = pa.schema([("id", pa.int64()), *((name, pa.float32()) for name in BAND_NAMES)])
    writer_class = csv.CSVWriter if suffix == "csv" else parquet.ParquetWriter
    with create_atomically(path) as temporary_path, writer_class(temporary_path, schema) as writer:
        for start in range(0, row_count, _TABLE_BATCH_SIZE):
            indices = rng.integers(len(pixels), size=min(_TABLE_BATCH_SIZE, row_count - start))
            frame = pd.DataFrame(_add_noise(pixels[indices], rng) / 1e4, columns=BAND_NAMES)
            writer.write(pa.Table.from_pandas(frame.assign(id=start + frame.index), schema))
    return path


@cache
def _get_base_image(band_count, class_count):
    """Return a small image and its noisy labels, which every scene repeats by reflection."""
    if DATA_DIRECTORY and (band_count, class_count) == (6, 7):
        directory = DATA_DIRECTORY / "scenes/nc_landsat7"
        stack = read_stack([*sorted(directory.glob("lsat7*")), directory / "strata.tif"]).data
        return 40 * stack[:-1, 65:385, 70:420], stack[-1, 65:385, 70:420].astype(int).clip(1)
    X, y, _, _ = simulate_split(band_count, class_count, row_count=320 * 350, label_noise=0.3)
    order = np.argsort(KNeighborsClassifier().fit(X[:2_000, :6], y[:2_000]).predict(X[:, :6]))
    return X[order].T.reshape(band_count, 320, 350), y[order].reshape(320, 350)


def _reflect_indices(indices, length):
    """Map `indices` into `range(length)` by repeated reflection."""
    return np.minimum(indices % (2 * length), 2 * length - 1 - indices % (2 * length))


def _add_noise(values, rng):
    return (values + rng.integers(-20, 21, values.shape, np.int16)).clip(1).astype(np.uint16)
