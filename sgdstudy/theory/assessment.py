"""Set the theory beside a run that has ended."""

from dataclasses import replace

import numpy as np

from sgdstudy.plan import Plan
from sgdstudy.problems import Linear, Problem
from sgdstudy.runs.run import Run
from sgdstudy.steppers.groups import blas_controller
from sgdstudy.theory import facts, ridge
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import Claim


def add_exact_curve(run: Run, problem: Problem, plan: Plan, budget: float) -> None:
    """Ridge's expected curves, floor and critical step, if they take at most `budget` nanoseconds."""
    info = run.info
    if not (isinstance(problem, Linear) and problem.is_quadratic) or info.config.departure:
        return
    if problem.quadratic is None or problem.d > ridge.MAX_FEATURES:
        limits = f"at most {ridge.MAX_FEATURES} features and a Hessian that is far from singular"
        info.exact_curve_skipped = f"The exact curve needs {limits}."
    elif (cost := ridge.cost(problem, plan.steps)) > budget:
        way_out = f"It takes about {cost / 1e9:.2g} s: set measure.exact_curve=true."
        info.exact_curve_skipped = f"The exact curve was skipped. {way_out}"
    elif plan.sampler.scheme != "shuffle":
        moments = ridge.moments(problem)
        for name, curve in moments.curves(plan.lr, plan.factor).items():
            run.steps[f"expected_{name}"] = curve[: len(run.steps)]
        critical = moments.critical_step(plan.factor[0])
        settles = np.ptp(plan.lr) == 0 and np.ptp(plan.batch) == 0 and 0 < plan.lr[0] < critical
        floor = moments.floor(plan.lr[0], plan.factor[0]) if settles else None
        info.constants = replace(info.constants, critical_step=critical, exact_floor=floor)


def assess(run: Run, problem: Problem, plan: Plan, budget: float) -> list[Claim]:
    """Add the expected curves to its table, and the verdicts, slopes and facts to its summary."""
    with blas_controller().limit(limits=1, user_api="blas"):  # Waking threads costs more than these products.
        add_exact_curve(run, problem, plan, budget)
        claims = check(run)
        run.info.claims = list(claims)
        run.info.slopes, run.info.facts = facts.slopes(run), facts.facts(run)
    return claims
