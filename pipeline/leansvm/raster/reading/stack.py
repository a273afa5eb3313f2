"""Reading stacked bands, and marking their missing values: nodata, masks and undeclared nodata."""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.windows import Window
lazy import shapely

from leansvm.arrays import Mask
from leansvm.config.options import ReadOptions
from leansvm.model.schema import Validity
from leansvm.raster.bands import Band, MaskBand, MaskPolygons
from leansvm.raster.dataset import open_dataset, translate_pixel_errors
from leansvm.raster.grid import Grid
from leansvm.raster.reading.open_files import OpenFiles, ReadRequest
from leansvm.raster.windows import list_corner_windows, scatter_windows
lazy from leansvm.vector.rasterize import rasterize_shapes
lazy from leansvm.vector.reproject import project_to_grid

logger = logging.getLogger(__name__)

_SENTINELS = -9_999, -32_767, -32_768, -99_999, -999_999, -2_147_483_648  # never measurements
_MAX_NEGATIVE_SENTINEL = -999
_MIN_HUGE_SENTINEL = 1e30  # covers float32's limits, and netCDF's 9.97e36
_MIN_GROUP_SIZE = 3  # two bands, such as slope and aspect, can both be 0 on real ground
_SAMPLE_SIDE, _SAMPLE_WINDOW_COUNT = 256, 24
_CORNER_SIDE = 2
_MIN_ZERO_FRACTION = 0.002  # of the sample: fewer zeros are isolated dark pixels
_MIN_ZERO_DISTANCE = 5  # quantization steps between 0 and a band's darkest real values

_zero_is_nodata_cache: dict[tuple[bytes, int], bool] = {}  # racing threads store the same result


class MissingCauses(NamedTuple):
    """The pixels `masked` in some band, and those with `undeclared` nodata; None if none can be."""

    masked: Mask | None = None
    undeclared: Mask | None = None


class StackReader:
    """Reads `bands` with the `nodata` and `valid_range` of `options`.

    With `detects_nodata`, its `nodata_detector` also marks undeclared nodata.
    """

    def __init__(
        self, bands: Sequence[Band], options: ReadOptions, *, detects_nodata: bool = True
    ) -> None:
        self._groups = []  # consecutive bands of one file are read at once
        for (raster, _), group in groupby(
            range(len(bands)), lambda index: (bands[index].raster, bands[index].dtype)
        ):
            indices = list(group)
            band_numbers = tuple(bands[index].number for index in indices)
            self._groups.append((raster, band_numbers, slice(indices[0], indices[-1] + 1)))
        self._indices_by_mask: dict[MaskBand | MaskPolygons, list[int]] = {}
        for index, band in enumerate(bands):
            for mask in band.masks:
                self._indices_by_mask.setdefault(mask, []).append(index)
        self._validities = [
            Validity.from_nodata(
                band.dtype,
                (band.nodata, *band.product_nodata),
                nodata=options.nodata,
                valid_range=options.valid_range,
            )
            for band in bands
        ]
        is_detecting = detects_nodata and options.nodata != "none"
        self.nodata_detector = NodataDetector(bands if is_detecting else ())

    def plan_requests(self, window: Window) -> Iterator[ReadRequest]:
        """Yield the requests that `read` makes for `window`, in order."""
        for mask in self._indices_by_mask:
            if isinstance(mask, MaskBand):
                yield ReadRequest(mask.raster, (mask.number,), window)
        for raster, band_numbers, _ in self._groups:
            yield ReadRequest(raster, band_numbers, window)

    def read(
        self, files: OpenFiles, window: Window, values: NDArray[Any], missing: Mask
    ) -> MissingCauses:
        """Read `window` from `files` into (bands, height, width) `values`, and set `missing`."""
        masked = self._apply_masks(files, window, missing)
        for raster, band_numbers, band_slice in self._groups:
            if missing[band_slice].all():
                values[band_slice] = 0
                continue
            absent = files.read(ReadRequest(raster, band_numbers, window), values[band_slice])
            if absent is not None:
                missing[band_slice] |= absent
        for plane, plane_missing, validity in zip(values, missing, self._validities, strict=True):
            validity.mark_missing(plane, plane_missing)
        return MissingCauses(masked, self.nodata_detector.mark_missing(values, missing))

    def _apply_masks(self, files: OpenFiles, window: Window, missing: Mask) -> Mask | None:
        """Set `missing` under each mask; return the masked pixels, without the masks' nodata."""
        if not self._indices_by_mask:
            return None
        all_clouds = np.zeros(missing.shape[1:], bool)
        for mask, indices in self._indices_by_mask.items():
            if isinstance(mask, MaskPolygons):
                masked = clouds = _rasterize_mask(mask, files.grid, window)
            else:
                codes = np.empty((1, *all_clouds.shape), mask.dtype)
                absent = files.read(ReadRequest(mask.raster, (mask.number,), window), codes)
                masked, nodata = mask.rule.find_masked(codes[0]), mask.rule.nodata
                if absent is not None:  # where a mask has no data, the sky counts as clear
                    masked &= ~absent
                clouds = masked if nodata is None else masked & (codes[0] != nodata)
            all_clouds |= clouds
            for index in indices:
                missing[index] |= masked
        return all_clouds


