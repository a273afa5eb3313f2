"""The tasks that compute a map's tiles from those of an earlier stage, without reading the scene.

In each, `codes` has every class's value in the map, then nodata. `list_dependencies` returns the
keys of the `blobs` that the task takes.
"""

from dataclasses import dataclass

from rasterio.windows import Window

from leansvm.arrays import Integers
from leansvm.maps.cog import Blobs, Pyramid, Target
from leansvm.output.checkpoints import ChunkResult
from leansvm.raster.windows import get_relative_slices, pad_window, split_window
lazy from leansvm.kernels.filters import (
    apply_majority_filter,
    merge_patches,
    select_class_percentages,
)


@dataclass(frozen=True)
class MajorityTask:
    """Gives each pixel of `source` the most frequent class in the `size` × `size` around it."""

    size: int
    codes: Integers
    source: Pyramid
    target: Target

    def list_dependencies(self, window: Window) -> list[str]:
        """Return the keys of the tiles within the filter's radius of `window`."""
        return self.source.list_keys(0, pad_window(window, self.size // 2))

    def __call__(self, window: Window, blobs: Blobs) -> ChunkResult:
        """Return the filtered tiles of `window`, from `blobs`."""
        padded = self.source.decode(blobs, pad_window(window, self.size // 2))[..., 0]
        filtered = apply_majority_filter(padded, self.codes[:-1], self.codes[-1], self.size)
        return ChunkResult(self.target.encode(filtered[..., None], window))


@dataclass(frozen=True)
class PatchMergeTask:
    """Merges each patch of `source` with fewer than `min_size` pixels into a neighbour.

    A patch that touches the boundary between two windows is kept, since its size is unknown.
    """

    min_size: int
    codes: Integers
    source: Pyramid
    target: Target

    def list_dependencies(self, window: Window) -> list[str]:
        """Return the keys of the tiles of `window`."""
        return self.source.list_keys(0, window)

    def __call__(self, window: Window, blobs: Blobs) -> ChunkResult:
        """Return the tiles of `window` without small patches, from `blobs`."""
        # A patch does end at the map's edge, so a line of nodata is added there.
        rows, columns = window.toranges()
        top, bottom = _pad_at_map_edges(rows, self.source.height)
        left, right = _pad_at_map_edges(columns, self.source.width)
        padded = Window(left, top, right - left, bottom - top)
        codes = self.source.decode(blobs, padded)
        merge_patches(codes[..., 0], self.codes[-1], self.min_size)
        return ChunkResult(self.target.encode(codes[get_relative_slices(window, padded)], window))


@dataclass(frozen=True)
class ConfidenceTask:
    """Selects from `probabilities` that of each pixel's class in the filtered `classes`."""

    codes: Integers
    classes: Pyramid
    probabilities: Pyramid
    target: Target

    def list_dependencies(self, window: Window) -> list[str]:
        """Return the keys of both layers' tiles in `window`."""
        return self.classes.list_keys(0, window) + self.probabilities.list_keys(0, window)

    def __call__(self, window: Window, blobs: Blobs) -> ChunkResult:
        """Return the confidence tiles of `window`, from `blobs`."""
        confidence = self.target.pyramid.allocate(window)
        class_count, tile_size = self.probabilities.band_count, self.classes.tile_size
        for tile in split_window(window, tile_size, tile_size):
            codes = self.classes.decode(blobs, tile)
            percentages = self.probabilities.decode(blobs, tile).reshape(-1, class_count)
            selected = select_class_percentages(codes.ravel(), self.codes, percentages)
            confidence[get_relative_slices(tile, window)] = selected.reshape(codes.shape)
        return ChunkResult(self.target.encode(confidence, window))


def _pad_at_map_edges(limits: tuple[int, int], map_length: int) -> tuple[int, int]:
    """Extend `limits` by one pixel at each end that is 0 or `map_length`."""
    start, stop = limits
    return -1 if start == 0 else start, map_length + 1 if stop == map_length else stop
