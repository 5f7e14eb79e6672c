"""The losses of `problems.losses` for the CPU kernels, written so that LLVM vectorises them."""

import math

import numpy as np
from numpy import ndarray

from sgdstudy.compiled import inlined
from sgdstudy.problems.losses import BINARY, SQUARED
from sgdstudy.readings import ROUNDING_ULPS

TAYLOR = tuple(1 / math.factorial(k) for k in range(13))
LOG2_E, LN_2 = 1 / math.log(2), math.log(2)


@inlined
def exp_negative(t: float) -> float:
    """eᵗ for t ≤ 0, as 2ᵏeʳ with |r| ≤ ln 2/2, to within 1e-15. libm's exp does not vectorise."""
    t = t if t > -700.0 else -700.0
    k = np.rint(t * LOG2_E)
    r = t - k * LN_2
    c, r2 = TAYLOR, r * r
    even = c[0] + r2 * (c[2] + r2 * (c[4] + r2 * (c[6] + r2 * (c[8] + r2 * (c[10] + r2 * c[12])))))
    odd = c[1] + r2 * (c[3] + r2 * (c[5] + r2 * (c[7] + r2 * (c[9] + r2 * c[11]))))
    return (even + r * odd) * np.int64((np.int32(k) + 1023) << 52).view(np.float64)


@inlined
def link(loss: int, z: ndarray, y: ndarray, count: int, linear: ndarray, factor: ndarray) -> None:
    """Turn outputs z[:, :count] into residuals in place, leaving ℓ_i = linear_i + ln factor_i."""
    if loss == SQUARED:
        for i in range(count):
            z[0, i] -= y[i]
            linear[i], factor[i] = z[0, i] * z[0, i] / 2, 1.0
    elif loss == BINARY:
        for i in range(count):
            sign = 1 - 2 * y[i]
            against = sign * z[0, i]
            e = exp_negative(-abs(against))
            z[0, i] = sign * (e if against < 0 else 1.0) / (1 + e)
            linear[i], factor[i] = (0.0 if against < 0 else against), 1 + e
    else:
        for i in range(count):
            linear[i], factor[i] = z[0, i], 0.0
        for k in range(1, len(z)):
            for i in range(count):
                linear[i] = z[k, i] if z[k, i] > linear[i] else linear[i]
        for k in range(len(z)):
            for i in range(count):
                z[k, i] -= linear[i]
        for i in range(count):
            linear[i] = -z[np.uint32(y[i]), i]
        for k in range(len(z)):
            for i in range(count):
                z[k, i] = exp_negative(z[k, i])
                factor[i] += z[k, i]
        for k in range(len(z)):
            for i in range(count):
                z[k, i] = z[k, i] / factor[i] - (1.0 if y[i] == k else 0.0)


@inlined
def summed_loss(loss: int, linear: ndarray, factor: ndarray, first: int, count: int) -> float:
    """Σ ℓ_i with one logarithm for many rows. A factor lies between 1 and the number of classes."""
    total, run = 0.0, 512 if loss == BINARY else 48
    for i in range(count):
        total += linear[np.uint64(first + i)]
    if loss != SQUARED:
        for start in range(first, first + count, run):
            product = 1.0
            for i in range(min(run, first + count - start)):
                product *= factor[np.uint64(start + i)]
            total += math.log(product)
    return total


@inlined
def scalar_spread(mean_norm_sq: float, norm_sq_of_mean: float) -> float:
    """`readings.spread`, for one float64."""
    difference = mean_norm_sq - norm_sq_of_mean
    return 0.0 if difference < ROUNDING_ULPS * 2.0**-52 * mean_norm_sq else difference
