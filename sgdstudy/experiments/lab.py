"""What an experiment is given, what it returns, and the ways it reaches a verdict."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from sgdstudy.problems import Linear, Problem
from sgdstudy.report.charts import Chart
from sgdstudy.report.layout import Finding
from sgdstudy.report.lead import Tile
from sgdstudy.runs.run import Run
from sgdstudy.theory.prediction import MAX_PARAMETERS
from sgdstudy.theory.statistics import Slope
from sgdstudy.training.train import train
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, NOT_APPLICABLE, overall


class NotApplicable(Exception):
    """The chosen problem does not suit the experiment."""


@dataclass
class Lab:
    """`problems` is keyed by a label such as "ridge on diabetes". `settings` go to every `train`."""

    problems: dict[str, Problem]
    settings: dict[str, Any] = field(default_factory=dict)

    def train(self, problem: Problem, schedule: Any = None, **settings: Any) -> Run:
        return train(problem, schedule, **settings | self.settings)

    def only(self, suits: Callable[[Problem], object], kind: str) -> dict[str, Problem]:
        if not (suited := {label: problem for label, problem in self.problems.items() if suits(problem)}):
            raise NotApplicable(f"It needs {kind}, which {', '.join(self.problems)} is not.")
        return suited

    def strongly_convex(self) -> dict[str, Problem]:
        return self.only(lambda problem: problem.constants.mu, "a strongly convex problem")

    def predictable(self) -> dict[str, Problem]:
        return self.only(
            lambda problem: isinstance(problem, Linear) and problem.size <= MAX_PARAMETERS and problem.constants.mu,
            f"a strongly convex linear model with at most {MAX_PARAMETERS:,} parameters",
        )


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    numbers: dict[str, Any] = field(default_factory=dict)
    tiles: list[Tile] = field(default_factory=list)  # The results that its page opens with.

    @property
    def verdict(self) -> str:
        return overall([finding.verdict for finding in self.findings])

    def observe(self, name: str, statement: str, holds: object, reason: str, otherwise: str = INCONCLUSIVE) -> None:
        """A rate that is not seen in a finite run contradicts nothing, so by default that is inconclusive."""
        self.findings.append(Finding(name, CONSISTENT if holds else otherwise, reason, statement))

    def slope(self, name: str, statement: str, fit: Slope | None, expected: float, tolerance: float) -> None:
        """Whether the fit's interval comes within `tolerance` of the expected slope."""
        if fit is None:
            return self.observe(name, statement, False, "There are too few points above rounding to fit a slope.")
        close = fit.near(expected, tolerance)
        self.observe(name, statement, close, f"{fit.text()}, against {expected:.2f} ± {tolerance:g}.".replace("-", "−"))

    def claims(self, label: str, runs: Iterable[Run], *names: str) -> None:
        """The runs' own verdicts on the named claims, where those apply."""
        records = [claim for run in runs for claim in run.info.claims if claim.verdict != NOT_APPLICABLE]
        for name in names:
            if found := [record for record in records if record.id == name]:
                verdict = overall([record.verdict for record in found])
                worst = max((each for each in found if each.verdict == verdict), key=lambda each: each.ratio or 0)
                reason = worst.reason + (f" The closest of {len(found)} runs." if len(found) > 1 else "")
                self.findings.append(replace(Finding.of(worst), name=f"{name}: {label}", reason=reason))


def slug(*parts: str) -> str:
    """A chart's name, from its experiment's and its problem's."""
    return "_".join(part.split()[0] for part in parts)
