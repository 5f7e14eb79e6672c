"""Ridge and logistic regression. θ is an [outputs, d] matrix, flattened.

With z_i = θx_i and r_i = ∂ℓ/∂z_i:  ∇ℓ_i = r_i x_iᵀ  and  ‖∇ℓ_i‖² = ‖r_i‖²‖x_i‖².
"""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from sgdstudy.errors import InputError
from sgdstudy.problems import optimum, spectrum
from sgdstudy.problems.base import Constants, Moments, Problem, Rows, checked_splits, norm_sq, take
from sgdstudy.problems.features import features
from sgdstudy.problems.losses import BINARY, LOSSES, MULTINOMIAL, SQUARED

EPSILON = float(np.finfo(float).eps)
NO_MINIMISER = (
    "F has no minimiser: with no penalty, some rows are separable and θ grows for ever. F* is the "
    "infimum, and there is no distance to θ*. Set problem.l2 above 0 to get one."
)


def checked_start(initial: Any, size: int) -> np.ndarray:
    try:
        given = initial.detach().cpu() if isinstance(initial, Tensor) else 0.0 if initial is None else initial
        start = np.broadcast_to(np.asarray(given, float).ravel(), size).copy()
    except (TypeError, ValueError):
        start = np.array(np.nan)
    if not np.isfinite(start).all():
        raise InputError(f"problem.initial={initial!r:.60} is no start. Give {size} finite numbers, or one for all.")
    return start


