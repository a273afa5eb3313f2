"""The uncompressed multiclass SVM, and the cascade that fits it to any number of rows.

The cascade reduces partitions to their support vectors in parallel, merges those and reduces them
again, then feeds back the rows that violate the margin until none is left. That gives the SVM of
all the rows (Graf et al., 2005).

Noisy labels make most rows support vectors and the work quadratic, so a limit bounds the rows in
the last fit. Rows are then dropped at random: a random sample of the rows preserves the overlap of
the classes, which a random sample of the support vectors would not.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from leansvm.arrays import Floats, Integers
from leansvm.learn.dataset import (
    MIN_CLASS_ROWS,
    LabelledRows,
    MapFunction,
    assign_folds,
    draw_stratified_sample,
)
from leansvm.learn.svm.kernels import Kernel
from leansvm.learn.svm.solver import Solution, solve_dual
from leansvm.model.expansion import Evaluator

logger = logging.getLogger(__name__)

MAX_SVM_ROWS = 16_000
"""The default limit on the rows in the cascade's last fit."""

_ABSENT_CLASS_MARGIN = -10.0  # of a class that had no training rows
_SCORE_BATCH_SIZE = 1 << 22  # bounds the memory of the pairwise scores
_PARTITION_ROWS = 5_000  # one task fits them in about a second
_MAX_DIRECT_ROWS = 4 * _PARTITION_ROWS  # a cascade pays only for more
_VIOLATION_BATCH_SIZE = 10 * _PARTITION_ROWS  # rows that one task checks against the margin
_MAX_SUPPORT_FRACTION = 0.25  # of a partition: with more support vectors, merging saves nothing
_MAX_FEEDBACK_ROUNDS = 20  # a few usually suffice
_FEEDBACK_MARGIN = 0.1  # rows this close to the margin tend to violate it next, so they are fed too
_VIOLATION_TOLERANCE = 2e-3  # twice the solver's tolerance


@dataclass(frozen=True, kw_only=True)
class SvmProblem:
    """Everything that defines an SVM except its rows. Labels are in `range(class_count)`."""

    C: float
    kernel: Kernel
    class_count: int
    one_against_rest: bool

    @property
    def decision_count(self) -> int:
        """The number of binary decisions: one for two classes, and otherwise one for each class."""
        return 1 if self.class_count == 2 else self.class_count


