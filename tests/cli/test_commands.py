import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from leansvm.cli.commands import leansvm
from tests import world
from tests.world import QUICK_TRAINING_FLAGS, write_raster, write_vectors

ROOT = Path(__file__).parents[2]
TRAIN = "train -o out/m.json --image scene.tif"


def test_demo_job_matches_repository_config_and_runs(cli):
    assert "simulated" in cli("demo demo").err
    expected = (ROOT / "config.yaml").read_text().replace(" demo/", " ")
    assert Path("demo/config.yaml").read_text() == expected
    summary = cli("run demo/config.yaml --json").json
    assert summary["trained"]["validation"]["accuracy"] > 0.95
    assert 0.05 < summary["classified"][0]["missing"] / 1_200**2 < 0.2
    assert {path.name for path in Path("demo/out").glob("[!.]*")} == {
        "model.json",
        "model.html",
        "scene.tif",
        "scene.tif.aux.xml",
        "scene.png",
    }
    Path("demo/config.yaml").write_text("# edited")
    cli("demo demo").assert_refused("--overwrite")


def test_train_inspect_and_classify(cli):
    expected = world.write_training_data()
    result = cli(f"{TRAIN} --labels labels.gpkg --field class --json")
    assert all(
        word in result.err for word in ("Samples", "Support vectors", "Prototypes", "the SVM's")
    )
    summary = result.json
    assert summary == cli("inspect out/m.json --json").json | {"suspects": []}
    assert summary["classes"] == [{"code": code, "name": world.NAMES[code]} for code in (1, 2, 3)]
    assert (summary["samples"], summary["prototypes"], len(summary["features"])) == (432, 6, 4)
    assert summary["validation"]["accuracy"] == summary["validation"]["svm_accuracy"] == 1
    assert cli("classify out/m.json --image scene.tif -o map.tif --json").json["chunks"] == {
        "total": 1,
        "computed": 1,
    }
    assert np.array_equal(world.read_raster("map.tif"), expected)


@pytest.mark.parametrize("selector", ["nsvm", "greedy_kpca --size 9", "kpca --size 9"])
def test_reduce_writes_real_rows(cli, selector):
    table = world.make_frame()
    table.to_parquet("t.parquet")
    kept_count = cli(
        f"reduce --table t.parquet --field label -o s.csv --json --selector {selector}"
    ).json["kept"]
    subset = pd.read_csv("s.csv")
    assert len(subset) == len(subset.merge(table)) == kept_count < 100
    assert kept_count == 9 or selector == "nsvm"


@pytest.mark.parametrize(
    ("command", "expected_words"),
    [
        ("classify model.json --image none.tif -o out/map.tif", ["none.tif", "does not exist"]),
        ("classify model.json --image labels.gpkg -o out/map.tif", ["labels.gpkg"]),
        ("classify model.json --image three.tif -o out/map.tif", ["needs 4 bands", "gives 3"]),
        ("classify truncated.json --image scene.tif -o out/map.tif", ["truncated.json", "damaged"]),
        ("classify scene.tif --image scene.tif -o out/map.tif", ["not a leansvm model"]),
        ("classify model.json --image scene.tif -o out/map.png", ["ends in .tif"]),
        (
            "classify model.json --image scene.tif -o out/map.tif --majority 4",
            ["majority", "3 or 5"],
        ),
        (
            "classify model.json --image scene.tif -o out/map.tif --scale 1,2",
            ["scale", "1 or 4"],
        ),
        (
            "classify model.json --image scene.tif -o out/map.tif --aoi 1,2,3,4",
            ["aoi", "covers none"],
        ),
        (
            "classify model.json --image scene.tif -o out/map.tif --class-colour 9=#000000",
            ["9", "1, 2, 3"],
        ),
        (f"{TRAIN} --labels labels.gpkg --field kind", ["no field kind", "fields are class"]),
        (f"{TRAIN} --labels outside.gpkg", ["no label", "falls on the scene"]),
        (f"{TRAIN} --labels one_class.gpkg", ["only one class, water"]),
        (f"{TRAIN} --labels truncated.json", ["cannot read", "truncated.json"]),
        (f"{TRAIN} --labels scene.tif", ["4 bands", "label raster"]),
        (f"{TRAIN} --labels many.tif", ["over 250 classes"]),
        (f"{TRAIN} --labels labels.gpkg --prototypes few", ["prototypes", "few", "auto"]),
        (f"{TRAIN} --labels labels.gpkg --bands 5", ["no band 5"]),
        (f"{TRAIN} {QUICK_TRAINING_FLAGS}", ["both image and labels"]),
        ("inspect none.json", ["none.json"]),
        ("run none.yaml", ["none.yaml"]),
    ],
)
def test_invalid_input_gives_one_error_and_no_output(cli, model, command, expected_words):
    world.write_training_data()
    write_raster("three.tif", world.make_pixels()[0][:3])
    write_raster("many.tif", np.arange(90 * 120, dtype="uint16").reshape(90, 120))
    write_vectors("outside.gpkg", [world.make_box(500, 0, 510, 10)], ["water"])
    write_vectors("one_class.gpkg", [world.make_box(0, 0, 10, 10)], ["water"])
    Path("truncated.json").write_bytes(model.to_json()[:500])
    cli(command).assert_refused(*expected_words)
    assert not Path("out").exists()


def test_job_error_names_file_and_key(cli):
    Path("job.yaml").write_text("trian: {}")
    cli("run job.yaml").assert_refused("job.yaml", "unknown key trian", "did you mean train")


@pytest.mark.parametrize("name", leansvm.commands)
def test_every_command_has_verbose_flag(cli, name):
    assert "--verbose" in cli(f"{name} --help").out


def test_verbose_lasts_for_one_command(cli):
    assert "INFO" in cli("run none.yaml --verbose").err
    assert "INFO" not in cli("run none.yaml").err


def test_unexpected_os_error_logs_traceback_at_debug_level(cli, monkeypatch):
    def fail(*arguments):
        raise OSError("cannot reach https://user:secret@127.0.0.1/")

    monkeypatch.setattr("leansvm.cli.commands.load_model", fail)
    cli("inspect model.json -v").assert_refused("cannot reach https://127.0.0.1/", status=1)
    output = cli("inspect model.json -vv").err
    assert "Traceback" in output and "secret" not in output


@pytest.mark.parametrize("arguments", ["--help", "--version", "train --help"])
def test_help_and_version_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "leansvm", *arguments.split()]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "rich", "ruamel.yaml", "leansvm.storage", "leansvm.execution"}
