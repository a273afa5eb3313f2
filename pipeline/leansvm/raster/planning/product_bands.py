"""Applying a product's metadata to the headers of its files."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leansvm.config.options import ReadOptions
from leansvm.errors import InputError, format_list
from leansvm.model.schema import Feature, normalize_name
from leansvm.products.product import Asset, BandMetadata, OffsetCheck, Product, QualityFile
from leansvm.products.sensors import SENSORS, MaskRule
from leansvm.raster.bands import Band, MaskBand, MaskPolygons, read_bands
from leansvm.raster.dataset import open_dataset, translate_pixel_errors
from leansvm.raster.grid import Grid
from leansvm.storage.files import ResolvedFile, map_locations, resolve_file
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_PREVIEW_SIDE = 512  # pixels, which a cloud-optimised file stores as one overview
_DARK_THRESHOLD = 900  # red that still includes the offset of 1,000 is hardly ever darker
_MAX_DARK_FRACTION = 0.02  # of the clear pixels: what shadows and sensor noise can explain
_MIN_CLEAR_FRACTION = 0.01


def read_product_bands(
    product: Product,
    files: Mapping[Location, ResolvedFile],
    options: ReadOptions,
    required_names: Sequence[str],
) -> list[Band]:
    """Return the bands of `product` in reflectance, with its masks as `options` configures them.

    `files` are those already resolved. If `required_names` are given, only their files are opened.
    """
    _check_complete(product, options, required_names)
    discovered = {file.location: file for file in product.resolved_files}

    @cache
    def resolve_asset(location: Location) -> ResolvedFile:
        """Sign an asset only when it is about to be read. Assets have no remote sidecars."""
        if location.signer:
            location = replace(Location.parse(location.signer()), signer=location.signer)
        file = files.get(location) or discovered.get(location)
        return file or resolve_file(location, sidecar_patterns=())

    keeps_clouds = options.mask == "none"
    assets = _select_assets(product.assets, required_names)
    quality_files = [
        file for file in product.quality_files if not (keeps_clouds and file.marks_clouds)
    ]
    locations = [asset.location for asset in assets] + [file.location for file in quality_files]
    headers = map_locations(lambda location: read_bands(resolve_asset(location)), locations)
    asset_headers, quality_headers = headers[: len(assets)], headers[len(assets) :]

    masks: list[MaskBand | MaskPolygons] = []
    for quality_file, header in zip(quality_files, quality_headers, strict=True):
        masks += _build_masks(quality_file, header, options)
    if product.cloud_polygons and not keeps_clouds:
        masks.append(MaskPolygons(product.cloud_polygons, headers[0][0].raster.grid.crs))

    is_corrected = False
    if product.offset_check and options.offset is None:
        check = product.offset_check
        is_corrected = _is_offset_removed(check, quality_files, resolve_asset, product.name)
        logger.info("%s %s the offset", product.name, "lacks" if is_corrected else "includes")
    return [
        replace(band, masks=tuple(masks), sensor=product.sensor, date=product.date)
        for asset, header in zip(assets, asset_headers, strict=True)
        for band in _apply_metadata(asset, header, is_corrected=is_corrected)
    ]


def _check_complete(product: Product, options: ReadOptions, required_names: Sequence[str]) -> None:
    """Reject a `product` that lacks a required band of its sensor, or its cloud mask."""
    names = {band.name for asset in product.assets for band in asset.bands}
    sensor_names = SENSORS[product.sensor].all_bands.values() if product.sensor else ()
    missing = [name for name in required_names if name in sensor_names and name not in names]
    if missing or not names:
        raise InputError(
            f"{product.name} has no band named {format_list(missing or sensor_names)}, so it is "
            "incomplete; download it again"
        )
    if product.absent_mask and not options.mask:
        raise InputError(
            f"{product.name} lacks its cloud mask, {product.absent_mask}. If it is incomplete, "
            "download it again; otherwise give a --mask, or keep its clouds with --mask none"
        )


def _select_assets(assets: Sequence[Asset], required_names: Sequence[str]) -> list[Asset]:
    """Return the assets that have `required_names`, and the defaults if any name is not found."""
    required = {normalize_name(name) for name in required_names}
    matches = {
        asset: required.intersection(
            normalize_name(name) for band in asset.bands for name in (band.name, band.token) if name
        )
        for asset in assets
    }
    if required and required == set().union(*matches.values()):
        return [asset for asset in assets if matches[asset]]
    selected = [asset for asset in assets if asset.is_default or matches[asset]]
    return sorted(selected or assets, key=lambda asset: not asset.is_default)


def _build_masks(file: QualityFile, header: list[Band], options: ReadOptions) -> list[MaskBand]:
    """Without a mask file of the user's, the rule in `options` replaces that for clouds."""
    rule = file.rule
    if file.marks_clouds and not options.mask and (options.mask_values or options.mask_bits):
        rule = MaskRule(options.mask_values or (), options.mask_bits or (), rule.nodata)
    bands = (band for band in header if band.number in file.band_numbers)
    return [MaskBand(band.raster, band.number, band.dtype, rule) for band in bands]


def _apply_metadata(asset: Asset, header: list[Band], *, is_corrected: bool) -> list[Band]:
    """Override `header` with what `asset` declares, and with no offset if `is_corrected`."""
    declared = (
        asset.bands if len(asset.bands) == len(header) else [BandMetadata(None)] * len(header)
    )
    bands = []
    for band, metadata in zip(header, declared, strict=True):
        offset = 0.0 if is_corrected else metadata.offset
        bands.append(
            replace(
                band,
                feature=Feature(metadata.name or band.feature.name, 1),
                alias=metadata.token,
                scale=band.scale if metadata.scale is None else metadata.scale,
                offset=band.offset if offset is None else offset,
                product_nodata=metadata.nodata,
                is_default=asset.is_default,
            )
        )
    return bands


def _is_offset_removed(
    check: OffsetCheck,
    quality_files: Sequence[QualityFile],
    resolve_asset: Callable[[Location], ResolvedFile],
    product_name: str,
) -> bool:
    """Dark pixels prove that the catalogue has removed the offset; bright ones prove nothing."""
    red = _read_preview(resolve_asset(check.red))
    is_clear = red > 0
    for file in quality_files:
        codes = _read_preview(resolve_asset(file.location), shape=red.shape)
        is_clear &= ~file.rule.find_masked(codes)
    if is_clear.sum() < _MIN_CLEAR_FRACTION * red.size:  # too few to decide by, or to matter
        return check.is_claimed is False
    if (red[is_clear] < _DARK_THRESHOLD).mean() > _MAX_DARK_FRACTION:
        return True
    if check.is_claimed:
        return False
    raise InputError(
        f"the catalogue leaves it in doubt whether {product_name} still includes Sentinel-2's "
        "offset, and its pixels are too bright to show it; give --offset -0.1 if it does, or "
        "--offset 0"
    )


def _read_preview(file: ResolvedFile, *, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    """Return the first band of `file`, downsampled to `shape` or to a preview's size."""
    with (
        open_dataset(file) as dataset,
        translate_pixel_errors(file.location, Grid.from_dataset(dataset).window),
    ):
        shape = shape or tuple(min(side, _PREVIEW_SIDE) for side in dataset.shape)
        return np.asarray(dataset.read(1, out_shape=shape))
