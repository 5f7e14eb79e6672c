"""Vectors of LANES float64 values for the CPU kernel, which LLVM maps to whatever the CPU has.

Rows are short, so the set-up and remainder code of an automatically vectorised loop would cost
more than its arithmetic. Positions count from the start of a C-contiguous array, whatever its shape.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # It drops each function's first argument, which its own type hides.
LANES = 8
DOUBLES, INT = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)


class Vector(types.Type):
    pass


vector = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, DOUBLES))


def address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


@intrinsic
def load(_: Any, array: Any, position: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(address(context, builder, signature, arguments, DOUBLES), align=8)

    return vector(array, types.int64), code


@intrinsic
def store(_: Any, array: Any, position: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], address(context, builder, signature, arguments, DOUBLES), align=8)

    return types.void(array, types.int64, vector), code


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start loading the cache line at `position`, which need not be valid."""

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = address(context, builder, signature, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT(0), INT(3), INT(1)])

    return types.void(array, types.int64), code


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(DOUBLES(ir.Undefined), arguments[0], INT(0))
        return builder.shuffle_vector(first, first, ir.VectorType(INT, LANES)([0] * LANES))

    return vector(types.float64), code


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), DOUBLES])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f64")
        return builder.call(function, [ir.DoubleType()(-0.0), arguments[0]], fastmath=("reassoc",))

    return types.float64(vector), code


def define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: vector if a == b == vector else None)
    lower_builtin(operation, Vector, Vector)(
        lambda _, builder, __, arguments: getattr(builder, instruction)(*arguments, flags=("contract",))
    )


define(operator.add, "fadd")
define(operator.iadd, "fadd")
define(operator.sub, "fsub")
define(operator.mul, "fmul")
