"""Timing of calls and whole processes, and printing of the results as Markdown tables."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

WORK_DIRECTORY = Path(__file__).with_name("work")
"""The directory of generated inputs and figures. Inputs are reused by later runs."""

LEANSVM = Path(sys.executable).with_name("leansvm")

_MEMORY_POLL_INTERVAL = 0.2  # seconds


class Usage(NamedTuple):
    """A command's wall-clock `seconds`, and the sum of its processes' peak RSS in `megabytes`."""

    seconds: float
    megabytes: float


def time_call(function, *args):
    """Return the seconds that `function(*args)` takes, and its result."""
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def time_fastest_call(function, *args, budget=0.5):
    """Return the minimum seconds of `function(*args)`, repeated for `budget` seconds.

    It is called at least twice, and the first call does not count towards `budget`.
    """
    durations = [time_call(function, *args)[0]]
    while len(durations) < 2 or sum(durations[1:]) < budget:
        durations.append(time_call(function, *args)[0])
    return min(durations)


def measure_process(*command):
    """Run `command` and return its `Usage`, including that of its child processes."""
    peak_megabytes = {}
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as pool:
        start = time.perf_counter()
        child = subprocess.Popen([str(argument) for argument in command], stdout=log, stderr=log)
        completion = pool.submit(lambda: (child.wait(), time.perf_counter()))
        while not wait([completion], timeout=_MEMORY_POLL_INTERVAL).done:
            with suppress(psutil.Error, OSError, IndexError):  # a process exited during the poll
                root = psutil.Process(child.pid)
                for member in (root, *root.children(recursive=True)):
                    peak_megabytes[member.pid] = _read_peak_megabytes(member.pid)
        exit_status, end = completion.result()
        if exit_status:
            log.seek(0)
            raise subprocess.SubprocessError(
                f"{command} exited with status {exit_status}:\n{log.read().decode()}"
            )
    return Usage(end - start, float(sum(peak_megabytes.values())))


def measure_interleaved(*commands, rounds=3):
    """Return the `Usage` of the fastest of `rounds` runs of each of `commands`.

    The runs are interleaved, so that background load affects every command equally.
    """
    usages_by_round = [[measure_process(*command) for command in commands] for _ in range(rounds)]
    return [min(usages) for usages in zip(*usages_by_round, strict=True)]


def print_heading(title, *columns):
    """Print the `title` of a table, and its header of `columns`."""
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    """Print a table row of `cells`, with floats rounded to three significant digits."""
    texts = [
        f"{float(f'{cell:.3g}'):,.10g}" if isinstance(cell, float) else str(cell) for cell in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)


def format_accuracies(scores):
    """Return a table cell for each pair of accuracy and balanced accuracy in `scores`."""
    return [f"{accuracy:.1f} / {balanced_accuracy:.1f}" for accuracy, balanced_accuracy in scores]


def repeat_flag(flag, values):
    """Return command-line arguments that give `flag` once for each of `values`."""
    return [argument for value in values for argument in (flag, value)]


def _read_peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1_024
