"""The losses of `problems.losses`, on a vector of rows or of iterates."""

from typing import Any

from numpy import ndarray

from sgdstudy.compiled import inlined
from sgdstudy.problems.losses import BINARY, SQUARED
from sgdstudy.readings import ROUNDING_ULPS
from sgdstudy.steppers.cpu.functions import exp
from sgdstudy.steppers.cpu.simd import absolute, load, rolled, store, where, zeros

LARGE_PRODUCT = 1e100  # Factors are multiplied up to this, so that few logarithms are taken.


@inlined
def link(loss: int, z: ndarray, at: int, stride: int, classes: int, y: Any) -> Any:
    """Turn the outputs z[at + k·stride] into residuals r. Returns a, f and ‖r‖², with ℓ = a + ln f."""
    first = load(z, at)
    if loss == SQUARED:
        r = first - y
        store(z, at, r)
        return 0.5 * r * r, zeros(z) + 1, r * r
    if loss == BINARY:
        sign, small = 1 - 2 * y, exp(0 - absolute(first))
        against = sign * first
        r = sign * where(against < 0, small, 1) / (1 + small)
        store(z, at, r)
        return where(against < 0, 0, against), 1 + small, r * r
    top, own, total, squares = first, first, zeros(z), zeros(z)
    for k in range(1, classes):
        rolled()
        output = load(z, at + k * stride)
        top, own = where(output < top, top, output), where(y == k, output, own)
    for k in range(classes):
        rolled()
        weight = exp(load(z, at + k * stride) - top)
        store(z, at + k * stride, weight)
        total += weight
    share = 1 / total
    for k in range(classes):
        rolled()
        r = load(z, at + k * stride) * share - (y == k)
        store(z, at + k * stride, r)
        squares += r * r
    return top - own, total, squares


@inlined
def spread(mean_norm_sq: Any, norm_sq_of_mean: Any, ulp: float = 2.0**-52) -> Any:
    """`readings.spread`, for a number or a vector."""
    difference = mean_norm_sq - norm_sq_of_mean
    return difference * (difference >= ROUNDING_ULPS * ulp * mean_norm_sq)
