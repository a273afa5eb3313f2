"""Real Landsat metadata."""

import shutil
from pathlib import Path

from leansvm.raster.discovery import discover_images
from leansvm.storage.paths import Location


def test_metadata_gives_scale_offset_and_common_names(data):
    for metadata in (data / "products/metadata").glob("*_MTL.xml"):
        name = metadata.name.removesuffix("_MTL.xml")
        Path(name).mkdir()
        shutil.copy(metadata, name)
        Path(name, f"{name}_SR_B4.TIF").touch()
        (band,) = discover_images(Location.parse(name))[0].product.assets[0].bands
        expected = "red" if name.startswith("LC") else "nir08"
        assert (band.name, band.scale, band.offset) == (expected, 2.75e-5, -0.2)
    assert len(list(Path().glob("L*"))) == 6
