"""Servers in a thread of the test's process, on loopback, which record their requests."""

import hashlib
import itertools
import os
import re
import threading
from collections.abc import Mapping
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import MappingProxyType
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from leansvm.storage.paths import Location

LAST_MODIFIED = "Sat, 13 Jul 2024 16:58:08 GMT"


class Request(NamedTuple):
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


class Response(NamedTuple):
    status: int
    body: bytes = b""
    headers: Mapping[str, object] = MappingProxyType({})


class MockServer(ThreadingHTTPServer):
    """Answers each request with `respond(request)`, over TLS if it has an `ssl_context`."""

    request_queue_size = 256

    def __init__(self, respond, *, ssl_context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.requests = respond, []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if ssl_context else 'http'}://{self.host}"
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        response = self.server.respond(request)
        self.send_response(response.status)
        for name, value in {"Content-Length": len(response.body), **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    do_CONNECT = do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def serve_bytes(request, data, headers=None):
    """Return the response to `request` for a file of `data`, honouring its Range header."""
    if headers is None:
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', "Last-Modified": LAST_MODIFIED}
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")):
        return Response(200, data, headers)
    first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
    if first >= len(data):
        return Response(416, b"", headers | {"Content-Range": f"bytes */{len(data)}"})
    content_range = f"bytes {first}-{last}/{len(data)}"
    return Response(206, data[first : last + 1], headers | {"Content-Range": content_range})


class GcsService:
    """The part of Google Cloud Storage's XML API that obstore uses, for one bucket in memory.

    `objects` maps each key to its data and generation, and `uploads` each unfinished multipart
    upload to its parts.
    """

    def __init__(self):
        self.objects, self.uploads = {}, {}
        self._generations, self._lock = itertools.count(1), threading.Lock()

    def __call__(self, request):
        key = request.path.lstrip("/").partition("/")[2]
        with self._lock:
            if {"uploads", "uploadId"} & request.query.keys():
                return self._handle_multipart(request, key)
            if not key:
                return self._list_objects(request.query)
            if request.method == "PUT":
                if request.headers["x-goog-if-generation-match"] == "0" and key in self.objects:
                    return Response(412)
                return self._put_object(key, request.body)
            if key not in self.objects:
                return Response(404)
            if request.method == "DELETE":
                del self.objects[key]
                return Response(204)
            return serve_bytes(request, self.objects[key][0], self._get_headers(key))

    def _get_headers(self, key):
        generation = self.objects[key][1]
        headers = {"ETag": f'"{generation}"', "x-goog-generation": generation}
        return headers | {"Last-Modified": LAST_MODIFIED}

    def _put_object(self, key, data, body=""):
        self.objects[key] = data, next(self._generations)
        return Response(200, body.encode(), self._get_headers(key))

    def _list_objects(self, query):
        prefix, elements = query.get("prefix", ""), {}
        for key, (data, _) in sorted(self.objects.items()):
            if not key.startswith(prefix):
                continue
            name, separator, _ = key.removeprefix(prefix).partition("/")
            if separator and "delimiter" in query:
                element = f"<Prefix>{escape(prefix + name)}/</Prefix>"
                elements[f"{name}/"] = f"<CommonPrefixes>{element}</CommonPrefixes>"
            else:
                elements[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>"
                    "<LastModified>2024-07-13T16:58:08Z</LastModified></Contents>"
                )
        body = "".join(sorted(elements.values()))
        return Response(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def _handle_multipart(self, request, key):
        upload_id = request.query.get("uploadId") or os.urandom(4).hex()
        if "uploads" in request.query:
            self.uploads[upload_id] = {}
            return Response(200, f"<Result><UploadId>{upload_id}</UploadId></Result>".encode())
        if request.method == "PUT":
            self.uploads[upload_id][int(request.query["partNumber"])] = request.body
            return Response(200, b"", {"ETag": '"part"'})
        parts = self.uploads.pop(upload_id)
        if request.method == "DELETE":
            return Response(204)
        data = b"".join(parts[number] for number in sorted(parts))
        return self._put_object(key, data, '<Result><ETag>"object"</ETag></Result>')


@contextmanager
def serve_gcs_bucket(monkeypatch):
    """Yield a new `gs://` bucket and its server, which child processes reach too."""
    with MockServer(GcsService()) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "loopback")  # or obstore asks a metadata service
        yield Location.parse(f"gs://b{os.urandom(6).hex()}"), server
