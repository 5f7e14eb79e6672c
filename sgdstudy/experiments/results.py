"""Write experiments' outcomes as results.json, report.html and TensorBoard images."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sgdstudy.errors import InputError
from sgdstudy.experiments.lab import Outcome
from sgdstudy.report.layout import Cell, Page, Section, write_page
from sgdstudy.report.lead import BAD, DOUBT, GOOD, PLAIN, Lead
from sgdstudy.runs.disk import as_json
from sgdstudy.runs.folder import TENSORBOARD
from sgdstudy.runs.ownership import EXPERIMENTS, RESULTS, require_free
from sgdstudy.runs.tensorboard import TensorBoard
from sgdstudy.runs.views import FIGURES, REPORT
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, NOT_APPLICABLE, VIOLATED, overall


class Result(NamedTuple):
    outcome: Outcome
    summary: str  # The claim in a sentence.
    method: str
    command: str
    seconds: float


# The order of a lecture, and each experiment's title.
TITLES = {
    "nonconvex": "Nonconvex: the gradient gets small",
    "saddle": "Nonconvex: noise escapes a saddle",
    "noise_floor": "Strongly convex: a constant step has a floor",
    "divergence": "Strongly convex: the critical step",
    "strongly_convex": "Strongly convex: the rate 1/τ",
    "staged": "Strongly convex: steps in stages",
    "schedules": "Strongly convex: the predicted curve",
    "convex": "Convex: the rate 1/√τ",
    "batch_variance": "Batches: the variance falls as 1/b",
    "batch_rate": "Batches: where the gains stop",
    "shuffling": "Batches: shuffling",
    "remedies": "Beyond SGD: momentum, Adam and SVRG",
}
LEADS = {
    CONSISTENT: (GOOD, "The measurements agree with the theory"),
    INCONCLUSIVE: (DOUBT, "Some checks are inconclusive"),
    VIOLATED: (BAD, "The theory is contradicted"),
    NOT_APPLICABLE: (PLAIN, "It does not apply to this problem"),
}


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: [*TITLES, name].index(name))


def tally(outcome: Outcome) -> str:
    """The first finding that sets the verdict, or a count if all agree."""
    if doubts := [each for each in outcome.findings if each.verdict == outcome.verdict != CONSISTENT]:
        return doubts[0].sentence
    return f"All {len(outcome.findings)} checks agree."


def sections_of(name: str, result: Result, alone: bool) -> list[Section]:
    """The figures come first."""
    outcome, text = result.outcome, f"{result.summary} {result.method}"
    checks = Section("The checks", findings=outcome.findings, command=result.command, minor=not alone, folded=not alone)
    if not alone:
        return [Section(TITLES.get(name, name), text, outcome.charts, name=name), checks]
    first = Section(charts=outcome.charts[:2], name=name)
    more = Section("How it was measured", text, outcome.charts[2:])
    return [first, more, checks]


def page_of(results: dict[str, Result], command: str) -> Page:
    tone, verdict = LEADS[overall([result.outcome.verdict for result in results.values()])]
    sections = [section for name, result in results.items() for section in sections_of(name, result, len(results) == 1)]
    if len(results) == 1:
        ((name, result),) = results.items()
        lead = Lead(tone, verdict, f"{result.summary} {tally(result.outcome)}", result.outcome.tiles)
        return Page(TITLES.get(name, name), lead, sections)
    rows = [
        [
            Cell(TITLES.get(name, name), name),
            Cell(outcome.verdict.replace("_", " "), tone=LEADS[outcome.verdict][0]),
            summary,
        ]
        for name, (outcome, summary, *_) in results.items()
    ]
    lead = Lead(tone, verdict, f"{len(results)} experiments, in the order of a lecture.")
    return Page(
        "SGD beside its theory", lead, [Section(table=[["Experiment", "Verdict", "Claim"], *rows]), *sections], command
    )


def require_room(folder: Path, names: list[str]) -> None:
    """A folder's experiments may be run again, but not dropped. Most figures start with their experiment's name."""
    require_free(folder, EXPERIMENTS, [REPORT, *(f"{FIGURES}/{name}*.pdf" for name in names)])
    earlier = json.loads((folder / RESULTS).read_bytes()) if (folder / RESULTS).exists() else {}
    if lost := [name for name in earlier if name not in names]:
        raise InputError(f"{folder / RESULTS} holds {', '.join(lost)}, which would be lost. Choose another folder.")


def write_results(folder: Path, results: dict[str, Result], command: str) -> None:
    records = {}
    for name, (outcome, *_, seconds) in results.items():
        checks = [
            {key: getattr(each, key) for key in ("name", "verdict", "reason", "ratio", "final_ratio")}
            for each in outcome.findings
        ]
        records[name] = {"verdict": outcome.verdict, **outcome.numbers, "checks": checks, "seconds": seconds}
    images = write_page(folder, page_of(results, command), {RESULTS: as_json(records)})
    board = TensorBoard(folder / TENSORBOARD, "experiments")
    for name, png in images.items():
        board.log_image(name, png)
