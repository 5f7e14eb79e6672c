"""Features, to the layout and scale that a problem takes.

Each function works on `parts`: the training rows, then any held-out rows.
Statistics come from the training rows alone.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from sgdstudy.data.dataset import Matrix
from sgdstudy.data.memory import require_memory
from sgdstudy.errors import InputError

NEARLY_DENSE = 1 / 3
LARGEST_UNASKED_COPY = 1e9  # Bytes that centring may make dense without being told to.
CHUNK = 2**22  # Values at a time, which bounds the temporary arrays.


def fill_gaps(parts: list[np.ndarray]) -> None:
    """Replace each NaN, in place, with its column's median (0 if the training rows have none)."""
    for column in np.flatnonzero(np.any([np.isnan(X).any(axis=0) for X in parts], axis=0)):
        known = parts[0][~np.isnan(parts[0][:, column]), column]
        for X in parts:
            X[np.isnan(X[:, column]), column] = np.median(known) if len(known) else 0.0


def stays_sparse(X: Matrix, asked: bool | None, standardize: bool) -> bool:
    if asked is not None:
        return asked
    cells = math.prod(X.shape)
    if isinstance(X, np.ndarray) or X.nnz > NEARLY_DENSE * cells:
        return False
    if standardize and 8 * cells > LARGEST_UNASKED_COPY:
        raise InputError(
            f"Standardising centres the columns, making this sparse data dense ({8 * cells / 1e9:,.1f} GB). "
            "Set data.sparse=true to scale without centring, data.standardize=false to do neither, "
            "or data.sparse=false to allow it."
        )
    return not standardize


def as_sparse(X: Matrix) -> sparse.csr_array:
    return sparse.csr_array(X.reshape(X.shape[0], -1), dtype=np.float64)


def as_dense(X: Matrix, network: bool) -> np.ndarray:
    """A fresh C-contiguous array: float32 for a network, which keeps images' shape; else flat float64."""
    dtype = np.dtype(np.float32 if network else np.float64)
    size = dtype.itemsize * math.prod(X.shape)
    require_memory(f"Dense data of shape {X.shape}", size, "Keep fewer rows with data.rows.")
    dense = np.array(X, dtype, order="C") if isinstance(X, np.ndarray) else X.astype(dtype).toarray()
    return dense if network else dense.reshape(len(dense), -1)


def standardized(parts: list[Matrix], network: bool) -> list[np.ndarray]:
    """Dense parts with mean 0 and variance 1 in each column, or in each channel of a network's images.

    The arithmetic is float64, so that a network keeps features with a large offset. Constants become 0.
    """
    dense = [as_dense(X, network) for X in parts]
    shape = dense[0].shape[1:]
    axes = (0, 2, 3) if len(shape) == 3 else (0,)
    step = max(1, CHUNK // math.prod(shape))

    def chunks(X: Matrix) -> Iterator[np.ndarray]:
        for start in range(0, X.shape[0], step):
            yield as_dense(X[start : start + step], network=False).reshape(-1, *shape)

    # Measured from one of its own values, a constant column has a variance of exactly 0.
    origin = next(chunks(parts[0]))[tuple(slice(1 if axis in axes else None) for axis in range(len(shape) + 1))]
    count = dense[0].size / origin.size
    mean = origin + sum((X - origin).sum(axes, keepdims=True) for X in chunks(parts[0])) / count
    scale = _scale(sum(np.square(X - mean).sum(axes, keepdims=True) for X in chunks(parts[0])) / count)
    for part, out in zip(parts, dense, strict=True):
        for index, X in enumerate(chunks(part)):
            out[index * step : (index + 1) * step] = (X - mean) / scale
    return dense


def scaled(parts: list[sparse.csr_array]) -> list[sparse.csr_array]:
    """Sparse parts with a mean square of 1 in each column. Centring would fill in the zeros."""
    scale = _scale(parts[0].power(2).mean(axis=0))
    return [sparse.csr_array((X.data / scale[X.indices], X.indices, X.indptr), X.shape) for X in parts]


def with_intercept(X: Matrix) -> Matrix:
    ones = np.ones((X.shape[0], 1))
    if isinstance(X, np.ndarray):
        return np.hstack([X, ones])
    return sparse.hstack([X, sparse.csr_array(ones)], format="csr")


def _scale(square: Any) -> np.ndarray:
    if not np.isfinite(square).all():
        raise InputError("A feature is too large to square in float64 (over 1e154). Rescale it.")
    return np.where(square > 0, np.sqrt(square), 1.0)
