"""What a command shows on stderr while it runs: its progress and, on request, its log.

This module is also a Dask preload, which makes a worker log at the level of the command.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich import console, progress

from leansvm.cli.output import print_message
from leansvm.errors import InputError, redact_credentials

LOG_LEVEL_VARIABLE = "LEANSVM_LOG_LEVEL"

_LOG_FORMAT = "%(asctime)s %(levelname)s [%(process)d] %(name)s: %(message)s"
_LINE_INTERVAL_SECONDS = 10  # frequent enough to show activity, yet few lines in a nightly log

_package_logger = logging.getLogger("leansvm")


class _LineDisplay:
    """Prints a plain line for each stage at intervals, for a stderr that is not a terminal."""

    def __init__(self) -> None:
        self._next_line_times: dict[str, float] = {}

    def update(self, stage: str, completed_count: int, total_count: int | None) -> None:
        """Print the progress of `stage` if it is new, or if its interval has elapsed."""
        now = time.monotonic()
        if now < self._next_line_times.get(stage, now):
            return
        self._next_line_times[stage] = now + _LINE_INTERVAL_SECONDS
        if total_count and (completed_count or total_count > 1):
            print_message(f"{stage}: {completed_count} of {total_count} tasks done")
        else:
            print_message(stage)

    def close(self) -> None:
        """Do nothing: the lines remain."""


class _BarDisplay:
    """Draws transient progress bars on a terminal, starting at the first update."""

    def __init__(self) -> None:
        self._bars: progress.Progress | None = None
        self._task_ids: dict[int, progress.TaskID] = {}  # by thread; each runs one stage at a time
        self._lock = threading.Lock()

    def update(self, stage: str, completed_count: int, total_count: int | None) -> None:
        """Update the calling thread's bar, which a `completed_count` of 0 resets to `stage`."""
        with self._lock:
            self._bars = bars = self._bars or _start_bars()
            thread_id = threading.get_ident()
            if thread_id not in self._task_ids:
                self._task_ids[thread_id] = bars.add_task(stage)
            task_id = self._task_ids[thread_id]
            if not completed_count:
                bars.reset(task_id, total=total_count, description=stage)
            bars.update(task_id, completed=completed_count, visible=completed_count != total_count)

    def close(self) -> None:
        """Erase the bars."""
        if self._bars:
            self._bars.stop()


class _StderrHandler(logging.Handler):
    """Prints records without credentials, in tracebacks too.

    Unlike `StreamHandler`, it looks up `sys.stderr` for each record: the progress bars replace
    that stream with one that prints above them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_LOG_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`."""
        try:
            print_message(redact_credentials(self.format(record)))
        except Exception:
            self.handleError(record)


_handler = _StderrHandler()


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a callback that displays a stage's name, completed count and total count."""
    display = _BarDisplay() if sys.stderr.isatty() else _LineDisplay()
    try:
        yield display.update
    finally:
        display.close()


@contextmanager
def isolate_logging() -> Iterator[None]:
    """Keep log records off stderr unless `set_verbosity` asks for them, and undo that on exit."""
    previous_level, previous_variable = _package_logger.level, os.environ.get(LOG_LEVEL_VARIABLE)
    # Libraries log the failures that a command reports in one message. While the root logger has
    # a handler, neither Python nor Dask installs one that writes to stderr.
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    try:
        yield
    finally:
        logging.root.removeHandler(null_handler)
        _package_logger.removeHandler(_handler)
        _package_logger.setLevel(previous_level)
        if previous_variable is None:
            os.environ.pop(LOG_LEVEL_VARIABLE, None)
        else:
            os.environ[LOG_LEVEL_VARIABLE] = previous_variable


def set_verbosity(verbosity: int) -> None:
    """Show leansvm's log: at INFO for a `verbosity` of 1, and at DEBUG above that.

    At 0, `LOG_LEVEL_VARIABLE` gives the level, if it is set. Child processes inherit the variable.
    """
    if verbosity:
        os.environ[LOG_LEVEL_VARIABLE] = "INFO" if verbosity == 1 else "DEBUG"
    if not (level := os.environ.get(LOG_LEVEL_VARIABLE)):
        return
    if level.upper() not in logging.getLevelNamesMapping():
        raise InputError(f"{LOG_LEVEL_VARIABLE} is {level!r}; expected INFO or DEBUG")
    _package_logger.setLevel(level.upper())
    _package_logger.addHandler(_handler)


def dask_setup(worker: object) -> None:
    """Show the log of `worker` at the level of `LOG_LEVEL_VARIABLE`. Dask calls this by name."""
    set_verbosity(0)


def _start_bars() -> progress.Progress:
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
    )
    bars.start()
    return bars
