"""Vectors for the CPU kernels, which LLVM maps to whatever the CPU has. They take Python's operators.

Rows are short, so the set-up and remainder code of an automatically vectorised loop would cost more than its
arithmetic. A scalar beside a vector takes the vector's type.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # It drops each function's first argument, which its own type hides.
BYTES = 64
LANES = BYTES // 8  # Of float64.
INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = 0) -> None:
        self.dtype, self.lanes = dtype, lanes or 8 * BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
def model(manager: Any, kind: Vector) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


class Emitter:
    """The few things that the operations below need of LLVM."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.kinds, self.values = context, builder, signature.args, values
        self.result = signature.return_type

    def pointer(self, array: int, position: Any) -> Any:
        """To an entry of the argument number `array`."""
        data = self.context.make_array(self.kinds[array])(self.context, self.builder, self.values[array]).data
        return self.builder.gep(data, [position])

    def load(self, pointer: Any, kind: Vector) -> Any:
        vector = self.context.get_value_type(kind)
        return self.builder.load(self.builder.bitcast(pointer, vector.as_pointer()), align=4)

    def store(self, pointer: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=4)

    def shuffle(self, a: Any, b: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT, len(order))(order))

    def splat(self, scalar: Any, lanes: int) -> Any:
        one = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT(0))
        return self.shuffle(one, one, [0] * lanes)

    def argument(self, number: int, wanted: Vector) -> Any:
        """A scalar is spread over the lanes, and a comparison's result counts as 0 or 1."""
        value, kind = self.values[number], self.kinds[number]
        if not isinstance(kind, Vector):
            return self.splat(self.context.cast(self.builder, value, kind, wanted.dtype), wanted.lanes)
        widen = self.builder.uitofp if isinstance(wanted.dtype, types.Float) else self.builder.zext
        return value if kind == wanted else widen(value, self.context.get_value_type(wanted))

    def keep_rolled(self) -> None:
        """LLVM does not unroll a loop with a convergent call in it. Unrolled, these loops spill their registers."""
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        self.builder.call(nothing, [], attrs=("convergent",))

    def call(self, name: str, result: Any, *values: Any, **options: Any) -> Any:
        """One of LLVM's functions, for the type of the last value."""
        last, kind = values[-1].type, ir.FunctionType(result, [value.type for value in values])
        name = f"llvm.{name}.v{last.count}{last.element.intrinsic_name}"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), values, **options)


def emits(signature: Any, code: Callable[..., Any]) -> Any:
    """What an intrinsic returns. `code` takes an `Emitter` and the arguments."""
    return signature, lambda *parts: code(Emitter(*parts), *parts[3])


def common(*kinds: Any) -> Vector:
    vectors = [kind for kind in kinds if isinstance(kind, Vector)]
    numbers = [vector for vector in vectors if vector.dtype != types.boolean]
    return numbers[0] if numbers else Vector(types.int64, vectors[0].lanes)


def define(operations: list[Any], code: Callable[..., Any], compares: bool = False) -> None:
    """`code` takes the builder, whether the lanes are floats, and the two sides."""

    def typer(a: Any, b: Any) -> Any:
        if isinstance(a, Vector) or isinstance(b, Vector):
            return Vector(types.boolean, common(a, b).lanes) if compares else common(a, b)

    def lower(*parts: Any) -> Any:
        e = Emitter(*parts)
        kind = common(*e.kinds)
        return code(e.builder, isinstance(kind.dtype, types.Float), e.argument(0, kind), e.argument(1, kind))

    for operation in operations:
        type_callable(operation)(lambda _: typer)
        for sides in list(product([Vector, types.Number], repeat=2))[:-1]:
            lower_builtin(operation, *sides)(lower)


def arithmetic(name: str) -> Callable[..., Any]:
    def code(builder: Any, floats: bool, a: Any, b: Any) -> Any:
        return getattr(builder, f"f{name}")(a, b, flags=("contract",)) if floats else getattr(builder, name)(a, b)

    return code


def comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, floats, a, b: (builder.fcmp_ordered if floats else builder.icmp_signed)(sign, a, b)


def quotient(builder: Any, _: bool, a: Any, b: Any) -> Any:
    """a // b for integers from 0 to 2⁵³. No CPU divides vectors of integers."""
    doubles = ir.VectorType(ir.DoubleType(), a.type.count)
    return builder.fptosi(builder.fdiv(builder.sitofp(a, doubles), builder.sitofp(b, doubles)), a.type)


define([operator.add, operator.iadd], arithmetic("add"))
define([operator.sub], arithmetic("sub"))
define([operator.mul, operator.imul], arithmetic("mul"))
define([operator.truediv], arithmetic("div"))
define([operator.floordiv], quotient)
define([operator.rshift], arithmetic("ashr"))
define([operator.and_], arithmetic("and_"))
define([operator.xor], arithmetic("xor"))
define([operator.eq], comparison("=="), compares=True)
define([operator.lt], comparison("<"), compares=True)
define([operator.ge], comparison(">="), compares=True)
