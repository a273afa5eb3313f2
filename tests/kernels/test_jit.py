"""The cache of machine code, exercised in fresh processes on a small package of kernels.

These tests also fail if a release of numba changes the private interfaces that the cache uses.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

SCRIPT = """
import json, logging, sys
logging.basicConfig()
logging.getLogger("leansvm").setLevel(logging.INFO)
{setup}
from example.caller import compute_value
value = compute_value(0)
print(json.dumps([value, bool(compute_value.stats.cache_hits), "numba.np.linalg" in sys.modules]))
"""
CALLER = """
from leansvm.kernels.jit import compiled
{import_statement}

@compiled
def compute_value(x):
    return {expression}
"""
CALLEE = """
from example.constants import STEP
from leansvm.kernels.jit import inlined

@inlined
def add_step(x):
    return x + {factor} * STEP
"""
NO_DEFAULT_DIRECTORY = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}


class KernelRun(NamedTuple):
    value: int
    is_cache_hit: bool
    is_compiler_loaded: bool
    log: str


@pytest.fixture(autouse=True)
def example_package(in_empty_directory):
    Path("example").mkdir()
    write_module("__init__", "")
    write_module("constants", "STEP = 1")
    write_module("callee", CALLEE.format(factor=1))
    write_caller("from example.callee import add_step", "add_step(x)")


def write_module(name, source):
    Path("example", f"{name}.py").write_text(source)


def write_caller(import_statement, expression):
    write_module("caller", CALLER.format(import_statement=import_statement, expression=expression))


def run_kernel(*, setup="", **variables):
    """Call the kernel in a new process, after `setup` and with the environment `variables`."""
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT.format(setup=setup)],
        env=environment | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    return KernelRun(*json.loads(process.stdout), process.stderr)


def find_cache_file():
    (path,) = Path("example/__pycache__").glob("*.nbc")
    return path


def test_cached_kernel_loads_without_compiler():
    first, second = run_kernel(), run_kernel()
    assert first.is_compiler_loaded and not first.is_cache_hit
    assert second == KernelRun(1, is_cache_hit=True, is_compiler_loaded=False, log="")


def test_damaged_cache_file_is_logged_and_replaced():
    run_kernel()
    path = find_cache_file()
    content = path.read_bytes()
    for damaged_content in (b"", content[:500] + bytes(1_000) + content[1_500:]):
        path.write_bytes(damaged_content)
        actual = run_kernel()
        assert (actual.value, actual.is_cache_hit) == (1, False)
        assert f"{path.name} is damaged" in actual.log
    assert run_kernel().is_cache_hit


def test_inaccessible_cache_file_is_logged_miss():
    run_kernel()
    path = find_cache_file()
    path.unlink()
    path.mkdir()  # unlike a file's permissions, this also stops the superuser
    actual = run_kernel()
    assert (actual.value, actual.is_cache_hit) == (1, False)
    assert "cannot read" in actual.log and "cannot write" in actual.log


def test_change_in_callee_invalidates_cache():
    run_kernel()
    write_module("callee", CALLEE.format(factor=5))
    assert run_kernel().value == 5


@pytest.mark.parametrize(
    ("import_statement", "expression"),
    [
        ("lazy from example.callee import add_step", "add_step(x)"),
        ("from .constants import STEP as INCREMENT", "x + INCREMENT"),
        ("import example.constants", "x + example.constants.STEP"),
    ],
)
def test_change_in_imported_constant_invalidates_cache(import_statement, expression):
    write_caller(import_statement, expression)
    assert run_kernel().value == 1
    write_module("constants", "STEP = 5")
    assert run_kernel().value == 5


def test_cache_falls_back_to_private_temporary_directory(tmp_path):
    variables = NO_DEFAULT_DIRECTORY | {"TMPDIR": str(tmp_path)}
    assert [run_kernel(**variables).is_cache_hit for _ in range(2)] == [False, True]
    assert (tmp_path / f"leansvm-kernels-{os.getuid()}").stat().st_mode & 0o777 == 0o700


def test_kernel_runs_without_any_cache_directory():
    setup = "import tempfile; tempfile.tempdir = 'absent'"
    actual = run_kernel(setup=setup, **NO_DEFAULT_DIRECTORY)
    assert actual.value == 1 and "will not be cached" in actual.log


def test_change_in_numba_interface_raises():
    with pytest.raises(subprocess.CalledProcessError) as raised:
        run_kernel(setup="from numba.core import caching; del caching.Cache._index_key")
    assert "AttributeError" in raised.value.stderr
