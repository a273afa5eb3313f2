import glob
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from leansvm.errors import AccessDeniedError, InputError, NotFoundError
from leansvm.storage.files import (
    WORLD_FILES,
    DeclaredVersion,
    add_sidecars,
    expand_glob,
    resolve_file,
    resolve_input,
    walk_files,
    write_bytes,
)
from leansvm.storage.paths import Location
from tests.storage.servers import Response, serve_bytes

MTIME = 1_700_000_000_000_000_000


def write_files(root, *names, data=b"x"):
    for name in names:
        if path := (root / name).path:
            path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(root / name, data)


def format_vrt(*sources):
    elements = (f'<SourceFilename relativeToVRT="1">{name}</SourceFilename>' for name in sources)
    return f"<VRTDataset>{''.join(elements)}</VRTDataset>"


def serve_directory(request):
    path = Path(request.path.lstrip("/"))
    if not path.is_file():
        return Response(404)
    return serve_bytes(request, path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'})


@pytest.fixture
def inputs():
    """Write one input of each kind to the current directory, all with the time `MTIME`."""
    write_files(Location.parse("."), "a.tif", "a.tif.aux.xml", "a.TFW", "b.tif", "c.nc")
    write_files(Location.parse("s.zarr"), "red/10", "red/2", "red/x.lock", ".zgroup")
    Path("inner.vrt").write_text(format_vrt("b.tif"))
    Path("outer.vrt").write_text(format_vrt("inner.vrt", "b.tif", "b.tif"))
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("e.tif", "x")
        archive.writestr("e.tif.msk", "x")
    for path in Path().rglob("*"):
        os.utime(path, ns=(MTIME, MTIME))


RELEASED_ENCODINGS = {
    "DIR/a.tif": '["DIR/a.tif", "a.tif", 1, TIME, "a.tif.aux.xml", 1, TIME, "a.TFW", 1, TIME]',
    "DIR/s.zarr": '["DIR/s.zarr", "2", 1, TIME, "10", 1, TIME]',
    "netcdf:DIR/c.nc:red": r'["netcdf:\"DIR/c.nc\":red", "c.nc", 1, TIME]',
    "zip://DIR/d.zip!e.tif": '["/vsizip/{DIR/d.zip}/e.tif", "DIR/d.zip", "d.zip", 204, TIME]',
    "DIR/outer.vrt": """["DIR/outer.vrt", "outer.vrt", 197, TIME,
        ["DIR/inner.vrt", "inner.vrt", 81, TIME],
        ["DIR/b.tif", "b.tif", 1, TIME], ["DIR/b.tif", "b.tif", 1, TIME]]""",
    "URL/a.tif?v=2&sig=x": r"""["URL/a.tif", [["v", "2"]], 1, ["\"TIME\""],
        ["URL/a.tif.aux.xml", [["v", "2"]], 1, ["\"TIME\""]]]""",
    "/vsizip/{URL/d.zip}/e.tif": r"""["/vsizip/{URL/d.zip}/e.tif",
        "URL/d.zip", [], 204, ["\"TIME\""]]""",
    "URL/inner.vrt": r"""["URL/inner.vrt", [], 81, ["\"TIME\""],
        ["URL/b.tif", [], 1, ["\"TIME\""]]]""",
}
"""The versions that earlier releases computed for `inputs`, which finished outputs depend on."""


@pytest.mark.parametrize("name", RELEASED_ENCODINGS)
def test_versions_keep_released_encoding(inputs, start_server, name):
    url = start_server(serve_directory).url

    def substitute(text):
        return text.replace("TIME", str(MTIME)).replace("URL", url).replace("DIR", str(Path.cwd()))

    resolved = resolve_input([Location.parse(substitute(name)), DeclaredVersion(["id", 1])])
    expected = [json.loads(substitute(RELEASED_ENCODINGS[name])), ["id", 1]]
    assert json.loads(json.dumps(resolved.encode_versions())) == expected
    assert pickle.loads(pickle.dumps(resolved)).encode_versions() == resolved.encode_versions()
    assert not resolved.has_changed()


def test_unknown_version_differs_in_each_process():
    code = (
        "from leansvm.storage.files import Location, resolve_file;"
        "print(resolve_file(Location('/vsimem/a.tif')).encode_versions())"
    )
    outputs = {subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)}
    assert len(outputs) == 2


@pytest.mark.parametrize(
    ("name", "part_name"),
    [
        ("L.SHP", "L.DBF"),
        ("l.tab", "l.dat"),
        ("l.gdb", "l.gdb/a01.gdbtable"),
        ("s.zarr", "s.zarr/red/0.0"),
        ("outer.vrt", "b.tif.aux.xml"),
    ],
)
def test_input_covers_every_file(inputs, name, part_name):
    part = Location.parse(part_name)
    write_files(Location.parse("."), part_name)
    Path(name).touch()
    before = resolve_input([Location.parse(name)])
    assert part in before.list_plain_locations()
    write_bytes(part, b"edited")
    assert before.has_changed()
    assert resolve_input([Location.parse(name)]).encode_versions() != before.encode_versions()


