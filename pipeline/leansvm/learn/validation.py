"""Cross-validate the compression, adding prototypes until they keep the SVM's accuracy."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from leansvm.arrays import Floats, Integers
from leansvm.assessment.metrics import Confusion
from leansvm.config.options import ModelOptions
from leansvm.learn.compression.preimage import compress_svm
from leansvm.learn.compression.refine import SoftTargets, compute_soft_targets, fit_prototypes
from leansvm.learn.dataset import LabelledRows, MapFunction, TrainingSet, draw_stratified_sample
from leansvm.learn.geometry import draw_interpolation
from leansvm.learn.holdout import (
    Holdout,
    Loss,
    SizeTrial,
    choose_final_size,
    choose_next_size,
    fit_sharpness,
    should_restart,
)
from leansvm.learn.svm.machine import fit_cascade
from leansvm.learn.tuning import TuningResult
from leansvm.model.expansion import Expansion
from leansvm.model.model import ValidationRecord, ValidationStep

logger = logging.getLogger(__name__)

_VALIDATION_ROWS = 50_000  # they measure accuracy to 0.2 percentage points
_MIN_COMPARISON_POINTS = 4_000  # they resolve a disagreement of 0.5 percentage points
_MAX_COMPARISON_VALUES = 2_000_000  # bounds those points' memory, where columns are many
_NOISE_SCALE = 0.4  # of the distance between neighbours, which puts the points where new rows fall
_MAX_DISAGREEMENT_RATIO = 3  # to the best fold's: more indicates a poor local minimum
_MIN_DISAGREEMENT_NOISE = 0.005  # a few of a fold's points
_NOISE_ROWS = 2  # in a small fold, the points around so many rows may disagree by chance


class ValidationResult(NamedTuple):
    """The outcome of cross-validation.

    Attributes:
        record: The metrics that the model stores.
        misses_tolerance: Whether the loss exceeds the tolerance by more than its standard error.
        sharpness: The inverse temperature that calibrates the probabilities.
        initial_model: One fold's model of the chosen size, from which the final fit starts.
        sample_indices: The samples that were held out.
        probabilities: Their out-of-fold probabilities.
    """

    record: ValidationRecord
    misses_tolerance: bool
    sharpness: float
    initial_model: Expansion
    sample_indices: Integers
    probabilities: Floats


@dataclass(frozen=True)
class _Folds:
    """Scaled `data`, and the `points` to predict: its rows, followed by any synthetic points."""

    data: LabelledRows
    points: Floats
    point_folds: Integers
    unlabelled: Floats
    tuning: TuningResult
    options: ModelOptions

    def select_training_data(self, fold: int) -> LabelledRows:
        """Return the rows outside `fold`, with that fold's column factors."""
        data = self.data.select_rows(self.point_folds[: len(self.data)] != fold)
        return data.multiply_columns(self.tuning.fold_factors[fold])

    def select_test_points(self, fold: int) -> Floats:
        """Return the points in `fold`, with that fold's column factors."""
        return self.apply_factors(self.points[self.point_folds == fold], fold)

    def apply_factors(self, rows: Floats, fold: int) -> Floats:
        return np.asarray(rows * self.tuning.fold_factors[fold].astype(np.float32))

    def pool_scores(self, fold_scores: dict[int, Floats]) -> Floats:
        """Concatenate each fold's scores for its test points, in the order of `points`."""
        indices = np.concatenate([np.flatnonzero(self.point_folds == fold) for fold in fold_scores])
        return np.asarray(np.concatenate(list(fold_scores.values()))[np.argsort(indices)])


class _Evaluation(NamedTuple):
    """Each fold's model of one size, their pooled logits, and their loss against the SVMs."""

    models: dict[int, Expansion]
    logits: Floats
    loss: Loss


