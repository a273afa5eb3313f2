"""A rasterio opener that presents remote and archived files to GDAL as plain ones.

GDAL's own client requests every possible sidecar each time that it opens a file, treats a failed
request as an absent file, and keeps cached bytes after the file has changed.
"""

import atexit
import contextvars
import io
import itertools
import logging
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

import rasterio
from rasterio.abc import FileContainer

from leansvm.errors import LeanSVMError
from leansvm.storage.files import ResolvedFile

logger = logging.getLogger(__name__)

_ANCHOR_NAME = "anchor.vrt"
_ANCHOR_VRT = b'<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand/></VRTDataset>'
_MAX_EXTRACTED_FILES = 64  # kept on disk: the bands and masks of a few zipped products

_registration_lock, _extraction_lock = threading.Lock(), threading.Lock()
_mount_ids = itertools.count()
_mounts: dict[str, Mount] = {}


@dataclass
class Mount:
    """A virtual directory of one raster and its sidecars.

    Attributes:
        gdal_name: The name under which GDAL opens the raster.
        files: The directory's files by name.
        errors: Failed reads, stored because GDAL cannot propagate a Python exception.
    """

    gdal_name: str
    files: dict[str, ResolvedFile]
    errors: list[LeanSVMError] = field(default_factory=list)

    def raise_pending_error(self) -> None:
        """Raise the latest of `errors`, if there is one."""
        if self.errors:
            raise self.errors.pop()


@contextmanager
def mount_file(file: ResolvedFile) -> Iterator[Mount]:
    """Make `file` and its sidecars visible to GDAL in the current thread."""
    with _registration_lock:
        prefix, context, _ = _register_opener()
    for variable, value in context.items():  # rasterio finds its openers through context variables
        variable.set(value)
    mount_id = str(next(_mount_ids))
    files = {part.location.name: part for part in (file, *file.sidecars)}
    _mounts[mount_id] = mount = Mount(f"{prefix}{mount_id}/{file.location.name}", files)
    try:
        yield mount
    finally:
        del _mounts[mount_id]


@cache
def _register_opener() -> tuple[str, contextvars.Context, Any]:
    """Return GDAL's prefix for all mounts, and the context and dataset that keep it registered.

    rasterio registers an opener for the life of one dataset, and GDAL's table of handlers is not
    safe to change while other threads read. So one empty dataset stays open for all files.
    """
    context = contextvars.Context()

    def open_anchor() -> Any:
        with rasterio.Env():
            return rasterio.open(_ANCHOR_NAME, opener=_MountContainer())

    anchor = context.run(open_anchor)
    atexit.register(context.run, anchor.close)
    return anchor.name.removesuffix(_ANCHOR_NAME), context, anchor


class _MountContainer(FileContainer):  # type: ignore[misc]
    """rasterio's read-only view of the anchor and of all mounts."""

    def open(self, path: str, mode: str = "r", **options: Any) -> Any:
        if path.endswith(_ANCHOR_NAME):
            return io.BytesIO(_ANCHOR_VRT)
        return _MountStream(*_get_mounted_file(path))

    def size(self, path: str) -> int:
        return len(_ANCHOR_VRT) if path.endswith(_ANCHOR_NAME) else _get_mounted_file(path)[1].size

    def isfile(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return path.endswith(_ANCHOR_NAME) or name in self.ls(directory)

    def isdir(self, path: str) -> bool:
        return _find_mount(path) is not None

    def ls(self, path: str) -> list[str]:
        return list(mount.files) if (mount := _find_mount(path)) else []

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


class _MountStream(io.RawIOBase):
    """A stream of `file` that returns no bytes if a read fails, and stores the error in `mount`."""

    def __init__(self, mount: Mount, file: ResolvedFile) -> None:
        self._errors, self._exit_stack = mount.errors, ExitStack()
        self._stream: IO[bytes] = io.BytesIO()
        with self._capture_errors():
            self._stream = self._exit_stack.enter_context(
                _open_extracted(file) if file.is_compressed else file.open()
            )

    def read(self, size: int = -1) -> bytes:
        with self._capture_errors():
            return self._stream.read(size)
        return b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def close(self) -> None:
        self._exit_stack.close()

    @contextmanager
    def _capture_errors(self) -> Iterator[None]:
        try:
            yield
        except LeanSVMError as error:
            logger.debug("a read for GDAL failed: %s", error)
            self._errors.append(error)


def _find_mount(directory: str) -> Mount | None:
    return _mounts.get(directory.rstrip("/").rpartition("/")[2])


def _get_mounted_file(path: str) -> tuple[Mount, ResolvedFile]:
    directory, _, name = path.rpartition("/")
    mount = _find_mount(directory)
    if not mount or name not in mount.files:
        raise FileNotFoundError(path)
    return mount, mount.files[name]


def _open_extracted(member: ResolvedFile) -> IO[bytes]:
    """Open a temporary copy of a compressed `member`, which itself reads only sequentially."""
    version = member.version or (member.archive or member).cache_key
    with _extraction_lock:
        return Path(_extract_member(member, version).name).open("rb")


@lru_cache(_MAX_EXTRACTED_FILES)
def _extract_member(member: ResolvedFile, version: str | int) -> IO[bytes]:
    logger.debug("extracting %s at version %s", member, version)
    copy = NamedTemporaryFile(prefix="leansvm-")  # noqa: SIM115 - deleted when the cache evicts it
    with member.open() as stream:
        shutil.copyfileobj(stream, copy)
    copy.flush()
    return copy
