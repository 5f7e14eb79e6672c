"""What a run's own measurements say: its slopes, how it ended, a safe step and the noise scale."""

from typing import Any

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import Fact
from sgdstudy.theory.ending import phase
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import Slope, fit_slope

SLOPES = ("suboptimality", "grad_norm_sq", "distance_sq", "averaged_suboptimality")


def fitted_snapshots(run: Run, metric: str) -> np.ndarray:
    """Those of the last decade of steps that lie above rounding."""
    with np.errstate(all="ignore"):
        mean = run.per_seed(metric).mean(1)
    return (run.snapshots >= max(1, (len(run.steps) - 1) / 10)) & (mean > run.smallest(metric)) & np.isfinite(mean)


def slope(run: Run, metric: str, offset: float | None = None) -> Slope | None:
    """For η = β/(γ + τ) it is against γ + τ, the `offset`."""
    steps, samples, usable = run.snapshots, run.per_seed(metric), fitted_snapshots(run, metric)
    offset = (Evidence(run).gamma or 0.0) if offset is None else offset
    return fit_slope(offset + steps[usable], samples[usable]) if usable.sum() >= 4 else None


def safe_step(run: Run, ending: Fact) -> Fact:
    constants, scope = run.info.constants, "plain SGD at this batch"
    if not run.info.problem.convex:
        lr = run.steps["lr"].dropna()
        if ending.value in ("diverged", "above_start") or not run.final("loss")[0] < run.steps["loss"].iat[0]:
            return Fact(None, "unknown: no theory gives one for a network, and this loss did not fall.")
        value = float(lr.median())
        why = f"about {value:.4g}: this run's loss fell at such steps. No theory gives one for a network."
        return Fact(value, why)
    if constants.L_max is None or not constants.L_b:
        return Fact(None, "unknown: the problem gives no L_max.")
    value, formula = (2 / constants.L_b, "2/L_b") if run.info.problem.quadratic else (1 / constants.L_b, "1/L_b")
    if run.info.config.sampling == "shuffle":
        why = f"{formula} for {scope}: only a guide, since the theory needs independent batches"
    elif constants.critical_step:
        value, why = constants.critical_step, f"the exact limit for {scope}"
    else:
        why = f"{formula}, proven for {scope}"
    return Fact(value, f"a constant step below {value:.4g} ({why}).")


def noise_scale(run: Run) -> Fact:
    """A ratio of means over the last quarter's measured steps."""
    variance, signal = (run.steps[name].to_numpy() for name in ("variance", "grad_norm_sq"))
    late = slice(int(0.75 * (len(signal) - 1)), None)
    gap, ratio = run.steps["suboptimality"].to_numpy(), variance / signal
    stages = [f"{ratio[0]:,.{0 if ratio[0] > 100 else 1}f} at the start"]
    if len(close := np.flatnonzero(gap < 0.01 * gap[0])) and close[0] < late.start and np.isfinite(ratio[close[0]]):
        stages.append(f"{ratio[close[0]]:,.0f} once the gap is down to 1%")
    if run.status == "diverged" or not np.nansum(signal[late]) > 1e-20 * np.nansum(variance[late]):
        return Fact(None, f"{', '.join(stages)}, and none at the end.")
    value = float(np.nansum(variance[late]) / np.nansum(signal[late]))
    stages.append(f"{value:,.{0 if value > 100 else 1}f} at the end")
    return Fact(value, f"{', '.join(stages)}.")


def facts(run: Run) -> dict[str, Fact]:
    if run.info.config.meters_left_out:
        return {}
    with np.errstate(all="ignore"):
        ending = phase(Evidence(run))
        return {"phase": ending, "safe_step": safe_step(run, ending), "noise_scale": noise_scale(run)}


def slopes(run: Run) -> dict[str, Any]:
    offset = Evidence(run).gamma or 0.0
    fits = {metric: slope(run, metric, offset) for metric in SLOPES if run.status == "finished"}
    return {metric: fit.record() for metric, fit in fits.items() if fit}
