"""The charts and words for a user's own fit, which has one seed and no theory."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd

from sgdstudy.metrics import PART_PREFIX
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.layout import Page, Section
from sgdstudy.report.lead import BAD, DOUBT, GOOD, PLAIN, Lead, Tile
from sgdstudy.report.numbers import counted, in_one_style, number
from sgdstudy.report.wording import headline
from sgdstudy.runs.run import Run

MOST_PARTS = 8
LONG_GAP = 3


def unbroken(values: pd.Series) -> list[pd.Series]:
    """The known values, cut wherever the steps between two are far more than usual."""
    values = values.dropna()
    gaps = np.diff(values.index)
    cuts = 1 + np.flatnonzero(gaps > LONG_GAP * (np.median(gaps) if len(gaps) else 0))
    return [values.iloc[start:stop] for start, stop in pairwise([0, *cuts, len(values)]) if stop > start]


def lines_of(values: pd.Series, label: str, colour: int | str) -> list[Line]:
    """A series with few values is drawn as points."""
    known = values.dropna()
    if 0 < len(known) < min(40, len(values) / 2):
        return [Line(label, known.index, known, kind="points", colour=colour)]
    pieces = unbroken(values)
    return [Line("" if place else label, each.index, each, colour=colour) for place, each in enumerate(pieces)]


def by_step(name: str, title: str, y_label: str, lines: list[Line]) -> Chart:
    positive = all((np.asarray(line.y) >= 0).all() for line in lines)
    return Chart(name, title, STEP, y_label, lines, log_x=False, log_y=positive)


def own_charts(run: Run) -> list[Chart]:
    steps = run.steps

    def lines(**labels: str) -> list[Line]:
        known = [(colour, name) for colour, name in enumerate(labels) if name in steps]
        return [line for colour, name in known for line in lines_of(steps[name], labels[name], colour)]

    losses = lines(batch_loss="of the batch", heldout_loss="validation", loss="full data")
    gradients = lines(batch_grad_norm_sq="‖g‖² of the batch", grad_norm_sq="‖∇F‖², full data")
    approximate = " (approximate)" * ("approximate" in run.info.config.measure["variance"])
    variances = lines(variance_estimate=f"from the batches{approximate}", variance="full data")
    scales = lines(
        smoothed_noise_scale="noise scale, mean over 100 steps",
        noise_scale="noise scale, full data",
        batch="batch size",
    )
    charts = [
        by_step("loss", "Loss", "loss", losses),
        by_step("grad_norm_sq", "Squared gradient norm", "squared norm", gradients),
        by_step("variance", "Gradient variance", "V", variances),
        by_step("noise_scale", "Noise scale beside the batch size", "samples", scales),
        Chart("lr", "Step size", STEP, "η", lines(lr="of the first parameter group"), log_x=False, log_y=False),
        Chart(
            "variance_shares", "Each submodule's share of the variance", STEP, "share", shares(steps), "", False, False
        ),
    ]
    charts[3].caption = "The noise scale is V/‖∇F‖². In a batch of that size, noise and signal are equal."
    return [each for each in charts if each.lines]


def shares(steps: pd.DataFrame) -> list[Line]:
    """Each is taken over a fiftieth of the run, since one step's is noisy."""
    parts: pd.DataFrame = steps.filter(regex=f"^{PART_PREFIX}").dropna(how="all")
    sums = parts.rolling(max(1, len(parts) // 50), min_periods=1).sum()
    found = sums.div(sums.sum(axis=1), axis=0).reindex(steps.index)
    largest = parts.sum().nlargest(MOST_PARTS).index if parts.shape[1] > 1 else []
    return [line for i, name in enumerate(largest) for line in lines_of(found[name], name.removeprefix(PART_PREFIX), i)]


def own_lead(run: Run) -> Lead:
    """With one seed and no F*, only the loss says how it ended: its mean over a tenth of the run, three times."""
    steps, tiles = run.steps, []
    losses = steps["batch_loss"][np.isfinite(steps["batch_loss"])]
    tenth, middle = max(1, len(losses) // 10), len(losses) // 2
    start, half, end = (losses.iloc[at : at + tenth].mean() for at in (0, middle, len(losses) - tenth))
    noise = 2 * np.nan_to_num(losses.iloc[-tenth:].std()) * math.sqrt(2 / tenth)
    sentence = f"The batch loss went from {number(start)} in the first tenth of the run to {number(end)} in the last."
    if run.first_lost_step is not None:
        lead = Lead(BAD, "Failed", f"The loss has not been finite since step {run.first_lost_step:,}.")
    elif run.status == "diverged":
        lead = Lead(BAD, "Failed", "The weights are no longer finite.")
    elif losses.empty:
        lead = Lead(PLAIN, run.status.title(), "The loss was not recorded: add Suboptimality().")
    elif run.status == "interrupted":
        lead = Lead(DOUBT, "Not finished", sentence)
    elif len(losses) < 20:
        lead = Lead(PLAIN, "Too few steps to tell how it ended", f"The last batch loss is {number(losses.iat[-1])}.")
    elif not end < start - noise:
        lead = Lead(BAD if end > start + noise else DOUBT, "The loss did not clearly fall", sentence)
    elif half - end > max(noise, 0.02 * (start - end)):
        lead = Lead(PLAIN, "Converging, but not there yet", sentence)
    else:
        lead = Lead(GOOD, "The loss has levelled off", sentence)
    for name, title in (
        ("loss", "Loss on the full data"),
        ("heldout_loss", "Validation loss"),
        ("grad_norm_sq", "Squared gradient norm"),
    ):
        if len(values := steps[name][np.isfinite(steps[name])]):
            ends = values.iloc[[0, -1]] if len(values) > 1 else values
            at = f"at step{'s' * (len(ends) > 1)} {' and '.join(f'{step:,}' for step in ends.index)}"
            tiles.append(Tile(title, " → ".join(map(number, ends)), at))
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
    if len(info.variance_shares) > 1:
        ranked = sorted(info.variance_shares.items(), key=lambda item: -item[1])
        table = [["Submodule", "Share over the run"], *([name, f"{share:.1%}"] for name, share in ranked)]
        sections.append(Section("Where the variance comes from", table=table))
    measure = run.info.config.measure
    how = [
        ["Quantity", "Measured by"],
        ["Batch loss and ‖g‖²", "the training's own loss and gradient, before clipping"],
        ["Variance from the batches", measure["variance"]],
        ["Full-data values", measure["full_data"]],
    ]
    sections.append(Section("How each was measured", table=how, name="methods"))
    return Page(headline(run), own_lead(run), sections, has_seeds=False)
