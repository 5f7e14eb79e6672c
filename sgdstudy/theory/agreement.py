"""Does the seed mean follow the expected curve? The claims `prediction` and `exact-moments`."""

from dataclasses import replace

import numpy as np

from sgdstudy.runs.summary import EXACT
from sgdstudy.theory import assumptions as a
from sgdstudy.theory.assumptions import Assumption
from sgdstudy.theory.claims import FEW_SEEDS, TESTED_STEPS, Claim, Comparison, opened
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.expected import COVERED
from sgdstudy.theory.statistics import EQUALITY_ERRORS, equality_margin, log_spaced, standard_error
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, VIOLATED

MODEL_ERROR = {"iid": 0.06, "distinct": 0.06, "shuffle": 0.15}  # At the worst step. docs/theory.md has the method.
QUIET_ERROR = 0.02  # While noise makes up under a tenth of the gap.
LEAST_ROWS = 100
STEADY_NOISE = 30  # The model of shuffling takes each row's noise to stay the same through an epoch.
PREDICTED = Assumption(
    "a linear model", lambda e: e.run.info.prediction, lambda e: e.run.info.exact_curve_skipped or COVERED
)
RIDGE = Assumption(
    "ridge",
    lambda e: e.run.info.prediction == EXACT,
    lambda e: (
        (e.run.info.problem.quadratic and e.run.info.exact_curve_skipped)
        or "Exact moments are known for ridge only, with at most 100 features and measure.exact_curve=true."
    ),
)


def outside_known_range(e: Evidence) -> str:
    """Why the approximate curve is only a guide on this run, if it is."""
    if (reach := e.eta.max() / (1 - e.config.momentum) * e.L_b) > 2 * a.SLACK:
        return f"its error is known up to ηL_b = 2, and the run reaches {reach:.3g}"
    if e.config.problem["name"] not in ("ridge", "logistic"):
        return "its error is known only for the built-in losses"
    if e.n < LEAST_ROWS:
        return f"its error is known only from {LEAST_ROWS} rows"
    peak = np.fmax.reduce(e.column("expected_variance"))
    if e.config.sampling == "shuffle" and peak > STEADY_NOISE * (e.constants.variance_at_optimum or 0.0):
        return f"under shuffling its error is known only while V stays within {STEADY_NOISE} times V(θ*)"
    return ""


def noise_part(e: Evidence) -> np.ndarray:
    """Of the expected gap at the snapshots. Version 0.1.0 did not write what it takes, so there it is all."""
    gap = e.column("expected_suboptimality")
    if "expected_start_suboptimality" not in e.run.steps:
        return gap[e.t]
    part = gap - e.column("expected_start_suboptimality")
    known = np.flatnonzero(np.isfinite(part))
    return np.interp(e.t, known, part[known]).clip(min=0)


