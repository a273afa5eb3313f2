"""Writers of output files, which many workers assemble in slices and which appear atomically."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
from isal.isal_zlib import crc32
lazy from botocore.exceptions import BotoCoreError, ClientError

from leansvm.errors import InputError, WriteError
from leansvm.output.checkpoints import (
    ByteRange,
    Content,
    delete_working_files,
    get_content_size,
    read_content,
)
from leansvm.storage.filesystem import get_filesystem, list_names, read_if_exists
from leansvm.storage.paths import Location
lazy from leansvm.storage.object_store import create_s3_client, split_bucket_url

logger = logging.getLogger(__name__)

_MIN_SLICE_BYTES = 8 << 20  # S3 requires 5 MB or more in each part of an upload
_MAX_SLICE_COUNT = 10_000  # and allows no more parts than this
_UPLOAD_RECORD_SUFFIX = ".upload"


class Slice(NamedTuple):
    """One task's `content` of a file: the slice `number` from 0, which starts at `offset`."""

    number: int
    offset: int
    content: Content


class Writer(Protocol):
    """A file that no reader sees yet. It is sent to the workers that write its slices."""

    def split(self, content: Content) -> list[Slice]:
        """Return the slices of `content` that must be written before `commit`."""

    def write(self, file_slice: Slice) -> Any:
        """Write `file_slice`, and return what `commit` needs of it. It is idempotent."""

    def commit(self, write_results: list[Any]) -> None:
        """Make the file appear, given the result of `write` for each slice."""


@dataclass(frozen=True)
class LocalWriter:
    """Writes each slice at its offset in the file `temporary`, which is renamed to `target`."""

    target: Path
    temporary: Path

    def split(self, content: Content) -> list[Slice]:
        return list(split_content(content))

    def write(self, file_slice: Slice) -> int:
        """Return the slice's checksum, by which a later edit in place is detected."""
        data = b"".join(read_content(file_slice.content))
        try:
            with self.temporary.open("r+b") as stream:
                stream.seek(file_slice.offset)
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
        except OSError as error:
            raise WriteError(error.strerror or str(error)) from None
        return crc32(data)

    def commit(self, write_results: list[Any]) -> None:
        self.temporary.replace(self.target)


@dataclass(frozen=True)
class MultipartWriter:
    """Uploads each slice as a part of the S3 `upload`: its `Bucket`, `Key` and `UploadId`.

    This uses botocore, since obstore cannot continue an upload in another process.
    """

    upload: dict[str, str]

    def split(self, content: Content) -> list[Slice]:
        return list(split_content(content))

    def write(self, file_slice: Slice) -> dict[str, Any]:
        number, data = file_slice.number + 1, b"".join(read_content(file_slice.content))
        with _open_s3_client() as client:
            response = client.upload_part(**self.upload, PartNumber=number, Body=data)
        return {"PartNumber": number, "ETag": response["ETag"]}

    def commit(self, write_results: list[Any]) -> None:
        with _open_s3_client() as client:
            client.complete_multipart_upload(
                **self.upload, MultipartUpload={"Parts": write_results}
            )


@dataclass(frozen=True)
class PutWriter:
    """Streams `content` to the object `target` in one atomic put, from the committing process."""

    target: Location
    content: Content

    def split(self, content: Content) -> list[Slice]:
        return []

    def write(self, file_slice: Slice) -> None:
        """Do nothing: there are no slices."""

    def commit(self, write_results: list[Any]) -> None:
        blocks = (b"".join(read_content(item.content)) for item in split_content(self.content))
        is_small = get_content_size(self.content) <= _MIN_SLICE_BYTES
        get_filesystem(self.target).put(self.target, b"".join(blocks) if is_small else blocks)


def create_writer(target: Location, content: Content, staging_directory: Location) -> Writer:
    """Return the writer of `content` to `target`, whose state goes in `staging_directory`."""
    # A unique name, since the workers of a killed run may still be writing their files.
    temporary = staging_directory / os.urandom(8).hex()
    if target.path and temporary.path:
        temporary.path.touch()
        return LocalWriter(target.path, temporary.path)
    if not target.on_s3 or all(isinstance(item, bytes) for item in content):
        return PutWriter(target, content)
    bucket, key = split_bucket_url(target)
    with _open_s3_client() as client:
        upload_id = client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
    upload = {"Bucket": bucket, "Key": key, "UploadId": upload_id}
    # An upload that a killed run leaves behind is charged for, though no listing shows it.
    record = temporary.with_name(temporary.name + _UPLOAD_RECORD_SUFFIX)
    get_filesystem(record).put(record, msgspec.json.encode(upload))
    return MultipartWriter(upload)


def clear_staging_directory(directory: Location) -> None:
    """Delete `directory`, and abort the uploads that it records. The next run retries a failure."""
    try:
        names = list_names(directory)
        uploads = [
            read_if_exists(directory / n) for n in names if n.endswith(_UPLOAD_RECORD_SUFFIX)
        ]
    except InputError as error:
        logger.warning("Cannot clear %s: %s", directory, error)
        return
    for upload in filter(None, uploads):
        try:
            with _open_s3_client() as client:
                client.abort_multipart_upload(**msgspec.json.decode(upload))
        except WriteError as error:
            logger.debug("An upload was not aborted, and may have been completed: %s", error)
    if names or directory.path:
        delete_working_files(directory)


def get_slice_size(file_size: int) -> int:
    """Return the size of every slice but the last, in a file of `file_size` bytes."""
    return max(_MIN_SLICE_BYTES, -(-file_size // _MAX_SLICE_COUNT))


def split_content(content: Content, slice_size: int | None = None) -> Iterator[Slice]:
    """Yield slices of one size, as some S3 services require, and a last one that may be smaller."""
    size = slice_size or get_slice_size(get_content_size(content))
    number, free_bytes, items = 0, size, list[bytes | ByteRange]()
    for item in content:
        length = len(item) if isinstance(item, bytes) else item[2] - item[1]
        while length > free_bytes:
            yield Slice(number, number * size, [*items, trim_item(item, 0, free_bytes)])
            item, length = trim_item(item, free_bytes, length), length - free_bytes
            number, free_bytes, items = number + 1, size, []
        items.append(item)
        free_bytes -= length
    yield Slice(number, number * size, items)


def trim_item(item: bytes | ByteRange, start: int, stop: int) -> bytes | ByteRange:
    """Return the bytes from `start` to `stop` of one `item` of a file's content."""
    if isinstance(item, bytes):
        return item[start:stop]
    return item[0], item[1] + start, item[1] + stop


@contextmanager
def _open_s3_client() -> Iterator[Any]:
    """Yield botocore's client, and translate its errors to `WriteError`."""
    try:
        yield create_s3_client()
    except (BotoCoreError, ClientError) as error:
        raise WriteError(str(error)) from None
