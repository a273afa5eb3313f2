from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.features
import shapely
from rasterio.warp import transform_geom
from rio_cogeo import cog_validate
from sklearn.ensemble import RandomForestClassifier

from leansvm import LeanSVC, classify_raster, load_model
from tests import world

SCENES = {
    "nc_landsat7": ("lsat7*", "landsat96_polygons.shp", "label"),
    "chiapas_landsat7": ("*1999*.gtif", "training_data.shp", "class"),
    "leipzig_sentinel2": ("*.tif", "leipzig_points.gpkg", "land_cover"),
    "amazon_landsat5": ("*.TIF", "training_polygons.geojson", "class"),
    "amazon_sentinel2": ("*.tif", "training_polygons.geojson", "class"),
}
ALLOWED_LOSS = 0.02


def make_image_flags(directory, pattern):
    return [part for file in sorted(directory.glob(pattern)) for part in ("--image", file)]


def split_features(path, field):
    """Write every other feature of each class to train.gpkg, and the rest to test.gpkg."""
    meta, _, geometry, (names,) = pyogrio.raw.read(path, columns=[field])
    ranks = np.array([np.sum(names[:index] == name) for index, name in enumerate(names)])
    for name, chosen in (("train.gpkg", ranks % 2 == 0), ("test.gpkg", ranks % 2 == 1)):
        world.write_vectors(name, shapely.from_wkb(geometry[chosen]), names[chosen], meta["crs"])


def read_labelled_pixels(files, path):
    """Return the valid pixels' values and classes, by rasterio alone."""
    meta, _, geometry, (names,) = pyogrio.raw.read(path)
    planes = []
    for file in files:
        with rasterio.open(file) as band:
            planes += list(band.read(masked=True).astype(float).filled(np.nan))
            crs, transform = band.crs, band.transform
    shapes = transform_geom(meta["crs"], crs, list(shapely.from_wkb(geometry)))
    numbered = zip(shapes, range(len(names)), strict=True)
    index = rasterio.features.rasterize(
        numbered, planes[0].shape, -1, transform=transform, dtype="int16"
    )
    kept = (index >= 0) & np.isfinite(planes).all(axis=0)
    return np.array(planes)[:, kept].T, names[index[kept]]


def score_forest(train, test):
    return RandomForestClassifier(50, random_state=0).fit(*train).score(*test)


def train_and_assess(cli, stack, training, reference, options=""):
    """Return training's summary, and the map's accuracy on labels that it never saw."""
    trained = cli(f"train -o m.json --no-report --json {options} --labels", training, *stack).json
    assert cli("classify m.json -o map.tif --json", *stack).json["unfamiliar"] < 0.1
    assert cog_validate("map.tif", strict=True)[0]
    return trained, cli("assess map.tif --json --labels", reference).json["overall_accuracy"]


@pytest.mark.parametrize("name", SCENES)
def test_map_accuracy_matches_forest_on_held_out_features(cli, data, name):
    pattern, labels, field = SCENES[name]
    directory = data / "scenes" / name
    split_features(directory / labels, field)
    trained, accuracy = train_and_assess(
        cli, make_image_flags(directory, pattern), "train.gpkg", "test.gpkg"
    )
    files = sorted(directory.glob(pattern))
    train, test = (read_labelled_pixels(files, path) for path in ("train.gpkg", "test.gpkg"))
    allowed = max(ALLOWED_LOSS, 2.5 / len(test[1]))  # two samples, where there are few
    forest = score_forest(train, test)
    assert accuracy == pytest.approx(
        np.mean(load_model("m.json").predict(test[0]) == test[1]), abs=0.005
    )
    assert trained["validation"]["accuracy"] > trained["validation"]["svm_accuracy"] - allowed
    if name == "nc_landsat7":
        assert "NOT in the model: agriculture" in " ".join(trained["notes"])
    assert accuracy > forest - allowed


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_two_hundred_bands_and_a_label_raster(cli, data):
    scene = data / "scenes/indian_pines/indian_pines.tif"
    halves = [next((data / "splits").glob(f"*{half}*.tif")) for half in ("train", "test")]
    _, accuracy = train_and_assess(
        cli, ["--image", scene], *halves, "--max-samples 1000 --C 100 --gamma 0.005 --prototypes 2"
    )
    values = world.read_raster(scene, None)
    train, test = (
        (values[:, codes > 0].T, codes[codes > 0]) for codes in map(world.read_raster, halves)
    )
    subset = np.random.default_rng(0).permutation(len(train[1]))[:1000]
    assert accuracy > score_forest((train[0][subset], train[1][subset]), test)


