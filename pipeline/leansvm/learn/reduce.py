"""Select a subset of the samples that represents them all.

The selector `nsvm` keeps the support vectors. The two kernel PCA selectors, with which the
reduction paper (Wang and Liu, 2013) compares it, ignore the labels.
"""

import logging
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from leansvm.arrays import Floats, Integers
from leansvm.config.options import SubsetOptions
from leansvm.errors import format_list
from leansvm.learn.dataset import MapFunction, build_training_set
from leansvm.learn.preprocessing import Scaling
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.machine import SvmProblem, describe_row_limit, fit_cascade
from leansvm.learn.tuning import tune_svm
from leansvm.model.samples import Samples

logger = logging.getLogger(__name__)

_MAX_SVM_ROWS = 60_000  # more than in training, since this SVM is fitted only once
_DEFAULT_FRACTION = 0.1  # about what the paper's selectors keep
_MIN_DEFAULT_SIZE, _MAX_DEFAULT_SIZE = 20, 1_000
_MAX_FACTOR_VALUES = 200_000_000  # bounds the memory of the kernel matrix's Cholesky factor
_KPCA_RANK = 300  # of that factor, which is ample for the leading components
_KPCA_EXPLAINED_VARIANCE = 0.8  # of the trace: the usual cut-off for principal components
_MIN_RESIDUAL = 1e-5  # a smaller one is near float32's rounding error


class Subset(NamedTuple):
    """The `indices` of the selected samples, the SVM and scaling that were used, and remarks."""

    indices: Integers
    problem: SvmProblem
    notes: list[str]
    scaling: Scaling


def select_subset(samples: Samples, options: SubsetOptions, map_tasks: MapFunction) -> Subset:
    """Reduce `samples` with the selector that `options` names, running fits with `map_tasks`."""
    training = build_training_set(samples, options)
    problem, scaling, *_ = tune_svm(training, options, map_tasks, plain=True)
    data = training.data.apply_scaling(scaling)
    if options.selector == "nsvm":
        svm, row_count = fit_cascade(
            data, problem, map_tasks, seed=options.seed, max_rows=_MAX_SVM_ROWS
        )
        # A support vector's duplicates are kept too, since they add to its weight.
        indices = np.flatnonzero(np.isin(training.row_indices, svm.support))
        notes = describe_row_limit(row_count, len(data))
    else:
        order = np.argsort(training.sample_indices)
        selected, notes = _select_without_labels(data.rows[order], problem.kernel, options)
        indices = np.sort(training.sample_indices[order[selected]])
    if len(absent_labels := np.setdiff1d(samples.labels, samples.labels[indices])):
        names = format_list(samples.classes[label].name for label in absent_labels)
        notes.append(f"The subset has no row of: {names}.")
    logger.info("%s kept %d of %d samples", options.selector, len(indices), len(samples.labels))
    return Subset(indices, problem, [*training.notes, *notes], scaling)


def select_by_greedy_kpca(rows: Floats, kernel: Kernel, size: int) -> Integers:
    """Return `size` indices of `rows`, each the row that the earlier ones represent worst.

    The error is measured in the feature space of `kernel`. Fewer indices are returned if they
    already represent every row to float32 accuracy.
    """
    pivots, _ = _compute_pivoted_cholesky(rows, kernel, size)
    return pivots


def select_by_kpca(rows: Floats, kernel: Kernel, size: int) -> Integers:
    """Return the `size` indices of `rows` that contribute most to the leading `kernel` components.

    The paper gives no formula. Here each of the uncentred components that explain 80% of the trace
    selects its greatest contributors, in proportion to its variance. That gives rows near the
    centre of every cluster, as in the paper's figure, whereas one ranking of all rows would give
    only the densest cluster. The components come from a factor of K, so memory is linear.
    """
    factor = _compute_pivoted_cholesky(rows, kernel, _KPCA_RANK)[1].astype(np.float64)
    variances, axes = eigh(factor @ factor.T)
    explained = _KPCA_EXPLAINED_VARIANCE * variances.sum()
    component_count = 1 + np.searchsorted(np.cumsum(variances[::-1]), explained)
    ranks = np.full(len(rows), np.inf)
    for variance, axis in zip(variances[-component_count:], axes.T[-component_count:], strict=True):
        top_rows = np.argsort(-np.abs(axis @ factor), kind="stable")[:size]
        ranks[top_rows] = np.minimum(ranks[top_rows], (np.arange(len(top_rows)) + 0.5) / variance)
    return np.argsort(ranks, kind="stable")[:size]


def _select_without_labels(
    rows: Floats, kernel: Kernel, options: SubsetOptions
) -> tuple[Integers, list[str]]:
    """Run a kernel PCA selector on as many rows as memory allows; return indices and notes."""
    row_count, notes = len(rows), []
    default_size = int(np.clip(_DEFAULT_FRACTION * row_count, _MIN_DEFAULT_SIZE, _MAX_DEFAULT_SIZE))
    size = options.size or default_size
    max_rows = _MAX_FACTOR_VALUES // max(size, _MAX_DEFAULT_SIZE)
    candidates = np.sort(np.random.default_rng(options.seed).permutation(row_count)[:max_rows])
    select = select_by_greedy_kpca if options.selector == "greedy_kpca" else select_by_kpca
    selected = candidates[select(rows[candidates], kernel, size)]
    if max_rows < row_count:
        notes.append(f"The selector chose among a random {max_rows:,} of {row_count:,} samples.")
    if len(selected) < min(size, row_count):
        notes.append(f"{len(selected):,} rows already represent all the others at this gamma.")
    return selected, notes


def _compute_pivoted_cholesky(rows: Floats, kernel: Kernel, rank: int) -> tuple[Integers, Floats]:
    """Return the pivots, and a factor F of at most `rank` rows with FᵀF ≈ K."""
    factor = np.zeros((min(rank, len(rows)), len(rows)), np.float32)
    residual = np.ones(len(rows))
    pivots: list[int] = []
    while len(pivots) < len(factor) and residual.max() > _MIN_RESIDUAL:
        step, pivot = len(pivots), int(residual.argmax())
        column = kernel.compute_weighted_sum(rows, rows[[pivot]], np.ones(1))
        factor[step] = (column - factor[:step, pivot] @ factor[:step]) / np.sqrt(residual[pivot])
        residual -= np.square(factor[step])
        residual[pivot] = 0
        pivots.append(pivot)
    return np.array(pivots), factor[: len(pivots)]
