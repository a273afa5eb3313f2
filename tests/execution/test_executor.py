"""The executor, on threads and on a Dask cluster inside this process."""

import threading
from functools import partial

import numpy as np
import pytest
from distributed import Client, LocalCluster, SchedulerPlugin
from hypothesis import given
from hypothesis import strategies as st

from leansvm import InputError, LeanSVMError
from leansvm.config.options import ClusterOptions
from leansvm.execution.executor import BatchSizer, Executor
from tests.processes import IN_PROCESS_CLUSTER, wait_until

BARRIER = threading.Barrier(8, timeout=60)


def wait_at_barrier(item):
    return BARRIER.wait()


class TaskRecorder(SchedulerPlugin):
    def __init__(self):
        self.prefixes = []

    def transition(self, key, start, finish, *args, **kwargs):
        if (start, finish) == ("processing", "memory"):
            self.prefixes.append(self.scheduler.tasks[key].prefix.name)


@pytest.fixture
def task_prefixes(cluster, client):
    """The name, as the dashboard shows it, of each task that has finished."""
    recorder = TaskRecorder()
    recorder.scheduler = cluster.scheduler
    cluster.scheduler.add_plugin(recorder, name="recorder")
    yield recorder.prefixes
    cluster.scheduler.remove_plugin("recorder")


def test_pending_tasks_are_bounded_and_abandoned_stream_blocks_no_other():
    drawn_items = []
    items = (drawn_items.append(item) or item for item in range(100))
    with Executor(ClusterOptions(threads=2)) as executor:
        abandoned = executor.stream("Abandoned", abs, range(100))
        next(abandoned)
        results = executor.stream("Counting", abs, items)
        pending_counts = [len(drawn_items) - index for index, _ in enumerate(results)]
    assert len(pending_counts) == 100 and max(pending_counts) == 6


def test_streams_share_one_bound_but_each_may_have_one_task():
    release, drawn_items = threading.Event(), []
    items = (drawn_items.append(item) or item for item in range(20))
    with Executor(ClusterOptions(threads=2)) as executor:
        blocked = executor.stream(
            "Waiting", lambda item: item and release.wait(60), range(20), io_bound=True
        )
        next(blocked)
        results = executor.stream("Counting", abs, items)
        pending_counts = [len(drawn_items) - index for index, _ in enumerate(results)]
        release.set()
    assert pending_counts == [1] * 20


def test_threads_call_function_without_pickling():
    lock = threading.Lock()
    with Executor(ClusterOptions(threads=2)) as executor:
        assert executor.map("Identity", lambda item: item, [lock]) == [lock]


@pytest.mark.parametrize("options", [ClusterOptions(threads=2), None], ids=["threads", "dask"])
def test_two_threads_overlap_eight_io_bound_items(client, options):
    with Executor(options) as executor:
        actual = executor.map("Waiting", wait_at_barrier, range(8), io_bound=True)
    assert sorted(actual) == list(range(8))


def raise_error(error):
    raise error


@pytest.mark.parametrize("options", [ClusterOptions(threads=2), None], ids=["threads", "dask"])
def test_task_errors_reach_caller_without_credentials(client, options):
    with Executor(options) as executor:
        with pytest.raises(InputError, match="bad input"):
            executor.map("Failing", raise_error, [InputError("bad input")])
        with pytest.raises(LeanSVMError, match=r"KeyError: 'http://host/a\.tif'"):
            executor.map("Failing", raise_error, [KeyError("http://user:secret@host/a.tif")])


def test_short_items_are_batched_into_tasks_named_after_stage(task_prefixes):
    with Executor(None) as executor:
        actual = executor.map("Building overviews", abs, range(-2_000, 0), batched=True)
    assert actual == list(range(2_000, 0, -1))
    assert set(task_prefixes) == {"building-overviews"} and len(task_prefixes) < 200


@given(st.integers(1, 10**6), st.integers(1, 2_000), st.floats(1e-6, 100), st.floats(0, 1))
def test_batches_leave_work_for_every_thread(item_count, thread_count, seconds, fraction_done):
    done_count = int(fraction_done * item_count)
    sizer = BatchSizer(item_count, done_count, done_count, done_count * seconds)
    size = sizer.get_batch_size(thread_count)
    assert 1 <= size <= max(done_count, 1)
    assert item_count // size >= min(item_count, thread_count)


def add_sum(values, item):
    return int(values.sum()) + item


@pytest.mark.parametrize(("size", "expected_share_count"), [(10, 0), (100_000, 1)])
def test_large_function_is_shared_as_one_future_and_released(
    cluster, task_prefixes, size, expected_share_count
):
    with Executor(None) as executor:
        actual = executor.map("Adding", partial(add_sum, np.ones(size)), range(20))
    assert actual == [size + item for item in range(20)]
    assert task_prefixes.count("share-adding") == expected_share_count
    wait_until(lambda: not cluster.scheduler.tasks)


def wait_for_third_worker(item):
    wait_until(THIRD_WORKER_STARTED.is_set)
    return item


THIRD_WORKER_STARTED = threading.Event()


def test_adaptive_cluster_grows_from_no_workers():
    with (
        LocalCluster(n_workers=0, **IN_PROCESS_CLUSTER) as cluster,
        Client(cluster),
        Executor(None) as executor,
    ):
        cluster.adapt(minimum=0, maximum=3, interval="50ms", target_duration="200ms")
        executor.check_access(abs, 0)

        def signal_third_worker():
            wait_until(lambda: len(cluster.workers) == 3)
            THIRD_WORKER_STARTED.set()

        threading.Thread(target=signal_third_worker, daemon=True).start()
        actual = executor.map("Waiting", wait_for_third_worker, range(100), batched=True)
    assert actual == list(range(100))
