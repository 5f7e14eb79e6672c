"""What a run's own measurements say: its slopes, its last phase, a safe step and the noise scale."""

from typing import Any

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.theory.statistics import Slope, fit_slope, standard_error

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
    usable = (steps >= start) & (mean > run.smallest_gap) & np.isfinite(mean)
    return fit_slope(offset(run) + steps[usable], samples[usable]) if usable.sum() >= 4 else None


def phase(run: Run) -> dict[str, Any]:
    """Compare each seed's gap in the last quarter of the run with that in the second quarter."""
    steps, gaps, last = run.checkpoints, run.per_seed("suboptimality"), len(run.steps) - 1
    if run.status == "diverged":
        return {"value": "diverged", "text": f"diverged at step {last:,}: the step is too large."}
    early, late = gaps[(steps >= 0.2 * last) & (steps < 0.55 * last)], gaps[steps >= 0.75 * last]
    level = float(np.nanmean(run.steps["suboptimality"].to_numpy()[int(0.75 * last) :]))
    if level <= run.smallest_gap:
        return {"value": "converged", "level": level, "text": "converged: the gap is below rounding."}
    if level > gaps[0].mean() > run.smallest_gap:
        return {
            "value": "above_start",
            "level": level,
            "text": "above where it began: the step is too large.",
        }
    if not len(early):
        return {"value": "unclear", "level": level, "text": "unclear: too few steps were measured exactly."}
    drops = early.mean(0) - late.mean(0)
    error = float(
        standard_error(drops)
        if len(drops) >= 4
        else np.hypot(standard_error(early.ravel()), standard_error(late.ravel()))
    )
    if drops.mean() > 3 * error or (np.isnan(error) and late.mean() < 0.8 * early.mean()):
        fall = drops.mean() / early.mean()
        text = f"still descending: the gap fell by {fall:.0%} from the second quarter of the run to the last."
        return {"value": "descending", "level": level, "text": text}
    if not error <= 0.5 * level:
        return {
            "value": "unclear",
            "level": level,
            "text": "unclear: the noise hides any trend. Use more seeds.",
        }
    text = f"at its noise floor, a gap of about {level:.2g}. A smaller step or a larger batch lowers it."
    if run.steps["lr"].iat[last - 1] < run.steps["lr"].iat[last // 2]:
        text = f"level within noise, at a gap of about {level:.2g}, while the step was still shrinking."
    return {"value": "floor", "level": level, "text": text}


def safe_step(run: Run) -> dict[str, Any]:
    constants, scope = run.constants, "plain SGD at this batch"
    if "critical_step" in constants:
        value, why = constants["critical_step"], f"the exact limit for {scope}"
    elif run.config["problem"]["name"] == "ridge":
        value, why = 2 / constants["L_b"], f"2/L_b, proven for {scope}"
    elif run.summary["problem"]["convex"]:
        value, why = 1 / constants["L_b"], f"1/L_b, proven for {scope}"
    else:
        if not (curvature := max([constants["L"], *run.summary["curvature"].values()])):
            return {"value": None, "text": "unknown: no curvature was found."}
        value = 1 / curvature
        why = "1/L at the largest curvature measured: an estimate, not a guarantee"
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
        return {"phase": phase(run), "safe_step": safe_step(run), "noise_scale": noise_scale(run)}


def slopes(run: Run) -> dict[str, Any]:
    fits = {metric: slope(run, metric) for metric in SLOPES if run.status == "finished"}
    return {metric: fit.record() for metric, fit in fits.items() if fit}
