"""A sweep's runs, pooled over `seed` and cut down to what its charts need."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import Fact
from sgdstudy.runs.sweep import Sweep
from sgdstudy.theory.statistics import standard_error


@dataclass
class Pool:
    """The runs that share every swept value but `seed`. The gap is held at their common snapshots."""

    values: dict[str, Any]
    names: list[str]  # Of its runs' folders.
    accuracies: np.ndarray  # Each seed's last, on the held-out rows.
    config: dict[str, Any]
    formula: str
    status: str
    steps: np.ndarray
    samples: np.ndarray
    gaps: np.ndarray  # [snapshots, all the runs' seeds]
    batch: float  # NaN if it changes, or is the full batch.
    factor: float
    variance_ratios: np.ndarray  # batch_variance / variance at each measured step.
    floor_per_lr: np.ndarray  # For each seed, if a constant step reached its floor.
    noise_share: float  # Of the gap near the end; NaN where it is not known.

    @property
    def final(self) -> tuple[float, float]:
        """The last gap and its error. A run that did not finish has none."""
        if self.status != "finished":
            return np.nan, np.nan
        return float(self.gaps[-1].mean()), float(standard_error(self.gaps[-1]))

    def label(self, keys: Iterable[str]) -> str:
        return ", ".join(f"{key}={shown(self.values[key])}" for key in keys)


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def pool(values: dict[str, Any], runs: list[Run]) -> Pool:
    statuses = [run.status for run in runs]
    status = next(each for each in ("diverged", "finished", "interrupted") if each in statuses)
    runs = [run for run in runs if status == "interrupted" or run.status != "interrupted"]
    first, count = runs[0], min(len(run.snapshots) for run in runs)
    steps = np.array(sorted(set.intersection(*({*run.snapshots[:count].tolist()} for run in runs))), dtype=int)
    gaps = np.hstack([run.per_seed("suboptimality")[np.searchsorted(run.snapshots, steps)] for run in runs])
    lr, batch = (first.steps[name].dropna().to_numpy() for name in ("lr", "batch"))
    fixed = first.info.config.batch != "full" and np.ptp(batch) == 0
    ratios = np.concatenate([(run.steps["batch_variance"] / run.steps["variance"]).to_numpy() for run in runs])
    endings = [run.info.facts.get("phase", Fact(None, "")) for run in runs]
    at_floor = np.ptp(lr) == 0 and all(ending.value == "floor" for ending in endings)
    independent = first.info.config.sampling != "shuffle" and first.info.config.rule != "svrg"
    return Pool(
        values,
        [run.folder.name for run in runs if run.folder],
        np.concatenate([run.per_seed("heldout_accuracy")[-1] for run in runs]),
        first.info.config.flat(),
        first.info.formula.partition(" at τ")[0],
        status,
        steps,
        first.steps["samples"].to_numpy()[steps],
        np.maximum(gaps, first.smallest_gap),
        batch[0] if fixed else np.nan,
        first.factor(batch[0]),
        ratios[np.isfinite(ratios) & fixed & independent & (status != "diverged")],
        gaps[steps >= 0.75 * steps[-1]].mean(0) / lr[0] if at_floor else np.empty(0),
        endings[0].noise_share or np.nan,
    )


def pools(sweep: Sweep) -> list[Pool]:
    keys = [key for key in sweep.swept if key != "seed"]
    members = defaultdict(list)
    for name, run in sweep.runs.items():
        config, typed = run.info.config.flat(), sweep.choices.get(name, {})
        members[tuple(as_number(typed.get(key, config.get(key))) for key in keys)].append(run)
    needed = "suboptimality", "variance", "batch_variance", "lr", "batch", "heldout_accuracy"
    with np.errstate(all="ignore"):
        return [
            pool(dict(zip(keys, values, strict=True)), [run.only(*needed) for run in runs])
            for values, runs in members.items()
        ]


def as_number(value: Any) -> float | str:
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value)


def grouped(found: Iterable[Pool], keys: list[str]) -> dict[str, list[Pool]]:
    """By the values of `keys`, under their label."""
    groups = defaultdict(list)
    for each in found:
        groups[each.label(keys)].append(each)
    return groups
