"""The CPU kernel's two products over drawn rows, z = Wx and G += r xᵀ.

`data` is (dense rows, indptr, indices, values), with the unused form empty. Rows of X, W and G are
`d` long, a multiple of LANES. Indices are unsigned, so that Numba adds no check for negative ones.
"""

from typing import Any

from numpy import int64, ndarray
from numpy import uint64 as u

from sgdstudy.compiled import inlined, inlined_in_order
from sgdstudy.steppers.cpu.simd import LANES, lane_sum, load, prefetch, splat, store


@inlined
def dense_outputs(X: ndarray, W: ndarray, at: int, rows: ndarray, first: int, stop: int, z: ndarray) -> None:
    """z[k, i] for first ≤ i < stop, with the weights that start at position `at` of W."""
    d, i = X.shape[1], first
    while i + 4 <= stop:  # Four rows share each load of the weights.
        x0, x1, x2, x3 = rows[u(i)] * d, rows[u(i + 1)] * d, rows[u(i + 2)] * d, rows[u(i + 3)] * d
        for k in range(len(z)):
            z0 = z1 = z2 = z3 = splat(0.0)
            for lane in range(d // LANES):
                c = lane * LANES
                w = load(W, at + k * d + c)
                z0 += w * load(X, x0 + c)
                z1 += w * load(X, x1 + c)
                z2 += w * load(X, x2 + c)
                z3 += w * load(X, x3 + c)
            z[k, u(i)], z[k, u(i + 1)] = lane_sum(z0), lane_sum(z1)
            z[k, u(i + 2)], z[k, u(i + 3)] = lane_sum(z2), lane_sum(z3)
        i += 4
    for j in range(u(i), u(stop)):
        for k in range(len(z)):
            z0 = splat(0.0)
            for lane in range(d // LANES):
                z0 += load(W, at + k * d + lane * LANES) * load(X, rows[j] * d + lane * LANES)
            z[k, j] = lane_sum(z0)


@inlined
def dense_pullback(X: ndarray, r: ndarray, rows: ndarray, ahead: ndarray, first: int, stop: int, G: ndarray) -> None:
    """Meanwhile the rows `ahead`, which come next, are fetched into the cache."""
    d, i = X.shape[1], first
    while i + 4 <= stop:
        x0, x1, x2, x3 = rows[u(i)] * d, rows[u(i + 1)] * d, rows[u(i + 2)] * d, rows[u(i + 3)] * d
        n0, n1, n2, n3 = ahead[u(i)] * d, ahead[u(i + 1)] * d, ahead[u(i + 2)] * d, ahead[u(i + 3)] * d
        for k in range(len(r)):
            r0, r1, r2, r3 = (
                splat(r[k, u(i)]),
                splat(r[k, u(i + 1)]),
                splat(r[k, u(i + 2)]),
                splat(r[k, u(i + 3)]),
            )
            for lane in range(d // LANES):
                c = lane * LANES
                if k == 0:
                    prefetch(X, n0 + c)
                    prefetch(X, n1 + c)
                    prefetch(X, n2 + c)
                    prefetch(X, n3 + c)
                part = load(G, k * d + c) + r0 * load(X, x0 + c) + r1 * load(X, x1 + c)
                store(G, k * d + c, part + r2 * load(X, x2 + c) + r3 * load(X, x3 + c))
        i += 4
    for j in range(u(i), u(stop)):
        x0, n0 = rows[j] * d, ahead[j] * d
        for k in range(len(r)):
            r0 = splat(r[k, j])
            for lane in range(d // LANES):
                c = lane * LANES
                prefetch(X, n0 + c)
                store(G, k * d + c, load(G, k * d + c) + r0 * load(X, x0 + c))


@inlined_in_order
def sparse_outputs(data: Any, W: ndarray, at: int, rows: ndarray, first: int, stop: int, z: ndarray) -> None:
    X, indptr, indices, values = data
    for i in range(u(first), u(stop)):
        for k in range(len(z)):
            total, base = 0.0, u(at + k * X.shape[1])
            for entry in range(indptr[u(rows[i])], indptr[u(rows[i] + 1)]):
                total += values[entry] * W[base + indices[entry]]
            z[k, i] = total


@inlined_in_order
def sparse_pullback(data: Any, r: ndarray, rows: ndarray, ahead: ndarray, first: int, stop: int, G: ndarray) -> None:
    X, indptr, indices, values = data
    for i in range(u(first), u(stop)):
        coming = int64(indptr[u(ahead[i])])
        for line in (0, LANES, 2 * LANES):
            prefetch(values, coming + line)
            prefetch(indices, coming + line)
        for k in range(len(r)):
            residual, base = r[k, i], u(k * X.shape[1])
            for entry in range(indptr[u(rows[i])], indptr[u(rows[i] + 1)]):
                G[base + indices[entry]] += residual * values[entry]
