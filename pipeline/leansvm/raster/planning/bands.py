"""Naming a scene's bands, selecting among them, and matching them to a model's features."""

import logging
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import reduce
from itertools import groupby
from operator import and_
from typing import Any

from leansvm.concurrency import map_concurrently
from leansvm.config.options import ReadOptions
from leansvm.errors import InputError, format_list
from leansvm.model.schema import Feature, InputSchema, find_names, normalize_name
from leansvm.products.sensors import COMMON_NAMES, MSI, SENSORS, is_quality_name
from leansvm.raster.bands import Band, read_bands
from leansvm.raster.dates import remove_date
from leansvm.raster.discovery import Image
from leansvm.storage.files import ResolvedFile
from leansvm.storage.paths import Location, get_natural_sort_key
lazy from leansvm.raster.planning.product_bands import read_product_bands

logger = logging.getLogger(__name__)

_SPECTRAL_SUFFIX = re.compile(
    r"(?<![a-z])(coastal|blue|green|red|rededge|nir|swir|cirrus|pan|lwir|thermal)[\d_]*$",
    re.IGNORECASE,
)
_SPECTRAL_ORDER = "coastal", "blue", "green", "red", "rededge", "nir", "swir"


def read_image_bands(
    images: Sequence[Image],
    files: Mapping[Location, ResolvedFile],
    options: ReadOptions,
    *,
    required_names: Sequence[str],
    excluded: Container[Location],
) -> list[Band]:
    """Return the bands of `images`, whose resolved `files` are opened with `options`.

    A product's files are opened only for `required_names`, if there are any. The `excluded` files
    are skipped unless the user named them as images.
    """

    def read_image(image: Image) -> list[Band]:
        if image.product:
            return read_product_bands(image.product, files, options, required_names)
        is_explicit = not (image.is_directory or image.is_implicit)
        rasters = [files[name] for name in image.rasters if is_explicit or name not in excluded]
        if image.is_directory and not rasters:
            raise InputError(f"the directory {image} contains no raster files")
        headers = (map_concurrently if image.is_remote else map)(read_bands, rasters)
        return [
            replace(band, date=band.date or image.date) for header in headers for band in header
        ]

    map_function = map_concurrently if any(image.is_remote for image in images) else map
    bands = [
        replace(band, image_index=index)
        for index, image_bands in enumerate(map_function(read_image, images))
        for band in image_bands
    ]
    if not bands:
        raise InputError(f"{format_list(images)} contains only masks or labels, and no image")
    return bands


def check_stray_files(images: Sequence[Image], bands: Sequence[Band], *, is_stack: bool) -> None:
    """Reject `bands` from other rasters that a directory or a glob among `images` has included.

    Quality files are always rejected; files with unusual names only if `is_stack`.
    """
    implicit_indices = {
        index
        for index, image in enumerate(images)
        if not image.product and (image.is_directory or image.is_implicit)
    }
    files = {band.raster.location: band for band in bands if band.image_index in implicit_indices}
    strays = [file for file in files if is_quality_name(file.stem)]
    if len(strays) == len({band.raster for band in bands}):
        strays = []
    if is_stack and not strays:
        for index in sorted(implicit_indices):
            strays += _find_unusual_files(
                {file: band for file, band in files.items() if band.image_index == index}
            )
    if strays:
        raise InputError(
            f"{strays[0].parent} contains files unlike its band files: "
            f"{format_list(file.name for file in strays)}. Choose the bands with --bands, name "
            "each file with --image, or give a cloud mask with --mask"
        )


