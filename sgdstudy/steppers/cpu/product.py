"""The one matrix product of the CPU kernels, on tables of offsets:

    C[c_rows[i] + j] = Σ_k A[a_rows[i] + a_columns[k]] · B[b_rows[k] + j]

The tables let it convolve, and with A's two swapped it takes the transpose, all with no copy.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numpy import ndarray

from sgdstudy.compiled import called, inlined
from sgdstudy.steppers.cpu.simd import lane_sum, lanes, zeros
from sgdstudy.steppers.cpu.vector import Emitter, Vector, emits, intrinsic

# The block of C that the registers hold, in rows and vectors.
ROWS, VECTORS = (8, 2) if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else (6, 1)
DEPTH = 128  # Rows of B that are used up while they are in the first-level cache.


def block(height: int, width: int) -> Any:
    """The code for one block of C. If it adds, it also returns the squares of what it added."""

    def code(e: Emitter, *values: Any) -> Any:
        b, kind, (i, j, first, stop, add) = e.builder, e.result, values[7:]
        zero, fused = e.context.get_value_type(kind)(None), {"flags": ("contract",)}

        def entry(table: int, at: Any, further: int = 0) -> Any:
            return b.load(e.pointer(table, b.add(at, at.type(further))))

        def along(array: int, row: Any, vector: int) -> Any:
            return b.gep(e.pointer(array, j), [b.add(row, j.type(vector * kind.lanes))])

        rows = [e.pointer(0, entry(1, i, r)) for r in range(height)]
        sums = [[cgutils.alloca_once_value(b, zero) for _ in range(width)] for _ in rows]
        with cgutils.for_range(b, stop, start=first) as loop:
            e.keep_rolled()
            column, line = entry(2, loop.index), entry(4, loop.index)
            right = [e.load(along(3, line, v), kind) for v in range(width)]
            for row, totals in zip(rows, sums, strict=True):
                left = e.splat(b.load(b.gep(row, [column])), kind.lanes)
                for total, each in zip(totals, right, strict=True):
                    b.store(b.fadd(b.load(total), b.fmul(left, each, **fused), **fused), total)

        squares = cgutils.alloca_once_value(b, zero)
        results = [(along(5, entry(6, i, r), v), b.load(sums[r][v])) for r in range(height) for v in range(width)]
        with b.if_else(add) as (adding, writing):
            with adding:
                for target, value in results:
                    b.store(b.fadd(b.load(squares), b.fmul(value, value, **fused), **fused), squares)
                    e.store(target, b.fadd(e.load(target, kind), value))
            with writing:
                for target, value in results:
                    e.store(target, value)
        return b.load(squares)

    def typed(_: Any, A: Any, a_rows: Any, a_columns: Any, B: Any, b_rows: Any, C: Any, c_rows: Any, i: Any, j: Any,
              first: Any, stop: Any, add: Any) -> Any:  # fmt: skip
        arrays = A, a_rows, a_columns, B, b_rows, C, c_rows
        return emits(Vector(C.dtype)(*arrays, *[types.int64] * 4, types.boolean), code)

    return intrinsic(typed)


def strip(width: int) -> Any:
    tall, two, one = (block(height, width) for height in (ROWS, 2, 1))

    @inlined
    def run(arrays: Any, count: int, where: Any) -> Any:
        squares, i = zeros(arrays[0]), 0
        while i < count:
            if i + ROWS <= count:
                squares, i = squares + tall(*(arrays + (i,) + where)), i + ROWS  # noqa: RUF005
            elif i + 2 <= count:
                squares, i = squares + two(*(arrays + (i,) + where)), i + 2  # noqa: RUF005
            else:
                squares, i = squares + one(*(arrays + (i,) + where)), i + 1  # noqa: RUF005
        return squares

    return run


wide, narrow = strip(VECTORS), strip(1)


@called
def product(
    A: ndarray, a_rows: ndarray, a_columns: ndarray, B: ndarray, b_rows: ndarray, C: ndarray, c_rows: ndarray,
    width: int, add: bool,
) -> float:  # fmt: skip
    """`width` is a whole number of vectors. With `add` the product is added to C, and its squared norm returned."""
    arrays, depth = (A, a_rows, a_columns, B, b_rows, C, c_rows), len(a_columns)
    squares, part = zeros(C), depth if add or depth < 2 * DEPTH else DEPTH
    for first in range(0, depth, part):
        for j in range(0, width, VECTORS * lanes(C)):
            where = j, first, min(first + part, depth), add or first > 0
            if j + VECTORS * lanes(C) <= width:
                squares += wide(arrays, len(a_rows), where)
            else:
                squares += narrow(arrays, len(a_rows), where)
    return lane_sum(squares)
