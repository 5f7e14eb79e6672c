"""A user's own convex loss of a linear prediction, differentiated by autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.errors import InputError, first_line, require_number
from sgdstudy.problems.linear import Linear
from sgdstudy.problems.losses import OWN, Loss
from sgdstudy.problems.placed_loss import FollowOutputs

Elementwise = Callable[[Tensor, Tensor], Tensor]
TESTED_ROWS, GRID, ZOOMS = 1024, 65, 4


def derivatives(function: Elementwise, z: Tensor, y: Tensor, order: int) -> list[Tensor]:
    """ℓ and its first `order` derivatives in z. Each ℓ depends on its own z alone, so one pass gives them all."""
    with torch.enable_grad(), FollowOutputs(z):
        at = z.detach().requires_grad_()
        found = [function(at, y.expand_as(at))]
        for left in reversed(range(order)):
            flat = not found[-1].requires_grad
            found += [torch.zeros_like(at)] if flat else torch.autograd.grad(found[-1].sum(), at, create_graph=left > 0)
    return [each.detach() + 0 for each in found]  # Autograd's zeros have no memory until they are used.


def value_and_residual(function: Elementwise, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if z.requires_grad:  # An ordinary module's loss, which its own backward pass differentiates.
        with FollowOutputs(z):
            return function(z[..., 0, :], y), z
    value, residual = derivatives(function, z[..., 0, :], y, 1)
    return value, residual.unsqueeze(-2)


def second_derivative(function: Elementwise, z: Tensor, y: Tensor) -> Tensor:
    return derivatives(function, z, y, 2)[2]


def require_true_slopes(z: Tensor, value: Tensor, residual: Tensor) -> None:
    """A convex ℓ rises between two points by an amount that lies between ℓ′·Δz at the one and at the other."""
    change, run = value.diff(), z.diff()
    rounding = 1e-9 * ((value.abs() + (residual * z).abs()).nan_to_num(posinf=0).amax(1, keepdim=True) + 1)
    wrong = (change < residual[:, :-1] * run - rounding) | (change > residual[:, 1:] * run + rounding)
    if (wrong := wrong & change.isfinite()).any():
        raise InputError(
            f"Near z = {z[:, 1:][wrong][0]:.4g} the loss changes at the rate {(change / run)[wrong][0]:.4g}, but its "
            f"gradient is {residual[:, 1:][wrong][0]:.4g}. Compute all of it from z, with no detach, NumPy or jump."
        )


class LinearModel(Linear):
    """F = mean loss(x_iᵀθ, y_i) + (l2/2)‖θ‖², with X and y used as given.

    `loss(z, y)` is elementwise PyTorch code, smooth and convex in z. `curvature` bounds its second derivative.
    """

    classify = False

    def __init__(
        self,
        X: Any,
        y: Any,
        loss: Elementwise,
        curvature: float,
        l2: float = 0.1,
        heldout: tuple[Any, Any] | None = None,
        initial: Any = None,
    ) -> None:
        super().__init__(X, y, l2, heldout, initial)
        bound = require_number("problem.curvature", curvature)
        self.loss = Loss(OWN, bound, partial(value_and_residual, loss), partial(second_derivative, loss))
        self.function, self.capturable = loss, False
        start = self.X @ self.start[0]
        self.require_elementwise(torch.tensor(start), torch.tensor(self.y))
        self.require_curvature(start)
        if not (self.solution.converged and np.isfinite(self.constants.f_star)):
            self.require_curvature(np.concatenate([start, self.y]))
            raise InputError("F has no least value that could be found. Check the loss's sign, or raise problem.l2.")
        self.require_curvature(np.concatenate([start, self.solution.point.z[0]]))

    @property
    def built_in(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        name = getattr(getattr(self.function, "func", self.function), "__name__", type(self.function).__name__)
        return super().settings() | {"loss": name, "curvature": self.loss.curvature}

    def require_elementwise(self, z: Tensor, y: Tensor) -> None:
        try:
            whole, first = (derivatives(self.function, z[:rows], y[:rows], 2)[0] for rows in (None, 1))
        except (RuntimeError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"loss(z, y) fails on tensors: {first_line(error)}. Give a function written in PyTorch."
            ) from error
        if whole.shape != z.shape or not torch.allclose(whole[:1], first, equal_nan=True):
            raise InputError(
                f"loss(z, y) gives shape {tuple(whole.shape)} for z of shape {tuple(z.shape)}, or mixes its entries. "
                "It must give each row's own loss: use reduction='none'."
            )
        if not whole.isfinite().all():
            raise InputError("loss(z, y) is not finite at θ_0. Give another start as initial=.")

    def require_curvature(self, outputs: np.ndarray) -> None:
        """Take slopes of ℓ′ over the range of `outputs`, and close in on each row's steepest, which finds kinks too."""
        reach = np.ptp(outputs) / 2 + 1e-3 * np.std(self.y) or 1.0
        rows = np.argsort(self.y)[np.linspace(0, self.n - 1, min(self.n, TESTED_ROWS)).astype(int)]
        y, limit = torch.tensor(self.y[rows])[:, None], self.loss.curvature
        low, high = torch.full_like(y, outputs.min() - reach), torch.full_like(y, outputs.max() + reach)
        for _ in range(ZOOMS):
            z = low + (high - low) * torch.linspace(0, 1, GRID, dtype=y.dtype)
            value, residual = derivatives(self.function, z, y, 1)
            rise, run = residual.diff().nan_to_num(0.0), z.diff()
            rounding = 1e-12 * (residual[:, 1:].abs() + limit * z[:, 1:].abs() + limit * y.abs())
            if (falls := rise < -rounding).any():
                raise InputError(f"The loss is not convex near z = {z[:, 1:][falls][0]:.4g}. Use Network for it.")
            if (steep := rise > limit * run * (1 + 1e-6) + rounding).any():
                slope = (rise / run).where(steep, 0).max()
                raise InputError(
                    f"curvature={limit:g} is refuted: the loss's second derivative reaches at least {slope:.4g} near "
                    f"z = {z[:, 1:][steep][0]:.4g}. Give a true bound, and smooth any kink, which has none."
                )
            require_true_slopes(z, value, residual)
            steepest = rise.argmax(1, keepdim=True)
            low, high = z.gather(1, steepest), z.gather(1, steepest + 1)
