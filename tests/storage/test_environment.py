"""Each credential, proxy and certificate setting in the manual reaches the server."""

import base64
import ipaddress
import json
import logging
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from leansvm.errors import AccessDeniedError, InputError
from leansvm.storage.files import read_bytes
from leansvm.storage.object_store import create_s3_client
from leansvm.storage.paths import Location
from tests.storage.servers import Response, serve_bytes

BASIC_LOGIN = "Basic YW5uOnB3"  # ann:pw
AZURE_KEY = base64.b64encode(b"s3cret").decode()
AWS_KEYS = {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "s3cret"}


def serve_data(request):
    return serve_bytes(request, b"data")


@pytest.fixture
def data_server(start_server):
    return start_server(serve_data)


@pytest.fixture(scope="module")
def private_key():
    return rsa.generate_private_key(65537, 2048)


def encode_private_key(key):
    encoding, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, key_format, serialization.NoEncryption())


def capture_request(server, url):
    """Read `url`, and return the last request that `server` received."""
    assert read_bytes(Location(url)) == b"data"
    return server.requests[-1]


@pytest.mark.parametrize(
    ("variable", "value", "header", "expected"),
    [
        ("GDAL_HTTP_HEADERS", "X-A: 1, 2,X-Token: abc", "X-Token", "abc"),
        ("GDAL_HTTP_HEADERS", "X-A: 1, 2,X-Token: abc", "X-A", "1, 2"),
        ("GDAL_HTTP_HEADER_FILE", "headers", "X-Token", "abc"),
        ("GDAL_HTTP_BEARER", "abc", "Authorization", "Bearer abc"),
        ("GDAL_HTTP_COOKIE", "a=1", "Cookie", "a=1"),
        ("GDAL_HTTP_COOKIEFILE", "cookies", "Cookie", "a=1"),
        ("GDAL_HTTP_USERPWD", "ann:pw", "Authorization", BASIC_LOGIN),
        ("NETRC", "netrc", "Authorization", BASIC_LOGIN),
        ("GDAL_HTTP_NETRC_FILE", "netrc", "Authorization", BASIC_LOGIN),
    ],
)
def test_http_variable_sets_header(data_server, monkeypatch, variable, value, header, expected):
    Path("headers").write_text("X-Token: abc\n")
    Path("netrc").write_text("machine 127.0.0.1 login ann password pw")
    Path("cookies").write_text("# Netscape HTTP Cookie File\n127.0.0.1\tFALSE\t/\tFALSE\t\ta\t1\n")
    assert capture_request(data_server, f"{data_server.url}/f").headers[header] is None
    monkeypatch.setenv(variable, value)
    assert capture_request(data_server, f"{data_server.url}/f").headers[header] == expected


def test_url_login_and_token_override_netrc(data_server, set_variables):
    Path(".netrc").write_text("machine 127.0.0.1 login bob password other")
    request = capture_request(data_server, f"http://ann:p%77@{data_server.host}/f")
    assert request.headers["Authorization"] == BASIC_LOGIN
    set_variables(GDAL_HTTP_BEARER="abc")
    request = capture_request(data_server, f"{data_server.url}/f")
    assert request.headers["Authorization"] == "Bearer abc"


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/bucket/f", "s3://bucket/f"])
@pytest.mark.parametrize("variable", ["http_proxy", "GDAL_HTTP_PROXY"])
def test_proxy_receives_request_and_login(data_server, set_variables, variable, url):
    set_variables(AWS_ENDPOINT_URL="http://127.0.0.1:9", **AWS_KEYS)
    if variable == "http_proxy":
        set_variables(http_proxy=f"http://ann:pw@{data_server.host}")
    else:
        set_variables(GDAL_HTTP_PROXY=data_server.host, GDAL_HTTP_PROXYUSERPWD="ann:pw")
    request = capture_request(data_server, url)
    assert request.target == "http://127.0.0.1:9/bucket/f"
    assert request.headers["Proxy-Authorization"] == BASIC_LOGIN


