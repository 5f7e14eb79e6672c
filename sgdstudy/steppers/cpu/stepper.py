"""What the CPU kernels' steppers share. Each kernel has coordinates of its own, with θ padded to whole vectors."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.plan import MEASURED, SNAPSHOT, Plan
from sgdstudy.problems import Problem
from sgdstudy.steppers.base import ESTIMATES, Chunk, Stepper
from sgdstudy.steppers.cpu.vector import BYTES
from sgdstudy.steppers.optimizers import SVRG, Optimizer

HUGE_PAGE = 2**21


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """On a cache line, or if large on a huge page, which makes random rows cheaper to reach."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    unit = HUGE_PAGE if size >= HUGE_PAGE // 2 else BYTES
    memory = np.zeros(size + 2 * unit, np.uint8)
    return memory[-memory.ctypes.data % unit :][:size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = array
    return copy


class KernelStepper(Stepper):
    """`own` has the kernel's `model`, and `embed` and `restore`, which take θ to its coordinates and back."""

    kernel: Callable[..., None]

    def __init__(
        self, problem: Problem, plan: Plan, replicas: range, optimizer: Optimizer, own: Any, together: int = 1
    ) -> None:
        """The kernel has room for the gradients of `together` replicas."""
        super().__init__(problem, plan, replicas)
        start = own.embed(self.theta).numpy()
        state = aligned_zeros((1 + len(optimizer.remembers), *start.shape), start.dtype)
        state[0], total = start, aligned_zeros(start.shape)
        self.own, self.theta, self.total = own, torch.from_numpy(state[0]), torch.from_numpy(total)
        self.optimizer = optimizer.attach(problem, self.theta, torch.from_numpy(state[1:]))
        gradients = aligned_zeros((2 * together * start.shape[1],), start.dtype)
        self.headings = aligned_zeros((len(start), BYTES // start.itemsize), start.dtype)
        self.arrays = state, total, gradients, self.keys.numpy(), self.headings

    @cached_property
    def kept(self) -> np.ndarray:
        """Room for a chunk's iterates, directions and totals."""
        steps = min(self.most_kept, len(self.plan.kept(MEASURED)))
        return aligned_zeros((3, steps, *self.theta.shape), self.theta.numpy().dtype)

    def data_gradient(self) -> Tensor:
        """∇F at θ, without the penalty."""
        raise NotImplementedError

    def longest_chunk(self, batch: int) -> int:
        return self.plan.steps  # The kernel draws its own rows.

    def breaks(self, start: int, stop: int) -> np.ndarray:
        changes = super().breaks(start, stop)
        if isinstance(self.optimizer, SVRG):
            return np.union1d(changes, np.arange(start + -start % self.optimizer.epoch, stop, self.optimizer.epoch))
        return changes

    def step(self, start: int, stop: int) -> Chunk:
        plan, keep, optimizer = self.plan, self.plan.keep[start:stop], self.optimizer
        if isinstance(optimizer, SVRG) and start % optimizer.epoch == 0:
            optimizer.take_snapshot(self.data_gradient())
        measured, snapshots = np.count_nonzero(keep), np.count_nonzero(keep == SNAPSHOT)
        estimates = np.empty((len(ESTIMATES) - (not self.problem.convex), stop - start, len(self.theta)))
        chunk = estimates, self.kept[0, :measured], self.kept[1, :measured], self.kept[2, :snapshots]
        batches = start, int(plan.position[start]), int(plan.batch[start]), plan.sampler.layout
        rule = optimizer.code, optimizer.constants(), optimizer.rates(plan.lr[start:stop], start)
        self.kernel(self.own.model, self.arrays, batches, rule, keep, chunk)
        return Chunk(*map(torch.from_numpy, chunk))

    def heading_sq(self, chunk: Chunk) -> Tensor:
        return torch.from_numpy(self.headings.sum(1))

    def at_snapshot(self, iterates: Tensor) -> dict[str, Tensor]:
        return super().at_snapshot(self.own.restore(iterates))

    def state_dict(self) -> dict[str, Any]:
        state = {name: self.own.restore(value) for name, value in super().state_dict().items()}
        return state | {"optimizer": [self.own.restore(each) for each in self.optimizer.state_dict()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({name: self.own.embed(state[name]) for name in ("theta", "total")})
        self.optimizer.load_state_dict(list(map(self.own.embed, self.optimizer.arrays(state.get("optimizer", [])))))
