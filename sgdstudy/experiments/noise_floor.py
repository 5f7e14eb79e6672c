"""Constant steps converge linearly, to a floor proportional to η/b."""

import math
from dataclasses import replace

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import expected, measured
from sgdstudy.schedules import Constant
from sgdstudy.theory.statistics import fit_slope, standard_error

MOST_STEPS = 200_000


def run(lab: Lab, batch: int, factors: list[int]) -> Outcome:
    """From the default step at the smallest batch, either the step is divided or the batch multiplied."""
    outcome = Outcome()
    for label, problem in lab.strongly_convex().items():
        constants, runs = problem.constants, {}
        lr, mu = 1 / (2 * constants.expected_smoothness(1 / batch)), constants.mu or 0
        for eta, b in dict.fromkeys([*((lr / k, batch) for k in factors), *((lr, batch * k) for k in factors)]):
            runs[eta, b] = lab.train(problem, Constant(eta), batch=b, steps=min(MOST_STEPS, math.ceil(24 / (mu * eta))))
        ratios = np.array([eta / b for eta, b in runs])
        floors = np.array(
            [run.per_seed("suboptimality")[run.snapshots >= len(run.steps) / 2].mean(0) for run in runs.values()]
        )
        predicted, fit = ratios * (constants.variance_at_optimum or 0) / 4, fit_slope(ratios, floors)

        outcome.slope(f"floor: {label}", "ε_τ levels off near ηV(θ*)/(4b) for small η", fit, 1, 0.1)
        outcome.claims(label, runs.values(), "sc-const", "dist-const", "gower-const", "bcn-const", "exact-moments")
        curves = Chart(slug("noise_floor", label), f"Constant steps: {label}", STEP, "F − F*")
        for colour, ((eta, b), run) in enumerate(runs.items()):
            curves.lines.append(measured(run, "suboptimality", f"η = {eta:.3g}, b = {b}", colour))
            curves.lines += expected(run, "suboptimality", None if colour == len(runs) - 1 else "")
        span = max(2, math.ceil(4 / (mu * lr)))
        lines = [replace(line, x=line.x[:span], y=line.y[:span], error=None) for line in curves.lines]
        start = Chart(slug("linear_phase", label), f"The first steps: {label}", STEP, "F − F*", lines, log_x=False)
        start.caption = "The step axis is linear here, so linear convergence is a straight line."
        levels = [
            Line("measured floor", ratios, floors.mean(1), standard_error(floors), "points"),
            Line("ηV(θ*)/(4b)", np.sort(ratios), np.sort(predicted), kind="theory", colour=6),
        ]
        outcome.charts += [
            start,
            curves,
            Chart(slug("floor_level", label), f"The floor: {label}", "η / b", "F − F* at the floor", levels),
        ]
        outcome.numbers[label] = {
            "lr_over_batch": ratios,
            "floor": floors.mean(1),
            "predicted": predicted,
            **fit.record(),
        }
    return outcome
