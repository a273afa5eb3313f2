"""Reproduce both papers on one core: print Markdown tables and draw the figures."""

import sys

from threadpoolctl import threadpool_limits

from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.measure import WORK_DIRECTORY, time_call
from benchmarks.papers import compression, faces, reduction


def main():
    """Run every experiment, and print the total time."""
    if DATA_DIRECTORY is None or not (DATA_DIRECTORY / "tables").is_dir():
        sys.exit("Set LEANSVM_DATA to the directory that holds tables/, scenes/ and faces/.")
    WORK_DIRECTORY.mkdir(exist_ok=True)
    with threadpool_limits(1):
        seconds = sum(
            time_call(module.run_experiments)[0] for module in (compression, faces, reduction)
        )
    print(f"\nFinished in {seconds:.0f} s; the figures are in {WORK_DIRECTORY}.")


if __name__ == "__main__":
    main()
