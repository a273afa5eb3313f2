"""Choose the kernel, C, gamma, column weights and asinh transform by cross-validation."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from leansvm.arrays import Floats, Integers
from leansvm.config.options import KernelName, Method, SvmOptions
from leansvm.errors import InputError
from leansvm.learn.compression.preimage import compress_svm
from leansvm.learn.dataset import (
    FOLD_COUNT,
    LabelledRows,
    MapFunction,
    TrainingSet,
    draw_stratified_sample,
)
from leansvm.learn.holdout import compute_balanced_weights
from leansvm.learn.preprocessing import Scaling, fit_asinh_transform, fit_relevance
from leansvm.learn.privacy import round_significant
from leansvm.learn.svm.kernels import KERNEL_POWERS, Kernel
from leansvm.learn.svm.machine import SvmProblem, fit_svm

logger = logging.getLogger(__name__)

_SEARCH_ROWS = 6_000  # the ranking of the candidates seldom changes with more
_FINALIST_ROWS = 16_000  # for the few candidates that more rows might favour
_PREIMAGE_ROWS = 3_000  # fewer, since the papers' methods search a whole grid
_RELEVANCE_ROWS = 20_000  # more than the relevance fit ever draws
_MAX_SEARCH_COLUMNS = 200  # with more, the search takes fewer rows to bound its time
_MAX_SEARCH_CLASSES = 30  # pairs of classes grow quadratically, so the search samples the classes
_FEW_GROUPS = 50  # too few to compare kernels or column weights, so the plain SVM is best
_SPAN_RANGE = 1e-9, 1e9  # of the widest scaled column: float32 holds its squares and gradients

# The weight of balanced accuracy in an objective. With more, a few rare rows harden every margin.
_BALANCE_WEIGHT = 0.05
_PREIMAGE_BALANCE_WEIGHT = 0.2  # a pre-image readily loses a small class altogether
_SUPPORT_PENALTY = 0.005  # if every row is a support vector: a sparser SVM compresses better
_STEP_PENALTY = 0.15  # standard errors that each step away from the defaults must gain
_GAUSSIAN_PENALTY = 2.0  # standard errors by which the Gaussian must beat the Laplacian
_FINALIST_MARGIN = 0.015  # a candidate this near the best objective may win with more rows

# Moves in the axes (C, gamma, relevance power, asinh). A wider kernel with a harder margin gives
# nearly the same SVM, so the objective has a ridge along that diagonal.
_COLUMN_MOVES = (0, 0, 1, 0), (0, 0, -1, 0), (0, 0, 0, 1), (0, 0, 0, -1)
_SVM_MOVES = (1, 0, 0, 0), (-1, 0, 0, 0), (0, 1, 0, 0), (0, -1, 0, 0), (1, -1, 0, 0), (-1, 1, 0, 0)


class _Axis(NamedTuple):
    """The ordered values of one hyperparameter, and the one at which a search starts."""

    values: tuple[float, ...]
    default: float

    @classmethod
    def from_value(cls, value: float) -> Self:
        return cls((value,), value)


# gamma is in units of one over the columns' total spread, which if standardised is their count.
_C_AND_GAMMA_AXES = {
    "rbf": (_Axis((0.1, 1, 10, 100, 1_000, 10_000), 10), _Axis((1 / 16, 1 / 4, 1, 4, 16, 64), 1)),
    "laplacian": (_Axis((0.3, 1, 3, 10, 100, 1_000), 3), _Axis((1 / 4, 1 / 2, 1, 2, 4, 8, 16), 2)),
}
_PREIMAGE_C_AND_GAMMA_AXES = (
    _Axis((0.01, 0.1, 1, 10, 100), 1),
    _Axis((1 / 64, 1 / 16, 1 / 4, 1, 4, 16), 1),
)
_RELEVANCE_POWER_AXIS = _Axis((0, 0.5, 1), 0.5)
_ASINH_AXIS = _Axis((False, True), True)


class TuningResult(NamedTuple):
    """The SVM `problem`, to be solved on rows under `scaling` times a factor for each column.

    `factors` is for the fit to all rows. Each row of `fold_factors` was learned without that
    fold's labels, so that they do not leak into validation.
    """

    problem: SvmProblem
    scaling: Scaling
    factors: Floats
    fold_factors: Floats

    @property
    def weighted_scaling(self) -> Scaling:
        """`scaling`, multiplied by `factors`."""
        return self.scaling._replace(factor=self.scaling.factor * self.factors)


class _Candidate(NamedTuple):
    """An SVM to try. The columns' relevance weights are raised to `relevance_power`."""

    kernel: KernelName
    C: float
    gamma: float
    relevance_power: float
    uses_asinh: bool

    def build_problem(self, template: SvmProblem) -> SvmProblem:
        return replace(template, C=self.C, kernel=Kernel(self.kernel, self.gamma))

    def compute_factors(self, log_relevance: Floats) -> Floats:
        """Return the columns' multipliers, whose weights in the distance average 1."""
        weights = np.exp(self.relevance_power * log_relevance)
        return np.asarray((weights / weights.mean()) ** (1 / KERNEL_POWERS[self.kernel]))


