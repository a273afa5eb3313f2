"""The speed of `predict` in memory: against the baselines, and for each type of container."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr

from benchmarks import inputs
from benchmarks.baselines import fit_baselines
from benchmarks.datasets import fit_all_datasets
from benchmarks.measure import print_heading, print_row, time_fastest_call
from leansvm import load_model

_ROW_COUNT = 100_000
_SLOW_BASELINES = "`SVC`", "Matrix product", "intelex", "LightGBM"
_SLOW_ROW_COUNT = 10_000  # their time is linear in the row count, so it is extrapolated


def main():
    """Print every table of this part."""
    compare_with_baselines()
    compare_containers()


def compare_with_baselines():
    """Print the speedup over each baseline, on the first split of each data set."""
    for index, (name, fits) in enumerate(fit_all_datasets().items()):
        split, estimator, _ = fits[0]
        numeric = split.to_numeric()
        baselines = fit_baselines(numeric.X, numeric.y, C=10, gamma=1 / numeric.X.shape[1])
        if index == 0:
            title = f"`predict` on {_ROW_COUNT:,} rows: how many times faster, and accuracy in %"
            print_heading(title, "Data", "leansvm, ms", *baselines, "One row, `SVC`")
        indices = np.arange(_ROW_COUNT) % len(split.y_test)
        rows, numeric_rows = split.X_test.take(indices, axis=0), numeric.X_test[indices]
        seconds = time_fastest_call(estimator.predict, rows)
        cells = [f"{1e3 * seconds:.1f} ({100 * estimator.score(split.X_test, split.y_test):.1f})"]
        for baseline_name, baseline in baselines.items():
            accuracy = (baseline.predict(numeric.X_test) == split.y_test).mean()
            row_count = _SLOW_ROW_COUNT if baseline_name in _SLOW_BASELINES else _ROW_COUNT
            baseline_seconds = time_fastest_call(
                baseline.predict, numeric_rows[:row_count], budget=0
            )
            speedup = baseline_seconds * _ROW_COUNT / row_count / seconds
            cells.append(f"{speedup:,.{int(speedup < 10)}f} ({100 * accuracy:.1f})")
        svc = baselines["`SVC`"][-1]  # without the overhead of its pipeline
        svc_latency = time_fastest_call(svc.predict, numeric_rows[:1], budget=0.1)
        print_row(
            name, *cells, svc_latency / time_fastest_call(estimator.predict, rows[:1], budget=0.1)
        )


def compare_containers():
    """Print the throughput of `Model.predict` for each container, dtype and memory order."""
    model, pixels = load_model(inputs.get_model()), inputs.sample_pixels(10_000_000).X
    rows, cube = pixels.astype(float), pixels.T.reshape(6, 2_000, -1).copy()
    frame, array = pd.DataFrame(rows), xr.DataArray(cube, dims=("band", "y", "x"))
    containers = {
        "NumPy uint16, band by band": cube.reshape(6, -1).T,
        "NumPy uint16, row by row": pixels,
        "NumPy float64, band by band": np.asfortranarray(rows),
        "NumPy float64, row by row": rows,
        "pandas": frame,
        "Dask array": da.from_array(rows, (1_000_000, 6), name=False).persist(),
        "Dask data frame": dd.from_pandas(frame, 10).persist(),
        "xarray": array,
        "xarray on Dask": array.chunk(y=200).persist(),
    }

    def predict_eagerly(container):
        result = model.predict(container)
        return result.compute() if hasattr(result, "compute") else result

    print_heading(
        "`Model.predict` on 10 million pixels", "Container", "Million a second", "× the first"
    )
    durations = [time_fastest_call(predict_eagerly, container) for container in containers.values()]
    for name, seconds in zip(containers, durations, strict=True):
        print_row(name, len(rows) / seconds / 1e6, seconds / durations[0])
