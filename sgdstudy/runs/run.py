"""A run: two tables and a summary. Everything else that the product shows is a view of these."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FORMAT_VERSION = 1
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
        """Gaps below this are rounding, and stay out of fits and verdicts. It follows the scale of F.

        A squared residual r² is off by about ulp(y)·r, and never gets far below ulp(y)².
        """
        ulp, least = float(np.finfo(self.config["dtype"]).eps), abs(self.constants["f_star"])
        start = max(abs(self.constants["initial_loss"] or 0.0), least)
        size = start if self.config["problem"]["name"] == "logistic" else math.sqrt(start * least)
        return max(self.constants["f_star_error"] or 0.0, 32 * ulp * size, (2048 * ulp) ** 2 * start)

    def smallest(self, metric: str) -> float:
        """`smallest_gap` in the units of `metric`."""
        L, mu = self.constants["L"] or 1.0, self.constants["mu"]
        return self.smallest_gap * {"grad_norm_sq": mu or L, "distance_sq": 1 / L}.get(metric, 1.0)

    @property
    def departure(self) -> str | None:
        """What makes this run other than plain SGD, θ ← θ − ηg."""
        return departure(self.config["optimizer"]["name"], self.config.get("trainer", {}))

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


def departure(optimizer: str, trainer: dict[str, Any]) -> str | None:
    if optimizer != "sgd":
        return optimizer
    return "clipping" if trainer.get("gradient_clip_val") else "another precision" if "precision" in trainer else None


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys, as the command line spells them: `schedule`, `schedule.lr`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix[:-1] if key == "name" and prefix else prefix + key] = value
    return flat
