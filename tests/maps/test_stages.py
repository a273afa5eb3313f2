"""Chunks suit the way in which a scene is stored, and their results fit in memory."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasterio import Affine

from leansvm.maps.stages import choose_chunking
from leansvm.raster.grid import Grid


def create_scene(height, width, block_shape, *, pixel_bytes=12, is_remote=False, series=None):
    """Return a stub with the attributes of a `Scene` that determine its chunking."""
    block_shape = min(block_shape[0], height), min(block_shape[1], width)
    return SimpleNamespace(
        features=range(pixel_bytes),
        dtype=np.dtype("uint8"),
        grid=Grid(height, width, Affine.identity()),
        block_shape=block_shape,
        is_striped=block_shape[1] == width,
        pixel_bytes=pixel_bytes,
        is_remote=is_remote,
        series=series,
    )


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        (create_scene(10_980, 10_980, (512, 512)), (2_048, 2_048)),
        (create_scene(4_000, 4_000, (256, 256)), (1_024, 1_024)),
        (create_scene(10_980, 10_980, (256, 256), pixel_bytes=800), (512, 512)),
        (create_scene(10_980, 10_980, (1_024, 1_024), pixel_bytes=800), (1_024, 1_024)),
        (create_scene(10_980, 10_980, (1, 10_980)), (512, 11_264)),
    ],
)
def test_chunks_are_whole_blocks_and_numerous_enough_to_parallelize(scene, expected):
    chunking = choose_chunking(scene, None, 1)
    assert (chunking.height, chunking.width) == expected


def test_single_strip_is_one_chunk():
    scene = create_scene(20_000, 15_000, (20_000, 15_000))
    assert choose_chunking(scene, None, 2).list_windows(scene.grid) == [scene.grid.window]


@given(
    height=st.integers(1, 1_000_000),
    width=st.integers(1, 1_000_000),
    block_shape=st.sampled_from([(1, 1_000_000), (256, 256), (1_000, 1_000)]),
    pixel_bytes=st.sampled_from([1, 12, 8_000]),
    result_bytes=st.sampled_from([1, 8, 256]),
)
def test_chunk_results_fit_memory_limit(height, width, block_shape, pixel_bytes, result_bytes):
    scene = create_scene(height, width, block_shape, pixel_bytes=pixel_bytes)
    tile_size, chunk_height, chunk_width = choose_chunking(scene, None, result_bytes)
    assert chunk_height % tile_size == chunk_width % tile_size == 0
    block_bytes = min(block_shape[0], height) * min(block_shape[1], width) * pixel_bytes
    chunk_pixels = min(chunk_height, height) * min(chunk_width, width)
    assert chunk_pixels * result_bytes <= max(128 << 20, block_bytes)


@pytest.mark.parametrize(("pixel_bytes", "attribute"), [(12, "is_remote"), (150, "series")])
def test_remote_scenes_and_composites_get_larger_chunks(pixel_bytes, attribute):
    plain_scene, costly_scene = (
        create_scene(5_000, 5_000, (512, 512), pixel_bytes=pixel_bytes, **{attribute: value})
        for value in (False, True)
    )
    plain_width = choose_chunking(plain_scene, None, 1).width
    assert choose_chunking(costly_scene, None, 1).width == 2 * plain_width
