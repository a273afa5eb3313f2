"""Training reports the labels that its held-out predictions contradict."""

from pathlib import Path

import numpy as np
import pytest
import shapely

from tests import world

SHAPES, CODES = world.make_squares(6)
TRAIN_COMMAND = (
    f"train --image scene.tif -o model.json --json {world.QUICK_TRAINING_FLAGS} --labels"
)


@pytest.fixture
def names():
    """The squares' classes, with the fifth mislabelled."""
    world.write_training_data()
    names = world.NAMES[CODES].tolist()
    assert names[4] == "water"
    names[4] = "crop"
    return names


@pytest.mark.parametrize(
    ("file", "feature_id"), [("wrong.gpkg", 6), ("wrong.shp", 5), ("wrong.csv", 6)]
)
def test_wrong_label_is_reported_by_feature_id(cli, names, file, feature_id):
    shapes, names = [world.make_box(-9, -9, -5, -5), *SHAPES], ["crop", *names]
    if file.endswith("csv"):
        rows = (
            f"{point.x},{point.y},{name}\n"
            for point, name in zip(shapely.centroid(shapes), names, strict=True)
        )
        Path(file).write_text("x,y,class\n" + "".join(rows))
    else:
        world.write_vectors(file, shapes, names)
    result = cli(TRAIN_COMMAND, file)
    assert result.json["suspects"][0] == {
        "feature": feature_id,
        "label": "crop",
        "predicted": "water",
    }
    assert "contradict" in result.err and "suspect" not in Path("model.json").read_text()


def test_correct_labels_and_label_rasters_have_no_suspects(cli):
    world.write_raster(
        "labels.tif", np.pad(world.write_training_data()[:40, :40], ((0, 50), (0, 80)))
    )
    assert (
        cli(TRAIN_COMMAND, "labels.gpkg").json["suspects"]
        == cli(TRAIN_COMMAND, "labels.tif").json["suspects"]
        == []
    )
