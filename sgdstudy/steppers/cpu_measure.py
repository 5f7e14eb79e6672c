"""The CPU kernels for exact metrics. Each returns them as [EXACT, iterates]."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sgdstudy.compiled import compiled, inlined
from sgdstudy.problems.losses import SQUARED
from sgdstudy.steppers.links import link, scalar_spread
from sgdstudy.steppers.simd import LANES, lane_sum, load, splat, store

EXACT = ("suboptimality", "loss", "grad_norm_sq", "distance_sq", "variance", "batch_variance")
TILE = 240  # Not a power of two, whose strides would collide in the cache.


@inlined
def sparse_product(data: Any, first: int, by_row: ndarray, by_column: ndarray, transposed: bool) -> None:
    """by_row += X·by_column, or by_column += Xᵀ·by_row, for the rows of X from `first` on."""
    _, indptr, indices, values = data
    for i in range(len(by_row)):
        for entry in range(indptr[first + i], indptr[first + i + 1]):
            value, column = values[entry], indices[entry]
            if transposed:
                for j in range(by_row.shape[1]):
                    by_column[column, j] += value * by_row[i, j]
            else:
                for j in range(by_row.shape[1]):
                    by_row[i, j] += value * by_column[column, j]


@inlined
def transpose(source: ndarray, target: ndarray) -> None:
    for start in range(0, len(source), 32):
        for j in range(source.shape[1]):
            for i in range(np.uint64(start), np.uint64(min(start + 32, len(source)))):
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
    W_T, G_T = np.empty((d if sparse else 0, wide)), np.zeros((d if sparse else 0, wide))
    if sparse:
        transpose(W, W_T)
    product, buffers = np.empty((0 if sparse else wide, d)), np.empty((2, wide * TILE))
    y, row_sq, linear, factor = np.empty(TILE), np.empty(TILE), np.empty(TILE), np.ones(TILE)
    value, second = np.zeros(count), np.zeros(count)

    for first in range(0, n, TILE):
        rows = min(TILE, n - first)
        z, z_T = buffers[0, : wide * rows].reshape(wide, rows), buffers[1, : wide * rows].reshape(rows, wide)
        for i in range(rows):
            y[i], row_sq[i] = table[first + i, 0], table[first + i, 1]
        if sparse:
            z_T.fill(0.0)
            sparse_product(data, first, z_T, W_T, False)
            transpose(z_T, z)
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
            transpose(z, z_T)
            sparse_product(data, first, z_T, G_T, True)
        elif len(directions):
            np.dot(z, X[first : first + rows], product)
            for j in range(wide):
                for c in range(d):
                    G[j, c] += product[j, c]
    if sparse:
        transpose(G_T, G)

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
        out[0, m], out[2, m], out[3, m] = out[1, m] - f_star, gradient_sq, distance_sq
        out[4, m], out[5, m] = scalar_spread(second[m] / n, data_sq), error_sq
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
            out[0, m], out[2, m], out[3, m] = lane_sum(gap) / 2, lane_sum(gradient_sq), lane_sum(distance_sq)
            out[1, m], out[5, m] = f_star + out[0, m], lane_sum(error_sq)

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
