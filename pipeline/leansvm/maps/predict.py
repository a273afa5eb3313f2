"""Prediction of a map's layers: one task for each chunk, and one for each chunk's boundary.

A file is decoded in whole blocks, so reading a margin around each window would decode the scene
several times. Smoothing instead keeps the edges of the pixel blocks that it has read, and each
chunk stores its edges as the halo of the chunks around it.

The tasks are immutable, since threads share them.
"""

import io
import logging
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from rasterio.windows import Window

from leansvm.arrays import BYTE_NODATA, Floats, Integers, Mask
from leansvm.concurrency import order_quasirandomly, prefetch_at_startup
from leansvm.maps.cog import Blobs, Pyramid, Target
from leansvm.model.predictor import Counts, Predictor
from leansvm.output.checkpoints import ChunkResult
from leansvm.raster.grid import Grid
from leansvm.raster.reading.reader import open_scene
from leansvm.raster.scene import Scene
from leansvm.raster.windows import get_relative_slices, intersect_windows, pad_window, split_window
lazy from leansvm.kernels.filters import smooth_probabilities, standardize_features, to_percentages

logger = logging.getLogger(__name__)

_MAX_BATCH_VALUES = 1 << 20  # features and probabilities: 4 MB, which the CPU cache holds
_DRIFT_SAMPLE_RANGE = (4_000, 40_000)  # pixels: the limits of a sample of 1% of the scene
_BLOCK_ROWS_PER_RADIUS = 16  # smoothing predicts each block's margin again, so blocks are tall
_MAX_STACKED_BYTES = 64 << 20  # of the reads that are joined into one such block
_MAX_PREFETCHED_BLOCK_BYTES = 8 << 20  # prefetching holds many blocks at once

# The halo strips around a chunk's boundary: their chunk's row and column offset, and their side.
_BOUNDARY_STRIPS = [
    *((0, 0, side) for side in ("top", "bottom", "left", "right")),
    *((-1, column_offset, "bottom") for column_offset in (-1, 0, 1)),
    *((1, column_offset, "top") for column_offset in (-1, 0, 1)),
    (0, -1, "right"),
    (0, 1, "left"),
]

type Layers = Mapping[str, NDArray[Any]]
"""Each layer's values in a chunk, as (height, width, bands), by the layer's name."""

type _Prediction = tuple[Integers, Floats | None, Floats | None]  # codes, confidence, probabilities


class Chunking(NamedTuple):
    """The side of the output's tiles, and the shape of a chunk, which holds whole tiles."""

    tile_size: int
    height: int
    width: int

    def list_windows(self, grid: Grid) -> list[Window]:
        """Return the chunks of `grid`: evenly spread for the drift check, and the smallest last."""
        chunks = order_quasirandomly(list(split_window(grid.window, self.height, self.width)))
        return sorted(chunks, key=lambda chunk: chunk.height * chunk.width, reverse=True)


class Smoothing(NamedTuple):
    """The parameters of the bilateral filter on the probabilities.

    `factors` convert differences of raw values to standard deviations. `allows_missing` is whether
    a valid pixel may contain NaN.
    """

    radius: int
    factors: NDArray[np.float32]
    allows_missing: bool


