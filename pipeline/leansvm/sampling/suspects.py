"""Suspect labels: the polygons and points that the held-out predictions contradict."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from leansvm.arrays import Floats, Integers
from leansvm.config.options import LabelOptions
lazy from leansvm.model.samples import Samples
lazy from leansvm.sampling.labels import Labels

_MAX_SUSPECTS = 100  # more than anyone checks before training again
_MIN_PROBABILITY = 1e-3  # smaller ones are poorly calibrated


class Suspect(Struct, frozen=True, omit_defaults=True):
    """The id of a `feature` in the label file, its `label`, and the class `predicted` for it.

    `file` is set if the labels came from several files, and `layer` if from several layers.
    """

    feature: int
    label: str
    predicted: str
    file: str | None = None
    layer: str | None = None


class Origin(NamedTuple):
    """Identifies a polygon or point, with the fields of `Suspect`."""

    feature: int
    file: str | None = None
    layer: str | None = None


class OriginIndex:
    """Numbers the features of all scenes consecutively, as the `sources` of `Samples`.

    Each scene has an entry in `scene_options` and in `scene_labels`. A file that labels several
    scenes is numbered once, so each of its features is evaluated once.
    """

    def __init__(
        self, scene_options: Sequence[LabelOptions], scene_labels: Sequence[Labels]
    ) -> None:
        self._scene_options, self._scene_labels = scene_options, scene_labels
        keys = [(options.labels, options.layer, options.field) for options in scene_options]
        self._first_scene_indices = [keys.index(key) for key in keys]
        sizes = [len(labels.features.ids) if labels.features else 0 for labels in scene_labels]
        self._offsets = np.cumsum([0, *sizes]).tolist()

    def get_sources(self, scene_indices: Integers, groups: Integers) -> Integers:
        """Return each sample's source, or −1, from `scene_indices` and its unmerged `groups`."""
        sources = np.full(len(scene_indices), -1)
        for scene_index, labels in enumerate(self._scene_labels):
            if labels.features:
                offset = self._offsets[self._first_scene_indices[scene_index]]
                in_scene = scene_indices == scene_index
                sources[in_scene] = offset + labels.features.get_feature_indices(groups[in_scene])
        return sources

    def get_origin(self, source: int) -> Origin:
        """Return the feature that has the number `source`."""
        scene_index = bisect_right(self._offsets, source) - 1
        labels, feature_index = self._scene_labels[scene_index], source - self._offsets[scene_index]
        assert labels.features is not None
        file = layer = None
        if len({options.labels for options in self._scene_options}) > 1:
            file = str(labels.location)
        if labels.features.layers:
            layer = labels.features.layers[feature_index]
        elif len({options.layer for options in self._scene_options}) > 1:
            layer = self._scene_options[scene_index].layer
        return Origin(int(labels.features.ids[feature_index]), file, layer)


def find_suspects(
    samples: Samples, get_origin: Callable[[int], Origin], held_out: Integers, probabilities: Floats
) -> list[Suspect]:
    """Return the features of `samples` that are predicted as another class, the likeliest first.

    `probabilities` are those of the samples at the indices `held_out`, from models that never saw
    their group. `get_origin` identifies an entry of `samples.sources`.

    The order is by likelihood ratio: the mean probabilities of the predicted class and of the label
    are divided by their classes' sizes. Otherwise correct features of rare classes would be first.
    """
    if samples.sources is None:
        return []
    has_source = samples.sources[held_out] >= 0
    indices = held_out[has_source]
    sources, first_rows, source_indices, sizes = np.unique(
        samples.sources[indices], return_index=True, return_inverse=True, return_counts=True
    )
    means = np.zeros((len(sources), len(samples.classes)))
    np.add.at(means, source_indices, probabilities[has_source] / sizes[source_indices, None])
    labels, predictions = samples.labels[indices[first_rows]], means.argmax(axis=1)
    likelihoods = (means + _MIN_PROBABILITY) / np.bincount(samples.labels)

    wrong = np.flatnonzero(predictions != labels)
    ratios = likelihoods[wrong, predictions[wrong]] / likelihoods[wrong, labels[wrong]]
    suspects = []
    for index in wrong[np.argsort(-ratios, kind="stable")[:_MAX_SUSPECTS]]:
        feature, file, layer = get_origin(int(sources[index]))
        label, predicted = samples.classes[labels[index]], samples.classes[predictions[index]]
        suspects.append(Suspect(feature, label.name, predicted.name, file, layer))
    return suspects