def validate_compression(
    training: TrainingSet,
    tuning: TuningResult,
    options: ModelOptions,
    map_tasks: MapFunction,
    *,
    support_count: int,
) -> ValidationResult:
    """Fit and compress the SVM of `tuning` in each fold of `training`, and pool the predictions.

    `options` gives the method, size and tolerance, and `map_tasks` runs the fits. `support_count`
    is the size of the SVM of all rows, which limits the number of prototypes.
    """
    rng = np.random.default_rng([options.seed, 1])
    row_indices = draw_stratified_sample(training.data.labels, _VALIDATION_ROWS, rng)
    data = training.data.select_rows(row_indices).apply_scaling(tuning.scaling)
    points, anchors = _add_comparison_points(data.rows, rng)
    folds = _Folds(
        data=replace(data, rows=points[: len(data)]),  # a view, so that the rows are held once
        points=points,
        point_folds=training.folds[row_indices][anchors],
        unlabelled=tuning.scaling.apply(training.unlabelled),
        tuning=tuning,
        options=options,
    )

    fold_indices = np.unique(folds.point_folds).tolist()
    fold_margins: dict[int, Floats] = {}
    models: dict[int, Expansion] = {}
    targets: dict[int, SoftTargets] = {}
    results = map_tasks(partial(_fit_fold_svm, folds), fold_indices)
    for fold, (margins, result) in zip(fold_indices, results, strict=True):
        fold_margins[fold] = margins
        if isinstance(result, SoftTargets):
            targets[fold] = result
        else:
            models[fold] = result
    holdout = Holdout(
        labels=data.labels[anchors],
        weights=data.weights[anchors],
        groups=training.groups[row_indices][anchors],
        labelled_count=len(data),
        margins=folds.pool_scores(fold_margins),
    )
    if models:
        evaluations = {2 * tuning.problem.decision_count: _evaluate_models(models, folds, holdout)}
    else:
        evaluations = _evaluate_sizes(targets, folds, holdout, support_count, map_tasks)
    size = choose_final_size(_list_trials(evaluations), options.tolerance)
    best = evaluations[size]
    logger.info("Chose %d prototypes, with an estimated loss of %.4f", size, best.loss.mean)

    sample_indices = np.flatnonzero(np.isin(training.row_indices, row_indices))
    sample_points = np.searchsorted(row_indices, training.row_indices[sample_indices])
    sharpness = fit_sharpness(best.logits[: len(data)], data.labels, data.weights)
    initial_fold = _choose_initial_fold(best.logits, holdout, folds)
    factor_ratios = tuning.fold_factors[initial_fold] / tuning.factors
    return ValidationResult(
        record=_build_record(evaluations, best, holdout, sample_points),
        misses_tolerance=best.loss.exceeds(options.tolerance),
        sharpness=sharpness,
        initial_model=best.models[initial_fold].to_raw_units(
            factor_ratios, np.zeros_like(factor_ratios)
        ),
        sample_indices=sample_indices,
        probabilities=softmax(sharpness * best.logits[sample_points], axis=1),
    )


