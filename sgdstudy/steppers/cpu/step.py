"""The CPU kernel for SGD on a linear model.

Rows pass through in tiles that stay in the first-level cache. At a small batch a tile holds several
replicas' rows, so that the link still vectorises.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray
from numpy import uint64 as u

from sgdstudy.compiled import compiled, inlined, inlined_in_order
from sgdstudy.plan import SNAPSHOT
from sgdstudy.problems.losses import SQUARED
from sgdstudy.sampling import IID, draw, uniform
from sgdstudy.steppers.cpu.links import link, scalar_spread
from sgdstudy.steppers.cpu.rows import dense_outputs, dense_pullback, sparse_outputs, sparse_pullback
from sgdstudy.steppers.cpu.simd import LANES, lane_sum, load, prefetch, splat, store

TILE = 16


@inlined
def draw_tile(batches: Any, keys: ndarray, first: int, count: int, t: int, j: int, rows: ndarray) -> None:
    """Each of `count` replicas' rows from number j on, in the batch of the chunk's step t."""
    start, position, b, (scheme, n, width, rounds) = batches
    each, position = min(TILE, b - j), position + t * b
    for s in range(count):
        key = keys[u(first + s)]
        for i in range(each):
            if scheme == IID:
                rows[u(s * each + i)] = uniform(key, position + j + i, n)
            else:
                rows[u(s * each + i)] = draw(key, start + t, position, j + i, scheme, n, width, rounds)


@inlined_in_order
def tile_sums(
    loss: int, linear: ndarray, factor: ndarray, norm_sq: ndarray, above: ndarray, first: int, stop: int
) -> Any:
    """One replica's Σ ℓ_i, Σ ‖∇ℓ_i‖², and Σ of ℓ_i's height above its tangent at θ*, with one logarithm."""
    value, product, second, gap = 0.0, 1.0, 0.0, 0.0
    for i in range(u(first), u(stop)):
        value, product, second, gap = (
            value + linear[i],
            product * factor[i],
            second + norm_sq[i],
            gap + above[i],
        )
    logs = 0.0 if loss == SQUARED else math.log(product)
    return value + logs, second, gap + logs


@inlined
def update(theta: ndarray, total: ndarray, at: int, G: ndarray, star: ndarray, b: int, l2: float, lr: float) -> Any:
    """Step along g = G/b + l2·θ and clear G. Return ‖θ‖², ‖θ − θ*‖², ‖G/b‖² and ‖g‖² from before."""
    w_sq = distance_sq = data_sq = g_sq = splat(0.0)
    share, penalty, step = splat(1 / b), splat(l2), splat(lr)
    for lane in range(len(G) // LANES):
        c = lane * LANES
        w, data = load(theta, at + c), load(G, c) * share
        g, delta = data + penalty * w, w - load(star, c)
        w_sq += w * w
        distance_sq += delta * delta
        data_sq += data * data
        g_sq += g * g
        store(total, at + c, load(total, at + c) + w)
        store(theta, at + c, w - step * g)
        store(G, c, splat(0.0))
    return lane_sum(w_sq), lane_sum(distance_sq), lane_sum(data_sq), lane_sum(g_sq)


@compiled
def advance(model: Any, state: Any, batches: Any, lr: ndarray, keep: ndarray, chunk: Any) -> None:
    """Fill `chunk` (see `Chunk`) with one update for each entry of `lr`. θ and the totals are flat."""
    loss, data, table, star, l2 = model
    theta, total, G, keys = state
    estimates, iterates, directions, totals = chunk
    b, size, replicas, classes = batches[2], len(G), len(keys), table.shape[1] - 3
    X, sparse = data[0], len(data[1]) > 0
    together = max(1, min(TILE // b, 1024 // size))
    rows, ahead, z = np.zeros(TILE, np.int64), np.zeros(TILE, np.int64), np.empty((classes, TILE))
    y, row_sq, norm_sq, above = np.empty(TILE), np.empty(TILE), np.empty(TILE), np.empty(TILE)
    linear, factor = np.empty(TILE), np.ones(TILE)

    for first in range(0, replicas, together):
        count, measured, snapshots = min(together, replicas - first), 0, 0
        value = second = gap = 0.0
        draw_tile(batches, keys, first, count, 0, 0, ahead)
        for t in range(len(lr)):
            for j in range(0, b, TILE):
                each, last = min(TILE, b - j), j + TILE >= b
                for i in range(count * each):
                    rows[i], row = ahead[i], u(ahead[i])
                    y[i], row_sq[i], above[i] = (
                        table[row, 0],
                        table[row, 1],
                        table[row, 2 + (loss == SQUARED)],
                    )
                draw_tile(batches, keys, first, count, t + last, 0 if last else j + TILE, ahead)
                for i in range(count * each):
                    prefetch(table, ahead[i] * table.shape[1])
                    if sparse:
                        prefetch(data[1], ahead[i])

                for s in range(count):
                    if sparse:
                        sparse_outputs(data, theta, (first + s) * size, rows, s * each, s * each + each, z)
                    else:
                        dense_outputs(X, theta, (first + s) * size, rows, s * each, s * each + each, z)
                for k in range(classes if loss != SQUARED else 0):
                    for i in range(count * each):
                        above[i] += table[u(rows[i]), 3 + k] * z[k, i]
                link(loss, z, y, count * each, linear, factor)
                for i in range(count * each):
                    norm_sq[i] = z[0, i] * z[0, i] * row_sq[i]
                    # The squared loss lies (r − r*)²/2 above its tangent, which does not cancel.
                    above[i] = (z[0, i] - above[i]) ** 2 / 2 if loss == SQUARED else linear[i] - above[i]
                for k in range(1, classes):
                    for i in range(count * each):
                        norm_sq[i] += z[k, i] * z[k, i] * row_sq[i]

                for s in range(count):
                    replica, at = u(first + s), (first + s) * size
                    sums = tile_sums(loss, linear, factor, norm_sq, above, s * each, s * each + each)
                    value, second, gap = value + sums[0], second + sums[1], gap + sums[2]
                    if sparse:
                        sparse_pullback(data, z, rows, ahead, s * each, s * each + each, G)
                    else:
                        dense_pullback(X, z, rows, ahead, s * each, s * each + each, G)
                    if not last:
                        continue

                    for c in range(0, size if keep[t] else 0, LANES):
                        w, kept = load(theta, at + c), measured * len(theta) + at + c
                        prefetch(iterates, kept + len(theta))
                        prefetch(directions, kept + len(theta))
                        store(iterates, kept, w)
                        store(directions, kept, load(G, c) * splat(1 / b) + splat(l2) * w)
                        if keep[t] == SNAPSHOT:
                            store(totals, snapshots * len(theta) + at + c, load(total, at + c))
                    w_sq, distance_sq, data_sq, g_sq = update(theta, total, at, G, star, b, l2, lr[t])
                    estimates[0, t, replica] = value * (1 / b) + l2 / 2 * w_sq
                    estimates[1, t, replica] = g_sq
                    estimates[2, t, replica] = scalar_spread(second * (1 / b), data_sq)
                    estimates[3, t, replica] = gap * (1 / b) + l2 / 2 * distance_sq
                    value = second = gap = 0.0
            measured += keep[t] > 0
            snapshots += keep[t] == SNAPSHOT
