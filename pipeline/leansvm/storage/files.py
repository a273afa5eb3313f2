"""The files of an input: listing directories, resolving versions and sidecars, and reading.

Every function takes a local path, a URL or a member of an archive. Where one has an `archive`
parameter, that is the resolved archive that contains the location, if the caller has it; passing
it saves a request for a remote archive's version.
"""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, cast
from urllib.parse import parse_qsl, urlsplit
lazy from xml.etree import ElementTree

from leansvm.concurrency import map_concurrently
from leansvm.errors import (
    AccessDeniedError,
    InputError,
    NotFoundError,
    WriteError,
    format_list,
    redact_credentials,
)
from leansvm.storage.filesystem import get_filesystem, translate_read_errors
from leansvm.storage.paths import Location, get_natural_sort_key
lazy from leansvm.storage.archives import ArchiveEntry, open_member, read_data_offset, read_entries
lazy from leansvm.storage.range_cache import ByteRange, RemoteFile, RemoteStream, Span, fetch_head

logger = logging.getLogger(__name__)

WORLD_FILES = "{stem}.tfw", "{stem}.jgw", "{stem}.j2w", "{stem}.pgw", "{stem}.wld", "{stem}.RPB"
"""Sidecar patterns to try for a remote raster that has no georeferencing of its own."""

# Suffixes of sidecars that follow a file's whole name, and of those that follow its stem.
_NAME_SUFFIXES = ".aux.xml", ".msk", ".hdr", "-wal"
_STEM_SUFFIXES = ".hdr", ".tfw", ".jgw", ".j2w", ".wld", ".rpb", ".prj", ".dbf", ".shx", ".cpg"
_RARE_STEM_SUFFIXES = ".pgw", ".tifw", ".dat", ".map", ".id", ".mid", ".xsd", ".ige"
# Each remote sidecar costs a request, so only those that suit the format are tried.
_SIDECAR_PATTERNS = {
    ".shp": ("{stem}.shx", "{stem}.dbf", "{stem}.prj", "{stem}.cpg"),
    ".tab": ("{stem}.dat", "{stem}.map", "{stem}.id"),
    **dict.fromkeys((".tif", ".tiff", ".gtif", ".jp2"), ("{name}.aux.xml", "{name}.msk")),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".gz", ".parquet", ".parq", ".pq", ".xml"), ()),
    **dict.fromkeys((".json", ".geojson", ".gpkg", ".fgb", ".kml", ".kmz", ".zip", ".tar"), ()),
}
_DEFAULT_PATTERNS = "{name}.aux.xml", "{name}.msk", "{name}.hdr", "{stem}.hdr", "{stem}.prj"

_WILDCARD = re.compile(r"[*?[]")
_SIGNATURE_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|.*(signature|token|accesskeyid)|auth.*|api_?key|expires|policy|key-pair-id"
    r"|sig|s[eprstv]|spr|srt|sk(oid|tid|[estv])",  # Azure's
    re.IGNORECASE,
)
# Encodes a missing version. It differs in each process, so that no later run reuses a result.
_UNKNOWN_VERSION = os.urandom(8).hex()

type _OptionalEntry = ArchiveEntry | None  # in a field, the name itself would be imported at once


