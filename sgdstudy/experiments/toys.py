"""Small problems built to show one effect."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sgdstudy.problems import Constants, Problem, Ridge
from sgdstudy.problems.base import Moments, Rows, norm_sq, take

SPREAD = "ridge with curvature on 21 scales"


def spread_curvature(noise: float = 100.0, scales: int = 21) -> Ridge:
    """Ridge with H = diag(1, 1/2, 1/4, …), θ* all ones, and gradient variance `noise` in each coordinate.

    Some direction is always too flat to have converged, so it behaves like a merely convex problem.
    """
    h = np.tile(0.5 ** np.arange(scales), 2)
    X = np.sqrt(scales * h)[:, None] * np.tile(np.eye(scales), (2, 1))
    return Ridge(X, X.sum(1) + np.repeat([1, -1], scales) * np.sqrt(noise / h), l2=0)


class Saddle(Problem):
    """f_i = x²/2 + cos y + ⟨e_i, (x, y)⟩, from (1, 0). F has a saddle at (0, 0) and is least at y = ±π.

    The e_i are (±a, ±b), for noise variances a² and b². `distance_sq` reports y².
    """

    size, sample_cost, sample_width = 2, 10.0, 8
    capturable = True

    def __init__(self, variances: tuple[float, float]) -> None:
        signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        super().__init__(signs * np.sqrt(variances), np.zeros(4))

    @cached_property
    def constants(self) -> Constants:
        return Constants(L=1.0, f_star=-1.0, initial_loss=1.5)

    def initial(self) -> Tensor:
        return torch.tensor([1.0, 0.0], dtype=self.dtype).to(self.device)

    def moments(self, theta: Tensor, rows: Rows) -> Moments:
        (x, y), e = theta.T, take(self.inputs, rows)
        gradients = torch.stack([x, -y.sin()], 1)[:, None] + e
        loss = x**2 / 2 + y.cos() + (e.mean(-2) * theta).sum(1)
        return Moments(loss, gradients.mean(1), norm_sq(gradients).mean(1))

    def exact(self, theta: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        gradient, metrics = super().exact(theta)
        return gradient, metrics | {"distance_sq": theta[:, 1] ** 2}
