"""`leansvm run`: train if needed, then classify whatever is new or changed."""

import logging
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from leansvm.concurrency import call_with_retries, map_concurrently
from leansvm.config.options import ClusterOptions, JobConfig
from leansvm.errors import ClusterError, LeanSVMError
from leansvm.execution.executor import Executor
from leansvm.jobs.classify import ClassificationRequest, Classified, Classifier
from leansvm.jobs.inputs import get_fixed_directory, list_requests
from leansvm.jobs.train import TrainingResult, resolve_training_input, run_training
from leansvm.model.model import load_model, parse_model
from leansvm.output.lock import Lock
from leansvm.output.manifest import (
    Output,
    Owner,
    compute_fingerprint,
    is_up_to_date,
    list_outputs,
)
from leansvm.output.transaction import lock_name
from leansvm.raster.dates import Period
from leansvm.raster.discovery import RejectedInput
from leansvm.storage.files import read_bytes
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_INPUTS = 32  # on the client; enough to hide a server's round trips
_INPUTS_PER_THREAD = 2  # one is read while the other is written
_SMALL_INPUT_CHUNKS = 2  # an input this small is done sooner by one worker than by several
_LARGE_INPUT_CHUNKS = 256  # half a minute's work; one worker with more would finish far too late
_LOCK_TIMEOUT = 60.0  # seconds to wait for an output that a killed run's worker is still writing


@dataclass(frozen=True)
class Skipped:
    """An `input` whose output is up to date."""

    input: str


@dataclass(frozen=True)
class Failed:
    """An `input` that could not be classified, and the `error`."""

    input: str
    error: LeanSVMError


type Event = TrainingResult | Classified | Skipped | Failed


def run_job(job: JobConfig, job_path: Path, executor: Executor) -> Iterator[Event]:
    """Run `job`, which was read from `job_path`, on `executor`.

    Yields the model if it was trained, and then each input's outcome as soon as it is known.
    Raises `BusyError` if the same job is running already.
    """
    job_file, model_file = Location.parse(job_path), Location.parse(job.model)
    requests, rejected_inputs = list[ClassificationRequest](), list[RejectedInput]()
    if job.classify:
        owner = Owner(job_file, compute_fingerprint(job.model, job.classify))
        requests, rejected_inputs = list_requests(
            job.classify, owner, is_seasonal=_is_seasonal(job)
        )
    lock_directory = get_fixed_directory(job.classify.output if job.classify else job.model)
    job_fingerprint = compute_fingerprint(replace(job, cluster=ClusterOptions(), overwrite=False))
    with lock_name(lock_directory, job_fingerprint) as lock:
        protected = [job_file, model_file]
        if job.train:
            training_input = resolve_training_input(job.train)
            protected += training_input.protected
            output = Output.parse(job.model, owner=Owner(job_file, compute_fingerprint(job.train)))
            if is_up_to_date(output, training_input.fingerprint, [output.location]):
                logger.info("The model %s is up to date", model_file)
            else:
                yield run_training(
                    job.train, training_input, output, executor, overwrite=job.overwrite
                )
        model_data = read_bytes(model_file)
        model = parse_model(model_data, str(model_file))
        classifier = Classifier(model, compute_fingerprint(model_data), protected, job.overwrite)

        yield from (Failed(name, error) for name, error in rejected_inputs)
        pending = []
        for outcome in _find_pending_inputs(requests, classifier):
            if isinstance(outcome, ClassificationRequest):
                pending.append(outcome)
            else:
                yield outcome
        logger.info("Pending inputs: %d of %d", len(pending), len(requests))
        if len(pending) > 1 and executor.is_distributed:
            pending = yield from _classify_on_workers(pending, classifier, lock, executor)
        if pending:
            yield from _classify_from_client(pending, classifier, executor)


