"""The pixel rates of other tools on crops of the benchmark scene, and leansvm's on all of it."""

import shutil

import numpy as np
import rasterio
import rioxarray
import shapely
from pyogrio import raw
from sklearn_raster import FeatureArrayEstimator

from benchmarks import inputs
from benchmarks.baselines import fit_baselines
from benchmarks.measure import (
    measure_interleaved,
    measure_process,
    print_heading,
    print_row,
    time_call,
)
from benchmarks.rasters import MAP_PATH, build_classify_command

_CROP_SIZE = 320  # accuracy is measured on this crop, a tenth of which every tool trains on
_ORFEO_SVM_OPTIONS = (
    "libsvm -classifier.libsvm.k rbf -classifier.libsvm.c {C} -classifier.libsvm.gamma {gamma}"
).format(**inputs.SVM_PARAMETERS)
_ORFEO_CLASSIFIERS = {  # the size of the scene, and the options
    "SVM": (_CROP_SIZE, _ORFEO_SVM_OPTIONS),
    "forest, depth 25": (1_500, "rf -classifier.rf.max 25"),
    "forest, its default depth of 5": (1_500, "rf"),
}


def main():
    """Print the table of this part."""
    columns = "Side, pixels", "Million pixels a second", "leansvm is × faster", "Accuracy, %"
    print_heading("Peers", "Tool", *columns)
    (usage,) = measure_interleaved(build_classify_command(inputs.get_scene()))
    leansvm_rate = inputs.SCENE_SIZE**2 / usage.seconds
    print_row(
        "`leansvm classify`",
        f"{inputs.SCENE_SIZE:,}",
        leansvm_rate / 1e6,
        1,
        _compute_map_accuracy(),
    )
    X, y, _, _ = inputs.sample_pixels(10_000)
    has_orfeo = shutil.which("otbcli_ImageClassifier")
    orfeo_results = _measure_orfeo(X, y) if has_orfeo else ()
    for name, size, seconds, accuracy in (*orfeo_results, *_measure_baselines(X, y)):
        rate = size**2 / seconds
        print_row(name, f"{size:,}", rate / 1e6, leansvm_rate / rate, accuracy)
    if not has_orfeo:
        print("\nOrfeo ToolBox is not installed; Debian's package is otb-bin.")


def _measure_orfeo(X, y):
    """Yield the name, scene size, seconds and accuracy of each Orfeo ToolBox classifier."""
    samples_path, statistics_path, model_path = (
        inputs.DIRECTORY / f"otb.{suffix}" for suffix in ("gpkg", "xml", "txt")
    )
    field_names = [f"b{index}" for index in range(X.shape[1])]
    raw.write(
        samples_path,
        shapely.to_wkb(shapely.points(np.zeros((len(y), 2)))),
        [*X.T * 1.0, y.astype("int32")],
        [*field_names, "class"],
        geometry_type="Point",
        crs="EPSG:4326",
    )
    crop_path = inputs.get_scene(_CROP_SIZE)
    measure_process("otbcli_ComputeImagesStatistics", "-il", crop_path, "-out.xml", statistics_path)
    for name, (size, options) in _ORFEO_CLASSIFIERS.items():
        measure_process(
            "otbcli_TrainVectorClassifier",
            *("-io.vd", samples_path, "-io.stats", statistics_path, "-io.out", model_path),
            *("-cfield", "class", "-feat", *field_names, "-classifier", *options.split()),
        )
        MAP_PATH.with_suffix(".tif.aux.xml").unlink(missing_ok=True)
        usage = measure_process(
            "otbcli_ImageClassifier",
            *("-in", inputs.get_scene(size), "-imstat", statistics_path, "-model", model_path),
            *("-out", MAP_PATH, "uint8"),
        )
        yield f"Orfeo ToolBox's {name}", size, usage.seconds, _compute_map_accuracy()


def _measure_baselines(X, y):
    """Yield the name, scene size, seconds and accuracy of each Python classifier."""
    for name, baseline in fit_baselines(X, y, **inputs.SVM_PARAMETERS).items():
        if name == "Forest":
            estimator = FeatureArrayEstimator(baseline).fit(X, y)
            array = rioxarray.open_rasterio(inputs.get_scene(1_000), chunks={"x": 512, "y": 512})
            seconds, codes = time_call(estimator.predict(array, nodata_output=0).compute)
            yield "Forest, through sklearn-raster", 1_000, seconds, _compute_accuracy(codes[0])
        else:
            with rasterio.open(inputs.get_scene(_CROP_SIZE)) as crop:
                seconds, codes = time_call(baseline.predict, crop.read().reshape(crop.count, -1).T)
            accuracy = _compute_accuracy(codes.reshape(_CROP_SIZE, _CROP_SIZE))
            yield f"{name}, in memory", _CROP_SIZE, seconds, accuracy


def _compute_map_accuracy():
    """Return the accuracy of the map that was written last."""
    with rasterio.open(MAP_PATH) as dataset:
        return _compute_accuracy(dataset.read(1, window=((0, _CROP_SIZE), (0, _CROP_SIZE))))


def _compute_accuracy(codes):
    """Return the percentage of correct pixels in the top left crop of `codes`."""
    crop = np.asarray(codes)[:_CROP_SIZE, :_CROP_SIZE]
    return 100 * float((crop == inputs.get_labels(_CROP_SIZE)).mean())
