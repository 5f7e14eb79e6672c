"""Estimate a network's L again as it trains, since the curvature at θ_0 bounds nothing later."""

import math
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from sgdstudy.problems import Network


class Curvature(Callback):
    """Fills `found`, by step, for replica 0."""

    def __init__(
        self, problem: Network, theta: Callable[[], Tensor], steps: list[int], found: dict[str, float]
    ) -> None:
        self.problem, self.theta, self.steps, self.found = problem, theta, steps, found

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        step = min(outputs["block"][0], self.steps[-1]) if "block" in outputs and not trainer.should_stop else None
        if step in self.steps and math.isfinite(found := self.problem.curvature(self.theta())):
            self.found[str(step)] = found
