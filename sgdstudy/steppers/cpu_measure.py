"""The CPU kernels for exact metrics. Each fills `out`, which is [EXACT, iterates]."""

from typing import Any

import numpy as np
from numpy import ndarray

from sgdstudy.compiled import compiled, inlined
from sgdstudy.steppers.links import link, scalar_spread, summed_loss

EXACT = ("suboptimality", "loss", "grad_norm_sq", "distance_sq", "variance", "batch_variance")
TILE = 256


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


@compiled
def full_pass(model: Any, iterates: ndarray, directions: ndarray, f_star: float, out: ndarray) -> None:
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
    y, row_sq, linear, factor = np.empty(TILE), np.empty(TILE), np.empty(TILE), np.empty(TILE)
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
            value[m] += summed_loss(loss, linear, factor, 0, rows)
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

    sums = G.reshape(count, size)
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


@compiled
def closed_form(form: Any, iterates: ndarray, directions: ndarray, f_star: float, out: ndarray) -> None:
    """Ridge by the formulas of `Quadratic`, for iterates and directions in its basis."""
    star, h, noise, cross, variance_at_optimum = form
    count, d = iterates.shape
    deltas, products = np.empty((min(count, TILE), d)), np.empty((min(count, TILE), d))
    for first in range(0, count, TILE):
        rows = min(TILE, count - first)
        for i in range(rows):
            for c in range(d):
                deltas[i, c] = iterates[np.uint64(first + i), c] - star[c]
        np.dot(deltas[:rows], noise, products[:rows])
        for i in range(rows):
            m = np.uint64(first + i)
            gap = gradient_sq = distance_sq = variance = error_sq = 0.0
            for c in range(d):
                delta = deltas[i, c]
                slope = h[c] * delta
                gap += slope * delta
                gradient_sq += slope * slope
                distance_sq += delta * delta
                variance += (products[i, c] + 2 * cross[c]) * delta
                error_sq += (slope - directions[m, c]) ** 2
            variance += variance_at_optimum
            out[0, m], out[1, m], out[2, m], out[3, m] = gap / 2, f_star + gap / 2, gradient_sq, distance_sq
            out[4, m], out[5, m] = (0.0 if variance < 0 else variance), error_sq
