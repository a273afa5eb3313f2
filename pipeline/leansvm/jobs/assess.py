"""`leansvm assess`: measure a map or a classified table against reference labels."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from leansvm.assessment.agreement import Agreement, count_predictions, match_reference
from leansvm.assessment.metrics import MappedTotals, summarize_assessment, summarize_estimates
from leansvm.concurrency import call_with_retries
from leansvm.config.options import AssessOptions
from leansvm.errors import InputError, format_count, format_list
from leansvm.execution.executor import Executor
from leansvm.model.samples import check_class_count
from leansvm.model.schema import Class, normalize_label
from leansvm.sampling.labels import Labels, build_legend, format_conflict_note
from leansvm.storage.files import resolve_file
from leansvm.storage.paths import Location
lazy from leansvm.assessment.pixel_counts import ClassMap, PixelCounts, count_pixels
lazy from leansvm.maps.metadata import read_classes
lazy from leansvm.sampling.label_files import plan_labels

logger = logging.getLogger(__name__)

_SQUARE_METRES_PER_HECTARE = 10_000

type PairCounts = Counter[tuple[str, int]]
"""The number of samples with each reference label and mapped class code."""


def assess_map(map_name: str, options: AssessOptions, executor: Executor) -> dict[str, Any]:
    """Compare the map `map_name` with `options.labels`, and return the figures as plain data.

    NaN stands for a figure that has no samples.
    """
    class_map = ClassMap.from_file(call_with_retries(resolve_file, Location.parse(map_name)))
    labels = call_with_retries(plan_labels, options, class_map.scene, decimal_mark=options.decimal)
    counts = count_pixels(class_map, labels.windows, executor)
    if not (pair_counts := counts.pairs):
        raise InputError(
            f"no label in {labels.location} falls on a mapped pixel of {class_map.scene.name}"
        )
    logger.info("Comparing %d reference pixels with the map", pair_counts.total())
    if labels.raster_file:
        legend = call_with_retries(read_classes, labels.raster_file)
        reference_classes = [item for item in legend if str(item.code) not in options.recode]
        pair_counts = _replace_codes_by_names(
            pair_counts, reference_classes, class_map.declared_classes
        )
    agreement = match_reference(pair_counts, class_map.list_classes(counts.pixels), options.recode)

    codes = [item.code for item in agreement.classes]
    areas = np.array([counts.areas.get(code, 0.0) for code in codes])
    hectares = areas / _SQUARE_METRES_PER_HECTARE if class_map.has_metric_areas else None
    totals = MappedTotals("pixels", np.array([counts.pixels[code] for code in codes]), hectares)
    return _summarize_agreement(agreement, totals, _list_notes(labels, counts, options), options)


def assess_table(table_name: str, options: AssessOptions, executor: Executor) -> dict[str, Any]:
    """Compare the predictions in the table `table_name` with its labels, as `assess_map` does."""
    if options.labels:
        raise InputError("a table is assessed by its own labels; give --field, and not --labels")
    counts = count_predictions(Location.parse(table_name), options, executor)
    legend = build_legend(Counter(prediction for _, prediction in counts if prediction))
    check_class_count(len(legend.classes))
    pair_counts, row_counts = Counter[tuple[str, int]](), Counter[int]()
    unpredicted_count = 0
    for (label, prediction), count in counts.items():
        if not prediction:
            unpredicted_count += count if label else 0
            continue
        code = legend.classes[legend.class_indices[prediction]].code
        row_counts[code] += count
        if label:
            pair_counts[label, code] += count
    if not pair_counts:
        raise InputError(f"no row of {table_name} has both a label and a prediction")
    agreement = match_reference(pair_counts, legend.classes, options.recode, match_codes=False)

    notes = []
    if unlabelled_count := row_counts.total() - pair_counts.total():
        notes.append(f"Left out {format_count(unlabelled_count, 'rows')} without a label.")
    if unpredicted_count:
        rows = format_count(unpredicted_count, "labelled rows")
        notes.append(f"Left out {rows} without a prediction.")
    totals = MappedTotals("rows", np.array([row_counts[item.code] for item in agreement.classes]))
    return _summarize_agreement(agreement, totals, notes, options)


def _summarize_agreement(
    agreement: Agreement, totals: MappedTotals, notes: list[str], options: AssessOptions
) -> dict[str, Any]:
    classes, confusion = agreement.classes, agreement.confusion
    summary = summarize_assessment(classes, confusion, totals, notes + agreement.notes)
    if options.probability_sample:
        summary["estimates"] = summarize_estimates(classes, confusion, totals)
    return summary


def _replace_codes_by_names(
    pair_counts: PairCounts, reference_classes: Sequence[Class], mapped_classes: Sequence[Class]
) -> PairCounts:
    """Replace a reference map's codes by its names, if both maps were trained on text labels.

    The codes of such a map only enumerate the classes that it happened to have.
    """
    reference_names, mapped_names = (
        {str(item.code): item.label or item.name for item in classes}
        for classes in (reference_classes, mapped_classes)
    )
    for names in (reference_names, mapped_names):
        if all(code == name for code, name in names.items()):
            return pair_counts
    return Counter(
        {
            (reference_names.get(label, label), code): count
            for (label, code), count in pair_counts.items()
        }
    )


def _list_notes(labels: Labels, counts: PixelCounts, options: AssessOptions) -> list[str]:
    """Return what the user should know about how `labels` fell on the map."""
    notes = list(labels.notes)
    if counts.nodata_count:
        pixels = format_count(counts.nodata_count, "reference pixels")
        notes.append(f"Left out {pixels} where the map has no class.")
    if counts.conflict_count:
        notes.append(format_conflict_note(counts.conflict_count))
    sampled_labels = {normalize_label(label) for label, _ in counts.pairs}
    if absent := sorted(
        label for label in labels.label_counts if normalize_label(label) not in sampled_labels
    ):
        notes.append(f"No reference pixel of these classes is on the map: {format_list(absent)}.")
    if options.probability_sample and labels.has_extended_shapes:
        notes.append(
            "Every pixel of a polygon was counted as a sample of its own, so the intervals "
            "are far too narrow. A probability sample is made of points."
        )
    if options.probability_sample and labels.unlabelled_count:
        notes.append(
            "Points without a class count as never drawn. That is sound if labelling stopped "
            "partway down the file, but skipping the hard points overstates the accuracy."
        )
    return notes
