"""The CPU kernels for exact metrics. They come as [EXACT, iterates]."""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from sgdstudy.compiled import compiled, inlined
from sgdstudy.steppers.cpu.functions import log
from sgdstudy.steppers.cpu.links import link, spread
from sgdstudy.steppers.cpu.product import product
from sgdstudy.steppers.cpu.simd import lane_sum, load, rolled, store, zeros
from sgdstudy.steppers.cpu.vector import BYTES, LANES

EXACT = ("suboptimality", "loss", "grad_norm_sq", "batch_variance", "variance", "distance_sq")
TILE = 48  # Rows. The product of their factors cannot overflow.


@register_jitable
def on_a_line(count: int) -> ndarray:
    """Zeros that start on a cache line."""
    memory = np.zeros(count + LANES)
    skip = -np.int64(memory.ctypes.data) % BYTES // 8
    return memory[skip : skip + count]


@inlined
def sparse_outputs(data: Any, first: int, rows: int, W: ndarray, z: ndarray, wide: int) -> None:
    """z = X·W for the rows of X from `first` on. `wide` is a whole number of pairs of vectors."""
    _, indptr, indices, values = data
    for i in range(rows):
        for j in range(0, wide, 2 * LANES):
            z0 = z1 = zeros(z)
            for entry in range(indptr[first + i], indptr[first + i + 1]):
                value, at = values[entry], np.int64(indices[entry]) * wide + j
                z0, z1 = z0 + value * load(W, at), z1 + value * load(W, at + LANES)
            store(z, i * wide + j, z0)
            store(z, i * wide + j + LANES, z1)


@inlined
def sparse_pullback(data: Any, first: int, rows: int, r: ndarray, G: ndarray, wide: int) -> None:
    """G += Xᵀ·r, likewise."""
    _, indptr, indices, values = data
    for i in range(rows):
        for j in range(0, wide, 2 * LANES):
            r0, r1 = load(r, i * wide + j), load(r, i * wide + j + LANES)
            for entry in range(indptr[first + i], indptr[first + i + 1]):
                value, at = values[entry], np.int64(indices[entry]) * wide + j
                store(G, at, load(G, at) + value * r0)
                store(G, at + LANES, load(G, at + LANES) + value * r1)


@compiled
def full_pass(model: Any, d: int, iterates: ndarray, gradients: ndarray) -> ndarray:
    """Σ ℓ_i and Σ ‖∇ℓ_i‖², and mean ∇ℓ_i into `gradients` unless that is empty. Vectors run across the iterates."""
    loss, data, table, _, _ = model
    X, sparse, n, classes = data[0].reshape(-1), len(data[1]) > 0, len(table), table.shape[1] - 3
    count, pitch = len(iterates), iterates.shape[1] // classes
    across = (count + LANES - 1) & -LANES
    wide = (classes * across + 2 * LANES - 1) & -2 * LANES if sparse else classes * across
    W, G, z, sums = on_a_line(d * wide), on_a_line(d * wide), on_a_line(TILE * wide), np.zeros((2, across))
    for c in range(d):
        for k in range(classes):
            for m in range(count):
                W[c * wide + k * across + m] = iterates[m, k * pitch + c]
    features, x_rows, wide_rows = np.arange(d), np.arange(TILE) * pitch, np.arange(max(d, TILE)) * wide

    for first in range(0, n, TILE):
        rows = min(TILE, n - first)
        if sparse:
            sparse_outputs(data, first, rows, W, z, wide)
        else:
            product(X[first * pitch :], x_rows[:rows], features, W, wide_rows, z, wide_rows, wide, np.bool_(False))
        for m in range(0, across, LANES):
            value, second, factors = zeros(z), zeros(z), zeros(z) + 1
            for i in range(rows):
                linear, factor, r_sq = link(loss, z, i * wide + m, across, classes, zeros(z) + table[first + i, 0])
                value, second, factors = value + linear, second + r_sq * table[first + i, 1], factors * factor
            store(sums, m, load(sums, m) + value + log(factors))
            store(sums, across + m, load(sums, across + m) + second)
        if len(gradients) and sparse:
            sparse_pullback(data, first, rows, z, G, wide)
        elif len(gradients):
            product(X[first * pitch :], features, x_rows[:rows], z, wide_rows, G, wide_rows, wide, np.bool_(True))

    for c in range(d):
        for k in range(classes):
            for m in range(len(gradients)):
                gradients[m, k * pitch + c] = G[c * wide + k * across + m] * (1 / n)
    return sums


