"""The two products of a linear model, z = Wx and Σ r xᵀ, on dense or sparse rows in PyTorch."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sgdstudy.problems.base import Rows, take

Pullback = Callable[[Tensor], Tensor]


class DenseFeatures:
    def __init__(self, X: np.ndarray, device: torch.device, dtype: torch.dtype) -> None:
        self.X = torch.as_tensor(X).to(device, dtype)

    def outputs(self, W: Tensor, rows: Rows) -> tuple[Tensor, Pullback]:
        """z as [replicas, outputs, rows], and the map from r of that shape to Σ r xᵀ."""
        x = take(self.X, rows)
        return W @ x.mT, lambda residual: residual @ x


class SparseFeatures:
    def __init__(self, X: scipy.sparse.csr_array, device: torch.device, dtype: torch.dtype) -> None:
        def csr(matrix: Any) -> Tensor:
            with warnings.catch_warnings(action="ignore"):  # PyTorch calls its CSR tensors a beta.
                starts, columns = (torch.tensor(part, dtype=torch.int64) for part in (matrix.indptr, matrix.indices))
                values = torch.tensor(matrix.data, dtype=dtype)
                return torch.sparse_csr_tensor(starts, columns, values, matrix.shape).to(device)

        self.X, self.transposed = csr(X), csr(X.T.tocsr())
        self.widest = int(np.diff(X.indptr).max())

    def outputs(self, W: Tensor, rows: Rows) -> tuple[Tensor, Pullback]:
        """As for dense rows. A slice must cover all the rows."""
        replicas, outputs, _ = W.shape
        if isinstance(rows, slice):
            z = (self.X @ W.flatten(0, 1).T).T.reshape(replicas, outputs, -1)
            return z, lambda residual: (self.transposed @ residual.flatten(0, 1).T).T.reshape(W.shape)

        # Each row is padded with zeros to one width. A GPU takes the widest of all, so as not to wait.
        starts = self.X.crow_indices()
        first, end = starts[rows][..., None], starts[rows + 1][..., None]
        width = int((end - first).max()) if W.is_cpu else self.widest
        entries = first + torch.arange(width, device=W.device)
        present = entries < end
        values = (self.X.values()[entries * present] * present)[:, None]
        columns = self.X.col_indices()[entries * present].view(replicas, 1, -1).expand(-1, outputs, -1)
        z = (W.gather(2, columns).view(replicas, outputs, *entries.shape[1:]) * values).sum(-1)

        def pullback(residual: Tensor) -> Tensor:
            parts = (residual[..., None] * values).flatten(2)
            if W.is_cpu:
                return torch.zeros_like(W).scatter_add_(2, columns, parts)
            # On a GPU scatter_add_ sums in no fixed order, and this does.
            flat = columns + W.shape[2] * torch.arange(replicas * outputs, device=W.device).view(replicas, outputs, 1)
            return W.new_zeros(W.numel()).index_put_((flat,), parts, accumulate=True).view_as(W)

        return z, pullback


def features(X: Any, device: torch.device, dtype: torch.dtype) -> DenseFeatures | SparseFeatures:
    return (SparseFeatures if scipy.sparse.issparse(X) else DenseFeatures)(X, device, dtype)