@pytest.mark.parametrize("name", ["a.tif", "a.tif.msk"])
def test_has_changed_detects_replaced_file(root, name):
    write_files(root, "a.tif", "a.tif.msk")
    resolved = resolve_input([root / "a.tif"])
    assert not resolved.has_changed()
    write_bytes(root / name, b"edited")
    assert resolved.has_changed()


def test_has_changed_detects_new_sidecar_and_deleted_file(inputs):
    first, second = (resolve_input([Location.parse(name)]) for name in ("a.tif", "b.tif"))
    Path("a.tif.msk").touch()
    Path("b.tif").unlink()
    assert first.has_changed() and second.has_changed()


def test_has_changed_requests_only_vrt_sources_over_http(inputs, start_server):
    server = start_server(serve_directory)
    resolved = resolve_input([Location(f"{server.url}/inner.vrt")])
    server.requests.clear()
    Path("b.tif").write_text("y")
    assert resolved.has_changed()
    assert [request.path for request in server.requests] == ["/b.tif"]


def test_input_keeps_order_and_reuses_resolved_files(inputs):
    first, second = Location.parse("a.tif"), resolve_file(Location.parse("zip://d.zip!e.tif"))
    resolved = resolve_input([second, DeclaredVersion("id"), first])
    assert list(resolved.index_by_location()) == [second.location, first]
    assert resolved.index_by_location()[second.location] is second
    assert resolved.list_plain_locations()[:2] == [Location.parse("d.zip"), first]


def test_remote_sidecars_cost_one_request_each(inputs, start_server):
    Path("a.tfw").write_text("x")
    server = start_server(serve_directory)
    file = resolve_file(Location(f"{server.url}/a.tif"))
    assert len(server.requests) == 3
    actual = [sidecar.location.name for sidecar in add_sidecars(file, WORLD_FILES).sidecars]
    assert actual == ["a.tif.aux.xml", "a.tfw"]


@pytest.mark.parametrize("denied", [["/a.tif.aux.xml"], ["/a.tif.aux.xml", "/a.tif.msk"]])
@pytest.mark.parametrize("absent_status", [403, 404])
def test_denied_sidecar_is_absent_only_if_server_hides_absence(start_server, absent_status, denied):
    responses = {"/a.tif": Response(200, b"x")} | dict.fromkeys(denied, Response(403))
    server = start_server(lambda request: responses.get(request.path, Response(absent_status)))
    if absent_status == 403:
        assert resolve_file(Location(f"{server.url}/a.tif")).sidecars == ()
    else:
        with pytest.raises(AccessDeniedError, match=r"a\.tif\.aux\.xml"):
            resolve_file(Location(f"{server.url}/a.tif"))


def test_empty_absent_and_directory_files(root):
    write_files(root, "in/empty.csv", data=b"")
    assert resolve_file(root / "in/empty.csv").read_bytes() == b""
    with pytest.raises(NotFoundError, match=r"absent\.csv"):
        resolve_file(root / "absent.csv")
    with pytest.raises(InputError, match="is a directory"):
        resolve_file(root / "in").read_bytes()


def test_vrt_cycle_is_rejected():
    Path("a.vrt").write_text(format_vrt("b.vrt"))
    Path("b.vrt").write_text(format_vrt("a.vrt"))
    with pytest.raises(InputError, match="itself"):
        resolve_file(Location.parse("a.vrt"))


def test_walk_skips_hidden_files_and_link_cycles():
    root = Location.parse("in")
    write_files(root, "a/10", "a/2", "_SUCCESS", ".hidden/3")
    Path("in/a/loop").symlink_to("..")
    assert list(walk_files(root)) == [root / "a/2", root / "a/10"]


@pytest.mark.parametrize("pattern", ["*", "*/*.tif", "**/*.tif", "a/**", "[ab]/1?.tif", "a/.*"])
def test_glob_matches_standard_library(root, pattern):
    names = "a/10.tif", "a/2.tif", "a/deep/3.tif", "a/.hidden.tif", "b/_4.tif", "5.tif"
    write_files(root, *names)
    write_files(Location.parse("reference"), *names)
    matches = glob.glob(pattern, root_dir="reference", recursive=True)  # noqa: PTH207
    expected = {root / name for name in matches if not name.endswith("/")}
    assert set(expand_glob(root / pattern)) == expected


def test_brackets_in_existing_name_are_literal(root):
    write_files(root, "job[1]/a[1].tif", "job[1]/a2.tif", "job1/a1.tif")
    assert expand_glob(root / "job[1]/a[1].tif") == [root / "job[1]/a[1].tif"]
    assert expand_glob(root / "job[1]/*2.tif") == [root / "job[1]/a2.tif"]
    assert expand_glob(root / "job[12]/a?.tif") == [root / "job1/a1.tif"]
