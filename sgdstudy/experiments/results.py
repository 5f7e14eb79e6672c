"""Write experiments' outcomes as results.json, report.html and TensorBoard images."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sgdstudy.errors import InputError
from sgdstudy.experiments.lab import Outcome
from sgdstudy.report.layout import Finding, Section, write_page
from sgdstudy.runs.disk import as_json
from sgdstudy.runs.folder import TENSORBOARD
from sgdstudy.runs.ownership import EXPERIMENTS, FIGURES, RESULTS, require_free
from sgdstudy.runs.tensorboard import TensorBoard


class Result(NamedTuple):
    outcome: Outcome
    summary: str  # The claim in a sentence.
    method: str
    command: str
    seconds: float


def tally(outcome: Outcome) -> str:
    """The first finding that sets the verdict, or a count if all agree."""
    if doubts := [each for each in outcome.findings if each.verdict == outcome.verdict != "consistent"]:
        return f"{doubts[0].name}. {doubts[0].reason}"
    return f"All {len(outcome.findings)} checks agree."


def require_room(folder: Path, names: list[str]) -> None:
    """A folder's experiments may be run again, but not dropped. Most figures start with their experiment's name."""
    require_free(folder, EXPERIMENTS, [f"{FIGURES}/{name}*.pdf" for name in names])
    earlier = json.loads((folder / RESULTS).read_bytes()) if (folder / RESULTS).exists() else {}
    if lost := [name for name in earlier if name not in names]:
        raise InputError(f"{folder / RESULTS} holds {', '.join(lost)}, which would be lost. Choose another folder.")


def write_results(folder: Path, results: dict[str, Result], command: str) -> None:
    records, sections, verdicts = {}, [], []
    for name, (outcome, summary, method, own_command, seconds) in results.items():
        checks = [
            {key: getattr(each, key) for key in ("name", "verdict", "reason", "ratio", "final_ratio")}
            for each in outcome.findings
        ]
        records[name] = {"verdict": outcome.verdict, **outcome.numbers, "checks": checks, "seconds": seconds}
        findings = [replace(each, link=name) for each in outcome.findings]
        sections.append(Section(name, f"{summary} {method}", outcome.charts, findings, command=own_command, name=name))
        verdicts += (
            findings
            if len(results) == 1
            else [Finding(name, outcome.verdict, f"{summary} {tally(outcome)}", link=name)]
        )
    title = "SGD beside its theory"
    images = write_page(folder, title, sections, {RESULTS: as_json(records)}, findings=verdicts, command=command)
    board = TensorBoard(folder / TENSORBOARD)
    for name, png in images.items():
        board.log_image(name, png)