class NodataDetector:
    """Finds undeclared nodata in those of `bands` that declare none. It is any of these:

    - a sentinel such as −9999;
    - 0 in every band of one image;
    - 0 in one band of an image, if a corner is 0 and the band's other values are far from 0.
    """

    def __init__(self, bands: Sequence[Band]) -> None:
        self._bands = {index: band for index, band in enumerate(bands) if not band.declares_nodata}
        images: dict[object, list[int]] = {}
        for index, band in self._bands.items():
            source = band.raster.key if band.raster.band_count > 1 else band.dtype
            images.setdefault((source, band.date), []).append(index)
        self._groups = [indices for indices in images.values() if len(indices) >= _MIN_GROUP_SIZE]
        self._image_indices = {index for indices in self._groups for index in indices}
        is_single_image = len(self._groups) == len(images) == 1
        if len(self._bands) == len(bands) > 1 and not is_single_image:
            self._groups.append(list(self._bands))

    def mark_missing(self, values: NDArray[Any], missing: Mask) -> Mask | None:
        """Set `missing` where (bands, height, width) `values` are nodata; return the new pixels."""
        candidates = [index for index in self._bands if _may_contain_nodata(values[index])]
        if not candidates:
            return None
        nodata = np.zeros_like(missing)
        for indices in self._groups:
            if set(indices) <= set(candidates):
                first_plane = values[indices[0]]
                is_constant = (first_plane == 0) | _find_extreme(first_plane)
                for index in indices[1:]:
                    is_constant &= values[index] == first_plane
                nodata[indices] |= is_constant
        for index in candidates:
            plane = values[index]
            if plane.dtype.kind != "u" and (is_extreme := _find_extreme(plane)).any():
                is_sentinel = np.isin(plane, _SENTINELS) | (np.abs(plane) > _MIN_HUGE_SENTINEL)
                nodata[index] |= is_extreme & is_sentinel
            other_zeros = (plane == 0) & ~nodata[index]
            if other_zeros.any() and self._has_zero_border(index):
                nodata[index] |= other_zeros
        newly_missing = np.asarray((nodata & ~missing).any(axis=0))
        missing |= nodata
        return newly_missing

    def count_white(self, values: NDArray[Any], missing: Mask) -> int:
        """Count the pixels of `values` that saturate every band and are not `missing`.

        They are a white border, or snow and roofs.
        """
        if values.dtype.kind != "u" or not len(self._bands) == len(values) > 1:
            return 0
        maximum = np.iinfo(values.dtype).max
        if values[0].max() != maximum:
            return 0
        return int(((values == maximum) & ~missing).all(axis=0).sum())

    def _has_zero_border(self, index: int) -> bool:
        """Test only an image's bands: in a layer such as tree cover, 0 is a measurement."""
        band = self._bands[index]
        if not (band.alias or index in self._image_indices):
            return False
        key = band.raster.key, band.number
        if key not in _zero_is_nodata_cache:
            _zero_is_nodata_cache[key] = _is_zero_nodata(band)
        return _zero_is_nodata_cache[key]


