"""The three meters. Each picks and derives its metrics from `Readings`, whoever supplies those."""

import math
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DistributedSampler

from sgdstudy.callbacks.journal import Journal
from sgdstudy.errors import InputError, require_integer
from sgdstudy.readings import Readings, Series, beside


class Meter(Callback):
    """Logs its metrics at every optimiser step, and keeps them in `history[name][step]`.

    Given a `loader` over the training set, it adds exact values every `every` steps and at the end.
    A module with `supplies_readings = True` measures for itself and calls `metrics`; the meter then
    does nothing else.
    """

    names: ClassVar[tuple[str, ...]] = ()
    needs_variance: ClassVar[bool] = False
    needs_reduction: ClassVar[bool] = False

    # As in `Probe`, so that Lightning skips them.
    on_train_batch_start = on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = on_train_batch_end = None  # type: ignore[assignment]

    def __init__(self, loader: Iterable[Any] | None = None, every: int = 100) -> None:
        if loader is not None and (not isinstance(loader, Iterable) or isinstance(loader, Iterator)):
            raise InputError(f"loader={loader!r} cannot be read again and again. Give a DataLoader or a list.")
        sampler = getattr(loader, "sampler", None)
        partial = getattr(loader, "drop_last", False) or getattr(sampler, "replacement", False)
        if partial or isinstance(sampler, DistributedSampler):
            raise InputError(
                "The loader leaves samples out, so values from it would not be exact. "
                "Give one with drop_last=False, no replacement and no DistributedSampler."
            )
        self.loader, self.every = loader, require_integer("every", every)
        self.history: dict[str, dict[int, float]] = {}
        self.method = "none"

    def metrics(self, readings: Readings) -> dict[str, Series]:
        """This meter's metrics, as far as `readings` allows. Reads nothing back from the device."""
        return {name: readings.series[name] for name in self.names if name in readings.series}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        callbacks = [each for each in trainer.callbacks if not isinstance(each, Journal)]  # type: ignore[attr-defined]
        if stage == "fit" and not getattr(module, "supplies_readings", False):
            # First in line, to see the gradient before any other callback changes it.
            callbacks.insert(0, Journal([each for each in callbacks if isinstance(each, Meter)]))
        trainer.callbacks = callbacks  # type: ignore[attr-defined]


class GradientNorm(Meter):
    """‖g‖² of the batch gradient before clipping, and ‖∇F‖² on the full data."""

    names = ("batch_grad_norm_sq", "grad_norm_sq")


class GradientVariance(Meter):
    """The one-sample variance V = mean ‖∇f_i − ∇F‖², the batch's ‖g − ∇F‖², and its expectation φV.

    In a user's module it also logs `noise_scale`, and `method` says how V was estimated.
    """

    names = ("variance_estimate", "variance", "batch_variance")
    needs_variance = True

    def metrics(self, readings: Readings) -> dict[str, Series]:
        metrics = super().metrics(readings)
        if "variance" in metrics:
            steps, variance = metrics["variance"]
            rows = np.searchsorted(readings.steps, steps)
            updated = np.append(readings.steps, -1)[rows] == steps
            factor = np.where(updated, np.append(readings.factor, np.nan)[rows], np.nan)
            phi = beside(factor, variance)
            metrics["batch_variance_theory"] = Series(steps, phi[:, None] * variance)
        return metrics


class Suboptimality(Meter):
    """The loss, and its gap to the least value `f_star`. The default, 0, is a lower bound for most losses."""

    names = (
        "batch_loss",
        "loss",
        "suboptimality_estimate",
        "suboptimality",
        "distance_sq",
        "averaged_suboptimality",
        "heldout_loss",
        "heldout_accuracy",
    )
    needs_reduction = True

    def __init__(self, f_star: float = 0.0, loader: Iterable[Any] | None = None, every: int = 100) -> None:
        super().__init__(loader, every)
        if isinstance(f_star, bool) or not isinstance(f_star, Real) or not math.isfinite(f_star):
            raise InputError(f"f_star={f_star!r} is not allowed. Give a finite number.")
        self.f_star: float = float(f_star)

    def metrics(self, readings: Readings) -> dict[str, Series]:
        metrics = super().metrics(readings)
        # Supplied gaps go below zero only by rounding. A batch's loss can truly lie below F*.
        for name in {"suboptimality_estimate", "suboptimality", "averaged_suboptimality"} & metrics.keys():
            metrics[name] = Series(metrics[name].steps, metrics[name].values.clamp_(min=0))
        losses = {
            "suboptimality_estimate": readings.series.get("mean_batch_loss", metrics.get("batch_loss")),
            "suboptimality": metrics.get("loss"),
        }
        for name, loss in losses.items():
            if name not in metrics and loss is not None:
                metrics[name] = Series(loss.steps, loss.values.double() - self.f_star)
        return metrics
