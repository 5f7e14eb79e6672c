"""The probe watches an ordinary LightningModule train, and describes each optimiser step."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from sgdstudy.callbacks.moments import Moments, norm_sq
from sgdstudy.callbacks.objective import Objective
from sgdstudy.callbacks.replay import Replay, gradient
from sgdstudy.errors import InputError
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import map_tensors, sample_count
from sgdstudy.per_sample.gradients import add, flatten, widen


@dataclass
class Update:
    """Optimiser step τ, over all its micro-batches and processes. The tensors are 0-d, on the device.

    The loss and the gradient g are the optimiser's own. For a summed loss they are `loss_gain` and
    `gain` times a mean over samples; `gain` is also below 1 where an epoch cuts an accumulation short.
    """

    step: int
    lr: float
    batch: int
    batch_loss: Tensor
    batch_grad_norm_sq: Tensor
    variance_estimate: Tensor  # Unbiased for V under sampling with replacement; NaN where there is none.
    two_batch: bool  # Whether that estimate comes from two batches, not from per-sample gradients.
    factor: float  # φ, with E‖g/gain − ∇F‖² = φV.
    gain: float
    loss_gain: float


@dataclass
class MicroBatch:
    batch: Any
    size: int = 0
    loss: Tensor | None = None  # As `training_step` returned it.
    gain: float = 1.0  # The loss over the mean per-sample loss.


class Probe(Callback):
    """Calls `on_update` once for each optimiser step, on every rank, while the weights are still θ_τ.

    `method` says how the last variance was estimated. With `variance` off none is, and with `reduction`
    off as well, `training_step` is never run again and the loss is taken for a mean.
    """

    def __init__(self, on_update: Callable[[Update], None], variance: bool = True, reduction: bool = True):
        self.on_update, self.variance, self.reduction = on_update, variance, reduction or variance
        self.method = "none"
        self._warned: set[str] = set()
        self._current: MicroBatch | None = None
        self.objective: Objective

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        _require_supported(trainer, module)
        self.objective = Objective(Replay(module))
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scale: float | Tensor = 1.0
        self._strays: list[Tensor] = []
        self._begin_step()

    def _begin_step(self) -> None:
        self._parts: list[MicroBatch] = []
        self._moments: Moments | None = None
        self._fault: str | None = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        # The containers are copied because a `training_step` may pop from them.
        self._current = MicroBatch(map_tensors(lambda x: x, batch))
        self.objective.replay.batch_index = index
        try:
            self._current.size = sample_count(batch)
        except NotExact:
            return
        if self.variance:
            self.objective.meter.start(self._current.size)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if self._current is None:
            return
        meter = self.objective.meter
        meter.stop()
        if self.variance:
            self._strays = meter.strays(loss)
            meter.forget_gradients()
        # Lightning has divided the loss among the micro-batches, and multiplied it by the loss scale.
        loss = widen(loss.detach()).reshape(())
        if self._scaler is not None:
            self._scale = self._scaler.scale(torch.ones_like(loss))
        self._current.loss = loss * (trainer.accumulate_grad_batches / self._scale)

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        # LBFGS goes on to evaluate other weights within the same step. Only the first pass counts.
        part, self._current = self._current, None
        if part is None:
            return
        self._parts.append(part)
        try:
            if self.reduction:
                part.gain = math.nan
                part.gain = part.size if self.objective.summed(part.batch) else 1.0
            if self.variance and not self._fault:
                self.objective.require_exact(part.batch, self._strays)
                gain = trainer.accumulate_grad_batches * part.size / part.gain / self._scale
                moments = Moments.of(self.objective.meter, trained(trainer), gain)
                self._moments = self._moments + moments if self._moments else moments
        except NotExact as error:
            self._fault = str(error)
        self.objective.meter.clear()

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._stop()
        if not self._parts:
            return
        parts, share = self._parts, 1 / (trainer.accumulate_grad_batches * trainer.world_size)
        # g = Σ_k w_k ḡ_k over the micro-batches' mean gradients ḡ_k, so φ = Σ_k (w_k² / b_k) / (Σ_k w_k)².
        sums = [
            len(parts),
            sum(part.size for part in parts),
            sum(part.gain for part in parts),
            sum(part.gain**2 / (part.size or math.nan) for part in parts),
            self._fault is not None,
        ]
        loss = add([part.loss for part in parts])
        if trainer.world_size > 1:
            sums = _all_sum(trainer, torch.tensor(sums, dtype=torch.float64, device=loss.device)).tolist()
            loss = _all_sum(trainer, loss)
        count, size, weight, weight_sq, inexact = sums
        g = self.gradient(trainer)
        update = Update(
            step=trainer.global_step,
            lr=_step_size(optimizer),
            batch=int(size),
            batch_loss=loss / count if count > 1 else loss,
            batch_grad_norm_sq=norm_sq(g),
            variance_estimate=g,
            two_batch=self.variance and bool(inexact),
            factor=weight_sq / weight**2,
            gain=weight * share,
            loss_gain=weight / count,
        )
        if update.two_batch:
            update.variance_estimate = self._from_two_batches(trainer, g, share) / (
                update.factor * update.gain**2
            )
        elif self._moments and size > 1:
            self.method = "per-sample gradients"
            moments = self._moments
            if trainer.world_size > 1:
                moments = Moments(
                    int(size), _all_sum(trainer, moments.norms), _all_sum(trainer, moments.total)
                )
            update.variance_estimate = moments.scatter() / (size - 1)
        else:
            update.variance_estimate = g.new_full((), math.nan)
        self._begin_step()
        self.on_update(update)

    def gradient(self, trainer: Trainer) -> Tensor:
        """`.grad` as one vector, unscaled even for a fused optimiser, which unscales as it steps."""
        g = flatten([torch.zeros_like(p) if p.grad is None else p.grad for p in trained(trainer)])
        fused = self._scaler is not None and getattr(
            trainer.optimizers[0], "_step_supports_amp_scaling", False
        )
        return g / self._scale if fused else g

    def _from_two_batches(self, trainer: Trainer, g: Tensor, share: float) -> Tensor:
        """‖g − g′‖² / 2, where g′ is built like g from fresh samples at the same weights."""
        replay, fault = self.objective.replay, self._fault or "another process has no per-sample gradients"
        generator = np.random.default_rng([trainer.global_step, trainer.global_rank])
        twin = torch.zeros_like(g)
        try:
            if any(math.isnan(part.gain) for part in self._parts):
                raise NotExact("it is not known whether the loss is a mean or a sum")
            with replay.untouched():
                for part in self._parts:
                    loss = replay.loss(replay.draw(part.size, generator), autocast=True)
                    twin += gradient(loss * (share * self._scale), trained(trainer)) / self._scale
            self.method = f"two batches, because {fault}"
            self.warn(f"The gradient variance is estimated from {self.method}.")
        except NotExact as error:
            twin.fill_(math.nan)
            self.method = f"none, because {fault}, and {error}"
            self.warn(f"The gradient variance is not estimated, because {fault}, and {error}.")
        return norm_sq(g - _all_sum(trainer, twin)) / 2

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _stop(self) -> None:
        if self._current is not None:
            self._current = None
            self.objective.meter.clear()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._stop()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._stop()


def trained(trainer: Trainer) -> list[Tensor]:
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"] if p.requires_grad]


def _all_sum(trainer: Trainer, value: Tensor) -> Tensor:
    return trainer.strategy.reduce(value, reduce_op="sum")


def _step_size(optimizer: Optimizer) -> float:
    """That of the first parameter group, unless reading it would wait for the device."""
    lr = optimizer.param_groups[0].get("lr")
    return math.nan if lr is None or (isinstance(lr, Tensor) and not lr.is_cpu) else float(lr)


def _require_supported(trainer: Trainer, module: LightningModule) -> None:
    strategy = trainer.strategy
    if not module.automatic_optimization or not trainer.optimizers:
        reason = "with manual optimisation, a step cannot be matched with its loss and its batch"
    elif is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        reason = "a training_step that takes dataloader_iter hides its batches"
    elif not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(
        strategy, DeepSpeedStrategy
    ):
        reason = f"{type(strategy).__name__} may split the gradient, and only one device or DDP is covered"
    else:
        return
    raise InputError(f"The gradient meters cannot measure this run: {reason}. Remove them from `callbacks`.")
