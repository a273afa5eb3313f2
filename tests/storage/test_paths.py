from pathlib import Path

import pytest

from leansvm.storage.paths import Location


@pytest.mark.parametrize(
    ("argument", "expected_text", "expected_name"),
    [
        ("a/../b.tif", "{}/b.tif", "b.tif"),
        ("10:30!x;y.tif", "{}/10:30!x;y.tif", "10:30!x;y.tif"),
        ("plot:1:a.tif", "{}/plot:1:a.tif", "plot:1:a.tif"),
        ("netcdf:cube.nc:red", 'netcdf:"{}/cube.nc":red', "cube.nc"),
        ('HDF5:"cube.nc"://group/red', 'HDF5:"{}/cube.nc"://group/red', "cube.nc"),
        ('HDF4_EOS:EOS_GRID:"cube.nc":g:b', 'HDF4_EOS:EOS_GRID:"{}/cube.nc":g:b', "cube.nc"),
        (
            "SENTINEL2_L2A:cube.nc:10m:EPSG_32629",
            "SENTINEL2_L2A:{}/cube.nc:10m:EPSG_32629",
            "cube.nc",
        ),
        ("GTIFF_DIR:2:cube.nc", "GTIFF_DIR:2:{}/cube.nc", "cube.nc"),
        ("zip://a.zip!in/b.tif", "/vsizip/{{{}/a.zip}}/in/b.tif", "b.tif"),
        ("/vsis3/bucket/a b.tif", "s3://bucket/a b.tif", "a b.tif"),
        ("/vsitar//vsicurl/http://h/a.tar/b.tif", "/vsitar/{{http://h/a.tar}}/b.tif", "b.tif"),
        ("https://h/a%20b.tif?x=1", "https://h/a%20b.tif?x=1", "a b.tif"),
    ],
)
def test_parse_normalizes_name(argument, expected_text, expected_name):
    Path("cube.nc").touch()
    actual = Location.parse(argument)
    assert (actual.text, actual.name) == (expected_text.format(Path.cwd()), expected_name)
    assert Location.parse(actual.text) == actual


@pytest.mark.parametrize(
    ("directory", "link", "expected"),
    [
        ("https://h/a?sig=1", "../b.tif", "https://h/b.tif"),
        ("s3://bucket/a/b", "../c.tif", "s3://bucket/a/c.tif"),
        ("/vsizip//a.zip/in", "../b.tif", "/vsizip/{/a.zip}/b.tif"),
        ("/data", "gs://bucket/b.tif", "gs://bucket/b.tif"),
    ],
)
def test_resolve_link_starts_from_directory(directory, link, expected):
    assert Location.parse(directory).resolve_link(link).text == expected


def test_sibling_url_keeps_credentials_but_does_not_print_them():
    actual = Location.parse("https://ann:pw@h/a.tif?sig=1").with_name("b c.tif")
    assert actual.text == "https://ann:pw@h/b%20c.tif?sig=1"
    assert f"{actual} {actual!r}" == "https://h/b%20c.tif Location('https://h/b%20c.tif')"
