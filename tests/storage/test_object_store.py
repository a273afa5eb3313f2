import pytest

from leansvm.errors import InputError
from leansvm.storage.files import list_directory, read_bytes, resolve_file
from leansvm.storage.filesystem import get_filesystem
from leansvm.storage.object_store import create_s3_client, split_bucket_url
from leansvm.storage.paths import Location
from tests.storage.servers import Response, serve_bytes


def test_botocore_client_writes_key_that_obstore_reads(s3):
    file = s3 / "out[1]/a b%20+.tif"
    bucket, key = split_bucket_url(file)
    etag = create_s3_client().put_object(Bucket=bucket, Key=key, Body=b"data")["ETag"]
    assert read_bytes(file) == b"data"
    assert resolve_file(file).version == etag
    assert create_s3_client() is create_s3_client()


def test_directory_marker_is_not_listed(s3):
    for key in ("in/", "in/a.tif"):
        create_s3_client().put_object(Bucket=s3.name, Key=key, Body=b"")
    assert list_directory(s3 / "in") == {s3 / "in/a.tif": False}


def test_gcs_version_is_etag_of_json_api(gcs):
    bucket, server = gcs
    server.respond.objects["f"] = b"data", 1720889888465538
    expected = "CILF/7O+pIcDEAE="  # what the service gives for that generation
    assert get_filesystem(bucket).stat(bucket / "f").version == expected
    assert resolve_file(bucket / "f").version == expected


def test_bucket_in_another_region_is_redirected_once(start_server, set_variables):
    def respond(request):
        headers = {"x-amz-bucket-region": "us-west-2"}
        if "/us-west-2/" not in request.headers["Authorization"]:
            return Response(301, b"", headers)
        return serve_bytes(request, b"data", headers | {"ETag": '"1"'})

    server = start_server(respond)
    set_variables(AWS_ENDPOINT_URL=server.url, AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")
    assert read_bytes(Location("s3://western/f")) == b"data"
    server.requests.clear()
    assert read_bytes(Location("s3://western/f")) == b"data"
    assert len(server.requests) == 1


@pytest.mark.parametrize("key", ["a//b", "a/../b", "./a", "a\nb"])
def test_invalid_key_is_rejected(gcs, key):
    with pytest.raises(InputError, match="the key of"):
        read_bytes(gcs[0] / key)
