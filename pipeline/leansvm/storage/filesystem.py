"""One interface to plain files on a disk, in a bucket or on an HTTP server."""

import logging
import os
import re
import shutil
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol
from urllib.parse import urlsplit
lazy from http.cookiejar import MozillaCookieJar

lazy import obstore
lazy import obstore.exceptions
lazy import requests
lazy import requests.adapters
lazy from obstore.store import ObjectStore

from leansvm.concurrency import map_concurrently, prefetch
from leansvm.errors import AccessDeniedError, InputError, NotFoundError, ReadError, WriteError
from leansvm.storage.paths import Location
lazy from leansvm.storage import environment, object_store

logger = logging.getLogger(__name__)

_MAX_BYTES_WITHOUT_RANGES = 32 << 20  # a file this small can be fetched whole
_UPLOAD_PART_BYTES = 16 << 20  # S3 allows 10,000 parts, and Azure 50,000


class FileStatus(NamedTuple):
    """A file's `size` in bytes, and its `version`: an ETag or date, or `st_mtime_ns` on a disk."""

    size: int
    version: str | int | None
    is_directory: bool = False


class RangeResponse(NamedTuple):
    """The `data` from offset `start` of a remote file, and the whole file's size and version."""

    data: bytes
    start: int
    size: int
    version: str | None

    def get_range(self, start: int, stop: int | None) -> bytes:
        """Return the data between the file offsets `start` and `stop`."""
        return self.data[start - self.start : None if stop is None else stop - self.start]


class FileSystem(Protocol):
    """Operations on plain files.

    Reads raise `NotFoundError`, `AccessDeniedError` or `ReadError`. Writes and deletions raise
    `WriteError`, whose message is only the reason.
    """

    def stat(self, location: Location) -> FileStatus:
        """Return the status of `location`. A non-empty prefix in a bucket is a directory."""

    def read_range(self, location: Location, start: int = 0, stop: int | None = None) -> bytes:
        """Return the bytes of `location` from `start` to `stop`, or to the end of the file."""

    def list(self, location: Location) -> dict[str, bool]:
        """Return all names in the directory `location`, each with whether it is a directory."""

    def put(
        self, location: Location, data: bytes | Iterable[bytes], *, durable: bool = False
    ) -> None:
        """Atomically replace `location` with `data`, which is streamed if it is an iterable.

        If `durable`, the data reaches the disk first. No parent directory is created.
        """

    def put_if(self, location: Location, data: bytes) -> bool:
        """Create `location` with `data` unless it exists, and return whether it was created."""

    def delete(self, location: Location, *, recursive: bool = False) -> None:
        """Delete `location` if it exists; if `recursive`, with everything below it."""


class LocalFileSystem:
    """The `FileSystem` of local paths."""

    def stat(self, location: Location) -> FileStatus:
        with translate_read_errors(path := Path(location.address)):
            status = path.stat()
        return FileStatus(status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))

    def read_range(self, location: Location, start: int = 0, stop: int | None = None) -> bytes:
        with translate_read_errors(path := Path(location.address)), path.open("rb") as stream:
            if start:  # a pipe cannot seek
                stream.seek(start)
            return stream.read(-1 if stop is None else max(stop - start, 0))

    def list(self, location: Location) -> dict[str, bool]:
        with translate_read_errors(path := Path(location.address)):
            return {child.name: child.is_dir() for child in path.iterdir()}

    def put(
        self, location: Location, data: bytes | Iterable[bytes], *, durable: bool = False
    ) -> None:
        path = Path(location.address)
        with _translate_write_errors(), replace_atomically(path, durable=durable) as stream:
            stream.writelines([data] if isinstance(data, bytes) else data)

    def put_if(self, location: Location, data: bytes) -> bool:
        with _translate_write_errors():
            try:
                with Path(location.address).open("xb") as stream:
                    stream.write(data)
            except FileExistsError:
                return False
        return True

    def delete(self, location: Location, *, recursive: bool = False) -> None:
        path = Path(location.address)
        with _translate_write_errors(), suppress(FileNotFoundError, NotADirectoryError):
            if recursive and path.is_dir(follow_symlinks=False):
                shutil.rmtree(path)
            else:
                path.unlink()


