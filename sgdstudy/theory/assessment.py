"""Set the theory beside a run that has ended."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sgdstudy.plan import Plan
from sgdstudy.problems import Linear, Problem
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import DIVERGED, EXACT
from sgdstudy.steppers.groups import blas_controller
from sgdstudy.theory import facts, ridge
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import Claim
from sgdstudy.theory.expected import Unpredicted, expected

GRID = 25


def add_prediction(run: Run, problem: Problem, plan: Plan, budget: float) -> None:
    """The expected curves, if they take at most `budget` nanoseconds. Exact ones bring a floor and a critical step."""
    info, config = run.info, run.info.config
    if not isinstance(problem, Linear) or config.alteration:
        return
    try:
        info.prediction, curves = expected(problem, plan, config.rule, config.momentum, budget)
    except Unpredicted as reason:
        info.exact_curve_skipped = str(reason)
        return
    for name, curve in curves.items():
        run.steps[f"expected_{name}"] = curve[: len(run.steps)]
    if info.prediction == EXACT:
        moments = ridge.moments(problem)
        critical = moments.critical_step(plan.factor[0])
        settles = np.ptp(plan.lr) == 0 and np.ptp(plan.batch) == 0 and 0 < plan.lr[0] < critical
        floor = moments.floor(plan.lr[0], plan.factor[0]) if settles else None
        info.constants = replace(info.constants, critical_step=critical, exact_floor=floor)


def landscape(run: Run, problem: Problem) -> dict[str, Any] | None:
    """F on a grid that holds the seeds' paths and θ*."""
    if "theta_1" not in run.seeds or run.status == DIVERGED:
        return None
    points = run.seeds[["theta_1", "theta_2"]].dropna().to_numpy()
    points = points if problem.optimum is None else np.vstack([points, np.ravel(problem.optimum)])
    margin = 0.15 * np.maximum(np.ptp(points, axis=0), 0.2 * np.ptp(points, axis=0).max() or 1.0)
    x, y = np.linspace(points.min(0) - margin, points.max(0) + margin, GRID).T
    theta = torch.tensor(np.stack(np.meshgrid(x, y), -1).reshape(-1, 2), dtype=problem.dtype)
    loss = problem.to(torch.device("cpu"), problem.dtype).exact(theta)[1]["loss"]
    return {"x": x, "y": y, "F": loss.view(GRID, GRID).numpy()}


def assess(run: Run, problem: Problem, plan: Plan, budget: float) -> list[Claim]:
    """Add the expected curves to its table, and the verdicts, slopes and facts to its summary."""
    with blas_controller().limit(limits=1, user_api="blas"):  # Waking threads costs more than these products.
        add_prediction(run, problem, plan, budget)
        claims = check(run)
        run.info.claims = list(claims)
        run.info.slopes, run.info.facts = facts.slopes(run), facts.facts(run)
    run.info.landscape = landscape(run, problem)
    return claims
