"""Vectors of eight float32 values, and raw pointers, for Numba.

LLVM does not vectorise loops over interleaved RGB by itself. These functions emit its portable vector
instructions, which it lowers to whatever the processor has. Arithmetic operators work on vectors, and a plain number
stands for eight copies of itself. Nothing here checks bounds.

No fast-math flag is set. The process that compiles the kernel runs other copies of the helpers than those in the cache,
optimised once less, so any freedom in rounding would give it other bits. Fusing is written out, as `multiply_add`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 8

Pointer = Any
Vector = Any

# Numba's own annotation keeps the first parameter, which callers never pass.
intrinsic: Any = extending.intrinsic

# Python never calls helpers. Most hold no arrays of their own either, so they need no reference counts.
_HELPER_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
allocating_helper: Any = njit(**_HELPER_OPTIONS)
_UNCOUNTED: dict[str, Any] = _HELPER_OPTIONS | {"_nrt": False}
helper: Any = njit(**_UNCOUNTED)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    pass


_vector = _VectorType("visgraft.float32x8")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    vectors = []
    for value, numba_type in zip(values, signature.args, strict=True):
        if numba_type != _vector:
            scalar = context.cast(builder, value, numba_type, types.float32)
            single = builder.insert_element(ir.Constant(_FLOATS, None), scalar, _INT32(0))
            value = _shuffle(builder, single, single, [0] * LANES)
        vectors.append(value)
    return vectors


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `emit(builder, *vectors)` into code generation for arguments that are vectors or numbers."""
    return lambda context, builder, signature, values: emit(builder, *_as_vectors(context, builder, signature, values))


