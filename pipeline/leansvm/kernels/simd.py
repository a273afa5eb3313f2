"""A SIMD vector of float32 values as a numba type, and its operations.

numba vectorises only innermost loops, and keeps their accumulators in memory. Explicit vectors let
a kernel keep its accumulators in registers for any band count, so it is compiled once for all
shapes. They also give every pixel the same instructions, with no scalar remainder loop, so a
pixel's result never depends on its index in a chunk. LLVM lowers them to the CPU's own vectors.

Vectors support `+`, `-`, `*` and `/`. An elementwise operation broadcasts any scalar operand. These
functions can be called only from compiled code, which omits an intrinsic's `typing_context`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from leansvm.kernels.jit import inlined

_CPU_FEATURES = config.CPU_FEATURES  # those that numba compiles for, and keys its cache by
if _CPU_FEATURES is None:
    _CPU_FEATURES = binding.get_host_cpu_features().flatten()

VECTOR_WIDTH = 32 if "+avx512f" in _CPU_FEATURES else 16
"""The elements in a vector: two registers, whose independent sums hide each other's latency."""

LOG2_E = 1.4426950408889634

_ROUNDING_BIAS = 1.5 * 2**23  # added to a float32, it leaves the nearest integer in the low bits

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_INT_VECTOR = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector."""


_VECTOR = _VectorType("Vector")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_VECTOR)
)


@_intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Read a vector from the C-contiguous float32 `array`, `offset` elements from its start."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        return builder.load(address, align=4, typ=_FLOAT_VECTOR)

    if not _is_contiguous_float32(array):
        return None
    return _VECTOR(array, types.intp), generate_code


@_intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to the C-contiguous float32 `array`, `offset` elements from its start."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments)
        builder.store(arguments[2], address, align=4)

    if not _is_contiguous_float32(array):
        return None
    return types.void(array, types.intp, _VECTOR), generate_code


@_intrinsic
def broadcast_scalar(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every element."""
    return _define_elementwise(lambda builder, vector: vector, scalar)


