"""One thread's open rasters, read on a scene's grid, with the blocks of remote files prefetched."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
lazy import resource

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import Interleaving
from rasterio.windows import Window

from leansvm.arrays import Mask
from leansvm.concurrency import get_cpu_count
from leansvm.raster.bands import Raster
from leansvm.raster.dataset import open_dataset, translate_pixel_errors, uses_opener
from leansvm.raster.grid import Grid, PixelMapping, compute_pixel_mapping
from leansvm.raster.windows import bisect_window, get_relative_slices
lazy from leansvm.storage.range_cache import HEAD_BYTES, ByteRange, Span

logger = logging.getLogger(__name__)

_MAX_BLOCK_BYTES_PER_CPU = 40 << 20  # of the blocks that GDAL keeps decoded in open files
_MAX_SOURCE_VALUES = 1 << 24  # read at once from a finer raster, of which few pixels are used
_MAX_CACHED_MAPPINGS = 8  # a product's bands and masks lie on three grids at most
_MAX_PREFETCH_BYTES = 32 << 20  # a fifth of a second's decoding, longer than a slow round trip
_MAX_WHOLE_FILE_BYTES = 16 << 20  # formats other than GeoTIFF do not expose their block offsets
_BLOCK_FRAME_BYTES = 4  # a cloud-optimised GeoTIFF has a leader and a trailer around each block


class ReadRequest(NamedTuple):
    """One read of the `band_numbers` of `raster`, under a `window` of the scene."""

    raster: Raster
    band_numbers: tuple[int, ...]
    window: Window


class OpenFileBudget:
    """Limits the files that threads keep open to `max_files`, and their blocks to `max_bytes`."""

    def __init__(self, *, max_files: int, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._free_files, self._free_bytes = max_files, max_bytes

    def try_acquire(self, block_bytes: int) -> bool:
        """Reserve one file with `block_bytes`, and return whether the budget allowed it."""
        cost = _get_block_cost(block_bytes)
        with self._lock:
            if is_available := self._free_files > 0 and cost <= self._free_bytes:
                self._free_files -= 1
                self._free_bytes -= cost
        return is_available

    def release(self, block_bytes: int) -> None:
        """Return the reservation of a file with `block_bytes`."""
        with self._lock:
            self._free_files += 1
            self._free_bytes += _get_block_cost(block_bytes)


def _get_max_open_files() -> int:
    """Return a quarter of the system's limit: a file may have a mask, and sockets count too."""
    if sys.platform == "win32":  # whose C library allows 512
        return 128
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft_limit // 4 if soft_limit > 0 else 1 << 16


PROCESS_BUDGET = OpenFileBudget(
    max_files=_get_max_open_files(), max_bytes=_MAX_BLOCK_BYTES_PER_CPU * get_cpu_count()
)
"""The budget that all readers of this process share by default."""


class OpenFiles:
    """Reads rasters on `grid` by nearest neighbour, for one thread.

    A raster is opened at its first read. If `budget` allows, it stays open until `exit_stack`
    closes; otherwise it is reopened for each read.
    """

    def __init__(self, grid: Grid, exit_stack: ExitStack, budget: OpenFileBudget) -> None:
        self.grid, self._exit_stack, self._budget = grid, exit_stack, budget
        self._datasets: dict[Raster, Any] = {}
        self._mappings: dict[tuple[object, Window], PixelMapping | None] = {}
        self._prefetcher = _BlockPrefetcher(self._list_byte_ranges)

    def prefetch(self, requests: Iterable[ReadRequest]) -> None:
        """Start fetching the remote blocks of `requests`, which will be read in this order."""
        self._prefetcher.add_requests(requests)

    def read(self, request: ReadRequest, out: NDArray[Any]) -> Mask | None:
        """Read `request` into `out`; return the masked and outside pixels, if any can be."""
        self._prefetcher.advance_to(request)
        with (
            self._open_raster(request.raster) as dataset,
            translate_pixel_errors(request.raster.location, request.window),
        ):
            return self._read_dataset(dataset, request, out)

    @contextmanager
    def _open_raster(self, raster: Raster) -> Iterator[Any]:
        if raster not in self._datasets and self._budget.try_acquire(raster.block_bytes):
            self._exit_stack.callback(self._budget.release, raster.block_bytes)
            self._datasets[raster] = self._exit_stack.enter_context(
                open_dataset(raster.file, pixels_only=True)
            )
        if raster in self._datasets:
            yield self._datasets[raster]
        else:
            logger.debug("the open-file budget is exhausted; %s will not stay open", raster.file)
            with open_dataset(raster.file, pixels_only=True) as dataset:
                yield dataset

    def _read_dataset(self, dataset: Any, request: ReadRequest, out: NDArray[Any]) -> Mask | None:
        raster, band_numbers = request.raster, list(request.band_numbers)
        mapping = self._get_mapping(request)
        if mapping is None:
            out[...] = 0
            return np.ones(out.shape[1:], bool)
        source = mapping.source
        source_value_count = source.height * source.width * len(band_numbers)
        if mapping.rows is None:
            dataset.read(band_numbers, window=source, out=out)
        elif source_value_count > max(_MAX_SOURCE_VALUES, 4 * out.size):
            return self._read_halves(dataset, request, out)
        else:
            out[...] = mapping.select_pixels(dataset.read(band_numbers, window=source))
        if raster.alpha_band:
            opacity = dataset.read(raster.alpha_band, window=source)
        elif raster.has_mask_band:
            opacity = dataset.read_masks(band_numbers, window=source).min(axis=0)
        else:
            return mapping.outside
        masked: Mask = mapping.select_pixels(opacity) == 0
        return masked if mapping.outside is None else masked | mapping.outside

    def _read_halves(self, dataset: Any, request: ReadRequest, out: NDArray[Any]) -> Mask:
        """Read `request` in two halves, to bound the memory for a much finer raster."""
        masked = np.zeros(out.shape[1:], bool)
        for half in bisect_window(request.window):
            slices = get_relative_slices(half, request.window)
            half_mask = self._read_dataset(dataset, request._replace(window=half), out[:, *slices])
            if half_mask is not None:
                masked[slices] = half_mask
        return masked

    def _get_mapping(self, request: ReadRequest) -> PixelMapping | None:
        """Return the pixel mapping of `request`, which files on the same grid share."""
        source, window = request.raster.grid, request.window
        key = source.identity, window
        if key not in self._mappings:
            if len(self._mappings) == _MAX_CACHED_MAPPINGS:
                del self._mappings[next(iter(self._mappings))]
            self._mappings[key] = compute_pixel_mapping(source, self.grid, window)
        return self._mappings[key]

    def _list_byte_ranges(self, request: ReadRequest) -> list[ByteRange]:
        if not (mapping := self._get_mapping(request)):
            return []
        with self._open_raster(request.raster) as dataset:
            return _list_block_ranges(dataset, request, mapping.source)


