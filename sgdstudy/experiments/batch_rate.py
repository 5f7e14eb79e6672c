"""A batch of b buys a factor √b, or b times fewer steps, until the steps cannot grow any further."""

import numpy as np
from scipy.optimize import nnls

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.experiments.toys import SPREAD, spread_curvature
from sgdstudy.problems import Problem
from sgdstudy.report.charts import Chart, Line, guide
from sgdstudy.runs.run import Run
from sgdstudy.schedules import Constant
from sgdstudy.theory.statistics import fit_slope, standard_error

AVERAGED = "averaged_suboptimality"


def step_grid(problem: Problem, batch: int, steps: int) -> list[float]:
    """Around 1/(L_b + σ_b√T/R), which is what the bound asks for."""
    c = problem.constants
    noise = np.sqrt((c.variance_at_optimum or 0) / batch * steps / (c.initial_distance_sq or 1))
    return [float(1 / (c.expected_smoothness(1 / batch) + noise / k)) for k in (0.5, 1, 2, 4)]


def best_at(runs: list[Run], steps: int) -> np.ndarray:
    """Each seed's averaged gap at the snapshot nearest `steps`, under the step size that is best there."""
    gaps = [run.per_seed(AVERAGED)[abs(run.snapshots - steps).argmin()] for run in runs]
    return min(gaps, key=np.mean)


def crossing(run: Run, target: float) -> float:
    """When the seed mean of the averaged gap first reaches `target`; infinite if the run ends first."""
    steps, gaps = run.snapshots, run.per_seed(AVERAGED).mean(1)
    if not len(below := np.flatnonzero(gaps[1:] <= target)):
        return np.inf
    pair = [below[0] + 1, below[0]]
    return float(np.interp(np.log(target), np.log(gaps[pair]), steps[pair]))


def rates(outcome: Outcome, label: str, grids: dict[int, list[Run]], steps: int) -> None:
    first = next(iter(grids.values()))
    horizons = first[0].snapshots[first[0].snapshots >= steps / 10]
    small = np.array([b for b in grids if b <= 16])
    by_steps, by_batch = (
        np.array([best_at(first, T) for T in horizons]),
        np.array([best_at(grids[b], steps) for b in small]),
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


def critical_batch(outcome: Outcome, label: str, grids: dict[int, list[Run]], target: float) -> None:
    """Fit steps = S_min(1 + B/b), so that at b = B both steps and samples are twice their least."""
    fastest = {b: min(runs, key=lambda run: crossing(run, target)) for b, runs in grids.items()}
    reached = {b: step for b, run in fastest.items() if (step := crossing(run, target)) < np.inf}
    b, needed = np.array(list(reached)), np.array(list(reached.values()))
    least, samples = nnls(np.column_stack([1 / needed, 1 / (b * needed)]), np.ones(len(b)))[0]
    critical, last = samples / max(least, 1e-9), fastest[b[-1]].steps.iloc[: int(needed[-1]) + 1]
    scale, final = (float(value) for value in last["noise_scale"].dropna().iloc[[0, -1]])
    outcome.observe(
        f"gains stop: {label}",
        "Steps to a target fall as 1/b, and then level off",
        b[0] < critical < b[-1],
        f"Gains halve near b = {critical:,.0f}. The noise scale is {scale:,.0f} at θ_0, {final:,.0f} at the target.",
    )
    span = [needed.min() / 2, 2 * (b * needed).max()]
    lines = [
        Line("steps", b, needed, kind="points"),
        Line("samples", b, b * needed, kind="points", colour=1),
        Line("fit S(1 + B/b)", b, least + samples / b, kind="theory"),
        Line("", b, least * b + samples, kind="theory", colour=1),
        *(
            [Line(f"B = {critical:,.0f}", [critical] * 2, span, kind="guide", colour=6)]
            if critical < 100 * b[-1]
            else []
        ),
        Line(f"noise scale at the start, {scale:,.0f}", [scale] * 2, span, kind="theory", colour=2),
    ]
    title = f"To reach a gap of {target:.2g}: {label}"
    outcome.charts.append(Chart(slug("critical_batch", label), title, "batch size b", "count", lines))
    outcome.numbers[label] |= {"batch": b, "steps_to_target": needed, "samples_to_target": b * needed}
    outcome.numbers[label] |= {"target": target, "critical_batch": critical, "noise_scale": scale}


def run(lab: Lab, batches: list[int], steps: int) -> Outcome:
    """Each batch size gets its best constant step from a grid. The target is what the smallest batch reaches."""
    outcome = Outcome()
    lab.problems = lab.problems or {SPREAD: spread_curvature()}
    for label, problem in lab.only(
        lambda p: p.constants.initial_distance_sq, "a convex problem with a minimiser"
    ).items():
        grids = {}
        for b in sorted(batches):
            length = max(200, min(steps, 16 * steps // b))
            tuned_for = length if b <= 16 else max(1, steps // b)
            grids[b] = [
                lab.train(problem, Constant(lr), batch=b, steps=length) for lr in step_grid(problem, b, tuned_for)
            ]
        outcome.claims(label, [run for runs in grids.values() for run in runs], "dekel", "handbook")
        rates(outcome, label, grids, steps)
        critical_batch(outcome, label, grids, 1.1 * float(best_at(grids[min(grids)], steps).mean()))
    return outcome
