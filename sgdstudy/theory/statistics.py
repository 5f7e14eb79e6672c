"""How seeds are turned into verdicts and slopes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

ALPHA = 0.01  # The chance that any one-sided test of a correct run fails.
EQUALITY_ERRORS = 5  # Squared errors are skewed, so a test of equality allows this many standard errors.
RESAMPLES = 1000


class Slope(NamedTuple):
    value: float
    low: float
    high: float

    def text(self) -> str:
        interval = "" if np.isnan(self.low) else f" (95% interval {self.low:.2f} to {self.high:.2f})"
        return f"Slope {self.value:.2f}{interval}".replace("-0.00", "0.00").replace("-", "−")

    def near(self, expected: float, tolerance: float) -> bool:
        """Whether the interval, or the value where there is none, comes within `tolerance` of `expected`."""
        return bool(np.fmin(self.low, self.value) - tolerance <= expected <= np.fmax(self.high, self.value) + tolerance)

    def record(self) -> dict[str, object]:
        return {"slope": self.value, "slope_interval": [self.low, self.high]}


def standard_error(samples: np.ndarray) -> np.ndarray:
    """Of the mean over the last axis. NaN for a single sample."""
    count = samples.shape[-1]
    return samples.std(-1, ddof=1) / np.sqrt(count) if count > 1 else np.full(samples.shape[:-1], np.nan)


def one_sided_margin(seeds: int, tests: int) -> float:
    """t_{S−1, 1−α/J}: the standard errors by which a mean must pass its bound, in one of J tests."""
    return float(-stdtrit(max(seeds - 1, 1), ALPHA / max(tests, 1)))


def equality_margin(samples: int) -> float:
    """The t value that is as rare as EQUALITY_ERRORS normal standard errors."""
    return float(-stdtrit(max(samples - 1, 1), ndtr(-EQUALITY_ERRORS)))


def log_spaced(steps: np.ndarray, count: int) -> np.ndarray:
    """The positions of at most `count` of the increasing positive `steps`, evenly spread on a log scale."""
    if len(steps) <= count:
        return np.arange(len(steps))
    targets = np.linspace(np.log(steps[0]), np.log(steps[-1]), count)
    return np.unique(abs(np.log(steps)[:, None] - targets).argmin(0))


def log_slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The least-squares slope of ln y on ln x. y may have further axes after the first."""
    centred = np.log(x) - np.log(x).mean()
    return centred @ np.log(y) / (centred @ centred)


@lru_cache(maxsize=4)
def resampled(seeds: int) -> np.ndarray:
    """How often each seed appears in each resample."""
    return np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES).astype(float)


def fit_slope(x: np.ndarray, samples: np.ndarray) -> Slope:
    """The slope of the log of the seed mean, and its 95% interval from resampling whole seeds.

    `samples` is [points, seeds]. Points of one seed are correlated, so regression's own interval is too narrow.
    """
    seeds, value = samples.shape[1], float(log_slope(x, samples.mean(1)))
    if seeds < 2:
        return Slope(value, np.nan, np.nan)
    with np.errstate(all="ignore"):
        low, high = np.percentile(log_slope(x, (samples @ resampled(seeds).T)), [2.5, 97.5])
    return Slope(value, float(low), float(high))


def within_noise(values: np.ndarray, best: np.ndarray) -> bool:
    """Whether a 95% interval for the difference of two means holds 0. Equal numbers of seeds are taken to be paired."""
    if min(len(values), len(best)) < 2 or not (abs(values) < 1e100).all():
        return values is best
    paired = len(values) == len(best)
    error = standard_error(values - best) if paired else np.hypot(standard_error(values), standard_error(best))
    return bool(abs(values.mean() - best.mean()) <= stdtrit(min(len(values), len(best)) - 1, 0.975) * error)
