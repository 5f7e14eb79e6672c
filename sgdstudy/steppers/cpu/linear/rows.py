"""The step's two products over drawn rows, z = Wx and G += r xᵀ.

`data` is (dense rows, indptr, indices, values), with the unused form empty. Rows of X, W and G are a multiple of LANES
long. A `tile` is (rows, first, length, replicas): its entry i is row rows[first + i] of the replica i % replicas.
Indices are unsigned, so that Numba adds no check for negative ones.
"""

from typing import Any

from numpy import int64, ndarray
from numpy import uint64 as u

from sgdstudy.compiled import inlined, inlined_in_order
from sgdstudy.steppers.cpu.simd import lane_sum, lane_sums, load, prefetch, rolled, store, zeros
from sgdstudy.steppers.cpu.vector import LANES


@inlined
def eight_outputs(X: ndarray, rows: ndarray, i: int, W: ndarray, at: int, size: int, mask: int) -> Any:
    d = X.shape[1]
    z0 = z1 = z2 = z3 = z4 = z5 = z6 = z7 = zeros(X)
    for c in range(0, d, LANES):
        rolled()
        z0 += load(X, rows[u(i)] * d + c) * load(W, at + c)
        z1 += load(X, rows[u(i + 1)] * d + c) * load(W, at + (1 & mask) * size + c)
        z2 += load(X, rows[u(i + 2)] * d + c) * load(W, at + (2 & mask) * size + c)
        z3 += load(X, rows[u(i + 3)] * d + c) * load(W, at + (3 & mask) * size + c)
        z4 += load(X, rows[u(i + 4)] * d + c) * load(W, at + (4 & mask) * size + c)
        z5 += load(X, rows[u(i + 5)] * d + c) * load(W, at + (5 & mask) * size + c)
        z6 += load(X, rows[u(i + 6)] * d + c) * load(W, at + (6 & mask) * size + c)
        z7 += load(X, rows[u(i + 7)] * d + c) * load(W, at + (7 & mask) * size + c)
    return lane_sums((z0, z1, z2, z3, z4, z5, z6, z7))


@inlined
def dense_outputs(X: ndarray, W: ndarray, at: int, tile: Any, z: ndarray) -> None:
    """z[k, i], where the replicas' weights start at position `at` of W."""
    rows, first, length, replicas = tile
    d, size, whole = X.shape[1], len(z) * X.shape[1], length & -LANES
    for i in range(0, whole, LANES):
        for k in range(len(z)):
            if replicas == 1:  # The rows then share each load of the weights.
                store(z, k * z.shape[1] + i, eight_outputs(X, rows, first + i, W, at + k * d, size, 0))
            else:
                store(z, k * z.shape[1] + i, eight_outputs(X, rows, first + i, W, at + k * d, size, replicas - 1))
    for i in range(whole, length):
        for k in range(len(z)):
            total, w = zeros(X), at + (i & (replicas - 1)) * size + k * d
            for c in range(0, d, LANES):
                rolled()
                total += load(X, rows[u(first + i)] * d + c) * load(W, w + c)
            z[k, u(i)] = lane_sum(total)


@inlined
def dense_pullback(X: ndarray, r: ndarray, tile: Any, G: ndarray, at: int) -> None:
    """Meanwhile the next tile's rows are fetched into the cache."""
    rows, first, length, step = tile
    d = X.shape[1]
    for replica in range(step):
        i, own = replica, at + replica * len(r) * d
        while i + 3 * step < length:  # Four rows share each load and store of G.
            a, b, c, e = u(first + i), u(first + i + step), u(first + i + 2 * step), u(first + i + 3 * step)
            x0, x1, x2, x3 = rows[a] * d, rows[b] * d, rows[c] * d, rows[e] * d
            n0, n1, n2, n3 = (
                rows[a + u(length)] * d,
                rows[b + u(length)] * d,
                rows[c + u(length)] * d,
                rows[e + u(length)] * d,
            )
            for k in range(len(r)):
                r0, r1, r2, r3 = r[k, u(i)], r[k, u(i + step)], r[k, u(i + 2 * step)], r[k, u(i + 3 * step)]
                for j in range(0, d, LANES):
                    rolled()
                    if k == 0:
                        prefetch(X, n0 + j)
                        prefetch(X, n1 + j)
                        prefetch(X, n2 + j)
                        prefetch(X, n3 + j)
                    part = r0 * load(X, x0 + j) + r1 * load(X, x1 + j) + r2 * load(X, x2 + j) + r3 * load(X, x3 + j)
                    store(G, own + k * d + j, load(G, own + k * d + j) + part)
            i += 4 * step
        while i < length:
            x0, n0 = rows[u(first + i)] * d, rows[u(first + i + length)] * d
            for k in range(len(r)):
                r0 = r[k, u(i)]
                for j in range(0, d, LANES):
                    rolled()
                    prefetch(X, n0 + j)
                    store(G, own + k * d + j, load(G, own + k * d + j) + r0 * load(X, x0 + j))
            i += step


@inlined_in_order
def sparse_outputs(data: Any, W: ndarray, at: int, tile: Any, z: ndarray) -> None:
    (X, indptr, indices, values), (rows, first, length, replicas) = data, tile
    for i in range(length):
        row = rows[u(first + i)]
        prefetch(indptr, rows[u(first + i + length)])
        for k in range(len(z)):
            total, base = 0.0, u(at + ((i & (replicas - 1)) * len(z) + k) * X.shape[1])
            for entry in range(indptr[u(row)], indptr[u(row + 1)]):
                total += values[entry] * W[base + indices[entry]]
            z[k, u(i)] = total


@inlined_in_order
def sparse_pullback(data: Any, r: ndarray, tile: Any, G: ndarray, at: int) -> None:
    (X, indptr, indices, values), (rows, first, length, replicas) = data, tile
    for i in range(length):
        row, coming = rows[u(first + i)], int64(indptr[u(rows[u(first + i + length)])])
        for line in (0, LANES, 2 * LANES):
            prefetch(values, coming + line)
            prefetch(indices, coming + line)
        for k in range(len(r)):
            residual, base = r[k, u(i)], u(at + ((i & (replicas - 1)) * len(r) + k) * X.shape[1])
            for entry in range(indptr[u(row)], indptr[u(row + 1)]):
                G[base + indices[entry]] += residual * values[entry]
