"""Buckets on loopback, and fixtures that put a test's outputs in each kind of storage."""

import os
import subprocess
import sys

import pytest

from leansvm.storage.filesystem import get_filesystem, list_names
from leansvm.storage.object_store import create_s3_client
from leansvm.storage.paths import Location
from tests.storage.servers import serve_gcs_bucket

MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
_servers = []


def _get_s3_endpoint():
    """Start moto once; it ends with this process. LEANSVM_TEST_S3 names a real server instead."""
    if "LEANSVM_TEST_S3" in os.environ:
        return os.environ["LEANSVM_TEST_S3"]
    if not _servers:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", MOTO], text=True, **pipes)
        _servers.append((process, f"http://127.0.0.1:{process.stdout.readline().strip()}"))
    return _servers[0][1]


@pytest.fixture
def s3(monkeypatch):
    """A new bucket, which processes that are started afterwards reach too."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": _get_s3_endpoint(),
        "ACCESS_KEY_ID": "loopback",
        "SECRET_ACCESS_KEY": "loopback",
        "EC2_METADATA_DISABLED": "true",
        "VIRTUAL_HOSTING": "FALSE",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    name = f"b{os.urandom(6).hex()}"
    create_s3_client().create_bucket(Bucket=name)
    return Location.parse(f"s3://{name}")


@pytest.fixture
def gs(monkeypatch):
    """A new bucket in a mock of Google Cloud Storage."""
    with serve_gcs_bucket(monkeypatch) as (bucket, _):
        yield bucket


@pytest.fixture(params=["disk", "s3", "gs"])
def output_directory(request, tmp_path):
    """A directory that does not exist yet, in each kind of storage."""
    root = Location.parse(tmp_path) if request.param == "disk" else None
    return (root or request.getfixturevalue(request.param)) / "out[1]"


def list_all_files(directory):
    """Return the relative name of every file below `directory`, hidden or not."""
    children = get_filesystem(directory).list(directory) if list_names(directory) else {}
    names = []
    for name, is_directory in children.items():
        below = list_all_files(directory / name) if is_directory else [""]
        names += [f"{name}/{relative_name}".rstrip("/") for relative_name in below]
    return sorted(names)


def list_unfinished_uploads(bucket):
    return create_s3_client().list_multipart_uploads(Bucket=bucket.name).get("Uploads", [])
