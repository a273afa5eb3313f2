"""Reading the features of a local or remote vector file.

OGR reads every format but GeoParquet, which the GDAL in pyogrio's wheels lacks and pyarrow reads.
"""

import json
import logging
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq
lazy import shapely
lazy from pyogrio import list_layers, raw, read_info
lazy from pyogrio.errors import DataLayerError, DataSourceError
lazy from rasterio.crs import CRS
lazy from rasterio.errors import CRSError

from leansvm.arrays import Integers
from leansvm.concurrency import map_concurrently
from leansvm.errors import InputError, format_list
from leansvm.storage.files import (
    ResolvedFile,
    find_files,
    is_directory,
    resolve_file,
    resolve_files,
    walk_files,
)
from leansvm.storage.paths import Location
from leansvm.vector.rasterize import Shapes

logger = logging.getLogger(__name__)

OGR_SUFFIXES = {".gpkg", ".shp", ".zip", ".shz", ".geojson", ".json", ".geojsonl", ".fgb", ".kml"}
OGR_SUFFIXES |= {".kmz", ".gml", ".gdb", ".sqlite", ".tab", ".mif"}
PARQUET_SUFFIXES = {".parquet", ".parq", ".pq", ".geoparquet"}

ALL_LAYERS = "all"
"""The layer name that selects every layer."""

LAYER_FIELD = "(layer)"
"""The field that holds each feature's layer name, where several layers are read as one."""

_KML_SUFFIXES = ".kml", ".kmz"  # OGR presents each of their <Folder> elements as a layer
_DEFAULT_CRS = "OGC:CRS84"  # in both GeoParquet and Parquet's geometry types
# pyogrio and GDAL parse the first four as URL or archive syntax. The rest are undecodable bytes.
_UNSAFE_PATH_CHARACTER = re.compile("[!;{}\udc80-\udcff]")
_LANGUAGE_DRIVER_OFFSET = 29  # of the byte in a .dbf header that names a code page
# None, and the ids of Windows' "ANSI" code page, which writers set whatever the text's encoding.
_DEFAULT_LANGUAGE_DRIVERS = {0x00, 0x03, 0x57, 0x58, 0x59}

FieldSelector = Callable[[list[str]], str]
"""Selects the one field to read, so that invalid values in a file's other fields are ignored."""


class Vectors(NamedTuple):
    """Each feature's geometry or None in `shapes`, its id, and its value of `field`, if any.

    `layers` has each feature's layer name, where several layers were read as one.
    """

    shapes: Shapes
    crs: str | None
    ids: Integers
    field: str | None = None
    values: Sequence[Any] = ()
    layers: Sequence[str] = ()


class _Layer(NamedTuple):
    """A layer's metadata. `encoding` is None if OGR decodes its text as the file declares."""

    name: str
    crs: str | None
    field_names: list[str]
    is_empty: bool
    encoding: str | None


class _GeometryColumn(NamedTuple):
    """A Parquet column of geometries. `encoding` is `WKB` or a GeoArrow type."""

    name: str
    encoding: str
    crs: str | None


def read_area(location: Location) -> Vectors:
    """Read the shapes of the area of interest at `location`, without any field."""
    if location.suffix not in PARQUET_SUFFIXES:
        return read_vectors(location, None, None)
    if not (vectors := read_geoparquet(location, None)):
        raise InputError(f"the aoi {location} has no geometry column; save it as GeoParquet")
    return vectors


def read_vectors(
    location: Location, layer_name: str | None, choose_field: FieldSelector | None
) -> Vectors:
    """Read the features at `location` with OGR, and the field that `choose_field` selects.

    `layer_name` is a layer, `ALL_LAYERS`, or None if the file needs no choice.
    """
    file = resolve_file(location)
    with _open_local_dataset(file) as dataset, warnings.catch_warnings(action="ignore"):
        try:
            names = [name for name, geometry_type in list_layers(dataset.text) if geometry_type]
            names = _select_layers(location, names, layer_name, is_labels=bool(choose_field))
            layers = [_describe_layer(dataset, name, has_text=bool(choose_field)) for name in names]
            vectors = _read_layers(location, dataset, layers, choose_field)
        except (DataSourceError, DataLayerError) as error:
            reason = str(error).replace(dataset.text, location.name)
            raise InputError(f"cannot read {location} as vectors: {reason}") from None
        except UnicodeDecodeError as error:
            raise InputError(
                f"the text in {location} is not UTF-8, such as {error.object[:40]!r}; save it as "
                "UTF-8, or for a shapefile name its encoding in a .cpg file, such as 1252"
            ) from None
    logger.info("Read %d features from %s, in the layers %s", len(vectors.ids), location, names)
    return vectors


