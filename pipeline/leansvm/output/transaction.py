"""Replacing an output atomically, on a disk or in a bucket, and never a file that must stay.

with open_output(output, files, protected=inputs) as transaction:
    tasks = transaction.stage(contents)
    transaction.commit(fingerprint, [task() for task in tasks])
"""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from leansvm.concurrency import map_concurrently
from leansvm.errors import (
    BusyError,
    InputError,
    LeanSVMError,
    NotFoundError,
    WriteError,
    format_list,
)
from leansvm.output.checkpoints import (
    Content,
    delete_working_files,
    get_content_size,
)
from leansvm.output.lock import Lock, hold_lock
from leansvm.output.manifest import (
    STATE_DIRECTORY,
    Manifest,
    Output,
    check_writable,
    compute_signature,
    create_manifest,
    is_unedited,
    parse_relative,
    read_manifest,
    select_signed_ends,
    write_manifest,
)
from leansvm.output.writers import Writer, clear_staging_directory, create_writer
from leansvm.storage.files import exists
from leansvm.storage.filesystem import get_filesystem, list_names, make_directory
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

_SUCCESS_MARKER = "_SUCCESS"  # marks a complete directory of parts, as in Spark and Hadoop
_RASTER_SIDECARS = ".aux.xml", ".ovr", ".msk"  # a GIS adds them to a raster, and then trusts them
_MODEL_PREFIX = b'{"format":"leansvm"'


class _StagedFile(NamedTuple):
    file: Location
    writer: Writer
    slice_count: int


class OutputTransaction:
    """The new version of an output, which no reader sees until `commit`. See `open_output`."""

    def __init__(
        self,
        output: Output,
        targets: Sequence[Location],
        lock: Lock,
        *,
        overwrite: bool,
        is_directory: bool,
    ) -> None:
        self.lock = lock
        self._output, self._targets = output, targets
        self._overwrite, self._is_directory = overwrite, is_directory
        self._staging_directory = output.get_state_file("new")
        self._backup_directory = self._staging_directory / "old"
        self._staged_files: list[_StagedFile] = []
        self._has_staged = False

    def check_replaceable(self, protected: Collection[Location] = ()) -> Manifest:
        """Return the manifest, or raise `InputError` if an existing file is not replaceable.

        `protected` files never are. Those of another job or of the user need `overwrite`.
        """
        manifest = read_manifest(self._output)
        existing = _list_replaced_files(self._targets, is_directory=self._is_directory)
        if protected:
            _refuse_inputs(
                [*existing, *self._list_dropped_companions(manifest, self._targets)], protected
            )
        if existing and not self._overwrite:
            _refuse_other_owner(self._output, manifest)
            _refuse_foreign_files(existing, self._output, manifest)
        return manifest

    def stage(self, contents: Mapping[Location, Content]) -> list[Callable[[], Any]]:
        """Return the tasks that write `contents` to temporary files, on any host with access."""
        main = self._output.location
        last = main / _SUCCESS_MARKER if self._is_directory else main
        files = [*(file for file in contents if file != last), last]
        self._has_staged = True
        self.close()  # an earlier run may have left staged files
        make_directory(self._new_directory or self._staging_directory)

        def open_writer(file: Location) -> Writer:
            target = self._new_directory / file.name if self._new_directory else file
            return create_writer(target, contents.get(file, []), self._staging_directory)

        writers = (
            map_concurrently(open_writer, files) if main.is_remote else map(open_writer, files)
        )
        tasks: list[Callable[[], Any]] = []
        for file, writer in zip(files, writers, strict=True):
            content = contents.get(file, [])
            slices = writer.split(content)
            size, ends = get_content_size(content), select_signed_ends(content)
            tasks.append(partial(compute_signature, size, ends))
            tasks += [partial(writer.write, file_slice) for file_slice in slices]
            self._staged_files.append(_StagedFile(file, writer, len(slices)))
        return tasks

    def commit(self, fingerprint: str, task_results: Iterable[Any]) -> None:
        """Replace the output by the staged files, and record them as the job `fingerprint`'s.

        `task_results` are those of the tasks from `stage`, in their order.
        """
        output, results = self._output, iter(task_results)
        signatures, checksums, commits = {}, {}, []
        for file, writer, slice_count in self._staged_files:
            key = output.get_manifest_key(file)
            signatures[key] = [next(results)]
            write_results = list(islice(results, slice_count))
            commits.append(partial(writer.commit, write_results))
            if file.path:
                checksums[key] = write_results
        if not self.lock.is_held():
            raise LeanSVMError(
                f"the lock of {output.location} expired while this run was paused, and another "
                "run took over"
            )
        previous = self.check_replaceable()  # someone may have saved a file during a long run
        dropped = self._list_dropped_companions(
            previous, [staged.file for staged in self._staged_files]
        )
        # After a crash from here on, both versions of each file must still count as leansvm's.
        merged_signatures = {
            key: previous.signatures.get(key, []) + signatures.get(key, [])
            for key in previous.signatures | signatures
        }
        write_manifest(output, create_manifest(output, signatures=merged_signatures))
        if self._is_directory:
            self._replace_directory(commits)
        else:
            self._replace_files(commits, dropped)
        values = {"fingerprint": fingerprint, "signatures": signatures, "checksums": checksums}
        write_manifest(output, create_manifest(output, **values))
        delete_working_files(output.checkpoint_directory)
        logger.info("Committed %d files for %s", len(commits), output.location)

    def write(self, fingerprint: str, contents: Mapping[Location, Content]) -> None:
        """Stage and commit `contents` in this process."""
        self.commit(fingerprint, [task() for task in self.stage(contents)])

    def close(self) -> None:
        """Delete whatever is still staged, after undoing any interrupted swap of directories."""
        if not self._has_staged:
            return
        path, backup = self._output.location.path, self._backup_directory.path
        if path and backup and backup.exists() and not path.exists():
            backup.replace(path)
        clear_staging_directory(self._staging_directory)

    @property
    def _new_directory(self) -> Location | None:
        """Where a directory of parts is assembled on a disk."""
        is_swapped = self._is_directory and self._output.location.path
        return self._staging_directory / "parts" if is_swapped else None

    def _list_dropped_companions(
        self, manifest: Manifest, files: Iterable[Location]
    ) -> list[Location]:
        """Return the unedited companions in `manifest` that are not among the new `files`."""
        output = self._output
        kept_keys = set(map(output.get_manifest_key, files))
        keys = (key for key in manifest.signatures if key not in kept_keys and "/" not in key)
        companions = (output.location.parent / key for key in keys)
        return [file for file in companions if is_unedited(file, output, manifest)]

    def _replace_files(self, commits: list[partial[None]], dropped: list[Location]) -> None:
        """Delete `dropped` and the old rasters' sidecars. Then commit, the main file last."""
        files = [staged.file for staged in self._staged_files]
        rasters = [file for file in (*files, *dropped) if file.suffix.endswith(("tif", "tiff"))]
        sidecars = {file.with_name(file.name + end) for file in rasters for end in _RASTER_SIDECARS}
        for file in sidecars.union(dropped).difference(files):
            get_filesystem(file).delete(file)
        for commit in commits:
            commit()

    def _replace_directory(self, commits: list[partial[None]]) -> None:
        """Swap the directory. A bucket cannot, so there the marker is absent while parts change."""
        main = self._output.location
        if main.path and self._new_directory:
            for commit in commits:
                commit()
            if main.path.exists():
                main.path.replace(self._backup_directory.address)
            Path(self._new_directory.address).replace(main.path)
            return
        filesystem = get_filesystem(main)
        filesystem.delete(main / _SUCCESS_MARKER)
        old_files = {main, *(main / name for name in list_names(main))}
        new_files = (staged.file for staged in self._staged_files)
        map_concurrently(filesystem.delete, old_files.difference(new_files))
        map_concurrently(lambda commit: commit(), commits[:-1])
        commits[-1]()


