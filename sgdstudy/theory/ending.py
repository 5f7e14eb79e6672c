"""How a run ended, in one true sentence, and what would take it further."""

import numpy as np

from sgdstudy.runs.summary import Fact
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import standard_error

SLOW = 0.1  # A gap that falls by less than this share over the later half of a run is level.
FAR = 3.0  # Beyond this many times its noise floor, noise is not what holds a gap up.


def noise_floor(e: Evidence) -> float:
    """The gap that the last quarter's steps would sustain. On a quadratic, SGD levels off at ηE‖g‖²/4."""
    late, optimizer = slice(int(0.75 * (len(e.eta) - 1)), len(e.eta)), e.config.rule
    signal, noise = (e.column(name)[late] for name in ("grad_norm_sq", "batch_variance_theory"))
    if optimizer == "svrg":
        second = np.nanmean(signal + e.column("batch_variance")[late])
    else:  # The exact value also counts rare rows that no batch drew.
        second = np.fmax(np.mean(e.column("batch_grad_norm_sq")[late]), np.fmax.reduce(signal + noise) / 2)
    eta = e.eta[late].mean()
    if optimizer == "adam":  # Each weight's step is η over the size of its own gradient.
        return float(eta * np.sqrt(e.run.info.problem.parameters * second) / 4)
    known = optimizer in ("sgd", "momentum", "svrg")
    return float(eta * second / (4 * (1 - e.config.momentum))) if known else np.nan


