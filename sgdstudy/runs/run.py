"""A run: two tables and a summary. Everything else that the product shows is a view of these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgdstudy.metrics import PER_SEED
from sgdstudy.runs.shown import Shown
from sgdstudy.runs.summary import DIVERGED, OWN_LOOP, Summary


@dataclass
class Run(Shown):
    """`steps` has a row for each step, and `seeds` one for each snapshot and replica."""

    steps: pd.DataFrame = field(repr=False)
    seeds: pd.DataFrame = field(repr=False)
    info: Summary = field(repr=False)
    folder: Path | None = None
    bounds: Sequence[Any] = field(default=(), repr=False)  # The user's own. A folder keeps only their verdicts.

    @cached_property
    def weights(self) -> np.ndarray | None:
        """Each seed's last θ, as [seeds, parameters]. None if the run diverged, or its checkpoint is gone."""
        from sgdstudy.runs.folder import load_checkpoint

        checkpoint = load_checkpoint(self.folder) if self.folder and self.status != DIVERGED else None
        if checkpoint is None:
            return None
        theta = np.concatenate([state["theta"].numpy() for state in checkpoint["groups"]])
        return theta.repeat(self.info.config.seeds // len(theta), axis=0)

    @property
    def summary(self) -> dict[str, Any]:
        """`info` as summary.json has it."""
        return self.info.as_json()

    @property
    def config(self) -> dict[str, Any]:
        return self.summary["config"]

    @property
    def constants(self) -> dict[str, Any]:
        return self.summary["constants"]

    @property
    def status(self) -> str:
        return self.info.status

    @property
    def smallest_gap(self) -> float:
        problem = self.info.problem
        return self.info.constants.smallest_gap(self.info.config.dtype, problem.convex, problem.quadratic)

    def smallest(self, metric: str) -> float:
        """`smallest_gap` in the units of `metric`."""
        L, mu = self.info.constants.L or 1.0, self.info.constants.mu
        return self.smallest_gap * {"grad_norm_sq": mu or L, "distance_sq": 1 / L}.get(metric, 1.0)

    def factor(self, batch: Any) -> Any:
        """φ for this run's sampling."""
        from sgdstudy.sampling import Sampler  # Reading results does not wait for PyTorch.

        if self.info.config.loop == OWN_LOOP:
            return np.nan * batch
        return Sampler(self.info.data.n, self.info.config.sampling).factor(batch)

    @property
    def first_lost_step(self) -> int | None:
        """The step from which the batch loss was never finite again, if there is one."""
        losses = self.steps["batch_loss"][self.steps["batch"].notna()]
        lost = np.logical_and.accumulate(~np.isfinite(losses.to_numpy())[::-1])[::-1]
        recorded = losses.notna().any()
        return int(losses.index[lost][0]) if recorded and lost.any() else None

    @property
    def snapshots(self) -> np.ndarray:
        return self.seeds["step"].to_numpy()[:: self.info.config.seeds]

    def per_seed(self, name: str) -> np.ndarray:
        """A column of `seeds` as [snapshots, replicas]."""
        return self.seeds[name].to_numpy().reshape(-1, self.info.config.seeds)

    def final(self, name: str) -> tuple[float, float]:
        """The last measured value of a metric and its standard error, or NaNs."""
        known = np.flatnonzero(~np.isnan(self.steps[name].to_numpy()))
        if not len(known):
            return np.nan, np.nan
        error = self.steps[f"{name}_sem"].iat[known[-1]] if name in PER_SEED else np.nan
        return float(self.steps[name].iat[known[-1]]), float(error)
