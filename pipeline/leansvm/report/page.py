"""The training report: a self-contained HTML page, made from the model alone, without samples."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from math import isnan

import numpy as np
from jinja2 import Environment, StrictUndefined

from leansvm.assessment.metrics import Confusion
from leansvm.model.model import Model
from leansvm.report.pictures import render_accuracy_curve, render_spectra


def render_report(model: Model, colours: Sequence[str], title: str) -> bytes:
    """Return the report on `model` as UTF-8 HTML, headed by `title`.

    `colours` has the CSS colour of each class.
    """
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "percent": _format_percentage,
        "number": "{:,}".format,
        "png_url": _encode_png_url,
    }
    template = files("leansvm.report").joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        _collect_statistics(model),
        title=title,
        colours=colours,
        accuracy_curve=render_accuracy_curve(model),
        spectra=render_spectra(model, colours),
    )
    return page.encode()


def _collect_statistics(model: Model) -> dict[str, object]:
    """Return the template's variables about `model`, here where the type checker sees them."""
    training, validation = model.training, model.training.validation
    confusion = Confusion(np.array(validation.confusion))
    return {
        "classes": model.classes,
        "feature_names": model.feature_names,
        "notes": training.notes,
        "kernel": training.kernel,
        "C": training.C,
        "gamma": training.gamma,
        "method": training.method,
        "sample_counts": training.samples,
        "svm_row_count": training.svm_rows,
        "support_vector_count": training.support_vectors,
        "prototype_count": len(model.prototypes),
        "moved_prototype_count": training.moved_prototypes,
        "min_distance_ratio": training.nearest_row,
        "fold_count": validation.folds,
        "accuracy": validation.accuracy,
        "balanced_accuracy": validation.balanced_accuracy,
        "svm_accuracy": validation.svm_accuracy,
        "svm_balanced_accuracy": validation.svm_balanced_accuracy,
        "confusion": validation.confusion,
        "producer_accuracies": confusion.recall,
        "user_accuracies": confusion.precision,
        "f1_scores": confusion.f1,
    }


def _format_percentage(fraction: float) -> str:
    return "–" if isnan(fraction) else f"{fraction:.1%}"


def _encode_png_url(png: bytes) -> str:
    return "data:image/png;base64," + b64encode(png).decode()
