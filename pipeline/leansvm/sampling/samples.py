"""Drawing training samples from scenes or from a table, on the cluster and in bounded memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from leansvm.config.options import SourceOptions
from leansvm.execution.executor import Executor
from leansvm.model.samples import Samples
from leansvm.sampling.suspects import Origin
from leansvm.storage.files import ResolvedInput
lazy from leansvm.raster.discovery import SceneInput
lazy from leansvm.sampling.scenes import draw_scene_samples
lazy from leansvm.sampling.tables import draw_table_samples


class SamplingResult(NamedTuple):
    """The `samples`, the name of their label `field`, and the origin of their `sources`."""

    samples: Samples
    field: str
    get_origin: Callable[[int], Origin] = Origin


def draw_samples(
    options: SourceOptions,
    seed: int,
    executor: Executor,
    inputs: Sequence[SceneInput] | ResolvedInput,
) -> SamplingResult:
    """Draw the samples that `options` describe. They depend on `seed`, but not on `executor`.

    `inputs` has the resolved files of each scene, with its labels in `extra`, or of the table.
    """
    if isinstance(inputs, ResolvedInput):
        return SamplingResult(*draw_table_samples(options, inputs.files, seed, executor))
    samples, origins = draw_scene_samples(
        options.get_scenes(), inputs, options.max_samples, seed, executor
    )
    return SamplingResult(samples, options.field or "label", origins.get_origin)
