"""A map's codes, class names and colours reach GDAL."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio

from leansvm import InputError, classify_raster
from leansvm.config.options import ClassStyle
from leansvm.maps.metadata import apply_class_styles
from leansvm.model.schema import Class
from tests import world


@pytest.mark.parametrize("codes", [(1, 2, 3), (0, 7, 584), (-5, 0, 100_000)])
@pytest.mark.parametrize("has_sidecar", [True, False])
def test_gdal_reads_codes_names_and_colours(model, codes, has_sidecar):
    names = ["Forêt & <b>", 'say "x"', "=1+1"]
    model = model.with_classes(tuple(map(Class, codes, names, strict=True)))
    values, truth = world.make_pixels()
    scene = world.write_raster("scene.tif", values)
    classify_raster(model, scene, "map.tif", classes={"=1+1": {"colour": "#0a141e"}})
    assert "Forêt &amp; &lt;b&gt;" in Path("map.tif.aux.xml").read_text()
    if not has_sidecar:
        Path("map.tif.aux.xml").unlink()
    with rasterio.open("map.tif") as dataset:
        assert np.array_equal(dataset.read(1), np.array(codes)[truth - 1])
        assert dataset.nodata not in codes
        assert [dataset.tags(1)[f"CLASS_{code}"] for code in codes] == names
        assert min(codes) < 0 or dataset.colormap(1)[codes[2]] == (10, 20, 30, 255)


@pytest.mark.parametrize(
    ("key", "message"), [("town", "the classes are crop, water"), ("1", "two classes the name")]
)
def test_styles_reject_unknown_class_and_duplicate_name(key, message):
    with pytest.raises(InputError, match=message):
        apply_class_styles([Class(1, "crop"), Class(2, "water")], {key: ClassStyle(name="Water")})


def test_import_loads_no_raster_library():
    script = "import sys, leansvm.maps.metadata; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rasterio", "tifffile", "numba"} & set(modules)
