"""`leansvm sample`: write a stratified random sample of a map as points to label."""

import io
import logging
import warnings
from dataclasses import dataclass

import numpy as np
import shapely
from pyogrio import raw

from leansvm.assessment.pixel_counts import ClassMap, count_pixels
from leansvm.assessment.stratified import Points, draw_points
from leansvm.concurrency import call_with_retries
from leansvm.config.options import LabelOptions, SampleOptions
from leansvm.errors import InputError, format_list
from leansvm.execution.executor import Executor
from leansvm.model.schema import clean_label
from leansvm.output.manifest import Output, compute_fingerprint
from leansvm.output.transaction import open_output
from leansvm.raster.grid import Grid
from leansvm.sampling.label_files import read_label_vectors
from leansvm.storage.files import exists, resolve_file, resolve_input
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_LABEL_FIELD = "class"
# OGR's driver for each suffix, and its options. GeoJSON is always in longitude and latitude.
_FORMATS = {
    ".gpkg": ("GPKG", {}),
    ".geojson": ("GeoJSON", {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}),
    ".csv": ("CSV", {"GEOMETRY": "AS_XY"}),
}


@dataclass(frozen=True)
class Stratum:
    """A mapped class, with its number of pixels and of drawn points."""

    code: int
    name: str
    mapped_pixels: int
    points: int


@dataclass(frozen=True)
class SampleResult:
    """The summary of `sample`: the number of `points` drawn from `map` and written to `output`."""

    map: str
    output: str
    points: int
    classes: list[Stratum]
    notes: list[str]


def sample_map(
    map_name: str,
    options: SampleOptions,
    output: Output,
    executor: Executor,
    *,
    overwrite: bool = False,
) -> SampleResult:
    """Write `options.count` points of the map `map_name` to `output`, each at a pixel's centre.

    Each has an empty field for its true class. The mapped class is omitted, since it would bias
    whoever labels them. `overwrite` allows replacing labelled points, and any other file.
    """
    source, target = Location.parse(map_name), output.location
    if target.suffix not in _FORMATS:
        raise InputError(f"the name of {target} must end in one of {format_list(_FORMATS)}")
    map_input = call_with_retries(resolve_input, [source])
    class_map = ClassMap.from_file(map_input.files[0])
    grid = class_map.scene.grid
    if not grid.is_georeferenced and (grid.gcps or grid.rpcs):
        raise InputError(f"{source} is placed by control points or RPCs; warp it first")
    if target.suffix == ".geojson" and not grid.crs:
        raise InputError(f"{source} has no CRS, which GeoJSON needs; write a .gpkg or .csv")
    _refuse_labelled_points(target, overwrite=overwrite)
    protected = map_input.list_plain_locations()
    with open_output(output, [target], protected=protected, overwrite=overwrite) as transaction:
        counts = count_pixels(class_map, (), executor)
        if not counts.pixels:
            raise InputError(f"{source} is nodata throughout, so there is nothing to sample")
        points = draw_points(class_map, counts, options.count, options.seed, executor)
        fingerprint = compute_fingerprint(*map_input.encode_versions(), options)
        transaction.write(fingerprint, {target: [_encode_points(points, grid, target.suffix)]})

    classes = [item for item in class_map.list_classes(counts.pixels) if counts.pixels[item.code]]
    point_counts = np.bincount(points.strata, minlength=len(classes)).tolist()
    strata = [
        Stratum(item.code, item.name, counts.pixels[item.code], point_count)
        for item, point_count in zip(classes, point_counts, strict=True)
    ]
    notes = []
    if counts.pixels.total() < options.count:
        notes.append(f"The map has only {counts.pixels.total():,} pixels, so all were drawn.")
    return SampleResult(str(source), output.format_name(target), sum(point_counts), strata, notes)


def _refuse_labelled_points(target: Location, *, overwrite: bool) -> None:
    """Raise if `target` holds points that someone has begun to label, or is labelling now."""
    if not exists(target):
        return
    journal = target.with_name(f"{target.name}-wal")
    if exists(journal) and resolve_file(journal, sidecar_patterns=()).size:
        raise InputError(f"{target} is open in another program, with edits; close it first")
    if overwrite:
        return
    try:
        features = read_label_vectors(target, LabelOptions(field=_LABEL_FIELD))
    except InputError as error:  # the transaction then refuses it as a foreign file
        logger.info("%s is not an earlier sample: %s", target, error)
        return
    if features and (labelled_count := sum(bool(clean_label(value)) for value in features.values)):
        raise InputError(
            f"{target} exists, and {labelled_count:,} of its points are labelled; choose another "
            "name, or replace it with --overwrite"
        )


def _encode_points(points: Points, grid: Grid, suffix: str) -> bytes:
    """Return a file of the format `suffix` with the centres of the pixels `points` of `grid`."""
    centres = shapely.points(*grid.transform @ (points.columns + 0.5, points.rows + 0.5))
    (driver, layer_options), stream = _FORMATS[suffix], io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # a map need not have a CRS
        raw.write(
            stream,
            shapely.to_wkb(centres),
            [np.full(len(centres), None)],
            [_LABEL_FIELD],
            layer="points",
            driver=driver,
            geometry_type="Point",
            crs=grid.crs,
            layer_options=layer_options,
        )
    return stream.getvalue()
