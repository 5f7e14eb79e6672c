"""The claims that are no upper bounds: identities, hitting times and ridge's exact results."""

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.theory import assumptions as a
from sgdstudy.theory.assumptions import Assumption
from sgdstudy.theory.claims import FEW_SEEDS, TESTED_STEPS, Claim, Comparison, check_bounds, opened
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import (
    CONSISTENT,
    INCONCLUSIVE,
    VIOLATED,
    equality_margin,
    log_spaced,
    standard_error,
)

COVERAGE = 10  # Until each row is drawn about this often, a few rare ones can mislead a mean.
NOISY = Assumption("noisy batches", lambda e: not e.deterministic, "A full batch has no noise.")
EXACT = Assumption(
    "ridge",
    lambda e: "expected_suboptimality" in e.run.steps,
    lambda e: e.run.summary.get("exact_curve_skipped", "Exact moments are known for ridge only."),
)


def identity(claim: Claim, e: Evidence, label: str, metric: str, predicted: np.ndarray) -> Claim:
    """Given θ_τ each step's ratio has mean 1, so the steps are uncorrelated and can be pooled."""
    measured = e.column(metric)
    at = np.flatnonzero(
        np.isfinite(measured)
        & (predicted > (1e-12 if e.config["dtype"] == "float64" else 1e-5) * e.column("grad_norm_sq"))
        & (predicted > 1e-20 * e.G2)
    )
    if claim.reason or len(at) < 2:
        return claim if claim.reason else claim.decide(INCONCLUSIVE, "Too few steps were measured exactly.")
    ratios, shown = measured[at] / predicted[at], np.intersect1d(at, e.t)
    claim.ratio, error = float(ratios.mean()), float(standard_error(ratios))
    claim.comparison = Comparison(
        label, shown, measured[shown], e.column(f"{metric}_sem")[shown], predicted[shown], metric, "predicted"
    )
    found = f"Measured over predicted is {claim.ratio:.4f} ± {error:.2g}, over {len(at):,} steps."
    margin = equality_margin(len(at)) * error + 1e-4
    if abs(claim.ratio - 1) <= margin:
        return claim.decide(CONSISTENT if margin < 1 else INCONCLUSIVE, found)
    covered = e.batch[at].sum() * e.config["seeds"] >= COVERAGE * e.n
    return claim.decide(VIOLATED, found) if covered else claim.decide(INCONCLUSIVE, f"{found} Too few rows were drawn.")


def hitting_time(name: str, metric: str, symbol: str, sources: list[Claim], e: Evidence) -> Claim:
    """The seed mean must reach a level no later than the best bound does. The level is that bound's at T/2."""
    claim = opened(name, f"{symbol}_τ falls to a level no later than its bound does", (), e)
    curves = [source for source in sources if source.comparison]
    if claim.reason or not curves:
        claim.reason = claim.reason or sources[0].reason
        return claim
    middle = min(int(np.searchsorted(e.t, e.T / 2)), len(e.t) - 1)
    level, guaranteed, source = min(
        (c.theory[middle], int(e.t[np.argmax(c.theory <= c.theory[middle])]), s.id)
        for s in curves
        if (c := s.comparison)
    )
    reached = np.flatnonzero(e.column(metric) <= max(level, e.run.smallest_gap))
    hit = int(reached[0]) if len(reached) else None
    claim.numbers |= {"level": level, "hitting_time": hit, "guaranteed_by": guaranteed}
    if hit is None or hit > guaranteed:
        late = "is censored: the run ends first" if hit is None else f"is first seen at step {hit:,}"
        return claim.decide(INCONCLUSIVE, f"The level {level:.3g} {late}. {source} promises it by step {guaranteed:,}.")
    claim.ratio = hit / guaranteed
    return claim.decide(CONSISTENT, f"It reaches {level:.3g} at step {hit:,}; {source} promises step {guaranteed:,}.")


