import csv
import io
import random
from itertools import pairwise

import pytest

from leansvm.table.csv.quotes import RowScanner, UnclosedQuoteError


class MemorySource:
    """A `ByteSource` that counts the bytes read from it."""

    def __init__(self, data):
        self.data, self.size, self.read_byte_count = data, len(data), 0

    def read_range(self, start, stop):
        self.read_byte_count += stop - start
        return self.data[start:stop]


def read_chunks(source, chunk_bytes, *, newline=b"\n"):
    scanner = RowScanner(source, 0, b",", newline, max_cell_bytes=40, read_ahead_bytes=3)
    offsets = [*range(0, source.size, chunk_bytes), source.size]
    return [scanner.read_rows(start, stop)[1] for start, stop in pairwise(offsets)]


def parse_rows(data):
    return list(csv.reader(io.StringIO(data.decode(), newline="")))


def make_cell(rng, alphabet):
    text = "".join(rng.choices(alphabet, k=rng.randrange(9)))
    if text.startswith('"') or set(text) & set(",\r\n") or rng.random() < 0.1:
        return '"' + text.replace('"', '""') + '"'
    return text  # possibly with literal quotes


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("alphabet", ['a,"\n', ",\n", 'a"', "a" * 60 + '"\n'])
def test_row_boundaries_match_csv_module_for_any_chunk_size(newline, alphabet):
    rng = random.Random(0)
    for _ in range(20):
        rows = [",".join(make_cell(rng, alphabet) for _ in range(2)) for _ in range(25)]
        data = (newline.join(rows) + rng.choice(["", newline])).encode()
        chunks = read_chunks(MemorySource(data), rng.randint(1, 70), newline=newline[-1].encode())
        assert b"".join(chunks) == data
        assert [row for chunk in chunks for row in parse_rows(chunk)] == parse_rows(data)


@pytest.mark.parametrize("suffix", ["", '1,"quoted"\n', '1,5" pipe\n', "1,a\n" * 30 + '1,5"\n'])
@pytest.mark.parametrize("chunk_bytes", [5, 23, 1_000])
def test_unclosed_quote_is_reported_at_its_offset(suffix, chunk_bytes):
    prefix = '1,"two\nlines"\n' * 5 + "1,"
    with pytest.raises(UnclosedQuoteError) as error:
        read_chunks(MemorySource(f'{prefix}"big tree\n1,a\n{suffix}'.encode()), chunk_bytes)
    assert error.value.offset == len(prefix)


@pytest.mark.parametrize("row", ["1,a\n", '1,"a\nb"\n', '1,5" pipe\n', "1,a\n" * 99 + '1,"a"\n'])
def test_reads_overlap_by_under_five_percent(row):
    source = MemorySource((row * (20_000 // len(row))).encode())
    read_chunks(source, 2_000)
    assert source.read_byte_count < 1.05 * source.size
