"""The metrics that each of the three meters picks and derives from `Readings`, whoever produces those."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from sgdstudy import metrics as table
from sgdstudy.errors import require_integer, require_number
from sgdstudy.probe.loaders import require_whole
from sgdstudy.readings import Readings, Series, noise_scale, to_device_of
from sgdstudy.schedules import AUTO

EVERY = 100


class Gauge:
    """A meter without its Lightning hooks. Given a `loader` over the training set, it wants exact values too."""

    kind: ClassVar[str]  # Its name in the table of metrics.

    def __init__(self, loader: Iterable[Any] | None = None, every: int = EVERY) -> None:
        self.loader, self.every = loader if loader is None else require_whole(loader), require_integer("every", every)
        self.names = [metric.name for metric in table.TABLE if metric.meter == self.kind]

    def metrics(self, readings: Readings) -> dict[str, Series]:
        """This meter's metrics, as far as `readings` allows. Reads nothing back from the device."""
        return {name: readings.series[name] for name in self.names if name in readings.series}


class NormGauge(Gauge):
    """‖g‖² of the batch gradient before clipping, and ‖∇F‖² on the full data."""

    kind = table.NORM


class VarianceGauge(Gauge):
    """The one-sample variance V = mean ‖∇f_i − ∇F‖², the batch's ‖g − ∇F‖², its expectation φV, and V/‖∇F‖²."""

    kind = table.VARIANCE

    def metrics(self, readings: Readings) -> dict[str, Series]:
        metrics = super().metrics(readings)
        if "variance" not in metrics:
            return metrics
        steps, variance = metrics["variance"]
        if "noise_scale" not in metrics:
            signal = readings.series["grad_norm_sq"].values
            metrics["noise_scale"] = Series(steps, noise_scale(variance.mean(1), signal.mean(1))[:, None])
        if readings.has_batch_theory:
            factor = np.append(readings.factor, np.nan)[steps - readings.rows.start]  # Row T has no batch.
            metrics["batch_variance_theory"] = Series(steps, to_device_of(factor, variance)[:, None] * variance)
        return metrics


class GapGauge(Gauge):
    """The loss, and its gap to the least value `f_star`: the problem's own, or in a user's module 0."""

    kind = table.GAP

    def __init__(self, f_star: Any = AUTO, loader: Iterable[Any] | None = None, every: int = EVERY) -> None:
        super().__init__(loader, every)
        self.f_star = f_star if f_star == AUTO else require_number("f_star", f_star, signed=True)

    def metrics(self, readings: Readings) -> dict[str, Series]:
        metrics = super().metrics(readings)
        if readings.convex:  # A gap then goes below zero only by rounding.
            for name in {"suboptimality_estimate", "suboptimality", "averaged_suboptimality"} & metrics.keys():
                metrics[name] = Series(metrics[name].steps, metrics[name].values.clamp_(min=0))
        f_star = readings.f_star if self.f_star == AUTO else self.f_star
        losses = {
            "suboptimality_estimate": metrics.get("batch_loss"),
            "suboptimality": metrics.get("loss"),
        }
        for name, loss in losses.items():
            if name not in metrics and loss is not None:
                metrics[name] = Series(loss.steps, loss.values - f_star)
        return metrics
