"""Label files as analysts have them: each gives the expected pixels, or a clear error."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import shapely
from pyogrio import raw
from rasterio.warp import transform

from leansvm import InputError
from tests import world
from tests.processes import FileServer
from tests.sampling.helpers import (
    NAMES,
    SHAPES,
    build_expected_codes,
    build_label_raster,
    project_to_wgs84,
    rasterize_samples,
)
from tests.world import TRANSFORM, write_raster, write_vectors


@pytest.mark.parametrize(
    "name", ["labels.gpkg", "labels.shp", "labels.geojson", "flat.zip", "nested.zip"]
)
def test_vector_formats_in_another_crs(draw, name):
    Path("directory").mkdir()
    path = "directory/labels.shp" if name.endswith("zip") else name
    write_vectors(path, project_to_wgs84(SHAPES), NAMES, "EPSG:4326")
    shutil.make_archive("flat", "zip", "directory")
    shutil.make_archive("nested", "zip", ".", "directory")
    samples = draw(name)
    assert np.array_equal(rasterize_samples(samples), build_expected_codes())
    assert [class_.name for class_ in samples.classes] == ["crop", "forest", "water"]
    assert np.bincount(samples.groups).tolist() == [36] * 12 and not samples.notes


def test_csv_with_preamble_and_decimal_commas(draw):
    x, y = TRANSFORM @ (np.array([3.5, 20.5, 40.5]), np.array([4.5, 30.5, 50.5]))
    rows = zip(*transform(world.CRS, "EPSG:4326", x, y), "aba", strict=True)
    lines = [f"{lat};{lon};{name}".replace(".", ",") for lon, lat, name in rows]
    Path("points.csv").write_text(
        "\n".join(["Survey", "", "Latitude;Longitude;Label", *lines, ";;b"])
    )
    samples = draw("points.csv")
    assert (samples.rows - 1).tolist() == [[4, 3], [30, 20], [50, 40]]
    assert "1 was left out for an empty geometry" in samples.notes[0]


def test_missing_crs_is_reported_and_labels_crs_supplies_it(draw):
    with pytest.warns(UserWarning, match="crs"):
        write_vectors("labels.shp", project_to_wgs84(SHAPES), NAMES, None)
    with pytest.raises(InputError, match=r"no stated CRS.*--labels-crs"):
        draw("labels.shp")
    assert np.array_equal(
        rasterize_samples(draw("labels.shp", labels_crs="EPSG:4326")), build_expected_codes()
    )


@pytest.mark.parametrize("name", ["a!b/l.shp", "l;1.gpkg", "12:30/l!.geojson", "x!{y};/l.zip"])
def test_punctuation_in_path(draw, name):
    Path("plain").mkdir()
    write_vectors(
        "plain/l.shp" if name.endswith(("shp", "zip")) else f"plain/l{Path(name).suffix}",
        SHAPES,
        NAMES,
    )
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith("zip"):
        shutil.move(shutil.make_archive("l", "zip", ".", "plain"), name)
    for file in Path("plain").iterdir():
        file.rename(Path(name).with_suffix(file.suffix))
    assert np.array_equal(rasterize_samples(draw(name)), build_expected_codes())


def render_kml(folders):
    def render_placemark(shape):
        ring = " ".join(f"{x},{y},0" for x, y in shapely.get_coordinates(shape))
        outline = f"<outerBoundaryIs><LinearRing><coordinates>{ring}</coordinates></LinearRing>"
        polygon = f"<Polygon>{outline}</outerBoundaryIs></Polygon>"
        return f"<Placemark><name>site</name>{polygon}</Placemark>"

    body = "".join(
        f"<Folder><name>{name}</name>{''.join(map(render_placemark, shapes))}</Folder>"
        for name, shapes in folders.items()
    )
    return f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}</Document></kml>'


def test_kmz_folders_are_classes(draw):
    shapes = project_to_wgs84(SHAPES)
    folders = {name: shapes[np.equal(NAMES, name)] for name in NAMES} | {"unused": []}
    with zipfile.ZipFile("sites.kmz", "w") as archive:
        archive.writestr("doc.kml", render_kml(folders))
    samples = draw("sites.kmz")
    assert np.array_equal(rasterize_samples(samples), build_expected_codes())
    assert "names of the folders" in samples.notes[0]
    with pytest.raises(InputError, match="only one class, site"):
        draw("sites.kmz", field="name")


def test_layer_all_combines_layers(draw):
    for name in set(NAMES):
        write_vectors(
            "labels.gpkg", np.array(SHAPES)[np.equal(NAMES, name)], [name] * 4, layer=name
        )
    with pytest.raises(InputError, match="--layer all"):
        draw("labels.gpkg")
    assert np.array_equal(
        rasterize_samples(draw("labels.gpkg", layer="all")), build_expected_codes()
    )


def write_geoparquet(geometry, **column_metadata):
    geo = {"version": "1.1.0", "primary_column": "geom", "columns": {"geom": column_metadata}}
    table = pa.table({"geom": geometry, "class": [*NAMES, "crop"]})
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), "labels.parquet")
    return "labels.parquet"


def test_geoparquet_encodings_and_crs(draw):
    rings = [[[{"x": x, "y": y} for x, y in shape.exterior.coords]] for shape in SHAPES]
    scene_crs, mercator = (pyproj.CRS(crs).to_json_dict() for crs in (world.CRS, 3857))
    to_mercator = pyproj.Transformer.from_crs(scene_crs, mercator).transform
    mercator_shapes = shapely.transform(np.array(SHAPES), to_mercator, interleaved=False)
    for geometry, column_metadata in (
        (shapely.to_wkb(project_to_wgs84(SHAPES)), {"encoding": "WKB"}),
        (shapely.to_wkb(mercator_shapes), {"encoding": "WKB", "crs": mercator}),
        (rings, {"encoding": "polygon", "crs": scene_crs}),
        ([[polygon] for polygon in rings], {"encoding": "multipolygon", "crs": None}),
    ):
        assert np.array_equal(
            rasterize_samples(draw(write_geoparquet([*geometry, None], **column_metadata))),
            build_expected_codes(),
        )


def test_geoparquet_suffix(draw):
    path = write_geoparquet([*shapely.to_wkb(SHAPES), None], encoding="WKB", crs=None)
    Path(path).rename("labels.geoparquet")
    assert np.array_equal(rasterize_samples(draw("labels.geoparquet")), build_expected_codes())


def test_directory_of_geoparquet(draw):
    table = pq.read_table(
        write_geoparquet([*shapely.to_wkb(SHAPES), None], encoding="WKB", crs=None)
    )
    Path("parts.parquet").mkdir()
    for start in (0, 7):
        pq.write_table(table.slice(start, 7), f"parts.parquet/part-{start}.parquet")
    assert np.array_equal(rasterize_samples(draw("parts.parquet")), build_expected_codes())


class Wkb(pa.ExtensionType):
    """Arrow writes this type as Parquet's native GEOMETRY."""

    def __init__(self):
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return b'{"crs": "EPSG:4269"}'

    @classmethod
    def __arrow_ext_deserialize__(cls, *_):
        return cls()


