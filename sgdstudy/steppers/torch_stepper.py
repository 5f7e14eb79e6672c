"""The definition of a step. It serves every problem, optimiser and device."""

from typing import Any

import torch
from torch import Tensor

from sgdstudy.plan import SNAPSHOT, Plan
from sgdstudy.problems import Problem
from sgdstudy.problems.base import norm_sq
from sgdstudy.readings import to_device_of
from sgdstudy.steppers.base import Chunk, Stepper, with_spread
from sgdstudy.steppers.cuda.graphs import StepGraph
from sgdstudy.steppers.optimizers import SVRG, Optimizer


def replays(problem: Problem, optimizer: Optimizer, device: torch.device) -> bool:
    """Whether a step is a CUDA graph. SVRG's steps are not all alike."""
    return device.type == "cuda" and problem.capturable and optimizer.built_in and not isinstance(optimizer, SVRG)


class TorchStepper(Stepper):
    def __init__(self, problem: Problem, plan: Plan, replicas: range, optimizer: Optimizer) -> None:
        super().__init__(problem, plan, replicas)
        self.optimizer = optimizer.attach(problem, self.theta)
        self.replays = replays(problem, optimizer, problem.device)
        self.replay: StepGraph | None = None

    def update(self, rows: Tensor, rates: Any, step: int = 0) -> tuple[Tensor, Tensor]:
        """One update of every replica, with a row of `Optimizer.rates`. Returns its direction and estimates."""
        gradient, estimates = self.problem.batch_statistics(self.theta, rows)
        direction = self.optimizer.direction(gradient, rows, step)
        if self.problem.convex:
            self.total += self.theta
        lr, *gains = rates
        if self.optimizer.built_in:
            self.heading = self.optimizer.steer(direction, *gains)
            self.optimizer.descend(self.heading, lr)
        else:
            self.optimizer.update(direction, rows, lr)
            self.heading = direction
        return direction, estimates

    def replayer(self, rows: Tensor, rates: Tensor) -> StepGraph:
        """A graph holds one batch size, so a new stage of `staged_batch` gets a new one."""
        if self.replay is None or self.replay.rows.shape[1:] != rows.shape[1:]:
            self.replay = None  # Frees the old graph's memory first.
            capacity = min(self.longest_chunk(rows.shape[2]), self.plan.steps)
            state = [self.theta, self.total, self.optimizer.memory]
            self.replay = StepGraph(self.update, state, rows[0], rates[0], capacity)
        self.replay.load(rows, rates)
        return self.replay

    def step(self, start: int, stop: int) -> Chunk:
        rows, keep = self.plan.rows(self.keys, start, stop), self.plan.keep[start:stop].tolist()
        rates = self.optimizer.rates(self.plan.lr[start:stop], start)
        replay = self.replayer(rows, to_device_of(rates, self.theta).to(self.theta.dtype)) if self.replays else None
        iterates, directions = self.theta.new_empty((2, len(keep) - keep.count(0), *self.theta.shape))
        totals = self.total.new_empty((keep.count(SNAPSHOT), *self.total.shape))
        estimates, measured, snapshots = [], 0, 0
        for t, rate in enumerate(rates.tolist()):
            if keep[t]:
                iterates[measured] = self.theta
            if keep[t] == SNAPSHOT:
                totals[snapshots] = self.total
                snapshots += 1
            if replay:
                direction = replay.step()
            else:
                direction, estimate = self.update(rows[t], rate, start + t)
                estimates.append(estimate)
            if keep[t]:
                directions[measured] = direction
                measured += 1
        stacked = replay.estimates[:, : len(keep)] if replay else torch.stack(estimates, 1)
        return Chunk(with_spread(stacked), iterates, directions, totals)

    def heading_sq(self, chunk: Chunk) -> Tensor | None:
        rule = self.optimizer
        heading = self.heading if rule.built_in else rule.checked_heading(self.heading, rule.torch_memory())
        return None if heading is None else norm_sq(heading)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.optimizer.load_state_dict(state.get("optimizer", []))
