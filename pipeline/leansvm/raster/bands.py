"""A raster file and its bands, as its header describes them."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, Interleaving, MaskFlags

from leansvm.errors import InputError, ReadError
from leansvm.model.schema import Feature, is_descriptive_name
from leansvm.products.sensors import MaskRule, is_quality_name, parse_date, parse_sensor
from leansvm.raster.dataset import open_dataset, translate_pixel_errors, uses_opener
from leansvm.raster.dates import find_date
from leansvm.raster.grid import Grid
from leansvm.raster.windows import scatter_windows
from leansvm.storage.files import (
    WORLD_FILES,
    ResolvedFile,
    add_sidecars,
)
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_BAND_TOKEN = re.compile(
    r"(?<![a-z0-9])(?:s[rt]_)?b\d{1,2}a?(?:_vcid_\d)?(?![a-z0-9])", re.IGNORECASE
)
_MAX_LISTED_SUBDATASETS = 12
_OPAQUE_VALUES = 255, 32_767, 65_535
_MIN_OPAQUE_FRACTION = 0.7  # of an alpha band's nonzero pixels; measurements seldom saturate
_ALPHA_SAMPLE_SIZE = 500_000  # nonzero pixels, enough to estimate that fraction
_ALPHA_WINDOW_SIDE = 256


@dataclass(frozen=True, eq=False)
class Raster:
    """The header of one raster file.

    Attributes:
        file: The version of the file that the header belongs to.
        grid: Its size and georeferencing.
        band_count: Its bands, without any alpha band.
        block_shape: The height and width of its tiles or strips.
        block_bytes: The size of what GDAL decodes at once.
        alpha_band: The number of a band that holds transparency.
        has_mask_band: Whether GDAL has a mask for it other than nodata or alpha.
        key: Identifies this header in every process.
    """

    file: ResolvedFile
    grid: Grid
    band_count: int
    block_shape: tuple[int, int]
    block_bytes: int
    alpha_band: int | None
    has_mask_band: bool
    key: bytes = field(default_factory=lambda: os.urandom(8))

    @property
    def location(self) -> Location:
        """The file's name."""
        return self.file.location


@dataclass(frozen=True)
class MaskBand:
    """Band `number` of `raster`, whose values mask the pixels of other bands by `rule`."""

    raster: Raster
    number: int
    dtype: str
    rule: MaskRule
    nodata: float | None = None


@dataclass(frozen=True, eq=False)
class MaskPolygons:
    """`polygons` that mask pixels, each a list of rings in `crs`."""

    polygons: tuple[Any, ...]
    crs: str | None


@dataclass(frozen=True)
class Band:
    """One band of a raster, and how to read it as a feature.

    Attributes:
        raster: Its file.
        number: Its number in that file, from 1.
        dtype: The type of its raw values.
        nodata: The raw value that the file declares as missing.
        scale: Multiplies a raw value.
        offset: Is added after `scale`.
        feature: Its name and position in the scene.
        description: GDAL's description of it.
        alias: Another name that selects it, such as a product's own.
        sensor: The name of its sensor, if known.
        date: When it was acquired, if known.
        product_nodata: The raw values that its product uses for nodata and saturation.
        masks: What masks its pixels.
        is_default: Whether it is used without being named.
        image_index: The index of its image in the scene.
    """

    raster: Raster
    number: int
    dtype: str
    nodata: float | None
    scale: float
    offset: float
    feature: Feature
    description: str | None = None
    alias: str | None = None
    sensor: str | None = None
    date: datetime | None = None
    product_nodata: tuple[float, ...] = ()
    masks: tuple[MaskBand | MaskPolygons, ...] = ()
    is_default: bool = True
    image_index: int = 0

    @property
    def declares_nodata(self) -> bool:
        """Whether its file or its product declares which pixels are missing."""
        has_mask = self.raster.has_mask_band or bool(self.raster.alpha_band)
        return has_mask or self.nodata is not None or bool(self.product_nodata)


def read_bands(file: ResolvedFile) -> list[Band]:
    """Return the bands of `file`, named by their descriptions or else by a token in its name."""
    bands = _read_header(file)
    grid = bands[0].raster.grid
    if uses_opener(file) and not (grid.is_georeferenced or grid.gcps):
        logger.debug("%s has no georeferencing; looking for a world file", file)
        return _read_header(add_sidecars(file, WORLD_FILES))
    return bands


def read_single_band(file: ResolvedFile, role: str) -> Band:
    """Return the only band of `file`. `role`, such as "a map", describes it in an error."""
    bands = read_bands(file)
    if len(bands) > 1:
        raise InputError(
            f"{file} has {len(bands)} bands, but {role} has one; "
            "give that band as a file or VRT of its own"
        )
    return bands[0]


