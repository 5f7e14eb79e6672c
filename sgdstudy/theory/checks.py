"""The claims that are no upper bounds: identities, hitting times and ridge's critical step."""

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.theory import assumptions as a
from sgdstudy.theory.agreement import RIDGE, exact_moments, prediction
from sgdstudy.theory.assumptions import Assumption
from sgdstudy.theory.claims import Claim, Comparison, check_bounds, opened
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import EQUALITY_ERRORS, equality_margin, standard_error
from sgdstudy.verdicts import CONSISTENT, INCONCLUSIVE, NOT_APPLICABLE, VIOLATED

STEP_TOLERANCE = 0.01
NOISY = Assumption("noisy batches", lambda e: not e.deterministic, "A full batch has no noise.")


def identity(claim: Claim, e: Evidence, label: str, metric: str, predicted: np.ndarray) -> Claim:
    """Given θ_τ each step's ratio has mean 1, so the steps are uncorrelated and can be pooled."""
    if claim.reason:
        return claim
    measured = e.column(metric)
    at = np.flatnonzero(
        np.isfinite(measured)
        & (predicted > (1e-12 if e.config.dtype == "float64" else 1e-5) * e.column("grad_norm_sq"))
        & (predicted > 1e-20 * e.G2)
    )
    if len(at) < 2:
        return claim.decide(INCONCLUSIVE, "Too few steps were measured exactly.")
    ratios, shown = measured[at] / predicted[at], e.t[np.isin(e.t, at, kind="table")]
    claim.ratio, error = float(ratios.mean()), float(standard_error(ratios))
    claim.comparison = Comparison(
        label, shown, measured[shown], e.column(f"{metric}_sem")[shown], predicted[shown], metric, "predicted"
    )
    found = f"Measured over predicted is {claim.ratio:.4f} ± {error:.2g}, over {len(at):,} steps."
    margin = equality_margin(len(at)) * error + 1e-4
    if abs(claim.ratio - 1) <= margin:
        return claim.decide(CONSISTENT if margin < 1 else INCONCLUSIVE, found)
    # One row may carry all of V. A batch's ratio then has a variance of up to 6 + n/b.
    worst_error = np.sqrt(np.sum(6 + e.n / e.batch[at]) / e.config.seeds) / len(at)
    if abs(claim.ratio - 1) <= EQUALITY_ERRORS * worst_error:
        return claim.decide(INCONCLUSIVE, f"{found} Rare rows could explain that: use more seeds or steps.")
    return claim.decide(VIOLATED, found)


def hitting_time(name: str, metric: str, symbol: str, sources: list[Claim], e: Evidence) -> Claim:
    """The seed mean must reach a level no later than the best bound does. The level is that bound's at T/2."""
    claim = opened(name, f"{symbol}_τ falls to a level no later than its bound does", (), e)
    curves = [source for source in sources if source.comparison]
    if claim.reason or not curves:
        claim.reason = claim.reason or sources[0].reason
        return claim
    middle = min(int(np.searchsorted(e.t, e.T / 2)), len(e.t) - 1)
    level, guaranteed, source = min(
        (np.nan_to_num(c.theory[middle], nan=np.inf), int(e.t[np.argmax(c.theory <= c.theory[middle])]), s.id)
        for s in curves
        if (c := s.comparison)
    )
    reached = np.flatnonzero(e.column(metric) <= max(level, e.run.smallest(metric)))
    hit = int(reached[0]) if len(reached) else None
    claim.numbers |= {"level": level, "hitting_time": hit, "guaranteed_by": guaranteed}
    if hit is None or hit > guaranteed:
        late = "is censored: the run ends first" if hit is None else f"is first seen at step {hit:,}"
        return claim.decide(INCONCLUSIVE, f"The level {level:.3g} {late}. {source} promises it by step {guaranteed:,}.")
    claim.ratio = hit / guaranteed
    return claim.decide(CONSISTENT, f"It reaches {level:.3g} at step {hit:,}; {source} promises step {guaranteed:,}.")


def update(e: Evidence) -> Claim:
    claim = Claim("update", "the weights move by the logged step size: θ_{τ+1} = θ_τ − η_τ g_τ", [])
    taken = {int(step): lr for step, lr in e.run.info.lr_taken.items() if int(step) < e.T}
    if not taken:
        claim.reason = "No move could be compared with its step size: it was too small, or its rule is not known."
        return claim
    step = max(taken, key=lambda step: abs(taken[step] / e.eta[step] - 1))
    claim.ratio = taken[step] / e.eta[step]
    if abs(claim.ratio - 1) <= STEP_TOLERANCE:
        return claim.decide(CONSISTENT, f"Each seed moved by the logged step at the {len(taken)} steps checked.")
    return claim.decide(VIOLATED, f"At step {step:,} the weights moved by {claim.ratio:.3g} times the logged step.")


def f_star(e: Evidence) -> Claim:
    claim, constants = Claim("f-star", "F(θ) ≥ F* at every measured θ, within the error of F*", []), e.constants
    if reason := a.MEASURED.failure(e):
        return claim.decide(NOT_APPLICABLE, reason)
    if e.below_f_star:
        way_out = "" if e.convex else " Lower problem.f_star."
        return claim.decide(
            VIOLATED, f"F reaches {e.lowest:.10g}, and F* is given as {constants.f_star:.10g}.{way_out}"
        )
    # Ridge's F comes from F* and a closed form, so it is compared with a plain sum over the rows.
    start, summed = e.column("loss")[0], constants.initial_loss
    allowed = e.rounding * abs(summed) + 4 * np.sqrt(abs(summed) * e.run.smallest_gap)
    if e.convex and abs(start - summed) > allowed:
        return claim.decide(VIOLATED, f"F* and the gap at θ_0 add up to {start:.10g}, and F(θ_0) is {summed:.10g}.")
    return claim.decide(CONSISTENT, f"No measured value of F lies below F* = {constants.f_star:.6g}.")


def divergence(e: Evidence) -> Claim:
    claim = opened("divergence", "E‖θ_τ‖² stays bounded exactly when η < η_{crit}", (RIDGE, a.CONSTANT), e)
    if claim.reason:
        return claim
    critical, diverged = e.constants.critical_step or np.nan, e.run.status == "diverged"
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
            update(e),
            f_star(e),
            identity(variance, e, "‖g − ∇F‖²", "batch_variance", noise),
            identity(second, e, "‖g‖²", "batch_grad_norm_sq", noise + e.column("grad_norm_sq")),
            predicted := prediction(e),
            exact_moments(predicted, e),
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
