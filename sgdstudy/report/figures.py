"""The charts of one run."""

import re

import numpy as np

from sgdstudy.metrics import METRICS
from sgdstudy.report.charts import STEP, Chart, Line, guide
from sgdstudy.report.names import name_of
from sgdstudy.report.paths import paths_chart
from sgdstudy.report.rates import long_run_slope, slope_caption
from sgdstudy.runs.run import Run
from sgdstudy.theory import bounds
from sgdstudy.theory.claims import Claim, Comparison, tightest_bound

# The quantities of bounds that the tables do not hold: each one's file name and title.
SUMS = {
    bounds.MEAN_GRADIENT.label: ("mean_gradient", "Mean squared gradient norm"),
    bounds.MEAN_GAP.label: ("mean_gap", "Mean gap so far"),
    bounds.WEIGHTED_GAP.label: ("step_weighted_mean_gap", "Step-weighted mean gap"),
    bounds.LATER_GAP.label: ("mean_gap_after_the_first_step", "Mean gap after the first step"),
    bounds.DESCENT_SUM.label: ("summed_descent", "Summed descent"),
}
OWN_CHARTS = ("gap_parts", "noise_floor", "paths", "variance_shares", "*_bounds")
RUN_CHARTS = sorted({*METRICS, *OWN_CHARTS, *(name for name, _ in SUMS.values())})


def measured(run: Run, metric: str, label: str = "measured", colour: int | str = 0, x: str = "step") -> Line:
    steps, values = run.steps, run.steps[metric]
    if metric == "noise_scale":  # Version 0.1.0 also wrote lagging estimates.
        values = values.where(steps["variance"].notna())
    if metric.endswith("suboptimality"):
        values = values.where(values > run.smallest_gap)
    return Line(label, steps[x], values, steps.get(f"{metric}_sem"), colour=colour)


def expected(run: Run, metric: str, label: str | None = None, colour: int | str = 6) -> list[Line]:
    """The predicted curve, if the run has it."""
    if (name := f"expected_{metric}") not in run.steps:
        return []
    values, label = run.steps[name], f"predicted ({run.info.prediction})" if label is None else label
    return [Line(label, run.steps["step"], values.where(values > run.smallest(metric)), kind="theory", colour=colour)]


def sequence_chart(run: Run, metric: str, y_label: str) -> Chart:
    """The slope that the theory has in the long run is dotted. The fitted one is only in the caption."""
    lines = [measured(run, metric), *expected(run, metric)]
    chart = Chart(metric, METRICS[metric].title, STEP, y_label, lines, slope_caption(run, metric))
    steps, values = run.snapshots, run.per_seed(metric).mean(1)
    late = (steps >= steps[-1] / 30) & (values > run.smallest(metric))
    if late.sum() > 1 and run.status != "diverged" and (slope := long_run_slope(run, metric)):
        chart.lines.append(guide(steps[late], values[late], slope))
    return chart


def parts_chart(run: Run) -> list[Chart]:
    """E F(θ) − F* = (F(Eθ) − F*) + (E F(θ) − F(Eθ))."""
    if "expected_start_suboptimality" not in run.steps:
        return []
    gap, start = run.steps["expected_suboptimality"], run.steps["expected_start_suboptimality"]
    parts = {"left from the start": start, "due to noise": gap - start}
    lines = [measured(run, "suboptimality"), *expected(run, "suboptimality")]
    for colour, (label, part) in enumerate(parts.items(), 2):
        shown = part.where(part > max(gap.min() / 100, run.smallest_gap))
        lines.append(Line(label, run.steps["step"], shown, kind="theory", colour=colour))
    caption = (
        "The part left from the start is the gap at the mean of θ, and falls faster with larger steps. "
        "The rest comes from θ's scatter, and falls with smaller steps or larger batches."
    )
    return [Chart("gap_parts", "The gap's two parts", STEP, "gap F − F*", lines, caption)]


