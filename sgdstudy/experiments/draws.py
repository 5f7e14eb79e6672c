"""Really draw batches at a frozen θ, through the training sampler, and measure their error."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgdstudy.data.memory import require_memory
from sgdstudy.errors import InputError
from sgdstudy.problems import Problem
from sgdstudy.problems.base import norm_sq
from sgdstudy.sampling import Sampler

GROUPS = 200  # The draws are averaged in groups, which give the errors and the slope's interval.
CROSS_CHECKED = 4
MOST_LINEAR_WEIGHTS = 20_000


class Draws(NamedTuple):
    errors: np.ndarray  # Each group's mean of ‖g − ∇F‖².
    bias_sq: float  # ‖mean g − ∇F‖², over all the draws.
    batches: int


class Frozen:
    """A linear model computes every batch's gradient. A network indexes per-sample gradients found once."""

    def __init__(self, problem: Problem, theta: Tensor) -> None:
        self.problem, self.theta = problem, theta.to(problem.device, problem.dtype)[None]
        gradient, exact = problem.exact(self.theta)
        self.mean, self.variance = gradient - problem.l2 * self.theta, float(exact["variance"])
        self.table = None
        if problem.convex and problem.size > MOST_LINEAR_WEIGHTS:
            raise InputError(
                f"The model has {problem.size:,} weights, and this experiment takes up to "
                f"{MOST_LINEAR_WEIGHTS:,}. Sweep `batch` with the train command instead."
            )
        if not problem.convex:
            require_memory("The per-sample gradients", 8 * problem.n * problem.size, "Lower data.rows.")
            rows = torch.arange(problem.n, device=problem.device)[:, None]
            errors = torch.cat([self.computed(some).to(problem.dtype) for some in rows.split(256)])
            self.table = torch.linalg.qr(errors.T, mode="r").R.T.contiguous()  # The same lengths and angles.

    def computed(self, rows: Tensor) -> Tensor:
        """g − ∇F for each batch in `rows`, from a real pass."""
        return self.problem.moments(self.theta.repeat(len(rows), 1), rows).gradient - self.mean

    def errors(self, rows: Tensor) -> Tensor:
        if self.table is None:
            return self.computed(rows)
        return torch.nn.functional.embedding_bag(rows, self.table, mode="mean")

    def draw(self, sampler: Sampler, batch: int, stream: int) -> Draws:
        """max(2000, 200,000/b) batches: the steps of replica number `stream`."""
        count = -(-max(2000, 200_000 // batch) // GROUPS) * GROUPS
        key = sampler.keys(range(stream, stream + 1)).to(self.problem.device)
        width = self.problem.n if self.table is not None else self.problem.size * (batch + 1)
        squares, total = [], 0.0
        for steps in torch.arange(count, device=key.device).split(max(1, 2**20 // width)):
            rows = sampler.rows(key, steps, steps * batch, batch)[:, 0]
            errors = self.errors(rows)
            squares.append(norm_sq(errors).double())
            total = total + errors.sum(0).double()  # type: ignore[assignment]
        real = norm_sq(self.computed(rows[:CROSS_CHECKED]))
        if not torch.allclose(real, squares[-1][:CROSS_CHECKED], rtol=1e-2, atol=1e-4 * self.variance / batch):
            raise RuntimeError("The stored per-sample gradients disagree with a real backward pass.")
        groups = torch.cat(squares).view(GROUPS, -1).mean(1).cpu().numpy()
        return Draws(groups, float(norm_sq(torch.as_tensor(total) / count)), count)
