"""Locks, on a disk and in buckets."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from leansvm.errors import BusyError, WriteError
from leansvm.output.lock import LockTiming, hold_lock
from leansvm.storage.files import write_bytes
from leansvm.storage.filesystem import make_directory
from leansvm.storage.paths import Location
from tests.buckets import list_all_files
from tests.processes import wait_until

TIMING = LockTiming(renewal=0.05, expiry=1.5, poll=0.05)


def write_foreign_lock(file):
    """Write the lock of a process on another host, whose clock is wrong."""
    make_directory(file.parent)
    holder = {"token": "t", "machine": "elsewhere", "process": 1, "renewed": time.time() + 3_600}
    write_bytes(file, json.dumps(holder).encode())


def test_lock_that_another_host_renews_is_not_taken_over(output_directory):
    file, finished = output_directory / "lock", threading.Event()

    def renew_lock():
        while not finished.wait(TIMING.renewal):
            write_foreign_lock(file)

    write_foreign_lock(file)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(renew_lock)
        try:
            with pytest.raises(BusyError), hold_lock(file, timing=LockTiming(expiry=30, poll=0.05)):
                pass
        finally:
            finished.set()


def test_holder_renews_and_releases_lock(tmp_path):
    file = Location.parse("lock")
    with hold_lock(file, timing=TIMING) as lock:
        first_content = file.path.read_bytes()
        wait_until(lambda: file.path.read_bytes() != first_content)
        with pytest.raises(BusyError), hold_lock(file):
            pass
        assert lock.is_held()
    assert not list(tmp_path.iterdir())


def test_only_one_contender_takes_over_from_crashed_host(output_directory):
    write_foreign_lock(output_directory / "lock")
    all_have_tried = threading.Barrier(4, timeout=30)

    def contend_for_lock(_):
        try:
            with hold_lock(output_directory / "lock", timing=TIMING) as lock:
                all_have_tried.wait()
                return lock.is_held()
        except BusyError:
            all_have_tried.wait()
            return None

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(contend_for_lock, range(4)))
    assert outcomes.count(True) == 1 and outcomes.count(None) == 3
    assert list_all_files(output_directory) == []


def test_damaged_lock_and_crash_during_takeover_expire(tmp_path):
    file = Location.parse("lock")
    write_bytes(file, b"")
    write_foreign_lock(file.with_name("lock+"))
    with hold_lock(file, timing=TIMING) as lock:
        assert lock.is_held()
    assert not list(tmp_path.iterdir())


def test_worker_without_client_endpoint_sends_no_request(s3, monkeypatch):
    with hold_lock(s3 / "lock") as lock, monkeypatch.context() as worker:
        worker.setattr(type(lock), "is_held", lambda lock: pytest.fail("it asked a server"))
        worker.setattr("leansvm.output.lock.get_s3_endpoint", lambda: None)
        with pytest.raises(WriteError, match="another S3 endpoint"):
            lock.verify()
