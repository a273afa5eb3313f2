"""The executor, which maps a function over items on local threads or on a Dask cluster."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol, Self

from leansvm.concurrency import call_with_retries, get_cpu_count
from leansvm.config.options import ClusterOptions
from leansvm.errors import ClusterError, InputError, LeanSVMError
lazy from leansvm.execution.dask_backend import DaskBackend

logger = logging.getLogger(__name__)

_IO_CONCURRENCY = 4  # items in progress for each thread while reads wait on a network
_TASKS_PER_THREAD = 3  # one running, one queued on the worker, and one in transit
_SPARE_TASK_COUNT = 32  # queued at the scheduler, where an adaptive cluster sees the backlog
_THREADS_PER_SUBMITTED_TASK = 8  # a submission costs the scheduler the same for many tasks
_WORKER_REFRESH_INTERVAL = 2.0  # seconds; each refresh is a request to the scheduler
_POLL_INTERVAL = 0.2  # seconds until a stream notices that the executor was stopped
_MAX_PROBED_WORKERS = 16  # enough to find a cluster without the inputs

_TASK_OVERHEAD = 0.003  # seconds that the client, and the scheduler, spend on each task
_OVERHEAD_HEADROOM = 4  # tasks last this many times longer than those two need to keep up
_MIN_TASK_SECONDS = 2.0  # an adaptive cluster grows only while 5 s of work wait for each thread
_TAIL_DIVISOR = 3  # of a thread's fraction of the remaining items, so that tasks end together

type ProgressCallback = Callable[[str, int, int | None], None]
"""Called with a stage's name, its completed item count, and its total if that is known."""


class Submitter(Protocol):
    def __call__(self, arguments: Sequence[Any], worker: str | None = None) -> list[Future[Any]]:
        """Start one task for each of `arguments`, preferably on `worker`."""


class Backend(Protocol):
    """Where tasks run."""

    is_distributed: bool
    """Whether tasks go through a scheduler to other processes."""

    is_local: bool
    """Whether the workers were started here, and so see the client's files."""

    def get_worker_threads(self) -> dict[str, int]:
        """Return each worker's thread count. Raise `ClusterError` if they cannot run the job."""

    def bind_stage(
        self, stage: str, function: Callable[[Any], Any], *, io_bound: bool
    ) -> Submitter:
        """Return what submits calls of `function`, as tasks that are named after `stage`."""

    def close(self) -> None:
        """Release the workers, without waiting for running tasks."""


class Batch(NamedTuple):
    """The `items` of one task, of which `concurrency` may be in progress at once."""

    items: list[Any]
    concurrency: int = 1


@dataclass(frozen=True)
class BatchResult:
    """A task's `results`, in the order of its items, and the `seconds` that they took."""

    results: list[Any]
    seconds: float


