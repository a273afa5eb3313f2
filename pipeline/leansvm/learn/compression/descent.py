"""Fit a small expansion to target probabilities by stochastic gradient descent.

The prototypes, their weights, the bias, gamma, each column's scale and the Laplacian's focus are
updated together to minimise the cross-entropy. The steps are small and many, so they are compiled,
which also releases the GIL for the fits of other folds.

Wide kernels are nearly collinear, and so are neighbouring bands, which stalls plain Adam. The
optimizer is therefore SOAP (Vyas et al., 2024), which is Adam in the eigenbasis of the gradients'
covariance.
"""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from leansvm.arrays import Floats, Integers
from leansvm.kernels.jit import compiled
from leansvm.kernels.simd import (
    LOG2_E,
    VECTOR_WIDTH,
    broadcast_scalar,
    exp2_negative,
    load,
    maximum,
    minimum,
    store,
)
from leansvm.learn.svm.kernels import (
    KERNEL_POWERS,
    MAX_EXPONENT,
    compute_laplacian_gradients,
    fill_laplacian_kernel,
)
from leansvm.model.expansion import Expansion

BATCH_SIZE = 256
"""The points in each step: enough to keep the matrix products efficient."""

L2_PENALTY = 3e-8
"""The penalty on the weights, just enough to prevent catastrophic cancellation in float32."""

# Learning rates, in each parameter's units. All were tuned on splits of training rows.
_WEIGHT_LEARNING_RATE = 0.6  # logits: wide kernels need weights in the tens, in a few hundred steps
# Fractions of the move in every column that would reduce the kernel to 1/e. The Laplacian's
# gradient is discontinuous at each row, and short steps leave its prototypes stuck there.
_PROTOTYPE_LEARNING_RATES = {"rbf": 0.07, "laplacian": 0.15}
_GAMMA_LEARNING_RATE = 0.01  # of the logarithm; low, because it changes every kernel value
_SCALE_LEARNING_RATE = 0.012  # likewise, for one column
_FOCUS_LEARNING_RATE = 0.03  # higher, because each entry affects only one prototype
_WARMUP_STEPS = 20  # until Adam has estimated the gradients' magnitude
_DECAY_FRACTION = 0.7  # of the steps, over which the learning rate falls to zero

_EARLY_BASIS_UPDATES = 1, 6, 24, 80  # steps; the eigenvectors change fastest at the start
_BASIS_UPDATE_INTERVAL = 200  # steps, so that the eigenvectors are a small part of the cost
_MAX_BASIS_SIZE = 600  # a longer axis is not rotated: its eigenvectors would cost too much
_MIN_LOGIT = -25.0  # avoids slow subnormal numbers


class _Optimizer(NamedTuple):
    """One matrix of parameters and its SOAP state, all float32 and updated in place.

    `bases` and `covariances` have an entry for each axis, which is empty if it is not rotated.
    """

    values: Floats
    learning_rate: float
    first_moment: Floats
    second_moment: Floats
    bases: tuple[Floats, ...]
    covariances: tuple[Floats, ...]

    @classmethod
    def from_values(
        cls,
        values: Floats,
        learning_rate: float,
        *,
        rotate_rows: bool = False,
        rotate_columns: bool = False,
    ) -> Self:
        """Start from a copy of `values`. Without rotation, the optimizer is plain Adam."""
        values = np.array(values, np.float32, order="C", ndmin=2)
        bases = []
        for size, rotate in zip(values.shape, (rotate_rows, rotate_columns), strict=True):
            if rotate and size > _MAX_BASIS_SIZE:  # unrotated, correlated updates add up
                learning_rate /= size**0.25
            bases.append(
                np.eye(size if rotate and size <= _MAX_BASIS_SIZE else 0, dtype=np.float32)
            )
        return cls(
            values=values,
            learning_rate=float(learning_rate),
            first_moment=np.zeros_like(values),
            second_moment=np.zeros_like(values),
            bases=tuple(bases),
            covariances=tuple(np.zeros_like(basis) for basis in bases),
        )

    def update_bases(self) -> None:
        """Rotate to the eigenbasis of the recent gradients, and transform the moments to match."""
        for axis, (basis, covariance) in enumerate(zip(self.bases, self.covariances, strict=True)):
            if basis.size:
                eigenvectors = np.linalg.eigh(covariance)[1]
                rotation = basis.T @ eigenvectors
                for moment, transform in (
                    (self.first_moment, rotation),
                    (self.second_moment, np.square(rotation)),
                ):
                    moment[...] = moment @ transform if axis else transform.T @ moment
                basis[...] = eigenvectors
                covariance /= 2


