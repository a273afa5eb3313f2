"""The entry point and the commands.

Start-up is a large part of a short run, so each command's implementation is imported lazily.
Nothing that is imported eagerly may import NumPy: `main` must set its thread counts first.
"""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from leansvm.cli.options import Decorator, get_single_value, pass_option_values, pass_options
from leansvm.cli.output import (
    RunReport,
    format_assessment,
    format_classification,
    format_model,
    format_sample,
    format_subset,
    format_training,
    print_json,
    print_message,
    summarize_model,
    summarize_training,
)
from leansvm.cli.progress import isolate_logging, set_verbosity, show_progress
from leansvm.config.options import (
    AssessOptions,
    ClassifyOptions,
    ClusterOptions,
    JobConfig,
    ReduceOptions,
    SampleOptions,
    SourceOptions,
    TrainOptions,
    get_declarations,
)
from leansvm.errors import BusyError, InputError, LeanSVMError, redact_credentials
from leansvm.version import __version__
lazy from leansvm.config.loader import load_job
lazy from leansvm.execution.executor import Executor
lazy from leansvm.jobs.assess import assess_map, assess_table
lazy from leansvm.jobs.classify import ClassificationRequest, create_classifier
lazy from leansvm.jobs.demo import write_demo
lazy from leansvm.jobs.run import run_job
lazy from leansvm.jobs.sample import sample_map
lazy from leansvm.jobs.train import reduce_samples, resolve_training_input, run_training
lazy from leansvm.model.model import load_model
lazy from leansvm.output.manifest import Output
lazy from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_STOPPED_MESSAGE = "Stopped. Earlier outputs are intact; run again to resume."
_SHUTDOWN_TIMEOUT = 2.0  # seconds to release locks and cancel batch jobs; expiry loses no work
_SHOW_CURSOR = "\x1b[?25h"  # the progress bars hide it


def main() -> None:
    """Configure the process, run the command in `sys.argv`, and exit with its status."""
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"  # tasks supply the parallelism, and results must not depend on cores
    os.environ.setdefault("GDAL_CACHEMAX", "32")  # megabytes; each block is read only once
    gc.set_threshold(200_000)  # imports create many objects and no garbage
    logging.root.addHandler(logging.NullHandler())  # libraries also log during interpreter shutdown
    with _enforce_shutdown_timeout():
        status = run_command(sys.argv[1:])
    gc.freeze()  # skips a slow collection at exit
    sys.exit(status)


def run_command(arguments: list[str]) -> int:
    """Run the command line `arguments`, and print any error as one message.

    Returns the exit status: 0 on success, 2 for invalid input or options, and 1 otherwise.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with isolate_logging():
        try:
            return int(leansvm.main(arguments, "leansvm", standalone_mode=False) or 0)
        except click.ClickException as error:
            error.show()
            if "extra argument" in error.message:
                print_message("For several band files, repeat --image or give their directory.")
            return error.exit_code
        except click.Abort:
            print_message(_STOPPED_MESSAGE)
            return 1
        except LeanSVMError as error:
            print_message(f"Error: {error}")
            return _get_exit_status(error)
        except OSError as error:
            logger.debug("Unexpected %s", type(error).__name__, exc_info=True)
            print_message(f"Error: {redact_credentials(str(error))}")
            return 1


# Flags that are not options of a section

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print one summary object.")
_overwrite_flag = click.option(
    "--overwrite", is_flag=True, help=get_declarations(JobConfig)["overwrite"].option.help
)
_verbose_flag = click.option(
    "-v",
    "--verbose",
    count=True,
    is_eager=True,
    expose_value=False,
    callback=lambda context, parameter, verbosity: set_verbosity(verbosity),
    help="Log each step to stderr; twice for details.",
)


def _create_path_flag(*names: str, **attributes: Any) -> Decorator:
    """Return a flag that takes one path; `names` and `attributes` are those of `click.option`."""
    return click.option(*names, multiple=True, callback=get_single_value, **attributes)


def _create_output_flag(metavar: str, help_text: str) -> Decorator:
    return _create_path_flag("-o", "--output", metavar=metavar, required=True, help=help_text)


def _get_source_help(key: str) -> str:
    return get_declarations(SourceOptions)[key].option.help


# Commands


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def leansvm() -> None:
    """An SVM's accuracy at the speed of reading the input."""