def stall_cause(e: Evidence, noise_share: float) -> str:
    """A slow gap falls at a rate proportional to the step, which tells what a larger one would have done."""
    late, (fall, error) = e.eta[len(e.eta) // 2 :].mean(), later_fall(e)
    rate = max((fall - 3 * np.nan_to_num(error)) / late if late else np.inf, e.mu * e.T / (1 - e.config.momentum))

    def cured_by(eta: float) -> bool:
        return bool(eta > 2 * late and rate * eta > 2 * SLOW)

    if cured_by(e.eta.max()) or (not e.convex and e.eta.max() > 10 * late):
        last_quarter = e.eta[int(0.75 * (len(e.eta) - 1)) :].mean()
        if noise_share * e.eta.max() > 0.5 * last_quarter:
            return "The steps shrank too soon, but larger ones would be noisy: decay more slowly, and raise batch."
        return "The steps shrank too soon: use schedule=constant, or a slower decay."
    if not e.convex:
        return "Either the least loss lies well above problem.f_star, or the step is too small for so short a run."
    clip = e.config.trainer.get("gradient_clip_val") or np.inf
    if e.column("batch_grad_norm_sq")[len(e.eta) - 1] > clip**2:
        return "Clipping shortens the steps: raise trainer.gradient_clip_val."
    if e.config.rule not in ("sgd", "momentum", "svrg"):
        return "The step may be too small: try a schedule.lr ten times as large."
    if cured_by(safe := (1 - e.config.momentum) / (2 * e.L_b)):
        return f"The step is too small: raise schedule.lr towards {safe:.2g}."
    slope_sq = e.column("grad_norm_sq")[e.measured]
    if not e.run.info.problem.quadratic and slope_sq[-1] > slope_sq[0] / 2 and e.L_b <= 4 * e.L:
        return (
            "F is nearly straight along the path, far from its largest curvature: try a schedule.lr ten times as large."
        )
    if e.L_b > 4 * e.L and (cured_by(1 / (2 * e.L)) or e.L_b > e.T * e.L):
        return f"A few long rows force a small step: raise batch towards {e.L_max / e.L:,.0f}, or rescale those rows."
    cause = "The problem is badly conditioned" + (f", with L/μ = {e.L / e.mu:.2g}" if e.mu else "")
    if any(note.startswith("Centred and scaled") for note in e.run.info.data.notes):
        return f"{cause}: raise problem.l2, or run many times more steps."
    return f"{cause}: give the columns one scale with data.standardize=true, or raise problem.l2 or steps."


def trend(e: Evidence) -> tuple[float, float]:
    """The gap's fall from the second quarter of the run to the last, and its error, as shares of the gap."""
    steps, gaps = e.run.snapshots, e.run.per_seed("suboptimality")
    early, late = gaps[(steps >= 0.2 * e.T) & (steps < 0.55 * e.T)], gaps[steps >= 0.75 * e.T]
    if not len(early):
        return np.nan, np.nan
    drops = early.mean(0) - late.mean(0)
    if len(drops) >= 4 or e.deterministic:
        error = 0.0 if e.deterministic else standard_error(drops)
    else:
        error = np.hypot(standard_error(early.ravel()), standard_error(late.ravel()))
    return float(drops.mean() / early.mean()), float(error / early.mean())


def later_fall(e: Evidence) -> tuple[float, float]:
    """The share by which the gap fell over the later half of the run, and its standard error."""
    gaps, by_seed = e.column("suboptimality")[e.measured], e.run.per_seed("suboptimality")
    middle = np.exp(np.interp(e.T / 2, e.measured, np.log(gaps)))
    drops = by_seed[abs(e.run.snapshots - e.T / 2).argmin()] - by_seed[-1]
    return float(1 - gaps[-1] / middle), float(standard_error(drops) / middle)


def describe(e: Evidence, level: float, floor: float) -> tuple[str, str]:
    start, f_star = e.eps_0, e.constants.f_star
    if e.below_f_star:
        way_out = "F* is wrong" if e.convex else "that is no lower bound. Lower problem.f_star"
        return "below_f_star", f"below f_star = {f_star:g}: F reached {e.lowest:.4g}, so {way_out}."
    if level <= e.run.smallest_gap:
        return "converged", "converged: the gap is below rounding."
    lifted_by_noise = e.convex and FAR * floor < level <= start + 2 * floor
    if level > 1.1 * start and not lifted_by_noise:
        if start <= e.run.smallest_gap:
            return "floor", f"at its noise floor, a gap of about {level:.2g}, after starting at the optimum."
        return "above_start", "above where it began: the step is too large."
    drop, error = trend(e)
    if np.isnan(drop):
        return "unclear", "unclear: too few steps were measured exactly. Lower measure.every, or run more steps."
    if drop < -SLOW and -drop > 5 * error and e.eta[-1] <= e.eta[len(e.eta) // 4]:
        return "rising", f"rising: the gap grew by {-drop:.0%} since the second quarter of the run. Lower the step."
    fall = later_fall(e)[0]
    if level > FAR * floor and fall < SLOW:
        how = f"fell by {fall:.1%}" if fall > 5e-4 else "hardly moved"
        text = f"stalled at a gap of {level:.3g}, far above any noise floor: it {how} over the later half of the run."
        return "stalled", f"{text} {stall_cause(e, floor / level)}"
    if (drop > SLOW and drop > 3 * error) or (level > FAR * floor and drop > 0) or (np.isnan(error) and drop > 0.2):
        return (
            "descending",
            f"still descending: the gap fell by {drop:.0%} from the second quarter of the run to the last.",
        )
    if not error <= 0.5 * (1 - drop):
        return "unclear", "unclear: the noise hides any trend. Use more seeds."
    if not level <= FAR * floor:
        return "unclear", f"level at a gap of about {level:.2g}. Try a smaller and a larger step to learn why."
    if e.eta[-1] < e.eta[len(e.eta) // 2]:
        return "floor", f"level within noise, at a gap of about {level:.2g}, while the step was still shrinking."
    if e.deterministic:
        return "floor", f"circling at a gap of about {level:.2g}. A smaller step lowers it."
    return "floor", f"at its noise floor, a gap of about {level:.2g}. A smaller step or a larger batch lowers it."


def phase(e: Evidence) -> Fact:
    if e.run.status == "diverged":
        if e.below_f_star and not e.convex and e.column("batch_loss")[: len(e.eta)][-1] < 0:
            return Fact("below_f_star", f"below f_star: F falls without limit, and was stopped at step {e.T:,}.")
        return Fact("diverged", f"diverged at step {e.T:,}: the step is too large.")
    level, floor = float(np.nanmean(e.column("suboptimality")[int(0.75 * e.T) :])), noise_floor(e)
    return Fact(*describe(e, level, floor), level, float(np.minimum(np.divide(floor, level), 1.0)))
