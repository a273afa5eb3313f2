"""A cache of byte ranges of remote files, which fetches each byte once, in concurrent requests.

Bytes are fetched as spans, which all threads of a process share. A span stays cached while a
caller holds a reference to it, and the most recently used spans stay cached without one.
"""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Buffer, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakSet, WeakValueDictionary

from leansvm.errors import InputError, ReadError
from leansvm.storage.filesystem import get_remote_filesystem
from leansvm.storage.paths import Location

HEAD_BYTES = 32 << 10
"""The length of the first request for a file, which covers most headers."""

_MAX_CONCURRENT_REQUESTS = 48  # at 50 ms and 2 MB each, more than one machine can decode
_MAX_REQUEST_BYTES = 2 << 20  # one connection transfers this in about one round trip
_MAX_MERGE_DISTANCE = 4 << 10  # fetching this many unused bytes is cheaper than another request
_MAX_READ_AHEAD_BYTES = 8 << 20
_DATA_CACHE_BYTES = 96 << 20  # enough for adjacent chunks to share their boundary blocks
_HEADER_CACHE_BYTES = 64 << 20  # for short spans, which every task that opens a file reads again


type ByteRange = tuple[int, int]


@dataclass(frozen=True)
class RemoteFile:
    """One `version` of a plain remote file. `cache_key` identifies its spans in any process."""

    location: Location
    size: int
    version: str | int | None
    cache_key: str

    def prefetch(self, ranges: Iterable[ByteRange]) -> list[Span]:
        """Start fetching the uncached parts of `ranges`, and return the spans that cover them."""
        return _get_cache().request_ranges(self, _merge_ranges(ranges))

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`, or to the end of the file."""
        return _join_spans(self.prefetch([(start, stop)]), start, stop)

    def is_cached(self, start: int, stop: int) -> bool:
        """Return whether all bytes from `start` to `stop` are cached or already requested."""
        return _get_cache().count_cached_bytes(self, start, stop) == stop - start


class Span:
    """The bytes from `start` to `stop` of a file, whose request may still be pending."""

    def __init__(
        self, start: int, stop: int, future: Future[bytes], file_spans: WeakSet[Span]
    ) -> None:
        self.start, self.stop, self._future = start, stop, future
        self._file_spans = file_spans  # the cache references this set only weakly
        file_spans.add(self)

    @property
    def has_failed(self) -> bool:
        """Whether its request raised an error."""
        return self._future.done() and self._future.exception() is not None

    def wait(self) -> None:
        """Wait for the bytes, and raise the error of a failed request."""
        self._future.result()

    def get_view(self, start: int, stop: int) -> memoryview:
        """Wait for the bytes, and return those between the file offsets `start` and `stop`."""
        return memoryview(self._future.result())[max(start - self.start, 0) : stop - self.start]


class RemoteStream(io.RawIOBase):
    """A seekable stream of the `size` bytes at `offset` in `file`.

    It uses prefetched spans where they exist. Elsewhere it reads ahead, and doubles the distance
    while reads are sequential.
    """

    def __init__(self, file: RemoteFile, offset: int, size: int) -> None:
        self._file, self._start, self._stop = file, offset, offset + size
        self._position = offset
        self._spans: list[Span] = []
        self._read_ahead_bytes = HEAD_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position - self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (self._start, self._position, self._stop)[whence] + offset
        return self.tell()

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._stop if size is None or size < 0 else min(start + size, self._stop)
        if stop <= start:
            return b""
        if not (self._spans and self._spans[0].start <= start and stop <= self._spans[-1].stop):
            self._spans = self._request_spans(start, stop)
        self._position = stop
        return _join_spans(self._spans, start, stop)

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def _request_spans(self, start: int, stop: int) -> list[Span]:
        """Return spans that cover `start` to `stop`, reading ahead if a request is needed."""
        if self._file.is_cached(start, stop):
            return self._file.prefetch([(start, stop)])
        if self._spans and self._spans[0].start <= start <= self._spans[-1].stop:
            self._read_ahead_bytes = min(2 * self._read_ahead_bytes, _MAX_READ_AHEAD_BYTES)
        else:
            self._read_ahead_bytes = HEAD_BYTES
        stop = min(max(stop, start + self._read_ahead_bytes), self._stop)
        return self._file.prefetch([(start, stop)])


def fetch_head(location: Location) -> RemoteFile:
    """Fetch the size, version and first `HEAD_BYTES` of the file at `location` in one request."""
    response = get_remote_filesystem(location).fetch_range(location, 0, HEAD_BYTES)
    file = RemoteFile(location, response.size, response.version, os.urandom(8).hex())
    _get_cache().add_head(file, response.data)
    return file


class _RecentSpans:
    """Strong references to the most recently used spans, up to `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._free_bytes, self._sizes = capacity, OrderedDict[Span, int]()

    def add(self, span: Span) -> None:
        size = span.stop - span.start
        self._free_bytes += self._sizes.pop(span, 0) - size
        self._sizes[span] = size
        while self._free_bytes < 0:
            self._free_bytes += self._sizes.popitem(last=False)[1]


