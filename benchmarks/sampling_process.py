"""A script that only draws training samples from an image and its labels, for timing.

No command stops before training, so this calls the internal function.
"""

import sys

from leansvm.config.options import ClusterOptions, SourceOptions
from leansvm.execution.executor import Executor
from leansvm.jobs.train import resolve_training_input
from leansvm.sampling.samples import draw_samples

if __name__ == "__main__":
    image, labels = sys.argv[1:]
    with Executor(ClusterOptions()) as executor:
        options = SourceOptions(image=image, labels=labels)
        draw_samples(options, 0, executor, resolve_training_input(options).source)
