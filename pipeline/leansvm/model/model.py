"""A trained model, and the record of how it was trained."""

from collections.abc import Mapping, Sized
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from leansvm.arrays import Floats, Integers
from leansvm.config.options import KernelName, Method
from leansvm.errors import format_list
from leansvm.model.expansion import Evaluator, Expansion, Region, TrainingSupport
from leansvm.model.predictor import (
    Encoding,
    MissingValueRule,
    Predictor,
    check_max_missing,
    compute_prior_shift,
)
from leansvm.model.schema import MAX_CLASSES, Class, Feature, InputSchema, Recipe, Record
from leansvm.model.serialization import (
    FORMAT_VERSION,
    ModelPath,
    decode_model,
    encode_model,
    read_model_file,
    write_model_file,
)
lazy from leansvm.model.adapters import predict_labels, predict_probabilities


class ValidationStep(Record, frozen=True):
    """The held-out accuracy with `prototypes` prototypes, and the estimated `loss` to the SVM."""

    prototypes: int
    accuracy: float
    balanced_accuracy: float
    loss: float


class ValidationRecord(Record, frozen=True):
    """Pooled out-of-fold results. `confusion` has a row for each true class."""

    accuracy: float
    balanced_accuracy: float
    svm_accuracy: float
    svm_balanced_accuracy: float
    loss: float
    folds: int
    confusion: list[list[int]]
    steps: list[ValidationStep]


class TrainingRecord(Record, frozen=True):
    """How a model was trained. The field names are the model file's keys.

    Attributes
    ----------
    samples : the sample count of each class.
    shares : each class's fraction of the total sample weight: the priors that the model assumes.
    svm_rows, support_vectors : how many rows the SVM was fitted to, and how many it kept.
    moved_prototypes, nearest_row : how many prototypes the privacy check moved, and the
        clearance of the one that is nearest to a training row.
    notes : messages for the user about the samples and the result.
    """

    method: Method
    kernel: KernelName
    C: float
    gamma: float
    samples: list[int]
    shares: list[Annotated[float, Meta(gt=0)]]
    svm_rows: int
    support_vectors: int
    validation: ValidationRecord
    moved_prototypes: int
    nearest_row: float
    notes: list[str]