class Linear(Problem):
    convex = True
    classify: bool

    def __init__(
        self, X: Any, y: Any, l2: float = 0.1, heldout: tuple[Any, Any] | None = None, initial: Any = None
    ) -> None:
        X, y, heldout = checked_splits(X, y, heldout, self.classify)
        if X.ndim != 2 or y.ndim != 1:
            raise InputError(
                f"X has shape {X.shape} and y {y.shape}. A linear model needs X as rows × features and "
                "one target a row: reshape them."
            )
        self.sparse = scipy.sparse.issparse(X)
        X = X.astype(float, copy=False) if self.sparse else np.require(X, float, ["C", "W"])
        super().__init__(X, y.astype(float), l2, heldout)
        classes = int(max(y.max(), heldout[1].max() if heldout else 0)) + 1 if self.classify else 0
        self.loss = LOSSES[SQUARED if not self.classify else BINARY if classes == 2 else MULTINOMIAL]
        self.outputs, self.d = (classes if classes > 2 else 1), X.shape[1]
        self.size = self.outputs * self.d
        self.theta_0 = checked_start(initial, self.size)
        self.row_sq = (X * X).sum(axis=1) if self.sparse else np.einsum("ij,ij->i", X, X)
        if not 0 < self.row_sq.max() < 1e100:
            raise InputError(
                f"The longest row of X has ‖x‖² = {self.row_sq.max():.3g}. It must be above 0 and below "
                "1e100: rescale the features."
            )
        per_row = X.nnz / self.n if self.sparse else self.d
        self.sample_cost = 5 + self.outputs * (3 + per_row * (1.5 if self.sparse else 0.3))
        self.sample_width = self.outputs * 4
        steps = ("moments", "batch_statistics", "exact")
        self.usual_steps = all(getattr(type(self), name) is getattr(Linear, name) for name in steps)  # As kernels have.
        self.capturable = not self.sparse and self.usual_steps
        self.prepared: dict[str, Any] = {}  # What steppers derive from the data, for every copy to share.

    def initial(self) -> Tensor:
        return torch.tensor(self.theta_0, dtype=self.dtype).to(self.device)

    @cached_property
    def start(self) -> np.ndarray:
        """θ_0 as [outputs, d]. Every constant follows it, also where a subclass overrides `initial`."""
        return self.initial().detach().cpu().double().numpy().reshape(self.outputs, self.d)

    def settings(self) -> dict[str, Any]:
        start = self.start.ravel()
        shown = start if self.size <= 100 else hashlib.sha256(start.tobytes()).hexdigest()[:16]
        return super().settings() | ({"initial": shown} if start.any() else {})

    @cached_property
    def eigen(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The eigenvalues and eigenvectors of XᵀX/n, where that matrix is small."""
        return np.linalg.eigh(spectrum.gram(self.X)) if self.d <= spectrum.MAX_DENSE_WIDTH else None

    @cached_property
    def solution(self) -> optimum.Solution:
        """Where many θ minimise F, the nearest to θ_0: SGD moves only within the span of the rows."""
        narrow = self.d <= spectrum.MAX_DENSE_WIDTH
        arguments = self.X, self.y, self.loss, self.l2
        with threadpool_limits(1, "openmp"):  # Idle PyTorch threads would spin against NumPy's.
            first = 0 * self.start if narrow or self.l2 > 0 else self.start
            found = optimum.solve(*arguments, first, precondition=narrow or self.l2 > 0)
        if self.l2 > 0 or not narrow:
            return found
        null = spectrum.null_space(spectrum.gram(self.X))
        move = found.point.theta - self.start
        move -= move @ null @ null.T
        move -= move.mean(0) if self.outputs > 1 else 0
        return found._replace(point=optimum.evaluate(*arguments, self.start + move))

    @property
    def optimum(self) -> np.ndarray | None:
        """θ*, as [d] or [classes, d]; None if F has no minimiser."""
        theta = self.solution.point.theta
        return None if not self.solution.exists else theta if self.outputs > 1 else theta[0]

    @cached_property
    def constants(self) -> Constants:
        at, decrement, exists, _ = self.solution
        top = self.eigen[0][-1] if self.eigen else spectrum.largest_eigenvalue(self.X)
        mu, notes = self.l2, []
        if self.is_quadratic and self.eigen and self.eigen[0][0] > self.d * EPSILON * top:
            mu += self.eigen[0][0]
        if not exists:
            notes.append(NO_MINIMISER)
        elif mu == 0:
            notes.append(
                "With no penalty F is not known to be strongly convex: μ = 0, θ* is the minimiser "
                "nearest θ_0, and the error of F* is Newton's estimate, not a bound."
            )
        # F − F* ≤ ‖∇F‖²/(2μ), and F itself is rounded.
        error = np.sum(at.gradient**2) / (2 * mu) if mu > 0 else 2 * decrement
        second = (at.residual**2).sum(0) @ self.row_sq / self.n
        variance = max(0.0, float(second - np.sum((at.gradient - self.l2 * at.theta) ** 2)))
        return Constants(
            L=float(self.loss.curvature * top + self.l2),
            L_max=float(self.loss.curvature * self.row_sq.max() + self.l2),
            mu=float(mu),
            f_star=at.value,
            f_star_error=float(error + 4 * EPSILON * abs(at.value)),
            variance_at_optimum=variance if exists else None,
            initial_distance_sq=float(np.sum((at.theta - self.start) ** 2)) if exists else None,
            initial_loss=optimum.evaluate(self.X, self.y, self.loss, self.l2, self.start).value,
            notes=tuple(notes),
        )

    @cached_property
    def quadratic(self) -> spectrum.Quadratic | None:
        """Ridge's closed form, unless a pass over the data is cheaper, or H is too near singular."""
        if not self.is_quadratic or self.eigen is None or self.d**2 > 4 * self.X.size:
            return None
        s, basis = self.eigen
        if s[0] + self.l2 < 1e-7 * s[-1]:
            return None
        return spectrum.quadratic(self.X, self.row_sq, self.solution.point.residual[0], s, basis, self.l2)

    @cached_property
    def row_table(self) -> np.ndarray:
        """For each row: y, ‖x‖², and the tangent of ℓ at θ*, which is ℓ* − ⟨r*, z*⟩ and r*."""
        at = self.solution.point
        intercept = at.losses - (at.residual * at.z).sum(0)
        return np.ascontiguousarray(np.column_stack([self.y, self.row_sq, intercept, at.residual.T]))

    @property
    def exact_cost(self) -> float:
        return 50 + self.d**2 / 20 if self.quadratic else self.n * self.sample_cost / 3

    def tile(self, replicas: int) -> tuple[int, int]:
        if self.sparse:
            return max(1, 2**23 // (self.n * self.sample_width + self.size)), self.n
        return super().tile(replicas)

    def to(self, device: torch.device, dtype: torch.dtype) -> Any:
        _ = self.quadratic, self.row_table, self.start  # Solved once, and shared by each copy.
        return super().to(device, dtype)

    def load_tensors(self) -> None:
        self.features = features(self.X, self.device, self.dtype)
        self.table = torch.as_tensor(self.row_table).to(self.device, self.dtype)
        self.theta_star = torch.as_tensor(self.solution.point.theta.ravel()).to(self.device)
        if self.quadratic:
            self.closed_form = spectrum.Quadratic(*(torch.tensor(a).to(self.device) for a in self.quadratic))
        if self.heldout_data:
            self.heldout_features = features(self.heldout_data[0], self.device, self.dtype)
            self.heldout_y = torch.tensor(self.heldout_data[1]).to(self.device, self.dtype)

    def moments(self, theta: Tensor, rows: Rows) -> Moments:
        z, pullback = self.features.outputs(theta.view(-1, self.outputs, self.d), rows)
        table = take(self.table, rows).mT
        losses, residual = self.loss.value_and_residual(z, table[..., 0, :])
        loss = losses.mean(-1)
        gradient = pullback(residual).flatten(1).div_(z.shape[-1])
        second = (residual.square().sum(1) * table[..., 1, :]).mean(-1)
        if isinstance(rows, slice):
            return Moments(loss, gradient, second)
        if not self.is_quadratic:
            gap = loss - (table[:, 2] + (table[:, 3:] * z).sum(1)).mean(-1)
        else:
            gap = norm_sq(residual[:, 0] - table[:, 3]) / (2 * z.shape[-1])
        gap.add_(norm_sq(theta - self.theta_star), alpha=self.l2 / 2)
        return Moments(loss, gradient, second, gap)

    def exact(self, theta: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.quadratic:
            return super().exact(theta)
        (basis, h, noise, cross), constants = self.closed_form, self.constants
        delta = (theta - self.theta_star) @ basis
        slope, gap = h * delta, delta.square() @ h / 2
        variance = ((delta @ noise + 2 * cross) * delta).sum(1) + (constants.variance_at_optimum or 0)
        metrics = {"loss": gap + constants.f_star, "suboptimality": gap, "distance_sq": norm_sq(delta)}
        return slope @ basis.T, metrics | {"grad_norm_sq": norm_sq(slope), "variance": variance.clamp(min=0)}

    def heldout(self, theta: Tensor) -> dict[str, Tensor]:
        y, parts = self.heldout_y, []
        for some in theta.split(max(1, 2**23 // (len(y) * self.outputs))):
            z, _ = self.heldout_features.outputs(some.view(-1, self.outputs, self.d), slice(None))
            guess = z.argmax(1) if self.outputs > 1 else z[:, 0] > 0
            losses, _ = self.loss.value_and_residual(z, y)
            parts.append(torch.stack([losses.mean(1), (guess == y).to(z.dtype).mean(1)]))
        loss, accuracy = torch.cat(parts, dim=1)
        return {"heldout_loss": loss} | ({"heldout_accuracy": accuracy} if self.classify else {})

    def as_module(self) -> torch.nn.Module:
        module = torch.nn.utils.skip_init(torch.nn.Linear, self.d, self.outputs, bias=False, dtype=self.dtype)
        module.weight.data.copy_(torch.from_numpy(self.start))
        return module

    def summed_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.loss.value_and_residual(outputs.T, y)[0].sum()

    def batch_tensors(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        x = self.X[rows.numpy()]
        x, y = x.toarray() if self.sparse else x, self.y[rows.numpy()]
        return torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype)


class Ridge(Linear):
    """ℓ_i = (x_iᵀθ − y_i)²/2. X is used as given: add a column of ones for an intercept."""

    classify = False
    is_quadratic = True


class Logistic(Linear):
    """Cross-entropy: one output for two classes, and one for each class when there are more."""

    classify = True
