"""Claims about one point, one step or the schedule alone. Both sides are known for every seed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sgdstudy.theory import assumptions as a
from sgdstudy.theory.assumptions import Assumption
from sgdstudy.theory.evidence import Evidence

Sides = tuple[np.ndarray, np.ndarray, np.ndarray]  # Steps, and the two sides as [steps, seeds].


@dataclass(frozen=True)
class Inequality:
    id: str
    statement: str
    assumptions: tuple[Assumption, ...]
    sides: Callable[[Evidence], Sides]
    # For a claim about expectations, a bound on each seed's variance of left − right. Without one,
    # the claim holds on every path.
    noise: Callable[[Evidence], np.ndarray] | None = None
    units: str | None = "suboptimality"  # None is arithmetic on the schedule.


class Move:
    """The steps τ for which both τ and τ + 1 are snapshots."""

    def __init__(self, evidence: Evidence) -> None:
        self.run, snapshots = evidence.run, evidence.run.snapshots
        self.at = np.flatnonzero(np.diff(snapshots) == 1)
        self.steps, self.eta = snapshots[self.at] + 1, evidence.eta[snapshots[self.at], None]
        self.gap, self.s, self.g_sq = map(self.before, ("suboptimality", "grad_norm_sq", "batch_grad_norm_sq"))

    def before(self, name: str) -> np.ndarray:
        return self.run.per_seed(name)[self.at]

    def after(self, name: str) -> np.ndarray:
        return self.run.per_seed(name)[self.at + 1]


def smooth(e: Evidence) -> Sides:
    m = Move(e)
    inner = (m.g_sq + m.s - m.before("batch_variance")) / 2  # ⟨∇F, g⟩
    return m.steps, m.after("suboptimality"), m.gap - m.eta * inner + e.L / 2 * m.eta**2 * m.g_sq


def descent(e: Evidence) -> Sides:
    m = Move(e)
    return m.steps, m.after("suboptimality"), m.gap - m.eta * m.s + e.L / 2 * m.eta**2 * m.g_sq


def gap_step(e: Evidence) -> Sides:
    m = Move(e)
    return m.steps, m.after("suboptimality"), (1 - 2 * e.mu * m.eta) * m.gap + e.L / 2 * m.eta**2 * m.g_sq


def distance_step(e: Evidence) -> Sides:
    m = Move(e)
    return (
        m.steps,
        m.after("distance_sq"),
        (1 - 2 * e.mu * m.eta) * m.before("distance_sq") + m.eta**2 * m.g_sq,
    )


def noise_along(name: str, scale: float) -> Callable[[Evidence], np.ndarray]:
    """Var η⟨v, g − ∇F⟩ ≤ η²‖v‖²φV, with ‖v‖² = scale · name. It counts rare rows that no seed drew."""

    def noise(e: Evidence) -> np.ndarray:
        m = Move(e)
        return m.eta**2 * scale * m.before(name) * m.before("batch_variance_theory")

    return noise


def step_sum(e: Evidence) -> Sides:
    p = e.power or 0.0
    integral = np.log(e.t) if p == 1 else (e.t ** (1.0 - p) - 1) / (1 - p)
    return e.t, e.S1[:, None], e.c * (1 + integral)[:, None]


def product(e: Evidence) -> Sides:
    return e.t, np.cumprod(1 - 2 * e.mu * e.eta)[e.t - 1, None], np.exp(-2 * e.mu * e.S1)[:, None]


# fmt: off
INEQUALITIES = (
    Inequality("smooth", "F(θ_{τ+1}) ≤ F(θ_τ) − η⟨∇F, g⟩ + (L/2)η²‖g‖²", (a.SMOOTH,), smooth),
    Inequality("descent", "ε_{τ+1} ≤ ε_τ − η s_τ + (L/2)η² E‖g‖²", (a.SMOOTH,), descent,
               noise_along("grad_norm_sq", 1)),
    Inequality("pl", "F − F* ≤ ‖∇F‖²/(2μ)", a.STRONGLY,
               lambda e: (e.t, e.seeds("suboptimality"), e.seeds("grad_norm_sq") / (2 * e.mu))),
    Inequality("sc-step", "ε_{τ+1} ≤ (1 − 2μη) ε_τ + (L/2)η² E‖g‖²", a.STRONGLY, gap_step,
               noise_along("grad_norm_sq", 1)),
    Inequality("dist-step", "d_{τ+1} ≤ (1 − 2μη) d_τ + η² E‖g‖²", a.STRONGLY, distance_step,
               noise_along("distance_sq", 4), "distance_sq"),
    Inequality("step-sum", "S_1 ≤ c(1 + ∫_1^T u^{−p} du)", (a.POLYNOMIAL,), step_sum, units=None),
    Inequality("sc-product", "Π (1 − 2μη_k) ≤ exp(−2μS_1)", (*a.STRONGLY, a.CONTRACTS), product, units=None),
)
# fmt: on
