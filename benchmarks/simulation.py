"""Large clusters on a small machine: the client's real code, with workers that only take time.

A `CostModel` answers each task as a worker would, with references of the right count and size,
and says how long the work would have taken. `SimulatedBackend` adds that to a virtual clock, and
`install_sleeping_tasks` makes a real Dask worker sleep for it.
"""

import asyncio
import heapq
import pickle
import time
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from unittest.mock import patch

from rasterio.windows import Window

from leansvm.execution import dask_backend, executor
from leansvm.execution.executor import BatchResult
from leansvm.execution.stages import call_under_lock, compute_checkpoint
from leansvm.jobs.classify import Chunks, Classified
from leansvm.jobs.run import classify_whole_input
from leansvm.maps.predict import PredictionTask
from leansvm.model.predictor import Counts
from leansvm.output.checkpoints import Checkpoint, get_content_size
from leansvm.output.writers import Slice

_sleep_durations = []


@dataclass(frozen=True)
class CostModel:
    """The measured seconds of each unit of work, and the mean size of a tile in bytes."""

    scene_seconds: float
    pixel_seconds: float
    overview_tile_seconds: float
    written_byte_seconds: float
    tile_bytes: int

    def simulate_batch(self, batch_function, batch):
        """Return the `BatchResult` that `batch_function(batch)` would, without doing the work."""
        (function,) = batch_function.args
        if getattr(function, "func", None) is call_under_lock:
            _, function = function.args
        outcomes = [self._simulate_call(function, item) for item in batch.items]
        return BatchResult([result for result, _ in outcomes], sum(cost for _, cost in outcomes))

    def _simulate_call(self, function, item):
        """Return the result of `function(item)`, and its seconds."""
        if getattr(function, "func", None) is classify_whole_input:
            outputs = [str(item.output.location)]
            result = Classified(item.name, outputs, Chunks(1, 1), "pixels", 1, 0, 0, 0)
            return result, self.scene_seconds
        if getattr(function, "func", None) is compute_checkpoint:
            return self._simulate_chunk(*function.args, *item)
        if isinstance(item, partial) and isinstance(file_slice := item.args[0], Slice):
            return 0, self.written_byte_seconds * get_content_size(file_slice.content)
        return "", 0.0  # a probe, or a file's signature

    def _simulate_chunk(self, function, store, name, window, dependencies):
        if isinstance(function, PredictionTask):
            target, source_level = function.targets["class"], 0
            seconds = self.pixel_seconds * window.width * window.height
        else:
            target, source_level = function.target, function.target.levels.start - 1
            seconds = self.overview_tile_seconds * len(dependencies)
        keys = []
        for level in target.levels:
            scaled = (-(-length >> level - source_level) for length in window.flatten())
            keys += target.pyramid.list_keys(level, Window(*scaled))
        address, size = f"{store.directory.address}/{name}", self.tile_bytes
        ranges = {
            key: (address, index * size, (index + 1) * size) for index, key in enumerate(keys)
        }
        return Checkpoint(ranges, Counts(total=window.width * window.height)), seconds


def install_sleeping_tasks(cost_model):
    """Make this worker's tasks only sleep as long as `cost_model` says, without using threads."""

    async def sleep_for_task(client_version, function, argument):
        start_time = time.perf_counter()
        loaded_function = pickle.loads(function) if isinstance(function, bytes) else function
        result = cost_model.simulate_batch(loaded_function, pickle.loads(argument))
        await asyncio.sleep(start_time + result.seconds - time.perf_counter())
        _sleep_durations.append(result.seconds)
        return result

    dask_backend.run_task = sleep_for_task
    _sleep_durations.clear()


def get_slept_seconds():
    return sum(_sleep_durations)


class SimulatedBackend:
    """An executor's backend of `thread_count` simulated threads, on a virtual clock.

    The client's processor time moves the clock as it passes. Dask's measured costs are added for
    each task: `client_seconds` to the clock, and `scheduler_seconds` to the task's start, since
    the scheduler takes tasks one at a time.
    """

    is_distributed = True
    is_local = False

    def __init__(self, thread_count, cost_model, client_seconds, scheduler_seconds):
        self._cost_model = cost_model
        self._client_seconds, self._scheduler_seconds = client_seconds, scheduler_seconds
        self._thread_free_times, self._scheduler_free_time = [0.0] * thread_count, 0.0
        self._running_tasks = []
        self._clock_offset = -time.process_time()
        self.busy_seconds, self.task_count = 0.0, 0

    @property
    def now(self):
        return time.process_time() + self._clock_offset

    def get_worker_threads(self):
        return {"simulated": len(self._thread_free_times)}

    def bind_stage(self, stage, function, *, io_bound):
        pickle.dumps(function)  # for its cost
        return lambda batches, worker=None: [self._submit(function, batch) for batch in batches]

    def close(self):
        """There is nothing to stop."""

    @contextmanager
    def skip_waits(self):
        """Make the clock jump to the next task's end wherever an executor would wait for it."""
        finish_next_task = self._finish_next_task

        class CompletionQueue(SimpleQueue):
            def get(self, timeout=None):
                if self.empty():
                    finish_next_task()
                return super().get()

        with patch.object(executor, "SimpleQueue", CompletionQueue):
            yield

    def _submit(self, function, batch):
        pickle.dumps(batch)  # for its cost
        submit_time = self.now + self._client_seconds
        result, future = self._cost_model.simulate_batch(function, batch), Future()
        self._scheduler_free_time = max(self._scheduler_free_time, submit_time)
        self._scheduler_free_time += self._scheduler_seconds
        end_time = max(self._scheduler_free_time, self._thread_free_times[0]) + result.seconds
        heapq.heapreplace(self._thread_free_times, end_time)
        task = end_time, self.task_count, future, pickle.dumps(result)
        heapq.heappush(self._running_tasks, task)
        self.busy_seconds += result.seconds
        self.task_count += 1
        self._clock_offset += submit_time - self.now  # the worker's part took the client no time
        while self._running_tasks and self._running_tasks[0][0] <= submit_time:
            self._finish_next_task()
        return future

    def _finish_next_task(self):
        end_time, _, future, pickled_result = heapq.heappop(self._running_tasks)
        self._clock_offset += max(0.0, end_time - self.now)
        future.set_result(pickle.loads(pickled_result))
