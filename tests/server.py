"""An HTTP server of the current directory on loopback, with ranges and a STAC API of `items.json`.

It prints its address, and then each Authorization header that it receives. It appends each
request to the file `requests`. Other files control its responses:

- `failures` holds the number of further GET requests to answer with 503.
- `NAME.answer` holds the status to answer for NAME, or `cut` to send only half of each body.
- `required` holds text that every request must have in its URL or headers, or else get 403.

It also serves the directory as the S3 bucket `bucket`, for reading.
"""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from urllib.parse import unquote, urlsplit

FAILURE_COUNT_PATH = Path("failures")
REQUIRED_TEXT_PATH = Path("required")
LOG_PATH = Path("requests")
PAGE_SIZE = 2

_lock = Lock()


def _consume_failure():
    """Return whether this request must fail, and if so decrement the failure count."""
    with _lock:
        if not FAILURE_COUNT_PATH.exists():
            return False
        if failure_count := int(FAILURE_COUNT_PATH.read_text() or 0):
            FAILURE_COUNT_PATH.write_text(str(failure_count - 1))
        return bool(failure_count)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = unquote(urlsplit(self.path).path).lstrip("/").removeprefix("bucket/")
        path, override_path = Path(name), Path(f"{name}.answer")
        override = override_path.read_text() if override_path.exists() else None
        if self.headers["Authorization"]:
            print(self.headers["Authorization"], self.path, flush=True)  # noqa: T201
        if name.rstrip("/") == "stac":
            return self._send_json(self._build_landing_page())
        required_text = REQUIRED_TEXT_PATH.read_text() if REQUIRED_TEXT_PATH.exists() else ""
        if required_text not in f"{self.path} {self.headers}":
            return self._send_response(403)
        if override not in (None, "cut"):
            return self._send_response(int(override))
        if not path.is_file():
            return self._send_response(404)
        if self.command == "GET" and _consume_failure():
            return self._send_response(503)
        return self._send_file(path, truncate=override == "cut")

    do_HEAD = do_GET

    def do_POST(self):
        search = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        first_date, _, last_date = search.get("datetime", "0/9").partition("/")
        west, south, east, north = search.get("bbox", (-180, -90, 180, 90))
        items = [
            item
            for item in json.loads(Path("items.json").read_text())
            if first_date[:10] <= item["properties"]["datetime"][:10] <= last_date[:10]
            and west <= item["bbox"][2] and item["bbox"][0] <= east
            and south <= item["bbox"][3] and item["bbox"][1] <= north
        ]  # fmt: skip
        start = search.get("start", 0)
        stop = start + PAGE_SIZE
        next_link = self._build_link("next") | {"body": search | {"start": stop}}
        links = [next_link] if stop < len(items) else []
        self._send_json(
            {"type": "FeatureCollection", "features": items[start:stop], "links": links}
        )

    def log_message(self, *_):
        pass

    def _build_landing_page(self):
        conformance_classes = ("core", "item-search", "item-search#query")
        return {
            "type": "Catalog",
            "id": "loopback",
            "description": "",
            "stac_version": "1.0.0",
            "conformsTo": [
                f"https://api.stacspec.org/v1.0.0/{name}" for name in conformance_classes
            ],
            "links": [self._build_link("search")],
        }

    def _build_link(self, relation):
        href = f"http://{self.headers['Host']}/stac/search"
        return {"rel": relation, "href": href, "type": "application/geo+json", "method": "POST"}

    def _send_file(self, path, *, truncate):
        data, headers = path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return self._send_response(200, data, headers, truncate=truncate)
        first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
        if first >= len(data):
            return self._send_response(416, headers=headers)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self._send_response(206, data[first : last + 1], headers, truncate=truncate)

    def _send_json(self, value):
        self._send_response(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send_response(self, status, body=b"", headers=None, *, truncate=False):
        sent_body = b"" if self.command == "HEAD" else body[: len(body) // (2 if truncate else 1)]
        with _lock, LOG_PATH.open("a") as log:
            log.write(f"{status} {len(sent_body)} {urlsplit(self.path).path}\n")
        self.send_response(status)
        for name, value in ((headers or {}) | {"Accept-Ranges": "bytes"}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(sent_body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    with _Server(("127.0.0.1", 0), _Handler) as server:
        print(f"127.0.0.1:{server.server_port}", flush=True)  # noqa: T201
        server.serve_forever()
