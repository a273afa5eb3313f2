"""The groups of samples that validation keeps whole.

Groups are merged across windows and across scenes, whatever their grids and label files. A group
that dominates its class is then split.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from leansvm.arrays import Floats, Integers
from leansvm.errors import format_list
from leansvm.execution.executor import Executor
from leansvm.model.schema import Class
from leansvm.raster.grid import Grid
from leansvm.sampling.labels import Labels, LabelWindow, Legend
from leansvm.sampling.reservoir import SampledRows

logger = logging.getLogger(__name__)

_BISECTION_DEPTH = 3  # eight blocks, so that each fold gets two
_MIN_DOMINANT_SIZE = 2_000  # samples; a smaller group's blocks would all be close neighbours
_MAX_SAMPLE_FRACTION = 0.25  # one fold's fraction of all samples
_MAX_CLASS_FRACTION = 0.8  # above this, the rest of the class is too small to learn it from
_PROBES_PER_GROUP = 16  # a single one on a field's edge may miss that field on another grid


class _ProbeRequest(NamedTuple):
    """Samples of other scenes in `label_window`: their (row, column) there, class and group."""

    label_window: LabelWindow
    pixels: Integers
    labels: Integers
    groups: Integers


def merge_linked_groups(groups: Integers, links: Integers) -> Integers:
    """Renumber `groups` from 0, with one number for all ids that the pairs in `links` connect."""
    ids, nodes = np.unique(np.concatenate([groups, links.ravel()]), return_inverse=True)
    edges = nodes[len(groups) :].reshape(-1, 2).T
    graph = coo_array((np.ones(len(links), bool), edges), shape=(len(ids), len(ids)))
    components = connected_components(graph, directed=False)[1][nodes[: len(groups)]]
    return np.unique(components, return_inverse=True)[1]


def split_dominant_groups(
    groups: Integers, labels: Integers, pixels: Floats, classes: Sequence[Class]
) -> tuple[Integers, list[str]]:
    """Split into eight spatial blocks each of `groups` that is very large, or its class's only one.

    Holding out such a group whole would leave nothing similar to learn from. `labels` are indices
    in `classes`, and `pixels` has each sample's (row, column). Return the new groups, and notes.
    """
    sizes = np.bincount(groups)
    group_labels = np.zeros(len(sizes), np.intp)
    group_labels[groups] = labels
    class_fractions = sizes / np.bincount(labels)[group_labels]
    is_large = (sizes >= _MIN_DOMINANT_SIZE) & (
        (sizes > _MAX_SAMPLE_FRACTION * len(groups)) | (class_fractions > _MAX_CLASS_FRACTION)
    )
    dominant_groups = np.flatnonzero(((class_fractions >= 1) | is_large) & (sizes > 1))
    logger.info("Splitting %d of %d groups into blocks", len(dominant_groups), len(sizes))
    new_groups, next_group = groups.copy(), len(sizes)
    for group in dominant_groups:
        for block in _bisect_samples(np.flatnonzero(groups == group), pixels, _BISECTION_DEPTH):
            new_groups[block] = next_group
            next_group += 1
    names = format_list(classes[label].name for label in np.unique(group_labels[dominant_groups]))
    note = (
        f"These classes have a huge or only patch, which validation cut into blocks: {names}. "
        "Neighbouring blocks are alike, so accuracy there may be overstated."
    )
    return new_groups, [note] if len(dominant_groups) else []


def project_to_first_grid(positions: Integers, grids: Sequence[Grid]) -> Floats:
    """Return (row, column) on the first of `grids` for `positions` of (scene index, row, column).

    The samples of all scenes can then be split into the same blocks. A sample that georeferencing
    does not relate to that grid keeps its row and column.
    """
    pixels = _project_positions(positions, grids, grids[0])
    return np.where(np.isnan(pixels), positions[:, 1:] + 0.5, pixels)


def link_scene_groups(
    sample: SampledRows,
    legend: Legend,
    grids: Sequence[Grid],
    scene_labels: Sequence[Labels],
    executor: Executor,
) -> list[Integers]:
    """Return pairs of groups of `sample`, from different scenes, that overlap and share a class.

    Each scene has an entry in `grids` and `scene_labels`. Tasks on `executor` look up a few samples
    of each group in the other scenes' labels, which `legend` maps to classes. No scene is read.
    """
    if len(grids) == 1:
        return []
    order = np.lexsort((sample.priorities, sample.groups))
    sorted_groups = sample.groups[order]
    ranks_in_group = np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups)
    probes = sample.take(order[ranks_in_group < _PROBES_PER_GROUP])
    requests = (
        request
        for scene_index, labels in enumerate(scene_labels)
        for request in _plan_probes(probes, grids, scene_index, labels)
    )
    return executor.map("Matching the scenes", partial(_find_links, legend.class_indices), requests)


def _bisect_samples(indices: Integers, pixels: Floats, depth: int) -> list[Integers]:
    """Split `indices` at the median of their longer axis, recursively to `depth`."""
    coordinates = pixels[indices, np.ptp(pixels[indices], axis=0).argmax()]
    if not depth or coordinates.min() == coordinates.max():
        return [indices]
    median = np.median(coordinates)
    is_lower = coordinates < median if median > coordinates.min() else coordinates == median
    halves = indices[is_lower], indices[~is_lower]
    return [block for half in halves for block in _bisect_samples(half, pixels, depth - 1)]


def _project_positions(positions: Integers, grids: Sequence[Grid], target: Grid) -> Floats:
    """Return (row, column) on `target`, or NaN where georeferencing does not relate the grids."""
    pixels = np.full((len(positions), 2), np.nan)
    for scene_index, grid in enumerate(grids):
        in_scene = positions[:, 0] == scene_index
        centres = positions[in_scene, 1:] + 0.5
        if grid is target:
            pixels[in_scene] = centres
        elif len(centres) and grid.is_georeferenced and target.is_georeferenced:
            points = np.column_stack(grid.transform @ (centres[:, 1], centres[:, 0]))
            pixels[in_scene] = target.to_pixels(points, grid.crs)[:, ::-1]
    return pixels


def _plan_probes(
    probes: SampledRows, grids: Sequence[Grid], scene_index: int, labels: Labels
) -> Iterator[_ProbeRequest]:
    """Yield a request for each window of `labels` that contains `probes` of other scenes."""
    foreign_indices = np.flatnonzero(probes.positions[:, 0] != scene_index)
    pixels = _project_positions(probes.positions[foreign_indices], grids, grids[scene_index])
    rows, columns = pixels.T
    for label_window in labels.windows:
        (top, bottom), (left, right) = label_window.window.toranges()
        inside = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
        if inside.any():
            indices, window_pixels = foreign_indices[inside], pixels[inside].astype(np.int64)
            yield _ProbeRequest(
                label_window, window_pixels, probes.labels[indices], probes.groups[indices]
            )


def _find_links(class_indices: dict[str, int], request: _ProbeRequest) -> Integers:
    """Return each probe's group and the group at its pixel, where both have the same class."""
    labelled, window = request.label_window.rasterize(), request.label_window.window
    index_raster = np.full((window.height, window.width), -1)
    rows, columns = labelled.rows - window.row_off, labelled.columns - window.col_off
    index_raster[rows, columns] = np.arange(len(rows))
    matches = index_raster[*(request.pixels - (window.row_off, window.col_off)).T]
    probe_indices = np.flatnonzero(matches >= 0)
    pixel_indices = matches[probe_indices]
    text_classes = np.array([class_indices.get(text, -1) for text in labelled.texts], np.intp)
    same_class = text_classes[labelled.labels[pixel_indices]] == request.labels[probe_indices]
    probe_groups, pixel_groups = request.groups[probe_indices], labelled.groups[pixel_indices]
    return np.column_stack([probe_groups[same_class], pixel_groups[same_class]])