def floor_chart(run: Run) -> list[Chart]:
    """A close-up from where the gap nears ηφV(θ*)/4, the floor that a small step settles at."""
    steps, config = run.steps.iloc[:-1], run.info.config
    if not run.info.constants.variance_at_optimum or config.departure or config.sampling == "shuffle":
        return []
    factor = run.factor(steps["batch"])
    floor = steps["lr"] * factor * run.info.constants.variance_at_optimum / 4
    near = np.flatnonzero((steps["suboptimality"] < 3 * floor) & (steps["step"] > 0))
    if len(near) < 10:
        return []
    late = Run(run.steps.iloc[near[0] :], run.seeds, run.info)
    predicted = floor.where(floor > steps["suboptimality"].min() / 10)[near[0] :]
    lines = [
        measured(late, "suboptimality"),
        Line("floor ηφV(θ*)/4", predicted.index, predicted, kind="theory", colour=6),
    ]
    return [Chart("noise_floor", "Suboptimality beside its noise floor", STEP, "gap F − F*", lines)]


def bounds_chart_name(c: Comparison) -> str:
    """The chart that shows a bound, and for any other comparison nothing."""
    if c.theory_label != "bound":
        return ""
    own = re.sub(r"[^a-z]+", "_", c.label.lower()).strip("_") or "own"
    return SUMS[c.label][0] if c.label in SUMS else f"{c.metric or own}_bounds"


def bound_charts(run: Run, claims: list[Claim]) -> dict[str, Chart]:
    found: dict[str, Chart] = {}
    for claim in claims:
        if (c := claim.comparison) is None or not (name := bounds_chart_name(c)):
            continue
        title = METRICS[c.metric].title if c.metric else SUMS.get(c.label, ("", c.label))[1]
        first = Line("measured", c.steps, np.where(c.mean > run.smallest(c.units or ""), c.mean, np.nan), c.error)
        chart = found.setdefault(name, Chart(name, f"{title}, beside its bounds", STEP, c.label, [first]))
        shown = np.where(c.theory > run.smallest(c.units or ""), c.theory, np.nan)
        if not any(np.allclose(shown, line.y, equal_nan=True, atol=0) for line in chart.lines[1:]):  # A special case.
            chart.lines.append(
                Line(
                    f"bound: {name_of(claim.id)}", c.steps, shown, kind="theory", colour=1 + (len(chart.lines) - 1) % 5
                )
            )
    return found


def charts(run: Run, claims: list[Claim]) -> list[Chart]:
    gap = "gap F − F*"
    second_moment = run.steps["grad_norm_sq"] + run.steps["batch_variance_theory"]
    found = [
        sequence_chart(run, "suboptimality", gap),
        *parts_chart(run),
        *floor_chart(run),
        sequence_chart(run, "distance_sq", "‖θ − θ*‖²"),
        sequence_chart(run, "grad_norm_sq", "‖∇F‖²"),
        sequence_chart(run, "averaged_suboptimality", "F(mean θ) − F*"),
        Chart("batch_variance", "Gradient variance", STEP, "variance", [
            measured(run, "batch_variance", "batch: measured ‖g − ∇F‖²"),
            Line("batch: predicted φV", run.steps["step"], run.steps["batch_variance_theory"], kind="theory", colour=6),
            measured(run, "variance", "one sample: V", 1),
            *expected(run, "variance", f"V, predicted ({run.info.prediction})"),
        ]),
        Chart("batch_grad_norm_sq", "Second moment of the batch gradient", STEP, "‖g‖²", [
            measured(run, "batch_grad_norm_sq"),
            Line("‖∇F‖² + φV", run.steps["step"], second_moment, kind="theory", colour=6),
        ]),
        Chart("noise_scale", "Noise scale beside the batch size", STEP, "samples", [
            measured(run, "noise_scale", "V/‖∇F‖²"), measured(run, "batch", "batch size", 1),
        ]),
        Chart("heldout_loss", "Training and held-out loss", STEP, "loss", [
            measured(run, "heldout_loss", "held-out, no penalty", 1), measured(run, "loss", "training"),
        ]),
        Chart("heldout_accuracy", "Held-out accuracy", STEP, "accuracy", [
            measured(run, "heldout_accuracy"),
        ], log_y=False),
    ]  # fmt: skip
    by_name = {chart.name: chart for chart in found if np.isfinite(chart.lines[0].y.iloc[1:]).any()}
    if "suboptimality" in by_name and np.isfinite(bound := tightest_bound(claims, len(run.snapshots) - 1)).any():
        shown = np.where(bound > run.smallest_gap, bound, np.nan)
        by_name["suboptimality"].lines.insert(
            2, Line("tightest bound", run.snapshots[1:], shown, kind="theory", colour=1)
        )
    return [*by_name.values(), *paths_chart(run), *bound_charts(run, claims).values()]