@dataclass(frozen=True)
class ResolvedFile:
    """One version of a file, with all the metadata that reading it needs.

    Attributes:
        location: The file's name.
        size: Its length in bytes; for a subdataset, that of its container.
        version: The ETag or date, or `st_mtime_ns` on a disk; for a member, that of its archive.
            None if the server gives none, or only GDAL can read the file.
        is_directory: Whether it is a directory, such as a Zarr store or a file geodatabase.
        sidecars: The files beside it that belong to it; for a local directory, the files in it.
        sources: The rasters that a VRT names.
        archive: The archive that contains a member.
        entry: A member's position in `archive`.
        cache_key: Identifies a plain remote file's bytes in the range cache of any process.
    """

    location: Location
    size: int
    version: str | int | None
    is_directory: bool = False
    sidecars: tuple[ResolvedFile, ...] = field(default=(), compare=False, repr=False)
    sources: tuple[ResolvedFile, ...] = field(default=(), compare=False, repr=False)
    archive: ResolvedFile | None = field(default=None, compare=False, repr=False)
    entry: _OptionalEntry = field(default=None, compare=False, repr=False)
    cache_key: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_compressed(self) -> bool:
        """Whether it is a compressed member of an archive, which reads only sequentially."""
        return self.entry is not None and self.entry.is_compressed

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a seekable binary stream."""
        if self.location.is_gdal_only:
            raise InputError(f"only a raster can be read from {self}; give a path or a URL")
        if self.is_directory:
            raise InputError(f"{self} is a directory; expected a file")
        if self._is_range_cached:
            yield cast(IO[bytes], RemoteStream(*self._locate_bytes(), self.size))
        elif self.archive and self.location.member:
            with (
                self.archive.open() as archive_stream,
                open_member(archive_stream, self.archive.location, self.location.member) as stream,
            ):
                yield stream
        else:
            with (
                translate_read_errors(path := Path(self.location.address)),
                path.open("rb") as file,
            ):
                yield file

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`, or to the end of the file."""
        if self._is_range_cached:
            remote_file, offset = self._locate_bytes()
            return remote_file.read_range(offset + start, offset + min(stop, self.size))
        with self.open() as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def read_bytes(self) -> bytes:
        """Return the whole file."""
        with self.open() as stream:
            return stream.read()

    def prefetch(self, ranges: Iterable[ByteRange]) -> list[Span]:
        """Start fetching `ranges` of a remote file. They stay cached while the result is held."""
        if not self._is_range_cached:
            return []
        remote_file, offset = self._locate_bytes()
        return remote_file.prefetch((offset + start, offset + stop) for start, stop in ranges)

    def list_sources(self) -> list[ResolvedFile]:
        """Return a VRT's sources, each followed by its own."""
        return [file for source in self.sources for file in (source, *source.list_sources())]

    def list_plain_files(self) -> list[ResolvedFile]:
        """Return this file or its archive, its sidecars, and the same for a VRT's sources."""
        containers = (file.archive or file for file in (self, *self.list_sources()))
        files = (file for container in containers for file in (container, *container.sidecars))
        return list(dict.fromkeys(files))

    def encode_versions(self) -> list[object]:
        """Return JSON values that change whenever the file, a sidecar or a VRT's source does.

        Manifests store digests of this encoding, so any change to it invalidates finished outputs.
        """
        return [*_encode_version(self), *map(_encode_version, self.list_sources())]

    @property
    def _is_range_cached(self) -> bool:
        return self.location.is_remote and not self.is_compressed

    def _locate_bytes(self) -> tuple[RemoteFile, int]:
        """Return the plain remote file that contains this file's bytes, and their offset in it."""
        if not (self.archive and self.entry):
            return RemoteFile(self.location, self.size, self.version, self.cache_key), 0
        with self.archive.open() as stream:
            offset = read_data_offset(stream, self.archive.location, self.entry)
        return self.archive._locate_bytes()[0], offset


@dataclass(frozen=True)
class DeclaredVersion:
    """A JSON `value` from a catalogue, which stands for files that are too many to resolve."""

    value: object


@dataclass(frozen=True)
class ResolvedInput:
    """All that a result depends on. The order of `parts` is significant to its fingerprint."""

    parts: tuple[ResolvedFile | DeclaredVersion, ...]

    @property
    def files(self) -> tuple[ResolvedFile, ...]:
        """The parts that are files."""
        return tuple(part for part in self.parts if isinstance(part, ResolvedFile))

    def encode_versions(self) -> list[object]:
        """Return the version of each part, in the encoding that a fingerprint digests."""
        return [
            part.encode_versions() if isinstance(part, ResolvedFile) else part.value
            for part in self.parts
        ]

    def has_changed(self) -> bool:
        """Return whether any file was modified or deleted since it was resolved.

        An HTTP server is asked only about a VRT's sources. For the files themselves it gives the
        version in each response, so a change has already failed the read.
        """
        files = [file for file in self.files if not file.location.is_http]
        files += [source for file in self.files for source in file.list_sources()]
        containers = list(dict.fromkeys(file.archive or file for file in files))
        is_remote = any(file.location.is_remote for file in containers)
        return any((map_concurrently if is_remote else map)(_has_changed, containers))

    def list_plain_locations(self) -> list[Location]:
        """Return the plain files and directories that no output may replace."""
        files = (plain_file for file in self.files for plain_file in file.list_plain_files())
        return list(dict.fromkeys(file.location.container for file in files))

    def index_by_location(self) -> dict[Location, ResolvedFile]:
        """Return `files` by their locations."""
        return {file.location: file for file in self.files}


