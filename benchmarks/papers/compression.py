"""Paper A (FCA-SVM_WPP, Acta Electronica Sinica, 2012): two kernel evaluations per decision."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

from benchmarks.datasets import load_table, split_in_half
from benchmarks.measure import WORK_DIRECTORY, print_heading, print_row, time_fastest_call
from leansvm import LeanSVC, geometric_mean_score
from leansvm.learn.compression.preimage import compress_svm
from leansvm.learn.dataset import LabelledRows
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.machine import SvmProblem, fit_svm
from leansvm.model.expansion import Evaluator

METHODS = ("SVM", "qp", "direct")
SPLIT_COUNT = 10
PENALTIES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)
GRID = list(product(PENALTIES, 2.0 ** np.arange(-7, 4)))
"""Pairs of C and h/s², where s is the mean norm of the training rows."""

POSITIVE_CLASSES = {
    "wine": 1,
    "iris": "Iris-virginica",
    "biomed": "carrier",
    "ionosphere": "good",
    "hepatitis": "LIVE",
    "sonar": "M",
    "spectf": 1,
    "breast_cancer_wisconsin": "malignant",
    "pendigits": 0,
}

# The paper's Tables 2 (%), 3 and 4 (seconds): a row for each set, a column for each method.
PAPER_SCORES, PAPER_TRAINING_TIMES, PAPER_PREDICTION_TIMES = np.hsplit(
    np.array(
        [
            [90.09, 90.09, 90.09, 0.2854, 0.3833, 0.2869, 0.0134, 0.0008, 0.0008],
            [95.34, 95.27, 95.45, 0.2402, 0.4790, 0.2414, 0.0110, 0.0006, 0.0006],
            [86.06, 84.07, 86.79, 0.5008, 1.3174, 0.5021, 0.0252, 0.0009, 0.0009],
            [91.41, 86.24, 89.26, 1.7834, 5.2136, 1.7860, 0.1339, 0.0015, 0.0015],
            [38.11, 42.79, 35.66, 0.1322, 4.0032, 0.1337, 0.0298, 0.0007, 0.0007],
            [80.32, 73.32, 73.56, 0.4267, 1.8852, 0.4284, 0.0505, 0.0012, 0.0011],
            [56.16, 73.23, 67.20, 0.2194, 5.3927, 0.2220, 0.1122, 0.0013, 0.0013],
            [96.02, 96.22, 95.96, 23.3257, 35.8527, 23.3277, 0.1149, 0.0029, 0.0029],
            [99.94, 99.94, 99.94, 98.6157, 172.2522, 98.6191, 0.1644, 0.0066, 0.0065],
        ]
    ),
    3,
)
PAIRED_COLUMNS = [f"{method}{source}" for method in METHODS for source in ("", ", paper")]

TUNED_MODELS = {
    f"{method}{', balanced' if weight else ''}": LeanSVC(
        method, prototypes=2, class_weight=weight, n_jobs=1
    )
    for weight in (None, "balanced")
    for method in ("direct", "qp", "refined")
}


def run_experiments():
    """Print the tables of accuracy and time, and draw the sensitivity figure."""
    datasets = [load_splits(name) for name in POSITIVE_CLASSES]
    best_points, unrepaired_scores, scores = zip(*map(search_grid, datasets), strict=True)
    title = "Geometric mean, %, at the best grid point"
    print_table(title, PAIRED_COLUMNS, interleave_columns(scores, PAPER_SCORES))
    print_table("The same without the privacy repair", METHODS, unrepaired_scores)

    measurements = np.array(list(map(measure_times, datasets, best_points, strict=True)))
    training_times, prediction_times, kernel_counts = measurements.transpose(2, 0, 1)
    cells = 1e3 * interleave_columns(training_times, PAPER_TRAINING_TIMES)
    print_table("Training, ms", PAIRED_COLUMNS, cells, format_cell=float)
    cells = 1e6 * interleave_columns(prediction_times, PAPER_PREDICTION_TIMES)
    print_table(
        "Predicting the test half, µs",
        [*PAIRED_COLUMNS, "Support vectors"],
        np.column_stack([cells, kernel_counts[:, 0]]),
        format_cell=float,
    )

    compare_tuned_models(datasets)
    compare_kernels(datasets)
    draw_sensitivity(load_splits("iris"))


def load_splits(name):
    """Return `SPLIT_COUNT` random halvings of the table `name`, as a two-class problem."""
    X, y = load_table(name)
    if name == "pendigits":  # 0 against 1, in the customary training part
        indices = np.flatnonzero(y[:7_494] < 2)
        X, y = X[indices], y[indices]
    is_positive = (y == POSITIVE_CLASSES[name]).astype(int)
    return [split_in_half(X, is_positive, seed=seed) for seed in range(SPLIT_COUNT)]


def compute_gamma(split, width):
    """Return 1/h for the `width` h/s², where s is the mean norm of the training rows of `split`."""
    return 1 / (width * np.linalg.norm(split.X, axis=1).mean() ** 2)


def get_training_data(split):
    """Return the training half of `split`, unweighted."""
    return LabelledRows(split.X, split.y, np.ones(len(split.y)))


def train_svm(split, C, width):
    """Fit the paper's SVM to `split` at the grid point (`C`, `width`)."""
    kernel = Kernel("rbf", compute_gamma(split, width))
    problem = SvmProblem(C=C, kernel=kernel, class_count=2, one_against_rest=True)
    return fit_svm(get_training_data(split), problem)


