"""What the matrix S = XᵀX/n says about a linear model: its curvature, and ridge in closed form."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigsh

MAX_DENSE_WIDTH = 2048  # No d × d matrix is built past this.


def gram(X: Any, weights: np.ndarray | None = None) -> np.ndarray:
    """mean_i w_i x_i x_iᵀ."""
    product = X.T @ (X if weights is None else X * weights[:, None]) / X.shape[0]
    return product.toarray() if scipy.sparse.issparse(product) else product


def largest_eigenvalue(X: Any) -> float:
    """λ_max(S), by Lanczos iteration."""
    n, d = X.shape
    operator = LinearOperator((d, d), lambda v: (X @ v) @ X / n, dtype=float)
    start = np.random.default_rng(0).standard_normal(d)
    return float(eigsh(operator, k=1, which="LA", v0=start, tol=1e-13, return_eigenvectors=False)[0])


def null_space(S: np.ndarray) -> np.ndarray:
    """Orthonormal columns that X maps to 0. Columns are scaled first, so small ones do not count."""
    scale = np.sqrt(np.where(np.diag(S) > 0, np.diag(S), 1.0))
    values, vectors = np.linalg.eigh(S / np.outer(scale, scale))
    return np.linalg.qr(vectors[:, values < 1e-13 * values[-1]] / scale[:, None])[0]


class Quadratic(NamedTuple):
    """Ridge in the eigenbasis of H = S + l2·I. With δ = (θ − θ*) @ basis:

    F − F* = Σ hδ²/2      ∇F = hδ      V = δᵀ·noise·δ + 2⟨cross, δ⟩ + V(θ*)
    """

    basis: Any
    h: Any
    noise: Any
    cross: Any


def quadratic(
    X: Any, row_sq: np.ndarray, residual: np.ndarray, s: np.ndarray, basis: np.ndarray, l2: float
) -> Quadratic:
    """Expand V = mean (x_iᵀδ + r_i)²‖x_i‖² − ‖Sδ + mean r_i x_i‖², with r the residuals at θ*."""
    n = len(row_sq)
    noise = basis.T @ gram(X, row_sq) @ basis - np.diag(s**2)
    cross = ((row_sq * residual) @ X / n) @ basis - s * ((residual @ X / n) @ basis)
    return Quadratic(np.ascontiguousarray(basis), s + l2, (noise + noise.T) / 2, cross)
