"""Planning a scene: for training, or to match the scenes that a model was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from leansvm.config.options import ReadOptions, SceneOptions
from leansvm.errors import InputError
from leansvm.model.schema import InputSchema, Recipe, find_names
from leansvm.raster.bands import Band
from leansvm.raster.dates import DateRange, Period
from leansvm.raster.discovery import (
    Image,
    SceneInput,
)
from leansvm.raster.planning.bands import (
    check_stray_files,
    find_numbering_sensor,
    match_bands,
    order_by_date,
    read_image_bands,
    select_bands,
    stack_bands,
)
from leansvm.raster.planning.extent import crop_to_aoi, plan_stack_grid
from leansvm.raster.scene import Scene
from leansvm.storage.files import resolve_files
lazy from leansvm.raster.planning.composites import infer_dates, plan_composite
lazy from leansvm.raster.planning.masks import attach_masks

logger = logging.getLogger(__name__)


def plan_training_scenes(
    scene_options: Sequence[SceneOptions], scene_inputs: Sequence[SceneInput]
) -> list[Scene]:
    """Plan each of `scene_inputs` with its `scene_options`. The first determines the features."""
    scenes: list[Scene] = []
    for options, scene_input in zip(scene_options, scene_inputs, strict=True):
        scenes.append(plan_scene(scene_input, options, schema=scenes[0].schema if scenes else None))
    return scenes


def plan_scene(
    scene_input: SceneInput,
    options: ReadOptions,
    *,
    schema: InputSchema | None = None,
) -> Scene:
    """Plan how to read `scene_input` with `options`, from the headers of its files.

    With a `schema`, the scene has that schema's features; otherwise it defines its own.
    """
    _check_options(options)
    images, bands = _read_input_bands(scene_input, options, schema)
    is_stack = not (options.composite or (schema and schema.recipe.season))
    if not (schema or options.bands):
        check_stray_files(images, bands, is_stack=is_stack)
    if not is_stack:
        bands = infer_dates(bands)
    if scene_input.masks:
        bands = attach_masks(bands, scene_input.masks, options, is_stack=is_stack)
    elif (options.mask_values or options.mask_bits) and not any(band.masks for band in bands):
        raise InputError("mask_values and mask_bits need a mask file; give one with --mask")
    if options.dates:
        bands = _filter_by_date(bands, DateRange.parse(options.dates), images[0])
    name = str(images[0]) if len(images) == 1 else f"{images[0]} and {len(images) - 1} more"
    if is_stack:
        scene = _plan_stack(name, bands, options, schema)
    else:
        product_indices = {index for index, image in enumerate(images) if image.product}
        scene = plan_composite(name, bands, product_indices, options, schema)
    size = len(scene.features), scene.grid.width, scene.grid.height
    logger.info("%s has %d features on %d × %d pixels", name, *size)
    return scene


def _check_options(options: ReadOptions) -> None:
    """Reject invalid `options` before any file is opened."""
    if options.valid_range:
        minimum, maximum = options.valid_range
        if not minimum <= maximum:
            raise InputError(
                f"valid_range is {minimum:g}, {maximum:g}; expected the least value, then the "
                "greatest"
            )
    if options.composite:
        Period.parse(options.composite)


def _read_input_bands(
    scene_input: SceneInput, options: ReadOptions, schema: InputSchema | None
) -> tuple[list[Image], list[Band]]:
    """Return the images as `schema` interprets them, and their bands."""
    images, files = list(scene_input.images), scene_input.index_by_location()
    for index, image in enumerate(images):
        if schema and _expects_plain_files(schema, image):
            logger.info("reading %s as plain files, as in training", image)
            images[index] = replace(image, product=None)
            with_sidecars = resolve_files(image.rasters, archive=image.archive)
            files |= {file.location: file for file in with_sidecars}
    bands = read_image_bands(
        images,
        files,
        options,
        required_names=_list_required_names(options, schema),
        excluded={file.location for file in (*scene_input.extra, *scene_input.masks)},
    )
    return images, bands


def _expects_plain_files(schema: InputSchema, image: Image) -> bool:
    """Return whether `image` is a product whose band files `schema` takes as raw values."""
    if not (image.product and image.rasters):
        return False
    common_names = [band.name for asset in image.product.assets for band in asset.bands]
    has_common_names = any(find_names(schema.feature_names, common_names))
    was_trained_on_files = bool(schema.recipe.sensor) or not schema.recipe.reads_products
    return was_trained_on_files and not has_common_names


def _list_required_names(options: ReadOptions, schema: InputSchema | None) -> list[str]:
    """Return the names of all the bands that will be used, or none if they are not yet known."""
    if options.band_names:
        return []
    if options.bands:
        names = [selector for selector in options.bands if isinstance(selector, str)]
        return names if len(names) == len(options.bands) else []
    if not schema:
        return []
    season = schema.recipe.season
    return [feature.label for feature in season.bands] if season else schema.feature_names


def _filter_by_date(bands: list[Band], date_range: DateRange, first_image: Image) -> list[Band]:
    """Return the `bands` that are undated or in `date_range`, of which one must be dated."""
    selected = [band for band in bands if not band.date or band.date in date_range]
    if not any(band.date for band in selected):
        days = [band.date.date() for band in bands if band.date]
        actual = f"run from {min(days)} to {max(days)}" if days else "have no dates"
        raise InputError(
            f"no image lies within dates {date_range}: {first_image} and any others {actual}"
        )
    return selected


def _plan_stack(
    name: str, image_bands: list[Band], options: ReadOptions, schema: InputSchema | None
) -> Scene:
    """Plan a scene in which each band is a feature."""
    stack = stack_bands(image_bands, names=options.band_names)
    bands = select_bands(stack, options.bands) if options.bands or not schema else stack
    if schema:
        bands = match_bands(schema, bands, is_manual=bool(options.bands))
        features, recipe = schema.features, schema.recipe
    else:
        has_dates = len({band.date for band in stack}) > 1
        by_date = tuple(index + 1 for index in order_by_date(stack)) if has_dates else ()
        features = tuple(band.feature for band in bands)
        recipe = Recipe(sensor=find_numbering_sensor(bands), by_date=by_date)
    grid, aoi = crop_to_aoi(plan_stack_grid(bands, options), options)
    scene_schema = InputSchema(features, len(stack), recipe)
    return Scene(name, grid, scene_schema, tuple(bands), options, aoi=aoi)