def fit_expansion(
    start: Expansion,
    points: Floats,
    targets: Floats,
    rng: np.random.Generator,
    *,
    sampling_weights: Floats,
    step_count: int,
    move_prototypes: bool = True,
) -> Expansion:
    """Fit the softmax of an expansion to the probabilities `targets` at the float32 `points`.

    The fit takes `step_count` steps from `start`, on batches drawn in proportion to
    `sampling_weights`. Without `move_prototypes`, it updates only the other parameters.
    """
    power, is_gaussian = KERNEL_POWERS[start.kernel], start.kernel == "rbf"
    length_scale = float(start.gamma * np.sum(start.scale**power)) ** (-1 / power)
    prototype_rate = _PROTOTYPE_LEARNING_RATES[start.kernel] * length_scale
    weights_and_bias = np.vstack([start.weights, start.bias])
    optimizers = (
        _Optimizer.from_values(weights_and_bias, _WEIGHT_LEARNING_RATE, rotate_rows=True),
        _Optimizer.from_values(
            start.prototypes,
            prototype_rate if move_prototypes else 0,
            rotate_rows=True,
            rotate_columns=is_gaussian,  # the Laplacian is not invariant under rotation
        ),
        _Optimizer.from_values(np.log([start.gamma]), _GAMMA_LEARNING_RATE),
        _Optimizer.from_values(power * np.log(start.scale), _SCALE_LEARNING_RATE),
        _Optimizer.from_values(np.zeros_like(start.scale), 0)  # the Gaussian has no focus
        if is_gaussian
        else _Optimizer.from_values(np.log(start.get_focus()), _FOCUS_LEARNING_RATE),
    )
    counts = rng.multinomial(step_count * BATCH_SIZE, sampling_weights / sampling_weights.sum())
    draws = np.repeat(np.arange(len(sampling_weights)), counts)
    batches = rng.permutation(draws).reshape(step_count, BATCH_SIZE)
    for start_step, stop_step in pairwise([0, *_schedule_basis_updates(step_count), step_count]):
        if start_step:
            for optimizer in optimizers:
                optimizer.update_bases()
        _run_steps(optimizers, power, points, targets, batches, start_step, stop_step)

    weights, prototypes, log_gamma, log_scale, log_focus = (
        optimizer.values for optimizer in optimizers
    )
    scale, gamma = np.exp(log_scale[0] / power), float(np.exp(log_gamma[0, 0]))
    fitted = Expansion(prototypes, scale, gamma, weights[:-1], weights[-1], start.kernel)
    return fitted if is_gaussian else replace(fitted, focus=np.exp(log_focus))


@compiled
def compute_gradients(
    batch: Floats, targets: Floats, prototypes: Floats, metric: Floats, power: int, weights: Floats
) -> tuple[Floats, Floats, Floats]:
    """Differentiate a batch's mean loss by `weights`, `prototypes` and the logarithm of `metric`.

    The model is `exp(−Σ metric × |batch − prototypes|^power) @ weights[:-1] + weights[-1]`.
    `batch` is (`BATCH_SIZE`, columns) and `targets` (`BATCH_SIZE`, outputs). `metric` has the shape
    of `prototypes` for a `power` of 1, and is (1, columns) for 2.
    """
    kernel = np.empty((len(prototypes) + 1, BATCH_SIZE), np.float32)
    for offset in range(0, BATCH_SIZE, VECTOR_WIDTH):  # the last row multiplies the bias
        store(kernel, len(prototypes) * BATCH_SIZE + offset, broadcast_scalar(1.0))
    if power == 1:
        columns = np.empty((batch.shape[1], BATCH_SIZE), np.float32)
        for row in range(BATCH_SIZE):
            for column in range(len(columns)):
                columns[column, row] = batch[row, column]
        fill_laplacian_kernel(columns, prototypes, metric, kernel)
        weight_gradient, upstream_gradient = _backpropagate_outputs(kernel, targets, weights)
        prototype_gradient, metric_gradient = compute_laplacian_gradients(
            columns, prototypes, metric, upstream_gradient
        )
    else:
        squares = np.empty_like(batch)
        for row in range(BATCH_SIZE):
            for column in range(batch.shape[1]):
                squares[row, column] = batch[row, column] * batch[row, column]
        _fill_gaussian_kernel(batch, squares, prototypes, metric, kernel)
        weight_gradient, upstream_gradient = _backpropagate_outputs(kernel, targets, weights)
        prototype_gradient, metric_gradient = _compute_gaussian_gradients(
            batch, squares, prototypes, metric, upstream_gradient
        )
    return weight_gradient, prototype_gradient, metric_gradient


