"""The exact first and second moments of SGD on ridge, for any steps and batches fixed in advance.

With δ = θ − θ*, m = Eδ, M = Eδδᵀ and e_i = ∇f_i(θ*), in the eigenbasis of H:

    N  = mean (x_iᵀMx_i) x_i x_iᵀ − SMS + K + Kᵀ + mean e_i e_iᵀ,    K = mean (x_iᵀm) x_i e_iᵀ
    m' = (I − ηH)m        M' = (I − ηH)M(I − ηH) + η²φN

A symmetric matrix is held as its upper triangle, times √2 off the diagonal, so that N is a matrix product.
"""

import numpy as np
from scipy.sparse.linalg import eigsh

from sgdstudy.compiled import compiled
from sgdstudy.problems import Linear

MAX_FEATURES = 100
CURVES = (
    "suboptimality",
    "grad_norm_sq",
    "distance_sq",
    "variance",
    "averaged_suboptimality",
    "gap_variance",
    "start_suboptimality",
)


def cost(problem: Linear, steps: int) -> float:
    """Rough nanoseconds to build the moments and follow them for `steps`."""
    packed = problem.d * (problem.d + 1) / 2
    return packed**2 * (problem.n / 20 + packed / 20 + steps / 3) + problem.n * packed * 10 + 50 * steps


class ExactMoments:
    def __init__(self, problem: Linear) -> None:
        assert problem.quadratic is not None
        basis, self.h = problem.quadratic.basis, problem.quadratic.h
        theta, residual = problem.solution.point.theta[0] @ basis, problem.solution.point.residual[0]
        self.i, self.j = i, j = np.triu_indices(problem.d)
        weight = np.where(i == j, 1.0, np.sqrt(2))
        delta = problem.start[0] @ basis - theta
        self.start = np.concatenate([weight * delta[i] * delta[j], delta])
        self.diagonal = np.flatnonzero(i == j)

        self.operator = np.zeros((len(i), len(i) + problem.d + 1))  # N = operator @ (M, m, 1)
        for first in range(0, problem.n, 1024):
            x = problem.X[first : first + 1024] @ basis
            e = residual[first : first + 1024, None] * x + problem.l2 * theta
            outer, mixed = weight * x[:, i] * x[:, j], weight * (x[:, i] * e[:, j] + x[:, j] * e[:, i])
            self.operator += np.column_stack([outer.T @ outer, mixed.T @ x, weight * (e.T @ e)[i, j]]) / problem.n
        s = self.h - problem.l2
        self.operator[np.arange(len(i)), np.arange(len(i))] -= s[i] * s[j]

    def curves(self, lr: np.ndarray, factor: np.ndarray) -> dict[str, np.ndarray]:
        """The expectation of each of CURVES at steps 0 … T."""
        state = np.append(self.start, 1.0)
        rows = follow(self.operator, state, self.h, self.i, self.j, self.diagonal, lr, factor)
        return dict(zip(CURVES, rows, strict=True))

    def linear_parts(self, factor: float) -> tuple[np.ndarray, np.ndarray]:
        """The diagonal U and the matrix B in M' = (I − ηU + η²B)M + forcing."""
        h_i, h_j = self.h[self.i], self.h[self.j]
        return h_i + h_j, np.diag(h_i * h_j) + factor * self.operator[:, : len(h_i)]

    def critical_step(self, factor: float) -> float:
        """The constant step above which M grows without bound: 1/λ_max(U⁻¹B)."""
        U, B = self.linear_parts(factor)
        symmetric = B / np.sqrt(np.outer(U, U))
        if len(U) < 200:
            return float(1 / np.linalg.eigvalsh(symmetric)[-1])
        return float(1 / eigsh(symmetric, k=1, which="LA", v0=np.ones(len(U)), return_eigenvectors=False)[0])

    def floor(self, lr: float, factor: float) -> float:
        """The limit of E F − F* under a constant step below the critical one."""
        U, B = self.linear_parts(factor)
        M = np.linalg.solve(np.diag(U) - lr * B, lr * factor * self.operator[:, -1])
        return float(self.h @ M[self.diagonal] / 2)


def moments(problem: Linear) -> ExactMoments:
    if "moments" not in problem.prepared:
        problem.prepared["moments"] = ExactMoments(problem)
    return problem.prepared["moments"]


@compiled
def follow(
    operator: np.ndarray, state: np.ndarray, h: np.ndarray, i: np.ndarray, j: np.ndarray,
    diagonal: np.ndarray, lr: np.ndarray, factor: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """The averaged iterate needs the diagonals of P = E (Σ earlier δ) δᵀ and W = E (Σ δ)(Σ δ)ᵀ.

    With C = M − mmᵀ, one seed's gap has the variance (Hm)ᵀC(Hm) + tr((HC)²)/2, if δ is Gaussian.
    """
    packed, out, h_i, h_j = len(operator), np.zeros((7, len(lr) + 1)), h[i], h[j]
    N, P, W = np.empty(packed), np.zeros(len(h)), np.zeros(len(h))
    for t in range(len(lr) + 1):
        np.dot(operator, state, N)
        eta = lr[t] if t < len(lr) else 0.0
        for k in range(packed):
            outer = state[packed + i[k]] * state[packed + j[k]] * (1.0 if i[k] == j[k] else np.sqrt(2.0))
            C = state[k] - outer
            out[5, t] += h_i[k] * h_j[k] * C * (outer + C / 2)
        for k in range(len(h)):
            M = state[diagonal[k]]
            W[k] += 2 * P[k] + M
            P[k] = (P[k] + M) * (1 - eta * h[k])
            out[0, t] += h[k] * M / 2
            out[1, t] += h[k] ** 2 * M
            out[2, t] += M
            out[3, t] += N[diagonal[k]]
            out[4, t] += h[k] * W[k] / (2.0 * (t + 1) ** 2)
            out[6, t] += h[k] * state[packed + k] ** 2 / 2
            m = state[packed + k] * (1 - eta * h[k])
            state[packed + k] = 0.0 if abs(m) < 1e-150 else m  # Subnormal numbers would slow each step.
        if t < len(lr):
            for k in range(packed):
                state[k] = (1 - eta * h_i[k]) * (1 - eta * h_j[k]) * state[k] + eta**2 * factor[t] * N[k]
    return out