def gap_variances(e: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The variance of one seed's gap were θ Gaussian, and the most that rare rows can add to it.

    One draw of a row adds at most a = L(η/b)²·nV/2 to the gap, which then fades. A sum of such terms has a variance
    of at most max a times its mean.
    """
    if "expected_gap_variance" not in e.run.steps:
        return np.full(len(e.t), np.inf), np.zeros(len(e.t))
    eta, faded = e.eta / (1 - e.config.momentum), 2 * e.mu * np.cumsum(e.eta)
    V = e.column("expected_variance")[: len(eta)].clip(min=1e-300)
    peak = np.exp(np.fmax.accumulate(np.log(e.L * (eta / e.batch) ** 2 * e.n * V / 2) + faded) - faded)
    return e.column("expected_gap_variance")[e.t].clip(min=0), peak[e.t - 1] * noise_part(e)


def tests(e: Evidence, usable: np.ndarray) -> np.ndarray:
    """Each test's weights on the `usable` snapshots: single steps, and then a mean over the later half.

    That mean takes snapshots far enough apart for each to have forgotten the last.
    """
    singles = np.eye(len(usable))[log_spaced(e.t[usable], TESTED_STEPS)]
    pooled, clock, last = np.zeros(len(usable)), e.mu * e.S1[usable], -np.inf
    for i in np.flatnonzero(e.t[usable] >= e.T / 2):
        if clock[i] - last >= 2:
            pooled[i], last = 1.0, clock[i]
    return np.vstack([singles, pooled / pooled.sum()]) if pooled.sum() > 1 else singles


def prediction(e: Evidence) -> Claim:
    statement = "ε_τ follows the curve that the mean and covariance of θ predict"
    claim = opened("prediction", statement, (PREDICTED, a.G), e, always=(a.MEASURED, a.MOVES))
    claim.assumes, claim.numbers = [PREDICTED.label], {}
    if claim.reason:
        return claim
    kind = e.run.info.prediction
    model_error = claim.numbers["model_error"] = 0.0 if kind == EXACT else MODEL_ERROR[e.config.sampling]
    samples, expected = e.seeds("suboptimality"), e.column("expected_suboptimality")[e.t]
    mean, error = samples.mean(1), np.zeros(len(e.t)) if e.deterministic else standard_error(samples)
    claim.comparison = Comparison("suboptimality", e.t, mean, error, expected, "suboptimality", "predicted")
    rounding = 1e-6 if e.config.dtype == "float64" else 1e-2
    visible = expected > max(1e4 * e.run.smallest_gap, rounding**4 * e.eps_0)
    if not len(at := np.flatnonzero(visible & np.isfinite(expected + error))):
        return claim.decide(INCONCLUSIVE, "A test of equality needs more seeds, or a gap above rounding.")
    weights, expected = tests(e, at), expected[at]
    claim.ratio = float(np.median(weights @ (mean[at] / expected)))
    claim.numbers["final_ratio"] = float(mean[at[-1]] / expected[-1])
    ratios = weights @ (samples[at] / expected[:, None])
    ratio, steps = ratios.mean(1), [e.t[at][row > 0] for row in weights]
    allowed = np.where(noise_part(e)[at] < expected / 10, min(model_error, QUIET_ERROR), model_error)
    off = abs(ratio - 1) - rounding - weights @ (allowed + e.run.smallest_gap / expected)
    # A mean that is low by chance has a low scatter too, so its error is scaled up to the expected level.
    scatter = 0.0 if e.deterministic else equality_margin(e.config.seeds) * standard_error(ratios) / np.fmin(ratio, 1)
    if (off <= scatter).all():
        within = f"noise and a model error of {model_error:.0%}" if model_error else "noise"
        return claim.decide(CONSISTENT, f"The seed mean follows the {kind} curve, within {within}.")
    gaussian, rare = (np.nan_to_num(weights**2 @ (each[at] / expected**2), nan=np.inf) for each in gap_variances(e))
    # Rare rows skew the gap upwards, so they can only explain a mean that is low.
    unseen = EQUALITY_ERRORS * np.sqrt((gaussian + np.where(ratio < 1, rare, 0)) / e.config.seeds)
    worst = np.nanargmax(off / np.fmax(np.fmax(scatter, unseen), 1e-300))
    when = f"At step {steps[worst][0]:,}" if len(steps[worst]) == 1 else "Over the later half"
    found = f"{when} the seed mean is {ratio[worst]:.3g} times the {kind} prediction."
    if model_error and (why := outside_known_range(e)):
        return claim.decide(INCONCLUSIVE, f"{found} That is only a guide here: {why}.")
    if not off[worst] > np.fmax(scatter, unseen)[worst]:
        return claim.decide(INCONCLUSIVE, f"{found} Rare rows or paths may carry the expectation: use more seeds.")
    return claim.decide(VIOLATED, found) if e.enough_seeds else claim.decide(INCONCLUSIVE, found + FEW_SEEDS)


def exact_moments(predicted: Claim, e: Evidence) -> Claim:
    """The same test, where the curve is exact."""
    claim = opened("exact-moments", "ε_τ = tr(HM_τ)/2, with M_τ from the exact recursion", (RIDGE, a.G), e)
    claim.assumes, claim.numbers = [RIDGE.label], {}
    return claim if claim.reason else replace(predicted, id=claim.id, statement=claim.statement, assumes=claim.assumes)
