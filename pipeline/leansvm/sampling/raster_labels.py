"""Labels from a raster of class codes or of RGB colours, on any grid."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rasterio.windows import Window
from scipy import ndimage

from leansvm.arrays import Integers, Mask
from leansvm.errors import InputError
from leansvm.model.samples import check_class_count
from leansvm.model.schema import MAX_CLASSES, clean_label
from leansvm.raster.bands import Band, read_bands
from leansvm.raster.grid import Grid
from leansvm.raster.planning.extent import check_overlap, compute_footprint, exceeds_grid
from leansvm.raster.reading.reader import open_scene
from leansvm.raster.scene import Scene, build_band_scene
from leansvm.raster.windows import get_relative_slices, split_window
from leansvm.sampling.labels import LabelledPixels, Labels, extend_window, hash_group_id
from leansvm.storage.files import ResolvedFile

logger = logging.getLogger(__name__)

_MAX_SCANNED_PIXELS = 1 << 25  # a larger raster would take seconds to read, only for a note
_RGB_WEIGHTS = 1 << 16, 1 << 8, 1  # pack a colour into one integer
_EIGHT_CONNECTIVITY = np.ones((3, 3))


def plan_raster_labels(file: ResolvedFile, grid: Grid, window_shape: tuple[int, int]) -> Labels:
    """Lay out the label raster `file` on `grid`, in windows of `window_shape`."""
    bands, name = read_bands(file), file.location.name
    if len(bands) > 1 and [band.dtype for band in bands] != ["uint8"] * len(_RGB_WEIGHTS):
        raise InputError(
            f"{file} has {len(bands)} bands, but a label raster has one of class codes, or "
            "three of colours; give that band as a file or VRT of its own"
        )
    raster, notes = bands[0].raster, []
    check_overlap(raster, grid)
    label_raster = _LabelRaster.from_bands(bands, grid)
    if bands[0].nodata is None and label_raster.unlabelled_value is not None:
        value = "black" if label_raster.is_rgb else "0"
        notes.append(f"{name} declares no nodata, so {value} is unlabelled rather than a class.")
    if label_raster.is_rgb:
        notes.append(f"Each colour in {name} is a class, and has that colour as its name.")
    if exceeds_grid(raster, grid):
        notes.append(f"Any labels of {name} beyond the scene are left out.")

    native_grid, label_counts = raster.grid, Counter[str]()
    is_same_grid = (native_grid.window, native_grid.transform) == (grid.window, grid.transform)
    if not is_same_grid and native_grid.height * native_grid.width <= _MAX_SCANNED_PIXELS:
        logger.info("Scanning %s for classes that resampling may lose", file)
        label_counts = Counter(_LabelRaster.from_bands(bands, native_grid).scan_labels())
    windows = [
        _RasterWindow(window, label_raster)
        for window in split_window(compute_footprint(raster, grid), *window_shape)
    ]
    return Labels(raster.location, windows, label_counts, notes, raster_file=raster.file)


@dataclass(frozen=True)
class _LabelRaster:
    """One band of codes, or three of a colour, each as a scene in `channels`.

    `unlabelled_value` is None if transparency marks the unlabelled pixels.
    """

    channels: tuple[Scene, ...]
    unlabelled_value: float | None

    @classmethod
    def from_bands(cls, bands: list[Band], grid: Grid) -> Self:
        """Return `bands`, resampled to `grid`."""
        nodata = bands[0].nodata or 0
        if len(bands) == 1:
            return cls((build_band_scene(replace(bands[0], nodata=nodata), grid),), nodata)
        # Pure red is a colour, though two of its channels hold the nodata value 0.
        channels = tuple(build_band_scene(replace(band, nodata=None), grid) for band in bands)
        has_transparency = bands[0].raster.alpha_band or bands[0].raster.has_mask_band
        return cls(channels, None if has_transparency else nodata * sum(_RGB_WEIGHTS))

    @property
    def grid(self) -> Grid:
        return self.channels[0].grid

    @property
    def is_rgb(self) -> bool:
        return len(self.channels) > 1

    def read_windows(self, windows: list[Window]) -> Iterator[tuple[NDArray[Any], Mask]]:
        """Yield the codes or packed colours in each of `windows`, and which are labels."""
        with ExitStack() as stack:
            readers = [stack.enter_context(open_scene(channel)) for channel in self.channels]
            for reader in readers:
                reader.prefetch(windows)
            for window in windows:
                channels = [reader.read(window) for reader in readers]
                values, is_labelled = channels[0].values[0], channels[0].get_valid_mask()
                if self.is_rgb:
                    rgb = [channel.values[0] for channel in channels]
                    values = np.tensordot(_RGB_WEIGHTS, rgb, 1)
                    is_labelled = is_labelled & (values != self.unlabelled_value)
                yield values, is_labelled

    def format_labels(self, values: NDArray[Any]) -> list[str]:
        """Return the label of each of the distinct `values`, or raise if they are too many."""
        if not self.is_rgb:
            check_class_count(len(values))
            return [str(clean_label(value)) for value in values.tolist()]
        if len(values) > MAX_CLASSES:
            raise InputError(
                f"{self.channels[0].name} holds over {MAX_CLASSES} colours, but each colour is a "
                "class; save it without smoothing or JPEG compression, or as one band of class "
                "codes"
            )
        return [f"#{value:06x}" for value in values.tolist()]

    def scan_labels(self) -> list[str]:
        """Return the distinct labels of the whole raster, or none if they exceed `MAX_CLASSES`."""
        distinct_values: set[float] = set()
        windows = list(split_window(self.grid.window, *self.channels[0].read_shape))
        for values, is_labelled in self.read_windows(windows):
            distinct_values.update(np.unique(values[is_labelled]).tolist())
            if len(distinct_values) > MAX_CLASSES:
                return []
        return self.format_labels(np.array(sorted(distinct_values)))


@dataclass(frozen=True)
class _RasterWindow:
    """A `LabelWindow` whose groups are the connected patches of one class.

    Every pixel has an id, from its position and its label. A patch has the id of its first pixel.
    """

    window: Window
    raster: _LabelRaster

    @property
    def max_pixel_count(self) -> int:
        return int(self.window.height * self.window.width)

    def rasterize(self) -> LabelledPixels:
        grid = self.raster.grid
        extended = extend_window(self.window).intersection(grid.window)
        [(values, is_labelled)] = self.raster.read_windows([extended])
        distinct_values = np.unique(values[is_labelled])
        texts = self.raster.format_labels(distinct_values)
        labels = np.where(is_labelled, np.searchsorted(distinct_values, values), -1)

        rows, columns = (np.arange(*limits) for limits in extended.toranges())
        id_offsets = [hash_group_id(f"{grid.transform[:6]} {text}".encode()) for text in texts]
        pixel_ids = rows[:, None] * grid.width + columns + np.array([*id_offsets, 0])[labels]
        groups = _assign_patch_ids(labels, pixel_ids)
        indices = np.nonzero(is_labelled[get_relative_slices(self.window, extended)])
        return LabelledPixels(
            rows[indices[0]],
            columns[indices[1]],
            labels[indices],
            groups[indices],
            texts,
            _link_edge_runs(labels, groups, pixel_ids),
        )


def _assign_patch_ids(labels: Integers, pixel_ids: Integers) -> Integers:
    """Give each pixel with a label the entry in `pixel_ids` of its patch's first pixel."""
    groups = np.zeros_like(pixel_ids)
    for label, bounds in enumerate(ndimage.find_objects(labels + 1)):
        has_label = labels[bounds] == label
        patches = ndimage.label(has_label, _EIGHT_CONNECTIVITY)[0][has_label]
        first_indices = np.flatnonzero(np.diff(np.maximum.accumulate(patches), prepend=0))
        groups[bounds][has_label] = pixel_ids[bounds][has_label][first_indices][patches - 1]
    return groups


def _link_edge_runs(labels: Integers, groups: Integers, pixel_ids: Integers) -> Integers:
    """Link each patch to the first pixel of its runs on the edges, which adjacent windows share."""
    links = []
    for edge in (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]):
        is_run_start = (np.diff(labels[edge], prepend=-1) != 0) & (labels[edge] >= 0)
        links.append(np.column_stack([groups[edge][is_run_start], pixel_ids[edge][is_run_start]]))
    return np.concatenate(links)