def test_novelty_flags_a_class_withheld_from_training(cli, data):
    directory = data / "scenes/amazon_landsat5"
    meta, _, shapes, (names,) = pyogrio.raw.read(directory / "training_polygons.geojson")
    for path, chosen in (("known.gpkg", names != "cleared"), ("new.gpkg", names == "cleared")):
        pyogrio.raw.write(
            path,
            shapes[chosen],
            [names[chosen]],
            ["class"],
            crs=meta["crs"],
            geometry_type="Unknown",
        )
    assert cli("train -o m.json --no-report --labels known.gpkg --image", directory).status == 0
    classify_raster(load_model("m.json"), directory, "map.tif", novelty=True)
    with rasterio.open("map.novelty.tif") as layer:
        for path, low, high in (("known.gpkg", 0, 0.1), ("new.gpkg", 0.8, 1)):
            polygons = shapely.from_wkb(pyogrio.raw.read(path)[2])
            inside = (
                rasterio.features.rasterize(polygons, layer.shape, transform=layer.transform) > 0
            )
            assert low <= layer.read(1)[inside].mean() <= high


def test_ndvi_model_requires_scale_for_modis_scene(cli, data):
    table = data / "tables/modis_ndvi_mato_grosso.csv"
    assert cli(f"train -o m.json {world.QUICK_TRAINING_FLAGS} --table", table).status == 0
    stack = make_image_flags(data / "scenes/sinop_modis_ndvi", "*.jp2")
    cli("classify m.json -o map.tif", *stack).assert_refused("does not fit", "--scale")
    scaled = "classify m.json -o map.tif --scale 0.0001 --valid-range -2000,10000"
    assert cli(scaled, *stack).status == 0
    points = data / "scenes/sinop_modis_ndvi/samples_sinop_crop.csv"
    assert cli("assess map.tif --json --labels", points).json["overall_accuracy"] > 0.6


# Each file, and how many of its bands are measurements.
ODD_FILES = {
    "389225main_sw_1965_1024.jpg": 3,
    "RGBA.uint16.tif": 3,
    "all-nodata.tif": 4,
    "cog_gcps_ovr.tif": 1,
    "cog_nodata_nan.tif": 1,
    "cog_rgb_mask.tif": 3,
    "cog_scale.tif": 2,
    "cubus_gamsberg_subset": 189,
    "float_raster_with_nodata.tif": 1,
    "geomatrix.tif": 1,
    "inverted_lat.tif": 1,
    "rgb-byte-tenth.tif": 3,
    "test_rpcs.tif": 1,
    "white-gemini-iv.vrt": 3,
}


def fit_random_model(bands):
    rng = np.random.default_rng(0)
    return (
        LeanSVC("direct", C=1, gamma=0.1)
        .fit(rng.normal(100, 50, (40, bands)), np.arange(40) % 2 + 1)
        .model_
    )


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(("name", "bands"), ODD_FILES.items())
def test_odd_files_keep_their_georeferencing_and_mask(data, name, bands):
    path = data / "oddfiles" / name
    classify_raster(fit_random_model(bands), path, "map.tif", allow_drift=True)
    assert cog_validate("map.tif", strict=True)[0]
    with rasterio.open(path) as source, rasterio.open("map.tif") as result:
        assert (result.shape, result.transform, result.rpcs) == (
            source.shape,
            source.transform,
            source.rpcs,
        )
        assert result.crs == source.crs or result.crs.to_dict() == source.crs.to_dict()
        actual, expected = (
            [(p.row, p.col, p.x, p.y) for p in dataset.gcps[0]] for dataset in (result, source)
        )
        assert (actual, result.gcps[1]) == (expected, source.gcps[1])
        values = source.read(list(range(1, bands + 1)), masked=True)
        invalid = np.ma.getmaskarray(values).any(axis=0) | np.isnan(values.data).any(axis=0)
        if bands > 1 and source.mask_flag_enums[0][0].name == "all_valid":
            invalid |= ~values.data.any(axis=0)
        assert np.array_equal(result.read(1) == 0, invalid)


def test_subdataset_error_suggests_working_flags(cli, data):
    fit_random_model(4).save("m.json")
    Path("cube.nc").symlink_to(data / "oddfiles/PLANET_SCOPE_3D.nc")
    refusal = cli("classify m.json -o map.tif --image cube.nc")
    refusal.assert_refused("subdatasets")
    flags = refusal.err.rpartition("use: ")[2].replace("'", "")
    assert cli(f"classify m.json -o map.tif --allow-drift {flags}").status == 0