class RemoteFileSystem(ABC):
    """A file system whose responses give a file's size and version along with its bytes."""

    @abstractmethod
    def fetch_range(self, location: Location, start: int, stop: int | None) -> RangeResponse:
        """Fetch at least the existing bytes of `location` from `start` to `stop` in one request."""

    def read_range(self, location: Location, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        return self.fetch_range(location, start, stop).get_range(start, stop)


class BucketFileSystem(RemoteFileSystem):
    """The `FileSystem` of `s3://`, `gs://` and `az://` URLs. obstore retries failed requests."""

    def stat(self, location: Location) -> FileStatus:
        is_root = not object_store.split_bucket_url(location)[1]
        if not is_root:
            with suppress(NotFoundError):
                return self._stat_object(location)
        first_page = object_store.call_store(
            location, lambda store, key: next(iter(obstore.list(store, key, chunk_size=1)), None)
        )
        if not (first_page or is_root):
            raise NotFoundError(f"{location} does not exist")
        return FileStatus(0, None, is_directory=True)

    def fetch_range(self, location: Location, start: int, stop: int | None) -> RangeResponse:
        options: Any = {}
        if start or stop is not None:
            options["range"] = {"offset": start} if stop is None else (start, stop)

        def fetch(store: ObjectStore, key: str) -> RangeResponse:
            try:
                result = obstore.get(store, key, options=options)
                metadata, data = result.meta, bytes(result.bytes())
            except obstore.exceptions.GenericError as error:
                if object_store.get_http_status(error) != HTTPStatus.RANGE_NOT_SATISFIABLE:
                    raise
                metadata, data = obstore.head(store, key), b""  # the file ends before `start`
            version = object_store.get_object_version(location, metadata)
            return RangeResponse(data, start, metadata["size"], version)

        if not object_store.split_bucket_url(location)[1]:
            raise NotFoundError(f"{location} is a bucket; expected a file")
        return object_store.call_store(location, fetch)

    def list(self, location: Location) -> dict[str, bool]:
        prefix = object_store.split_bucket_url(location)[1]
        listing = object_store.call_store(location, obstore.list_with_delimiter)
        keys = {metadata["path"]: False for metadata in listing["objects"]}
        keys |= dict.fromkeys(listing["common_prefixes"], True)
        if prefix and not keys:
            raise NotFoundError(f"{location} does not exist")
        keys.pop(prefix, None)  # some tools mark a directory with an empty object
        return {key.rpartition("/")[2]: is_directory for key, is_directory in keys.items()}

    def put(
        self, location: Location, data: bytes | Iterable[bytes], *, durable: bool = False
    ) -> None:
        # obstore draws blocks inside its runtime, where producing one must not call obstore.
        source = data if isinstance(data, bytes) else prefetch((block for block in data), depth=1)

        def upload(store: ObjectStore, key: str) -> None:
            obstore.put(store, key, source, chunk_size=_UPLOAD_PART_BYTES, max_concurrency=4)

        object_store.call_store(location, upload, is_write=True)

    def put_if(self, location: Location, data: bytes) -> bool:
        def create(store: ObjectStore, key: str) -> bool:
            try:
                obstore.put(store, key, data, mode="create")
            except obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError:
                return False
            return True

        return object_store.call_store(location, create, is_write=True)

    def delete(self, location: Location, *, recursive: bool = False) -> None:
        def delete_keys(store: ObjectStore, key: str) -> None:
            keys = [key] if key else []
            if recursive:
                keys += [metadata["path"] for metadata in obstore.list(store, key).collect()]
            map_concurrently(lambda key: delete_key(store, key), keys)

        def delete_key(store: ObjectStore, key: str) -> None:
            with suppress(FileNotFoundError):
                obstore.delete(store, key)

        object_store.call_store(location, delete_keys, is_write=True)

    def _stat_object(self, location: Location) -> FileStatus:
        metadata = object_store.call_store(location, obstore.head)
        return FileStatus(metadata["size"], object_store.get_object_version(location, metadata))


class HttpFileSystem(RemoteFileSystem):
    """The read-only `FileSystem` of the HTTP server at `origin`.

    It uses requests, because obstore's HTTP store cannot log in through redirects, as NASA
    Earthdata requires: it keeps no cookies, and sends no password to a second host. It also
    rejects a server without range support.
    """

    def __init__(self, origin: str) -> None:
        self._retry_delays = environment.get_retry_policy().list_delays()
        self._renewed_urls: dict[str, str] = {}
        self._session = create_http_session(origin)
        self._send_options = get_send_options(self._session, origin)

    def stat(self, location: Location) -> FileStatus:
        response = self.fetch_range(location, 0, 1)  # a signature for GET is invalid for HEAD
        return FileStatus(response.size, response.version)

    def fetch_range(self, location: Location, start: int, stop: int | None) -> RangeResponse:
        headers = {}
        if start or stop is not None:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        for delay in self._retry_delays:
            try:
                return self._fetch_signed(location, headers)
            except ReadError as error:
                logger.debug("retrying in %g s: %s", delay, error)
                time.sleep(delay)
        return self._fetch_signed(location, headers)

    def list(self, location: Location) -> dict[str, bool]:
        raise InputError(f"the web server of {location} cannot list directories; name each file")

    def put(
        self, location: Location, data: bytes | Iterable[bytes], *, durable: bool = False
    ) -> None:
        raise WriteError("a web server is read-only")

    def put_if(self, location: Location, data: bytes) -> bool:
        raise WriteError("a web server is read-only")

    def delete(self, location: Location, *, recursive: bool = False) -> None:
        raise WriteError("a web server is read-only")

    def _fetch_signed(self, location: Location, headers: dict[str, str]) -> RangeResponse:
        """Fetch `location`, and renew its signature if the server rejects it."""
        url = location.address
        try:
            return self._fetch_url(self._renewed_urls.get(url, url), headers)
        except AccessDeniedError:
            if location.signer is None:
                raise
        logger.info("renewing the signature of %s", location)
        self._renewed_urls[url] = location.signer()
        return self._fetch_url(self._renewed_urls[url], headers)

    def _fetch_url(self, url: str, headers: dict[str, str]) -> RangeResponse:
        """Send one GET request for `url` with `headers`, following redirects."""
        timeout = environment.CONNECT_TIMEOUT, environment.READ_TIMEOUT
        try:
            request = self._session.prepare_request(requests.Request("GET", url, headers))
            if url.isascii() and " " not in url:
                request.url = url  # requoting could invalidate a signature
            with self._session.send(
                request, stream=True, timeout=timeout, **self._send_options
            ) as response:
                return _parse_response(url, response, is_ranged="Range" in headers)
        except requests.exceptions.InvalidURL:  # its message quotes the URL, password included
            raise InputError(f"cannot read {url}: the URL or the proxy's URL is invalid") from None
        except requests.exceptions.InvalidHeader:  # its message quotes the header's value
            raise InputError(f"cannot read {url}: a GDAL_HTTP_* header is invalid") from None
        except requests.exceptions.SSLError as error:
            raise InputError(f"cannot read {url}: {_get_root_cause(error)}") from None
        except requests.RequestException as error:
            raise ReadError(f"cannot read {url}: {_get_root_cause(error)}") from None


def get_filesystem(location: Location) -> FileSystem:
    """Return the file system of `location.address`."""
    return get_remote_filesystem(location) if location.is_remote else LocalFileSystem()


def get_remote_filesystem(location: Location) -> BucketFileSystem | HttpFileSystem:
    """Return the file system of the remote `location`."""
    if location.in_bucket:
        return BucketFileSystem()
    scheme, authority, *_ = urlsplit(location.address)
    return _create_http_filesystem(f"{scheme}://{authority}/", environment.get_client_key())


def read_if_exists(file: Location) -> bytes | None:
    """Return the content of `file`, or None if there is no such file."""
    try:
        return get_filesystem(file).read_range(file)
    except NotFoundError:
        return None


def list_names(directory: Location) -> list[str]:
    """Return all names in `directory`, or none if there is no such directory."""
    try:
        return list(get_filesystem(directory).list(directory))
    except NotFoundError:
        return []


def make_directory(directory: Location) -> None:
    """Create the local `directory` and its parents. A bucket has no directories to create."""
    if directory.path:
        with _translate_write_errors():
            directory.path.mkdir(parents=True, exist_ok=True)


@contextmanager
def replace_atomically(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a stream whose bytes replace `path` if the block succeeds.

    If `durable`, they reach the disk first, so that a power failure leaves one whole version.
    """
    partial_path = path.with_name(f".{path.name[:200]}.{os.urandom(4).hex()}.partial")
    try:
        with partial_path.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `NotFoundError` or `ReadError` that names `path`."""
    try:
        yield
    except FileNotFoundError, NotADirectoryError:
        raise NotFoundError(f"{path} does not exist") from None
    except OSError as error:
        raise ReadError(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(error.strerror or str(error)) from None


@lru_cache(64)
def _create_http_filesystem(origin: str, client_key: object) -> HttpFileSystem:
    try:
        return HttpFileSystem(origin)
    except OSError as error:
        raise InputError(f"cannot read a file that a GDAL_HTTP_* variable names: {error}") from None


def get_send_options(session: requests.Session, origin: str) -> dict[str, Any]:
    """Return the `proxies` and `verify` arguments of `session.send` for requests to `origin`."""
    is_unverified = environment.is_enabled("GDAL_HTTP_UNSAFESSL")
    verify = False if is_unverified else environment.get_ca_bundle()
    settings = session.merge_environment_settings(
        origin, proxies=environment.get_proxies(), stream=None, verify=verify, cert=None
    )
    return {"proxies": settings["proxies"], "verify": settings["verify"]}


def create_http_session(origin: str) -> requests.Session:
    """Return a session with the user's headers, cookies and login for `origin`.

    requests itself reads `.netrc` for any host that has no login yet, also after a redirect.
    """
    session = requests.Session()
    adapter = requests.adapters.HTTPAdapter(pool_maxsize=environment.MAX_CONNECTIONS)
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    session.headers["Accept-Encoding"] = "identity"  # or ranges would count compressed bytes
    session.headers.update(environment.get_http_headers())
    if login := environment.get_http_login(origin):
        session.auth = login
    elif "Authorization" in session.headers:
        session.auth = lambda request: request  # or `.netrc` would replace that header
    else:
        session.auth = environment.get_netrc_login(origin)
    if Path(cookie_path := os.environ.get("GDAL_HTTP_COOKIEFILE", "")).is_file():
        cookies = MozillaCookieJar()
        cookies.load(cookie_path, ignore_discard=True, ignore_expires=True)
        session.cookies.update(cookies)
    return session


def _parse_response(url: str, response: requests.Response, *, is_ranged: bool) -> RangeResponse:
    """Read the `response` for `url`. If `is_ranged`, the request had a Range header."""
    status, headers = response.status_code, response.headers
    is_large = int(headers.get("Content-Length", 0)) > _MAX_BYTES_WITHOUT_RANGES
    if status == HTTPStatus.OK and is_ranged and is_large:
        raise InputError(f"the server of {url} does not support range requests; download it first")
    data = b"".join(response.iter_content(None))  # also for an error, to reuse the connection
    version = headers.get("ETag") or headers.get("Last-Modified")
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise NotFoundError(f"{url} does not exist")
    if status == HTTPStatus.RANGE_NOT_SATISFIABLE:  # such as any range of an empty file
        return RangeResponse(b"", 0, 0, version)
    if status >= HTTPStatus.MULTIPLE_CHOICES:
        is_transient = status >= 500 or status in environment.RETRYABLE_STATUSES
        error_type = ReadError if is_transient else AccessDeniedError
        raise error_type(f"cannot read {url}: the server answers {status} {response.reason}")
    if not (match := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("Content-Range", ""))):
        return RangeResponse(data, 0, len(data), version)
    first, last, size = map(int, match.groups())
    if len(data) != last - first + 1:
        raise ReadError(
            f"cannot read {url}: the response has {len(data)} bytes; expected {last - first + 1}"
        )
    return RangeResponse(data, first, size, version)


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.__context__) if error.__context__ else error
