"""The charts and words for a user's own fit, which has one seed and no theory."""

import numpy as np
import pandas as pd

from sgdstudy.probe.parts import PREFIX
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.layout import Section
from sgdstudy.report.wording import Rows, counted
from sgdstudy.runs.run import Run

MOST_PARTS = 8


def own_charts(run: Run) -> list[Chart]:
    steps = run.steps

    def lines(*wanted: tuple[str, str]) -> list[Line]:
        """A series with few values is drawn as points."""
        found = []
        for colour, (name, label) in enumerate(wanted):
            if name in steps and len(values := steps[name].dropna()):
                sparse = len(values) < min(40, len(steps) / 2)
                found.append(Line(label, values.index, values, None, "points" if sparse else "measured", colour))
        return found

    def chart(name: str, title: str, y_label: str, found: list[Line]) -> Chart:
        positive = all((np.asarray(line.y) >= 0).all() for line in found)
        return Chart(name, title, STEP, y_label, found, log_x=False, log_y=positive)

    scales = ("smoothed_noise_scale", "noise scale, mean over 100 steps"), ("noise_scale", "noise scale, full data")
    gradients = ("batch_grad_norm_sq", "‖g‖² of the batch"), ("grad_norm_sq", "‖∇F‖², full data")
    variances = ("variance_estimate", "from the batch"), ("variance", "full data")
    charts = [
        chart("loss", "Loss", "loss", lines(("batch_loss", "of the batch"), ("loss", "full data"))),
        chart("grad_norm_sq", "Squared gradient norm", "squared norm", lines(*gradients)),
        chart("variance", "Gradient variance", "V", lines(*variances)),
        chart("noise_scale", "Noise scale beside the batch size", "samples", lines(*scales, ("batch", "batch size"))),
    ]
    charts[-1].caption = "The noise scale is V/‖∇F‖². In a batch of that size, noise and signal are equal."
    parts: pd.DataFrame = steps.filter(regex=f"^{PREFIX}").dropna(how="all")
    shares = parts.div(parts.sum(axis=1), axis=0)[parts.sum().nlargest(MOST_PARTS).index]
    by_part = [Line(name.removeprefix(PREFIX), shares.index, shares[name], colour=i) for i, name in enumerate(shares)]
    charts.append(
        Chart("variance_shares", "Each submodule's share of the variance", STEP, "share", by_part, "", False, False)
    )
    return [each for each in charts if each.lines]


def own_rows(run: Run) -> Rows:
    info, config, steps = run.info, run.info.config, run.steps
    rows = []
    for name, title in (("loss", "Loss"), ("batch_loss", "Batch loss")):
        if len(values := steps[name].dropna()):
            rows.append((title, f"from {values.iat[0]:.4g} to {values.iat[-1]:.4g}"))
    for name, how in (("noise_scale", "on the full data"), ("smoothed_noise_scale", "as a mean over 100 steps")):
        if name in steps and len(values := steps[name].dropna()):
            rows.append(
                (
                    "Noise scale",
                    f"{values.iat[-1]:,.4g} at step {values.index[-1]:,}, {how}, beside a batch of {config.batch}",
                )
            )
            break
    return [
        *rows,
        (
            "Method",
            f"{config.rule}, {info.formula}, batches of {config.batch} ({config.sampling}), on {info.device}",
        ),
        ("Model", counted(info.problem.parameters, "trained parameter")),
        *(("Note", note) for note in info.notes),
    ]


def own_sections(run: Run) -> list[Section]:
    sections = {chart.name: Section(chart.title, charts=[chart], name=chart.name) for chart in own_charts(run)}
    if shares := run.info.variance_shares:
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        table = [["Submodule", "Share over the run"], *([name, f"{share:.1%}"] for name, share in ranked)]
        sections["variance_shares"].table = table
    measure = run.info.config.measure
    how = [
        ["Quantity", "Measured by"],
        ["Batch loss and ‖g‖²", "the training's own loss and gradient, before clipping"],
        ["Variance at each step", measure["variance"]],
        ["Full-data values", measure["full_data"]],
    ]
    return [*sections.values(), Section("How each was measured", table=how, name="methods")]
