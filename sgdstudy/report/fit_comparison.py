"""Several fits of a user's own, side by side. Each has one seed, so none is averaged with another."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdstudy.report.charts import STEP, Chart
from sgdstudy.report.comparison import colour
from sgdstudy.report.layout import Cell, Page, Section
from sgdstudy.report.lead import BAD, DOUBT, GOOD, Lead
from sgdstudy.report.numbers import counted, named_or_counted, number, with_error
from sgdstudy.report.own_fit import by_step, lines_of, own_lead
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import FINISHED, OWN_LOOP

# Each chart's name and title, its exact column, and the column that every step has.
OVERLAID = (
    ("loss", "Loss", "loss", "batch_loss"),
    ("heldout_loss", "Validation loss", "heldout_loss", None),
    ("grad_norm_sq", "Squared gradient norm", "grad_norm_sq", "batch_grad_norm_sq"),
    ("variance", "Gradient variance", "variance", "variance_estimate"),
)


class Final(NamedTuple):
    loss: float
    error: float


def has_fits(runs: Mapping[Any, Run]) -> bool:
    return any(run.info.config.loop == OWN_LOOP for run in runs.values())


def smoothed(values: pd.Series) -> pd.Series:
    """The mean over a fiftieth of the run, at the steps that have a value."""
    return values.rolling(max(1, len(values) // 50), min_periods=1, center=True).mean().where(np.isfinite(values))


def fit_charts(runs: Mapping[Any, Run]) -> list[Chart]:
    """Exact values are shown only if every fit has them, so that like is beside like."""

    def lines(series: list[pd.Series]) -> list[Any]:
        named = enumerate(zip(runs, series, strict=True))
        return [line for i, (name, values) in named for line in lines_of(values, str(name), colour(i, len(runs)))]

    charts, tables = [], [run.steps for run in runs.values()]
    for name, title, exact, estimate in OVERLAID:
        if estimate is None or all(table[exact].notna().any() for table in tables):
            charts.append(by_step(name, title, title.lower(), lines([table[exact] for table in tables])))
        else:
            found = lines([smoothed(table[estimate]) for table in tables])
            charts.append(by_step(name, f"{title} of the batches, smoothed", title.lower(), found))
    charts.append(Chart("lr", "Step size", STEP, "η", lines([table["lr"] for table in tables]), log_x=False))
    return [chart for chart in charts if chart.lines]


def finals(runs: Mapping[str, Run]) -> tuple[str, dict[str, Final]]:
    """What the finished fits are ranked by, and their values from the lowest up."""
    tables = {name: run.steps for name, run in runs.items() if run.status == FINISHED}
    if all(np.isfinite(table["loss"].iat[-1]) for table in tables.values()):
        what, found = "loss on the full data", {name: Final(table["loss"].iat[-1], 0) for name, table in tables.items()}
    else:
        losses = {name: table["batch_loss"].dropna() for name, table in tables.items()}
        late = {name: each.iloc[-max(2, len(each) // 10) :] for name, each in losses.items() if len(each)}
        what = "mean batch loss over the last tenth"
        found = {name: Final(each.mean(), each.sem()) for name, each in late.items()}
    return what, dict(sorted(found.items(), key=lambda item: item[1].loss))


def fits_lead(runs: Mapping[str, Run]) -> Lead:
    what, ranked = finals(runs)
    if not ranked:
        lead = Lead(DOUBT, "No winner", "No fit has finished with a recorded loss.")
    else:
        (name, best), *others = ranked.items()
        tied = [other for other, end in others if end.loss - best.loss <= 2 * np.hypot(end.error, best.error)]
        sentence = f"Its {what} is {with_error(*best)}"
        if tied:
            sentence += f", within noise of {named_or_counted(tied)}"
        elif others:
            sentence += f", and the next is {with_error(*others[0][1])}"
        caveat = "Each fit has one seed, and the order holds only if they share their data and loss."
        lead = Lead(DOUBT if tied else GOOD, f"Lowest loss: {name}", f"{sentence}. {caveat}")
    for status in ("diverged", "interrupted"):
        if names := [name for name, run in runs.items() if run.status == status]:
            lead.alerts.append(f"{status.title()}: {'; '.join(names)}.")
    return lead


def fits_table(runs: Mapping[str, Run]) -> list[list[Any]]:
    what, ranked = finals(runs)
    rows: list[list[Any]] = [["Rank", "Fit", "Method", "Peak step size", "Steps", what.capitalize(), "Ended"]]
    settings = [run.info.config.optimizer for run in runs.values()]
    differing = {key for each in settings for key in each if any(other.get(key) != each[key] for other in settings)}
    differing.discard("name")
    for place, name in enumerate([*ranked, *(name for name in runs if name not in ranked)], 1):
        run, config, ending = runs[name], runs[name].info.config, own_lead(runs[name])
        rank, final = (str(place), with_error(*ranked[name])) if name in ranked else ("", "")
        options = "".join(f", {key}={value}" for key, value in config.optimizer.items() if key in differing)
        method = f"{config.problem['name']}, {config.rule}{options}, batch {config.batch}"
        ended = Cell(ending.verdict, tone=BAD if ending.tone == BAD else "")
        rows.append([rank, name, method, number(run.steps["lr"].max()), f"{config.steps:,}", final, ended])
    return rows


def fits_page(runs: Mapping[str, Run]) -> Page:
    charts = fit_charts(runs)
    for chart in charts:
        chart.name = f"fits_{chart.name}"
    sections = [Section(table=fits_table(runs), name="ranking"), Section("Curves", charts=charts, name="curves")]
    return Page(f"A comparison of {counted(len(runs), 'fit')}", fits_lead(runs), sections, has_seeds=False)