@_intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a` × `b` + `c`, fused if the CPU supports it."""
    return _define_elementwise(_create_call_emitter("fmuladd"), a, b, c)


@_intrinsic
def absolute(typing_context: Any, vector: Any) -> Any:
    """Return the absolute value of each element of `vector`."""
    return _define_elementwise(_create_call_emitter("fabs"), vector)


@_intrinsic
def multiply_sign(typing_context: Any, value: Any, sign: Any) -> Any:
    """Return `value`, negated where `sign` is negative."""

    def emit(builder: Any, value: Any, sign: Any) -> Any:
        sign_mask = _INT_VECTOR([-(2**31)] * VECTOR_WIDTH)
        sign_bit = builder.and_(builder.bitcast(sign, _INT_VECTOR), sign_mask)
        bits = builder.xor(builder.bitcast(value, _INT_VECTOR), sign_bit)
        return builder.bitcast(bits, _FLOAT_VECTOR)

    return _define_elementwise(emit, value, sign)


@_intrinsic
def select_greater(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` where `a` > `b`, and `if_false` elsewhere, including where either is NaN."""

    def emit(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)

    return _define_elementwise(emit, a, b, if_true, if_false)


@inlined
def maximum(a: Any, b: Any) -> Any:
    """Return the elementwise maximum of `a` and `b`, or `b` where either is NaN."""
    return select_greater(a, b, a, b)


@inlined
def minimum(a: Any, b: Any) -> Any:
    """Return the elementwise minimum of `a` and `b`, or `b` where either is NaN."""
    return select_greater(b, a, a, b)


@_intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the largest element of `vector`, which must hold no NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [_FLOAT_VECTOR])
        function = _declare_llvm_function(builder, "vector.reduce.fmax", function_type)
        return builder.call(function, arguments, fastmath=("nnan",))

    return types.float32(_VECTOR), generate_code


@_intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the elements of `vector`, added in an unspecified order."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _FLOAT_VECTOR])
        function = _declare_llvm_function(builder, "vector.reduce.fadd", function_type)
        return builder.call(function, [ir.FloatType()(0), *arguments], fastmath=("reassoc",))

    return types.float32(_VECTOR), generate_code


@inlined
def arcsinh(value: Any) -> Any:
    """Return `ln(x + √(x² + 1))` for x in `value`, within 3e-7 × max(1, |result|).

    The logarithm's argument is split into a power of two and a mantissa m between 1/√2 and √2,
    whose logarithm is the series of `2 artanh((m − 1) / (m + 1))`.
    """
    magnitude = minimum(absolute(value), 1e18)  # its square must fit float32
    argument = magnitude + _sqrt(fma(magnitude, magnitude, 1.0))
    exponent = _extract_exponent(argument * 1.4142135)
    mantissa = _add_exponent(argument, _ROUNDING_BIAS - exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(square, fma(square, fma(square, 2 / 7, 2 / 5), 2 / 3), 2.0)
    return multiply_sign(fma(ratio, series, exponent * (1 / LOG2_E)), value)


@inlined
def exp2_negative(distance: Any) -> Any:
    """Return 2^(−`distance`) for `distance` ≥ 0, with a relative error of at most 2e-7.

    The nearest integer becomes the exponent, and a polynomial covers the remaining fraction.
    Results are clamped at 2⁻⁶⁴, far above the subnormal numbers, which are slow.
    """
    clamped = minimum(distance, 64.0)
    rounded = _ROUNDING_BIAS - clamped
    fraction = (_ROUNDING_BIAS - rounded) - clamped
    value = fma(fraction, 1.3264727e-3, 9.6715129e-3)
    value = fma(fraction, value, 5.5507337e-2)
    value = fma(fraction, value, 2.4022242e-1)
    value = fma(fraction, value, 6.9314698e-1)
    return _add_exponent(fma(fraction, value, 1.0), rounded)


@_intrinsic
def _sqrt(typing_context: Any, vector: Any) -> Any:
    return _define_elementwise(_create_call_emitter("sqrt"), vector)


@_intrinsic
def _add_exponent(typing_context: Any, value: Any, exponent: Any) -> Any:
    """Return `value` × 2ⁿ, where n is the integer in the low bits of `exponent`."""

    def emit(builder: Any, value: Any, exponent: Any) -> Any:
        shift = _INT_VECTOR([23] * VECTOR_WIDTH)
        exponent_bits = builder.shl(builder.bitcast(exponent, _INT_VECTOR), shift)
        bits = builder.add(builder.bitcast(value, _INT_VECTOR), exponent_bits)
        return builder.bitcast(bits, _FLOAT_VECTOR)

    return _define_elementwise(emit, value, exponent)


@_intrinsic
def _extract_exponent(typing_context: Any, value: Any) -> Any:
    """Return the base-two logarithm of the positive `value`, rounded down."""

    def emit(builder: Any, value: Any) -> Any:
        biased = builder.lshr(builder.bitcast(value, _INT_VECTOR), _INT_VECTOR([23] * VECTOR_WIDTH))
        return builder.sitofp(builder.sub(biased, _INT_VECTOR([127] * VECTOR_WIDTH)), _FLOAT_VECTOR)

    return _define_elementwise(emit, value)


def _define_elementwise(emit: Callable[..., Any], *operand_types: Any) -> Any:
    """Return an intrinsic's signature and code generator, which calls `emit(builder, *vectors)`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_emit_broadcast(context, builder, *operand) for operand in operands))

    return _VECTOR(*operand_types), generate_code


def _emit_broadcast(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Return `value` as a vector, broadcasting it if it is a scalar."""
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    vector = builder.insert_element(_FLOAT_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, _INT_VECTOR(None))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a pointer to the vector at the array and offset that `arguments` starts with."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _FLOAT_VECTOR.as_pointer())


def _is_contiguous_float32(array_type: Any) -> bool:
    return bool(array_type.dtype == types.float32 and array_type.layout == "C")


def _declare_llvm_function(builder: Any, name: str, function_type: Any) -> Any:
    """Return the vector overload of the LLVM intrinsic `name`."""
    full_name = f"llvm.{name}.v{VECTOR_WIDTH}f32"
    return cgutils.get_or_insert_function(builder.module, function_type, full_name)


def _create_call_emitter(name: str) -> Callable[..., Any]:
    """Return a function that emits a call to the elementwise LLVM intrinsic `name`."""

    def emit(builder: Any, *vectors: Any) -> Any:
        function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR] * len(vectors))
        return builder.call(_declare_llvm_function(builder, name, function_type), vectors)

    return emit


def _overload_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Implement the binary `python_operator` for vectors with the LLVM `instruction`."""

    @_intrinsic
    def apply_operator(typing_context: Any, a: Any, b: Any) -> Any:
        return _define_elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b), a, b)

    # numba requires the same signature as the lambda's, which cannot have annotations.
    def select_implementation(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply_operator(a, b)) if _VECTOR in (a, b) else None

    overload(python_operator)(select_implementation)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
