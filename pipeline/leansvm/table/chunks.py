"""The interface of every table format: column names, and chunks that tasks read independently."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from leansvm.concurrency import get_cpu_count
from leansvm.storage.files import ResolvedFile
from leansvm.table.cells import Cells
from leansvm.table.csv.sniffing import Dialect
lazy from leansvm.storage.range_cache import Span

type Partition = dict[str, str | None]
"""The column values that a file gets from its directories, which are named `key=value`."""

type ChunkReference = int | Chunk
"""What a task's item holds of a chunk. `SharedChunks.get_chunk` resolves it."""

_decoding_slots = threading.Semaphore(get_cpu_count())


class Chunk(ABC):
    """Consecutive rows of a table. A chunk is immutable, so several threads may read it at once."""

    holds_rows: ClassVar[bool] = False
    """Whether a pickle of the chunk holds its rows, and not only their position in a file."""

    @abstractmethod
    def prefetch(self, column_indices: Sequence[int] | None) -> list[Span]:
        """Start fetching the remote bytes of `column_indices`, or of all columns if it is None.

        The bytes stay cached for as long as the result is referenced.
        """

    @abstractmethod
    def read_batches(
        self, *, column_indices: Sequence[int] | None = None, max_cells: int | None = None
    ) -> Iterator[Cells]:
        """Yield the rows in at least one batch, of about `max_cells` at most if the format allows.

        Columns that are not in `column_indices` may be null.
        """


@dataclass(frozen=True)
class SharedChunks:
    """The `chunks`, by index, that a stage's function takes to every worker."""

    chunks: dict[int, Chunk]

    def get_chunk(self, reference: ChunkReference) -> Chunk:
        """Return the chunk for a `reference` that `share_chunks` returned."""
        return self.chunks[reference] if isinstance(reference, int) else reference


class Table(ABC):
    """A table in one or more `files`. `dialect` is a CSV's, and None for any other format."""

    def __init__(
        self, files: list[ResolvedFile], column_names: list[str], dialect: Dialect | None
    ) -> None:
        self.files, self.column_names, self.dialect = files, column_names, dialect

    @property
    def is_remote(self) -> bool:
        """Whether the files are at a URL or in a bucket."""
        return self.files[0].location.is_remote

    @abstractmethod
    def plan_chunks(self, *, chunk_rows: int | None = None) -> list[Chunk]:
        """Return chunks of about `chunk_rows` rows, or by default of a size that suits memory."""

    def scan_batches(self, column_indices: Sequence[int]) -> Iterator[Cells]:
        """Yield all rows in order, in batches that hold at least `column_indices`."""
        for chunk in self.plan_chunks():
            yield from chunk.read_batches(column_indices=column_indices)


def share_chunks(chunks: Sequence[Chunk]) -> tuple[SharedChunks, list[ChunkReference]]:
    """Return what to bind to a stage's function, and a reference to each of `chunks` for its item.

    A reference is usually an index, so that each worker gets a footer or a header only once. A
    chunk that holds its rows is its own reference, so that only one worker gets them.
    """
    shared = {index: chunk for index, chunk in enumerate(chunks) if not chunk.holds_rows}
    references = [index if index in shared else chunk for index, chunk in enumerate(chunks)]
    return SharedChunks(shared), references


@contextmanager
def fetch_chunk(chunk: Chunk, *, column_indices: Sequence[int] | None = None) -> Iterator[None]:
    """Wait for the remote bytes of `column_indices` in `chunk`, and then for a free CPU.

    Many remote tasks run at once to hide latency. Decoded rows take ten times the memory of their
    bytes, so only one task for each CPU proceeds to decode.
    """
    spans = chunk.prefetch(column_indices)
    for span in spans:
        span.wait()
    with _decoding_slots if spans else nullcontext():
        yield


def probe_files(files: Sequence[ResolvedFile]) -> None:
    """Raise `InputError` if this process cannot read one of `files`."""
    for file in files:
        file.read_range(0, 1)
