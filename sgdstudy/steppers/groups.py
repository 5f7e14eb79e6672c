"""All the replicas of a run, in groups: one for each CPU core, or as many as a GPU's memory needs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from threading import Lock
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from threadpoolctl import ThreadpoolController
from torch import Tensor

from sgdstudy import metrics
from sgdstudy.plan import MEASURED, SNAPSHOT, Plan
from sgdstudy.problems import Linear, Problem
from sgdstudy.problems.architectures import Classifier
from sgdstudy.problems.losses import OWN
from sgdstudy.readings import Readings, Series, to_device_of
from sgdstudy.steppers.base import Piece, Stepper
from sgdstudy.steppers.cpu.linear.stepper import LinearStepper, padded_width
from sgdstudy.steppers.cpu.network.layout import Layout
from sgdstudy.steppers.cpu.network.stepper import NetworkStepper
from sgdstudy.steppers.cpu.stepper import KernelStepper
from sgdstudy.steppers.cpu.vector import BYTES, LANES
from sgdstudy.steppers.cuda.stepper import TritonStepper
from sgdstudy.steppers.optimizers import SVRG, Optimizer
from sgdstudy.steppers.torch_stepper import TorchStepper

LEAST_ROOM = 2**14
PASS_WIDTH = 2 * LANES  # The iterates that a pass has room for, at the least.
PASSES_MEMORY = 2**26  # For the exact passes of all the cores.
blas_controller = cache(ThreadpoolController)


def uses_numba(problem: Problem, optimizer: Optimizer, device: torch.device, dtype: torch.dtype) -> bool:
    linear = isinstance(problem, Linear) and problem.usual_steps and problem.loss.code != OWN and dtype == torch.float64
    network = isinstance(problem, Classifier) and problem.built_in
    return (linear or network) and optimizer.built_in and device.type == "cpu"


def padded_size(problem: Problem, dtype: torch.dtype) -> int:
    """Of θ in a CPU kernel, which fills up each vector."""
    if isinstance(problem, Linear):
        return problem.outputs * padded_width(problem.d)
    assert isinstance(problem, Classifier)
    return Layout(problem.module, problem.X.shape[1:], BYTES // dtype.itemsize, 1).size


def cores_for(problem: Problem, replicas: int) -> int:
    """For a kernel. A linear model's exact pass holds whole vectors of iterates, so wide ones share a core."""
    pass_bytes = 8 * 4 * PASS_WIDTH * problem.size if problem.convex else 1
    return min(torch.get_num_threads(), max(2, replicas // PASS_WIDTH, PASSES_MEMORY // pass_bytes))


def make_stepper(problem: Problem, plan: Plan, replicas: range, optimizer: Optimizer) -> Stepper:
    """The fastest stepper. The problem is already on its device."""
    if uses_numba(problem, optimizer, problem.device, problem.dtype):
        kind: Any = LinearStepper if problem.convex else NetworkStepper
        return kind(problem, plan, replicas, optimizer)
    if problem.device.type == "cuda" and optimizer.plain and TritonStepper.suits(problem, plan):
        stepper = TritonStepper(problem, plan, replicas)
        if stepper.launches():
            return stepper
    return TorchStepper(problem, plan, replicas, optimizer)


def split(replicas: int, groups: int) -> list[range]:
    groups = max(1, min(groups, replicas))
    return [range(*ends) for ends in pairwise(replicas * g // groups for g in range(groups + 1))]


def regrouped(states: list[Any], groups: list[range], optimizer: Optimizer) -> list[Any]:
    """A built-in rule's states, shared out anew for another machine."""
    arrays = [[state["theta"], state["total"], *optimizer.arrays(state.get("optimizer", []))] for state in states]
    whole = [torch.cat(parts) for parts in zip(*arrays, strict=True)]
    shares = [[each[group.start : group.stop] for each in whole] for group in groups]
    return [{"theta": theta, "total": total, "optimizer": memory} for theta, total, *memory in shares]


def on_host(state: Any) -> Any:
    return move_data_to_device(state, "cpu")


class Offloaded:
    """A group that waits in host memory, and is on the device only while it advances."""

    def __init__(self, make: Any, state: Any = None) -> None:
        self.make, self.state = make, state

    def awake(self) -> Stepper:
        stepper = self.make()
        if self.state:
            stepper.load_state_dict(self.state)
        return stepper

    def advance(self, start: int, stop: int) -> Iterator[Piece]:
        stepper = self.awake()
        yield from stepper.advance(start, stop)
        self.state = on_host(stepper.state_dict())

    def state_dict(self) -> Any:
        return self.state or self.awake().state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.state = state


class ReplicaGroups:
    """The producer of `Readings` for many seeds. In gradient descent one replica stands for all of them."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        optimizer: Optimizer,
        ranges: list[range],
        device: torch.device,
        dtype: torch.dtype,
        seeds: int,
    ) -> None:
        placed = problem.to(device, dtype)

        def stepper(replicas: range) -> Stepper:
            return make_stepper(placed, plan, replicas, optimizer)

        self.problem = problem
        self.plan, self.optimizer, self.ranges, self.copies = plan, optimizer, ranges, seeds // ranges[-1].stop
        self.lock, take_turns = Lock(), len(ranges) > 1 and device.type != "cpu"
        self.members: list[Any] = [
            Offloaded(partial(stepper, each)) if take_turns else stepper(each) for each in ranges
        ]
        for member in self.members if len(ranges) > 2 and not take_turns else ():
            member.room = max(LEAST_ROOM, 2 * member.room // len(ranges))  # Many cores share the room of two.
        self.buffers: dict[tuple[str, ...], Tensor] = {}
        self.map: Callable[..., Iterator[Any]] = map

    def release(self) -> None:
        """Keep only the weights, on the host."""
        states, self.buffers = self.state_dict(), {}
        self.members = [Offloaded(None, {"theta": state["theta"]}) for state in states]

    @contextmanager
    def working(self) -> Iterator[None]:
        """Share out the cores. Libraries that each kept spinning threads would slow one another."""
        cores = torch.get_num_threads()
        kernel = isinstance(self.members[0], KernelStepper)
        workers = min(cores, len(self.members)) if kernel else 1
        torch.set_num_threads(1 if kernel else cores)
        try:
            limit = blas_controller().limit(limits=1, user_api="blas")
            with limit, ThreadPoolExecutor(workers) as pool:
                self.map = pool.map if workers > 1 else map
                yield
        finally:
            self.map = map
            torch.set_num_threads(cores)

    def buffer(self, piece: Piece, rows: int) -> Tensor:
        """Reused from block to block: touching fresh memory costs a CPU more than filling it does."""
        with self.lock:
            if piece.names not in self.buffers or self.buffers[piece.names].shape[1] < rows:
                shape = len(piece.names), rows + 1, self.ranges[-1].stop
                self.buffers[piece.names] = piece.values.new_empty(shape, dtype=torch.float64)
            return self.buffers[piece.names]

    def advance(self, block: range) -> Readings:
        """The readings are valid until the next call. Nothing is read back from the device."""
        plan, start, stop = self.plan, block.start, block.stop
        updates = slice(start, min(stop, plan.steps))
        steps, batch = np.arange(start, updates.stop), plan.batch[updates]
        measured, snapshots = plan.kept(MEASURED, start, stop), plan.kept(SNAPSHOT, start, stop)

        def rows_of(name: str) -> np.ndarray:
            if name == "lr_taken":
                return plan.checked[(plan.checked >= start) & (plan.checked < stop)]
            cadence = metrics.METRICS[name].cadence if name in metrics.METRICS else metrics.MEASURED
            return {metrics.UPDATES: steps, metrics.MEASURED: measured, metrics.SNAPSHOTS: snapshots}[cadence]

        def fill(member: Any, group: range) -> dict[tuple[str, ...], int]:
            filled: dict[tuple[str, ...], int] = {}
            for piece in member.advance(start, stop):
                values, at = piece.values.view(len(piece.names), -1, len(group)), filled.get(piece.names, 0)
                end = filled[piece.names] = at + values.shape[1]
                self.buffer(piece, len(rows_of(piece.names[0])))[:, at:end, group.start : group.stop] = values
            return filled

        series, (filled, *_) = {}, self.map(fill, self.members, self.ranges)
        for names, rows in filled.items():
            for name, values in zip(names, self.buffers[names][:, :rows], strict=True):
                series[name] = Series(rows_of(name), values.repeat(1, self.copies) if self.copies > 1 else values)
        if (scatter := series.pop("variance_estimate", None)) and batch.max() > 1:
            # V̂ = Σ‖g_j − g‖²/(b − 1), which b = 1 does not have.
            unbiased = plan.sampler.correction * batch / np.where(batch > 1, batch - 1, np.nan)
            series["variance_estimate"] = Series(
                steps, scatter.values.mul_(to_device_of(unbiased, scatter.values)[:, None])
            )
        readings = Readings(block, plan.lr[updates], batch, plan.factor[updates], series, snapshots)
        readings.f_star, readings.convex = self.problem.constants.f_star, self.problem.convex
        readings.has_batch_theory = not isinstance(self.optimizer, SVRG)
        return readings

    def state_dict(self) -> list[Any]:
        return [on_host(member.state_dict()) for member in self.members]

    def load_state_dict(self, states: list[Any]) -> None:
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)
