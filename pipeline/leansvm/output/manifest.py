"""An output's names and its manifest: which job wrote it, and how to recognise its files.

The manifest, lock, checkpoints and staged files of an output lie in `.leansvm` beside it.
Released manifests hold digests made here, so their encodings must never change.
"""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from isal.isal_zlib import crc32

from leansvm.errors import InputError, NotFoundError, redact_credentials
from leansvm.output.checkpoints import (
    ByteRange,
    Content,
    get_content_size,
    read_content,
)
from leansvm.output.writers import get_slice_size, trim_item
from leansvm.storage.filesystem import get_filesystem, list_names, read_if_exists
from leansvm.storage.paths import Location

logger = logging.getLogger(__name__)

STATE_DIRECTORY = ".leansvm"

_MANIFEST_VERSION = 1
_SIGNED_BYTES = 1 << 16  # at each end of a file: they hold its directory, which most edits move


class Origin(NamedTuple):
    """The `input` that an output of `leansvm run` is named after, and a digest of its globs."""

    globs_fingerprint: str
    input: str


class Owner(NamedTuple):
    """The `job_file` of `leansvm run` that makes an output, and a digest of its options for it."""

    job_file: Location
    options_fingerprint: str


@dataclass(frozen=True)
class Output:
    """A main file at `location` with any companions beside it, or a directory of parts.

    `text` is how the user spelt it.
    """

    location: Location
    text: str
    origin: Origin | None = None
    owner: Owner | None = None

    @classmethod
    def parse(
        cls,
        name: str | os.PathLike[str] | Location,
        *,
        origin: Origin | None = None,
        owner: Owner | None = None,
    ) -> Self:
        """Return the output called `name`. Raise `InputError` if nothing can be written there."""
        location = Location.parse(name)
        check_writable(location)
        text = name.address if isinstance(name, Location) else os.fspath(name)
        return cls(location, text, origin, owner)

    @property
    def has_trailing_slash(self) -> bool:
        """Whether the user asked for a directory."""
        return self.text.endswith("/")

    @property
    def checkpoint_directory(self) -> Location:
        return self.get_state_file("parts")

    def get_state_file(self, suffix: str) -> Location:
        """Return this output's file or directory with `suffix` in the state directory."""
        return self.location.parent / STATE_DIRECTORY / f"{self.location.name}.{suffix}"

    def get_companion(self, suffix: str) -> Location:
        """Return the file that has the main file's stem, followed by `suffix`."""
        return self.location.with_name(self.location.stem + suffix)

    def get_manifest_key(self, file: Location) -> str:
        """Return the name of `file` relative to the output's parent directory."""
        return f"{self.location.name}/{file.name}" if file.parent == self.location else file.name

    def format_name(self, file: Location) -> str:
        """Name the main file or a companion as the user would: relative, if the output was."""
        if file.path and file.parent == self.location.parent:
            return str(Path(self.text).with_name(file.name))
        return str(file)


class OwnerRecord(msgspec.Struct, frozen=True):
    """An `Owner` and its input. Local names are relative, so that a project can be moved."""

    job_file: str
    options_fingerprint: str = msgspec.field(name="settings")
    input: str | None = None


class Manifest(msgspec.Struct, omit_defaults=True):
    """The `fingerprint` of the job that wrote an output, and what identifies each of its files.

    A file is leansvm's own if it has one of its `signatures`. On a disk, `checksums` has one
    entry for each of its slices. Both are by `Output.get_manifest_key`.
    """

    version: int
    fingerprint: str | None = msgspec.field(default=None, name="job")
    origin: Origin | None = None
    owner: OwnerRecord | None = msgspec.field(default=None, name="maker")
    signatures: dict[str, list[str]] = msgspec.field(default_factory=dict, name="files")
    checksums: dict[str, list[int]] = {}


def compute_fingerprint(*values: Any) -> str:
    """Digest `values`: a job's inputs and options. An option at its default does not count."""
    encoded = msgspec.json.encode(_to_plain_data(values), order="sorted")
    return blake2b(encoded, digest_size=16).hexdigest()


def check_writable(location: Location) -> None:
    """Raise `InputError` unless `location` is a plain path, or a well-formed key in a bucket."""
    location.check_write_support()
    if location.in_bucket and {"", ".", ".."} & set(location.address.split("/")[2:]):
        # A bucket takes these as part of the key, and clients do not agree on listing them.
        raise InputError(f"cannot write {location}; spell it without a doubled /, a . or a ..")


def create_manifest(output: Output, **values: Any) -> Manifest:
    """Return a manifest with the origin and the owner of `output`, and the fields in `values`."""
    directory, owner = output.location.parent, None
    if output.owner:
        source = output.origin and _format_relative(Location.parse(output.origin.input), directory)
        job_file = _format_relative(output.owner.job_file, directory)
        owner = OwnerRecord(job_file, output.owner.options_fingerprint, source)
    return Manifest(_MANIFEST_VERSION, origin=output.origin, owner=owner, **values)


