"""A scene's grid: its CRS, resolution and extent, from its files' footprints and the aoi."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from rasterio import Affine, warp
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.windows import Window, union
lazy import shapely

from leansvm.config.options import ReadOptions
from leansvm.errors import InputError
from leansvm.raster.bands import Band, Raster
from leansvm.raster.grid import Grid, build_mesh
from leansvm.raster.windows import PIXEL_DECIMALS, compute_bounding_window
from leansvm.storage.paths import Location
lazy from leansvm.vector.rasterize import Runs, rasterize_shapes
lazy from leansvm.vector.reading import read_area
lazy from leansvm.vector.reproject import project_to_grid

logger = logging.getLogger(__name__)

MAX_SIDE = 1_000_000
"""The largest height or width of a scene, in pixels."""

_MAX_COLLAPSED_PIXELS = 4  # what a scene far smaller than one pixel can touch
_MIN_OVERLAP = 0.95  # of either of two files, or else they are tiles
_MIN_OVERLAP_ACROSS_DATES = 0.5  # a sensor's frame may drift between dates
_GEOGRAPHIC_CRS = "EPSG:4326"
_MOSAIC_REMEDY = "if they are tiles side by side, join them into a mosaic with --composite all"


def plan_stack_grid(bands: Sequence[Band], options: ReadOptions) -> Grid:
    """Return the finest grid of `bands`, or that of `options`. They must cover the same area."""
    rasters = list(dict.fromkeys(band.raster for band in bands))
    grid = min((raster.grid for raster in rasters), key=_rank_grid)
    for raster in rasters:
        check_overlap(raster, grid, remedy=f"check its CRS and extent, or, {_MOSAIC_REMEDY}")
    check_not_tiles(bands, _MOSAIC_REMEDY)
    return _cover_grids([grid], grid, options, rasters[0].location)


def plan_mosaic_grid(rasters: Sequence[Raster], options: ReadOptions) -> Grid:
    """Return a grid that covers all `rasters`.

    Unless `options` says otherwise, it has their commonest CRS and the finest pixels in it.
    """
    grids = list({raster.grid.identity: raster.grid for raster in rasters}.values())
    crs_counts = Counter(raster.grid.crs for raster in rasters)
    reference = min(
        grids, key=lambda grid: (not grid.is_georeferenced, -crs_counts[grid.crs], _rank_grid(grid))
    )
    if not all(grid.is_georeferenced for grid in grids):
        for raster in rasters:
            check_overlap(raster, reference)
        grids = [reference]
    return _cover_grids(grids, reference, options, rasters[0].location)


def crop_to_aoi(grid: Grid, options: ReadOptions) -> tuple[Grid, Runs | None]:
    """Return `grid` cropped to `options.aoi`, if it is set, and the aoi's pixels on that crop."""
    if (aoi := options.aoi) is None:
        return grid, None
    if not grid.is_georeferenced and (grid.gcps or grid.rpcs):
        raise InputError("aoi needs a scene with a transform; warp this one first")
    if isinstance(aoi, str):
        vectors = read_area(Location.parse(aoi))
        shapes = project_to_grid(vectors.shapes, vectors.crs, grid).shapes
    else:
        box = shapely.box(*_convert_bounds(aoi, grid))
        shapes = project_to_grid(np.array([box]), None, grid).shapes
    polygons = shapes[shapely.get_dimensions(shapes) == 2]
    runs = rasterize_shapes(polygons, grid.window)
    if not len(runs.row):
        raise InputError(
            f"the aoi {aoi} covers none of the scene; expected a file of polygons, or left, "
            "bottom, right and top in the scene's CRS"
        )
    corners = shapely.total_bounds(polygons).round(PIXEL_DECIMALS).reshape(2, 2)
    corners = corners.clip(0, (grid.width, grid.height))
    left, top = np.floor(corners[0]).astype(int).tolist()
    right, bottom = np.ceil(corners[1]).astype(int).tolist()
    shifted_runs = runs._replace(row=runs.row - top, start=runs.start - left, stop=runs.stop - left)
    return grid.crop(Window(left, top, right - left, bottom - top)), shifted_runs


def compute_geographic_bounds(options: ReadOptions) -> list[float]:
    """Return the west, south, east and north of `options.aoi` in degrees, for a catalogue."""
    assert options.aoi is not None
    if isinstance(options.aoi, str):
        vectors = read_area(Location.parse(options.aoi))
        bounds, crs = shapely.total_bounds(vectors.shapes).tolist(), vectors.crs
    else:
        bounds = options.aoi
        crs = None if _may_be_degrees(bounds) else _parse_crs(options.crs)
    if crs:
        return list(warp.transform_bounds(crs, _GEOGRAPHIC_CRS, *bounds))
    if not _may_be_degrees(bounds):
        raise InputError(
            f"aoi is {options.aoi}; a stac search needs its aoi in degrees, in a file with a CRS, "
            "or with crs"
        )
    return list(bounds)


