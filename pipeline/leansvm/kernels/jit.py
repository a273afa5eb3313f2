"""The decorators that compile kernels with numba, and the disk cache of their machine code.

The cache replaces numba's own, which has three faults:

- It notices changes only in a function's own file, so an upgrade could run stale code.
- Concurrent writers of its index can store machine code under the wrong signature or CPU.
- It initialises the compiler before every load, which takes a third of a second.

The replacement uses numba's private interfaces. numba is therefore pinned, and an error in those
interfaces propagates. A cache file that is damaged, unreadable or unwritable is only a cache miss.
"""

import inspect
import logging
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from hashlib import blake2b
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from leansvm.storage.filesystem import replace_atomically

logger = logging.getLogger(__name__)

_JIT_OPTIONS = {"nogil": True, "error_model": "numpy"}
_DIGEST_SIZE = 16

_CONSTANT_TYPES = int, float, complex, str, bytes, tuple, Enum, np.generic, np.ndarray
"""The types of global whose value numba embeds in machine code."""


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call with each signature, and cache the machine code."""
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    if kernel_cache := _create_cache(function):
        dispatcher._cache = kernel_cache
    return cast(Function, dispatcher)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into each kernel that calls it."""
    return cast(Function, numba.njit(inline="always", **_JIT_OPTIONS)(function))


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's cache of one function, stored in `_CacheFiles` and loaded without the compiler."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(Path(self.cache_path), function)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached result for the signature `sig`, or None on a miss.

        Machine code needs only numba's runtime, so this omits the base class's refresh of
        `target_context`. After a miss, numba refreshes it before compiling.
        """
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Store the compilation result `data` for the signature `sig`, if the disk allows."""
        try:
            super().save_overload(sig, data)
        except OSError as error:
            logger.info("cannot write to the kernel cache in %s: %s", self.cache_path, error)


class _CacheFiles:
    """One file for each compiled signature of a function, named by a digest of all its inputs.

    There is no index for concurrent writers to corrupt. Each file starts with the digest of its
    payload, because damaged machine code would crash the process.
    """

    def __init__(self, directory: Path, function: Callable[..., Any]) -> None:
        self._directory = directory
        self._function = function

    def load(self, key: Any) -> Any:
        """Return the data stored under `key`, or None if its file is absent or unusable."""
        name = self._function.__name__
        try:
            path = self._get_path(key)
            content = path.read_bytes()
        except FileNotFoundError:
            logger.info("compiling the kernel %s, which is not in the cache", name)
            return None
        except OSError as error:
            logger.info("compiling the kernel %s: cannot read its cache file: %s", name, error)
            return None
        digest, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if digest != _compute_digest(payload):
            logger.info("compiling the kernel %s: its cache file %s is damaged", name, path)
            return None
        logger.debug("loading the kernel %s from %s", name, path)
        return pickle.loads(payload)

    def save(self, key: Any, data: Any) -> None:
        """Store `data` under `key`, atomically."""
        payload = serialize.dumps(data)
        with replace_atomically(self._get_path(key), durable=False) as stream:
            stream.write(_compute_digest(payload) + payload)

    def _get_path(self, key: Any) -> Path:
        """Return the file for numba's `key`, which holds the signature and the CPU's features."""
        environment = repr((key, numba.__version__, np.__version__, sys.version)).encode()
        digest = _compute_digest(environment + _digest_dependencies(self._function))
        return self._directory / f"{self._function.__name__}-{digest.hex()}.nbc"


def _create_cache(function: Callable[..., Any]) -> _KernelCache | None:
    """Return a cache for `function`, or None if no directory is writable.

    numba chooses a directory beside the source or in the user's home. If both are read-only, as
    in a locked-down container, the cache uses a private temporary directory.
    """
    try:
        return _KernelCache(function)
    except RuntimeError as error:  # numba found no writable directory
        logger.info("trying a temporary directory for the kernel cache: %s", error)
    try:
        numba.config.CACHE_DIR = _create_private_directory()
        return _KernelCache(function)
    except (OSError, RuntimeError) as error:
        logger.info("the kernel %s will not be cached: %s", function.__name__, error)
        return None


@cache
def _create_private_directory() -> str:
    """Return a directory that only this user can write to, since its contents are executed."""
    directory = Path(tempfile.gettempdir(), f"leansvm-kernels-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
        return str(directory)
    logger.info("%s is not a private directory; creating another for this process", directory)
    return tempfile.mkdtemp(prefix="leansvm-kernels-")


@cache
def _digest_dependencies(kernel: FunctionType) -> bytes:
    """Digest the source files of `kernel` and its transitive callees, and the constants they read.

    This follows the objects that the code refers to, so the form of an import does not matter.
    Callees in third-party packages are covered by the versions in the file's name instead.
    """
    packages = {_get_package(__name__), _get_package(kernel.__module__)}
    functions, parts = [kernel], [_digest_file(__file__)]
    for function in functions:  # breadth-first: the list grows during the loop
        parts.append(_digest_file(function.__code__.co_filename))
        names = list(_iter_names(function.__code__))
        values = _iter_attributes(sys.modules[function.__module__], names, packages)
        for value in (*values, *(function.__defaults__ or ())):
            if isinstance(value, _CONSTANT_TYPES):
                parts.append(pickle.dumps(value))
            elif (
                isinstance(callee := inspect.unwrap(value), FunctionType)
                and _get_package(callee.__module__) in packages
                and callee not in functions
            ):
                functions.append(callee)
    return _compute_digest(b"".join(parts))


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _iter_attributes(module: ModuleType, names: list[str], packages: set[str]) -> Iterator[Any]:
    """Yield the values of `names` in `module`, and in the modules of `packages` that they name."""
    modules = [module]
    for namespace in modules:  # breadth-first: the list grows during the loop
        for name in filter(vars(namespace).__contains__, names):
            value = getattr(namespace, name)  # unlike `vars`, this resolves a lazy import
            if not isinstance(value, ModuleType):
                yield value
            elif _get_package(value.__name__) in packages and value not in modules:
                modules.append(value)


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


@cache
def _digest_file(path: str) -> bytes:
    return _compute_digest(Path(path).read_bytes())


def _compute_digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=_DIGEST_SIZE).digest()
