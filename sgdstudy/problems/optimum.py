"""θ* of a linear model, by Newton's method with conjugate gradients. No Hessian is ever built."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg

from sgdstudy.problems.losses import BINARY, MULTINOMIAL, OWN, SQUARED, Loss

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
    converged: bool = True


def evaluate(X: Any, y: np.ndarray, loss: Loss, l2: float, theta: np.ndarray) -> Point:
    z = np.ascontiguousarray((X @ theta.T).T)
    losses, residual = (part.numpy() for part in loss.value_and_residual(torch.tensor(z), torch.tensor(y)))
    value = losses.mean() + l2 / 2 * np.sum(theta**2)
    return Point(theta, float(value), residual @ X / len(y) + l2 * theta, losses, z, residual)


def curvature(
    loss: Loss, y: np.ndarray, at: Point, damping: float, dtype: Any
) -> tuple[np.ndarray, Callable[..., Any]]:
    """The diagonal of ∂²ℓ/∂z², and its product with a change of z, all as [rows, outputs]."""
    residual = at.residual
    if loss.code == MULTINOMIAL:
        p = np.ascontiguousarray(residual.T + (y[:, None] == np.arange(len(residual))), dtype)
        return p * (1 - p), lambda dz: p * (dz - np.einsum("nk,nk->n", p, dz)[:, None])
    weight = abs(residual.T) * (1 - abs(residual.T)) if loss.code == BINARY else np.ones_like(residual.T)
    if loss.code == OWN and loss.second:  # It may be 0 on every row, as Huber's is far from θ*.
        weight = loss.second(torch.tensor(at.z), torch.tensor(y)).numpy().T.clip(min=0) + damping * loss.curvature
    weight = weight.astype(dtype)
    return weight, lambda dz: weight * dz


def newton_step(
    X: Any, y: np.ndarray, loss: Loss, l2: float, at: Point, squares: Any, rtol: float, damping: float
) -> np.ndarray:
    """Solve H·step = ∇F in X's precision. `squares` (X², or None) gives a diagonal preconditioner."""
    weight, times = curvature(loss, y, at, damping, X.dtype)
    shape, n, length = at.theta.T.shape, len(y), np.linalg.norm(at.gradient)

    def hessian(flat: np.ndarray) -> np.ndarray:
        return (X.T @ (times(X @ flat.reshape(shape)) / n)).ravel() + shift * flat

    # Scaling in full would scatter the many eigenvalues that a penalty leaves at l2.
    diagonal = np.ones(at.theta.size, X.dtype) if squares is None else 0.01 * (squares.T @ weight / n).ravel() + l2
    diagonal[diagonal <= 0] = 1.0
    # Collinear columns make H singular, and rounding in ∇F would then send θ far along their null space.
    shift = l2 or (0.0 if squares is None else 1e-12 * diagonal)
    H, M = (LinearOperator((len(diagonal),) * 2, f, dtype=X.dtype) for f in (hessian, lambda v: v / diagonal))
    with np.errstate(all="ignore"):  # Once ∇F is all rounding, it may lie where a singular H is 0.
        unit = (at.gradient.T / length).ravel().astype(X.dtype)
        step = cg(H, unit, rtol=rtol, maxiter=min(MAX_CG_STEPS, 10 * len(diagonal)) if length else 1, M=M)[0]
    return length * step.reshape(shape).T.astype(float) if np.isfinite(step).all() else np.zeros_like(at.theta)


def line_search(point: Callable[[np.ndarray], Point], at: Point, step: np.ndarray, slack: float) -> list[Point]:
    """The full step and the first of its halves that lowers F enough; empty if none does."""
    full, fall = point(at.theta - step), 1e-4 * np.sum(step * at.gradient)
    for length in 0.5 ** np.arange(40):
        trial = full if length == 1 else point(at.theta - length * step)
        if trial.value <= at.value - length * fall + slack:
            return [full, trial]
    return []


def solve(X: Any, y: np.ndarray, loss: Loss, l2: float, start: np.ndarray, precondition: bool) -> Solution:
    point = partial(evaluate, X, y, loss, l2)
    at, outputs = point(start), len(start)
    first_slope, last, blend, damping = np.linalg.norm(at.gradient) or 1.0, np.inf, at.residual, 1.0
    scale = max(abs(at.losses).mean(), (at.residual**2).mean() / (2 * loss.curvature))
    unit = np.sqrt(scale / loss.curvature) / 2 if loss.code == OWN else 1.0  # A large change of z.
    # A large, well-conditioned problem gets its Newton directions in float32. F and ∇F never are.
    quick = X.size * outputs > 10**7 and l2 > 1e-6 * (X * X).sum() / len(y)
    rows = X.astype(np.float32) if quick else X
    squares = rows * rows if precondition else None
    for _ in range(MAX_NEWTON_STEPS):
        # Far from θ* a rough solve is cheaper, and overshoots less.
        rough = float(np.clip((np.linalg.norm(at.gradient) / first_slope) ** 0.25, 1e-2, 0.5))
        if not l2:  # With no preconditioner, do not solve for what is only rounding.
            rough = 1e-6 if precondition else min(0.9, 1e-6 + 1e-14 * first_slope / (np.linalg.norm(at.gradient) or 1))
        step = newton_step(rows, y, loss, l2, at._replace(residual=blend), squares, rough, damping)
        decrement = abs(float(np.sum(step * at.gradient)))
        if decrement <= (1e-20 if quick else 1e-29) * scale or last / 2 < decrement <= 1e-18 * scale:
            break
        if l2 == 0 and loss.code != SQUARED and decrement < 1.5e-10 * scale:
            # F has all but stopped falling. If Newton still moves the margins, θ is off to infinity.
            dz = X @ step.T
            if np.max(np.ptp(dz, axis=1) if outputs > 1 else abs(dz)) > 0.3 * unit:
                return Solution(at, decrement, exists=False)
        if not (found := line_search(point, at, step, slack=1e-13 * scale)):
            break
        (full, at), last = found, decrement
        damping = max(damping / 10, 1e-14) if full is at else min(10 * damping, 1.0)
        # A long row that is well classified has no curvature, until a step flips it. So H is taken at
        # probabilities that remember where the full steps led. That fades once those are accepted.
        blend = at.residual + (0.2 if l2 else 0) * ((blend + full.residual) / 2 - at.residual)
    return Solution(at, decrement, exists=True, converged=decrement <= 1e-10 * scale)
