"""A gate that holds a job at a known checkpoint, so that a test can disturb it there."""

import os
from pathlib import Path

import pytest

from tests.processes import wait_until

# Every Python process that starts during the test loads this as `sitecustomize`.
SITE_CUSTOMIZE = """
import itertools, pathlib, time
from leansvm.output.checkpoints import CheckpointStore

directory = pathlib.Path(__file__).parent
save, numbers = CheckpointStore.save, itertools.count(1)

def save_when_allowed(*arguments):
    number = next(numbers)
    while number > int((directory / "limit").read_text()):
        (directory / "blocked").touch()
        time.sleep(0.01)
    return save(*arguments)

CheckpointStore.save = save_when_allowed
"""


class Gate:
    def __init__(self, directory):
        self._directory = directory
        (directory / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        self.open()

    def close_after(self, checkpoint_count):
        """Let each child process save `checkpoint_count` checkpoints, and block its next one."""
        (self._directory / "new-limit").write_text(str(checkpoint_count))
        (self._directory / "new-limit").replace(self._directory / "limit")

    def open(self):
        self.close_after(10**9)

    def wait_until_blocked(self):
        wait_until((self._directory / "blocked").exists)


@pytest.fixture
def gate(tmp_path_factory, monkeypatch):
    directory = Path(tmp_path_factory.mktemp("gate"))
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    gate = Gate(directory)
    yield gate
    gate.open()