def stack_bands(bands: Sequence[Band], *, names: Sequence[str] | None = None) -> list[Band]:
    """Return `bands` with their positions in one stack, and with any `names` from the user.

    A repeated name is numbered from the earliest date, as in `red_1` and `red_2`.
    """
    if names is not None:
        if not len(bands) == len(names) == len({normalize_name(name) for name in names}):
            raise InputError(
                f"band_names is {format_list(names)}; expected {len(bands)} different names"
            )
        bands = [
            replace(band, feature=Feature(name, 1), alias=None)
            for band, name in zip(bands, names, strict=True)
        ]
    indices_by_name: dict[str, list[int]] = {}
    for index in order_by_date(bands):
        if name := bands[index].feature.name:
            indices_by_name.setdefault(normalize_name(name), []).append(index)
    rasters = list(dict.fromkeys(band.raster for band in bands))
    tags = dict(zip(rasters, _tag_files([raster.location for raster in rasters]), strict=True))
    stack = []
    for index, band in enumerate(bands):
        name, alias = band.feature.name, band.alias
        if name and len(duplicates := indices_by_name[normalize_name(name)]) > 1:
            name, alias = f"{name}_{duplicates.index(index) + 1}", name
        feature = Feature(name, index + 1, tags[band.raster])
        stack.append(replace(band, feature=feature, alias=alias))
    return stack


def order_by_date(bands: Sequence[Band]) -> list[int]:
    """Return the indices of `bands` from the earliest date, with undated ones last."""

    def get_sort_key(index: int) -> tuple[Any, ...]:
        band = bands[index]
        file_name = remove_date(band.raster.location.name) if band.date else ""
        return band.date or datetime.max, get_natural_sort_key(file_name), index

    return sorted(range(len(bands)), key=get_sort_key)


def find_numbering_sensor(bands: Sequence[Band]) -> str | None:
    """Return the one sensor whose band numbers, such as `B4`, name some of `bands`."""
    sensors = {
        band.sensor
        for band in bands
        if band.sensor and SENSORS[band.sensor].get_common_name(band.feature.label)
    }
    return sensors.pop() if len(sensors) == 1 else None


def select_bands(bands: list[Band], selectors: Sequence[int | str] | None) -> list[Band]:
    """Return the `bands` that `selectors` give by name or by number from 1, or the defaults.

    A repeated name selects all its bands.
    """
    if not selectors:
        return [band for band in bands if band.is_default] or bands
    matches = [
        _find_indices([selector], bands)[0]
        if isinstance(selector, str)
        else list(range(len(bands))[selector - 1 : selector])
        for selector in selectors
    ]
    if missing := [name for name, indices in zip(selectors, matches, strict=True) if not indices]:
        raise InputError(
            f"{_describe_stack(bands)} has no band {format_list(missing)}; its bands are "
            f"{format_list(band.feature.label for band in bands)}"
        )
    return [bands[index] for indices in matches for index in indices]


def match_bands(schema: InputSchema, bands: list[Band], *, is_manual: bool) -> list[Band]:
    """Return one of `bands` for each feature of `schema`: by name, file, or date and position.

    `is_manual` means that the user has selected `bands`, so only names override their order.
    """
    features = schema.features
    if _has_other_sensor(schema, bands):
        if not is_manual:
            raise _build_sensor_error(schema, bands)
    elif matches := _match_numbered_files(features, bands) or _match_by_name(features, bands):
        logger.debug("matched %d bands by name", len(matches))
        return matches
    if not is_manual:
        _check_names(features, bands)
        if matches := _match_by_file(features, bands):
            logger.debug("matched %d bands by file name", len(matches))
            return matches
        if len(bands) not in (schema.scene_bands, len(features)):
            bands = select_bands(bands, None)
        bands = _order_as_in_training(bands, schema)
    logger.debug("matching %d bands by position", len(bands))
    if not is_manual and len(bands) == schema.scene_bands:
        return [bands[feature.position - 1] for feature in features]
    feature_names = format_list(schema.feature_names)
    if len(bands) != len(features):
        raise InputError(
            f"the model needs {len(features)} bands ({feature_names}), but "
            f"{_describe_stack(bands)} gives {len(bands)}; stack more files, or choose with --bands"
        )
    if not (is_manual or schema.scene_bands) and _is_alphabetical(schema.feature_names):
        raise InputError(
            f"the bands of {_describe_stack(bands)} have no names, and the model's are in a "
            f"table's alphabetical order ({feature_names}); name the scene's bands, in its own "
            "order, with --band-names"
        )
    return bands