def classify_whole_input(
    classifier: Classifier, job_lock: Lock, max_chunk_count: int, request: ClassificationRequest
) -> Classified | None:
    """Classify `request` on this worker alone, if it sees `job_lock` held.

    Returns None for an input that has more than `max_chunk_count` chunks, or that fails here.
    """
    try:
        job_lock.verify()
        resolved = classifier.resolve_request(request)
        plan = call_with_retries(classifier.plan_request, resolved)
        if len(plan.stages[0].items) > max_chunk_count:
            return None
        with Executor(ClusterOptions(threads=1)) as executor:
            return classifier.execute_plan(resolved, plan, executor)
    except LeanSVMError as error:
        logger.info("Leaving %s to the client: %s", request.name, error)
        return None


def _is_seasonal(job: JobConfig) -> bool:
    """Return whether the model takes a composite of periods, which is known before training."""
    if not job.train:
        return load_model(job.model).schema.recipe.season is not None
    scenes = job.train.get_scenes()
    return any(scene.composite and Period.parse(scene.composite) for scene in scenes)


def _find_pending_inputs(
    requests: list[ClassificationRequest], classifier: Classifier
) -> list[ClassificationRequest | Skipped | Failed]:
    """Return `Skipped` for each up-to-date request. Only those with a manifest are resolved."""
    directories = {request.output.location.parent for request in requests}
    listings = map_concurrently(list_outputs, directories)
    written = {output.location for outputs in listings for output in outputs}

    def check_request(request: ClassificationRequest) -> ClassificationRequest | Skipped:
        fingerprint = call_with_retries(classifier.resolve_request, request).fingerprint
        is_current = is_up_to_date(request.output, fingerprint, request.targets)
        return Skipped(request.name) if is_current else request

    written_requests = [request for request in requests if request.output.location in written]
    new_requests = [request for request in requests if request.output.location not in written]
    return [
        *map_concurrently(partial(_catch_failure, check_request), written_requests),
        *new_requests,
    ]


def _classify_on_workers(
    requests: list[ClassificationRequest], classifier: Classifier, lock: Lock, executor: Executor
) -> Generator[Classified, None, list[ClassificationRequest]]:
    """Let each worker finish whole inputs alone, and return the requests that are left."""
    has_many_inputs = len(requests) >= _INPUTS_PER_THREAD * executor.get_thread_count()
    max_chunk_count = _LARGE_INPUT_CHUNKS if has_many_inputs else _SMALL_INPUT_CHUNKS
    results = executor.stream(
        "Classifying inputs",
        partial(classify_whole_input, classifier, lock, max_chunk_count),
        requests,
        io_bound=any(request.is_remote for request in requests),
        batched=True,
    )
    remaining = dict(enumerate(requests))
    try:
        with closing(results):
            for index, result in results:
                if result:
                    del remaining[index]
                    yield result
    except ClusterError:
        raise
    except LeanSVMError as error:  # one input may keep killing workers; by itself, it fails alone
        logger.warning("Classifying the remaining inputs one by one, after: %s", error)
    return list(remaining.values())


def _classify_from_client(
    requests: list[ClassificationRequest], classifier: Classifier, executor: Executor
) -> Iterator[Classified | Failed]:
    """Spread each input's chunks over the workers, several inputs at once to keep them busy."""
    classify = partial(classifier.classify_input, executor=executor, lock_timeout=_LOCK_TIMEOUT)
    concurrency = _MAX_CONCURRENT_INPUTS
    if not (executor.is_distributed or any(request.is_remote for request in requests)):
        concurrency = min(concurrency, _INPUTS_PER_THREAD * executor.get_thread_count())
    with ThreadPoolExecutor(concurrency) as pool:
        futures = [pool.submit(_catch_failure, classify, request) for request in requests]
        try:
            for future in as_completed(futures):
                yield future.result()
        except BaseException:
            executor.stop()
            pool.shutdown(cancel_futures=True)
            raise


def _catch_failure[Outcome](
    function: Callable[[ClassificationRequest], Outcome], request: ClassificationRequest
) -> Outcome | Failed:
    """Return `function(request)`, or its failure. Only a `ClusterError` stops the other inputs."""
    try:
        return function(request)
    except ClusterError:
        raise
    except LeanSVMError as error:
        return Failed(request.name, error.with_traceback(None))
    except Exception as error:
        logger.debug("Unexpected error for %s", request.name, exc_info=True)
        return Failed(request.name, LeanSVMError(f"cannot classify {request.name}: {error!r}"))
