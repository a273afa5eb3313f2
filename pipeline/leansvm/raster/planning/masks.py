"""The user's mask files: what their values mean, and which bands each of them masks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from itertools import chain, product

from leansvm.concurrency import map_concurrently
from leansvm.config.options import ReadOptions
from leansvm.errors import InputError, format_list
from leansvm.products.sensors import MaskRule, parse_mask_rule
from leansvm.raster.bands import Band, MaskBand, read_bands
from leansvm.raster.dates import find_date
from leansvm.raster.planning.extent import check_overlap, compute_footprint, group_by_footprint
from leansvm.storage.files import ResolvedFile

logger = logging.getLogger(__name__)

type _BandGroup = list[int]
"""The indices, among a scene's bands, of one image or of one date within it."""


def attach_masks(
    bands: list[Band], files: Sequence[ResolvedFile], options: ReadOptions, *, is_stack: bool
) -> list[Band]:
    """Return `bands` with the masks in `files`, whose values `options` interprets.

    Masks are paired with images by date, then by footprint, then in order. If `is_stack`, a single
    mask applies to every band.
    """
    map_function = map_concurrently if any(file.location.is_remote for file in files) else map
    layers = [layer for header in map_function(read_bands, files) for layer in header]
    groups = _group_bands(bands)
    if len(groups) == 1 and len(layers) > len(files):
        raise _build_count_error(layers, groups)
    if len(groups) == 1 or (is_stack and len(layers) == 1):
        pairs = list(product(groups, layers))
    else:
        pairs = _pair_layers(bands, groups, layers)
    indices_by_layer: dict[Band, list[int]] = {}
    for group, layer in pairs:
        indices_by_layer.setdefault(layer, []).extend(group)
    masked_bands = list(bands)
    for layer, indices in indices_by_layer.items():
        mask = _build_mask(layer, options)
        _check_mask_overlap(mask, [bands[index] for index in indices])
        logger.debug("%s masks %d bands by %s", layer.raster.location, len(indices), mask.rule)
        for index in indices:
            band = masked_bands[index]
            masked_bands[index] = replace(band, masks=(*band.masks, mask))
    return masked_bands


def _group_bands(bands: Sequence[Band]) -> list[_BandGroup]:
    """Group `bands` by image and date."""
    groups: dict[tuple[int, datetime | None, int], _BandGroup] = {}
    for index, band in enumerate(bands):
        # A time series may have one day twice, and then has two bands with the same description.
        is_time_step = find_date(band.description) and not band.feature.name
        key = band.image_index, band.date, band.number if is_time_step else 0
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _pair_layers(
    bands: list[Band], groups: list[_BandGroup], layers: list[Band]
) -> list[tuple[_BandGroup, Band]]:
    """Pair `groups` with mask `layers`. An undated image among dated ones needs no mask."""
    dated_groups = [group for group in groups if bands[group[0]].date]
    layers_by_day: dict[date | None, list[Band]] = {}
    for layer in layers:
        layers_by_day.setdefault(_get_day(layer), []).append(layer)
    pairs_by_day = bool(dated_groups) and None not in layers_by_day
    days = {_get_day(bands[group[0]]) for group in dated_groups}
    if len(layers) == 1 and days.isdisjoint(layers_by_day):
        pairs_by_day = False  # one mask for every date, whatever date its name contains
    if dated_groups and (pairs_by_day or len(layers) != len(groups)):
        groups = dated_groups
    footprints = group_by_footprint(band.raster for band in (*bands, *layers))
    groups_by_candidates: dict[tuple[Band, ...], list[_BandGroup]] = {}
    for group in groups:
        band = bands[group[0]]
        candidates = layers_by_day.get(_get_day(band), []) if pairs_by_day else layers
        if not candidates:
            raise InputError(f"no mask has the date {_get_day(band)} of {band.raster.location}")
        footprint = footprints[band.raster]
        coincident = [layer for layer in candidates if footprints[layer.raster] == footprint]
        groups_by_candidates.setdefault(tuple(coincident or candidates), []).append(group)
    pairs: list[tuple[_BandGroup, Band]] = []
    for shared_layers, sharing_groups in groups_by_candidates.items():
        if 1 in (len(shared_layers), len(sharing_groups)):
            pairs += product(sharing_groups, shared_layers)
        elif len(shared_layers) == len(sharing_groups):
            pairs += zip(sharing_groups, shared_layers, strict=True)
        else:
            raise _build_count_error(shared_layers, sharing_groups)
    return pairs


def _get_day(band: Band) -> date | None:
    return band.date.date() if band.date else None


def _build_count_error(layers: Sequence[Band], groups: Sequence[_BandGroup]) -> InputError:
    files = format_list(dict.fromkeys(layer.raster.location for layer in layers), limit=3)
    return InputError(
        f"there are {len(layers)} mask bands, in {files}, for {len(groups)} image(s) or date(s); "
        "give one mask, one for each image, or a band for each date"
    )


def _build_mask(layer: Band, options: ReadOptions) -> MaskBand:
    """Use the rule in `options`, or else that of the product whose quality file `layer` is."""
    rule = MaskRule(options.mask_values or (), options.mask_bits or ())
    if rule == MaskRule():
        rule = parse_mask_rule(f"{layer.raster.location.name} {layer.description}") or rule
    return MaskBand(layer.raster, layer.number, layer.dtype, rule, layer.nodata)


def _check_mask_overlap(mask: MaskBand, bands: Sequence[Band]) -> None:
    """Reject a `mask` that overlaps none of `bands`, and so would mask nothing."""
    grids = [band.raster.grid for band in bands]
    same_size = (grid for grid in grids if grid.window == mask.raster.grid.window)
    overlapping = (grid for grid in chain(same_size, grids) if compute_footprint(mask.raster, grid))
    check_overlap(mask.raster, next(overlapping, grids[0]))
