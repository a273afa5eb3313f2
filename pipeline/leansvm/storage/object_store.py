"""Clients for S3, Google Cloud Storage and Azure Blob Storage, and the meaning of their errors."""

import base64
import logging
import os
import re
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

lazy import botocore
lazy import botocore.config
lazy import botocore.exceptions
lazy import botocore.session
lazy import obstore.exceptions
lazy import obstore.store

from leansvm.errors import (
    AccessDeniedError,
    InputError,
    LeanSVMError,
    NotFoundError,
    ReadError,
    WriteError,
)
from leansvm.storage import environment
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

# botocore refreshes temporary credentials at least 10 minutes before they expire, and obstore asks
# again 5 minutes before the end of this lifetime.
_CREDENTIAL_LIFETIME = timedelta(minutes=10)
_DEFAULT_S3_REGION = "us-east-1"
# The first line of obstore's message says only "error sending request". The cause follows it.
_NETWORK_CAUSE = re.compile(r'(InvalidCertificate)\(\s*(\w+)|message: "(.+)"|"(dns error)"')
_INVALID_KEY = re.compile(r"(^|/)\.{0,2}/|(^|/)\.{1,2}$|[\x00-\x1f\x7f]")

_client_lock = threading.RLock()  # a botocore session is not thread-safe
_regions_by_bucket: dict[str, str] = {}  # of buckets outside the configured region


def split_bucket_url(location: Location) -> tuple[str, str]:
    """Return the bucket and the key of `location`. The key of a bucket's root is empty."""
    bucket, _, key = location.address.partition("://")[2].partition("/")
    return bucket, key


def create_s3_client() -> Any:
    """Return this process's botocore client, configured like the obstore client for S3.

    obstore exposes no upload ID, so a multipart upload from many workers needs this client.
    """
    with _client_lock:
        return _create_s3_client(environment.get_client_key())


def call_store[Result](
    location: Location,
    operation: Callable[[obstore.store.ObjectStore, str], Result],
    *,
    is_write: bool = False,
) -> Result:
    """Return `operation(store, key)` for the bucket and key of `location`.

    Raises:
        NotFoundError: The object or bucket does not exist.
        AccessDeniedError: The credentials are missing or insufficient.
        ReadError: Any other failure, after obstore's retries.
        WriteError: In place of all three, if `is_write`.
    """
    bucket, key = split_bucket_url(location)
    if _INVALID_KEY.search(key):
        raise InputError(
            f"the key of {location} has a control character, or a part '', '.' or '..'"
        )
    try:
        try:
            return operation(_get_store(location), key)
        except obstore.exceptions.GenericError as error:
            if not (location.on_s3 and get_http_status(error) == HTTPStatus.MOVED_PERMANENTLY):
                raise
        _regions_by_bucket[bucket] = _fetch_region(bucket)  # obstore follows no region redirect
        return operation(_get_store(location), key)
    except (obstore.exceptions.BaseError, OSError, botocore.exceptions.BotoCoreError) as error:
        raise _translate_error(error, location, is_write=is_write) from None


def get_http_status(error: Exception) -> int | None:
    """Return the HTTP status behind an obstore `error`, which has it only in its message."""
    if "redirect without LOCATION" in str(error):
        return HTTPStatus.MOVED_PERMANENTLY
    match = re.search(r"status code: (\d{3})", str(error))
    return int(match[1]) if match else None


def get_object_version(location: Location, metadata: obstore.ObjectMeta) -> str:
    """Return the version that fingerprints use for the object at `location` with `metadata`.

    For Google Cloud Storage that is the ETag of its JSON API. obstore uses the XML API, which has
    other ETags, so it is computed from the generation.
    """
    if location.address.startswith("gs://") and (generation := metadata["version"]):
        return _encode_gcs_etag(int(generation))
    return metadata["e_tag"] or str(metadata["last_modified"])


def _encode_gcs_etag(generation: int) -> str:
    """Encode `generation` and a metageneration of 1 as protobuf fields 1 and 2, in Base64."""
    varint = bytearray()
    while generation > 0x7F:
        varint.append(generation & 0x7F | 0x80)
        generation >>= 7
    return base64.b64encode(bytes([0x08, *varint, generation, 0x10, 1])).decode()


def _translate_error(error: Exception, location: Location, *, is_write: bool) -> LeanSVMError:
    """Return the error to raise for `error`. It quotes no response, which may echo credentials."""
    status, reason = get_http_status(error), str(error).partition("\n")[0]
    if status:
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        reason = f"the server answers {status}" + (f" {code[1]}" if code else "")
    elif cause := _NETWORK_CAUSE.search(str(error)):
        reason = " ".join(filter(None, cause.groups()))
    if status == HTTPStatus.NOT_FOUND or isinstance(error, FileNotFoundError):
        if is_write:
            return WriteError("the bucket does not exist")
        return NotFoundError(f"{location} does not exist")
    is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or isinstance(
        error, obstore.exceptions.UnauthenticatedError | botocore.exceptions.NoCredentialsError
    )
    if is_denied:
        reason += "; check the credentials"
    if is_write:
        return WriteError(reason)
    return (AccessDeniedError if is_denied else ReadError)(f"cannot reach {location}: {reason}")


def _get_store(location: Location) -> obstore.store.ObjectStore:
    """Return this process's store for the bucket of `location`."""
    if _get_runtime_process_id() != os.getpid():
        raise InputError(
            f"cannot reach {location} from a process forked after its parent used a bucket; "
            "start processes with the method 'spawn' or 'forkserver'"
        )
    scheme, bucket = location.address.partition("://")[0], split_bucket_url(location)[0]
    with _client_lock:
        region = _regions_by_bucket.get(bucket)
        return _create_store(scheme, bucket, region, environment.get_client_key())


