"""Helpers that write, plan, read and classify small scenes."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from leansvm import classify_raster
from leansvm.config.options import ReadOptions
from leansvm.raster.discovery import find_images, resolve_scene_input
from leansvm.raster.planning.scenes import plan_scene
from leansvm.raster.reading.reader import open_scene
from leansvm.raster.windows import get_relative_slices, split_window
from tests import deliveries, world
from tests.deliveries import TRUTH, VALUES
from tests.world import QUICK_TRAINING_FLAGS, read_raster, write_raster

DAYS = "20230115", "20230215", "20230315"
TIME_SERIES = np.stack([VALUES + 100 * index for index in range(len(DAYS))])

_DAYS_OF_YEAR = 3, 20, 45, 46, 100, 170  # none in the third month or the fifth


def plan_images(images, **options):
    """Return the scene of `images`."""
    read_options = ReadOptions(**options)
    scene_input = resolve_scene_input(find_images(images, read_options), read_options)
    return plan_scene(scene_input, read_options)


def list_bands(images):
    """Return the stacked bands of `images`."""
    return plan_images(images).bands


def read_features(images, side=64, **options):
    """Read `images` in windows of `side` pixels, with NaN in the invalid pixels."""
    scene = plan_images(images, **options)
    features = np.empty((len(scene.features), scene.grid.height, scene.grid.width))
    with open_scene(scene) as reader:
        for window in split_window(scene.grid.window, side, side):
            pixels, slices = reader.read(window), get_relative_slices(window, scene.grid.window)
            features[:, *slices] = np.where(pixels.invalid, np.nan, pixels.values)
    return features


def classify_image(model, image, **options):
    """Classify `image` into map.tif, and return its codes."""
    classify_raster(model, image, "map.tif", **options)
    return read_raster("map.tif")


def train_on_images(cli, *images, extra_flags=""):
    """Train m.json on `images` and the true codes, and return the command's result."""
    write_raster("labels.tif", TRUTH)
    arguments = [argument for image in images for argument in ("--image", image)]
    command = f"train --labels labels.tif --max-samples 500 -o m.json {QUICK_TRAINING_FLAGS} --json"
    return cli(f"{command} {extra_flags}", *arguments)


def build_expected_map(*nodata_indices):
    """Return the true codes, with 0 at each of `nodata_indices`."""
    expected = TRUTH.copy()
    for index in nodata_indices:
        expected[index] = 0
    return expected


def write_job(config):
    """Write `config` to job.yaml, as JSON, which is valid YAML."""
    Path("job.yaml").write_text(json.dumps(config))


def write_season(year):
    """Write six cloudy dates with their masks, and return them with NaN under the clouds."""
    Path(f"{year}/masks").mkdir(parents=True)
    rng, stack = np.random.default_rng(year), []
    for number, day in enumerate(_DAYS_OF_YEAR):
        name = f"{date(year, 1, 1) + timedelta(day):%Y%m%d}"
        cloud = np.kron(rng.random((9, 12)) < 0.3, np.ones((10, 10), bool))
        cloud[:4, :4] = True
        cloud[4:, :] &= number > 0
        cloud[:4, 4:] &= number > 0
        values = np.where(cloud, 9_000, world.make_pixels(seed=number)[0] + 20 * number).astype(
            "uint16"
        )
        write_raster(f"{year}/s2_{name}.tif", values, deliveries.NAMES)
        write_raster(f"{year}/masks/s2_{name}.tif", cloud.astype("uint8"))
        stack.append(np.where(cloud, np.nan, values))
    return np.array(stack)
