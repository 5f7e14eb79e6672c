"""`predict`: the curves that `train` would measure with endless seeds, without running one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from sgdstudy.problems import Problem
from sgdstudy.schedules import AUTO, Schedule
from sgdstudy.steppers.groups import blas_controller
from sgdstudy.theory.expected import expected
from sgdstudy.training.study import Study

COLUMNS = ("suboptimality", "grad_norm_sq", "distance_sq", "variance", "start_suboptimality")


def predict(
    problem: Problem,
    schedule: Schedule | Callable[[int], float] | None = None,
    *,
    batch: int | str = 64,
    steps: int | str = AUTO,
    sampling: str = "iid",
    optimizer: Any = "sgd",
) -> pd.DataFrame:
    """A row for each step. `attrs["prediction"]` is "exact" or "approximate". The arguments are those of `train`."""
    study = Study(
        problem, schedule, batch=batch, steps=steps, sampling=sampling, optimizer=optimizer, seeds=1, device="cpu"
    )
    rule = study.optimizer.settings()
    with blas_controller().limit(limits=1, user_api="blas"):
        kind, curves = expected(problem, study.plan, rule["name"], rule.get("momentum", 0.0))
    table = pd.DataFrame({"step": np.arange(study.steps + 1)} | {name: curves[name] for name in COLUMNS})
    table.attrs["prediction"] = kind
    return table
