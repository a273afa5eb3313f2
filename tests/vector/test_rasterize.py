import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.features import rasterize
from rasterio.windows import Window

from leansvm.vector.rasterize import rasterize_shapes

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
WINDOW = Window(0, 0, 40, 30)


def make_star(rng):
    """Return an irregular polygon with a hole, which may extend beyond the window."""
    angles = np.sort(rng.uniform(0, 2 * np.pi, 40))
    centre = rng.uniform(0, 40, 2)
    outline = centre + (rng.uniform(6, 20, 40) * [np.cos(angles), np.sin(angles)]).T
    return shapely.Polygon(outline, [shapely.Point(centre).buffer(3).exterior])


@given(st.integers(0, 9_999))
def test_polygons_and_points_match_gdal(seed):
    rng = np.random.default_rng(seed)
    shapes = np.array(
        [
            make_star(rng),
            make_star(rng),
            *shapely.points(rng.uniform(-5, 45, (5, 2))),
            make_star(rng),
        ]
    )
    runs = rasterize_shapes(shapes, WINDOW, batch_size=100)
    indexed_shapes = list(zip(shapes, range(len(shapes)), strict=True))
    for actual, order in zip(
        runs.compute_owners(WINDOW), (indexed_shapes[::-1], indexed_shapes), strict=True
    ):
        expected = rasterize(order, (30, 40), fill=-1, dtype="int32")
        assert np.array_equal(actual, expected)
    subwindow = Window(*rng.integers(1, 15, 4).tolist())
    assert np.array_equal(runs.compute_mask(subwindow), expected[subwindow.toslices()] >= 0)


def test_edges_through_pixel_centres_match_gdal():
    shape = shapely.box(1.5, 1.5, 5.5, 5.5)
    assert np.array_equal(
        rasterize_shapes(np.array([shape]), WINDOW).compute_mask(WINDOW),
        rasterize([shape], (30, 40)),
    )


def test_line_covers_the_pixels_beneath_it():
    line = shapely.LineString([(-1e9, 2.5), (5.5, 2.5), (5.5, 6.5)])
    expected = np.zeros((30, 40), bool)
    expected[2, :6] = expected[2:7, 5] = True
    assert np.array_equal(rasterize_shapes(np.array([line]), WINDOW).compute_mask(WINDOW), expected)
