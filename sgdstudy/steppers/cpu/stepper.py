"""Plain SGD on a linear model in float64, through the CPU kernels.

The kernels have coordinates of their own. Rows are padded with zeros to whole vectors, and dense ridge
is rotated to the eigenbasis of its Hessian, where most exact metrics cost O(d). SGD commutes with both.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.plan import SNAPSHOT, Plan
from sgdstudy.problems import Linear
from sgdstudy.steppers.base import ESTIMATES, Chunk, Piece, Stepper
from sgdstudy.steppers.cpu import measure, step
from sgdstudy.steppers.cpu.simd import LANES

HUGE_PAGE = 2**21


def aligned_copy(array: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """On a cache line, or if large on a huge page, which makes random rows cheaper to reach."""
    size = array.size * np.dtype(dtype).itemsize
    unit = HUGE_PAGE if size >= HUGE_PAGE // 8 else 64
    memory = np.empty(size + 2 * unit, np.uint8)
    copy: np.ndarray = memory[-memory.ctypes.data % unit :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Coordinates:
    """A problem as the kernels take it."""

    def __init__(self, problem: Linear) -> None:
        self.outputs, self.d, self.width = problem.outputs, problem.d, -(-problem.d // LANES) * LANES
        X, quadratic = problem.X, problem.quadratic
        self.basis = torch.from_numpy(quadratic.basis) if quadratic else None
        self.rotation = None if problem.sparse else self.basis
        dense = np.empty((0, self.width)) if problem.sparse else self.embed(torch.from_numpy(X), 1).numpy()
        sparse = (X.indptr, X.indices, X.data) if problem.sparse else (np.empty(0),) * 3
        rows = tuple(map(aligned_copy, (dense, *sparse), (np.float64, np.uint64, np.uint32, np.float64)))
        star = torch.from_numpy(problem.solution.point.theta.reshape(1, -1))
        self.model = (
            problem.loss.code,
            rows,
            aligned_copy(problem.row_table),
            self.embed(star)[0].numpy(),
            problem.l2,
        )
        if quadratic:
            parts = star[0].numpy() @ quadratic.basis, *quadratic[1:]
            optimum, h, noise, cross = (np.pad(part, (0, self.width - self.d)) for part in parts)
            form = map(aligned_copy, (optimum, h, measure.packed_triangle(noise), cross))
            self.form = (*form, problem.constants.variance_at_optimum)

    def embed(self, theta: Tensor, outputs: int = 0) -> Tensor:
        padded = theta.new_zeros((len(theta), outputs or self.outputs, self.width))
        padded[..., : self.d] = (theta if self.rotation is None else theta @ self.rotation).view(len(theta), -1, self.d)
        return padded.flatten(1)

    def restore(self, padded: Tensor) -> Tensor:
        theta = padded.view(len(padded), self.outputs, self.width)[..., : self.d].flatten(1).contiguous()
        return theta if self.rotation is None else theta @ self.rotation.T

    def in_eigenbasis(self, padded: Tensor) -> np.ndarray:
        """Sparse ridge steps unrotated, which keeps its rows sparse, and is rotated only to be measured."""
        if self.rotation is None and self.basis is not None:
            padded = self.embed(self.restore(padded) @ self.basis)
        return padded.numpy()


class NumbaStepper(Stepper):
    problem: Linear

    def __init__(self, problem: Linear, plan: Plan, replicas: range) -> None:
        super().__init__(problem, plan, replicas)
        if "coordinates" not in problem.prepared:
            problem.prepared["coordinates"] = Coordinates(problem)
        self.own: Coordinates = problem.prepared["coordinates"]
        self.theta, self.total = self.own.embed(self.theta), self.own.embed(self.total)
        gradient = torch.zeros_like(self.theta[0])
        self.state = tuple(tensor.view(-1).numpy() for tensor in (self.theta, self.total, gradient, self.keys))
        self.kept = self.theta.new_empty((3, self.most_kept, *self.theta.shape)).numpy()

    def longest_chunk(self, batch: int) -> int:
        return self.plan.steps  # The kernel draws its own rows.

    def parameters(self, theta: Tensor) -> Tensor:
        return self.own.restore(theta)

    def state_dict(self) -> dict[str, Any]:
        """The rotated state goes along, for a resume that is exact to the bit."""
        own = super().state_dict()
        plain = {name: self.own.restore(value) for name, value in own.items()}
        return plain if self.own.rotation is None else plain | {"rotated": own, "rotation": self.own.rotation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rotation = self.own.rotation
        if rotation is not None and "rotation" in state and torch.equal(state["rotation"], rotation):
            super().load_state_dict(state["rotated"])
        else:
            super().load_state_dict({name: self.own.embed(state[name]) for name in ("theta", "total")})

    def step(self, start: int, stop: int) -> Chunk:
        plan, keep = self.plan, self.plan.keep[start:stop]
        measured, snapshots = np.count_nonzero(keep), np.count_nonzero(keep == SNAPSHOT)
        estimates = np.empty((len(ESTIMATES), stop - start, len(self.theta)))
        chunk = estimates, self.kept[0, :measured], self.kept[1, :measured], self.kept[2, :snapshots]
        batches = start, int(plan.position[start]), int(plan.batch[start]), plan.sampler.layout
        step.advance(self.own.model, self.state, batches, plan.lr[start:stop], keep, chunk)
        return Chunk(*map(torch.from_numpy, chunk))

    def exact(self, iterates: Tensor, directions: Tensor) -> Piece:
        """With no `directions`, only the loss and the gap are right."""
        own, f_star = self.own, self.problem.constants.f_star
        if own.basis is not None:
            theta = own.in_eigenbasis(iterates)
            out = measure.closed_form(
                own.form, theta, own.in_eigenbasis(directions) if len(directions) else theta, f_star
            )
        else:
            at_once = max(1, (32 if self.problem.sparse else 256) // own.outputs)
            tiles = [slice(first, first + at_once) for first in range(0, len(iterates), at_once)]
            out = np.hstack(
                [measure.full_pass(own.model, iterates[t].numpy(), directions[t].numpy(), f_star) for t in tiles]
            )
        names = measure.EXACT if self.problem.solution.exists else measure.EXACT[:-1]
        return Piece(names, torch.from_numpy(out[: len(names)]))

    def gap(self, iterates: Tensor) -> Tensor:
        return self.exact(iterates, iterates[:0]).values[0]
