"""The CPU kernel for steps on a linear model.

Rows pass through in tiles that stay in the first-level cache. At a small batch, 2, 4 or 8 replicas take turns in the
lanes of each vector, so that the link and the estimates still fill them.
"""

from typing import Any

import numpy as np
from numpy import ndarray
from numpy import uint64 as u

from sgdstudy.compiled import compiled, inlined
from sgdstudy.plan import SNAPSHOT
from sgdstudy.problems.losses import SQUARED
from sgdstudy.steppers.cpu.batches import AT_ONCE, draw_rows
from sgdstudy.steppers.cpu.functions import log
from sgdstudy.steppers.cpu.linear.rows import dense_outputs, dense_pullback, sparse_outputs, sparse_pullback
from sgdstudy.steppers.cpu.links import LARGE_PRODUCT, link, spread
from sgdstudy.steppers.cpu.simd import (
    gather,
    lane,
    lane_numbers,
    lane_sum,
    lane_sums,
    load,
    prefetch,
    rolled,
    rotated,
    store,
    where,
    zeros,
)
from sgdstudy.steppers.cpu.update import update
from sgdstudy.steppers.cpu.vector import LANES
from sgdstudy.steppers.rules import VARIANCE_REDUCED

TILE_NUMBERS, MOST_ROWS = 1024, 64
DRAWN = 1024  # About how many rows are drawn at a time.


@inlined
def batch_sums(model: Any, W: ndarray, at: int, batch: Any, z: ndarray, G: ndarray, g_at: int) -> Any:
    """Add the batch's gradients to G. Returns Σ ℓ_i, Σ ‖∇ℓ_i‖², and Σ of ℓ_i's height above its tangent at θ*."""
    (loss, data, table, _, _), (rows, start, stop, replicas) = model, batch
    X, sparse, columns = data[0], len(data[1]) > 0, table.shape[1]
    value = second = gap = logs = zeros(z)
    product = zeros(z) + 1
    for first in range(start, stop, z.shape[1]):
        length = min(z.shape[1], stop - first)
        tile = rows, first, length, replicas
        for i in range(length):
            rolled()
            prefetch(table, rows[u(first + length + i)] * columns)
        if sparse:
            sparse_outputs(data, W, at, tile, z)
        else:
            dense_outputs(X, W, at, tile, z)
        for i in range(0, length, LANES):
            tangent = gather(table, rows, first + i, columns, 2 + (loss == SQUARED))
            for k in range(len(z) if loss != SQUARED else 0):
                rolled()
                tangent += gather(table, rows, first + i, columns, 3 + k) * load(z, k * z.shape[1] + i)
            linear, factor, r_sq = link(loss, z, i, z.shape[1], len(z), gather(table, rows, first + i, columns, 0))
            # The squared loss lies (r − r*)²/2 above its tangent, which does not cancel.
            off, drawn = load(z, i) - tangent, lane_numbers(value) < length - i
            gap += where(drawn, 0.5 * off * off if loss == SQUARED else linear - tangent, 0)
            second += where(drawn, r_sq * gather(table, rows, first + i, columns, 1), 0)
            value, product = value + where(drawn, linear, 0), product * where(drawn, factor, 1)
        if sparse:
            sparse_pullback(data, z, tile, G, g_at)
        else:
            dense_pullback(X, z, tile, G, g_at)
        if loss != SQUARED and (first + length == stop or lane_sum(product) > LARGE_PRODUCT):
            logs, product = logs + log(product), zeros(z) + 1
    return by_replica(value + logs, replicas), by_replica(second, replicas), by_replica(gap + logs, replicas)


@inlined
def by_replica(sums: Any, replicas: int) -> Any:
    """Add up the lanes of each replica, into the first ones."""
    if replicas < 8:
        sums += rotated(sums, 4)
    if replicas < 4:
        sums += rotated(sums, 2)
    if replicas < 2:
        sums += rotated(sums, 1)
    return sums


