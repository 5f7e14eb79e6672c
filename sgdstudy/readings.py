"""What a block of SGD steps yields, whoever ran it: a stepper, or a user's own Lightning module."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROUNDING_ULPS = 16
NOISE_WINDOW = 100
NOISE_MARGIN = 4.0


class Series(NamedTuple):
    """One metric: `values[i, r]` belongs to `steps[i]` and replica r. NaN means not measured."""

    steps: np.ndarray
    values: Tensor


@dataclass
class Readings:
    """Consecutive rows. Row τ describes θ_τ, the iterate before update τ, and a run's last row has no update.

    `lr`, `batch` and `factor` (φ, with E‖g − ∇F‖² = φV) have one entry for each update.
    `series` is keyed by metric name. At the `snapshots`, each seed's own values are kept.
    """

    rows: range
    lr: np.ndarray
    batch: np.ndarray
    factor: np.ndarray
    series: dict[str, Series]
    snapshots: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    f_star: float = 0.0
    convex: bool = False
    has_batch_theory: bool = True  # Whether φV is the direction's variance. Under SVRG or an unknown sampler it is not.

    @cached_property
    def steps(self) -> np.ndarray:
        """The rows that have an update."""
        return self.rows.start + np.arange(len(self.lr))


def to_device_of(array: np.ndarray, tensor: Tensor) -> Tensor:
    """`array` on the tensor's device, without making the host wait."""
    return torch.as_tensor(array).to(tensor.device, non_blocking=True)


def spread(mean_norm_sq: Tensor, norm_sq_of_mean: Tensor) -> Tensor:
    """mean ‖g_i − g‖² = mean ‖g_i‖² − ‖g‖², and exactly 0 where only rounding is left."""
    difference = mean_norm_sq - norm_sq_of_mean
    rounding = ROUNDING_ULPS * torch.finfo(difference.dtype).eps * mean_norm_sq
    return difference.masked_fill_(difference < rounding, 0.0)


def step_taken(before: Tensor, after: Tensor, heading_sq: Tensor, lr: float) -> Tensor:
    """‖Δθ‖/‖v‖ for each replica, which should be `lr`. NaN where so small a move is lost in θ's rounding."""
    rounding = 1000 * torch.finfo(before.dtype).eps * before.double().norm(dim=1)
    heading = heading_sq.double().sqrt()
    return ((after - before).double().norm(dim=1) / heading).where(lr * heading > rounding, torch.nan)


def noise_scale(variance: Tensor, grad_norm_sq: Tensor) -> Tensor:
    """V/‖∇F‖², from exact values. One batch cannot estimate it: ‖∇F‖² is lost in the batch's own noise."""
    return variance / grad_norm_sq.where(grad_norm_sq > 0, torch.nan)


def smoothed_noise_scale(variance: np.ndarray, grad_norm_sq: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Mean V over mean ‖∇F‖², from consecutive steps' V̂, ‖g‖² and φ. It lags behind `noise_scale`.

    V̂ and ‖g‖² − φV̂ are unbiased but their ratio is not, so each is first averaged over the last
    NOISE_WINDOW steps. The result is NaN until the denominator is NOISE_MARGIN standard errors above 0.
    """

    def trailing_sum(values: np.ndarray) -> np.ndarray:
        return np.convolve(values, np.ones(NOISE_WINDOW))[: len(values)]

    signal = grad_norm_sq - factor * variance
    known = np.isfinite(signal)
    if not known.any():
        return np.full(len(signal), np.nan)
    signal, variance = np.where(known, signal, 0.0), np.where(known, variance, 0.0)
    with np.errstate(all="ignore"):
        count = trailing_sum(known.astype(float))
        mean = trailing_sum(signal) / count
        error = np.sqrt(np.maximum(trailing_sum(signal**2) / count - mean**2, 0) / (count - 1))
        clear = known & (count >= NOISE_WINDOW // 10) & (mean > NOISE_MARGIN * error)
        return np.where(clear, trailing_sum(variance) / count / mean, np.nan)
