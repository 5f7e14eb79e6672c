"""A linear model in float64, through the CPU kernels.

Rows are padded with zeros to whole vectors, and dense ridge is rotated to the eigenbasis of its Hessian, where most
exact metrics cost O(d). SGD, momentum and SVRG commute with both, and Adam with the padding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.plan import Plan
from sgdstudy.problems import Linear
from sgdstudy.steppers.base import Piece, Stepper
from sgdstudy.steppers.cpu.linear import measure, step
from sgdstudy.steppers.cpu.stepper import KernelStepper, aligned_copy
from sgdstudy.steppers.cpu.vector import LANES
from sgdstudy.steppers.optimizers import Adam, Optimizer


def padded_width(d: int) -> int:
    return -(-d // LANES) * LANES


class Coordinates:
    """A problem as the kernels take it."""

    def __init__(self, problem: Linear, rotates: bool) -> None:
        self.outputs, self.d, self.width = problem.outputs, problem.d, padded_width(problem.d)
        X, quadratic = problem.X, problem.quadratic
        self.basis = torch.from_numpy(quadratic.basis) if quadratic else None
        self.rotation = self.basis if rotates else None
        dense = np.empty((0, self.width)) if problem.sparse else self.embed(torch.from_numpy(X), 1).numpy()
        sparse = (X.indptr, X.indices, X.data) if problem.sparse else (np.empty(0),) * 3
        rows = tuple(map(aligned_copy, (dense, *sparse), (np.float64, np.uint64, np.uint32, np.float64)))
        star = torch.from_numpy(problem.solution.point.theta.reshape(1, -1))
        self.model = (
            problem.loss.code,
            rows,
            aligned_copy(problem.row_table),
            aligned_copy(self.embed(star)[0].numpy()),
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
        """Ridge that steps unrotated is rotated only to be measured."""
        if self.rotation is None and self.basis is not None:
            padded = self.embed(self.restore(padded) @ self.basis)
        return padded.numpy()


class LinearStepper(KernelStepper):
    problem: Linear
    own: Coordinates
    kernel = staticmethod(step.advance)

    def __init__(self, problem: Linear, plan: Plan, replicas: range, optimizer: Optimizer) -> None:
        rotates = bool(problem.quadratic) and not problem.sparse and not isinstance(optimizer, Adam)
        if (key := f"coordinates, rotated={rotates}") not in problem.prepared:
            problem.prepared[key] = Coordinates(problem, rotates)
        own = problem.prepared[key]
        together = min(LANES, max(1, step.TILE_NUMBERS // len(own.model[3])))
        super().__init__(problem, plan, replicas, optimizer, own, together)

    def state_dict(self) -> dict[str, Any]:
        """The rotated state goes along, for a resume that is exact to the bit."""
        state, rotation = super().state_dict(), self.own.rotation
        rotated = {"theta": self.theta, "total": self.total, "optimizer": self.optimizer.state_dict()}
        return state if rotation is None else state | {"rotated": rotated, "rotation": rotation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rotation = self.own.rotation
        if rotation is not None and "rotation" in state and torch.equal(state["rotation"], rotation):
            Stepper.load_state_dict(self, state["rotated"])
            self.optimizer.load_state_dict(state["rotated"].get("optimizer", []))
        else:
            super().load_state_dict(state)

    def data_gradient(self) -> Tensor:
        gradient = torch.zeros_like(self.theta)
        measure.full_pass(self.own.model, self.own.d, self.theta.numpy(), gradient.numpy())
        return gradient

    def exact(self, iterates: Tensor, directions: Tensor) -> Piece:
        """With no `directions`, only the loss and the gap are right."""
        own, f_star = self.own, self.problem.constants.f_star
        if own.basis is not None:
            theta = own.in_eigenbasis(iterates)
            out = measure.closed_form(
                own.form, theta, own.in_eigenbasis(directions) if len(directions) else theta, f_star
            )
        else:
            at_once, parts = max(LANES, (32 if self.problem.sparse else 64) // own.outputs // LANES * LANES), []
            for first in range(0, len(iterates), at_once):
                theta, used = (each[first : first + at_once].numpy() for each in (iterates, directions))
                gradients = np.zeros_like(used)
                sums = measure.full_pass(own.model, own.d, theta, gradients)
                parts.append(measure.from_sums(own.model, sums, gradients, theta, used, f_star))
            out = np.hstack(parts)
        names = measure.EXACT if self.problem.solution.exists else measure.EXACT[:-1]
        return Piece(names, torch.from_numpy(out[: len(names)]))

    def gap(self, iterates: Tensor) -> Tensor:
        return self.exact(iterates, iterates[:0]).values[0]
