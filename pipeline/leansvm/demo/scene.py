"""A simulated scene with labels, for trying leansvm without any data.

The output is deterministic. It depends on the order in which random numbers are drawn.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from numpy.typing import NDArray
from pyogrio import raw
from scipy import ndimage

from leansvm.arrays import Floats, Integers

logger = logging.getLogger(__name__)

CRS = "EPSG:32633"

SPECTRAL_MODES = {
    "water": [(420, 480, 300, 180, 90, 60), (620, 860, 780, 520, 190, 120)],
    "forest": [(260, 440, 280, 3300, 1450, 620), (240, 370, 270, 2150, 1050, 500)],
    "grassland": [(430, 740, 600, 3150, 2150, 1100), (640, 900, 1020, 2500, 2800, 1700)],
    "cropland": [
        (350, 690, 420, 4100, 1850, 880),
        (760, 1100, 1380, 2750, 3050, 1950),
        (850, 1120, 1400, 1950, 2650, 2300),
    ],
    "urban": [(1050, 1180, 1330, 1850, 2150, 1950), (1650, 1800, 1950, 2350, 2600, 2350)],
}
"""The typical spectra of each class, as reflectance × 10,000. Their order gives class indices."""

_BAND_NAMES = "blue", "green", "red", "nir", "swir1", "swir2"
_TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 5_200_000)
_MODE_COUNT = 6  # a multiple of each class's mode count, so repeating its modes favours none
_MEAN_PARCEL_AREA = 700  # pixels
_POLYGONS_PER_CLASS = 24
_POLYGON_SIZE = 6  # pixels on a side
_UNLABELLED = -1


def write_scene(directory: Path, *, size: int = 1_200) -> None:
    """Write `scene.tif` and `labels.gpkg` to `directory`.

    The scene has six bands of `size` × `size` pixels, with nodata outside a slanted footprint.
    """
    logger.info("simulating a scene of %d × %d pixels in %s", size, size, directory)
    rng = np.random.default_rng(0)
    classes, parcels = simulate_landscape(size, rng)
    rows, columns = np.indices(classes.shape) / size
    footprint = (columns > 0.1 * (1 - rows) + 0.01) & (columns < 0.99 - 0.1 * rows)
    values = (simulate_reflectance(classes, parcels, rng) * footprint).astype(np.uint16)
    write_raster(directory / "scene.tif", values, _TRANSFORM, nodata=0, band_names=_BAND_NAMES)
    labelled_classes = np.where(footprint, classes, _UNLABELLED)
    write_labels(directory / "labels.gpkg", labelled_classes, _TRANSFORM, rng)


def write_raster(
    path: Path,
    values: NDArray[Any],
    transform: rasterio.Affine,
    *,
    nodata: int,
    band_names: Sequence[str] = (),
) -> None:
    """Write `values` (bands, height, width) to a GeoTIFF at `path`, tagged as simulated.

    `transform` locates it in `CRS`, `nodata` is declared, and `band_names` describe the bands.
    """
    band_count, height, width = values.shape
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=width,
        height=height,
        count=band_count,
        crs=CRS,
        transform=transform,
        dtype=values.dtype,
        nodata=nodata,
        tiled=True,
        compress="deflate",
        predictor=2,
        zlevel=1,
    ) as dataset:
        dataset.write(values)
        for band_number, name in enumerate(band_names, 1):
            dataset.set_band_description(band_number, name)
        dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION="Simulated by leansvm demo; not real imagery")


def write_labels(
    path: Path, classes: Integers, transform: rasterio.Affine, rng: np.random.Generator
) -> None:
    """Write training polygons with the text field `class` to `path`.

    They are squares of a single class, drawn with `rng` from the class indices `classes`, which
    `transform` locates.
    """
    size = _POLYGON_SIZE
    cells = classes.reshape(len(classes) // size, size, -1, size)
    is_uniform = cells.min(axis=(1, 3)) == cells.max(axis=(1, 3))
    cell_classes = np.where(is_uniform, cells[:, 0, :, 0], _UNLABELLED)
    cells_by_class = [
        rng.permutation(np.argwhere(cell_classes == class_index))[:_POLYGONS_PER_CLASS]
        for class_index in range(len(SPECTRAL_MODES))
    ]
    rows, columns = np.concatenate(cells_by_class).T * size
    boxes = shapely.box(*transform @ (columns, rows + size), *transform @ (columns + size, rows))
    names = np.repeat(list(SPECTRAL_MODES), list(map(len, cells_by_class))).astype(object)
    raw.write(path, shapely.to_wkb(boxes), [names], ["class"], geometry_type="Polygon", crs=CRS)


def simulate_random_field(size: int, frequency: int, rng: np.random.Generator) -> Floats:
    """Return a smooth `size` × `size` field of unit variance, drawn with `rng`.

    It has about `frequency` extrema along each side.
    """
    field = sum(
        ndimage.zoom(rng.normal(size=(count, count)), size / count, order=2) * frequency / count
        for count in (frequency, 4 * frequency)
    )
    return np.asarray(field / np.std(field))


def simulate_landscape(size: int, rng: np.random.Generator) -> tuple[Integers, Integers]:
    """Return the class index and the parcel index of `size` × `size` pixels, drawn with `rng`.

    The parcels are the Voronoi cells of random seed pixels.
    """
    is_background = np.ones((size, size), bool)
    is_background[*rng.integers(size, size=(2, size * size // _MEAN_PARCEL_AREA))] = False
    nearest_seed = tuple(
        ndimage.distance_transform_edt(is_background, return_distances=False, return_indices=True)
    )
    seed_indices = nearest_seed[0] * size + nearest_seed[1]
    parcels = np.unique(seed_indices, return_inverse=True)[1].reshape(size, size)
    elevation = simulate_random_field(size, 6, rng)
    urban_density = simulate_random_field(size, 9, rng)[nearest_seed]
    masks = {
        "water": elevation < -1.25,
        "forest": elevation > 0.55,
        "urban": urban_density > 1.15,
        "grassland": rng.normal(size=parcels.max() + 1)[parcels] + elevation[nearest_seed] > 0.2,
    }
    names = list(SPECTRAL_MODES)
    class_indices = [names.index(name) for name in masks]
    return np.select(list(masks.values()), class_indices, names.index("cropland")), parcels


def simulate_reflectance(classes: Integers, parcels: Integers, rng: np.random.Generator) -> Floats:
    """Return (bands, height, width) reflectance × 10,000 for the class indices `classes`.

    `rng` gives each of `parcels` a spectral mode and a gain for each band. A blur then mixes
    adjacent pixels, and noise is added.
    """
    band_count, parcel_count = len(_BAND_NAMES), int(parcels.max()) + 1
    modes = np.array(
        [np.resize(spectra, (_MODE_COUNT, band_count)) for spectra in SPECTRAL_MODES.values()],
        np.float32,
    )
    brightness = rng.normal(1, 0.07, (parcel_count, 1))
    gains = (brightness * rng.normal(1, 0.04, (parcel_count, band_count))).astype(np.float32)
    mode_indices = rng.integers(_MODE_COUNT, size=parcel_count)
    unmixed = modes[classes, mode_indices[parcels]] * gains[parcels]
    mixed = ndimage.gaussian_filter(unmixed, (0.9, 0.9, 0)).transpose(2, 0, 1)
    noise = rng.standard_normal(mixed.shape, np.float32)
    return np.asarray(np.maximum(mixed + noise * (25 + 0.05 * mixed), 1))
