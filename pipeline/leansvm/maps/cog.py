"""The cloud-optimised GeoTIFF (COG) of one layer of a map.

Tasks compress the tiles of the layer and of its overviews where they compute them, and store them
by key. The file is then a header followed by those tiles, which are never decoded again.
"""

import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import tifffile
from isal import isal_zlib
from numpy.typing import NDArray
from rasterio.windows import Window

from leansvm.maps.metadata import Georeferencing, build_colour_map, render_gdal_metadata
from leansvm.model.schema import Class
from leansvm.output.checkpoints import ChunkResult
from leansvm.raster.windows import get_relative_slices, split_window

logger = logging.getLogger(__name__)

MAX_UNTILED_HEIGHT = 512
"""The most rows that COG validators allow in a level that is exactly as wide as its tiles."""

_FRAME_BYTES = 4  # in GDAL's layout, before a tile (its size) and after it (its end, repeated)
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26  # the range of 32-bit offsets, less room for any header
_TILE_OFFSETS_TAG, _TILE_BYTE_COUNTS_TAG = 324, 325
_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113

# GDAL reports LAYOUT=COG if this precedes the first directory. The last space is room for it to
# write YES, if it ever modifies the file.
_STRUCTURAL_METADATA = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)

type Blobs = Mapping[str, bytes]
"""Compressed tiles and other results of tasks, by key."""


