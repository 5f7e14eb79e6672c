"""One pass over a linear model's data: what F, its derivatives and its noise average to for θ ~ N(m, C).

Row i's outputs are z ~ N(x_iᵀm, x_iᵀCx_i). With r = ∂ℓ/∂z, and E taken over z by quadrature:

    g₀ = mean E[r] x        H₀ = mean E[r′] xxᵀ        Σ = mean E[r²] xxᵀ − g₀g₀ᵀ − H₀CH₀
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sgdstudy.compiled import compiled
from sgdstudy.problems import Linear
from sgdstudy.problems.losses import Loss

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
CHUNK = 2**19  # Numbers in the largest array of one chunk of rows.


class Averages(NamedTuple):
    loss: float
    loss_of_mean: float  # F(m)
    gradient: np.ndarray
    hessian: np.ndarray
    noise: np.ndarray  # Σ, the covariance of one sample's gradient.


@compiled
def sparse_forms(starts: np.ndarray, columns: np.ndarray, values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    out = np.empty(len(starts) - 1)
    for row in range(len(out)):
        total = 0.0
        for a in range(starts[row], starts[row + 1]):
            line, inner = matrix[columns[a]], 0.0
            for b in range(starts[row], starts[row + 1]):
                inner += line[columns[b]] * values[b]
            total += values[a] * inner
        out[row] = total
    return out


@compiled
def sparse_gram(starts: np.ndarray, columns: np.ndarray, values: np.ndarray, weights: np.ndarray, d: int) -> np.ndarray:
    half = np.zeros((d, d))
    for row in range(len(weights)):
        for a in range(starts[row], starts[row + 1]):
            line, scaled = half[columns[a]], weights[row] * values[a]
            line[columns[a]] += scaled * values[a] / 2
            for b in range(a + 1, starts[row + 1]):
                line[columns[b]] += scaled * values[b]
    return half + half.T


def forms(X: Any, matrix: np.ndarray) -> np.ndarray:
    """x_iᵀ·matrix·x_i for each row."""
    if scipy.sparse.issparse(X):
        return sparse_forms(X.indptr, X.indices, X.data, np.ascontiguousarray(matrix))
    return np.einsum("ij,ij->i", X @ matrix, X)


def gram(X: Any, weights: np.ndarray) -> np.ndarray:
    """Σ weights_i x_i x_iᵀ."""
    if scipy.sparse.issparse(X):
        return sparse_gram(X.indptr, X.indices, X.data, np.ascontiguousarray(weights), X.shape[1])
    return (X.T * weights) @ X


def quadrature(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Offsets [points, K, rows] from the mean, of which the middle one is 0, and their weights.

    One output takes Gauss-Hermite's. K outputs take ±√(Kλ_j)·u_j, from the eigenvectors of their covariance.
    """
    if (K := covariance.shape[1]) == 1:
        return NODES[:, None, None] * np.sqrt(covariance.clip(min=0))[:, 0].T, WEIGHTS / WEIGHTS.sum()
    values, vectors = np.linalg.eigh(covariance)
    arms = (vectors * np.sqrt(K * values.clip(min=0))[:, None]).T
    return np.concatenate([arms, 0 * arms[:1], -arms]), np.insert(np.full(2 * K, 0.5 / K), K, 0.0)


def derivatives(loss: Loss, z: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ℓ and r at each point, and E r′ as [K, K, rows]."""
    if loss.second:
        return *loss.value_and_residual(z, y), torch.tensordot(weights, loss.second(z, y), 1)[None]
    with torch.enable_grad():
        value, residual = loss.value_and_residual(z.requires_grad_(), y)
        means = torch.tensordot(weights, residual.sum(2), 1)
        slopes = [torch.autograd.grad(mean, z, retain_graph=True)[0].sum(0) for mean in means]
    return value.detach(), residual.detach(), torch.stack(slopes)


class Gaussian:
    def __init__(self, problem: Linear) -> None:
        self.problem, K = problem, problem.outputs
        rows = max(256, CHUNK // max(8 * K * K, 1 if problem.sparse else problem.d))
        starts = range(0, problem.n, rows)
        self.chunks = [(problem.X[at : at + rows], torch.tensor(problem.y[at : at + rows])) for at in starts]

    def averages(self, m: np.ndarray, C: np.ndarray) -> Averages:
        K, d, n, l2 = self.problem.outputs, self.problem.d, self.problem.n, self.problem.l2
        pairs, blocks = list(zip(*np.tril_indices(K), strict=True)), C.reshape(K, d, K, d)
        loss, centre, g, sums = 0.0, 0.0, np.zeros((K, d)), np.zeros((2, K, d, K, d))
        for X, y in self.chunks:
            covariance = np.empty((len(y), K, K))
            for k, j in pairs:
                covariance[:, k, j] = covariance[:, j, k] = forms(X, blocks[k, :, j])
            offsets, weights = quadrature(covariance)
            z = torch.from_numpy(np.ascontiguousarray(offsets + (X @ m.reshape(K, d).T).T))
            values, r, slopes = (each.numpy() for each in derivatives(self.problem.loss, z, y, torch.tensor(weights)))
            totals, weighted = values.sum(1), weights[:, None, None] * r
            loss, centre = loss + weights @ totals / n, centre + totals[len(totals) // 2] / n
            g += weighted.sum(0) @ X / n
            for k, j in pairs:
                sums[0, k, :, j] += gram(X, slopes[k, j])
                sums[1, k, :, j] += gram(X, np.einsum("qi,qi->i", weighted[:, k], r[:, j]))
        for k, j in pairs:
            sums[:, j, :, k] = sums[:, k, :, j]
        (H, second), g = sums.reshape(2, K * d, K * d) / n, g.ravel()
        noise, penalty = second - np.outer(g, g) - H @ C @ H, l2 / 2 * (m @ m)
        return Averages(
            loss + penalty + l2 / 2 * np.trace(C), centre + penalty, g + l2 * m, H + l2 * np.eye(K * d), noise
        )
