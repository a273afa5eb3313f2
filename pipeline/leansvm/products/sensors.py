"""Each sensor's bands and cloud masks, and what a file's name tells about its contents."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leansvm.arrays import Mask
from leansvm.model.schema import normalize_name
from leansvm.raster.dates import find_date


@dataclass(frozen=True)
class Sensor:
    """A sensor's bands, from each token such as `B04` to its name in STAC's eo extension.

    `default_bands` are used unless the user selects others; `optional_bands` only if named.
    """

    name: str
    default_bands: dict[str, str]
    optional_bands: dict[str, str]

    @property
    def all_bands(self) -> dict[str, str]:
        """The default bands, and then the optional ones."""
        return self.default_bands | self.optional_bands

    def get_common_name(self, token: str) -> str | None:
        """Return the common name of the band `token`, in any of its spellings."""
        names = {normalize_name(key): name for key, name in self.all_bands.items()}
        return names.get(normalize_name(token))


@dataclass(frozen=True)
class MaskRule:
    """Which codes of a mask exclude a pixel: `values`, any with one of `bits`, or else all but 0.

    `nodata` is the code that means that there is no image, rather than a cloud.
    """

    values: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()
    nodata: int | None = None

    def find_masked(self, codes: NDArray[Any]) -> Mask:
        """Return which of a mask's `codes` exclude their pixels."""
        if not (self.values or self.bits):
            return np.asarray(codes != 0)
        masked = np.zeros(codes.shape, bool)
        for value in self.values:
            masked |= codes == value
        if self.bits:
            integers = np.nan_to_num(codes).astype(np.int64) if codes.dtype.kind == "f" else codes
            bit_mask = np.uint64(sum(1 << bit for bit in set(self.bits))).astype(integers.dtype)
            masked |= (integers & bit_mask) != 0
        return masked


MSI = Sensor(
    "Sentinel-2",
    {
        "B02": "blue",
        "B03": "green",
        "B04": "red",
        "B05": "rededge071",
        "B06": "rededge075",
        "B07": "rededge078",
        "B08": "nir",
        "B8A": "nir08",
        "B11": "swir16",
        "B12": "swir22",
    },
    {"B01": "coastal", "B09": "nir09", "B10": "cirrus"},
)
OLI = Sensor(
    "Landsat 8 or 9",
    {"B2": "blue", "B3": "green", "B4": "red", "B5": "nir08", "B6": "swir16", "B7": "swir22"},
    {"B1": "coastal", "B9": "cirrus", "B10": "lwir11"},
)
TM = Sensor(
    "Landsat 4, 5 or 7",
    {"B1": "blue", "B2": "green", "B3": "red", "B4": "nir08", "B5": "swir16", "B7": "swir22"},
    {"B6": "lwir"},
)
SENSORS = {sensor.name: sensor for sensor in (MSI, OLI, TM)}
COMMON_NAMES = {name for sensor in SENSORS.values() for name in sensor.all_bands.values()}

SCL = MaskRule(values=(0, 1, 3, 8, 9, 10), nodata=0)
"""Sentinel-2: nodata, defective, cloud shadow, two classes of cloud, and cirrus."""
QA_PIXEL = MaskRule(bits=(0, 1, 2, 3, 4), nodata=1)
"""Landsat: nodata, dilated cloud, cirrus, cloud, and cloud shadow."""
FMASK = MaskRule(bits=(0, 1, 2, 3), nodata=255)
"""HLS: cirrus, cloud, adjacent to cloud, and cloud shadow."""

_SENSOR_PATTERNS = {
    r"(?<![A-Z0-9])(L[CO]0?[89]|HLS\.L30)": OLI,
    r"(?<![A-Z0-9])(LT0?[45]|LE0?7)": TM,
    r"(?<![A-Z0-9])(S2[A-D]_|HLS\.S30|T\d\d[A-Z]{3}_\d{8}T)": MSI,
}
_MASK_PATTERNS = {
    r"(?<![A-Z])SCL(?![A-Z])": SCL,
    r"QA_PIXEL": QA_PIXEL,
    r"HLS.*FMASK": FMASK,  # the Fmask program itself writes classes, not these bits
}
_QUALITY_PATTERN = re.compile(
    r"(?<![a-z])(udm2?|qa\d*|qc|quality|scl|fmask|(cloud_?)?mask|clouds?|(msk_)?(cld|snw)prb|aot"
    r"|wvp|tci|pvi)(?![a-z])(?![_-]?(free|less))",
    re.IGNORECASE,
)
_TERRAIN_PATTERN = re.compile(
    r"(?<![a-z])(d[est]m|elevation|slope|aspect|srtm)(?![a-z])", re.IGNORECASE
)


def is_band_name(name: str) -> bool:
    """Return whether `name` is a band's common name, or its token on some sensor."""
    is_token = any(sensor.get_common_name(name) for sensor in SENSORS.values())
    return is_token or normalize_name(name) in COMMON_NAMES


def is_quality_name(name: str | None) -> bool:
    """Return whether a file's or band's `name` denotes flags or a preview, not measurements."""
    return bool(_QUALITY_PATTERN.search(name or ""))


def parse_date(name: str) -> datetime | None:
    """Return the acquisition date in `name`. A terrain layer's is only a production date."""
    return None if _TERRAIN_PATTERN.search(name) else find_date(name)


def parse_sensor(name: str) -> Sensor | None:
    """Return the sensor that the `name` of a file or a STAC Item identifies."""
    return find_by_pattern(_SENSOR_PATTERNS, name.upper())


def parse_mask_rule(name: str) -> MaskRule | None:
    """Return the rule of the product's quality file that `name` identifies."""
    return find_by_pattern(_MASK_PATTERNS, name.upper())


def parse_tile(name: str) -> str | None:
    """Return the Sentinel-2 tile, or the Landsat path and row, in `name`."""
    if match := re.search(r"(?:(?<![A-Z0-9])T|^S2[A-D]_)(\d\d?[A-Z]{3})(?![A-Z0-9])", name):
        return f"T{match[1]:0>5}"
    match = re.search(r"L[COTE]0\d_L\w{3}_(\d{6})_", name)
    return match[1] if match else None


def find_by_pattern[Value](values: dict[str, Value], text: str) -> Value | None:
    """Return the first of `values` whose key, a regular expression, occurs in `text`."""
    return next((value for pattern, value in values.items() if re.search(pattern, text)), None)
