"""The predicted curve lies on the measured one under every schedule, and the bounds lie far above it."""

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import expected, measured
from sgdstudy.schedules import Constant, Inverse, Sqrt, Staged
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import tightest_bound

SCHEDULES = {"constant": Constant(), "1/τ": Inverse(), "1/√τ": Sqrt(), "staged": Staged()}


def run(lab: Lab, batch: int, steps: int, seeds: int) -> Outcome:
    """Each schedule has its automatic step, so this ranks none of them."""
    outcome = Outcome()
    for label, problem in lab.predictable().items():
        chart = Chart(slug("schedules", label), f"Measured, predicted and bound: {label}", STEP, "F − F*")
        outcome.numbers[label] = {}
        for colour, (name, schedule) in enumerate(SCHEDULES.items()):
            run = lab.train(problem, schedule, batch=batch, steps=steps, seeds=seeds, exact_curve=True)
            bound, last = tightest_bound(check(run), len(run.snapshots) - 1), colour == len(SCHEDULES) - 1
            outcome.claims(f"{name}, {label}", [run], "prediction", "sc-decay", "cvx-last")
            chart.lines += [
                measured(run, "suboptimality", name, colour),
                *expected(run, "suboptimality", "predicted" * last),
                Line("tightest bound" * last, run.snapshots[1:], bound, kind="guide", colour=colour),
            ]
            outcome.numbers[label][name] = {"final": run.final("suboptimality")[0], "bound": bound[-1]}
        outcome.charts.append(chart)
    return outcome
