"""Watch an ordinary LightningModule train, and describe each optimiser step."""

import math
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from sgdstudy import gpu
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import map_tensors
from sgdstudy.per_sample.gradients import Norms, flatten, widen
from sgdstudy.probe import parts
from sgdstudy.probe.feed import Feed
from sgdstudy.probe.objective import Objective
from sgdstudy.probe.sums import SampleSums, norm_sq, norms_of
from sgdstudy.probe.support import grad_is_untouched, require_supported
from sgdstudy.probe.twin import trained
from sgdstudy.probe.update import MicroBatch, Update, all_sum, combine, estimates

SPLIT_EVERY = 10  # With `by_part`, the variance is split at this many first steps, and then at one step in as many.


class Observer(Callback):
    """`method` says how the last variance was estimated.

    With `variance` off none is, and with `reduction` off as well, `training_step` is never run again and
    the loss is taken for a mean.
    """

    variance = reduction = True
    by_part = False
    on_before_zero_grad = None  # type: ignore[assignment]  # Lightning then skips it.

    def __init__(self) -> None:
        self.method = "none"
        self.warned: list[str] = []
        self.largest_batch = 0
        self._open = False  # From the start of a batch to the end of its first backward pass.
        self._backward = False  # Whether that pass has begun.

    def on_update(self, update: Update) -> None:
        """Called once for each optimiser step, on every rank, while the weights are still θ_τ."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        require_supported(trainer, module)
        if module.device.type == "cuda":
            gpu.avoid_broken_triton()
        self.objective = Objective(module)
        warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")  # Ours skip it.
        self._untouched = grad_is_untouched(trainer, module, self)
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        # With one backward pass a step, and nothing that comes between, one of Lightning's hooks does for two.
        direct = self._untouched and trainer.accumulate_grad_batches == 1
        self.on_after_backward = None if direct else self._after_backward  # type: ignore[assignment, method-assign]
        self._scale: float | Tensor = 1.0
        self._begin_step()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.objective.feed.loader is not trainer.train_dataloader:
            self.objective.feed = Feed(module)

    def _begin_step(self) -> None:
        self._micro_batches: list[MicroBatch] = []
        self._norms: Norms | None = None
        self._sums: SampleSums | None = None
        self._fault: NotExact | None = None
        self._by_part: dict[str, Tensor] = {}

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        objective = self.objective
        self._open, objective.batch_index = True, index
        self._batch = batch if type(batch) is tuple else map_tensors(same, batch)  # `training_step` may pop from it.
        try:
            self._size = objective.feed.count(batch, index) if self.reduction or self.by_part else 0
        except NotExact as error:
            self._size, self._fault = 0, error
        self.largest_batch = max(self.largest_batch, self._size)
        if self.variance:
            objective.meter.start(self._size)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if not self._open:
            return
        self._backward = True
        objective, self._gain = self.objective, math.nan if self.reduction else 1.0
        try:
            self._strays = objective.meter.before_backward(loss) if self.variance else []
            if self.reduction and self._size:
                self._gain = self._size if objective.summed(self._batch, self._size) else 1.0
            if self.variance and not self._fault:
                objective.require_exact(objective.meter, self._batch, self._strays)
                objective.meter.watch_shared(loss)
        except NotExact as error:
            self._fault = error
        # Lightning has divided the loss among the micro-batches, and multiplied it by the loss scale.
        self._loss = widen(loss.detach().squeeze() if loss.ndim else loss.detach())
        if self._scaler is not None:
            self._scale = self._scaler.scale(torch.ones_like(self._loss))
        if self._scaler is not None or trainer.accumulate_grad_batches > 1:
            self._loss = self._loss * (trainer.accumulate_grad_batches / self._scale)

    def _after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._backward:  # LBFGS goes on to evaluate other weights within the same step.
            return
        self._parameters = trained(trainer)
        try:
            if self.variance and not self._fault:
                self._add_samples(trainer)
        except NotExact as error:
            self._fault = error
        self._micro_batches.append(MicroBatch(self._size, self._loss, self._gain))
        self._close()

    def _add_samples(self, trainer: Trainer) -> None:
        meter, parameters, passes = self.objective.meter, self._parameters, trainer.accumulate_grad_batches
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters)
        gain = passes * self._size / self._gain / self._scale
        if self._untouched and passes == 1 and not self._strays and not hooked:
            self._norms = meter.norms(parameters)  # `.grad` is their sum, which saves a product per layer.
        else:
            sums = SampleSums.of(meter, parameters, gain)
            self._sums = self._sums + sums if self._sums else sums
        if self.by_part and not self._by_part and (groups := self._groups(trainer)):
            self._by_part = parts.from_samples(meter, groups, gain)

    def _groups(self, trainer: Trainer) -> dict[str, list[Tensor]]:
        due = self.by_part and (trainer.global_step < SPLIT_EVERY or trainer.global_step % SPLIT_EVERY == 0)
        return parts.top_level(self.objective.module, self._parameters) if due else {}

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        self._after_backward(trainer, module)
        self._close()
        if not self._micro_batches:
            return
        fused = self._scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        self._grad_scale = self._scale if fused else None  # A fused optimiser unscales as it steps.
        norms = norms_of([grad for p in self._parameters if (grad := p.grad) is not None])
        norms = [norm / self._scale for norm in norms] if fused else norms
        update = combine(trainer, self._micro_batches, norms, inexact=self.variance and bool(self._fault))
        update.factor = self.objective.feed.factor(update.factor)
        if update.two_batch:
            update.variance = self._from_two_batches(trainer, update)
        elif self.variance and update.batch > 1:
            self.method, update.variance = "per-sample gradients", self._from_samples(trainer, update)
            update.correction = self.objective.feed.correction
        if self._scaler is not None:  # The scaler skips a step that overflows, so it has no measurements.
            (norm_sq_of_g,), (variance,) = estimates([update])
            finite = norm_sq_of_g.isfinite()
            update.variance, update.correction = variance.where(finite, math.nan), 1.0
            update.gradient_norms = [norm_sq_of_g.sqrt().where(finite, math.nan)]
        update.by_part = self._by_part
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

    def _from_two_batches(self, trainer: Trainer, update: Update) -> Tensor:
        """V̂ = ‖g − g′‖² / (2φ), where g′ is built like g from fresh samples at the same weights."""
        feed, fault = self.objective.feed, self._fault or NotExact("another process has no per-sample gradients")
        weight = self._scale / (trainer.accumulate_grad_batches * trainer.world_size)
        g = self.gradient()
        other = torch.zeros_like(g)
        try:
            if any(math.isnan(each.gain) for each in self._micro_batches):
                raise NotExact("it is not known whether the loss is a mean or a sum")
            drawn = feed.draw([each.size for each in self._micro_batches])
            with self.objective.twin() as twin:
                for rows in drawn:
                    other += twin.gradient(twin.loss(feed.batch(twin, rows), autocast=True) * weight) / self._scale
            self.method = f"two batches, because {fault}"
            if not any(str(fault) in message for message in self.warned):
                source = f"two batches of {update.batch} samples, because {fault}"
                self.warn(f"The gradient variance is estimated from {source}. {fault.remedy}".rstrip())
        except NotExact as error:
            other.fill_(math.nan)
            self.method = f"none, because {fault}, and {error}"
            self.warn(f"The gradient variance is not estimated, because {fault}, and {error}. {fault.remedy}".rstrip())
        difference = (g - all_sum(trainer, other)) / (math.sqrt(2 * update.factor) * update.gain or math.nan)
        self._by_part = parts.from_difference(difference, self._groups(trainer), self._parameters)
        return norm_sq(difference)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.append(message)
            warnings.warn(message, stacklevel=2)

    def _close(self) -> None:
        if self._open:
            self._open, self._backward, self._batch = False, False, None
            self.objective.meter.clear()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._close()


def same(x: Tensor) -> Tensor:
    return x
