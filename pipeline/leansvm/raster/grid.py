"""A raster's pixel grid, and nearest-neighbour mapping from one grid to another."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError, CPLE_NotSupportedError  # raised, but not exported
from rasterio.crs import CRS
from rasterio.windows import Window

from leansvm.arrays import Floats, Integers, Mask

logger = logging.getLogger(__name__)

_EQUAL_AREA_CRS = "+proj=cea +ellps=WGS84 +over"
_EQUATOR_METRES = 2 * np.pi * 6_378_137
_MAX_AREA_DISTORTION = 0.01  # UTM is within 0.2%, and its users expect its nominal pixel area
_EDGE_EPSILON = 1e-6  # pixels; a centre exactly on an edge always falls to the same side
_LATTICE_SPACING = 32  # pixels between the points that are reprojected; the rest are interpolated
_MESH_SIDE = 17  # points along each side of a raster, enough to follow its edges in another CRS


@dataclass(frozen=True)
class Grid:
    """The size and georeferencing of a raster.

    Attributes:
        height: The row count.
        width: The column count.
        transform: From (column, row) to coordinates; the identity if there is none.
        crs: WKT, which pickles and compares far faster than a `CRS`.
        gcps: Any ground control points.
        rpcs: Any rational polynomial coefficients.
        parent: The grid from which this one was cropped.
    """

    height: int
    width: int
    transform: Affine
    crs: str | None = None
    gcps: Any = None
    rpcs: Any = None
    parent: Grid | None = None

    @classmethod
    def from_dataset(cls, dataset: Any) -> Grid:
        """Return the grid of the open rasterio `dataset`."""
        gcps, gcp_crs = dataset.gcps
        crs = dataset.crs or gcp_crs
        wkt = crs.to_wkt() if crs else None
        return cls(
            dataset.height, dataset.width, dataset.transform, wkt, gcps or None, dataset.rpcs
        )

    @property
    def is_georeferenced(self) -> bool:
        """Whether it has a transform."""
        return not self.transform.is_identity

    @property
    def is_geographic(self) -> bool:
        """Whether its coordinates are degrees."""
        return bool(self.crs and self.crs.startswith("GEOG"))

    @property
    def window(self) -> Window:
        """The window of all its pixels."""
        return Window(0, 0, self.width, self.height)

    @property
    def centre(self) -> tuple[float, float]:
        """The coordinates of its centre."""
        x, y = self.transform @ (self.width / 2, self.height / 2)
        return x, y

    @property
    def identity(self) -> tuple[Any, ...]:
        """A hashable key that is equal for grids with the same pixels."""
        return self.height, self.width, self.transform, self.crs

    @property
    def pixel_area(self) -> float:
        """A pixel's approximate area, rounded so that similar resolutions compare equal."""
        area = abs(self.transform.determinant)
        if self.is_geographic:
            area *= (_EQUATOR_METRES / 360) ** 2 * abs(np.cos(np.radians(self.centre[1])))
        return float(f"{area:.3g}")

    @property
    def wrap_width(self) -> float:
        """The column count of 360° on a geographic grid, where 181° is −179°; otherwise 0."""
        column_width = abs(self.transform.a)
        return float(360 / column_width) if self.is_geographic and column_width else 0.0

    @property
    def uncropped(self) -> Grid:
        """The `parent`, or this grid if it has none."""
        return self.parent or self

    def can_align(self, other: Grid) -> bool:
        """Return whether georeferencing relates it to `other`; if not, `other` is `uncropped`."""
        return self.uncropped.is_georeferenced and other.is_georeferenced

    def shares_crs(self, crs: str | None) -> bool:
        """Return whether coordinates in `crs` need no transformation. A missing CRS matches any."""
        return not (crs and self.crs) or crs == self.crs or _is_same_crs(crs, self.crs)

    def crop(self, window: Window) -> Grid:
        """Return the grid of the pixels in `window`."""
        transform = self.transform @ Affine.translation(window.col_off, window.row_off)
        return replace(
            self, height=window.height, width=window.width, transform=transform, parent=self
        )

    def to_pixels(self, points: Floats, crs: str | None) -> Floats:
        """Return (column, row) for the (x, y) `points` in `crs`; NaN where they do not project."""
        x, y = points.T
        if not self.shares_crs(crs):
            x, y = _transform_coordinates(crs, self.crs, x, y)
            if self.is_geographic:  # a grid may extend past 180°
                x = x - 360 * np.round((x - self.centre[0]) / 360)
        return np.column_stack(~self.transform @ (x, y))

    def compute_row_areas(self) -> Floats | None:
        """Return the square metres of a pixel in each row, or None without georeferencing.

        The nominal area is used where it is accurate to 1%, as in UTM. Elsewhere, as in
        geographic coordinates or Web Mercator, the middle column is measured on the ellipsoid.
        """
        crs = CRS.from_wkt(self.crs) if self.crs and self.is_georeferenced else None
        if not crs or not (crs.is_projected or crs.is_geographic):
            return None
        columns = self.width // 2 + np.array([[0], [1], [1], [0]])
        rows = np.arange(self.height) + np.array([[0], [0], [1], [1]])
        x, y = self.transform @ (np.broadcast_to(columns, rows.shape).ravel(), rows.ravel())
        y = np.clip(y, -90, 90) if crs.is_geographic else y
        x, y = np.reshape(_transform_coordinates(self.crs, _EQUAL_AREA_CRS, x, y), (2, *rows.shape))
        half_equator = _EQUATOR_METRES / 2
        x = (x - x[0] + half_equator) % _EQUATOR_METRES - half_equator  # a pixel may cross 180°
        areas = np.abs((x[2] - x[0]) * (y[3] - y[1]) - (x[3] - x[1]) * (y[2] - y[0])) / 2
        if crs.is_projected:
            nominal_area = abs(self.transform.determinant) * crs.linear_units_factor[1] ** 2
            if not abs(np.median(areas) / nominal_area - 1) > _MAX_AREA_DISTORTION:
                return np.full(self.height, nominal_area)
        return np.asarray(areas)


