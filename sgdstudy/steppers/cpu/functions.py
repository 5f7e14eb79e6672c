"""exp, ln and the activations on vectors of float32 or float64. libm's do not vectorise."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from sgdstudy.compiled import inlined
from sgdstudy.steppers.cpu.simd import absolute, lanes, nearest, reinterpret, where, zeros
from sgdstudy.steppers.cpu.vector import LANES

ACTIVATIONS = ("tanh", "gelu", "silu", "sigmoid", "relu")
TANH, GELU, SILU, SIGMOID, RELU = range(5)
LOG2_E, LN_2 = 1 / math.log(2), math.log(2)


def tail_series(degree: int) -> tuple[float, ...]:
    """Φ(−x)·exp(x²/2) as a polynomial in (x − 5)/(x + 5), which maps x ≥ 0 to −1 … 1."""
    fit = Chebyshev.interpolate(lambda u: erfcx(5 * (1 + u) / (1 - u) / math.sqrt(2)) / 2, degree)
    return tuple(np.round(fit.convert(kind=Polynomial).coef, 17).tolist())


# Each series comes for float32 and for float64, from its lowest power up.
EXPM1 = tuple(tuple(1 / math.factorial(k + 1) for k in range(terms)) for terms in (6, 12))
TAIL = tail_series(11), tail_series(23)
ATANH = tuple(2 / (2 * k + 1) for k in range(10))


@inlined
def polynomial(x: Any, coefficients: Any) -> Any:
    """With an even number of them. Two chains keep the CPU busier than one."""
    square, even, odd = x * x, zeros(x) + coefficients[-2], zeros(x) + coefficients[-1]
    for k in range(len(coefficients) - 4, -1, -2):
        even, odd = even * square + coefficients[k], odd * square + coefficients[k + 1]
    return even + x * odd


@inlined
def exponential_parts(t: Any) -> Any:
    """2ᵏ and eʳ − 1, where eᵗ = 2ᵏeʳ and |r| ≤ ln 2/2. For t ≤ 0."""
    single = lanes(t) > LANES
    least, digits, bias = (-80.0, 23, 127) if single else (-700.0, 52, 1023)
    t = where(t < least, least, t)
    k = nearest(t * LOG2_E)
    r = t - k * LN_2
    power = reinterpret(reinterpret(k + float(2**digits + bias)) * 2**digits)  # The last bits become the exponent.
    return power, r * (polynomial(r, EXPM1[0]) if single else polynomial(r, EXPM1[1]))


@inlined
def exp(t: Any) -> Any:
    power, rest = exponential_parts(t)
    return power + power * rest


@inlined
def log(x: Any) -> Any:
    """For float64 x ≥ 1, as k·ln 2 + 2·atanh((m − 1)/(m + 1)), where x = 2ᵏm and m² lies in ½ … 2."""
    k = (reinterpret(x * math.sqrt(2)) >> 52) - 1023
    m = x * reinterpret((1023 - k) * 2**52)
    s = (m - 1) / (m + 1)
    return (reinterpret(k + (1075 << 52)) - 2.0**52) * LN_2 + s * polynomial(s * s, ATANH)


@inlined
def activate(kind: int, z: Any) -> Any:
    """The activation, and its slope."""
    size = absolute(z)
    if kind == TANH:
        power, rest = exponential_parts(-2 * size)
        fall = (1 - power) - power * rest  # 1 − exp(−2|z|), which does not cancel near 0.
        value = fall / (2 - fall)
        return where(z < 0, 0 - value, value), 1 - value * value
    if kind == RELU:
        return where(z < 0, 0, z), where(0 < z, zeros(z) + 1, 0)  # noqa: SIM300
    if kind == GELU:
        u, bell = 1 - 10 / (size + 5), exp(-0.5 * z * z)
        tail = bell * (polynomial(u, TAIL[0]) if lanes(z) > LANES else polynomial(u, TAIL[1]))
        below = where(z < 0, tail, 1 - tail)
        return z * below, below + z * bell * (1 / math.sqrt(2 * math.pi))
    small = exp(0 - size)
    share = 1 / (1 + small)
    sigma, slope = where(z < 0, small * share, share), small * share * share
    return (z * sigma, sigma + z * slope) if kind == SILU else (sigma, slope)
