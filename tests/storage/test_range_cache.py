import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest

from leansvm import InputError
from leansvm.storage.files import resolve_file
from leansvm.storage.paths import Location
from leansvm.storage.range_cache import HEAD_BYTES
from tests.storage.servers import serve_bytes

DATA = np.random.default_rng(0).bytes(5_000_000)


@pytest.fixture
def data_server(start_server):
    """A server that has `DATA` under every name."""
    return start_server(lambda request: serve_bytes(request, DATA, {"ETag": '"1"'}))


@pytest.fixture(params=["http", "s3"])
def file(request, data_server, set_variables):
    """`DATA`, resolved over HTTP or S3."""
    set_variables(AWS_ENDPOINT_URL=data_server.url, AWS_NO_SIGN_REQUEST="YES")
    base_url = data_server.url if request.param == "http" else "s3://bucket"
    return resolve_file(Location(f"{base_url}/f.csv"))


def list_requested_ranges(server):
    bounds = (request.headers["Range"][6:].split("-") for request in server.requests)
    return sorted((int(first), int(last) + 1) for first, last in bounds)


def test_first_request_fetches_size_version_and_head(file, data_server):
    copy = pickle.loads(pickle.dumps(file))
    assert (copy.size, copy.version) == (len(DATA), '"1"')
    assert copy.read_range(0, HEAD_BYTES) == DATA[:HEAD_BYTES]
    assert len(data_server.requests) == 1


def test_random_ranges_fetch_no_byte_twice(file, data_server):
    ranges = np.sort(np.random.default_rng(1).integers(5_100_000, size=(40, 2))).tolist()
    with file.open() as stream:
        for start, stop in ranges:
            stream.seek(start)
            assert file.read_range(start, stop) == stream.read(stop - start) == DATA[start:stop]
    assert sum(stop - start for start, stop in list_requested_ranges(data_server)) <= len(DATA)


def test_prefetch_merges_nearby_ranges(file, data_server):
    for span in file.prefetch([(100_000, 101_000), (102_000, 103_000), (900_000, 901_000)]):
        span.wait()
    assert list_requested_ranges(data_server)[1:] == [(100_000, 103_000), (900_000, 901_000)]


def test_read_rejects_changed_version(file, data_server):
    data_server.respond = lambda request: serve_bytes(request, DATA, {"ETag": '"2"'})
    with pytest.raises(InputError, match="changed while it was read"):
        file.read_range(100_000, 100_001)


def test_uncached_file_needs_no_metadata_request(file, data_server):
    assert replace(file, cache_key=f"{file.cache_key}-new").read_range(5, 9) == DATA[5:9]
    assert list_requested_ranges(data_server) == [(0, HEAD_BYTES), (5, 9)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_reads_http_and_rejects_bucket(file):
    file.read_range(100_000, 100_009)  # starts the threads that a fork does not inherit
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(file.read_range, (200_000, 200_009))
        if file.location.is_http:
            assert result.get(60) == DATA[200_000:200_009]
        else:
            with pytest.raises(InputError, match="spawn"):
                result.get(60)
