"""Labelled rows: the output of sampling, and the input of training."""

from dataclasses import dataclass

import numpy as np

from leansvm.arrays import FLOAT32_MAX, Floats, Integers
from leansvm.errors import InputError
from leansvm.model.schema import MAX_CLASSES, MAX_FEATURES, Class, Feature, InputSchema

_MIN_VALUE_RANGE = 1e-30  # the reciprocal of a feature's range must fit float32 too


@dataclass(frozen=True)
class Samples:
    """Training samples. Construction raises `InputError` if no model could be trained on them.

    Attributes
    ----------
    rows : (samples, features). NaN is a missing value, and a categorical feature holds an index
        into its `categories`.
    labels : each row's index in `classes`.
    groups : each row's polygon, patch or other group, which stays on one side of every split.
    text_labels : whether the labels were names rather than integers.
    schema : what the trained model will expect of its input.
    unlabelled : pixels sampled from the whole of the training scenes.
    notes : messages for the user about the sampling.
    sources : the number of the polygon or point that labelled each row, or −1.
    weights : how many samples each row counts as.
    """

    rows: Floats
    labels: Integers
    groups: Integers
    classes: tuple[Class, ...]
    text_labels: bool
    schema: InputSchema
    unlabelled: Floats | None = None
    notes: tuple[str, ...] = ()
    sources: Integers | None = None
    weights: Floats | None = None

    def __post_init__(self) -> None:
        check_class_count(len(self.classes))
        if len(self.classes) < 2:
            message = (
                f"the samples hold only one class, {self.classes[0].name}; "
                "training needs at least two."
            )
            raise InputError(" ".join([message, *self.notes]))
        check_feature_count(len(self.features))
        self._check_value_ranges()

    @property
    def features(self) -> tuple[Feature, ...]:
        """The columns of `rows`."""
        return self.schema.features

    def _check_value_ranges(self) -> None:
        """Raise `InputError` if a feature does not fit float32, or if every feature is constant."""
        minima, maxima = np.fmin.reduce(self.rows), np.fmax.reduce(self.rows)  # these ignore NaN
        ranges = maxima.astype(np.float64) - minima
        is_too_large = np.maximum(abs(minima), abs(maxima)) > FLOAT32_MAX
        is_too_small = (ranges > 0) & (ranges < _MIN_VALUE_RANGE)
        if (indices := np.flatnonzero(is_too_large | is_too_small)).size:
            index = int(indices[0])
            raise InputError(
                f"the values of {self.features[index].label}, from {minima[index]:g} to "
                f"{maxima[index]:g}, are too large or too small for float32; scale them, or if "
                "they mark missing data, give nodata"
            )
        if not (ranges > 0).any():
            raise InputError("every sample has the same values; expected a feature that varies")


def check_feature_count(feature_count: int) -> None:
    """Raise `InputError` if `feature_count` exceeds `MAX_FEATURES`."""
    if feature_count > MAX_FEATURES:
        raise InputError(f"{feature_count:,} features are more than the limit of {MAX_FEATURES:,}")


def check_class_count(class_count: int) -> None:
    """Raise `InputError` if `class_count`, which may be a running count, exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise InputError(
            f"the labels hold at least {class_count:,} values, which is over {MAX_CLASSES} "
            "classes, the limit; check that they are classes, not identifiers or measurements"
        )
