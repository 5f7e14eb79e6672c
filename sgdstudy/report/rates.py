"""How fast a run fell, beside how fast the theory says that it should."""

import numpy as np

from sgdstudy.report.lead import Tile
from sgdstudy.report.numbers import fixed, number
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import FINISHED
from sgdstudy.theory import facts
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import log_slope

GAP = "suboptimality"


def long_run_slope(run: Run, metric: str) -> float | None:
    """On a strongly convex problem the last iterate follows its moving floor, which is proportional to η."""
    if metric.startswith("averaged") and run.info.constants.mu:
        return -1.0
    e = Evidence(run)
    if e.gamma and 2 * e.beta * e.mu <= 1:  # Such steps shrink too fast for the gap to follow.
        return None
    halved = e.in_stages and e.eta[-1] < e.eta[0]
    power = 1.0 if e.gamma or halved else e.power
    return (
        -power
        if power and e.mu and not e.deterministic and not e.config.departure and e.config.sampling != "shuffle"
        else None
    )


def predicted_slope(run: Run, metric: str) -> float | None:
    """Of the predicted curve, over the steps of the fitted one."""
    if f"expected_{metric}" not in run.steps:
        return None
    steps = run.snapshots[facts.fitted_snapshots(run, metric)]
    values = run.steps[f"expected_{metric}"].to_numpy()[steps]
    return float(log_slope((Evidence(run).gamma or 0.0) + steps, values)) if (values > 0).all() else None


def slope_caption(run: Run, metric: str) -> str:
    """The fitted slope, and why it is not the theory's where it is not."""
    if run.status != FINISHED or not (fit := facts.slope(run, metric)):
        return ""
    text, predicted, limit = (
        f"Fitted over the last decade of steps: {fit.text().lower()}.",
        predicted_slope(run, metric),
        long_run_slope(run, metric),
    )
    if predicted is not None:
        text += f" The predicted curve has {fixed(predicted, 2)} there."
    if limit is None or fit.near(limit, 0.1):
        return text
    why = (
        "what is left of the start is still dying away"
        if fit.value < limit
        else "the run has not settled on its noise floor"
    )
    return f"{text} The theory's slope of {number(limit, 2)} holds only in the long run, and here {why}."


def steps_to_fall(values: np.ndarray, factor: float) -> int | None:
    below = np.flatnonzero(values <= values[0] / factor)
    return int(below[0]) if len(below) else None


def rate_tile(run: Run) -> list[Tile]:
    if run.status != FINISHED or run.info.config.meters_left_out or run.final(GAP)[0] < 0:
        return []
    gaps, expected = run.steps[GAP].to_numpy(), run.steps.get(f"expected_{GAP}")
    factor = next((each for each in (100, 10, 2) if steps_to_fall(gaps, each)), None)
    value = "The gap never halved" if gaps[0] > run.smallest_gap else "It began at the optimum"
    if factor:
        value = f"{factor} times lower by step {steps_to_fall(gaps, factor):,}"
    notes = []
    if factor and expected is not None and (steps := steps_to_fall(np.where(np.isnan(gaps), np.nan, expected), factor)):
        notes.append(f"Predicted: step {steps:,}.")
    if fit := facts.slope(run, GAP):
        predicted = predicted_slope(run, GAP)
        beside = f"predicted {fixed(predicted, 2)}" if predicted is not None else "no rate is predicted"
        notes.append(f"Its late log-log slope is {fixed(fit.value, 2)}; {beside}.")
    if (run.info.exact_curve_skipped or "").startswith("The prediction was skipped"):
        notes.append("Set measure.exact_curve=true to predict one.")
    return [Tile("How fast", value, " ".join(notes))]
