"""Refusing an input that a model does not fit, with the correction most likely to make it fit.

An input is refused if a third of it is out of distribution, and a common error of units or band
order explains that. It is also refused if three quarters are out of distribution, unless it is a
shift that changes few classes, or a crop from just outside the training region. A very small input
is refused only if all of it is far outside.
"""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from leansvm.arrays import Floats
from leansvm.errors import InputError, format_list
from leansvm.model.model import Model
from leansvm.model.predictor import Predictor
lazy from leansvm.drift.corrections import CorrectionSearch

logger = logging.getLogger(__name__)

# Fractions of the sample that are out of distribution
_REFUSAL_FRACTION = 0.75  # a scene that is half cloud stays below this
_MAX_MATCHED_FRACTION = 0.2  # after moment matching; more means that the drift is not just a shift

# The part of that fraction that may remain after a correction
_MAX_EXPLAINED_RESIDUAL = 0.2  # for it to explain the drift
_MAX_HELPFUL_RESIDUAL = 0.6  # for it to be suggested: a table's few rows cover little of a scene

# Factors by which the training region is enlarged
_NEAR_RADIUS = 1.4  # includes a crop of a land cover that was rare in training
_FAR_RADIUS = 3.0  # includes even an unusual roof

_SMALL_SAMPLE_SIZE = 30  # fewer may all belong to one unusual roof
_SEARCH_SAMPLE_SIZE = 1_000  # rows on which corrections are evaluated
_MAX_CHANGED_FRACTION = 0.1  # of the predicted classes, for a shift to be harmless
_MAX_MAGNITUDE_RATIO = 100  # no season or haze makes two scenes' values differ this much
_REPORTED_FEATURE_COUNT = 3


def check_drift(
    model: Model,
    rows: Floats,
    source_name: str,
    *,
    units: tuple[Floats, Floats] | None = None,
    band_numbers: Sequence[int] | None = None,
) -> None:
    """Raise `InputError` if `model` does not fit the input `source_name`.

    Parameters
    ----------
    rows : a (rows, features) sample of its valid rows, in the model's units, NaN if missing.
    units, band_numbers : the scale and offset that they were read with, and the number of each
        feature's band or column in the input. Both are only used to state the correction.
    """
    predictor = model.create_predictor(max_missing=1)  # the reader has applied the user's limit
    counts = predictor.count_out_of_distribution(rows)
    fraction = counts.out_of_distribution_fraction
    logger.info("%s: %.1f%% of %d rows out of distribution", source_name, 100 * fraction, len(rows))
    if not counts.suggests_drift:
        return
    rows = np.array(rows[:: 1 + len(rows) // _SEARCH_SAMPLE_SIZE], np.float64)
    is_small = len(rows) < _SMALL_SAMPLE_SIZE
    if is_small and not predictor.find_out_of_distribution(rows, radius=_FAR_RADIUS).all():
        logger.info("Accepting %s: it is small, and not far from the training region", source_name)
        return

    rows = np.where(np.isnan(rows).all(axis=0), model.region.mean, rows)  # wholly missing features
    search = CorrectionSearch(predictor, rows, units=units)
    correction = search.find_correction(_MAX_EXPLAINED_RESIDUAL * fraction)
    if not correction and (fraction < _REFUSAL_FRACTION or _is_harmless(predictor, rows)):
        logger.info("Accepting %s: the drift is moderate or harmless", source_name)
        return
    correction = (
        correction
        or search.find_correction(_MAX_HELPFUL_RESIDUAL * fraction)
        or search.find_nearest_units()
    )

    finding = (
        f"{fraction:.0%} of its values are unlike anything in training, most of all in "
        f"{_format_shifted_features(predictor, rows)}"
    )
    alternatives = "train on this one too, or classify anyway with --allow-drift"
    if correction:
        flags = search.format_flags(correction, band_numbers or range(1, rows.shape[1] + 1))
        raise InputError(
            f"the model does not fit {source_name}; try {flags}, since {correction.cause}. As it "
            f"is, {finding}. If the cause is another date or sensor, {alternatives}"
        )
    raise InputError(
        f"the model does not fit {source_name}: {finding}. No usual change of units or of the "
        "bands' order explains it. If you know of one, give --scale, --offset or --bands; if it is "
        f"cloudy, give --mask; if the date or sensor differs, {alternatives}"
    )


def check_same_units(samples: Mapping[str, Floats]) -> None:
    """Raise `InputError` if training scenes differ in units. `samples` has rows by scene name."""
    magnitudes = {
        name: float(np.median(np.nanmean(np.abs(rows), axis=0)))
        for name, rows in samples.items()
        if rows.any() and not np.isnan(rows).all(axis=0).any()
    }
    names = sorted(magnitudes, key=magnitudes.__getitem__)
    if names and magnitudes[names[-1]] > _MAX_MAGNITUDE_RATIO * magnitudes[names[0]]:
        low, high = (f"about {magnitudes[name]:.3g} in {name}" for name in (names[0], names[-1]))
        raise InputError(
            f"the training scenes have different units: values are {low}, but {high}; give one "
            "of them a scale"
        )


def _is_harmless(predictor: Predictor, rows: Floats) -> bool:
    """Return whether `rows` are a shift that changes few classes, or else near the region."""
    matched_rows = _match_moments(predictor, rows)
    if predictor.find_out_of_distribution(matched_rows).mean() <= _MAX_MATCHED_FRACTION:
        is_changed = predictor.compute_indices(rows) != predictor.compute_indices(matched_rows)
        return bool(is_changed.mean() < _MAX_CHANGED_FRACTION)
    return bool(predictor.find_out_of_distribution(rows, radius=_NEAR_RADIUS).mean() < 0.5)


def _match_moments(predictor: Predictor, rows: Floats) -> Floats:
    """Give each numeric feature its training mean and deviation, which removes any haze."""
    deviations = np.nanstd(rows, axis=0)
    standardized = (rows - np.nanmean(rows, axis=0)) / np.where(deviations > 0, deviations, 1)
    matched_rows = standardized * predictor.region.deviation + predictor.region.mean
    return np.where(predictor.schema.is_categorical, rows, matched_rows)


def _format_shifted_features(predictor: Predictor, rows: Floats) -> str:
    """List the features whose means are the most standard deviations from their training means."""
    region, names = predictor.region, predictor.schema.feature_names
    means, varying_indices = np.nanmean(rows, axis=0), np.flatnonzero(region.deviation > 0)
    shifts = np.abs(means - region.mean)[varying_indices] / region.deviation[varying_indices]
    return format_list(
        f"{names[index]} (mean {region.mean[index]:.4g} in training, {means[index]:.4g} here)"
        for index in varying_indices[np.argsort(-shifts, kind="stable")[:_REPORTED_FEATURE_COUNT]]
    )
