"""The tasks that read a training scene, each of its blocks at most once.

They sample the labelled pixels, and also the background: pixels from all over the scene, labelled
or not, from which a model learns the distribution of its input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from leansvm.arrays import Floats, Integers, Mask
from leansvm.concurrency import order_quasirandomly
from leansvm.model.predictor import Counts
from leansvm.raster.reading.reader import Pixels, SceneReader, open_scene
from leansvm.raster.scene import Scene
from leansvm.raster.windows import split_window
from leansvm.sampling.labels import LabelledPixels, LabelWindow
from leansvm.sampling.reservoir import Quota, SampleBatch, SampledRows, count_labels

_MAX_WINDOW_PIXELS = 1 << 19  # rasterizing and sampling take about 200 bytes for each pixel
_MAX_WINDOW_BYTES = 64 << 20  # of the scene's values, if every pixel is labelled
_MAX_BLOCK_PIXELS = 1 << 22  # a block up to this size is not split, which would read it twice
_MAX_WINDOWS_PER_TASK = 32  # enough to hide a server's latency, while progress still shows

_BACKGROUND_PIXELS = 6_000  # enough to estimate the rarest 5% of a scene
_MAX_BLOCKS_PER_ROUND = 25  # more would add little to the spatial coverage
_MIN_BLOCKS_PER_ROUND = 8  # whatever their size; fewer could miss a whole kind of land cover
_MAX_BYTES_PER_ROUND = 100 << 20  # a block of many dates is large
_MAX_ROUNDS = 20  # ends the search in a scene that is nearly all nodata


class SamplingRequest(NamedTuple):
    """One task's work in the scene at `scene_index`.

    It samples the labelled pixels of `windows`, and up to `pixels_per_block` pixels from each of
    `background_blocks`.
    """

    scene_index: int
    windows: list[tuple[LabelWindow, Quota]]
    background_blocks: list[Window]
    pixels_per_block: int


@dataclass
class SampledPixels:
    """The result of a `SamplingRequest`.

    Attributes
    ----------
    batches : one for each window.
    background_rows : by block, its sampled pixels in real units.
    counts : the reader's counts of all the pixels that were read.
    incomplete_count : the labelled pixels that are invalid but have some features.
    """

    scene_index: int
    batches: list[SampleBatch] = field(default_factory=list)
    background_rows: dict[Window, Floats] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    incomplete_count: int = 0


class BackgroundSample:
    """Requests scattered blocks of `scene` in rounds, until they have given enough valid pixels."""

    def __init__(self, scene: Scene) -> None:
        height, width = _get_block_shape(scene)
        blocks = order_quasirandomly(list(split_window(scene.grid.window, height, width)))
        blocks_in_budget = _MAX_BYTES_PER_ROUND // (height * width * scene.pixel_bytes)
        self._round_size = min(
            len(blocks), _MAX_BLOCKS_PER_ROUND, max(_MIN_BLOCKS_PER_ROUND, blocks_in_budget)
        )
        self._blocks = blocks[: _MAX_ROUNDS * self._round_size]
        self._feature_count = len(scene.features)
        self.pixels_per_block = _BACKGROUND_PIXELS // self._round_size
        self.rows_by_block: dict[Window, Floats] = {}

    def list_next_blocks(self) -> list[Window]:
        """Return the next round's blocks: none once half of the intended pixels are sampled."""
        if 2 * sum(map(len, self.rows_by_block.values())) >= _BACKGROUND_PIXELS:
            return []
        return self._blocks[len(self.rows_by_block) :][: self._round_size]

    def concatenate_rows(self) -> Floats:
        """Return (pixels, features) in an order that is independent of the tasks'."""
        rows = [self.rows_by_block[block] for block in self._blocks[: len(self.rows_by_block)]]
        return np.concatenate([np.empty((0, self._feature_count)), *rows])


