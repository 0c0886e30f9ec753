"""`SimdVector`: a few floats that a kernel holds in vector registers and operates on together.

Vectors support `+ - * /`, `min`, `max` and `sqrt`, with each other or with a scalar. The element count is
part of the type, and every sum has a fixed order, so results do not depend on how a loop was optimised.
`vector_exp` and `vector_log` are accurate to 13 digits; numba has only scalar versions.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from math import factorial, log, sqrt
from typing import Any, cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from ...stream.jit.compiled import clamp, kernel
from ...stream.jit.record import REGISTER_BYTES

SimdVector = Any
# numba's `intrinsic`: it decorates a function from argument types to a signature and a code generator.
_define_intrinsic = cast(Callable[[Any], Callable[..., Any]], intrinsic)


class _SimdVectorType(types.Type):
    """The numba type of `count` floats, padded to a power of two because LLVM would scalarise other widths."""

    def __init__(self, count: int) -> None:
        self.count, self.width = count, 1 << (count - 1).bit_length()
        self.vector = ir.VectorType(ir.DoubleType(), self.width)
        super().__init__(f"SimdVector{count}")


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    """The data model that stores a `_SimdVectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _SimdVectorType) -> None:
        super().__init__(manager, vector_type, vector_type.vector)


def _emit_shuffle(builder: Any, vector: Any, indices: Iterable[int]) -> Any:
    """Emit the elements of `vector` at `indices`. An index past its end gives 0."""
    indices = [min(index, vector.type.count) for index in indices]
    mask = ir.VectorType(cgutils.int32_t, len(indices))(indices)
    return builder.shuffle_vector(vector, vector.type(0.0), mask)


def _emit_vector(builder: Any, scalars: list[Any]) -> Any:
    vector = ir.VectorType(ir.DoubleType(), len(scalars))(ir.Undefined)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, cgutils.int32_t(index))
    return vector


# The most elements that `load_vector` loads. A longer row is processed in chunks, and must be a multiple of this.
CHUNK_WIDTH = 32
_FLOATS_PER_REGISTER = REGISTER_BYTES // 8


def _get_varargs_type(arg_types: tuple[Any, ...]) -> Any:
    """Return the numba type of a `*args` parameter."""
    return types.StarArgTuple.from_types(arg_types)


def get_padded_length(size: int) -> int:
    """Return `size` rounded up to whole registers, or to whole chunks if it exceeds `CHUNK_WIDTH`."""
    return size + -size % (_FLOATS_PER_REGISTER if size <= CHUNK_WIDTH else CHUNK_WIDTH)


def _get_chunk_type(field: Any) -> _SimdVectorType:
    return _SimdVectorType(min(field.shape[-1], CHUNK_WIDTH))


def _emit_chunk_address(context: Any, builder: Any, field: Any, array: Any, index: Any) -> Any:
    """Emit a pointer to the chunk of `array` at `index`. The shape comes from the type `field`, so it is constant."""
    chunk_type, intp = _get_chunk_type(field), cgutils.intp_t
    indices = [*cgutils.unpack_tuple(builder, index), intp(0), intp(0)][: field.ndim]
    limits, offset = [*field.shape[:-1], field.shape[-1] - chunk_type.count + 1], intp(0)
    for axis_index, size, limit in zip(indices, field.shape, limits, strict=True):
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, axis_index, intp(limit))
        offset = builder.add(builder.mul(offset, intp(size)), axis_index)
    pointer = builder.gep(context.make_array(field)(context, builder, array).data, [offset], inbounds=True)
    return builder.bitcast(pointer, ir.VectorType(context.get_data_type(field.dtype), chunk_type.count).as_pointer())


@_define_intrinsic
def load_vector(_: Any, field: Any, *index: Any) -> Any:
    """Load a record's float array `field`, or its chunk that starts at `index`."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        stored = builder.load(_emit_chunk_address(context, builder, field, *values), align=1)
        return builder.fpext(_emit_shuffle(builder, stored, range(chunk_type.width)), chunk_type.vector)

    chunk_type = _get_chunk_type(field)
    return chunk_type(field, _get_varargs_type(index)), lower


@_define_intrinsic
def store_vector(_: Any, vector_type: Any, field: Any, *index: Any) -> Any:
    """Store a vector in a record's float array `field`, or in its chunk that starts at `index`."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _emit_chunk_address(context, builder, field, *values[1:])
        rounded = builder.fptrunc(values[0], ir.VectorType(address.type.pointee.element, vector_type.width))
        builder.store(_emit_shuffle(builder, rounded, range(vector_type.count)), address, align=1)

    is_match = vector_type == _get_chunk_type(field)
    return (types.none(vector_type, field, _get_varargs_type(index)), lower) if is_match else None


@_define_intrinsic
def pack_vector(_: Any, *arg_types: Any) -> Any:
    """Return the scalar arguments as a vector."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        typed_values = zip(cgutils.unpack_tuple(builder, values[0]), arg_types, strict=True)
        scalars = [context.cast(builder, value, arg_type, types.float64) for value, arg_type in typed_values]
        return _emit_shuffle(builder, _emit_vector(builder, scalars), range(vector_type.width))

    vector_type = _SimdVectorType(len(arg_types))
    return vector_type(_get_varargs_type(arg_types)), lower


@_define_intrinsic
def unpack_vector(_: Any, vector_type: Any) -> Any:
    """Return the elements of a vector as a tuple."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalars = [builder.extract_element(values[0], cgutils.int32_t(index)) for index in range(vector_type.count)]
        return context.make_tuple(builder, signature.return_type, scalars)

    return types.UniTuple(types.float64, vector_type.count)(vector_type), lower


@_define_intrinsic
def insert_element(_: Any, vector_type: Any, index_type: Any, scalar_type: Any) -> Any:
    """Return the vector with the element at an index replaced. A vector load after scalar stores would be slow."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, values[1], cgutils.intp_t(vector_type.count))
        return builder.insert_element(values[0], values[2], values[1])

    return vector_type(vector_type, types.intp, types.float64), lower


_register_typing: Any = infer_global
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023
# A small integer that is added to this occupies the low bits of the mantissa.
_INTEGER_OFFSET = 2.0**_FRACTION_BITS


def _register_elementwise(function: Any, emit: Callable[..., Any], operand_count: int) -> None:
    """Register `emit` as numba's implementation of `function` for vectors. Scalar operands are broadcast."""

    @_register_typing(function)
    class _Typing(AbstractTemplate):
        def generic(self, arg_types: Any, _: Any) -> Any:
            vector_types = [
                arg_type for arg_type in set(arg_types) if not isinstance(arg_type, types.Float | types.Integer)
            ]
            is_match = (
                len(arg_types) == operand_count
                and len(vector_types) == 1
                and isinstance(vector_types[0], _SimdVectorType)
            )
            return vector_types[0](*arg_types) if is_match else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def broadcast(value: Any, arg_type: Any) -> Any:
            if arg_type == signature.return_type:
                return value
            scalar = _emit_vector(builder, [context.cast(builder, value, arg_type, types.float64)])
            return _emit_shuffle(builder, scalar, [0] * signature.return_type.width)

        return emit(builder, *map(broadcast, values, signature.args, strict=True))

    for vector_position in range(operand_count):
        arg_types = (
            [types.Number] * vector_position + [_SimdVectorType] + [types.Any] * (operand_count - vector_position - 1)
        )
        lower_builtin(function, *arg_types)(lower)


def _emit_select(comparison: str, builder: Any, first: Any, second: Any) -> Any:
    """Emit `second` where `second comparison first` holds, otherwise `first`. A NaN in `first` propagates."""
    return builder.select(builder.fcmp_ordered(comparison, second, first), second, first)


def _emit_intrinsic_call(name: str, builder: Any, *vectors: Any) -> Any:
    float_type = vectors[0].type
    signature = ir.FunctionType(float_type, [float_type] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{float_type.count}f64")
    return builder.call(function, vectors)


def _emit_power_of_two(builder: Any, exponents: Any) -> Any:
    float_type, integer_type = exponents.type, ir.VectorType(ir.IntType(64), exponents.type.count)
    exponent_bits = builder.bitcast(builder.fadd(exponents, float_type(_INTEGER_OFFSET + _EXPONENT_BIAS)), integer_type)
    return builder.bitcast(builder.shl(exponent_bits, integer_type(_FRACTION_BITS)), float_type)


def _emit_exponent(builder: Any, vector: Any) -> Any:
    float_type, integer_type = vector.type, ir.VectorType(ir.IntType(64), vector.type.count)
    exponent_bits = builder.lshr(builder.bitcast(vector, integer_type), integer_type(_FRACTION_BITS))
    offset_exponent = builder.bitcast(
        builder.or_(exponent_bits, builder.bitcast(float_type(_INTEGER_OFFSET), integer_type)), float_type
    )
    return builder.fsub(offset_exponent, float_type(_INTEGER_OFFSET + _EXPONENT_BIAS))


def multiply_add(first: SimdVector, second: SimdVector, addend: SimdVector) -> SimdVector:
    """Return `first * second + addend`, fused if the CPU supports it."""


def _compute_power_of_two(exponents: SimdVector) -> SimdVector:
    """Return 2**`exponents`, for integers from -1022 to 1023."""


def _extract_exponent(vector: SimdVector) -> SimdVector:
    """Return floor(log2(`vector`)), for positive elements."""


for _function, _emit, _operand_count in (
    (operator.add, ir.IRBuilder.fadd, 2),
    (operator.sub, ir.IRBuilder.fsub, 2),
    (operator.mul, ir.IRBuilder.fmul, 2),
    (operator.truediv, ir.IRBuilder.fdiv, 2),
    (min, partial(_emit_select, "<"), 2),
    (max, partial(_emit_select, ">"), 2),
    (sqrt, partial(_emit_intrinsic_call, "sqrt"), 1),
    (multiply_add, partial(_emit_intrinsic_call, "fmuladd"), 3),
    (_compute_power_of_two, _emit_power_of_two, 1),
    (_extract_exponent, _emit_exponent, 1),
):
    _register_elementwise(_function, _emit, _operand_count)


@_define_intrinsic
def reduce_sum(_: Any, vector_type: Any) -> Any:
    """Return the sum of a vector, by repeatedly adding its upper half to its lower half."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        mask = [index if index < vector_type.count else vector_type.width for index in range(vector_type.width)]
        vector = _emit_shuffle(builder, values[0], mask)
        while half := vector.type.count // 2:
            vector = builder.fadd(*(_emit_shuffle(builder, vector, range(start, start + half)) for start in (0, half)))
        return builder.extract_element(vector, cgutils.int32_t(0))

    return types.float64(vector_type), lower


_LN_2, _LOG2_E, _SQRT_2 = log(2), 1 / log(2), sqrt(2)
_MAX_POWER = 708.0
# A float of this magnitude has no fractional bits, so adding it rounds to an integer.
_ROUNDING_OFFSET = 1.5 * 2**52
# Taylor series, highest power first: of exp(x), and of 2·artanh(x)/x in x².
_EXP_SERIES = tuple(1 / factorial(power) for power in reversed(range(12)))
_LOG_SERIES = tuple(2 / (2 * power + 1) for power in reversed(range(8)))


@kernel
def vector_exp(vector: SimdVector) -> SimdVector:
    """Return the exponential of each element, clamped to ±708 first. NaN propagates."""
    powers = clamp(vector, -_MAX_POWER, _MAX_POWER)
    exponents = multiply_add(powers, _LOG2_E, _ROUNDING_OFFSET) - _ROUNDING_OFFSET
    return _evaluate_polynomial(_EXP_SERIES, multiply_add(exponents, -_LN_2, powers)) * _compute_power_of_two(exponents)


@kernel
def vector_log(vector: SimdVector) -> SimdVector:
    """Return the natural logarithm of each element, for 1e-307 to 1e307. NaN propagates."""
    exponents = _extract_exponent(vector * _SQRT_2)
    nearest_power = _compute_power_of_two(exponents)
    ratio = (vector - nearest_power) / (vector + nearest_power)
    return multiply_add(ratio, _evaluate_polynomial(_LOG_SERIES, ratio * ratio), exponents * _LN_2)


@kernel
def _evaluate_polynomial(coefficients: tuple[float, ...], vector: SimdVector) -> SimdVector:
    """Evaluate `coefficients` by Horner's rule on four terms at a time, which shortens the dependency chain."""
    squares, value = vector * vector, vector
    for first in range(0, len(coefficients), 4):
        upper = multiply_add(vector, coefficients[first], coefficients[first + 1])
        cubic = multiply_add(upper, squares, multiply_add(vector, coefficients[first + 2], coefficients[first + 3]))
        value = multiply_add(value, squares * squares, cubic) if first else cubic
    return value
