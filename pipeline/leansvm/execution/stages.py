"""Plans as lists of stages, and running a stage's chunks into checkpoints.

Workers that can reach the output save their checkpoints and write its files, so that only
references pass through the client. Once one of them cannot, the client does both.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

from leansvm.config.options import ClusterOptions
from leansvm.errors import WriteError
from leansvm.execution.executor import Executor
from leansvm.model.predictor import Counts
from leansvm.output.checkpoints import (
    BlobIndex,
    ByteRange,
    Checkpoint,
    CheckpointStore,
    ChunkResult,
    Segment,
    read_blobs,
)
from leansvm.output.lock import Lock
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_MIN_PROGRESS_ITEMS = 100  # fewer reads and writes end before their progress could be read

type ChunkTask = tuple[str, Any, dict[str, ByteRange] | None]
"""A checkpoint's name, its item, and the byte ranges of any blobs that it depends on."""


@dataclass(frozen=True)
class Stage:
    """`function(item)` for each of `items`, saved as the checkpoints `name-0`, `name-1` and so on.

    `label` names it in the progress display and on Dask's dashboard. With `list_dependencies`,
    which gives the keys of earlier stages' blobs for an item, the call is `function(item, blobs)`.
    """

    label: str
    name: str
    function: Callable[..., ChunkResult]
    items: Sequence[Any]
    list_dependencies: Callable[[Any], Iterable[str]] | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is to be done for one input, as far as its headers tell.

    Attributes
    ----------
    input_name, unit : the input's name, and what its counts count: pixels or rows.
    stages : in order. The first reads the input and predicts; the rest use only earlier blobs.
    outputs : the files, or the directory, that the summary names.
    is_remote, is_directory : whether the input is behind a network, and the output a directory.
    observation_count : the number of observations, if the input is a composite.
    probe_input : raises if the input cannot be opened. It runs on workers.
    check_drift : raises if the input is out of the model's distribution. It runs on a worker.
    review_counts : raises if the first stage's counts show a fault, and else returns any notes.
    list_segments : returns the segments of each output file, once all stages have run.
    """

    input_name: str
    unit: str
    stages: Sequence[Stage]
    outputs: Sequence[Location]
    is_remote: bool
    is_directory: bool = False
    observation_count: int | None = None
    probe_input: Callable[[], None]
    check_drift: Callable[[], None]
    review_counts: Callable[[Counts], list[str]]
    list_segments: Callable[[BlobIndex], Mapping[Location, Sequence[Segment]]]


class StageRunner:
    """Runs stages on `executor` into `store`, skipping the chunks that an earlier run saved.

    Workers prove that they reach the output by seeing its `lock`. `blobs` indexes what the stages
    have stored so far, and `counts` is the sum of their chunks' counts.
    """

    def __init__(
        self, executor: Executor, store: CheckpointStore, lock: Lock, *, is_remote: bool
    ) -> None:
        self._executor, self._store, self._lock = executor, store, lock
        self._is_io_bound = is_remote or store.root.is_remote
        self._workers_reach_output = True
        self._saved_names = store.open()
        self.blobs, self.counts = BlobIndex(), Counts()

    @property
    def has_resumed(self) -> bool:
        """Whether an earlier run left checkpoints of this job."""
        return bool(self._saved_names)

    def run_stage(self, stage: Stage) -> None:
        """Compute and save the chunks of `stage` that have no checkpoint."""
        for _ in self.stream_stage(stage):
            pass

    def stream_stage(self, stage: Stage) -> Generator[int]:
        """Do as `run_stage`, and yield the number of chunks computed so far after each one."""
        pending = {f"{stage.name}-{index}": item for index, item in enumerate(stage.items)}
        saved_names = [name for name in pending if name in self._saved_names]
        checkpoints = self._map_with_output_access(
            "Checking earlier work", self._store.load, saved_names
        )
        for name, checkpoint in zip(saved_names, checkpoints, strict=True):
            if checkpoint:
                self._record(checkpoint)
                del pending[name]
        logger.info("%s: computing %d of %d chunks", stage.label, len(pending), len(stage.items))
        with closing(self._compute_chunks(stage, pending)) as new_checkpoints:
            for computed_count, checkpoint in enumerate(new_checkpoints, 1):
                self._record(checkpoint)
                yield computed_count

    def run_writes(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call `tasks`, which write the output's files, and return their results in order."""
        return self._map_with_output_access("Assembling", call, tasks)

    def _record(self, checkpoint: Checkpoint) -> None:
        self.blobs.add(checkpoint)
        self.counts += checkpoint.counts

    def _compute_chunks(self, stage: Stage, pending: dict[str, Any]) -> Generator[Checkpoint]:
        """Yield the checkpoint of each of the `pending` items, which are by checkpoint name."""

        def create_task(name: str) -> ChunkTask:
            item = pending[name]
            keys = stage.list_dependencies(item) if stage.list_dependencies else None
            return name, item, None if keys is None else self.blobs.get_ranges(keys)

        function = partial(compute_checkpoint, stage.function, self._store)
        remaining = dict.fromkeys(pending)
        with closing(
            self._stream_on_workers(stage.label, function, remaining, create_task)
        ) as done:
            yield from (checkpoint for _, checkpoint in done)
        if not (names := list(remaining)):
            return
        arguments = (_read_arguments(create_task(name)) for name in names)
        results = self._executor.stream(
            stage.label,
            partial(_call_unpacked, stage.function),
            arguments,
            len(names),
            io_bound=self._is_io_bound,
        )
        with closing(results):
            named_results = ((names[index], result) for index, result in results)
            saved = self._stream_on_client(partial(_call_unpacked, self._store.save), named_results)
            yield from (checkpoint for _, checkpoint in saved)

    def _map_with_output_access[Item, Result](
        self, label: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function(item)` for each of `items`, from wherever the output can be reached."""
        remaining = dict.fromkeys(range(len(items)))
        show_progress = len(items) >= _MIN_PROGRESS_ITEMS
        results = dict(
            self._stream_on_workers(
                label, function, remaining, items.__getitem__, show_progress=show_progress
            )
        )
        if indices := list(remaining):
            on_client = self._stream_on_client(function, [items[index] for index in indices])
            results |= {indices[position]: result for position, result in on_client}
        return [results[index] for index in range(len(items))]

    def _stream_on_workers[Key, Item, Result](
        self,
        label: str,
        function: Callable[[Item], Result],
        remaining: dict[Key, None],
        get_item: Callable[[Key], Item],
        *,
        show_progress: bool = True,
    ) -> Generator[tuple[Key, Result]]:
        """Yield and remove each key of `remaining`, with its result, while workers can write."""
        if not (remaining and self._workers_reach_output):
            return
        keys = list(remaining)
        if self._executor.is_distributed:
            function = partial(call_under_lock, self._lock, function)
        results = self._executor.stream(
            label,
            function,
            map(get_item, keys),
            len(keys),
            io_bound=self._is_io_bound,
            batched=True,
            show_progress=show_progress,
        )
        try:
            with closing(results):
                for index, result in results:
                    del remaining[keys[index]]
                    yield keys[index], result
        except WriteError as error:  # if the fault is not the workers', it recurs on the client
            logger.info("A worker cannot write the output, so the client will: %s", error)
            self._workers_reach_output = False

    def _stream_on_client[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[tuple[int, Result]]:
        with Executor(ClusterOptions()) as threads:
            yield from threads.stream(
                "Writing", function, items, io_bound=self._store.root.is_remote
            )


def compute_checkpoint(
    function: Callable[..., ChunkResult], store: CheckpointStore, task: ChunkTask
) -> Checkpoint:
    """Compute the chunk of `task` with a stage's `function`, and save it in `store`."""
    return store.save(task[0], function(*_read_arguments(task)))


def call_under_lock[Item, Result](
    lock: Lock, function: Callable[[Item], Result], item: Item
) -> Result:
    """Return `function(item)` if this worker sees `lock` held, and so the client's storage."""
    lock.verify()
    return function(item)


def _read_arguments(task: ChunkTask) -> tuple[Any, ...]:
    _, item, dependencies = task
    return (item,) if dependencies is None else (item, read_blobs(dependencies))


def _call_unpacked[Result](function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    return function(*arguments)
