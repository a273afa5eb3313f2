"""The common errors of units and band order, and the search for one that explains drift."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from leansvm.arrays import Floats, Integers
from leansvm.model.predictor import Predictor
from leansvm.storage.paths import get_natural_sort_key

logger = logging.getLogger(__name__)

_OTHER_UNITS = "the values seem to be in other units"
_OTHER_ORDER = "the bands seem to be in another order"
_INPUT_HAS_OFFSET = "the values seem to carry the offset that Sentinel-2 has had since 2022"
_TRAINING_HAS_OFFSET = (
    "the training data seem to carry the offset that Sentinel-2 has had since 2022"
)
_INPUT_IS_LANDSAT = "the values seem to be Landsat's raw digital numbers"
_TRAINING_IS_LANDSAT = "the training data seem to be Landsat's raw digital numbers"

_LANDSAT_SCALE, _LANDSAT_OFFSET = 2.75e-5, -0.2
_SENTINEL_OFFSET = -0.1
_REFLECTANCE_UNITS = 1, 10_000  # the values that represent a reflectance of 1
_COMMON_SCALES = 1, 1e-4, 1e4, 1e-3, 1e3, 0.01, 100, 1 / 255, 255

_MIN_DEVIATION_RATIO = 0.02  # to training's: a scale that leaves less just collapses the values
_MAX_DISTANCE_RATIO = 0.25  # of the distance to the training means, after a conversion to before
_TIE_TOLERANCE = 0.05  # out-of-distribution fractions this close tie, and the commoner error wins


@dataclass(frozen=True)
class Correction:
    """A way to read an input, and the `cause` of drift that it would correct.

    Feature n comes from the band that feeds feature `order[n]`, with `scale[n]` and `offset[n]`.
    """

    cause: str
    scale: Floats
    offset: Floats
    order: Integers

    def apply(self, raw_values: Floats) -> Floats:
        """Return (..., features) `raw_values` as this correction reads them."""
        return raw_values[..., self.order] * self.scale + self.offset


class CorrectionSearch:
    """Evaluates the common corrections on (rows, features) `rows`, a sample of one input.

    `predictor` takes values in the model's units, as `rows` are. `units` is the scale and offset
    with which they were read.
    """

    def __init__(
        self, predictor: Predictor, rows: Floats, *, units: tuple[Floats, Floats] | None = None
    ) -> None:
        scale, offset = units or predictor.units
        self._predictor, self._region = predictor, predictor.region
        self._current = Correction("", scale, offset, np.arange(len(scale)))
        self._raw_rows = (rows - offset) / scale
        self._raw_means = np.nanmean(self._raw_rows, axis=0)
        self._raw_deviations = np.nanstd(self._raw_rows, axis=0)
        self._is_varying = self._region.deviation > 0
        self._conversions = list(_generate_conversions(self._current))
        self._best_by_kind = [
            self._choose_best(candidates) for candidates in self._generate_kinds() if candidates
        ]

    def find_correction(self, max_fraction: float) -> Correction | None:
        """Return the simplest correction that leaves at most `max_fraction` out of distribution."""
        for correction, fraction in self._best_by_kind:
            if fraction <= max_fraction:
                return correction
        return None

    def find_nearest_units(self) -> Correction | None:
        """Return a conversion that moves the means much nearer, even if that does not suffice."""
        conversions = list(filter(self._preserves_deviation, self._conversions))
        scalings = [conversion for conversion in conversions if conversion.cause == _OTHER_UNITS]
        best, distance = self._current, self._compute_distance
        for candidates in scalings, conversions:  # offsets last: another date can resemble one
            nearest = min(candidates, key=distance)
            if distance(nearest) < _MAX_DISTANCE_RATIO * distance(best):
                best = nearest
        return None if best is self._current else best

    def format_flags(self, correction: Correction, band_numbers: Sequence[int]) -> str:
        """Return the flags that apply `correction`, given the current `band_numbers`."""
        current, order, flags = self._current, correction.order, []
        if (order != current.order).any():
            flags.append(f"--bands {','.join(str(band_numbers[index]) for index in order)}")
        if not np.allclose(correction.scale, current.scale[order], atol=0):
            flags.append(f"--scale {_format_numbers(correction.scale)}")
        if not np.allclose(correction.offset, current.offset[order], atol=0):
            flags.append(f"--offset {_format_numbers(correction.offset)}")
        return " ".join(flags)

    def _generate_kinds(self) -> Iterator[list[Correction]]:
        """Yield the candidates by kind, simplest first: units, order, some bands' units, both."""
        conversions = self._conversions
        yield list(filter(self._preserves_deviation, conversions))
        yield list(self._generate_orders(self._current))
        yield list(filter(self._preserves_deviation, map(self._restrict_conversion, conversions)))
        yield list(self._generate_orders(min(conversions, key=self._compute_unordered_distance)))

    def _generate_orders(self, conversion: Correction) -> Iterator[Correction]:
        """Yield `conversion` with the bands sorted by name, reversed, or matched by statistics."""
        region, names, indices = (
            self._region,
            self._predictor.schema.feature_names,
            conversion.order,
        )
        natural = sorted(indices, key=lambda index: get_natural_sort_key(names[index]))
        alphabetical = sorted(indices, key=lambda index: names[index].casefold())
        cost = (region.mean[:, None] - conversion.apply(self._raw_means)) ** 2
        cost += (region.deviation[:, None] - self._raw_deviations * np.abs(conversion.scale)) ** 2
        by_statistics = linear_sum_assignment(cost)[1]
        cause = f"{conversion.cause}, and {_OTHER_ORDER}" if conversion.cause else _OTHER_ORDER
        for order in np.argsort(natural), np.argsort(alphabetical), indices[::-1], by_statistics:
            yield Correction(cause, conversion.scale[order], conversion.offset[order], order)

    def _restrict_conversion(self, conversion: Correction) -> Correction:
        """Exempt the features that it would move away, such as elevation beside reflectances."""
        current = self._current
        improves = self._compute_shifts(conversion) < self._compute_shifts(current)
        is_converted = improves | ~self._is_varying
        return replace(
            conversion,
            scale=np.where(is_converted, conversion.scale, current.scale),
            offset=np.where(is_converted, conversion.offset, current.offset),
        )

    def _choose_best(self, candidates: list[Correction]) -> tuple[Correction, float]:
        """Return the candidate with the lowest out-of-distribution fraction, and that fraction."""
        fractions = np.array(
            [
                self._predictor.find_out_of_distribution(candidate.apply(self._raw_rows)).mean()
                for candidate in candidates
            ]
        )
        index = int(np.argmax(fractions <= fractions.min() + _TIE_TOLERANCE))
        best, fraction = candidates[index], float(fractions[index])
        logger.debug("If %s, %.1f%% remain out of distribution", best.cause, 100 * fraction)
        return best, fraction

    def _preserves_deviation(self, correction: Correction) -> bool:
        """Return whether `correction` keeps the current scale, or leaves the values some spread."""
        ratio = self._compute_median_ratio(self._raw_deviations * np.abs(correction.scale))
        is_same_scale = bool((correction.scale == self._current.scale).all())
        return is_same_scale or not 0 < ratio < _MIN_DEVIATION_RATIO

    def _compute_shifts(self, correction: Correction) -> Floats:
        """Return how far each feature's corrected mean is from its training mean."""
        return np.abs(correction.apply(self._raw_means) - self._region.mean)

    def _compute_distance(self, correction: Correction) -> float:
        """Return the median shift, in training standard deviations."""
        return self._compute_median_ratio(self._compute_shifts(correction))

    def _compute_unordered_distance(self, correction: Correction) -> float:
        """Return the L1 distance between the sorted corrected means and sorted training means."""
        means = correction.apply(self._raw_means)
        return float(np.abs(np.sort(means) - np.sort(self._region.mean)).sum())

    def _compute_median_ratio(self, values: Floats) -> float:
        """Return the median of the features' `values` divided by their training deviations."""
        return float(np.median(values[self._is_varying] / self._region.deviation[self._is_varying]))


