"""Reading a scene's features window by window, and checking the counts of what was read."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from rasterio.windows import Window

from leansvm.arrays import Floats, Mask
from leansvm.config.options import ReadOptions
from leansvm.errors import InputError, format_list
from leansvm.model.predictor import Counts
from leansvm.model.schema import Feature, InputSchema, mark_not_finite
from leansvm.products.sensors import MaskRule
from leansvm.raster.bands import Band, MaskBand
from leansvm.raster.dataset import open_dataset
from leansvm.raster.reading.open_files import PROCESS_BUDGET, OpenFileBudget, OpenFiles, ReadRequest
from leansvm.raster.reading.stack import MissingCauses, StackReader
from leansvm.raster.scene import Scene, build_band_scene
from leansvm.raster.windows import scatter_windows
lazy from leansvm.raster.reading.series import SeriesReader

logger = logging.getLogger(__name__)

_MAX_PROBED_FILES = 8
_SAMPLE_SIZE = 6_000
_SAMPLE_WINDOW_COUNT = 25
_MAX_SAMPLE_WINDOWS = 20 * _SAMPLE_WINDOW_COUNT  # read from a scene that is nearly empty
_MAX_MASKED_FRACTION = 0.95  # of the pixels with data: a mask that hides more may be misread
_BINARY_MASK_VALUES = {0, 1, 255}
_MAX_WHITE_FRACTION = 0.01  # of all pixels; reflective roofs make fewer
_MAX_INTERPOLATED_FRACTION = 0.5
_MAX_INTERPOLATED_EXCESS = 0.25  # over the fraction in training


class Pixels(NamedTuple):
    """The features under one window.

    Attributes:
        values: (features, height, width), before the scene's `units` are applied. With
            `max_missing`, missing values are NaN.
        invalid: The pixels that get no class.
        counts: The pixel counts of the window.
        incomplete: The invalid pixels that have at least one feature, if any can.
    """

    values: NDArray[Any]
    invalid: Mask
    counts: Counts
    incomplete: Mask | None = None

    @property
    def rows(self) -> NDArray[Any]:
        """`values` as a (pixels, features) view."""
        return self.values.reshape(len(self.values), -1).T

    def get_valid_mask(self) -> Mask:
        """Return the pixels that are not `invalid`."""
        return ~self.invalid


class SceneReader:
    """Reads `scene` from `files`, for one thread. `open_scene` creates one."""

    def __init__(self, scene: Scene, files: OpenFiles) -> None:
        self._scene, self._files = scene, files
        self._feature_count, self._missing_rule = len(scene.features), scene.missing_rule
        self._series = SeriesReader(scene.series, scene.options) if scene.series else None
        options = ReadOptions() if scene.series else scene.options  # not for undated layers
        self._stack = StackReader(scene.bands, options, detects_nodata=scene.detects_nodata)

    def prefetch(self, windows: Iterable[Window]) -> None:
        """Start fetching the remote blocks of `windows`, which will be read in this order."""
        if self._scene.is_remote:
            self._files.prefetch(
                request for window in windows for request in self._plan_requests(window)
            )

    def read(self, window: Window) -> Pixels:
        """Return the features under `window`."""
        self.prefetch([window])
        scene = self._scene
        values = np.empty((self._feature_count, window.height, window.width), scene.dtype)
        outside = None if scene.aoi is None else ~scene.aoi.compute_mask(window)
        if outside is not None and outside.all():
            values.fill(0)
            return Pixels(values, outside, Counts(total=outside.size, missing=outside.size))
        missing = np.zeros(values.shape, bool)
        causes, counts = self._read_features(window, values, missing)
        invalid, incomplete, rule_counts = self._apply_missing_rule(values, missing, outside)
        counts += rule_counts + Counts(
            masked=_count_invalid(causes.masked, invalid, outside),
            fill=_count_invalid(causes.undeclared, invalid, outside),
        )
        if scene.feature_order:
            values = values[list(scene.feature_order)]
        return Pixels(values, invalid, counts, incomplete)

    def _plan_requests(self, window: Window) -> Iterator[ReadRequest]:
        if self._scene.aoi is None or len(self._scene.aoi.clip_to_window(window).row):
            if self._series:
                yield from self._series.plan_requests(window)
            yield from self._stack.plan_requests(window)

    def _read_features(
        self, window: Window, values: NDArray[Any], missing: Mask
    ) -> tuple[MissingCauses, Counts]:
        """Fill `values` and `missing` with the composite, if any, and then the stacked bands."""
        if self._series:
            start = self._feature_count - len(self._scene.bands)
            masked, counts = self._series.read(self._files, window, values[:start])
            causes = self._stack.read(self._files, window, values[start:], missing[start:])
            causes = causes._replace(masked=masked)
        else:
            causes, counts = self._stack.read(self._files, window, values, missing), Counts()
            if self._scene.options.nodata is None:
                counts = Counts(white=self._stack.nodata_detector.count_white(values, missing))
        mark_not_finite(values, missing)
        return causes, counts

    def _apply_missing_rule(
        self, values: NDArray[Any], missing: Mask, outside: Mask | None
    ) -> tuple[Mask, Mask | None, Counts]:
        """Return the invalid and incomplete pixels and their counts; set missing values to NaN."""
        if not missing.any():
            invalid = np.zeros(missing.shape[1:], bool) if outside is None else outside
            outside_count = 0 if outside is None else int(np.count_nonzero(outside))
            return invalid, None, Counts(total=invalid.size, missing=outside_count)
        missing_counts = missing.sum(axis=0, dtype=np.uint16)
        if outside is not None:
            missing_counts[outside] = self._feature_count
        if self._missing_rule.allows_missing:
            np.copyto(values, np.nan, where=missing)
        return self._missing_rule.apply(missing_counts)


@contextmanager
def open_scene(scene: Scene, *, budget: OpenFileBudget = PROCESS_BUDGET) -> Iterator[SceneReader]:
    """Yield a reader of `scene` for the current thread, which keeps files open within `budget`."""
    with ExitStack() as exit_stack:
        yield SceneReader(scene, OpenFiles(scene.grid, exit_stack, budget))


def probe_scene(scene: Scene) -> None:
    """Open a few files of `scene`, to test whether this process can reach them."""
    rasters = scene.rasters
    for raster in rasters[:: 1 + len(rasters) // _MAX_PROBED_FILES]:
        with open_dataset(raster.file):
            pass


def sample_scene(scene: Scene) -> Floats:
    """Return a few thousand valid pixels from all over `scene`, as rows in physical units."""
    rng, samples = np.random.default_rng(0), [np.empty((0, len(scene.features)))]
    height, width = scene.read_shape
    window_count = ceil(scene.grid.height / height) * ceil(scene.grid.width / width)
    quota = _SAMPLE_SIZE // min(window_count, _SAMPLE_WINDOW_COUNT)
    for pixels in _read_scattered_windows(scene):
        indices = np.flatnonzero(~pixels.invalid)
        samples.append(pixels.rows[rng.choice(indices, min(len(indices), quota), replace=False)])
        if sum(map(len, samples)) > _SAMPLE_SIZE - quota:
            break
    logger.debug("sampled %d windows of %s", len(samples) - 1, scene.name)
    scale, offset = scene.units
    return np.asarray(np.concatenate(samples) * scale + offset)


def check_counts(scene: Scene, counts: Counts) -> None:
    """Reject a `scene` whose `counts` are empty through a misread mask, range or band."""
    if counts.masked > _MAX_MASKED_FRACTION * (counts.masked + counts.valid):
        logger.info("nearly all of %s is masked; checking the masks' values", scene.name)
        for mask in scene.mask_bands:
            if mask.rule == MaskRule():
                _check_mask_values(scene, mask)
    if not counts.valid:
        logger.info("%s has no valid pixel; looking for the cause", scene.name)
        _check_valid_range(scene)
        _check_empty_bands(scene)


def check_season(scene: Scene, counts: Counts) -> None:
    """Reject a `scene` whose `counts` are mostly interpolated, unless training's were similar."""
    if not (season := scene.schema.recipe.season):
        return
    fraction = counts.interpolated_fraction
    if fraction > max(_MAX_INTERPOLATED_FRACTION, season.interpolated + _MAX_INTERPOLATED_EXCESS):
        raise InputError(
            f"the season of {scene.name} is mostly empty: {fraction:.0%} of its values had no "
            f"clear observation, against {season.interpolated:.0%} in training. Add observations, "
            "or classify anyway with --allow-drift"
        )


