"""Grouping files into observations, and observations into seasons."""

from pathlib import Path

import numpy as np
import pytest
import rasterio

from leansvm import InputError, load_model
from tests import deliveries, world
from tests.deliveries import TRUTH, VALUES, write_nested_raster
from tests.raster.scenes import DAYS, TIME_SERIES, read_features, write_job, write_season
from tests.world import QUICK_TRAINING_FLAGS, read_raster, write_raster


def test_band_files_and_dated_bands_are_grouped_by_date():
    stack = np.stack([VALUES[:2] + 100 * index for index in range(3)])
    days = [f"2023-06-0{index}" for index in (1, 2, 3)]
    files = [
        write_raster(f"{day}_{band}.tif", plane)
        for day, values in zip(days, stack, strict=True)
        for band, plane in zip("ba", values, strict=True)
    ]
    assert np.array_equal(read_features(files, composite="all"), stack[1, ::-1])
    described = [f"{band} {day}" for day in days for band in ("red", "nir")]
    write_raster("cube.tif", stack.reshape(6, *TRUTH.shape), described)
    assert np.array_equal(
        read_features(["cube.tif"], composite="1D"), stack.reshape(6, *TRUTH.shape)
    )


def test_directory_or_time_series_per_band_gives_a_median_per_band():
    for day, values in zip(DAYS, TIME_SERIES, strict=True):
        write_nested_raster(f"nir/{day}.tif", values[3])
        write_nested_raster(f"red/{day}.tif", values[2])
    dates = ["2023-01-15", "2023-02-15", "2023-03-15"]
    write_nested_raster("nir.tif", TIME_SERIES[:, 3], dates)
    write_nested_raster("red.tif", TIME_SERIES[:, 2], dates)
    for images in (["red", "nir"], ["nir", "red"], ["red.tif", "nir.tif"]):
        assert np.array_equal(read_features(images, composite="all"), TIME_SERIES[1, [3, 2]])


def test_multiband_files_of_one_day_are_stacked():
    for day, values in zip(DAYS, TIME_SERIES, strict=True):
        write_nested_raster(f"in/{day}_a.tif", values[:2])
        write_nested_raster(f"in/{day}_b.tif", values[2:])
    assert np.array_equal(read_features(["in"], composite="all"), TIME_SERIES[1])


def test_landsat_5_and_8_are_not_joined_by_band_number():
    for day, sensor in zip(DAYS, ("LC08", "LT05"), strict=False):
        for number, plane in enumerate(VALUES, 2):
            write_nested_raster(
                f"in/{sensor}_L2SP_190028_{day}_20230825_02_T1_SR_B{number}.TIF", plane
            )
    with pytest.raises(InputError, match="another sensor"):
        read_features(["in/*"], composite="all")


def test_products_of_two_baselines_and_sensors_form_one_composite():
    images = [
        deliveries.write_safe(baseline="0300"),
        deliveries.write_safe(day="20230606"),
        deliveries.write_landsat(),
    ]
    actual = read_features(images, composite="all")
    np.testing.assert_allclose(actual, np.where(deliveries.CLOUD, np.nan, VALUES / 1e4), atol=2e-5)


def test_model_stores_its_season_and_rejects_another(cli):
    world.write_training_data()
    for year in (2022, 2023, 2024):
        write_season(year)
    write_raster("dem.tif", np.indices(TRUTH.shape)[1].astype("float32") % 7 + 300)
    scenes = [
        {
            "image": [f"{year}/*.tif", "dem.tif"],
            "mask": f"{year}/masks",
            "dates": f"{year}-01-01/{year}-06-30",
        }
        for year in (2022, 2023)
    ]
    train = {"scenes": scenes, "labels": "labels.gpkg", "composite": "2M", "C": 10, "gamma": 0.05}
    write_job({"model": "m.json", "train": train | {"report": False}})
    names = cli("run job.yaml --json").json["trained"]["features"]
    assert (len(names), names[5]) == (13, "green in period 2")
    command = "classify m.json -o map.tif --image dem.tif --image 2024 --mask 2024/masks"
    expected = TRUTH.copy()
    expected[:4, :4] = 0
    for extra_flags in ("--dates 2024-01-01/2024-06-30 --chunk-size 32", "--workers 2"):
        summary = cli(f"{command} {extra_flags} --json").json
        assert summary["observations"] == 6 and 0.05 < summary["interpolated"] < 0.25
        assert np.array_equal(read_raster("map.tif"), expected)
    cli(f"{command} --dates 2024-03-01/2024-08-31").assert_refused("starts in January", "March")
    cli(f"{command} --dates 2024-01-01/2024-12-31").assert_refused("3 periods", "hold 6")
    cli(f"{command} --composite 1M").assert_refused("composite of 2M")
    cli("classify m.json -o map.tif --image dem.tif --image 2024/s2_20240104.tif").assert_refused(
        "mostly empty"
    )
    for mask in sorted(Path("2024/masks").iterdir())[-2:]:
        write_raster(mask, np.ones(TRUTH.shape, "uint8"))
    cli(command).assert_refused("mostly empty", "no clear observation")
    assert load_model("m.json").recipe.season.start == "01-01"


def test_slovenia_time_series_leaves_no_pixel_empty(cli, data):
    directory = data / "scenes/slovenia_sentinel2"
    with rasterio.open(directory / "lulc.tif") as labels:
        truth, georeferencing = labels.read(1), {"crs": labels.crs, "transform": labels.transform}
    write_raster(
        "west.tif",
        np.where(np.indices(truth.shape)[1] < 50, truth, 0).astype("uint8"),
        nodata=0,
        **georeferencing,
    )
    series = (
        "--image",
        directory / "ndvi_68dates.tif",
        "--mask",
        directory / "cloud_mask_68dates.tif",
    )
    flags = QUICK_TRAINING_FLAGS.replace("0.25", "0.02")
    assert cli(f"train --labels west.tif -o m.json --composite 2M {flags}", *series).status == 0
    summary = cli("classify m.json -o map.tif --json", *series).json
    assert (summary["missing"], summary["observations"]) == (0, 68)
    assert (read_raster("map.tif") == truth)[:, 50:][truth[:, 50:] > 0].mean() > 0.85
