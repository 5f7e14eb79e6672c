"""The predicted curve lies on the measured one under every schedule, and the bounds lie far above it."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import expected, measured
from sgdstudy.runs.run import Run
from sgdstudy.schedules import Constant, Inverse, Sqrt, Staged
from sgdstudy.theory.checks import check

SCHEDULES = {"constant": Constant(), "1/τ": Inverse(), "1/√τ": Sqrt(), "staged": Staged()}


def tightest_bound(run: Run) -> np.ndarray:
    """At each snapshot after 0, the least of the bounds on the gap."""
    comparisons = [claim.comparison for claim in check(run) if claim.comparison]
    bounds = [c.theory for c in comparisons if c.metric == "suboptimality" and c.theory_label == "bound"]
    return np.fmin.reduce([np.full(len(run.snapshots) - 1, np.nan), *bounds])


def run(lab: Lab, batch: int, steps: int, seeds: int) -> Outcome:
    """Each schedule has its automatic step, so this ranks none of them."""
    outcome = Outcome()
    for label, problem in lab.predictable().items():
        chart = Chart(slug("schedules", label), f"Measured, predicted and bound: {label}", STEP, "F − F*")
        outcome.numbers[label] = {}
        for colour, (name, schedule) in enumerate(SCHEDULES.items()):
            run = lab.train(problem, schedule, batch=batch, steps=steps, seeds=seeds, exact_curve=True)
            bound, last = tightest_bound(run), colour == len(SCHEDULES) - 1
            outcome.claims(f"{name}, {label}", [run], "prediction", "sc-decay", "cvx-last")
            chart.lines += [
                measured(run, "suboptimality", name, colour),
                *expected(run, "suboptimality", "predicted" * last),
                Line("tightest bound" * last, run.snapshots[1:], bound, kind="guide", colour=colour),
            ]
            outcome.numbers[label][name] = {"final": run.final("suboptimality")[0], "bound": bound[-1]}
        outcome.charts.append(chart)
    return outcome