def _read_header(file: ResolvedFile) -> list[Band]:
    """Return the bands of `file`, without any alpha band."""
    location = file.location
    with open_dataset(file) as dataset:
        _check_readable(dataset, file)
        raster = _describe_raster(dataset, file)
        descriptions, is_good = dataset.descriptions, _read_bad_band_list(dataset)
        dtypes, nodata_values = dataset.dtypes, dataset.nodatavals
        scales, offsets = dataset.scales, dataset.offsets
    tokens, sensor = _BAND_TOKEN.findall(location.stem), parse_sensor(location.name)
    is_multiband = raster.band_count > 1
    token = tokens[0] if len(tokens) == 1 and not is_multiband else None
    dates = _find_band_dates(location, descriptions)
    return [
        Band(
            raster,
            index + 1,
            dtypes[index],
            nodata_values[index],
            scales[index],
            offsets[index],
            Feature(description.strip() if is_descriptive_name(description) else token, 1),
            description=description,
            alias=token or _parse_token(description or ""),
            sensor=sensor.name if sensor else None,
            date=dates[index],
            is_default=is_good[index] and not (is_multiband and is_quality_name(description)),
        )
        for index, description in enumerate(descriptions)
        if index + 1 != raster.alpha_band
    ]


def _check_readable(dataset: Any, file: ResolvedFile) -> None:
    """Reject a container of subdatasets, complex values, and a truncated ENVI file."""
    if not dataset.count:
        # rasterio's `subdatasets` drops the quotes that some of the names need.
        tags = dataset.tags(ns="SUBDATASETS")
        names = [name for key, name in tags.items() if key.endswith("_NAME")]
        flags = " ".join(
            f"--image '{name.replace(dataset.name, str(file))}'"
            for name in names[:_MAX_LISTED_SUBDATASETS]
        )
        raise InputError(f"{file} contains subdatasets, not bands; name those to use: {flags}")
    if any("complex" in dtype for dtype in dataset.dtypes):
        raise InputError(f"{file} contains complex numbers; convert them to amplitudes first")
    if dataset.driver == "ENVI" and not (file.location.is_gdal_only or file.location.subdataset):
        value_count = dataset.count * dataset.height * dataset.width
        expected_size = value_count * np.dtype(dataset.dtypes[0]).itemsize
        is_compressed = dataset.tags(ns="ENVI").get("file_compression") == "1"
        if file.size < expected_size and not is_compressed:
            raise ReadError(
                f"{file} has {file.size:,} bytes; expected {expected_size:,} from its header, "
                "so it may be truncated"
            )


def _describe_raster(dataset: Any, file: ResolvedFile) -> Raster:
    flags, (height, width) = dataset.mask_flag_enums[0], dataset.block_shapes[0]
    has_mask_band = not flags or (MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags)
    bands_per_block = dataset.count if dataset.interleaving == Interleaving.pixel else 1
    grid = Grid.from_dataset(dataset)
    alpha_band = _find_alpha_band(dataset, grid, file.location)
    return Raster(
        file,
        grid,
        band_count=dataset.count - bool(alpha_band),
        block_shape=(height, width),
        block_bytes=height * width * bands_per_block * np.dtype(dataset.dtypes[0]).itemsize,
        alpha_band=alpha_band,
        has_mask_band=has_mask_band,
    )


def _find_alpha_band(dataset: Any, grid: Grid, location: Location) -> int | None:
    """Return the band tagged as alpha, unless it holds measurements, as near infrared often does.

    Real alpha is mostly fully opaque wherever it is not zero.
    """
    if ColorInterp.alpha not in dataset.colorinterp:
        return None
    number: int = dataset.colorinterp.index(ColorInterp.alpha) + 1
    nonzero_count = opaque_count = 0
    for window in scatter_windows(grid.window, _ALPHA_WINDOW_SIDE, _ALPHA_WINDOW_SIDE):
        with translate_pixel_errors(location, window):
            values = dataset.read(number, window=window)
        nonzero_count += int(np.count_nonzero(values))
        opaque_count += int(np.isin(values, _OPAQUE_VALUES).sum())
        if nonzero_count > _ALPHA_SAMPLE_SIZE:
            break
    if opaque_count >= _MIN_OPAQUE_FRACTION * nonzero_count:
        return number
    logger.info("band %d of %s is tagged as alpha, but holds measurements", number, location)
    return None


def _read_bad_band_list(dataset: Any) -> list[bool]:
    """Return whether each band is good. An ENVI header lists those without signal."""
    text = dataset.tags(ns="ENVI").get("bbl", "") if dataset.driver == "ENVI" else ""
    is_good = [float(number) != 0 for number in re.findall(r"\d[\d.e+-]*", text)]
    return is_good if len(is_good) == dataset.count else [True] * dataset.count


def _parse_token(description: str) -> str | None:
    """Return `B4` from GDAL's Sentinel-2 `description`, `B4, central wavelength 665 nm`."""
    match = _BAND_TOKEN.match(description)
    return match[0] if match and description[match.end() :].startswith(",") else None


def _find_band_dates(
    location: Location, descriptions: Sequence[str | None]
) -> list[datetime | None]:
    """Return each band's date: the file name's, unless `descriptions` are of a time series."""
    file_date = parse_date(location.name)
    band_dates = [find_date(description) for description in descriptions]
    is_series = len(set(band_dates) - {None}) > 1
    return band_dates if is_series else [file_date or band_date for band_date in band_dates]
