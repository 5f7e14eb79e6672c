"""Plain SGD on a linear model in float64, through the CPU kernels.

Dense ridge runs in the eigenbasis of its Hessian, where most exact metrics cost O(d).
SGD commutes with that rotation, so the path is the same up to rounding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.problems import Linear
from sgdstudy.steppers import cpu_measure, cpu_step
from sgdstudy.steppers.base import ESTIMATES, Chunk, Stepper
from sgdstudy.steppers.plan import CHECKPOINT, Plan


class NumbaStepper(Stepper):
    problem: Linear

    def __init__(self, problem: Linear, plan: Plan, replicas: range) -> None:
        super().__init__(problem, plan, replicas)
        X, star, quadratic = problem.X, problem.solution.point.theta.ravel(), problem.quadratic
        self.basis = torch.from_numpy(quadratic.basis) if quadratic else None
        self.rotated = bool(quadratic) and not problem.sparse
        if quadratic:
            self.form = (star @ quadratic.basis, *quadratic[1:], problem.constants.variance_at_optimum)
        if self.rotated:
            X, star = problem.rotated_rows, self.form[0]
        if problem.sparse:
            data = np.empty((0, 0)), X.indptr.astype(np.uint64), X.indices.astype(np.uint32), X.data.copy()
        else:
            data = X, np.empty(0, np.uint64), np.empty(0, np.uint32), np.empty(0)
        self.model = problem.loss.code, data, problem.row_table, star, problem.l2
        self.state = self.theta.numpy(), self.total.numpy(), self.keys.numpy()
        self.kept = np.empty((3, max(1, self.room // self.theta.numel()), *self.theta.shape))

    def longest_chunk(self, batch: int) -> int:
        return self.plan.steps  # The kernel draws its own rows.

    def parameters(self, theta: Tensor) -> Tensor:
        return theta @ self.basis.T if self.rotated and self.basis is not None else theta

    def state_dict(self) -> dict[str, Any]:
        """The rotated state goes along, for a resume that is exact to the bit."""
        own = super().state_dict()
        plain = {name: self.parameters(value) for name, value in own.items()}
        return plain | {"rotated": own, "basis": self.basis} if self.rotated else own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.rotated and self.basis is not None:
            same = "basis" in state and torch.equal(state["basis"], self.basis)
            state = state["rotated"] if same else {key: state[key] @ self.basis for key in ("theta", "total")}
        super().load_state_dict(state)

    def step(self, start: int, stop: int) -> Chunk:
        plan, keep = self.plan, self.plan.keep[start:stop]
        measured, checkpoints = np.count_nonzero(keep), np.count_nonzero(keep == CHECKPOINT)
        estimates = np.empty((len(ESTIMATES), stop - start, len(self.theta)))
        chunk = estimates, self.kept[0, :measured], self.kept[1, :measured], self.kept[2, :checkpoints]
        batches = start, int(plan.position[start]), int(plan.batch[start]), plan.sampler.layout
        cpu_step.advance(self.model, self.state, batches, plan.lr[start:stop], keep, chunk)
        return Chunk(*map(torch.from_numpy, chunk))

    def exact(self, iterates: Tensor, directions: Tensor) -> dict[str, Tensor]:
        f_star = self.problem.constants.f_star
        if self.basis is not None:
            out = np.empty((len(cpu_measure.EXACT), len(iterates)))
            both = [iterates, directions if len(directions) else iterates]
            theta, g = (each.numpy() if self.rotated else (each @ self.basis).numpy() for each in both)
            cpu_measure.closed_form(self.form, theta, g, f_star, out)
        else:
            at_once = max(1, (64 if self.problem.sparse else 128) // self.problem.outputs)
            tiles = [slice(first, first + at_once) for first in range(0, len(iterates), at_once)]
            out = np.hstack([self.full_pass(iterates[tile], directions[tile]) for tile in tiles])
        return dict(zip(cpu_measure.EXACT, torch.from_numpy(out), strict=True))

    def full_pass(self, iterates: Tensor, directions: Tensor) -> np.ndarray:
        out = np.empty((len(cpu_measure.EXACT), len(iterates)))
        cpu_measure.full_pass(
            self.model, iterates.numpy(), directions.numpy(), self.problem.constants.f_star, out
        )
        return out

    def gap(self, iterates: Tensor) -> Tensor:
        return self.exact(iterates, iterates[:0])["suboptimality"]
