"""`LeanSVC`, the scikit-learn classifier."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from leansvm.arrays import Floats, Mask
from leansvm.config.options import ModelOptions
from leansvm.errors import InputError, format_list
from leansvm.estimators.arguments import (
    format_class_name,
    open_parallel_map,
    parse_parameters,
    validate_fit_input,
    validate_predict_input,
)
from leansvm.learn.train import fit_model
from leansvm.model.predictor import Predictor, check_max_missing
from leansvm.model.schema import is_missing, normalize_label


class LeanSVC(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A support vector classifier, compressed to a few synthetic prototypes.

    By default it chooses the kernel, a weight for each feature, C, gamma and its own size by
    cross-validation. A data frame's text columns are taken as categories.

    Parameters
    ----------
    method : {"refined", "direct", "qp", "fixed_point"}, default "refined"
        How the SVM is compressed. The last three are the papers', with two prototypes a decision.
    prototypes : int or "auto", default "auto"
        How many for each decision. "auto" increases from 2 until within `tolerance`.
    tolerance : float, default 0.005
        The accuracy or balanced accuracy that "auto" may lose relative to the SVM.
    C, gamma : float or "auto", default "auto"
        As in `SVC`, on standardised features. With gamma given, the features get no weights
        and no asinh transform, so the SVM is the one that `SVC` would fit.
    standardize : bool, default True
        Whether to scale the features. Without it, they are used exactly as they are.
    class_weight : dict, "balanced" or None, default None
        A weight by label. A label that `y` lacks, as a fold may, is ignored with a warning.
    random_state : int, RandomState or None, default 0
        The seed.
    n_jobs : int or None, default -1
        How many fits run at once, through joblib. The result does not depend on it.
    kernel : {"auto", "rbf", "laplacian"}, default "auto"
        With gamma given, and for the papers' methods, "auto" is "rbf".
    max_missing : float, default 0
        The fraction of a row's features that may be NaN or an unknown category. A category with
        fewer than three training rows counts as unknown. Above 0, `fit` leaves out the rows that
        lack more features, and the prediction methods raise `InputError` for them.

    Attributes
    ----------
    classes_ : array of shape (classes,)
    model_ : Model
        It can be saved, and classifies rasters, tables and Dask collections.
    prototypes_ : array of shape (prototypes, features)
        In the input's units. None is a training row.
    n_support_vectors_ : int
        The size of the SVM that was compressed.
    kernel_, C_, gamma_
        The SVM's parameters.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from leansvm import LeanSVC
    >>> X, y = load_wine(return_X_y=True)
    >>> svc = LeanSVC().fit(X[::2], y[::2])
    >>> svc.score(X[1::2], y[1::2]) > 0.9
    True
    >>> svc.predict_proba(X).shape
    (178, 3)
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        method: str = "refined",
        prototypes: int | str = "auto",
        tolerance: float = 0.005,
        C: float | str = "auto",
        gamma: float | str = "auto",
        standardize: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = 0,
        n_jobs: int | None = -1,
        kernel: str = "auto",
        max_missing: float = 0.0,
    ) -> None:
        self.method = method
        self.prototypes = prototypes
        self.tolerance = tolerance
        self.C = C
        self.gamma = gamma
        self.standardize = standardize
        self.class_weight = class_weight
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.kernel = kernel
        self.max_missing = max_missing

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train, validate and compress.

        Parameters
        ----------
        X : array or data frame of shape (rows, features)
        y : array of shape (rows,)
        groups : array of shape (rows,), optional
            Rows of one group stay on one side of every split. `GridSearchCV` and similar classes
            forward them only under `sklearn.set_config(enable_metadata_routing=True)`.
        sample_weight : array of shape (rows,), optional
            A row of weight 2 counts as two rows, and one of weight 0 is left out.
        """
        parameters = self.get_params()
        check_max_missing(parameters.pop("max_missing"))
        samples, _, self.classes_ = validate_fit_input(
            self, X, y, groups=groups, sample_weight=sample_weight, max_missing=self.max_missing
        )
        if isinstance(self.class_weight, dict):
            parameters["class_weight"] = _convert_class_weight(self.class_weight, self.classes_)
        options = parse_parameters(parameters, ModelOptions)
        with open_parallel_map(self.n_jobs) as parallel_map:
            self.model_ = fit_model(samples, options, lambda stage: parallel_map).model
        record = self.model_.training
        is_auto_sized = options.method == "refined" and options.prototypes == "auto"
        if is_auto_sized and record.validation.loss > 2 * options.tolerance:
            warnings.warn(record.notes[-1], ConvergenceWarning, stacklevel=2)  # it states the loss
        self.prototypes_ = self.model_.prototypes
        self.n_support_vectors_ = record.support_vectors
        self.kernel_, self.C_, self.gamma_ = record.kernel, record.C, record.gamma
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the (rows,) labels of `X`."""
        predictor, rows = self._prepare_prediction(X)
        indices = predictor.predict_indices(rows)
        self._check_rows(rows, invalid=indices == len(self.classes_))
        return np.asarray(self.classes_.take(indices))

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return the (rows, classes) probabilities of `X`, calibrated on held-out rows.

        Far from the training rows, they decay to uniform.
        """
        predictor, rows = self._prepare_prediction(X)
        probabilities = predictor.predict_probabilities(rows)
        self._check_rows(rows, invalid=np.isnan(probabilities[:, 0]))
        return probabilities

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the scores of `X`: (rows,) for two classes, and else (rows, classes)."""
        predictor, rows = self._prepare_prediction(X)
        self._check_rows(rows, invalid=predictor.find_invalid(rows))
        columns = self.model_.encoding.encode(rows, impute=predictor.missing_rule.allows_missing)
        scores = self.model_.decision.compute_scores(columns).astype(np.float64)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(self.max_missing)
        return tags

    def _prepare_prediction(self, X: ArrayLike) -> tuple[Predictor, NDArray[Any]]:
        """Return the predictor and the rows of `X`, unchecked for NaN: the kernel detects that."""
        check_is_fitted(self)
        predictor = self.model_.get_predictor(max_missing=self.max_missing)
        if self.n_jobs in (None, 1):
            predictor = replace(predictor, parallel=False)
        features = self.model_.features
        return predictor, validate_predict_input(
            self, X, features=features, ensure_all_finite=False
        )

    def _check_rows(self, rows: NDArray[Any], *, invalid: Mask) -> None:
        """Raise `InputError` for the first of `rows` that is `invalid`."""
        if invalid.any():
            index = int(invalid.argmax())
            names = np.array(self.model_.feature_names)[is_missing(rows[index])]
            raise InputError(
                "Input X contains NaN, infinity, a value too large for float32 or an unknown or "
                f"rare category in more features than max_missing {self.max_missing:g} allows: row "
                f"{index} lacks {format_list(names)}. Raise max_missing, or use model_.predict, "
                "which leaves such rows without a class"
            )


def _convert_class_weight(weights: dict[Any, float], labels: NDArray[Any]) -> dict[str, float]:
    """Return `weights` by class name. Warn of, and drop, any key that is not among `labels`.

    A key of the wrong kind (text for numeric labels, or the reverse) is kept, for training to
    reject.
    """
    label_keys = {normalize_label(format_class_name(label)) for label in labels}
    absent_labels = [
        label
        for label in weights
        if normalize_label(format_class_name(label)) not in label_keys
        and isinstance(label, str) == isinstance(labels[0], str)
    ]
    if absent_labels:
        warnings.warn(
            f"class_weight names {format_list(absent_labels)}, which y lacks.", stacklevel=3
        )
    return {
        format_class_name(label): weight
        for label, weight in weights.items()
        if label not in absent_labels
    }
