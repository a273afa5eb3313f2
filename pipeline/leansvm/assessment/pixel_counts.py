"""One pass over a map, which counts each class's pixels and area, and any reference labels."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.windows import Window

from leansvm.arrays import Floats, Mask
from leansvm.concurrency import call_with_retries
from leansvm.errors import InputError
from leansvm.execution.executor import Executor
from leansvm.maps.metadata import read_classes
from leansvm.model.samples import check_class_count
from leansvm.model.schema import Class
from leansvm.raster.bands import read_single_band
from leansvm.raster.reading.reader import open_scene, probe_scene
from leansvm.raster.scene import Scene, build_band_scene
from leansvm.raster.windows import split_window
from leansvm.sampling.labels import LabelledPixels, LabelWindow
from leansvm.sampling.pixels import get_label_window_shape
from leansvm.storage.files import ResolvedFile

logger = logging.getLogger(__name__)

_WINDOWS_PER_TASK = 16  # enough to hide a server's latency, and the scheduler's overhead


class MapWindow(NamedTuple):
    """A `window` of a map, the area of a pixel in each of its rows, and any `labels` in it."""

    window: Window
    row_areas: Floats
    labels: LabelWindow | None = None


class ClassMap(NamedTuple):
    """A map as a `scene`, the classes that its metadata declares, and a pixel's area in each row.

    `row_areas` are in square metres if `has_metric_areas`, and otherwise 1.
    """

    scene: Scene
    declared_classes: list[Class]
    row_areas: Floats
    has_metric_areas: bool

    @classmethod
    def from_file(cls, file: ResolvedFile) -> ClassMap:
        """Read the header of the map in `file`."""
        band = call_with_retries(read_single_band, file, "a map")
        if band.description in ("confidence", "novelty"):
            raise InputError(f"{file} is a map's {band.description}; give the map of classes")
        scene, classes = build_band_scene(band), call_with_retries(read_classes, band.raster.file)
        row_areas = scene.grid.compute_row_areas()
        if row_areas is None or not np.isfinite(row_areas).all():
            logger.info("The pixels of %s have no known area; counting pixels instead", file)
            return ClassMap(scene, classes, np.ones(scene.grid.height), has_metric_areas=False)
        return ClassMap(scene, classes, row_areas, has_metric_areas=True)

    def list_classes(self, pixel_counts: Counter[int]) -> list[Class]:
        """Return the classes that are declared or that occur in `pixel_counts`, by code."""
        declared = {class_.code: class_ for class_ in self.declared_classes}
        codes = sorted({*pixel_counts, *declared})
        return [declared.get(code, Class(code, str(code))) for code in codes]

    def process_windows[Result](
        self,
        stage: str,
        function: Callable[[Scene, Sequence[MapWindow]], Result],
        executor: Executor,
        *,
        label_windows: Sequence[LabelWindow] = (),
    ) -> list[Result]:
        """Call `function` on batches of the map's windows, as the tasks of `stage` on `executor`.

        Each window carries its entry of `label_windows`, if any. The results are in map order.
        """
        (height, width), grid = get_label_window_shape(self.scene), self.scene.grid

        def get_key(window: Window) -> tuple[int, int]:
            return window.row_off // height, window.col_off // width

        labels = {get_key(label_window.window): label_window for label_window in label_windows}
        windows = (
            MapWindow(window, self.row_areas[window.toslices()[0]], labels.get(get_key(window)))
            for window in split_window(grid.window, height, width)
        )
        task_count = ceil(ceil(grid.height / height) * ceil(grid.width / width) / _WINDOWS_PER_TASK)
        task, batches = (
            partial(function, self.scene),
            batched(windows, _WINDOWS_PER_TASK, strict=False),
        )
        results = dict(
            executor.stream(stage, task, batches, task_count, io_bound=self.scene.is_remote)
        )
        return [results[index] for index in range(task_count)]


@dataclass
class PixelCounts:
    """The counts of a map, or of part of one.

    Attributes
    ----------
    pixels, areas : by code, the number of pixels and their area.
    pairs : the number of reference pixels by (reference label, mapped code).
    nodata_count : the reference pixels that are left out because the map has no class there.
    conflict_count : those that are left out because overlapping labels disagree.
    """

    pixels: Counter[int] = field(default_factory=Counter)
    areas: dict[int, float] = field(default_factory=dict)
    pairs: Counter[tuple[str, int]] = field(default_factory=Counter)
    nodata_count: int = 0
    conflict_count: int = 0

    def add(self, other: PixelCounts) -> None:
        """Add the counts of `other`, or raise `InputError` if the classes become too many."""
        self.pixels += other.pixels
        for code, area in other.areas.items():
            self.areas[code] = self.areas.get(code, 0.0) + area
        self.pairs += other.pairs
        self.nodata_count += other.nodata_count
        self.conflict_count += other.conflict_count
        check_class_count(len(self.pixels))


def count_pixels(
    class_map: ClassMap, label_windows: Sequence[LabelWindow], executor: Executor
) -> PixelCounts:
    """Count the pixels of `class_map`, and compare those in `label_windows`, on `executor`."""
    executor.check_access(probe_scene, class_map.scene)
    total = PixelCounts()
    # The order of the sum is fixed, so that the areas are rounded alike on any cluster.
    for counts in class_map.process_windows(
        "Counting pixels", _count_windows, executor, label_windows=label_windows
    ):
        total.add(counts)
    return total


def read_windows(
    scene: Scene, windows: Sequence[MapWindow]
) -> Iterator[tuple[MapWindow, NDArray[Any], Mask]]:
    """Yield each of `windows` of the map `scene`, with its codes and which of them are valid."""
    with open_scene(scene) as reader:
        reader.prefetch(map_window.window for map_window in windows)
        for map_window in windows:
            pixels = reader.read(map_window.window)
            yield map_window, pixels.values[0], pixels.get_valid_mask()


def _count_windows(scene: Scene, windows: Sequence[MapWindow]) -> PixelCounts:
    """Count the pixels and reference labels in `windows`. This is a worker's task."""
    total = PixelCounts()
    for (window, row_areas, labels), codes, valid in read_windows(scene, windows):
        distinct_codes = np.unique(codes[valid])
        if distinct_codes.dtype.kind == "f" and (distinct_codes % 1).any():
            raise InputError(f"{scene.name} holds fractions, so it is not a map of classes")
        check_class_count(len(distinct_codes))
        counts = PixelCounts()
        for code in distinct_codes:
            row_counts = np.count_nonzero((codes == code) & valid, axis=1)
            counts.pixels[int(code)] = int(row_counts.sum())
            counts.areas[int(code)] = row_counts @ row_areas
        total.add(counts)
        if labels:
            total.add(_count_reference(labels.rasterize(), window, codes, valid))
    return total


def _count_reference(
    labelled: LabelledPixels, window: Window, codes: NDArray[Any], valid: Mask
) -> PixelCounts:
    """Count the pixels of `labelled` by their label and their entry in the `codes` of `window`."""
    indices = labelled.rows - window.row_off, labelled.columns - window.col_off
    is_mapped = valid[indices]
    distinct_codes, code_indices = np.unique(codes[indices][is_mapped], return_inverse=True)
    counts = np.zeros((len(labelled.texts), len(distinct_codes)), np.int64)
    np.add.at(counts, (labelled.labels[is_mapped], code_indices), 1)
    pairs = {
        (labelled.texts[row], int(distinct_codes[column])): int(counts[row, column])
        for row, column in np.argwhere(counts)
    }
    return PixelCounts(
        pairs=Counter(pairs),
        nodata_count=int(np.count_nonzero(~is_mapped)),
        conflict_count=labelled.conflict_count,
    )
