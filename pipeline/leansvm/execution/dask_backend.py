"""The executor's Dask backend. Dask schedules the tasks, reruns lost ones and moves their data."""

import logging
import os
import pickle
import pkgutil
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

from distributed import Client, KilledWorker
from distributed.client import ClosedClientError

from leansvm.config.options import ClusterOptions
from leansvm.errors import ClusterError, LeanSVMError
from leansvm.execution.deploy import (
    JobReplacer,
    connect_to_scheduler,
    isolate_tls_errors,
    start_cluster_class,
    start_local_cluster,
)
from leansvm.version import __version__

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 20.0  # seconds in which a running cluster answers, and has workers
_QUEUE_TIMEOUT = 600.0  # a batch system may hold the workers in its queue
_MIN_REQUEST_TIMEOUT = 40.0
_CLOSE_TIMEOUT = 1.0  # a scheduler that has not answered by then notices by itself
_MAX_INLINE_BYTES = 32 << 10  # a function this small costs less in every task than as a future
_MAX_NAMED_WORKERS = 5  # in a message; a large cluster is wrong in the same way everywhere
# A call of the standard library, so that it also runs where leansvm is missing.
_VERSION_QUERY = pkgutil.resolve_name, "leansvm:__version__"
_SCHEDULER_LOST = "the connection to the scheduler was lost; run again to resume"


