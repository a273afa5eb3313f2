"""The geometry of a model: kernel expansions, their evaluation, and the training region.

Every decision function here has one form, a weighted sum of kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from leansvm.arrays import Floats, Integers, Mask
from leansvm.config.options import KernelName
lazy from leansvm.kernels.predict import evaluate_expansion

_MAX_ASINH = 40.0  # the compiled kernel's asinh saturates here

# The compiled kernel takes an empty array for a table or an output that is not used.
_EMPTY_CODES = np.empty(0, np.uint8)
_EMPTY_VECTOR = np.empty(0, np.float32)
_EMPTY_MATRIX = np.empty((0, 0), np.float32)
_EMPTY_SUPPORT = np.empty((0, 0, 2), np.float32)

type _Outputs = tuple[Integers, Floats, Floats]
"""The compiled kernel's predicted codes, confidence, and probabilities or scores."""


class AsinhTransform(Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """Compresses heavy tails: x becomes `centre + spread × asinh((x − centre) / spread)`.

    That is linear near the centre, and logarithmic far from it. Both arrays are (columns,), and a
    column whose `spread` is 0 is unchanged.
    """

    centre: Floats
    spread: Floats

    def apply(self, rows: Floats) -> Floats:
        """Return a transformed float64 copy of (rows, columns) `rows`."""
        return self._map_columns(np.arcsinh, rows)

    def invert(self, rows: Floats) -> Floats:
        """Return the inverse of `apply` for (rows, columns) `rows`."""
        return self._map_columns(lambda values: np.sinh(values.clip(-_MAX_ASINH, _MAX_ASINH)), rows)

    def _map_columns(self, function: Callable[[Floats], Floats], rows: Floats) -> Floats:
        """Apply `function` to the standardized values of the columns that have a spread."""
        columns = np.flatnonzero(self.spread)
        centre, spread = self.centre[columns], self.spread[columns]
        result = np.array(rows, np.float64)
        result[:, columns] = centre + spread * function((result[:, columns] - centre) / spread)
        return result


class Expansion(Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """The function `scores(x) = exp(−gamma × distance(x, prototypes)) @ weights + bias`.

    The distance sums a term for each column: the square of `(x − prototype) × scale` for the `rbf`
    kernel, and its absolute value for the `laplacian`.

    Attributes
    ----------
    prototypes : (prototypes, columns), in the input's units.
    scale : (columns,).
    weights, bias : (prototypes, outputs) and (outputs,).
    tails : a transform that is first applied to both x and the prototypes.
    focus : for the Laplacian kernel, a (prototypes, columns) factor of each term, so that each
        prototype weights the columns differently.
    """

    prototypes: Floats
    scale: Floats
    gamma: float
    weights: Floats
    bias: Floats
    kernel: KernelName = "rbf"
    tails: AsinhTransform | None = None
    focus: Floats | None = None

    def __post_init__(self) -> None:
        if (
            (self.scale.ndim, self.bias.ndim) != (1, 1)
            or self.prototypes.shape[1:] != self.scale.shape
            or self.weights.shape != (len(self.prototypes), len(self.bias))
        ):
            raise ValueError(
                f"prototypes, scale, weights and bias have the shapes {self.prototypes.shape}, "
                f"{self.scale.shape}, {self.weights.shape} and {self.bias.shape}; expected "
                "(prototypes, columns), (columns,), (prototypes, outputs) and (outputs,)"
            )
        if self.tails and {self.tails.centre.shape, self.tails.spread.shape} != {self.scale.shape}:
            raise ValueError(
                f"tails has the shapes {self.tails.centre.shape} and {self.tails.spread.shape}; "
                f"expected {self.scale.shape}"
            )
        if self.focus is not None and (
            self.kernel != "laplacian" or self.focus.shape != self.prototypes.shape
        ):
            raise ValueError(
                f"focus has shape {self.focus.shape} with kernel {self.kernel}; expected "
                f"{self.prototypes.shape} with kernel laplacian"
            )
        if not self.gamma > 0:
            raise ValueError(f"gamma is {self.gamma}; expected a positive number")

    def to_raw_units(self, scale: Floats, offset: Floats) -> Self:
        """Return the equivalent expansion of raw values, where x = raw × `scale` + `offset`."""
        tails = self.tails
        if tails:
            tails = AsinhTransform((tails.centre - offset) / scale, tails.spread / scale)
        prototypes = (self.prototypes - offset) / scale
        return replace(self, prototypes=prototypes, scale=self.scale * scale, tails=tails)

    def get_focus(self) -> Floats:
        """Return `focus`, or ones if there is none."""
        return np.ones(self.prototypes.shape, np.float32) if self.focus is None else self.focus

    def mix_outputs(self, matrix: Floats) -> Self:
        """Return the expansion whose scores are `scores @ matrix`."""
        return replace(self, weights=self.weights @ matrix, bias=self.bias @ matrix)

    def to_class_outputs(self) -> Self:
        """Return the decision with one output for each class: a binary score s becomes (0, s)."""
        return self.mix_outputs(np.array([[0.0, 1.0]])) if len(self.bias) == 1 else self

    def compute_scores(self, rows: NDArray[Any]) -> Floats:
        """Return (rows, outputs) for (rows, columns) `rows`. For many calls, use an `Evaluator`."""
        return Evaluator(self).compute_scores(rows)


class TrainingSupport(NamedTuple):
    """The training support: every x with some `‖(x − centres[n]) × scales[n]‖ ≤ 1`."""

    centres: Floats
    scales: Floats


class Evaluator:
    """An `expansion`, converted to the float32 tables that the compiled kernel takes.

    Its methods take (rows, columns) in any dtype and either memory order, and are thread-safe.
    Probabilities are the softmax of the scores. Outside any support, they decay to uniform.
    """

    def __init__(self, expansion: Expansion, *, support: TrainingSupport | None = None) -> None:
        is_laplacian = expansion.kernel == "laplacian"
        base_2_gamma = expansion.gamma / np.log(2)  # the kernel computes powers of 2, not of e
        scale = expansion.scale * (base_2_gamma if is_laplacian else np.sqrt(base_2_gamma))
        # Centring on the prototypes keeps float32 accurate, however large the values are.
        centre = expansion.prototypes.mean(axis=0).astype(np.float32).astype(np.float64)
        prototypes, input_scale, tail_scale = expansion.prototypes, scale, np.empty(0)
        if tails := expansion.tails:
            prototypes, tail_scale = tails.apply(prototypes), tails.spread * scale
            is_transformed = tail_scale != 0
            centre = np.where(is_transformed, tails.centre, centre)
            input_scale = np.divide(
                1, tails.spread, out=scale.astype(np.float64), where=is_transformed
            )

        self._centre = centre
        self._column_count, self._output_count = len(scale), len(expansion.bias)
        self._prototype_count = len(prototypes)
        self._tables = (
            _to_float32(input_scale),
            _to_float32(tail_scale),
            _to_float32((prototypes - centre) * scale),
            _to_float32(expansion.get_focus() if is_laplacian else _EMPTY_MATRIX),
            _to_float32(expansion.weights.T),
            _to_float32(expansion.bias),
            _build_support_table(support, centre, input_scale) if support else _EMPTY_SUPPORT,
        )

    @property
    def operation_count(self) -> int:
        """The approximate number of multiplications for one row."""
        return self._prototype_count * (self._column_count + self._output_count)

    def compute_scores(self, rows: NDArray[Any]) -> Floats:
        """Return (rows, outputs) scores of `rows`, with NaN for a row that is not finite."""
        return self._compute_outputs(rows, as_scores=True).T

    def compute_probabilities(self, rows: NDArray[Any]) -> Floats:
        """Return (outputs, rows) probabilities of `rows`, with NaN for a row that is not finite."""
        return self._compute_outputs(rows, as_scores=False)

    def compute_codes(
        self,
        rows: NDArray[Any],
        codes: Integers,
        *,
        confidence: Floats | None = None,
        probabilities: Floats | None = None,
    ) -> Integers:
        """Return, for each of `rows`, the entry in `codes` of the output with the highest score.

        `codes` has an entry for each output, then one for a row that is not finite. The same pass
        fills any (rows,) `confidence` with that output's probability, and any (outputs, rows)
        `probabilities` with all of them.
        """
        if len(codes) != self._output_count + 1:
            raise ValueError(f"codes has {len(codes)} entries; expected {self._output_count + 1}")
        predicted = np.empty(len(rows), codes.dtype)
        outputs = (
            predicted,
            _EMPTY_VECTOR if confidence is None else confidence,
            _EMPTY_MATRIX if probabilities is None else probabilities,
        )
        code_bits = codes.astype(np.int32).view(np.float32)  # the kernel selects float32 vectors
        self._evaluate(rows, code_bits, outputs, as_scores=False)
        return predicted

    def _compute_outputs(self, rows: NDArray[Any], *, as_scores: bool) -> Floats:
        """Return (outputs, rows) scores or probabilities."""
        result = np.empty((self._output_count, len(rows)), np.float32)
        code_bits = np.zeros(self._output_count + 1, np.float32)
        self._evaluate(rows, code_bits, (_EMPTY_CODES, _EMPTY_VECTOR, result), as_scores=as_scores)
        return result

    def _evaluate(
        self, rows: NDArray[Any], code_bits: Floats, outputs: _Outputs, *, as_scores: bool
    ) -> None:
        """Call the compiled kernel on `rows`, and fill those of `outputs` that are not empty."""
        if rows.ndim != 2 or rows.shape[1] != self._column_count:
            raise ValueError(f"rows has shape {rows.shape}; expected {self._column_count} columns")
        if rows.dtype.kind not in "iuf" or rows.dtype == np.float16 or not rows.dtype.isnative:
            rows = rows.astype(np.float64)
        values = rows.T
        values.flags.writeable = False  # so that one compiled signature covers read-only input too
        centre = self._centre.astype(np.result_type(rows.dtype, np.float32))
        evaluate_expansion(values, centre, *self._tables, code_bits, *outputs, as_scores)


class Region(Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """The training region: every x with some `‖(x − centres[n]) @ axes @ shapes[n]‖ ≤ 1`.

    Attributes
    ----------
    mean, deviation : (features,) rounded statistics of the training scenes.
    axes : (features, axes), a projection that all the ellipsoids have in common.
    centres, shapes : (ellipsoids, features) and (ellipsoids, axes, axes).
    """

    mean: Floats
    deviation: Floats
    axes: Floats
    centres: Floats
    shapes: Floats

    def __post_init__(self) -> None:
        feature_shapes = {self.deviation.shape, self.centres.shape[1:], self.axes.shape[:1]}
        if (
            self.axes.ndim != 2
            or feature_shapes != {self.mean.shape}
            or self.shapes.shape != (len(self.centres), *2 * self.axes.shape[1:])
        ):
            shapes = (f"{name} {getattr(self, name).shape}" for name in self.__struct_fields__)
            raise ValueError(f"the region's arrays have inconsistent shapes: {', '.join(shapes)}")

    def is_outside(self, rows: Floats, *, radius: float = 1) -> Mask:
        """Return whether each of the finite `rows` is outside the region, scaled by `radius`."""
        projected, outside_indices = rows @ self.axes, np.arange(len(rows))
        for centre, shape in zip(self.centres @ self.axes, self.shapes, strict=True):
            whitened = (projected[outside_indices] - centre) @ shape
            squared_distances = np.einsum("ra,ra->r", whitened, whitened)
            outside_indices = outside_indices[squared_distances > radius**2]
        return np.bincount(outside_indices, minlength=len(rows)) > 0


def _to_float32(array: Floats) -> Floats:
    return np.array(array, np.float32, order="C")


def _build_support_table(support: TrainingSupport, centre: Floats, scale: Floats) -> Floats:
    """Return `support` as (slope, intercept) pairs for the kernel's `(x − centre) × scale`."""
    slopes = np.divide(support.scales, scale, out=np.zeros(support.scales.shape), where=scale != 0)
    return _to_float32(np.stack([slopes, (centre - support.centres) * scale * slopes], axis=-1))
