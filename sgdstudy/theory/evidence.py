"""A run in the theory's symbols. See docs/theory.md for the notation."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
from scipy.special import exprel

from sgdstudy.compiled import compiled
from sgdstudy.runs.run import Run


@compiled
def iterate(start: float, keep: np.ndarray, add: np.ndarray) -> np.ndarray:
    """x_0 … x_T for x_{k+1} = keep_k·x_k + add_k."""
    x = np.full(len(keep) + 1, start)
    for k in range(len(keep)):
        x[k + 1] = keep[k] * x[k] + add[k]
    return x


class Evidence:
    """`t` holds the snapshots after 0. Per-seed quantities are [snapshots, seeds] at those."""

    def __init__(self, run: Run) -> None:
        self.run, self.config, self.constants = run, run.info.config, run.info.constants
        constants = self.constants
        self.column = cache(lambda name: run.steps[name].to_numpy())
        self.seeds = cache(lambda name: run.per_seed(name)[1:])
        self.T = len(run.steps) - 1
        self.t = run.snapshots[1:]
        self.eta, self.batch = self.column("lr")[: max(self.T, 1)], self.column("batch")[: max(self.T, 1)]
        self.n, self.convex = run.info.data.n, run.info.problem.convex
        self.phi = run.factor(self.batch)
        self.L = max([constants.L, *run.info.curvature.values()])
        self.L_max, self.mu = constants.L_max or self.L, constants.mu or 0.0
        if 0 < self.mu < 1e-4 * self.L:  # The least eigenvalue is known only to the rounding of the largest.
            self.mu = max(self.config.l2, self.mu - 1e-15 * self.L)
        self.eps_0, self.d_0 = self.column("suboptimality")[0], constants.initial_distance_sq
        # A batch that grows only lowers these two, so their first values serve the whole run.
        self.L_b = max(self.L, constants.expected_smoothness(self.phi.max()))
        self.noise = self.phi.max() * (constants.variance_at_optimum or 0.0)  # σ_b²
        self.deterministic = not self.phi.any() or self.n == 1
        self.rounding = 1e-9 if self.config.dtype == "float64" else 1e-4
        self.noises: dict[tuple[str, float, int], np.ndarray] = {}
        self.enough_seeds = self.deterministic or self.config.seeds >= 8

    def up_to_t(self, values: np.ndarray) -> np.ndarray:
        """Σ over k < t."""
        return np.add.reduceat(values[: self.t[-1]], np.append(0, self.t[:-1])).cumsum() if len(self.t) else self.t

    @cached_property
    def S1(self) -> np.ndarray:
        return self.up_to_t(self.eta)

    @cached_property
    def S2(self) -> np.ndarray:
        return self.up_to_t(self.eta**2)

    @cached_property
    def measured(self) -> np.ndarray:
        """The steps with exact metrics."""
        return np.flatnonzero(~np.isnan(self.column("loss")))

    def accumulated(self, terms: np.ndarray, weights: np.ndarray, rate: float) -> np.ndarray:
        """Σ_{k<t} weights_k·terms_k·exp(−2·rate·Σ_{k<j<t} η_j), with `terms` given at the measured steps."""
        first, last = self.measured[:-1], self.measured[-1]
        fading = 2 * rate * np.add.reduceat(self.eta[:last], first)
        since = fading * (1 - 1 / np.diff(self.measured))
        added = np.add.reduceat(weights[:last], first) * np.fmax(terms[:-1], terms[1:]) * exprel(-since)
        return iterate(0.0, np.exp(-fading), added)[np.searchsorted(self.measured, self.t)]

    def noise_along(self, name: str, rate: float = 0.0, power: int = 2) -> np.ndarray:
        """Var Σ η⟨v, g − ∇F⟩ ≤ Σ η²‖v‖²φV, where the metric `name` is ‖v‖². It counts rows that no seed drew."""
        if (key := (name, rate, power)) not in self.noises:
            terms = self.column(name)[self.measured] * self.column("variance")[self.measured]
            self.noises[key] = self.accumulated(terms, self.eta**power * self.phi, rate)
        return self.noises[key]

    @cached_property
    def lowest(self) -> float:
        """The least value that F is shown to take. A step of 1/L lowers a convex F by ‖∇F‖²/(2L)."""
        sources = (lambda name: self.column(name)[self.measured]), self.run.per_seed
        pairs = [(get("loss"), get("grad_norm_sq")) for get in sources]
        values = np.concatenate([(F - s / (2 * self.L) if self.convex else F).ravel() for F, s in pairs])
        sizes = np.concatenate([abs(F).ravel() for F, _ in pairs])
        return float(np.fmin.reduce(values + self.rounding * sizes, initial=np.inf))

    @property
    def below_f_star(self) -> bool:
        return bool(self.lowest < self.constants.f_star - 4 * self.run.smallest_gap)

    def largest(self, exact: np.ndarray, estimate: np.ndarray) -> float:
        """The peak over the updates of a seed mean: exact where measured, and else from the batches."""
        values = np.where(np.isnan(exact), estimate, exact)[: len(self.eta)]
        return float(np.fmax.reduce(values))

    @cached_property
    def G2(self) -> float:
        """G² = max_k E‖g_k‖²."""
        exact = self.column("grad_norm_sq") + self.column("batch_variance_theory")
        return self.largest(exact, self.column("batch_grad_norm_sq"))

    @cached_property
    def sigma2(self) -> float:
        """σ² = max_k φ·E V(θ_k). Where b = 1 leaves V unknown, E‖g‖² stands in, which is larger."""
        estimate = self.column("variance_estimate") * np.resize(self.phi, self.T + 1)
        estimate = np.where(np.isnan(estimate), self.column("batch_grad_norm_sq"), estimate)
        return self.largest(self.column("batch_variance_theory"), estimate)

    @cached_property
    def D2(self) -> float:
        """D² = max_k E‖θ_k − θ*‖², over the measured steps."""
        return float(np.fmax.reduce(self.column("distance_sq")))

    def follows(self, shape: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Whether η_τ = η_0·shape(τ). It is tried in pieces that fit the cache, and most shapes fail in the first."""
        pieces = (np.arange(first, min(first + 8192, len(self.eta))) for first in range(0, len(self.eta), 8192))
        return all((abs(self.eta[at] - self.c * shape(at)) <= 1e-9 * self.eta[at]).all() for at in pieces)

    @cached_property
    def power(self) -> float | None:
        """p, if η = c/(τ+1)^p."""
        if np.ptp(self.eta) == 0:
            return 0.0
        p = round(float(np.log2(self.eta[0] / self.eta[1])), 12) if 0 < self.eta[1] < self.eta[0] else None
        return p if p and self.follows(lambda step: (step + 1.0) ** -p) else None

    @cached_property
    def gamma(self) -> float | None:
        """γ, if η = β/(γ + τ)."""
        if not 0 < self.eta[-1] < self.eta[0]:
            return None
        gamma = float((len(self.eta) - 1) / (self.eta[0] / self.eta[-1] - 1))
        return gamma if self.follows(lambda step: gamma / (gamma + step)) else None

    @cached_property
    def in_stages(self) -> bool:
        """Whether the run changes only by halving its step, or by raising its batch."""
        halves = self.eta[1:] == self.eta[:-1] / 2
        return bool((halves | (np.diff(self.eta) == 0)).all() and (halves.any() or np.ptp(self.batch)))

    @property
    def c(self) -> float:
        """The first step."""
        return float(self.eta[0])

    @property
    def beta(self) -> float:
        return self.c * (self.gamma or np.nan)
