"""The charts and words for a user's own fit, which has one seed and no theory."""

import math

import numpy as np
import pandas as pd

from sgdstudy.probe.parts import PREFIX
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.layout import Page, Section
from sgdstudy.report.lead import BAD, DOUBT, GOOD, PLAIN, Lead, Tile
from sgdstudy.report.numbers import counted, in_one_style, number
from sgdstudy.report.wording import headline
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


def own_lead(run: Run) -> Lead:
    """With one seed and no F*, only the loss says how it ended: its mean over a tenth of the run, three times."""
    steps, tiles = run.steps, []
    losses = steps["batch_loss"].iloc[: max(1, len(steps) - 1)]
    tenth, middle = max(1, len(losses) // 10), len(losses) // 2
    start, half, end = (losses.iloc[at : at + tenth].mean(skipna=False) for at in (0, middle, len(losses) - tenth))
    noise = 2 * np.nan_to_num(losses.iloc[-tenth:].std()) * math.sqrt(2 / tenth)
    sentence = f"The batch loss went from {number(start)} in the first tenth of the run to {number(end)} in the last."
    if losses.isna().all():
        lead = Lead(PLAIN, run.status.title(), "The loss was not recorded: add Suboptimality().")
    elif not math.isfinite(end):
        lead = Lead(BAD, "Failed", "The loss is no longer finite.")
    elif run.status == "interrupted":
        lead = Lead(DOUBT, "Not finished", sentence)
    elif not end < start - noise:
        lead = Lead(BAD if end > start + noise else DOUBT, "The loss did not clearly fall", sentence)
    elif half - end > max(noise, 0.02 * (start - end)):
        lead = Lead(PLAIN, "Converging, but not there yet", sentence)
    else:
        lead = Lead(GOOD, "The loss has levelled off", sentence)
    for name, title in (
        ("loss", "Loss on the full data"),
        ("grad_norm_sq", "Squared gradient norm"),
    ):
        if len(values := steps[name].dropna()):
            tiles.append(Tile(title, f"{number(values.iat[0])} → {number(values.iat[-1])}"))
    for name, how in (("noise_scale", "on the full data"), ("smoothed_noise_scale", "as a mean over 100 steps")):
        if name in steps and len(values := steps[name].dropna()):
            note = f"at step {values.index[-1]:,}, {how}, beside a batch of {run.info.config.batch}"
            tiles.append(Tile("Noise scale", number(values.iat[-1]), note))
            break
    lead.tiles = [*tiles, Tile("Theory", "Not checked", "It speaks of means over many seeds, and this is one.")]
    return lead


def own_page(run: Run) -> Page:
    info, config, charts = run.info, run.info.config, own_charts(run)
    batches = f"batches of {config.batch} ({config.sampling})"
    rows = [
        (
            "Method",
            f"{config.rule}, {in_one_style(info.formula)}, {batches}, on {info.device}",
        ),
        ("Model", counted(info.problem.parameters, "trained parameter")),
        *(("Note", note) for note in info.notes),
    ]
    sections = [
        Section(charts=charts[:2], name="answer"),
        Section("The run", rows=rows),
        Section("More curves", charts=charts[2:]),
    ]
    if shares := run.info.variance_shares:
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        table = [["Submodule", "Share over the run"], *([name, f"{share:.1%}"] for name, share in ranked)]
        sections.append(Section("Where the variance comes from", table=table))
    measure = run.info.config.measure
    how = [
        ["Quantity", "Measured by"],
        ["Batch loss and ‖g‖²", "the training's own loss and gradient, before clipping"],
        ["Variance at each step", measure["variance"]],
        ["Full-data values", measure["full_data"]],
    ]
    return Page(headline(run), own_lead(run), [*sections, Section("How each was measured", table=how, name="methods")])
