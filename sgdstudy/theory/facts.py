"""What a run's own measurements say: its slopes, how it ended, a safe step and the noise scale."""

from typing import Any

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.theory.ending import phase
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import Slope, fit_slope

SLOPES = ("suboptimality", "grad_norm_sq", "distance_sq", "averaged_suboptimality")


def offset(run: Run) -> float:
    """γ, where slopes are taken against γ + τ."""
    return run.config["schedule"].get("offset", 0.0)


def slope(run: Run, metric: str, start: float | None = None) -> Slope | None:
    """Over the checkpoints from `start`, by default the last decade, that lie above rounding."""
    steps, samples = run.checkpoints, run.per_seed(metric)
    start = max(1, (len(run.steps) - 1) / 10 if start is None else start)
    with np.errstate(all="ignore"):
        mean = samples.mean(1)
    usable = (steps >= start) & (mean > run.smallest(metric)) & np.isfinite(mean)
    return fit_slope(offset(run) + steps[usable], samples[usable]) if usable.sum() >= 4 else None


def safe_step(run: Run, ending: dict[str, Any]) -> dict[str, Any]:
    constants, scope = run.constants, "plain SGD at this batch"
    if not run.summary["problem"]["convex"]:
        lr = run.steps["lr"].dropna()
        if ending["value"] in ("diverged", "above_start") or not run.final("loss")[0] < run.steps["loss"].iat[0]:
            return {
                "value": None,
                "text": "unknown: no theory gives one for a network, and this loss did not fall.",
            }
        value = float(lr.median())
        why = f"about {value:.4g}: this run's loss fell at such steps. No theory gives one for a network."
        return {"value": value, "text": why}
    value = 2 / constants["L_b"] if run.config["problem"]["name"] == "ridge" else 1 / constants["L_b"]
    formula = f"{round(value * constants['L_b'])}/L_b"
    if run.config["sampling"] == "shuffle":
        why = f"{formula} for {scope}: only a guide, since the theory needs independent batches"
    elif "critical_step" in constants:
        value, why = constants["critical_step"], f"the exact limit for {scope}"
    else:
        why = f"{formula}, proven for {scope}"
    return {"value": value, "text": f"a constant step below {value:.4g} ({why})."}


def noise_scale(run: Run) -> dict[str, Any]:
    """A ratio of means over the last quarter's measured steps."""
    variance, signal = (run.steps[name].to_numpy() for name in ("variance", "grad_norm_sq"))
    late = slice(int(0.75 * (len(signal) - 1)), None)
    gap, ratio = run.steps["suboptimality"].to_numpy(), variance / signal
    stages = [f"{ratio[0]:,.{0 if ratio[0] > 100 else 1}f} at the start"]
    if len(close := np.flatnonzero(gap < 0.01 * gap[0])) and close[0] < late.start and np.isfinite(ratio[close[0]]):
        stages.append(f"{ratio[close[0]]:,.0f} once the gap is down to 1%")
    if run.status == "diverged" or not np.nansum(signal[late]) > 1e-20 * np.nansum(variance[late]):
        return {"value": None, "text": f"{', '.join(stages)}, and none at the end."}
    value = float(np.nansum(variance[late]) / np.nansum(signal[late]))
    stages.append(f"{value:,.{0 if value > 100 else 1}f} at the end")
    return {"value": value, "text": f"{', '.join(stages)}. A batch far above it gains little."}


def facts(run: Run) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        ending = phase(Evidence(run))
        return {"phase": ending, "safe_step": safe_step(run, ending), "noise_scale": noise_scale(run)}


def slopes(run: Run) -> dict[str, Any]:
    fits = {metric: slope(run, metric) for metric in SLOPES if run.status == "finished"}
    return {metric: fit.record() for metric, fit in fits.items() if fit}
