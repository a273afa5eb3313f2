import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from leansvm import LeanSVC
from leansvm.cli.commands import run_command
from tests import world
from tests.processes import FileServer

pytest_plugins = ["tests.buckets", "tests.gate"]
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
os.environ |= {"LEANSVM_RETRY_DELAY": "0.002", "GDAL_HTTP_RETRY_DELAY": "0.001"}
threadpool_limits(1)  # as the command's own process does


@pytest.fixture(scope="session")
def data(request):
    """The directory of real tables, scenes and odd files."""
    if not os.environ.get("LEANSVM_DATA"):
        pytest.skip("LEANSVM_DATA is not set")
    return (request.config.invocation_params.dir / os.environ["LEANSVM_DATA"]).resolve()


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    """A web server of the test's directory."""
    with FileServer() as running:
        yield running


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *words, status=2):
        """Assert one clear message that holds the words."""
        assert self.status == status, self.err
        assert self.err.count("Error:") == 1 and "Traceback" not in self.err, self.err
        message = self.err.partition("Error:")[2]
        assert all(word in message for word in words), message


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run_cli(command, *arguments):
        status = run_command([*command.split(), *map(str, arguments)])
        return CommandResult(status, *capsys.readouterr())

    return run_cli


@pytest.fixture(scope="session")
def svc():
    """Fitted to the simulated pixels, with the codes 1 to 3."""
    pixels, truth = world.make_pixels()
    rows = pixels.reshape(len(pixels), -1).T
    return LeanSVC(C=10, gamma=0.25, prototypes=2).fit(rows[::7], truth.ravel()[::7])


@pytest.fixture
def model(svc):
    """That model, also saved as model.json."""
    svc.model_.save("model.json")
    return svc.model_
