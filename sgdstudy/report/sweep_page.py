"""report.html for a sweep: which run won, then the curves, and then each run."""

import numpy as np

from sgdstudy.report.answer import ending
from sgdstudy.report.comparison import GAP, LR, SWEEP_CHARTS, sweep_sections
from sgdstudy.report.fit_comparison import fits_page, has_fits
from sgdstudy.report.layout import Cell, Page, Section, write_page
from sgdstudy.report.lead import BAD, DOUBT, GOOD, PLAIN, Lead
from sgdstudy.report.names import name_of
from sgdstudy.report.numbers import counted, in_one_style, named_or_counted, number, percent, with_error
from sgdstudy.report.pooling import Pool, pools
from sgdstudy.report.wording import data_name
from sgdstudy.runs.ownership import RUNS_TABLE
from sgdstudy.runs.sweep import Sweep
from sgdstudy.runs.views import FIGURES, REPORT
from sgdstudy.theory.statistics import standard_error, within_noise
from sgdstudy.verdicts import VIOLATED, tally

SWEEP_VIEWS = (RUNS_TABLE, REPORT, *(f"{FIGURES}/{name}.pdf" for name in SWEEP_CHARTS))
NEED_TUNING = ("schedule", "optimizer")
SHOWN_ROWS, MOST_ALERTS = 16, 3
ENDED = {
    "floor": "at its noise floor",
    "descending": "still descending",
    "above_start": "above its start",
    "below_f_star": "below its minimum",
}


def anchor(sweep: Sweep, name: str) -> str:
    return f"run-{list(sweep.runs).index(name) + 1}"


def unfair(sweep: Sweep) -> str:
    """Why the order of the final gaps names no winner, if it does not."""
    infos = [run.info for run in sweep.runs.values()]
    if len({(info.data.fingerprint, info.config.l2, f"{info.constants.f_star:.9g}") for info in infos}) > 1:
        return "The runs have different objectives, so their gaps cannot be compared."
    tuned = LR in sweep.swept or all(info.search for info in infos)
    groups = [group for key in sweep.swept if (group := key.split(".")[0]) in NEED_TUNING]
    if groups and not tuned:
        why = f"The step sizes were not tuned, and tuning can reverse this order, so it names no best {groups[0]}."
        return f"{why} Add schedule.lr=best, or use tune.py."
    return ""


def final_name(sweep: Sweep) -> str:
    """A network's gap from 0 is its loss."""
    return "gap" if any(run.info.problem.convex or run.info.constants.f_star for run in sweep.runs.values()) else "loss"


def label(each: Pool) -> str:
    return each.label(each.values) or "all seeds"


def sweep_lead(sweep: Sweep, ranked: list[Pool]) -> Lead:
    finished = [each for each in ranked if each.status == "finished"]
    claims = [(name, claim) for name, run in sweep.runs.items() for claim in run.info.claims]
    if not finished:
        lead = Lead(BAD if ranked or sweep.failures else DOUBT, "No winner", "No run has finished without diverging.")
    elif why := unfair(sweep):
        lead = Lead(PLAIN, "No winner", why)
    else:
        best, *others = finished
        tied = [label(each) for each in others if within_noise(each.gaps[-1], best.gaps[-1])]
        sentence = f"It ends at a {final_name(sweep)} of {with_error(*best.final)}"
        if tied:
            sentence += f", within noise of {named_or_counted(tied)}"
        elif others:
            sentence += f", and the next is {number(others[0].final[0] / best.final[0], 2)} times as high"
        if len({each.samples[-1] for each in finished}) > 1:
            sentence += ". The runs saw different numbers of samples, so this says nothing of cost"
        if best.gaps.shape[1] < 2:
            sentence += ". With one seed the order may be chance"
        lead = Lead(GOOD, f"Lowest {final_name(sweep)}: {label(best)}", sentence + ".")
    lead.sentence += f" Checks of the theory: {counts}." if (counts := tally(claim for _, claim in claims)) else ""
    alerts = [f"{name} failed: {message}" for name, message in sweep.failures.items()]
    alerts += [f"{name} violates “{name_of(claim.id)}”." for name, claim in claims if claim.verdict == VIOLATED]
    lead.alerts = alerts[:MOST_ALERTS] + (
        [f"And {len(alerts) - MOST_ALERTS} more, which runs.csv lists."] if alerts[MOST_ALERTS:] else []
    )
    if diverged := sum(run.status == "diverged" for run in sweep.runs.values()):
        lead.alerts.append(f"{counted(diverged, 'run')} diverged.")
    if unfinished := len(sweep.waiting) + sum(run.status == "interrupted" for run in sweep.runs.values()):
        lead.alerts.append(f"Not finished: {counted(unfinished, 'run')}.")
    return lead