def test_native_parquet_geometry_type(draw):
    geometry = Wkb().wrap_array(pa.array(shapely.to_wkb(project_to_wgs84(SHAPES))))
    pq.write_table(
        pa.table({"shape": geometry, "class": NAMES}), "labels.parquet", store_schema=False
    )
    assert np.array_equal(rasterize_samples(draw("labels.parquet")), build_expected_codes())


def test_invalid_values_in_unused_fields_are_ignored(draw):
    fields = [
        np.array(NAMES, object),
        np.full(12, "2023-02-28", "M8[D]"),
        np.full(12, "né", object),
    ]
    options = {"geometry_type": "Polygon", "crs": world.CRS}
    raw.write("labels.shp", shapely.to_wkb(SHAPES), fields, ["class", "seen", "note"], **options)
    table = Path("labels.dbf")
    table.write_bytes(
        table.read_bytes().replace(b"20230228", b"20230230").replace("é".encode(), b"\xe9 ")
    )
    assert np.array_equal(rasterize_samples(draw("labels.shp")), build_expected_codes())


@pytest.mark.parametrize("encoding", ["UTF-8", "CP1252"])
def test_shapefile_is_utf8_unless_cpg_declares_encoding(draw, encoding):
    write_vectors(
        "labels.shp", SHAPES[:4], ["árbol", "árbol", "húmeda", "húmeda"], encoding=encoding
    )
    assert [class_.name for class_ in draw("labels.shp").classes] == ["húmeda", "árbol"]
    Path("labels.cpg").unlink()
    if encoding == "UTF-8":
        assert [class_.name for class_ in draw("labels.shp").classes] == ["húmeda", "árbol"]
    else:
        with pytest.raises(InputError, match=r"not UTF-8.*\.cpg"):
            draw("labels.shp")


def test_label_formats_over_http(draw):
    write_vectors("labels.shp", SHAPES, NAMES)
    write_vectors("labels.gpkg", SHAPES, NAMES)
    write_raster("labels.tif", build_label_raster())
    write_geoparquet([*shapely.to_wkb(SHAPES), None], encoding="WKB", crs=None)
    with zipfile.ZipFile("labels.zip", "w") as archive:
        archive.write("labels.gpkg", "inner/l.gpkg")
    with FileServer() as server:
        for suffix in ("shp", "gpkg", "tif", "parquet", "zip"):
            samples = draw(
                f"http://{server.host}/labels.{suffix}", image=f"http://{server.host}/scene.tif"
            )
            assert np.array_equal(rasterize_samples(samples), build_expected_codes()), suffix
        with pytest.raises(InputError, match=f"{server.host}/absent.gpkg"):
            draw(f"http://{server.host}/absent.gpkg")
