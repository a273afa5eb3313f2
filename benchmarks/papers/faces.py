"""Paper A's face experiment, on pairs of people from the ORL faces."""

import numpy as np

from benchmarks.datasets import DATA_DIRECTORY, split_in_half
from benchmarks.measure import print_heading, print_row
from benchmarks.papers.compression import METHODS, SPLIT_COUNT, measure_times, search_grid

PAIR_COUNT = 5
PAPER_SCORES = 99.85, 97.57, 99.82
BLOCK_SIZE = 3  # from 112 × 92 to 37 × 30, or 1,110 pixels


def run_experiments():
    """Print the scores and the prediction speed-up for random pairs of people."""
    title = "Paper A. Faces: geometric mean, %, at the best grid point"
    print_heading(title, "People", *METHODS, "Support vectors", "Prediction speed-up")
    with np.load(DATA_DIRECTORY / "faces/orl.npz") as file:
        X, people = downsample_images(file["images"]), file["labels"]
    results = []
    for pair in np.random.default_rng(0).permutation(np.unique(people)).reshape(-1, 2)[:PAIR_COUNT]:
        in_pair = np.isin(people, pair)
        y = (people[in_pair] == pair[0]).astype(int)
        splits = [split_in_half(X[in_pair], y, seed) for seed in range(SPLIT_COUNT)]
        points, _, scores = search_grid(splits)
        _, prediction_times, kernel_counts = measure_times(splits, points).T
        results.append([*scores, kernel_counts[0], prediction_times[0] / prediction_times[-1]])
        print_row("{} and {}".format(*pair), *map("{:.2f}".format, results[-1]))
    print_row("mean", *map("{:.2f}".format, np.mean(results, axis=0)))
    print_row("paper, on PIE", *map("{:.2f}".format, PAPER_SCORES), "", "60 to 80")


def downsample_images(images):
    """Return each of `images` as a row of the means of its blocks of pixels."""
    height, width = (side // BLOCK_SIZE for side in images.shape[1:])
    cropped = images[:, : height * BLOCK_SIZE, : width * BLOCK_SIZE]
    return (
        cropped.reshape(-1, height, BLOCK_SIZE, width, BLOCK_SIZE)
        .mean(axis=(2, 4))
        .reshape(len(images), -1)
    )