@cache
def _get_runtime_process_id() -> int:
    """Return the process that started obstore's threads. In a fork of it, any request hangs."""
    return os.getpid()


@lru_cache(32)
def _create_store(
    scheme: str, bucket: str, region: str | None, client_key: object
) -> obstore.store.ObjectStore:
    logger.debug("creating a client for %s://%s", scheme, bucket)
    store_type: Any
    options: dict[str, Any]
    ca_bundle = environment.get_ca_bundle()
    match scheme:
        case "s3":
            session = _create_session(client_key)
            store_type, options = obstore.store.S3Store, _get_s3_options(bucket, region, session)
            ca_bundle = session.get_config_variable("ca_bundle") or ca_bundle
        case "gs":
            store_type, options = obstore.store.GCSStore, environment.get_gcs_options()
        case _:
            store_type, options = obstore.store.AzureStore, environment.get_azure_options()
    policy = environment.get_retry_policy()
    backoff = {
        "init_backoff": timedelta(seconds=policy.initial_delay),
        "max_backoff": timedelta(seconds=policy.max_delay),
        "base": policy.multiplier,
    }
    endpoint = str(options.get("endpoint") or options.get("base_url") or "https://")
    store: obstore.store.ObjectStore = store_type(
        bucket,
        client_options=_get_client_options(endpoint, ca_bundle),
        retry_config={"max_retries": policy.retry_count, "backoff": backoff},
        **options,
    )
    return store


def _get_client_options(endpoint: str, ca_bundle: str | None) -> dict[str, Any]:
    """Return obstore's options for requests to `endpoint`, also trusting `ca_bundle`."""
    options: dict[str, Any] = {
        "allow_http": True,
        "allow_invalid_certificates": environment.is_enabled("GDAL_HTTP_UNSAFESSL"),
        "connect_timeout": timedelta(seconds=environment.CONNECT_TIMEOUT),
        "read_timeout": timedelta(seconds=environment.READ_TIMEOUT),
        "timeout": timedelta(days=1),  # the default of 30 seconds would end any slow transfer
    }
    if proxy := environment.get_proxies().get(endpoint.partition("://")[0]):
        options["proxy_url"] = proxy
    if ca_bundle and not Path(ca_bundle).is_dir():
        try:
            options["root_certificate"] = Path(ca_bundle).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the CA bundle {ca_bundle}: {error.strerror}") from None
    return options


def _get_s3_options(bucket: str, region: str | None, session: Any) -> dict[str, Any]:
    """Return the `S3Store` options for `bucket`, with the credentials of the botocore `session`."""
    options: dict[str, Any] = {
        "region": region or session.get_config_variable("region") or _DEFAULT_S3_REGION,
        "request_payer": environment.is_requester_paying(),
        "disable_bulk_delete": True,  # not every S3 service has it
        # A wildcard certificate does not cover a bucket name with dots.
        "virtual_hosted_style_request": environment.uses_virtual_hosting() and "." not in bucket,
    }
    if endpoint := environment.get_s3_endpoint():
        if options["virtual_hosted_style_request"]:
            endpoint = endpoint.replace("://", f"://{bucket}.", 1)
        # obstore would prefer the variable AWS_ENDPOINT_URL_S3 to `endpoint` alone.
        options["endpoint"] = options["aws_endpoint_url_s3"] = endpoint.rstrip("/")
    if environment.is_enabled("AWS_NO_SIGN_REQUEST"):
        return options | {"skip_signature": True}
    if (credentials := session.get_credentials()) is None:
        raise botocore.exceptions.NoCredentialsError

    def get_credential() -> dict[str, Any]:
        current = credentials.get_frozen_credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFETIME,
        }

    return options | {"credential_provider": get_credential}


@lru_cache(4)
def _create_session(client_key: object) -> Any:
    """Return a botocore session, which finds credentials wherever the AWS tools do."""
    session = botocore.session.Session()
    if region := os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    return session


@lru_cache(4)
def _create_s3_client(client_key: object) -> Any:
    endpoint = environment.get_s3_endpoint()
    addressing_style = "auto"
    if endpoint:
        addressing_style = "virtual" if environment.uses_virtual_hosting() else "path"
    is_unsigned = environment.is_enabled("AWS_NO_SIGN_REQUEST")
    config = botocore.config.Config(
        connect_timeout=environment.CONNECT_TIMEOUT,
        read_timeout=environment.READ_TIMEOUT,
        max_pool_connections=environment.MAX_CONNECTIONS,
        proxies=environment.get_proxies() or None,
        retries={"mode": "standard", "max_attempts": environment.get_retry_policy().retry_count},
        s3={"addressing_style": addressing_style},
        signature_version=botocore.UNSIGNED if is_unsigned else None,
    )
    session = _create_session(client_key)
    ca_bundle = session.get_config_variable("ca_bundle") or environment.get_ca_bundle()
    verify = False if environment.is_enabled("GDAL_HTTP_UNSAFESSL") else ca_bundle
    client = session.create_client("s3", endpoint_url=endpoint, verify=verify, config=config)
    if environment.is_requester_paying():
        client.meta.events.register("before-sign.s3", _add_request_payer)
    return client


def _add_request_payer(request: Any, **_: object) -> None:
    request.headers["x-amz-request-payer"] = "requester"


def _fetch_region(bucket: str) -> str:
    """Return the region of the S3 `bucket`, which a response names even if it denies access."""
    try:
        response = create_s3_client().head_bucket(Bucket=bucket)
    except botocore.exceptions.ClientError as error:
        response = error.response
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    region: str = headers.get("x-amz-bucket-region", _DEFAULT_S3_REGION)
    logger.info("the bucket %s is in the region %s", bucket, region)
    return region
