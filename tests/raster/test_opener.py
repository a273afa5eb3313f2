"""Remote rasters give the same pixels, fetch each byte once, and ignore no failure."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from leansvm import InputError
from leansvm.storage.files import write_bytes
from tests import world
from tests.deliveries import TRUTH, VALUES
from tests.raster.scenes import classify_image
from tests.world import write_raster

NODATA_SIDECAR = (
    '<PAMDataset><PAMRasterBand band="3"><NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>'
)


@pytest.mark.parametrize(
    "storage",
    [
        {"driver": "COG", "blocksize": 128, "interleave": "pixel"},
        {"tiled": True, "interleave": "band"},
        {"compress": "lzw"},
    ],
)
def test_each_byte_is_fetched_once_in_few_requests(model, server, storage):
    values, truth = world.make_pixels(700, 700)
    size = Path(write_raster("s.tif", values, **storage)).stat().st_size
    assert np.array_equal(classify_image(model, f"{server.url}/s.tif", chunk_size=256), truth)
    requests = server.pop_requests()
    assert len(requests) < 50 and sum(sent for _, sent, _ in requests) <= size
    assert [status for status, _, _ in requests].count(404) == 2


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("s.jp2", {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
        ("s.img", {"driver": "ENVI"}),
        ("s.tif", {"profile": "BASELINE", "tfw": "YES"}),
        ("a b;c!d.tif", {}),
    ],
)
def test_other_formats_are_read_with_their_sidecars(model, server, name, profile):
    write_raster(Path(name).absolute(), VALUES, **profile)
    Path("s.tif.aux.xml").unlink(missing_ok=True)
    for image in (name, f"{server.url}/{name}"):
        assert np.array_equal(classify_image(model, image), TRUTH)
        with rasterio.open("map.tif") as result:
            assert result.transform == world.TRANSFORM


@pytest.mark.parametrize("response", ["503", "403", "cut"])
def test_unreadable_sidecar_is_an_error(model, server, response):
    values = VALUES.copy()
    values[2, :9] = 7
    write_raster("s.tif", values)
    Path("s.tif.aux.xml").write_text(NODATA_SIDECAR)
    assert not classify_image(model, f"{server.url}/s.tif")[:9].any()
    Path("s.tif.aux.xml.answer").write_text(response)
    with pytest.raises(InputError, match=r"s\.tif\.aux\.xml"):
        classify_image(model, f"{server.url}/s.tif")


def test_url_signed_for_one_file_has_no_sidecars(model, server):
    write_raster("s.tif", VALUES)
    Path("required").write_text("/s.tif?sig=a%2Fb")
    assert np.array_equal(classify_image(model, f"{server.url}/s.tif?sig=a%2Fb"), TRUTH)


@pytest.mark.parametrize("image", ["/vsicurl/{}/s.tif", "local.vrt", "{}/remote.vrt"])
def test_changed_file_or_vrt_source_is_read_again(model, server, image):
    rasterio.shutil.copy(write_raster("s.tif", VALUES), "remote.vrt", driver="VRT")
    text = Path("remote.vrt").read_text()
    Path("local.vrt").write_text(text.replace('"1">s.tif', f'"0">/vsicurl/{server.url}/s.tif'))
    for flip in (1, -1):
        write_raster("s.tif", VALUES[:, ::flip])
        assert np.array_equal(classify_image(model, image.format(server.url)), TRUTH[::flip])


def test_vrt_sources_use_the_configured_s3_endpoint(model, s3):
    rasterio.shutil.copy(write_raster("s.tif", VALUES), "s.vrt", driver="VRT")
    write_bytes(s3 / "s.tif", Path("s.tif").read_bytes())
    text = Path("s.vrt").read_text().replace('"1">s.tif', f'"0">/vsis3/{s3.name}/s.tif')
    Path("s.vrt").write_text(text)
    assert np.array_equal(classify_image(model, "s.vrt"), TRUTH)
