"""Kernels that post-process a map: smoothing, the majority filter, patch merging and percentages.

Smoothing is a joint bilateral filter of the class probabilities, guided by the features. It
flattens its images, so each neighbour is at a fixed offset from every pixel. An offset wraps around
the end of a row only in the halo, whose results are discarded. The last vector of each loop is
shifted back to end with the loop, so a few pixels are computed twice.

A patch is a 4-connected set of pixels of one class. It is identified by its first pixel in
row-major order, as an index into the flattened map.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from leansvm.arrays import BYTE_NODATA
from leansvm.kernels.jit import compiled, inlined
from leansvm.kernels.simd import (
    VECTOR_WIDTH,
    broadcast_scalar,
    fma,
    load,
    maximum,
    select_greater,
    store,
)

_EDGE_THRESHOLD = 1.5  # standard deviations: pixels that differ by more are separated by an edge
_SMOOTHING_BLOCK_SIZE = 2_048  # pixels: their weights fit a core's private cache
_ROUNDING_BLOCK_SIZE = 1_024  # pixels: their percentages fit the L1 cache
_MAX_CLASS_COUNT = 256  # more than a model may have
_UNVISITED, _VISITED, _BOUNDARY = 0, 1, 2  # the states of a pixel during a flood fill

type Float32s = NDArray[np.float32]
type UInt8s = NDArray[np.uint8]
type Indices = NDArray[np.intp]
type Codes = NDArray[Any]


@compiled
def standardize_features(raw_values: NDArray[Any], factors: Float32s) -> Float32s:
    """Return `raw_values` (features, height, width) times each feature's entry in `factors`."""
    features = np.empty(raw_values.shape, np.float32)
    for index in range(len(raw_values)):
        source, out, factor = raw_values[index].ravel(), features[index].ravel(), factors[index]
        for pixel in range(len(out)):
            out[pixel] = np.float32(source[pixel]) * factor
    return features


def smooth_probabilities(
    probabilities: Float32s,
    features: Float32s,
    radius: int,
    *,
    has_missing: bool,
    keep_all: bool,
) -> tuple[UInt8s, Float32s]:
    """Average each pixel's probabilities with those within `radius` rows and columns of it.

    `probabilities` is (classes, height, width), and 0 where a pixel has no class. `features` is
    (features, height, width), in standard deviations. A neighbour's weight is Tukey's
    `(1 − d²/1.5²)²`, and 0 for d ≥ 1.5, where d² is the mean squared difference of the features.
    With `has_missing`, the mean is over the features that both pixels have.

    Returns the index of each pixel's most probable class, and planes of averages: that class's,
    followed by every class's if `keep_all`. Both are undefined within `radius` of the array's
    boundary, and for a pixel without a class.
    """
    class_count, height, width = probabilities.shape
    offsets = np.add.outer(np.arange(radius + 1) * width, np.arange(-radius, radius + 1))
    offsets = offsets[offsets > 0]  # half of the window, since the weights are symmetric
    if height * width - 2 * offsets[-1] < VECTOR_WIDTH:  # too few pixels to fill a vector
        padding = (0, 0), (0, VECTOR_WIDTH), (0, 0)
        probabilities, features = np.pad(probabilities, padding), np.pad(features, padding)
        indices, averages = smooth_probabilities(
            probabilities, features, radius, has_missing=has_missing, keep_all=keep_all
        )
        return indices[:height], averages[:, :height].copy()
    best_indices = np.zeros((height, width), np.float32)
    averages = np.empty((1 + class_count if keep_all else 1, height, width), np.float32)
    probabilities, features = np.ascontiguousarray(probabilities), np.ascontiguousarray(features)
    _apply_bilateral_filter(probabilities, features, offsets, has_missing, best_indices, averages)
    return best_indices.astype(np.uint8), averages


