"""Parsing and joining the names of files: paths, URLs, archive members and GDAL subdatasets."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urljoin, urlsplit

from leansvm.errors import InputError, redact_credentials

_HTTP_SCHEMES = "http://", "https://"
_BUCKET_SCHEMES = "s3://", "gs://", "az://"
_URL_SCHEMES = *_HTTP_SCHEMES, *_BUCKET_SCHEMES
_TAR_SUFFIXES = ".tar", ".tar.gz", ".tgz"

_GDAL_PREFIXES = {"/vsicurl/": "", "/vsis3/": "s3://", "/vsigs/": "gs://", "/vsiaz/": "az://"}
_MEMBER_PATTERNS = (
    re.compile(r"/vsi(?:zip|tar)/\{(?P<file>.+)\}/?(?P<member>.*)"),
    re.compile(r"/vsi(?:zip|tar)/(?P<file>.+?\.(?:zip|tar\.gz|tar|tgz))(?:/(?P<member>.*))?", re.I),
    re.compile(r"(?:zip|tar)(?:://|\+)(?P<file>[^!]+)!/?(?P<member>.*)"),
)
_SUBDATASET_PATTERNS = (
    re.compile(r'(?P<prefix>[A-Za-z]\w+:(?:\w+:)*")(?P<file>[^"]+)(?P<suffix>".*)'),
    re.compile(r"(?P<prefix>vrt://)(?P<file>[^?]+)(?P<suffix>.*)"),
    re.compile(r"(?P<prefix>/vsigzip/)(?P<file>.+)(?P<suffix>)"),
)
_QUOTING_DRIVERS = re.compile(r"netcdf|hdf|zarr", re.IGNORECASE)

type Signer = Callable[[], str]
"""Returns a file's URL with a new signature."""


@dataclass(frozen=True)
class Location:
    """The name of a file or directory. `files` and `filesystem` do all I/O on it.

    Attributes:
        address: An absolute path or a URL, which may contain credentials.
        member: A path inside the archive at `address`; empty for the archive's root.
        subdataset: The text before and after the file's name in a GDAL subdataset name.
        signer: Renews the signature in `address` when the server rejects it.
    """

    address: str
    member: str | None = None
    subdataset: tuple[str, str] | None = None
    signer: Signer | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(
        cls, name: str | os.PathLike[str] | Location, base_directory: Path | None = None
    ) -> Location:
        """Parse `name`. A relative path starts from `base_directory`, or the current directory."""
        if isinstance(name, Location):
            return name
        return _parse_name(os.fspath(name), base_directory or Path.cwd())

    def __str__(self) -> str:
        return redact_credentials(self.text)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> Location:
        if self.member is not None:
            return self._with_member(f"{self.member}/{name}".strip("/"))
        path, query = self._split_query()
        return Location(f"{path.rstrip('/')}/{quote(name) if self.is_http else name}{query}")

    @property
    def text(self) -> str:
        """The text that `parse` reads back. Unlike `str()`, it includes any credentials."""
        return self.format_gdal_name(self.address)

    @property
    def name(self) -> str:
        """The last component of the member or path."""
        return self._pure_path.name

    @property
    def stem(self) -> str:
        """The name without its suffix."""
        return self._pure_path.stem

    @property
    def suffix(self) -> str:
        """The name's suffix, in lower case."""
        return self._pure_path.suffix.lower()

    @property
    def parent(self) -> Location:
        """The directory that contains this location, with the same query."""
        if self.member:
            return self._with_member(self.member.rpartition("/")[0])
        path, query = self._split_query()
        return Location((path.rstrip("/").rpartition("/")[0] or "/") + query)

    @property
    def path(self) -> Path | None:
        """The path of a plain local file or directory, or None for any other location."""
        if self.is_remote or self.is_gdal_only or self.subdataset or self.member is not None:
            return None
        return Path(self.address)

    @property
    def container(self) -> Location:
        """The plain file that contains this member or subdataset, or else this location."""
        return replace(self, member=None, subdataset=None)

    @property
    def archive_root(self) -> Location:
        """The root directory inside the archive at `address`."""
        return self._with_member("")

    @property
    def is_remote(self) -> bool:
        """Whether it is on an HTTP server or in a bucket."""
        return self.address.startswith(_URL_SCHEMES)

    @property
    def is_http(self) -> bool:
        """Whether it is on an HTTP server."""
        return self.address.startswith(_HTTP_SCHEMES)

    @property
    def in_bucket(self) -> bool:
        """Whether it is in S3, Google Cloud Storage or Azure Blob Storage."""
        return self.address.startswith(_BUCKET_SCHEMES)

    @property
    def on_s3(self) -> bool:
        """Whether it is in an S3 bucket."""
        return self.address.startswith("s3://")

    @property
    def is_gdal_only(self) -> bool:
        """Whether it is in a virtual file system that only GDAL reads, and so has no version."""
        return not self.is_remote and (self.address.startswith("/vsi") or "://" in self.address)

    @property
    def is_archive(self) -> bool:
        """Whether it is named like a zip or tar archive, and is not itself a member of one."""
        return not self.member and self.name.lower().endswith((".zip", *_TAR_SUFFIXES))

    @property
    def is_tar(self) -> bool:
        """Whether `address` names a tar archive. An archive with any other name is a zip."""
        return self.container.name.lower().endswith(_TAR_SUFFIXES)

    def check_write_support(self) -> None:
        """Raise `InputError` unless it is a plain local path or an object in a bucket."""
        if not (self.path or (self.in_bucket and self == self.container)):
            raise InputError(f"cannot write {self}; give a path, or an s3://, gs:// or az:// URL")

    def with_name(self, name: str) -> Location:
        """Return the location called `name` in the same directory."""
        return self.parent / name

    def resolve_link(self, link: str) -> Location:
        """Return the target of `link`, a URL or a path in a file of this directory."""
        if "://" in link or link.startswith("/vsi") or (link[:1] == "/" and os.path.lexists(link)):
            return Location.parse(link)
        if self.is_http:
            return Location(urljoin(self._split_query()[0] + "/", link))
        if self.path:
            return Location.parse(link, self.path)
        target = self
        for part in PurePosixPath(link).parts:
            target = target.parent if part == ".." else target / part
        return target

    def format_gdal_name(self, address: str) -> str:
        """Return GDAL's name for this member or subdataset, with its container at `address`."""
        if self.member is not None:
            address = f"/vsi{'tar' if self.is_tar else 'zip'}/{{{address}}}/{self.member}"
            address = address.rstrip("/")
        return address.join(self.subdataset) if self.subdataset else address

    @property
    def _pure_path(self) -> PurePosixPath:
        path = unquote(urlsplit(self.address).path) if self.is_http else self.address
        return PurePosixPath(self.member or path)

    def _split_query(self) -> tuple[str, str]:
        """Split `address` before its query. Only in an HTTP URL does `?` start one."""
        if not self.is_http:
            return self.address, ""
        path, separator, query = self.address.partition("?")
        return path, separator + query

    def _with_member(self, member: str) -> Location:
        return replace(self, member=member, subdataset=None)