# Resolving


def resolve_input(parts: Iterable[Location | ResolvedFile | DeclaredVersion]) -> ResolvedInput:
    """Return an input of `parts`, in which each `Location` is replaced by its resolved file."""
    parts = list(parts)
    files = iter(resolve_files(part for part in parts if isinstance(part, Location)))
    return ResolvedInput(
        tuple(next(files) if isinstance(part, Location) else part for part in parts)
    )


def resolve_file(
    location: Location,
    *,
    sidecar_patterns: Sequence[str] | None = None,
    archive: ResolvedFile | None = None,
) -> ResolvedFile:
    """Return the current version of the file at `location`, with its sidecars and sources.

    A local file always gets all its sidecars. For a remote file or a member, `sidecar_patterns`
    are the names to try, such as `{stem}.prj`; by default, those usual for its format. A sidecar
    that exists but cannot be fetched is an error, since it may hold the nodata value or the mask.
    """
    return _resolve_sources(_resolve_with_sidecars(location, sidecar_patterns, archive), ())


def resolve_files(
    locations: Iterable[Location],
    *,
    sidecar_patterns: Sequence[str] | None = None,
    archive: ResolvedFile | None = None,
) -> list[ResolvedFile]:
    """Call `resolve_file` with `sidecar_patterns` on `locations`, concurrently if remote."""
    locations = list(locations)
    containers = dict.fromkeys(
        location.container for location in locations if location.member is not None
    )
    archives = {container: _resolve_archive(container, archive) for container in containers}

    def resolve(location: Location) -> ResolvedFile:
        container = archives.get(location.container)
        return resolve_file(location, sidecar_patterns=sidecar_patterns, archive=container)

    return map_locations(resolve, locations)


def find_files(
    locations: Iterable[Location], *, archive: ResolvedFile | None = None
) -> dict[Location, ResolvedFile]:
    """Resolve those of `locations` that exist, without the sidecars of remote files or members."""
    locations = list(locations)
    outcomes = map_locations(lambda location: _try_resolve(location, archive), locations)
    return {file.location: file for file in _select_existing(locations, outcomes)}


def add_sidecars(file: ResolvedFile, patterns: Sequence[str]) -> ResolvedFile:
    """Return a remote file or member `file` with the further sidecars that `patterns` name."""
    sidecars = find_files(_format_sidecars(file.location, patterns), archive=file.archive)
    return replace(file, sidecars=(*file.sidecars, *sidecars.values()))


def is_sidecar(location: Location) -> bool:
    """Return whether `location` is named like the sidecar of another file."""
    return location.name.lower().endswith((*_NAME_SUFFIXES, *_STEM_SUFFIXES, ".ovr"))


# Reading and writing


def read_bytes(location: Location, *, archive: ResolvedFile | None = None) -> bytes:
    """Return the whole file at `location`. A plain remote file takes one request."""
    if location.member is None and not location.is_gdal_only:
        return get_filesystem(location).read_range(location)
    return _resolve_plain(location, archive).read_bytes()


def write_bytes(location: Location, data: bytes) -> None:
    """Atomically and durably replace the local file or object at `location` with `data`."""
    location.check_write_support()
    try:
        get_filesystem(location).put(location, data, durable=True)
    except WriteError as error:
        raise InputError(f"cannot write {location}: {error}") from None


# Directories and glob patterns


def exists(location: Location, *, archive: ResolvedFile | None = None) -> bool:
    """Return whether `location` is a file or directory. What only GDAL reads is assumed to be."""
    try:
        if location.member is not None or location.is_gdal_only:
            _resolve_plain(location, archive)
        else:
            get_filesystem(location).stat(location)
    except NotFoundError:
        return False
    return True


