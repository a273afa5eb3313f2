"""Every layer is a valid cloud-optimised GeoTIFF, whose overviews subsample it."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from distributed import Client
from rio_cogeo import cog_validate

from leansvm import classify_raster
from leansvm.maps.cog import Pyramid, Target, build_cog_segments
from leansvm.maps.metadata import Georeferencing
from leansvm.raster.grid import Grid
from tests import world
from tests.world import read_raster, write_raster

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def expected_codes():
    """The codes of scene.tif: random classes and nodata, which expose any misplaced tile."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 4, (83, 101)).astype("uint8")
    spectra = world.SPECTRA[codes] + rng.normal(0, 60, (83, 101, 4)) * (codes > 0)[..., None]
    write_raster("scene.tif", spectra.transpose(2, 0, 1).astype("uint16"), nodata=0)
    return codes


def assert_valid_cog(path):
    """Validate `path` with rio-cogeo, and check the tiles' framing as GDAL's validator does."""
    assert cog_validate(path, strict=True) == (True, [], [])
    with rasterio.open(path) as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
    data = Path(path).read_bytes()
    with tifffile.TiffFile(path) as tiff:
        assert all(page.tilewidth == page.tilelength for page in tiff.pages)
        tiles = [
            tile
            for page in list(tiff.pages)[::-1]
            for tile in zip(page.dataoffsets, page.databytecounts, strict=True)
        ]
    for (start, size), (next_start, _) in pairwise([*tiles, (len(data) + 4, 0)]):
        stop = start + size
        assert int.from_bytes(data[start - 4 : start], "little") == size
        assert data[stop - 4 : stop] == data[stop : stop + 4]
        assert next_start == stop + 8


@pytest.mark.parametrize(
    ("shape", "profile"),
    [
        ((1, 1), {}),
        ((1_300, 2_100), {"tiled": True}),
        ((4_500, 600), {}),
        ((600, 512), {}),
        ((2_048, 1_024), {}),
        ((3, 5_000), {}),
        ((1_100, 2), {}),
    ],
)
def test_map_is_valid_cog_with_subsampled_overviews(model, shape, profile):
    values, expected = world.make_pixels(*shape)
    classify_raster(model, write_raster("scene.tif", values, **profile), "map.tif")
    assert_valid_cog("map.tif")
    with rasterio.open("map.tif") as dataset:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (world.CRS, world.TRANSFORM, 0)
        assert np.array_equal(dataset.read(1), expected)
        overview_count = len(dataset.overviews(1))
    assert overview_count == ((max(shape) - 1) // 512).bit_length()
    for level in range(overview_count):
        with rasterio.open("map.tif", overview_level=level) as overview:
            assert np.array_equal(overview.read(1), expected[:: 2 << level, :: 2 << level])


def test_map_one_pixel_wide_is_valid_without_overviews(model):
    values, expected = world.make_pixels(1_100, 1)
    classify_raster(model, write_raster("scene.tif", values), "map.tif", quicklook=True)
    assert cog_validate("map.tif")[:2] == (True, [])
    assert np.array_equal(read_raster("map.tif"), expected)


def test_smallest_tiles_are_not_mistaken_for_strips(model):
    values, expected = world.make_pixels(520, 16)
    classify_raster(model, write_raster("scene.tif", values), "map.tif", chunk_size=16)
    assert_valid_cog("map.tif")
    assert np.array_equal(read_raster("map.tif"), expected)


def test_probabilities_are_cog_with_named_band_per_class(model, expected_codes):
    styles = {"1": {"name": "Forêt & <b>"}, "3": {"name": "水"}}
    classify_raster(
        model, "scene.tif", "map.tif", probabilities=True, classes=styles, chunk_size=16
    )
    assert_valid_cog("map.probabilities.tif")
    with rasterio.open("map.probabilities.tif") as dataset:
        assert dataset.descriptions == ("Forêt & <b>", "2", "水")
        assert (dataset.crs, dataset.transform, dataset.nodata) == (world.CRS, world.TRANSFORM, 255)
        assert {colour.name for colour in dataset.colorinterp} <= {"gray", "undefined"}
        percentages = dataset.read()
    actual_codes = np.where(percentages[0] == 255, 0, percentages.argmax(axis=0) + 1)
    assert np.array_equal(actual_codes, expected_codes)
    with rasterio.open("map.probabilities.tif", overview_level=2) as overview:
        assert np.array_equal(overview.read(), percentages[:, ::8, ::8])


def test_layer_above_classic_tiff_limit_is_bigtiff(expected_codes):
    grid = Grid(*expected_codes.shape, world.TRANSFORM)
    pyramid = Pyramid("class", grid.height, grid.width, 32, "uint8", 0)
    blobs = Target(pyramid, range(3)).encode(expected_codes[..., None], grid.window)
    header, *keys = build_cog_segments(
        pyramid,
        Georeferencing.from_grid(grid),
        ["class"],
        [],
        lambda key: len(blobs[key]),
        max_classic_bytes=10,
    )
    assert header.startswith(b"II+")
    Path("map.tif").write_bytes(b"".join([header, *(blobs[key] for key in keys)]))
    assert_valid_cog("map.tif")
    assert np.array_equal(read_raster("map.tif"), expected_codes)


def test_current_dask_client_is_used_and_stays_open(model, expected_codes):
    with Client(processes=False, n_workers=2, **LOOPBACK_OPTIONS) as client:
        classify_raster(model, "scene.tif", "map.tif", chunk_size=32)
        assert sum(worker.state.executed_count for worker in client.cluster.workers.values()) >= 12
        assert client.submit(sum, [1, 2]).result() == 3
    assert np.array_equal(read_raster("map.tif"), expected_codes)


def test_all_stages_write_same_bytes_on_threads_and_dask(model, expected_codes):
    options = {"smooth": 3, "majority": 3, "min_patch": 4, "confidence": True, "chunk_size": 32}
    classify_raster(model, "scene.tif", "threads.tif", **options)
    with Client(processes=False, n_workers=2, **LOOPBACK_OPTIONS):
        classify_raster(model, "scene.tif", "dask.tif", **options)
    for suffix in (".tif", ".confidence.tif"):
        assert Path(f"dask{suffix}").read_bytes() == Path(f"threads{suffix}").read_bytes()
