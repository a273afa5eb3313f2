"""Planning a composite: grouping bands into observations, and those into a season's periods."""

import calendar
import logging
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from msgspec import structs
from rasterio.windows import union

from leansvm.config.options import ReadOptions
from leansvm.errors import InputError, format_list
from leansvm.model.samples import check_feature_count
from leansvm.model.schema import (
    Feature,
    InputSchema,
    Recipe,
    Season,
    is_descriptive_name,
    normalize_name,
)
from leansvm.products.sensors import is_band_name, parse_date
from leansvm.raster.bands import Band
from leansvm.raster.dates import (
    DateRange,
    Period,
    find_date,
    get_period_index,
    remove_date,
    split_date,
)
from leansvm.raster.grid import Grid
from leansvm.raster.planning.bands import (
    find_numbering_sensor,
    match_bands,
    select_bands,
    stack_bands,
)
from leansvm.raster.planning.extent import (
    check_not_tiles,
    check_overlap,
    compute_footprint,
    crop_to_aoi,
    group_by_footprint,
    plan_mosaic_grid,
)
from leansvm.raster.scene import Observation, Scene, Series
from leansvm.storage.paths import get_natural_sort_key

logger = logging.getLogger(__name__)

MAX_OBSERVATIONS = 20_000
"""Ten years of every Sentinel-2 pass over a dozen tiles."""

_MONTH_PATTERN = re.compile(r"(?<![\d-])(19|20)\d\d-[01]\d(?![\d-])")
_SEASON_TOLERANCE = timedelta(3)  # a leap day, or a month's last day, may start one more period


class _Timeline(NamedTuple):
    """The periods of a composite: their length, their `starts`, and the `date_range` used."""

    period: Period
    starts: list[date]
    date_range: DateRange


class _Selection(NamedTuple):
    """The bands to read.

    Attributes:
        observations: The bands of each observation.
        undated: The bands that are stacked beside the composite.
        schema: The features of one period, and then those of `undated`.
        feature_order: Permutes those into the order of a model of one image.
    """

    observations: list[list[Band]]
    undated: tuple[Band, ...]
    schema: InputSchema
    feature_order: tuple[int, ...]


def infer_dates(bands: list[Band]) -> list[Band]:
    """If none of `bands` has a date, use a month in each file's name, or its directory's date."""
    if any(band.date for band in bands):
        return bands
    dated_bands = []
    for band in bands:
        file = band.raster.location
        month = _MONTH_PATTERN.search(file.name)
        timestamp = parse_date(f"{month[0]}-01" if month else file.parent.name)
        dated_bands.append(replace(band, date=timestamp))
    return dated_bands if len({band.date for band in dated_bands}) > 1 else bands


def plan_composite(
    name: str,
    bands: list[Band],
    product_indices: Container[int],
    options: ReadOptions,
    schema: InputSchema | None,
) -> Scene:
    """Plan the scene called `name` that composites `bands` by `options`, to match any `schema`.

    `product_indices` are the `image_index` values of the images that are products.
    """
    observations, undated = _group_observations(bands, product_indices)
    if len(observations) > MAX_OBSERVATIONS:
        raise InputError(
            f"{len(observations):,} observations are over the limit of {MAX_OBSERVATIONS:,}"
        )
    _check_undated(undated, observations[0])
    season = schema.recipe.season if schema else None
    if timeline := _plan_timeline(_list_dates(observations), options, season):
        observations = [
            group
            for group in observations
            if group[0].date and group[0].date in timeline.date_range
        ]
    # The features of a model without a season are not those of one period.
    period_schema = schema if season or not timeline else None
    selection = _select_observation_bands(observations, undated, options, period_schema)

    rasters = dict.fromkeys(band.raster for group in selection.observations for band in group)
    grid, aoi = crop_to_aoi(plan_mosaic_grid(list(rasters), options), options)
    for band in selection.undated:
        check_overlap(band.raster, grid)
    series = _build_series(selection.observations, grid, timeline, name)
    logger.info(
        "compositing %d observations into %d periods", len(series.observations), series.period_count
    )
    scene = Scene(name, grid, selection.schema, selection.undated, options, series=series, aoi=aoi)
    if not timeline:
        return _reorder_features(scene, selection.feature_order)
    scene = replace(scene, schema=_expand_schema(scene.schema, series.band_count, timeline, season))
    return _adopt_table_features(scene, schema) if schema and not season else scene


