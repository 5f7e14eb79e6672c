"""The per-sample losses ℓ(z, y) of linear outputs z, shaped […, outputs, rows], and r = ∂ℓ/∂z."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

SQUARED, BINARY, MULTINOMIAL, OWN = range(4)


@dataclass(frozen=True)
class Loss:
    code: int  # Selects the same formulas in the kernels, which have none for OWN.
    curvature: float  # An upper bound on ∂²ℓ/∂z².
    value_and_residual: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    second: Callable[[Tensor, Tensor], Tensor] | None = None  # ∂²ℓ/∂z², where there is one output.


def squared(z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """ℓ = (z − y)²/2, r = z − y."""
    residual = z - y.unsqueeze(-2)
    return residual.square().squeeze(-2) / 2, residual


def squared_second(z: Tensor, y: Tensor) -> Tensor:
    return torch.ones_like(z)


def binary(z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """ℓ = ln(1 + eᶻ) − yz and r = σ(z) − y, through the margin, so that neither cancels."""
    sign = (1 - 2 * y).unsqueeze(-2)
    against = sign * z
    return torch.nn.functional.softplus(against, threshold=40).squeeze(-2), sign * against.sigmoid()


def binary_second(z: Tensor, y: Tensor) -> Tensor:
    return z.sigmoid() * (-z).sigmoid()


def multinomial(z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """ℓ = −ln softmax(z)_y, r = softmax(z) − onehot(y)."""
    log_p = z.log_softmax(-2)
    label = y.long().unsqueeze(-2).expand(*z.shape[:-2], 1, -1)
    own = log_p.gather(-2, label)
    return -own.squeeze(-2), log_p.exp().scatter(-2, label, own.expm1())


LOSSES = (
    Loss(SQUARED, 1.0, squared, squared_second),
    Loss(BINARY, 0.25, binary, binary_second),
    Loss(MULTINOMIAL, 0.5, multinomial),
)
