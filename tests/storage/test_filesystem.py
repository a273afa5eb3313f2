from pathlib import Path

import pytest

from leansvm.concurrency import map_concurrently
from leansvm.errors import AccessDeniedError, InputError, NotFoundError, ReadError, WriteError
from leansvm.storage.filesystem import get_filesystem
from leansvm.storage.paths import Location
from tests.storage.servers import LAST_MODIFIED, Response, serve_bytes

DATA = b"0123456789"


def read_url(url, *, signer=None):
    location = Location(url, signer=signer)
    return get_filesystem(location).read_range(location, 2, 5)


@pytest.mark.parametrize("name", ["out[1]", "a b%20c+é#?.tif"])
def test_put_then_stat_read_list_and_delete(root, name):
    filesystem, file = get_filesystem(root), root / name
    filesystem.put(file, DATA, durable=True)
    status = filesystem.stat(file)
    assert (status.size, status.is_directory) == (len(DATA), False) and status.version
    assert filesystem.stat(root).is_directory
    assert filesystem.list(root) == {name: False}
    for start, stop in [(0, None), (3, None), (2, 5), (4, 4), (8, 99), (20, 30)]:
        assert filesystem.read_range(file, start, stop) == DATA[start:stop]
    filesystem.delete(file)
    filesystem.delete(file)
    for operation in (filesystem.stat, filesystem.read_range, filesystem.list):
        with pytest.raises(NotFoundError, match="does not exist"):
            operation(file)


def test_put_streams_iterable_atomically(root):
    def fail_midway():
        yield DATA
        raise ReadError("the source failed")

    filesystem, file = get_filesystem(root), root / "file"
    filesystem.put(file, iter([b"ab", b"", b"cd"]))
    with pytest.raises(ReadError, match="the source failed"):
        filesystem.put(file, fail_midway())
    assert filesystem.read_range(file) == b"abcd"
    assert filesystem.list(root) == {"file": False}


def test_put_if_keeps_existing_file(root):
    filesystem, file = get_filesystem(root), root / "lock"
    assert [filesystem.put_if(file, data) for data in (b"first", b"second")] == [True, False]
    assert filesystem.read_range(file) == b"first"


def test_concurrent_put_if_has_one_winner(gcs):
    for file in (Location.parse("lock"), gcs[0] / "lock"):
        results = map_concurrently(lambda _, f=file: get_filesystem(f).put_if(f, b""), range(8))
        assert results.count(True) == 1


def test_recursive_delete_keeps_names_with_same_prefix(root):
    filesystem = get_filesystem(root)
    if root.path:
        Path(root.path, "out[1]/deep").mkdir(parents=True)
    for name in ("out[1]/.hidden", "out[1]/deep/a", "out[1].tif", "out1"):
        filesystem.put(root / name, b"")
    assert filesystem.list(root / "out[1]") == {".hidden": False, "deep": True}
    filesystem.delete(root / "out[1]", recursive=True)
    filesystem.delete(root / "out[1]", recursive=True)
    assert filesystem.list(root) == {"out[1].tif": False, "out1": False}