def _schedule_basis_updates(step_count: int) -> list[int]:
    """Return the numbers of steps after which the bases are updated."""
    periodic = range(_BASIS_UPDATE_INTERVAL, step_count, _BASIS_UPDATE_INTERVAL)
    return [step for step in (*_EARLY_BASIS_UPDATES, *periodic) if step < step_count]


@compiled
def _run_steps(
    optimizers: tuple[_Optimizer, ...],
    power: int,
    points: Floats,
    targets: Floats,
    batches: Integers,
    start_step: int,
    stop_step: int,
) -> None:
    """Take one step for each of `batches[start_step:stop_step]`."""
    weights, prototypes, log_gamma, log_scale, log_focus = optimizers
    metric, gamma_gradient = np.empty_like(log_focus.values), np.empty_like(log_gamma.values)
    for step in range(start_step, stop_step):
        for row in range(len(metric)):
            for column in range(metric.shape[1]):
                shared_term = log_gamma.values[0, 0] + log_scale.values[0, column]
                metric[row, column] = np.exp(shared_term + log_focus.values[row, column])
        weight_gradient, prototype_gradient, metric_gradient = compute_gradients(
            _gather_rows(points, batches[step]),
            _gather_rows(targets, batches[step]),
            prototypes.values,
            metric,
            power,
            weights.values,
        )
        scale_gradient = np.dot(np.ones((1, len(metric)), np.float32), metric_gradient)
        gamma_gradient[0, 0] = scale_gradient.sum()
        decay = (1 - step / len(batches)) / _DECAY_FRACTION
        rate_factor = min(1.0, (step + 1) / _WARMUP_STEPS, decay)
        for index, gradient in enumerate(
            (weight_gradient, prototype_gradient, gamma_gradient, scale_gradient, metric_gradient)
        ):
            _apply_gradient(optimizers[index], gradient, step + 1, rate_factor)


@compiled
def _apply_gradient(optimizer: _Optimizer, gradient: Floats, step: int, rate_factor: float) -> None:
    """Take step number `step`, counted from 1, at `rate_factor` times the learning rate.

    Adam's β₁ is 0.9, and its β₂ 0.98.
    """
    left, right = optimizer.bases
    if step < _EARLY_BASIS_UPDATES[-1] or step % 4 == 0:
        if left.size:
            _add_scaled(optimizer.covariances[0], np.dot(gradient, gradient.T), 1.0)
        if right.size:
            _add_scaled(optimizer.covariances[1], np.dot(gradient.T, gradient), 1.0)
    if left.size:
        gradient = np.dot(left.T, gradient)
    if right.size:
        gradient = np.dot(gradient, right)

    direction = np.empty_like(gradient)
    first_moment, second_moment = optimizer.first_moment.ravel(), optimizer.second_moment.ravel()
    flat_gradient, flat_direction = gradient.ravel(), direction.ravel()
    for index in range(len(flat_gradient)):
        value = flat_gradient[index]
        first_moment[index] += np.float32(0.1) * (value - first_moment[index])
        second_moment[index] += np.float32(0.02) * (value * value - second_moment[index])
        magnitude = np.sqrt(second_moment[index]) + np.float32(1e-9)
        flat_direction[index] = first_moment[index] / magnitude

    if left.size:
        direction = np.dot(left, direction)
    if right.size:
        direction = np.dot(direction, right.T)
    bias_correction = np.sqrt(1 - 0.98 ** float(step))
    _add_scaled(
        optimizer.values, direction, -optimizer.learning_rate * rate_factor * bias_correction
    )


@compiled
def _add_scaled(total: Floats, addend: Floats, factor: float) -> None:
    flat_total, flat_addend = total.ravel(), addend.ravel()
    for index in range(len(flat_total)):
        flat_total[index] += np.float32(factor) * flat_addend[index]


@compiled
def _gather_rows(matrix: Floats, indices: Integers) -> Floats:
    rows = np.empty((len(indices), matrix.shape[1]), np.float32)
    for row in range(len(indices)):
        source = np.uintp(indices[row])
        for column in range(matrix.shape[1]):
            rows[row, column] = matrix[source, column]
    return rows


