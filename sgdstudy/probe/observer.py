"""Watch an ordinary LightningModule train, and describe each optimiser step."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from sgdstudy import gpu
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import survey
from sgdstudy.per_sample.gradients import Norms, flatten, widen
from sgdstudy.probe.objective import Objective
from sgdstudy.probe.replay import Replay, gradient, trained
from sgdstudy.probe.sums import SampleSums, norm_sq, total_norm_sq
from sgdstudy.probe.support import grad_is_untouched, require_supported
from sgdstudy.probe.update import MicroBatch, Update, all_sum, combine


class Observer(Callback):
    """`method` says how the last variance was estimated.

    With `variance` off none is, and with `reduction` off as well, `training_step` is never run again and
    the loss is taken for a mean.
    """

    variance = reduction = True
    on_before_zero_grad = None  # type: ignore[assignment]  # Lightning then skips it.

    def __init__(self) -> None:
        self.method = "none"
        self._warned: set[str] = set()
        self._open = False  # From the start of a batch to the end of its first backward pass.

    def on_update(self, update: Update) -> None:
        """Called once for each optimiser step, on every rank, while the weights are still θ_τ."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        require_supported(trainer, module)
        if module.device.type == "cuda":
            gpu.avoid_broken_triton()
        self.objective = Objective(Replay(module))
        self._untouched = grad_is_untouched(trainer, module, self)
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scale: float | Tensor = 1.0
        self._begin_step()

    def _begin_step(self) -> None:
        self._parts: list[MicroBatch] = []
        self._norms: Norms | None = None
        self._sums: SampleSums | None = None
        self._fault: str | None = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        self._open, self.objective.replay.batch_index = True, index
        try:
            self._batch, self._size = survey(batch)  # A `training_step` may pop from the original.
        except NotExact:
            self._batch, self._size = batch, 0
        if self.variance:
            self.objective.meter.start(self._size)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if not self._open:
            return
        if self.variance:
            self._strays = self.objective.meter.before_backward(loss)
        # Lightning has divided the loss among the micro-batches, and multiplied it by the loss scale.
        self._loss = widen(loss.detach().squeeze() if loss.ndim else loss.detach())
        if self._scaler is not None:
            self._scale = self._scaler.scale(torch.ones_like(self._loss))
        if self._scaler is not None or trainer.accumulate_grad_batches > 1:
            self._loss = self._loss * (trainer.accumulate_grad_batches / self._scale)

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._open:  # LBFGS goes on to evaluate other weights within the same step.
            return
        self._parameters = trained(trainer)
        gain = math.nan if self.reduction else 1.0
        try:
            if self.reduction:
                gain = self._size if self.objective.summed(self._batch) else 1.0
            if self.variance and not self._fault:
                self.objective.require_exact(self._batch, self._strays)
                self._add_samples(trainer, gain)
        except NotExact as error:
            self._fault = str(error)
        self._parts.append(MicroBatch(self._size, self._loss, gain))
        self._close()

    def _add_samples(self, trainer: Trainer, gain: float) -> None:
        meter, parameters, passes = self.objective.meter, self._parameters, trainer.accumulate_grad_batches
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters)
        if self._untouched and passes == 1 and not self._strays and not hooked:
            self._norms = meter.norms(parameters)  # `.grad` is their sum, which saves a product per layer.
        else:
            sums = SampleSums.of(meter, parameters, passes * self._size / gain / self._scale)
            self._sums = self._sums + sums if self._sums else sums

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        self._close()
        if not self._parts:
            return
        fused = self._scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        self._grad_scale = self._scale if fused else None  # A fused optimiser unscales as it steps.
        norm = total_norm_sq([grad for p in self._parameters if (grad := p.grad) is not None])
        norm = norm / self._scale**2 if fused else norm
        update = combine(trainer, self._parts, norm, inexact=self.variance and bool(self._fault))
        if update.two_batch:
            update.variance = self._from_two_batches(trainer) / (update.factor * update.gain**2)
        elif self.variance and update.batch > 1:
            self.method, update.variance = "per-sample gradients", self._from_samples(trainer, update)
        if self._scaler is not None:  # The scaler skips a step that overflows, so it has no measurements.
            finite = update.batch_grad_norm_sq.isfinite()
            update.variance = update.variance_estimate.where(finite, math.nan)
            update.batch_grad_norm_sq = update.batch_grad_norm_sq.where(finite, math.nan)
        self._begin_step()
        self.on_update(update)

    def gradient(self) -> Tensor:
        """The unscaled `.grad` of the step being described, as one vector."""
        g = flatten([torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters])
        return g if self._grad_scale is None else g / self._grad_scale

    def _from_samples(self, trainer: Trainer, update: Update) -> Tensor | Norms | None:
        """V̂ = Σ ‖g_i − ḡ‖² / (b − 1)."""
        b, sums = update.batch, self._sums
        if sums is None:
            return self._norms
        if trainer.world_size > 1:
            sums = SampleSums(b, all_sum(trainer, sums.norms), all_sum(trainer, sums.total))
        return sums.scatter() / (b - 1)

    def _from_two_batches(self, trainer: Trainer) -> Tensor:
        """‖g − g′‖² / 2, where g′ is built like g from fresh samples at the same weights."""
        replay, fault = self.objective.replay, self._fault or "another process has no per-sample gradients"
        generator = np.random.default_rng([trainer.global_step, trainer.global_rank])
        weight = self._scale / (trainer.accumulate_grad_batches * trainer.world_size)
        g = self.gradient()
        twin = torch.zeros_like(g)
        try:
            if any(math.isnan(part.gain) for part in self._parts):
                raise NotExact("it is not known whether the loss is a mean or a sum")
            with replay.untouched():
                for part in self._parts:
                    loss = replay.loss(replay.draw(part.size, generator), autocast=True)
                    twin += gradient(loss * weight, self._parameters) / self._scale
            self.method = f"two batches, because {fault}"
            self.warn(f"The gradient variance is estimated from {self.method}.")
        except NotExact as error:
            twin.fill_(math.nan)
            self.method = f"none, because {fault}, and {error}"
            self.warn(f"The gradient variance is not estimated, because {fault}, and {error}.")
        return norm_sq(g - all_sum(trainer, twin)) / 2

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _close(self) -> None:
        if self._open:
            self._open, self._batch = False, None
            self.objective.meter.clear()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._close()
