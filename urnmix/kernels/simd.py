"""A SIMD vector of eight float64 values, for numba kernels that process eight clusters at once.

LLVM vectorizes a loop over clusters only when K is large. Tables padded to a multiple of
``WIDTH`` columns and read with `load` keep a row's running totals in registers at any K.
LLVM splits the vector on processors with narrower registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from urnmix.kernels.jit_cache import inlined, kernel

WIDTH = 8
_DOUBLE = ir.DoubleType()
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(_DOUBLE, WIDTH)
_INT64_VECTOR = ir.VectorType(ir.IntType(64), WIDTH)
_INT32_VECTOR = ir.VectorType(_INT32, WIDTH)


class _SimdVectorType(types.Type):
    """The numba type of a vector of ``WIDTH`` float64 values."""

    def __init__(self) -> None:
        super().__init__(name="SimdVector")


_SIMD_VECTOR = _SimdVectorType()


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    """The data model that represents `_SimdVectorType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _broadcast_scalar(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Broadcast a scalar ``value`` to all lanes, or return a vector unchanged."""
    if numba_type == _SIMD_VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float64)
    vector = builder.insert_element(_VECTOR(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, _INT32_VECTOR([0] * WIDTH))


def _define_unary_intrinsic(emit: Callable[..., Any], return_type: Any = _SIMD_VECTOR) -> Any:
    def build_intrinsic(typing_context: Any, value: Any) -> Any:
        return return_type(value), lambda context, builder, _, arguments: emit(
            builder, _broadcast_scalar(context, builder, arguments[0], value)
        )

    return intrinsic(build_intrinsic)


def _define_binary_intrinsic(emit: Callable[..., Any]) -> Any:
    def build_intrinsic(typing_context: Any, left: Any, right: Any) -> Any:
        return _SIMD_VECTOR(left, right), lambda context, builder, signature, arguments: emit(
            builder,
            *(
                _broadcast_scalar(context, builder, *pair)
                for pair in zip(arguments, signature.args)
            ),
        )

    return intrinsic(build_intrinsic)


def _define_operator(operators: list[Any], instruction: str) -> None:
    apply_instruction = _define_binary_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )
    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: apply_instruction(a, b)) if _SIMD_VECTOR in (a, b) else None
        )


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub, operator.isub], "fsub")
_define_operator([operator.mul, operator.imul], "fmul")
_define_operator([operator.truediv], "fdiv")


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_reduction(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for distance in (4, 2, 1):
        order = _INT32_VECTOR([lane ^ distance for lane in range(WIDTH)])
        value = combine(builder, value, builder.shuffle_vector(value, value, order))
    return builder.extract_element(value, _INT32(0))


def _emit_exponent(builder: Any, value: Any) -> Any:
    biased = builder.lshr(builder.bitcast(value, _INT64_VECTOR), _INT64_VECTOR([52] * WIDTH))
    unbiased = builder.sub(builder.trunc(biased, _INT32_VECTOR), _INT32_VECTOR([1023] * WIDTH))
    return builder.sitofp(unbiased, _VECTOR)


def _emit_mantissa(builder: Any, value: Any) -> Any:
    fraction = builder.and_(
        builder.bitcast(value, _INT64_VECTOR), _INT64_VECTOR([(1 << 52) - 1] * WIDTH)
    )
    return builder.bitcast(builder.or_(fraction, _INT64_VECTOR([1023 << 52] * WIDTH)), _VECTOR)


def _emit_power_of_two(builder: Any, value: Any) -> Any:
    shifted = builder.shl(builder.bitcast(value, _INT64_VECTOR), _INT64_VECTOR([52] * WIDTH))
    return builder.bitcast(shifted, _VECTOR)


def _emit_one_hot(builder: Any, lane: Any) -> Any:
    is_selected = builder.fcmp_ordered("==", lane, _VECTOR([float(n) for n in range(WIDTH)]))
    return builder.select(is_selected, _VECTOR([1.0] * WIDTH), _VECTOR([0.0] * WIDTH))


fill = _define_unary_intrinsic(lambda builder, value: value)
# 1 in the lane whose index is the argument, and 0 elsewhere.
build_one_hot = _define_unary_intrinsic(_emit_one_hot)
# For positive, normal numbers, value = mantissa * 2**exponent.
extract_exponent = _define_unary_intrinsic(_emit_exponent)
extract_mantissa = _define_unary_intrinsic(_emit_mantissa)
maximum = _define_binary_intrinsic(_emit_maximum)
reduce_max = _define_unary_intrinsic(
    lambda builder, value: _emit_reduction(builder, value, _emit_maximum), types.float64
)
reduce_sum = _define_unary_intrinsic(
    lambda builder, value: _emit_reduction(builder, value, ir.IRBuilder.fadd), types.float64
)
_compute_power_of_two = _define_unary_intrinsic(_emit_power_of_two)


def _emit_vector_pointer(context: Any, builder: Any, numba_type: Any, arguments: Any) -> Any:
    array = context.make_array(numba_type)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, numba_type, array, list(arguments[1:3]))
    element = context.get_data_type(numba_type.dtype)
    return builder.bitcast(pointer, ir.VectorType(element, WIDTH).as_pointer())


@intrinsic
def load(typing_context: Any, table: Any, row: Any, column: Any) -> Any:
    """Read ``table[row, column:column + WIDTH]`` from a padded table of floats or int32."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_emit_vector_pointer(context, builder, table, arguments), align=4)
        convert = builder.sitofp if table.dtype == types.int32 else builder.fpext
        return convert(values, _VECTOR)

    return _SIMD_VECTOR(table, types.intp, types.intp), generate_code


@intrinsic
def store(typing_context: Any, table: Any, row: Any, column: Any, values: Any) -> Any:
    """Write ``table[row, column:column + WIDTH]`` in a padded table of floats."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_vector_pointer(context, builder, table, arguments)
        storage_type = ir.VectorType(context.get_data_type(table.dtype), WIDTH)
        builder.store(builder.fptrunc(arguments[3], storage_type), address, align=4)
        return context.get_dummy_value()

    return types.none(table, types.intp, types.intp, _SIMD_VECTOR), generate_code


_LOG_2 = math.log(2)
_SQRT_2 = math.sqrt(2)
_LOG_2_HIGH, _LOG_2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10
# Adding this leaves the nearest integer, plus the exponent bias, in the low mantissa bits.
_ROUNDING_CONSTANT = 1.5 * 2**52 + 1023
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / n for n in range(21, 0, -2))


@inlined
def exp(value: Any) -> Any:
    """Return exp(value) for values below 700, clipped below at -600 to avoid denormals."""
    value = maximum(-600.0, value)
    rounded = value * (1 / _LOG_2) + _ROUNDING_CONSTANT
    binary_exponent = rounded - _ROUNDING_CONSTANT
    remainder = value - binary_exponent * _LOG_2_HIGH - binary_exponent * _LOG_2_LOW
    square, sum_0, sum_1 = remainder * remainder, fill(0.0), fill(0.0)
    # Separate Horner sums of the even (sum_0) and odd (sum_1) powers shorten the dependency chain.
    for term in range(0, len(_EXP_SERIES), 2):
        sum_1, sum_0 = sum_1 * square + _EXP_SERIES[term], sum_0 * square + _EXP_SERIES[term + 1]
    return (sum_0 + sum_1 * remainder) * _compute_power_of_two(rounded)


@inlined
def log(value: Any, binary_exponent: Any) -> Any:
    """Return log(value * 2**binary_exponent) for a positive ``value``."""
    value = value * _SQRT_2
    ratio = (extract_mantissa(value) - _SQRT_2) / (extract_mantissa(value) + _SQRT_2)
    series = fill(0.0)
    for coefficient in _ATANH_SERIES:
        series = series * (ratio * ratio) + coefficient
    return series * ratio + (extract_exponent(value) + binary_exponent) * _LOG_2


@inlined
def compute_stirling_series(value: Any) -> Any:
    """Return log Γ(value) − log(2π) / 2, with an error below 1e-12 for ``value`` of at least 10."""
    inverse = 1.0 / value
    square = inverse * inverse
    series = inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680))))
    return (value - 0.5) * log(value, fill(0.0)) - value + series


@inlined
def compute_row_max(table: np.ndarray, row: int) -> float:
    """Return the maximum of one row of a padded table."""
    running_max = load(table, row, 0)
    for start in range(WIDTH, table.shape[1], WIDTH):
        running_max = maximum(running_max, load(table, row, start))
    return reduce_max(running_max)


@inlined
def apply_softmax(scores: np.ndarray, row: int) -> float:
    """Apply softmax in place to one padded row of log ``scores``, and return its log-sum-exp."""
    row_max, normalizer = apply_softmax_without_log(scores, row)
    return row_max + math.log(normalizer)


@inlined
def apply_softmax_without_log(scores: np.ndarray, row: int) -> tuple[float, float]:
    """Apply softmax in place, and return the row's maximum and Σ exp(score − maximum).

    The caller can then vectorize the logarithm over eight rows.
    """
    width, row_max, lane_sums = scores.shape[1], compute_row_max(scores, row), fill(0.0)
    for start in range(0, width, WIDTH):
        value = exp(load(scores, row, start) - row_max)
        store(scores, row, start, value)
        lane_sums += value
    normalizer = reduce_sum(lane_sums)
    for start in range(0, width, WIDTH):
        store(scores, row, start, load(scores, row, start) * (1 / normalizer))
    return row_max, normalizer


@kernel
def zeros(row_count: int, k: int) -> np.ndarray:
    """Return a zero table aligned to a cache line, with ``k`` columns padded to ``WIDTH``."""
    width = -(-k // WIDTH) * WIDTH
    buffer = np.zeros(row_count * width + WIDTH)
    offset = (WIDTH - (np.int64(buffer.ctypes.data) // 8) % WIDTH) % WIDTH
    return buffer[offset : offset + row_count * width].reshape((row_count, width))


@kernel
def pad_columns(table: np.ndarray) -> np.ndarray:
    """Return a copy of ``table`` with the padding and alignment of `zeros`."""
    result = zeros(table.shape[0], table.shape[1])
    for row in range(table.shape[0]):
        for column in range(table.shape[1]):
            result[row, column] = table[row, column]
    return result