class _Score(NamedTuple):
    """A candidate's out-of-fold accuracy, and the objective that ranks it."""

    accuracy: float
    standard_error: float
    objective: float


type _Scores = dict[_Candidate, _Score]
type _Scorer = Callable[[Sequence[_Candidate]], _Scores]
type _Cell = tuple[int, ...]


@dataclass(frozen=True)
class _Grid:
    """One kernel's candidates. A cell holds an index into each of the `axes`."""

    kernel: KernelName
    axes: tuple[_Axis, ...]

    @property
    def default_cell(self) -> _Cell:
        return tuple(axis.values.index(axis.default) for axis in self.axes)

    @property
    def cells(self) -> list[_Cell]:
        return list(product(*(range(len(axis.values)) for axis in self.axes)))

    def get_candidate(self, cell: _Cell) -> _Candidate:
        C, gamma, relevance_power, uses_asinh = (
            axis.values[index] for axis, index in zip(self.axes, cell, strict=True)
        )
        return _Candidate(self.kernel, float(C), float(gamma), relevance_power, bool(uses_asinh))


@dataclass(frozen=True)
class _CrossValidation:
    """The data on which candidates are scored. `scaled_data` is keyed by `uses_asinh`."""

    scaled_data: dict[bool, LabelledRows]
    folds: Integers
    group_count: int
    log_relevance: Floats
    problem: SvmProblem
    method: Method

    def score_candidates(self, map_tasks: MapFunction, candidates: Sequence[_Candidate]) -> _Scores:
        """Score `candidates` by their pooled out-of-fold predictions, with a task for each fit."""
        data, fold_indices = self.scaled_data[False], np.unique(self.folds)
        tasks = list(product(candidates, fold_indices))
        results = dict(zip(tasks, map_tasks(partial(_predict_fold, self), tasks), strict=True))
        balanced_weights = compute_balanced_weights(data.labels, data.weights)
        balance = _BALANCE_WEIGHT if self.method == "refined" else _PREIMAGE_BALANCE_WEIGHT
        scores = {}
        for candidate in candidates:
            is_correct, total_support_count = np.zeros(len(data)), 0
            for fold in fold_indices:
                predicted, support_count = results[candidate, fold]
                is_correct[self.folds == fold] = predicted == data.labels[self.folds == fold]
                total_support_count += support_count
            accuracy = float(np.average(is_correct, weights=data.weights))
            balanced_accuracy = np.average(is_correct, weights=balanced_weights)
            penalty = _SUPPORT_PENALTY * (total_support_count / (FOLD_COUNT - 1) / len(data))
            objective = (1 - balance) * accuracy + balance * balanced_accuracy - penalty
            error = np.sqrt(max(accuracy * (1 - accuracy), 0) / self.group_count)
            scores[candidate] = _Score(accuracy, float(error), float(objective))
            logger.debug("On %d rows, %s has %s", len(data), candidate, scores[candidate])
        return scores


