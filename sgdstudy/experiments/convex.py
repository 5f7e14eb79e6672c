"""Without strong convexity the averaged iterate falls as 1/√τ, and p = 1/2 is the best power."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.experiments.toys import SPREAD, spread_curvature
from sgdstudy.report.charts import STEP, Chart, Line, guide
from sgdstudy.report.figures import measured
from sgdstudy.schedules import Poly
from sgdstudy.theory import facts

AVERAGED = "averaged_suboptimality"


def run(lab: Lab, powers: list[float], steps: int, batch: int) -> Outcome:
    """c/(τ+1)^p with one c for every p. A well-conditioned problem beats these worst-case rates."""
    outcome = Outcome()
    lab.problems = lab.problems or {SPREAD: spread_curvature()}
    for label, problem in lab.only(lambda problem: problem.convex, "a convex problem").items():
        lr = 1 / (2 * problem.constants.expected_smoothness(1 / batch))
        runs = {p: lab.train(problem, Poly(lr, p), batch=batch, steps=steps) for p in sorted({0.5, *powers})}
        fits = {p: fit for p, run in runs.items() if (fit := facts.slope(run, AVERAGED))}
        outcome.claims(label, runs.values(), "cvx-sqrt", "cvx-poly", "cvx-avg", "cvx-step")
        statement = "With η = c/√(τ+1), the gap at the averaged iterate can fall as slowly as 1/√τ"
        outcome.slope(f"1/√τ: {label}", statement, fits.get(0.5), -0.5, 0.1)
        finals = {p: run.final(AVERAGED)[0] for p, run in runs.items()}
        best = min(finals, key=lambda p: finals[p])
        reason = f"Of the powers {', '.join(f'{p:g}' for p in runs)}, p = {best:g} ends lowest."
        outcome.observe(f"best power: {label}", "The rate τ^{−min(p, 1−p)} is fastest at p = 1/2", best == 0.5, reason)

        curves = [measured(run, AVERAGED, f"p = {p:g}", colour) for colour, (p, run) in enumerate(runs.items())]
        curves.append(guide([steps / 30, steps], [finals[0.5]], -0.5, below=1.5))
        p, slopes = np.array(list(fits)), np.array(list(fits.values()))
        rates = [
            Line("measured, last decade", p, slopes[:, 0], (slopes[:, 2] - slopes[:, 1]) / 4, "points"),
            Line("worst case, −min(p, 1−p)", [0, 0.5, 1], [0, -0.5, 0], kind="theory", colour=6),
        ]
        outcome.charts += [
            Chart(
                slug("convex", label),
                f"The averaged iterate under c/(τ+1)^p: {label}",
                STEP,
                "F(mean θ) − F*",
                curves,
            ),
            Chart(
                slug("convex_rates", label),
                f"Rate against power: {label}",
                "power p",
                "slope",
                rates,
                log_x=False,
                log_y=False,
            ),
        ]
        outcome.numbers[label] = {
            "power": p,
            "slope": slopes[:, 0],
            "final": list(finals.values()),
            "best_power": best,
        }
    return outcome
