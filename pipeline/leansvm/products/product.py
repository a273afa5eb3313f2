"""The description that every product is reduced to, and helpers for reading its metadata."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any
lazy from xml.etree import ElementTree

from leansvm.errors import InputError
from leansvm.products.sensors import MaskRule
from leansvm.storage.files import ResolvedFile, find_files, is_directory, list_directory
from leansvm.storage.paths import Location


@dataclass(frozen=True)
class BandMetadata:
    """What a product declares about one band. For a field that is None, the file's header applies.

    Attributes:
        name: Its common name, such as `red`.
        token: The product's own name for it, such as `B04`.
        scale: Multiplies a raw value.
        offset: Is added after `scale`.
        nodata: The raw values that are not measurements.
    """

    name: str | None
    token: str | None = None
    scale: float | None = None
    offset: float | None = None
    nodata: tuple[float, ...] = ()


@dataclass(frozen=True)
class Asset:
    """A file of measurements. Unless it `is_default`, its `bands` are used only if named."""

    location: Location
    bands: tuple[BandMetadata, ...]
    is_default: bool = True


@dataclass(frozen=True)
class QualityFile:
    """A file whose `band_numbers` mask by `rule`. `mask: none` disables it if it `marks_clouds`."""

    location: Location
    rule: MaskRule
    band_numbers: tuple[int, ...] = (1,)
    marks_clouds: bool = True


@dataclass(frozen=True)
class OffsetCheck:
    """The pixels of `red` must show whether they still include Sentinel-2's offset.

    `is_claimed` is whether the catalogue says that they do, or None if it does not say.
    """

    red: Location
    is_claimed: bool | None


@dataclass(frozen=True, kw_only=True)
class Product:
    """One acquisition of one tile.

    Attributes:
        name: Its identifier.
        sensor: The name of its sensor, if that is a known one.
        date: The acquisition time.
        tile: The Sentinel-2 tile, or the Landsat path and row.
        acquisition: Is equal for all parts and reprocessings of one acquisition.
        part: Distinguishes the parts in which one acquisition may be delivered.
        baseline: The processing baseline; a later one sorts higher.
        processing_order: Sorts higher for a later copy of the same part and baseline.
        assets: Its files of measurements.
        quality_files: Its masks.
        files: The files whose versions determine its own; resolved, if discovery looked for them.
        identity: A JSON value that stands for the versions of files that are costly to resolve.
        absent_mask: The name of its cloud mask, if that is absent.
        cloud_polygons: Clouds as polygons, each a list of rings in the bands' CRS.
        offset_check: Is set if the metadata is unreliable about the offset.
    """

    name: str
    sensor: str | None
    date: datetime | None
    tile: str | None
    acquisition: str
    part: str = ""
    baseline: str
    processing_order: str = ""
    assets: tuple[Asset, ...]
    quality_files: tuple[QualityFile, ...] = ()
    files: tuple[ResolvedFile | Location, ...]
    identity: Any = None
    absent_mask: str | None = None
    cloud_polygons: tuple[Any, ...] = ()
    offset_check: OffsetCheck | None = None

    @property
    def locations(self) -> tuple[Location, ...]:
        """The locations of `files`."""
        return tuple(file if isinstance(file, Location) else file.location for file in self.files)

    @property
    def resolved_files(self) -> tuple[ResolvedFile, ...]:
        """Those of `files` that are resolved."""
        return tuple(file for file in self.files if isinstance(file, ResolvedFile))


class Directory:
    """The directory at `location`, in any resolved `archive`, which may contain products.

    On an HTTP server it has no `children`, and its files can only be requested by name.
    """

    def __init__(self, location: Location, *, archive: ResolvedFile | None = None) -> None:
        self.location, self.archive = location, archive
        is_listable = is_directory(location, archive=archive)
        self.children = list_directory(location, archive=archive) if is_listable else {}
        self.names = [child.name for child in self.children]

    def find_files(self, paths: Iterable[str]) -> dict[str, ResolvedFile]:
        """Resolve those of the relative `paths` that exist."""
        locations = {path: self.location / path for path in paths}
        files = find_files(locations.values(), archive=self.archive)
        return {path: files[location] for path, location in locations.items() if location in files}

    def find_prefixes(self, pattern: re.Pattern[str]) -> list[str]:
        """Return the distinct matches of `pattern` that start its files' names, or else its own."""
        matches = map(pattern.match, self.names or [self.location.name])
        return list(dict.fromkeys(match[0] for match in matches if match))


def read_xml(file: ResolvedFile) -> ElementTree.Element:
    """Return the root element of the metadata `file`."""
    try:
        return ElementTree.fromstring(file.read_bytes())
    except ElementTree.ParseError as error:
        raise InputError(
            f"cannot read {file}; it may be only partly downloaded ({error})"
        ) from None
