"""Training samples from labelled scenes."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from rasterio.windows import Window, intersect

from leansvm.arrays import Floats
from leansvm.concurrency import call_with_retries
from leansvm.config.options import SceneOptions
from leansvm.drift.check import check_same_units
from leansvm.errors import InputError, format_count, format_list
from leansvm.execution.executor import Executor
from leansvm.model.predictor import Counts
from leansvm.model.samples import Samples, check_feature_count
from leansvm.model.schema import is_missing
from leansvm.raster.discovery import SceneInput
from leansvm.raster.planning.scenes import plan_training_scenes
from leansvm.raster.reading.reader import build_trained_schema, check_counts, probe_scene
from leansvm.raster.scene import Scene
from leansvm.sampling.groups import (
    link_scene_groups,
    merge_linked_groups,
    project_to_first_grid,
    split_dominant_groups,
)
from leansvm.sampling.label_files import plan_labels
from leansvm.sampling.labels import Labels, build_legend, format_conflict_note
from leansvm.sampling.pixels import (
    BackgroundSample,
    SamplingRequest,
    partition_windows,
    sample_pixels,
)
from leansvm.sampling.reservoir import Reservoir
from leansvm.sampling.suspects import OriginIndex

logger = logging.getLogger(__name__)

_MAX_BACKGROUND_PIXELS = 12_000  # from all scenes together; more would only slow compression
_MAX_MISSING_HINT = "--max-missing 0.5 keeps the pixels that have at least half of their features"


@dataclass
class _SceneState:
    """A scene with its labels, and the sums of its tasks' results so far."""

    index: int
    scene: Scene
    labels: Labels
    background: BackgroundSample
    valid_counts: Counter[str] = field(default_factory=Counter)
    counts: Counts = field(default_factory=Counts)
    incomplete_count: int = 0


def draw_scene_samples(
    scene_options: Sequence[SceneOptions],
    scene_inputs: Sequence[SceneInput],
    max_samples: int | None,
    seed: int,
    executor: Executor,
) -> tuple[Samples, OriginIndex]:
    """Return about `max_samples` samples at most, and the features that their `sources` number.

    Each scene has an entry in `scene_options` and in `scene_inputs`, whose `extra` is its label
    file. The samples depend on `seed`, but not on `executor`.
    """
    scenes = call_with_retries(plan_training_scenes, scene_options, scene_inputs)
    feature_count = len(scenes[0].features)
    check_feature_count(feature_count)
    scene_labels = [
        call_with_retries(
            plan_labels, options, scene, decimal_mark=options.decimal, file=scene_input.extra[0]
        )
        for options, scene_input, scene in zip(scene_options, scene_inputs, scenes, strict=True)
    ]
    states = [
        _SceneState(index, scene, scene_labels[index], BackgroundSample(scene))
        for index, scene in enumerate(scenes)
    ]
    reservoir = Reservoir(max_samples, feature_count, seed)
    _fill_reservoir(reservoir, states, executor)
    _check_samples(states)

    notes = list(dict.fromkeys(note for labels in scene_labels for note in labels.notes))
    if reservoir.unlabelled_count:
        notes.append(format_conflict_note(reservoir.unlabelled_count))
    sample, legend, sample_notes = reservoir.finish_sample(
        sum((labels.label_counts for labels in scene_labels), Counter[str]()),
        "labelled pixels on nodata or under a mask",
    )
    incomplete_count = sum(state.incomplete_count for state in states)
    notes += [*sample_notes, *_format_missing_value_notes(sample.rows, incomplete_count)]

    grids = [scene.grid for scene in scenes]
    links = [*reservoir.links, *link_scene_groups(sample, legend, grids, scene_labels, executor)]
    groups, group_notes = split_dominant_groups(
        merge_linked_groups(sample.groups, np.concatenate(links)),
        sample.labels,
        project_to_first_grid(sample.positions, grids),
        legend.classes,
    )
    origins = OriginIndex(scene_options, scene_labels)
    samples = Samples(
        sample.rows,
        sample.labels,
        groups,
        legend.classes,
        legend.text_labels,
        build_trained_schema(scenes[0], sum((state.counts for state in states), Counts())),
        _combine_backgrounds(states),
        (*notes, *group_notes),
        sources=origins.get_sources(sample.positions[:, 0], sample.groups),
    )
    return samples, origins


