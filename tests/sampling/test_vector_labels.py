"""Polygons and points give the expected pixels, groups and notes."""

import numpy as np
import pytest
import shapely
from rasterio import Affine
from rasterio.warp import transform

from leansvm.config.options import LabelOptions
from leansvm.sampling.vector_labels import plan_vector_labels
from leansvm.storage.paths import Location
from leansvm.vector.reading import Vectors
from tests.sampling.helpers import (
    CODES,
    GRID,
    NAMES,
    POSITIONS,
    SHAPES,
    assert_groups_are_patches,
    build_expected_codes,
    project_to_wgs84,
    rasterize_samples,
)
from tests.world import TRANSFORM, make_box, write_raster, write_vectors


def test_irregular_features_are_repaired_or_reported(draw):
    bow_tie_corners = [(60, 0), (72, 10), (72, 0), (60, 10)]
    features = [
        *zip(SHAPES, NAMES, strict=True),
        (make_box(110, 80, 130, 100), "crop"),
        (make_box(200, 0, 210, 10), "crop"),
        (shapely.Polygon([TRANSFORM @ corner for corner in bow_tie_corners]), "crop"),
        (shapely.Polygon(), "crop"),
        (None, "crop"),
        (make_box(80.1, 20.1, 80.3, 20.3), "forest"),
        (make_box(90, 0, 92, 2) | make_box(95, 0, 97, 2), "forest"),
        (make_box(50, 50, 54, 52), "forest"),
        (make_box(52, 50, 56, 52), "water"),
        (make_box(-20, 0, -10, 10), "cloud"),
        (make_box(40, 60, 50, 70), " "),
    ]
    samples = draw(write_vectors("labels.gpkg", *zip(*features, strict=True)))

    expected = build_expected_codes()
    # The bow tie is two triangles that meet at (66, 5). No pixel's centre is on its outline.
    y, x = np.mgrid[:10, 60:72] + 0.5
    expected[:10, 60:72] = np.where(abs(y - 5) / 5 < abs(x - 66) / 6, 1, -1)
    expected[80:, 110:], expected[50:52, 54:56] = 1, 3
    expected[20, 80] = expected[:2, 90:92] = expected[:2, 95:97] = expected[50:52, 50:52] = 2
    assert np.array_equal(rasterize_samples(samples), expected)
    notes = " ".join(samples.notes)
    for expected_text in (
        "1 was left out for an empty class",
        "2 were left out for an empty geometry",
        "2 were left out for lying outside",
        "1 was partly outside",
        "1 was invalid and repaired",
        "1 was too small",
        "4 pixels where labels overlap and disagree",
        "NOT in the model: cloud",
    ):
        assert expected_text in notes


def test_parts_of_multipolygon_are_separate_groups(draw):
    dissolved = [shapely.union_all(np.array(SHAPES)[np.equal(CODES, code)]) for code in (1, 2, 3)]
    samples = draw(write_vectors("labels.gpkg", dissolved, [1, 2, 3]))
    assert np.bincount(samples.groups).tolist() == [36] * 12 and not samples.notes


def test_overlapping_polygons_of_one_class_are_one_group(draw):
    labels = write_vectors("labels.gpkg", [*SHAPES, make_box(4, 4, 10, 10)], [*CODES, CODES[0]])
    assert sorted(np.bincount(draw(labels).groups)) == [36] * 11 + [56]


@pytest.mark.parametrize("window_shape", [(90, 120), (32, 32), (16, 21)])
def test_touching_polygons_of_one_class_are_one_group_across_windows(window_shape):
    codes = np.random.default_rng(0).choice([-1, 1, 2], (20, 30), p=[0.6, 0.2, 0.2])
    shapes = np.array(
        [make_box(left, top, left + 4, top + 4) for top, left in 4 * np.argwhere(codes > 0)]
    )
    vectors = Vectors(shapes, None, np.arange(len(shapes)), "class", codes[codes > 0].tolist())
    location = Location.parse("labels.gpkg")
    labels = plan_vector_labels(location, vectors, LabelOptions(), GRID, window_shape)
    assert_groups_are_patches(labels.windows, codes.repeat(4, axis=0).repeat(4, axis=1))


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32760"])
@pytest.mark.parametrize("labels_crs", ["EPSG:4326", "EPSG:3832"])
def test_labels_across_antimeridian(draw, crs, labels_crs):
    (x,), (y,) = transform("EPSG:4326", crs, [180], [-16.8])
    pixel_size = 1e-4 if crs == "EPSG:4326" else 10
    # The antimeridian passes through the middle column of squares.
    scene_transform = Affine(pixel_size, 0, x - 15 * pixel_size, 0, -pixel_size, y)

    def move_to_scene(points):
        x, y = transform(crs, labels_crs, *scene_transform @ (~TRANSFORM @ points.T))
        if labels_crs == "EPSG:4326":
            x = np.add(x, 180) % 360 - 180
        return np.column_stack([x, y])

    write_raster("scene.tif", POSITIONS, crs=crs, transform=scene_transform)
    shapes = shapely.transform(np.array(SHAPES), move_to_scene)
    samples = draw(write_vectors("labels.gpkg", shapes, NAMES, labels_crs))
    assert np.array_equal(rasterize_samples(samples), build_expected_codes()) and not samples.notes


def test_reprojected_self_intersecting_polygon_keeps_both_halves(draw):
    coarse_transform = TRANSFORM @ Affine.scale(100)
    write_raster("scene.tif", POSITIONS, transform=coarse_transform)
    corners = [(0, 0), (40, 40), (40, 0), (0, 40)]
    bow_tie = shapely.Polygon([coarse_transform @ corner for corner in corners])
    shapes = project_to_wgs84([bow_tie, shapely.Point(coarse_transform @ (60.5, 60.5))])
    codes = rasterize_samples(draw(write_vectors("labels.gpkg", shapes, [1, 2], "EPSG:4326")))
    assert (codes[20, 3], codes[20, 36], codes[3, 20]) == (1, 1, -1)
