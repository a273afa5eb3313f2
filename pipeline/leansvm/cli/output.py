"""Format the commands' results as text for people, and as JSON for programs."""

import sys
from collections.abc import Sequence
from math import isnan
from textwrap import fill
from typing import Any
lazy import shlex

import click
import msgspec

from leansvm.errors import format_count, format_list
lazy from leansvm.jobs.classify import Classified
lazy from leansvm.jobs.run import Event, Failed, Skipped
lazy from leansvm.jobs.sample import SampleResult
lazy from leansvm.jobs.train import Reduced, TrainingResult
lazy from leansvm.model.model import Model
lazy from leansvm.sampling.suspects import Suspect

_LINE_WIDTH = 100
_HEADING_WIDTH = 17
_MAX_FEATURES_SHOWN = 40
_MAX_SUSPECTS_SHOWN = 5  # the rest are mostly ordinary confusions, and `--json` lists them
_OUT_OF_DISTRIBUTION_WARNING_FRACTION = 0.5  # above it, most of the input is unlike the samples
_ACCURACY_KEYS = "producers_accuracy", "users_accuracy"
_TABLE_CAVEAT = "Held-out accuracy describes the labelled samples, and holds for rows like them."
_MAP_CAVEAT = (
    "Held-out accuracy describes the labelled samples, not the map, which is often less accurate.\n"
    "To measure a map, use `leansvm sample` and `leansvm assess`."
)


class RunReport:
    """Prints each event of `leansvm run` as it occurs, and finally a summary.

    `model_path` is where the job writes its model.
    """

    def __init__(self, model_path: str) -> None:
        self.is_busy = False
        self.failed: list[Failed] = []
        self._model_path = model_path
        self._training_summary: dict[str, Any] | None = None
        self._classified: list[Classified] = []
        self._skipped: list[str] = []

    def add_event(self, event: Event) -> None:
        """Record `event`, and print it unless it is a skipped input."""
        if isinstance(event, Skipped):
            self._skipped.append(event.input)
        elif isinstance(event, Failed):
            self.failed.append(event)
            print_message(f"Error: {event.error}")
        elif isinstance(event, TrainingResult):
            self._training_summary = summarize_training(event)
            print_message(format_training(event), f"Wrote {self._model_path}")
        else:
            self._classified.append(event)
            print_message(format_classification(event))

    def print_summary(self, *, as_json: bool) -> None:
        """Print the totals and, with `as_json`, every event as one JSON object."""
        print_message(self._format_totals())
        if as_json:
            failures = [{"input": event.input, "error": str(event.error)} for event in self.failed]
            print_json(
                {
                    "busy": self.is_busy,
                    "trained": self._training_summary,
                    "classified": self._classified,
                    "skipped": self._skipped,
                    "failed": failures,
                }
            )

    def _format_totals(self) -> str:
        if self.is_busy:
            return "Another run of this job is in progress, so this one does nothing."
        if self._training_summary or self._classified or self.failed:
            return (
                f"Inputs: {len(self._classified)} classified, {len(self._skipped)} up to date, "
                f"{len(self.failed)} failed."
            )
        if self._skipped:
            return f"Nothing to do: the model and {len(self._skipped)} output(s) are up to date."
        return "Nothing to do: the model is up to date, and there is no input to classify."


def print_message(*lines: str) -> None:
    """Print `lines` to stderr, in one write."""
    click.echo("\n".join(lines), file=sys.stderr)


def print_json(summary: Any) -> None:
    """Print `summary` to stdout as indented JSON."""
    click.echo(msgspec.json.format(msgspec.json.encode(summary)))


def summarize_model(model: Model) -> dict[str, Any]:
    """Return the `--json` object that describes `model`."""
    training = model.training
    return {
        "classes": [{"code": entry.code, "name": entry.name} for entry in model.classes],
        "features": model.feature_names,
        "prototypes": len(model.decision.prototypes),
        **msgspec.structs.asdict(training),
        "samples": sum(training.samples),
        "samples_by_class": training.samples,
    }


def summarize_training(result: TrainingResult) -> dict[str, Any]:
    """Return the `--json` object for `result`: its model and its suspect labels."""
    return summarize_model(result.model) | {"suspects": result.suspects}


