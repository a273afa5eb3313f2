import pytest

from tests import reference_filters
from tests.world import write_raster


@pytest.fixture
def values():
    """The bands of scene.tif: noisy classes with nodata, which expose any chunk boundary."""
    values = reference_filters.simulate_noisy_scene()
    write_raster("scene.tif", values, nodata=0, tiled=True, blockxsize=16, blockysize=16)
    return values
