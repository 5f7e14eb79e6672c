"""Without convexity SGD makes the gradient small, at a rate that the schedule sets."""

import numpy as np

from sgdstudy.experiments.lab import Lab, Outcome, slug
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import measured
from sgdstudy.schedules import Constant, Poly
from sgdstudy.theory import facts
from sgdstudy.theory.checks import check
from sgdstudy.theory.statistics import standard_error

NAMES = {0: "constant", 0.5: "1/√τ", 1: "1/τ"}


def run(lab: Lab, powers: list[float], steps: int, looped_steps: int, seeds: int) -> Outcome:
    """c/(τ+1)^p from the default constant step. Robbins and Monro's conditions hold for 1/2 < p ≤ 1."""
    outcome = Outcome()
    for label, problem in lab.problems.items():
        length = looped_steps if problem.slow else steps
        settings = {
            "steps": length,
            "seeds": seeds,
            "measure_every": max(1, length // 20) if problem.slow else "auto",
        }
        runs = {0.0: lab.train(problem, Constant(), **settings)}
        lr = runs[0.0].steps.lr[0]
        runs |= {p: lab.train(problem, Poly(lr, p), **settings) for p in powers if p}
        outcome.claims(
            label,
            runs.values(),
            "grad-const",
            "grad-sqrt",
            "grad-inv",
            "robbins-monro",
            "grad-bound",
            "hit-grad",
        )

        norms = Chart(slug("nonconvex", label), f"Gradient norm: {label}", STEP, "‖∇F‖²")
        means = Chart(
            slug("nonconvex_mean", label),
            f"Step-weighted mean of ‖∇F‖²: {label}",
            "steps T",
            "Σ η‖∇F‖² / Σ η",
        )
        means.caption = "Dashed lines are each run's bound, with L and G as measured."
        sums = Chart(
            slug("nonconvex_sum", label),
            f"The sum that Robbins-Monro steps keep finite: {label}",
            "steps T",
            "Σ η‖∇F‖²",
        )
        sums.caption = (
            "Where this levels off, the weighted mean falls as 1/Σ η: as 1/ln T under 1/τ, and not at all for p > 1."
        )
        for colour, (p, run) in enumerate(runs.items()):
            name, total = (
                f"p = {p:g}" + (f" ({NAMES[p]})" if p in NAMES else ""),
                run.per_seed("sum_lr_grad_norm_sq"),
            )
            norms.lines.append(measured(run, "grad_norm_sq", name, colour))
            sums.lines.append(Line(name, run.snapshots, total.mean(1), standard_error(total), colour=colour))
            if c := next(claim for claim in check(run) if claim.id == "grad-bound").comparison:
                means.lines += [
                    Line(name, c.steps, c.mean, c.error, colour=colour),
                    Line("", c.steps, c.theory, kind="theory", colour=colour),
                ]
        outcome.charts += [norms, means, sums]

        fits = {p: facts.slope(run, "grad_norm_sq") for p, run in runs.items()}
        for p in (p for p in runs if p > 1):
            first, last = runs[p].steps["grad_norm_sq"].iat[0], runs[p].final("grad_norm_sq")[0]
            constant = runs[0].final("grad_norm_sq")[0]
            reason = f"‖∇F‖² goes from {first:.3g} to {last:.3g}, against {constant:.3g} with a constant step."
            stalls = (fit := fits[p]) and abs(fit.value) < 0.1
            outcome.observe(
                f"p = {p:g} stalls: {label}", "For p > 1, Σ η is finite and SGD stops short", stalls, reason
            )
        outcome.numbers[label] = {
            "power": list(runs),
            "final_grad_norm_sq": [run.final("grad_norm_sq")[0] for run in runs.values()],
            "slope": [fit.value if fit else np.nan for fit in fits.values()],
        }
    return outcome
