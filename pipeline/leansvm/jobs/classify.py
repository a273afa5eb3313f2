"""`leansvm classify`: resolve one input, plan it, run the stages, and commit the output."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from operator import call

from leansvm.concurrency import call_with_retries
from leansvm.config.options import ClassifyOptions, ClassifySection
from leansvm.errors import AccessDeniedError, InputError, NotFoundError, ReadError, WriteError
from leansvm.execution.executor import Executor
from leansvm.maps.metadata import get_companion_suffixes
from leansvm.model.model import Model
from leansvm.model.predictor import Counts
from leansvm.output.checkpoints import CheckpointStore
from leansvm.output.manifest import Output, compute_fingerprint
from leansvm.output.transaction import open_output
from leansvm.raster.discovery import Image, SceneInput, find_images, resolve_scene_input
from leansvm.storage.files import ResolvedInput, resolve_input
from leansvm.storage.paths import Location
from leansvm.version import __version__
lazy from leansvm.execution.stages import Plan, StageRunner
lazy from leansvm.maps.stages import plan_map
lazy from leansvm.table.files import list_table_files
lazy from leansvm.table.stages import plan_table

logger = logging.getLogger(__name__)

_MIN_DRIFT_CHUNKS = 12  # spread over the input, so that one cloud cannot cover them all
_TRANSIENT_ERRORS = ReadError, NotFoundError, AccessDeniedError  # a mount or a login may return


@dataclass(frozen=True)
class Chunks:
    """The `total` number of chunks, and the number `computed` by this run and not an earlier."""

    total: int
    computed: int


@dataclass(frozen=True)
class Classified:
    """What was written for one input. The counts are of pixels or rows, as `unit` says.

    Attributes
    ----------
    input, outputs : the input's name, and the files that were written.
    chunks : the `total` number of chunks, and the number `computed` by this run.
    classified, missing : those that got a class, and those that got none.
    fill : the part of `missing` that is undeclared nodata.
    unfamiliar : the fraction that is out of the training distribution, measured on a sample.
    masked : the part of `missing` that a mask, or a product's cloud flags, left out.
    gaps : the part of `classified` with missing values, as `max_missing` allows.
    incomplete : the part of `missing` that lacked only some features.
    observations, interpolated : a composite's observation count, and its interpolated fraction.
    notes : sentences on how the input was read.
    """

    input: str
    outputs: list[str]
    chunks: Chunks
    unit: str
    classified: int
    missing: int
    fill: int
    unfamiliar: float
    masked: int = 0
    gaps: int = 0
    incomplete: int = 0
    observations: int | None = None
    interpolated: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ClassificationRequest:
    """One table, or the `inputs` of one scene, with its `output` and `options`.

    `images` are those in `inputs`, if the caller has discovered them already.
    """

    inputs: tuple[Location, ...]
    output: Output
    options: ClassifyOptions
    is_table: bool = False
    images: tuple[Image, ...] = ()

    @property
    def name(self) -> str:
        return str((self.images or self.inputs)[0])

    @property
    def is_remote(self) -> bool:
        """Whether the input or the output is behind a network."""
        sources = self.images or self.inputs
        return self.output.location.is_remote or any(source.is_remote for source in sources)

    @property
    def targets(self) -> list[Location]:
        """The output's location, and those of its companions."""
        suffixes = () if self.is_table else get_companion_suffixes(self.options).values()
        return [self.output.location, *map(self.output.get_companion, suffixes)]


@dataclass(frozen=True)
class ResolvedRequest:
    """A `request` with its images, its `input` files, and the `fingerprint` of its result."""

    request: ClassificationRequest
    input: ResolvedInput
    fingerprint: str


