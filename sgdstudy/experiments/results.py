"""Write experiments' outcomes as results.json, report.html and TensorBoard images."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sgdstudy.callbacks.events import TensorBoard
from sgdstudy.experiments.lab import Outcome
from sgdstudy.report.layout import Finding, Section, write_page
from sgdstudy.runs.folder import TENSORBOARD, write_json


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


def write_results(folder: Path, results: dict[str, Result], command: str) -> None:
    records, sections, verdicts = {}, [], []
    for name, (outcome, summary, method, own_command, seconds) in results.items():
        checks = [
            {key: getattr(each, key) for key in ("name", "verdict", "reason", "ratio")} for each in outcome.findings
        ]
        records[name] = {"verdict": outcome.verdict, **outcome.numbers, "checks": checks, "seconds": seconds}
        findings = [replace(each, link=name) for each in outcome.findings]
        sections.append(Section(name, f"{summary} {method}", outcome.charts, findings, command=own_command, name=name))
        verdicts += (
            findings
            if len(results) == 1
            else [Finding(name, outcome.verdict, f"{summary} {tally(outcome)}", link=name)]
        )
    write_json(folder / "results.json", records)
    board = TensorBoard(folder / TENSORBOARD)
    for name, png in write_page(folder, "SGD beside its theory", sections, findings=verdicts, command=command).items():
        board.log_image(name, png)
