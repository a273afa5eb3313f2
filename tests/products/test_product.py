"""Every kind of product gives the map of its scaled and masked bands."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio

from leansvm import LeanSVC
from leansvm.storage.files import write_bytes
from tests import deliveries, world
from tests.deliveries import CLEAR_MAP
from tests.raster.scenes import classify_image
from tests.world import read_raster


@pytest.fixture(scope="module")
def model():
    return deliveries.make_reflectance_model()


@pytest.mark.parametrize(
    "write_product",
    [
        deliveries.write_safe,
        lambda: deliveries.write_safe(baseline="0214"),
        lambda: deliveries.write_safe(level="1C"),
        lambda: deliveries.write_safe(level="1C", baseline="0209"),
        deliveries.write_landsat,
        lambda: deliveries.write_landsat("LT05"),
        deliveries.write_hls,
        lambda: deliveries.write_hls("S30"),
    ],
)
def test_one_model_reads_every_product_locally_and_over_http(model, server, write_product):
    directory = write_product()
    for image in (directory, f"{server.url}/{directory}"):
        assert np.array_equal(classify_image(model, image), CLEAR_MAP)
    assert classify_image(model, directory, mask="none").all()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("flat", [False, True])
def test_product_is_read_from_an_archive(model, server, kind, flat):
    directory = deliveries.write_landsat() if flat else deliveries.write_safe()
    archive = Path(
        shutil.make_archive("download", kind, *([directory] if flat else [".", directory]))
    )
    for image in (archive, f"{server.url}/{archive.name}"):
        assert np.array_equal(classify_image(model, image), CLEAR_MAP)


def test_product_is_read_from_a_bucket(model, s3):
    directory = deliveries.write_safe()
    for path in filter(Path.is_file, directory.rglob("*")):
        write_bytes(s3 / str(path), path.read_bytes())
    for image in (s3 / directory.name, s3 / "*.SAFE"):
        assert np.array_equal(classify_image(model, image.text), CLEAR_MAP)


def read_reference(directory):
    """Return a real product's reflectance by common name, and its clear pixels."""
    if directory.suffix == ".SAFE":
        tokens = {"blue": "B02", "red": "B04", "nir08": "B8A", "swir16": "B11"}
        raw_values = np.stack(
            [read_raster(next(directory.rglob(f"*{token}_60m.jp2"))) for token in tokens.values()]
        )
        cloud = np.isin(read_raster(next(directory.rglob("*SCL_60m.jp2"))), (0, 1, 3, 8, 9, 10))
        return (
            tokens,
            (raw_values - 1_000.0) / 1e4,
            ~cloud & ((raw_values > 0) & (raw_values < 65_535)).all(axis=0),
        )
    tokens = {"blue": "B2", "red": "B4", "nir08": "B5", "swir16": "B6"}
    raw_values = np.stack(
        [read_raster(next(directory.glob(f"*SR_{token}.TIF"))) for token in tokens.values()]
    )
    flags, saturated = (
        read_raster(next(directory.glob(f"*QA_{token}.TIF"))) for token in ("PIXEL", "RADSAT")
    )
    return (
        tokens,
        raw_values * 2.75e-5 - 0.2,
        (flags & 31 == 0) & (saturated & 126 == 0) & raw_values.all(axis=0),
    )


@pytest.mark.parametrize("pattern", ["S2A_*.SAFE", "LC08_*"])
def test_real_products_match_the_reference_zipped_or_not(data, pattern):
    directory = next((data / "products").glob(pattern))
    names, values, clear = read_reference(directory)
    rows = pd.DataFrame(values[:, clear].T[::40], columns=list(names))
    labels = 1 + np.digitize(rows.nir08, rows.nir08.quantile([0.3, 0.7]))
    model = LeanSVC(C=10, gamma=0.25, prototypes=2).fit(rows, labels).model_
    expected = np.where(clear, world.compute_expected_map(model, values), 0)
    for image in (
        directory,
        shutil.make_archive("product", "zip", directory.parent, directory.name),
    ):
        actual = classify_image(model, image)
        assert np.array_equal(actual > 0, clear) and (actual != expected).mean() < 1e-4
    with rasterio.open("map.tif") as result:
        assert result.crs.is_projected
