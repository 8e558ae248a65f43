"""A vector of 16 floats for Numba. LLVM maps it to AVX-512, AVX2 or NEON registers.

Numba's auto-vectorizer cannot keep a block of accumulators in registers, which the graph kernel needs.
Arrays are one-dimensional: float32, or bfloat16 viewed as int16, which loads and stores convert.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_FLOAT, _INT16, _INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)


class _VectorType(types.Type):
    pass


_vector = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(_FLOAT, LANES))


def _make_int32_vector(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT32, len(values)), values)


def _broadcast_scalar(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, _make_int32_vector([0] * lanes))


def _call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **flags)


def _prepare_access(
    context: Any, builder: Any, signature: Any, arguments: Any, lanes: int
) -> tuple[Any, ...]:
    """For (array, offset, count): the stored type, its pointer, its LLVM suffix and the lanes in use."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    is_float = signature.args[0].dtype == types.float32
    stored_type = ir.VectorType(_FLOAT if is_float else _INT16, lanes)
    pointer = builder.bitcast(builder.gep(array.data, [arguments[1]]), stored_type.as_pointer())
    count = _broadcast_scalar(builder, builder.trunc(arguments[2], _INT32), lanes)
    lane_mask = builder.icmp_signed(
        "<", _make_int32_vector(lane * LANES // lanes for lane in range(lanes)), count
    )
    return stored_type, pointer, f"v{lanes}{'f32' if is_float else 'i16'}.p0", lane_mask


def _emit_load(context: Any, builder: Any, signature: Any, arguments: Any, lanes: int) -> Any:
    stored_type, pointer, suffix, lane_mask = _prepare_access(context, builder, signature, arguments, lanes)
    zeros = ir.Constant(stored_type, None)
    values = _call_intrinsic(
        builder, f"llvm.masked.load.{suffix}", stored_type, pointer, _INT32(1), lane_mask, zeros
    )
    if stored_type.element == _INT16:
        bits = builder.shl(
            builder.zext(values, ir.VectorType(_INT32, lanes)), _make_int32_vector([16] * lanes)
        )
        values = builder.bitcast(bits, ir.VectorType(_FLOAT, lanes))
    return values


def _emit_store(context: Any, builder: Any, signature: Any, arguments: Any, values: Any) -> None:
    lanes = values.type.count
    stored_type, pointer, suffix, lane_mask = _prepare_access(context, builder, signature, arguments, lanes)
    if stored_type.element == _INT16:  # Round to nearest, ties to even, as torch does.
        bits = builder.bitcast(values, ir.VectorType(_INT32, lanes))
        sixteen = _make_int32_vector([16] * lanes)
        odd = builder.and_(builder.lshr(bits, sixteen), _make_int32_vector([1] * lanes))
        bits = builder.add(bits, builder.add(odd, _make_int32_vector([0x7FFF] * lanes)))
        values = builder.trunc(builder.lshr(bits, sixteen), stored_type)
    _call_intrinsic(
        builder, f"llvm.masked.store.{suffix}", ir.VoidType(), values, pointer, _INT32(1), lane_mask
    )


@intrinsic
def load(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Up to 16 of `count` values; further lanes are zero."""
    return _vector(array, types.intp, types.intp), lambda *state: _emit_load(*state, LANES)  # type: ignore


@intrinsic
def load_pairs(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Up to 16 of `count` interleaved pairs, as the first and the second members."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = _emit_load(context, builder, signature, arguments, 2 * LANES)
        members = [
            builder.shuffle_vector(pairs, pairs, _make_int32_vector(range(i, 2 * LANES, 2))) for i in (0, 1)
        ]
        return context.make_tuple(builder, signature.return_type, members)

    return types.UniTuple(_vector, 2)(array, types.intp, types.intp), generate_code


@intrinsic
def store(typing: Any, array: Any, offset: Any, count: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_store(context, builder, signature, arguments, arguments[3])

    return types.void(array, types.intp, types.intp, _vector), generate_code


@intrinsic
def store_pairs(typing: Any, array: Any, offset: Any, count: Any, first: Any, second: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        order = _make_int32_vector(lane // 2 + lane % 2 * LANES for lane in range(2 * LANES))
        _emit_store(context, builder, signature, arguments, builder.shuffle_vector(*arguments[3:], order))

    return types.void(array, types.intp, types.intp, _vector, _vector), generate_code


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return _vector(types.float32), lambda _, builder, __, arguments: _broadcast_scalar(
        builder, arguments[0], LANES
    )


@intrinsic
def reduce_sum(typing: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call_intrinsic(builder, name, _FLOAT, _FLOAT(0), arguments[0], fastmath=("reassoc",))

    return types.float32(_vector), generate_code


@intrinsic
def count_trailing_zeros(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


def _define_select(comparison: str) -> Any:
    @intrinsic
    def select(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *arguments[:2]), *arguments[2:])

        return _vector(*[_vector] * 4), generate_code

    return select


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_operator(typing: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))

        return _vector(_vector, _vector), generate_code

    @overload(function, strict=False)
    def overload_for_vectors(left: Any, right: Any) -> Any:
        return (lambda left, right: apply_operator(left, right)) if left == right == _vector else None


where_less = _define_select("<")
where_equal = _define_select("==")
for _function in (operator.add, operator.iadd, operator.sub, operator.isub, operator.mul):
    _define_operator(_function, "f" + _function.__name__[-3:])
