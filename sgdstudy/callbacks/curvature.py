"""Estimate a network's L again as it trains, since the curvature at θ_0 bounds nothing later."""

import math
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from sgdstudy.problems import Network

FRACTIONS = (1.0, 0.2, 0.02)
PASSES = 60  # An estimate costs about this many gradients of its rows.


class Curvature(Callback):
    """Fills `found`, by step, at the first block ends past FRACTIONS of the run, for replica 0.

    A short run, whose `cost` is small, gets fewer estimates.
    """

    def __init__(
        self,
        problem: Network,
        theta: Callable[[], Tensor],
        ends: list[int],
        cost: float,
        found: dict[str, float],
    ) -> None:
        self.problem, self.theta, self.found = problem, theta, found
        affordable = max(1, int(0.05 * cost / (PASSES * problem.curvature_rows * problem.sample_cost)))
        self.ends = {next(end for end in ends if end >= share * ends[-1]) for share in FRACTIONS[:affordable]}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        stop = outputs["block"][0] if "block" in outputs and not trainer.should_stop else None
        if stop in self.ends and math.isfinite(found := self.problem.curvature(self.theta())):
            self.found[str(min(stop, max(self.ends) - 1))] = found