def _tag_files(files: list[Location]) -> Sequence[str | None]:
    """Return the words that distinguish each file's name, without a resolution if possible."""
    names = (file.stem + (file.subdataset[1] if file.subdataset else "") for file in files)
    word_counts = [Counter(re.findall(r"[^\W_]+", name.casefold())) for name in names]
    common_words = reduce(and_, word_counts) if word_counts else Counter()
    for ignored in (r"\d+m", ""):
        distinct_words = ((counts - common_words).elements() for counts in word_counts)
        tags = [
            "_".join(word for word in words if not re.fullmatch(ignored, word))
            for words in distinct_words
        ]
        if len(set(tags)) == len(tags) > 1:
            return tags
    return [None] * len(files)


def _find_unusual_files(files: dict[Location, Band]) -> list[Location]:
    """Return a directory's `files` whose names start differently from most, such as its labels."""
    prefixes = {file: re.split(r"[\W\d_]", file.name)[0] for file in files}
    spectral_prefixes = {prefixes[file] for file in files if _SPECTRAL_SUFFIX.search(file.stem)}
    kinds = {
        file: None if band.feature.name or prefixes[file] in spectral_prefixes else prefixes[file]
        for file, band in files.items()
    }
    usual_kind, count = Counter(kinds.values()).most_common(1)[0] if kinds else (None, 0)
    return [file for file in files if count > 1 and kinds[file] != usual_kind]


def _find_indices(names: Sequence[str], bands: Sequence[Band]) -> list[list[int]]:
    """Return the indices of the `bands` that have each of `names`, or else have it as an alias."""
    by_name = find_names(names, [band.feature.name for band in bands])
    by_alias = find_names(names, [band.alias for band in bands])
    return [named or aliased for named, aliased in zip(by_name, by_alias, strict=True)]


def _is_numbered(band: Band) -> bool:
    """Return whether `stack_bands` has numbered the repeated name of `band`."""
    return bool(band.alias and (band.feature.name or "").rpartition("_")[0] == band.alias)


def _match_by_name(features: Sequence[Feature], bands: list[Band]) -> list[Band] | None:
    """Match the named features. Unnamed ones take the remaining bands, if those are as many."""
    matches = _find_indices([feature.name for feature in features if feature.name], bands)
    if not matches or any(len(indices) != 1 for indices in matches):
        return None
    unnamed = [feature for feature in features if not feature.name]
    used_indices = {index for (index,) in matches}
    remaining = [band for index, band in enumerate(bands) if unnamed and index not in used_indices]
    if len(remaining) != len(unnamed):
        remaining = [band for band in remaining if not band.feature.name or _is_numbered(band)]
    if len(remaining) != len(unnamed):
        return None
    named_bands = (bands[index] for (index,) in matches)
    unnamed_bands = iter(_match_by_file(unnamed, remaining) or remaining)
    return [next(named_bands if feature.name else unnamed_bands) for feature in features]


def _match_numbered_files(features: Sequence[Feature], bands: list[Band]) -> list[Band] | None:
    """Match undated bands with a repeated name by file: their numbers only reflect the order."""
    if any(_is_numbered(band) and not band.date for band in bands):
        return _match_by_file(features, bands)
    return None


def _match_by_file(features: Sequence[Feature], bands: list[Band]) -> list[Band] | None:
    """Match by the words that distinguish the files' names, whatever the files' order."""
    matches: dict[Feature, Band] = {}
    sorted_features = sorted(features, key=lambda feature: (feature.file or "", feature.position))
    for tag, group in groupby(sorted_features, lambda feature: feature.file):
        file_features = list(group)
        file_bands = [band for band in bands if tag and band.feature.file == tag]
        if len(file_features) != len(file_bands):
            return None
        matches |= zip(file_features, file_bands, strict=True)
    return [matches[feature] for feature in features] or None


