"""A planned scene: features on one grid, and all that a worker needs in order to read them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
from rasterio.windows import Window

from leansvm.arrays import Floats
from leansvm.config.options import ReadOptions
from leansvm.model.predictor import MissingValueRule
from leansvm.model.schema import Feature, InputSchema, resolve_units
from leansvm.raster.bands import Band, MaskBand, Raster
from leansvm.raster.grid import Grid
lazy from leansvm.vector.rasterize import Runs

_TARGET_READ_BYTES = 4 << 20  # stays in the CPU cache during prediction
_TARGET_READ_SIDE = 512
_MAX_READ_BYTES = 128 << 20  # a larger block is split into several reads
_SINGLE_STRIP_READ_COUNT = 12  # GDAL keeps such a file decoded, but copies all of it for each read

type _OptionalRuns = Runs | None  # a dataclass would resolve the lazy import itself


@dataclass(frozen=True)
class Observation:
    """The `bands` of one acquisition, the `window` of the scene that they cover, and its period."""

    bands: tuple[Band, ...]
    window: Window
    period_index: int


@dataclass(frozen=True)
class Series:
    """The `observations` of a composite. Each has the same bands, in the same order."""

    observations: tuple[Observation, ...]
    period_count: int

    @property
    def band_count(self) -> int:
        """The bands in each observation."""
        return len(self.observations[0].bands)

    @property
    def bands(self) -> list[Band]:
        """The bands of all observations."""
        return [band for observation in self.observations for band in observation.bands]

    @property
    def dtype(self) -> np.dtype[Any]:
        """A type that holds the raw values of every band."""
        return _get_common_dtype(self.bands)


@dataclass(frozen=True)
class Scene:
    """Features on one grid: those of any `series`, period by period, and then `bands`.

    It is immutable and holds no open file, so it can be pickled and shared between threads.

    Attributes:
        name: Identifies it in messages.
        grid: The grid on which all bands are read.
        schema: What a model stores in order to read other scenes the same way.
        bands: The bands that are stacked without compositing.
        options: The user's options for reading.
        series: The observations of a composite.
        feature_order: Permutes the values, if the model takes them in another order.
        aoi: The pixels in the area of interest, if there is one.
        detects_nodata: Whether to look for undeclared nodata.
    """

    name: str
    grid: Grid
    schema: InputSchema
    bands: tuple[Band, ...]
    options: ReadOptions
    series: Series | None = None
    feature_order: tuple[int, ...] = ()
    aoi: _OptionalRuns = None
    detects_nodata: bool = True

    @property
    def features(self) -> tuple[Feature, ...]:
        """The features of `schema`."""
        return self.schema.features

    @cached_property
    def all_bands(self) -> tuple[Band, ...]:
        """The bands of `series`, and then `bands`."""
        return *(self.series.bands if self.series else ()), *self.bands

    @cached_property
    def mask_bands(self) -> tuple[MaskBand, ...]:
        """The distinct raster masks of all bands."""
        masks = (mask for band in self.all_bands for mask in band.masks)
        return tuple(dict.fromkeys(mask for mask in masks if isinstance(mask, MaskBand)))

    @cached_property
    def rasters(self) -> tuple[Raster, ...]:
        """The distinct files of all bands and masks."""
        bands: tuple[Band | MaskBand, ...] = *self.all_bands, *self.mask_bands
        return tuple(dict.fromkeys(band.raster for band in bands))

    @cached_property
    def is_remote(self) -> bool:
        """Whether any of `rasters` is remote."""
        return any(raster.location.is_remote for raster in self.rasters)

    @property
    def missing_rule(self) -> MissingValueRule:
        """The rule that determines which pixels get a class or can be samples."""
        return MissingValueRule.from_fraction(len(self.features), self.options.max_missing)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values that a reader returns; a float if they may include NaN."""
        if self.series:
            return np.dtype(np.float32)
        dtype = _get_common_dtype(self.bands)
        return np.result_type(dtype, np.float32) if self.missing_rule.allows_missing else dtype

    @cached_property
    def pixel_bytes(self) -> int:
        """The bytes read for one pixel: its features, or its observations if those are larger."""
        feature_bytes = len(self.features) * self.dtype.itemsize
        if not (series := self.series):
            return feature_bytes
        windows = (observation.window for observation in series.observations)
        observed_count = sum(window.height * window.width for window in windows)
        mean_depth = observed_count / (self.grid.height * self.grid.width)
        return max(feature_bytes, round(mean_depth * series.band_count * series.dtype.itemsize))

    @cached_property
    def units(self) -> tuple[Floats, Floats]:
        """The scale and offset that convert each feature, as read, to physical units."""
        declared = [(band.scale, band.offset) for band in self.bands]
        if not self.series:
            return resolve_units(
                *np.array(declared).T, scale=self.options.scale, offset=self.options.offset
            )
        composited = [(1.0, 0.0)] * (len(self.features) - len(declared))  # converted while read
        scale, offset = np.array(composited + declared)[list(self.feature_order) or slice(None)].T
        return scale, offset

    @cached_property
    def block_shape(self) -> tuple[int, int]:
        """The largest tile or strip of any band's file, in pixels of `grid`."""
        shapes = [
            np.multiply(raster.block_shape, _get_upsampling_factor(raster.grid, self.grid))
            for raster in dict.fromkeys(band.raster for band in self.all_bands)
        ]
        height, width = np.max(shapes, axis=0)
        return min(int(height), self.grid.height), min(int(width), self.grid.width)

    @property
    def is_striped(self) -> bool:
        """Whether reading part of a row costs as much as reading all of it."""
        return self.block_shape[1] == self.grid.width

    @cached_property
    def read_shape(self) -> tuple[int, int]:
        """The shape to read at once: whole blocks, few enough to stay in the CPU cache."""
        height, width = self.block_shape
        if not self.is_striped:
            width *= max(1, _TARGET_READ_SIDE // width)
        row_bytes = width * len(self.features) * self.dtype.itemsize
        if height * row_bytes > _MAX_READ_BYTES:
            read_count = ceil(height * row_bytes / _MAX_READ_BYTES)
            if (height, width) == (self.grid.height, self.grid.width):
                read_count = _SINGLE_STRIP_READ_COUNT
            return ceil(height / read_count), width
        row_count = min(_TARGET_READ_BYTES // row_bytes, _TARGET_READ_SIDE)
        return height * max(1, row_count // height), width


def build_band_scene(band: Band, grid: Grid | None = None) -> Scene:
    """Return a scene of the raw values of `band`, such as a map's codes, on `grid` or its own."""
    return Scene(
        str(band.raster.location),
        grid or band.raster.grid,
        InputSchema((band.feature,)),
        (band,),
        ReadOptions(scale=1.0, offset=0.0),
        detects_nodata=False,
    )


def _get_common_dtype(bands: Iterable[Band]) -> np.dtype[Any]:
    dtype = np.result_type(*{band.dtype for band in bands})
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _get_upsampling_factor(source: Grid, target: Grid) -> int:
    """Return how many pixels of `target` span one of `source`; 1 if their CRSs differ."""
    if not target.shares_crs(source.crs):
        return 1
    return max(1, round(abs(source.transform.determinant / target.transform.determinant) ** 0.5))
