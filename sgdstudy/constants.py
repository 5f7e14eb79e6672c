"""What is known of an objective before any step is taken."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Constants:
    """None means unknown. For a network L is an estimate at θ_0, and F* a lower bound."""

    L: float  # The smoothness of F.
    f_star: float
    initial_loss: float  # F(θ_0)
    L_max: float | None = None  # The largest smoothness of one f_i.
    mu: float | None = None  # The strong convexity of F.
    f_star_error: float | None = None
    variance_at_optimum: float | None = None  # V(θ*)
    initial_distance_sq: float | None = None  # ‖θ_0 − θ*‖²
    notes: tuple[str, ...] = ()

    def expected_smoothness(self, factor: Any) -> Any:
        """L_b = (1 − φ)L + φL_max."""
        return self.L if self.L_max is None else (1 - factor) * self.L + factor * self.L_max

    def smallest_gap(self, dtype: str, convex: bool, quadratic: bool) -> float:
        """Gaps below this are rounding, and stay out of fits and verdicts. It follows the scale of F.

        A squared residual r² is off by about ulp(y)·r, and never gets far below ulp(y)².
        """
        ulp, least = float(np.finfo(dtype).eps), abs(self.f_star)
        start = max(abs(self.initial_loss or 0.0), least)
        size = start if convex and not quadratic else math.sqrt(start * least)
        return max(self.f_star_error or 0.0, 32 * ulp * size, (2048 * ulp) ** 2 * start)
