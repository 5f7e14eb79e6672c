"""One optimiser step, put together from its micro-batches and processes."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from sgdstudy.per_sample.gradients import Norms, add
from sgdstudy.readings import spread


@dataclass
class Update:
    """Optimiser step τ. The tensors are 0-d, on the device.

    The loss and the gradient g are the optimiser's own. For a summed loss they are `loss_gain` and
    `gain` times a mean over samples; `gain` is also below 1 where an epoch cuts an accumulation short.
    """

    lr: float
    batch: int
    batch_loss: Tensor
    gradient_norms: list[Tensor]  # Their squares add up to ‖g‖².
    factor: float  # φ, with E‖g/gain − ∇F‖² = φV.
    gain: float
    loss_gain: float
    two_batch: bool  # Whether the variance comes from two batches, not from per-sample gradients.
    variance: Tensor | Norms | None = None  # V̂, or the norms of the samples' shares of g.
    correction: float = 1.0  # Makes a batch's sample variance unbiased where rows are not repeated.
    by_part: dict[str, Tensor] | None = None  # V̂ in each submodule, at some steps.


def estimates(updates: list[Update]) -> tuple[Tensor, Tensor]:
    """‖g‖² and V̂, which is NaN where there is none. Like steps are finished together, at the cost of one."""

    def kind(update: Update) -> Any:
        norms = update.variance
        by_samples = (len(norms.parts), norms.biases, update.batch, update.gain) if isinstance(norms, Norms) else None
        return len(update.gradient_norms), update.correction, by_samples

    second, variance = [], []
    for (_, correction, by_samples), group in groupby(updates, kind):
        run: list[Any] = list(group)
        lengths = torch.stack([norm for update in run for norm in update.gradient_norms])
        second.append(lengths.view(len(run), -1).square().sum(1))
        if by_samples:
            # g = Σ c_i with c_i = gain·g_i / b, so Σ ‖g_i − ḡ‖² = (b Σ ‖c_i‖² − ‖g‖²) b / gain².
            _, biases, b, gain = by_samples
            parts = torch.cat([part for each in run for part in each.variance.parts]).view(len(run), -1, b)
            shares = Norms(list(parts.unbind(1)), biases).each().sum(1)
            variance.append(spread(shares * b, second[-1]) * (correction * b / (b - 1) / gain**2))
        else:
            missing = lengths.new_full((), math.nan)
            variance.append(
                correction * torch.stack([missing if each.variance is None else each.variance for each in run])
            )
    return torch.cat(second), torch.cat(variance)


class MicroBatch(NamedTuple):
    size: int  # 0 where it is not known.
    loss: Tensor  # As `training_step` returned it.
    gain: float  # That loss over the mean per-sample loss; NaN where it is not known.


def combine(trainer: Trainer, parts: list[MicroBatch], norms: list[Tensor], inexact: bool) -> Update:
    """g = Σ_k w_k ḡ_k over the micro-batches' mean gradients ḡ_k, so φ = Σ_k (w_k² / b_k) / (Σ_k w_k)²."""
    processes = trainer.world_size
    rows = [(1, part.size, part.gain, part.gain**2 / (part.size or math.nan), inexact) for part in parts]
    sums: Any = rows[0] if len(rows) == 1 else list(map(sum, zip(*rows, strict=True)))
    loss = add([part.loss for part in parts])
    if processes > 1:
        sums = all_sum(trainer, torch.tensor(sums, dtype=torch.float64, device=loss.device)).tolist()
        loss = all_sum(trainer, loss.clone())
    count, size, weight, weight_sq, any_inexact = sums
    return Update(
        lr=_step_size(trainer.optimizers[0]),
        batch=int(size),
        batch_loss=loss / count if count > 1 else loss,
        gradient_norms=norms,
        factor=weight_sq / weight**2,
        gain=weight / (trainer.accumulate_grad_batches * processes),
        loss_gain=1.0 if math.isnan(weight) else weight / count,
        two_batch=bool(any_inexact),
    )


def all_sum(trainer: Trainer, value: Tensor) -> Tensor:
    """The sum over processes, which may overwrite `value`."""
    return trainer.strategy.reduce(value, reduce_op="sum")


def _step_size(optimizer: Optimizer) -> float:
    """That of the first parameter group, unless reading it would wait for the device."""
    lr = optimizer.param_groups[0].get("lr")
    return math.nan if lr is None or (isinstance(lr, Tensor) and not lr.is_cpu) else float(lr)