class _SpanCache:
    """The spans of one process, and the threads that fetch them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, "leansvm-fetch")
        self._spans_by_key = WeakValueDictionary[str, WeakSet[Span]]()
        self._recent_headers = _RecentSpans(_HEADER_CACHE_BYTES)
        self._recent_data = _RecentSpans(_DATA_CACHE_BYTES)

    def add_head(self, file: RemoteFile, data: bytes) -> None:
        future = Future[bytes]()
        future.set_result(data)
        with self._lock:
            self._add_span(file, 0, len(data), future)

    def request_ranges(self, file: RemoteFile, ranges: list[ByteRange]) -> list[Span]:
        with self._lock:
            return [span for start, stop in ranges for span in self._cover_range(file, start, stop)]

    def count_cached_bytes(self, file: RemoteFile, start: int, stop: int) -> int:
        with self._lock:
            spans = self._find_spans(file, start, stop)
        return sum(min(span.stop, stop) - max(span.start, start) for span in spans)

    def _find_spans(self, file: RemoteFile, start: int, stop: int) -> list[Span]:
        """Return the spans that overlap `start` to `stop` and have not failed, in order."""
        spans = self._spans_by_key.get(file.cache_key, ())
        overlapping = (span for span in spans if span.start < stop and start < span.stop)
        usable = (span for span in overlapping if not span.has_failed)
        return sorted(usable, key=lambda span: span.start)

    def _cover_range(self, file: RemoteFile, start: int, stop: int) -> Iterator[Span]:
        """Yield the cached spans from `start` to `stop`, and new ones for the bytes between."""
        for span in self._find_spans(file, start, stop):
            yield from self._submit_requests(file, start, span.start)
            yield self._mark_used(span)
            start = span.stop
        yield from self._submit_requests(file, start, min(stop, file.size))

    def _submit_requests(self, file: RemoteFile, start: int, stop: int) -> Iterator[Span]:
        """Request the bytes from `start` to `stop` as spans of equal length."""
        length = stop - start
        request_count = -(-length // _MAX_REQUEST_BYTES)
        for index in range(request_count):
            span_start = start + length * index // request_count
            span_stop = start + length * (index + 1) // request_count
            future = self._pool.submit(_fetch_span, file, span_start, span_stop)
            yield self._add_span(file, span_start, span_stop, future)

    def _add_span(self, file: RemoteFile, start: int, stop: int, future: Future[bytes]) -> Span:
        file_spans = self._spans_by_key.setdefault(file.cache_key, WeakSet())
        return self._mark_used(Span(start, stop, future, file_spans))

    def _mark_used(self, span: Span) -> Span:
        is_header = span.stop - span.start <= 2 * HEAD_BYTES
        (self._recent_headers if is_header else self._recent_data).add(span)
        return span


_caches_by_process: dict[int, _SpanCache] = {}


def _get_cache() -> _SpanCache:
    """Return this process's cache. A forked process inherits no threads, so needs a new one."""
    process_id = os.getpid()
    return _caches_by_process.get(process_id) or _caches_by_process.setdefault(
        process_id, _SpanCache()
    )


def _fetch_span(file: RemoteFile, start: int, stop: int) -> bytes:
    """Fetch the bytes from `start` to `stop`, and check that they are of `file`'s version."""
    response = get_remote_filesystem(file.location).fetch_range(file.location, start, stop)
    if (response.size, response.version) != (file.size, file.version):
        raise InputError(f"{file.location} changed while it was read; run again")
    data = response.get_range(start, stop)
    if len(data) != stop - start:
        raise ReadError(
            f"cannot read {file.location}: the response has {len(data)} bytes; "
            f"expected {stop - start}"
        )
    return data


def _join_spans(spans: list[Span], start: int, stop: int) -> bytes:
    overlapping = (span for span in spans if span.start < stop and start < span.stop)
    return b"".join(span.get_view(start, stop) for span in overlapping)


def _merge_ranges(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Sort `ranges`, and merge those at most `_MAX_MERGE_DISTANCE` apart."""
    merged: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + _MAX_MERGE_DISTANCE:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif start < stop:
            merged.append((start, stop))
    return merged