def build_decision(svm, split, method):
    """Return the decision function of the `svm` of `split`, whole or compressed by `method`."""
    if method != "SVM":
        return compress_svm(svm, get_training_data(split), method)
    return svm.problem.kernel.build_expansion(svm.vectors, svm.coefficients[:, 1:], svm.bias[1:])


def train_decision(split, point, method):
    """Fit an SVM to `split` at the grid `point`, and return its decision function for `method`."""
    return build_decision(train_svm(split, *point), split, method)


def score_predictions(split, predicted):
    """Return the geometric mean recall, in %, of `predicted` on the test half of `split`."""
    return 100 * geometric_mean_score(split.y_test, predicted.astype(int))


def score_estimator(estimator, split):
    """Fit `estimator` to the training half of `split`, and score it on the test half."""
    return score_predictions(split, estimator.fit(split.X, split.y).predict(split.X_test))


def score_estimators(estimators, datasets):
    """Return the scores of `estimators` on `datasets`, as (datasets, splits, estimators)."""
    return np.array(
        [
            [[score_estimator(estimator, split) for estimator in estimators] for split in splits]
            for splits in datasets
        ]
    )


def score_grid(splits, points):
    """Return the mean test scores over `splits` at the grid `points`, as (points, methods)."""

    def score_methods(split, point):
        svm = train_svm(split, *point)  # one SVM serves all the methods
        decisions = [build_decision(svm, split, method) for method in METHODS]
        return [
            score_predictions(split, decision.compute_scores(split.X_test)[:, 0] > 0)
            for decision in decisions
        ]

    return np.mean([[score_methods(split, point) for point in points] for split in splits], axis=0)


def search_grid(splits):
    """Return each method's best grid point on `splits`, and its scores without and with repair.

    The test halves choose the point, which biases every method's score upwards.
    """

    def score_with_repair(split, method, C, width):
        gamma = compute_gamma(split, width)
        return score_estimator(
            LeanSVC(method, C=C, gamma=gamma, standardize=False, n_jobs=1), split
        )

    scores = score_grid(splits, GRID)
    points, best_scores = [GRID[index] for index in scores.argmax(axis=0)], scores.max(axis=0)
    repaired_scores = [
        np.mean([score_with_repair(split, method, *point) for split in splits])
        for method, point in zip(METHODS[1:], points[1:], strict=True)
    ]
    return points, best_scores, [best_scores[0], *repaired_scores]


def compare_tuned_models(datasets):
    """Print the scores on `datasets` when tuned on the training half, and the last model's lead."""
    scores = score_estimators(TUNED_MODELS.values(), datasets)
    print_table("Geometric mean, %, tuned on the training half", TUNED_MODELS, scores.mean(axis=1))
    leads = (scores[..., -1:] - scores).mean(axis=0)[:, :-1]
    errors = leads.std(axis=0, ddof=1) / SPLIT_COUNT**0.5
    cells = map("{:.2f} ± {:.2f}".format, leads.mean(axis=0), errors, strict=True)
    print_row("lead of the last column", *cells, "")


def compare_kernels(datasets):
    """Test on `datasets` the paper's claim that `qp` suits any kernel."""
    models = {
        f"qp, {kernel}": LeanSVC("qp", kernel=kernel, class_weight="balanced", n_jobs=1)
        for kernel in ("rbf", "laplacian")
    }
    scores = score_estimators(models.values(), datasets)
    print_table("Geometric mean, %, of balanced `qp` by kernel", models, scores.mean(axis=1))


def measure_times(splits, points):
    """Return each method's training seconds, prediction seconds and kernel count.

    They are means over `splits`, at the method's entry in `points`.
    """

    def measure_method(split, point, method):
        decision = train_decision(split, point, method)
        return (
            time_fastest_call(train_decision, split, point, method, budget=0.01),
            time_fastest_call(Evaluator(decision).compute_scores, split.X_test, budget=0.002),
            len(decision.prototypes),
        )

    cases = list(zip(points, METHODS, strict=True))
    return np.mean([[measure_method(split, *case) for case in cases] for split in splits], axis=0)


def interleave_columns(measured, published):
    """Return each column of `measured`, followed by the same column of `published`."""
    return np.stack([measured, published], axis=-1).reshape(len(published), -1)


def print_table(title, columns, cells, *, format_cell="{:.2f}".format):
    """Print `cells` under `title` and `columns`, with a row for each data set and their mean."""
    print_heading(f"Paper A. {title}", "Data", *columns)
    names = [*POSITIVE_CLASSES, "mean"]
    for name, values in zip(names, [*cells, np.mean(cells, axis=0)], strict=True):
        print_row(name, *map(format_cell, values))


def draw_sensitivity(splits):
    """Plot each method's mean score on `splits` against the kernel's width, and against C."""
    widths, penalties = 2.0 ** np.arange(-8, 9), (0.005, *PENALTIES, 100)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, label, values, points in [
        (left, "h / s², at C = 1", widths, product([1], widths)),
        (right, "C, at h = s²", penalties, product(penalties, [1])),
    ]:
        curves = score_grid(splits, list(points)).T
        for method, curve, style in zip(METHODS, curves, ("o-", "s--", "x:"), strict=True):
            axes.semilogx(values, curve, style, label=method, fillstyle="none")
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
    left.set_xscale("log", base=2)
    left.set_ylabel("Geometric mean on iris, %")
    left.legend()
    figure.savefig(WORK_DIRECTORY / "paper-sensitivity.png", dpi=90)