@contextmanager
def open_output(
    output: Output,
    targets: Sequence[Location],
    *,
    protected: Collection[Location] = (),
    overwrite: bool = False,
    is_directory: bool = False,
    lock_timeout: float = 0.0,
) -> Iterator[OutputTransaction]:
    """Lock `output`, check that it may be replaced, and yield its transaction.

    Parameters
    ----------
    targets : the output's location, and those of its companions.
    protected : the job's input files and directories, which are never replaced or written into.
    overwrite : whether to replace files that leansvm did not write, or wrote for another job.
    is_directory : whether the output is a directory of parts.
    lock_timeout : the seconds to wait for another writer, before raising `BusyError`.
    """
    location = output.location
    if output.has_trailing_slash and not is_directory:
        raise InputError(f"{location}/ names a directory; add the output's own name to it")
    _refuse_nested_targets(targets, protected)
    with lock_name(location.parent, location.name, timeout=lock_timeout) as lock:
        transaction = OutputTransaction(
            output, targets, lock, overwrite=overwrite, is_directory=is_directory
        )
        try:
            transaction.check_replaceable(protected)
            yield transaction
        except (OSError, WriteError) as error:
            reason = getattr(error, "strerror", None) or error
            raise LeanSVMError(
                f"cannot write {location}: {reason}; any earlier output is intact"
            ) from error
        finally:
            transaction.close()


