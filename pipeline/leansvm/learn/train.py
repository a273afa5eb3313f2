"""Train a model from labelled samples: prepare, tune, reduce, validate, compress and repair."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from leansvm.arrays import Floats, Integers
from leansvm.config.options import ModelOptions
from leansvm.errors import format_list
from leansvm.learn.compression.preimage import compress_svm
from leansvm.learn.compression.refine import compute_soft_targets, fit_prototypes, refit_weights
from leansvm.learn.dataset import (
    LabelledRows,
    MapFunction,
    TrainingSet,
    build_training_set,
    draw_stratified_sample,
)
from leansvm.learn.novelty import fit_class_balls, fit_region
from leansvm.learn.preprocessing import Scaling
from leansvm.learn.privacy import PrivacyGuard, RepairResult
from leansvm.learn.svm.machine import Svm, describe_row_limit, fit_cascade
from leansvm.learn.tuning import tune_svm
from leansvm.learn.validation import ValidationResult, validate_compression
from leansvm.model.expansion import Expansion, Region
from leansvm.model.model import Model, TrainingRecord
from leansvm.model.samples import Samples

logger = logging.getLogger(__name__)

_FINAL_STEP_MULTIPLIER = 3.0  # on a fold's steps, since the final fit is the one that is kept
_LOSSY_STEP_MULTIPLIER = 6.0  # where validation lost half the tolerance, so more steps can gain
_CLASS_CHECK_ROWS = 20_000  # enough to show which classes the final model predicts


class TrainedModel(NamedTuple):
    """A `model`, and the out-of-fold (samples, classes) `probabilities` of the held-out samples."""

    model: Model
    sample_indices: Integers
    probabilities: Floats


def fit_model(
    samples: Samples, options: ModelOptions, get_stage_map: Callable[[str], MapFunction]
) -> TrainedModel:
    """Train a model on `samples` with `options`.

    `get_stage_map` is called with each stage's name, and returns the function that runs its tasks.
    """
    training = build_training_set(samples, options)
    tuning = tune_svm(
        training,
        options,
        get_stage_map("Tuning"),
        method=options.method,
        plain=options.method != "refined",
    )
    scaling, problem = tuning.weighted_scaling, tuning.problem
    svm, svm_row_count = fit_cascade(
        training.data.apply_scaling(scaling), problem, get_stage_map("Reducing"), seed=options.seed
    )
    logger.info("The SVM of %d rows has %d support vectors", svm_row_count, len(svm.support))
    validation = validate_compression(
        training, tuning, options, get_stage_map("Validating"), support_count=len(svm.support)
    )
    final_fits = (
        partial(_fit_decision, training, scaling, svm, validation, options),
        partial(_fit_novelty, training, len(samples.features), options.seed),
    )
    (decision, repair), (balls, reach, region) = get_stage_map("Compressing")(
        partial(_run_fit, final_fits), range(len(final_fits))
    )
    logger.info("Moved %d prototypes off the training rows", repair.moved_count)

    class_totals = np.bincount(training.data.labels, training.data.weights)
    used_all_rows = svm_row_count == len(training.data)
    record = TrainingRecord(
        method=options.method,
        kernel=problem.kernel.name,
        C=problem.C,
        gamma=problem.kernel.gamma,
        samples=np.bincount(samples.labels[training.row_indices >= 0]).tolist(),
        shares=(class_totals / class_totals.sum()).tolist(),
        svm_rows=int(training.sample_counts.sum()) if used_all_rows else svm_row_count,
        support_vectors=len(svm.support),
        validation=validation.record,
        moved_prototypes=repair.moved_count,
        nearest_row=round(repair.min_clearance, 1),
        notes=[
            *samples.notes,
            *training.notes,
            *describe_row_limit(svm_row_count, len(training.data)),
            *_describe_unpredicted_classes(samples, training.data, decision, validation),
            *_describe_missed_tolerance(validation, options),
        ],
    )
    model = Model(
        classes=samples.classes,
        text_labels=samples.text_labels,
        **asdict(samples.schema),
        encoding=training.encoding,
        decision=decision,
        sharpness=validation.sharpness,
        balls=balls,
        reach=reach,
        region=region,
        training=record,
    )
    return TrainedModel(model, validation.sample_indices, validation.probabilities)


def _run_fit(fits: Sequence[Callable[[], object]], index: int) -> object:
    """Run one of `fits`, which are bound to this function so that a task's item is small."""
    return fits[index]()