def tune_svm(
    training: TrainingSet,
    options: SvmOptions,
    map_tasks: MapFunction,
    *,
    method: Method = "refined",
    plain: bool = False,
) -> TuningResult:
    """Choose the hyperparameters that `options` leaves open, running the fits with `map_tasks`.

    A `plain` SVM is the papers': one against the rest, Gaussian unless `options` names a kernel,
    on columns that are only standardised. Kernel and columns also stay plain if `options` gives
    gamma, whose meaning depends on them, or if `training` has few groups.

    For the `method` "refined" the SVM is scored, and a local search suits its smooth objective.
    For the papers' methods the compressed model is scored, and its rough objective needs the
    whole grid.
    """
    rng = np.random.default_rng([options.seed, 5])
    is_adaptive = not plain and options.gamma == "auto" and training.groups.max() >= _FEW_GROUPS
    adapt_columns = bool(is_adaptive and options.standardize)
    kernels: tuple[KernelName, ...] = ("laplacian", "rbf") if is_adaptive else ("rbf",)
    if options.kernel != "auto":
        kernels = (options.kernel,)

    scalings = _fit_scalings(
        training, rng, standardize=options.standardize, adapt_columns=adapt_columns
    )
    log_relevance: Floats = np.zeros((FOLD_COUNT + 1, training.data.rows.shape[1]))
    if adapt_columns:
        scaling = scalings.get(True, scalings[False])
        log_relevance = _fit_relevance_by_fold(training, scaling, options.seed, rng, map_tasks)
    template = SvmProblem(
        C=1.0, kernel=Kernel("rbf", 1.0), class_count=training.class_count, one_against_rest=plain
    )

    def create_scorer(row_count: int) -> _Scorer:
        indices = _draw_search_rows(training, row_count, rng)
        data = training.data.select_rows(indices)
        cross_validation = _CrossValidation(
            scaled_data={key: data.apply_scaling(scaling) for key, scaling in scalings.items()},
            folds=training.folds[indices],
            group_count=len(np.unique(training.groups[indices])),
            log_relevance=log_relevance,
            problem=template,
            method=method,
        )
        return partial(cross_validation.score_candidates, map_tasks)

    sample = training.data.rows[rng.permutation(len(training.data))[:_FINALIST_ROWS]]
    deviations = scalings[False].apply(sample).std(axis=0, dtype=np.float64)
    column_axes = (
        _RELEVANCE_POWER_AXIS if adapt_columns else _Axis.from_value(0),
        _ASINH_AXIS if True in scalings else _Axis.from_value(False),
    )
    grids = [
        _Grid(kernel, (*_build_svm_axes(kernel, options, method, deviations), *column_axes))
        for kernel in kernels
    ]
    best = _search_grids(grids, create_scorer, len(training.data), exhaustive=method != "refined")
    logger.info("Chose kernel %s, C %g, gamma %g, relevance power %g and asinh %s", *best)
    factors = np.array([best.compute_factors(fold_relevance) for fold_relevance in log_relevance])
    return TuningResult(
        best.build_problem(template), scalings[best.uses_asinh], factors[-1], factors[:-1]
    )


def _fit_scalings(
    training: TrainingSet, rng: np.random.Generator, *, standardize: bool, adapt_columns: bool
) -> dict[bool, Scaling]:
    """Return the scalings by `uses_asinh`. True is present only if a column is heavy-tailed."""
    rows, weights = training.data.rows, training.sample_weights
    linear = Scaling.from_rows(
        rows, standardize=standardize, weights=weights
    ).round_revealing_factors(rows)
    min_span, max_span = _SPAN_RANGE
    if not min_span < (span := np.max(np.ptp(rows, axis=0) * linear.factor)) < max_span:
        raise InputError(
            "the features are too large or too small to use without standardize: the widest spans "
            f"{span:.3g}; expected {min_span:g} to {max_span:g}"
        )
    if not adapt_columns:
        return {False: linear}
    scalings = {False: linear.rescale_binary_columns(rows)}
    if asinh := fit_asinh_transform(rows, rng):
        transformed = Scaling.from_rows(rows, weights=weights, asinh=asinh)
        scalings[True] = transformed.rescale_binary_columns(rows).round_factors()
    return scalings


def _fit_relevance_by_fold(
    training: TrainingSet,
    scaling: Scaling,
    seed: int,
    rng: np.random.Generator,
    map_tasks: MapFunction,
) -> Floats:
    """Return the columns' log relevance without each fold in turn, and last from all folds."""
    indices = draw_stratified_sample(training.data.labels, _RELEVANCE_ROWS, rng)
    data = training.data.select_rows(indices).apply_scaling(scaling)
    fit = partial(_fit_relevance_without_fold, data, training.folds[indices], seed)
    return np.array(list(map_tasks(fit, range(FOLD_COUNT + 1))))


def _fit_relevance_without_fold(
    data: LabelledRows, folds: Integers, seed: int, fold: int
) -> Floats:
    data = data.select_rows(folds != fold)
    return fit_relevance(data.rows, data.labels, np.random.default_rng([seed, 6, fold]))


def _draw_search_rows(training: TrainingSet, row_count: int, rng: np.random.Generator) -> Integers:
    """Return about `row_count` row indices, or fewer where columns or classes are many."""
    labels, column_count = training.data.labels, training.data.rows.shape[1]
    search_labels = rng.permutation(training.class_count)[:_MAX_SEARCH_CLASSES]
    eligible = np.flatnonzero(np.isin(labels, search_labels))
    row_count = int(row_count * min(1, (_MAX_SEARCH_COLUMNS / column_count) ** 0.75))
    return eligible[draw_stratified_sample(labels[eligible], row_count, rng)]


def _predict_fold(
    cross_validation: _CrossValidation, task: tuple[_Candidate, int]
) -> tuple[Integers, int]:
    """Return a fold's predictions from the other folds, and the number of support vectors."""
    candidate, fold = task
    factors = candidate.compute_factors(cross_validation.log_relevance[fold])
    data = cross_validation.scaled_data[candidate.uses_asinh].multiply_columns(factors)
    is_held_out = cross_validation.folds == fold
    train_data, test_rows = data.select_rows(~is_held_out), data.rows[is_held_out]
    svm = fit_svm(train_data, candidate.build_problem(cross_validation.problem))
    if cross_validation.method == "refined":
        return svm.predict(test_rows), len(svm.support)
    model = compress_svm(svm, train_data, cross_validation.method).to_class_outputs()
    return model.compute_scores(test_rows).argmax(axis=1), len(svm.support)


