"""A small simulated world, the files that hold it, and independent references."""

import numpy as np
import pandas as pd
import rasterio
import shapely
from pyogrio import raw

CRS = "EPSG:32633"
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)
NAMES = np.array(["", "crop", "forest", "water"])
SPECTRA = np.array([[0] * 4, [900, 1300, 1500, 2600], [350, 600, 400, 3300], [600, 500, 350, 250]])
QUICK_TRAINING_FLAGS = "--C 10 --gamma 0.25 --prototypes 2 --no-report"


def make_pixels(height=90, width=120, seed=0):
    """Return four uint16 bands and the true codes, which form squares of 10 pixels."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((height, width))
    truth = (1 + (rows // 10 + columns // 10) % 3).astype(np.uint8)
    values = SPECTRA[truth] + rng.normal(0, 60, (height, width, 4))
    return values.clip(1).astype(np.uint16).transpose(2, 0, 1).copy(), truth


def write_raster(path, values, names=None, **profile):
    values = values[None] if values.ndim == 2 else values
    profile = {"driver": "GTiff", "crs": CRS, "transform": TRANSFORM} | profile
    count, height, width = values.shape
    shape = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with rasterio.open(path, "w", **shape, **profile) as dataset:
        dataset.write(values)
        if names:
            dataset.descriptions = names
    return path


def read_raster(path, band=1):
    with rasterio.open(path) as dataset:
        return dataset.read(band)


def make_box(left, top, right, bottom):
    """Return a rectangle given in pixels."""
    return shapely.box(*TRANSFORM @ (left, bottom), *TRANSFORM @ (right, top))


def make_squares(count=4):
    """Return `count` polygons of 36 pixels for each class, and their codes."""
    cells = [(row, column) for row in range(count) for column in range(3)]
    shapes = [make_box(10 * c + 2, 10 * r + 2, 10 * c + 8, 10 * r + 8) for r, c in cells]
    return shapes, [1 + (row + column) % 3 for row, column in cells]


def write_vectors(path, shapes, values, crs=CRS, **options):
    column = np.array(values, object if any(isinstance(v, str) for v in values) else None)
    geometry = shapely.to_wkb(np.array(shapes, object))
    raw.write(path, geometry, [column], ["class"], geometry_type="Unknown", crs=crs, **options)
    return path


def write_training_data():
    """Write scene.tif and labels.gpkg with text labels, and return the true codes."""
    values, truth = make_pixels()
    write_raster("scene.tif", values)
    shapes, codes = make_squares()
    write_vectors("labels.gpkg", shapes, NAMES[codes].tolist())
    return truth


def make_frame(rows=300, seed=0):
    values, truth = make_pixels(seed=seed)
    chosen = np.random.default_rng(seed).choice(truth.size, rows, replace=rows > truth.size)
    table = pd.DataFrame(
        values.reshape(4, -1).T[chosen] / 8, columns=["blue", "green", "red", "nir"]
    )
    return table.assign(label=NAMES[truth.ravel()[chosen]])


def compute_scores(expansion, rows):
    """Evaluate an expansion in float64 NumPy."""
    rows, prototypes = np.asarray(rows, np.float64), expansion.prototypes
    if tails := expansion.tails:
        spread = np.where(tails.spread, tails.spread, 1)
        rows, prototypes = (
            np.where(tails.spread, spread * np.arcsinh((points - tails.centre) / spread), points)
            for points in (rows, prototypes)
        )
    offsets = np.abs((rows[:, None] - prototypes) * expansion.scale)
    offsets *= 1 if expansion.focus is None else expansion.focus
    power = {"rbf": 2, "laplacian": 1}[expansion.kernel]
    similarity = np.exp(-expansion.gamma * (offsets**power).sum(axis=2))
    return similarity @ expansion.weights + expansion.bias


def compute_expected_map(model, values):
    rows = values.reshape(len(values), -1).T
    return model.codes[compute_scores(model.logits, rows).argmax(axis=1)].reshape(values.shape[1:])


def load_table(data, name):
    """Return a real table's features, with the median for empty cells, and its labels."""
    loaded = pd.read_csv(data / "tables" / f"{name}.csv")
    labels = loaded.pop("label").to_numpy()
    return loaded.fillna(loaded.median()).to_numpy(float), labels