@leansvm.command()
@click.argument("directory", metavar="DIR", default="demo", type=Path)
@click.option("--season", is_flag=True, help="Write two cloudy years of products instead.")
@_overwrite_flag
@_verbose_flag
def demo(directory: Path, *, season: bool, overwrite: bool) -> None:
    """Write a simulated scene, its labels and DIR/config.yaml."""
    job_path = write_demo(directory, season=season, overwrite=overwrite)
    print_message(f"Wrote simulated images and labels to {directory}. Next: leansvm run {job_path}")


@leansvm.command()
@click.argument("job_path", metavar="CONFIG", type=Path)
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a key.")
@_overwrite_flag
@pass_option_values(ClusterOptions, "cluster")
@_json_flag
@_verbose_flag
def run(
    job_path: Path,
    overrides: tuple[str, ...],
    cluster: dict[str, Any],
    *,
    overwrite: bool,
    as_json: bool,
) -> int:
    """Train if needed, then classify what is not yet done."""
    if overwrite:
        overrides += ("overwrite=true",)
    job = load_job(job_path, overrides, cluster=cluster)
    report = RunReport(job.model)
    try:
        with _open_executor(job.cluster) as executor:
            for event in run_job(job, job_path.absolute(), executor):
                report.add_event(event)
    except BusyError as error:
        logger.info("Another run holds the lock: %s", error)
        report.is_busy = True
    report.print_summary(as_json=as_json)
    return max((_get_exit_status(failure.error) for failure in report.failed), default=0)


@leansvm.command()
@_create_output_flag("MODEL", "The model file to write.")
@_overwrite_flag
@pass_options(TrainOptions, "options")
@pass_options(ClusterOptions, "cluster")
@_json_flag
@_verbose_flag
def train(
    output: str, options: TrainOptions, cluster: ClusterOptions, *, overwrite: bool, as_json: bool
) -> None:
    """Train an SVM on a labelled scene or table, and compress it."""
    with _open_executor(cluster) as executor:
        target = Output.parse(output)
        training_input = resolve_training_input(options)
        result = run_training(options, training_input, target, executor, overwrite=overwrite)
    report_suffix = " and its report" if options.report else ""
    print_message(
        format_training(result), f"Wrote {target.format_name(target.location)}{report_suffix}"
    )
    if as_json:
        print_json(summarize_training(result))


@leansvm.command()
@_create_output_flag("SUBSET.csv", "The CSV to write; it holds real samples.")
@_overwrite_flag
@pass_options(ReduceOptions, "options")
@pass_options(ClusterOptions, "cluster")
@_json_flag
@_verbose_flag
def reduce(
    output: str, options: ReduceOptions, cluster: ClusterOptions, *, overwrite: bool, as_json: bool
) -> None:
    """Reduce a training set to its support vectors, for any classifier."""
    with _open_executor(cluster) as executor:
        result = reduce_samples(options, Output.parse(output), executor, overwrite=overwrite)
    print_message(format_subset(result))
    if as_json:
        print_json(result)