@inlined
def each_sum(norms: ndarray, row: int) -> Any:
    """The sums of the LANES vectors in a row."""
    at, step = row * LANES * LANES, LANES
    low = load(norms, at), load(norms, at + step), load(norms, at + 2 * step), load(norms, at + 3 * step)
    at += 4 * step
    return lane_sums(
        (*low, load(norms, at), load(norms, at + step), load(norms, at + 2 * step), load(norms, at + 3 * step))
    )


@inlined
def add_to_total(theta: ndarray, total: ndarray, at: int, star: ndarray, totals: ndarray, place: int) -> Any:
    """Keep the total at `place` unless that is −1, and add θ to it. Returns ‖θ − θ*‖² as a vector."""
    distance_sq = zeros(star)
    for c in range(0, len(star), LANES):
        rolled()
        w, before = load(theta, at + c), load(total, at + c)
        if place >= 0:
            store(totals, place * total.size + at + c, before)
        store(total, at + c, before + w)
        distance_sq += (w - load(star, c)) * (w - load(star, c))
    return distance_sq


@inlined
def write(estimates: ndarray, metric: int, t: int, first: int, count: int, values: Any) -> None:
    if count == LANES:
        store(estimates, (metric * estimates.shape[1] + t) * estimates.shape[2] + first, values)
    else:
        for s in range(count):
            estimates[metric, t, u(first + s)] = lane(values, s)


@compiled
def advance(model: Any, own: Any, batches: Any, rule: Any, keep: ndarray, chunk: Any) -> None:
    """Fill `chunk` (see `Chunk`) with one update for each entry of `keep`."""
    (_, data, table, star, l2), (state, total, G, keys, headings) = model, own
    estimates, iterates, directions, totals = chunk
    b, size, classes, weights = batches[2], len(star), table.shape[1] - 3, state.reshape(-1)
    row = len(data[3]) // len(table) + 1 if len(data[1]) else size // classes
    tile = min(MOST_ROWS, max(2 * LANES, TILE_NUMBERS // row & -LANES))
    z, norms = np.zeros((classes, tile)), np.zeros((4, LANES, LANES))
    first = 0
    while first < len(keys):
        count = LANES
        while count > max(1, min(len(keys) - first, tile // b, len(G) // (2 * size))):
            count //= 2
        window, measured, snapshots = min(len(keep), max(1, DRAWN // (b * count))), 0, 0
        rows = np.empty((window * b * count + tile + AT_ONCE) & -AT_ONCE, np.int64)  # With a tile to look ahead.
        start = window * b * count
        for t in range(len(keep)):
            if start == window * b * count:
                draw_rows(batches, keys[first : first + count], t, rows)
                start = 0
            batch, start = (rows, start, start + b * count, count), start + b * count
            for slot in range(int(rule[0] == VARIANCE_REDUCED), -1, -1):  # SVRG's snapshot, and then θ.
                at = (slot * len(keys) + first) * size
                value, second, gap = batch_sums(model, weights, at, batch, z, G, slot * (len(G) // 2))

            kept = iterates, directions, measured if keep[t] else -1
            for s in range(count):
                place = snapshots if keep[t] == SNAPSHOT else -1
                store(norms, s * LANES, add_to_total(weights, total, (first + s) * size, star, totals, place))
                found = update(rule, t, state, first + s, G, s * size, b, l2, kept)
                for i in range(3):
                    store(norms, ((i + 1) * LANES + s) * LANES, found[i])
                store(headings, (first + s) * LANES, found[3])
            write(estimates, 0, t, first, count, value * (1 / b) + l2 / 2 * each_sum(norms, 1))
            write(estimates, 1, t, first, count, each_sum(norms, 3))
            write(estimates, 2, t, first, count, spread(second * (1 / b), each_sum(norms, 2)))
            write(estimates, 3, t, first, count, gap * (1 / b) + l2 / 2 * each_sum(norms, 0))
            measured += keep[t] > 0
            snapshots += keep[t] == SNAPSHOT
        first += count
