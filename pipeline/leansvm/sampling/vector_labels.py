"""Labels from polygons, lines and points.

A feature is one record of the file, and a part is one of the single shapes in its geometry.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.windows import Window

from leansvm.arrays import Integers, Mask
from leansvm.config.options import LabelOptions
from leansvm.errors import InputError, format_count
from leansvm.model.samples import check_class_count
from leansvm.model.schema import clean_label, normalize_label
from leansvm.raster.grid import Grid
from leansvm.raster.windows import split_window
from leansvm.sampling.labels import (
    FeatureIndex,
    LabelledPixels,
    Labels,
    extend_window,
    hash_group_id,
)
from leansvm.storage.paths import Location
from leansvm.vector.rasterize import Runs, Shapes, rasterize_shapes
from leansvm.vector.reading import LAYER_FIELD, Vectors
from leansvm.vector.reproject import Parts, project_to_grid

_MAX_VALIDATED_VERTICES = 10_000  # finding a longer outline's self-intersections can take minutes
_FORWARD_NEIGHBOURS = (0, 1), (1, -1), (1, 0), (1, 1)  # the other four are their mirror images

type _Texts = NDArray[np.object_]


def plan_vector_labels(
    location: Location,
    vectors: Vectors,
    options: LabelOptions,
    grid: Grid,
    window_shape: tuple[int, int],
) -> Labels:
    """Lay out `vectors`, as read from `location` with `options`, in `window_shape`s of `grid`."""
    crs = _parse_crs(options.labels_crs) if options.labels_crs else vectors.crs
    texts = np.array([clean_label(value) or "" for value in vectors.values], object)
    has_label = texts != ""
    is_empty = shapely.is_missing(vectors.shapes) | shapely.is_empty(vectors.shapes)
    is_usable = has_label & ~is_empty
    if not is_usable.any():
        raise InputError(
            f"{location} holds no feature with both a geometry and a class; fill in the field "
            f"{vectors.field}, or name another with --field"
        )
    all_parts = project_to_grid(vectors.shapes, crs, grid)
    all_parts = all_parts.take(np.flatnonzero(has_label[all_parts.owners]))
    extent = shapely.box(0, 0, grid.width, grid.height)
    parts = all_parts.take(np.flatnonzero(shapely.intersects(extent, all_parts.shapes)))
    if not len(parts.owners):
        raise _build_no_overlap_error(location, vectors.shapes[is_usable], crs, grid)

    runs, subpixel_count = _rasterize_parts(parts.shapes, grid)
    groups = _compute_group_ids(vectors.shapes, texts, parts.owners)
    order = np.argsort(groups, kind="stable")
    notes = _format_feature_notes(has_label, is_usable, all_parts, parts, subpixel_count, grid)
    if vectors.field == LAYER_FIELD and not options.field:
        notes.append(f"The classes are the names of the folders or layers of {location.name}.")
    return Labels(
        location,
        list(_build_windows(runs, texts[parts.owners], groups, grid, window_shape)),
        Counter(texts[has_label]),
        notes,
        FeatureIndex(groups[order], parts.owners[order], vectors.ids, vectors.layers),
        has_extended_shapes=bool(shapely.get_dimensions(parts.shapes).any()),
        unlabelled_count=int(np.count_nonzero(~has_label)),
    )


@dataclass(frozen=True)
class _VectorWindow:
    """A `LabelWindow` whose groups are parts, linked where those of one class touch.

    `runs` refer to parts by their index in `labels`, `classes` and `groups`, which are sorted by
    class. Labels that are spellings of one class have the same entry in `classes`.
    """

    window: Window
    runs: Runs
    labels: Integers
    classes: Integers
    groups: Integers
    texts: list[str]

    @property
    def max_pixel_count(self) -> int:
        lengths = self.runs.stop - self.runs.start
        return int(min(lengths.sum(), self.window.height * self.window.width))

    def rasterize(self) -> LabelledPixels:
        bounds = self.runs.get_bounding_window()
        # The padding holds the forward neighbours of every pixel.
        padded = Window(bounds.col_off - 1, bounds.row_off, bounds.width + 2, bounds.height + 1)
        lowest, highest = self.runs.compute_owners(padded)
        rows, columns = np.nonzero(highest >= 0)
        top_parts, bottom_parts = highest[rows, columns], lowest[rows, columns]
        neighbours = (highest[rows + down, columns + right] for down, right in _FORWARD_NEIGHBOURS)
        links = [self._find_links(top_parts, parts) for parts in (bottom_parts, *neighbours)]

        rows, columns = rows + padded.row_off, columns + padded.col_off
        (_, row_stop), (_, column_stop) = self.window.toranges()
        in_window = (rows < row_stop) & (columns < column_stop)
        has_conflict = self.classes[top_parts] != self.classes[bottom_parts]
        selected = in_window & ~has_conflict
        return LabelledPixels(
            rows[selected],
            columns[selected],
            self.labels[top_parts[selected]],
            self.groups[top_parts[selected]],
            self.texts,
            np.concatenate(links),
            int(np.count_nonzero(in_window & has_conflict)),
        )

    def _find_links(self, parts: Integers, other_parts: Integers) -> Integers:
        """Return the distinct group pairs where `parts` and `other_parts` have the same class."""
        same_class = self.classes[parts] == self.classes[other_parts]
        is_link = (parts != other_parts) & (other_parts >= 0) & same_class
        part_count = len(self.groups)
        pair_keys = np.unique(parts[is_link].astype(np.int64) * part_count + other_parts[is_link])
        return self.groups.take(np.column_stack(np.divmod(pair_keys, part_count)))


def _parse_crs(text: str) -> str:
    """Return the option `labels_crs` as WKT."""
    try:
        return str(CRS.from_user_input(int(text) if text.isdigit() else text).to_wkt())
    except CRSError, ValueError:
        raise InputError(f"labels_crs cannot be {text}; expected a CRS such as EPSG:4326") from None


def _rasterize_parts(shapes: Shapes, grid: Grid) -> tuple[Runs, int]:
    """Return the pixels of `shapes`, and the number of polygons that contain no pixel's centre.

    Each such polygon gets the pixel under one of its interior points.
    """
    runs = rasterize_shapes(shapes, grid.window)
    subpixel = np.setdiff1d(np.flatnonzero(shapely.get_dimensions(shapes) == 2), runs.owner)
    points = rasterize_shapes(shapely.point_on_surface(shapes[subpixel]), grid.window)
    return Runs.concatenate(runs, points._replace(owner=subpixel[points.owner])), len(points.owner)


def _compute_group_ids(shapes: Shapes, texts: _Texts, feature_indices: Integers) -> Integers:
    """Return each part's id, from its feature's geometry and label, so it is equal in any scene."""
    order = np.argsort(feature_indices, kind="stable")
    features, first_parts, part_counts = np.unique(
        feature_indices[order], return_index=True, return_counts=True
    )
    identities = zip(shapely.to_wkb(shapes[features]), texts[features], strict=True)
    first_ids = np.array([hash_group_id(wkb + text.encode()) for wkb, text in identities])
    groups = np.empty(len(order), np.int64)
    groups[order] = np.repeat(first_ids - first_parts, part_counts) + np.arange(len(order))
    return groups


def _build_windows(
    runs: Runs, part_texts: _Texts, groups: Integers, grid: Grid, window_shape: tuple[int, int]
) -> Iterator[_VectorWindow]:
    """Yield the windows that `runs` reach. `part_texts` and `groups` are indexed by part."""
    texts, labels = np.unique(part_texts, return_inverse=True)
    keys, text_classes = np.unique([normalize_label(text) for text in texts], return_inverse=True)
    check_class_count(len(keys))
    classes = text_classes[labels]
    order = np.argsort(classes, kind="stable")
    ranks = np.argsort(order)
    for window, window_runs in _split_runs(runs, grid, window_shape):
        window_ranks, local_indices = np.unique(ranks[window_runs.owner], return_inverse=True)
        parts = order[window_ranks]
        local_runs = window_runs._replace(owner=local_indices)
        yield _VectorWindow(
            window, local_runs, labels[parts], classes[parts], groups[parts], texts.tolist()
        )


def _split_runs(
    runs: Runs, grid: Grid, window_shape: tuple[int, int]
) -> Iterator[tuple[Window, Runs]]:
    """Yield each window that has `runs` in it or in its next row or column, with those runs."""
    height, width = window_shape
    for strip in split_window(grid.window, height, grid.width):
        strip_runs = runs.clip_to_window(extend_window(strip))
        if not len(strip_runs.row):
            continue
        for window in split_window(strip, height, width):
            window_runs = strip_runs.clip_to_window(extend_window(window))
            if len(window_runs.row):
                yield window, window_runs


def _format_feature_notes(
    has_label: Mask,
    is_usable: Mask,
    all_parts: Parts,
    parts_on_grid: Parts,
    subpixel_count: int,
    grid: Grid,
) -> list[str]:
    """Return a note, if needed, on the features that were left out, clipped or repaired."""
    is_on_grid = np.isin(np.arange(len(has_label)), parts_on_grid.owners)
    counts = {
        "left out for an empty class value": (~has_label).sum(),
        "left out for an empty geometry": (has_label & ~is_usable).sum(),
        "left out for lying outside the scene": (is_usable & ~is_on_grid).sum(),
        "partly outside the scene": is_on_grid[_find_features_beyond(all_parts, grid)].sum(),
        "invalid and repaired": _count_invalid_features(parts_on_grid),
        "too small to hold a pixel's centre, and given the pixel beneath": subpixel_count,
        "on the same pixel as another point, which counts once": _count_duplicate_points(
            parts_on_grid.shapes
        ),
    }
    clauses = "; ".join(
        f"{count:,} {'was' if count == 1 else 'were'} {outcome}"
        for outcome, count in counts.items()
        if count
    )
    return [f"Of {format_count(len(has_label), 'labelled shapes')}, {clauses}."] if clauses else []


def _find_features_beyond(parts: Parts, grid: Grid) -> Integers:
    """Return the indices of the features that have one of `parts` extending beyond `grid`."""
    corners = shapely.bounds(parts.shapes).reshape(-1, 2, 2)
    is_beyond = ((corners < 0) | (corners > (grid.width, grid.height))).any(axis=(1, 2))
    return np.unique(parts.owners[is_beyond])


def _count_invalid_features(parts: Parts) -> int:
    vertex_counts = shapely.get_num_coordinates(parts.shapes)
    validated = parts.take(np.flatnonzero(vertex_counts <= _MAX_VALIDATED_VERTICES))
    return len(np.unique(validated.owners[~shapely.is_valid(validated.shapes)]))


def _count_duplicate_points(shapes: Shapes) -> int:
    pixels = np.floor(shapely.get_coordinates(shapes[shapely.get_dimensions(shapes) == 0]))
    return len(pixels) - len(np.unique(pixels, axis=0))


def _build_no_overlap_error(
    location: Location, shapes: Shapes, crs: str | None, grid: Grid
) -> InputError:
    scene_bounds = [*(grid.transform @ (0, grid.height)), *(grid.transform @ (grid.width, 0))]
    return InputError(
        f"no label in {location} falls on the scene: the labels span "
        f"{_format_bounds(shapely.total_bounds(shapes), crs)}, and the scene "
        f"{_format_bounds(scene_bounds, grid.crs)}. If the labels' CRS is wrong or missing, give "
        "--labels-crs"
    )


def _format_bounds(bounds: list[float], crs: str | None) -> str:
    crs_name = "no stated CRS"
    if crs:
        crs_name = ":".join(CRS.from_user_input(crs).to_authority() or ["a custom CRS"])
    return f"{', '.join(f'{bound:.8g}' for bound in bounds)} in {crs_name}"