class PixelMapping(NamedTuple):
    """The source pixel under each pixel of a target window.

    Attributes:
        source: The window of the source raster that contains those pixels.
        rows: Each target pixel's row in `source`. One-dimensional if the grids' axes are
            parallel, and None if `source` is already the target window.
        columns: The same for columns.
        outside: The target pixels beyond the source raster, if there are any.
    """

    source: Window
    rows: Integers | None = None
    columns: Integers | None = None
    outside: Mask | None = None

    def select_pixels(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the target pixels from the (..., height, width) `values` of `source`."""
        if self.rows is None or self.columns is None:
            return values
        if self.rows.ndim == 1:
            return np.asarray(values.take(self.columns, -1).take(self.rows, -2))
        flat_values = values.reshape(*values.shape[:-2], -1)
        return np.asarray(flat_values.take(self.rows * self.source.width + self.columns, -1))


def compute_pixel_mapping(source: Grid, target: Grid, window: Window) -> PixelMapping | None:
    """Map `window` of `target` to the pixels of `source`; return None if they do not overlap."""
    exact_columns, exact_rows = _locate_centres(source, target, window)
    with np.errstate(invalid="ignore"):
        rows = np.floor(exact_rows + _EDGE_EPSILON).astype(np.intp)
        columns = np.floor(exact_columns + _EDGE_EPSILON).astype(np.intp)
    has_row = (rows >= 0) & (rows < source.height)
    has_column = (columns >= 0) & (columns < source.width)
    if rows.ndim == 2:
        has_row = has_column = has_row & has_column
    if not (has_row.any() and has_column.any()):
        return None
    (top, bottom), (left, right) = (
        (int(indices.min()), int(indices.max()) + 1)
        for indices in (rows[has_row], columns[has_column])
    )
    source_window, outside = Window(left, top, right - left, bottom - top), None
    if not (has_row.all() and has_column.all()):
        outside = ~has_row if rows.ndim == 2 else ~has_row[:, None] | ~has_column
    elif rows.ndim == 1 and (np.diff(rows) == 1).all() and (np.diff(columns) == 1).all():
        return PixelMapping(source_window)
    rows, columns = rows.clip(top, bottom - 1) - top, columns.clip(left, right - 1) - left
    return PixelMapping(source_window, rows, columns, outside)


def build_mesh(source: Grid, target: Grid) -> Floats:
    """Return points that span `source`, as (column, row) of `target`."""
    fractions = np.linspace(0, 1, 2 if target.shares_crs(source.crs) else _MESH_SIDE)
    columns, rows = np.meshgrid(fractions * source.width, fractions * source.height)
    points = np.column_stack(source.transform @ (columns.ravel(), rows.ravel()))
    return target.to_pixels(points, source.crs)


@lru_cache(256)
def _is_same_crs(first: str, second: str) -> bool:
    return bool(CRS.from_user_input(first) == CRS.from_user_input(second))


def _transform_coordinates(
    source_crs: str | None, target_crs: str | None, x: Floats, y: Floats
) -> tuple[Floats, Floats]:
    """Transform coordinates, with NaN for invalid points.

    GDAL fails a whole batch for one invalid point, so a failed batch is bisected.
    """
    try:
        result = np.array(warp.transform(source_crs, target_crs, x, y))
    except CPLE_BaseError as error:
        if len(x) == 1 or isinstance(error, CPLE_NotSupportedError):  # no operation links the CRSs
            logger.debug("cannot transform %d points: %s", len(x), error)
            return np.full(len(x), np.nan), np.full(len(x), np.nan)
        halves = zip(np.array_split(x, 2), np.array_split(y, 2), strict=True)
        result = np.hstack(
            [_transform_coordinates(source_crs, target_crs, *half) for half in halves]
        )
    result[~np.isfinite(result)] = np.nan
    return result[0], result[1]


def _locate_centres(source: Grid, target: Grid, window: Window) -> tuple[Floats, Floats]:
    """Return the fractional columns and rows in `source` of the pixel centres in `window`."""
    can_align = target.can_align(source)
    to_source = ~(source if can_align else target.uncropped).transform @ target.transform
    is_rotated = max(abs(to_source.b), abs(to_source.d)) > 1e-9
    if can_align and (is_rotated or not target.shares_crs(source.crs)):
        return _reproject_centres(source, target, window)
    (top, bottom), (left, right) = window.toranges()
    columns = to_source.a * (np.arange(left, right) + 0.5) + to_source.c
    rows = to_source.e * (np.arange(top, bottom) + 0.5) + to_source.f
    if wrap_width := source.wrap_width:
        columns -= wrap_width * np.round((columns - source.width / 2) / wrap_width)
    return columns, rows


def _reproject_centres(source: Grid, target: Grid, window: Window) -> tuple[Floats, Floats]:
    """Do the work of `_locate_centres` for grids whose axes are not parallel.

    Positions are interpolated on a lattice, and reprojected exactly wherever the error could cross
    a pixel's edge. The selected pixel is thus the exact one, whatever the window.
    """

    def reproject_exactly(columns: Floats, rows: Floats) -> Floats:
        centres = columns + window.col_off + 0.5, rows + window.row_off + 0.5
        return source.to_pixels(np.column_stack(target.transform @ centres), target.crs).T

    row_weights, column_weights = map(_compute_lattice_weights, (window.height, window.width))
    lattice_shape = row_weights.shape[1], column_weights.shape[1]
    rows, columns = np.indices(lattice_shape) * float(_LATTICE_SPACING)
    lattice = reproject_exactly(columns.ravel(), rows.ravel()).reshape(2, *lattice_shape)
    # The interpolation error is an eighth of the second difference, so this bound is generous.
    max_error = sum(np.abs(np.diff(lattice, 2, axis)).max() for axis in (1, 2)) + 2 * _EDGE_EPSILON
    positions = row_weights @ np.nan_to_num(lattice) @ column_weights.T
    is_certain = (np.abs(positions - np.floor(positions) - 0.5) < 0.5 - max_error).all(axis=0)
    rows, columns = np.nonzero(~is_certain)
    if len(rows):
        exact_positions = reproject_exactly(columns * 1.0, rows * 1.0)
        positions[:, rows, columns] = np.nan_to_num(exact_positions, nan=-1)
    return positions[0], positions[1]


def _compute_lattice_weights(size: int) -> Floats:
    """Return the (pixels, lattice points) weights of linear interpolation along one axis."""
    points = np.arange(max(3, ceil(size / _LATTICE_SPACING) + 1))
    distances = np.abs(np.arange(size)[:, None] / _LATTICE_SPACING - points)
    return np.asarray(np.maximum(1 - distances, 0))
