"""Labels: the cost of complex ones, the ranking of wrong ones, and the coverage of intervals."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import rasterio
import shapely
from pyogrio import raw
from rasterio.features import rasterize
from rasterio.windows import Window

from benchmarks import inputs
from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.measure import LEANSVM, measure_process, print_heading, print_row, repeat_flag
from leansvm.cli.commands import run_command

_DIRECTORY = inputs.DIRECTORY / "labels"
_SAMPLING_SCRIPT = Path(__file__).with_name("sampling_process.py")
_SCENE_SIZE = 2_048


def main():
    """Print every table of this part."""
    _DIRECTORY.mkdir(exist_ok=True)
    measure_sampling()
    measure_aoi()
    measure_reference_sampling()
    measure_interval_coverage()
    if DATA_DIRECTORY:
        measure_suspect_ranking()


def measure_sampling():
    """Print the cost of drawing samples from simple and from complex labels."""
    columns = "Labels", "Seconds", "× the simple labels'", "Peak MB"
    print_heading(f"Drawing a million samples from {_SCENE_SIZE:,}² × 6", *columns)
    comparisons = (
        {"A polygon of 100 vertices": _write_disc(100), "of a million": _write_disc(1_000_000)},
        {
            "A raster on the scene's grid": _get_label_raster(_SCENE_SIZE),
            "with 100 times the pixels": _get_label_raster(_SCENE_SIZE, upsampling=10),
        },
    )
    command = sys.executable, _SAMPLING_SCRIPT, inputs.get_scene(_SCENE_SIZE)
    for label_paths in comparisons:
        usages = [measure_process(*command, path) for path in label_paths.values()]
        for name, usage in zip(label_paths, usages, strict=True):
            print_row(name, usage.seconds, usage.seconds / usages[0].seconds, usage.megabytes)


def measure_aoi():
    """Print the cost of classifying within a simple and a complex area of interest."""
    columns = "Vertices", "Seconds", "× the first", "Peak MB"
    print_heading(f"`classify --aoi` on {_SCENE_SIZE:,}² × 6", *columns)
    paths = "--image", inputs.get_scene(_SCENE_SIZE), "-o", _DIRECTORY / "aoi.tif"
    usages = {
        count: measure_process(
            LEANSVM, "classify", inputs.get_model(), *paths, "--aoi", _write_disc(count)
        )
        for count in (100, 1_000_000)
    }
    for count, usage in usages.items():
        print_row(f"{count:,}", usage.seconds, usage.seconds / usages[100].seconds, usage.megabytes)


def measure_reference_sampling():
    """Print the cost of drawing a reference sample from a small and a large map."""
    print_heading("`sample --count 1000`", "Map", "Seconds", "Peak MB")
    options = "-o", _DIRECTORY / "points.gpkg", "--overwrite", "--count", 1_000
    for size in (_SCENE_SIZE, inputs.SCENE_SIZE):
        print_row(
            f"{size:,}²", *measure_process(LEANSVM, "sample", _get_label_raster(size), *options)
        )


def measure_interval_coverage(*, point_counts=(300, 1_000), round_count=200):
    """Print how often the 95% intervals of `assess` contain the classes' true areas.

    For each of `point_counts`, `round_count` samples are drawn from a classified map, which has
    realistic errors and rare classes, and are labelled from the ground truth.
    """
    title = f"Coverage of true areas over {round_count} rounds of `sample` and `assess`, in %"
    print_heading(
        title, "Points", "Interval", "Worst class", "Best class", "± margin", "Worst class"
    )
    map_path, truth = _DIRECTORY / "classified.tif", inputs.get_labels(512)
    measure_process(
        LEANSVM, "classify", inputs.get_model(), "--image", inputs.get_scene(512), "-o", map_path
    )
    transform, _ = _read_georeferencing(map_path)
    true_hectares = np.bincount(truth.ravel()) * abs(transform.determinant) / 10_000
    for point_count in point_counts:
        interval_hits, margin_hits = np.zeros((2, len(true_hectares)))
        for seed in range(round_count):
            for estimate in _estimate_areas(map_path, truth, point_count, seed):
                code, area = int(estimate["name"]), estimate["area"]
                lower, upper = estimate["area_interval"]
                interval_hits[code] += lower <= true_hectares[code] <= upper
                if area["margin"] is not None:  # JSON's null stands for NaN
                    margin_hits[code] += abs(area["value"] - true_hectares[code]) <= area["margin"]
        interval, margin = (
            100 * hits[true_hectares > 0] / round_count for hits in (interval_hits, margin_hits)
        )
        coverages = interval.mean(), interval.min(), interval.max(), margin.mean(), margin.min()
        print_row(f"{point_count:,}", *coverages)


def measure_suspect_ranking(*, trial_count=20):
    """Print how `train` ranks a randomly mislabelled polygon, over `trial_count` trials.

    Only North Carolina's polygons and classes that have a valid pixel are chosen, since the others
    take no part in training.
    """
    directory = DATA_DIRECTORY / "scenes/nc_landsat7"
    band_paths = sorted(directory.glob("lsat7*"))
    metadata, _, wkb, (names,) = raw.read(directory / "landsat96_polygons.shp", columns=["label"])
    polygons = shapely.from_wkb(wkb)
    with rasterio.open(band_paths[-1]) as band:  # the band with the smallest footprint
        shapes = zip(polygons, range(len(polygons)), strict=True)
        indices = rasterize(shapes, band.shape, fill=-1, transform=band.transform, dtype="int16")
        candidates = np.unique(indices[(indices >= 0) & (band.read_masks(1) > 0)])
    labels_path = _DIRECTORY / "mislabelled.gpkg"
    arguments = *repeat_flag("--image", band_paths), "--labels", labels_path, "--no-report"
    rng, top_one_count, top_five_count = np.random.default_rng(0), 0, 0
    for _ in range(trial_count):
        index, labels = rng.choice(candidates), names.copy()
        labels[index] = rng.choice(sorted(set(names[candidates]) - {names[index]}))
        _write_features(labels_path, polygons, labels, metadata["crs"])
        summary = _run_in_process(
            "train", *arguments, "-o", _DIRECTORY / "mislabelled.json", "--overwrite"
        )
        ranking = [suspect["feature"] - 1 for suspect in summary["suspects"]]  # ids start at 1
        top_one_count += index in ranking[:1]
        top_five_count += index in ranking[:5]
    print_heading(
        "A wrong label in North Carolina", "Trials", "Ranked first", "Among the first five"
    )
    print_row(trial_count, top_one_count, top_five_count)


def _estimate_areas(map_path, truth, point_count, seed):
    """Sample a map, label the points from `truth`, and return the estimates for each class."""
    points_path = _DIRECTORY / "points.gpkg"
    options = "--count", point_count, "--seed", seed, "--overwrite"
    _run_in_process("sample", map_path, "-o", points_path, *options)
    points = shapely.from_wkb(raw.read(points_path)[2])
    transform, crs = _read_georeferencing(map_path)
    columns, rows = np.array(~transform @ shapely.get_coordinates(points).T).astype(int)
    _write_features(points_path, points, truth[rows, columns], crs)
    summary = _run_in_process("assess", map_path, "--labels", points_path, "--probability-sample")
    return summary["estimates"]["classes"]


def _run_in_process(*arguments):
    """Return the JSON summary of a command, without the start-up time of a new process."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)  # JSON is written as bytes
    with redirect_stdout(stdout), redirect_stderr(io.StringIO()) as stderr:
        exit_status = run_command([*map(str, arguments), "--json"])
    if exit_status:
        raise RuntimeError(f"{arguments} exited with status {exit_status}:\n{stderr.getvalue()}")
    return json.loads(stdout.buffer.getvalue())


