"""A scene is immutable data that threads and processes share."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from leansvm.raster.reading.reader import open_scene
from tests.raster.scenes import plan_images, read_features, write_season


def test_threads_share_one_unpickled_scene():
    write_season(2023)
    scene = pickle.loads(pickle.dumps(plan_images(["2023"], composite="2M", mask="2023/masks")))

    def read_values(_):
        with open_scene(scene) as reader:
            return reader.read(scene.grid.window).values

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(read_values, range(8)))
    for actual in results:
        np.testing.assert_array_equal(
            actual, read_features(["2023"], composite="2M", mask="2023/masks")
        )