def get_label_window_shape(scene: Scene) -> tuple[int, int]:
    """Return the shape of the windows in which labels are rasterized: whole blocks of `scene`."""
    height, width = _get_block_shape(scene)
    block_count = max(1, _get_max_window_pixels(scene) // (height * width))
    blocks_per_row = 1 if scene.is_striped else ceil(block_count**0.5)
    return height * (block_count // blocks_per_row), width * blocks_per_row


def partition_windows(
    windows: Sequence[LabelWindow], scene: Scene, thread_count: int
) -> Iterator[list[int]]:
    """Yield each task's indices in `windows`: several where the labels of `scene` are sparse.

    There is a task for each of `thread_count` threads, if there are that many windows.
    """
    max_window_count = min(_MAX_WINDOWS_PER_TASK, -(-len(windows) // thread_count))
    max_pixel_count = _get_max_window_pixels(scene)
    indices, pixel_count = list[int](), 0
    for index, window in enumerate(windows):
        is_too_large = pixel_count + window.max_pixel_count > max_pixel_count
        if indices and (len(indices) == max_window_count or is_too_large):
            yield indices
            indices, pixel_count = [], 0
        indices.append(index)
        pixel_count += window.max_pixel_count
    if indices:
        yield indices


def sample_pixels(scenes: Sequence[Scene], request: SamplingRequest) -> SampledPixels:
    """Read and sample what `request` asks of its entry in `scenes`. This is a worker's task."""
    scene, result = scenes[request.scene_index], SampledPixels(request.scene_index)
    labelled_by_window = [window.rasterize() for window, _ in request.windows]
    reads_by_window = [
        list(_plan_reads(labelled, scene, request.background_blocks))
        for labelled in labelled_by_window
    ]
    labelled_windows = [window for reads in reads_by_window for window, _ in reads]
    other_blocks = [block for block in request.background_blocks if block not in labelled_windows]
    with open_scene(scene) as reader:
        reader.prefetch([*labelled_windows, *other_blocks])
        for labelled, reads, (_, quota) in zip(
            labelled_by_window, reads_by_window, request.windows, strict=True
        ):
            raw_rows = np.empty((len(labelled.rows), len(scene.features)), scene.dtype)
            valid = np.empty(len(labelled.rows), bool)
            for window, indices in reads:
                pixels = _read_window(reader, scene, window, request, result)
                rows = labelled.rows[indices] - window.row_off
                columns = labelled.columns[indices] - window.col_off
                raw_rows[indices] = pixels.values[:, rows, columns].T
                valid[indices] = pixels.get_valid_mask()[rows, columns]
                if pixels.incomplete is not None:
                    result.incomplete_count += int(pixels.incomplete[rows, columns].sum())
            result.batches.append(
                _build_batch(labelled, raw_rows, valid, quota, scene, request.scene_index)
            )
        for block in other_blocks:
            _read_window(reader, scene, block, request, result)
    return result


def _get_block_shape(scene: Scene) -> tuple[int, int]:
    height, width = scene.read_shape
    return min(height, max(1, _MAX_BLOCK_PIXELS // width)), width


def _get_max_window_pixels(scene: Scene) -> int:
    return min(_MAX_WINDOW_PIXELS, _MAX_WINDOW_BYTES // scene.pixel_bytes)


def _plan_reads(
    labelled: LabelledPixels, scene: Scene, background_blocks: Sequence[Window]
) -> Iterator[tuple[Window, Integers]]:
    """Yield a window for each block with labels, and the indices of its pixels in `labelled`.

    The window is the labels' bounding box, or the whole block if it is in `background_blocks`.
    """
    if not len(labelled.rows):
        return
    height, width = _get_block_shape(scene)
    block_ids = labelled.rows // height * scene.grid.width + labelled.columns // width
    order = np.argsort(block_ids, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(block_ids[order])) + 1):
        rows, columns = labelled.rows[indices], labelled.columns[indices]
        top, left = int(rows.min()), int(columns.min())
        block = Window(left - left % width, top - top % height, width, height)
        block = block.intersection(scene.grid.window)
        bounds = Window.from_slices((top, int(rows.max()) + 1), (left, int(columns.max()) + 1))
        yield block if block in background_blocks else bounds, indices


def _read_window(
    reader: SceneReader,
    scene: Scene,
    window: Window,
    request: SamplingRequest,
    result: SampledPixels,
) -> Pixels:
    """Read `window`, and add its counts and any background sample to `result`."""
    pixels = reader.read(window)
    result.counts += pixels.counts
    if window in request.background_blocks:
        rng = np.random.default_rng([window.row_off, window.col_off])
        valid_indices = np.flatnonzero(pixels.get_valid_mask())
        sample_size = min(len(valid_indices), request.pixels_per_block)
        raw_rows = pixels.rows[rng.choice(valid_indices, sample_size, replace=False)]
        result.background_rows[window] = _to_real_units(raw_rows, scene)
    return pixels


def _build_batch(
    labelled: LabelledPixels,
    raw_rows: Floats,
    valid: Mask,
    quota: Quota,
    scene: Scene,
    scene_index: int,
) -> SampleBatch:
    """Sample those pixels of `labelled` that are `valid`, whose features are `raw_rows`."""
    valid_indices = np.flatnonzero(valid)
    selected, priorities = quota.select_rows(labelled.labels[valid_indices])
    indices = valid_indices[selected]
    positions = np.column_stack(
        [np.full(len(indices), scene_index), labelled.rows[indices], labelled.columns[indices]]
    )
    rows = _to_real_units(raw_rows[indices], scene)
    return SampleBatch(
        SampledRows(
            rows, labelled.labels[indices], labelled.groups[indices], positions, priorities
        ),
        labelled.texts,
        count_labels(labelled.texts, labelled.labels[valid]),
        count_labels(labelled.texts, labelled.labels[~valid]),
        labelled.conflict_count,
        labelled.links,
    )


def _to_real_units(raw_rows: Floats, scene: Scene) -> Floats:
    scale, offset = scene.units
    rows = raw_rows * scale
    rows += offset
    return rows
