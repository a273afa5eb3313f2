"""One solver for the three kernel duals: the SVM, the enclosing ball and the QP pre-image.

Each is `minimise ½ αᵀKα − qᵀα` with `lower ≤ α ≤ upper` and `Σα` fixed, where K is the kernel
matrix. Sequential minimal optimisation with second-order pair selection (Fan, Chen and Lin, 2005)
solves it on a working set of the worst violators. Memory is linear in the rows.

The `residual` is `q − Kα`, the negative gradient.
"""

import logging
from typing import Any, NamedTuple

import numpy as np

from leansvm.arrays import Floats, Integers
from leansvm.kernels.jit import compiled, inlined
from leansvm.kernels.simd import (
    LOG2_E,
    VECTOR_WIDTH,
    absolute,
    broadcast_scalar,
    exp2_negative,
    fma,
    load,
    maximum,
    reduce_max,
    select_greater,
    store,
)
from leansvm.learn.svm.kernels import Kernel

logger = logging.getLogger(__name__)

_MAX_WORKING_SET_ROWS = 2048  # their kernel matrix, 16 MB, stays in the processor's cache
_ROWS_PER_SELECTION = 512  # of each of: the rows to increase, the rows to decrease, the free rows
_MAX_STEPS_PER_ROW = 300  # only an extreme C on noisy labels needs more


class Solution(NamedTuple):
    """The minimiser α, and the residual's value at the rows between their bounds."""

    coefficients: Floats
    bias: float


def solve_dual(
    rows: Floats,
    kernel: Kernel,
    *,
    linear_term: Floats,
    lower: Floats,
    upper: Floats,
    start: Floats,
    tolerance: float = 1e-3,
) -> Solution:
    """Minimise the dual of `kernel` on `rows`, with q as `linear_term`, from a feasible `start`.

    `lower` and `upper` bound α. The solver stops when no pair of rows violates the optimality
    conditions by `tolerance`, or at a step limit that is proportional to the row count.
    """
    alpha = start.astype(np.float64)
    residual = linear_term - kernel.compute_weighted_sum(rows, rows, alpha)
    gamma, power = kernel.gamma, kernel.power
    step_budget = _MAX_STEPS_PER_ROW * max(len(rows), 500)
    if len(rows) <= _MAX_WORKING_SET_ROWS:
        step_budget -= _solve_working_set(
            rows, gamma, power, residual, lower, upper, alpha, tolerance, step_budget
        )
    else:
        while step_budget > 0:
            increasable = np.where(alpha < upper, residual, -np.inf)
            decreasable = np.where(alpha > lower, residual, np.inf)
            violation = increasable.max() - decreasable.min()
            if violation < tolerance:
                break
            # Without free rows in the working set, the solution oscillates.
            free = np.flatnonzero((alpha > lower) & (alpha < upper))
            free = np.roll(free, step_budget)[:_ROWS_PER_SELECTION]
            selections = [_select_smallest(-increasable), _select_smallest(decreasable), free]
            active = np.unique(np.concatenate(selections))
            updated = alpha[active]
            step_count = _solve_working_set(
                rows[active],
                gamma,
                power,
                residual[active],
                lower[active],
                upper[active],
                updated,
                max(0.9 * tolerance, 0.1 * violation),
                step_budget,
            )
            step_budget -= max(step_count, _MAX_WORKING_SET_ROWS)
            residual -= kernel.compute_weighted_sum(rows, rows[active], updated - alpha[active])
            alpha[active] = updated
    if step_budget <= 0:
        logger.debug("The solver reached its step limit on %d rows with %s", len(rows), kernel)
    return Solution(alpha, _compute_bias(residual, lower, upper, alpha))


def _select_smallest(values: Floats) -> Integers:
    return np.argpartition(values, _ROWS_PER_SELECTION)[:_ROWS_PER_SELECTION]


@compiled
def _compute_bias(residual: Floats, lower: Floats, upper: Floats, alpha: Floats) -> float:
    """Return the free rows' mean residual, or without any, the middle of the feasible interval."""
    total, free_count, low, high = 0.0, 0, -np.inf, np.inf
    for row in range(len(alpha)):
        if lower[row] < alpha[row] < upper[row]:
            total, free_count = total + residual[row], free_count + 1
        elif alpha[row] < upper[row]:
            low = max(low, residual[row])
        elif alpha[row] > lower[row]:
            high = min(high, residual[row])
    if free_count:
        return total / free_count
    if low == -np.inf:
        return high
    return low if high == np.inf else (low + high) / 2


