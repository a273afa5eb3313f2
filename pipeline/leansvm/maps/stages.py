"""Planning a map: how the scene is chunked, and the stages that make each layer.

    predict ─▶ stitch ─▶ majority ─▶ merge patches ─▶ confidence ─▶ overviews

Each runs only if the options call for it. A stage writes an intermediate copy of any layer that a
later one changes, and otherwise the layer itself, with as many overviews as its windows cover.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod

import numpy as np
from rasterio.windows import Window

from leansvm.arrays import BYTE_NODATA
from leansvm.config.options import ClassifyOptions
from leansvm.errors import InputError
from leansvm.execution.stages import Plan, Stage
from leansvm.maps.cog import MAX_UNTILED_HEIGHT, OverviewTask, Pyramid, Target, build_cog_segments
from leansvm.maps.metadata import (
    Georeferencing,
    apply_class_styles,
    assign_colours,
    get_companion_suffixes,
    render_sidecar,
)
from leansvm.maps.predict import (
    BoundaryTask,
    Chunking,
    LayerPredictor,
    PredictionTask,
    Smoothing,
    get_feature_bytes,
)
from leansvm.model.model import Model
from leansvm.model.predictor import Counts
from leansvm.model.schema import Class
from leansvm.output.checkpoints import BlobIndex, Segment
from leansvm.output.manifest import Output
from leansvm.raster.discovery import SceneInput
from leansvm.raster.grid import Grid
from leansvm.raster.planning.scenes import plan_scene
from leansvm.raster.reading.reader import (
    check_counts,
    check_season,
    format_scene_notes,
    probe_scene,
    sample_scene,
)
from leansvm.raster.scene import Scene
from leansvm.raster.windows import split_window
from leansvm.storage.paths import Location
lazy from leansvm.drift.check import check_drift
lazy from leansvm.maps.filters import ConfidenceTask, MajorityTask, PatchMergeTask
lazy from leansvm.report.pictures import render_quicklook

logger = logging.getLogger(__name__)

_TILE_SIZE = 512  # GDAL's default for a COG
_MIN_TILE_SIZE = 16  # TIFF's limit
_CHUNK_SIZES = 2_048, 1_024  # whole tiles of two overviews, or of one
_MAX_CHUNK_BYTES = 64 << 20  # a few tenths of a second, so that the last chunks end together
_MAX_COMPOSITE_CHUNK_BYTES = 256 << 20  # more, since each chunk of a composite opens many files
_MIN_SPLIT_BYTES = 8 << 20  # less is not worth dividing between tasks
_MIN_CHUNK_COUNT = 8  # fewer large chunks would leave a laptop's cores idle
_MIN_REMOTE_CHUNK_COUNT = 4  # narrow chunks double the requests, which costs more than idle cores
_MAX_RESULT_BYTES = 128 << 20  # that a task holds until it compresses them

_CELL_SIZE = 2_048  # the side of a filter's windows: a few hundredths of a second each
_CELL_SHIFTS = _CELL_SIZE // 2, _CELL_SIZE // 4, 0  # of the three grids that patches merge in
_MAX_OVERVIEW_BYTES = 16 << 20  # decoded by one task: three further levels of a uint8 layer
_QUICKLOOK_SIZE = 1_500  # pixels: what a screen shows


def plan_map(
    model: Model, scene_input: SceneInput, output: Output, options: ClassifyOptions
) -> Plan:
    """Return the plan that classifies `scene_input` with `model` into the map `output`.

    It reads only the files' headers, and raises for anything wrong with them or with `options`.
    """
    if output.location.suffix not in (".tif", ".tiff", ".gtif"):
        raise InputError(f"the output is {output.location}; expected a name that ends in .tif")
    scene = plan_scene(scene_input, options, schema=model.schema)
    classes = apply_class_styles(model.classes, options.classes)
    image = scene_input.images[0]
    builder = _StageBuilder(model, scene, options)
    stages = builder.build_stages(image.name if image.product else image.location.name)
    files = {"class": output.location}
    for name, suffix in get_companion_suffixes(options).items():
        files[name] = output.get_companion(suffix)
    return Plan(
        input_name=str(image),
        unit="pixels",
        stages=stages,
        outputs=list(files.values()),
        is_remote=scene.is_remote,
        observation_count=len(scene.series.observations) if scene.series else None,
        probe_input=partial(probe_scene, scene),
        check_drift=partial(_check_scene_drift, model, scene),
        review_counts=partial(_review_counts, scene, options),
        list_segments=partial(_list_segments, scene.grid, builder.layers, files, classes),
    )


def choose_chunking(scene: Scene, requested_size: int | None, result_bytes: int) -> Chunking:
    """Return chunks of `requested_size` pixels, or else ones that suit how `scene` is stored.

    `result_bytes` is the size of one pixel in all the layers that a chunk computes.
    """
    if requested_size:
        size = 1 << requested_size.bit_length() - 1
        if scene.grid.height > MAX_UNTILED_HEIGHT:  # a tall level may need its tiles halved
            size = max(size, 2 * _MIN_TILE_SIZE)
        return Chunking(min(size, _TILE_SIZE), size, size)

    size = next((size for size in _CHUNK_SIZES if _is_suitable_size(scene, size)), _TILE_SIZE)
    # A block is decoded whole by every chunk that touches it.
    height, width = (max(size, _round_up_to_tiles(length)) for length in scene.block_shape)

    block_bytes = prod(scene.block_shape) * get_feature_bytes(scene)  # in memory in any case
    max_pixel_count = max(_MAX_RESULT_BYTES, block_bytes) // result_bytes
    while min(height, scene.grid.height) * min(width, scene.grid.width) > max_pixel_count:
        if height > _TILE_SIZE and (height >= width or scene.is_striped):
            height = _round_up_to_tiles(height // 2)
        elif width > _TILE_SIZE:
            width = _round_up_to_tiles(width // 2)
        else:
            break
    return Chunking(_TILE_SIZE, height, width)


class _StageBuilder:
    """Builds the stages that make `layers`: the pyramid of each published layer, by name."""

    def __init__(self, model: Model, scene: Scene, options: ClassifyOptions) -> None:
        self._scene, self._options, self._codes = scene, options, model.codes
        self._layer_predictor = _create_layer_predictor(model, scene, options)
        self._level_counts: dict[Pyramid, int] = {}
        self._is_filtered = bool(options.majority) or (options.min_patch or 1) > 1
        band_counts = {"confidence": 1, "novelty": 1, "probabilities": len(model.classes)}
        requested = [name for name in band_counts if getattr(options, name)]
        predicted = set(requested)
        if self._is_filtered and options.confidence:  # its class is not known before filtering
            predicted = predicted - {"confidence"} | {"probabilities"}
        result_bytes = model.codes.itemsize + sum(band_counts[name] for name in predicted)
        self._chunking = choose_chunking(scene, options.chunk_size, result_bytes)

        shape = scene.grid.height, scene.grid.width, self._chunking.tile_size
        classes = Pyramid("class", *shape, model.codes.dtype.name, int(model.codes[-1]))
        extras = {
            name: Pyramid(name, *shape, "uint8", BYTE_NODATA, band_count)
            for name, band_count in band_counts.items()
        }
        self.layers = {"class": classes} | {name: extras[name] for name in requested}
        self._predicted = {
            "class": classes.create_intermediate("predicted") if self._is_filtered else classes
        }
        for name in sorted(predicted):
            is_final = name in requested
            self._predicted[name] = (
                extras[name] if is_final else extras[name].create_intermediate("predicted")
            )

    def build_stages(self, scene_name: str) -> list[Stage]:
        stages = list(self._build_prediction(scene_name))
        if self._is_filtered:
            stages += self._build_filters()
        for layer in self.layers.values():
            stages += self._build_overviews(layer)
        logger.info("%s has %d stages, on chunks of %s", scene_name, len(stages), self._chunking)
        return stages

    def _build_prediction(self, scene_name: str) -> Iterator[Stage]:
        """Yield the stage that reads the scene, and any that smooths across chunk boundaries."""
        chunks, layers = self._chunking.list_windows(self._scene.grid), self._predicted
        shape = self._chunking.height, self._chunking.width
        intermediates = {}
        if self._layer_predictor.smoothing and len(chunks) > 1:
            intermediates = {
                name: layers[name].create_intermediate("unstitched")
                for name in layers
                if name != "novelty"
            }
        targets = {
            name: self._add_target(layer, *shape)
            for name, layer in (layers | intermediates).items()
        }
        predict = PredictionTask(self._scene, self._layer_predictor, targets, bool(intermediates))
        yield Stage(f"Classifying {scene_name}", "chunk", predict, chunks)
        if intermediates:
            targets = {name: self._add_target(layers[name], *shape) for name in intermediates}
            stitch = BoundaryTask(self._layer_predictor, self._chunking, intermediates, targets)
            yield Stage(
                "Smoothing chunk boundaries", "stitch", stitch, chunks, stitch.list_dependencies
            )

    def _build_filters(self) -> Iterator[Stage]:
        """Yield the stages that filter the classes, and then find the confidence in those left.

        Patches are merged inside fixed cells, whatever the chunks. One that is under a quarter of
        a cell long touches the rows of at most one of the three grids and the columns of one, so
        it lies inside a cell of the third. Patches only ever merge, so it cannot be left over.
        """
        options, final, source = self._options, self.layers["class"], self._predicted["class"]
        min_patch_size, extent = options.min_patch or 1, final.get_extent(0)
        cells, cell_shape = _split_into_cells(extent, 0), (_CELL_SIZE, _CELL_SIZE)
        shifts: tuple[int, ...] = ()
        if min_patch_size > 1:
            shifts = _CELL_SHIFTS if len(cells) > 1 else (0,)
        if options.majority:
            target = self._add_target(
                final.create_intermediate("majority") if shifts else final, *cell_shape
            )
            majority = MajorityTask(options.majority, self._codes, source, target)
            yield Stage("Filtering", "majority", majority, cells, majority.list_dependencies)
            source = target.pyramid
        for shift in shifts:
            name = f"patches-{shift}"
            target = self._add_target(
                final.create_intermediate(name) if shift else final, *cell_shape
            )
            merge = PatchMergeTask(min_patch_size, self._codes, source, target)
            yield Stage(
                "Merging patches",
                name,
                merge,
                _split_into_cells(extent, shift),
                merge.list_dependencies,
            )
            source = target.pyramid
        if options.confidence:
            target = self._add_target(self.layers["confidence"], *cell_shape)
            confidence = ConfidenceTask(
                self._codes, final, self._predicted["probabilities"], target
            )
            yield Stage(
                "Computing confidence",
                "confidence",
                confidence,
                cells,
                confidence.list_dependencies,
            )

    def _build_overviews(self, layer: Pyramid) -> Iterator[Stage]:
        """Yield the stages that make the levels of `layer` that no earlier stage does."""
        size = 2 * layer.tile_size
        while (2 * size) ** 2 * layer.pixel_bytes <= _MAX_OVERVIEW_BYTES:
            size *= 2
        level_count = self._level_counts[layer]
        while level_count < layer.level_count:
            source_level = level_count - 1
            levels = range(
                level_count, source_level + layer.count_aligned_levels(source_level, size, size)
            )
            overviews = OverviewTask(Target(layer, levels))
            windows = list(split_window(layer.get_extent(source_level), size, size))
            name = f"{layer.name}-{level_count}"
            yield Stage("Building overviews", name, overviews, windows, overviews.list_dependencies)
            level_count = levels.stop

    def _add_target(self, layer: Pyramid, height: int, width: int) -> Target:
        """Return, and record, the levels of `layer` that windows of `height` by `width` make."""
        self._level_counts[layer] = layer.count_aligned_levels(0, height, width)
        return Target(layer, range(self._level_counts[layer]))


def _create_layer_predictor(model: Model, scene: Scene, options: ClassifyOptions) -> LayerPredictor:
    predictor = model.create_predictor(
        units=scene.units, priors=options.priors, max_missing=options.max_missing
    )
    if not options.smooth:
        return LayerPredictor(predictor, model.codes)
    (scale, _), deviation = scene.units, model.region.deviation
    factors = np.divide(scale, deviation, out=np.zeros(len(scale), np.float32), where=deviation > 0)
    smoothing = Smoothing(options.smooth // 2, factors, predictor.missing_rule.allows_missing)
    return LayerPredictor(predictor, model.codes, smoothing)


def _is_suitable_size(scene: Scene, size: int) -> bool:
    """Return whether chunks of `size` pixels are quick to read, and enough for all the cores."""
    grid = scene.grid
    pixel_count = min(size, grid.height) * (
        grid.width if scene.is_striped else min(size, grid.width)
    )
    min_chunk_count = _MIN_REMOTE_CHUNK_COUNT if scene.is_remote else _MIN_CHUNK_COUNT
    max_bytes = _MAX_COMPOSITE_CHUNK_BYTES if scene.series else _MAX_CHUNK_BYTES
    if grid.height * grid.width < min_chunk_count * pixel_count:
        max_bytes = _MIN_SPLIT_BYTES
    return pixel_count * scene.pixel_bytes <= max_bytes


def _round_up_to_tiles(length: int) -> int:
    return -(-length // _TILE_SIZE) * _TILE_SIZE


def _split_into_cells(extent: Window, shift: int) -> list[Window]:
    """Split `extent` along lines that lie `shift` pixels before the multiples of the cell size."""
    cells = split_window(Window(shift, shift, extent.width, extent.height), _CELL_SIZE, _CELL_SIZE)
    return [
        Window(cell.col_off - shift, cell.row_off - shift, cell.width, cell.height)
        for cell in cells
    ]


def _check_scene_drift(model: Model, scene: Scene) -> None:
    band_numbers = None if scene.series else [band.feature.position for band in scene.bands]
    check_drift(
        model, sample_scene(scene), scene.name, units=scene.units, band_numbers=band_numbers
    )


def _review_counts(scene: Scene, options: ClassifyOptions, counts: Counts) -> list[str]:
    check_counts(scene, counts)
    if not options.allow_drift:
        check_season(scene, counts)
    return format_scene_notes(scene, counts)


def _list_segments(
    grid: Grid,
    layers: Mapping[str, Pyramid],
    files: Mapping[str, Location],
    classes: Sequence[Class],
    blobs: BlobIndex,
) -> dict[Location, list[Segment]]:
    """Return the segments of the file of each of `layers`, of its sidecar, and of a quick-look."""
    georeferencing, segments = Georeferencing.from_grid(grid), dict[Location, list[Segment]]()
    for name, layer in layers.items():
        file, legend = files[name], classes if name == "class" else ()
        band_names = [item.name for item in classes] if name == "probabilities" else [name]
        segments[file] = build_cog_segments(
            layer, georeferencing, band_names, legend, blobs.get_size
        )
        if legend or georeferencing.sidecar_elements:
            sidecar = file.with_name(f"{file.name}.aux.xml")
            segments[sidecar] = [render_sidecar(georeferencing, legend)]
    if "quicklook" in files:
        picture = _draw_quicklook(files["class"].name, grid, layers["class"], classes, blobs)
        segments[files["quicklook"]] = [picture]
    return segments


def _draw_quicklook(
    title: str, grid: Grid, layer: Pyramid, classes: Sequence[Class], blobs: BlobIndex
) -> bytes:
    """Return the quick-look's PNG, drawn from the first level of `layer` that is small enough."""
    level = min(
        (max(grid.height, grid.width) // _QUICKLOOK_SIZE).bit_length(), layer.level_count - 1
    )
    codes = layer.decode(blobs.read_blobs(layer.list_keys(level)), layer.get_extent(level), level)[
        ..., 0
    ]
    row_areas = grid.compute_row_areas()
    row_weights = np.ones(len(codes)) if row_areas is None else row_areas[:: 2**level]
    downsampling = grid.height * grid.width / codes.size
    amounts = [
        float((codes == item.code).sum(axis=1) @ row_weights) * downsampling for item in classes
    ]
    is_south_up = grid.is_georeferenced and grid.transform.e > 0
    return render_quicklook(
        title,
        codes[::-1] if is_south_up else codes,
        classes,
        assign_colours(classes),
        amounts,
        in_square_metres=row_areas is not None,
        exact=level == 0,
    )
