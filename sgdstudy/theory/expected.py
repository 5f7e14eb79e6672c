"""Which expected curve a run gets: ridge's exact one, the approximate one, or none."""

import math
from typing import NamedTuple

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.plan import Plan
from sgdstudy.problems import Linear, Problem
from sgdstudy.runs.summary import APPROXIMATE, EXACT
from sgdstudy.theory import prediction, ridge

COVERED = "Only plain SGD and momentum on a linear model can be predicted."


class Unpredicted(InputError):
    """Says why there is no expected curve."""


class Expected(NamedTuple):
    kind: str
    curves: dict[str, np.ndarray]


def has_exact(problem: Linear, plan: Plan, momentum: float) -> bool:
    independent = plan.sampler.scheme != "shuffle"
    return bool(independent and not momentum and problem.d <= ridge.MAX_FEATURES and problem.quadratic)


def expected(problem: Problem, plan: Plan, rule: str, momentum: float, budget: float = math.inf) -> Expected:
    """The best curves that take at most `budget` nanoseconds. `rule` names the optimiser."""
    if not isinstance(problem, Linear) or rule not in ("sgd", "momentum"):
        raise Unpredicted(COVERED)
    if problem.size > prediction.MAX_PARAMETERS:
        limit = f"at most {prediction.MAX_PARAMETERS:,} parameters, and the problem has {problem.size:,}"
        raise Unpredicted(f"A prediction needs {limit}. Run seeds instead.")
    exact_cost = ridge.cost(problem, plan.steps) if has_exact(problem, plan, momentum) else math.nan
    if exact_cost <= budget:
        return Expected(EXACT, ridge.moments(problem).curves(plan.lr, plan.factor))
    if (cost := prediction.cost(problem, plan, momentum)) <= budget:
        return Expected(APPROXIMATE, prediction.curves(problem, plan, momentum))
    seconds = (exact_cost if exact_cost > 0 else cost) / 1e9
    raise Unpredicted(f"The prediction was skipped. It takes about {seconds:.2g} s: set measure.exact_curve=true.")