def exact_moments(e: Evidence) -> Claim:
    claim = opened("exact-moments", "ε_τ = tr(HM_τ)/2, with M_τ from the exact recursion", (EXACT, a.G), e)
    claim.assumes, claim.numbers = ["ridge"], {}
    if claim.reason:
        return claim
    samples, expected = e.seeds("suboptimality"), e.column("expected_suboptimality")[e.t]
    mean, error = samples.mean(1), np.zeros(len(e.t)) if e.deterministic else standard_error(samples)
    claim.comparison = Comparison("suboptimality", e.t, mean, error, expected, "suboptimality", "exact expectation")
    covered = e.deterministic | (e.column("samples")[e.t] * e.config["seeds"] >= COVERAGE * e.n)
    rounding = 1e-6 if e.config["dtype"] == "float64" else 1e-2
    at = np.flatnonzero(
        covered & (expected > max(100 * e.run.smallest_gap, rounding**4 * e.eps_0)) & np.isfinite(expected + error)
    )
    if not len(at):
        return claim.decide(INCONCLUSIVE, "A test of equality needs more seeds or steps.")
    at = at[log_spaced(e.t[at], TESTED_STEPS)]
    ratio = mean[at] / expected[at]
    # A mean that is low by chance has a low scatter too, so its error is scaled up to the expected level.
    allowed = equality_margin(e.config["seeds"]) * error[at] / np.minimum(mean[at], expected[at]) + rounding
    worst = np.argmax(abs(ratio - 1) / allowed)
    claim.ratio = float(np.median(ratio))
    if abs(ratio[worst] - 1) <= allowed[worst]:
        return claim.decide(CONSISTENT, f"The seed mean follows the exact curve, within noise, at {len(at)} steps.")
    found = f"At step {e.t[at][worst]:,} the seed mean is {ratio[worst]:.3g} times the exact value."
    # θ remembers only its last 1/(ηL) batches. If those miss a rare row, the mean is low.
    last = e.t[at][worst] - 1
    remembered = e.batch[last] * e.config["seeds"] * min(last + 1, 1 / (e.eta[last] * e.L))
    if ratio[worst] < 1 and not e.deterministic and (e.eta.max() * e.L_b > 1 or remembered < COVERAGE * e.n):
        return claim.decide(INCONCLUSIVE, f"{found} Rare paths may carry the expectation: use more seeds.")
    if not e.enough_seeds:
        return claim.decide(INCONCLUSIVE, found + FEW_SEEDS)
    return claim.decide(VIOLATED, found)


def divergence(e: Evidence) -> Claim:
    claim = opened("divergence", "E‖θ_τ‖² stays bounded exactly when η < η_{crit}", (EXACT, a.CONSTANT), e)
    if claim.reason:
        return claim
    critical, diverged = e.run.constants["critical_step"], e.run.status == "diverged"
    claim.ratio = e.c / critical
    ending = "diverged" if diverged else "stayed bounded"
    found = f"η is {claim.ratio:.3g} of η_crit = {critical:.4g}, and the run {ending}."
    if diverged == (claim.ratio > 1):
        return claim.decide(CONSISTENT, found)
    if diverged and claim.ratio < 0.9:
        return claim.decide(VIOLATED, found)
    return claim.decide(INCONCLUSIVE, f"{found} Near η_crit, rare paths drive the growth.")


def check(run: Run) -> list[Claim]:
    """Every claim, applicable or not."""
    with np.errstate(all="ignore"):  # A diverged run holds infinities.
        e = Evidence(run)
        bounds = {claim.id: claim for claim in check_bounds(e)}
        noise = e.column("batch_variance_theory")
        variance = opened("batch-var", "E‖g − ∇F‖² = φV(θ)", (NOISY, a.V), e)
        second = opened("second-moment", "E‖g‖² = ‖∇F‖² + φV(θ)", (NOISY, a.V), e)
        for claim in (variance, second):
            claim.assumes, claim.numbers = [], {}
        return [
            identity(variance, e, "‖g − ∇F‖²", "batch_variance", noise),
            identity(second, e, "‖g‖²", "batch_grad_norm_sq", noise + e.column("grad_norm_sq")),
            exact_moments(e),
            divergence(e),
            *bounds.values(),
            hitting_time("hit-grad", "grad_norm_sq", "s", [bounds["grad-bound"]], e),
            hitting_time(
                "hit-gap",
                "suboptimality",
                "ε",
                [bounds[k] for k in ("sc-decay", "bcn-const", "bcn-inv", "cvx-step")],
                e,
            ),
        ]
