"""What a claim may assume. Each has a short label, and says why a run breaks it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sgdstudy.theory.evidence import Evidence

SLACK = 1 + 1e-12  # An automatic step sits exactly on its limit.


@dataclass(frozen=True)
class Assumption:
    label: str
    holds: Callable[[Evidence], object]
    why_not: str | Callable[[Evidence], str]
    measured: bool = False  # Whether its constant is measured on the run, and holds only that far.

    def failure(self, evidence: Evidence) -> str | None:
        if self.holds(evidence):
            return None
        return self.why_not if isinstance(self.why_not, str) else self.why_not(evidence)


def step_at_most(label: str, limit: Callable[[Evidence], float], strict: bool = False) -> Assumption:
    return Assumption(
        f"η {'<' if strict else '≤'} {label}",
        lambda e: e.eta.max() < limit(e) if strict else e.eta.max() <= limit(e) * SLACK,
        lambda e: f"It covers steps up to {label} = {limit(e):.4g}, and the run takes {e.eta.max():.4g}.",
    )


def stays_bounded(label: str) -> Assumption:
    return Assumption(
        label, lambda e: e.run.status != "diverged", f"The run diverged, so {label} fails.", measured=True
    )


def power_between(label: str, low: float, high: float) -> Assumption:
    return Assumption(label, lambda e: e.power is not None and low <= e.power <= high, f"The schedule is not {label}.")


PLAIN_SGD = Assumption(
    "plain SGD",
    lambda e: not e.config.departure,
    lambda e: f"It is about plain SGD, and the run uses {e.config.departure}.",
)
INDEPENDENT = Assumption(
    "independent batches",
    lambda e: e.config.sampling != "shuffle" or e.deterministic,
    "Shuffling makes a batch depend on the earlier ones of its epoch.",
)
MOVES = Assumption("some η > 0", lambda e: e.eta.max() > 0 and len(e.t), "The run has no update to check.")
LOWER_BOUND = Assumption(
    "F ≥ F*", lambda e: e.convex or not e.below_f_star, "F fell below problem.f_star, so the gaps bound nothing."
)
MEASURED = Assumption(
    "all three meters",
    lambda e: not e.config.meters_left_out,
    lambda e: f"It needs the meter {' and '.join(e.config.meters_left_out)}.",
)
ALWAYS = (MEASURED, PLAIN_SGD, INDEPENDENT, MOVES)

SMOOTH = Assumption(
    "F is L-smooth",
    lambda e: e.run.info.problem.smooth and e.L > 0,
    "The network or its loss is not known to be smooth, as with ReLU or max pooling.",
)
CONVEX = Assumption("each f_i is convex", lambda e: e.convex, "The problem is not convex.")
MINIMISER = Assumption("θ* exists", lambda e: e.d_0 is not None and e.D2 >= 0, "F has no known minimiser.")
BATCH_CONSTANTS = Assumption(
    "each f_i is L_max-smooth",
    lambda e: None not in (e.constants.L_max, e.constants.variance_at_optimum),
    "The problem does not give L_max and V(θ*).",
)
CVX = (CONVEX, MINIMISER)
STRONGLY = (
    *CVX,
    Assumption("F is μ-strongly convex", lambda e: e.mu > 0, "F is not strongly convex: μ = 0."),
)
G, V, D = map(stays_bounded, ("E‖g_k‖² ≤ G²", "φV ≤ σ²", "d_k ≤ D²"))

CONSTANT = power_between("constant", 0, 0)
HARMONIC = power_between("c/(τ+1)", 1, 1)
ROOT = power_between("c/√(τ+1)", 0.5, 0.5)
POLYNOMIAL = power_between("c/(τ+1)^p", 0, np.inf)
OFFSET = Assumption("β/(γ+τ)", lambda e: e.gamma is not None, "The schedule is not β/(γ+τ).")
NOT_RISING = Assumption(
    "η never rises", lambda e: (np.diff(e.eta) <= 0).all() and e.eta[-1] > 0, "The step rises, or reaches 0."
)
CONTRACTS = step_at_most("1/(2μ)", lambda e: 1 / (2 * e.mu))
HALF_L_B = step_at_most("1/(2L_b)", lambda e: 1 / (2 * e.L_b))


def rate_above(label: str, factor: float) -> Assumption:
    return Assumption(
        f"{label} > 1",
        lambda e: factor * e.mu * e.beta > 1,
        lambda e: f"It needs {label} > 1, and the run has {factor * e.mu * e.beta:.3g}.",
    )
