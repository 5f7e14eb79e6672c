"""Functions of vectors. Positions count from the start of a C-contiguous array, whatever its shape."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload_method

from sgdstudy.steppers.cpu.vector import INT, LANES, Emitter, Vector, common, emits, intrinsic


@intrinsic
def load(_: Any, array: Any, position: Any) -> Any:
    return emits(Vector(array.dtype)(array, types.int64), lambda e, _, at: e.load(e.pointer(0, at), e.result))


@intrinsic
def store(_: Any, array: Any, position: Any, value: Any) -> Any:
    """A scalar fills a whole vector."""
    kind = Vector(array.dtype, getattr(value, "lanes", 0))
    return emits(
        types.void(array, types.int64, value), lambda e, _, at, __: e.store(e.pointer(0, at), e.argument(2, kind))
    )


@intrinsic
def gather(_: Any, array: Any, positions: Any, first: Any, stride: Any, offset: Any) -> Any:
    """array[positions[first + lane] · stride + offset], as float64."""

    def code(e: Emitter, _: Any, __: Any, first: Any, stride: Any, offset: Any) -> Any:
        b, vector = e.builder, e.context.get_value_type(e.result)(ir.Undefined)
        for lane in range(LANES):
            position = b.load(e.pointer(1, b.add(first, first.type(lane))))
            value = b.load(e.pointer(0, b.add(b.mul(position, stride), offset)))
            vector = b.insert_element(vector, e.context.cast(b, value, array.dtype, types.float64), INT(lane))
        return vector

    return emits(Vector(types.float64)(array, positions, types.int64, types.int64, types.int64), code)


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start loading the cache line at `position`, which need not be valid."""

    def code(e: Emitter, _: Any, at: Any) -> None:
        pointer = e.builder.bitcast(e.pointer(0, at), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(e.builder.module, kind, "llvm.prefetch.p0")
        e.builder.call(function, [pointer, INT(0), INT(3), INT(1)])

    return emits(types.void(array, types.int64), code)


@intrinsic
def rolled(_: Any) -> Any:
    """Keep the loop around this call from being unrolled, which only slows a short one."""
    return emits(types.void(), lambda e: e.keep_rolled())


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """For an array or a vector."""
    return emits(Vector(like.dtype)(like), lambda e, _: e.context.get_value_type(e.result)(None))


@intrinsic
def lanes(_: Any, like: Any) -> Any:
    return emits(types.int64(like), lambda e, _: ir.IntType(64)(Vector(like.dtype).lanes))


@intrinsic
def lane(_: Any, vector: Any, number: Any) -> Any:
    return emits(vector.dtype(vector, types.int64), lambda e, value, at: e.builder.extract_element(value, at))


@intrinsic
def lane_numbers(_: Any, like: Any) -> Any:
    """0, 1, 2, … in a vector's own type."""
    return emits(like(like), lambda e, value: value.type(list(range(like.lanes))))


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    def code(e: Emitter, holds: Any, *_: Any) -> Any:
        return e.builder.select(holds, e.argument(1, e.result), e.argument(2, e.result))

    return emits(common(a, b)(condition, a, b), code)


def unary(name: str) -> Any:
    return intrinsic(lambda _, vector: emits(vector(vector), lambda e, value: e.call(name, value.type, value)))


absolute, nearest, root = unary("fabs"), unary("rint"), unary("sqrt")
overload_method(Vector, "sqrt")(lambda vector: lambda vector: root(vector))  # As tensors have it.


@intrinsic
def reinterpret(_: Any, vector: Any) -> Any:
    """Floats as the integers with the same bits, or back."""
    other = "int" if isinstance(vector.dtype, types.Float) else "float"
    kind = Vector(getattr(types, f"{other}{vector.dtype.bitwidth}"))
    return emits(kind(vector), lambda e, value: e.builder.bitcast(value, e.context.get_value_type(kind)))


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def code(e: Emitter, value: Any) -> Any:
        scalar = value.type.element
        return e.call("vector.reduce.fadd", scalar, scalar(-0.0), value, fastmath=("reassoc",))

    return emits(vector.dtype(vector), code)


@intrinsic
def lane_sums(_: Any, vectors: Any) -> Any:
    """The sum of each of LANES vectors, at half the cost of taking them one by one."""

    def code(e: Emitter, values: Any) -> Any:
        parts, run = cgutils.unpack_tuple(e.builder, values), 1
        while len(parts) > 1:  # Each round adds neighbouring runs of lanes, and interleaves two vectors.
            low = [i - i % (2 * run) + i % run + LANES * (i // run % 2) for i in range(LANES)]
            halves = [
                [e.shuffle(a, b, [i + by for i in low]) for by in (0, run)]
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
            parts, run = [e.builder.fadd(*pair) for pair in halves], 2 * run
        return parts[0]

    return emits(vectors.dtype(vectors), code)


@intrinsic
def rotated(_: Any, vector: Any, by: Any) -> Any:
    """`by` is a constant."""
    if isinstance(by, types.IntegerLiteral):
        order = [(i + by.literal_value) % vector.lanes for i in range(vector.lanes)]
        return emits(vector(vector, by), lambda e, value, _: e.shuffle(value, value, order))
