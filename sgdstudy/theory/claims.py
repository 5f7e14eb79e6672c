"""Check a run against every claim. A passed test means "not contradicted", so each has a ratio too."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.runs.summary import Verdict
from sgdstudy.theory import assumptions
from sgdstudy.theory.assumptions import Assumption
from sgdstudy.theory.bounds import BOUNDS, Bound
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.inequalities import INEQUALITIES, Inequality
from sgdstudy.theory.statistics import log_spaced, one_sided_margin, standard_error
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, VIOLATED

TESTED_STEPS = 20
FEW_SEEDS = " But so few seeds can agree by chance: use 8 or more."


@dataclass
class Comparison:
    """A quantity's seed mean and standard error, beside what the theory says of it."""

    label: str
    steps: np.ndarray
    mean: np.ndarray
    error: np.ndarray
    theory: np.ndarray
    metric: str | None = None
    theory_label: str = "bound"
    units: str | None = "suboptimality"
    least_error: np.ndarray | float = 0.0  # What V says the error may be, whatever the seeds' scatter.


@dataclass
class Claim(Verdict):
    """A verdict, with the curves behind it."""

    comparison: Comparison | None = None

    def decide(self, verdict: str, reason: str) -> "Claim":
        self.verdict, self.reason = verdict, reason
        return self


def opened(
    name: str,
    statement: str,
    needs: Iterable[Assumption],
    evidence: Evidence,
    always: Iterable[Assumption] = assumptions.ALWAYS,
) -> Claim:
    """A claim whose `reason` is empty if all its assumptions hold."""
    needs = (*always, *needs)
    claim = Claim(name, statement, [each.label for each in needs if each not in assumptions.ALWAYS])
    claim.reason = next((reason for each in needs if (reason := each.failure(evidence))), "")
    if any(each.measured for each in needs) or not evidence.convex:
        claim.numbers["constants"] = "measured"
    return claim


def compare(claim: Bound | Inequality, e: Evidence) -> Comparison:
    if isinstance(claim, Bound):
        quantity = claim.quantity
        samples, limit = quantity.per_seed(e), np.asarray(claim.limit(e), dtype=float)
        if limit.shape not in ((), e.t.shape):
            raise InputError(f"The limit of {claim.id} has shape {limit.shape}. Give one value for each of e.t.")
        limit = np.broadcast_to(limit, e.t.shape)
        found = Comparison(quantity.label, e.t, samples.mean(1), standard_error(samples), limit)
        found.metric, found.units = quantity.metric, quantity.units
        found.least_error = np.sqrt(quantity.noise(e) / samples.shape[1])
        return found
    steps, left, right = claim.sides(e)
    if claim.noise:  # The two sides move together, so the error is that of their difference.
        found = Comparison("left side", steps, left.mean(1), standard_error(left - right), right.mean(1))
        found.least_error = np.sqrt(claim.noise(e).mean(1) / left.shape[1])
    else:
        worst = np.arange(len(steps)), np.argmax(left - right, axis=1)
        found = Comparison("left side, worst seed", steps, left[worst], np.zeros(len(steps)), right[worst])
    found.theory_label, found.units = "right side", claim.units
    return found


def rounding_floor(units: str | None, e: Evidence) -> float:
    """Differences below this are rounding, or the error of F* and θ*."""
    gap = 4 * e.run.smallest_gap + (e.rounding**1.5 if e.convex else e.rounding) * abs(e.column("loss")[0])
    if units == "distance_sq":
        return gap / (e.mu or e.L)
    return 1e-300 + (0.0 if units is None else gap * e.L if units == "grad_norm_sq" else gap)


def judge(claim: Claim, comparison: Comparison, e: Evidence, tests: int, certain: bool) -> Claim:
    """Violated only where mean − t·error still exceeds the bound, and by more than rounding."""
    c, rounding, floor = comparison, e.rounding, rounding_floor(comparison.units, e)
    usable = np.flatnonzero(np.isfinite(c.mean) & np.isfinite(c.theory) & (np.maximum(c.mean, c.theory) > floor))
    if not len(usable):
        unmeasured = not len(c.steps) or np.isnan(c.mean).all()
        why = (
            "It needs exact metrics at more steps: set measure.every=1."
            if unmeasured
            else "Both sides are below rounding."
        )
        return claim.decide(INCONCLUSIVE, why)
    at = usable[log_spaced(c.steps[usable], TESTED_STEPS)]
    mean, limit = c.mean[at], c.theory[at]
    error = np.zeros(len(at)) if e.deterministic else np.maximum(c.error, np.nan_to_num(c.least_error))[at]
    claim.comparison, claim.ratio = c, float(np.max(mean / np.maximum(limit, floor)))
    claim.numbers["final_ratio"] = float(mean[-1] / max(limit[-1], floor))
    if np.isnan(error).any():
        return claim.decide(INCONCLUSIVE, "One seed cannot test a claim about expectations. Use more.")
    above = mean - one_sided_margin(e.config.seeds, tests) * error > limit * (1 + rounding) + floor
    if not above.any():
        last = f"At the last, {mean[-1]:.3g} against {limit[-1]:.3g}"
        if limit[-1] > 2 * mean[-1] > 2 * floor:
            last += f", which is {float(f'{limit[-1] / mean[-1]:.2g}'):,g} times too high"
        return claim.decide(CONSISTENT, f"Holds at {len(at)} tested steps. {last}.")
    first = np.flatnonzero(above)[0]
    found = f"At step {c.steps[at][first]:,} the measurement is {mean[first]:.4g} and the bound {limit[first]:.4g}."
    if not e.convex:
        return claim.decide(INCONCLUSIVE, f"{found} But L and F* are only estimates here.")
    return claim.decide(VIOLATED, found) if certain or e.enough_seeds else claim.decide(INCONCLUSIVE, found + FEW_SEEDS)


def check_bounds(e: Evidence) -> list[Claim]:
    every: list[Bound | Inequality] = [*BOUNDS, *e.run.bounds, *INEQUALITIES]
    claims = [opened(each.id, each.statement, each.assumptions, e) for each in every]
    applicable = [(claim, each) for claim, each in zip(claims, every, strict=True) if not claim.reason]
    for claim, each in applicable:
        judge(
            claim, compare(each, e), e, TESTED_STEPS * len(applicable), isinstance(each, Inequality) and not each.noise
        )
    return claims


def tightest_bound(claims: Iterable[Claim], count: int, metric: str = "suboptimality") -> np.ndarray:
    """At each of the `count` snapshots after 0, the least of the bounds on `metric`, or NaN."""
    found = [
        c.theory for claim in claims if (c := claim.comparison) and c.metric == metric and c.theory_label == "bound"
    ]
    return np.fmin.reduce([np.full(count, np.nan), *found])