class PixelBlock(NamedTuple):
    """The raw `values` of a `window`, as (features, height, width), and its `invalid` pixels."""

    window: Window
    values: NDArray[Any]
    invalid: Mask

    @classmethod
    def from_blocks(cls, blocks: Sequence[PixelBlock], window: Window) -> Self:
        """Copy `window` out of `blocks`. A pixel that none of them covers is invalid."""
        template, shape = blocks[0].values, (window.height, window.width)
        values = np.zeros((len(template), *shape), template.dtype)
        result = cls(window, values, np.ones(shape, bool))
        for block in blocks:
            result.copy_overlap(block)
        return result

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialise `data`, a result of `to_bytes`."""
        stream = io.BytesIO(data)
        return cls(Window(*np.load(stream).tolist()), np.load(stream), np.load(stream))

    @property
    def rows(self) -> NDArray[Any]:
        """The values as (pixels, features)."""
        return self.values.reshape(len(self.values), -1).T

    def copy_overlap(self, source: PixelBlock) -> None:
        """Overwrite the pixels that `source` also covers with its values."""
        if overlap := intersect_windows(self.window, source.window):
            slices = get_relative_slices(overlap, self.window)
            source_slices = get_relative_slices(overlap, source.window)
            self.values[:, *slices] = source.values[:, *source_slices]
            self.invalid[slices] = source.invalid[source_slices]

    def to_bytes(self) -> bytes:
        """Serialise the block, for a checkpoint."""
        stream = io.BytesIO()
        for array in (np.array(self.window.flatten()), self.values, self.invalid):
            np.save(stream, array)
        return stream.getvalue()


@dataclass(frozen=True)
class LayerPredictor:
    """Converts pixel blocks to the values of a map's layers.

    `codes` has each class's value in the map, then nodata.
    """

    predictor: Predictor
    codes: Integers
    smoothing: Smoothing | None = None

    @property
    def radius(self) -> int:
        """The distance in pixels within which a pixel's neighbours affect its result."""
        return self.smoothing.radius if self.smoothing else 0

    def predict_window(
        self, window: Window, blocks: Sequence[PixelBlock], layers: Layers, chunk: Window
    ) -> list[PixelBlock]:
        """Fill `window` in the `layers` of `chunk`, from `blocks` that cover it and `radius` more.

        Return the pixels of `window`, in batches, with every one that got no class marked invalid.
        """
        predicted_blocks = []
        for batch in self._split_batches(window, len(blocks[0].values), layers):
            padded = pad_window(batch, self.radius)
            needs_copy = blocks[0].window != padded
            source = PixelBlock.from_blocks(blocks, padded) if needs_copy else blocks[0]
            interior = get_relative_slices(batch, padded)
            destination = get_relative_slices(batch, chunk)
            results = {
                name: values.reshape(padded.height, padded.width, -1)[interior]
                for name, values in self._compute_layers(source, layers).items()
            }
            invalid = source.invalid[interior] | (results["class"][..., 0] == self.codes[-1])
            for name, values in results.items():
                layers[name][destination] = values
            if invalid.any():
                for name, layer in layers.items():
                    nodata = self.codes[-1] if name == "class" else BYTE_NODATA
                    np.copyto(layer[destination], nodata, where=invalid[..., None])
            predicted_blocks.append(PixelBlock(batch, source.values[:, *interior], invalid))
        return predicted_blocks

    def _split_batches(
        self, window: Window, feature_count: int, layer_names: Collection[str]
    ) -> Iterator[Window]:
        """Split `window` evenly, so that each batch's probabilities fit the CPU cache."""
        if not (self.smoothing or "probabilities" in layer_names):
            yield window
            return
        max_pixels = _MAX_BATCH_VALUES // (feature_count + len(self.codes))
        height = min(window.height, max(isqrt(max_pixels), max_pixels // window.width))
        for top, bottom in _split_evenly(window.row_off, window.height, height):
            for left, right in _split_evenly(window.col_off, window.width, max_pixels // height):
                yield Window(left, top, right - left, bottom - top)

    def _compute_layers(self, block: PixelBlock, layer_names: Collection[str]) -> Layers:
        """Return `layer_names` in pixel order, or only the codes if `block` has no valid pixel."""
        if block.invalid.all():
            return {"class": np.full(block.invalid.size, self.codes[-1])}
        if self.smoothing:
            prediction = self._predict_smoothed(block, layer_names, self.smoothing)
        else:
            prediction = self._predict_unsmoothed(block, layer_names)
        codes, confidence, probabilities = prediction
        layers = {"class": codes}
        for name, fractions in (("confidence", confidence), ("probabilities", probabilities)):
            if name in layer_names and fractions is not None:
                layers[name] = to_percentages(np.atleast_2d(fractions))
        if "novelty" in layer_names:
            layers["novelty"] = self.predictor.compute_novelty(block.rows)
        return layers

    def _predict_unsmoothed(self, block: PixelBlock, layer_names: Collection[str]) -> _Prediction:
        """Predict each pixel alone, in one pass of the kernel."""
        pixel_count, confidence, probabilities = block.invalid.size, None, None
        if "confidence" in layer_names:
            confidence = np.empty(pixel_count, np.float32)
        if "probabilities" in layer_names:
            probabilities = np.empty((len(self.codes) - 1, pixel_count), np.float32)
        codes = self.predictor.compute_codes(
            block.rows, confidence=confidence, probabilities=probabilities
        )
        return codes, confidence, probabilities

    def _predict_smoothed(
        self, block: PixelBlock, layer_names: Collection[str], smoothing: Smoothing
    ) -> _Prediction:
        """Predict each pixel from the weighted mean of its neighbours' probabilities."""
        features = standardize_features(block.values, smoothing.factors)
        probabilities = self.predictor.compute_probabilities(block.rows)
        probabilities = probabilities.reshape(-1, *block.invalid.shape)
        invalid = block.invalid | np.isnan(probabilities[0])
        if invalid.any():
            np.copyto(probabilities, 0, where=invalid)
        class_indices, averages = smooth_probabilities(
            probabilities,
            features,
            smoothing.radius,
            has_missing=smoothing.allows_missing,
            keep_all="probabilities" in layer_names,
        )
        class_indices[invalid] = len(probabilities)
        averages = averages.reshape(len(averages), -1)
        return self.codes.take(class_indices), averages[0], averages[1:]


@dataclass(frozen=True)
class PredictionTask:
    """Reads one chunk of `scene`, with no margin, and encodes the layers in `targets`.

    Smoothing is therefore wrong along the chunk's boundary. With `store_halos`, the pixels there
    are stored for `BoundaryTask`.
    """

    scene: Scene
    layer_predictor: LayerPredictor
    targets: Mapping[str, Target]
    store_halos: bool

    def __call__(self, chunk: Window) -> ChunkResult:
        """Return the tiles, halo strips and counts of `chunk`."""
        layers = {name: target.pyramid.allocate(chunk) for name, target in self.targets.items()}
        radius, read_counts = self.layer_predictor.radius, list[Counts]()
        halo = _HaloCollector(_get_edges(chunk, 2 * radius) if self.store_halos else {})
        reading = self._read_blocks(chunk, read_counts)
        blocks = prefetch_at_startup(reading) if self._can_prefetch else reading
        missing_count, drift_samples = 0, []
        for window, sources in _iterate_ready_windows(map(halo.collect, blocks), chunk, radius):
            for block in self.layer_predictor.predict_window(window, sources, layers, chunk):
                missing_count += int(np.count_nonzero(block.invalid))
                drift_samples.append(self._sample_lattice(block))
        drift_rows = np.concatenate(drift_samples, axis=1).T
        drift_counts = self.layer_predictor.predictor.count_out_of_distribution(drift_rows)
        # The kernel may reject pixels that the reader counted as valid.
        counts = structs.replace(sum(read_counts, drift_counts), missing=missing_count)
        logger.debug("Predicted %s: %d pixels have no class", chunk, missing_count)
        blobs = _encode_layers(layers, self.targets, chunk)
        for side, strip in halo.strips.items():
            blobs[_format_halo_key(chunk.row_off, chunk.col_off, side)] = strip.to_bytes()
        return ChunkResult(blobs, counts)

    @property
    def _bytes_per_read(self) -> int:
        return prod(self.scene.read_shape) * get_feature_bytes(self.scene)

    @property
    def _reads_per_block(self) -> int:
        """The number of vertically adjacent reads that are predicted together."""
        read_height = self.scene.read_shape[0]
        preferred_count = _BLOCK_ROWS_PER_RADIUS * self.layer_predictor.radius // read_height
        return max(1, min(preferred_count, _MAX_STACKED_BYTES // self._bytes_per_read))

    @property
    def _can_prefetch(self) -> bool:
        """Whether to read while the kernels load. A composite needs a kernel in order to read."""
        block_bytes = self._reads_per_block * self._bytes_per_read
        return not self.scene.series and block_bytes <= _MAX_PREFETCHED_BLOCK_BYTES

    def _read_blocks(self, chunk: Window, counts: list[Counts]) -> Generator[PixelBlock]:
        """Yield the blocks of `chunk` row by row, and append each read's counts to `counts`."""
        height, width = self.scene.read_shape
        block_windows = list(split_window(chunk, self._reads_per_block * height, width))
        stacks = [list(split_window(window, height, width)) for window in block_windows]
        with open_scene(self.scene) as reader:
            reader.prefetch(window for stack in stacks for window in stack)
            for block_window, stack in zip(block_windows, stacks, strict=True):
                blocks = []
                for window in stack:
                    pixels = reader.read(window)
                    counts.append(pixels.counts)
                    blocks.append(PixelBlock(window, pixels.values, pixels.invalid))
                yield PixelBlock.from_blocks(blocks, block_window) if len(stack) > 1 else blocks[0]

    def _sample_lattice(self, block: PixelBlock) -> NDArray[Any]:
        """Return the valid pixels of `block` on a lattice that is independent of the chunking."""
        pixel_count, window = self.scene.grid.height * self.scene.grid.width, block.window
        sample_size = np.clip(pixel_count / 100, *_DRIFT_SAMPLE_RANGE)
        step = max(1, int((pixel_count / sample_size) ** 0.5))
        lattice = np.s_[-window.row_off % step :: step, -window.col_off % step :: step]
        return block.values[:, *lattice][:, ~block.invalid[lattice]]


@dataclass(frozen=True)
class BoundaryTask:
    """Smooths the boundary of one chunk of `intermediates` again, with its halo, into `targets`."""

    layer_predictor: LayerPredictor
    chunking: Chunking
    intermediates: Mapping[str, Pyramid]
    targets: Mapping[str, Target]

    def list_dependencies(self, chunk: Window) -> list[str]:
        """Return the keys of the intermediate tiles and halo strips that `chunk` needs."""
        tile_keys = [
            key
            for intermediate in self.intermediates.values()
            for key in intermediate.list_keys(0, chunk)
        ]
        return tile_keys + self._list_halo_keys(chunk)

    def __call__(self, chunk: Window, blobs: Blobs) -> ChunkResult:
        """Return the corrected tiles of `chunk`, from the `blobs` of its dependencies."""
        layers = {
            name: intermediate.decode(blobs, chunk)
            for name, intermediate in self.intermediates.items()
        }
        strips = [PixelBlock.from_bytes(blobs[key]) for key in self._list_halo_keys(chunk)]
        for edge in _get_edges(chunk, self.layer_predictor.radius).values():
            self.layer_predictor.predict_window(edge, strips, layers, chunk)
        return ChunkResult(_encode_layers(layers, self.targets, chunk))

    def _list_halo_keys(self, chunk: Window) -> list[str]:
        """Return the keys of those of `_BOUNDARY_STRIPS` that lie inside the map."""
        pyramid, keys = self.intermediates["class"], []
        for row_offset, column_offset, side in _BOUNDARY_STRIPS:
            top = chunk.row_off + row_offset * self.chunking.height
            left = chunk.col_off + column_offset * self.chunking.width
            if 0 <= top < pyramid.height and 0 <= left < pyramid.width:
                keys.append(_format_halo_key(top, left, side))
        return keys


def get_feature_bytes(scene: Scene) -> int:
    """Return the size in memory of the features of one pixel of `scene`."""
    return len(scene.features) * scene.dtype.itemsize


class _HaloCollector:
    """Copies the pixels of `windows`, which are keyed by side, out of a stream of blocks."""

    def __init__(self, windows: Mapping[str, Window]) -> None:
        self._windows = windows
        self.strips: dict[str, PixelBlock] = {}

    def collect(self, block: PixelBlock) -> PixelBlock:
        """Copy what `block` has of each strip, and return `block`."""
        for side, window in self._windows.items():
            if side in self.strips:
                self.strips[side].copy_overlap(block)
            else:
                self.strips[side] = PixelBlock.from_blocks([block], window)
        return block


def _iterate_ready_windows(
    blocks: Iterable[PixelBlock], chunk: Window, radius: int
) -> Iterator[tuple[Window, list[PixelBlock]]]:
    """Yield windows that partition `chunk`, each as soon as its neighbourhood has been read.

    `blocks` cover `chunk` row by row, so the windows lag `radius` pixels above and to the left of
    them. Each comes with blocks that hold every pixel of `chunk` within `radius` of it.
    """
    chunk_rows, chunk_columns = chunk.toranges()
    strips: list[PixelBlock] = []
    for block in blocks:
        (top, bottom), (left, right) = block.window.toranges()
        strips = [strip for strip in strips if strip.window.toranges()[0][1] > top - 2 * radius]
        rows = _shift_back(top, bottom, chunk_rows, radius)
        columns = _shift_back(left, right, chunk_columns, radius)
        if rows and columns:
            yield Window(columns.start, rows.start, len(columns), len(rows)), [block, *strips]
        if radius:
            edges = _get_edges(block.window, 2 * radius)
            strips += [PixelBlock.from_blocks([block], edges[side]) for side in ("bottom", "right")]


def _shift_back(start: int, stop: int, limits: tuple[int, int], distance: int) -> range:
    """Move a range back by `distance`, except for an end that would leave either of `limits`."""
    lower, upper = limits
    return range(max(start - distance, lower), stop if stop == upper else stop - distance)


def _get_edges(window: Window, thickness: int) -> dict[str, Window]:
    """Return the strips of `thickness` pixels along the inside of `window`, by side."""
    left, top, width, height = window.flatten()
    row_count, column_count = min(thickness, height), min(thickness, width)
    return {
        "top": Window(left, top, width, row_count),
        "bottom": Window(left, top + height - row_count, width, row_count),
        "left": Window(left, top, column_count, height),
        "right": Window(left + width - column_count, top, column_count, height),
    }


def _split_evenly(start: int, length: int, max_length: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of the fewest equal ranges of at most `max_length`."""
    range_count = -(-length // max_length)
    for index in range(range_count):
        yield start + length * index // range_count, start + length * (index + 1) // range_count


def _format_halo_key(top: int, left: int, side: str) -> str:
    return f"halo/{top}/{left}/{side}"


def _encode_layers(
    layers: Layers, targets: Mapping[str, Target], chunk: Window
) -> dict[str, bytes]:
    """Return the compressed tiles of every one of `targets`, by key."""
    blobs: dict[str, bytes] = {}
    for name, target in targets.items():
        blobs |= target.encode(layers[name], chunk)
    return blobs
