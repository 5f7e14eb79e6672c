"""Momentum, Adam and SVRG beside SGD, at an equal number of per-sample gradients."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.problems import Problem
from sgdstudy.report.charts import AXES, Chart
from sgdstudy.report.figures import measured
from sgdstudy.runs.run import Run
from sgdstudy.schedules import Constant
from sgdstudy.tuning.bench import Bench
from sgdstudy.tuning.budget import best_step


def tuned(lab: Lab, problem: Problem, name: str, samples: int, batch: int, seeds: int) -> Run:
    """At the best constant step. Where many steps reach rounding, at the one that is best for a shorter run."""
    bench = Bench(problem, lab.settings | {"optimizer": name, "seeds": seeds})
    steps = searched = bench.steps_for(samples, batch)
    while (best := best_step(bench, Constant(), batch, searched)).score < 10 * best.study.smallest_gap and searched > 1:
        searched //= 2
    return lab.train(problem, best.study.schedule, optimizer=name, steps=steps, batch=batch, seeds=seeds)


def judge_svrg(outcome: Outcome, label: str, svrg: Run, sgd: Run) -> None:
    variance = svrg.steps["batch_variance"].dropna()
    peak, last, plain = variance.max(), variance.tail(10).max(), sgd.final("batch_variance")[0]
    reason = f"It falls from {peak:.2g} to {last:.2g}, while SGD's ends at {plain:.2g}."
    outcome.observe(
        f"SVRG's variance: {label}", "The variance of SVRG's direction falls to 0", last < 1e-6 * peak, reason
    )
    rows = svrg.steps[svrg.steps["suboptimality"] > 100 * svrg.smallest_gap]
    rows = rows.iloc[len(rows) // 4 :]
    if svrg.info.constants.mu and len(rows) > 2:
        passes, decades = rows["samples"] / svrg.info.data.n, np.log10(rows["suboptimality"])
        rate, fit = -np.polyfit(passes, decades, 1)[0], np.corrcoef(passes, decades)[0, 1] ** 2
        reason = f"The gap falls tenfold every {1 / rate:.1f} passes over the data, on a line with R² = {fit:.3f}."
        outcome.observe(
            f"SVRG's rate: {label}",
            "With a constant step, SVRG converges linearly",
            fit > 0.95 and np.ptp(decades) > 3,
            reason,
        )
        outcome.numbers[label]["svrg"]["decades_per_pass"] = rate


def run(lab: Lab, optimizers: list[str], passes: int, batch: int, seeds: int) -> Outcome:
    """Each method has its best constant step. SVRG's full passes count as samples."""
    outcome = Outcome()
    for label, problem in lab.problems.items():
        best = {name: tuned(lab, problem, name, passes * problem.n, batch, seeds) for name in optimizers}
        outcome.numbers[label] = {
            name: {"lr": run.steps.lr[0], "final": run.final("suboptimality")[0]} for name, run in best.items()
        }
        for metric, y in (("suboptimality", "F − F*"), ("batch_variance", "‖direction − ∇F‖²")):
            chart = Chart(
                slug("remedies", metric, label),
                f"Each at its best step: {label}",
                AXES["samples"][1],
                y,
                log_x=False,
            )
            for colour, (name, run) in enumerate(best.items()):
                legend = f"{name}, step {run.steps.lr[0]:.2g}"
                chart.lines.append(measured(run, metric, legend, colour, "samples"))
                chart.lines[-1].y = chart.lines[-1].y.where(chart.lines[-1].y > 1e-20)
            outcome.charts.append(chart)
        if {"svrg", "sgd"} <= best.keys():
            judge_svrg(outcome, label, best["svrg"], best["sgd"])
    return outcome