def read_geoparquet(location: Location, choose_field: FieldSelector | None) -> Vectors | None:
    """Read the features of the file or directory `location`; None if it has no geometry column.

    `choose_field` selects the field to read. The features' ids count from 0.
    """
    locations = [location]
    if is_directory(location):
        locations = [file for file in walk_files(location) if file.suffix in PARQUET_SUFFIXES]
    files = resolve_files(locations, sidecar_patterns=())
    results = map_concurrently(partial(_read_parquet_file, choose_field=choose_field), files)
    if not (parts := [part for part in results if part]):
        return None
    if len(parts) < len(files) or len({part.crs for part in parts}) > 1:
        raise InputError(
            f"the files in {location} differ in their geometry or CRS; save them as one"
        )
    shapes = np.concatenate([part.shapes for part in parts])
    values = [value for part in parts for value in part.values]
    logger.info("Read %d features from %s as GeoParquet", len(shapes), location)
    return parts[0]._replace(shapes=shapes, ids=np.arange(len(shapes)), values=values)


# OGR


@contextmanager
def _open_local_dataset(file: ResolvedFile) -> Iterator[Location]:
    """Yield the dataset in `file`, or in a temporary copy if it is remote or has an unsafe path."""
    dataset = file.location
    if dataset.is_archive or dataset.suffix == ".shz":
        dataset = _find_dataset(file)
    container = file.archive or file
    if not dataset.is_remote and not _UNSAFE_PATH_CHARACTER.search(dataset.address):
        yield dataset
        return
    with TemporaryDirectory(prefix="leansvm-") as directory:
        logger.info("Copying %s to %s", container, directory)
        root = Path(directory, _get_safe_name(container))
        if container.is_directory:
            root.mkdir()
            targets = {part: root / part.location.name for part in container.sidecars}
        else:
            parts = container.list_plain_files()
            targets = {part: Path(directory, _get_safe_name(part)) for part in parts}
        map_concurrently(lambda part: _copy_file(part, targets[part]), targets)
        yield Location.parse(dataset.format_gdal_name(str(root)))


def _find_dataset(archive: ResolvedFile) -> Location:
    """Return the only dataset in `archive`, or else its root, where OGR finds only shapefiles."""
    root = archive.location.archive_root
    members = list(walk_files(root, archive=archive))
    datasets = {
        member.parent
        for member in members
        if member.suffix == ".shp" or member.parent.suffix == ".gdb"
    }
    datasets = datasets or {member for member in members if member.suffix in OGR_SUFFIXES}
    return datasets.pop() if len(datasets) == 1 else root


def _get_safe_name(file: ResolvedFile) -> str:
    return _UNSAFE_PATH_CHARACTER.sub("_", file.location.name)


def _copy_file(file: ResolvedFile, target: Path) -> None:
    if file.location.path:
        shutil.copyfile(file.location.path, target)
    else:
        target.write_bytes(file.read_bytes())


def _select_layers(
    location: Location, names: list[str], requested: str | None, *, is_labels: bool
) -> list[str]:
    """Return those of the layer `names` that `requested` selects."""
    if not names:
        raise InputError(f"{location} holds no layer with geometries")
    if requested in names:
        return [requested]
    needs_no_choice = len(names) == 1 or location.suffix in _KML_SUFFIXES
    if requested == ALL_LAYERS or (requested is None and needs_no_choice):
        return names
    remedy = "give an aoi file with one layer"
    if is_labels:
        remedy = f"choose one with --layer, or combine them with --layer {ALL_LAYERS}"
    raise InputError(f"{location} has the layers {format_list(names)}; {remedy}")


def _describe_layer(dataset: Location, name: str, *, has_text: bool) -> _Layer:
    """Read a layer's metadata. Its text, if any is needed, is UTF-8 unless declared otherwise."""
    info, encoding = read_info(dataset.text, name), None
    if has_text and not _declares_encoding(dataset, info):
        logger.debug("The layer %s declares no encoding, so its text must be UTF-8", name)
        encoding = "UTF-8"
        info = read_info(dataset.text, name, encoding=encoding)
    return _Layer(name, info["crs"], list(info["fields"]), not info["features"], encoding)


def _declares_encoding(dataset: Location, info: dict[str, Any]) -> bool:
    """Return whether the layer that pyogrio describes in `info` declares its encoding.

    A shapefile does so in a .cpg file, or with a specific code page in its .dbf header.
    """
    if info["encoding"] != "UTF-8":  # OGR transcodes every declared encoding to UTF-8
        return False
    if info["driver"] != "ESRI Shapefile":
        return True
    directory = dataset if is_directory(dataset) else dataset.parent
    names = (info["layer_name"] + suffix for suffix in (".cpg", ".CPG", ".dbf", ".DBF"))
    files = find_files(directory / name for name in names)
    sidecars = {location.suffix: file for location, file in files.items() if file.size}
    if ".cpg" in sidecars or ".dbf" not in sidecars:
        return ".cpg" in sidecars
    header = sidecars[".dbf"].read_range(0, _LANGUAGE_DRIVER_OFFSET + 1)
    return header[-1] not in _DEFAULT_LANGUAGE_DRIVERS