@compiled
def apply_majority_filter(codes: Codes, class_codes: Codes, nodata: Any, size: int) -> Codes:
    """Return the most frequent of `class_codes` in the `size` × `size` window around each pixel.

    The map `codes` has a halo of `size // 2` pixels, which the result lacks. A `nodata` pixel
    neither votes nor changes. A pixel keeps its class in a tie that includes that class, and any
    other tie goes to the first class.
    """
    height, width = codes.shape[0] - size + 1, codes.shape[1] - size + 1
    result = np.empty((height, width), codes.dtype)
    column_votes = np.zeros((len(class_codes), codes.shape[1]), np.uint8)  # in the last `size` rows
    votes, max_votes = np.empty(width, np.uint8), np.empty(width, np.uint8)
    for row in range(1 - size, height):
        entering, leaving = codes[row + size - 1], codes[max(row - 1, 0)]
        centres, out = codes[max(row, 0) + size // 2, size // 2 :], result[max(row, 0)]
        max_votes[:] = 0
        for index in range(len(class_codes)):
            code, sums, is_full = class_codes[index], column_votes[index], row > 0
            for x in range(len(sums)):  # a vote counts 2, so that the centre's 1 only breaks ties
                sums[x] += 2 * (entering[x] == code) - 2 * ((leaving[x] == code) & is_full)
            for x in range(width):
                votes[x] = centres[x] == code
            for offset in range(size):
                shifted = sums[offset:]
                for x in range(width):
                    votes[x] += shifted[x]
            for x in range(width):
                out[x] = code if votes[x] > max_votes[x] else out[x]
            for x in range(width):
                max_votes[x] = max(votes[x], max_votes[x])
        for x in range(width):
            out[x] = centres[x] if centres[x] == nodata else out[x]
    return result


@compiled
def merge_patches(codes: Codes, nodata: Any, min_size: int) -> None:
    """Merge each patch of fewer than `min_size` pixels into a neighbour, in place.

    `codes` is a C-contiguous map. Patches merge in order of size, and then in row-major order.
    Each takes the class with which it shares the longest border; in a tie, the class that comes
    first in row-major order. A patch on the array's boundary may continue beyond it, so it is
    unchanged, as is one that is surrounded by `nodata`.
    """
    width, flat_codes = codes.shape[1], codes.reshape(-1)
    states = np.full(codes.shape, _BOUNDARY, np.uint8)
    states[1:-1, 1:-1] = _UNVISITED
    flat_states, members = states.reshape(-1), np.empty(min_size + 4, np.intp)
    borders = np.empty((_MAX_CLASS_COUNT, 2), np.intp)
    seeds = _find_seeds(codes, nodata)
    size_bounds = np.ones(len(seeds), np.int32)  # a lower bound on the size of each seed's patch
    pending_count = len(seeds)
    for size in range(1, min_size):  # a patch may have grown since its last flood fill
        kept_count = 0
        for index in range(pending_count):
            seed, size_bound = seeds[index], size_bounds[index]
            if size_bound == size:
                size_bound = _flood_fill(flat_codes, flat_states, width, seed, min_size, members)
            if size_bound == size:
                is_merged = _merge_patch(flat_codes, nodata, width, members, size, borders)
                size_bound = size + 1 if is_merged else min_size
            seeds[kept_count], size_bounds[kept_count] = seed, size_bound
            if size_bound < min_size:
                kept_count += 1
        pending_count = kept_count


@compiled
def to_percentages(probabilities: Float32s) -> UInt8s:
    """Round `probabilities` (classes, pixels) to whole percentages of shape (pixels, classes)."""
    class_count, pixel_count = probabilities.shape
    result = np.empty((pixel_count, class_count), np.uint8)
    rounded = np.empty(_ROUNDING_BLOCK_SIZE, np.uint8)
    for start in range(0, pixel_count, _ROUNDING_BLOCK_SIZE):
        out = result[start : start + _ROUNDING_BLOCK_SIZE]
        for index in range(class_count):
            block = probabilities[index, start : start + _ROUNDING_BLOCK_SIZE]
            for pixel in range(len(block)):
                rounded[pixel] = np.int32(block[pixel] * np.float32(100) + np.float32(0.5))
            for pixel in range(len(block)):
                out[pixel, index] = rounded[pixel]
    return result


@compiled
def select_class_percentages(codes: Codes, class_codes: Codes, percentages: UInt8s) -> UInt8s:
    """Return each pixel's entry in `percentages` (pixels, classes) for its class in `codes`.

    `class_codes` holds the code of each column. A pixel with any other code gets `BYTE_NODATA`.
    """
    result = np.full(len(codes), BYTE_NODATA, np.uint8)
    for index in range(percentages.shape[1]):
        for pixel in range(len(codes)):
            percentage = percentages[pixel, index]
            result[pixel] = percentage if codes[pixel] == class_codes[index] else result[pixel]
    return result


@compiled
def _apply_bilateral_filter(
    probabilities: Float32s,
    features: Float32s,
    offsets: Indices,
    has_missing: bool,
    best_indices: Float32s,
    averages: Float32s,
) -> None:
    """Fill `best_indices` and `averages`, one block of pixels at a time.

    `weights[n, pixel − origin]` is the weight between `pixel` and `pixel + offsets[n]`. It covers
    the current block and the `history_size` pixels before it.
    """
    pixel_count, max_offset = best_indices.size, offsets[-1]
    history_size = max_offset + VECTOR_WIDTH
    block_size = max(_SMOOTHING_BLOCK_SIZE, history_size)
    weights = np.zeros((len(offsets), history_size + block_size), np.float32)
    sums = np.empty((len(probabilities), VECTOR_WIDTH), np.float32)
    for start in range(0, pixel_count - max_offset, block_size):
        stop, origin = min(start + block_size, pixel_count - max_offset), start - history_size
        for vector_start in range(start, stop, VECTOR_WIDTH):
            pixel = min(vector_start, stop - VECTOR_WIDTH)
            _compute_weights(features, pixel, offsets, has_missing, weights, origin)
        for vector_start in range(max(start, max_offset), stop, VECTOR_WIDTH):
            pixel = min(vector_start, stop - VECTOR_WIDTH)
            for first_class in range(0, len(sums), 4):
                _sum_four_classes(probabilities, first_class, pixel, offsets, weights, origin, sums)
            _store_averages(sums, pixel, best_indices, averages)
        for neighbour in range(len(offsets)):
            history, latest = weights[neighbour, :history_size], weights[neighbour, block_size:]
            for index in range(history_size):
                history[index] = latest[index]


@inlined
def _compute_weights(
    features: Float32s,
    pixel: int,
    offsets: Indices,
    has_missing: bool,
    weights: Float32s,
    origin: int,
) -> None:
    """Store the weights between the vector at `pixel` and its neighbours at `offsets`."""
    pixel_count = features.shape[1] * features.shape[2]
    for neighbour in range(len(offsets)):
        if has_missing:
            distance = _compute_nan_distance(features, pixel_count, pixel, offsets[neighbour])
        else:
            distance = _compute_distance(features, pixel_count, pixel, offsets[neighbour])
        root = maximum(fma(distance, -1 / _EDGE_THRESHOLD**2, 1.0), 0.0)  # also 0 for NaN
        store(weights, neighbour * weights.shape[1] + pixel - origin, root * root)


@inlined
def _compute_distance(features: Float32s, pixel_count: int, pixel: int, offset: int) -> Any:
    """Return the mean squared difference of `features` between `pixel` and `pixel + offset`."""
    total = broadcast_scalar(0.0)
    for feature in range(len(features)):
        index = feature * pixel_count + pixel
        difference = load(features, index) - load(features, index + offset)
        total = fma(difference, difference, total)
    return total * (1 / len(features))


@inlined
def _compute_nan_distance(features: Float32s, pixel_count: int, pixel: int, offset: int) -> Any:
    """Return what `_compute_distance` does, over the features that are NaN in neither pixel."""
    total, valid_count = broadcast_scalar(0.0), broadcast_scalar(0.0)
    for feature in range(len(features)):
        index = feature * pixel_count + pixel
        difference = load(features, index) - load(features, index + offset)
        square = difference * difference
        total = select_greater(square, -1.0, total + square, total)  # NaN is never greater
        valid_count = select_greater(square, -1.0, valid_count + 1.0, valid_count)
    return total / valid_count


@inlined
def _sum_four_classes(
    probabilities: Float32s,
    first: int,
    pixel: int,
    offsets: Indices,
    weights: Float32s,
    origin: int,
    sums: Float32s,
) -> None:
    """Sum the weighted probabilities of four classes from `first`, which fill the registers."""
    pixel_count, last = probabilities.shape[1] * probabilities.shape[2], len(probabilities) - 1
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    a, b = first * pixel_count + pixel, second * pixel_count + pixel
    c, d = third * pixel_count + pixel, fourth * pixel_count + pixel
    sum_a, sum_b = load(probabilities, a), load(probabilities, b)
    sum_c, sum_d = load(probabilities, c), load(probabilities, d)
    for neighbour in range(len(offsets)):
        offset, index = offsets[neighbour], neighbour * weights.shape[1] + pixel - origin
        forward, backward = load(weights, index), load(weights, index - offset)
        sum_a = _add_neighbours(sum_a, probabilities, a, offset, forward, backward)
        sum_b = _add_neighbours(sum_b, probabilities, b, offset, forward, backward)
        sum_c = _add_neighbours(sum_c, probabilities, c, offset, forward, backward)
        sum_d = _add_neighbours(sum_d, probabilities, d, offset, forward, backward)
    store(sums, first * VECTOR_WIDTH, sum_a)
    store(sums, second * VECTOR_WIDTH, sum_b)
    store(sums, third * VECTOR_WIDTH, sum_c)
    store(sums, fourth * VECTOR_WIDTH, sum_d)


@inlined
def _add_neighbours(
    total: Any, values: Float32s, index: int, offset: int, forward: Any, backward: Any
) -> Any:
    """Return `total` plus `values` at `index ± offset`, weighted by `forward` and `backward`."""
    return fma(
        backward, load(values, index - offset), fma(forward, load(values, index + offset), total)
    )


@inlined
def _store_averages(sums: Float32s, pixel: int, best_indices: Float32s, averages: Float32s) -> None:
    """Store the index of the highest of `sums`, the first in a tie, and the normalised sums."""
    total, max_sum, best_index = broadcast_scalar(0.0), broadcast_scalar(0.0), broadcast_scalar(0.0)
    for index in range(len(sums)):
        class_sum = load(sums, index * VECTOR_WIDTH)
        best_index = select_greater(class_sum, max_sum, index, best_index)
        total, max_sum = total + class_sum, maximum(class_sum, max_sum)
    factor = 1.0 / total
    store(best_indices, pixel, best_index)
    store(averages, pixel, max_sum * factor)
    for plane in range(1, len(averages)):
        average = load(sums, (plane - 1) * VECTOR_WIDTH) * factor
        store(averages, plane * best_indices.size + pixel, average)


@compiled
def _find_seeds(codes: Codes, nodata: Any) -> NDArray[np.int32]:
    """Return the pixels that may start a patch: those that differ from the left and upper ones."""
    height, width = codes.shape
    seeds, seed_count = np.empty(codes.size, np.int32), 0
    for row in range(1, height - 1):
        centre, left, above = codes[row, 1:], codes[row], codes[row - 1, 1:]
        for x in range(width - 2):
            seeds[seed_count] = row * width + x + 1  # kept only if counted, which avoids a branch
            seed_count += (centre[x] != left[x]) & (centre[x] != above[x]) & (centre[x] != nodata)
    return seeds[:seed_count]


@inlined
def _flood_fill(
    codes: Codes, states: UInt8s, width: int, seed: int, min_size: int, members: Indices
) -> int:
    """Write the pixels of the patch at `seed` to `members`, and return their count.

    The result is at least `min_size` if the patch is that large, touches the array's boundary, or
    starts before `seed`.
    """
    code, member_count, expanded_count, is_complete = codes[seed], 1, 0, True
    members[0], states[seed] = seed, _VISITED
    while is_complete and expanded_count < member_count < min_size:
        pixel = members[expanded_count]
        expanded_count += 1
        for neighbour in (pixel - width, pixel - 1, pixel + 1, pixel + width):
            if codes[neighbour] != code or states[neighbour] == _VISITED:
                continue
            if neighbour < seed or states[neighbour] == _BOUNDARY:
                is_complete = False
                break
            members[member_count], states[neighbour] = neighbour, _VISITED
            member_count += 1
    for index in range(member_count):
        states[members[index]] = _UNVISITED
    return member_count if is_complete else min_size


@inlined
def _merge_patch(
    codes: Codes, nodata: Any, width: int, members: Indices, size: int, borders: Indices
) -> bool:
    """Give the first `size` of `members` the class along their longest border, if they have one.

    Returns whether they do. `borders` is scratch space for the length and the first pixel of the
    border with each adjacent class.
    """
    patch_code, border_count = codes[members[0]], 0
    for index in range(size):
        pixel = members[index]
        for neighbour in (pixel - width, pixel - 1, pixel + 1, pixel + width):
            code = codes[neighbour]
            if code in (patch_code, nodata):
                continue
            border = 0
            while border < border_count and codes[borders[border, 1]] != code:
                border += 1
            if border == border_count:
                borders[border, 0], borders[border, 1] = 0, neighbour
                border_count += 1
            borders[border, 0] += 1
            borders[border, 1] = min(borders[border, 1], neighbour)
    max_length, source_pixel = 0, members[0]
    for border in range(border_count):
        length, first_pixel = borders[border, 0], borders[border, 1]
        if length > max_length or (length == max_length and first_pixel < source_pixel):
            max_length, source_pixel = length, first_pixel
    for index in range(size):
        codes[members[index]] = codes[source_pixel]
    return border_count > 0
