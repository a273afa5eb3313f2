"""Real processes and servers for tests, all on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
IN_PROCESS_CLUSTER = {
    "processes": False,
    "threads_per_worker": 1,
    "protocol": "tcp",
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    "worker_dashboard_address": "127.0.0.1:0",
}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return result


# A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def start_leansvm(command, **options):
    arguments = [sys.executable, "-m", "leansvm", *command.split()]
    return subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


class DaskProcesses:
    """A `dask scheduler` and its workers, started from a directory of their own."""

    def __init__(self, directory, options=()):
        self.directory, self.options, self.workers = Path(directory), [*LOOPBACK, *options], []
        self.directory.mkdir()
        self.log = self.directory / "log"
        self.scheduler = self._start_process(
            "scheduler", "--port", "0", "--scheduler-file", "address.json"
        )
        file = self.directory / "address.json"
        self.address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]

    def add_worker(self, threads=1, **environment):
        registered = self.log.read_text().count("Registered to")
        self.workers.append(
            self._start_process(
                "worker", self.address, "--no-nanny", "--nthreads", str(threads), **environment
            )
        )
        wait_until(lambda: self.log.read_text().count("Registered to") > registered)

    def _start_process(self, *arguments, **environment):
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "dask", *arguments, *self.options]
            return subprocess.Popen(
                command, cwd=self.directory, stdout=log, stderr=log, env=os.environ | environment
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()


class FileServer:
    """Serves the current directory from another process: GDAL holds the GIL for some requests."""

    def __enter__(self):
        command = [sys.executable, Path(__file__).with_name("server.py")]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.host = self._process.stdout.readline().strip()
        self.url = f"http://{self.host}"
        return self

    def pop_requests(self):
        """Return the status, the bytes sent and the path of each request since the last call."""
        lines = [line.split(" ", 2) for line in Path("requests").read_text().splitlines()]
        Path("requests").write_text("")
        return [(int(status), int(size), path) for status, size, path in lines]

    def fail_next_reads(self, read_count):
        """Answer the next reads with an error."""
        Path("failures").write_text(str(read_count))

    def __exit__(self, *_):
        self._process.kill()
        self.seen = self._process.communicate()[0]
