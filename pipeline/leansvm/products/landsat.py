"""Landsat 4 to 9, Collection 2, Level 2."""

import re

from leansvm.errors import InputError
from leansvm.products.product import Asset, BandMetadata, Directory, Product, QualityFile, read_xml
from leansvm.products.sensors import QA_PIXEL, MaskRule, Sensor, parse_sensor
from leansvm.raster.dates import find_date
from leansvm.storage.files import ResolvedFile
from leansvm.storage.paths import Location

PRODUCT_NAME = re.compile(r"L[COTE]0[45789]_L2S[PR]_\d{6}_\d{8}_\d{8}_02_\w\w")

_METADATA_SUFFIXES = "_MTL.xml", "_MTL.txt"
_LEVEL_1_PREFIX = "LEVEL1_"  # these groups repeat the keys of Level 2, with other values


def find_products(directory: Directory) -> list[Product]:
    """Return the products in `directory`. Without its MTL file, a product is only plain files."""
    products = []
    for name in directory.find_prefixes(PRODUCT_NAME):
        if files := directory.find_files(name + suffix for suffix in _METADATA_SUFFIXES):
            products.append(_describe_product(directory, name, next(iter(files.values()))))
    return products


def describe_saturation_file(location: Location, sensor: Sensor) -> QualityFile:
    """Describe the QA_RADSAT at `location`, which has a bit for each band of `sensor`, from 0."""
    bits = tuple(int(token[1:]) - 1 for token in sensor.default_bands)
    return QualityFile(location, MaskRule(bits=bits), marks_clouds=False)


def _describe_product(directory: Directory, name: str, metadata_file: ResolvedFile) -> Product:
    metadata, sensor = _read_metadata(metadata_file), parse_sensor(name)
    assert sensor is not None
    bands = {f"{name}_{band.token}.TIF": band for band in _describe_bands(sensor, metadata)}
    if not bands:
        raise InputError(f"{metadata_file} gives no reflectance; it may be only partly downloaded")
    mask_path, saturation_path = f"{name}_QA_PIXEL.TIF", f"{name}_QA_RADSAT.TIF"
    files = directory.find_files([*bands, mask_path, saturation_path])
    quality_files = []
    if mask := files.get(mask_path):
        quality_files.append(QualityFile(mask.location, QA_PIXEL))
    if saturation := files.get(saturation_path):
        quality_files.append(describe_saturation_file(saturation.location, sensor))
    platform, _, tile, acquisition_date, processing_date, *_ = name.split("_")
    default_names = sensor.default_bands.values()
    return Product(
        name=name,
        sensor=sensor.name,
        date=find_date(metadata.get("DATE_ACQUIRED", acquisition_date)),
        tile=tile,
        acquisition=f"{platform} {tile} {acquisition_date}",
        baseline="02",
        processing_order=processing_date,
        assets=tuple(
            Asset(files[path].location, (band,), is_default=band.name in default_names)
            for path, band in bands.items()
            if path in files
        ),
        quality_files=tuple(quality_files),
        files=(metadata_file, *files.values()),
        absent_mask=None if mask else mask_path,
    )


def _describe_bands(sensor: Sensor, metadata: dict[str, str]) -> list[BandMetadata]:
    """Return the bands of `sensor` for which `metadata` has a scale and an offset."""
    bands = []
    for token, name in sensor.all_bands.items():
        if name.startswith("lwir"):
            prefix, key = "ST", f"TEMPERATURE_{{}}_BAND_ST_{token}"
        else:
            prefix, key = "SR", f"REFLECTANCE_{{}}_BAND_{token[1:]}"
        scale, offset = metadata.get(key.format("MULT")), metadata.get(key.format("ADD"))
        if scale and offset:
            bands.append(BandMetadata(name, f"{prefix}_{token}", float(scale), float(offset), (0,)))
    return bands


def _read_metadata(file: ResolvedFile) -> dict[str, str]:
    """Return the keys and values of an MTL `file`, without those of Level 1."""
    if file.location.suffix == ".xml":
        groups = (group for group in read_xml(file) if not group.tag.startswith(_LEVEL_1_PREFIX))
        return {element.tag: element.text or "" for group in groups for element in group}
    text = file.read_bytes().decode(errors="replace")
    level_2_text = re.sub(rf"(?s)\bGROUP = ({_LEVEL_1_PREFIX}\w+).*?END_GROUP = \1", "", text)
    return dict(re.findall(r'(\w+) = "?([^"\s]+)"?\s', level_2_text))
