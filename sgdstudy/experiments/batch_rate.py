"""A batch of b buys a factor √b, or b times fewer steps, until the steps cannot grow any further."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.experiments.toys import SPREAD, spread_curvature
from sgdstudy.report.charts import Chart, Line, guide
from sgdstudy.runs.run import Run
from sgdstudy.schedules import Constant
from sgdstudy.theory.statistics import fit_slope, standard_error
from sgdstudy.training.search import StepSearch
from sgdstudy.training.trials import AVERAGED
from sgdstudy.tuning.bench import Bench
from sgdstudy.tuning.target import Race, critical_batch

SEARCH_SEEDS = 4


def best_run(lab: Lab, bench: Bench, batch: int, steps: int) -> Run:
    lr = StepSearch(bench.study(Constant(), batch, steps), SEARCH_SEEDS, AVERAGED).run().lr
    return lab.train(bench.problem, Constant(lr), batch=batch, steps=steps, measure_every=max(1, steps // 20))


def rates(outcome: Outcome, label: str, by_horizon: dict[int, Run], by_size: dict[int, Run]) -> None:
    horizons, small, steps = np.array(list(by_horizon)), np.array(list(by_size)), max(by_horizon)
    by_steps, by_batch = (
        np.array([run.per_seed(AVERAGED)[-1] for run in runs.values()]) for runs in (by_horizon, by_size)
    )
    fits = {"T": fit_slope(horizons, by_steps), "b": fit_slope(small, by_batch)}
    for symbol, fit in fits.items():
        statement = "With the best constant step, the gap at the averaged iterate can fall as slowly as 1/√(bT)"
        outcome.slope(f"batch-rate in {symbol}: {label}", statement, fit, -0.5, 0.1)
    lines = [
        Line(f"b = {small[0]}, T varies", small[0] * horizons, by_steps.mean(1), standard_error(by_steps)),
        Line(f"T = {steps:,}, b varies", small * steps, by_batch.mean(1), standard_error(by_batch), "points", 1),
        guide([small[0] * horizons[0], small[-1] * steps], by_batch.mean(1), -0.5, below=1.3),
    ]
    outcome.charts.append(
        Chart(
            slug("batch_rate", label),
            f"Each at its best step: {label}",
            "samples bT",
            "F(mean θ) − F*",
            lines,
        )
    )
    outcome.numbers[label] = {f"slope_in_{symbol}": fit.value for symbol, fit in fits.items()}


def gains(outcome: Outcome, label: str, bench: Bench, batches: list[int], target: float) -> None:
    *found, fastest = Race(bench, target, AVERAGED, most_seeds=0).run(batches)
    critical = critical_batch([*found, fastest])["value"]
    b, needed = np.array([each.study.batch for each in found]), np.array([each.steps for each in found])
    reason = f"At b = {critical:,.0f} it takes twice the {fastest.steps:,.0f} steps of gradient descent."
    holds = len(b) and b[0] < critical < b[-1]
    outcome.observe(f"gains stop: {label}", "Steps to a target fall as 1/b, and then level off", holds, reason)
    model = fastest.steps * (1 + critical / b)
    lines = [
        Line("steps", b, needed, kind="points"),
        Line("samples", b, b * needed, kind="points", colour=1),
        Line("fewest steps × (1 + B/b)", b, model, kind="theory"),
        Line("", b, b * model, kind="theory", colour=1),
        Line(
            f"critical batch B = {critical:,.0f}",
            [critical] * 2,
            [fastest.steps, max(b * needed, default=1)],
            kind="guide",
            colour=6,
        ),
    ]
    title = f"To reach a gap of {target:.2g}: {label}"
    outcome.charts.append(Chart(slug("critical_batch", label), title, "batch size b", "count", lines))
    outcome.numbers[label] |= {"batch": b, "steps_to_target": needed, "samples_to_target": b * needed}
    outcome.numbers[label] |= {"target": target, "critical_batch": critical}


def run(lab: Lab, batches: list[int], steps: int) -> Outcome:
    """Each batch and each length of run has its best constant step. The target is what the smallest batch reaches."""
    outcome, least = Outcome(), min(batches)
    lab.problems = lab.problems or {SPREAD: spread_curvature()}
    for label, problem in lab.only(
        lambda p: p.constants.initial_distance_sq, "a convex problem with a minimiser"
    ).items():
        bench = Bench(problem, lab.settings | {"seeds": SEARCH_SEEDS})
        by_horizon = {
            T: best_run(lab, bench, least, T)
            for T in np.geomspace(max(1, steps / 10), steps, 4).round().astype(int).tolist()
        }
        by_size = {
            b: by_horizon[steps] if b == least else best_run(lab, bench, b, steps)
            for b in sorted(batches)
            if b <= max(16, least)
        }
        outcome.claims(label, [*by_horizon.values(), *by_size.values()], "dekel", "handbook")
        rates(outcome, label, by_horizon, by_size)
        gains(outcome, label, bench, batches, 1.1 * by_size[least].final(AVERAGED)[0])
        outcome.numbers[label]["noise_scale"] = by_size[least].steps["noise_scale"].iat[0]
    return outcome
