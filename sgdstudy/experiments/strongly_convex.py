"""1/τ steps on a strongly convex problem: the rate 1/τ needs 2cμ > 1, and an offset makes that safe."""

import math

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.report.charts import STEP, Chart, guide
from sgdstudy.report.figures import charts, expected, measured
from sgdstudy.schedules import Inverse
from sgdstudy.theory import facts
from sgdstudy.theory.checks import check
from sgdstudy.theory.statistics import log_slope

METRICS = {"suboptimality": "F − F*", "distance_sq": "‖θ − θ*‖²"}


def run(lab: Lab, rates: list[float], steps: int) -> Outcome:
    """β/(γ+τ) with β = 2/μ, and then c/(τ+1) with 2cμ below, at and above 1."""
    outcome = Outcome()
    for label, problem in lab.strongly_convex().items():
        mu = problem.constants.mu or 0
        gamma = 4 * problem.constants.expected_smoothness(1 / 64) / mu
        offset = lab.train(problem, Inverse(), steps=max(steps, min(math.ceil(100 * gamma), 50 * steps)))
        outcome.claims(label, [offset], "sc-inv", "bcn-inv", "dist-inv", "offset", "hit-gap")
        for chart in charts(offset, check(offset)):
            if chart.name in METRICS:
                statement = f"With η = β/(γ+τ) and μβ > 1, {METRICS[chart.name]} falls as 1/τ"
                outcome.slope(f"offset, {chart.name}: {label}", statement, facts.slope(offset, chart.name), -1, 0.1)
                chart.name, chart.title = slug("offset", chart.name, label), f"β/(γ+τ): {label}"
                outcome.charts.append(chart)

        runs = {rate: lab.train(problem, Inverse(rate / (2 * mu)), steps=steps, exact_curve=True) for rate in rates}
        outcome.claims(label, runs.values(), "sc-slow", "exact-moments")
        outcome.numbers[label] = {
            "offset": offset.info.slopes,
            **{f"2cμ={a:g}": run.info.slopes for a, run in runs.items()},
        }
        for metric, symbol in METRICS.items():
            chart = Chart(slug("harmonic", metric, label), f"c/(τ+1): {label}", STEP, symbol)
            for colour, (rate, run) in enumerate(runs.items()):
                chart.lines += [
                    measured(run, metric, f"2cμ = {rate:g}", colour),
                    *expected(run, metric, "predicted" * (colour == 0)),
                ]
                late = run.snapshots[run.snapshots >= steps / 10]
                limit, statement = (
                    -min(rate, 1.0),
                    "The slope tends to −2cμ below 1, and to −1 from 1 on (with a factor ln τ at 1)",
                )
                if f"expected_{metric}" in run.steps and len(late) > 1:  # What the slope is in this window.
                    limit = float(log_slope(late + 1, run.steps[f"expected_{metric}"].to_numpy()[late]))
                    statement += "; here it is compared with the exact curve's"
                outcome.slope(f"2cμ = {rate:g}, {metric}: {label}", statement, facts.slope(run, metric), limit, 0.1)
                if rate != 1 and len(late) > 1:
                    chart.lines.append(
                        guide(
                            late,
                            np.array([run.final(metric)[0]]),
                            -min(rate, 1.0),
                            below=0.4 if rate < 1 else 3,
                        )
                    )
            outcome.charts.append(chart)
    return outcome
