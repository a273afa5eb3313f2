"""The kernel of an SVM, and the compiled Laplacian kernel with its gradients.

Unlike the Gaussian, the Laplacian `exp(−Σ metric × |x − z|)` cannot be computed by matrix
products. Its functions take float32 arrays: a batch as (columns, rows), with a multiple of
`BATCH_MULTIPLE` rows, and a `metric` with the shape of the points.
"""

from typing import NamedTuple

import numpy as np

from leansvm.arrays import Floats
from leansvm.config.options import KernelName
from leansvm.kernels.jit import compiled
from leansvm.kernels.simd import (
    LOG2_E,
    VECTOR_WIDTH,
    absolute,
    broadcast_scalar,
    exp2_negative,
    fma,
    load,
    minimum,
    multiply_sign,
    reduce_sum,
    store,
)
from leansvm.model.expansion import Expansion

KERNEL_POWERS: dict[KernelName, int] = {"laplacian": 1, "rbf": 2}
"""The power to which each kernel raises a column's absolute difference."""

BATCH_MULTIPLE = 32
"""A batch's row count is a multiple of this, and so of `VECTOR_WIDTH` on every processor."""

MAX_EXPONENT = 30.0
"""The limit on a kernel's negated exponent. Products of smaller values are slow subnormals."""


class Kernel(NamedTuple):
    """`exp(−gamma Σ|x − z|^power)`: the Gaussian `rbf` for a power of 2, the `laplacian` for 1."""

    name: KernelName
    gamma: float

    @property
    def power(self) -> int:
        """The power of each column's absolute difference."""
        return KERNEL_POWERS[self.name]

    def build_expansion(self, points: Floats, weights: Floats, bias: Floats) -> Expansion:
        """Return the function `K(·, points) @ weights + bias`."""
        return Expansion(points, np.ones(points.shape[1]), self.gamma, weights, bias, self.name)

    def compute_weighted_sum(self, rows: Floats, points: Floats, weights: Floats) -> Floats:
        """Return `K(rows, points) @ weights` without forming K."""
        is_used = weights != 0
        if not is_used.any():
            return np.zeros(len(rows))
        expansion = self.build_expansion(points[is_used], weights[is_used, None], np.zeros(1))
        return expansion.compute_scores(rows)[:, 0].astype(np.float64)


@compiled
def fill_laplacian_kernel(batch: Floats, points: Floats, metric: Floats, out: Floats) -> None:
    """Fill the first rows of `out` with the kernel between `points` and `batch` under `metric`.

    Two points are processed together, so that they share each load from the batch.
    """
    column_count, row_count = batch.shape
    for a in range(0, len(points), 2):
        b = min(a + 1, len(points) - 1)
        point_a, point_b, metric_a, metric_b = points[a], points[b], metric[a], metric[b]
        for offset in range(0, row_count, VECTOR_WIDTH):
            distance_a = distance_b = broadcast_scalar(0.0)
            for column in range(column_count):
                x = load(batch, column * row_count + offset)
                distance_a = fma(absolute(x - point_a[column]), metric_a[column], distance_a)
                distance_b = fma(absolute(x - point_b[column]), metric_b[column], distance_b)
            kernel_a = exp2_negative(minimum(distance_a, MAX_EXPONENT) * LOG2_E)
            store(out, a * row_count + offset, kernel_a)
            kernel_b = exp2_negative(minimum(distance_b, MAX_EXPONENT) * LOG2_E)
            store(out, b * row_count + offset, kernel_b)


@compiled
def compute_laplacian_gradients(
    batch: Floats, points: Floats, metric: Floats, upstream_gradient: Floats
) -> tuple[Floats, Floats]:
    """Differentiate a loss on `batch` by `points` and by the logarithm of `metric`.

    `upstream_gradient` (points, rows) is the loss's derivative by each log kernel value.
    """
    column_count, row_count = batch.shape
    point_gradient, metric_gradient = np.empty_like(points), np.empty_like(metric)
    for point in range(len(points)):
        for column in range(column_count):
            z = points[point, column]
            sign_sum, distance_sum = broadcast_scalar(0.0), broadcast_scalar(0.0)
            for offset in range(0, row_count, VECTOR_WIDTH):
                difference = load(batch, column * row_count + offset) - z
                upstream = load(upstream_gradient, point * row_count + offset)
                signed = multiply_sign(upstream, difference)
                sign_sum, distance_sum = sign_sum + signed, fma(signed, difference, distance_sum)
            point_gradient[point, column] = metric[point, column] * reduce_sum(sign_sum)
            metric_gradient[point, column] = -metric[point, column] * reduce_sum(distance_sum)
    return point_gradient, metric_gradient
