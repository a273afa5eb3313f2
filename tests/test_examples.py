"""The manual's examples, the jobs in jobs/, and the package as users install it."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from distributed import Security
from ruamel.yaml import YAML

from leansvm.cli.commands import run_command
from leansvm.config.loader import load_job
from leansvm.storage.files import read_bytes
from tests import deliveries, world
from tests.processes import LOOPBACK, DaskProcesses

ROOT = Path(__file__).parents[1]


def find_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
GUIDES = [page for page in PAGES if find_examples(page, "(?:sh|python)") and "bench" not in page]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A directory as the first guide leaves it, with the jobs beside it."""
    directory = tmp_path_factory.mktemp("demo")
    shutil.copytree(ROOT / "jobs", directory / "jobs")
    with chdir(directory):
        for command in (
            "demo .",
            "train --image scene.tif --labels labels.gpkg -o model.json",
            "classify model.json --image scene.tif -o map.tif",
        ):
            assert run_command(command.split()) == 0
    return directory


@pytest.mark.parametrize("page", GUIDES)
def test_page_examples_run(cli, demo, page):
    shutil.copytree(demo, ".", dirs_exist_ok=True)
    names = {}
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if language == "python":
            exec(text, names)
            continue
        for words in map(shlex.split, text.replace("\\\n", "").splitlines()):
            if words[:1] == ["leansvm"]:
                result = cli("", *words[1:])
                assert result.status == 0, result.err


@pytest.mark.parametrize("page", PAGES)
def test_page_has_valid_jobs_and_links(page):
    for text in find_examples(page, "yaml"):
        if {"train", "classify"} & set(YAML(typ="safe").load(text)):
            Path("job.yaml").write_text(text)
            load_job(Path("job.yaml"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        titles = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_catalogue_job_from_a_loopback_catalogue_to_a_bucket(cli, server, s3):
    items = [
        deliveries.write_item(
            "2024-06-04", base=f"{server.url}/", **{"s2:processing_baseline": "05.10"}
        )
    ]
    Path("items.json").write_text(json.dumps(items))
    deliveries.make_reflectance_model().save(s3 / "model.json")
    job = (ROOT / "jobs/catalogue.yaml").read_text().replace("s3://my-bucket", s3.text)
    job = job.replace("https://stac.example.com/v1", f"{server.url}/stac")
    Path("job.yaml").write_text(job.replace("46.85, 15.15, 46.96", "45.1, 15.15, 45.2"))
    first, second = (cli("run job.yaml --json").json for _ in range(2))
    assert (len(first["classified"]), len(second["skipped"])) == (1, 1)
    Path("map.tif").write_bytes(read_bytes(s3 / "maps/T33TWL_2024-06-04.tif"))
    assert np.array_equal(world.read_raster("map.tif"), deliveries.CLEAR_MAP)


@pytest.fixture
def truth():
    """The jobs, beside a small substitute for the demo."""
    truth = world.write_training_data()
    shutil.copytree(ROOT / "jobs", "jobs")
    for directory in ("demo", "jobs/training", "jobs/incoming"):
        Path(directory).mkdir()
        for file in ("scene.tif", "labels.gpkg"):
            shutil.copy(file, directory)
    return truth


def test_local_job(cli, truth):
    assert cli("run jobs/local.yaml").status == 0
    assert np.array_equal(world.read_raster("out/scene.tif"), truth)


def test_remote_job_trains_the_model_that_threads_train(cli, truth, tmp_path):
    security, directory = Security.temporary(), tmp_path / "jobs/tls"
    directory.mkdir()
    files = {"ca-file": "ca.pem", "cert": "client.pem", "key": "client.key"}
    for flag, name in files.items():
        (directory / name).write_text(
            security.tls_client_key if flag == "key" else security.tls_client_cert
        )
    with DaskProcesses(
        "elsewhere", [f"--tls-{flag}={directory / name}" for flag, name in files.items()]
    ) as dask:
        dask.add_worker(OPENBLAS_NUM_THREADS="1")
        assert cli(f"run jobs/remote.yaml --scheduler {dask.address}").status == 0
    assert np.array_equal(world.read_raster("out/scene.tif"), truth)
    assert cli("train --image scene.tif --labels labels.gpkg -o m.json --no-report").status == 0
    assert Path("m.json").read_bytes() == Path("out/model.json").read_bytes()


def run_slurm_job(cli, monkeypatch, sbatch):
    Path("bin").mkdir()
    mocks = {"sbatch": sbatch, "scancel": 'kill -KILL -- -"$1" 2>/dev/null; true'}
    for name, script in mocks.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    loopback = [
        "--set=cluster.options.scheduler_options.host=127.0.0.1",
        f"--set=cluster.options.worker_extra_args={LOOPBACK}",
    ]
    return cli("run jobs/slurm.yaml --set cluster.timeout=60", *loopback)


def test_sbatch_error_is_reported(cli, truth, monkeypatch):
    result = run_slurm_job(cli, monkeypatch, "echo invalid partition >&2; exit 1")
    assert result.status == 1 and "invalid partition" in result.err.rpartition("Error: dask")[2]


def test_slurm_job_runs_over_tls_with_mock_sbatch(cli, truth, monkeypatch):
    sbatch = 'cp "$1" job.$$; setsid bash job.$$ &>/dev/null & echo Submitted batch job $!'
    assert run_slurm_job(cli, monkeypatch, sbatch).status == 0
    assert np.array_equal(world.read_raster("out/scene.tif"), truth)
    assert "#SBATCH --cpus-per-task=8" in next(Path().glob("job.*")).read_text()


def test_nightly_job_as_systemd_starts_it(cli, truth):
    service = re.search(r"ExecStart=\S+ (.*)", Path("jobs/systemd/leansvm.service").read_text())[1]
    first, second = (cli(service.replace("/srv/leansvm", "jobs"), "--json").json for _ in range(2))
    assert (len(first["classified"]), len(second["skipped"])) == (1, 1)
    assert np.array_equal(world.read_raster("jobs/maps/scene.tif"), truth)


def test_wheel_runs_the_demo_from_an_empty_directory():
    def run(*command, **options):
        subprocess.run([sys.executable, *command], check=True, capture_output=True, **options)

    run("-m", "hatchling", "build", "--target", "wheel", "--directory", Path.cwd(), cwd=ROOT)
    shutil.unpack_archive(next(Path().glob("*.whl")), "site", "zip")
    for cached_kernel in (ROOT / "pipeline").rglob("*.nbc"):  # spares a minute of compiling
        copy = "site" / cached_kernel.relative_to(ROOT / "pipeline")
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(cached_kernel, copy)
    Path("empty").mkdir()
    paths = os.pathsep.join([str(Path("site").resolve()), *site.getsitepackages()])
    for command in (["demo", "."], ["run", "config.yaml"]):  # -S hides the editable install
        run("-S", "-m", "leansvm", *command, cwd="empty", env=os.environ | {"PYTHONPATH": paths})
    assert Path("empty/out/scene.tif").exists() and Path("empty/out/model.html").exists()