def read_manifest(output: Output) -> Manifest:
    """Return the manifest of `output`, or an empty one if it is missing or damaged."""
    file = output.get_state_file("json")
    if (data := read_if_exists(file)) is None:
        return Manifest(_MANIFEST_VERSION)
    try:
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        logger.warning("Ignoring the damaged manifest %s: %s", file, error)
        return Manifest(_MANIFEST_VERSION)


def write_manifest(output: Output, manifest: Manifest) -> None:
    """Replace the manifest of `output` atomically."""
    file = output.get_state_file("json")
    get_filesystem(file).put(file, msgspec.json.encode(manifest))


def list_outputs(directory: Location) -> list[Output]:
    """Return the outputs in `directory` that have a manifest."""
    if not (directory.path or directory.in_bucket):
        return []
    try:
        names = list_names(directory / STATE_DIRECTORY)
    except InputError as error:  # a public bucket of inputs need not allow it
        logger.info("Assuming that %s holds no outputs: %s", directory, error)
        return []
    stems = (name.removesuffix(".json") for name in names if name.endswith(".json"))
    return [Output.parse(directory / stem) for stem in stems]


def is_up_to_date(output: Output, fingerprint: str, files: Iterable[Location]) -> bool:
    """Return whether the job `fingerprint` wrote `files`, or a directory, and all are intact."""
    manifest = read_manifest(output)
    parts = [output.location.parent / key for key in manifest.signatures if "/" in key]
    return manifest.fingerprint == fingerprint and all(
        has_recorded_signature(file, output, manifest) for file in parts or files
    )


def list_intact_files(output: Output) -> list[Location]:
    """Return the files of `output` that are still as leansvm wrote them."""
    manifest = read_manifest(output)
    files = (output.location.parent / key for key in manifest.signatures)
    return [file for file in files if has_recorded_signature(file, output, manifest)]


def has_recorded_signature(file: Location, output: Output, manifest: Manifest) -> bool:
    """Return whether the size and both ends of `file` are as `manifest` records them."""
    if not (signatures := manifest.signatures.get(output.get_manifest_key(file))):
        return False
    filesystem = get_filesystem(file)
    try:
        status = filesystem.stat(file)
        if status.is_directory:
            return False
        length = min(status.size, _SIGNED_BYTES)
        starts = (0, status.size - length) if length else ()
        ends = [filesystem.read_range(file, start, start + length) for start in starts]
    except NotFoundError:
        return False
    except InputError as error:
        logger.info("Cannot verify %s, so it does not count as leansvm's: %s", file, error)
        return False
    return compute_signature(status.size, ends) in signatures


def is_unedited(file: Location, output: Output, manifest: Manifest) -> bool:
    """Return whether `file` has its signature and, on a disk, the checksums in `manifest`.

    It is read in full only if it is no older than the manifest.
    """
    if not has_recorded_signature(file, output, manifest):
        return False
    checksums = manifest.checksums.get(output.get_manifest_key(file))
    manifest_path = output.get_state_file("json").path
    if not (checksums and file.path and manifest_path):
        return True
    status = file.path.stat()
    if status.st_mtime_ns < manifest_path.stat().st_mtime_ns:
        return True
    with file.path.open("rb") as stream:
        slice_size = get_slice_size(status.st_size)
        return all(crc32(stream.read(slice_size)) == checksum for checksum in checksums)


def select_signed_ends(content: Content) -> Content:
    """Return the first and the last bytes of `content`, which its signature digests."""
    return _take_end(content, from_end=False) + _take_end(reversed(content), from_end=True)[::-1]


def compute_signature(size: int, ends: Content) -> str:
    """Return what identifies a file of `size` bytes with these `ends`, and survives copying."""
    return f"{size}:{blake2b(b''.join(read_content(ends)), digest_size=16).hexdigest()}"


def parse_relative(name: str, directory: Location) -> Location:
    """Return the location that a manifest of an output in `directory` calls `name`."""
    location = Location.parse(name, directory.path)
    return Location(os.path.normpath(location.path)) if location.path else location


def _format_relative(location: Location, directory: Location) -> str:
    if location.path and directory.path and location.path.drive == directory.path.drive:
        return os.path.relpath(location.path, directory.path)
    return str(location)


def _take_end(items: Iterable[bytes | ByteRange], *, from_end: bool) -> list[bytes | ByteRange]:
    taken, remaining = list[bytes | ByteRange](), _SIGNED_BYTES
    for item in items:
        length = get_content_size([item])
        if length >= remaining:
            start = length - remaining if from_end else 0
            return [*taken, trim_item(item, start, start + remaining)]
        taken.append(item)
        remaining -= length
    return taken


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, Location):
        return str(value)
    if is_dataclass(value):
        values = ((field, getattr(value, field.name)) for field in fields(value))
        return {
            field.name: _to_plain_data(item)
            for field, item in values
            if item not in (field.default, {})
        }
    if isinstance(value, dict):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_to_plain_data(item) for item in value]
    return redact_credentials(value) if isinstance(value, str) else value