class Model(Struct, frozen=True, eq=False, dict=True, kw_only=True, forbid_unknown_fields=True):
    """A classifier with a few prototypes: the result of `load_model`, and `LeanSVC.model_`.

    Its fields are the keys of the model file.

    Attributes
    ----------
    classes : each class's `code`, `name` and `colour`, in the order of the probabilities.
    features, feature_names : the bands or columns that it takes, in order.
    prototypes : (prototypes, features), the decision's centres, in the input's units.
    training : how it was trained, with `validation.accuracy` and `notes`.
    recipe, scene_bands : how the training scenes were read, and their band count.
    schema : `features`, `scene_bands` and `recipe` as one value.
    encoding : how missing values are imputed, and which indicator columns follow the features.
    decision : the scores: one for two classes, and else one for each class.
    sharpness : the factor that converts scores to logits.
    balls : each class's enclosing ball.
    reach : the distance from each prototype of `balls` beyond which confidence decays.
    region : the region of feature space that the training scenes occupy, for the drift check.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from leansvm import LeanSVC
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LeanSVC().fit(X, y).model_
    >>> model.predict(X[:2])
    array([0, 0])
    >>> model.predict_proba(X).shape
    (150, 3)
    """

    format: Literal["leansvm"] = "leansvm"
    version: int = FORMAT_VERSION
    classes: tuple[Class, ...]
    text_labels: bool
    features: tuple[Feature, ...]
    scene_bands: int | None = None
    recipe: Recipe
    encoding: Encoding
    decision: Expansion
    sharpness: float
    balls: Expansion
    reach: Floats | None
    region: Region
    training: TrainingRecord

    def __post_init__(self) -> None:
        self._check_classes()
        self._check_features()
        if not self.sharpness > 0:
            raise ValueError(f"sharpness is {self.sharpness}; expected a positive number")
        expected_shape = self.balls.prototypes.shape[:1]
        if self.reach is not None and (
            self.reach.shape != expected_shape or not (self.reach > 0).all()
        ):
            raise ValueError(
                f"reach is {format_list(self.reach.flat)}; expected {expected_shape[0]} positive "
                "numbers, one for each prototype of balls"
            )

    @property
    def schema(self) -> InputSchema:
        """Everything that the model expects of its input."""
        return InputSchema(self.features, self.scene_bands, self.recipe)

    @property
    def feature_names(self) -> list[str]:
        """The names of the bands or columns that the model takes, in order."""
        return self.schema.feature_names

    @property
    def prototypes(self) -> Floats:
        """The (prototypes, features) centres of the decision, in the input's units."""
        return self.decision.prototypes[:, : len(self.features)]

    @cached_property
    def labels(self) -> NDArray[Any]:
        """What `predict` returns for each class: its name if labels were text, else its code."""
        if self.text_labels:
            return np.array([class_.name for class_ in self.classes], object)
        return np.array([class_.code for class_ in self.classes])

    @cached_property
    def codes(self) -> Integers:
        """Each class's value in a map, then nodata, in the smallest dtype that holds them."""
        codes = [class_.code for class_ in self.classes]
        for dtype in (np.uint8, np.uint16, np.int32):
            limits = np.iinfo(dtype)
            if limits.min <= min(codes) and max(codes) <= limits.max:
                break
        candidates = [0, *range(limits.max, limits.max - len(codes), -1)]
        return np.array([*codes, next(code for code in candidates if code not in codes)], dtype)

    @cached_property
    def logits(self) -> Expansion:
        """The decision with one output for each class, whose softmax is calibrated."""
        return self.decision.to_class_outputs().mix_outputs(
            self.sharpness * np.eye(len(self.classes))
        )

    @property
    def novelty(self) -> Expansion:
        """The classes' enclosing balls, and a last output of 0 that is highest outside them all."""
        return self.balls.mix_outputs(np.eye(len(self.classes), len(self.classes) + 1))

    def predict(
        self, X: Any, *, priors: Mapping[Any, float] | None = None, max_missing: float = 0.0
    ) -> Any:
        """Classify rows or pixels.

        Parameters
        ----------
        X : a NumPy or Dask array of (rows, features), in the order of `feature_names`; a pandas,
            Dask or Arrow table, whose columns match by name; or an xarray `DataArray` with a
            `band` dimension, or a `Dataset` of bands. Text features need a table.
        priors : the expected fractions of some or all classes, by name or code.
        max_missing : the fraction of a row's features that may be NaN, masked or unknown values.

        Returns
        -------
        A label for each row, in a container of X's kind, which is lazy if X is. A row with too
        many missing values gets None among text labels, and `codes[-1]` among integers. For xarray
        the result always holds `codes`, as a map does.
        """
        return predict_labels(self.get_predictor(priors=priors, max_missing=max_missing), X)

    def predict_proba(
        self, X: Any, *, priors: Mapping[Any, float] | None = None, max_missing: float = 0.0
    ) -> Any:
        """Return calibrated probabilities, which decay to uniform far from the samples.

        `X`, `priors` and `max_missing` are as in `predict`.

        Returns
        -------
        (rows, classes) for an array or a pandas frame, with NaN for a row without a class. A
        Dask array gives a Dask array, and a Dask frame one with the columns `predicted_<class>`.
        xarray gives a float32 `DataArray` whose first dimension is `class`.
        """
        return predict_probabilities(self.get_predictor(priors=priors, max_missing=max_missing), X)

    def create_predictor(
        self,
        *,
        units: tuple[Floats, Floats] | None = None,
        priors: Mapping[Any, float] | None = None,
        max_missing: float | None = None,
    ) -> Predictor:
        """Return a `Predictor` for raw values, which the scale and offset in `units` convert.

        `priors` and `max_missing` are as in `predict`. The units and the priors are folded into
        the expansions, so they cost nothing for each row.
        """
        feature_count, indicator_count = len(self.features), len(self.encoding.indicators)
        scale, offset = units or (np.ones(feature_count), np.zeros(feature_count))
        column_scale = np.append(scale, np.ones(indicator_count))
        column_offset = np.append(offset, np.zeros(indicator_count))
        logits = self.logits.to_raw_units(column_scale, column_offset)
        if priors:
            shift = compute_prior_shift(self.classes, np.array(self.training.shares), priors)
            logits = msgspec.structs.replace(logits, bias=logits.bias + shift)
        novelty = self.novelty.to_raw_units(column_scale, column_offset)
        support = None
        if self.reach is not None:
            support = TrainingSupport(novelty.prototypes, novelty.scale / self.reach[:, None])
        return Predictor(
            schema=self.schema,
            classes=self.classes,
            codes=self.codes,
            labels=self.labels,
            region=self.region,
            missing_rule=MissingValueRule.from_fraction(feature_count, max_missing),
            units=(scale, offset),
            imputer=self.encoding.imputer,
            encoding=self.encoding.to_raw_units(scale, offset),
            logits=Evaluator(logits, support=support),
            novelty=Evaluator(novelty),
        )

    def get_predictor(
        self, *, priors: Mapping[Any, float] | None = None, max_missing: float = 0.0
    ) -> Predictor:
        """Validate the `priors` and `max_missing` of a Python caller, and return their predictor.

        The predictor for the defaults is cached, which keeps calls on a few rows fast.
        """
        check_max_missing(max_missing)
        if priors or max_missing:
            return self.create_predictor(priors=priors, max_missing=max_missing)
        return self._default_predictor

    def with_classes(self, classes: tuple[Class, ...]) -> Model:
        """Return a copy with other `classes`, which may differ in names, codes or colours."""
        return msgspec.structs.replace(self, classes=classes)

    def to_json(self) -> bytes:
        """Return the content of the model file."""
        return encode_model(self)

    def save(self, path: ModelPath) -> None:
        """Write the model file atomically to `path`, which is a local path or a bucket's URL."""
        write_model_file(self.to_json(), path)

    @cached_property
    def _default_predictor(self) -> Predictor:
        return self.create_predictor()

    def _check_classes(self) -> None:
        """Raise `ValueError` unless the codes are distinct, and the arrays fit the class count."""
        codes = [class_.code for class_ in self.classes]
        class_count = len(codes)
        if not 2 <= class_count <= MAX_CLASSES or len(set(codes)) < class_count:
            raise ValueError(
                f"classes has the codes {format_list(codes)}; expected 2 to {MAX_CLASSES} distinct "
                "codes"
            )
        reason = f"{class_count} classes"
        output_count = 1 if class_count == 2 else class_count
        _check_length("decision.bias", self.decision.bias, output_count, reason)
        _check_length("balls.bias", self.balls.bias, class_count, reason)
        _check_length("training.samples", self.training.samples, class_count, reason)
        _check_length("training.shares", self.training.shares, class_count, reason)

    def _check_features(self) -> None:
        """Raise `ValueError` unless every array has an entry for each feature or column."""
        feature_count, column_count = len(self.features), self.encoding.column_count
        reason = f"{feature_count} features"
        _check_length("encoding.gaps.mean", self.encoding.imputer.mean, feature_count, reason)
        _check_length("region.mean", self.region.mean, feature_count, reason)
        reason += f" and {len(self.encoding.indicators)} indicators"
        _check_length("decision.scale", self.decision.scale, column_count, reason)
        _check_length("balls.scale", self.balls.scale, column_count, reason)
        for feature in self.features:
            if self.scene_bands and feature.position > self.scene_bands:
                raise ValueError(
                    f"a feature has the position {feature.position}; expected at most "
                    f"{self.scene_bands} (scene_bands)"
                )


def load_model(path: ModelPath) -> Model:
    """Read and validate a model file of any released format.

    Parameters
    ----------
    path : a path, or an `https://`, `s3://`, `gs://` or `az://` URL.

    Raises
    ------
    InputError : if the file cannot be read, is damaged, or comes from a newer leansvm.

    Examples
    --------
    >>> model = load_model("model.json")  # doctest: +SKIP
    >>> model.predict(rows)  # doctest: +SKIP
    """
    return parse_model(*read_model_file(path))


def parse_model(data: bytes, source_name: str) -> Model:
    """Decode and validate `data`, the content of the model file `source_name`."""
    return decode_model(data, Model, source_name)


def _check_length(name: str, values: Sized, expected: int, reason: str) -> None:
    if len(values) != expected:
        raise ValueError(f"{name} has {len(values)} values; expected {expected} for {reason}")
