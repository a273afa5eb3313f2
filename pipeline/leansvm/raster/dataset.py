"""Opening rasters with GDAL so that every failure is an error that names the file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.session import DummySession
from rasterio.windows import Window

from leansvm.errors import InputError, NotFoundError, ReadError, redact_credentials
from leansvm.storage.files import (
    ResolvedFile,
    exists,
)
from leansvm.storage.paths import Location, format_gdal_path
lazy from leansvm.raster.opener import mount_file
lazy from leansvm.storage.environment import get_gdal_s3_options

logger = logging.getLogger(__name__)

_COMMON_OPTIONS = {
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # or a truncated JPEG reads as grey
    "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO",  # or GDAL leaves a file beside a .tar.gz
}
_OPENER_OPTIONS = {"GDAL_NUM_THREADS": "1"}  # GDAL's own threads cannot reach the opener
_NETWORK_OPTIONS = {
    "GDAL_HTTP_MAX_RETRY": 2,
    "GDAL_HTTP_RETRY_DELAY": 0.5,
    "GDAL_HTTP_CONNECTTIMEOUT": 20,
    "GDAL_HTTP_LOW_SPEED_TIME": 60,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # request each sidecar instead of listing a bucket
    # A long-lived worker must see a file that has changed.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/:/vsigs/:/vsiaz/",
}
# Other formats name further files, or have libraries of their own, so GDAL fetches them itself.
_OPENER_SUFFIXES = "", ".tif", ".tiff", ".gtif", ".jp2", ".img", ".bsq", ".bil", ".bip", ".dat"
# rasterio misreports the end of an opener's file, so world files and .prj would read as empty.
_OPENER_SIDECAR_SUFFIXES = ".xml", ".msk", ".hdr"


@contextmanager
def open_dataset(file: ResolvedFile, *, pixels_only: bool = False) -> Iterator[Any]:
    """Open `file` for the current thread. Read its pixels under `translate_pixel_errors`.

    With `pixels_only` the dataset may lack georeferencing, which is most of the cost of opening.
    """
    configure_gdal_logging()
    location = file.location
    logger.debug("opening %s", location)
    with ExitStack() as stack:
        mount = stack.enter_context(mount_file(file)) if uses_opener(file) else None
        options = _OPENER_OPTIONS if mount else _get_network_options(file)
        if pixels_only and location.suffix in (".tif", ".tiff"):
            options = options | {"GDAL_GEOREF_SOURCES": "NONE"}
        stack.enter_context(rasterio.Env(session=DummySession(), **_COMMON_OPTIONS, **options))
        gdal_name = location.format_gdal_name(format_gdal_path(location.address))
        try:
            yield stack.enter_context(_open_name(mount.gdal_name if mount else gdal_name, location))
        except UnicodeDecodeError as error:
            raise InputError(
                f"the metadata of {location}, or its .aux.xml, contains text that is not UTF-8: "
                f"{error.object[:60]!r}; correct or remove that text"
            ) from None
        finally:
            if mount:  # the root cause of any error, or a failure that GDAL ignored
                mount.raise_pending_error()


def uses_opener(file: ResolvedFile) -> bool:
    """Return whether leansvm reads the bytes of `file` for GDAL: if it is remote, or in a tar.

    GDAL's own tar reader misses long member names, such as those in a Sentinel-2 product.
    """
    location = file.location
    return (
        (location.is_remote or (location.member is not None and location.is_tar))
        and not location.subdataset
        and location.suffix in _OPENER_SUFFIXES
        and all(sidecar.location.suffix in _OPENER_SIDECAR_SUFFIXES for sidecar in file.sidecars)
    )


@contextmanager
def translate_pixel_errors(location: Location, window: Window) -> Iterator[None]:
    """Turn a rasterio error into a `ReadError` that names `location` and `window`."""
    try:
        yield
    except RasterioError as error:
        raise ReadError(
            f"cannot read {location} at row {window.row_off}, column {window.col_off}; it may be "
            f"truncated, damaged or still being copied ({error.__cause__ or error})"
        ) from None


def configure_gdal_logging() -> None:
    """Keep credentials out of GDAL's log, and accept rasters without georeferencing."""
    _install_log_filters()
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


def _get_network_options(file: ResolvedFile) -> dict[str, Any]:
    """Return GDAL's options for a `file` that it may fetch itself, as it does a VRT's sources."""
    if file.location.path and file.location.suffix != ".vrt":
        return {}
    locations = [part.location for part in (file, *file.list_sources())]
    may_use_s3 = any(location.in_bucket or location.is_gdal_only for location in locations)
    return _NETWORK_OPTIONS | (get_gdal_s3_options() if may_use_s3 else {})


def _open_name(gdal_name: str, location: Location) -> Any:
    """Open `gdal_name`, and name `location` in any error."""
    try:
        return rasterio.open(gdal_name)
    except RasterioError as error:
        if not (location.is_remote or exists(location.container)):
            raise NotFoundError(f"{location.container} does not exist") from None
        reason = str(error).replace(gdal_name, location.name)
        raise ReadError(f"cannot open {location} as a raster: {reason}") from None


@cache
def _install_log_filters() -> None:
    for name in ("rasterio._env", "rasterio._err", "rasterio._base", "rasterio.env"):
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_credentials(record.getMessage()), ()
    return True
