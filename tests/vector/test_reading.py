import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from pyogrio import raw

from leansvm import InputError
from leansvm.storage.paths import Location
from leansvm.vector.reading import read_area, read_vectors

LATIN, CHINESE = ["árbol", "forêt"], ["水", "森林"]
# Language driver ids, by which a .dbf header names a code page.
UNSET, ANSI, WINDOWS_1252, GBK = 0x00, 0x57, 0x03, 0x4D


def write_shapefile(labels, encoding, language_driver, *, has_cpg, field="class"):
    """Write `source/labels.shp`."""
    Path("source").mkdir()
    points = shapely.to_wkb(shapely.points([0, 1], 0))
    options = {"geometry_type": "Point", "crs": "EPSG:4326", "encoding": encoding}
    raw.write("source/labels.shp", points, [np.array(labels, object)], [field], **options)
    if not has_cpg:
        Path("source/labels.cpg").unlink()
    with Path("source/labels.dbf").open("r+b") as stream:
        stream.seek(29)
        stream.write(bytes([language_driver]))


def read_first_field(name):
    return read_vectors(Location.parse(name), None, lambda fields: fields[0])


@pytest.mark.parametrize(
    ("expected", "encoding", "language_driver", "has_cpg"),
    [
        (CHINESE, "UTF-8", UNSET, False),
        (CHINESE, "UTF-8", ANSI, False),
        (LATIN, "UTF-8", WINDOWS_1252, False),
        (CHINESE, "UTF-8", GBK, True),
        (LATIN, "CP1252", ANSI, True),
        (CHINESE, "CP936", GBK, False),
    ],
)
def test_shapefile_is_utf8_unless_it_declares_an_encoding(
    expected, encoding, language_driver, has_cpg
):
    write_shapefile(expected, encoding, language_driver, has_cpg=has_cpg, field=expected[0])
    actual = read_first_field("source/labels.shp")
    assert (actual.field, actual.values) == (expected[0], expected)


@pytest.mark.parametrize("language_driver", [UNSET, ANSI])
@pytest.mark.parametrize(("labels", "encoding"), [(LATIN, "CP1252"), (CHINESE, "CP936")])
def test_undeclared_encoding_is_rejected_unless_no_field_is_read(labels, encoding, language_driver):
    write_shapefile(labels, encoding, language_driver, has_cpg=False)
    with pytest.raises(InputError, match=r"not UTF-8.*\.cpg"):
        read_first_field("source/labels.shp")
    assert len(read_area(Location.parse("source/labels.shp")).shapes) == 2


@pytest.mark.parametrize("has_cpg", [False, True])
@pytest.mark.parametrize("name", ["source/labels.shp", "flat.zip", "nested.zip", "flat.shz"])
def test_encoding_is_found_in_archives_and_at_urls(server, name, has_cpg):
    write_shapefile(LATIN, "CP1252" if has_cpg else "UTF-8", ANSI, has_cpg=has_cpg)
    shutil.copyfile(shutil.make_archive("flat", "zip", "source"), "flat.shz")
    shutil.make_archive("nested", "zip", ".", "source")
    assert read_first_field(name).values == LATIN
    assert read_first_field(f"{server.url}/{name}").values == LATIN
