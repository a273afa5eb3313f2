"""Kernels for prediction: evaluating a kernel expansion, and imputing missing values before it.

`evaluate_expansion` scales the pixels and computes their distances, similarities, scores and
classes in one pass. It works on a block of pixels at a time. Each buffer of a block has rows of
`_BLOCK_SIZE` elements, of which the first `pixel_count` are in use.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from leansvm.arrays import FLOAT32_MAX, Floats
from leansvm.kernels.jit import compiled, inlined
from leansvm.kernels.simd import (
    LOG2_E,
    VECTOR_WIDTH,
    absolute,
    arcsinh,
    broadcast_scalar,
    exp2_negative,
    fma,
    load,
    maximum,
    minimum,
    reduce_max,
    select_greater,
    store,
)

_BLOCK_SIZE = 128 + VECTOR_WIDTH  # pixels: not a power of two, or the bands would share cache sets
_BATCH_SIZE = 24  # prototypes: their similarities to a block fit the L1 cache
_MIN_RELIABILITY = 1e-3  # positive, so that the predicted class keeps the highest probability
_MAX_Z_SCORE = 4.0  # limits how far an outlier in one feature moves the imputed values of others

type Float32s = NDArray[np.float32]


@compiled
def evaluate_expansion(
    values: NDArray[Any],
    centre: NDArray[Any],
    scale: Float32s,
    asinh_scale: Float32s,
    prototypes: Float32s,
    focus: Float32s,
    weights: Float32s,
    bias: Float32s,
    clusters: Float32s,
    codes: Float32s,
    predictions: NDArray[Any],
    confidence: Float32s,
    planes: Float32s,
    planes_are_scores: bool,
) -> None:
    """Score each pixel as `weights @ 2^(−distance(u, prototypes)) + bias`.

    `values` is (bands, pixels), in any dtype and memory order. A pixel x becomes
    `u = (x − centre) × scale`, with the subtraction in the dtype of `centre`. A band with a nonzero
    `asinh_scale` then becomes `asinh(u) × asinh_scale`. The distance is the sum of the absolute
    differences weighted by `focus`, or of the squared differences if `focus` is empty.
    `prototypes` and `focus` are (prototypes, bands), and `weights` is (outputs, prototypes).

    `clusters` is (clusters, bands, 2) and describes the training data, unless it is empty. Before
    the asinh transform, `u × clusters[..., 0] + clusters[..., 1]` is a pixel's offset from a
    cluster's centre, in radii. Outside every cluster, probabilities tend to the uniform.

    `codes` holds the int32 code of each output and then that of a non-finite pixel, viewed as
    float32. Each of three results is filled unless it is empty:

    - `predictions` (pixels), with the code of the highest score;
    - `confidence` (pixels), with the probability of that output;
    - `planes` (outputs, pixels), with every score if `planes_are_scores`, or else with every
      probability. They are NaN for a non-finite pixel.
    """
    band_count, total_pixel_count = values.shape
    block = np.zeros((band_count, _BLOCK_SIZE), np.float32)
    scores = np.empty((len(bias), _BLOCK_SIZE), np.float32)
    similarities = np.zeros((_BATCH_SIZE, _BLOCK_SIZE), np.float32)
    best_code_bits, best = np.empty(_BLOCK_SIZE, np.float32), np.empty(_BLOCK_SIZE, np.float32)
    best_codes = best_code_bits.view(np.int32)
    reliability = np.ones(_BLOCK_SIZE, np.float32)
    is_float = values.dtype.type(0.5) != 0
    needs_probabilities = confidence.size > 0 or (planes.size > 0 and not planes_are_scores)
    for start in range(0, total_pixel_count, _BLOCK_SIZE):
        pixel_count = min(_BLOCK_SIZE, total_pixel_count - start)
        # Unsigned indices need no wraparound check, so their loops vectorise.
        first, unsigned_count = np.uintp(start), np.uintp(pixel_count)
        for band in range(band_count):
            shift, factor = centre[band], scale[band]
            for pixel in range(unsigned_count):
                value = centre.dtype.type(values[band, first + pixel])
                block[band, pixel] = (value - shift) * factor
        _initialize_scores(block, pixel_count, bias, is_float, scores)
        if needs_probabilities and len(clusters):
            _compute_reliability(block, pixel_count, clusters, reliability)
        if asinh_scale.size:
            _apply_asinh(block, pixel_count, asinh_scale)
        for batch_start in range(0, len(prototypes), _BATCH_SIZE):
            batch_size = min(_BATCH_SIZE, len(prototypes) - batch_start)
            if focus.size:
                _compute_manhattan_distances(
                    block, pixel_count, prototypes, focus, batch_start, batch_size, similarities
                )
            else:
                _compute_squared_distances(
                    block, pixel_count, prototypes, batch_start, batch_size, similarities
                )
            _convert_to_similarities(similarities, pixel_count, batch_size)
            _accumulate_scores(similarities, pixel_count, weights, batch_start, batch_size, scores)
        if not planes_are_scores:
            _select_best_outputs(scores, pixel_count, codes, best_code_bits, best)
        if needs_probabilities:
            _convert_to_probabilities(scores, pixel_count, best, reliability, planes.size > 0)
        if predictions.size:
            for pixel in range(unsigned_count):
                predictions[first + pixel] = best_codes[pixel]
        if confidence.size:
            for pixel in range(unsigned_count):
                confidence[first + pixel] = best[pixel]
        for output in range(len(planes)):
            for pixel in range(unsigned_count):
                planes[output, first + pixel] = scores[output, pixel]


@compiled
def impute_missing(
    values: Floats, mean: Floats, deviation: Floats, loadings: Floats, precision: Floats
) -> None:
    """Replace each missing value in `values` (features, rows) with its conditional expectation.

    A value is missing if it is NaN or overflows float32. `mean` and `deviation` standardise the
    features. `loadings` is (features, factors), and `precision` is
    `loadings.T @ loadings + noise × I`.

    With W the loadings of a row's present features and x their standardised values, the row's
    factors are `(WᵀW + noise × I)⁻¹ Wᵀx`. They give the missing features through their loadings.
    """
    feature_count, factor_count = loadings.shape
    has_missing = np.zeros(values.shape[1], np.bool_)
    for feature in range(feature_count):
        for row in range(len(has_missing)):
            has_missing[row] |= not abs(values[feature, row]) <= FLOAT32_MAX
    matrix, vector = np.empty((factor_count, factor_count)), np.empty(factor_count)
    for row in range(len(has_missing)):
        if not has_missing[row]:
            continue
        for i in range(factor_count):
            vector[i] = 0
            for j in range(i + 1):
                matrix[i, j] = precision[i, j]
        for feature in range(feature_count):
            if not abs(values[feature, row]) <= FLOAT32_MAX:
                for i in range(factor_count):
                    for j in range(i + 1):
                        matrix[i, j] -= loadings[feature, i] * loadings[feature, j]
            elif deviation[feature]:
                z_score = (values[feature, row] - mean[feature]) / deviation[feature]
                clipped = max(-_MAX_Z_SCORE, min(z_score, _MAX_Z_SCORE))
                for i in range(factor_count):
                    vector[i] += loadings[feature, i] * clipped
        _solve_cholesky(matrix, vector)
        for feature in range(feature_count):
            if not abs(values[feature, row]) <= FLOAT32_MAX:
                expected = 0.0
                for i in range(factor_count):
                    expected += loadings[feature, i] * vector[i]
                values[feature, row] = mean[feature] + deviation[feature] * expected


@compiled
def _initialize_scores(
    block: Float32s, pixel_count: int, bias: Float32s, check_finite: bool, scores: Float32s
) -> None:
    """Set `scores` to `bias`, or with `check_finite` to NaN for a pixel with a non-finite band."""
    for pixel in range(0, pixel_count, VECTOR_WIDTH):
        zero_or_nan = broadcast_scalar(0.0)
        for band in range(len(block) if check_finite else 0):
            zero_or_nan = zero_or_nan + load(block, band * _BLOCK_SIZE + pixel) * 0.0
        for output in range(len(bias)):
            store(scores, output * _BLOCK_SIZE + pixel, zero_or_nan + bias[output])


@compiled
def _compute_reliability(
    block: Float32s, pixel_count: int, clusters: Float32s, out: Float32s
) -> None:
    """Fill `out` with 1 inside any of `clusters`, or else (radius / distance)⁴ for the nearest."""
    for pixel in range(0, pixel_count, VECTOR_WIDTH):
        min_squared = broadcast_scalar(np.inf)
        for cluster in range(len(clusters)):
            squared = broadcast_scalar(0.0)
            for band in range(len(block)):
                x = load(block, band * _BLOCK_SIZE + pixel)
                offset = fma(x, clusters[cluster, band, 0], clusters[cluster, band, 1])
                squared = _add_square(squared, offset)
            min_squared = minimum(squared, min_squared)
            if reduce_max(min_squared) <= 1:
                break
        clamped = maximum(min_squared, 1.0)
        store(out, pixel, maximum(1.0 / (clamped * clamped), _MIN_RELIABILITY))


@compiled
def _apply_asinh(block: Float32s, pixel_count: int, asinh_scale: Float32s) -> None:
    """Transform in place each band of `block` whose `asinh_scale` is nonzero."""
    for band in range(len(asinh_scale)):
        if asinh_scale[band]:
            for offset in range(band * _BLOCK_SIZE, band * _BLOCK_SIZE + pixel_count, VECTOR_WIDTH):
                store(block, offset, arcsinh(load(block, offset)) * asinh_scale[band])


@compiled
def _compute_squared_distances(
    block: Float32s,
    pixel_count: int,
    prototypes: Float32s,
    batch_start: int,
    batch_size: int,
    out: Float32s,
) -> None:
    """Fill `out` with the squared Euclidean distances from `block` to a batch of `prototypes`.

    The loop is unrolled over three prototypes, whose accumulators fill the registers.
    """
    for a in range(0, batch_size, 3):
        b, c = min(a + 1, batch_size - 1), min(a + 2, batch_size - 1)
        index_a, index_b = np.uintp(batch_start + a), np.uintp(batch_start + b)
        index_c = np.uintp(batch_start + c)
        for pixel in range(0, pixel_count, VECTOR_WIDTH):
            sum_a = sum_b = sum_c = broadcast_scalar(0.0)
            for band in range(len(block)):
                x = load(block, band * _BLOCK_SIZE + pixel)
                sum_a = _add_square(sum_a, x - prototypes[index_a, band])
                sum_b = _add_square(sum_b, x - prototypes[index_b, band])
                sum_c = _add_square(sum_c, x - prototypes[index_c, band])
            store(out, a * _BLOCK_SIZE + pixel, sum_a)
            store(out, b * _BLOCK_SIZE + pixel, sum_b)
            store(out, c * _BLOCK_SIZE + pixel, sum_c)


@compiled
def _compute_manhattan_distances(
    block: Float32s,
    pixel_count: int,
    prototypes: Float32s,
    focus: Float32s,
    batch_start: int,
    batch_size: int,
    out: Float32s,
) -> None:
    """Fill `out` with the `focus`-weighted L1 distances from `block` to a batch of `prototypes`.

    The loop is unrolled over only two prototypes, since each also needs a register for `focus`.
    """
    for a in range(0, batch_size, 2):
        b = min(a + 1, batch_size - 1)
        index_a, index_b = np.uintp(batch_start + a), np.uintp(batch_start + b)
        for pixel in range(0, pixel_count, VECTOR_WIDTH):
            sum_a = sum_b = broadcast_scalar(0.0)
            for band in range(len(block)):
                x = load(block, band * _BLOCK_SIZE + pixel)
                sum_a = fma(absolute(x - prototypes[index_a, band]), focus[index_a, band], sum_a)
                sum_b = fma(absolute(x - prototypes[index_b, band]), focus[index_b, band], sum_b)
            store(out, a * _BLOCK_SIZE + pixel, sum_a)
            store(out, b * _BLOCK_SIZE + pixel, sum_b)


@inlined
def _add_square(total: Any, difference: Any) -> Any:
    return fma(difference, difference, total)


@compiled
def _convert_to_similarities(distances: Float32s, pixel_count: int, row_count: int) -> None:
    """Replace `distances` with 2^(−distance), two rows at a time to hide the latency."""
    for row_start in range(0, row_count * _BLOCK_SIZE, 2 * _BLOCK_SIZE):
        for offset in range(row_start, row_start + pixel_count, VECTOR_WIDTH):
            first, second = (
                exp2_negative(load(distances, offset)),
                exp2_negative(load(distances, offset + _BLOCK_SIZE)),
            )
            store(distances, offset, first)
            store(distances, offset + _BLOCK_SIZE, second)


@compiled
def _accumulate_scores(
    similarities: Float32s,
    pixel_count: int,
    weights: Float32s,
    batch_start: int,
    batch_size: int,
    out: Float32s,
) -> None:
    """Add a batch's weighted `similarities` to the scores in `out`, four outputs at a time."""
    for first in range(0, len(weights), 4):
        remaining_count = len(weights) - first
        if remaining_count >= 4:
            _add_outputs(4, first, similarities, pixel_count, weights, batch_start, batch_size, out)
        elif remaining_count == 3:
            _add_outputs(3, first, similarities, pixel_count, weights, batch_start, batch_size, out)
        else:
            _add_outputs(2, first, similarities, pixel_count, weights, batch_start, batch_size, out)