class _BlockPrefetcher:
    """Keeps a bounded number of bytes in flight for upcoming reads, so that decoding never waits.

    `list_byte_ranges` returns the bytes that a request needs.
    """

    def __init__(self, list_byte_ranges: Callable[[ReadRequest], list[ByteRange]]) -> None:
        self._list_byte_ranges = list_byte_ranges
        self._queued: deque[ReadRequest] = deque()
        self._in_flight: deque[tuple[ReadRequest, int, list[Span]]] = deque()
        self._pending: set[ReadRequest] = set()  # queued or in flight
        self._in_flight_bytes = 0

    def add_requests(self, requests: Iterable[ReadRequest]) -> None:
        """Queue those of `requests` that are new and that the opener serves."""
        new_requests = [
            request
            for request in dict.fromkeys(requests)
            if request not in self._pending and uses_opener(request.raster.file)
        ]
        for raster in {request.raster for request in new_requests}:
            raster.file.prefetch([(0, HEAD_BYTES)])
        self._queued.extend(new_requests)
        self._pending.update(new_requests)
        self._start_fetches()

    def advance_to(self, request: ReadRequest) -> None:
        """Release the requests before `request`, which were read or skipped."""
        if request not in self._pending:
            return
        while self._in_flight and self._in_flight[0][0] != request:
            finished, byte_count, _ = self._in_flight.popleft()
            self._pending.remove(finished)
            self._in_flight_bytes -= byte_count
        while not self._in_flight and self._queued[0] != request:
            self._pending.remove(self._queued.popleft())
        self._start_fetches()

    def _start_fetches(self) -> None:
        """Fetch for many requests at once, so that adjacent blocks share an HTTP request."""
        if self._in_flight_bytes > _MAX_PREFETCH_BYTES / 2:
            return
        ranges_by_raster: dict[Raster, list[ByteRange]] = {}
        batch = []
        while self._queued and self._in_flight_bytes < _MAX_PREFETCH_BYTES:
            request = self._queued.popleft()
            ranges = self._list_byte_ranges(request)
            ranges_by_raster.setdefault(request.raster, []).extend(ranges)
            byte_count = sum(stop - start for start, stop in ranges)
            batch.append((request, byte_count, ranges))
            self._in_flight_bytes += byte_count
        # Holding the merged spans keeps them cached until each request holds its own.
        merged_spans = [raster.file.prefetch(ranges) for raster, ranges in ranges_by_raster.items()]
        for request, byte_count, ranges in batch:
            self._in_flight.append((request, byte_count, request.raster.file.prefetch(ranges)))
        del merged_spans


def _list_block_ranges(dataset: Any, request: ReadRequest, source: Window) -> list[ByteRange]:
    """Return the byte ranges of the blocks under `source`, a window of `dataset` itself."""
    if dataset.driver != "GTiff":
        file_size = request.raster.file.size
        return [(0, file_size)] if file_size <= _MAX_WHOLE_FILE_BYTES else []
    (top, bottom), (left, right) = source.toranges()
    height, width = request.raster.block_shape
    ranges = []
    for number in (1,) if dataset.interleaving == Interleaving.pixel else request.band_numbers:
        for row in range(top // height, (bottom - 1) // height + 1):
            for column in range(left // width, (right - 1) // width + 1):
                offset, size = (
                    int(dataset.get_tag_item(f"BLOCK_{key}_{column}_{row}", "TIFF", number) or 0)
                    for key in ("OFFSET", "SIZE")
                )
                if size:
                    ranges.append((offset - _BLOCK_FRAME_BYTES, offset + size + _BLOCK_FRAME_BYTES))
    return ranges


def _get_block_cost(block_bytes: int) -> int:
    """A block too large for any budget is too slow to decode twice, so it is not counted."""
    return block_bytes if block_bytes <= _MAX_BLOCK_BYTES_PER_CPU else 0