def format_model(model: Model) -> str:
    """Return the classes, size, held-out accuracy and notes of `model`."""
    training, validation = model.training, model.training.validation
    class_rows = [
        (entry.name, entry.code, f"{sample_count:,}")
        for entry, sample_count in zip(model.classes, training.samples, strict=True)
    ]
    feature_labels = [
        f"{feature.label} ({feature.file})" if feature.file and not feature.name else feature.label
        for feature in model.features
    ]
    hyperparameters = f"{training.kernel} kernel, C {training.C:g}, gamma {training.gamma:.4g}"
    format_accuracies = "{:.1%} held out; the SVM's is {:.1%}".format
    properties = {
        "Features": format_list(feature_labels, _MAX_FEATURES_SHOWN),
        "Samples": f"{sum(training.samples):,}",
        "Support vectors": f"{training.support_vectors:,} ({hyperparameters})",
        "Prototypes": f"{len(model.decision.prototypes):,} ({training.method})",
        "Accuracy": format_accuracies(validation.accuracy, validation.svm_accuracy),
        "Balanced": format_accuracies(
            validation.balanced_accuracy, validation.svm_balanced_accuracy
        ),
    }
    lines = [
        *_format_table([("Class", "Code", "Samples"), *class_rows]),
        "",
        *(_format_paragraph(key.ljust(_HEADING_WIDTH), text) for key, text in properties.items()),
        "",
        _MAP_CAVEAT if model.scene_bands else _TABLE_CAVEAT,
        *_format_notes(training.notes),
    ]
    return "\n".join(lines)


def format_training(result: TrainingResult) -> str:
    """Return the model of `result`, followed by its suspect labels."""
    return "\n".join([format_model(result.model), *_format_suspects(result.suspects)])


def format_subset(result: Reduced) -> str:
    """Return the notes and the sample counts of `result`."""
    summary = (
        f"Kept {result.kept:,} of {result.samples:,} samples (C {result.C:g}, gamma "
        f"{result.gamma:.4g}) in {result.output}. They are real data."
    )
    return "\n".join([*_format_notes(result.notes), summary])


def format_classification(result: Classified) -> str:
    """Return one line with the outputs and counts of `result`, then one for each note."""
    lines = [f"Wrote {', '.join(result.outputs)}: {_format_counts(result)}"]
    if result.observations:
        lines.append(
            f"The composite used {format_count(result.observations, 'observations')}, "
            f"and {result.interpolated:.1%} of its values were interpolated."
        )
    return "\n".join([*lines, *_explain_unclassified(result), *result.notes])


def format_sample(result: SampleResult) -> str:
    """Return the point count of each class in `result`, and the command that assesses the map."""
    pixel_count = sum(stratum.mapped_pixels for stratum in result.classes)
    rows = [
        (
            stratum.name,
            stratum.code,
            _format_percent(stratum.mapped_pixels / pixel_count),
            f"{stratum.points:,}",
        )
        for stratum in result.classes
    ]
    command = ["leansvm", "assess", result.map, "--labels", result.output, "--probability-sample"]
    lines = [
        *_format_table([("Class", "Code", "Of the map", "Points"), *rows]),
        *_format_notes(result.notes),
        "",
        f"Wrote {result.points:,} points to {result.output}. Fill in their field class, then run:",
        shlex.join(command),
    ]
    return "\n".join(lines)


def format_assessment(result: dict[str, Any]) -> str:
    """Return the confusion matrix, the metrics and any area estimates of `result`."""
    classes = result["classes"]
    is_table = "mapped_rows" in classes[0]
    names = [metrics["name"] for metrics in classes]
    axes_heading = "Reference \\ predicted" if is_table else "Reference \\ map"
    confusion_rows = [(name, *row) for name, row in zip(names, result["confusion"], strict=True)]
    size_headings = ("Predicted rows",) if is_table else ("Mapped pixels", "Hectares")
    class_rows = [
        (
            metrics["name"],
            *(_format_percent(metrics[key]) for key in (*_ACCURACY_KEYS, "f1")),
            *_format_class_size(metrics),
        )
        for metrics in classes
    ]
    lines = [
        *_format_table([(axes_heading, *names), *confusion_rows]),
        "",
        *_format_table([("Class", "Producer's", "User's", "F1", *size_headings), *class_rows]),
        "",
        f"Overall accuracy {result['overall_accuracy']:.1%}, balanced accuracy "
        f"{result['balanced_accuracy']:.1%}, geometric mean {result['geometric_mean']:.1%}",
    ]
    if "estimates" in result:
        lines += _format_estimates(result["estimates"])
    return "\n".join([*lines, *_format_notes(result["notes"])])


