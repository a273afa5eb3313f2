"""Connecting to a Dask cluster, or starting one and keeping it at its size."""

import asyncio
import logging
import os
import pkgutil
import signal
import ssl
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
from distributed import Client, LocalCluster, Security, SpecCluster
from tornado.iostream import SSLIOStream

from leansvm.config.options import ClusterOptions, TlsOptions
from leansvm.errors import ClusterError, InputError

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_LOCAL_CLUSTER_CONFIG = {
    "distributed.worker.http.routes": [],
    "distributed.nanny.pre-spawn-environ": {},  # its malloc setting makes every block fault anew
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.disk": False,
    # The tasks of a small stage all start on the worker that holds their shared data.
    "distributed.scheduler.work-stealing-interval": "50ms",
}
_LOG_PRELOAD = "leansvm.cli.progress"  # its `dask_setup` shows a worker's log
_WORKER_CLOSE_TIMEOUT = 0.5  # seconds; a local worker that is still in a task is then killed

_dask_config_lock = threading.Lock()  # Dask's configuration is global


@cache
def isolate_tls_errors() -> None:
    """Keep one broken TLS connection from closing all the others of this process.

    A write to a closed peer leaves an entry in OpenSSL's error queue, which belongs to the thread
    and which Python's `ssl` module does not clear. Each later read in that thread that would block
    then raises the stale error, and Dask serves all its connections from one thread. A stream
    closes right after any error, so the queue is cleared there.
    """
    close_socket = SSLIOStream.close_fd
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_fd(self: SSLIOStream) -> None:
        close_socket(self)
        with suppress(ssl.SSLError):  # `ssl` exposes ERR_clear_error only through a failing call
            context.set_ciphers("no-such-cipher")

    SSLIOStream.close_fd = close_fd  # type: ignore[assignment, method-assign]


def connect_to_scheduler(address: str, tls: TlsOptions | None, timeout: float) -> Any:
    """Return a client of the scheduler at `address`, which must answer within `timeout` seconds."""
    security = None
    if tls:
        for file in (tls.ca_file, tls.cert, tls.key):
            if file and not Path(file).is_file():
                raise InputError(f"the TLS file {file} does not exist")
        files = {"tls_ca_file": tls.ca_file, "tls_client_cert": tls.cert, "tls_client_key": tls.key}
        security = Security(require_encryption=True, **files)
    try:
        return Client(address, security=security, timeout=timeout, set_as_default=False)
    except (ValueError, TypeError, ssl.SSLError) as error:
        raise InputError(
            f"cannot use the scheduler {address}; check it and cluster.tls ({error})"
        ) from None
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:  # Dask wraps the socket's error twice
            cause = cause.__cause__
        reason = str(cause) or error
        raise ClusterError(f"cannot reach the scheduler at {address}: {reason}") from None


def start_local_cluster(options: ClusterOptions, stack: ExitStack) -> Any:
    """Start `options.workers` local processes, which `stack` closes.

    No other user of the machine can submit work: they listen on loopback, behind temporary
    certificates. Dask's HTTP servers cannot be turned off, so they are on loopback too, and have
    no routes unless `options.dashboard` is set.
    """
    directory = TemporaryDirectory(prefix="leansvm-", ignore_cleanup_errors=True)
    config = _LOCAL_CLUSTER_CONFIG | {"temporary-directory": stack.enter_context(directory)}
    http_address = f"{_LOOPBACK}:{options.dashboard or 0}"
    if options.dashboard is None:
        config["distributed.scheduler.http.routes"] = []
    elif not find_spec("bokeh"):
        raise InputError(
            "cluster.dashboard needs Bokeh; install leansvm with the extra [dashboard]"
        )
    if sys.platform != "win32":
        sys.warnoptions.append("ignore:resource_tracker")  # it reports its cleanup after Ctrl-C
        resource_tracker.ensure_running()  # starting it later would unblock SIGINT
    warnings.filterwarnings("ignore", r"Port \d+ is already in use")  # the actual one is announced
    logger.info("Starting %d local worker processes", options.workers)
    with _dask_config_lock, _block_sigint(), dask.config.set(config):
        cluster = LocalCluster(
            n_workers=options.workers,
            threads_per_worker=options.threads or 1,
            protocol="tls",
            host=_LOOPBACK,
            security=True,
            dashboard_address=None if options.dashboard is None else http_address,
            scheduler_kwargs={"dashboard_address": http_address},
            memory_limit=0,  # tasks are bounded, and nothing may spill samples to disk
            silence_logs=logging.CRITICAL,
            preload=[_LOG_PRELOAD] if os.environ.get("LEANSVM_LOG_LEVEL") else [],
        )
        stack.enter_context(cluster)
        stack.callback(cluster.sync, _terminate_workers, cluster)
    return cluster