@dataclass(frozen=True)
class Svm:
    """A trained SVM.

    Attributes:
        problem: Its parameters.
        support: The indices of the support vectors among the training rows.
        vectors: The support vectors.
        labels: Their labels.
        coefficients: Their signed multipliers, as (vectors, classes). One against the rest,
            column c belongs to class c's binary SVM. One against one, it belongs to the binary
            SVM of the vector's class against class c.
        bias: (classes,) for one against the rest, and (classes, classes) for one against one.
    """

    problem: SvmProblem
    support: Integers
    vectors: Floats
    labels: Integers
    coefficients: Floats
    bias: Floats

    def compute_margins(self, rows: Floats) -> Floats:
        """Return each class's least margin over its opponents at `rows`, as (rows, classes)."""
        if self.problem.one_against_rest:
            return self._evaluators[0].compute_scores(rows)
        batches = np.array_split(rows, 1 + len(rows) * self.bias.size // _SCORE_BATCH_SIZE)
        return np.concatenate([self._compute_pairwise_margins(batch) for batch in batches])

    def predict(self, rows: Floats) -> Integers:
        """Return the label with the greatest margin for each of `rows`."""
        return np.asarray(self.compute_margins(rows).argmax(axis=1))

    def compute_violations(self, data: LabelledRows) -> Floats:
        """Return how far each row of `data` falls short of the margin, in its worst binary SVM."""
        margins = self.compute_margins(data.rows)
        is_true_class = data.labels[:, None] == np.arange(self.problem.class_count)
        if self.problem.one_against_rest:
            return np.asarray(1 - np.where(is_true_class, margins, -margins).min(axis=1))
        return np.asarray(1 - margins[is_true_class])

    @cached_property
    def _evaluators(self) -> dict[int, Evaluator]:
        """One evaluator in all, or for one against one, one for each class's support vectors."""
        build_expansion = self.problem.kernel.build_expansion
        if self.problem.one_against_rest:
            return {0: Evaluator(build_expansion(self.vectors, self.coefficients, self.bias))}
        masks = {int(label): self.labels == label for label in np.unique(self.labels)}
        no_bias = np.zeros(self.problem.class_count)
        return {
            label: Evaluator(build_expansion(self.vectors[mask], self.coefficients[mask], no_bias))
            for label, mask in masks.items()
        }

    def _compute_pairwise_margins(self, rows: Floats) -> Floats:
        class_count = self.problem.class_count
        sums = np.zeros((class_count, class_count, len(rows)), np.float32)
        for label, evaluator in self._evaluators.items():
            sums[label] = evaluator.compute_scores(rows).T
        margins = sums - sums.transpose(1, 0, 2)
        margins += self.bias[:, :, None].astype(np.float32)
        return np.asarray(margins.min(axis=1).T)


class CascadeResult(NamedTuple):
    """The `svm`, whose `support` indexes the cascade's input, and how many rows it accounts for."""

    svm: Svm
    row_count: int


def fit_svm(data: LabelledRows, problem: SvmProblem, *, start: Floats | None = None) -> Svm:
    """Solve `problem` for the scaled `data`, from any `start` coefficients of its rows.

    A class that has no rows is never predicted.
    """
    coefficients = np.zeros((len(data), problem.class_count)) if start is None else start.copy()
    fit = _fit_one_against_rest if problem.one_against_rest else _fit_one_against_one
    bias = fit(data, problem, coefficients)
    support = np.flatnonzero(coefficients.any(axis=1))
    if not len(support):  # there is a single class, which any one row represents
        support = np.zeros(1, np.intp)
    return Svm(
        problem, support, data.rows[support], data.labels[support], coefficients[support], bias
    )


def fit_cascade(
    data: LabelledRows,
    problem: SvmProblem,
    map_tasks: MapFunction,
    *,
    seed: int,
    max_rows: int = MAX_SVM_ROWS,
) -> CascadeResult:
    """Solve `problem` for the scaled `data`, with at most about `max_rows` rows in any one fit.

    `map_tasks` runs the fits, and `seed` decides the partitions and any rows that are dropped.
    """
    cascade = _Cascade(data, problem, map_tasks, max_rows)
    if len(data) <= min(max_rows, _MAX_DIRECT_ROWS):
        return CascadeResult(cascade.fit_subset(np.arange(len(data))), len(data))
    rng = np.random.default_rng(seed)
    partitions = _partition_rows(data.labels, rng)
    supports = cascade.reduce_partitions(partitions[:2])
    mean_support_count = float(np.mean([len(support) for support in supports]))
    if mean_support_count > _MAX_SUPPORT_FRACTION * len(partitions[0]):
        subset = draw_stratified_sample(data.labels, max_rows, rng)
        logger.info(
            "A partition keeps %.0f of its %d rows, so the SVM is fitted to a sample of %d",
            mean_support_count,
            len(partitions[0]),
            len(subset),
        )
        return CascadeResult(cascade.fit_subset(subset), len(subset))

    used_count, support = 2, np.concatenate(supports)
    while True:
        batch_size = max(0, int((max_rows - len(support)) / mean_support_count))
        batch = partitions[used_count : used_count + batch_size]
        merged = np.unique(np.concatenate([support, *cascade.reduce_partitions(batch)]))
        svm = cascade.fit_subset(merged)
        used_count, support = used_count + len(batch), svm.support
        logger.debug("Merged %d partitions into %d support vectors", used_count, len(support))
        if used_count == len(partitions) or not batch or len(support) > max_rows / 2:
            break
    covered = np.unique(np.concatenate(partitions[:used_count]))
    return CascadeResult(cascade.feed_back_violators(svm, covered), len(covered))


def describe_row_limit(used_count: int, total_count: int) -> list[str]:
    """Return a note if the cascade's `used_count` of rows is less than `total_count`."""
    if used_count >= total_count:
        return []
    return [
        "So many rows are support vectors, as with noisy labels, that the SVM was bounded: "
        f"it learned from a random {used_count:,} of the {total_count:,} samples."
    ]


@dataclass(frozen=True)
class _Cascade:
    """The steps of a cascade. Every index, an SVM's `support` included, refers to `data`.

    A task gets only the rows that it needs, since `data` can be far larger than any fit.
    """

    data: LabelledRows
    problem: SvmProblem
    map_tasks: MapFunction
    max_rows: int

    def fit_subset(self, subset: Integers, *, start: Floats | None = None) -> Svm:
        """Fit the rows of `subset` in one task."""
        fit = partial(fit_svm, self.data.select_rows(subset), start=start)
        svms: Iterable[Svm] = self.map_tasks(fit, [self.problem])
        (svm,) = svms
        return replace(svm, support=subset[svm.support])

    def reduce_partitions(self, partitions: list[Integers]) -> list[Integers]:
        """Return the support of each partition's SVM, with one task for each."""
        fit = partial(fit_svm, problem=self.problem)
        svms = self.map_tasks(fit, map(self.data.select_rows, partitions))
        return [partition[svm.support] for partition, svm in zip(partitions, svms, strict=True)]

    def feed_back_violators(self, svm: Svm, covered: Integers) -> Svm:
        """Refit `svm` with the `covered` rows that violate its margin, until there are none."""
        batches = np.array_split(covered, 1 + len(covered) // _VIOLATION_BATCH_SIZE)
        for _ in range(_MAX_FEEDBACK_ROUNDS):
            compute = partial(Svm.compute_violations, svm)
            results = self.map_tasks(compute, map(self.data.select_rows, batches))
            violations = np.concatenate(list(results))
            violations[np.searchsorted(covered, svm.support)] = -np.inf
            if violations.max() < _VIOLATION_TOLERANCE:
                break
            worst = np.argsort(-violations)[
                : max(self.max_rows - len(svm.support), _PARTITION_ROWS)
            ]
            added = covered[worst[violations[worst] > -_FEEDBACK_MARGIN]]
            logger.debug("Feeding back %d rows", len(added))
            start = np.vstack([svm.coefficients, np.zeros((len(added), self.problem.class_count))])
            svm = self.fit_subset(np.concatenate([svm.support, added]), start=start)
        return svm


def _partition_rows(labels: Integers, rng: np.random.Generator) -> list[Integers]:
    """Split the row indices evenly, and add rows of each rare class to every partition."""
    partition_count = -(-len(labels) // _PARTITION_ROWS)
    assignment = assign_folds(labels, np.arange(len(labels)), partition_count, rng)
    boundaries = np.cumsum(np.bincount(assignment))[:-1]
    partitions = np.split(np.argsort(assignment, kind="stable"), boundaries)
    rare_labels = np.flatnonzero(np.bincount(labels) < MIN_CLASS_ROWS * partition_count)
    rare_rows = [
        rng.permutation(np.flatnonzero(labels == label))[:MIN_CLASS_ROWS] for label in rare_labels
    ]
    return [np.unique(np.concatenate([partition, *rare_rows])) for partition in partitions]


def _fit_one_against_rest(data: LabelledRows, problem: SvmProblem, coefficients: Floats) -> Floats:
    """Optimise `coefficients` in place, and return the bias."""
    bias = np.full(problem.class_count, _ABSENT_CLASS_MARGIN)
    for label in [1] if problem.class_count == 2 else np.unique(data.labels):
        start = coefficients[:, label]
        coefficients[:, label], bias[label] = _fit_binary_svm(data, label, problem, start)
    if problem.class_count == 2:
        coefficients[:, 0], bias[0] = -coefficients[:, 1], -bias[1]
    return bias


def _fit_one_against_one(data: LabelledRows, problem: SvmProblem, coefficients: Floats) -> Floats:
    """Optimise `coefficients` in place, and return the bias."""
    members = {label: np.flatnonzero(data.labels == label) for label in np.unique(data.labels)}
    bias = np.full((problem.class_count, problem.class_count), _ABSENT_CLASS_MARGIN)
    bias[list(members)] = -_ABSENT_CLASS_MARGIN
    np.fill_diagonal(bias, np.inf)
    for positive, negative in combinations(members, 2):
        positive_rows, negative_rows = members[positive], members[negative]
        pair = data.select_rows(np.concatenate([positive_rows, negative_rows]))
        start = np.concatenate(
            [coefficients[positive_rows, negative], -coefficients[negative_rows, positive]]
        )
        solution = _fit_binary_svm(pair, positive, problem, start)
        coefficients[positive_rows, negative] = solution.coefficients[: len(positive_rows)]
        coefficients[negative_rows, positive] = -solution.coefficients[len(positive_rows) :]
        bias[positive, negative], bias[negative, positive] = solution.bias, -solution.bias
    return bias


def _fit_binary_svm(
    data: LabelledRows, positive_label: int, problem: SvmProblem, start: Floats
) -> Solution:
    signs = np.where(data.labels == positive_label, 1.0, -1.0)
    bounds = problem.C * signs * data.weights
    lower, upper = np.minimum(bounds, 0), np.maximum(bounds, 0)
    return solve_dual(
        data.rows, problem.kernel, linear_term=signs, lower=lower, upper=upper, start=start
    )