class DaskBackend:
    """Runs tasks on the caller's `client`, or else on the cluster that `options` describe.

    `dashboard_url` is set if `options` ask for the dashboard of a local cluster.
    """

    is_distributed = True

    def __init__(self, options: ClusterOptions, *, client: Any = None) -> None:
        isolate_tls_errors()
        warnings.filterwarnings("ignore", "Sending large graph")  # samples have no other route
        may_queue = client or options.class_
        self._timeout = options.timeout or (_QUEUE_TIMEOUT if may_queue else _CONNECT_TIMEOUT)
        self.is_local = not (client or options.scheduler or options.class_)
        self.dashboard_url: str | None = None
        self._job_replacer: JobReplacer | None = None
        self._checked_workers: set[str] = set()
        self._pending: set[Future[Any]] = set()
        self._no_workers_since: float | None = None
        with ExitStack() as stack:
            self.client = client or self._create_client(options, stack)
            if not self.is_local:
                self._check_scheduler()
            self._resources = stack.pop_all()
        logger.info("Connected to the Dask scheduler at %s", self.client.scheduler.address)

    def get_worker_threads(self) -> dict[str, int]:
        """Return each worker's thread count. Raise `ClusterError` if they cannot run the job.

        Having no workers is an error only once tasks have waited for the timeout, since an
        adaptive cluster starts workers only for tasks.
        """
        worker_threads = dict(self._call_client(self.client.nthreads))
        if self._job_replacer:
            self._job_replacer.replace_ended_jobs()
        if new_workers := worker_threads.keys() - self._checked_workers:
            self._check_workers(list(new_workers))
        if worker_threads or not self._pending:
            self._no_workers_since = None
        elif self._no_workers_since is None:
            self._no_workers_since = time.monotonic()
        elif time.monotonic() - self._no_workers_since > self._timeout:
            raise ClusterError(
                f"the cluster at {self.client.scheduler.address} has had no workers for "
                f"{self._timeout:g} s; start some and run again, or raise cluster.timeout"
            )
        return worker_threads

    def bind_stage(
        self, stage: str, function: Callable[[Any], Any], *, io_bound: bool
    ) -> Callable[..., list[Future[Any]]]:
        """Return what submits calls of `function`, as tasks that are named after `stage`.

        A large `function` becomes a future, which Dask copies to each worker once. It is the result
        of a task and is not scattered, so it needs no worker yet and outlives them all.
        """
        task_name = "-".join(re.findall(r"\w+", stage.lower()))
        group, task_numbers = f"{task_name}-{os.urandom(16).hex()}", count()
        # As bytes, functions and arguments are neither traversed nor unpickled by the scheduler.
        shared_function = pickle.dumps(function)
        if len(shared_function) > _MAX_INLINE_BYTES:
            with self._translate_errors():
                key = f"share-{group}"
                shared_function = self.client.submit(pickle.loads, shared_function, key=key)

        def submit_tasks(arguments: Sequence[Any], worker: str | None = None) -> list[Future[Any]]:
            with self._translate_errors():
                futures = self.client.map(
                    run_task,
                    [__version__] * len(arguments),
                    [shared_function] * len(arguments),
                    [pickle.dumps(argument) for argument in arguments],
                    key=[(group, next(task_numbers)) for _ in arguments],
                    pure=False,
                    workers=worker,
                    allow_other_workers=worker is not None,
                )
                return [self._gather_when_done(future) for future in futures]

        return submit_tasks

    def close(self) -> None:
        """Close the client and the cluster, unless they are the caller's."""
        self._resources.close()

    def _create_client(self, options: ClusterOptions, stack: ExitStack) -> Any:
        if options.scheduler:
            client = connect_to_scheduler(options.scheduler, options.tls, self._timeout)
        elif options.class_:
            cluster = start_cluster_class(options, stack)
            client, self._job_replacer = Client(cluster, set_as_default=False), JobReplacer(cluster)
        else:
            cluster = start_local_cluster(options, stack)
            client = Client(cluster, set_as_default=False, direct_to_workers=True)
            self.dashboard_url = None if options.dashboard is None else cluster.dashboard_link
        stack.callback(_close_client, client)
        return client

    def _gather_when_done(self, dask_future: Any) -> Future[Any]:
        """Return a standard future of the result. Cancelling it releases the task.

        The coroutine itself is never cancelled: the client shares one request among all the
        results that it is gathering, and that would cancel the others too.
        """
        future = Future[Any]()
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        future.add_done_callback(lambda _: dask_future.release())
        self.client.loop.add_callback(_copy_outcome, dask_future, future)
        return future

    def _check_scheduler(self) -> None:
        try:
            version = self._call_client(self.client.run_on_scheduler, *_VERSION_QUERY)
        except (ImportError, AttributeError) as error:
            version = error
        _check_versions({"the scheduler": version})
        self._call_client(self.client.run_on_scheduler, isolate_tls_errors)

    def _check_workers(self, workers: list[str]) -> None:
        logger.info("%d new workers have joined", len(workers))
        options = {"workers": workers, "on_error": "return"}
        if not self.is_local:
            versions = self._call_client(self.client.run, *_VERSION_QUERY, **options)
            for worker in [name for name in versions if isinstance(versions[name], OSError)]:
                logger.info("The worker %s has left again: %s", worker, versions.pop(worker))
            _check_versions(versions)
        self._call_client(self.client.run, isolate_tls_errors, **options)
        self._checked_workers.update(workers)

    def _call_client(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `method` of the client with a timeout, or it would hang on a frozen cluster."""

        async def call_method() -> Any:
            return await method(*args, **kwargs)

        with self._translate_errors():
            timeout = max(self._timeout, _MIN_REQUEST_TIMEOUT)
            return self.client.sync(call_method, callback_timeout=timeout)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        if self.client.status != "running":
            raise ClusterError(_SCHEDULER_LOST)
        try:
            yield
        except (OSError, RuntimeError, ClosedClientError) as error:
            logger.info("A request to the scheduler failed: %r", error)
            raise ClusterError(_SCHEDULER_LOST) from None


def run_task(client_version: str, function: bytes | Callable[[Any], Any], argument: bytes) -> Any:
    """Call `function` on the pickled `argument`. This runs on a worker, which may be a new one."""
    if client_version != __version__:
        raise ClusterError(
            f"a worker runs leansvm {__version__}, not {client_version}; install it there"
        )
    loaded_function = pickle.loads(function) if isinstance(function, bytes) else function
    return loaded_function(pickle.loads(argument))


async def _copy_outcome(dask_future: Any, future: Future[Any]) -> None:
    """Give `future` the result or the error of `dask_future`, unless it is cancelled first."""
    try:
        set_outcome = partial(future.set_result, await _await_result(dask_future))
    except Exception as error:
        set_outcome = partial(future.set_exception, error)
    if future.set_running_or_notify_cancel():
        set_outcome()


async def _await_result(dask_future: Any) -> Any:
    try:
        return await dask_future
    except KilledWorker as error:
        logger.info("Dask gave up on a task: %s", error)
        raise LeanSVMError("workers keep dying on one task; they may need more memory") from None
    except (ImportError, AttributeError) as error:
        raise ClusterError(
            f"a worker cannot load its task ({error}). Install leansvm {__version__} there"
        ) from None
    except (CancelledError, OSError, ClosedClientError) as error:
        logger.debug("A task was cancelled, or its result lost: %r", error)
        raise ClusterError(_SCHEDULER_LOST) from None


def _check_versions(versions: dict[str, Any]) -> None:
    """Raise unless each of `versions`, a version or an import's error, is the client's."""
    mismatches = [
        f"{name} cannot import leansvm ({version})"
        if isinstance(version, Exception)
        else f"{name} runs leansvm {version}"
        for name, version in versions.items()
        if version != __version__
    ]
    if mismatches:
        details = "; ".join(mismatches[:_MAX_NAMED_WORKERS])
        raise ClusterError(f"{details}. Install leansvm {__version__} there")


def _close_client(client: Any) -> None:
    try:
        client.close(timeout=_CLOSE_TIMEOUT)
    except TimeoutError:
        logger.debug("The scheduler did not acknowledge the client's closing")