def start_cluster_class(options: ClusterOptions, stack: ExitStack) -> Any:
    """Start a cluster of `options.class_`, of a fixed or an adaptive size, which `stack` closes."""
    assert options.class_ is not None
    logger.info("Starting a cluster of the class %s", options.class_)
    try:
        cluster = pkgutil.resolve_name(options.class_)(**options.options)
    except Exception as error:  # the class is the user's, and may raise anything
        raise InputError(f"cannot start cluster.class {options.class_}: {error}") from None
    stack.callback(_close_cluster, cluster)
    with _translate_start_errors(options.class_):
        if options.workers:
            cluster.scale(options.workers)
        if isinstance(cluster, SpecCluster):  # or a refusal to queue its jobs is only logged
            cluster.sync(_wait_for_job_submission, cluster)
        if options.max_workers:
            cluster.adapt(minimum=options.workers or 0, maximum=options.max_workers)
    return cluster


class JobReplacer:
    """Queues a new batch job in `cluster` for each that has ended, as jobs do at their walltime."""

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._started_jobs: set[Any] = set()
        self._absent_jobs: set[Any] = set()

    def replace_ended_jobs(self) -> None:
        """Replace the jobs that are absent twice in a row: once, they may be restarting."""
        if isinstance(self._cluster, SpecCluster):  # other classes replace their own workers
            with _translate_start_errors(type(self._cluster).__name__):
                self._cluster.sync(self._replace_jobs)

    async def _replace_jobs(self) -> None:
        cluster = self._cluster
        worker_names = {str(info["name"]) for info in cluster.scheduler_info["workers"].values()}
        self._started_jobs.intersection_update(cluster.worker_spec)  # adapting reuses names
        absent_jobs = set()
        for job, spec in cluster.worker_spec.items():
            if any(f"{job}{suffix}" in worker_names for suffix in spec.get("group", [""])):
                self._started_jobs.add(job)
            elif job in self._started_jobs:
                absent_jobs.add(job)
        ended_jobs, self._absent_jobs = absent_jobs & self._absent_jobs, absent_jobs
        for job in ended_jobs:
            logger.info("Replacing the batch job %s, which has ended", job)
            cluster.worker_spec.update(cluster.new_worker_spec())
            del cluster.worker_spec[job]
        if ended_jobs:
            self._started_jobs -= ended_jobs
            await _wait_for_job_submission(cluster)


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Defer Ctrl-C. Workers that start meanwhile never see it, and are closed in order."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


async def _terminate_workers(cluster: Any) -> None:
    """Close the workers at once. By default they would wait up to 30 s for cancelled tasks."""
    closings = (nanny.close(timeout=_WORKER_CLOSE_TIMEOUT) for nanny in cluster.workers.values())
    for outcome in await asyncio.gather(*closings, return_exceptions=True):
        if isinstance(outcome, Exception):
            logger.debug("A local worker did not close in order: %r", outcome)


@contextmanager
def _translate_start_errors(class_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ClusterError(f"{class_name} cannot start its workers: {error}") from None


async def _wait_for_job_submission(cluster: Any) -> None:
    await cluster
    await asyncio.gather(*cluster.workers.values())


def _close_cluster(cluster: Any) -> None:
    try:
        cluster.close()
    except AssertionError as error:  # Dask's, about workers that never started
        logger.debug("The cluster did not close in order: %r", error)
