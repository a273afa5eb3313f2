import os
import re
from contextlib import ExitStack

import pytest

from leansvm.storage.paths import Location
from tests.storage.servers import MockServer, serve_gcs_bucket


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    """Hide the user's credentials and proxies, and keep every client off the metadata services."""
    for name in list(os.environ):
        if re.search(r"^(AWS|AZURE|GOOGLE|GS|GDAL)_|_PROXY$|CA_BUNDLE|SSL_CERT|NETRC", name, re.I):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.001")


@pytest.fixture
def set_variables(monkeypatch):
    """A function that sets the environment variables in its keyword arguments."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.fixture
def start_server():
    """A function that starts a `MockServer` for the rest of the test."""
    with ExitStack() as stack:
        yield lambda respond, **options: stack.enter_context(MockServer(respond, **options))


@pytest.fixture
def gcs(monkeypatch):
    """A new `gs://` bucket and its server."""
    with serve_gcs_bucket(monkeypatch) as bucket_and_server:
        yield bucket_and_server


@pytest.fixture(params=["disk", "s3", "gcs"])
def root(request, tmp_path):
    """An empty directory in each kind of storage."""
    if request.param == "disk":
        (tmp_path / "root").mkdir()
        return Location.parse("root")
    bucket = request.getfixturevalue(request.param)
    return (bucket if request.param == "s3" else bucket[0]) / "root"
