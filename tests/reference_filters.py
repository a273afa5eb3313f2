"""Slow NumPy references for the map filters, and a noisy scene that exposes chunk boundaries.

In every map of `codes`, 0 is nodata.
"""

from collections import Counter

import numpy as np
from scipy import ndimage

from tests import world


def smooth_probabilities(probabilities, features, size):
    """Return `probabilities` after a `size` × `size` bilateral filter guided by `features`.

    `probabilities` is (classes, height, width), and NaN where there is no class. `features` is
    standardised.
    """
    radius, (height, width) = size // 2, features.shape[1:]
    padding = (0, 0), (radius, radius), (radius, radius)
    padded_features = np.pad(features, padding)
    padded_probabilities = np.pad(np.nan_to_num(probabilities), padding)
    total = np.zeros(probabilities.shape)
    for top, left in np.ndindex(size, size):
        neighbours = np.s_[:, top : top + height, left : left + width]
        squares = np.ma.masked_invalid((features - padded_features[neighbours]) ** 2)
        squared_distance = squares.mean(axis=0).filled(np.inf)
        weight = np.maximum(1 - squared_distance / 1.5**2, 0) ** 2
        total += weight * padded_probabilities[neighbours]
    return total / np.where(np.isnan(probabilities[0]), np.nan, total.sum(axis=0))


def apply_majority_filter(codes, size):
    """Return `codes` after a `size` × `size` majority filter."""
    radius, result = size // 2, codes.copy()
    for (row, column), centre in np.ndenumerate(codes):
        window = codes[
            max(0, row - radius) : row + radius + 1, max(0, column - radius) : column + radius + 1
        ]
        votes = Counter(window[window > 0].tolist())
        if centre:
            result[row, column] = max(votes, key=lambda code: (votes[code], code == centre, -code))
    return result


def merge_patches(codes, min_size):
    """Return `codes` with its patches of fewer than `min_size` pixels merged, smallest first."""
    codes = np.pad(codes, 1)
    while (is_mergeable := find_mergeable_pixels(codes, min_size)).any():
        patch_ids = _label_patches(codes)
        sizes = np.where(is_mergeable, _compute_patch_sizes(codes), min_size)
        patch = patch_ids == patch_ids.flat[sizes.argmin()]
        shifted_patches = [np.roll(patch, shift, axis) for shift in (-1, 1) for axis in (0, 1)]
        neighbours = np.concatenate(
            [np.flatnonzero(shifted & ~patch & (codes != 0)) for shifted in shifted_patches]
        )
        codes[patch] = Counter(codes.flat[np.sort(neighbours)].tolist()).most_common(1)[0][0]
    return codes[1:-1, 1:-1]


def find_mergeable_pixels(codes, min_size):
    """Return the mask of the patches in `codes` below `min_size` that touch another class."""
    sizes, is_valid = _compute_patch_sizes(codes), codes != 0
    return (sizes < min_size) & (sizes < _compute_patch_sizes(is_valid)) & is_valid


def simulate_noisy_scene(height=83, width=101, *, seed=0):
    """Return `height` × `width` uint16 bands of random class mixtures, with 0 for nodata."""
    rng = np.random.default_rng(seed)
    fractions = rng.dirichlet([0.3] * 3, (height, width))
    values = fractions @ world.SPECTRA[1:] + rng.normal(0, 30, (height, width, 4))
    values = values.clip(1) * (rng.random((height, width, 1)) > 0.1)
    values[20:40, 30:70] = 0
    return values.transpose(2, 0, 1).astype("uint16")


def _label_patches(codes):
    """Return the id of each pixel's patch, and 0 for nodata."""
    patch_ids = np.zeros(codes.shape, int)
    for code in np.unique(codes[codes != 0]):
        class_patch_ids, _ = ndimage.label(codes == code)
        patch_ids += np.where(class_patch_ids, class_patch_ids + patch_ids.max(), 0)
    return patch_ids


def _compute_patch_sizes(codes):
    """Return the size of each pixel's patch."""
    patch_ids = _label_patches(codes)
    return np.bincount(patch_ids.ravel())[patch_ids]
