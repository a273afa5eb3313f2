"""The Kubernetes job, as its manifest starts it."""

import shutil
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from leansvm.storage.files import read_bytes, write_bytes
from tests import world
from tests.buckets import list_all_files

JOBS = Path(__file__).parents[2] / "jobs"


def test_cron_job_keeps_all_state_in_its_bucket(cli, s3):
    truth = world.write_training_data()
    for name in ("training/scene.tif", "training/labels.gpkg", "incoming/scene.tif"):
        write_bytes(s3 / name, Path(Path(name).name).read_bytes())
    Path("image").mkdir()
    shutil.copy(JOBS / "nightly.yaml", "image")
    cronjob = YAML(typ="safe").load((JOBS / "kubernetes/cronjob.yaml").read_text())
    pod = cronjob["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    command = " ".join(pod["containers"][0]["args"])
    command = command.replace("/etc/leansvm", "image").replace("s3://my-bucket", s3.text)
    command += " --set train.C=10 --set train.gamma=0.25 --set train.prototypes=2"
    first, second = (cli(command, "--json").json for _ in range(2))
    assert first["trained"] and len(first["classified"]) == 1
    assert not second["trained"] and len(second["skipped"]) == 1
    Path("map.tif").write_bytes(read_bytes(s3 / "maps/scene.tif"))
    assert np.array_equal(world.read_raster("map.tif"), truth)
    assert list_all_files(s3 / "model") == [".leansvm/model.json.json", "model.html", "model.json"]
    assert "volumes" not in pod and list(Path("image").iterdir()) == [Path("image/nightly.yaml")]