def test_write_error_gives_only_reason(s3):
    for file, expected in [
        (Location.parse("absent/file"), "No such file or directory"),
        (Location(f"{s3}-absent/file"), "the bucket does not exist"),
        (Location("http://127.0.0.1:9/file"), "a web server is read-only"),
    ]:
        for operation in (get_filesystem(file).put, get_filesystem(file).put_if):
            with pytest.raises(WriteError, match=f"^{expected}$"):
                operation(file, DATA)


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize(
    ("status", "expected_error", "expected_request_count"),
    [(404, NotFoundError, 1), (403, AccessDeniedError, 1), (503, ReadError, 3)],
)
def test_only_transient_failures_are_retried(
    start_server, set_variables, scheme, status, expected_error, expected_request_count
):
    server = start_server(lambda request: Response(status))
    set_variables(AWS_ENDPOINT_URL=server.url, AWS_NO_SIGN_REQUEST="YES", GDAL_HTTP_MAX_RETRY="2")
    with pytest.raises(expected_error, match=r"f\.tif"):
        read_url(f"{server.url if scheme == 'http' else 's3://bucket'}/f.tif")
    assert len(server.requests) == expected_request_count


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_retry_recovers_from_error_and_truncated_body(start_server, set_variables, scheme):
    def respond(request):
        response = serve_bytes(request, DATA)
        truncated = Response(206, response.body[:1], response.headers | {"Content-Length": 3})
        return {1: Response(503), 2: truncated}.get(len(server.requests), response)

    server = start_server(respond)
    set_variables(AWS_ENDPOINT_URL=server.url, AWS_NO_SIGN_REQUEST="YES")
    assert read_url(f"{server.url if scheme == 'http' else 's3://bucket'}/f") == DATA[2:5]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"ETag": 'W/"a"', "Last-Modified": LAST_MODIFIED}, 'W/"a"'),
        ({"Last-Modified": LAST_MODIFIED}, LAST_MODIFIED),
        ({}, None),
    ],
)
def test_http_version_is_verbatim_etag_or_date(start_server, headers, expected):
    file = Location(start_server(lambda request: serve_bytes(request, DATA, headers)).url + "/f")
    assert get_filesystem(file).stat(file) == (len(DATA), expected, False)


def test_server_without_ranges_serves_only_small_files(start_server):
    server = start_server(lambda request: Response(200, DATA))
    assert read_url(f"{server.url}/f") == DATA[2:5]
    server.respond = lambda request: Response(200, b"", {"Content-Length": 1 << 30})
    with pytest.raises(InputError, match="download it first"):
        read_url(f"{server.url}/f")


def test_signed_url_is_sent_verbatim(start_server):
    server = start_server(lambda request: serve_bytes(request, DATA))
    target = "/a%2Bb%7E.tif?sig=a%2Fb%3D&st=10%3A00+x"
    read_url(server.url + target)
    assert server.requests[0].target == target


def test_rejected_signature_is_renewed_once(start_server):
    server = start_server(
        lambda request: serve_bytes(request, DATA) if request.query["sig"] == "2" else Response(403)
    )
    for _ in range(2):
        assert read_url(f"{server.url}/f?sig=1", signer=lambda: f"{server.url}/f?sig=2")
    assert [request.query["sig"] for request in server.requests] == ["1", "2", "2"]


def test_login_through_redirects_uses_netrc_and_keeps_cookie(start_server):
    """NASA Earthdata redirects to a login host, and then sets a session cookie."""

    def serve_data(request):
        if request.path == "/callback":
            return Response(302, b"", {"Location": "/f", "Set-Cookie": "session=1"})
        if request.headers["Cookie"] == "session=1":
            return serve_bytes(request, DATA)
        return Response(302, b"", {"Location": f"{login_server.url}/login"})

    def serve_login(request):
        if request.headers["Authorization"] != "Basic YW5uOnB3":
            return Response(401)
        return Response(302, b"", {"Location": f"{data_server.url}/callback"})

    data_server, login_server = start_server(serve_data), start_server(serve_login)
    Path(".netrc").write_text("machine 127.0.0.1 login ann password pw")
    Path(".netrc").chmod(0o600)
    for _ in range(2):
        assert read_url(f"{data_server.url}/f") == DATA[2:5]
    assert len(login_server.requests) == 1


def test_redirect_to_another_server_drops_token(start_server, set_variables):
    target = start_server(lambda request: serve_bytes(request, DATA))
    origin = start_server(lambda request: Response(302, b"", {"Location": f"{target.url}/f"}))
    set_variables(GDAL_HTTP_BEARER="abc")
    assert read_url(f"{origin.url}/f") == DATA[2:5]
    assert target.requests[0].headers["Authorization"] is None
