"""A field is one group in every scene, unless it dominates its class."""

import numpy as np
import pytest
from rasterio import Affine

from leansvm.config.options import SceneOptions
from tests.sampling.helpers import CODES, NAMES, POSITIONS, SHAPES, build_label_raster
from tests.world import TRANSFORM, make_box, write_raster, write_vectors


@pytest.fixture
def single_patch_labels():
    """Labels in which the class urban is one polygon of 800 pixels."""
    return write_vectors("labels.gpkg", [*SHAPES, make_box(60, 40, 100, 60)], [*NAMES, "urban"])


def test_only_patch_of_class_is_split_into_blocks_and_reported(draw, single_patch_labels):
    samples = draw(single_patch_labels)
    assert np.bincount(samples.groups)[samples.groups[samples.labels == 2]].tolist() == [100] * 800
    assert "cut into blocks: urban" in samples.notes[0]


def test_dominant_group_has_same_blocks_in_every_scene(draw, single_patch_labels):
    transform = TRANSFORM @ Affine.translation(30, 0)
    cropped_image = write_raster("cropped.tif", POSITIONS[:, :, 30:], transform=transform)
    scenes = SceneOptions(image="scene.tif"), SceneOptions(image=cropped_image)
    samples = draw(single_patch_labels, image=(), scenes=scenes)
    positions_with_groups = np.column_stack([samples.rows, samples.groups])
    assert len(np.unique(positions_with_groups, axis=0)) == len(np.unique(samples.rows, axis=0))


def test_polygon_in_two_scenes_is_one_group(draw):
    scenes = tuple(
        SceneOptions(image=write_raster(f"{offset}.tif", POSITIONS + offset)) for offset in (1, 2)
    )
    samples = draw(write_vectors("labels.gpkg", SHAPES, NAMES), image=(), scenes=scenes)
    assert np.bincount(samples.groups).tolist() == [72] * 12


@pytest.mark.parametrize("second_labels", ["labels.tif", "cropped.tif", "labels.gpkg"])
def test_field_is_one_group_across_different_grids(draw, second_labels):
    transform = TRANSFORM @ Affine.translation(-7, -3) @ Affine.scale(2)
    second_image = write_raster("second.tif", POSITIONS[:, :45, :60] + 1, transform=transform)
    codes = build_label_raster()
    write_raster("labels.tif", codes)
    write_raster("cropped.tif", codes[1:], transform=TRANSFORM @ Affine.translation(0, 1))
    write_vectors("labels.gpkg", SHAPES, CODES)
    scenes = SceneOptions(image="scene.tif"), SceneOptions(image=second_image, labels=second_labels)
    samples = draw("labels.tif", image=(), scenes=scenes)
    assert np.bincount(samples.groups).tolist() == [36 + 9] * 12
    subsample = draw("labels.tif", image=(), scenes=scenes, max_samples=150)
    assert len(set(subsample.groups)) == 12
