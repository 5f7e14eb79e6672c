"""SGD leaves a saddle only if it has noise along the direction that curves down."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome
from sgdstudy.experiments.toys import Saddle
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import measured
from sgdstudy.report.paths import path_lines
from sgdstudy.schedules import Constant
from sgdstudy.theory.statistics import EQUALITY_ERRORS
from sgdstudy.verdicts import VIOLATED


def run(lab: Lab, lr: float, noise: float, steps: int, seeds: int) -> Outcome:
    """F = x²/2 + cos y from (1, 0), with gradient noise in x alone, and then in y too."""
    stuck, free = (
        lab.train(Saddle((noise, v)), Constant(lr), batch=1, steps=steps, seeds=seeds, measure_every=1)
        for v in (0, noise)
    )
    outcome, tau = Outcome(), np.arange(len(free.steps))
    gap, gradient = stuck.final("suboptimality")[0], stuck.final("grad_norm_sq")[0]
    reason = f"With noise in x alone, ‖∇F‖² ends at {gradient:.2g} and F − F* at {gap:.3f}: the saddle."
    outcome.observe(
        "stationary", "A small gradient need not mean a local minimum", gap > 1.99 and gradient < 1e-2, reason
    )

    predicted = lr * noise * np.expm1(np.minimum(2 * tau * np.log1p(lr), 700)) / (2 + lr)  # The curvature is h = 1.
    near = (tau > 0) & (predicted < 1e-2)
    mean, error = (free.steps[name].to_numpy()[near] for name in ("distance_sq", "distance_sq_sem"))
    off = float(np.max(abs(mean - predicted[near]) / (error + 1e-6 * mean), initial=0))
    reason = f"Over the first {near.sum()} steps the worst point is {off:.1f} standard errors off."
    statement = "E y_τ² = ηv((1 + ηh)^{2τ} − 1)/(h(2 + ηh)), while F is near quadratic"
    outcome.observe("saddle", statement, off <= EQUALITY_ERRORS, reason, VIOLATED)
    escaped = free.final("suboptimality")[0]
    outcome.observe(
        "escape", "With noise in y, SGD reaches a minimum", escaped < 0.01, f"F − F* ends at {escaped:.2g}."
    )

    growth = [
        measured(free, "distance_sq", "noise in x and y"),
        Line(
            "exact, near the saddle",
            tau,
            np.where(predicted < 100, predicted, np.nan),
            kind="theory",
            colour=6,
        ),
    ]
    gaps = [
        measured(free, "suboptimality", "noise in x and y"),
        measured(stuck, "suboptimality", "noise in x alone", 1),
    ]
    paths = [*path_lines(free, "noise in x and y", 0), *path_lines(stuck, "noise in x alone", 1)]
    outcome.charts = [
        Chart("saddle_paths", "Paths over F", "x", "y", paths, log_x=False, log_y=False, contours=free.info.landscape),
        Chart(
            "saddle_growth",
            "Leaving the saddle",
            STEP,
            "E y²",
            growth,
            "With noise in x alone, y stays exactly 0.",
            log_x=False,
        ),
        Chart("saddle_gap", "With and without noise along the way down", STEP, "F − F*", gaps, log_x=False),
    ]
    outcome.numbers = {"gap_without_noise": gap, "gap_with_noise": escaped, "errors_off": off}
    return outcome
