"""Training on noisy pixels, from 100 rows to a million, and on tables at the size limits."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks import inputs
from benchmarks.baselines import fit_svc, fit_tuned_svc
from benchmarks.measure import LEANSVM, measure_process, print_heading, print_row, time_call
from leansvm import LeanSVC, load_model

_LIMIT_SHAPES = (  # the counts of rows, features and classes
    (2_000, 2_000, 4),
    (10_000, 2_000, 4),
    (1_000_000, 10, 4),
    (1_000, 20, 25),
    (10_000, 20, 250),
)


def main():
    """Print every table of this part."""
    compare_with_svc()
    measure_large_tables()
    measure_limits()


def compare_with_svc():
    """Print the training time and accuracy of `LeanSVC` and `SVC`, with and without a search."""
    columns = "Rows", "C and gamma", "leansvm, s", "`SVC`, s", "× faster", "Accuracy, %", "`SVC`'s"
    print_heading("`LeanSVC.fit` on noisy pixels", *columns)
    X, y, _, _ = inputs.sample_pixels(200)
    LeanSVC().fit(X, y)  # loads the kernels before any timing
    fit_tuned_svc(X, y)  # starts joblib's workers
    for row_count, parameters in (
        (100, {}),
        (1_000, {}),
        (4_000, {}),
        (10_000, inputs.SVM_PARAMETERS),
        (40_000, inputs.SVM_PARAMETERS),
    ):
        X, y, X_test, y_test = inputs.sample_pixels(row_count)
        fit_baseline = partial(fit_svc, **parameters) if parameters else fit_tuned_svc
        seconds, estimator = time_call(LeanSVC(**parameters).fit, X, y)
        svc_seconds, svc = time_call(fit_baseline, X, y)
        times = seconds, svc_seconds, svc_seconds / seconds
        accuracies = 100 * estimator.score(X_test, y_test), 100 * svc.score(X_test, y_test)
        print_row(f"{row_count:,}", "fixed" if parameters else "searched", *times, *accuracies)


def measure_large_tables():
    """Print the cost and the accuracy of default training on many rows."""
    columns = "Rows", "Seconds", "Peak MB", "Accuracy, %"
    print_heading("`leansvm train` by default on noisy pixels", *columns)
    table_path, model_path = inputs.DIRECTORY / "train.parquet", inputs.DIRECTORY / "trained.json"
    for row_count in (100_000, 1_000_000):
        X, y, X_test, y_test = inputs.sample_pixels(row_count)
        pd.DataFrame(X, columns=inputs.BAND_NAMES).assign(label=y).to_parquet(table_path)
        usage = measure_process(LEANSVM, "train", "--table", table_path, "-o", model_path)
        accuracy = (load_model(model_path).predict(X_test) == y_test).mean()
        print_row(f"{row_count:,}", *usage, 100 * accuracy)


def measure_limits():
    """Print the cost of training at the size limits. The last two rows compare class counts."""
    print_heading(
        "`leansvm train` at the limits", "Rows", "Features", "Classes", "Seconds", "Peak MB"
    )
    table_path, model_path = inputs.DIRECTORY / "limits.parquet", inputs.DIRECTORY / "limits.json"
    for shape in _LIMIT_SHAPES:
        _simulate_table(*shape).to_parquet(table_path)
        usage = measure_process(LEANSVM, "train", "--table", table_path, "-o", model_path)
        print_row(*(f"{count:,}" for count in shape), *usage)


def _simulate_table(row_count, feature_count, class_count):
    """Return a table of Gaussian classes that overlap slightly for any `feature_count`."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    centres = rng.normal(0, 4 / np.sqrt(feature_count), (class_count, feature_count))
    X = (centres[y] + rng.normal(size=(row_count, feature_count))).astype(np.float32)
    return pd.DataFrame(X).add_prefix("x").assign(label=y)
