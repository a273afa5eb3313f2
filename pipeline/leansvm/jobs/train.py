"""`leansvm train` and `leansvm reduce`: from a source of samples to a model or a subset."""

import logging
from dataclasses import dataclass
from functools import partial

from leansvm.concurrency import call_with_retries
from leansvm.config.options import ReduceOptions, SceneOptions, SourceOptions, TrainOptions
from leansvm.errors import InputError
from leansvm.execution.executor import Executor
from leansvm.maps.metadata import apply_class_styles, assign_colours
from leansvm.model.model import Model
from leansvm.output.manifest import Output, compute_fingerprint
from leansvm.output.transaction import open_output
from leansvm.raster.discovery import SceneInput, find_training_images, resolve_scene_input
from leansvm.storage.files import ResolvedInput, resolve_input
from leansvm.storage.paths import Location
from leansvm.table.files import list_table_files
lazy from leansvm.learn.reduce import select_subset
lazy from leansvm.learn.train import fit_model
lazy from leansvm.report.page import render_report
lazy from leansvm.sampling.samples import draw_samples
lazy from leansvm.sampling.suspects import Suspect, find_suspects
lazy from leansvm.table.csv.writer import encode_samples

logger = logging.getLogger(__name__)

type Suspects = list[Suspect]  # in a field, the name itself would be imported at once


@dataclass(frozen=True)
class TrainingResult:
    """A `model`, and the labels to check. `suspects` name samples, so the model omits them."""

    model: Model
    suspects: Suspects


@dataclass(frozen=True)
class Reduced:
    """The summary of `reduce`: `kept` of `samples` rows, by an SVM with `C` and `gamma`."""

    output: str
    samples: int
    kept: int
    C: float
    gamma: float
    notes: list[str]


@dataclass(frozen=True)
class TrainingInput:
    """What training reads: `source` has a table's files, or each scene's with its labels.

    `fingerprint` digests their versions and the options. No output may replace `protected`.
    """

    source: ResolvedInput | list[SceneInput]
    fingerprint: str
    protected: list[Location]


def resolve_training_input(options: SourceOptions) -> TrainingInput:
    """List the files that `options` name and get their versions, once for the whole job."""
    scenes = options.get_scenes()
    if not options.table:
        scene_inputs = [call_with_retries(_resolve_labelled_scene, scene) for scene in scenes]
        versions = [version for item in scene_inputs for version in item.encode_versions()]
        files = [file for item in scene_inputs for file in item.list_plain_locations()]
        return TrainingInput(scene_inputs, compute_fingerprint(versions, options), files)
    table = Location.parse(options.table)  # if a directory, a new file in it would join the input
    table_input = call_with_retries(resolve_input, list_table_files(table))
    fingerprint = compute_fingerprint(table_input.encode_versions(), options)
    return TrainingInput(table_input, fingerprint, [*table_input.list_plain_locations(), table])


def run_training(
    options: TrainOptions,
    training_input: TrainingInput,
    output: Output,
    executor: Executor,
    *,
    overwrite: bool = False,
) -> TrainingResult:
    """Train on `training_input` with `options`, and write the model to `output` with its report.

    `overwrite` allows replacing files that leansvm did not write.
    """
    model_file, report_file = output.location, output.get_companion(".html")
    if report_file == model_file:
        raise InputError(
            f"{report_file} is the report's name; call the model something like model.json"
        )
    targets = [model_file, report_file] if options.report else [model_file]
    protected = training_input.protected
    with open_output(output, targets, protected=protected, overwrite=overwrite) as transaction:
        samples, _, get_origin = draw_samples(
            options, options.seed, executor, training_input.source
        )
        logger.info("Training on %d samples of %d features", *samples.rows.shape)
        classes = apply_class_styles(samples.classes, options.classes)
        fit = fit_model(samples, options, lambda stage: partial(executor.map, stage))
        model = fit.model.with_classes(classes)
        contents = {model_file: [model.to_json()]}
        if options.report:
            contents[report_file] = [render_report(model, assign_colours(classes), model_file.name)]
        transaction.write(training_input.fingerprint, contents)
    return TrainingResult(
        model, find_suspects(samples, get_origin, fit.sample_indices, fit.probabilities)
    )


def reduce_samples(
    options: ReduceOptions, output: Output, executor: Executor, *, overwrite: bool = False
) -> Reduced:
    """Write the rows that stand for the training set of `options` to the CSV file `output`.

    `overwrite` allows replacing a file that leansvm did not write.
    """
    target = output.location
    if target.suffix != ".csv":
        raise InputError(f"the output is {target}; expected a name that ends in .csv")
    training_input = resolve_training_input(options)
    protected = training_input.protected
    with open_output(output, [target], protected=protected, overwrite=overwrite) as transaction:
        samples, label_field, _ = draw_samples(
            options, options.seed, executor, training_input.source
        )
        map_tasks = partial(executor.map, "Reducing")
        kept_rows, problem, notes, _ = select_subset(samples, options, map_tasks)
        data = encode_samples(samples, kept_rows, label_field)
        transaction.write(training_input.fingerprint, {target: [data]})
    return Reduced(
        output=output.format_name(target),
        samples=len(samples.labels),
        kept=len(kept_rows),
        C=problem.C,
        gamma=problem.kernel.gamma,
        notes=[*samples.notes, *notes],
    )


def _resolve_labelled_scene(scene: SceneOptions) -> SceneInput:
    labels = Location.parse(str(scene.labels))
    return resolve_scene_input(find_training_images(scene), scene, extra=[labels])