def _fill_reservoir(
    reservoir: Reservoir, states: Sequence[_SceneState], executor: Executor
) -> None:
    """Sample the labelled pixels with the background's first round, then any further rounds."""
    for state in states:
        executor.check_access(probe_scene, state.scene)
    thread_count = executor.get_thread_count()
    is_remote = any(state.scene.is_remote or state.labels.location.is_remote for state in states)
    task = partial(sample_pixels, [state.scene for state in states])
    stage = "Sampling"
    partitions = [
        list(partition_windows(state.labels.windows, state.scene, thread_count)) for state in states
    ]
    while work := [
        (state, window_indices, blocks)
        for state, partition in zip(states, partitions, strict=True)
        for window_indices, blocks in _plan_round(state, partition, thread_count)
    ]:
        logger.info("%s: %d tasks in %d scenes", stage, len(work), len(states))
        # A generator, so that each request gets the reservoir's latest cutoff.
        requests = (_build_request(reservoir, *arguments) for arguments in work)
        for _, result in executor.stream(stage, task, requests, len(work), io_bound=is_remote):
            state = states[result.scene_index]
            state.background.rows_by_block |= result.background_rows
            state.counts += result.counts
            state.incomplete_count += result.incomplete_count
            for batch in result.batches:
                reservoir.add(batch)
                state.valid_counts += batch.valid_counts
        stage, partitions = "Sampling the background", [[] for _ in states]


def _plan_round(
    state: _SceneState, partition: list[list[int]], thread_count: int
) -> Iterator[tuple[list[int], list[Window]]]:
    """Yield each task's window indices and background blocks.

    A block goes to a task of `partition` that reads it anyway, or else to a task without windows.
    """
    blocks = state.background.list_next_blocks()
    for window_indices in partition:
        windows = [state.labels.windows[index].window for index in window_indices]
        overlapping = [
            block for block in blocks if any(intersect(block, window) for window in windows)
        ]
        blocks = [block for block in blocks if block not in overlapping]
        yield window_indices, overlapping
    for start in range(min(thread_count, len(blocks))):
        yield [], blocks[start::thread_count]


def _build_request(
    reservoir: Reservoir, state: _SceneState, window_indices: list[int], blocks: list[Window]
) -> SamplingRequest:
    windows = [
        (state.labels.windows[index], reservoir.create_quota(state.index, index))
        for index in window_indices
    ]
    return SamplingRequest(state.index, windows, blocks, state.background.pixels_per_block)


def _check_samples(states: Sequence[_SceneState]) -> None:
    """Reject labels that give no sample, or that are names in one file and numbers in another."""
    for state in states:
        check_counts(state.scene, state.counts)
    sampled_states = [state for state in states if state.valid_counts]
    if not sampled_states:
        first = states[0]
        hint = f"; {_MAX_MISSING_HINT}" if first.incomplete_count else ""
        raise InputError(
            f"no label in {first.labels.location} falls on a valid pixel of "
            f"{first.scene.name}{hint}"
        )
    first, *others = sampled_states
    text_labels = build_legend(first.valid_counts).text_labels
    for state in others:
        if build_legend(state.valid_counts).text_labels != text_labels:
            raise InputError(
                f"the classes in {state.labels.location} are "
                f"{format_list(sorted(state.valid_counts))}, but those in {first.labels.location} "
                f"are {format_list(sorted(first.valid_counts))}; use numbers everywhere, or names "
                "everywhere"
            )


def _format_missing_value_notes(rows: Floats, incomplete_count: int) -> list[str]:
    notes = []
    if incomplete_count:
        notes.append(
            f"Of the pixels left out, {incomplete_count:,} had only some missing values; "
            f"{_MAX_MISSING_HINT}."
        )
    if imputed_count := int(np.count_nonzero(is_missing(rows).any(axis=1))):
        notes.append(f"Trained on {format_count(imputed_count, 'pixels')} with missing values.")
    return notes


def _combine_backgrounds(states: Sequence[_SceneState]) -> Floats | None:
    """Return a subsample of every scene's background, after checking that their units agree."""
    backgrounds = [state.background.concatenate_rows() for state in states]
    check_same_units({state.scene.name: backgrounds[state.index] for state in states})
    subsamples = [
        rows[:: 1 + len(rows) * len(states) // _MAX_BACKGROUND_PIXELS] for rows in backgrounds
    ]
    return np.concatenate(subsamples) if any(map(len, subsamples)) else None
