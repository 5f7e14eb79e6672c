"""On ridge, SGD's second moment diverges exactly above a critical step, which a small batch lowers."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.problems import Linear, Problem
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import expected, measured
from sgdstudy.schedules import Constant
from sgdstudy.theory import ridge
from sgdstudy.verdicts import VIOLATED


def has_moments(problem: Problem) -> bool:
    return isinstance(problem, Linear) and problem.quadratic is not None and problem.d <= ridge.MAX_FEATURES


def run(lab: Lab, fractions: list[float], batch: int, steps: int) -> Outcome:
    """Constant steps at fractions of η_crit, beside the exact expectation."""
    outcome = Outcome()
    for label, problem in lab.only(has_moments, f"ridge with at most {ridge.MAX_FEATURES} features").items():
        assert isinstance(problem, Linear)
        moments, constants, b = ridge.moments(problem), problem.constants, 2 ** np.arange(10)
        critical = np.array([moments.critical_step(1 / each) for each in b])
        low, high = np.array([2 / constants.expected_smoothness(1 / each) for each in b]), 2 / constants.L
        between = (low <= critical * (1 + 1e-9)).all() and (critical <= high * (1 + 1e-9)).all()
        reason = (
            f"η_crit rises from {critical[0]:.3g} at b = 1 to {critical[-1]:.3g} at b = {b[-1]}, and 2/L = {high:.3g}."
        )
        outcome.observe(f"critical step: {label}", "2/L_b ≤ η_crit ≤ 2/L", between, reason, VIOLATED)

        limit = moments.critical_step(1 / batch)
        curves = [
            moments.curves(np.full(2000, k * limit), np.full(2000, 1 / batch))["suboptimality"] for k in (0.97, 1.03)
        ]
        below, above = (curve[-1] / curve[1000] for curve in curves)
        reason = f"Over steps 1,000 to 2,000 the exact gap grows {below:.3g}× at 0.97 η_crit, {above:.3g}× at 1.03."
        outcome.observe(
            f"exact moments: {label}",
            "E F − F* levels off below η_crit and grows above it",
            below < 1.1 and not above < 2,
            reason,
        )

        runs = {
            k: lab.train(problem, Constant(k * limit), batch=batch, steps=steps, exact_curve=True) for k in fractions
        }
        outcome.claims(label, runs.values(), "divergence")
        paths = Chart(slug("divergence", label), f"Around the critical step, b = {batch}: {label}", STEP, "F − F*")
        paths.caption = "Above η_crit rare paths carry the expectation, so a mean over a few seeds falls short of it."
        for colour, (k, run) in enumerate(runs.items()):
            paths.lines.append(measured(run, "suboptimality", f"{k:g} η_crit: {run.status}", colour))
            paths.lines += expected(run, "suboptimality", "predicted" * (colour == len(runs) - 1))
        limits = [
            Line("η_crit, exact", b, critical),
            Line("2/L_b", b, low, kind="theory", colour=1),
            Line("2/L", b, np.full(len(b), high), kind="theory", colour=6),
        ]
        outcome.charts += [
            paths,
            Chart(
                slug("critical_step", label),
                f"The critical step: {label}",
                "batch size b",
                "step size",
                limits,
            ),
        ]
        outcome.numbers[label] = {
            "batch": b,
            "critical_step": critical,
            "status": {k: run.status for k, run in runs.items()},
        }
    return outcome