def is_directory(location: Location, *, archive: ResolvedFile | None = None) -> bool:
    """Return whether `location` can be listed, which nothing on an HTTP server can."""
    if location.subdataset or location.is_gdal_only:
        return False
    if location.member is not None:
        return bool(_list_names(location, archive))
    try:
        return not location.is_http and get_filesystem(location).stat(location).is_directory
    except NotFoundError:
        return False


def list_directory(
    directory: Location, *, archive: ResolvedFile | None = None
) -> dict[Location, bool]:
    """Return the visible children of `directory` in natural order, each with `is_directory`."""
    names = _list_names(directory, archive)
    visible_names = [name for name in names if not name.startswith((".", "_"))]
    return {
        directory / name: names[name] for name in sorted(visible_names, key=get_natural_sort_key)
    }


def walk_files(directory: Location, *, archive: ResolvedFile | None = None) -> Iterator[Location]:
    """Yield the visible files in and below `directory`, following symbolic links but no cycle."""
    if directory.member is not None:
        archive = _resolve_archive(directory, archive)

    def walk(parent: Location, ancestors: tuple[str, ...]) -> Iterator[Location]:
        real_path = os.path.realpath(parent.path) if parent.path else parent.text
        if real_path not in ancestors:
            for child, is_subdirectory in list_directory(parent, archive=archive).items():
                yield from walk(child, (*ancestors, real_path)) if is_subdirectory else [child]

    return walk(directory, ())


def is_glob(location: Location) -> bool:
    """Return whether `location` has wildcards, and is not an existing name such as `job[1]`."""
    if not _WILDCARD.search(location.address):
        return False
    if location.in_bucket and location == location.container:
        return "*" in location.address or not exists(location)  # `*` is not worth a request
    return bool(location.path) and not os.path.lexists(location.address)


def expand_glob(pattern: Location) -> list[Location]:
    """Return the matches of `pattern` in natural order, or `pattern` itself if it is no glob.

    `**` matches any number of directories.
    """
    if not is_glob(pattern):
        return [pattern]
    root, segments = pattern.parent, [pattern.name]
    while is_glob(root):
        root, segments = root.parent, [root.name, *segments]
    if not _WILDCARD.search(segments[0]):  # the only wildcard is in an existing name
        root /= segments[0]
    if not is_directory(root):
        raise NotFoundError(f"the directory {root} does not exist")
    matches = set(_match_segments(root, segments))
    return sorted(matches, key=lambda match: get_natural_sort_key(match.address))


def _match_segments(directory: Location, segments: list[str]) -> Iterator[Location]:
    """Yield what the glob `segments` match, listing only the directories that could match."""
    segment, *remaining = segments
    if segment == "**" and remaining:
        yield from _match_segments(directory, remaining)
    name_pattern = re.compile(glob.translate(segment, seps="/"))
    child_segments = segments if segment == "**" else remaining
    for name, is_subdirectory in _list_names(directory, None).items():
        if name_pattern.match(name):
            if not remaining:
                yield directory / name
            if is_subdirectory and child_segments:
                yield from _match_segments(directory / name, child_segments)


def _list_names(directory: Location, archive: ResolvedFile | None) -> dict[str, bool]:
    """Return all names in `directory`, each with whether it is a directory."""
    if directory.member is None:
        return get_filesystem(directory).list(directory)
    prefix = f"{directory.member}/".lstrip("/")
    members = _get_entries(_resolve_archive(directory, archive))
    paths = (member.removeprefix(prefix) for member in members if member.startswith(prefix))
    return {path.partition("/")[0]: "/" in path for path in paths}


def map_locations[Result](
    function: Callable[[Location], Result], locations: Iterable[Location]
) -> list[Result]:
    """Apply `function` to `locations`, concurrently if any is remote."""
    locations = list(locations)
    if any(location.is_remote for location in locations):
        return map_concurrently(function, locations)
    return list(map(function, locations))