def _create_guard(training: TrainingSet, *, column_count: int | None = None) -> PrivacyGuard:
    """Return a guard of the training rows, or of their first `column_count` columns."""
    return PrivacyGuard(
        training.data.rows[:, :column_count],
        sample_counts=training.sample_counts,
        weights=training.sample_weights,
    )


def _fit_decision(
    training: TrainingSet,
    scaling: Scaling,
    svm: Svm,
    validation: ValidationResult,
    options: ModelOptions,
) -> tuple[Expansion, RepairResult]:
    """Compress the SVM of all rows and repair its prototypes, in the input's units."""
    data, guard = training.data.apply_scaling(scaling), _create_guard(training)
    if options.method == "refined":
        rng = np.random.default_rng([options.seed, 3])
        targets = compute_soft_targets(svm, data, scaling.apply(training.unlabelled), rng)
        is_lossy = validation.record.loss > options.tolerance / 2
        decision = fit_prototypes(
            targets,
            len(validation.initial_model.prototypes),
            rng,
            start=validation.initial_model,
            step_multiplier=_LOSSY_STEP_MULTIPLIER if is_lossy else _FINAL_STEP_MULTIPLIER,
        )
        repair = guard.repair_prototypes(scaling.invert(decision.prototypes))
        if repair.moved_count:
            prototypes = scaling.apply(repair.prototypes)
            decision = refit_weights(targets, data, decision, prototypes, rng)
    else:
        decision = compress_svm(svm, data, options.method)
        repair = guard.repair_prototypes(scaling.invert(decision.prototypes))
    if len(decision.bias) == 2:  # two classes need only the difference of their scores
        decision = decision.mix_outputs(np.array([[-1.0], [1.0]]))
    return scaling.unscale_expansion(decision, repair.prototypes), repair


def _fit_novelty(
    training: TrainingSet, feature_count: int, seed: int
) -> tuple[Expansion, Floats, Region]:
    """Return the classes' enclosing balls, their reach, and the training region."""
    rng = np.random.default_rng([seed, 4])
    rows, labels, guard = training.data.rows, training.data.labels, _create_guard(training)
    balls, reach = fit_class_balls(rows, labels, guard, rng)
    if feature_count < rows.shape[1]:  # the region omits the indicator columns
        guard = _create_guard(training, column_count=feature_count)
    scene_rows = training.unlabelled if len(training.unlabelled) else rows
    region = fit_region(rows[:, :feature_count], labels, scene_rows[:, :feature_count], guard, rng)
    return balls, reach, region


def _describe_unpredicted_classes(
    samples: Samples, data: LabelledRows, decision: Expansion, validation: ValidationResult
) -> list[str]:
    """Return a note of any classes that validation or the final `decision` never predicts."""
    indices = draw_stratified_sample(data.labels, _CLASS_CHECK_ROWS, np.random.default_rng(0))
    predicted = set(decision.to_class_outputs().compute_scores(data.rows[indices]).argmax(axis=1))
    validation_counts = np.sum(validation.record.confusion, axis=0)
    names = [
        class_record.name
        for label, class_record in enumerate(samples.classes)
        if label not in predicted or not validation_counts[label]
    ]
    if not names:
        return []
    return [
        f"Some classes were never predicted, so maps may lack them: {format_list(names)}. "
        "Label more of them, or set class_weight to balanced."
    ]


def _describe_missed_tolerance(validation: ValidationResult, options: ModelOptions) -> list[str]:
    """Return a note if the compression lost more than `options.tolerance`."""
    if not validation.misses_tolerance:
        return []
    remedy = "Setting more prototypes" if options.method == "refined" else "The refined method"
    return [
        f"The model is an estimated {100 * validation.record.loss:.1f} points below the SVM, in "
        f"accuracy or balanced accuracy; the tolerance is {100 * options.tolerance:g}. {remedy} "
        "may close the gap."
    ]
