"""What a search's candidates share: the problem, the settings, and the rows of the trials so far."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from sgdstudy.problems import Problem
from sgdstudy.runs.journal import Journal
from sgdstudy.schedules import AUTO, Constant, Schedule
from sgdstudy.training.describe import schedule_settings
from sgdstudy.training.search import mean_and_error
from sgdstudy.training.study import Study
from sgdstudy.training.trials import GAP, HELDOUT, Curves, trial

Row = dict[str, Any]


@dataclass
class Bench:
    """`settings` go to every `Study`. `show` is told what is being tried, and `command` gives what runs a study."""

    problem: Problem
    settings: dict[str, Any]
    show: Callable[[str], None] = lambda doing: None
    command: Callable[[Study], str] | None = None
    metric: str = GAP  # What candidates are ranked by.
    named: bool = True  # Whether the user chose the schedules.
    journal: Journal | None = None
    placed: Problem | None = None  # Held, so that every study finds the data on the device.
    trials: list[Row] = field(default_factory=list)

    def study(self, schedule: Schedule, batch: int | str, steps: int | str) -> Study:
        """At its automatic step, and ready for any other."""
        study = Study(self.problem, schedule.to_be_searched(), batch=batch, steps=steps, search=False, **self.settings)
        study.journal, self.placed = self.journal, study.placed
        return study

    def on_fresh_seeds(self, study: Study) -> Curves:
        """Those that the study's command will use."""
        self.show("fresh seeds")
        return trial(study, study.seed, study.seeds, snapshots=True)

    def outcome(self, study: Study, curves: Curves) -> Row:
        row = described(study) | {"options": options_of(study), "samples": int(study.samples[-1])}
        row |= mean_and_error("gap", curves[GAP][-1])
        for name in HELDOUT:
            row |= mean_and_error(name, curves[name][-1]) if name in curves else {}
        return row | {"command": self.command(study) if self.command else self.python_call(study)}

    def python_call(self, study: Study) -> str:
        own = {"batch": study.batch_setting, "steps": study.steps} | self.settings
        arguments = ", ".join(f"{name}={value!r}" for name, value in own.items() if value != AUTO)
        return f"sgdstudy.train(problem, schedules.{study.schedule!r}, {arguments})"

    def steps_for(self, samples: int, batch: int | str) -> int:
        """The most steps that evaluate at most so many per-sample gradients, and at least one."""
        size = self.problem.n if batch == "full" else int(batch)
        spent = self.study(Constant(), batch, max(1, samples // size)).samples
        return max(1, int(np.searchsorted(spent, samples, "right")) - 1)


def described(study: Study) -> Row:
    settings = schedule_settings(study.schedule, study.plan)
    return {
        "schedule": settings.pop("name"),
        "lr": settings.pop("lr"),
        "batch": study.batch_setting,
        "steps": study.steps,
    }


def options_of(study: Study) -> Row:
    """Those of its schedule, besides the step, that a command must name to get the same run."""
    settings = schedule_settings(study.schedule, study.plan)
    usual = {each.name: each.default for each in fields(study.schedule)} | {"horizon": study.steps}
    named = usual.keys() & settings.keys() - {"lr", "function"}
    return {name: value for name, value in settings.items() if name in named and value != usual[name]}
