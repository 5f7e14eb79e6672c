"""What a search's candidates share: the problem, the settings, and the rows of the trials so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sgdstudy.problems import Problem
from sgdstudy.schedules import Constant, Schedule
from sgdstudy.training.describe import schedule_settings
from sgdstudy.training.search import mean_and_error
from sgdstudy.training.study import Study
from sgdstudy.training.trials import GAP, Curves

Row = dict[str, Any]
HELDOUT = ("heldout_loss", "heldout_accuracy")


@dataclass
class Bench:
    """`settings` go to every `Study`. `show` is told what is being tried."""

    problem: Problem
    settings: dict[str, Any]
    show: Callable[[str], None] = lambda doing: None
    trials: list[Row] = field(default_factory=list)

    def study(self, schedule: Schedule, batch: int | str, steps: int | str) -> Study:
        """At its automatic step, and ready for any other."""
        return Study(self.problem, schedule.to_be_searched(), batch=batch, steps=steps, search=False, **self.settings)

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


def outcome(study: Study, curves: Curves, at: int = -1) -> Row:
    """A candidate on fresh seeds."""
    row = described(study) | {"samples": int(study.samples[-1])} | mean_and_error("gap", curves[GAP][at])
    for name in HELDOUT:
        row |= mean_and_error(name, curves[name][at]) if name in curves else {}
    return row
