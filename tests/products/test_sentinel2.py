"""Real Sentinel-2 metadata."""

import shutil
from pathlib import Path

from leansvm.raster.discovery import discover_images
from leansvm.storage.paths import Location


def test_metadata_gives_offset_tile_and_date(data):
    for metadata in (data / "products/metadata").glob("*/MTD_MSIL2A.xml"):
        directory = shutil.copytree(
            metadata.parent, Path(metadata.parent.name), copy_function=shutil.copyfile
        )
        text = metadata.read_text()
        red = directory / (text.partition("_B04_10m<")[0].rpartition(">")[2] + "_B04_10m.jp2")
        directory.chmod(0o700)
        red.parent.mkdir(parents=True)
        red.touch()
        product = discover_images(Location.parse(directory))[0].product
        assert product.assets[0].bands[0].offset == (-0.1 if "_N02" not in directory.name else 0)
        assert product.tile in directory.name and f"{product.date:%Y%m%d}" in directory.name