def _resolve_plain(location: Location, archive: ResolvedFile | None = None) -> ResolvedFile:
    """Resolve `location` without a VRT's sources, and without sidecars unless it is local."""
    if location.is_gdal_only:
        return ResolvedFile(location, 0, None)
    if location.member is not None:
        return _resolve_member(location, _resolve_archive(location, archive))
    if location.is_remote:
        head = fetch_head(location)
        return ResolvedFile(location, head.size, head.version, cache_key=head.cache_key)
    file = _stat_file(location)
    if file.is_directory:
        contents = walk_files(location.container)
        sidecars = [child for child in contents if child.suffix != ".lock"]
    else:
        sidecars = _list_local_sidecars(Path(location.address))
    return replace(file, sidecars=tuple(_stat_existing_files(sidecars)))


def _stat_file(location: Location) -> ResolvedFile:
    return ResolvedFile(location, *get_filesystem(location).stat(location))


def _stat_existing_files(locations: Iterable[Location]) -> Iterator[ResolvedFile]:
    """Yield the status of `locations`, except broken links and files that were just deleted."""
    for location in locations:
        try:
            yield _stat_file(location)
        except NotFoundError as error:
            logger.debug("skipping a sidecar: %s", error)


def _list_local_sidecars(path: Path) -> list[Location]:
    """Return the sidecars that exist beside `path`, with lower-case or upper-case suffixes."""
    candidates = [(path.name, suffix) for suffix in _NAME_SUFFIXES]
    candidates += [(path.stem, suffix) for suffix in (*_STEM_SUFFIXES, *_RARE_STEM_SUFFIXES)]
    names = (base + case(suffix) for base, suffix in candidates for case in (str.lower, str.upper))
    prefix = str(path).removesuffix(path.name)  # strings are faster to join than paths
    addresses = (prefix + name for name in names if name != path.name)
    return [Location(address) for address in addresses if os.access(address, os.F_OK)]


def _resolve_archive(member: Location, archive: ResolvedFile | None) -> ResolvedFile:
    """Return `archive` if it contains `member`, or else resolve the archive that does."""
    if archive and archive.location == member.container:
        return archive
    return _resolve_plain(member.container)


def _resolve_member(location: Location, archive: ResolvedFile) -> ResolvedFile:
    """Resolve the file or directory at `location` inside `archive`."""
    if entry := _get_entries(archive).get(location.member or ""):
        return ResolvedFile(location, entry.size, archive.version, archive=archive, entry=entry)
    if location.member and not _list_names(location, archive):
        raise NotFoundError(f"{location} does not exist")
    return ResolvedFile(location, 0, archive.version, is_directory=True, archive=archive)


def _get_entries(archive: ResolvedFile) -> Mapping[str, ArchiveEntry]:
    """Return the index of `archive`, which is read once for each version of it."""
    return _read_entries(archive, archive.version or archive.cache_key)


@lru_cache(256)
def _read_entries(archive: ResolvedFile, version: str | int) -> Mapping[str, ArchiveEntry]:
    logger.debug("reading the index of %s at version %s", archive, version)
    with archive.open() as stream:
        return read_entries(stream, archive.location)


def _resolve_with_sidecars(
    location: Location, patterns: Sequence[str] | None, archive: ResolvedFile | None
) -> ResolvedFile:
    """Resolve `location` and its sidecars; for a remote file, in one round trip."""
    if patterns is None:
        patterns = _SIDECAR_PATTERNS.get(location.suffix, _DEFAULT_PATTERNS)
    if location.is_gdal_only or not (location.is_remote or location.member is not None):
        return _resolve_plain(location)
    if location.member is not None:
        return add_sidecars(_resolve_plain(location, archive), patterns if location.member else ())
    sidecars = _format_sidecars(location, patterns)
    file, *outcomes = map_concurrently(_try_resolve, [location, *sidecars])
    if isinstance(file, NotFoundError) and is_directory(location):
        raise InputError(f"{location} is a directory; expected a file")
    if isinstance(file, InputError):
        raise file
    return replace(file, sidecars=tuple(_select_existing(sidecars, outcomes)))


def _format_sidecars(location: Location, patterns: Sequence[str]) -> list[Location]:
    names = (pattern.format(name=location.name, stem=location.stem) for pattern in patterns)
    return [location.with_name(name) for name in names]


