"""The charts of one run."""

import re

import numpy as np
from matplotlib.figure import Figure

from sgdstudy.metrics import METRICS
from sgdstudy.report.charts import STEP, Chart, Line, draw, guide
from sgdstudy.report.comparison import sweep_sections
from sgdstudy.report.own_fit import own_charts
from sgdstudy.report.paths import paths_chart
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import OWN_LOOP
from sgdstudy.runs.sweep import Sweep
from sgdstudy.theory import facts
from sgdstudy.theory.bounds import BOUNDS
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import Claim
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import log_slope


def file_name(label: str) -> str:
    return re.sub(r"[^a-z]+", "_", label.lower()).strip("_") or "bound"


RUN_CHARTS = sorted(
    {
        *METRICS,
        "gap_parts",
        "noise_floor",
        "paths",
        "variance_shares",
        *(file_name(bound.quantity.label) for bound in BOUNDS),
    }
)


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


def reference_slope(run: Run) -> float | None:
    """On a strongly convex problem the last iterate follows its moving floor, which is proportional to η."""
    e = Evidence(run)
    halved = e.in_stages and e.eta[-1] < e.eta[0]
    power = 1.0 if e.gamma or halved else e.power
    return -power if power and e.mu and not e.deterministic else None


def with_slope(chart: Chart, run: Run, steps: np.ndarray, values: np.ndarray, slope: float | None) -> Chart:
    late = (steps >= steps[-1] / 30) & (values > run.smallest(chart.name))
    if slope and late.sum() > 1 and run.status != "diverged":
        chart.lines.append(guide(steps[late], values[late], slope))
    return chart


def sequence_chart(run: Run, metric: str, y_label: str) -> Chart:
    chart = Chart(metric, METRICS[metric].title, STEP, y_label, [measured(run, metric), *expected(run, metric)])
    if run.status == "finished" and (fit := facts.slope(run, metric)):
        chart.caption = f"{fit.text()} over the last decade of steps."
    slope = -1.0 if metric.startswith("averaged") and run.info.constants.mu else reference_slope(run)
    return with_slope(chart, run, run.snapshots, run.per_seed(metric).mean(1), slope)


def parts_chart(run: Run) -> list[Chart]:
    """E F(θ) − F* = (F(Eθ) − F*) + (E F(θ) − F(Eθ))."""
    if "expected_start_suboptimality" not in run.steps:
        return []
    gap, start = run.steps["expected_suboptimality"], run.steps["expected_start_suboptimality"]
    parts = {"left from the start": start, "due to noise": gap - start}
    lines = [measured(run, "suboptimality"), *expected(run, "suboptimality")]
    for colour, (label, part) in enumerate(parts.items(), 1):
        shown = part.where(part > max(gap.min() / 100, run.smallest_gap))
        lines.append(Line(label, run.steps["step"], shown, kind="theory", colour=colour))
    caption = (
        "The part left from the start is the gap at the mean of θ, and falls faster with larger steps. "
        "The rest comes from θ's scatter, and falls with smaller steps or larger batches."
    )
    return [Chart("gap_parts", "The gap's two parts", STEP, "F − F*", lines, caption)]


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
    lines = [measured(late, "suboptimality"), Line("ηφV(θ*)/4", predicted.index, predicted, kind="theory", colour=6)]
    return [Chart("noise_floor", "Suboptimality beside its noise floor", STEP, "F − F*", lines)]


def chart_name(claim: Claim) -> str | None:
    """The chart that shows a claim."""
    if (c := claim.comparison) is None or c.theory_label == "right side":
        return None
    return c.metric or file_name(c.label)


def charts(run: Run, claims: list[Claim]) -> list[Chart]:
    gap = "F − F*" if run.info.problem.convex else "F − f_star"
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
            measured(run, "heldout_loss", "held-out, without the penalty", 1), measured(run, "loss", "training"),
        ]),
        Chart("heldout_accuracy", "Held-out accuracy", STEP, "accuracy", [
            measured(run, "heldout_accuracy"),
        ], log_y=False),
    ]  # fmt: skip
    by_name = {chart.name: chart for chart in found if np.isfinite(chart.lines[0].y.iloc[1:]).any()}
    for claim in claims:
        if (c := claim.comparison) is None or c.theory_label != "bound" or not (name := chart_name(claim)):
            continue
        if name not in by_name:
            by_name[name] = Chart(
                name,
                c.label[0].upper() + c.label[1:],
                "steps T",
                c.label,
                [Line("measured", c.steps, c.mean, c.error)],
            )
            late = np.flatnonzero(c.steps >= c.steps[-1] / 10)
            if len(late) > 1 and (c.theory[late] > 0).all() and (c.mean[late] > 0).all():
                slope = round(2 * float(log_slope(c.steps[late], c.mean[late]))) / 2
                with_slope(by_name[name], run, c.steps, c.mean, slope)
        lines = by_name[name].lines
        bounds = sum(line.label.startswith("bound") for line in lines)
        shown = np.where(c.theory > run.smallest(c.units or ""), c.theory, np.nan)
        lines.append(Line(f"bound {claim.id}", c.steps, shown, kind="theory", colour=1 + bounds % 5))
    return [*by_name.values(), *paths_chart(run)]


def plot(result: Run | Sweep) -> dict[str, Figure]:
    """The figures of a run's or a sweep's report, by name. In a notebook each shows itself."""
    if isinstance(result, Sweep):
        found = [chart for section in sweep_sections(result) for chart in section.charts]
    elif result.info.config.loop == OWN_LOOP:
        found = own_charts(result)
    else:
        found = charts(result, check(result))
    return {chart.name: draw(chart) for chart in found}
