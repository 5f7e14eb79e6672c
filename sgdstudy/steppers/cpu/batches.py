"""The sampler on vectors, for a few replicas at once."""

from typing import Any

from numba import types
from numpy import ndarray

from sgdstudy.compiled import called
from sgdstudy.sampling import DISTINCT, draw
from sgdstudy.steppers.cpu.simd import lane_numbers, store
from sgdstudy.steppers.cpu.vector import Vector, emits, intrinsic

AT_ONCE = 32  # Several registers' worth, since each draw is one long chain.


@intrinsic
def load_keys(_: Any, keys: Any) -> Any:
    return emits(
        Vector(types.int64, AT_ONCE)(keys),
        lambda e, _: e.load(e.pointer(0, e.context.get_constant(types.int64, 0)), e.result),
    )


@called
def draw_rows(batches: Any, keys: ndarray, t: int, rows: ndarray) -> None:
    """Fill `rows` as [steps, batch, replicas], from the chunk's step t on.

    The replicas are a power of two, and `rows` is a multiple of AT_ONCE long.
    """
    start, position, b, (scheme, n, width, rounds) = batches
    shift = 0
    while 1 << shift < len(keys):
        shift += 1
    for i in range(AT_ONCE):
        rows[i] = keys[i & (len(keys) - 1)]
    key = load_keys(rows)
    for first in range(0, len(rows), AT_ONCE):
        sample = ((lane_numbers(key) + first) >> shift) + t * b
        step = sample // b
        j = sample - step * b
        if scheme == DISTINCT and b == n:  # The full batch's order does not matter.
            store(rows, first, j)
        else:
            store(rows, first, draw(key, start + step, position + step * b, j, scheme, n, width, rounds))
