"""A run: two tables and a summary. Everything else that the product shows is a view of these."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FORMAT_VERSION = 1
SMALLEST_GAP = 1e-14
MAX_POINTS = 10_000  # Loggers get every step of a run up to this long.

# Every metric, under its group in TensorBoard.
GROUPS = {
    "schedule": ("lr", "batch"),
    "objective": (
        "batch_loss",
        "loss",
        "suboptimality_estimate",
        "suboptimality",
        "averaged_suboptimality",
        "distance_sq",
    ),
    "gradient": ("batch_grad_norm_sq", "grad_norm_sq"),
    "variance": ("variance_estimate", "variance", "batch_variance", "batch_variance_theory", "noise_scale"),
    "heldout": ("heldout_loss", "heldout_accuracy"),
}
METRICS = tuple(name for names in GROUPS.values() for name in names)
PER_SEED = tuple(name for name in METRICS if name not in ("lr", "batch", "noise_scale"))
# For each seed, sums over k < τ: the metric, and the power of η_k that weights it.
RUNNING_SUMS = {
    "sum_suboptimality": ("suboptimality", 0),
    "sum_lr_suboptimality": ("suboptimality", 1),
    "sum_lr_grad_norm_sq": ("grad_norm_sq", 1),
    "sum_lr2_grad_norm_sq": ("grad_norm_sq", 2),
}


@dataclass
class Run:
    """`steps` has a row for each step, and `seeds` one for each checkpoint and replica."""

    steps: pd.DataFrame = field(repr=False)
    seeds: pd.DataFrame = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    folder: Path | None = None

    @property
    def config(self) -> dict[str, Any]:
        return self.summary["config"]

    @property
    def constants(self) -> dict[str, Any]:
        return self.summary["constants"]

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def smallest_gap(self) -> float:
        """Gaps below this are rounding, and stay out of fits and verdicts."""
        return max(self.constants["f_star_error"] or 0.0, SMALLEST_GAP)

    @property
    def checkpoints(self) -> np.ndarray:
        return self.seeds["step"].to_numpy()[:: self.config["seeds"]]

    def per_seed(self, name: str) -> np.ndarray:
        """A column of `seeds` as [checkpoints, replicas]."""
        return self.seeds[name].to_numpy().reshape(-1, self.config["seeds"])

    def final(self, name: str) -> tuple[float, float]:
        """The last measured value of a metric and its standard error, or NaNs."""
        known = np.flatnonzero(~np.isnan(self.steps[name].to_numpy()))
        if not len(known):
            return np.nan, np.nan
        error = self.steps[f"{name}_sem"].iat[known[-1]] if name in PER_SEED else np.nan
        return float(self.steps[name].iat[known[-1]]), float(error)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys, as the command line spells them: `schedule`, `schedule.lr`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix[:-1] if key == "name" and prefix else prefix + key] = value
    return flat