def compute_footprint(raster: Raster, grid: Grid) -> Window | None:
    """Return the window of `grid` that the bounding box of `raster` covers, if any."""
    source = raster.grid
    if not grid.can_align(source):
        return grid.window
    if grid.shares_crs(source.crs):
        corners = build_mesh(source, grid)
        candidates = (
            compute_bounding_window(corners + np.array([shift, 0]), clip_to=grid.window)
            for shift in {-grid.wrap_width, 0, grid.wrap_width}
        )
        windows = list(filter(None, candidates))
        return union(*windows) if windows else None
    # A continental raster may not project at all, so first crop it to the smaller grid.
    overlap = compute_bounding_window(build_mesh(grid, source), margin=1, clip_to=source.window)
    if overlap and 4 * overlap.height * overlap.width < source.height * source.width:
        source = source.crop(overlap)
    return compute_bounding_window(build_mesh(source, grid), margin=2, clip_to=grid.window)


def exceeds_grid(raster: Raster, grid: Grid) -> bool:
    """Return whether `raster` extends more than a pixel past `grid`."""
    if not grid.can_align(raster.grid):
        return (grid.height, grid.width) != (raster.grid.height, raster.grid.width)
    points = build_mesh(raster.grid, grid)
    return not ((points >= -1) & (points <= (grid.width + 1, grid.height + 1))).all()


def group_by_footprint(rasters: Iterable[Raster]) -> dict[Raster, int]:
    """Return a group id for each of `rasters`. Those with nearly the same bounds share one."""
    grids = {raster: raster.grid for raster in rasters}
    group_ids: dict[object, int] = {}
    groups_by_crs: dict[str | None, list[int]] = {}
    bounds = np.empty((len(grids), 4))
    for grid in grids.values():
        if grid.identity in group_ids:
            continue
        index = len(group_ids)
        x, y = np.sort(grid.transform @ (np.array([0, grid.width]), np.array([0, grid.height])))
        bounds[index] = np.concatenate([x, y])
        tolerance = (1 - _MIN_OVERLAP) / 2 * np.repeat([np.ptp(x), np.ptp(y)], 2)
        groups = groups_by_crs.setdefault(grid.crs, [])
        matches = np.flatnonzero((np.abs(bounds[groups] - bounds[index]) <= tolerance).all(axis=1))
        if not len(matches):
            groups.append(index)
        group_ids[grid.identity] = groups[matches[0]] if len(matches) else index
    return {raster: group_ids[grid.identity] for raster, grid in grids.items()}


def check_overlap(raster: Raster, grid: Grid, *, remedy: str = "check its CRS and extent") -> None:
    """Reject a `raster` that cannot be aligned with `grid`, or lies outside it, with `remedy`."""
    source, target = raster.grid, grid.uncropped
    if not grid.can_align(source) and source.window != target.window:
        raise InputError(
            f"{raster.location} is {source.width} × {source.height} pixels and the scene "
            f"{target.width} × {target.height}; they are not both georeferenced, so they cannot "
            "be aligned"
        )
    if compute_footprint(raster, grid) is None:
        raise InputError(f"{raster.location} does not overlap the scene; {remedy}")


def check_not_tiles(bands: Sequence[Band], remedy: str) -> None:
    """Reject, with `remedy`, files among `bands` that have the same bands in different areas."""
    similar_files: dict[object, dict[object, Band]] = {}
    for band in bands:
        if band.number == 1:
            grid = band.raster.grid
            kind = band.alias or band.feature.name, band.raster.band_count, grid.pixel_area
            similar_files.setdefault(kind, {}).setdefault(grid.identity, band)
    for bands_by_grid in similar_files.values():
        for first, second in combinations(bands_by_grid.values(), 2):
            overlap = max(
                _compute_coverage(first.raster, second.raster.grid),
                _compute_coverage(second.raster, first.raster.grid),
            )
            if overlap < (_MIN_OVERLAP if first.date == second.date else _MIN_OVERLAP_ACROSS_DATES):
                raise InputError(
                    f"{first.raster.location} and {second.raster.location} cover different areas "
                    f"({overlap:.0%} overlap), so they cannot be stacked as bands; {remedy}"
                )


