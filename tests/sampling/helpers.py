"""A scene whose bands are each pixel's row and column from 1, and twelve squares on it."""

import numpy as np
import shapely
from rasterio.warp import transform
from scipy import ndimage

from leansvm.raster.grid import Grid
from leansvm.sampling.groups import merge_linked_groups
from tests import world

SHAPES, CODES = world.make_squares()
NAMES = world.NAMES[CODES].tolist()
GRID = Grid(90, 120, world.TRANSFORM, world.CRS)
POSITIONS = np.indices((GRID.height, GRID.width)).astype("uint16") + 1


def rasterize_samples(samples):
    """Return the code of each of `samples` at its position, and −1 elsewhere."""
    codes = np.full((GRID.height, GRID.width), -1)
    class_codes = np.array([class_.code for class_ in samples.classes])
    codes[*samples.rows.T.astype(int) - 1] = class_codes[samples.labels]
    return codes


def build_expected_codes():
    """Return what `rasterize_samples` gives for `SHAPES`."""
    codes = np.full((GRID.height, GRID.width), -1)
    for index, code in enumerate(CODES):
        top, left = 10 * (index // 3) + 2, 10 * (index % 3) + 2
        codes[top : top + 6, left : left + 6] = code
    return codes


def build_label_raster():
    """Return the codes of `SHAPES` as uint8, with 0 for no label."""
    return build_expected_codes().clip(0).astype("uint8")


def project_to_wgs84(shapes):
    return shapely.transform(
        np.array(shapes), lambda xy: np.column_stack(transform(world.CRS, "EPSG:4326", *xy.T))
    )


def assert_groups_are_patches(label_windows, codes):
    """Assert that the merged groups are the 8-connected patches of the positive `codes`."""
    patches = np.zeros(codes.shape, int)
    for code in np.unique(codes[codes > 0]):
        numbers = ndimage.label(codes == code, np.ones((3, 3)))[0]
        patches += np.where(numbers, numbers + patches.max(), 0)
    results = [label_window.rasterize() for label_window in label_windows]
    expected = np.concatenate([patches[result.rows, result.columns] for result in results])
    actual = merge_linked_groups(
        np.concatenate([result.groups for result in results]),
        np.concatenate([result.links for result in results]),
    )
    assert len(actual) == np.count_nonzero(patches)
    assert len(set(zip(expected, actual, strict=True))) == len(set(expected)) == len(set(actual))