def _write_disc(vertex_count):
    """Return a new file with a jagged disc over most of the scene, and a small square."""
    transform, crs = _read_georeferencing(inputs.get_scene(_SCENE_SIZE))
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    radii = 0.4 * _SCENE_SIZE + np.random.default_rng(0).uniform(-3, 3, vertex_count)
    vertices = _SCENE_SIZE / 2 + radii * np.array([np.cos(angles), np.sin(angles)])
    disc = shapely.Polygon(np.column_stack(transform @ vertices))
    square = shapely.box(*transform @ (0, 50), *transform @ (50, 0))
    path = _DIRECTORY / f"disc-{vertex_count}.gpkg"
    _write_features(path, [disc, square], [1, 2], crs)
    return path


def _get_label_raster(size, *, upsampling=1):
    """Return the path of a scene's labels, with each pixel split into `upsampling`² pixels."""
    path = _DIRECTORY / f"labels-{size}-{upsampling}.tif"
    if path.exists():
        return path
    codes, width = inputs.get_labels(size), size * upsampling
    transform, crs = _read_georeferencing(inputs.get_scene(_SCENE_SIZE))
    profile = {"crs": crs, "transform": transform @ rasterio.Affine.scale(1 / upsampling)}
    profile |= inputs.TILED | {"compress": "deflate", "dtype": "uint8", "nodata": 0}
    with (
        inputs.create_atomically(path) as temporary_path,
        rasterio.open(temporary_path, "w", "GTiff", width, width, 1, **profile) as dataset,
    ):
        for top in range(0, width, 512):
            rows = codes[np.arange(top, min(top + 512, width)) // upsampling].astype(np.uint8)
            window = Window(0, top, width, len(rows))
            dataset.write(rows.repeat(upsampling, axis=1), 1, window=window)
    return path


def _write_features(path, geometries, classes, crs):
    path.unlink(missing_ok=True)
    wkb = shapely.to_wkb(geometries)
    raw.write(path, wkb, [np.asarray(classes)], ["class"], geometry_type="Unknown", crs=crs)


def _read_georeferencing(path):
    with rasterio.open(path) as dataset:
        return dataset.transform, dataset.crs.to_wkt()
