"""The settings for remote storage, from the variables that GDAL and the clouds' own tools read."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
lazy import netrc

lazy import botocore.exceptions
lazy import botocore.session

from leansvm.errors import InputError

CONNECT_TIMEOUT = 20
"""Seconds to wait for a connection."""
READ_TIMEOUT = 60
"""Seconds to wait for the next bytes of a response."""
MAX_CONNECTIONS = 64
"""Connections to keep open to each server: as many as there may be concurrent requests."""
RETRYABLE_STATUSES = 408, 425, 429, 500, 502, 503, 504
"""HTTP statuses of transient failures."""

_SETTING_NAME = re.compile(
    r"(GDAL_HTTPS?|AWS|GS|GOOGLE|AZURE|STORAGE_EMULATOR)_\w+"
    r"|\w+_PROXY|\w*CA_BUNDLE|SSL_CERT_FILE|NETRC|HOME",
    re.IGNORECASE,
)
_HEADER_PREFIXES = {
    "GDAL_HTTP_BEARER": "Authorization: Bearer",
    "GDAL_HTTP_COOKIE": "Cookie:",
    "GDAL_HTTP_USERAGENT": "User-Agent:",
}


class RetryPolicy(NamedTuple):
    """Exponential backoff, with delays in seconds.

    With the defaults, a service that fails 2% of requests fails one read in 300 million.
    """

    retry_count: int = 4
    initial_delay: float = 0.05
    multiplier: float = 3
    max_delay: float = 15

    def list_delays(self) -> list[float]:
        """Return the delay before each retry."""
        delays, delay = [], self.initial_delay
        for _ in range(self.retry_count):
            delays.append(delay)
            delay = min(delay * self.multiplier, self.max_delay)
        return delays


def get_client_key() -> tuple[object, ...]:
    """Return a cache key for clients, which changes with any setting and in a forked process."""
    names = (name for name in os.environ if _SETTING_NAME.fullmatch(name))
    return os.getpid(), *((name, os.environ.get(name)) for name in names)


def is_enabled(name: str, *, default: bool = False) -> bool:
    """Return whether the variable `name` is true in GDAL's sense, or `default` if it is unset."""
    value = os.environ.get(name)
    return default if value is None else value.upper() in ("YES", "TRUE", "ON", "1")


def get_retry_policy() -> RetryPolicy:
    """Return the policy that `GDAL_HTTP_MAX_RETRY` and `GDAL_HTTP_RETRY_DELAY` set."""
    default = RetryPolicy()
    retry_count = int(_get_number("GDAL_HTTP_MAX_RETRY", default.retry_count))
    delay = _get_number("GDAL_HTTP_RETRY_DELAY", default.initial_delay)
    return RetryPolicy(retry_count, delay, max_delay=max(delay, default.max_delay))


def get_proxies() -> dict[str, str]:
    """Return the proxy URL that GDAL's variables set for each scheme.

    Every client reads `http_proxy`, `https_proxy` and `no_proxy` itself.
    """
    http_proxy = os.environ.get("GDAL_HTTP_PROXY")
    https_proxy = os.environ.get("GDAL_HTTPS_PROXY", http_proxy)
    login = os.environ.get("GDAL_HTTP_PROXYUSERPWD")
    proxies = {}
    for scheme, proxy in (("http", http_proxy), ("https", https_proxy)):
        if proxy:
            protocol, _, host = proxy.rpartition("://")
            proxies[scheme] = f"{protocol or 'http'}://{f'{login}@' if login else ''}{host}"
    return proxies


def get_ca_bundle() -> str | None:
    """Return the path of the user's own CA certificates."""
    names = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"
    return next(filter(None, map(os.environ.get, names)), None)


def get_http_headers() -> dict[str, str]:
    """Return the headers that the user has set for every HTTP request, such as a token."""
    header_list = os.environ.get("GDAL_HTTP_HEADERS", "")
    if "\r\n" in header_list:
        lines = header_list.splitlines()
    else:  # a comma starts another header only if a name follows it
        lines = [line.strip(' "') for line in re.split(r',(?=\s*"?[\w-]+:)', header_list)]
    if path := os.environ.get("GDAL_HTTP_HEADER_FILE"):
        lines += Path(path).read_text().splitlines()
    for name, prefix in _HEADER_PREFIXES.items():
        if name in os.environ:
            lines.append(f"{prefix} {os.environ[name]}")
    fields = (line.partition(":") for line in lines)
    return {name.strip(): value.strip() for name, separator, value in fields if separator}