def format_gdal_path(address: str) -> str:
    """Return the path under which GDAL itself fetches the file at `address`."""
    for prefix, scheme in _GDAL_PREFIXES.items():
        if address.startswith(scheme or _HTTP_SCHEMES):
            return prefix + address.removeprefix(scheme)
    return address


def get_natural_sort_key(text: str) -> list[str | int]:
    """Return a sort key for `text` that puts `part2` before `part10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _parse_name(text: str, base_directory: Path) -> Location:
    """Split `text` into an address, a member and a subdataset."""
    for pattern in _MEMBER_PATTERNS:
        if match := pattern.fullmatch(text):
            member = (match["member"] or "").strip("/")
            return Location(_normalize_address(match["file"], base_directory), member)
    for pattern in _SUBDATASET_PATTERNS:
        if match := pattern.fullmatch(text):
            file = _parse_name(match["file"], base_directory)
            return replace(file, subdataset=(match["prefix"], match["suffix"]))
    subdataset = _parse_unquoted_subdataset(text, base_directory)
    return subdataset or Location(_normalize_address(text, base_directory))


def _parse_unquoted_subdataset(text: str, base_directory: Path) -> Location | None:
    """Parse a name such as `netcdf:cube.nc:red`, or return None if `text` is not one.

    The syntax is ambiguous, since a file's name may contain colons: the file is the part that
    exists.
    """
    if not re.match(r"[A-Za-z]\w+:(?!//)", text) or os.path.lexists(base_directory / text):
        return None
    parts = text.split(":")
    for start, stop in combinations(range(1, len(parts) + 1), 2):
        file = _parse_name(":".join(parts[start:stop]), base_directory)
        if parts[start] and (os.path.lexists(file.address) or file.member):
            quote_mark = '"' if _QUOTING_DRIVERS.match(text) else ""
            prefix = ":".join([*parts[:start], quote_mark])
            suffix = ":".join([quote_mark, *parts[stop:]])
            return replace(file, subdataset=(prefix, suffix))
    return None


def _normalize_address(text: str, base_directory: Path) -> str:
    """Return `text` as a URL or an absolute path."""
    for prefix, scheme in _GDAL_PREFIXES.items():
        url = scheme + text.removeprefix(prefix)
        if text.startswith(prefix) and url.startswith(_URL_SCHEMES):
            return _normalize_address(url, base_directory)
    if text.startswith(_BUCKET_SCHEMES):  # as on a disk, `out/` and `out` are one directory
        return re.sub(r"(?<=[^:/])/+$", "", text)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if "://" in text or text.startswith("/vsi"):
        return text
    return os.path.normpath(base_directory / os.path.expanduser(text))  # noqa: PTH111 - never raises
