"""Limits on the package's structure."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import leansvm
from tests import world

PACKAGE = Path(leansvm.__file__).parent

TRACE_CALLS = """
import inspect, sys, threading
files = set()
def record_call(frame, event, argument):
    if event == "call" and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        files.add(frame.f_code.co_filename)
threading.setprofile_all_threads(record_call)
from leansvm.cli import main
try:
    main()
finally:
    print(*files, sep="\\n")
"""


def test_modules_have_no_import_cycle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                submodule = f"{node.module}.{alias.name}"
                imports[name].add(submodule if submodule in paths else node.module)
    assert set(TopologicalSorter(imports).static_order()) >= set(paths)


def test_classifying_scene_runs_at_most_45_modules(model):
    world.write_training_data()
    arguments = "classify", "model.json", "--image", "scene.tif", "-o", "map.tif"
    command = [sys.executable, "-c", TRACE_CALLS, *arguments]
    files = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    modules = sorted(file for file in files if file.startswith(str(PACKAGE)))
    assert str(PACKAGE / "maps/predict.py") in modules
    assert len(modules) <= 45, modules
