"""The CPU kernels for exact metrics. Each returns them as [EXACT, iterates]."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sgdstudy.compiled import compiled, inlined, inlined_in_order
from sgdstudy.problems.losses import SQUARED
from sgdstudy.steppers.cpu.links import link, scalar_spread
from sgdstudy.steppers.cpu.simd import LANES, lane_sum, load, splat, store

EXACT = ("suboptimality", "loss", "grad_norm_sq", "batch_variance", "variance", "distance_sq")
STRIP = 2 * LANES
TILE = 240  # Not a power of two, whose strides would collide in the cache.


@inlined
def sparse_outputs(data: Any, first: int, W: ndarray, z: ndarray) -> None:
    """z = X·W for the rows of X from `first` on. Both are a multiple of STRIP wide."""
    (_, indptr, indices, values), wide = data, W.shape[1]
    for i in range(len(z)):
        for j in range(0, wide, STRIP):
            z0 = z1 = splat(0.0)
            for entry in range(indptr[first + i], indptr[first + i + 1]):
                value, at = splat(values[entry]), np.int64(indices[entry]) * wide + j
                z0, z1 = z0 + value * load(W, at), z1 + value * load(W, at + LANES)
            store(z, i * wide + j, z0)
            store(z, i * wide + j + LANES, z1)


@inlined
def sparse_pullback(data: Any, first: int, r: ndarray, G: ndarray) -> None:
    """G += Xᵀ·r, likewise."""
    (_, indptr, indices, values), wide = data, G.shape[1]
    for i in range(len(r)):
        for j in range(0, wide, STRIP):
            r0, r1 = load(r, i * wide + j), load(r, i * wide + j + LANES)
            for entry in range(indptr[first + i], indptr[first + i + 1]):
                value, at = splat(values[entry]), np.int64(indices[entry]) * wide + j
                store(G, at, load(G, at) + value * r0)
                store(G, at + LANES, load(G, at + LANES) + value * r1)


@inlined_in_order
def transpose(source: ndarray, target: ndarray, rows: int, columns: int) -> None:
    for start in range(0, rows, 16):
        for j in range(np.uint64(columns)):
            for i in range(np.uint64(start), np.uint64(min(start + 16, rows))):
                target[j, i] = source[i, j]


@inlined
def summed_loss(loss: int, linear: ndarray, factor: ndarray, count: int) -> float:
    """Σ ℓ_i, with the logarithm of one product unless that overflows."""
    total, product = 0.0, 1.0
    for i in range(count):
        total, product = total + linear[i], product * factor[i]
    if loss == SQUARED or product < math.inf:
        return total if loss == SQUARED else total + math.log(product)
    for i in range(count):
        total += math.log(factor[i])
    return total


@compiled
def full_pass(model: Any, iterates: ndarray, directions: ndarray, f_star: float) -> ndarray:
    """One pass over the data, a tile of rows at a time. With no `directions`, only F is found."""
    loss, data, table, star, l2 = model
    X, sparse = data[0], len(data[1]) > 0
    (count, size), n, classes = iterates.shape, len(table), table.shape[1] - 3
    wide, d = count * classes, size // classes
    W, G = iterates.reshape(wide, d), np.zeros((wide, d))
    padded = -(-wide // STRIP) * STRIP if sparse else 0  # Sparse products run across the iterates.
    W_T, G_T, strips = np.zeros((d, padded)), np.zeros((d, padded)), np.zeros((TILE, padded))
    if sparse:
        transpose(W, W_T, wide, d)
    product, buffer = np.empty((0 if sparse else wide, d)), np.empty(wide * TILE)
    y, row_sq, linear, factor = np.empty(TILE), np.empty(TILE), np.empty(TILE), np.ones(TILE)
    value, second = np.zeros(count), np.zeros(count)

    for first in range(0, n, TILE):
        rows = min(TILE, n - first)
        z, z_T = buffer[: wide * rows].reshape(wide, rows), strips[:rows]
        for i in range(rows):
            y[i], row_sq[i] = table[first + i, 0], table[first + i, 1]
        if sparse:
            sparse_outputs(data, first, W_T, z_T)
            transpose(z_T, z, rows, wide)
        else:
            np.dot(W, X[first : first + rows].T, z)
        by_iterate = z.reshape(count, classes, rows)
        for m in range(count):
            link(loss, by_iterate[m], y, rows, linear, factor)
            value[m] += summed_loss(loss, linear, factor, rows)
            total = 0.0
            for k in range(classes):
                for i in range(rows):
                    total += by_iterate[m, k, i] ** 2 * row_sq[i]
            second[m] += total
        if len(directions) and sparse:
            transpose(z, z_T, wide, rows)
            sparse_pullback(data, first, z_T, G_T)
        elif len(directions):
            np.dot(z, X[first : first + rows], product)
            for j in range(wide):
                for c in range(d):
                    G[j, c] += product[j, c]
    if sparse:
        transpose(G_T, G, d, wide)

    sums, out = G.reshape(count, size), np.empty((len(EXACT), count))
    used = directions if len(directions) else iterates
    for m in range(count):
        w_sq = distance_sq = data_sq = gradient_sq = error_sq = 0.0
        for c in range(size):
            w, mean = iterates[m, c], sums[m, c] * (1 / n)
            w_sq += w * w
            distance_sq += (w - star[c]) ** 2
            data_sq += mean * mean
            gradient_sq += (mean + l2 * w) ** 2
            error_sq += (mean + l2 * w - used[m, c]) ** 2
        out[1, m] = value[m] / n + l2 / 2 * w_sq
        out[0, m], out[2, m], out[5, m] = out[1, m] - f_star, gradient_sq, distance_sq
        out[4, m], out[3, m] = scalar_spread(second[m] / n, data_sq), error_sq
    return out


@compiled
def closed_form(form: Any, iterates: ndarray, directions: ndarray, f_star: float) -> ndarray:
    """Ridge by the formulas of `Quadratic`, in its basis. `triangle` is from `packed_triangle`."""
    star, h, triangle, cross, variance_at_optimum = form
    count, d = iterates.shape
    out, deltas = np.empty((len(EXACT), count)), np.zeros((4, d))
    for first in range(0, count, 4):  # Four iterates share each load of the matrix.
        for m in range(first, min(first + 4, count)):
            gap = gradient_sq = distance_sq = error_sq = splat(0.0)
            for c in range(0, d, LANES):
                delta = load(iterates, m * d + c) - load(star, c)
                slope = load(h, c) * delta
                error = slope - load(directions, m * d + c)
                gap, gradient_sq = gap + slope * delta, gradient_sq + slope * slope
                distance_sq, error_sq = distance_sq + delta * delta, error_sq + error * error
                store(deltas, (m - first) * d + c, delta)
            out[0, m], out[2, m], out[5, m] = lane_sum(gap) / 2, lane_sum(gradient_sq), lane_sum(distance_sq)
            out[1, m], out[3, m] = f_star + out[0, m], lane_sum(error_sq)

        v0 = v1 = v2 = v3 = splat(0.0)
        at = 0
        for c in range(0, d, LANES):
            p0 = p1 = p2 = p3 = splat(2.0) * load(cross, c)
            for k in range(c + LANES):
                row, at = load(triangle, at), at + LANES
                p0, p1 = p0 + splat(deltas[0, k]) * row, p1 + splat(deltas[1, k]) * row
                p2, p3 = p2 + splat(deltas[2, k]) * row, p3 + splat(deltas[3, k]) * row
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
