"""Classifying the test directory's scene."""

from leansvm import classify_raster
from tests.world import read_raster


def classify_scene(model, scene="scene.tif", **options):
    """Classify `scene` into map.tif with `options`, and return its codes."""
    classify_raster(model, scene, "map.tif", allow_drift=True, **options)
    return read_raster("map.tif")
