"""A lock that needs nothing of its storage but to create a file only if there is none.

The holder rewrites the lock file every few seconds. A contender watches it, and takes over one
that stays unchanged for long enough, so no two clocks need to agree. That serves buckets, and
shared disks with or without `flock`, alike.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
lazy import psutil

from leansvm.errors import BusyError, WriteError
from leansvm.output.checkpoints import translate_state_errors
from leansvm.storage.filesystem import get_filesystem, make_directory, read_if_exists
from leansvm.storage.paths import Location
lazy from leansvm.storage.environment import get_s3_endpoint

logger = logging.getLogger(__name__)

_PID_NAMESPACE = Path("/proc/self/ns/pid")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class LockTiming(NamedTuple):
    """The intervals of a lock, in seconds. Every contender for one lock must use the same."""

    renewal: float = 2.0  # Google's buckets allow one write of an object each second
    expiry: float = 20.0  # many renewals, so that a busy machine or a short outage loses no lock
    poll: float = 0.25


_DEFAULT_TIMING = LockTiming()


class _Holder(msgspec.Struct):
    """The content of a lock file."""

    token: str
    machine: str
    process: int
    renewed: float


@dataclass(frozen=True)
class Lock:
    """An acquired lock. A worker that finds `token` in `file` sees the client's storage."""

    file: Location
    token: str
    has_custom_endpoint: bool
    timing: LockTiming

    def is_held(self) -> bool:
        """Return whether the lock file still has `token`, or raise `WriteError` if unreadable."""
        with translate_state_errors():
            return _has_token(read_if_exists(self.file), self.token)

    def verify(self) -> None:
        """Raise `WriteError` unless this process saw the lock held within a renewal interval."""
        _verify_lock(self, int(time.monotonic() / self.timing.renewal))


@contextmanager
def hold_lock(
    file: Location, *, timeout: float = 0.0, timing: LockTiming = _DEFAULT_TIMING
) -> Iterator[Lock]:
    """Hold the lock `file`. Raise `BusyError` if its holder is alive after `timeout` seconds."""
    lock = Lock(file, os.urandom(12).hex(), _has_custom_endpoint(file), timing)
    deadline = time.monotonic() + timeout
    while not _try_acquire(lock):
        if time.monotonic() >= deadline:
            raise BusyError(f"another run holds {file}")
        time.sleep(timing.poll)
    released = threading.Event()
    renewer = threading.Thread(target=_renew_until, args=(lock, released), daemon=True)
    renewer.start()
    try:
        yield lock
    finally:
        released.set()
        renewer.join()
        try:
            if lock.is_held():
                get_filesystem(file).delete(file)
        except WriteError as error:
            logger.warning("Cannot release %s, which will expire: %s", file, error)


@lru_cache(256)
def _verify_lock(lock: Lock, interval_index: int) -> None:
    # A worker that was not told of the user's S3 endpoint must not ask Amazon instead.
    if lock.has_custom_endpoint != _has_custom_endpoint(lock.file):
        raise WriteError("this process has another S3 endpoint")
    if not lock.is_held():
        raise WriteError("its lock is gone")


def _has_custom_endpoint(file: Location) -> bool:
    return file.on_s3 and bool(get_s3_endpoint())


def _try_acquire(lock: Lock) -> bool:
    while not _try_create(lock):
        content = read_if_exists(lock.file)
        if content is None:
            continue
        if _has_token(content, lock.token):  # a retried request has met its first attempt
            return True
        if _is_abandoned(lock, content):
            return _try_take_over(lock, content)
        if read_if_exists(lock.file) is not None:
            return False
    return True


def _try_create(lock: Lock) -> bool:
    """Create the lock file. Its directory may be missing: a run that ends removes an empty one."""
    filesystem = get_filesystem(lock.file)
    try:
        return filesystem.put_if(lock.file, _encode_holder(lock))
    except WriteError as error:
        logger.debug("Creating the directory of %s after: %s", lock.file, error)
    make_directory(lock.file.parent)
    return filesystem.put_if(lock.file, _encode_holder(lock))


def _is_abandoned(lock: Lock, content: bytes) -> bool:
    """Return whether the holder that wrote `content` is dead, watching the file if need be."""
    is_alive = _is_holder_alive(_decode_holder(content), lock.timing)
    if is_alive is not None:
        return not is_alive
    logger.info("Waiting up to %g s for a renewal of %s", lock.timing.expiry, lock.file)
    deadline = time.monotonic() + lock.timing.expiry
    while time.monotonic() < deadline:
        time.sleep(lock.timing.poll)
        if read_if_exists(lock.file) != content:
            return False
    return True


def _is_holder_alive(holder: _Holder | None, timing: LockTiming) -> bool | None:
    """Judge a holder on this machine by its process and its clock. Return None if unsure."""
    if holder is None or holder.machine != _get_machine_id():
        return None
    try:
        status = psutil.Process(holder.process).status()
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
    if status == psutil.STATUS_ZOMBIE:
        return False
    # A running process is not enough, since the id may have been given to another process.
    is_renewed = abs(time.time() - holder.renewed) < timing.expiry
    return True if is_renewed or status == psutil.STATUS_STOPPED else None


def _try_take_over(lock: Lock, abandoned_content: bytes) -> bool:
    """Replace an abandoned lock. Several contenders may try, so this takes a second lock."""
    try:
        with hold_lock(lock.file.with_name(f"{lock.file.name}+"), timing=lock.timing):
            if read_if_exists(lock.file) != abandoned_content:
                return False
            get_filesystem(lock.file).put(lock.file, _encode_holder(lock))
    except BusyError:
        logger.info("Another run is taking over %s", lock.file)
        return False
    logger.info("Took over the abandoned lock %s", lock.file)
    return True


def _renew_until(lock: Lock, released: threading.Event) -> None:
    while not released.wait(lock.timing.renewal):
        try:
            if not lock.is_held():
                logger.warning("Another run has taken over %s", lock.file)
                return
            get_filesystem(lock.file).put(lock.file, _encode_holder(lock))
        except WriteError as error:
            logger.warning("Cannot renew %s, and will try again: %s", lock.file, error)


def _has_token(content: bytes | None, token: str) -> bool:
    holder = _decode_holder(content) if content else None
    return holder is not None and holder.token == token


def _encode_holder(lock: Lock) -> bytes:
    return msgspec.json.encode(_Holder(lock.token, _get_machine_id(), os.getpid(), time.time()))


def _decode_holder(content: bytes) -> _Holder | None:
    try:
        return msgspec.json.decode(content, type=_Holder)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        logger.debug("A lock file is damaged, or is being written: %s", error)
        return None


@cache
def _get_machine_id() -> str:
    """Return the scope in which process ids are unique: the host, its boot and the container."""
    components = [socket.gethostname()]
    if os.access(_BOOT_ID, os.R_OK) and os.access(_PID_NAMESPACE, os.R_OK):
        components += [_BOOT_ID.read_text().strip(), str(_PID_NAMESPACE.readlink())]
    return " ".join(components)