# Observations


def _group_observations(
    bands: Sequence[Band], product_indices: Container[int]
) -> tuple[list[list[Band]], list[Band]]:
    """Return the observations from the earliest, and the undated bands among dated ones.

    An observation is a product, or the files with one footprint and one time. A repeated band
    starts another.
    """
    has_dates = any(band.date for band in bands)
    undated = [band for band in bands if has_dates and not band.date]
    observed = [_infer_name(band) for band in bands if band.date or not has_dates]
    footprints = group_by_footprint(
        band.raster for band in observed if band.image_index not in product_indices
    )
    groups_by_key: dict[object, list[dict[object, Band]]] = {}
    for band in observed:
        key: object
        if band.image_index in product_indices:
            key = band.image_index
        elif band.date or band.raster.band_count == 1:
            key = band.date, footprints[band.raster]
        else:  # without a date, nothing shows that two images were acquired together
            key = band.raster
        groups, band_key = groups_by_key.setdefault(key, []), _get_band_key(band)
        if group := next((group for group in groups if band_key not in group), None):
            group[band_key] = band
        else:
            groups.append({band_key: band})
    observations = [list(group.values()) for groups in groups_by_key.values() for group in groups]
    for observation in observations:
        if observation[0].image_index not in product_indices:
            observation.sort(key=_get_file_order)
    observations.sort(key=lambda group: (group[0].date or datetime.min, _get_file_order(group[0])))
    return observations, undated


def _infer_name(band: Band) -> Band:
    """`red 2023-06-01` is the band `red`, and so is a single-band file in the directory `red`."""
    timestamp, name = split_date(band.feature.name)
    if timestamp:
        return replace(band, feature=Feature(name if is_descriptive_name(name) else None, 1))
    directory_name = band.raster.location.parent.name
    if not band.feature.name and band.raster.band_count == 1 and is_band_name(directory_name):
        return replace(band, feature=Feature(directory_name, 1))
    return band


def _get_band_key(band: Band) -> object:
    """Return what is unique to `band` in an observation: its name, or its path without dates."""
    if band.feature.name:
        return normalize_name(band.feature.name)
    file = band.raster.location
    directory_name = remove_date(file.parent.name) if band.date else None
    number = None if find_date(band.description) else band.number
    return directory_name, remove_date(file.stem), file.subdataset, number


def _get_file_order(band: Band) -> tuple[Any, ...]:
    file = band.raster.location
    return (
        get_natural_sort_key(remove_date(file.stem)),
        get_natural_sort_key(file.text),
        band.number,
    )


def _list_dates(observations: Sequence[Sequence[Band]]) -> list[datetime]:
    return [bands[0].date for bands in observations if bands[0].date]


def _check_undated(undated: list[Band], observation: list[Band]) -> None:
    """Undated files are stacked as they are, which is wrong for tiles or for one more image."""
    check_not_tiles(undated, "join the tiles of an undated layer first, as with gdalbuildvrt")
    for band in undated:
        if band.raster.band_count == len(observation) > 1:
            raise InputError(
                f"{band.raster.location} has no date, though it has as many bands as the dated "
                "images; put its date in its name, or leave it out"
            )


def _build_series(
    band_groups: list[list[Band]], grid: Grid, timeline: _Timeline | None, name: str
) -> Series:
    """Return the observations among `band_groups` that touch `grid`, each in its period."""
    observations = []
    for bands in band_groups:
        rasters = {band.raster.grid.identity: band.raster for band in bands}.values()
        if windows := [window for raster in rasters if (window := compute_footprint(raster, grid))]:
            timestamp = bands[0].date
            index = get_period_index(timestamp, timeline.starts) if timeline and timestamp else 0
            observations.append(Observation(tuple(bands), union(*windows), index))
    if not observations:
        raise InputError(f"the aoi lies between the images of {name}, and on none of them")
    if not timeline:
        return Series(tuple(observations), period_count=1)
    period_count = len(timeline.starts)
    empty_count = period_count - len({observation.period_index for observation in observations})
    if empty_count > period_count / 2:
        raise InputError(
            f"the season {timeline.date_range} is mostly empty: {empty_count} of its "
            f"{period_count} periods of {timeline.period} have no observation. Add images, or "
            "train with a longer period; under `run`, images are one season only if they share an "
            "output"
        )
    return Series(tuple(observations), period_count)


