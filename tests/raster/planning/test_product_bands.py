"""A product's metadata, applied to its files."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from leansvm import InputError, LeanSVC, load_model
from leansvm.model.schema import Recipe
from tests import deliveries, world
from tests.deliveries import CLEAR_MAP, CLOUD, TRUTH
from tests.raster.scenes import classify_image
from tests.world import QUICK_TRAINING_FLAGS, read_raster


@pytest.fixture(scope="module")
def model():
    return deliveries.make_reflectance_model()


def test_product_bands_have_common_names_and_tokens(cli):
    world.write_training_data()
    command = f"train --labels labels.gpkg -o m.json {QUICK_TRAINING_FLAGS} --json --image"
    assert cli(command, deliveries.write_safe()).json["features"] == list(deliveries.NAMES)
    assert cli(command, deliveries.write_landsat("LT05"), "--bands", "SR_B4,red").json[
        "features"
    ] == [
        "nir08",
        "red",
    ]
    assert np.array_equal(
        classify_image(load_model("m.json"), deliveries.write_landsat()), CLEAR_MAP
    )


def test_model_of_raw_landsat_values_reads_plain_files():
    directory = deliveries.write_landsat()
    raw_values = np.stack([read_raster(file) for file in sorted(directory.glob("*SR_B*"))])
    frame = pd.DataFrame(
        raw_values[:, ~CLOUD].T[::7], columns=[f"SR_B{number}" for number in range(2, 6)]
    )
    fitted = LeanSVC(C=10, gamma=0.25, prototypes=2).fit(frame, TRUTH[~CLOUD][::7]).model_
    model = replace(fitted, recipe=Recipe(reads_products=False))
    assert np.array_equal(
        classify_image(model, directory), world.compute_expected_map(model, raw_values)
    )


@pytest.mark.parametrize(
    ("deleted_pattern", "message"),
    [("*SCL*", "lacks its cloud mask"), ("*B04*", "no band named red"), ("MTD*", "incomplete")],
)
def test_incomplete_product_is_rejected(model, deleted_pattern, message):
    directory = deliveries.write_safe()
    next(directory.rglob(deleted_pattern)).unlink()
    with pytest.raises(InputError, match=message):
        classify_image(model, directory)
