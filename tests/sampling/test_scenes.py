"""Sampling one scene or several: mixed labels, missing values, and what is read."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from leansvm import InputError
from leansvm.config.options import SceneOptions
from leansvm.raster.reading.reader import SceneReader
from tests import world
from tests.sampling.helpers import CODES, NAMES, SHAPES, build_expected_codes, rasterize_samples
from tests.world import write_raster, write_vectors


def test_mixed_names_and_numbers_are_rejected(draw):
    paths = write_vectors("names.gpkg", SHAPES, NAMES), write_vectors("codes.gpkg", SHAPES, CODES)
    scenes = tuple(SceneOptions(image="scene.tif", labels=path) for path in paths)
    with pytest.raises(InputError, match="numbers everywhere, or names everywhere"):
        draw(None, image=(), scenes=scenes)


def test_max_samples_gives_reproducible_subsample(draw):
    labels = write_vectors("labels.gpkg", SHAPES, NAMES)
    rows = draw(labels, max_samples=200).rows
    assert len(rows) == 200
    assert np.array_equal(draw(labels, max_samples=200).rows, rows)


def test_incomplete_pixels_are_reported_and_used_with_max_missing(cli):
    expected_codes = world.write_training_data()
    values = world.make_pixels()[0]
    values[0, :10], values[:, 10:20, :10] = 0, 0
    write_raster("scene.tif", values, nodata=0)
    command = "train --image scene.tif --labels labels.gpkg -o model.json --json "
    command += world.QUICK_TRAINING_FLAGS
    strict, lenient = cli(command).json, cli(command, "--max-missing", 0.25).json
    assert (strict["samples"], lenient["samples"]) == (8 * 36, 11 * 36)
    assert "108 had only some missing values; --max-missing" in " ".join(strict["notes"])
    assert "Trained on 108 pixels with missing values." in lenient["notes"]
    assert cli("classify model.json --image scene.tif -o map.tif --max-missing 0.25").status == 0
    assert np.mean(world.read_raster("map.tif")[:10] == expected_codes[:10]) > 0.95


def test_time_series_reads_only_labelled_and_background_blocks_once(draw, monkeypatch):
    positions = np.indices((48, 40 * 512)).astype("uint16") + 1
    profile = {"tiled": True, "blockxsize": 512, "blockysize": 48}
    scenes = tuple(
        SceneOptions(
            image=tuple(
                write_raster(f"{year}-{month:02}-15.tif", positions, **profile) for month in (1, 2)
            ),
            dates=f"{year}-01-01/{year}-02-28",
            labels=write_vectors(f"{year}.gpkg", SHAPES[half], NAMES[half]),
        )
        for year, half in ((2021, slice(6)), (2022, slice(6, None)))
    )
    block_indices, read_window = [], SceneReader.read

    def record_read(reader, window):
        block_indices.append(window.col_off // 512)
        return read_window(reader, window)

    monkeypatch.setattr(SceneReader, "read", record_read)
    samples = draw(None, image=(), scenes=scenes, composite="1M")
    actual_codes = rasterize_samples(replace(samples, rows=samples.rows[:, 2:]))
    assert np.array_equal(actual_codes, build_expected_codes())
    assert samples.schema.recipe.season.periods == 2
    assert list(Counter(block_indices).values()) == [len(scenes)] * 25 and 0 in block_indices
