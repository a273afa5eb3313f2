"""A map's metadata: its companion files, georeferencing, and class names and colours.

A run with nothing to do imports this module, so the heavy libraries are imported lazily.
"""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.etree.ElementTree import Element, SubElement, fromstring, indent, tostring
lazy from html import escape
lazy from tempfile import TemporaryDirectory

from msgspec.structs import replace
lazy import numpy as np
lazy import rasterio
lazy import tifffile
lazy from numpy.typing import NDArray
lazy from rasterio.crs import CRS

from leansvm.config.options import ClassifyOptions, ClassStyle
from leansvm.errors import InputError, format_list
from leansvm.storage.files import ResolvedFile
lazy from leansvm.model.schema import Class, clean_label, normalize_label
lazy from leansvm.raster.dataset import configure_gdal_logging, open_dataset
lazy from leansvm.raster.grid import Grid

logger = logging.getLogger(__name__)

_COMPANION_SUFFIXES = {
    "confidence": ".confidence.tif",
    "novelty": ".novelty.tif",
    "probabilities": ".probabilities.tif",
    "quicklook": ".png",
}

# The conventional colour in land-cover maps of a class that has the keyword in its name.
_COLOURS_BY_KEYWORD = {
    "water": "#3b78c3",
    "forest": "#1f6b3a",
    "urban": "#c8433b",
    "developed": "#c8433b",
    "crop": "#e6c84f",
    "agriculture": "#e6c84f",
    "grass": "#9fcf6e",
    "herbaceous": "#9fcf6e",
    "pasture": "#9fcf6e",
    "bare": "#b59a78",
    "barren": "#b59a78",
    "wetland": "#58b0a6",
    "shrub": "#8a8f3c",
}
_CHANNEL_LEVELS = range(40, 241, 25)  # of red, green and blue: 729 colours, none black or white

