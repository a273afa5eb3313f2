import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from leansvm import classify_table
from leansvm.storage.paths import Location
from leansvm.table.chunks import share_chunks
from leansvm.table.files import open_table
from tests import world

NAMES = ["t.csv", "t.csv.gz", "t.parquet"]
FRAME = world.make_frame(600).assign(unique_column_name="unique value")


def write_table(name, frame, *, row_group_size):
    if name.endswith(".parquet"):
        frame.to_parquet(name, row_group_size=row_group_size)
    else:
        frame.to_csv(name, index=False)
    return Location.parse(name)


def read_chunk(chunk):
    return pa.concat_tables(cells.table for cells in chunk.read_batches())


def assert_fetched_once(server, name):
    """Assert that the file `name` was fetched in requests that are large and barely overlap."""
    file_size = Path(name).stat().st_size
    sizes = [size for status, size, _ in server.pop_requests() if status < 400]
    assert sum(sizes) <= 1.1 * file_size + 2 * 32_768  # resolving a file fetches 32 KiB
    assert len(sizes) <= 8 + file_size / 1_500_000


@pytest.mark.parametrize("name", NAMES)
def test_shared_chunks_and_references_survive_pickling(name):
    chunks = open_table(write_table(name, FRAME, row_group_size=20)).plan_chunks(chunk_rows=20)
    shared, references = share_chunks(chunks)
    copy = pickle.loads(pickle.dumps(shared))
    actual = [copy.get_chunk(pickle.loads(pickle.dumps(reference))) for reference in references]
    assert list(map(read_chunk, actual)) == list(map(read_chunk, chunks))


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_pickled_chunks_hold_each_footer_and_header_once(name):
    chunks = open_table(write_table(name, FRAME, row_group_size=20)).plan_chunks(chunk_rows=20)
    shared, references = share_chunks(chunks)
    assert len(chunks) >= 30 and references == list(range(len(chunks)))
    actual, expected = (
        pickle.dumps(value).count(b"unique_column_name") for value in (shared, chunks[0])
    )
    assert actual == expected


def test_rows_of_gzipped_file_are_not_shared():
    table = open_table(write_table("t.csv.gz", FRAME, row_group_size=None))
    shared, references = share_chunks(table.plan_chunks(chunk_rows=20))
    assert b"unique value" not in pickle.dumps(shared)
    assert sum(pickle.dumps(reference).count(b"unique value") for reference in references) == 600


@pytest.mark.parametrize("name", NAMES)
def test_threads_can_read_the_same_chunks(name):
    chunks = open_table(write_table(name, FRAME, row_group_size=100)).plan_chunks(chunk_rows=50)
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(read_chunk, [chunk for chunk in chunks for _ in range(8)]))
    assert actual == [read_chunk(chunk) for chunk in chunks for _ in range(8)]


@pytest.mark.parametrize("name", NAMES)
def test_url_is_fetched_once_despite_failed_requests(cli, model, server, name):
    frame = world.make_frame(40_000).assign(note="two\nlines".ljust(450, "x"))  # 3 chunks of CSV
    write_table(name, frame, row_group_size=10_000)
    server.fail_next_reads(2)
    chunk_rows = 10_000 if name == "t.parquet" else None
    classify_table(model, f"{server.url}/{name}", "out.parquet", chunk_rows=chunk_rows)
    assert_fetched_once(server, name)
    expected = frame.assign(predicted=frame.label)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)

    command = f"train --table {server.url}/{name} --max-samples 100 -o m.json --json"
    summary = cli(f"{command} {world.QUICK_TRAINING_FLAGS}").json
    assert summary["features"] == list(frame.columns[:4])
    assert_fetched_once(server, name)
