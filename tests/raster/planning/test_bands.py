"""Naming stacked bands, and matching them to a model's features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from leansvm import InputError, LeanSVC, load_model
from tests import deliveries, world
from tests.deliveries import CLEAR_MAP, CLOUD, TRUTH, VALUES, write_nested_raster
from tests.raster.scenes import DAYS, classify_image, list_bands, read_features, train_on_images
from tests.world import QUICK_TRAINING_FLAGS, write_raster

SEASONS = VALUES, VALUES[::-1]


@pytest.mark.parametrize("names", [("B02", "B08", "B8A", "B12"), ("x_10", "x_20", "x_30", "x_70")])
def test_band_file_order_does_not_change_the_map(cli, names):
    world.write_training_data()
    Path("bands").mkdir()
    files = [
        write_raster(f"bands/{name}.tif", band) for name, band in zip(names, VALUES, strict=True)
    ]
    images = " ".join(f"--image {files[index]}" for index in (2, 0, 3, 1))
    assert cli(f"train {images} --labels labels.gpkg -o m.json {QUICK_TRAINING_FLAGS}").status == 0
    for image in (files, files[::-1], "bands"):
        assert np.array_equal(classify_image(load_model("m.json"), image), TRUTH)


def test_stray_and_renamed_band_files_are_rejected(cli):
    world.write_training_data()
    Path("bands").mkdir()
    for name, band in zip(("blue", "green", "red", "nir"), VALUES, strict=True):
        write_raster(f"bands/a_{name}.tif", band)
    command = f"train --image bands --labels labels.gpkg -o m.json {QUICK_TRAINING_FLAGS}"
    assert cli(command).status == 0
    Path("bands/a_nir.tif").rename("bands/a_swir.tif")
    cli("classify m.json --image bands -o map.tif").assert_refused("no band named nir")
    write_raster("bands/truth.tif", TRUTH)
    cli(command).assert_refused("unlike its band files: truth.tif")


def test_bands_are_matched_by_name_or_manually(cli):
    world.write_training_data()
    command = (
        f"train --image scene.tif --labels labels.gpkg -o m.json {QUICK_TRAINING_FLAGS} --json"
    )
    assert cli(command, "--band-names", "B2,B3,B4,B8", "--bands", "B8,3").json["features"] == [
        "B8",
        "B4",
    ]
    model = load_model("m.json")
    assert np.array_equal(
        classify_image(model, "scene.tif"), TRUTH
    )  # unnamed, and stacked as in training
    write_raster("other.tif", VALUES[::-1], ["b08", "b04", "b03", "b02"])
    assert np.array_equal(classify_image(model, "other.tif"), TRUTH)
    write_raster("other.tif", VALUES, ["blue", "green", "red", "nir"])
    cli("classify m.json --image other.tif -o map.tif").assert_refused(
        "B8, B4", "--bands", "--band-names"
    )
    assert np.array_equal(classify_image(model, "other.tif", bands=["nir", 3]), TRUTH)


def test_common_names_distinguish_bands_from_stray_files(cli):
    world.write_training_data()
    Path("s").mkdir()
    for name, band in zip(("blue", "s2_nir", "s2_vapour", "swir_2"), VALUES, strict=True):
        write_raster(f"s/{name}.tif", band)
    command = f"train --image s --labels labels.gpkg -o m.json {QUICK_TRAINING_FLAGS}"
    assert "band 4 (swir_2)" in cli(command).err
    write_raster("s/scl.tif", TRUTH)
    cli(command).assert_refused("unlike its band files: scl.tif")


def test_file_tag_may_repeat_a_common_word():
    files = [write_raster(f"img_2020_3_{number}.tif", TRUTH) for number in (2, 3, 4)]
    assert [band.feature.file for band in list_bands(files)] == ["2", "3", "4"]


def test_file_tag_omits_the_resolution():
    files = [write_raster(f"{name}.tif", TRUTH) for name in ("red_10m", "blue_10m", "swir_20m")]
    assert [band.feature.file for band in list_bands(files)] == ["red", "blue", "swir"]


@pytest.mark.parametrize("names", [None, deliveries.NAMES])
@pytest.mark.parametrize("step", [1, -1])
def test_dated_files_are_matched_in_any_order_and_year(cli, names, step):
    def write_files(*days):
        return [
            write_raster(f"s_{day}.tif", values, names)
            for day, values in zip(days, SEASONS, strict=True)
        ]

    assert train_on_images(cli, *write_files("20230601", "20230915")[::step]).status == 0
    later = write_files("2024-05-28", "2024-09-03")
    for images in (later, later[::-1]):
        assert np.array_equal(classify_image(load_model("m.json"), images), TRUTH)


def test_repeated_names_are_numbered_and_selectable(cli):
    files = [
        write_raster(f"{name}.tif", values, deliveries.NAMES)
        for name, values in zip(("june", "august"), SEASONS, strict=True)
    ]
    assert train_on_images(cli, *files, extra_flags="--bands red,blue_2").json["features"] == [
        "red_1",
        "red_2",
        "blue_2",
    ]
    assert train_on_images(cli, *files).status == 0
    assert np.array_equal(classify_image(load_model("m.json"), files[::-1]), TRUTH)
    with pytest.raises(InputError, match=r"several bands named blue.*--composite all"):
        classify_image(deliveries.make_reflectance_model(), files)


def test_band_numbers_of_another_sensor_are_rejected(cli):
    tm, oli = (
        sorted(deliveries.write_landsat(sensor).glob("*SR_B*")) for sensor in ("LT05", "LC08")
    )
    write_raster("clear.tif", CLEAR_MAP.astype("uint8"))
    assert (
        cli(
            f"train --labels clear.tif -o m.json {QUICK_TRAINING_FLAGS}",
            *(argument for file in tm for argument in ("--image", file)),
        ).status
        == 0
    )
    with pytest.raises(InputError, match=r"another sensor.*--bands B2,B3,B4,B5"):
        classify_image(load_model("m.json"), oli)
    actual = classify_image(load_model("m.json"), oli, bands=["B2", "B3", "B4", "B5"])
    assert np.array_equal(actual[~CLOUD], TRUTH[~CLOUD])


@pytest.mark.parametrize("names", [("B2", "B3", "B4", "B11"), ("blue", "green", "red", "nir")])
def test_alphabetical_columns_are_not_matched_by_position(names):
    frame = pd.DataFrame(VALUES.reshape(4, -1).T[::7], columns=names).sort_index(axis=1)
    model = LeanSVC(C=10, gamma=0.25, prototypes=2).fit(frame, TRUTH.ravel()[::7]).model_
    with pytest.raises(InputError, match="--band-names"):
        classify_image(model, write_raster("s.tif", VALUES))
    assert np.array_equal(classify_image(model, "s.tif", band_names=names), TRUTH)


@pytest.mark.parametrize("quality", ["a_udm2_clip", "a_QA60", "a_cloudmask"])
def test_quality_file_in_a_directory_is_rejected(cli, quality):
    Path("in").mkdir()
    write_raster("in/a_image.tif", VALUES, deliveries.NAMES)
    write_raster(f"in/{quality}.tif", np.stack([CLOUD, ~CLOUD]).astype("uint8"), ["cloud", "clear"])
    train_on_images(cli, "in").assert_refused(quality)


def test_quality_file_in_a_glob_is_rejected():
    for name, plane in zip(("B02", "B03", "B04", "B08"), VALUES, strict=True):
        write_nested_raster(f"in/T33TWM_{DAYS[0]}_{name}.tif", plane)
    write_nested_raster(f"in/T33TWM_{DAYS[0]}_SCL.tif", 4 + TRUTH % 2)
    for options in ({}, {"composite": "all"}):
        with pytest.raises(InputError, match="unlike its band files"):
            read_features(["in/*.tif"], **options)
        assert np.array_equal(read_features(["in/*.tif"], mask="in/*SCL.tif", **options), VALUES)


def test_repeated_nodata_flag_is_rejected(cli, model):
    outcome = cli("classify model.json --image s.tif -o map.tif --nodata 0 --nodata 255")
    outcome.assert_refused("--nodata", "more than once")
