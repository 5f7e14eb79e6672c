"""The bounds on SGD's three sequences: gradient norm s, suboptimality ε and squared distance d.

Every run checks BOUNDS, and any that `train` is given.
In `limit`, e is the run's `Evidence` and e.t the steps to bound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgdstudy.compiled import compiled
from sgdstudy.errors import InputError
from sgdstudy.theory import assumptions as a
from sgdstudy.theory.assumptions import Assumption, rate_above, step_at_most
from sgdstudy.theory.evidence import Evidence, iterate
from sgdstudy.theory.statistics import log_spaced


@dataclass(frozen=True)
class Quantity:
    """`per_seed` gives it for each seed at the snapshots. `metric` names it, if the tables hold it.

    `noise` bounds the variance that the batches add to one seed's value, and `units` names a metric like it.
    """

    label: str
    per_seed: Callable[[Evidence], np.ndarray]
    metric: str | None = None
    noise: Callable[[Evidence], np.ndarray] = lambda e: np.zeros(len(e.t))
    units: str = "suboptimality"


@dataclass(frozen=True)
class Bound:
    id: str
    statement: str
    quantity: Quantity
    assumptions: tuple[Assumption, ...]
    limit: Callable[[Evidence], np.ndarray]


# A step's noise ξ = g − ∇F moves F by η⟨∇F, ξ⟩ and d by 2η⟨θ − θ*, ξ⟩. Each proof adds these up.
GAP = Quantity(
    "suboptimality", lambda e: e.seeds("suboptimality"), "suboptimality", lambda e: e.noise_along("grad_norm_sq", e.mu)
)
DISTANCE = Quantity(
    "squared distance to θ*",
    lambda e: e.seeds("distance_sq"),
    "distance_sq",
    lambda e: 4 * e.noise_along("distance_sq", e.mu),
    "distance_sq",
)
MEAN_GRADIENT = Quantity(
    "step-weighted mean of ‖∇F‖²",
    lambda e: e.seeds("sum_lr_grad_norm_sq") / e.S1[:, None],
    noise=lambda e: 4 * e.noise_along("grad_norm_sq") / e.S1**2,
    units="grad_norm_sq",
)
MEAN_GAP = Quantity(
    "mean suboptimality so far",
    lambda e: e.seeds("sum_suboptimality") / e.t[:, None],
    noise=lambda e: e.noise_along("distance_sq", power=0) / e.t**2,
)
WEIGHTED_GAP = Quantity(
    "step-weighted mean suboptimality",
    lambda e: e.seeds("sum_lr_suboptimality") / e.S1[:, None],
    noise=lambda e: 4 * e.noise_along("distance_sq") / e.S1**2,
)
LATER_GAP = Quantity(
    "mean suboptimality from step 1",
    lambda e: (e.seeds("sum_suboptimality") - e.eps_0 + e.seeds("suboptimality")) / e.t[:, None],
    noise=MEAN_GAP.noise,
)
DESCENT_SUM = Quantity(
    "descent sum Σ (2η − Lη²)‖∇F‖²",
    lambda e: 2 * e.seeds("sum_lr_grad_norm_sq") - e.L * e.seeds("sum_lr2_grad_norm_sq"),
    noise=lambda e: 4 * e.noise_along("grad_norm_sq"),
)


def to_floor(e: Evidence, start: Any, rate: float, floor: float) -> np.ndarray:
    """floor + (1 − rate)^t (start − floor), for a rate so small that 1 − rate rounds to 1 as well."""
    exponent = e.t * np.log1p(-min(rate, 1.0))
    return start * np.exp(exponent) - floor * np.expm1(exponent)


def harmonic(e: Evidence, start: Any, level: float) -> np.ndarray:
    gamma = e.gamma or np.nan
    return max(level, gamma * start) / (gamma + e.t)


def gradient_bound(e: Evidence) -> np.ndarray:
    return (e.eps_0 + e.L * e.G2 * e.S2 / 2) / e.S1


def contraction(e: Evidence) -> np.ndarray:
    L_b = e.constants.expected_smoothness(e.phi)
    return iterate(
        e.d_0, 1 - 2 * e.mu * e.eta * (1 - e.eta * L_b), 2 * e.eta**2 * e.phi * (e.constants.variance_at_optimum or 0)
    )[e.t]


def slow_harmonic(e: Evidence) -> np.ndarray:
    rate, A = 2 * e.c * e.mu, e.L * e.G2 * e.c**2 / 2
    if rate >= 1 / a.SLACK:
        return A * (1 + np.log(e.t)) / e.t
    return (e.eps_0 + 2**rate * A * (2 - rate) / (1 - rate)) / (e.t + 1) ** rate


def staged(e: Evidence) -> np.ndarray:
    """Φ + (1 − μη)^k (d − Φ) within each stage, which has fallen to 2Φ when an automatic stage ends."""
    return iterate(e.d_0, 1 - e.mu * e.eta, 2 * e.eta**2 * e.phi * (e.constants.variance_at_optimum or 0))[e.t]


def switch(e: Evidence) -> int:
    return 4 * int(np.ceil(e.L_b / e.mu))


def follows_switch(e: Evidence) -> bool:
    if switch(e) >= e.T or not np.isclose(e.c, 1 / (2 * e.L_b)):
        return False
    k = np.arange(len(e.eta))
    return np.allclose(e.eta, np.where(k <= switch(e), 1 / (2 * e.L_b), (2 * k + 1) / (e.mu * (k + 1.0) ** 2)))


def gower_switch(e: Evidence) -> np.ndarray:
    limit = 8 * e.noise / (e.mu**2 * e.t) + switch(e) ** 2 * (e.d_0 or 0) / (np.e * e.t) ** 2
    return np.where(e.t >= switch(e), limit, np.nan)


def polynomial(e: Evidence) -> np.ndarray:
    p = e.power or 0.0
    return e.D2 * e.t ** (p - 1) / (2 * e.c) + e.G2 * e.c / (2 * (1 - p) * e.t**p)


@compiled
def last_iterate_at(steps: np.ndarray, eta: np.ndarray, q: np.ndarray, d_0: float) -> np.ndarray:
    out = np.empty(len(steps))
    for index, t in enumerate(steps):
        A, Q, total = eta[t], eta[t] ** 2 * q[t], 0.0
        for k in range(t - 1, -1, -1):
            Q += eta[k] ** 2 * q[k]
            total += eta[k] * Q / (A * (A + eta[k]))
            A += eta[k]
        out[index] = (d_0 + Q) / (2 * A) + total / 2
    return out


def last_iterate(e: Evidence) -> np.ndarray:
    """θ_T does not depend on η_T, so the last step serves again. A long run gets the bound at fewer steps."""
    at, limit = log_spaced(e.t, max(20, 10**6 // e.T)), np.full(len(e.t), np.nan)
    exact = e.column("grad_norm_sq") + np.append(e.phi, e.phi[-1]) * e.column("variance")
    q = np.where(np.isnan(exact), e.column("batch_grad_norm_sq"), exact)
    limit[at] = last_iterate_at(e.t[at].astype(np.int64), np.append(e.eta, e.eta[-1]), q, float(e.d_0 or 0))
    return limit


SMOOTH_G, SC_G = (a.SMOOTH, a.LOWER_BOUND, a.G), (*a.STRONGLY, a.G)
ONE_OVER_L = step_at_most("1/L", lambda e: 1 / e.L)
IN_STAGES = Assumption("stages", lambda e: e.in_stages, "The schedule has no stages.")
POSITIVE = Assumption("η > 0", lambda e: e.eta.min() > 0, "The step reaches 0.")
FULL_BATCH = Assumption("gradient descent", lambda e: e.deterministic, "The batches are noisy.")
SWITCHES = Assumption("Gower's switching steps", follows_switch, "The schedule is not Gower's switching one.")

# fmt: off
BOUNDS = [
    Bound("grad-bound", "s̄_T ≤ (ε_0 + LG²S_2/2) / S_1", MEAN_GRADIENT, SMOOTH_G, gradient_bound),
    Bound("grad-const", "s̄_T ≤ ε_0/(ηT) + LG²η/2", MEAN_GRADIENT, (a.CONSTANT, *SMOOTH_G), gradient_bound),
    Bound("robbins-monro", "Σ η_k s_k ≤ ε_0 + LG²c²(1 + 1/(2p − 1))/2 for all T, so s̄_T → 0", MEAN_GRADIENT,
          (a.power_between("c/(τ+1)^p with 1/2 < p ≤ 1", 0.5 + 1e-9, 1), *SMOOTH_G),
          lambda e: (e.eps_0 + e.L * e.G2 * e.c**2 * (1 + 1 / (2 * (e.power or 1) - 1)) / 2) / e.S1),
    Bound("grad-inv", "s̄_T ≤ (ε_0/c + π²LG²c/12) / ln(T+1)", MEAN_GRADIENT, (a.HARMONIC, *SMOOTH_G),
          lambda e: (e.eps_0 / e.c + np.pi**2 * e.L * e.G2 * e.c / 12) / np.log(e.t + 1)),
    Bound("grad-sqrt", "s̄_T ≤ (ε_0 + LG²c²(1 + ln T)/2) / (2c(√(T+1) − 1))", MEAN_GRADIENT, (a.ROOT, *SMOOTH_G),
          lambda e: (e.eps_0 + e.L * e.G2 * e.c**2 * (1 + np.log(e.t)) / 2) / (2 * e.c * (np.sqrt(e.t + 1) - 1))),
    Bound("bcn", "s̄_T ≤ (2ε_0 + Lσ²S_2) / S_1", MEAN_GRADIENT, (a.SMOOTH, a.LOWER_BOUND, a.V, ONE_OVER_L),
          lambda e: (2 * e.eps_0 + e.L * e.sigma2 * e.S2) / e.S1),
    Bound("ghadimi-lan", "Σ (2η_k − Lη_k²) s_k ≤ 2ε_0 + Lσ²S_2", DESCENT_SUM,
          (a.SMOOTH, a.LOWER_BOUND, a.V, step_at_most("2/L", lambda e: 2 / e.L, strict=True)),
          lambda e: 2 * e.eps_0 + e.L * e.sigma2 * e.S2),

    Bound("zero-noise", "ε_{τ+1} ≤ (1 − μη_τ) ε_τ", GAP,
          (FULL_BATCH, *a.STRONGLY, ONE_OVER_L),
          lambda e: iterate(e.eps_0, 1 - e.mu * e.eta, 0 * e.eta)[e.t]),
    Bound("sc-const", "ε_τ ≤ B + (1 − 2μη)^τ (ε_0 − B), with B = LG²η/(4μ)", GAP, (a.CONSTANT, *SC_G, a.CONTRACTS),
          lambda e: to_floor(e, e.eps_0, 2 * e.mu * e.c, e.L * e.G2 * e.c / (4 * e.mu))),
    Bound("sc-decay", "ε_T ≤ P_0 ε_0 + (LG²/2) Σ η_k² P_{k+1}, with P_k = Π_{j≥k} (1 − 2μη_j)", GAP,
          (*SC_G, a.CONTRACTS),
          lambda e: iterate(e.eps_0, 1 - 2 * e.mu * e.eta, e.L * e.G2 * e.eta**2 / 2)[e.t]),
    Bound("sc-inv", "ε_τ ≤ max{LG²β²/(2(2μβ − 1)), γε_0} / (γ + τ)", GAP,
          (a.OFFSET, *SC_G, rate_above("2μβ", 2), a.CONTRACTS),
          lambda e: harmonic(e, e.eps_0, e.L * e.G2 * e.beta**2 / (2 * (2 * e.mu * e.beta - 1)))),
    Bound("sc-slow", "ε_τ ≤ (ε_0 + 2^a A(2 − a)/(1 − a)) / (τ+1)^a, or A(1 + ln τ)/τ at a = 1, "
          "with a = 2cμ and A = LG²c²/2", GAP, (a.HARMONIC, *SC_G, a.CONTRACTS), slow_harmonic),
    Bound("bcn-const", "ε_τ ≤ B + (1 − μη)^τ (ε_0 − B), with B = ηLσ²/(2μ)", GAP,
          (a.CONSTANT, *a.STRONGLY, a.V, ONE_OVER_L),
          lambda e: to_floor(e, e.eps_0, e.mu * e.c, e.c * e.L * e.sigma2 / (2 * e.mu))),
    Bound("bcn-inv", "ε_τ ≤ max{β²Lσ²/(2(μβ − 1)), γε_0} / (γ + τ)", GAP,
          (a.OFFSET, *a.STRONGLY, a.V, rate_above("μβ", 1), ONE_OVER_L),
          lambda e: harmonic(e, e.eps_0, e.beta**2 * e.L * e.sigma2 / (2 * (e.mu * e.beta - 1)))),

    Bound("cvx-step", "Σ η_k ε_k / S_1 ≤ (d_0 + G²S_2) / (2S_1)", WEIGHTED_GAP, (*a.CVX, a.G),
          lambda e: (e.d_0 + e.G2 * e.S2) / (2 * e.S1)),
    Bound("cvx-last", "ε_τ ≤ (d_0 + Q_0)/(2A_0) + Σ_{k<τ} η_k Q_k/(2A_k A_{k+1}), "
          "with A_k = η_k + … + η_τ and Q_k the same sum of η²E‖g‖²", GAP, (*a.CVX, a.G, POSITIVE), last_iterate),
    Bound("handbook", "Σ η_k ε_k / S_1 ≤ (d_0 + 2σ_b²S_2) / S_1", WEIGHTED_GAP,
          (*a.CVX, a.BATCH_CONSTANTS, step_at_most("1/(4L_b)", lambda e: 1 / (4 * e.L_b))),
          lambda e: (e.d_0 + 2 * e.noise * e.S2) / e.S1),
    Bound("cvx-avg", "ε̄_T ≤ D²/(2Tη_{T−1}) + G²S_1/(2T)", MEAN_GAP, (*a.CVX, a.G, a.D, a.NOT_RISING),
          lambda e: e.D2 / (2 * e.t * e.eta[e.t - 1]) + e.G2 * e.S1 / (2 * e.t)),
    Bound("cvx-poly", "ε̄_T ≤ D²T^{p−1}/(2c) + G²c/(2(1 − p)T^p)", MEAN_GAP,
          (a.power_between("c/(τ+1)^p with p < 1", 0, 1 - 1e-9), *a.CVX, a.G, a.D), polynomial),
    Bound("cvx-sqrt", "ε̄_T ≤ (D² + 2G²c²) / (2c√T)", MEAN_GAP, (a.ROOT, *a.CVX, a.G, a.D), polynomial),
    Bound("dekel", "(ε_1 + … + ε_T)/T ≤ d_0/(2ηT) + ησ²/(2(1 − ηL))", LATER_GAP,
          (a.CONSTANT, *a.CVX, a.V, step_at_most("1/L", lambda e: 1 / e.L, strict=True)),
          lambda e: e.d_0 / (2 * e.c * e.t) + e.c * e.sigma2 / (2 * (1 - e.c * e.L))),

    Bound("dist-const", "d_τ ≤ B + (1 − 2μη)^τ (d_0 − B), with B = G²η/(2μ)", DISTANCE,
          (a.CONSTANT, *SC_G, a.CONTRACTS),
          lambda e: to_floor(e, e.d_0, 2 * e.mu * e.c, e.G2 * e.c / (2 * e.mu))),
    Bound("dist-inv", "d_τ ≤ max{G²β²/(2μβ − 1), γd_0} / (γ + τ)", DISTANCE,
          (a.OFFSET, *SC_G, rate_above("2μβ", 2), a.CONTRACTS),
          lambda e: harmonic(e, e.d_0, e.G2 * e.beta**2 / (2 * e.mu * e.beta - 1))),
    Bound("contraction", "d_{τ+1} ≤ (1 − 2μη_τ(1 − η_τ L_b)) d_τ + 2η_τ²σ_b², iterated", DISTANCE,
          (*a.STRONGLY, a.BATCH_CONSTANTS, step_at_most("1/L_b", lambda e: 1 / e.L_b)), contraction),
    Bound("gower-const", "d_τ ≤ (1 − μη)^τ d_0 + 2ησ_b²/μ", DISTANCE,
          (a.CONSTANT, *a.STRONGLY, a.BATCH_CONSTANTS, a.HALF_L_B),
          lambda e: (1 - e.mu * e.c) ** e.t * e.d_0 + 2 * e.c * e.noise / e.mu),
    Bound("gower-switch", "d_τ ≤ 8σ_b²/(μ²τ) + 16K²d_0/(e²τ²) for τ ≥ 4K, with K = ⌈L_b/μ⌉", DISTANCE,
          (*a.STRONGLY, a.BATCH_CONSTANTS, SWITCHES), gower_switch),
    Bound("offset", "d_τ ≤ max{2β²σ_b²/(μβ − 1), γd_0} / (γ + τ)", DISTANCE,
          (a.OFFSET, *a.STRONGLY, rate_above("μβ", 1), a.BATCH_CONSTANTS, a.HALF_L_B),
          lambda e: harmonic(e, e.d_0, 2 * e.beta**2 * e.noise / (e.mu * e.beta - 1))),
    Bound("staged", "k steps into a stage, d ≤ Φ + (1 − μη)^k (d_{start} − Φ), with Φ = 2ησ_b²/μ", DISTANCE,
          (IN_STAGES, *a.STRONGLY, a.BATCH_CONSTANTS, a.HALF_L_B), staged),
]
# fmt: on


def require_new_bounds(bounds: Any) -> list[Bound]:
    bounds, taken = [bounds] if isinstance(bounds, Bound) else list(bounds), [bound.id for bound in BOUNDS]
    for bound in bounds:
        if not isinstance(bound, Bound) or bound.id in taken:
            raise InputError(f"bounds has {getattr(bound, 'id', bound)!r}. Give Bound objects, each with a new id.")
        taken.append(bound.id)
    return bounds
