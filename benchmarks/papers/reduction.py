"""Paper B (Wang and Liu, 2013): train a classifier on the support vectors alone."""

from itertools import product
from typing import NamedTuple

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.datasets import DATA_DIRECTORY, Split, load_table, read_stack
from benchmarks.measure import WORK_DIRECTORY, print_heading, print_row, time_fastest_call
from leansvm import SupportVectorReducer
from leansvm.learn.dataset import LabelledRows
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.machine import SvmProblem, fit_svm

SPLIT_COUNT = 10
SUBSETS = ("support vectors", "greedy KPCA", "KPCA", "all rows")
CLASSES = {1: "developed", 3: "herbaceous", 5: "forest"}  # the scene's three most labelled
COLOURS = ListedColormap(["#d55e00", "#e6c229", "#00795c"])

# The paper's Tables 2 and 3, by classifier and subset: training error, test error (%) and ms.
PAPER_IRIS = [
    [(2.2, 1.7, 3.8), (3.3, 1.7, 3.8), (4.4, 6.7, 4.0), (2.2, 3.3, 8.1)],
    [(1.1, 1.7, 3.7), (4.4, 3.7, 2.3), (8.9, 10.0, 3.5), (1.1, 5.0, 7.9)],
]
PAPER_SCENE = [
    [(3.8, 8.3, 5.5), (4.3, 9.0, 5.2), (5.2, 14.3, 5.7), (4.2, 8.5, 10.7)],
    [(3.7, 8.4, 3.7), (4.1, 8.7, 3.9), (5.9, 18.4, 4.4), (4.6, 8.8, 7.2)],
]


class Trial(NamedTuple):
    """A split, the rows that each subset keeps, and the fitted NSVM selector."""

    split: Split
    subsets: list
    nsvm: SupportVectorReducer

    def scale_rows(self, rows):
        """Standardise `rows` by the whole training set."""
        return (rows - self.nsvm.mean_) / self.nsvm.scale_

    def select_training_data(self, subset):
        """Return the scaled rows and the labels that `subset` indexes."""
        return self.scale_rows(self.split.X[subset]), self.split.y[subset]


def fit_neighbours(trial, rows, labels):
    """Fit nine nearest neighbours to `rows` and `labels`; `trial` is unused."""
    # Under a very wide kernel, greedy KPCA stops before it has nine rows.
    return KNeighborsClassifier(min(9, len(rows))).fit(rows, labels)


def fit_nsvm(trial, rows, labels):
    """Fit an SVM to `rows` and `labels`, with the parameters of the selector in `trial`."""
    kernel = Kernel("rbf", trial.nsvm.gamma_)
    problem = SvmProblem(
        C=trial.nsvm.C_, kernel=kernel, class_count=len(CLASSES), one_against_rest=True
    )
    return fit_svm(LabelledRows(rows, labels, np.ones(len(labels))), problem)


CLASSIFIERS = {"9 neighbours": fit_neighbours, "NSVM": fit_nsvm}


def run_experiments():
    """Print the tables for iris and the scene, and draw the subsets and the maps."""
    image, pixels, labels = read_scene()
    iris_splits = make_splits(*load_table("iris"), train_size=90, test_size=60)
    scene_splits = make_splits(pixels, labels, train_size=600, test_size=600)
    iris = [run_selectors(split, 10, (1, 1 / 3**2, 1), (22, 30)) for split in iris_splits]
    scene_as_published = [
        run_selectors(split, 100, (1 / 10**2, 1 / 40**2, 1 / 10**2), (55, 60))
        for split in scene_splits
    ]
    scene = [run_selectors(split, "auto", ["auto"] * 3, (55, 60)) for split in scene_splits]
    print_table("Iris", iris, PAPER_IRIS)
    print_table("The scene, with cross-validated parameters", scene, PAPER_SCENE)
    print_table("The scene, with the paper's parameters", scene_as_published, PAPER_SCENE)
    draw_subsets(iris[0], scene[0])
    draw_maps(image, scene[0])


def read_scene():
    """Return near infrared, red and green as (height, width, 3), and the labelled pixels."""
    names = ["lsat7_2000_40", "lsat7_2000_30", "lsat7_2000_20", "landsat96_labelled_pixels"]
    stack = read_stack([DATA_DIRECTORY / "scenes/nc_landsat7" / f"{name}.tif" for name in names])
    rows = np.ma.compress_rows(stack.reshape(len(stack), -1).T)
    rows = rows[np.isin(rows[:, -1], list(CLASSES))]
    return stack[:-1].transpose(1, 2, 0), rows[:, :-1], rows[:, -1]