def _try_resolve(
    location: Location, archive: ResolvedFile | None = None
) -> ResolvedFile | InputError:
    """Return the resolved file, or the error if it is absent or access to it is denied."""
    try:
        return _resolve_plain(location, archive)
    except (NotFoundError, AccessDeniedError) as error:
        return error


def _select_existing(
    locations: Sequence[Location], outcomes: Sequence[ResolvedFile | InputError]
) -> list[ResolvedFile]:
    """Return the files among `outcomes`, the results of requesting `locations` from one server.

    For a signed URL, or a bucket that may not be listed, a server denies access to every absent
    name. So a denial is an error unless the server also denies a name that is surely absent.
    """
    results = zip(locations, outcomes, strict=True)
    denials = {
        location: error for location, error in results if isinstance(error, AccessDeniedError)
    }
    if denials:
        location, error = next(iter(denials.items()))
        reports_absence = any(isinstance(outcome, NotFoundError) for outcome in outcomes)
        absent_name = location.with_name(f"{location.name}.absent")
        if reports_absence or not isinstance(_try_resolve(absent_name), AccessDeniedError):
            raise error
        logger.info("treating denied files as absent: %s", format_list(denials))
    return [outcome for outcome in outcomes if isinstance(outcome, ResolvedFile)]


def _resolve_sources(file: ResolvedFile, ancestors: tuple[Location, ...]) -> ResolvedFile:
    """Return `file` with its sources if it is a VRT. `ancestors` are the VRTs that led to it."""
    if file.location.suffix != ".vrt" or file.location.is_gdal_only:
        return file
    if file.location in ancestors:
        raise InputError(f"the VRT {file} is a source of itself")

    def resolve_source(location: Location) -> ResolvedFile:
        source = _resolve_with_sidecars(location, None, file.archive)
        return _resolve_sources(source, (*ancestors, file.location))

    return replace(file, sources=tuple(map_locations(resolve_source, _read_source_names(file))))


def _read_source_names(vrt: ResolvedFile) -> list[Location]:
    """Return the distinct rasters that `vrt` names."""
    try:
        root = ElementTree.fromstring(vrt.read_bytes())
    except ElementTree.ParseError as error:
        raise InputError(f"cannot open {vrt} as a raster: {error}") from None
    directory, sources = vrt.location.parent, []
    for element in (*root.iter("SourceFilename"), *root.iter("SourceDataset")):
        name, is_relative = (element.text or "").strip(), element.get("relativeToVRT") == "1"
        sources.append(directory.resolve_link(name) if is_relative else Location.parse(name))
    return list(dict.fromkeys(sources))


def _has_changed(file: ResolvedFile) -> bool:
    """Return whether the plain `file` or a sidecar differs now. A local one may gain a sidecar."""
    try:
        if file.location.is_remote:
            return any(_stat_file(part.location) != part for part in (file, *file.sidecars))
        return _encode_version(_resolve_plain(file.location)) != _encode_version(file)
    except NotFoundError as error:
        logger.info("an input was deleted: %s", error)
        return True


def _encode_version(file: ResolvedFile) -> list[object]:
    """Encode the versions of `file` and its sidecars."""
    location, text = file.location, file.location.text
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"the name {text} is not UTF-8; rename the file") from None
    if location.is_gdal_only:
        return [text, _UNKNOWN_VERSION]
    if file.archive:
        sidecars = () if location.is_remote else file.archive.sidecars
        return [str(location), *_encode_version(replace(file.archive, sidecars=sidecars))]
    if location.is_remote:
        # The query counts, except for a signature, which is renewed while the file is unchanged.
        parameters = parse_qsl(urlsplit(location.address).query)
        query = [pair for pair in parameters if not _SIGNATURE_PARAMETER.fullmatch(pair[0])]
        version = [file.version] if file.version else _UNKNOWN_VERSION
        sidecar_versions = map(_encode_version, file.sidecars)
        return [redact_credentials(text), query, file.size, version, *sidecar_versions]
    encoded: list[object] = [text]
    for part in file.sidecars if file.is_directory else (file, *file.sidecars):
        encoded += [part.location.name, part.size, part.version]
    return encoded