@pytest.mark.parametrize("url", ["https://127.0.0.1:9/f", "s3://bucket/f"])
@pytest.mark.parametrize("variable", ["https_proxy", "GDAL_HTTP_PROXY"])
def test_proxy_receives_tls_tunnel_request(start_server, set_variables, variable, url):
    proxy = start_server(lambda request: Response(502))
    set_variables(AWS_ENDPOINT_URL="https://127.0.0.1:9", **AWS_KEYS, **{variable: proxy.url})
    with pytest.raises(InputError):
        read_bytes(Location(url))
    assert proxy.requests[0][:2] == ("CONNECT", "127.0.0.1:9")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("CURL_CA_BUNDLE", "ca.pem"), ("SSL_CERT_FILE", "ca.pem"), ("GDAL_HTTP_UNSAFESSL", "YES")],
)
@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_own_certificate_needs_variable(start_server, set_variables, private_key, variable, value):
    name = x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, private_key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(private_key, hashes.SHA256())
    )
    Path("ca.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    Path("key.pem").write_bytes(encode_private_key(private_key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.pem", "key.pem")
    server = start_server(serve_data, ssl_context=context)
    set_variables(AWS_ENDPOINT_URL=server.url, GDAL_HTTP_MAX_RETRY="0", **AWS_KEYS)
    urls = f"{server.url}/f", "s3://bucket/f"
    for url in urls:
        with pytest.raises(InputError, match=r"(?i)certificate"):
            read_bytes(Location(url))
    set_variables(**{variable: value})
    for url in urls:
        capture_request(server, url)


@pytest.mark.parametrize(
    ("variables", "expected_scope"),
    [
        ({}, "default/eu-west-1"),
        ({"AWS_PROFILE": "work"}, "work/ap-south-1"),
        (AWS_KEYS | {"AWS_REGION": "us-west-2"}, "variable/us-west-2"),
    ],
)
def test_both_s3_clients_use_aws_configuration(
    data_server, set_variables, variables, expected_scope
):
    Path(".aws").mkdir()
    Path(".aws/credentials").write_text(
        "[default]\naws_access_key_id = default\naws_secret_access_key = s3cret\n"
        "[work]\naws_access_key_id = work\naws_secret_access_key = s3cret\n"
    )
    Path(".aws/config").write_text(
        f"[default]\nregion = eu-west-1\nendpoint_url = {data_server.url}\n"
        f"[profile work]\nregion = ap-south-1\nendpoint_url = {data_server.url}\n"
    )
    set_variables(**variables)
    capture_request(data_server, "s3://bucket/f")
    create_s3_client().head_object(Bucket="bucket", Key="f")
    for request in data_server.requests:
        key, _, region, *_ = request.headers["Authorization"].partition("Credential=")[2].split("/")
        assert (request.path, f"{key}/{region}") == ("/bucket/f", expected_scope)


@pytest.mark.parametrize(
    ("variable", "value", "header", "expected"),
    [
        ("AWS_SESSION_TOKEN", "abc", "x-amz-security-token", "abc"),
        ("AWS_REQUEST_PAYER", "requester", "x-amz-request-payer", "requester"),
        ("AWS_NO_SIGN_REQUEST", "YES", "Authorization", None),
    ],
)
def test_s3_variable_sets_header(data_server, set_variables, variable, value, header, expected):
    set_variables(AWS_S3_ENDPOINT=data_server.host, AWS_HTTPS="NO", **AWS_KEYS, **{variable: value})
    capture_request(data_server, "s3://bucket/f")
    create_s3_client().head_object(Bucket="bucket", Key="f")
    assert [request.headers[header] for request in data_server.requests] == [expected] * 2


def test_gdal_s3_endpoint_overrides_aws_variable(data_server, set_variables):
    set_variables(AWS_S3_ENDPOINT=data_server.url, AWS_ENDPOINT_URL_S3="http://127.0.0.1:9")
    set_variables(**AWS_KEYS)
    assert capture_request(data_server, "s3://bucket/f").path == "/bucket/f"


def test_missing_s3_credentials_are_denied_without_request(data_server, set_variables):
    set_variables(AWS_ENDPOINT_URL=data_server.url)
    with pytest.raises(AccessDeniedError, match="check the credentials"):
        read_bytes(Location("s3://bucket/f"))
    assert not data_server.requests