def _llvm_function(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *vectors: Any) -> Any:
        function_type = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v8f32"), vectors
        )

    return _lanewise(emit)


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda left, right: _vector if _vector in (left, right) else None)
    generate = _lanewise(lambda builder, left, right: getattr(builder, instruction)(left, right))
    for arguments in ((_vector, _vector), (_vector, types.Number), (types.Number, _vector)):
        lower_builtin(function, *arguments)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _pick(builder: Any, comparison: str, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


def _read(builder: Any, pointer: Any, index: Any, element: Any, count: int) -> Any:
    place = builder.gep(pointer, [index], source_etype=element)
    loaded = ir.VectorType(element, count)
    return builder.load(builder.bitcast(place, loaded.as_pointer()), align=1, typ=loaded)


def _write(builder: Any, pointer: Any, index: Any, values: Any) -> Any:
    place = builder.gep(pointer, [index], source_etype=values.type.element)
    return builder.store(values, builder.bitcast(place, values.type.as_pointer()), align=1)


def _widen(builder: Any, values: Any) -> Any:
    return values if values.type == _FLOATS else builder.uitofp(values, _FLOATS)


@intrinsic
def pointer_to(typing: Any, address: Any, element: Any) -> Any:
    """A pointer to `address`. `element` is a NumPy type, such as np.float32, or an array's `dtype`."""
    pointer = types.CPointer(element.dtype)
    return pointer(types.intp, element), lambda c, builder, _, args: builder.inttoptr(
        args[0], c.get_value_type(pointer)
    )


@intrinsic
def advance(typing: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` elements further on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]], source_etype=context.get_data_type(pointer.dtype))

    return pointer(pointer, types.intp), generate


@intrinsic
def load(typing: Any, pointer: Any, index: Any) -> Any:
    """Eight uint8 or float32 elements from `index` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widen(builder, _read(builder, args[0], args[1], context.get_data_type(pointer.dtype), LANES))

    return _vector(pointer, types.intp), generate


@intrinsic
def store(typing: Any, pointer: Any, index: Any, values: Any) -> Any:
    """Write eight float32 elements from `index` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _write(builder, args[0], args[1], args[2])

    return types.void(pointer, types.intp, _vector), generate


@intrinsic
def stream(typing: Any, pointer: Any, index: Any, values: Any) -> Any:
    """Like `store`, but past the caches, to a place that `is_aligned`. `finish_streaming` must follow."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        written = _write(builder, *args)
        written.align = 4 * LANES
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(pointer, types.intp, _vector), generate


@intrinsic
def finish_streaming(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def is_aligned(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.icmp_unsigned(
            "==", builder.and_(builder.ptrtoint(args[0], _INT32), _INT32(4 * LANES - 1)), _INT32(0)
        )

    return types.boolean(pointer), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for the cache line at `address`, which need not exist."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(types.intp), generate


@intrinsic
def load_pixels(typing: Any, pointer: Any, index: Any) -> Any:
    """The red, green and blue vectors of eight interleaved pixels from element `index` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mixed = _read(builder, args[0], args[1], context.get_data_type(pointer.dtype), 3 * LANES)
        channels = [_widen(builder, _shuffle(builder, mixed, mixed, range(c, 3 * LANES, 3))) for c in range(3)]
        return context.make_tuple(builder, signature.return_type, channels)

    return types.UniTuple(_vector, 3)(pointer, types.intp), generate


@intrinsic
def store_pixels(typing: Any, pointer: Any, index: Any, red: Any, green: Any, blue: Any) -> Any:
    """Write eight interleaved pixels from element `index` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves = [_shuffle(builder, first, second, range(2 * LANES)) for first, second in (args[2:4], args[4:] * 2)]
        order = [channel * LANES + lane for lane in range(LANES) for channel in range(3)]
        _write(builder, args[0], args[1], _shuffle(builder, halves[0], halves[1], order))

    return types.void(pointer, types.intp, _vector, _vector, _vector), generate


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Eight copies of a number."""
    return _vector(value), _lanewise(lambda builder, values: values)


@intrinsic
def lane(typing: Any, values: Any, index: Any) -> Any:
    """One of the eight values."""
    return types.float32(_vector, types.intp), lambda context, builder, _, args: builder.extract_element(*args)


@intrinsic
def reverse(typing: Any, values: Any) -> Any:
    """The lanes in the opposite order."""
    return _vector(_vector), _lanewise(lambda builder, v: _shuffle(builder, v, v, range(LANES - 1, -1, -1)))


@intrinsic(prefer_literal=True)
def rotate(typing: Any, values: Any, count: Any) -> Any:
    """The lanes from `count` on, then those before it. `count` must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[0], [(count.literal_value + at) % LANES for at in range(LANES)])

    return _vector(_vector, count), generate


@intrinsic
def neighbours(typing: Any, before: Any, values: Any, after: Any) -> Any:
    """For three vectors in a row, the sum of each middle lane's left and right neighbour."""

    def emit(builder: Any, left: Any, middle: Any, right: Any) -> Any:
        lefts = _shuffle(builder, left, middle, range(LANES - 1, 2 * LANES - 1))
        return builder.fadd(lefts, _shuffle(builder, middle, right, range(1, LANES + 1)))

    return _vector(_vector, _vector, _vector), _lanewise(emit)


@intrinsic
def minimum(typing: Any, left: Any, right: Any) -> Any:
    return _vector(left, right), _lanewise(lambda builder, a, b: _pick(builder, "<", a, b))


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    return _vector(left, right), _lanewise(lambda builder, a, b: _pick(builder, ">", a, b))


@intrinsic
def clamp(typing: Any, values: Any, low: Any, high: Any) -> Any:
    emit = _lanewise(lambda builder, v, bottom, top: _pick(builder, "<", _pick(builder, ">", v, bottom), top))
    return _vector(values, low, high), emit


@intrinsic
def where_at_least(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    emit = _lanewise(lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered(">=", a, b), yes, no))
    return _vector(left, right, then, otherwise), emit


@intrinsic
def floor(typing: Any, values: Any) -> Any:
    return _vector(_vector), _llvm_function("floor")


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, rounded once on a processor that has the instruction."""
    return _vector(left, right, addend), _llvm_function("fmuladd")


@helper
def start_of(array: Any) -> Pointer:
    """Numba frees an array after its last use, whatever points into it, so the caller must go on holding it."""
    return pointer_to(np.intp(array.ctypes.data), array.dtype)
