import pytest

from leansvm.config.options import ClusterOptions, SourceOptions
from leansvm.execution.executor import Executor
from leansvm.jobs.train import resolve_training_input
from leansvm.sampling.samples import draw_samples
from tests.sampling.helpers import POSITIONS
from tests.world import write_raster


@pytest.fixture(scope="module")
def executor():
    with Executor(ClusterOptions()) as executor:
        yield executor


@pytest.fixture
def draw(executor):
    """A function that returns the samples for some labels, by default from `POSITIONS`."""
    image = write_raster("scene.tif", POSITIONS, nodata=0)

    def draw_labelled_samples(labels, **overrides):
        options = SourceOptions(**{"image": image, "labels": labels} | overrides)
        return draw_samples(options, 0, executor, resolve_training_input(options).source).samples

    return draw_labelled_samples