def test_gcs_signs_with_service_account_unless_disabled(data_server, set_variables, private_key):
    account = {
        "type": "service_account",
        "client_email": "ann@example.invalid",
        "private_key_id": "1",
        "private_key": encode_private_key(private_key).decode(),
    }
    Path("account.json").write_text(json.dumps(account))
    set_variables(
        STORAGE_EMULATOR_HOST=data_server.url, GOOGLE_APPLICATION_CREDENTIALS="account.json"
    )
    claims = capture_request(data_server, "gs://bucket/f").headers["Authorization"].split(".")[1]
    assert json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"] == account["client_email"]
    set_variables(GS_NO_SIGN_REQUEST="YES")
    assert capture_request(data_server, "gs://bucket/f").headers["Authorization"] is None


def test_azure_connection_string_gives_key_or_sas(data_server, set_variables):
    endpoint = f"BlobEndpoint={data_server.url}/ann"
    set_variables(
        AZURE_STORAGE_CONNECTION_STRING=f"AccountName=ann;AccountKey={AZURE_KEY};{endpoint}"
    )
    request = capture_request(data_server, "az://container/f")
    assert request.path == "/ann/container/f"
    assert request.headers["Authorization"].startswith("SharedKey ann:")
    set_variables(AZURE_STORAGE_CONNECTION_STRING=f"{endpoint};SharedAccessSignature=sv=1&sig=a%2B")
    assert capture_request(data_server, "az://container/f").query == {"sv": "1", "sig": "a+"}


def test_azure_signs_with_account_key_unless_disabled(data_server, set_variables):
    set_variables(
        AZURE_STORAGE_ENDPOINT=data_server.url,
        AZURE_STORAGE_ACCOUNT="ann",
        AZURE_STORAGE_ACCESS_KEY=AZURE_KEY,
    )
    request = capture_request(data_server, "az://container/f")
    assert request.headers["Authorization"].startswith("SharedKey ann:")
    set_variables(AZURE_NO_SIGN_REQUEST="YES")
    assert capture_request(data_server, "az://container/f").headers["Authorization"] is None


@pytest.mark.parametrize("status", [403, 404, 503, None])
@pytest.mark.parametrize("url", ["http://ann:s3cret@{}/f?sig=s3cret", "s3://b/f", "az://c/f"])
def test_errors_and_logs_hold_no_credentials(start_server, set_variables, caplog, url, status):
    server = start_server(lambda request: Response(status, b"<Token>s3cret</Token>"))
    host = server.host if status else "127.0.0.1:9"
    set_variables(
        AWS_ENDPOINT_URL=f"http://{host}",
        AWS_SESSION_TOKEN="s3cret",
        AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint=http://{host};SharedAccessSignature=sig=s3cret",
        **AWS_KEYS,
    )
    with caplog.at_level(logging.DEBUG, "leansvm"), pytest.raises(InputError) as raised:
        read_bytes(Location(url.format(host)))
    assert "s3cret" not in f"{raised.value} {caplog.text}"


@pytest.mark.parametrize(
    ("url", "variable", "value", "expected"),
    [
        ("http://127.0.0.1:9/f", "GDAL_HTTP_MAX_RETRY", "many", "GDAL_HTTP_MAX_RETRY is 'many'"),
        ("http://127.0.0.1:9/f", "GDAL_HTTP_HEADER_FILE", "absent", "absent"),
        ("http://127.0.0.1:9/f", "GDAL_HTTP_BEARER", "s3cret\nx", "header is invalid"),
        ("http://127.0.0.1:9/f", "CURL_CA_BUNDLE", "absent", "127.0.0.1"),
        ("s3://b/f", "AWS_PROFILE", "absent", "absent"),
        ("s3://b/f", "CURL_CA_BUNDLE", "absent", "absent"),
        ("s3://b/f", "GDAL_HTTP_PROXY", "ann:s3cret@127.0.0.1:port", "s3://b/f"),
        ("az://c/f", "AZURE_STORAGE_ACCESS_KEY", "s3cret!", "az://c/f"),
    ],
)
def test_invalid_setting_is_an_input_error(set_variables, url, variable, value, expected):
    set_variables(AWS_ENDPOINT_URL="http://127.0.0.1:9", **AWS_KEYS)
    set_variables(AZURE_STORAGE_ENDPOINT="http://127.0.0.1:9", AZURE_STORAGE_ACCOUNT="ann")
    set_variables(**{variable: value})
    with pytest.raises(InputError, match=expected) as raised:
        read_bytes(Location(url))
    assert "s3cret" not in str(raised.value)
