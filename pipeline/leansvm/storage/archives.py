"""Listing and reading the members of zip and tar archives."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple
lazy import tarfile
lazy import zipfile
lazy import zlib

from leansvm.errors import ReadError
from leansvm.storage.paths import Location

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it


class ArchiveEntry(NamedTuple):
    """A file in an archive. Unless it `is_compressed`, its data or zip header is at `offset`."""

    size: int
    offset: int
    is_compressed: bool


def read_entries(stream: IO[bytes], archive: Location) -> dict[str, ArchiveEntry]:
    """Return the files in `archive`, which is open as `stream`, by their paths inside it."""
    with _translate_errors(archive):
        if not archive.is_tar:
            return {
                info.filename: ArchiveEntry(
                    info.file_size, info.header_offset, bool(info.compress_type)
                )
                for info in zipfile.ZipFile(stream).infolist()
                if not info.is_dir()
            }
        is_compressed = archive.suffix != ".tar"
        with tarfile.open(fileobj=stream) as tar:
            return {
                _get_member_path(info): ArchiveEntry(info.size, info.offset_data, is_compressed)
                for info in tar
                if info.isfile()
            }


def read_data_offset(stream: IO[bytes], archive: Location, entry: ArchiveEntry) -> int:
    """Return the offset of an uncompressed `entry`'s data in `archive`, open as `stream`."""
    if archive.is_tar:
        return entry.offset
    stream.seek(entry.offset)
    field_lengths: tuple[int, ...] = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
    return entry.offset + _ZIP_HEADER.size + sum(field_lengths)


@contextmanager
def open_member(stream: IO[bytes], archive: Location, member: str) -> Iterator[IO[bytes]]:
    """Open the file `member` of `archive`, which is open as `stream`."""
    with _translate_errors(archive):
        if not archive.is_tar:
            with zipfile.ZipFile(stream) as zip_file, zip_file.open(member) as member_stream:
                yield member_stream
            return
        with tarfile.open(fileobj=stream) as tar:
            content = tar.extractfile(
                next(info for info in tar if _get_member_path(info) == member)
            )
            assert content is not None  # only regular files are listed
            yield content


def _get_member_path(info: tarfile.TarInfo) -> str:
    return info.name.removeprefix("./")


@contextmanager
def _translate_errors(archive: Location) -> Iterator[None]:
    """Raise a `ReadError` that names `archive` if it cannot be decoded."""
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise ReadError(
            f"cannot read the archive {archive.name}; it may be truncated or still being copied "
            f"({error})"
        ) from None