def _generate_conversions(current: Correction) -> Iterator[Correction]:
    """Yield each common conversion, applied after the `current` units and instead of them."""
    raw_units = np.ones_like(current.scale), np.zeros_like(current.offset)
    for cause, factor, shift in _generate_common_units():
        for scale, offset in (current.scale, current.offset), raw_units:
            yield Correction(cause, scale * factor, offset * factor + shift, current.order)


def _generate_common_units() -> Iterator[tuple[str, float, float]]:
    """Yield the cause, scale and offset of each common mismatch of units, commonest first."""
    for scale in _COMMON_SCALES:
        yield _OTHER_UNITS, scale, 0
    for training_unit in _REFLECTANCE_UNITS:
        for input_unit in _REFLECTANCE_UNITS:
            scale, offset = training_unit / input_unit, training_unit * _SENTINEL_OFFSET
            yield _INPUT_HAS_OFFSET, scale, offset
            yield _TRAINING_HAS_OFFSET, scale, -offset
    for unit in _REFLECTANCE_UNITS:
        yield _INPUT_IS_LANDSAT, unit * _LANDSAT_SCALE, unit * _LANDSAT_OFFSET
        yield _TRAINING_IS_LANDSAT, 1 / (unit * _LANDSAT_SCALE), -_LANDSAT_OFFSET / _LANDSAT_SCALE


def _format_numbers(values: Floats) -> str:
    """Return one number if all `values` print identically, and else a comma-separated list."""
    texts = [
        np.format_float_positional(value + 0, 6, fractional=False, trim="-")  # + 0 turns −0 into 0
        for value in values
    ]
    return texts[0] if len(set(texts)) == 1 else ",".join(texts)
