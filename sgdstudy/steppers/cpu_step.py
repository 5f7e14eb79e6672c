"""The CPU kernel for SGD on a linear model.

`data` is (dense rows, indptr, indices, values), with the unused form empty. Indices are unsigned so
that Numba adds no check for negative ones. A few replicas step together, so that the link
vectorises and the loads of their rows overlap even at batch 1.
"""

from typing import Any

import numpy as np
from numpy import ndarray
from numpy import uint64 as u

from sgdstudy.compiled import compiled, inlined
from sgdstudy.problems.losses import SQUARED
from sgdstudy.sampling import draw
from sgdstudy.steppers.links import link, scalar_spread, summed_loss
from sgdstudy.steppers.plan import CHECKPOINT

ROWS_TOGETHER = 32


@inlined
def outputs(data: Any, W: ndarray, rows: ndarray, first: int, stop: int, z: ndarray) -> None:
    """z[k, i] = ⟨W[k], x_i⟩ for the rows drawn at first … stop − 1. Dense rows go four at a time."""
    X, indptr, indices, values = data
    if len(indptr):
        for i in range(u(first), u(stop)):
            for k in range(len(W)):
                total = 0.0
                for entry in range(indptr[rows[i]], indptr[rows[i] + u(1)]):
                    total += values[entry] * W[k, indices[entry]]
                z[k, i] = total
        return
    fours = first + (stop - first) // 4 * 4
    for i in range(first, fours, 4):
        r0, r1, r2, r3 = rows[u(i)], rows[u(i + 1)], rows[u(i + 2)], rows[u(i + 3)]
        for k in range(len(W)):
            z0 = z1 = z2 = z3 = 0.0
            for c in range(W.shape[1]):
                z0 += W[k, c] * X[r0, c]
                z1 += W[k, c] * X[r1, c]
                z2 += W[k, c] * X[r2, c]
                z3 += W[k, c] * X[r3, c]
            z[k, u(i)], z[k, u(i + 1)], z[k, u(i + 2)], z[k, u(i + 3)] = z0, z1, z2, z3
    for i in range(u(fours), u(stop)):
        for k in range(len(W)):
            total = 0.0
            for c in range(W.shape[1]):
                total += W[k, c] * X[rows[i], c]
            z[k, i] = total


@inlined
def pullback(data: Any, r: ndarray, rows: ndarray, first: int, stop: int, G: ndarray) -> None:
    """G[k] += Σ r[k, i]·x_i over the same rows."""
    X, indptr, indices, values = data
    if len(indptr):
        for i in range(u(first), u(stop)):
            for k in range(len(G)):
                a = r[k, i]
                for entry in range(indptr[rows[i]], indptr[rows[i] + u(1)]):
                    G[k, indices[entry]] += a * values[entry]
        return
    fours = first + (stop - first) // 4 * 4
    for i in range(first, fours, 4):
        r0, r1, r2, r3 = rows[u(i)], rows[u(i + 1)], rows[u(i + 2)], rows[u(i + 3)]
        for k in range(len(G)):
            a0, a1, a2, a3 = r[k, u(i)], r[k, u(i + 1)], r[k, u(i + 2)], r[k, u(i + 3)]
            for c in range(G.shape[1]):
                G[k, c] += a0 * X[r0, c] + a1 * X[r1, c] + a2 * X[r2, c] + a3 * X[r3, c]
    for i in range(u(fours), u(stop)):
        for k in range(len(G)):
            a, row = r[k, i], rows[i]
            for c in range(G.shape[1]):
                G[k, c] += a * X[row, c]


@inlined
def update(w: ndarray, G: ndarray, total: ndarray, star: ndarray, b: int, l2: float, lr: float) -> Any:
    """Step along g = G/b + l2·w and clear G. Return ‖w‖², ‖w − θ*‖², ‖G/b‖² and ‖g‖² from before."""
    w_sq = distance_sq = data_sq = g_sq = 0.0
    share = 1 / b
    for c in range(len(w)):
        old, data = w[c], G[c] * share
        g = data + l2 * old
        w_sq += old * old
        distance_sq += (old - star[c]) ** 2
        data_sq += data * data
        g_sq += g * g
        total[c] += old
        w[c], G[c] = old - lr * g, 0.0
    return w_sq, distance_sq, data_sq, g_sq


@compiled
def advance(model: Any, state: Any, batches: Any, lr: ndarray, keep: ndarray, chunk: Any) -> None:
    """Fill `chunk` (see `Chunk`) with one update for each entry of `lr`."""
    loss, data, table, star, l2 = model
    theta, total, keys = state
    start, position, b, (scheme, n, width, rounds) = batches
    estimates, iterates, directions, totals = chunk
    replicas, size = theta.shape
    classes = table.shape[1] - 3
    W = theta.reshape(replicas, classes, size // classes)
    together = max(1, min(ROWS_TOGETHER // b, 2048 // size))
    rows, z = np.empty(together * b, np.uint64), np.empty((classes, together * b))
    scratch, flat = np.empty((5, together * b)), np.zeros(size)
    y, row_sq, tangent, linear, factor = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    G = flat.reshape(classes, size // classes)

    for first in range(0, replicas, together):
        count, measured, checkpoints = min(together, replicas - first), 0, 0
        for t in range(len(lr)):
            for s in range(count):
                for j in range(b):
                    key = keys[u(first + s)]
                    rows[u(s * b + j)] = draw(key, start + t, position + t * b, j, scheme, n, width, rounds)
            for i in range(count * b):
                y[i], row_sq[i], tangent[i] = table[rows[i], 0], table[rows[i], 1], table[rows[i], 2]
            for s in range(count):
                outputs(data, W[u(first + s)], rows, s * b, s * b + b, z)
            for k in range(classes):
                for i in range(count * b):
                    tangent[i] += table[rows[i], 3 + k] * z[k, i]
            link(loss, z, y, count * b, linear, factor)

            for s in range(count):
                replica, second, gap = u(first + s), 0.0, 0.0
                value = summed_loss(loss, linear, factor, s * b, b)
                for i in range(u(s * b), u(s * b + b)):
                    for k in range(classes):
                        second += z[k, i] * z[k, i] * row_sq[i]
                    # The squared loss lies (r − r*)²/2 above its tangent, which does not cancel.
                    gap += (z[0, i] - table[rows[i], 3]) ** 2 / 2 if loss == SQUARED else -tangent[i]
                gap += 0.0 if loss == SQUARED else value
                pullback(data, z, rows, s * b, s * b + b, G)
                if keep[t]:
                    for c in range(size):
                        iterates[u(measured), replica, c] = theta[replica, c]
                        directions[u(measured), replica, c] = flat[c] * (1 / b) + l2 * theta[replica, c]
                if keep[t] == CHECKPOINT:
                    for c in range(size):
                        totals[checkpoints, replica, c] = total[replica, c]
                w_sq, distance_sq, data_sq, g_sq = update(
                    theta[replica], flat, total[replica], star, b, l2, lr[t]
                )
                estimates[0, t, replica] = value / b + l2 / 2 * w_sq
                estimates[1, t, replica] = g_sq
                estimates[2, t, replica] = scalar_spread(second / b, data_sq)
                estimates[3, t, replica] = gap / b + l2 / 2 * distance_sq
            measured += keep[t] > 0
            checkpoints += keep[t] == CHECKPOINT