def _order_as_in_training(bands: list[Band], schema: InputSchema) -> list[Band]:
    """Put dated bands where the training stack had their dates. A table's are chronological."""
    if len({band.date for band in bands}) < 2:
        return bands
    chronological = [bands[index] for index in order_by_date(bands)]
    positions = schema.recipe.by_date
    if len(positions) == len(bands):
        return [
            chronological[rank] for rank in sorted(range(len(bands)), key=positions.__getitem__)
        ]
    if schema.scene_bands is None:
        dated_bands = iter(chronological)
        return [next(dated_bands) if band.date else band for band in bands]
    return bands


def _check_names(features: Sequence[Feature], bands: list[Band]) -> None:
    """Reject named bands that lack or repeat a feature's name, and band files that lack one."""
    names = [feature.name for feature in features if feature.name]
    matches = dict(zip(names, _find_indices(names, bands), strict=True))
    if repeated := [name for name in names if len(matches[name]) > 1]:
        raise InputError(
            f"{_describe_stack(bands)} has several bands named {format_list(repeated)}. If they "
            "are dates or tiles of one map, join them with --composite all; otherwise choose with "
            "--bands"
        )
    has_names = any(band.feature.name and not _is_numbered(band) for band in bands)
    if names and (has_names or any(matches.values())):
        missing = [name for name in names if not matches[name]]
    else:
        expected_tags = {feature.file for feature in features if feature.file}
        missing_tags = expected_tags - {band.feature.file for band in bands}
        missing = sorted(missing_tags) if len(missing_tags) < len(expected_tags) / 2 else []
    if not missing:
        return
    if (
        all(band.sensor and not band.product_nodata for band in bands)
        and set(missing) <= COMMON_NAMES
    ):
        raise InputError(
            f"the model takes a product's reflectance, but {_describe_stack(bands)} is only band "
            "files; give the whole product, or download its metadata file (MTL or MTD) again"
        )
    band_names = format_list(band.feature.name or band.feature.file or "?" for band in bands)
    raise InputError(
        f"{_describe_stack(bands)} has no band named {format_list(missing)}; its bands are "
        f"{band_names}. If it is complete, map them by hand: give --bands the scene's band "
        f"numbers in the model's order ({format_list(feature.label for feature in features)}), "
        "or name every band with --band-names"
    )


def _has_other_sensor(schema: InputSchema, bands: list[Band]) -> bool:
    """Return whether `schema` and `bands` are named by the band numbers of different sensors."""
    sensors = {band.sensor for band in bands if band.sensor and band.alias}
    return bool(schema.recipe.sensor and sensors and schema.recipe.sensor not in sensors)


def _build_sensor_error(schema: InputSchema, bands: list[Band]) -> InputError:
    """Return an error that lists the equivalent bands on the sensor of `bands`."""
    model_sensor = SENSORS[str(schema.recipe.sensor)]
    scene_sensor = SENSORS[next(band.sensor for band in bands if band.sensor)]
    tokens = {name: token for token, name in scene_sensor.all_bands.items()}
    tokens.setdefault("nir", tokens["nir08"])
    common_names = map(model_sensor.get_common_name, schema.feature_names)
    equivalents = [tokens.get(name or "", "") for name in common_names]
    remedy = ",".join(equivalents) if all(equivalents) else "in the model's order"
    return InputError(
        f"the model's bands are numbered as on {model_sensor.name}, but {_describe_stack(bands)} "
        f"is from another sensor, {scene_sensor.name}, on which the numbers mean other bands; "
        f"give --bands {remedy}"
    )


def _is_alphabetical(names: list[str]) -> bool:
    """Return whether `names` are sorted as text, as by Earth Engine, and not by wavelength."""
    if all(MSI.get_common_name(name) for name in names):
        by_wavelength = sorted(names, key=get_natural_sort_key)
    elif all(name.lower().startswith(_SPECTRAL_ORDER) for name in names):
        prefixes = _SPECTRAL_ORDER[::-1]
        by_wavelength = sorted(names, key=lambda name: list(map(name.lower().startswith, prefixes)))
    else:
        return False
    return names == sorted(names) != by_wavelength


def _describe_stack(bands: Sequence[Band]) -> str:
    first, *others = dict.fromkeys(band.raster.location for band in bands)
    return f"the stack of {first} and {len(others)} more" if others else str(first)
