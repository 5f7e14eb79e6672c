"""The definition of a step. It serves every problem, optimiser and device."""

from typing import Any

import torch
from torch import Tensor

from sgdstudy.plan import SNAPSHOT, Plan
from sgdstudy.problems import Problem
from sgdstudy.problems.base import norm_sq
from sgdstudy.steppers.base import Chunk, Stepper, with_spread
from sgdstudy.steppers.cuda.graphs import StepGraph
from sgdstudy.steppers.optimizers import Optimizer


class TorchStepper(Stepper):
    def __init__(self, problem: Problem, plan: Plan, replicas: range, optimizer: Optimizer) -> None:
        super().__init__(problem, plan, replicas)
        self.optimizer = optimizer.attach(problem, self.theta)
        self.lr = torch.tensor(plan.lr, dtype=problem.dtype).to(problem.device)
        self.replays = problem.device.type == "cuda" and problem.capturable and optimizer.plain
        self.replay: StepGraph | None = None

    def update(self, rows: Tensor, lr: Any, step: int = 0) -> tuple[Tensor, Tensor]:
        """One update of every replica. Returns its direction and estimates."""
        gradient, estimates = self.problem.batch_statistics(self.theta, rows)
        direction = self.optimizer.direction(gradient, rows, step)
        if self.problem.convex:
            self.total += self.theta
        self.optimizer.update(direction, rows, lr)
        return direction, estimates

    def replayer(self, rows: Tensor, lr: Tensor) -> StepGraph:
        """A graph holds one batch size, so a new stage of `staged_batch` gets a new one."""
        if self.replay is None or self.replay.rows.shape[1:] != rows.shape[1:]:
            self.replay = None  # Frees the old graph's memory first.
            capacity = min(self.longest_chunk(rows.shape[2]), self.plan.steps)
            self.replay = StepGraph(self.update, [self.theta, self.total], rows[0], lr[0], capacity)
        self.replay.load(rows, lr)
        return self.replay

    def step(self, start: int, stop: int) -> Chunk:
        rows, keep = self.plan.rows(self.keys, start, stop), self.plan.keep[start:stop].tolist()
        replay = self.replayer(rows, self.lr[start:stop]) if self.replays else None
        iterates, directions = self.theta.new_empty((2, len(keep) - keep.count(0), *self.theta.shape))
        totals = self.total.new_empty((keep.count(SNAPSHOT), *self.total.shape))
        estimates, measured, snapshots = [], 0, 0
        for t, lr in enumerate(self.plan.lr[start:stop].tolist()):
            if keep[t]:
                iterates[measured] = self.theta
            if keep[t] == SNAPSHOT:
                totals[snapshots] = self.total
                snapshots += 1
            if replay:
                direction = replay.step()
            else:
                direction, estimate = self.update(rows[t], lr, start + t)
                estimates.append(estimate)
            if keep[t]:
                directions[measured] = direction
                measured += 1
        stacked = replay.estimates[:, : len(keep)] if replay else torch.stack(estimates, 1)
        self.direction = direction
        return Chunk(with_spread(stacked), iterates, directions, totals)

    def heading_sq(self, chunk: Chunk) -> Tensor | None:
        heading = self.optimizer.heading(self.direction, self.optimizer.memory())
        return None if heading is None else norm_sq(heading)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.optimizer.load_state_dict(state.get("optimizer", []))
