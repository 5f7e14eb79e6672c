"""Plain SGD on dense ridge and binary logistic regression, through the CUDA kernel."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from sgdstudy.problems import Linear, Problem
from sgdstudy.readings import beside
from sgdstudy.steppers.base import Chunk, Stepper, with_spread
from sgdstudy.steppers.plan import CHECKPOINT, MEASURED, Plan

MAX_WIDTH = 1024
MAX_BATCH = 4096  # One program takes a whole batch, so a larger one is better spread over the card.
TILE_NUMBERS = 2048


class TritonStepper(Stepper):
    problem: Linear

    @staticmethod
    def suits(problem: Problem, plan: Plan) -> bool:
        linear = isinstance(problem, Linear) and problem.outputs == 1 and not problem.sparse
        fits = problem.size <= MAX_WIDTH and plan.batch.max() <= MAX_BATCH
        return bool(linear and fits and find_spec("triton"))

    def longest_chunk(self, batch: int) -> int:
        return super().longest_chunk(1 if self.plan.sampler.scheme == "iid" else batch)

    def launch_arguments(self, start: int, stop: int) -> tuple[list[Any], dict[str, Any]]:
        problem, plan, theta = self.problem, self.plan, self.theta
        batch, iid = int(plan.batch[start]), plan.sampler.scheme == "iid"
        kept = plan.keep[start:stop, None] >= np.array([MEASURED, CHECKPOINT])
        measured, checkpoints = kept.sum(0).clip(min=1).tolist()  # An empty tensor has no address.
        width = 1 << (problem.d - 1).bit_length()
        rows = min(1 << (batch - 1).bit_length(), TILE_NUMBERS // width)
        arguments = [
            *(
                problem.features.X,
                problem.table,
                problem.theta_star.to(theta.dtype),
                theta.new_full((1,), problem.l2),
            ),
            *(theta, self.total, self.keys),
            beside(plan.lr[start:stop], theta).to(theta.dtype),
            beside(np.where(kept, kept.cumsum(0) - 1, -1), theta),
            self.keys if iid else plan.rows(self.keys, start, stop).contiguous(),
            theta.new_empty((5, stop - start, len(theta))),
            *theta.new_empty((2, measured, *theta.shape)),
            self.total.new_empty((checkpoints, *theta.shape)),
            *(int(plan.position[start]), stop - start, batch, problem.n, problem.d, len(theta)),
        ]
        return arguments, {"LOGISTIC": problem.classify, "IID": iid, "ROWS": rows, "WIDTH": width}

    def step(self, start: int, stop: int) -> Chunk:
        from sgdstudy.steppers.triton_kernel import advance

        arguments, constants = self.launch_arguments(start, stop)
        warps = max(1, min(4, constants["ROWS"] * constants["WIDTH"] // 512))
        advance[(len(self.theta),)](*arguments, **constants, num_warps=warps)
        estimates, iterates, directions, totals = arguments[10:14]
        measured, checkpoints = (len(self.plan.kept(level, start, stop)) for level in (MEASURED, CHECKPOINT))
        return Chunk(with_spread(estimates), iterates[:measured], directions[:measured], totals[:checkpoints])
