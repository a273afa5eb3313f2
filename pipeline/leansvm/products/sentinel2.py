"""Sentinel-2 Level 2A and Level 1C, as SAFE directories."""

import re
from dataclasses import replace
lazy from xml.etree.ElementTree import Element

from leansvm.errors import InputError
from leansvm.products.product import Asset, BandMetadata, Directory, Product, QualityFile, read_xml
from leansvm.products.sensors import MSI, SCL, MaskRule, parse_tile
from leansvm.raster.dates import find_date
from leansvm.storage.files import ResolvedFile

PRODUCT_NAME = re.compile(r"S2[A-D]_MSIL(1C|2A)_\w+(\.SAFE)?|.*\.SAFE")
NODATA = 0, 65_535
"""The raw values for no image and for saturation, neither of which the files declare."""

_METADATA_NAMES = "MTD_MSIL2A.xml", "MTD_MSIL1C.xml"
_TOKENS_BY_BAND_ID = "B01 B02 B03 B04 B05 B06 B07 B08 B8A B09 B10 B11 B12".split()  # noqa: SIM905
_IMAGE_PATH = re.compile(r".*_(?P<token>B\w\w|SCL)(?:_(?P<metres>\d+)m)?\.jp2")
_CLOUD_RASTER, _CLOUD_POLYGONS = "MSK_CLASSI_B00.jp2", "MSK_CLOUDS_B00.gml"  # new and old Level 1C
_CLOUD_BAND_NUMBERS = 1, 2  # opaque cloud and cirrus; the third band is snow

type _ImageFiles = dict[str, dict[int, ResolvedFile]]
"""A product's images by token, and then by resolution in metres."""


def find_products(directory: Directory) -> list[Product]:
    """Return the product that `directory` is, if it is one."""
    has_metadata = any(name in directory.names for name in _METADATA_NAMES)
    if not (has_metadata or PRODUCT_NAME.fullmatch(directory.location.name)):
        return []
    if files := directory.find_files(_METADATA_NAMES):
        return [_describe_product(directory, next(iter(files.values())))]
    if directory.location.suffix == ".safe" or not directory.names:
        raise InputError(
            f"{directory.location} has no {' or '.join(_METADATA_NAMES)}, so it is incomplete; "
            "download it again, or give a subdirectory of band files, such as IMG_DATA/R10m"
        )
    return []


def _describe_product(directory: Directory, metadata_file: ResolvedFile) -> Product:
    root, is_level_2 = read_xml(metadata_file), "L2A" in metadata_file.location.name

    def get_text(tag: str) -> str:
        if not (text := root.findtext(f".//{tag}")):
            raise InputError(f"{metadata_file} lacks the element {tag}; download it again")
        return text.strip()

    elements = (element for element in root.iter() if element.tag.startswith("IMAGE_FILE"))
    paths = [f"{element.text}.jp2".strip() for element in elements]
    images = _find_images(directory, paths)
    band_files = {
        token: images[token][min(images[token])] for token in MSI.all_bands if token in images
    }
    divisor = float(get_text("BOA_QUANTIFICATION_VALUE" if is_level_2 else "QUANTIFICATION_VALUE"))
    offsets = {
        _TOKENS_BY_BAND_ID[int(element.attrib["band_id"])]: float(element.text or 0)
        for element in root.iter("BOA_ADD_OFFSET" if is_level_2 else "RADIO_ADD_OFFSET")
    }
    assets = []
    for token, file in band_files.items():
        offset = offsets.get(token, 0) / divisor
        band = BandMetadata(MSI.all_bands[token], token, 1 / divisor, offset, NODATA)
        assets.append(Asset(file.location, (band,), is_default=token in MSI.default_bands))
    name, start_time = get_text("PRODUCT_URI").removesuffix(".SAFE"), get_text("PRODUCT_START_TIME")
    tile, granule = parse_tile(name), paths[0].partition("/IMG_DATA")[0] if paths else ""
    product = Product(
        name=name,
        sensor=MSI.name,
        date=find_date(start_time),
        tile=tile,
        acquisition=f"{name[:10]} {tile} {start_time[:19]}",
        part=granule,  # which is named after its datastrip
        baseline=root.findtext(".//PROCESSING_BASELINE", ""),
        processing_order=f"{root.findtext('.//GENERATION_TIME')} {name}",
        assets=tuple(assets),
        files=(metadata_file, *band_files.values()),
    )
    if is_level_2:
        return _add_level_2_mask(product, images)
    return _add_level_1_mask(product, directory, f"{granule}/QI_DATA/" if paths else "")


def _find_images(directory: Directory, paths: list[str]) -> _ImageFiles:
    """Resolve those of `paths` that are bands or the scene classification."""
    matches = {path: match for path in paths if (match := _IMAGE_PATH.fullmatch(path))}
    images: _ImageFiles = {}
    for path, file in directory.find_files(matches).items():
        token, metres = matches[path].group("token", "metres")
        images.setdefault(token, {})[int(metres or 0)] = file
    return images


def _add_level_2_mask(product: Product, images: _ImageFiles) -> Product:
    """Add the scene classification whose resolution is nearest to that of the finest band."""
    if "SCL" not in images:
        return replace(product, absent_mask="SCL")
    finest = min((min(images[token]) for token in MSI.default_bands if token in images), default=0)
    file = images["SCL"][min(images["SCL"], key=lambda metres: abs(metres - finest))]
    mask = QualityFile(file.location, SCL)
    return replace(product, quality_files=(mask,), files=(*product.files, file))


def _add_level_1_mask(product: Product, directory: Directory, prefix: str) -> Product:
    """Add the cloud raster, or else the cloud polygons, from the subdirectory `prefix`."""
    files = directory.find_files([prefix + _CLOUD_RASTER, prefix + _CLOUD_POLYGONS])
    product = replace(product, files=(*product.files, *files.values()))
    if file := files.get(prefix + _CLOUD_RASTER):
        mask = QualityFile(file.location, MaskRule(), _CLOUD_BAND_NUMBERS)
        return replace(product, quality_files=(mask,))
    if file := files.get(prefix + _CLOUD_POLYGONS):
        polygons = read_xml(file).iterfind(".//{*}Polygon")
        return replace(product, cloud_polygons=tuple(map(_parse_rings, polygons)))
    return replace(product, absent_mask=_CLOUD_RASTER)


def _parse_rings(polygon: Element) -> list[list[tuple[float, float]]]:
    """Return the (x, y) vertices of each ring of a GML `polygon`."""
    rings = []
    for ring in polygon.iterfind(".//{*}posList"):
        numbers = [float(word) for word in (ring.text or "").split()]
        dimension = int(ring.get("srsDimension", 2))
        rings.append(list(zip(numbers[::dimension], numbers[1::dimension], strict=True)))
    return rings
