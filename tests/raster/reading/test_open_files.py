"""Reading within the limits on open files and memory."""

import resource

import numpy as np
import pytest
from rasterio import Affine

from leansvm import LeanSVC
from leansvm.raster.reading.open_files import OpenFileBudget
from leansvm.raster.reading.reader import open_scene
from leansvm.raster.scene import build_band_scene
from tests import world
from tests.processes import start_leansvm
from tests.raster.scenes import list_bands, plan_images
from tests.world import TRANSFORM, read_raster, write_raster

VALUES, TRUTH = world.make_pixels(64, 64)


def test_band_files_may_outnumber_file_descriptors():
    values = np.tile(VALUES, (20, 1, 1))
    for number, plane in enumerate(values):
        write_raster(f"b_{number}.tif", plane)
    rows = values.reshape(len(values), -1).T[::9]
    LeanSVC(C=10, gamma=0.01, prototypes=2).fit(rows, TRUTH.ravel()[::9]).model_.save("m.json")
    job = start_leansvm(
        "classify m.json --image b_*.tif -o map.tif --threads 4 --chunk-size 32",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96)),
    )
    assert job.wait() == 0, job.stderr.read()
    assert np.array_equal(read_raster("map.tif"), TRUTH)


@pytest.mark.parametrize("max_files", [0, 2])
def test_exhausted_budget_gives_the_same_values_and_is_released(max_files):
    scene = plan_images(
        [write_raster(f"b_{index}.tif", plane) for index, plane in enumerate(VALUES)]
    )
    budget = OpenFileBudget(max_files=max_files, max_bytes=1 << 20)
    with open_scene(scene, budget=budget) as reader:
        assert np.array_equal(reader.read(scene.grid.window).values, VALUES)
        assert not budget.try_acquire(1)
    assert sum(budget.try_acquire(1) for _ in range(4)) == max_files


def test_much_finer_raster_is_read_in_halves():
    factor = 75  # so that the source window has over 2²⁴ values
    fine = np.random.default_rng(0).integers(0, 9, (64 * factor, 50 * factor), "uint8")
    (band,) = list_bands(
        [write_raster("l.tif", fine, transform=TRANSFORM @ Affine.scale(1 / factor))]
    )
    grid = plan_images([write_raster("s.tif", TRUTH)]).grid
    with open_scene(build_band_scene(band, grid)) as reader:
        pixels = reader.read(grid.window)
    assert np.array_equal(
        pixels.values[0, :, :50], fine[factor // 2 :: factor, factor // 2 :: factor]
    )
    assert pixels.invalid[:, 50:].all() and not pixels.invalid[:, :50].any()
