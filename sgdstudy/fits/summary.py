"""A user's own fit as a `Run`. It has one seed and no known constants, so no claim is checked."""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch

from sgdstudy.metrics import PART_PREFIX
from sgdstudy.runs.record import SEED_COLUMNS
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import (
    DIVERGED,
    FINISHED,
    INTERRUPTED,
    OWN_LOOP,
    Config,
    DataInfo,
    ProblemInfo,
    RunConstants,
    Summary,
    versions,
)

SNAPSHOTS = 64
OPTIONS = ("momentum", "nesterov", "betas", "weight_decay")  # Of an optimiser. A comparison names those that differ.


def variance_shares(steps: pd.DataFrame) -> dict[str, float]:
    """Of the sum over the steps at which the variance was split."""
    sums = steps.filter(regex=f"^{PART_PREFIX}").replace([np.inf, -np.inf], np.nan).sum()
    return {name.removeprefix(PART_PREFIX): value / sums.sum() for name, value in sums.items() if sums.sum() > 0}


def formula(lr: pd.Series) -> str:
    if lr.nunique() <= 1:
        return f"η = {lr.max():.4g}" if len(lr) else "η not known"
    peak = f" up to {lr.max():.4g}, and then" if lr.max() > max(lr.iat[0], lr.iat[-1]) else ""
    return f"η from {lr.iat[0]:.4g}{peak} to {lr.iat[-1]:.4g}"


def variance_methods(served: dict[Any, int]) -> str:
    used = {method: steps for method, steps in served.items() if steps}
    if len(used) > 1:
        return "; ".join(f"at {steps:,} of the steps, {method}" for method, steps in used.items())
    return str(next(iter(used or served), "none"))


def as_run(monitor: Any) -> Run:
    steps = monitor.recorder.record.tables()[0].copy()
    steps["samples"] = steps["batch"].fillna(0).cumsum().shift(fill_value=0.0)
    rows = np.unique(np.geomspace(1, max(len(steps), 1), SNAPSHOTS).astype(int) - 1)[: len(steps)]
    seeds = steps.iloc[rows].assign(replica=0).reindex(columns=["step", "replica", *SEED_COLUMNS])
    lr, losses, weight = steps["lr"].dropna(), steps["batch_loss"].dropna(), monitor.trained[0]
    stars = [meter.f_star for meter in monitor.recorder.meters if isinstance(getattr(meter, "f_star", None), float)]
    given = getattr(monitor.optimizer, "defaults", {})
    config = Config(
        problem={"name": type(monitor.model).__name__, "l2": 0.0},
        data={"name": "its own data"},
        schedule={"name": "own", "lr": lr.max()},
        batch=int(np.nan_to_num(steps["batch"].max())),
        sampling=monitor.draws.scheme or "by its own sampler",
        optimizer={"name": type(monitor.optimizer).__name__} | {key: given[key] for key in OPTIONS if given.get(key)},
        steps=monitor.step,
        seeds=1,
        seed=0,
        measure={"variance": variance_methods(monitor.estimator.methods), "full_data": monitor.full_data_method},
        device=weight.device.type,
        dtype="float64" if weight.dtype == torch.float64 else "float32",
        loop=OWN_LOOP,
    )
    summary = Summary(
        status=INTERRUPTED,
        command=None,
        config=config,
        formula=formula(lr),
        data=DataInfo(monitor.draws.rows, 0, "", []),
        problem=ProblemInfo(sum(parameter.numel() for parameter in monitor.trained), False, False),
        constants=RunConstants(0.0, stars[0] if stars else 0.0, losses.iat[0] if len(losses) else 0.0),
        versions=versions(),
        device=weight.device.type,
        notes=list(monitor.notes),
        seconds=time.perf_counter() - monitor.started,
        variance_shares=variance_shares(steps),
    )
    run = Run(steps, seeds.reset_index(drop=True), summary, monitor.folder and monitor.folder.path)
    if monitor.ended:
        finite = run.first_lost_step is None and all(parameter.isfinite().all() for parameter in monitor.trained)
        summary.status = FINISHED if finite else DIVERGED
    return run