def get_http_login(url: str) -> tuple[str, str] | None:
    """Return the user and password in `url`, or else those in `GDAL_HTTP_USERPWD`."""
    parts = urlsplit(url)
    if parts.password is not None:
        return unquote(parts.username or ""), unquote(parts.password)
    if (login := os.environ.get("GDAL_HTTP_USERPWD")) is not None:
        return login.partition(":")[::2]
    return None


def get_netrc_login(url: str) -> tuple[str, str] | None:
    """Return the user and password that `GDAL_HTTP_NETRC_FILE` has for the host of `url`."""
    if not (path := os.environ.get("GDAL_HTTP_NETRC_FILE")):
        return None
    try:
        entry = netrc.netrc(path).authenticators(urlsplit(url).hostname or "")
    except netrc.NetrcParseError as error:  # its message may quote a password
        raise InputError(f"GDAL_HTTP_NETRC_FILE {path} is invalid at line {error.lineno}") from None
    return entry[::2] if entry else None


def get_s3_endpoint() -> str | None:
    """Return the URL of the user's own S3 service, or None for Amazon's."""
    if host := os.environ.get("AWS_S3_ENDPOINT"):
        scheme = "https" if is_enabled("AWS_HTTPS", default=True) else "http"
        return host if "://" in host else f"{scheme}://{host}"
    if url := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        return url
    session = botocore.session.Session()
    try:
        profile = session.get_scoped_config()
    except botocore.exceptions.BotoCoreError as error:
        raise InputError(f"cannot read the AWS configuration: {error}") from None
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint: str | None = services.get("s3", profile).get("endpoint_url")
    return endpoint


def uses_virtual_hosting() -> bool:
    """Return whether S3 requests go to `bucket.host`, which few services but Amazon's support."""
    return is_enabled("AWS_VIRTUAL_HOSTING", default=not get_s3_endpoint())


def is_requester_paying() -> bool:
    """Return whether S3 requests accept the charges of a requester-pays bucket."""
    return os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"


def get_gdal_s3_options() -> dict[str, str]:
    """Return the GDAL options that select the same S3 service, for files that GDAL fetches."""
    if not (endpoint := get_s3_endpoint()):
        return {}
    scheme, host, path, *_ = urlsplit(endpoint)
    return {
        "AWS_S3_ENDPOINT": host + path.rstrip("/"),
        "AWS_HTTPS": "YES" if scheme == "https" else "NO",
        "AWS_VIRTUAL_HOSTING": "TRUE" if uses_virtual_hosting() else "FALSE",
    }


def get_gcs_options() -> dict[str, str | bool]:
    """Return the `GCSStore` options for the variables that obstore does not read itself."""
    options: dict[str, str | bool] = {}
    if host := os.environ.get("STORAGE_EMULATOR_HOST"):
        options["base_url"] = (host if "://" in host else f"https://{host}").rstrip("/")
    if is_enabled("GS_NO_SIGN_REQUEST"):
        options["skip_signature"] = True
    return options


def get_azure_options() -> dict[str, str | bool]:
    """Return the `AzureStore` options for the variables that obstore does not read itself."""
    pairs = (
        pair.partition("=")
        for pair in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    )
    connection = {name.strip().lower(): value.strip() for name, _, value in pairs}
    account = connection.get("accountname") or os.environ.get("AZURE_STORAGE_ACCOUNT")
    endpoint = connection.get("blobendpoint", "").rstrip("/")
    if not endpoint and (suffix := connection.get("endpointsuffix")):
        endpoint = (
            f"{connection.get('defaultendpointsprotocol', 'https')}://{account}.blob.{suffix}"
        )
    options: dict[str, str | bool | None] = {
        # A connection string with a SAS may omit the account, which obstore requires.
        "account_name": account or (urlsplit(endpoint).hostname or "").partition(".")[0],
        "account_key": connection.get("accountkey"),
        "sas_key": connection.get("sharedaccesssignature"),
        "endpoint": endpoint,
        "use_emulator": connection.get("usedevelopmentstorage", "").lower() == "true",
        "skip_signature": is_enabled("AZURE_NO_SIGN_REQUEST"),
    }
    return {name: value for name, value in options.items() if value}


def _get_number(name: str, default: float) -> float:
    """Return the non-negative number in the variable `name`, or `default` if it is unset."""
    if not (text := os.environ.get(name, "").strip()):
        return default
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise InputError(f"{name} is {text!r}; expected a non-negative number")
    return float(text)