@contextmanager
def lock_name(directory: Location, name: str, *, timeout: float = 0.0) -> Iterator[Lock]:
    """Hold the lock of `name` in `directory`, and leave no new, empty directory behind."""
    check_writable(directory)
    state_directory = directory / STATE_DIRECTORY
    path = state_directory.path
    ancestors = (path, *path.parents) if path else ()
    with ExitStack() as stack:
        stack.callback(
            _remove_empty_directories, [parent for parent in ancestors if not parent.exists()]
        )
        try:
            lock = stack.enter_context(hold_lock(state_directory / f"{name}.lock", timeout=timeout))
        except BusyError:
            raise BusyError(f"another run is writing {directory / name}") from None
        except (InputError, WriteError) as error:
            raise InputError(f"cannot write in {directory}: {error}") from None
        yield lock


def _remove_empty_directories(directories: list[Path]) -> None:
    """Remove `directories`, each inside the next, up to the first that is not empty."""
    try:
        for directory in directories:
            directory.rmdir()
    except OSError as error:
        logger.debug("Keeping a new directory: %s", error)


def _list_replaced_files(targets: Iterable[Location], *, is_directory: bool) -> list[Location]:
    """Return the existing files that writing `targets` would replace."""
    files = []
    for target in targets:
        try:
            status = get_filesystem(target).stat(target)
        except NotFoundError:
            continue
        if not status.is_directory and (not target.path or target.path.is_file()):
            files.append(target)
            continue
        if not is_directory:
            raise InputError(f"{target} is not a file; give the output's own name")
        names = list_names(target)
        if others := [name for name in names if not name.startswith(("part-", _SUCCESS_MARKER))]:
            raise InputError(
                f"the directory {target} holds {format_list(others)}, and a directory of parts is "
                "replaced whole; choose another name"
            )
        files += [target / name for name in names]
    return files


def _refuse_nested_targets(targets: Iterable[Location], inputs: Iterable[Location]) -> None:
    """Refuse a target in an input's directory, where the next run would take it for input."""

    def resolve_links(location: Location) -> str:
        path = location.path
        return os.path.realpath(path).replace(os.sep, "/") if path else location.text

    prefixes = tuple(resolve_links(location).rstrip("/") + "/" for location in inputs)
    for target in targets:
        if resolve_links(target).startswith(prefixes):
            raise InputError(f"{target} lies inside an input directory; write it somewhere else")


def _refuse_inputs(replaced: list[Location], inputs: Iterable[Location]) -> None:
    """Refuse to replace one of `inputs`, under whatever name or link."""

    def get_identity(file: Location) -> object:
        if file.path and file.path.exists():
            status = file.path.stat()
            return status.st_dev, status.st_ino
        return file.address

    replaced_by_identity = {get_identity(file): file for file in replaced}
    for location in inputs if replaced else ():
        if file := replaced_by_identity.get(get_identity(location.container)):
            raise InputError(f"{file} is an input, which is never replaced; choose another name")


def _refuse_other_owner(output: Output, previous: Manifest) -> None:
    """Refuse to replace the output of another input or job file, for as long as that exists."""
    location, directory = output.location, output.location.parent
    new = create_manifest(output)
    if new.origin and previous.origin:
        relative_input = previous.owner and previous.owner.input
        moved_input = parse_relative(relative_input or previous.origin.input, directory)
        is_another_input = (
            new.origin.input != previous.origin.input
            and parse_relative(new.origin.input, directory) != moved_input
        )
        has_same_globs = new.origin.globs_fingerprint == previous.origin.globs_fingerprint
        if is_another_input and (has_same_globs or moved_input.is_remote or exists(moved_input)):
            raise InputError(
                f"the output for {new.origin.input} would be {location}, which was made from "
                f"{previous.origin.input}; tell them apart with {{name}} or {{folder}} in "
                "classify.output, or give --overwrite"
            )
    if (
        new.owner
        and previous.owner
        and new.owner.options_fingerprint != previous.owner.options_fingerprint
        and new.owner.job_file != previous.owner.job_file
        and exists(job_file := parse_relative(previous.owner.job_file, directory))
    ):
        raise InputError(
            f"{location} was made by another job, {job_file}; give each job its own model and "
            "classify.output, or give --overwrite"
        )


def _refuse_foreign_files(files: list[Location], output: Output, manifest: Manifest) -> None:
    """Refuse to replace any of `files` that is neither as leansvm wrote it, nor a model."""
    unedited_flags = map_concurrently(partial(is_unedited, output=output, manifest=manifest), files)
    for file, is_replaceable in zip(files, unedited_flags, strict=True):
        if not (is_replaceable or _is_model(file)):
            raise InputError(
                f"{file} exists, and is not as leansvm wrote it; choose another name, or "
                "replace it with --overwrite"
            )


def _is_model(file: Location) -> bool:
    if file.suffix != ".json":
        return False
    return get_filesystem(file).read_range(file, 0, len(_MODEL_PREFIX)) == _MODEL_PREFIX
