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
def exponentiate(t: ndarray, count: int, scratch: ndarray) -> None:
    """t ← eᵗ for t ≤ 0, as 2ᵏeʳ with |r| ≤ ln 2/2, to within 1e-15. libm's exp does not vectorise.

    Two short loops keep the CPU busier than one long chain would.
    """
    for i in range(count):
        bounded = t[i] if t[i] > -700.0 else -700.0
        k = np.rint(bounded * LOG2_E)
        biased = np.float64(k + (2.0**52 + 1023)).view(np.int64)  # Its last bits are the exponent of 2ᵏ.
        t[i], scratch[i] = bounded - k * LN_2, np.int64(biased << 52).view(np.float64)
    for i in range(count):
        c, r, r2 = TAYLOR, t[i], t[i] * t[i]
        even = c[0] + r2 * (c[2] + r2 * (c[4] + r2 * (c[6] + r2 * (c[8] + r2 * (c[10] + r2 * c[12])))))
        odd = c[1] + r2 * (c[3] + r2 * (c[5] + r2 * (c[7] + r2 * (c[9] + r2 * c[11]))))
        t[i] = (even + r * odd) * scratch[i]


@inlined
def link(loss: int, z: ndarray, y: ndarray, count: int, linear: ndarray, factor: ndarray) -> None:
    """Turn outputs z[:, :count] into residuals in place, leaving ℓ_i = linear_i + ln factor_i."""
    if loss == SQUARED:
        for i in range(count):
            z[0, i] -= y[i]
            linear[i] = z[0, i] * z[0, i] / 2
    elif loss == BINARY:
        for i in range(count):
            factor[i] = -abs(z[0, i])
        exponentiate(factor, count, linear)
        for i in range(count):
            sign, e = 1 - 2 * y[i], factor[i]
            against = sign * z[0, i]
            z[0, i] = sign * (e if against < 0 else 1.0) / (1 + e)
            linear[i], factor[i] = (0.0 if against < 0 else against), 1 + e
    else:
        for i in range(count):
            factor[i] = z[0, i]
        for k in range(1, len(z)):
            for i in range(count):
                factor[i] = z[k, i] if z[k, i] > factor[i] else factor[i]
        for k in range(len(z)):
            for i in range(count):
                z[k, i] -= factor[i]
        for i in range(count):
            linear[i] = -z[np.uint32(y[i]), i]
        for k in range(len(z)):
            exponentiate(z[k], count, factor)
        for k in range(len(z)):
            for i in range(count):
                factor[i] = z[k, i] + (factor[i] if k else 0.0)
        for k in range(len(z)):
            for i in range(count):
                z[k, i] = z[k, i] / factor[i] - (1.0 if y[i] == k else 0.0)


@inlined
def scalar_spread(mean_norm_sq: float, norm_sq_of_mean: float) -> float:
    """`readings.spread`, for one float64."""
    difference = mean_norm_sq - norm_sq_of_mean
    return 0.0 if difference < ROUNDING_ULPS * 2.0**-52 * mean_norm_sq else difference
