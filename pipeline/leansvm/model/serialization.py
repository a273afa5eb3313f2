"""The model file: versioned JSON, and the migrations from every released version.

To change the format, increment `FORMAT_VERSION` and add the previous version to `_MIGRATIONS`.
"""

import logging
from collections.abc import Callable
from os import PathLike
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from leansvm.arrays import Floats
from leansvm.errors import InputError
from leansvm.model.schema import is_missing
lazy from leansvm.storage.files import resolve_file, write_bytes
lazy from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2

_MAX_FILE_MEGABYTES = 256  # far above any real model, so that a raster given by mistake is not read

type ModelPath = str | PathLike[str] | Location
type _Document = dict[str, Any]


class _Header(Struct):
    """The keys that every version has."""

    format: Literal["leansvm"]
    version: int


class _Version1(Struct):
    """The keys of a version 1 file that its migration reads."""

    class Region(Struct):
        mean: list[float]
        deviation: list[float]

    class Training(Struct):
        samples: list[int]

    region: Region
    training: Training


def encode_model(model: Struct) -> bytes:
    """Return the content of the file for `model`."""
    return msgspec.json.encode(model, enc_hook=lambda array: array.tolist()) + b"\n"


def decode_model[Model: Struct](data: bytes, model_type: type[Model], source_name: str) -> Model:
    """Decode `data` of any released version, migrate it, and validate it as `model_type`.

    Raises `InputError`, with `source_name` in its message, if `data` is not a readable model.
    """
    try:
        document = msgspec.json.decode(data)
        file_version = msgspec.convert(document, _Header).version
        if file_version != FORMAT_VERSION and file_version not in _MIGRATIONS:
            raise InputError(
                f"{source_name} has model format version {file_version}, and this leansvm reads "
                f"versions up to {FORMAT_VERSION}; upgrade leansvm"
            )
        for version in range(file_version, FORMAT_VERSION):
            logger.info("Migrating %s from model format version %d", source_name, version)
            document = _MIGRATIONS[version](document) | {"version": version + 1}
        return msgspec.convert(document, model_type, dec_hook=_decode_array)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{source_name} is damaged or is not a leansvm model ({error}); "
            "restore it or train again"
        ) from error


def read_model_file(path: ModelPath) -> tuple[bytes, str]:
    """Return the content of the file at `path`, and its name for messages."""
    file = resolve_file(Location.parse(path), sidecar_patterns=())
    if file.size > _MAX_FILE_MEGABYTES << 20:
        raise InputError(
            f"{file} is not a leansvm model: it has {file.size >> 20:,} MB; "
            f"expected at most {_MAX_FILE_MEGABYTES} MB"
        )
    logger.info("Reading the model %s (%d bytes)", file, file.size)
    return file.read_bytes(), str(file)


def write_model_file(data: bytes, path: ModelPath) -> None:
    """Write `data` to `path` atomically."""
    location = Location.parse(path)
    logger.info("Writing the model %s (%d bytes)", location, len(data))
    write_bytes(location, data)


def _decode_array(_: type, value: object) -> Floats:
    """Convert nested lists to an array. msgspec calls this for each field that holds one."""
    array = np.array(value, np.float64)
    if (invalid_values := array[is_missing(array)]).size:
        raise ValueError(f"got {invalid_values[0]}; expected finite numbers in float32's range")
    return array


def _migrate_version_1(document: _Document) -> _Document:
    """Add the keys of version 2, with values that leave every prediction unchanged.

    Version 1 had only the Gaussian kernel, had no asinh transform and read no products. With no
    `reach`, its confidence does not decay. With no loadings, it imputes a feature's mean.
    """
    version_1 = msgspec.convert(document, _Version1)
    imputer = {
        "mean": version_1.region.mean,
        "deviation": version_1.region.deviation,
        "loadings": [[] for _ in version_1.region.mean],
        "noise": 1.0,
    }
    sample_count = max(sum(version_1.training.samples), 1)
    priors = [count / sample_count for count in version_1.training.samples]
    return document | {
        "recipe": {"reads_products": False},
        "encoding": {"gaps": imputer, "indicators": []},
        "reach": None,
        "training": document["training"] | {"kernel": "rbf", "shares": priors},
    }


_MIGRATIONS: dict[int, Callable[[_Document], _Document]] = {1: _migrate_version_1}
"""For each older version, the function that converts its document to the next version."""