def _format_suspects(suspects: Sequence[Suspect]) -> list[str]:
    """Return the lines that name the labels to check, if there are any."""
    if not suspects:
        return []
    rows = [("Feature", "Labelled", "Looks like")]
    for suspect in suspects[:_MAX_SUSPECTS_SHOWN]:
        origin = " in ".join(filter(None, (str(suspect.feature), suspect.layer, suspect.file)))
        rows.append((origin, suspect.label, suspect.predicted))
    lines = ["", "Held-out predictions contradict these labels, worst first:", *_format_table(rows)]
    if len(suspects) > _MAX_SUSPECTS_SHOWN:
        lines.append(f"Give --json to see the next {len(suspects) - _MAX_SUSPECTS_SHOWN}.")
    return lines


def _format_counts(result: Classified) -> str:
    """Return the classified, missing, out-of-distribution and resumed counts as one sentence."""
    text = f"{result.classified:,} {result.unit} classified"
    if result.gaps:
        text += f" ({result.gaps:,} of them with missing values)"
    text += f", {result.missing:,} without data"
    counts_by_cause = {"masked": result.masked, "undeclared nodata": result.fill}
    if causes := [f"{count:,} of them {key}" for key, count in counts_by_cause.items() if count]:
        text += f" ({', '.join(causes)})"
    text += f", {result.unfamiliar:.1%} unfamiliar"
    if result.unfamiliar > _OUT_OF_DISTRIBUTION_WARNING_FRACTION:
        text += ", so treat the result with care"
    if resumed_count := result.chunks.total - result.chunks.computed:
        text += f"; {resumed_count:,} of {result.chunks.total:,} chunks were already done"
    return text


def _explain_unclassified(result: Classified) -> list[str]:
    """Return the lines that say why nothing was classified, or why incomplete rows were not."""
    lines = []
    if not result.classified and result.masked:
        lines.append("Nothing was classified: all that the input holds is cloud, or masked.")
    elif not result.classified and not result.incomplete:
        lines.append("Nothing was classified: the input is empty.")
    if result.incomplete:
        lines.append(
            f"{result.incomplete:,} {result.unit} were left out for lacking only some features; "
            "--max-missing classifies them from the others."
        )
    return lines


def _format_class_size(metrics: dict[str, Any]) -> list[str]:
    """Return the cells for a class's predicted rows, or for its mapped pixels and hectares."""
    if "mapped_rows" in metrics:
        return [f"{metrics['mapped_rows']:,}"]
    hectares = metrics["mapped_hectares"]
    return [f"{metrics['mapped_pixels']:,}", "-" if isnan(hectares) else f"{hectares:,.2f}"]


def _format_estimates(estimates: dict[str, Any]) -> list[str]:
    """Return the lines for the area-weighted `estimates` of a probability sample."""
    headings = "Class", f"Area in {estimates['unit']}", "95% interval", "Producer's", "User's"
    rows = [
        (
            metrics["name"],
            "{value:,.1f} ± {margin:,.1f}".format(**metrics["area"]),
            "{:,.1f} to {:,.1f}".format(*metrics["area_interval"]),
            *(_format_estimate(metrics[key]) for key in _ACCURACY_KEYS),
        )
        for metrics in estimates["classes"]
    ]
    overall_accuracy = _format_estimate(estimates["overall_accuracy"])
    return [
        "Those figures count the sample as it is; the next ones weight it by mapped area.",
        "",
        f"Estimates with 95% margins: overall accuracy {overall_accuracy}",
        *_format_table([headings, *rows]),
    ]


def _format_estimate(estimate: dict[str, float]) -> str:
    return f"{_format_percent(estimate['value'])} ± {_format_percent(estimate['margin'])}"


def _format_percent(fraction: float) -> str:
    return "-" if isnan(fraction) else f"{fraction:.1%}"


def _format_notes(notes: Sequence[str]) -> list[str]:
    return [_format_paragraph("Note: ", note) for note in notes]


def _format_paragraph(heading: str, text: str) -> str:
    """Wrap `text` after `heading`, with a hanging indent."""
    return fill(heading + text, _LINE_WIDTH, subsequent_indent=" " * len(heading))


def _format_table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return a line for each of `rows`, with the first column aligned left and the others right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in cells
    ]
