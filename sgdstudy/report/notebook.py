"""`plot`, and how results show themselves in a notebook."""

import base64
from collections.abc import Mapping
from typing import Any

import pandas as pd
from markupsafe import Markup

from sgdstudy.errors import InputError
from sgdstudy.metrics import METRICS
from sgdstudy.report import tuning
from sgdstudy.report.answer import run_lead
from sgdstudy.report.charts import AXES, Chart, draw, encode
from sgdstudy.report.comparison import colour, sweep_sections
from sgdstudy.report.figures import charts, measured
from sgdstudy.report.fit_comparison import fit_charts, fits_lead, fits_table, has_fits
from sgdstudy.report.layout import Cell
from sgdstudy.report.lead import Lead
from sgdstudy.report.own_fit import own_charts, own_lead
from sgdstudy.report.pooling import pools
from sgdstudy.report.sweep_page import by_rank, ranking, sweep_lead
from sgdstudy.report.wording import headline
from sgdstudy.runs.experiments import Experiments
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import OWN_LOOP
from sgdstudy.runs.sweep import Sweep
from sgdstudy.runs.tuning import Tuning
from sgdstudy.theory.checks import check

OVERLAID = ("suboptimality", "loss", "grad_norm_sq", "variance", "heldout_accuracy")


class Figures(dict):
    """Matplotlib figures by name. A notebook shows them all."""

    def _repr_html_(self) -> str:
        image = Markup('<img alt="{}" width="480" src="data:image/png;base64,{}">')
        return "".join(
            image.format(name, base64.b64encode(encode(figure, "png")).decode()) for name, figure in self.items()
        )


def overlays(runs: Mapping[Any, Run]) -> list[Chart]:
    if not runs or not all(isinstance(run, Run) for run in runs.values()):
        raise InputError('plot takes a run, a sweep, a search, or runs by name as in {"constant": run, …}.')
    if has_fits(runs):
        return fit_charts(runs)
    found = []
    for metric, x in [*((metric, "step") for metric in OVERLAID), (OVERLAID[0], "samples")]:
        word, x_label = AXES[x]
        lines = [
            measured(run, metric, str(name), colour(i, len(runs)), x) for i, (name, run) in enumerate(runs.items())
        ]
        title, name = METRICS[metric].title, metric if x == "step" else f"{metric}_by_{word}"
        if any(line.y.notna().any() for line in lines):
            found.append(Chart(name, title, x_label, title.lower(), lines, log_y=not metric.endswith("accuracy")))
    return found


def plot(result: Run | Sweep | Tuning | Mapping[Any, Run]) -> Figures:
    """The figures of a report, by name. Runs that are given by name are overlaid."""
    if isinstance(result, Experiments):
        raise InputError(
            f"The experiments' figures are in {result.folder / 'figures'}, and their numbers in `results`."
        )
    if isinstance(result, Sweep) and has_fits(result.runs):
        found = fit_charts(result.runs)
    elif isinstance(result, Sweep):
        found = [chart for section in sweep_sections(pools(result)) for chart in section.charts]
    elif isinstance(result, Tuning):
        found = tuning.charts(result)
    elif isinstance(result, Run):
        found = own_charts(result) if result.info.config.loop == OWN_LOOP else charts(result, check(result))
    else:
        found = overlays(result if isinstance(result, Mapping) else {})
    return Figures({chart.name: draw(chart) for chart in found})


def summary_html(title: str, lead: Lead, table: list[list[Any]]) -> str:
    texts = [[cell.text if isinstance(cell, Cell) else cell for cell in row] for row in table]
    parts = [Markup("<p>{}</p><p><b>{}.</b> {}</p>").format(title, lead.verdict, lead.sentence)]
    parts += [Markup("<p><b>{}</b></p>").format(alert) for alert in lead.alerts]
    parts += [Markup("<pre>{}</pre>").format(lead.command)] if lead.command else []
    with pd.option_context("display.max_colwidth", None):
        return "".join(parts) + (pd.DataFrame(texts[1:], columns=texts[0]).to_html(index=False) if texts else "")


def as_html(result: Run | Sweep | Tuning) -> str:
    if isinstance(result, Tuning):
        return summary_html(tuning.title(result), tuning.lead(result), tuning.table(result))
    if isinstance(result, Sweep) and has_fits(result.runs):
        return summary_html("A comparison of fits", fits_lead(result.runs), fits_table(result.runs))
    if isinstance(result, Sweep):
        ranked = by_rank(pools(result))
        table = next((section.table for section in ranking(result, ranked)), [])
        return summary_html(f"A sweep over {', '.join(result.swept)}", sweep_lead(result, ranked), table)
    lead = own_lead(result) if result.info.config.loop == OWN_LOOP else run_lead(result)
    return summary_html(headline(result), lead, [["", "Result", "Note"], *(list(tile[:3]) for tile in lead.tiles)])
