"""Concurrency within one process: the CPU count, thread maps, prefetching and retries."""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import count
from math import ceil
from pathlib import Path
from queue import SimpleQueue

from leansvm.errors import InputError, ReadError

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_REQUESTS = 32
_DEFAULT_RETRY_DELAY = "0.2"
_RETRY_DELAY_FACTORS = 1, 5, 15  # four seconds in all, in which a mount or a server may recover
_INVERSE_GOLDEN_RATIO = 0.6180339887498949
_CPU_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]  # cgroup v2, v1
_STARTUP_TASK_COUNT = 4  # each may buffer a chunk's pixels, so not one for every core
_STARTUP_PREFETCH_DEPTH = 16  # about 50 MB of a typical scene

_started_task_counter = count()


@cache
def get_cpu_count(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the CPUs that this process may use, within the quota in `cgroup_directory`."""
    limits = [os.process_cpu_count() or 1]
    for names in _CPU_QUOTA_FILES:
        paths = [cgroup_directory / name for name in names]
        if all(os.access(path, os.R_OK) for path in paths):
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdigit():  # "max" and "-1" mean that there is no quota
                limits.append(ceil(int(quota) / int(period)))
    return min(limits)


CPU_SLOTS = threading.Semaphore(get_cpu_count())
"""Held during memory-heavy work. I/O-bound tasks outnumber the CPUs, and must not all do it."""


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`, on threads so that latencies overlap."""
    item_list = list(items)
    if len(item_list) < 2:
        return [function(item) for item in item_list]
    with ThreadPoolExecutor(min(len(item_list), _MAX_CONCURRENT_REQUESTS)) as pool:
        return list(pool.map(function, item_list))


def call_with_retries[**Parameters, Result](
    function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Result:
    """Call `function`, and retry it three times with growing delays if it raises `ReadError`."""
    for factor in _RETRY_DELAY_FACTORS:
        try:
            return function(*args, **kwargs)
        except ReadError as error:
            delay = factor * _get_retry_delay()
            logger.info("Retrying in %g s after: %s", delay, error)
            time.sleep(delay)
    return function(*args, **kwargs)


def _get_retry_delay() -> float:
    text = os.environ.get("LEANSVM_RETRY_DELAY") or _DEFAULT_RETRY_DELAY
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"LEANSVM_RETRY_DELAY is {text!r}; expected seconds, such as 0.2")
    return float(text)


def order_quasirandomly[Item](items: Sequence[Item]) -> list[Item]:
    """Reorder `items` so that every prefix of the result is spread evenly over the original."""
    indices = range(len(items))
    by_phase = sorted(indices, key=lambda index: index * _INVERSE_GOLDEN_RATIO % 1)
    return [items[rank] for rank in sorted(indices, key=by_phase.__getitem__)]


def prefetch[Item](items: Generator[Item], depth: int) -> Generator[Item]:
    """Yield `items`, which a background thread produces up to `depth` ahead. None is no item.

    That one thread also closes `items`, since GDAL's settings belong to a thread.
    """
    buffer: SimpleQueue[Item | Exception | None] = SimpleQueue()
    free_slots, cancelled = threading.Semaphore(depth), threading.Event()

    def produce_items() -> None:
        try:
            with closing(items):
                for item in items:
                    buffer.put(item)
                    free_slots.acquire()
                    if cancelled.is_set():
                        break
            buffer.put(None)
        except Exception as error:
            logger.debug("Prefetching failed: %r", error)  # the consumer may have stopped already
            buffer.put(error)

    producer = threading.Thread(target=produce_items, daemon=True)
    producer.start()
    try:
        while (item := buffer.get()) is not None:
            if isinstance(item, Exception):
                raise item
            free_slots.release()
            yield item
    finally:
        cancelled.set()
        free_slots.release()
        producer.join()


def prefetch_at_startup[Item](items: Generator[Item]) -> Iterator[Item]:
    """Return `items`, prefetched if this is one of the first tasks of the process.

    Those tasks wait a quarter of a second for numba to load, during which GDAL can read.
    """
    if next(_started_task_counter) < _STARTUP_TASK_COUNT:
        return prefetch(items, _STARTUP_PREFETCH_DEPTH)
    return items
