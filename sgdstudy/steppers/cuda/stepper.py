"""Plain SGD on dense ridge and binary logistic regression, through the CUDA kernel."""

from typing import Any

import numpy as np

from sgdstudy import gpu
from sgdstudy.errors import first_line
from sgdstudy.plan import MEASURED, SNAPSHOT, Plan
from sgdstudy.problems import Linear, Problem
from sgdstudy.problems.losses import BINARY, SQUARED
from sgdstudy.readings import to_device_of
from sgdstudy.steppers.base import Chunk, Stepper, with_spread

MAX_WIDTH = 1024
MAX_BATCH = 4096  # One program takes a whole batch, so a larger one is better spread over the card.
MOST_WARPS = 8


def numbers_per_warp(width: int) -> int:
    """How much of a tile fits a warp's registers, beside its share of θ."""
    return 256 if width <= 32 else 128


class TritonStepper(Stepper):
    problem: Linear

    @staticmethod
    def suits(problem: Problem, plan: Plan) -> bool:
        linear = isinstance(problem, Linear) and problem.loss.code in (SQUARED, BINARY) and problem.capturable
        fits = problem.size <= MAX_WIDTH and plan.batch.max() <= MAX_BATCH
        return bool(linear and fits and not gpu.triton_fault())

    def launches(self) -> bool:
        """Try an update, and take it back."""
        try:
            self.step(0, 1)
        except Exception as error:  # Compiling can fail in ptxas, in the linker or in the cache folder.
            gpu.say_once(f"Using PyTorch in place of the Triton kernel, which failed: {first_line(error)}.")
            return False
        self.theta[:], self.total[:] = self.problem.initial(), 0
        return True

    def longest_chunk(self, batch: int) -> int:
        return super().longest_chunk(1 if self.plan.sampler.scheme == "iid" else batch)

    def launch_arguments(self, start: int, stop: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The kernel's arguments by name, and the constants that it is compiled for."""
        problem, plan, theta = self.problem, self.plan, self.theta
        batch, iid = int(plan.batch[start]), plan.sampler.scheme == "iid"
        kept = plan.keep[start:stop, None] >= np.array([MEASURED, SNAPSHOT])
        measured, snapshots = kept.sum(0).clip(min=1).tolist()  # An empty tensor has no address.
        width = 1 << (problem.d - 1).bit_length()
        rows = min(1 << (batch - 1).bit_length(), MOST_WARPS * numbers_per_warp(width) // width)
        arguments = {
            "X": problem.features.X,
            "table": problem.table,
            "star": problem.theta_star.to(theta.dtype),
            "penalty": theta.new_full((1,), problem.l2),
            "theta": theta,
            "total": self.total,
            "keys": self.keys,
            "lr": to_device_of(plan.lr[start:stop], theta).to(theta.dtype),
            "slots": to_device_of(np.where(kept, kept.cumsum(0) - 1, -1), theta),
            "drawn": self.keys if iid else plan.rows(self.keys, start, stop).contiguous(),
            "estimates": theta.new_empty((5, stop - start, len(theta))),
            "iterates": theta.new_empty((measured, *theta.shape)),
            "directions": theta.new_empty((measured, *theta.shape)),
            "totals": self.total.new_empty((snapshots, *theta.shape)),
            "position": int(plan.position[start]),
            "steps": stop - start,
            "batch": batch,
            "n": problem.n,
            "d": problem.d,
            "replicas": len(theta),
        }
        return arguments, {"LOGISTIC": problem.classify, "IID": iid, "ROWS": rows, "WIDTH": width}

    @staticmethod
    def warps(constants: dict[str, Any]) -> int:
        return max(1, constants["ROWS"] * constants["WIDTH"] // numbers_per_warp(constants["WIDTH"]))

    def step(self, start: int, stop: int) -> Chunk:
        from sgdstudy.steppers.cuda.kernel import advance

        given, constants = self.launch_arguments(start, stop)
        advance[(len(self.theta),)](**given, **constants, num_warps=self.warps(constants))
        measured, snapshots = (len(self.plan.kept(level, start, stop)) for level in (MEASURED, SNAPSHOT))
        iterates, directions = given["iterates"][:measured], given["directions"][:measured]
        return Chunk(with_spread(given["estimates"]), iterates, directions, given["totals"][:snapshots])