@dataclass
class BatchSizer:
    """Sizes the tasks of a stage of `item_count` items from the timings of its finished tasks."""

    item_count: int
    submitted_count: int = 0
    completed_count: int = 0
    completed_seconds: float = 0.0

    def get_batch_size(self, thread_count: int) -> int:
        """Return the next task's item count, for a cluster of `thread_count` threads.

        It grows as more items have been timed, and shrinks again towards the end of the stage.
        """
        if not self.completed_seconds:
            return 1
        item_seconds = self.completed_seconds / self.completed_count
        break_even_size = _TASK_OVERHEAD * thread_count / item_seconds
        steady_size = max(_OVERHEAD_HEADROOM * break_even_size, _MIN_TASK_SECONDS / item_seconds)
        tail_size = (self.item_count - self.submitted_count) / (_TAIL_DIVISOR * thread_count)
        min_size = min(break_even_size, self.item_count // thread_count)
        return max(1, ceil(min(max(tail_size, min_size), steady_size, self.completed_count)))


class ThreadBackend:
    """Runs tasks on `thread_count` threads of this process, without pickling or importing Dask."""

    is_distributed = False
    is_local = True

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._cpu_pool = ThreadPoolExecutor(thread_count, "leansvm")
        self._io_pool = ThreadPoolExecutor(thread_count * _IO_CONCURRENCY, "leansvm-io")

    def get_worker_threads(self) -> dict[str, int]:
        return {"threads": self._thread_count}

    def bind_stage(
        self, stage: str, function: Callable[[Any], Any], *, io_bound: bool
    ) -> Submitter:
        pool = self._io_pool if io_bound else self._cpu_pool
        return lambda arguments, worker=None: [pool.submit(function, item) for item in arguments]

    def close(self) -> None:
        for pool in (self._cpu_pool, self._io_pool):
            pool.shutdown(wait=False, cancel_futures=True)


def ignore_progress(stage: str, completed_count: int, total: int | None) -> None:
    """A `ProgressCallback` that reports nothing."""


class Executor:
    """Runs tasks where `options` say, and starts the workers only for the first task.

    Without `options`, it uses the current Dask client if there is one, and else local threads. A
    `backend` overrides both. `notify` is called with any message for the user. Several threads may
    use one executor at once, and share its bound on unfinished tasks.
    """

    def __init__(
        self,
        options: ClusterOptions | None,
        progress: ProgressCallback = ignore_progress,
        *,
        notify: Callable[[str], None] = logger.info,
        backend: Backend | None = None,
    ) -> None:
        self._options, self._backend = options, backend
        self._progress, self._notify = progress, notify
        self._unfinished: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._worker_threads: dict[str, int] = {}
        self._thread_count = 1
        self._next_refresh_time = 0.0
        self._failure: LeanSVMError | None = None
        self._has_probed_workers = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        if self._backend:
            self._backend.close()

    @property
    def is_distributed(self) -> bool:
        """Whether tasks go through a Dask scheduler, and not to threads of this process."""
        return self._get_backend().is_distributed

    def get_thread_count(self) -> int:
        """Return the number of worker threads, or 1 while there are none yet."""
        self._get_backend()
        return self._thread_count

    def stop(self) -> None:
        """Make every stream raise `ClusterError` at its next step."""
        self._failure = ClusterError("the run was stopped")

    def map[Item, Result](
        self,
        stage: str,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        io_bound: bool = False,
        batched: bool = False,
    ) -> list[Result]:
        """Return the results in the order of `items`. The parameters are those of `stream`."""
        results = dict(self.stream(stage, function, items, io_bound=io_bound, batched=batched))
        return [results[index] for index in range(len(results))]

    def stream[Item, Result](
        self,
        stage: str,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        total: int | None = None,
        *,
        io_bound: bool = False,
        batched: bool = False,
        show_progress: bool = True,
    ) -> Generator[tuple[int, Result]]:
        """Yield each item's index and result as it completes. Closing it cancels the rest.

        Parameters
        ----------
        stage : names the tasks, in the progress display and on Dask's dashboard.
        function : must not change its own state, since threads share it. Bind large data to it:
            it reaches each worker once, whereas each of `items` is sent separately.
        items : consumed only as workers become free. `total` is their count, if they have no `len`.
        io_bound : whether calls wait on a network, so that several should share a core.
        batched : whether results are small, so that one Dask task may take many items.
        show_progress : whether to report the stage to the progress callback.
        """
        total = len(items) if isinstance(items, Sized) else total
        if total == 0:
            return
        report_progress = self._progress if show_progress else ignore_progress
        report_progress(stage, 0, total)
        logger.debug("%s: starting on %s items", stage, total or "its")
        submit = self._get_backend().bind_stage(
            stage, partial(run_batch, function), io_bound=io_bound
        )
        remaining_items, sizer = iter(items), BatchSizer(total or 0)
        with _PendingTasks(self._get_backend, self._unfinished) as pending:
            while True:
                free_count = self._count_free_slots(len(pending), io_bound, batched)
                batches = self._draw_batches(remaining_items, sizer, io_bound, batched)
                if batch_by_start := dict(islice(batches, free_count)):
                    pending.add(submit(list(batch_by_start.values())), batch_by_start)
                if not pending:
                    return
                for start, outcome in pending.wait_for_outcomes():
                    if isinstance(outcome, LeanSVMError):
                        raise outcome
                    sizer.completed_seconds += outcome.seconds
                    sizer.completed_count += len(outcome.results)
                    report_progress(stage, sizer.completed_count, total)
                    yield from enumerate(outcome.results, start)

    def check_access[Item](self, probe: Callable[[Item], object], inputs: Item) -> None:
        """Raise `InputError` unless `probe(inputs)` succeeds on workers that are not local.

        The first call asks several workers, and later calls one.
        """
        backend = self._get_backend()
        if backend.is_local:
            return
        step = 1 + len(self._worker_threads) // _MAX_PROBED_WORKERS
        workers = [] if self._has_probed_workers else list(self._worker_threads)[::step]
        self._has_probed_workers = True
        submit = backend.bind_stage("Checking access", partial(run_batch, probe), io_bound=False)
        with _PendingTasks(self._get_backend, self._unfinished) as pending:
            for index in range(max(len(workers), 1)):
                pending.add(submit([Batch([inputs])], workers[index] if workers else None), [index])
            while pending:
                for index, outcome in pending.wait_for_outcomes():
                    if isinstance(outcome, LeanSVMError):
                        worker = f"the worker {workers[index]}" if workers else "a worker"
                        raise InputError(
                            f"{worker} cannot open an input: {outcome}. Workers need the inputs "
                            "at the same path, or as a URL"
                        )

    def _count_free_slots(self, pending_count: int, io_bound: bool, batched: bool) -> int:
        """Return how many tasks a stream that has `pending_count` should submit now.

        Only the unfinished tasks of other streams count, and a stream may always have one task,
        so that no stream can block another.
        """
        thread_count = self.get_thread_count()
        free_count = _TASKS_PER_THREAD * thread_count - max(pending_count, len(self._unfinished))
        if not self.is_distributed:
            free_count += io_bound * _IO_CONCURRENCY * thread_count
        else:
            free_count += batched * _SPARE_TASK_COUNT
            if free_count <= thread_count // _THREADS_PER_SUBMITTED_TASK:
                free_count = 0
        return max(free_count, 0 if pending_count else 1)

    def _draw_batches(
        self, items: Iterable[Any], sizer: BatchSizer, io_bound: bool, batched: bool
    ) -> Generator[tuple[int, Batch]]:
        """Yield the next tasks from the iterator `items`, each with its first item's index."""
        is_distributed, thread_count = self.is_distributed, self.get_thread_count()
        concurrency = 1  # a thread's task costs next to nothing, so it always takes one item
        if is_distributed and io_bound:
            concurrency = max(1, min(_IO_CONCURRENCY, sizer.item_count // thread_count))
        while True:
            is_sized = is_distributed and batched and sizer.item_count > 0
            size = max(concurrency, sizer.get_batch_size(thread_count) if is_sized else 1)
            if not (batch_items := list(islice(items, size))):
                return
            start = sizer.submitted_count
            sizer.submitted_count += len(batch_items)
            yield start, Batch(batch_items, concurrency)

    def _get_backend(self) -> Backend:
        """Return the backend, which is started on first use and checked at intervals."""
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                self._backend = self._backend or _start_backend(self._options, self._notify)
                if time.monotonic() > self._next_refresh_time:
                    self._worker_threads = self._backend.get_worker_threads()
                    self._thread_count = max(1, sum(self._worker_threads.values()))
                    self._next_refresh_time = time.monotonic() + _WORKER_REFRESH_INTERVAL
            except LeanSVMError as error:
                self._failure = error
                raise
            return self._backend


def run_batch(function: Callable[[Any], Any], batch: Batch) -> BatchResult | LeanSVMError:
    """Call `function` on each item of `batch`, retrying failed reads. This is a worker's task.

    An error is returned, not raised: Dask would log it with the task's arguments, URLs included.
    """

    def call(item: Any) -> Any:
        return call_with_retries(function, item)

    start_time = time.perf_counter()
    try:
        if batch.concurrency == 1:
            results = [call(item) for item in batch.items]
        else:
            with ThreadPoolExecutor(batch.concurrency) as pool:
                results = list(pool.map(call, batch.items))
    except LeanSVMError as error:
        return error.with_traceback(None)
    except Exception:
        return LeanSVMError(f"a task failed on a worker:\n{traceback.format_exc()}")
    return BatchResult(results, time.perf_counter() - start_time)


class _PendingTasks:
    """One stream's pending tasks, each with an index. Leaving the context cancels them.

    `unfinished` is shared by all streams, and holds each task until it completes.
    """

    def __init__(self, check_health: Callable[[], object], unfinished: set[Future[Any]]) -> None:
        self._check_health, self._unfinished = check_health, unfinished
        self._indices: dict[Future[Any], int] = {}
        self._completed: SimpleQueue[Future[Any]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *exc_info: object) -> None:
        """Wait for running threads, which cannot be cancelled and may still write checkpoints."""
        running = [future for future in self._indices if not future.cancel()]
        if exception_type is not KeyboardInterrupt:
            wait(running)

    def __len__(self) -> int:
        return len(self._indices)

    def add(self, futures: Iterable[Future[Any]], indices: Iterable[int]) -> None:
        for future, index in zip(futures, indices, strict=True):
            self._indices[future] = index
            self._unfinished.add(future)
            future.add_done_callback(self._unfinished.discard)
            future.add_done_callback(self._completed.put)

    def wait_for_outcomes(self) -> Generator[tuple[int, BatchResult | LeanSVMError]]:
        """Yield the index and outcome of each completed task, after at most one poll interval."""
        self._check_health()
        try:
            futures = [self._completed.get(timeout=_POLL_INTERVAL)]
        except Empty:
            return
        futures += [self._completed.get() for _ in range(self._completed.qsize())]
        for future in futures:
            yield self._indices.pop(future), future.result()


def _start_backend(options: ClusterOptions | None, notify: Callable[[str], None]) -> Backend:
    client = _find_current_client() if options is None else None
    options = options or ClusterOptions()
    if not (client or options.scheduler or options.class_ or options.workers):
        return ThreadBackend(options.threads or get_cpu_count())
    backend = DaskBackend(options, client=client)
    if backend.dashboard_url:
        notify(f"Dask's dashboard is at {backend.dashboard_url}")
    return backend


def _find_current_client() -> Any:
    """Return Dask's current client, or None, without importing Dask."""
    try:
        return sys.modules["distributed"].Client.current()
    except KeyError, ValueError:
        return None