@compiled
def from_sums(
    model: Any, sums: ndarray, means: ndarray, iterates: ndarray, directions: ndarray, f_star: float
) -> ndarray:
    """With no gradients, only F is right."""
    (_, _, table, star, l2), out = model, np.empty((len(EXACT), len(iterates)))
    means, directions = (means, directions) if len(means) else (iterates, iterates)
    for m in range(len(iterates)):
        w_sq = distance_sq = data_sq = gradient_sq = error_sq = 0.0
        for c in range(len(star)):
            w, mean = iterates[m, c], means[m, c]
            w_sq += w * w
            distance_sq += (w - star[c]) ** 2
            data_sq += mean * mean
            gradient_sq += (mean + l2 * w) ** 2
            error_sq += (mean + l2 * w - directions[m, c]) ** 2
        out[1, m] = sums[0, m] / len(table) + l2 / 2 * w_sq
        out[0, m], out[2, m], out[5, m] = out[1, m] - f_star, gradient_sq, distance_sq
        out[4, m], out[3, m] = spread(sums[1, m] / len(table), data_sq), error_sq
    return out


@compiled
def closed_form(form: Any, iterates: ndarray, directions: ndarray, f_star: float) -> ndarray:
    """Ridge by the formulas of `Quadratic`, in its basis. `triangle` is from `packed_triangle`."""
    star, h, triangle, cross, variance_at_optimum = form
    count, d = iterates.shape
    out, deltas = np.empty((len(EXACT), count)), np.zeros((4, d))
    for first in range(0, count, 4):  # Four iterates share each load of the matrix.
        for m in range(first, min(first + 4, count)):
            gap = gradient_sq = distance_sq = error_sq = zeros(h)
            for c in range(0, d, LANES):
                rolled()
                delta = load(iterates, m * d + c) - load(star, c)
                slope = load(h, c) * delta
                error = slope - load(directions, m * d + c)
                gap, gradient_sq = gap + slope * delta, gradient_sq + slope * slope
                distance_sq, error_sq = distance_sq + delta * delta, error_sq + error * error
                store(deltas, (m - first) * d + c, delta)
            out[0, m], out[2, m], out[5, m] = lane_sum(gap) / 2, lane_sum(gradient_sq), lane_sum(distance_sq)
            out[1, m], out[3, m] = f_star + out[0, m], lane_sum(error_sq)

        v0 = v1 = v2 = v3 = zeros(h)
        at = 0
        for c in range(0, d, LANES):
            rolled()
            p0 = p1 = p2 = p3 = 2 * load(cross, c)
            for k in range(c + LANES):
                rolled()
                row, at = load(triangle, at), at + LANES
                p0, p1 = p0 + deltas[0, k] * row, p1 + deltas[1, k] * row
                p2, p3 = p2 + deltas[2, k] * row, p3 + deltas[3, k] * row
            v0, v1 = v0 + p0 * load(deltas, c), v1 + p1 * load(deltas, d + c)
            v2, v3 = v2 + p2 * load(deltas, 2 * d + c), v3 + p3 * load(deltas, 3 * d + c)
        sums = lane_sum(v0), lane_sum(v1), lane_sum(v2), lane_sum(v3)
        for i in range(min(4, count - first)):
            variance = sums[i] + variance_at_optimum
            out[4, first + i] = 0.0 if variance < 0 else variance
    return out


def packed_triangle(matrix: ndarray) -> ndarray:
    """An upper-triangular U with δᵀUδ = δᵀ·matrix·δ, which halves the work, in strips LANES wide."""
    upper = np.triu(matrix) + np.triu(matrix, 1)
    return np.concatenate([upper[: c + LANES, c : c + LANES].ravel() for c in range(0, len(upper), LANES)])
