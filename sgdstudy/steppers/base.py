"""A stepper holds some replicas' parameters, and advances and measures them a chunk at a time.

A chunk is as long as its kept iterates fit a CPU's cache, or a share of a GPU's memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgdstudy.plan import MEASURED, SNAPSHOT, Plan
from sgdstudy.problems import Problem
from sgdstudy.problems.base import norm_sq
from sgdstudy.readings import spread, step_taken

ESTIMATES = ("batch_loss", "batch_grad_norm_sq", "variance_estimate", "suboptimality_estimate")


class Piece(NamedTuple):
    """Several metrics in one tensor, which runs over them, then over steps, then over replicas."""

    names: tuple[str, ...]
    values: Tensor

    @classmethod
    def of(cls, metrics: dict[str, Tensor]) -> "Piece":
        return cls(tuple(metrics), torch.stack([values.double() for values in metrics.values()]))


class Chunk(NamedTuple):
    estimates: Tensor  # [ESTIMATES, updates, replicas], with mean ‖g_j − g‖² in place of V̂
    iterates: Tensor  # θ_τ at the measured steps, [steps, replicas, parameters]
    directions: Tensor  # g_τ at the same steps
    totals: Tensor  # θ_0 + … + θ_{τ−1} at the snapshots


def with_spread(statistics: Tensor) -> Tensor:
    """`Chunk.estimates` from the rows of `Problem.batch_statistics`."""
    return torch.cat([statistics[:2], spread(statistics[2:3], statistics[3:4]), statistics[4:]])


class Stepper:
    def __init__(self, problem: Problem, plan: Plan, replicas: range) -> None:
        self.problem, self.plan = problem, plan
        self.keys = plan.sampler.keys(replicas).to(problem.device)
        self.theta = problem.initial().to(problem.device, problem.dtype).repeat(len(replicas), 1)
        self.total = torch.zeros_like(self.theta, dtype=torch.float64)
        self.room = 2**18 if problem.device.type == "cpu" else 2**25  # Numbers in a chunk's arrays.

    def step(self, start: int, stop: int) -> Chunk:
        """Make updates start … stop − 1, which share one batch size."""
        raise NotImplementedError

    def exact(self, iterates: Tensor, directions: Tensor) -> Piece:
        gradient, metrics = self.problem.exact(iterates)
        return Piece.of(metrics | {"batch_variance": norm_sq(gradient.sub_(directions))})

    def heading_sq(self, chunk: Chunk) -> Tensor | None:
        """‖v‖², where the chunk's one update was meant to be θ ← θ − ηv. None if the rule is not known."""
        return chunk.estimates[1, 0]

    def gap(self, iterates: Tensor) -> Tensor:
        return self.problem.exact(iterates)[1]["suboptimality"]

    def at_snapshot(self, iterates: Tensor) -> dict[str, Tensor]:
        return self.problem.at_snapshot(iterates)

    def state_dict(self) -> dict[str, Any]:
        return {"theta": self.theta, "total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.theta.copy_(state["theta"])
        self.total.copy_(state["total"])

    @property
    def most_kept(self) -> int:
        """The measured steps that a chunk has room for."""
        return max(1, self.room // self.theta.numel())

    def longest_chunk(self, batch: int) -> int:
        """As many steps as there is room for the drawn rows of."""
        return max(1, self.room // (len(self.theta) * batch))

    def breaks(self, start: int, stop: int) -> np.ndarray:
        """The steps at which a chunk must begin."""
        return start + 1 + np.flatnonzero(np.diff(self.plan.batch[start:stop]))

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        full = self.plan.kept(MEASURED, start, stop)[self.most_kept :: self.most_kept]
        edges = np.union1d(full, self.breaks(start, stop))
        edges = np.union1d(edges, [self.plan.checked, self.plan.checked + 1])
        for edge in [*edges[edges < stop].tolist(), stop]:
            while start < edge:
                end = min(edge, start + self.longest_chunk(int(self.plan.batch[start])))
                yield start, end
                start = end

    def measure(self, chunk: Chunk, start: int, stop: int) -> Iterator[Piece]:
        if not len(chunk.iterates):
            return
        yield self.exact(chunk.iterates.flatten(0, 1), chunk.directions.flatten(0, 1))
        steps = self.plan.kept(MEASURED, start, stop)
        chosen = np.flatnonzero(self.plan.keep[steps] == SNAPSHOT).tolist()
        if chosen and self.problem.convex:
            pairs = zip(chosen, chunk.totals, strict=True)
            means = torch.cat([(total + chunk.iterates[i]) / int(steps[i] + 1) for i, total in pairs])
            yield Piece(("averaged_suboptimality",), self.gap(means.to(self.theta.dtype)))
        if chosen and (self.problem.heldout_data or self.problem.size == 2):
            iterates = torch.cat([chunk.iterates[i] for i in chosen])
            if found := self.at_snapshot(iterates):
                yield Piece.of(found)

    def advance(self, start: int, stop: int) -> Iterator[Piece]:
        """Rows start … stop − 1 of each metric, in order. Row T has no update."""
        for first, last in self.chunks(start, min(stop, self.plan.steps)):
            before = self.theta.clone() if first in self.plan.checked else None
            chunk = self.step(first, last)
            if before is not None and (heading_sq := self.heading_sq(chunk)) is not None:
                yield Piece(("lr_taken",), step_taken(before, self.theta, heading_sq, float(self.plan.lr[first])))
            yield Piece(ESTIMATES[: len(chunk.estimates)], chunk.estimates)
            yield from self.measure(chunk, first, last)
        if stop > self.plan.steps:
            theta = self.theta[None]
            end = Chunk(theta[:0], theta, torch.full_like(theta, torch.nan), self.total[None])
            yield from self.measure(end, self.plan.steps, stop)