def _build_svm_axes(
    kernel: KernelName, options: SvmOptions, method: Method, deviations: Floats
) -> tuple[_Axis, _Axis]:
    """Return the axes of C and gamma, for columns with the standard `deviations`."""
    C, gamma = _C_AND_GAMMA_AXES[kernel] if method == "refined" else _PREIMAGE_C_AND_GAMMA_AXES
    unit = 1 / float(round_significant(np.sum(deviations ** KERNEL_POWERS[kernel]), 3) or 1)
    gamma = _Axis(tuple(unit * value for value in gamma.values), unit * gamma.default)
    return (
        C if options.C == "auto" else _Axis.from_value(options.C),
        gamma if options.gamma == "auto" else _Axis.from_value(options.gamma),
    )


def _search_grids(
    grids: list[_Grid], create_scorer: Callable[[int], _Scorer], row_count: int, *, exhaustive: bool
) -> _Candidate:
    """Return the best candidate. `create_scorer` takes the size of the subsample to score on."""
    candidates = [grid.get_candidate(cell) for grid in grids for cell in grid.cells]
    if len(candidates) == 1:
        return candidates[0]
    if exhaustive:
        return _choose_candidate(create_scorer(_PREIMAGE_ROWS)(candidates))
    scorer = create_scorer(_SEARCH_ROWS)
    scores: _Scores = {}
    for grid in grids:
        scores |= _run_local_search(grid, scorer)
    if row_count > 1.5 * _SEARCH_ROWS and len(finalists := _select_finalists(scores)) > 1:
        scores = create_scorer(_FINALIST_ROWS)(finalists)
    return _choose_candidate(scores)


def _run_local_search(grid: _Grid, scorer: _Scorer) -> _Scores:
    """Move from the defaults to better neighbours, column axes first, and return every score.

    Each step from the defaults lowers the objective by a fraction of its standard error, so that
    a small set does not overfit.
    """
    cells, best = set(grid.cells), grid.default_cell
    scores: dict[_Cell, _Score] = {}
    for moves in (_COLUMN_MOVES, _SVM_MOVES):
        while True:
            neighbours = [best, *(tuple(np.add(best, move).tolist()) for move in moves)]
            untried = [cell for cell in neighbours if cell in cells and cell not in scores]
            if not untried:
                break
            new_scores = scorer([grid.get_candidate(cell) for cell in untried]).values()
            for cell, score in zip(untried, new_scores, strict=True):
                step_count = int(np.abs(np.subtract(cell, grid.default_cell)).sum())
                penalty = _STEP_PENALTY * score.standard_error * step_count
                scores[cell] = score._replace(objective=score.objective - penalty)
            best = max(scores, key=lambda cell: scores[cell].objective)
    return {grid.get_candidate(cell): score for cell, score in scores.items()}


def _choose_candidate(scores: _Scores) -> _Candidate:
    """Return the best Laplacian candidate, unless the best Gaussian is clearly more accurate.

    Where the two tie on the samples, the Laplacian more often generalises to other regions.
    """
    best = {candidate.kernel: candidate for candidate in reversed(_rank_candidates(scores))}
    if len(best) == 1:
        return best.popitem()[1]
    gaussian, laplacian = scores[best["rbf"]], scores[best["laplacian"]]
    gain = gaussian.accuracy - laplacian.accuracy
    return best["rbf" if gain >= _GAUSSIAN_PENALTY * laplacian.standard_error else "laplacian"]


def _select_finalists(scores: _Scores) -> list[_Candidate]:
    """Return the chosen candidate, and those that might beat it with more rows.

    Those are the best with a narrower kernel, with a harder margin, and with the other kernel.
    """
    best = _choose_candidate(scores)
    threshold = scores[best].objective - _FINALIST_MARGIN
    rivals = [rival for rival in _rank_candidates(scores) if scores[rival].objective > threshold]
    same_kernel = [rival for rival in rivals if rival.kernel == best.kernel]
    narrower = [rival for rival in same_kernel if rival.gamma > best.gamma]
    harder = [rival for rival in same_kernel if rival.gamma == best.gamma and rival.C > best.C]
    other_kernel = [rival for rival in rivals if rival.kernel != best.kernel]
    return [best, *narrower[:1], *harder[:1], *other_kernel[:1]]


def _rank_candidates(scores: _Scores) -> list[_Candidate]:
    return sorted(scores, key=lambda candidate: scores[candidate].objective, reverse=True)