def make_splits(X, labels, **sizes):
    """Return `SPLIT_COUNT` splits of `X` of the given `sizes`, stratified by `labels`."""
    y = np.unique(labels, return_inverse=True)[1]
    index_pairs = [
        train_test_split(np.arange(len(y)), **sizes, stratify=y, random_state=seed)
        for seed in range(SPLIT_COUNT)
    ]
    return [Split(X[train], y[train], X[test], y[test]) for train, test in index_pairs]


def run_selectors(split, C, gammas, sizes):
    """Reduce `split` with each selector, given `C`, their `gammas` and the two KPCA `sizes`."""
    options = zip(("nsvm", "greedy_kpca", "kpca"), (None, *sizes), gammas, strict=True)
    reducers = [
        SupportVectorReducer(selector, size=size, C=C, gamma=gamma, n_jobs=1).fit(split.X, split.y)
        for selector, size, gamma in options
    ]
    subsets = [reducer.sample_indices_ for reducer in reducers]
    return Trial(split, [*subsets, np.arange(len(split.y))], reducers[0])


def measure_subset(trial, fit, subset):
    """Train with `fit` on a `subset` of `trial`.

    Return the subset's size, the errors in % on all training and test rows, and the ms to train.
    """
    X, y, X_test, y_test = trial.split
    training_data = trial.select_training_data(subset)
    model = fit(trial, *training_data)
    return (
        len(subset),
        100 * np.mean(model.predict(trial.scale_rows(X)) != y),
        100 * np.mean(model.predict(trial.scale_rows(X_test)) != y_test),
        1e3 * time_fastest_call(fit, trial, *training_data, budget=0.01),
    )


def print_table(title, trials, published):
    """Print the means of `trials` under `title`, beside the `published` figures."""
    columns = "Training error, %", "Paper", "Test error, %", "Paper", "Training, ms", "Paper"
    print_heading(f"Paper B. {title}", "Classifier", "Trained on", "Rows", *columns)
    for (i, (name, fit)), (j, subset) in product(*map(enumerate, (CLASSIFIERS.items(), SUBSETS))):
        size, *measured = np.mean(
            [measure_subset(trial, fit, trial.subsets[j]) for trial in trials], axis=0
        )
        pairs = zip(measured, published[i][j], (1, 1, 2), strict=True)
        cells = [text for a, b, digits in pairs for text in (f"{a:.{digits}f}", f"{b:.1f}")]
        print_row(name, subset, f"{size:.0f}", *cells)


def draw_subsets(iris, scene):
    """Plot the rows that each selector keeps, in the trials `iris` and `scene`."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    views = [
        (iris, [2, 3], "Petal length, cm", "Petal width, cm"),
        (scene, [1, 0], "Red", "Near infrared"),
    ]
    for panels, (trial, features, x_label, y_label) in zip(
        figure.subplots(2, 3), views, strict=True
    ):
        points = trial.split.X[:, features]
        for axes, name, subset in zip(panels, SUBSETS[:3], trial.subsets[:3], strict=True):
            axes.scatter(*points.T, s=8, c=trial.split.y, cmap=COLOURS)
            axes.scatter(*points[subset].T, s=36, c="none", edgecolors="black", linewidths=0.6)
            axes.set(title=f"{name}: {len(subset)} rows", xlabel=x_label, ylabel=y_label)
    figure.savefig(WORK_DIRECTORY / "paper-subsets.png", dpi=85)


def draw_maps(image, trial):
    """Classify the middle of `image`, at the paper's size, with each subset of `trial`."""
    top, left = (np.array(image.shape[:2]) - 128) // 2
    window = image[top : top + 128, left : left + 128].data
    pixels = trial.scale_rows(window.reshape(-1, 3))
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    panels = figure.subplots(2, 5, subplot_kw={"xticks": [], "yticks": []})
    low, high = np.percentile(window, [2, 98], axis=(0, 1))
    panels[0, 0].imshow(((window - low) / (high - low)).clip(0, 1), interpolation="nearest")
    panels[0, 0].set_title("near infrared, red, green")
    handles = [Patch(color=COLOURS(i), label=name) for i, name in enumerate(CLASSES.values())]
    panels[1, 0].legend(handles=handles, loc="center", frameon=False)
    panels[1, 0].set_axis_off()
    for panel_row, (classifier, fit) in zip(panels, CLASSIFIERS.items(), strict=True):
        panel_row[1].set_ylabel(classifier)
        for axes, name, subset in zip(panel_row[1:], SUBSETS, trial.subsets, strict=True):
            classes = (
                fit(trial, *trial.select_training_data(subset)).predict(pixels).reshape(128, 128)
            )
            axes.imshow(classes, cmap=COLOURS, vmin=0, vmax=2, interpolation="nearest")
            axes.set_title(name)
    figure.savefig(WORK_DIRECTORY / "paper-maps.png", dpi=85)