@inlined
def _add_outputs(
    output_count: int,
    a: int,
    similarities: Float32s,
    pixel_count: int,
    weights: Float32s,
    batch_start: int,
    batch_size: int,
    out: Float32s,
) -> None:
    """Add to the scores of `output_count` outputs, starting at index `a`.

    `output_count` is a constant in each caller, so the compiler eliminates the unused sums.
    """
    last = len(weights) - 1
    b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
    for pixel in range(0, pixel_count, VECTOR_WIDTH):
        sum_a, sum_b = load(out, a * _BLOCK_SIZE + pixel), load(out, b * _BLOCK_SIZE + pixel)
        sum_c, sum_d = load(out, c * _BLOCK_SIZE + pixel), load(out, d * _BLOCK_SIZE + pixel)
        for row in range(batch_size):
            similarity = load(similarities, row * _BLOCK_SIZE + pixel)
            prototype = np.uintp(batch_start + row)
            sum_a = fma(similarity, weights[np.uintp(a), prototype], sum_a)
            sum_b = fma(similarity, weights[np.uintp(b), prototype], sum_b)
            sum_c = fma(similarity, weights[np.uintp(c), prototype], sum_c)
            sum_d = fma(similarity, weights[np.uintp(d), prototype], sum_d)
        store(out, a * _BLOCK_SIZE + pixel, sum_a)
        store(out, b * _BLOCK_SIZE + pixel, sum_b)
        if output_count > 2:
            store(out, c * _BLOCK_SIZE + pixel, sum_c)
        if output_count > 3:
            store(out, d * _BLOCK_SIZE + pixel, sum_d)


