"""Harmonized Landsat and Sentinel-2: the L30 and S30 granules."""

import re

from leansvm.products.product import Asset, BandMetadata, Directory, Product, QualityFile
from leansvm.products.sensors import FMASK, parse_sensor, parse_tile
from leansvm.raster.dates import find_date

PRODUCT_NAME = re.compile(r"HLS\.[LS]30\.T\d\d[A-Z]{3}\.\d{7}T\d{6}\.v\d\.\d")

_REFLECTANCE_SCALE, _CELSIUS_SCALE = 1e-4, 1e-2  # fixed, though not every copy declares them
_NODATA = -9_999, 12_000  # fill, and saturated


def find_products(directory: Directory) -> list[Product]:
    """Return the granules that have at least one band in `directory`."""
    names = directory.find_prefixes(PRODUCT_NAME)
    return [product for name in names if (product := _describe_product(directory, name)).assets]


def describe_band(name: str, token: str) -> BandMetadata:
    """Return the metadata of the band with the common `name` and the sensor's `token`."""
    scale = _CELSIUS_SCALE if "lwir" in name else _REFLECTANCE_SCALE
    return BandMetadata(name, token, scale, 0.0, _NODATA)


def _describe_product(directory: Directory, name: str) -> Product:
    sensor, mask_path = parse_sensor(name), f"{name}.Fmask.tif"
    assert sensor is not None
    tokens = {f"{name}.B{token[1:]:0>2}.tif": token for token in sensor.all_bands}
    files = directory.find_files([*tokens, mask_path])
    mask = files.get(mask_path)
    acquisition, _, version = name.rpartition(".v")
    return Product(
        name=name,
        sensor=sensor.name,
        date=find_date(name),
        tile=parse_tile(name),
        acquisition=acquisition,
        baseline=version,
        assets=tuple(
            Asset(
                files[path].location,
                (describe_band(sensor.all_bands[token], token),),
                is_default=token in sensor.default_bands,
            )
            for path, token in tokens.items()
            if path in files
        ),
        quality_files=(QualityFile(mask.location, FMASK),) if mask else (),
        files=tuple(files.values()),
        absent_mask=None if mask else mask_path,
    )