def ranking(sweep: Sweep, ranked: list[Pool]) -> list[Section]:
    """Runs that differ only in `seed` share a row."""
    has_accuracy, fair = any(np.isfinite(each.accuracies).any() for each in ranked), not unfair(sweep)
    header = [
        "Rank",
        "Run",
        "First step size",
        f"Final {final_name(sweep)}",
        "Beside the first",
        *["Held-out accuracy"] * has_accuracy,
        "Ended",
    ]
    rows = []
    for rank, each in enumerate(ranked, 1):
        finished, phase = each.status == "finished", sweep.runs[each.names[0]].info.facts.get("phase")
        beside = Cell("")
        if finished and rank > 1:
            tied = within_noise(each.gaps[-1], ranked[0].gaps[-1])
            beside = (
                Cell("within noise", tone=GOOD * fair)
                if tied
                else Cell(f"{number(each.final[0] / ranked[0].final[0], 2)} times as high")
            )
        accuracy = percent(each.accuracies.mean(), float(standard_error(each.accuracies))) if finished else ""
        ended = ENDED.get(phase.value, phase.value) if finished and phase else each.status
        bad = each.status == "diverged" or (finished and ending(sweep.runs[each.names[0]].only(GAP)).tone == BAD)
        row = [str(rank) * finished, Cell(label(each), anchor(sweep, each.names[0])), number(each.config[LR])]
        rows.append([*row, with_error(*each.final), beside, *[accuracy] * has_accuracy, Cell(ended, tone=BAD * bad)])
    rest = [Section(f"{len(rows) - SHOWN_ROWS} more", table=[header, *rows[SHOWN_ROWS:]], folded=True)]
    return (
        [Section(table=[header, *rows[:SHOWN_ROWS]], name="ranking"), *rest * (len(rows) > SHOWN_ROWS)] if rows else []
    )


def each_run(sweep: Sweep) -> list[Section]:
    sections = [
        Section(
            "Each run", "Each has a folder of its name. scripts/report.py builds its own report there.", name="runs"
        )
    ]
    for name, run in sweep.runs.items():
        phase = run.info.facts.get("phase")
        rows = [
            ("Ended", in_one_style(phase.text) if phase else run.status),
            ("Step size", in_one_style(run.info.formula)),
        ]
        rows += [("Checks", counts)] if (counts := tally(run.info.claims)) else []
        sections.append(Section(name, rows=rows, command=run.info.command, name=anchor(sweep, name), minor=True))
    return sections


def by_rank(found: list[Pool]) -> list[Pool]:
    with np.errstate(all="ignore"):
        return sorted(
            found,
            key=lambda each: (
                np.nan_to_num(each.final[0], nan=np.inf, posinf=1e308) if each.status == "finished" else np.inf
            ),
        )


def write_sweep_report(sweep: Sweep) -> None:
    if has_fits(sweep.runs):
        page = fits_page(sweep.runs)
        page.lead.alerts += [f"{name} failed: {message}" for name, message in sweep.failures.items()]
        write_page(sweep.folder, page)
        return
    found = pools(sweep)
    ranked, over = by_rank(found), f" over {', '.join(sweep.swept)}" if sweep.swept else ""
    problems = {
        f"{run.info.config.problem['name']} on {data_name(run.info.config.data)}" for run in sweep.runs.values()
    }
    over += f": {problems.pop()}" if len(problems) == 1 else ""
    with np.errstate(all="ignore"):
        sections = [*ranking(sweep, ranked), *sweep_sections(found), *each_run(sweep)]
        page = Page(
            f"A sweep of {counted(len(sweep.table), 'run')}{over}", sweep_lead(sweep, ranked), sections, sweep.command
        )
    write_page(sweep.folder, page)
