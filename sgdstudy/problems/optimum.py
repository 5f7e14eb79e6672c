"""θ* of a linear model, by Newton's method with conjugate gradients. No Hessian is ever built."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg

from sgdstudy.problems.losses import BINARY, MULTINOMIAL, Loss

MAX_NEWTON_STEPS = 200
MAX_CG_STEPS = 2000


class Point(NamedTuple):
    """A θ, shaped [outputs, d], with F, ∇F, and each row's loss, output and residual."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    losses: np.ndarray
    z: np.ndarray
    residual: np.ndarray


class Solution(NamedTuple):
    point: Point
    decrement: float  # ∇FᵀH⁻¹∇F, about twice what F can still fall.
    exists: bool


def evaluate(X: Any, y: np.ndarray, loss: Loss, l2: float, theta: np.ndarray) -> Point:
    z = np.ascontiguousarray((X @ theta.T).T)
    losses, residual = (part.numpy() for part in loss.value_and_residual(torch.tensor(z), torch.tensor(y)))
    value = losses.mean() + l2 / 2 * np.sum(theta**2)
    return Point(theta, float(value), residual @ X / len(y) + l2 * theta, losses, z, residual)


def curvature(loss: Loss, y: np.ndarray, residual: np.ndarray) -> tuple[np.ndarray, Callable[..., Any]]:
    """The diagonal of ∂²ℓ/∂z², and its product with a change of z."""
    if loss.code == MULTINOMIAL:
        p = residual + (np.arange(len(residual))[:, None] == y)
        return p * (1 - p), lambda dz: p * (dz - (p * dz).sum(0))
    weight = abs(residual) * (1 - abs(residual)) if loss.code == BINARY else np.ones_like(residual)
    return weight, lambda dz: weight * dz


def newton_step(X: Any, y: np.ndarray, loss: Loss, l2: float, at: Point, squares: Any, rtol: float) -> Any:
    """Solve H·step = ∇F. `squares` (X², or None) gives Jacobi scaling, which undoes uneven columns."""
    weight, times = curvature(loss, y, at.residual)
    shape, n = at.theta.shape, len(y)

    def hessian(flat: np.ndarray) -> np.ndarray:
        return (times((X @ flat.reshape(shape).T).T) @ X / n).ravel() + l2 * flat

    diagonal = np.ones(at.theta.size) if squares is None else (weight @ squares / n).ravel() + l2
    diagonal[diagonal <= 0] = 1.0
    scale = diagonal**-0.5
    scaled = LinearOperator((len(scale),) * 2, lambda flat: scale * hessian(scale * flat), dtype=float)
    limit = min(MAX_CG_STEPS, 10 * len(scale))
    with np.errstate(all="ignore"):  # Once ∇F is all rounding, it may lie where a singular H is 0.
        step = cg(scaled, scale * at.gradient.ravel(), rtol=rtol, maxiter=limit)[0]
    return (scale * step).reshape(shape) if np.isfinite(step).all() else np.zeros(shape)


def solve(X: Any, y: np.ndarray, loss: Loss, l2: float, outputs: int, precondition: bool) -> Solution:
    squares = X * X if precondition else None
    at = evaluate(X, y, loss, l2, np.zeros((outputs, X.shape[1])))
    scale, last = at.value, np.inf
    for _ in range(MAX_NEWTON_STEPS):
        step = newton_step(X, y, loss, l2, at, squares, rtol=1e-2 if l2 else 1e-6)
        decrement = abs(float(np.sum(step * at.gradient)))
        settled = decrement <= 1e-14 * scale
        if decrement <= 1e-29 * scale or (settled and decrement > last / 2):
            break
        if l2 == 0 and loss.curvature < 1 and decrement < 1e-10:
            # F has all but stopped falling. If Newton still moves the margins, θ is off to infinity.
            dz = X @ step.T
            if np.max(np.ptp(dz, axis=1) if outputs > 1 else abs(dz)) > 0.3:
                return Solution(at, decrement, exists=False)
        for length in 0.5 ** np.arange(40):
            trial = evaluate(X, y, loss, l2, at.theta - length * step)
            if trial.value <= at.value - 1e-4 * length * decrement + 1e-13 * scale:
                break
        else:
            break
        at, last = trial, decrement
    return Solution(at, decrement, exists=True)
