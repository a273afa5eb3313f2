"""Reprojecting shapes from their CRS to the columns and rows of a grid."""

import logging
from typing import NamedTuple

import numpy as np
lazy import shapely
lazy from rasterio.crs import CRS

from leansvm.arrays import Floats, Integers
from leansvm.vector.rasterize import Shapes
lazy from leansvm.raster.grid import Grid

logger = logging.getLogger(__name__)

_MIN_SEGMENT_DEGREES, _MIN_SEGMENT_METRES = 0.02, 2_000  # so short an edge is straight in any CRS
_MAX_SEGMENT_COUNT = 200  # added along one outline, which bounds the work for a continent
_MAX_ANTIMERIDIAN_EXTENT = 60  # degrees; a larger shape with ends near ±180° does span the globe


class Parts(NamedTuple):
    """Single-part `shapes`, and in `owners` the index of the feature that each came from."""

    shapes: Shapes
    owners: Integers

    def take(self, indices: Integers) -> Parts:
        """Return the parts at `indices`."""
        return Parts(self.shapes[indices], self.owners[indices])


def project_to_grid(shapes: Shapes, crs: str | None, grid: Grid) -> Parts:
    """Return the parts of `shapes` in the (column, row) coordinates of `grid`.

    If `crs` is None, the shapes are in the grid's CRS. Parts that cannot be projected are omitted.
    """
    parts = _explode_shapes(shapes)
    if not grid.shares_crs(crs):
        parts = _reproject_parts(parts, crs, grid)
    if _is_geographic(grid.crs) and grid.is_georeferenced:
        parts = _wrap_longitudes(Parts(_unwrap_antimeridian(parts.shapes), parts.owners), grid)
    inverse = ~grid.transform
    in_pixels = shapely.transform(parts.shapes, lambda points: np.column_stack(inverse @ points.T))
    return Parts(in_pixels, parts.owners)


def _explode_shapes(shapes: Shapes) -> Parts:
    """Split collections into single parts, and omit parts without finite bounds."""
    parts = Parts(shapes, np.arange(len(shapes)))
    while (shapely.get_type_id(parts.shapes) >= shapely.GeometryType.MULTIPOINT).any():
        members, parent_indices = shapely.get_parts(parts.shapes, return_index=True)
        parts = Parts(members, parts.owners[parent_indices])
    return parts.take(np.flatnonzero(np.isfinite(shapely.bounds(parts.shapes)).all(axis=1)))


def _reproject_parts(parts: Parts, crs: str | None, grid: Grid) -> Parts:
    """Return `parts` in the CRS of `grid`, where a long straight edge becomes a curve."""
    if _is_geographic(crs):
        shapes, min_segment_length = _unwrap_antimeridian(parts.shapes), _MIN_SEGMENT_DEGREES
    else:
        shapes, min_segment_length = parts.shapes.copy(), _MIN_SEGMENT_METRES
    lengths = shapely.length(shapes)
    segment_lengths = np.maximum(lengths / _MAX_SEGMENT_COUNT, min_segment_length)
    is_long = lengths > segment_lengths
    shapes[is_long] = _densify_shapes(shapes[is_long], segment_lengths[is_long])

    points, shape_indices = shapely.get_coordinates(shapes, return_index=True)
    if len(points):
        points = np.column_stack(grid.transform @ grid.to_pixels(points, crs).T)
    shapes = shapely.set_coordinates(shapes, np.nan_to_num(points))
    projected = np.setdiff1d(np.arange(len(shapes)), shape_indices[np.isnan(points).any(axis=1)])
    logger.info("Reprojected %d of %d parts to the grid's CRS", len(projected), len(shapes))
    return Parts(shapes, parts.owners).take(projected)


def _densify_shapes(shapes: Shapes, segment_lengths: Floats) -> Shapes:
    """Add vertices ring by ring: GEOS would drop a part of a polygon that intersects itself."""
    shapes, is_polygon = shapes.copy(), shapely.get_dimensions(shapes) == 2
    shapes[~is_polygon] = shapely.segmentize(shapes[~is_polygon], segment_lengths[~is_polygon])
    if is_polygon.any():
        rings, polygon_indices = shapely.get_rings(shapes[is_polygon], return_index=True)
        rings = shapely.segmentize(rings, segment_lengths[is_polygon][polygon_indices])
        shapes[is_polygon] = shapely.polygons(rings, indices=polygon_indices)
    return shapes


def _is_geographic(crs: str | None) -> bool:
    return bool(crs) and CRS.from_user_input(crs).is_geographic


def _unwrap_antimeridian(shapes: Shapes) -> Shapes:
    """Return a copy in which a shape from 179° to −179° ends at 181°, and not around the globe."""
    left, bottom, right, top = shapely.bounds(shapes).T
    shapes = shapes.copy()
    for index in np.flatnonzero((right - left > 180) & (top - bottom < _MAX_ANTIMERIDIAN_EXTENT)):
        points = shapely.get_coordinates(shapes[index])
        points[:, 0] %= 360
        if 0 < np.ptp(points[:, 0]) < _MAX_ANTIMERIDIAN_EXTENT:
            shapes[index] = shapely.set_coordinates(shapes[index], points)
    return shapes


def _wrap_longitudes(parts: Parts, grid: Grid) -> Parts:
    """Shift `parts` by 0° and ±360° onto `grid`, whose longitudes may pass 180° or start at 0°."""
    corners = np.array([[0, 0, grid.width, grid.width], [0, grid.height, 0, grid.height]])
    longitudes = (grid.transform @ corners)[0]
    left, _, right, _ = shapely.bounds(parts.shapes).T
    copies = []
    for shift in (0, -360, 360):
        overlaps = (right + shift >= longitudes.min()) & (left + shift <= longitudes.max())
        shapes, owners = parts.take(np.flatnonzero(overlaps))
        shapes = shapely.transform(shapes, lambda points, dx=shift: np.add(points, (dx, 0)))
        copies.append(Parts(shapes, owners))
    return Parts._make(np.concatenate(arrays) for arrays in zip(*copies, strict=True))
