"""Starting clusters: their security, their dashboard and their size."""

import asyncio
import socket
import struct
from contextlib import closing
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
import pytest
from distributed import Client, Security
from distributed.comm import CommClosedError, connect, listen

from leansvm.config.options import ClusterOptions
from leansvm.execution.dask_backend import DaskBackend
from leansvm.execution.deploy import isolate_tls_errors
from leansvm.execution.executor import Executor
from tests.processes import IN_PROCESS_CLUSTER, wait_until


def test_reset_connection_leaves_other_connections_open():
    async def exchange_messages():
        security, accepted = Security.temporary(), asyncio.Queue()
        options = security.get_connection_args("client")
        async with listen(
            "tls://127.0.0.1", accepted.put, **security.get_listen_args("scheduler")
        ) as listener:
            clients = [await connect(listener.contact_address, **options) for _ in range(2)]
            healthy, broken = await accepted.get(), await accepted.get()
            reset_on_close = struct.pack("ii", 1, 0)
            clients[1].stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
            clients[1].abort()
            with pytest.raises(CommClosedError):
                for _ in range(100):
                    await broken.write("to a closed peer")
            pending_read = asyncio.ensure_future(healthy.read())
            await asyncio.sleep(0)
            await clients[0].write("still connected")
            message = await pending_read
            for connection in (*clients, healthy, broken):
                connection.abort()
            return message

    isolate_tls_errors()
    assert asyncio.run(exchange_messages()) == "still connected"


def find_listening_addresses():
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    connections = [item for process in processes for item in process.net_connections()]
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


def test_local_cluster_rejects_unknown_certificate_and_serves_no_page():
    earlier_addresses = find_listening_addresses()
    with closing(DaskBackend(ClusterOptions(workers=1))) as backend:
        assert {ip for ip, _ in find_listening_addresses() - earlier_addresses} == {"127.0.0.1"}
        address = backend.client.scheduler.address
        assert address.startswith("tls://")
        with pytest.raises(OSError):
            Client(address, security=Security.temporary(), timeout=1)
        with pytest.raises(HTTPError, match="404"):
            urlopen(backend.client.dashboard_link)


def test_local_cluster_shows_dashboard_on_loopback():
    earlier_addresses, messages = find_listening_addresses(), []
    options = ClusterOptions(workers=1, dashboard=0)
    with Executor(options, notify=messages.append) as executor:
        assert executor.get_thread_count() == 1
        assert {ip for ip, _ in find_listening_addresses() - earlier_addresses} == {"127.0.0.1"}
        url = messages[0].split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with urlopen(url) as response:
            assert b"bokeh" in response.read()


CLASS_OPTIONS = {
    "class_": "distributed.LocalCluster",
    "options": IN_PROCESS_CLUSTER | {"n_workers": 0},
}


def test_max_workers_starts_cluster_from_no_workers():
    with Executor(ClusterOptions(**CLASS_OPTIONS, max_workers=2)) as executor:
        assert executor.map("Negating", abs, [-1, -2]) == [1, 2]


def test_ended_job_is_replaced():
    backend = DaskBackend(ClusterOptions(**CLASS_OPTIONS, workers=1))
    cluster = backend.client.cluster
    with Executor(None, backend=backend) as executor:
        for _ in range(2):
            wait_until(lambda: len(cluster.scheduler_info["workers"]) == 1)
            (address,) = backend.get_worker_threads()
            (worker,) = cluster.workers.values()
            backend.client.sync(worker.close)
            wait_until(lambda ended=address: backend.get_worker_threads().keys() - {ended})
            assert executor.map("Negating", abs, [-2]) == [2]
