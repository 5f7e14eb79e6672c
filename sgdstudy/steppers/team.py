"""All the replicas of a run, in groups: one for each CPU core, or as many as a GPU's memory needs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sgdstudy.problems import Linear, Problem
from sgdstudy.readings import Readings, Series, beside
from sgdstudy.steppers.base import AT_CHECKPOINTS, ESTIMATES, Stepper
from sgdstudy.steppers.numba_stepper import NumbaStepper
from sgdstudy.steppers.optimizers import SGD, Optimizer
from sgdstudy.steppers.plan import CHECKPOINT, MEASURED, Plan
from sgdstudy.steppers.torch_stepper import TorchStepper
from sgdstudy.steppers.triton_stepper import TritonStepper

WORTH_A_THREAD = 2e5  # Nanoseconds of PyTorch work in a step, below which threads only queue for the GIL.

blas_controller = cache(ThreadpoolController)


def uses_numba(problem: Problem, optimizer: Optimizer, device: torch.device, dtype: torch.dtype) -> bool:
    kernel = isinstance(problem, Linear) and type(optimizer) is SGD
    return kernel and device.type == "cpu" and dtype == torch.float64


def make_stepper(problem: Problem, plan: Plan, replicas: range, optimizer: Optimizer) -> Stepper:
    """The fastest stepper for a problem that is already on its device."""
    if isinstance(problem, Linear) and uses_numba(problem, optimizer, problem.device, problem.dtype):
        return NumbaStepper(problem, plan, replicas)
    if problem.device.type == "cuda" and type(optimizer) is SGD and TritonStepper.suits(problem, plan):
        return TritonStepper(problem, plan, replicas)
    return TorchStepper(problem, plan, replicas, optimizer)


def split(replicas: int, groups: int) -> list[range]:
    groups = max(1, min(groups, replicas))
    return [range(*ends) for ends in pairwise(replicas * g // groups for g in range(groups + 1))]


def on_host(state: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.cpu(), state)


class Parked:
    """A group that waits in host memory, and is on the device only while it advances."""

    def __init__(self, make: Callable[[], Stepper]) -> None:
        self.make, self.state = make, None

    def awake(self) -> Stepper:
        stepper = self.make()
        if self.state:
            stepper.load_state_dict(self.state)
        return stepper

    def advance(self, start: int, stop: int) -> dict[str, Tensor]:
        stepper = self.awake()
        metrics = stepper.advance(start, stop)
        self.state = on_host(stepper.state_dict())
        return metrics

    def state_dict(self) -> Any:
        return self.state or self.awake().state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.state = state


class Team:
    def __init__(
        self, members: list[Any], plan: Plan, groups: list[range], copies: int = 1, threaded: bool = False
    ) -> None:
        """Each replica stands for `copies` identical ones, as it does in gradient descent."""
        self.members, self.plan, self.copies, self.threaded = members, plan, copies, threaded
        self.groups = groups
        self.map: Callable[..., Iterator[Any]] = map

    @contextmanager
    def working(self) -> Iterator[None]:
        """Share out the cores. Libraries that each kept spinning threads would slow one another."""
        cores = torch.get_num_threads()
        workers = min(cores, len(self.members)) if self.threaded else 1
        kernel = isinstance(self.members[0], NumbaStepper)
        torch.set_num_threads(1 if kernel else cores // workers)
        try:
            limit = blas_controller().limit(limits=cores // workers if kernel else 1, user_api="blas")
            with limit, ThreadPoolExecutor(workers) as pool:
                self.map = pool.map if workers > 1 else map
                yield
        finally:
            self.map = map
            torch.set_num_threads(cores)

    def advance(self, start: int, stop: int) -> Readings:
        """Rows start … stop − 1. Nothing is read back from the device."""
        plan, updates = self.plan, slice(start, min(stop, self.plan.steps))
        groups = list(self.map(lambda member: member.advance(start, stop), self.members))
        steps, batch = np.arange(start, updates.stop), plan.batch[updates]
        measured, checkpoints = plan.kept(MEASURED, start, stop), plan.kept(CHECKPOINT, start, stop)
        series = {}
        for name in groups[0]:
            values = torch.cat([group[name] for group in groups], 1) if len(groups) > 1 else groups[0][name]
            values = values.double().expand(-1, values.shape[1] * self.copies)
            if name == "variance_estimate":  # V̂ = Σ‖g_j − g‖²/(b − 1), which b = 1 does not have.
                if batch.max() == 1:
                    continue
                unbiased = plan.sampler.correction * batch / np.where(batch > 1, batch - 1, np.nan)
                values = values * beside(unbiased, values)[:, None]
            at = steps if name in ESTIMATES else checkpoints if name in AT_CHECKPOINTS else measured
            series[name] = Series(at, values)
        return Readings(steps, plan.lr[updates], batch, plan.factor[updates], series)

    def state_dict(self) -> list[Any]:
        return [on_host(member.state_dict()) for member in self.members]

    def load_state_dict(self, states: list[Any]) -> None:
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)
