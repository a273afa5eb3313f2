"""`EnclosingBall`, the scikit-learn outlier detector."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import validate_data

from leansvm.arrays import Floats, Integers
from leansvm.config.options import Auto, Count, Positive, Seed
from leansvm.errors import InputError
from leansvm.estimators.arguments import parse_parameters, validate_predict_input
from leansvm.learn.compression.preimage import PreimageMethod
from leansvm.learn.novelty import (
    MIN_BALL_SCORE,
    compress_ball,
    find_ball_prototypes,
    solve_ball_dual,
)
from leansvm.learn.preprocessing import Scaling
from leansvm.learn.privacy import PrivacyGuard

_MAX_FIT_ROWS = 20_000  # enough to locate the ball's boundary to a fraction of a percent


@dataclass(frozen=True)
class _BallOptions:
    """The types and ranges of the parameters of `EnclosingBall`."""

    nu: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    gamma: Positive | Auto
    prototypes: Count
    method: PreimageMethod
    standardize: bool
    seed: Seed


class EnclosingBall(OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """An outlier detector: the minimum enclosing ball, which predicts with one kernel evaluation.

    Parameters
    ----------
    nu : float, default 0.05
        The fraction of the training rows left outside.
    gamma : float or "auto", default "auto"
        Of the Gaussian kernel, on standardised features; "auto" is one over their total variance.
    prototypes : int, default 1
        1 is the paper's pre-image; more follow a class that has several modes.
    method : {"direct", "qp", "fixed_point"}, default "direct"
        How the pre-image of one prototype is found.
    standardize, random_state
        As in `LeanSVC`.

    Attributes
    ----------
    prototypes_ : array of shape (prototypes, features)
        In the input's units. None is a training row.
    offset_ : float
        The score below which a row is an outlier.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from leansvm import EnclosingBall
    >>> X, y = load_iris(return_X_y=True)
    >>> EnclosingBall().fit(X[y == 0]).predict(X[[0, 100]])
    array([ 1, -1])
    """

    def __init__(
        self,
        nu: float = 0.05,
        gamma: float | str = "auto",
        prototypes: int = 1,
        method: str = "direct",
        standardize: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.nu = nu
        self.gamma = gamma
        self.prototypes = prototypes
        self.method = method
        self.standardize = standardize
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit the ball to (rows, features) `X`. `y` is ignored."""
        options = parse_parameters(self.get_params(), _BallOptions)
        raw_rows = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        if not np.ptp(raw_rows, axis=0).any():
            raise InputError(
                "every sample in X has the same values; expected a feature that varies"
            )
        rng = np.random.default_rng(options.seed)
        scaling = Scaling.from_rows(
            raw_rows, standardize=options.standardize
        ).round_revealing_factors(raw_rows)
        rows = scaling.apply(raw_rows[np.sort(rng.permutation(len(raw_rows))[:_MAX_FIT_ROWS])])
        gamma = float(1 / rows.var(axis=0).sum() if options.gamma == "auto" else options.gamma)
        alpha = solve_ball_dual(rows, gamma, options.nu)
        points = find_ball_prototypes(rows, alpha, gamma, options.prototypes, options.method, rng)
        self.prototypes_ = (
            PrivacyGuard(raw_rows).repair_prototypes(scaling.invert(points)).prototypes
        )
        ball = compress_ball(rows, alpha, gamma, scaling.apply(self.prototypes_), options.nu)
        self.offset_ = float(-ball.bias[0])
        if self.offset_ < MIN_BALL_SCORE:
            raise InputError(
                f"gamma {gamma:g} is so large that the kernel vanishes at the rows; "
                "lower it, or add prototypes"
            )
        self._similarity = msgspec.structs.replace(
            ball, prototypes=self.prototypes_, scale=scaling.factor, bias=np.zeros(1)
        )
        return self

    def score_samples(self, X: ArrayLike) -> Floats:
        """Return the similarity of each row of `X` to the ball's centre in feature space."""
        rows = validate_predict_input(self, X)
        return self._similarity.compute_scores(rows)[:, 0].astype(np.float64)

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the (rows,) scores of `X`, which are negative outside the ball."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Integers:
        """Return 1 for each row of `X` inside the ball, and −1 for one outside."""
        return np.where(self.decision_function(X) >= 0, 1, -1)
