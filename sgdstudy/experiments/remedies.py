"""Momentum, Adam and SVRG beside SGD, at an equal number of per-sample gradients."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.problems import Problem
from sgdstudy.report.charts import AXES, Chart
from sgdstudy.report.figures import measured
from sgdstudy.runs.run import Run
from sgdstudy.schedules import Constant
from sgdstudy.training.study import Study


def tuned(lab: Lab, problem: Problem, name: str, grid: list[float], samples: int, **settings: int) -> tuple[Run, bool]:
    """The run that ends lowest among multiples of the automatic step, and whether it lies on the grid's edge."""
    study = Study(problem, optimizer=name, batch=settings["batch"], steps=max(1, samples // settings["batch"]))
    steps = max(
        1,
        int(np.searchsorted(study.optimizer.samples(study.plan.batch, problem.n).cumsum(), samples, "right")),
    )
    runs = [lab.train(problem, Constant(k * study.schedule.lr), optimizer=name, steps=steps, **settings) for k in grid]

    def score(run: Run) -> tuple[float, float]:
        """Runs that reach rounding are ranked by how soon."""
        gaps = run.steps["suboptimality"].dropna().clip(lower=run.smallest_gap)
        return (
            (gaps.tail(max(1, len(gaps) // 20)).mean(), np.log(gaps).mean())
            if run.status == "finished"
            else (np.inf, 0)
        )

    best = min(range(len(runs)), key=lambda i: score(runs[i]))
    return runs[best], best in (0, len(runs) - 1)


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


def run(lab: Lab, optimizers: list[str], grid: list[float], passes: int, batch: int, seeds: int) -> Outcome:
    """Each method has its best constant step from a small grid. SVRG's full passes count as samples."""
    outcome = Outcome()
    for label, problem in lab.problems.items():
        best = {
            name: tuned(lab, problem, name, grid, passes * problem.n, batch=batch, seeds=seeds) for name in optimizers
        }
        outcome.numbers[label] = {
            name: {
                "lr": run.steps.lr[0],
                "final": run.final("suboptimality")[0],
                "on_grid_edge": edge,
            }
            for name, (run, edge) in best.items()
        }
        for metric, y in (("suboptimality", "F − F*"), ("batch_variance", "‖direction − ∇F‖²")):
            chart = Chart(
                slug("remedies", metric, label),
                f"Each at its best step: {label}",
                AXES["samples"][1],
                y,
                log_x=False,
            )
            for colour, (name, (run, edge)) in enumerate(best.items()):
                legend = f"{name}, lr = {run.steps.lr[0]:.2g}" + " (grid's edge)" * edge
                chart.lines.append(measured(run, metric, legend, colour, "samples"))
                chart.lines[-1].y = chart.lines[-1].y.where(chart.lines[-1].y > 1e-20)
            outcome.charts.append(chart)
        if {"svrg", "sgd"} <= best.keys():
            judge_svrg(outcome, label, best["svrg"][0], best["sgd"][0])
    return outcome
