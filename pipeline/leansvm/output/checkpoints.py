"""Finished chunks, on a disk or in a bucket, from which an interrupted run resumes.

Each checkpoint is one file: a line of JSON, then the blobs. A damaged one counts as missing.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

import msgspec

from leansvm.concurrency import map_concurrently
from leansvm.errors import InputError, WriteError
from leansvm.model.predictor import Counts
from leansvm.storage.filesystem import get_filesystem, list_names, make_directory, read_if_exists
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

type Segment = bytes | str
"""A run of an output file's bytes: the bytes themselves, or the key of a blob."""

type ByteRange = tuple[str, int, int]
"""A checkpoint's address, and a start and a stop in it. A plain tuple is the quickest to pickle."""

type Content = Sequence[bytes | ByteRange]
"""An output file's segments, with each key resolved to where its blob is stored."""


class ChunkResult(NamedTuple):
    """What a task computes: encoded output by key, and the counts for the summary."""

    blobs: dict[str, bytes]
    counts: Counts = Counts()


class Checkpoint(NamedTuple):
    """A saved `ChunkResult`, with the byte range of each blob in place of its bytes."""

    ranges: dict[str, ByteRange]
    counts: Counts


class _Header(msgspec.Struct):
    sizes: dict[str, int]
    counts: Counts
    checksum: int


@dataclass(frozen=True)
class CheckpointStore:
    """The checkpoints of the job `fingerprint`. `root` also holds those of earlier jobs."""

    root: Location
    fingerprint: str

    @property
    def directory(self) -> Location:
        return self.root / self.fingerprint

    def open(self) -> set[str]:
        """Create the store if need be, and return the names of its checkpoints."""
        make_directory(self.directory)
        with translate_state_errors():
            return set(list_names(self.directory))

    def save(self, name: str, result: ChunkResult) -> Checkpoint:
        """Store `result` as the checkpoint `name`."""
        body = b"".join(result.blobs.values())
        sizes = {key: len(blob) for key, blob in result.blobs.items()}
        header = _Header(sizes, result.counts, crc32(body))
        header_line = msgspec.json.encode(header) + b"\n"
        get_filesystem(self.root).put(self.directory / name, header_line + body)
        return self._describe(name, header, len(header_line))

    def load(self, name: str) -> Checkpoint | None:
        """Return the checkpoint `name`, or None if it is missing or damaged."""
        with translate_state_errors():
            header_line, _, body = (read_if_exists(self.directory / name) or b"").partition(b"\n")
        try:
            header = msgspec.json.decode(header_line, type=_Header)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            logger.info("The checkpoint %s has a damaged header: %s", name, error)
            return None
        if len(body) != sum(header.sizes.values()) or crc32(body) != header.checksum:
            logger.info("The checkpoint %s fails its checksum", name)
            return None
        return self._describe(name, header, len(header_line) + 1)

    def is_empty(self) -> bool:
        return not list_names(self.directory)

    def discard(self) -> None:
        """Delete this job's checkpoints, and `root` if no other job has any."""
        directory = self.directory
        if directory.path:  # under another name, a task that is still running cannot add to it
            renamed = self.root / f"{self.fingerprint}.{os.urandom(4).hex()}"
            directory.path.replace(renamed.address)
            directory = renamed
        delete_working_files(directory)
        if not list_names(self.root):
            delete_working_files(self.root)

    def _describe(self, name: str, header: _Header, start: int) -> Checkpoint:
        address, ranges = (self.directory / name).address, {}
        for key, size in header.sizes.items():
            ranges[key] = address, start, start + size
            start += size
        return Checkpoint(ranges, header.counts)


class BlobIndex:
    """The byte range of each blob that a job has stored so far, by its key."""

    def __init__(self) -> None:
        self._ranges: dict[str, ByteRange] = {}

    def add(self, checkpoint: Checkpoint) -> None:
        self._ranges |= checkpoint.ranges

    def get_size(self, key: str) -> int:
        _, start, stop = self._ranges[key]
        return stop - start

    def get_ranges(self, keys: Iterable[str]) -> dict[str, ByteRange]:
        return {key: self._ranges[key] for key in keys}

    def read_blobs(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Read the blobs with `keys` into this process."""
        return read_blobs(self.get_ranges(keys))

    def resolve_segments(self, segments: Iterable[Segment]) -> Content:
        """Replace each key among `segments` by its byte range, merging adjacent ranges."""
        content: list[bytes | ByteRange] = []
        address, start, stop = "", 0, 0  # the adjacent ranges so far; a map may have millions
        for segment in segments:
            byte_range = None if isinstance(segment, bytes) else self._ranges[segment]
            if byte_range and byte_range[1] == stop and byte_range[0] == address:
                stop = byte_range[2]
                continue
            if address:
                content.append((address, start, stop))
            address, start, stop = byte_range or ("", 0, 0)
            if isinstance(segment, bytes):
                content.append(segment)
        return [*content, (address, start, stop)] if address else content


def get_content_size(content: Content) -> int:
    """Return the number of bytes in `content`."""
    return sum(len(item) if isinstance(item, bytes) else item[2] - item[1] for item in content)


def read_blobs(ranges: Mapping[str, ByteRange]) -> dict[str, bytes]:
    """Return the bytes of each of `ranges`, under the same key."""
    return dict(zip(ranges, read_content(list(ranges.values())), strict=True))


def read_content(content: Content) -> list[bytes]:
    """Return the bytes of each item of `content`, with one read for each checkpoint."""
    ranges_by_address: defaultdict[str, list[ByteRange]] = defaultdict(list)
    for item in content:
        if not isinstance(item, bytes):
            ranges_by_address[item[0]].append(item)
    is_remote = any(Location(address).is_remote for address in ranges_by_address)
    map_reads = map_concurrently if is_remote else map
    data_by_range: dict[ByteRange, bytes] = {}
    for checkpoint_data in map_reads(_read_ranges, ranges_by_address.values()):
        data_by_range |= checkpoint_data
    return [item if isinstance(item, bytes) else data_by_range[item] for item in content]


@contextmanager
def translate_state_errors() -> Iterator[None]:
    """Raise `WriteError` for a failed read of an output's own state, which is not bad input."""
    try:
        yield
    except InputError as error:
        raise WriteError(str(error)) from None


def delete_working_files(directory: Location) -> None:
    """Delete `directory` and all below it. What cannot be deleted is left for the next run."""
    try:
        get_filesystem(directory).delete(directory, recursive=True)
    except WriteError as error:
        logger.warning("Cannot delete the working files in %s: %s", directory, error)


def _read_ranges(ranges: list[ByteRange]) -> dict[ByteRange, bytes]:
    """Read `ranges`, which all lie in one checkpoint."""
    file = Location(ranges[0][0])
    first, last = min(start for _, start, _ in ranges), max(stop for _, _, stop in ranges)
    with translate_state_errors():
        data = get_filesystem(file).read_range(file, first, last) if last > first else b""
    if len(data) != last - first:
        raise WriteError(f"the finished chunk {file} is truncated")
    return {item: data[item[1] - first : item[2] - first] for item in ranges}