def build_trained_schema(scene: Scene, counts: Counts) -> InputSchema:
    """Return the schema of the training `scene`, with the interpolated fraction from `counts`."""
    schema = scene.schema
    if not (season := schema.recipe.season):
        return schema
    season = structs.replace(season, interpolated=round(counts.interpolated_fraction, 2))
    return structs.replace(schema, recipe=structs.replace(schema.recipe, season=season))


def format_scene_notes(scene: Scene, counts: Counts) -> list[str]:
    """Return the notes for the user on what `counts` show about `scene`."""
    if counts.white <= _MAX_WHITE_FRACTION * counts.total:
        return []
    maximum = np.iinfo(scene.all_bands[0].dtype).max
    return [
        f"{counts.white:,} pixels are {maximum} in every band. If they are a white border and "
        f"not ground, give --nodata {maximum}."
    ]


def _count_invalid(pixels: Mask | None, invalid: Mask, outside: Mask | None) -> int:
    """Count the `pixels` that are `invalid` and not `outside` the area of interest."""
    if pixels is None:
        return 0
    counted = pixels & invalid if outside is None else pixels & invalid & ~outside
    return int(np.count_nonzero(counted))


def _read_scattered_windows(scene: Scene) -> Iterator[Pixels]:
    windows = scatter_windows(scene.grid.window, *scene.read_shape)[:_MAX_SAMPLE_WINDOWS]
    with open_scene(scene) as reader:
        reader.prefetch(windows[:_SAMPLE_WINDOW_COUNT])
        yield from map(reader.read, windows)


