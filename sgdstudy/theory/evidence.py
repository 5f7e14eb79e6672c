"""A run in the theory's symbols. See docs/theory.md for the notation."""

from functools import cache, cached_property

import numpy as np

from sgdstudy.runs.run import Run
from sgdstudy.sampling import Sampler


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
        self.eps_0, self.d_0 = self.column("suboptimality")[0], constants["initial_distance_sq"]
        # A batch that grows only lowers these two, so their first values serve the whole run.
        self.L_b = self.L + self.phi.max() * (self.L_max - self.L)
        self.noise = self.phi.max() * (constants["variance_at_optimum"] or 0.0)  # σ_b²
        self.deterministic = not self.phi.any() or self.n == 1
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
