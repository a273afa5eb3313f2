import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from leansvm.errors import NotFoundError, ReadError
from leansvm.storage import files
from leansvm.storage.paths import Location
from tests.storage.servers import serve_bytes

DATA = np.random.default_rng(0).bytes(100_000)


def write_archive(archive_format):
    """Write `in/a.tif` and its sidecar to an archive, and return its path."""
    Path("content/in").mkdir(parents=True)
    Path("content/in/a.tif").write_bytes(DATA)
    Path("content/in/a.tif.msk").write_bytes(b"mask")
    if archive_format != "stored":
        return Path(shutil.make_archive("a", archive_format, "content"))
    with zipfile.ZipFile("a.zip", "w") as archive:
        for path in Path("content/in").iterdir():
            archive.write(path, f"in/{path.name}")
    return Path("a.zip")


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("archive_format", ["stored", "zip", "tar", "gztar"])
def test_members_are_listed_and_read(start_server, archive_format, is_remote):
    path = write_archive(archive_format)
    server = start_server(lambda request: serve_bytes(request, path.read_bytes()))
    root = Location.parse(f"{server.url}/{path.name}" if is_remote else path).archive_root
    assert files.list_directory(root) == {root / "in": True}
    assert list(files.walk_files(root)) == [root / "in/a.tif", root / "in/a.tif.msk"]
    assert files.is_directory(root / "in") and not files.exists(root / "in/b.tif")
    file = files.resolve_file(root / "in/a.tif")
    assert (file.size, file.is_compressed) == (len(DATA), archive_format in ("zip", "gztar"))
    assert file.read_range(99_990, 200_000) == DATA[99_990:]
    assert [sidecar.read_bytes() for sidecar in file.sidecars] == [b"mask"]
    with pytest.raises(NotFoundError, match=r"b\.tif"):
        files.read_bytes(root / "b.tif")


def test_resolved_archive_saves_requests(start_server):
    path = write_archive("stored")
    server = start_server(lambda request: serve_bytes(request, path.read_bytes()))
    archive = files.resolve_file(Location(f"{server.url}/a.zip"))
    members = list(files.walk_files(archive.location.archive_root, archive=archive))
    server.requests.clear()
    assert len(files.find_files(members, archive=archive)) == 2
    assert len(files.resolve_files(members, archive=archive)) == 2
    assert not server.requests


def test_index_follows_changes_of_archive():
    path = write_archive("zip")
    root = Location.parse(path).archive_root
    assert files.exists(root / "in")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ReadError, match=r"a\.zip; it may be truncated"):
        files.list_directory(root)
