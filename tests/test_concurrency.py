"""The CPU count, retries, ordering and prefetching."""

import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leansvm.concurrency import call_with_retries, get_cpu_count, order_quasirandomly, prefetch
from leansvm.errors import InputError, ReadError
from tests.processes import wait_until


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, os.process_cpu_count()),
        ({"cpu.max": "max 100000\n"}, os.process_cpu_count()),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "10\n"}, os.process_cpu_count()),
        ({"cpu/cpu.cfs_quota_us": "10\n", "cpu/cpu.cfs_period_us": "10\n"}, 1),
    ],
)
def test_cpu_count_honours_cgroup_quota(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert get_cpu_count(tmp_path) == expected


@pytest.mark.parametrize(("error_type", "expected_count"), [(ReadError, 4), (InputError, 1)])
def test_only_read_errors_are_retried(error_type, expected_count):
    calls = []

    def fail():
        calls.append(None)
        raise error_type("unavailable")

    with pytest.raises(error_type, match="unavailable"):
        call_with_retries(fail)
    assert len(calls) == expected_count


@given(st.integers(0, 3_000))
def test_quasirandom_order_ranks_golden_ratio_phases(item_count):
    phases = np.arange(item_count) * (5**0.5 - 1) / 2 % 1
    assert order_quasirandomly(range(item_count)) == np.argsort(np.argsort(phases)).tolist()


def test_prefetch_produces_on_one_thread_and_passes_on_errors():
    thread_ids = []

    def generate_items():
        for item in range(5):
            thread_ids.append(threading.get_ident())
            yield item
        raise ReadError("truncated")

    items = prefetch(generate_items(), depth=8)
    assert next(items) == 0
    wait_until(lambda: len(thread_ids) == 5)
    assert [next(items) for _ in range(4)] == [1, 2, 3, 4]
    assert len(set(thread_ids)) == 1 and threading.get_ident() not in thread_ids
    with pytest.raises(ReadError, match="truncated"):
        next(items)
