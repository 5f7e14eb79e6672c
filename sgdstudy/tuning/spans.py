"""Search a schedule's second parameter together with its step. Each is a span: the steps that a change takes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from sgdstudy.schedules import AUTO, Cosine, Inverse, Linear, Schedule, Staged
from sgdstudy.training.search import Point, StepSearch, rounded

MOST_TRIALS, MOST_STAGES = 24, 16
PRECISION = 0.04  # The search ends when its three best trials are this close.


class Span(NamedTuple):
    option: str
    value: Callable[[float, int], Any]  # The option's value for a span, in a run of so many steps.
    first: float  # As a share of the run.


def equal_stages(span: float, steps: int) -> tuple[int, ...]:
    length = max(1, round(span))
    return (length,) * min((steps - 1) // length, MOST_STAGES)


OFFSET = Span("offset", lambda span, steps: rounded(span), 0.03)
STAGES = Span("stages", equal_stages, 0.15)
HOLD = Span("hold", lambda span, steps: round(float(np.clip(1 - span / steps, 0, 0.95)), 2), 0.6)
WARMUP = Span("warmup", lambda span, steps: min(round(span), steps // 2), 0.1)


def span_of(schedule: Schedule, named: bool, convex: bool) -> Span | None:
    """A schedule that the user has `named` keeps every option that has a number."""
    if type(schedule) is Inverse and schedule.offset == AUTO:
        return OFFSET
    if type(schedule) is Staged and schedule.stages == AUTO:
        return STAGES
    if type(schedule) is Linear and not named:
        return HOLD
    return WARMUP if type(schedule) is Cosine and not named and not convex else None


def search_span(search: StepSearch, span: Span, lr: float, share: float) -> float:
    """Add trials to `search`, by Nelder-Mead on log scales. Returns the best span, as a share of the run."""
    steps = search.study.steps

    def log_score(logs: np.ndarray) -> float:
        lr, share = np.exp(logs)
        score = search.score(Point(rounded(lr), ((span.option, span.value(share * steps, steps)),)))
        return math.log(min(score, 1e100))

    simplex = np.log([(lr, share), (1.5 * lr, share / 2), (lr / 1.5, share / 1.5)])
    options = {"initial_simplex": simplex, "maxfev": MOST_TRIALS, "fatol": PRECISION, "xatol": 0.8}
    return math.exp(minimize(log_score, simplex[0], method="Nelder-Mead", options=options).x[1])