def _may_contain_nodata(plane: NDArray[Any]) -> bool:
    """Return whether `plane` has a value that is not positive, or is huge."""
    if plane.dtype.kind != "f":
        return bool(plane.min() <= 0)
    return bool(
        np.fmin.reduce(plane, None) <= 0 or np.fmax.reduce(plane, None) > _MIN_HUGE_SENTINEL
    )


def _find_extreme(plane: NDArray[Any]) -> Mask:
    """Return which values of `plane` are in the range of sentinels."""
    if plane.dtype.kind == "u":
        return np.zeros(plane.shape, bool)
    return np.asarray((plane <= _MAX_NEGATIVE_SENTINEL) | (plane > _MIN_HUGE_SENTINEL))


def _is_zero_nodata(band: Band) -> bool:
    """Decide from a sample of the whole file, so that every chunk gets the same result."""
    raster, extent = band.raster, band.raster.grid.window
    corners = list_corner_windows(extent, _SAMPLE_SIDE)
    corner_slices = product((np.s_[:_CORNER_SIDE], np.s_[-_CORNER_SIDE:]), repeat=2)
    with open_dataset(raster.file) as dataset, translate_pixel_errors(raster.location, extent):
        has_zero_corner = any(
            not dataset.read(band.number, window=window)[slices].any()
            for window, slices in zip(corners, corner_slices, strict=True)
        )
        scattered = scatter_windows(extent, _SAMPLE_SIDE, _SAMPLE_SIDE)[:_SAMPLE_WINDOW_COUNT]
        is_nodata = has_zero_corner and _are_zeros_outliers(dataset, band, corners + scattered)
    meaning = "undeclared nodata" if is_nodata else "a measurement"
    logger.info("0 in band %d of %s is %s", band.number, raster.location, meaning)
    return is_nodata


def _are_zeros_outliers(dataset: Any, band: Band, windows: list[Window]) -> bool:
    """Return whether `band` has many zeros in `windows`, and hardly any other value near 0."""
    samples, zero_count = [], 0
    for window in dict.fromkeys(windows):
        values = dataset.read(window=window)
        plane = values[band.number - 1]
        is_zero = plane == 0
        if len(values) > 1:  # in a file of several dates, one date's bands are 0 together
            zero_band_counts = (values == 0).sum(axis=0)
            is_zero &= (zero_band_counts >= _MIN_GROUP_SIZE) & (zero_band_counts < len(values))
        zero_count += int(np.count_nonzero(is_zero))
        samples.append(plane.ravel())
    sample = np.concatenate(samples)
    magnitudes = np.abs(sample[np.isfinite(sample) & (sample != 0)].astype(np.float64))
    levels = np.unique(magnitudes)
    if len(levels) < 4 * _MIN_ZERO_DISTANCE or zero_count < _MIN_ZERO_FRACTION * len(sample):
        return False
    step = max(np.diff(levels).min(), np.median(magnitudes) / 500)  # floats are not quantized
    return bool(np.quantile(magnitudes, _MIN_ZERO_FRACTION) >= _MIN_ZERO_DISTANCE * step)


def _rasterize_mask(mask: MaskPolygons, grid: Grid, window: Window) -> Mask:
    polygons = np.array([shapely.Polygon(rings[0], rings[1:]) for rings in mask.polygons])
    shapes = project_to_grid(polygons, mask.crs, grid).shapes
    return rasterize_shapes(shapes, window).compute_mask(window)