# Periods


def _plan_timeline(
    timestamps: Sequence[datetime], options: ReadOptions, season: Season | None
) -> _Timeline | None:
    """Return the periods that `options` or else the model's `season` gives; None for `all`."""
    period = Period.parse(options.composite or (season.period if season else "all"))
    if season and str(period) != season.period:
        raise InputError(
            f"the model was trained on a composite of {season.period}, not {options.composite}; "
            "leave composite out"
        )
    if period is None:
        return None
    if not timestamps:
        raise InputError(
            f"a composite of {period} needs dates, but the images have none; put one such as "
            "2023-06-01 in each file's name, or in each band's description"
        )
    if options.dates:
        date_range = DateRange.parse(options.dates)
    else:
        date_range = _infer_date_range(timestamps, period, season)
    if not season:
        return _Timeline(period, period.list_starts(date_range), date_range)
    _check_date_range(date_range, period, season)
    starts = [period.advance_date(date_range.first, index) for index in range(season.periods)]
    return _Timeline(period, starts, date_range)


def _infer_date_range(
    timestamps: Sequence[datetime], period: Period, season: Season | None
) -> DateRange:
    """Return the span of `timestamps`, or the occurrence of `season` that contains them."""
    first, last = min(timestamps).date(), max(timestamps).date()
    if not season:
        return DateRange(first.replace(day=1) if period.unit == "M" else first, last)
    month, day = map(int, season.start.split("-"))
    start = date(first.year - (first.month < month), month, 1) + timedelta(day - 1)
    date_range = DateRange(start, period.advance_date(start, season.periods) - timedelta(1))
    if last > date_range.last:
        raise InputError(
            f"the images run from {first} to {last}, which is not one of the model's seasons; say "
            f"which to map, as with --dates {date_range}"
        )
    return date_range


def _check_date_range(date_range: DateRange, period: Period, season: Season) -> None:
    """Reject a `date_range` that starts in another month than `season`, or has another length."""
    first, month = date_range.first, int(season.start[:2])
    if first.month != month:
        raise InputError(
            f"the model's season starts in {calendar.month_name[month]} ({season.start}), but "
            f"dates {date_range} start in {calendar.month_name[first.month]}, so its periods "
            "would be other times of year"
        )
    last_start = period.advance_date(first, season.periods - 1)
    earliest_end = last_start - _SEASON_TOLERANCE if period.unit == "D" else last_start
    latest_end = period.advance_date(first, season.periods) + _SEASON_TOLERANCE
    if not earliest_end <= date_range.last < latest_end:
        raise InputError(
            f"the model's season has {season.periods} periods of {season.period}, but dates "
            f"{date_range} hold {len(period.list_starts(date_range))}; give a season as long as "
            "in training"
        )


# Features


def _select_observation_bands(
    observations: list[list[Band]],
    undated: list[Band],
    options: ReadOptions,
    schema: InputSchema | None,
) -> _Selection:
    """Match every observation, followed by the `undated` bands, to the same features."""
    undated_stack = stack_bands(undated)
    stacks = [
        _append_bands(stack_bands(bands, names=options.band_names), undated_stack)
        for bands in observations
    ]
    schema = _get_period_schema(schema) if schema else _infer_period_schema(stacks, options)
    try:
        matches = [
            match_bands(schema, _apply_selectors(stack, options), is_manual=bool(options.bands))
            for stack in stacks
        ]
    except InputError as error:
        raise InputError(
            "each observation of a composite needs the same bands, and any undated layers that "
            f"training had, but {error}"
        ) from None

    def is_undated(band: Band) -> bool:
        return bool(undated) and not band.date

    observed = [[band for band in bands if not is_undated(band)] for bands in matches]
    if not observed[0]:
        raise InputError(f"none of the bands to use is in {observations[0][0].raster.location}")
    indices = sorted(range(len(schema.features)), key=lambda index: is_undated(matches[0][index]))
    return _Selection(
        observed,
        tuple(filter(is_undated, matches[0])),
        structs.replace(schema, features=tuple(schema.features[index] for index in indices)),
        feature_order=tuple(map(indices.index, range(len(indices)))),
    )


