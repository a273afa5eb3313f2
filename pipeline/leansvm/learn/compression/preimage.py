"""The papers' compression: one pre-image for each side of each decision.

Equation numbers are those of FCA-SVM_WPP (Acta Electronica Sinica, 2012). A side's support
vectors xᵢ, with multipliers αᵢ that sum to a, have the centre c = Σβᵢφ(xᵢ), where β = α/a. One
point z whose image has the same direction replaces them, with the weight a‖c‖ (24).
Only `qp` suits any kernel: the other two methods set the Gaussian's derivative to zero.
"""

from typing import Literal, assert_never

import numpy as np

from leansvm.arrays import Floats, Mask
from leansvm.learn.dataset import LabelledRows
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.machine import Svm
from leansvm.learn.svm.solver import solve_dual
from leansvm.model.expansion import Expansion

_MAX_FIXED_POINT_STEPS = 200  # it usually converges within twenty

PreimageMethod = Literal["direct", "qp", "fixed_point"]


def compress_svm(svm: Svm, data: LabelledRows, method: PreimageMethod) -> Expansion:
    """Replace a one-against-rest `svm` of `data` by two pre-images for each decision.

    `method` is the solver of the pre-images.
    """
    problem, rows, labels = svm.problem, data.rows, data.labels
    positive_labels = [1] if problem.class_count == 2 else list(range(problem.class_count))
    decision_count, column_count = len(positive_labels), rows.shape[1]
    prototypes = np.zeros((decision_count, 2, column_count))
    weights = np.zeros((decision_count, 2, decision_count))
    for output, label in enumerate(positive_labels):
        multipliers = np.zeros(len(rows))
        multipliers[svm.support] = np.abs(svm.coefficients[:, label])
        is_below_bound = multipliers < problem.C * data.weights
        for side, (sign, members) in enumerate([(1, labels == label), (-1, labels != label)]):
            alpha = multipliers[members]
            if alpha.any():
                prototypes[output, side], norm = find_preimage(
                    rows[members], alpha, is_below_bound[members], problem.kernel, method
                )
                weights[output, side, output] = sign * alpha.sum() * norm
    return problem.kernel.build_expansion(
        prototypes.reshape(-1, column_count),
        weights.reshape(-1, decision_count),
        svm.bias[positive_labels],
    )


def find_preimage(
    rows: Floats, alpha: Floats, is_below_bound: Mask, kernel: Kernel, method: PreimageMethod
) -> tuple[Floats, float]:
    """Return the pre-image z and the norm of the centre of `rows` with the multipliers `alpha`.

    The centre lies in the feature space of `kernel`. For the `method` "qp", z is a convex
    combination of the rows marked `is_below_bound`, or of all rows if none is marked.
    """
    vectors, beta = rows[alpha > 0], alpha[alpha > 0] / alpha.sum()
    weights = beta * kernel.compute_weighted_sum(vectors, vectors, beta)
    point: Floats = weights @ vectors / weights.sum()  # (22)
    match method:
        case "direct":
            pass
        case "qp":
            candidates = rows[is_below_bound] if is_below_bound.any() else rows
            point = _solve_qp(candidates, vectors, beta, kernel)
        case "fixed_point":
            point = _iterate_fixed_point(point, vectors, beta, kernel.gamma)
        case _:
            assert_never(method)
    return point, float(np.sqrt(weights.sum()))


def _solve_qp(rows: Floats, vectors: Floats, beta: Floats, kernel: Kernel) -> Floats:
    """Return the convex combination of `rows` whose image is nearest the centre (15, 17)."""
    similarity = kernel.compute_weighted_sum(rows, vectors, beta)
    start = np.zeros(len(rows))
    start[similarity.argmax()] = 1
    solution = solve_dual(
        rows,
        kernel,
        linear_term=similarity,
        lower=np.zeros(len(rows)),
        upper=np.full(len(rows), np.inf),
        start=start,
        tolerance=max(2e-6, 1e-3 * float(np.ptp(similarity))),
    )
    return solution.coefficients @ rows


def _iterate_fixed_point(point: Floats, vectors: Floats, beta: Floats, gamma: float) -> Floats:
    """Iterate (18), with the exponents shifted so that a narrow kernel cannot underflow."""
    for _ in range(_MAX_FIXED_POINT_STEPS):
        exponents = gamma * np.square(vectors - point).sum(axis=1)
        weights = beta * np.exp(exponents.min() - exponents)
        previous, point = point, weights @ vectors / weights.sum()
        if gamma * np.square(point - previous).sum() < 1e-12:
            break
    return point
