"""A loopback HTTP server with the latency and bandwidth of object storage.

Run as a script, it serves the directory in its argument. It prints its port, and then the method,
status and body size of each request.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryFile

_LATENCY = 0.05  # seconds before each response
_BYTES_PER_SECOND = 50e6  # on each connection
_SEND_SIZE = 1 << 20
_MAX_LOG_SIZE = 1 << 26
_POLL_INTERVAL = 0.05  # seconds


class ServerHandle:
    """The address and the traffic of the server process `child`, whose output is the file `log`."""

    def __init__(self, child, log):
        self._log = log
        while not self._read_log().endswith("\n"):
            if child.poll() is not None:
                raise RuntimeError(f"the server exited with status {child.returncode}")
            time.sleep(_POLL_INTERVAL)
        self._port = self._read_log().split()[0]
        self._read_line_count = 1

    def get_url(self, path):
        """Return the URL of `path`, a file in the served directory."""
        return f"http://127.0.0.1:{self._port}/{path.name}"

    def pop_traffic(self):
        """Return the number of requests and of body bytes since the last call."""
        requests = [line.split() for line in self._read_log().splitlines()[self._read_line_count :]]
        self._read_line_count += len(requests)
        return len(requests), sum(int(size) for method, _, size in requests if method == "GET")

    def _read_log(self):
        return os.pread(self._log.fileno(), _MAX_LOG_SIZE, 0).decode()


@contextmanager
def serve_directory(directory):
    """Serve `directory` from another process, and yield its `ServerHandle`.

    LEANSVM_SLOW_SERVER may name another script with this one's argument and output.
    """
    script = os.environ.get("LEANSVM_SLOW_SERVER", __file__)
    with (
        TemporaryFile() as log,
        subprocess.Popen([sys.executable, script, str(directory)], stdout=log) as child,
    ):
        try:
            yield ServerHandle(child, log)
        finally:
            child.kill()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Report any error but a client's disconnecting, which clients do when they finish."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        path, byte_range = self._send_headers()
        for start in byte_range[::_SEND_SIZE]:
            size = min(_SEND_SIZE, byte_range.stop - start)
            time.sleep(size / _BYTES_PER_SECOND)
            with path.open("rb") as stream:
                self.connection.sendfile(stream, start, size)

    def log_message(self, *_):
        """Suppress the default access log."""

    def _send_headers(self):
        """Send the status and the headers, and return the file and the byte range of the body."""
        time.sleep(_LATENCY)
        path = Path(sys.argv[1], self.path.partition("?")[0].lstrip("/"))
        status, byte_range, headers = HTTPStatus.NOT_FOUND, range(0), {}
        if path.is_file():
            stat = path.stat()
            status, byte_range = HTTPStatus.OK, range(stat.st_size)
            headers = {"ETag": f'"{stat.st_mtime_ns}"', "Accept-Ranges": "bytes"}
            if selection := _parse_range(self.headers.get("Range", "")):
                if byte_range := byte_range[selection]:
                    status, span = HTTPStatus.PARTIAL_CONTENT, f"{byte_range[0]}-{byte_range[-1]}"
                else:
                    status, span = HTTPStatus.RANGE_NOT_SATISFIABLE, "*"
                headers["Content-Range"] = f"bytes {span}/{stat.st_size}"
        os.write(1, f"{self.command} {status.value} {len(byte_range)}\n".encode())
        self.send_response(status)
        for name, value in (*headers.items(), ("Content-Length", len(byte_range))):
            self.send_header(name, value)
        self.end_headers()
        return path, byte_range


def _parse_range(header):
    """Return the slice for a Range `header` of `a-b`, `a-` or `-n` bytes, or else None."""
    if match := re.fullmatch(r"bytes=(\d+)-(\d*)", header):
        return slice(int(match[1]), int(match[2]) + 1 if match[2] else None)
    if match := re.fullmatch(r"bytes=-([1-9]\d*)", header):
        return slice(-int(match[1]), None)
    return None


if __name__ == "__main__":
    with _Server(("127.0.0.1", 0), _RequestHandler) as server:
        os.write(1, f"{server.server_port}\n".encode())
        server.serve_forever()