@leansvm.command()
@click.argument("model_path", metavar="MODEL")
@click.option(
    "--image",
    "images",
    metavar="FILE",
    multiple=True,
    help=f"{_get_source_help('image')} Repeatable.",
)
@_create_path_flag("--table", metavar="FILE", help=_get_source_help("table"))
@_create_output_flag("OUT", "The GeoTIFF, CSV or Parquet file to write.")
@_overwrite_flag
@pass_options(ClassifyOptions, "options")
@pass_options(ClusterOptions, "cluster")
@_json_flag
@_verbose_flag
def classify(
    model_path: str,
    images: tuple[str, ...],
    table: str | None,
    output: str,
    options: ClassifyOptions,
    cluster: ClusterOptions,
    *,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Classify a scene into a map, or a table into one with a `predicted` column."""
    if bool(images) == bool(table):
        raise click.UsageError("Give either --image or --table.")
    inputs = tuple(map(Location.parse, [table] if table else images))
    request = ClassificationRequest(inputs, Output.parse(output), options, is_table=bool(table))
    protected = [Location.parse(model_path)]
    classifier = create_classifier(load_model(model_path), protected=protected, overwrite=overwrite)
    with _open_executor(cluster) as executor:
        result = classifier.classify_input(request, executor)
    print_message(format_classification(result))
    if as_json:
        print_json(result)


@leansvm.command()
@click.argument("map_path", metavar="MAP")
@_create_output_flag("POINTS", "The GeoPackage, GeoJSON or CSV file to write.")
@_overwrite_flag
@pass_options(SampleOptions, "options")
@pass_options(ClusterOptions, "cluster")
@_json_flag
@_verbose_flag
def sample(
    map_path: str,
    output: str,
    options: SampleOptions,
    cluster: ClusterOptions,
    *,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Draw a stratified random sample of a map, to label and then assess it with."""
    with _open_executor(cluster) as executor:
        result = sample_map(map_path, options, Output.parse(output), executor, overwrite=overwrite)
    print_message(format_sample(result))
    if as_json:
        print_json(result)


@leansvm.command()
@click.argument("map_path", metavar="[MAP]", required=False)
@_create_path_flag("--table", metavar="FILE", help="A classified table, instead of a map.")
@pass_options(AssessOptions, "options")
@pass_options(ClusterOptions, "cluster")
@_json_flag
@_verbose_flag
def assess(
    map_path: str | None,
    table: str | None,
    options: AssessOptions,
    cluster: ClusterOptions,
    *,
    as_json: bool,
) -> None:
    """Measure a map against reference labels, or a classified table against a column."""
    if bool(map_path) == bool(table):
        raise click.UsageError("Give either a map or --table.")
    if map_path and not options.labels:
        raise click.UsageError("Missing option '--labels'.")
    with _open_executor(cluster) as executor:
        assess_input = assess_map if map_path else assess_table
        result = assess_input(str(map_path or table), options, executor)
    if as_json:
        print_json(result)
    else:
        click.echo(format_assessment(result))


@leansvm.command()
@click.argument("model_path", metavar="MODEL")
@_json_flag
@_verbose_flag
def inspect(model_path: str, *, as_json: bool) -> None:
    """Describe a model file."""
    model = load_model(model_path)
    if as_json:
        print_json(summarize_model(model))
    else:
        click.echo(format_model(model))


def _get_exit_status(error: LeanSVMError) -> int:
    return 2 if isinstance(error, InputError) else 1


@contextmanager
def _open_executor(cluster: ClusterOptions) -> Iterator[Executor]:
    """Yield an executor for `cluster` that displays its progress."""
    with (
        show_progress() as report_progress,
        Executor(cluster, report_progress, notify=print_message) as executor,
    ):
        yield executor


@contextmanager
def _enforce_shutdown_timeout() -> Iterator[None]:
    """Exit soon after SIGINT or SIGTERM, even if a task, a read or a cluster blocks.

    Python runs signal handlers only between the main thread's bytecodes, but it writes to the
    wakeup socket at once, so another thread can enforce the timeout.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    finished = threading.Event()
    threading.Thread(target=_exit_after_signal, args=(receiver, finished), daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _exit_after_signal(receiver: socket.socket, finished: threading.Event) -> None:
    """Wait for a signal on `receiver`, and then for the timeout; report unless `finished`."""
    while receiver.recv(1)[0] not in (signal.SIGINT, signal.SIGTERM):
        pass
    time.sleep(_SHUTDOWN_TIMEOUT)
    with suppress(OSError, ValueError):  # stderr is closed, so there is nowhere to log that
        if not finished.is_set():
            cursor = _SHOW_CURSOR if sys.stderr.isatty() else ""
            os.write(sys.stderr.fileno(), f"{cursor}\n{_STOPPED_MESSAGE}\n".encode())
    os._exit(1)