def _add_comparison_points(rows: Floats, rng: np.random.Generator) -> tuple[Floats, Integers]:
    """Return `rows` followed by synthetic points if they are few, and each point's anchor row."""
    point_count = min(_MIN_COMPARISON_POINTS, _MAX_COMPARISON_VALUES // rows.shape[1])
    anchors = rng.integers(len(rows), size=max(0, point_count - len(rows)))
    interpolation = draw_interpolation(rows, anchors, rng, noise_scale=_NOISE_SCALE)
    return interpolation.append_points(rows), np.concatenate([np.arange(len(rows)), anchors])


def _fit_fold_svm(folds: _Folds, fold: int) -> tuple[Floats, SoftTargets | Expansion]:
    """Fit an SVM without `fold`, and return its margins there and its soft targets.

    For the papers' methods, the compressed model replaces the targets.
    """
    data, options = folds.select_training_data(fold), folds.options
    svm = fit_cascade(data, folds.tuning.problem, map, seed=options.seed).svm
    margins = svm.compute_margins(folds.select_test_points(fold))
    if options.method != "refined":
        return margins, compress_svm(svm, data, options.method)
    unlabelled = folds.apply_factors(folds.unlabelled, fold)
    rng = np.random.default_rng([options.seed, 2, fold])
    return margins, compute_soft_targets(svm, data, unlabelled, rng)


def _evaluate_sizes(
    targets: dict[int, SoftTargets],
    folds: _Folds,
    holdout: Holdout,
    support_count: int,
    map_tasks: MapFunction,
) -> dict[int, _Evaluation]:
    """Fit every fold with the requested size, or with increasing sizes, and evaluate each size."""
    options, decision_count = folds.options, folds.tuning.problem.decision_count
    fit_fold = partial(_fit_fold_prototypes, targets, options.seed)

    def evaluate_size(size: int, starts: dict[int, Expansion]) -> _Evaluation:
        tasks = [(fold, size, starts.get(fold)) for fold in targets]
        models = dict(zip(targets, map_tasks(fit_fold, tasks), strict=True))
        evaluation = _evaluate_models(models, folds, holdout)
        logger.info("%d prototypes lose %.4f ± %.4f against the SVM", size, *evaluation.loss)
        return evaluation

    if options.prototypes != "auto":
        fixed_size = options.prototypes * decision_count
        return {fixed_size: evaluate_size(fixed_size, {})}
    evaluations: dict[int, _Evaluation] = {}
    while size := choose_next_size(
        trials := _list_trials(evaluations),
        decision_count=decision_count,
        support_count=support_count,
        tolerance=options.tolerance,
    ):
        starts = {} if should_restart(trials) else evaluations[trials[-1].size].models
        evaluations[size] = evaluate_size(size, starts)
    return evaluations


def _fit_fold_prototypes(
    targets: dict[int, SoftTargets], seed: int, task: tuple[int, int, Expansion | None]
) -> Expansion:
    fold, size, start = task
    rng = np.random.default_rng([seed, 2, fold, size])
    return fit_prototypes(targets[fold], size, rng, start=start)


def _evaluate_models(models: dict[int, Expansion], folds: _Folds, holdout: Holdout) -> _Evaluation:
    fold_logits = {
        fold: model.to_class_outputs().compute_scores(folds.select_test_points(fold))
        for fold, model in models.items()
    }
    logits = folds.pool_scores(fold_logits)
    return _Evaluation(models, logits, holdout.estimate_loss(logits))


def _choose_initial_fold(logits: Floats, holdout: Holdout, folds: _Folds) -> int:
    """Return the first fold whose model agrees with its SVM about as well as any fold's does.

    The final fit seldom leaves a poor local minimum in which it starts.
    """
    disagrees = logits.argmax(axis=1) != holdout.margins.argmax(axis=1)
    fractions = {
        int(fold): disagrees[folds.point_folds == fold].mean()
        for fold in np.unique(folds.point_folds)
    }
    noise = max(_MIN_DISAGREEMENT_NOISE, _NOISE_ROWS * len(fractions) / holdout.labelled_count)
    limit = _MAX_DISAGREEMENT_RATIO * min(fractions.values()) + noise
    return next(fold for fold, fraction in fractions.items() if fraction <= limit)


def _list_trials(evaluations: dict[int, _Evaluation]) -> list[SizeTrial]:
    return [SizeTrial(size, evaluation.loss) for size, evaluation in evaluations.items()]


def _build_record(
    evaluations: dict[int, _Evaluation],
    best: _Evaluation,
    holdout: Holdout,
    sample_points: Integers,
) -> ValidationRecord:
    """Compute the metrics over samples, whose indices in `holdout` are `sample_points`."""

    def compute_confusion(logits: Floats) -> Confusion:
        predicted = logits.argmax(axis=1)[sample_points]
        return Confusion.from_labels(holdout.labels[sample_points], predicted, logits.shape[1])

    steps = []
    for size, (_, logits, loss) in evaluations.items():
        confusion = compute_confusion(logits)
        steps.append(
            ValidationStep(size, confusion.accuracy, confusion.balanced_accuracy, loss.mean)
        )
    confusion, svm_confusion = compute_confusion(best.logits), compute_confusion(holdout.margins)
    return ValidationRecord(
        accuracy=confusion.accuracy,
        balanced_accuracy=confusion.balanced_accuracy,
        svm_accuracy=svm_confusion.accuracy,
        svm_balanced_accuracy=svm_confusion.balanced_accuracy,
        loss=best.loss.mean,
        folds=len(best.models),
        confusion=confusion.counts.tolist(),
        steps=steps,
    )