def _append_bands(stack: list[Band], other_stack: list[Band]) -> list[Band]:
    """Return `stack` and then `other_stack`, whose positions continue from it."""
    features = _renumber_features([band.feature for band in other_stack], len(stack) + 1)
    pairs = zip(other_stack, features, strict=True)
    return stack + [replace(band, feature=feature) for band, feature in pairs]


def _renumber_features(features: Sequence[Feature], start: int) -> list[Feature]:
    return [
        Feature(feature.name, position, feature.file)
        for position, feature in enumerate(features, start)
    ]


def _apply_selectors(stack: list[Band], options: ReadOptions) -> list[Band]:
    """Apply `options.bands` to an observation. Undated bands all stay, unless it names some."""
    if not options.bands:
        return stack
    selected = select_bands(stack, options.bands)
    has_dates = any(band.date for band in stack)
    undated = [band for band in stack if has_dates and not band.date]
    return selected if any(band in undated for band in selected) else selected + undated


def _get_period_schema(schema: InputSchema) -> InputSchema:
    """Return a model's `schema` with the features of one period, and then the undated ones."""
    if not (season := schema.recipe.season):
        return schema
    undated = schema.features[season.periods * len(season.bands) :]
    features = *season.bands, *_renumber_features(undated, len(season.bands) + 1)
    return InputSchema(features, None, schema.recipe)


def _infer_period_schema(stacks: list[list[Band]], options: ReadOptions) -> InputSchema:
    """Return one period's schema for training. Products give the bands that all sensors have."""
    largest_stack = max(stacks, key=len)
    recipe = Recipe(sensor=find_numbering_sensor(largest_stack))
    if options.bands:
        bands = _apply_selectors(stacks[0], options)
        return InputSchema(tuple(band.feature for band in bands), len(stacks[0]), recipe)
    names_by_sensor: dict[str | None, set[str]] = {}
    for stack in stacks:
        names = (normalize_name(band.feature.label) for band in stack)
        names_by_sensor.setdefault(stack[0].sensor, set()).update(names)
    are_products = all(stack[0].product_nodata for stack in stacks)
    usable_names = (set.intersection if are_products else set.union)(*names_by_sensor.values())
    defaults = select_bands(largest_stack, None)
    bands = [band for band in defaults if normalize_name(band.feature.label) in usable_names]
    features = tuple(band.feature for band in bands or largest_stack)
    return InputSchema(features, len(largest_stack), recipe)


def _reorder_features(scene: Scene, order: tuple[int, ...]) -> Scene:
    if order == tuple(range(len(order))):
        return scene
    schema = structs.replace(scene.schema, features=tuple(scene.features[index] for index in order))
    return replace(scene, schema=schema, feature_order=order)


def _expand_schema(
    schema: InputSchema, band_count: int, timeline: _Timeline, season: Season | None
) -> InputSchema:
    """Repeat the first `band_count` features of `schema` for each period of `timeline`."""
    bands, undated = schema.features[:band_count], schema.features[band_count:]
    period_count = len(timeline.starts)
    check_feature_count(band_count * period_count + len(undated))
    names = [
        f"{band.name or band.file or band.label} in period {number}"
        for number in range(1, period_count + 1)
        for band in bands
    ]
    features = (
        *(Feature(name, position) for position, name in enumerate(names, 1)),
        *_renumber_features(undated, len(names) + 1),
    )
    start = f"{timeline.starts[0]:%m-%d}"
    season = season or Season(str(timeline.period), start, period_count, bands)
    return InputSchema(features, len(features), structs.replace(schema.recipe, season=season))


def _adopt_table_features(scene: Scene, schema: InputSchema) -> Scene:
    """A model from a table has no season, but its columns may be a time series of periods."""
    if len(scene.features) != len(schema.features) or schema.scene_bands:
        raise InputError(
            "the model was not trained on a season, so it cannot take a composite of "
            f"{scene.options.composite}; use --composite all for its features, which are "
            f"{format_list(schema.feature_names)}"
        )
    return replace(scene, schema=structs.replace(scene.schema, features=schema.features))
