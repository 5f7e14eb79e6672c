"""A run in the theory's symbols. See docs/theory.md for the notation."""

from functools import cache, cached_property

import numpy as np
from scipy.special import exprel

from sgdstudy.compiled import compiled
from sgdstudy.runs.run import Run
from sgdstudy.sampling import Sampler


@compiled
def iterate(start: float, keep: np.ndarray, add: np.ndarray) -> np.ndarray:
    """x_0 … x_T for x_{k+1} = keep_k·x_k + add_k."""
    x = np.full(len(keep) + 1, start)
    for k in range(len(keep)):
        x[k + 1] = keep[k] * x[k] + add[k]
    return x


class Evidence:
    """`t` holds the checkpoints after 0. Per-seed quantities are [checkpoints, seeds] at those."""

    def __init__(self, run: Run) -> None:
        self.run, self.config, constants = run, run.config, run.constants
        self.column = cache(lambda name: run.steps[name].to_numpy())
        self.seeds = cache(lambda name: run.per_seed(name)[1:])
        self.T = len(run.steps) - 1
        self.t = run.checkpoints[1:]
        self.eta, self.batch = self.column("lr")[: max(self.T, 1)], self.column("batch")[: max(self.T, 1)]
        self.n, self.convex = run.summary["data"]["n"], run.summary["problem"]["convex"]
        self.phi = Sampler(self.n, self.config["sampling"]).factor(self.batch)
        self.L = max([constants["L"], *run.summary.get("curvature", {}).values()])
        self.L_max, self.mu = constants["L_max"] or self.L, constants["mu"] or 0.0
        if 0 < self.mu < 1e-4 * self.L:  # The least eigenvalue is known only to the rounding of the largest.
            self.mu = max(self.config["problem"]["l2"], self.mu - 1e-15 * self.L)
        self.eps_0, self.d_0 = self.column("suboptimality")[0], constants["initial_distance_sq"]
        # A batch that grows only lowers these two, so their first values serve the whole run.
        self.L_b = self.L + self.phi.max() * (self.L_max - self.L)
        self.noise = self.phi.max() * (constants["variance_at_optimum"] or 0.0)  # σ_b²
        self.deterministic = not self.phi.any() or self.n == 1
        self.rounding = 1e-9 if self.config["dtype"] == "float64" else 1e-4
        self.noises: dict[tuple[str, float, int], np.ndarray] = {}
        self.enough_seeds = self.deterministic or self.config["seeds"] >= 8

    def up_to_t(self, values: np.ndarray) -> np.ndarray:
        """Σ over k < t."""
        return np.cumsum(values)[self.t - 1]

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
        pairs = [(get("loss"), get("grad_norm_sq")) for get in (self.column, self.run.per_seed)]
        values = np.concatenate([(F - s / (2 * self.L) if self.convex else F).ravel() for F, s in pairs])
        sizes = np.concatenate([abs(F).ravel() for F, _ in pairs])
        return float(np.fmin.reduce(values + self.rounding * sizes))

    @property
    def below_f_star(self) -> bool:
        return bool(self.lowest < self.run.constants["f_star"] - 4 * self.run.smallest_gap)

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

    @cached_property
    def power(self) -> float | None:
        """p, if η = c/(τ+1)^p."""
        schedule = self.config["schedule"]
        if np.ptp(self.eta) == 0:
            return 0.0
        known = {"sqrt": 0.5, "poly": schedule.get("power"), "inverse": 1.0 if self.gamma == 1 else None}
        return known.get(schedule["name"])

    @property
    def gamma(self) -> float | None:
        """γ, if η = β/(γ + τ)."""
        schedule = self.config["schedule"]
        if schedule["name"] == "poly" and schedule["power"] == 1:
            return 1.0
        return schedule["offset"] if schedule["name"] == "inverse" else None

    @property
    def c(self) -> float:
        """The first step."""
        return float(self.eta[0])

    @property
    def beta(self) -> float:
        return self.c * (self.gamma or np.nan)