@dataclass(frozen=True)
class Pyramid:
    """The layout of a layer, whose values are arrays of (height, width, bands).

    Level n holds every 2ⁿ-th pixel, so an overview contains only values that the layer does.
    """

    name: str
    height: int
    width: int
    tile_size: int
    dtype: str
    nodata: int
    band_count: int = 1
    is_intermediate: bool = False

    @property
    def level_count(self) -> int:
        """The number of levels, down to the first that fits in one tile."""
        if self.is_intermediate or self.width == 1:  # GDAL distinguishes overviews by their widths
            return 1
        return 1 + ((max(self.height, self.width) - 1) // self.tile_size).bit_length()

    @property
    def pixel_bytes(self) -> int:
        """The size of one pixel in all bands."""
        return self.band_count * np.dtype(self.dtype).itemsize

    def create_intermediate(self, suffix: str) -> Self:
        """Return a version of the layer, named with `suffix`, that only a later stage reads."""
        return replace(self, name=f"{self.name}-{suffix}", is_intermediate=True)

    def get_extent(self, level: int) -> Window:
        """Return the window that covers `level`."""
        return Window(0, 0, -(-self.width >> level), -(-self.height >> level))

    def get_level_tile_size(self, level: int) -> int:
        """Return the side of the tiles of `level`, halved if validators would see strips."""
        extent = self.get_extent(level)
        resembles_strips = extent.width == self.tile_size and extent.height > MAX_UNTILED_HEIGHT
        return self.tile_size // 2 if resembles_strips else self.tile_size

    def count_aligned_levels(self, level: int, height: int, width: int) -> int:
        """Count the levels from `level` on where `height` × `width` windows are whole tiles."""
        extent, level_count = self.get_extent(level), self.level_count - level
        for length, extent_length in ((height, extent.height), (width, extent.width)):
            if length < extent_length:
                power_of_two = length & -length  # the largest that divides it
                level_count = min(level_count, (power_of_two // self.tile_size).bit_length())
        return level_count

    def list_keys(self, level: int, window: Window | None = None) -> list[str]:
        """Return the keys of the tiles of `level`, row by row: all, or those in `window`."""
        size, extent = self.get_level_tile_size(level), self.get_extent(level)
        (top, bottom), (left, right) = (window or extent).toranges()
        rows = range(max(top, 0) // size, -(-min(bottom, extent.height) // size))
        columns = range(max(left, 0) // size, -(-min(right, extent.width) // size))
        prefixes = [f"{self.name}/{level}/{row}/" for row in rows]
        suffixes = [str(column) for column in columns]
        return [prefix + suffix for prefix in prefixes for suffix in suffixes]

    def allocate(self, window: Window) -> NDArray[Any]:
        """Return an uninitialised array for the values of `window`."""
        return np.empty((window.height, window.width, self.band_count), self.dtype)

    def encode(self, values: NDArray[Any], window: Window, level: int) -> dict[str, bytes]:
        """Compress the `values` of a `window` of whole tiles of `level`, and return them by key."""
        size, blobs = self.get_level_tile_size(level), {}
        for key, tile_window in self._iterate_tiles(level, window):
            tile = values[get_relative_slices(tile_window, window)]
            if tile.shape[:2] != (size, size):
                padded = self._allocate_nodata(Window(0, 0, size, size))
                padded[: tile_window.height, : tile_window.width] = tile
                tile = padded
            data = isal_zlib.compress(np.ascontiguousarray(tile).data, 1)
            leader, trailer = len(data).to_bytes(_FRAME_BYTES, "little"), data[-_FRAME_BYTES:]
            blobs[key] = b"".join([leader, data, trailer])
        return blobs

    def decode(self, blobs: Blobs, window: Window, level: int = 0) -> NDArray[Any]:
        """Return the values of `window` at `level` from `blobs`, with nodata outside the layer."""
        size, values = self.get_level_tile_size(level), self._allocate_nodata(window)
        for key, overlap in self._iterate_tiles(level, window):
            data = isal_zlib.decompress(memoryview(blobs[key])[_FRAME_BYTES:-_FRAME_BYTES])
            tile = np.frombuffer(data, self.dtype).reshape(size, size, self.band_count)
            top, left = overlap.row_off % size, overlap.col_off % size
            values[get_relative_slices(overlap, window)] = tile[
                top : top + overlap.height, left : left + overlap.width
            ]
        return values

    def _allocate_nodata(self, window: Window) -> NDArray[Any]:
        return np.full((window.height, window.width, self.band_count), self.nodata, self.dtype)

    def _iterate_tiles(self, level: int, window: Window) -> Iterator[tuple[str, Window]]:
        """Yield the key of each tile of `level` that overlaps `window`, and the overlap."""
        size = self.get_level_tile_size(level)
        overlaps = split_window(window.intersection(self.get_extent(level)), size, size)
        return zip(self.list_keys(level, window), overlaps, strict=True)


class Target(NamedTuple):
    """The `levels` of a layer that one stage writes."""

    pyramid: Pyramid
    levels: range

    def encode(self, values: NDArray[Any], window: Window, *, level: int = 0) -> dict[str, bytes]:
        """Compress the tiles of all `levels`, from the `values` of `window` at `level`."""
        blobs: dict[str, bytes] = {}
        for current_level in range(level, self.levels.stop):
            if current_level > level:
                values = _downsample(values)
                window = Window(window.col_off // 2, window.row_off // 2, *values.shape[1::-1])
            if current_level in self.levels:
                blobs |= self.pyramid.encode(values, window, current_level)
        return blobs


@dataclass(frozen=True)
class OverviewTask:
    """Computes the levels of `target` from the level before them."""

    target: Target

    def list_dependencies(self, window: Window) -> list[str]:
        """Return the keys of the tiles of `window`, which is in the source level's pixels."""
        return self.target.pyramid.list_keys(self._source_level, window)

    def __call__(self, window: Window, blobs: Blobs) -> ChunkResult:
        """Return the overview tiles of `window`, from the `blobs` of its dependencies."""
        values = self.target.pyramid.decode(blobs, window, self._source_level)
        return ChunkResult(self.target.encode(values, window, level=self._source_level))

    @property
    def _source_level(self) -> int:
        return self.target.levels.start - 1


def build_cog_segments(
    pyramid: Pyramid,
    georeferencing: Georeferencing,
    band_names: Sequence[str],
    classes: Sequence[Class],
    get_size: Callable[[str], int],
    *,
    max_classic_bytes: int = _MAX_CLASSIC_TIFF_BYTES,
) -> list[bytes | str]:
    """Return the file of `pyramid`: its header, then each tile's key, smallest overview first.

    The header holds `georeferencing`, `band_names` and the legend of `classes`. `get_size` returns
    the size of a key's blob. The file is a BigTIFF if the tiles exceed `max_classic_bytes`.
    """
    keys = [pyramid.list_keys(level) for level in range(pyramid.level_count)]
    sizes = [np.fromiter(map(get_size, level_keys), np.int64) for level_keys in keys]
    total_bytes = sum(int(level_sizes.sum()) for level_sizes in sizes)
    bigtiff = total_bytes > max_classic_bytes
    logger.debug("Layer %s has %d bytes of tiles; BigTIFF: %s", pyramid.name, total_bytes, bigtiff)
    tile_counts = [len(level_keys) for level_keys in keys]
    header = _write_header(
        pyramid, georeferencing, band_names, classes, tile_counts, bigtiff=bigtiff
    )
    position = header.seek(0, io.SEEK_END)
    header.seek(0)
    with tifffile.TiffFile(header, mode="r+") as tiff:
        for page, level_sizes in reversed(list(zip(tiff.pages, sizes, strict=True))):
            assert isinstance(page, tifffile.TiffPage)
            offsets = position + np.cumsum(level_sizes) - level_sizes
            page.tags[_TILE_OFFSETS_TAG].overwrite((offsets + _FRAME_BYTES).tolist())
            page.tags[_TILE_BYTE_COUNTS_TAG].overwrite((level_sizes - 2 * _FRAME_BYTES).tolist())
            position += int(level_sizes.sum())
    return [header.getvalue(), *chain.from_iterable(reversed(keys))]


def _write_header(
    pyramid: Pyramid,
    georeferencing: Georeferencing,
    band_names: Sequence[str],
    classes: Sequence[Class],
    tile_counts: Sequence[int],
    *,
    bigtiff: bool,
) -> io.BytesIO:
    """Return a TIFF of `pyramid` in which each level has its entry of `tile_counts` empty tiles."""
    nodata_tag = (_GDAL_NODATA_TAG, "s", 0, str(pyramid.nodata), False)
    metadata_tag = (_GDAL_METADATA_TAG, "s", 0, render_gdal_metadata(band_names, classes), False)
    colour_map, is_multiband = build_colour_map(pyramid.dtype, classes), pyramid.band_count > 1
    header = io.BytesIO()
    with tifffile.TiffWriter(header, bigtiff=bigtiff) as writer:
        size_line = b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n" % len(_STRUCTURAL_METADATA)
        writer.filehandle.write(size_line + _STRUCTURAL_METADATA)
        for level, tile_count in enumerate(tile_counts):
            extent, tile_size = pyramid.get_extent(level), pyramid.get_level_tile_size(level)
            shape = extent.height, extent.width
            writer.write(
                repeat(b"", tile_count),
                shape=(*shape, pyramid.band_count) if is_multiband else shape,
                dtype=pyramid.dtype,
                tile=(tile_size, tile_size),
                compression="zlib",
                photometric="minisblack" if colour_map is None else "palette",
                planarconfig="contig" if is_multiband else None,
                extrasamples=["unspecified"] * (pyramid.band_count - 1) or None,
                colormap=colour_map,
                subfiletype=int(level > 0),
                software="leansvm",
                metadata=None,
                extratags=(
                    [nodata_tag] if level else [*georeferencing.tags, metadata_tag, nodata_tag]
                ),
            )
    return header


def _downsample(values: NDArray[Any]) -> NDArray[Any]:
    """Return every second pixel of `values`. NumPy copies a pixel's bands faster as one item."""
    pixels = values.view((np.void, values[0, 0].nbytes))
    return np.ascontiguousarray(pixels[::2, ::2]).view(values.dtype)