@compiled
def _select_best_outputs(
    scores: Float32s, pixel_count: int, codes: Float32s, best_codes: Float32s, best_scores: Float32s
) -> None:
    """Find each pixel's highest score and its code, or the last of `codes` if the scores are NaN.

    The codes are int32 bits carried in float32 vectors, which avoids a lookup for each pixel.
    """
    for pixel in range(0, pixel_count, VECTOR_WIDTH):
        max_score, code = broadcast_scalar(-np.inf), broadcast_scalar(codes[len(scores)])
        for output in range(len(scores)):
            score = load(scores, output * _BLOCK_SIZE + pixel)
            code = select_greater(score, max_score, codes[output], code)
            max_score = maximum(score, max_score)
        store(best_codes, pixel, code)
        store(best_scores, pixel, max_score)


@compiled
def _convert_to_probabilities(
    scores: Float32s, pixel_count: int, best: Float32s, reliability: Float32s, convert_all: bool
) -> None:
    """Replace the `best` scores, and all `scores` if `convert_all`, with their probabilities.

    A probability is `reliability × softmax + (1 − reliability) / outputs`.
    """
    for pixel in range(0, pixel_count, VECTOR_WIDTH):
        max_score, total = load(best, pixel), broadcast_scalar(0.0)
        for output in range(len(scores)):
            score = load(scores, output * _BLOCK_SIZE + pixel)
            exponential = exp2_negative((max_score - score) * LOG2_E)
            total = total + exponential
            if convert_all:  # multiplying the score by 0 propagates a NaN
                store(scores, output * _BLOCK_SIZE + pixel, fma(score, 0.0, exponential))
        factor = load(reliability, pixel) / total
        uniform = (1.0 - load(reliability, pixel)) * (1 / len(scores))
        store(best, pixel, factor + uniform)
        for output in range(len(scores) if convert_all else 0):
            offset = output * _BLOCK_SIZE + pixel
            store(scores, offset, fma(load(scores, offset), factor, uniform))


@compiled
def _solve_cholesky(matrix: Floats, vector: Floats) -> None:
    """Overwrite `vector` with the solution of the positive definite system `matrix @ x = vector`.

    This reads and overwrites the lower triangle of `matrix`. The overhead of calling LAPACK would
    exceed the cost of so small a system.
    """
    for i in range(len(vector)):
        for j in range(i + 1):
            residual = matrix[i, j]
            for k in range(j):
                residual -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = np.sqrt(residual) if i == j else residual / matrix[j, j]
        for k in range(i):
            vector[i] -= matrix[i, k] * vector[k]
        vector[i] /= matrix[i, i]
    for i in range(len(vector) - 1, -1, -1):
        for k in range(i + 1, len(vector)):
            vector[i] -= matrix[k, i] * vector[k]
        vector[i] /= matrix[i, i]
