"""Estimate a network's L again as it trains, since the curvature at θ_0 bounds nothing later."""

from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from sgdstudy.problems import Network

FRACTIONS = (0.02, 0.2, 1.0)


class Curvature(Callback):
    """Fills `found`, by step, at the first block ends past FRACTIONS of the run, for replica 0."""

    def __init__(
        self, problem: Network, theta: Callable[[], Tensor], ends: list[int], found: dict[str, float]
    ) -> None:
        self.problem, self.theta, self.found = problem, theta, found
        self.ends = {next(end for end in ends if end >= fraction * ends[-1]) for fraction in FRACTIONS}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if "block" in outputs and (stop := outputs["block"][0]) in self.ends and not trainer.should_stop:
            theta = self.theta()
            if theta.isfinite().all():
                self.found[str(min(stop, max(self.ends) - 1))] = self.problem.curvature(theta)
