"""A Dask cluster inside the test process."""

import pytest
from distributed import Client, LocalCluster

from tests.processes import IN_PROCESS_CLUSTER


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, **IN_PROCESS_CLUSTER) as running_cluster:
        yield running_cluster


@pytest.fixture
def client(cluster):
    """The current Dask client, which `Executor(None)` and the Python functions use."""
    with Client(cluster) as current_client:
        yield current_client