@compiled
def _backpropagate_outputs(
    kernel: Floats, targets: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """Differentiate the loss by `weights`, and by the logarithm of each value in `kernel`."""
    logit_gradient = np.dot(weights.T, kernel)
    _convert_logits_to_gradient(logit_gradient, targets)
    weight_gradient = np.dot(kernel, logit_gradient.T)
    for row in range(len(weights)):
        for output in range(len(logit_gradient)):
            weight_gradient[row, output] += np.float32(L2_PENALTY) * weights[row, output]
    upstream_gradient = np.dot(weights[:-1], logit_gradient)
    for offset in range(0, upstream_gradient.size, VECTOR_WIDTH):
        store(upstream_gradient, offset, load(upstream_gradient, offset) * load(kernel, offset))
    return weight_gradient, upstream_gradient


@compiled
def _convert_logits_to_gradient(logits: Floats, targets: Floats) -> None:
    """Overwrite the (outputs, `BATCH_SIZE`) `logits` with `(softmax − targets) / BATCH_SIZE`."""
    for start in range(0, BATCH_SIZE, VECTOR_WIDTH):
        offsets = range(start, logits.size, BATCH_SIZE)
        max_logit, total = broadcast_scalar(-np.inf), broadcast_scalar(0.0)
        for offset in offsets:
            max_logit = maximum(load(logits, offset), max_logit)
        for offset in offsets:
            shifted = maximum(load(logits, offset) - max_logit, _MIN_LOGIT)
            exponential = exp2_negative(shifted * -LOG2_E)
            store(logits, offset, exponential)
            total = total + exponential
        for offset in offsets:
            store(logits, offset, load(logits, offset) / total)
    for output in range(len(logits)):
        for row in range(BATCH_SIZE):
            error = logits[output, row] - targets[row, output]
            logits[output, row] = error / np.float32(BATCH_SIZE)


@compiled
def _fill_gaussian_kernel(
    batch: Floats, squares: Floats, prototypes: Floats, metric: Floats, out: Floats
) -> None:
    """Fill the first rows of `out` with the (prototypes, `BATCH_SIZE`) kernel values."""
    prototype_count, column_count = prototypes.shape
    weighted_prototypes, prototype_squares = np.empty_like(prototypes), np.empty_like(prototypes)
    for row in range(prototype_count):
        for column in range(column_count):
            weighted_prototypes[row, column] = metric[0, column] * prototypes[row, column]
            prototype_squares[row, column] = prototypes[row, column] * prototypes[row, column]
    batch_norms, prototype_norms = np.dot(metric, squares.T), np.dot(metric, prototype_squares.T)
    products = np.dot(weighted_prototypes, batch.T)
    for offset in range(0, BATCH_SIZE, VECTOR_WIDTH):
        for row in range(prototype_count):
            norms = load(batch_norms, offset) + prototype_norms[0, row]
            distance = norms - load(products, row * BATCH_SIZE + offset) * 2.0
            clipped = minimum(maximum(distance, 0.0), MAX_EXPONENT)
            store(out, row * BATCH_SIZE + offset, exp2_negative(clipped * LOG2_E))


@compiled
def _compute_gaussian_gradients(
    batch: Floats, squares: Floats, prototypes: Floats, metric: Floats, upstream_gradient: Floats
) -> tuple[Floats, Floats]:
    """The Gaussian counterpart of `compute_laplacian_gradients`; `squares` is `batch` squared."""
    prototype_count, column_count = prototypes.shape
    row_sums = np.dot(np.ones((1, prototype_count), np.float32), upstream_gradient)
    prototype_sums = np.dot(upstream_gradient, np.ones((BATCH_SIZE, 1), np.float32))
    prototype_gradient = np.dot(upstream_gradient, batch)
    metric_gradient = np.dot(row_sums, squares)
    for row in range(prototype_count):
        for column in range(column_count):
            weighted_sum, z = prototype_gradient[row, column], prototypes[row, column]
            difference = weighted_sum - prototype_sums[row, 0] * z
            metric_gradient[0, column] -= z * (weighted_sum + difference)
            prototype_gradient[row, column] = metric[0, column] * (difference + difference)
    for column in range(column_count):
        metric_gradient[0, column] *= -metric[0, column]
    return prototype_gradient, metric_gradient