def _check_mask_values(scene: Scene, mask: MaskBand) -> None:
    """Reject a `mask` without a rule if it has several classes, or uses nodata for clear sky."""
    band = Band(mask.raster, mask.number, mask.dtype, None, 1, 0, Feature(None, 1))
    codes: set[float] = set()
    for pixels in _read_scattered_windows(build_band_scene(band)):
        codes.update(np.unique(pixels.values[np.isfinite(pixels.values)]).tolist())
        has_nodata = mask.nodata in codes or np.isnan(pixels.values).any()
        if codes - _BINARY_MASK_VALUES or (has_nodata and 0 not in codes):
            code_list = format_list(f"{code:g}" for code in sorted(codes))
            raise InputError(
                f"the mask {mask.raster.location} excludes nearly all of {scene.name}, since any "
                f"value but 0 does, and it holds {code_list}; say which mean cloud with "
                "--mask-values, or with --mask-bits for a bit field"
            )


def _check_valid_range(scene: Scene) -> None:
    """Reject an empty `scene` that has valid pixels without its `valid_range`."""
    if not scene.options.valid_range:
        return
    unbounded = replace(scene, options=replace(scene.options, valid_range=None))
    if any(not pixels.invalid.all() for pixels in _read_scattered_windows(unbounded)):
        minimum, maximum = scene.options.valid_range
        raise InputError(
            f"no pixel of {scene.name} lies within valid_range {minimum:g} to {maximum:g}, which "
            "applies to raw values, before any scale"
        )


def _check_empty_bands(scene: Scene) -> None:
    """Reject an empty `scene` in which only some bands are missing everywhere."""
    options = replace(scene.options, max_missing=1 - 1 / (2 * len(scene.features)))
    has_data = np.zeros(len(scene.features), bool)
    for pixels in _read_scattered_windows(replace(scene, options=options)):
        has_data |= np.isfinite(pixels.values[:, ~pixels.invalid]).any(axis=1)
    if has_data.all() or not has_data.any():
        return
    features = scene.features if scene.series else [band.feature for band in scene.bands]
    empty_names = format_list(features[index].label for index in np.flatnonzero(~has_data))
    positions = ",".join(str(features[index].position) for index in np.flatnonzero(has_data))
    flag = "--bands" if scene.series else f"--bands {positions}"
    raise InputError(
        f"no pixel of {scene.name} has every band, since some are missing throughout: "
        f"{empty_names}. Train without them, with {flag}, or allow missing values with "
        "--max-missing"
    )