def _read_layers(
    location: Location, dataset: Location, layers: list[_Layer], choose_field: FieldSelector | None
) -> Vectors:
    """Concatenate the features of `layers` in `dataset`, which messages call `location`."""
    nonempty_layers = [layer for layer in layers if not layer.is_empty] or layers[:1]
    if len({layer.crs for layer in nonempty_layers}) > 1:
        raise InputError(f"the layers of {location} differ in their CRS; save them in one")
    field_names = [name for layer in nonempty_layers for name in layer.field_names]
    if len(layers) > 1:
        field_names.append(LAYER_FIELD)
    field = choose_field(list(dict.fromkeys(field_names))) if choose_field else None

    ids, geometries, values, layer_names = [], [], list[Any](), list[str]()
    for layer in nonempty_layers:
        layer_ids, layer_geometries, layer_values = _read_layer(dataset, layer, field)
        ids.append(layer_ids)
        geometries.append(layer_geometries)
        values += layer_values
        layer_names += [layer.name] * len(layer_ids)
    return Vectors(
        shapely.from_wkb(np.concatenate(geometries), on_invalid="fix"),
        nonempty_layers[0].crs,
        np.concatenate(ids),
        field,
        values,
        layer_names if len(nonempty_layers) > 1 else (),
    )


def _read_layer(dataset: Location, layer: _Layer, field: str | None) -> tuple[Any, Any, list[Any]]:
    """Return a layer's feature ids, its geometries as WKB, and its values of `field`."""
    _, ids, geometries, columns = raw.read(
        dataset.text,
        layer=layer.name,
        encoding=layer.encoding,
        columns=[field] if field else [],
        force_2d=True,
        return_fids=True,
        datetime_as_string=True,
    )
    if columns:
        return ids, geometries, columns[0].tolist()
    return ids, geometries, [layer.name if field == LAYER_FIELD else None] * len(ids)


# GeoParquet


def _read_parquet_file(file: ResolvedFile, choose_field: FieldSelector | None) -> Vectors | None:
    try:
        with file.open() as stream:
            reader = pq.ParquetFile(stream)
            if not (column := _find_geoparquet_column(reader) or _find_native_column(reader)):
                return None
            field_names = [name for name in reader.schema_arrow.names if name != column.name]
            field = choose_field(field_names) if choose_field else None
            table = reader.read([column.name, field] if field else [column.name])
        shapes = _decode_geometries(table[column.name].combine_chunks(), column.encoding)
    except (pa.ArrowException, KeyError, json.JSONDecodeError, CRSError) as error:
        raise InputError(f"cannot read {file} as GeoParquet: {error}") from None
    values = table[field].to_pylist() if field else ()
    return Vectors(shapes, column.crs, np.arange(len(shapes)), field, values)


def _find_geoparquet_column(reader: Any) -> _GeometryColumn | None:
    """Return the primary column of the GeoParquet metadata in a file's footer, if it has any."""
    if not (document := (reader.metadata.metadata or {}).get(b"geo")):
        return None
    metadata = json.loads(document)
    name = metadata["primary_column"]
    column = metadata["columns"][name]
    return _GeometryColumn(name, column["encoding"], _to_wkt(column.get("crs", _DEFAULT_CRS)))


def _find_native_column(reader: Any) -> _GeometryColumn | None:
    """Return the first column of Parquet's GEOMETRY or GEOGRAPHY type, if there is one."""
    for column in reader.schema:
        logical_type = json.loads(column.logical_type.to_json())
        if logical_type["Type"] in ("Geometry", "Geography"):
            crs = logical_type.get("crs") or _DEFAULT_CRS
            if isinstance(crs, str) and crs.startswith("projjson:"):
                crs = reader.metadata.metadata[crs.removeprefix("projjson:").encode()].decode()
            return _GeometryColumn(column.name, "WKB", _to_wkt(crs))
    return None


def _to_wkt(crs: str | dict[str, Any] | None) -> str | None:
    """Convert PROJJSON, `srid:N` or any other spelling of a CRS; None if it is undefined."""
    if crs is None or crs == "srid:0":
        return None
    text = crs.replace("srid:", "EPSG:") if isinstance(crs, str) else json.dumps(crs)
    return str(CRS.from_user_input(text).to_wkt())


def _decode_geometries(array: Any, encoding: str) -> Shapes:
    """Decode WKB, or GeoArrow's nested lists of x and y."""
    array = getattr(array, "storage", array)
    shapes: Shapes
    if encoding == "WKB":
        shapes = shapely.from_wkb(array.to_numpy(zero_copy_only=False), on_invalid="fix")
        return shapes
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    nested, offsets = array.drop_null(), list[Any]()
    while not pa.types.is_struct(nested.type):
        offsets.insert(0, nested.offsets.to_numpy())
        nested = nested.values
    points = np.column_stack([nested.field(axis).to_numpy(zero_copy_only=False) for axis in "xy"])
    geometry_type = shapely.GeometryType[encoding.upper()]
    shapes = np.full(len(array), None)
    shapes[is_valid] = shapely.from_ragged_array(geometry_type, points, offsets or None)
    return shapes
