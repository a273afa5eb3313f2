"""Files that GDAL cannot read give an error that names them."""

from pathlib import Path

import pytest

from leansvm import InputError, classify_raster
from tests.deliveries import VALUES
from tests.world import write_raster


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("s.tif", {"compress": "deflate"}),
        ("s.tif", {}),
        ("s.img", {"driver": "ENVI"}),
        ("s.jp2", {"driver": "JP2OpenJPEG"}),
    ],
)
def test_truncated_file_fails_and_leaves_no_output(cli, model, name, profile):
    path = Path(write_raster(name, VALUES, **profile))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    cli(f"classify model.json --image {name} -o out/map.tif").assert_refused(name)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "metadata",
    [
        b'<GCPList><GCP Id="caf\xe9" Pixel="0" Line="0" X="0" Y="0"/></GCPList>',
        b'<PAMRasterBand band="1"><Description>caf\xe9</Description></PAMRasterBand>',
    ],
)
def test_non_utf8_metadata_is_reported(model, metadata):
    write_raster("s.tif", VALUES)
    Path("s.tif.aux.xml").write_bytes(b"<PAMDataset>" + metadata + b"</PAMDataset>")
    with pytest.raises(InputError, match=r"s\.tif.*not UTF-8: b'caf"):
        classify_raster(model, "s.tif", "map.tif")