@compiled
def _solve_working_set(
    rows: Floats,
    gamma: float,
    power: int,
    residual: Floats,
    lower: Floats,
    upper: Floats,
    alpha: Floats,
    tolerance: float,
    max_steps: int,
) -> int:
    """Optimise in float32, update `alpha` and `residual` in place, and return the step count."""
    row_count, column_count = rows.shape
    block_count = -(-row_count // VECTOR_WIDTH)
    scale = np.float32((gamma * LOG2_E) ** (1 / power))
    blocks = np.zeros((block_count, column_count, VECTOR_WIDTH), np.float32)
    padded_residual = np.zeros(block_count * VECTOR_WIDTH, np.float32)
    for row in range(row_count):
        padded_residual[row] = residual[row]
        point = blocks[row // VECTOR_WIDTH, :, row % VECTOR_WIDTH]
        for column in range(column_count):
            point[column] = (rows[row, column] - rows[0, column]) * scale
    step_count = _optimize_pairs(
        blocks, power, padded_residual, lower, upper, alpha, tolerance, max_steps
    )
    for row in range(row_count):
        residual[row] = padded_residual[row]
    return step_count


@compiled
def _optimize_pairs(
    blocks: Floats,
    power: int,
    residual: Floats,
    lower: Floats,
    upper: Floats,
    alpha: Floats,
    tolerance: float,
    max_steps: int,
) -> int:
    """Increase `alpha[i]` and decrease `alpha[j]` for one pair after another.

    `blocks` holds the scaled rows as (blocks, columns, `VECTOR_WIDTH`). Return the step count.
    """
    padded_count = len(residual)
    cache = np.empty((len(alpha), padded_count), np.float32)  # rows of K, in order of first use
    slots = np.full(len(alpha) + 1, -1)  # each row's index in `cache`, then the last index used
    # Each mask is 0 where alpha can move in that direction, and infinite elsewhere.
    increase_mask = np.full(padded_count, np.inf, np.float32)
    decrease_mask = np.full(padded_count, np.inf, np.float32)
    for row in range(len(alpha)):
        _update_masks(row, alpha, lower, upper, increase_mask, decrease_mask)
    indices = np.arange(padded_count).astype(np.float32)
    start_i = start_j = 0
    delta = 0.0
    for step in range(max_steps + 1):
        # Apply the last step to the residual, and select i as its greatest increasable entry.
        best, best_indices = broadcast_scalar(-np.inf), broadcast_scalar(0.0)
        for offset in range(0, padded_count, VECTOR_WIDTH):
            value = load(residual, offset)
            if step:
                difference = load(cache, start_j + offset) - load(cache, start_i + offset)
                value = fma(difference, delta, value)
                store(residual, offset, value)
            value = value - load(increase_mask, offset)
            best_indices = select_greater(value, best, load(indices, offset), best_indices)
            best = maximum(value, best)
        max_residual = reduce_max(best)
        i = _select_index(max_residual, best, best_indices)
        start_i = _cache_kernel_row(blocks, power, i, cache, slots)

        # Select j by the second-order gain of the pair.
        best, best_indices = broadcast_scalar(0.0), broadcast_scalar(0.0)
        max_violation = broadcast_scalar(0.0)
        for offset in range(0, padded_count, VECTOR_WIDTH):
            violation = max_residual - load(residual, offset) - load(decrease_mask, offset)
            violation = maximum(violation, 0.0)
            gain = violation * violation / maximum(1.0 - load(cache, start_i + offset), 1e-7)
            best_indices = select_greater(gain, best, load(indices, offset), best_indices)
            best, max_violation = maximum(gain, best), maximum(violation, max_violation)
        if reduce_max(max_violation) < tolerance or step == max_steps:
            return step
        j = _select_index(reduce_max(best), best, best_indices)
        start_j = _cache_kernel_row(blocks, power, j, cache, slots)

        curvature = 2.0 * max(1.0 - cache[slots[i], j], 1e-7)
        slack_i, slack_j = upper[i] - alpha[i], alpha[j] - lower[j]
        delta = min((residual[i] - residual[j]) / curvature, slack_i, slack_j)
        alpha[i] = upper[i] if delta == slack_i else alpha[i] + delta
        alpha[j] = lower[j] if delta == slack_j else alpha[j] - delta
        _update_masks(i, alpha, lower, upper, increase_mask, decrease_mask)
        _update_masks(j, alpha, lower, upper, increase_mask, decrease_mask)
    return max_steps


@inlined
def _update_masks(
    row: int,
    alpha: Floats,
    lower: Floats,
    upper: Floats,
    increase_mask: Floats,
    decrease_mask: Floats,
) -> None:
    increase_mask[row] = 0.0 if alpha[row] < upper[row] else np.inf
    decrease_mask[row] = 0.0 if alpha[row] > lower[row] else np.inf


@inlined
def _select_index(max_value: float, values: Any, indices: Any) -> int:
    """Return an element of the SIMD vector `indices` at which `values` holds `max_value`."""
    return int(reduce_max(select_greater(max_value, values, 0.0, indices)))


@compiled
def _cache_kernel_row(blocks: Floats, power: int, row: int, cache: Floats, slots: Integers) -> int:
    """Return the flat offset of a `row` of K in `cache`, computing it on first use."""
    block_count, column_count, _ = blocks.shape
    if slots[row] < 0:
        slots[-1] += 1
        slots[row] = slots[-1]
        out = cache[slots[row]]
        point = blocks[row // VECTOR_WIDTH, :, row % VECTOR_WIDTH].copy()
        for block in range(block_count):
            distance = broadcast_scalar(0.0)
            for column in range(column_count):
                offset = (block * column_count + column) * VECTOR_WIDTH
                difference = load(blocks, offset) - point[column]
                if power == 1:
                    distance = distance + absolute(difference)
                else:
                    distance = fma(difference, difference, distance)
            store(out, block * VECTOR_WIDTH, exp2_negative(distance))
    return int(slots[row] * block_count * VECTOR_WIDTH)