@dataclass(frozen=True)
class Classifier:
    """Applies `model` to requests, on the client or on a worker.

    `model_fingerprint` digests the model's file, which stays the same if a later version would
    encode the model otherwise. `protected` are files besides the inputs that no output may
    replace, and `overwrite` allows replacing files that leansvm did not write.
    """

    model: Model
    model_fingerprint: str
    protected: Sequence[Location] = ()
    overwrite: bool = False

    def classify_input(
        self, request: ClassificationRequest, executor: Executor, *, lock_timeout: float = 0.0
    ) -> Classified:
        """Write the output of `request`, waiting `lock_timeout` seconds for any other writer."""
        resolved = call_with_retries(self.resolve_request, request)
        plan = call_with_retries(self.plan_request, resolved)
        return self.execute_plan(resolved, plan, executor, lock_timeout=lock_timeout)

    def resolve_request(self, request: ClassificationRequest) -> ResolvedRequest:
        """List the files of `request` and get their versions, once for the whole job."""
        options = request.options
        if request.is_table:
            resolved_input = resolve_input(list_table_files(request.inputs[0]))
        else:
            images = request.images or tuple(find_images(request.inputs, options))
            request = replace(request, images=images)
            resolved_input = resolve_scene_input(images, options)
        # These options do not change the result.
        options = replace(options, chunk_size=None, chunk_rows=None, allow_drift=False)
        if isinstance(options, ClassifySection):
            options = replace(options, inputs=(), output=ClassifySection.output, stac=None)
        versions = resolved_input.encode_versions()
        fingerprint = compute_fingerprint(self.model_fingerprint, versions, options)
        return ResolvedRequest(request, resolved_input, fingerprint)

    def plan_request(self, resolved: ResolvedRequest) -> Plan:
        """Read the headers of the `resolved` input, and raise for anything wrong with them."""
        request = resolved.request
        output, options = request.output, request.options
        if isinstance(resolved.input, SceneInput):
            return plan_map(self.model, resolved.input, output, options)
        return plan_table(self.model, request.inputs[0], resolved.input, output, options)

    def execute_plan(
        self,
        resolved: ResolvedRequest,
        plan: Plan,
        executor: Executor,
        *,
        lock_timeout: float = 0.0,
    ) -> Classified:
        """Run the stages of `plan` on `executor`, and commit the output of `resolved`."""
        request = resolved.request
        output, options = request.output, request.options
        chunking = options.chunk_size, options.chunk_rows
        store = CheckpointStore(
            output.checkpoint_directory,
            compute_fingerprint(resolved.fingerprint, chunking, __version__),
        )
        logger.info("Classifying %s into %s", request.name, output.location)
        with open_output(
            output,
            request.targets,
            protected=[*request.inputs, *resolved.input.list_plain_locations(), *self.protected],
            overwrite=self.overwrite,
            is_directory=plan.is_directory,
            lock_timeout=lock_timeout,
        ) as transaction:
            runner = StageRunner(executor, store, transaction.lock, is_remote=plan.is_remote)
            try:
                executor.check_access(call, plan.probe_input)
                chunks = _run_prediction(plan, runner, executor, allow_drift=options.allow_drift)
                notes = plan.review_counts(runner.counts)
                for stage in plan.stages[1:]:
                    runner.run_stage(stage)
                segments = plan.list_segments(runner.blobs)
            except BaseException as error:
                _clean_up_checkpoints(store, error, resolved.input, runner.has_resumed)
                raise
            if call_with_retries(resolved.input.has_changed):
                store.discard()
                raise InputError(f"{request.name} changed while it was read; run again")
            contents = {file: runner.blobs.resolve_segments(segments[file]) for file in segments}
            transaction.commit(resolved.fingerprint, runner.run_writes(transaction.stage(contents)))
        return _summarize_result(plan, output, chunks, runner.counts, notes)


def create_classifier(
    model: Model, *, protected: Sequence[Location] = (), overwrite: bool = False
) -> Classifier:
    """Return the `Classifier` of a `model` in memory, whose fingerprint is that of its encoding."""
    return Classifier(model, compute_fingerprint(model.to_json()), protected, overwrite)


def _run_prediction(
    plan: Plan, runner: StageRunner, executor: Executor, *, allow_drift: bool
) -> Chunks:
    """Run the first stage of `plan`, and check for drift as soon as its counts suggest any.

    Chunks count out-of-distribution pixels as they go, so an input without drift is read once.
    """
    stage, computed_count, is_drift_checked = plan.stages[0], 0, allow_drift

    def check_suspected_drift() -> None:
        nonlocal is_drift_checked
        if not is_drift_checked and runner.counts.suggests_drift:
            executor.map("Checking for drift", call, [plan.check_drift])
            is_drift_checked = True

    with closing(runner.stream_stage(stage)) as computed_counts:
        for computed_count in computed_counts:
            if computed_count >= _MIN_DRIFT_CHUNKS:
                check_suspected_drift()
    check_suspected_drift()
    return Chunks(len(stage.items), computed_count)


def _clean_up_checkpoints(
    store: CheckpointStore, error: BaseException, resolved_input: ResolvedInput, has_resumed: bool
) -> None:
    """Keep the checkpoints after `error`, unless they are a first run's on a rejected input."""
    is_rejected = isinstance(error, InputError) and not isinstance(error, _TRANSIENT_ERRORS)
    try:
        # A library may report a file that has just disappeared as a malformed one.
        if (
            is_rejected and not has_resumed and not resolved_input.has_changed()
        ) or store.is_empty():
            store.discard()
    except (InputError, OSError, WriteError) as cleanup_error:
        logger.warning("Keeping the checkpoints in %s: %s", store.directory, cleanup_error)


def _summarize_result(
    plan: Plan, output: Output, chunks: Chunks, counts: Counts, notes: list[str]
) -> Classified:
    return Classified(
        input=plan.input_name,
        outputs=[output.format_name(file) for file in plan.outputs],
        chunks=chunks,
        unit=plan.unit,
        classified=counts.valid,
        missing=counts.missing,
        fill=counts.fill,
        unfamiliar=counts.out_of_distribution_fraction,
        masked=counts.masked,
        gaps=counts.imputed,
        incomplete=counts.incomplete,
        observations=plan.observation_count,
        interpolated=counts.interpolated_fraction if plan.observation_count else None,
        notes=notes,
    )
