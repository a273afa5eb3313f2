"""Opening a label file of any kind: vectors, a table of coordinates, or a raster."""

import logging
from functools import partial
from typing import Any

import numpy as np
lazy import shapely

from leansvm.arrays import Floats
from leansvm.config.options import LabelOptions
from leansvm.errors import InputError, format_list
from leansvm.model.schema import normalize_name
from leansvm.raster.scene import Scene
from leansvm.sampling.labels import DEFAULT_LABEL_FIELDS, Labels, find_field
from leansvm.sampling.pixels import get_label_window_shape
from leansvm.storage.files import ResolvedFile, resolve_file
from leansvm.storage.paths import Location
from leansvm.table.files import get_table_suffix, open_table
from leansvm.vector.reading import (
    LAYER_FIELD,
    OGR_SUFFIXES,
    PARQUET_SUFFIXES,
    FieldSelector,
    Vectors,
    read_geoparquet,
    read_vectors,
)
lazy from leansvm.sampling.raster_labels import plan_raster_labels
lazy from leansvm.sampling.vector_labels import plan_vector_labels

logger = logging.getLogger(__name__)

_SPREADSHEET_SUFFIXES = {".xlsx", ".xls", ".ods"}
_GEOGRAPHIC_COLUMNS = [
    ("longitude", "latitude"),
    ("lon", "lat"),
    ("long", "lat"),
    ("lng", "lat"),
    ("decimallongitude", "decimallatitude"),
]
_COORDINATE_COLUMNS = [
    *_GEOGRAPHIC_COLUMNS,
    ("x", "y"),
    ("easting", "northing"),
    ("point_x", "point_y"),
]


def plan_labels(
    options: LabelOptions,
    scene: Scene,
    *,
    decimal_mark: str | None = None,
    file: ResolvedFile | None = None,
) -> Labels:
    """Lay out the labels that `options` name on the grid of `scene`, in windows for tasks.

    `decimal_mark` is that of a CSV. `file` is the resolved label file, if the caller has it.
    """
    assert options.labels is not None
    location, grid = Location.parse(options.labels), scene.grid
    if location.suffix in _SPREADSHEET_SUFFIXES:
        raise InputError(f"{location} is a spreadsheet; save it as CSV UTF-8")
    window_shape = get_label_window_shape(scene)
    vectors = read_label_vectors(location, options, decimal_mark=decimal_mark, file=file)
    if vectors is None:
        logger.info("Reading %s as a label raster", location)
        return plan_raster_labels(file or resolve_file(location), grid, window_shape)
    logger.info("Read %d features of %s, labelled by %s", len(vectors.ids), location, vectors.field)
    if not grid.is_georeferenced and (grid.gcps or grid.rpcs):
        raise InputError(
            f"{scene.name} is georeferenced only by control points or RPCs; warp it, or use a "
            "label raster"
        )
    return plan_vector_labels(location, vectors, options, grid, window_shape)


def read_label_vectors(
    location: Location,
    options: LabelOptions,
    *,
    decimal_mark: str | None = None,
    file: ResolvedFile | None = None,
) -> Vectors | None:
    """Return the features at `location` with the field that `options` name, or None for a raster.

    `decimal_mark` and `file` are as in `plan_labels`.
    """
    choose_field = partial(_choose_field, options.field, str(location))
    if location.suffix in OGR_SUFFIXES:
        return read_vectors(location, options.layer, choose_field)
    is_parquet = location.suffix in PARQUET_SUFFIXES
    if is_parquet and (vectors := read_geoparquet(location, choose_field)):
        return vectors
    if is_parquet or get_table_suffix(location):
        return _read_points(location, file, decimal_mark, choose_field)
    return None


def _read_points(
    location: Location,
    file: ResolvedFile | None,
    decimal_mark: str | None,
    choose_field: FieldSelector,
) -> Vectors:
    """Read degrees as WGS 84, and x and y without a CRS. A point's id is its row, from 1."""
    table = open_table(
        location,
        files=[file] if file and not file.is_directory else None,
        expected_names=[name for pair in _COORDINATE_COLUMNS for name in pair],
        decimal_mark=decimal_mark,
    )
    column_indices = {normalize_name(name): index for index, name in enumerate(table.column_names)}
    axis_names = next(
        (pair for pair in _COORDINATE_COLUMNS if set(pair) <= column_indices.keys()), None
    )
    if axis_names is None:
        raise InputError(
            f"{location} needs the columns longitude and latitude, or x and y; "
            f"it has {format_list(table.column_names)}"
        )
    field = choose_field(
        [name for name in table.column_names if normalize_name(name) not in axis_names]
    )
    axis_columns = [column_indices[name] for name in axis_names]
    label_column = table.column_names.index(field)

    coordinate_batches: list[Floats] = [np.empty((0, 2))]
    labels: list[Any] = []
    for cells in table.scan_batches([*axis_columns, label_column]):
        coordinate_batches.append(cells.read_matrix(axis_columns))
        labels += cells.table[label_column].to_pylist()
    coordinates = np.concatenate(coordinate_batches)
    points = shapely.points(np.nan_to_num(coordinates))
    points[~np.isfinite(coordinates).all(axis=1)] = None
    crs = "EPSG:4326" if axis_names in _GEOGRAPHIC_COLUMNS else None
    return Vectors(points, crs, np.arange(len(points)) + 1, field, labels)


def _choose_field(requested_name: str | None, source_name: str, names: list[str]) -> str:
    """Return the label field among `names`. Without a default one, a layer's name is the label."""
    has_default = any(normalize_name(name) in DEFAULT_LABEL_FIELDS for name in names)
    if requested_name is None and LAYER_FIELD in names and not has_default:
        return LAYER_FIELD
    return names[find_field(requested_name, names, source_name)]