def _compute_coverage(raster: Raster, grid: Grid) -> float:
    """Return the fraction of `grid` that `raster` covers."""
    window = compute_footprint(raster, grid)
    return window.height * window.width / (grid.height * grid.width) if window else 0.0


def _rank_grid(grid: Grid) -> tuple[Any, ...]:
    """Sort the finest and largest grid first, independently of the files' order."""
    pixel_count = grid.height * grid.width
    tie_breaker = grid.transform[:6], grid.crs or ""
    return not grid.is_georeferenced, grid.pixel_area, -pixel_count, tie_breaker


def _cover_grids(
    grids: list[Grid], reference: Grid, options: ReadOptions, source: Location
) -> Grid:
    """Return a grid that covers `grids`, with the pixels of `options` or else of `reference`."""
    grid = reference
    if len(grids) > 1 or options.crs or options.resolution:
        if not reference.is_georeferenced or (options.crs and not reference.crs):
            raise InputError(f"crs and resolution need a georeferenced scene, unlike {source}")
        lattice = _plan_lattice(grids, reference, options)
        points = np.concatenate([build_mesh(covered, lattice) for covered in grids])
        if (window := compute_bounding_window(points)) is None:
            raise InputError(f"{source} lies outside the domain of the crs {options.crs}")
        transform = lattice.transform @ Affine.translation(window.col_off, window.row_off)
        grid = Grid(window.height, window.width, transform, lattice.crs)
    if options.resolution and grid.height * grid.width <= _MAX_COLLAPSED_PIXELS < reference.width:
        raise InputError(
            f"a resolution of {options.resolution:g} leaves {source} {grid.width} × "
            f"{grid.height} pixels; it is in the CRS's own units, which may be degrees"
        )
    if max(grid.height, grid.width) > MAX_SIDE:
        hint = "; resolution is in the CRS's own units" if options.resolution else ""
        raise InputError(
            f"the map of {source} would be {grid.width:,} × {grid.height:,} pixels, over the "
            f"limit of {MAX_SIDE:,} pixels a side{hint}"
        )
    return grid


def _plan_lattice(grids: list[Grid], reference: Grid, options: ReadOptions) -> Grid:
    """Return a grid with the scene's CRS and pixel edges, but not yet its extent."""
    crs = _parse_crs(options.crs) or reference.crs
    if native_grids := [grid for grid in grids if grid.shares_crs(crs)]:
        reference = min(native_grids, key=_rank_grid)
        transform, size = reference.transform, options.resolution
        if size:
            transform = Affine(size, 0, transform.c, 0, -size, transform.f)
        return Grid(reference.height, reference.width, transform, reference.crs)
    centre = np.array([reference.width / 2, reference.height / 2])
    pixel_corners = centre + np.array([(0, 0), (1, 0), (0, 1)])
    points = np.column_stack(reference.transform @ pixel_corners.T)
    origin, right, below = Grid(1, 1, Affine.identity(), crs).to_pixels(points, reference.crs)
    pixel_area = abs(np.linalg.det([right - origin, below - origin]))
    size = options.resolution or float(f"{pixel_area**0.5:.2g}")
    logger.info("reprojecting to the crs %s at a resolution of %g", options.crs, size)
    left, top = np.round(origin / size) * size
    return Grid(1, 1, Affine(size, 0, left, 0, -size, top), crs)


def _parse_crs(crs: str | int | None) -> str | None:
    """Return the WKT of the option `crs`, if it is set."""
    if not crs:
        return None
    try:
        return str(CRS.from_user_input(int(crs) if str(crs).isdigit() else crs).to_wkt())
    except CRSError, ValueError:
        raise InputError(f"crs cannot be {crs}; expected a CRS such as EPSG:32633") from None


def _convert_bounds(bounds: Sequence[float], grid: Grid) -> Sequence[float]:
    """Return `bounds` in the CRS of `grid`. They are degrees if they miss it in its own units."""
    if _may_be_degrees(bounds) and grid.crs and not grid.is_geographic:
        corners = np.column_stack(~grid.transform @ np.reshape(bounds, (2, 2)).T)
        if compute_bounding_window(corners, clip_to=grid.window) is None:
            logger.info("interpreting the aoi %s as degrees", bounds)
            return list(warp.transform_bounds(_GEOGRAPHIC_CRS, grid.crs, *bounds))
    return bounds


def _may_be_degrees(bounds: Sequence[float]) -> bool:
    return bool((np.abs(bounds) <= (180, 90, 180, 90)).all())