# Followed by a class's code, these name the band's metadata items for its name and its label.
_CLASS_PREFIX, _LABEL_PREFIX = "CLASS_", "LABEL_"
# The TIFF tags of pixel scale, tie points, transformation, the three GeoKey lists, and RPCs.
_GEOREFERENCING_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_MAX_CATEGORY_COUNT = 4_096  # `CategoryNames` has an entry for every code up to the highest
# Each column of the raster attribute table: its name, GDALRATFieldType and GDALRATFieldUsage.
_ATTRIBUTES = [("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8)]


class Georeferencing(NamedTuple):
    """Georeferencing as TIFF `tags`, and `sidecar_elements` for whatever tags cannot hold."""

    tags: list[Any]
    sidecar_elements: list[Element]

    @classmethod
    def from_grid(cls, grid: Grid) -> Self:
        """Return the georeferencing of `grid`, as GDAL encodes it in a raster of one pixel."""
        configure_gdal_logging()
        profile: dict[str, Any] = {"width": 1, "height": 1, "count": 1, "dtype": "uint8"}
        profile |= {"transform": grid.transform} if grid.is_georeferenced else {"gcps": grid.gcps}
        crs = grid.crs or (CRS() if grid.gcps else None)
        with TemporaryDirectory() as directory:
            path, sidecar_path = Path(directory, "pixel.tif"), Path(directory, "pixel.tif.aux.xml")
            rasterio.open(path, "w", "GTiff", crs=crs, rpcs=grid.rpcs, **profile).close()
            with tifffile.TiffFile(path) as tiff:
                all_tags = tiff.pages.first.tags
                tags = [tag.astuple() for tag in all_tags if tag.code in _GEOREFERENCING_TAGS]
            if not sidecar_path.exists():
                return cls(tags, [])
            logger.info("GeoTIFF tags cannot hold the georeferencing; adding it to the .aux.xml")
            # rasterio frees the points' ids before GDAL copies them, so they can be any bytes.
            text = re.sub(rb'<GCP Id="[^"]*"', b'<GCP Id=""', sidecar_path.read_bytes())
            return cls(tags, list(fromstring(text)))


def get_companion_suffixes(options: ClassifyOptions) -> dict[str, str]:
    """Return what follows the map's stem in each companion file that `options` request, by name."""
    return {name: suffix for name, suffix in _COMPANION_SUFFIXES.items() if getattr(options, name)}


def list_class_keys(class_: Class) -> list[str]:
    """Return the normalised name of `class_`, and its label if it has been renamed."""
    return [normalize_label(text) for text in (class_.name, class_.label) if text]


def apply_class_styles(
    classes: Sequence[Class], styles: Mapping[str, ClassStyle]
) -> tuple[Class, ...]:
    """Return `classes` with the names and colours in `styles`, which are keyed by name or code."""
    indices = {str(class_.code): index for index, class_ in enumerate(classes)}
    for index, class_ in enumerate(classes):
        indices |= dict.fromkeys(list_class_keys(class_), index)
    styled_classes = list(classes)
    for key, style in styles.items():
        if (normalized_key := normalize_label(key.strip())) not in indices:
            names = format_list(class_.name for class_ in classes)
            raise InputError(f"classes names {key}, but the classes are {names}")
        index = indices[normalized_key]
        styled_classes[index] = _apply_style(styled_classes[index], style)
    name_counts = Counter(normalize_label(class_.name) for class_ in styled_classes)
    for class_ in styled_classes:
        if class_.label and name_counts[normalize_label(class_.name)] > 1:
            raise InputError(
                f"classes gives two classes the name {class_.name}; expected distinct names"
            )
    return tuple(styled_classes)


def assign_colours(classes: Sequence[Class]) -> list[str]:
    """Return a colour for each of `classes`: the user's, a conventional one, or a distinct one."""
    colours = [class_.colour or "" for class_ in classes]
    for index, class_ in enumerate(classes):
        unused_matches = (
            colour
            for keyword, colour in _COLOURS_BY_KEYWORD.items()
            if keyword in class_.name.casefold() and colour not in colours
        )
        colours[index] = colours[index] or next(unused_matches, "")
    return list(_fill_distinct_colours(tuple(colours)))


def build_colour_map(dtype: str, classes: Sequence[Class]) -> NDArray[np.uint16] | None:
    """Return the TIFF colour map of `classes`, or None if there are none or `dtype` is signed."""
    if not classes or np.dtype(dtype).kind != "u":
        return None
    colour_map = np.zeros((3, np.iinfo(dtype).max + 1), np.uint16)
    for class_, colour in zip(classes, assign_colours(classes), strict=True):
        colour_map[:, class_.code] = np.multiply(_parse_rgb(colour), 257)  # from 8 bits to 16
    return colour_map


def render_gdal_metadata(band_names: Sequence[str], classes: Sequence[Class]) -> bytes:
    """Return the XML of the GDAL_METADATA tag, with `band_names` and the first band's `classes`."""
    root = Element("GDALMetadata")
    for band_index, band_name in enumerate(band_names):
        _add_item(root, "DESCRIPTION", band_name, band_index, role="description")
    for class_ in classes:
        _add_item(root, f"{_CLASS_PREFIX}{class_.code}", class_.name, 0)
        if class_.label:
            _add_item(root, f"{_LABEL_PREFIX}{class_.code}", class_.label, 0)
    if classes:
        item = SubElement(
            root, "Item", name="DEFAULT_RASTER_ATTRIBUTE_TABLE", sample="0", role="rat"
        )
        _add_attribute_table(item, classes)
    return tostring(root, encoding="unicode").encode()


def render_sidecar(georeferencing: Georeferencing, classes: Sequence[Class]) -> bytes:
    """Return the `.aux.xml` file with what `georeferencing` has beyond tags, and with `classes`.

    QGIS, and GDAL before 3.12, read the class names from this file.
    """
    root = Element("PAMDataset")
    root.extend(georeferencing.sidecar_elements)
    if names := {class_.code: class_.name for class_ in classes}:
        band = SubElement(root, "PAMRasterBand", band="1")
        if min(names) >= 0 and max(names) < _MAX_CATEGORY_COUNT:
            categories = SubElement(band, "CategoryNames")
            for code in range(max(names) + 1):
                _add_text_element(categories, "Category", names.get(code, ""))
        _add_attribute_table(band, classes)
    indent(root)
    return tostring(root, encoding="unicode").encode()


def read_classes(file: ResolvedFile) -> list[Class]:
    """Return the classes in the metadata of the map in `file`: none unless leansvm wrote it."""
    with open_dataset(file) as dataset:
        tags = dataset.tags(1)
    codes = (key.removeprefix(_CLASS_PREFIX) for key in tags if key.startswith(_CLASS_PREFIX))
    return [
        Class(int(code), tags[_CLASS_PREFIX + code], label=tags.get(_LABEL_PREFIX + code))
        for code in codes
        if code.lstrip("-").isdigit()
    ]


def _apply_style(class_: Class, style: ClassStyle) -> Class:
    """Return `class_` with `style`. A renamed class keeps its original name as its `label`."""
    class_ = replace(class_, colour=style.colour or class_.colour)
    name = clean_label(style.name)
    return replace(class_, name=name, label=class_.label or class_.name) if name else class_


@lru_cache(8)  # a job repeats the call for each of its maps
def _fill_distinct_colours(colours: tuple[str, ...]) -> tuple[str, ...]:
    """Replace each empty string in `colours` by the colour furthest from all that are in use."""
    result = list(colours)
    candidates = np.array(list(product(_CHANNEL_LEVELS, repeat=3)))
    for index in (index for index, colour in enumerate(colours) if not colour):
        used = [_parse_rgb(colour) for colour in ["#ffffff", "#000000", *result] if colour]
        distances = np.square(candidates[:, None] - used).sum(axis=2).min(axis=1)
        result[index] = "#" + bytes(candidates[distances.argmax()].tolist()).hex()
    return tuple(result)


def _parse_rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour.removeprefix("#")))


def _add_text_element(parent: Element, tag: str, value: object, /, **attributes: str) -> None:
    """Add an element that contains `value`, without the control characters that XML forbids."""
    SubElement(parent, tag, attributes).text = re.sub(r"[\x00-\x1f]", " ", str(value))


def _add_item(root: Element, name: str, text: str, band_index: int, **attributes: str) -> None:
    """Add a metadata item to a band. `text` is escaped twice, since GDAL unescapes it twice."""
    escaped = escape(text, quote=False)
    _add_text_element(root, "Item", escaped, name=name, sample=str(band_index), **attributes)


def _add_attribute_table(parent: Element, classes: Sequence[Class]) -> None:
    """Add the raster attribute table, with the code, name and colour of each of `classes`."""
    table = SubElement(parent, "GDALRasterAttributeTable", tableType="thematic")
    for index, attribute in enumerate(_ATTRIBUTES):
        definition = SubElement(table, "FieldDefn", index=str(index))
        for tag, value in zip(("Name", "Type", "Usage"), attribute, strict=True):
            _add_text_element(definition, tag, value)
    for index, (class_, colour) in enumerate(zip(classes, assign_colours(classes), strict=True)):
        row = SubElement(table, "Row", index=str(index))
        for value in (class_.code, class_.name, *_parse_rgb(colour)):
            _add_text_element(row, "F", value)
