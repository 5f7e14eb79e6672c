"""A user's own fit as a `Run`. It has one seed and no known constants, so no claim is checked."""

from pathlib import Path

import numpy as np
import pandas as pd

from sgdstudy.probe.parts import PREFIX
from sgdstudy.runs.own_fit import OwnFit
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


def variance_shares(steps: pd.DataFrame) -> dict[str, float]:
    """Of the sum over the steps at which the variance was split."""
    sums = steps.filter(regex=f"^{PREFIX}").replace(np.inf, np.nan).sum()
    return {name.removeprefix(PREFIX): value / sums.sum() for name, value in sums.items() if sums.sum() > 0}


def own_run(probe: OwnFit, folder: Path, ended: bool, seconds: float) -> Run:
    trainer, module, feed = probe.trainer, probe.objective.module, probe.objective.feed
    steps = probe.recorder.record.tables()[0].copy()
    steps["samples"] = steps["batch"].fillna(0).cumsum().shift(fill_value=0.0)
    rows = np.unique(np.geomspace(1, len(steps), SNAPSHOTS).astype(int) - 1)
    seeds = steps.iloc[rows].assign(replica=0).reindex(columns=["step", "replica", *SEED_COLUMNS])
    lr, losses = steps["lr"].dropna(), steps["batch_loss"].dropna()
    first, last = (lr.iat[0], lr.iat[-1]) if len(lr) else (np.nan, np.nan)
    f_star = next((meter.f_star for meter in probe.meters if isinstance(getattr(meter, "f_star", None), float)), 0.0)
    config = Config(
        problem={"name": type(module).__name__, "l2": 0.0},
        data={"name": "its own data"},
        schedule={"name": "own", "lr": first},
        batch=int(steps["batch"].max()),
        sampling=feed.scheme or "by its own sampler",
        optimizer={"name": type(trainer.optimizers[0]).__name__},
        steps=probe.step,
        seeds=1,
        seed=0,
        measure={"variance": probe.method, "full_data": probe.source.method},
        device=module.device.type,
        dtype="float64" if str(next(module.parameters()).dtype) == "torch.float64" else "float32",
        loop=OWN_LOOP,
    )
    finite = all(parameter.isfinite().all() for parameter in module.parameters())
    summary = Summary(
        status=INTERRUPTED if not ended else FINISHED if finite else DIVERGED,
        command=None,
        config=config,
        formula=f"η = {first:.4g}" if first == last and lr.nunique() == 1 else f"η from {first:.4g} to {last:.4g}",
        data=DataInfo(len(feed.rows), 0, "", []),
        problem=ProblemInfo(sum(p.numel() for p in module.parameters() if p.requires_grad), False, False),
        constants=RunConstants(0.0, f_star, losses.iat[0] if len(losses) else 0.0),
        versions=versions(),
        device=module.device.type,
        notes=list(probe.warned),
        seconds=seconds,
        variance_shares=variance_shares(steps),
    )
    return Run(steps, seeds.reset_index(drop=True), summary, folder)
