"""`SupportVectorReducer`, the scikit-learn estimator that reduces a training set."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, _safe_indexing

from leansvm.config.options import SubsetOptions
from leansvm.estimators.arguments import open_parallel_map, parse_parameters, validate_fit_input
from leansvm.learn.reduce import select_subset


class SupportVectorReducer(BaseEstimator):  # type: ignore[misc]
    """Reduce a training set to a subset of its rows, on which other classifiers train faster.

    Parameters
    ----------
    selector : {"nsvm", "greedy_kpca", "kpca"}, default "nsvm"
        "nsvm" keeps the support vectors of one-against-rest SVMs with the Gaussian kernel. The
        other two choose by kernel PCA, without the labels.
    size : int, optional
        How many rows the two kernel PCA selectors keep; by default a tenth, from 20 to 1,000.
    C, gamma, standardize, random_state, n_jobs
        As in `LeanSVC`.

    Attributes
    ----------
    sample_indices_ : array of shape (kept,)
        The rows kept, in their original order.
    mean_, scale_ : arrays of shape (features,)
        The whole set's scaling, `(X − mean_) / scale_`.
    C_, gamma_ : float
        The parameters used.
    notes_ : list of str
        Remarks, such as that the subset lacks a class.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from leansvm import SupportVectorReducer
    >>> X, y = load_wine(return_X_y=True)
    >>> X_small, y_small = SupportVectorReducer("greedy_kpca", size=30).fit_resample(X, y)
    >>> X_small.shape
    (30, 13)
    """

    def __init__(
        self,
        selector: str = "nsvm",
        size: int | None = None,
        C: float | str = "auto",
        gamma: float | str = "auto",
        standardize: bool = True,
        random_state: Any = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.selector = selector
        self.size = size
        self.C = C
        self.gamma = gamma
        self.standardize = standardize
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Select rows of `X`, labelled by `y`. Equal `groups` stay on one side of every split."""
        options = parse_parameters(self.get_params(), SubsetOptions)
        samples, row_indices, _ = validate_fit_input(self, X, y, groups=groups)
        with open_parallel_map(self.n_jobs) as parallel_map:
            subset = select_subset(samples, options, parallel_map)
        self.sample_indices_, self.notes_ = row_indices[subset.indices], subset.notes
        self.C_, self.gamma_ = subset.problem.C, subset.problem.kernel.gamma
        factor = subset.scaling.factor[: self.n_features_in_]
        self.mean_ = subset.scaling.mean[: self.n_features_in_]
        self.scale_ = 1 / np.where(factor > 0, factor, 1)
        return self

    def fit_resample(self, X: Any, y: Any, groups: ArrayLike | None = None) -> tuple[Any, Any]:
        """Call `fit(X, y, groups)`, and return the selected rows and labels, of the same types."""
        indices = self.fit(X, y, groups).sample_indices_
        return _safe_indexing(X, indices), _safe_indexing(y, indices)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
