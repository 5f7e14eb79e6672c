"""Exact values at the current weights, from one pass over a loader."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from sgdstudy.callbacks.moments import Moments, norm_sq, widest
from sgdstudy.callbacks.probe import Probe
from sgdstudy.callbacks.replay import gradient, save, trained
from sgdstudy.callbacks.update import Update
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import map_tensors, sample_count


def exact_values(probe: Probe, trainer: Trainer, loader: Iterable[Any], update: Update | None) -> dict[str, Tensor]:
    """F, ‖∇F‖² and V in evaluation mode, and ‖g − ∇F‖² for the gradient g of `update`."""
    if loader is trainer.train_dataloader and getattr(loader, "persistent_workers", False):
        raise NotExact("reading the training loader would restart its persistent workers; give another loader")
    objective, parameters = probe.objective, trained(trainer)
    replay, meter = objective.replay, objective.meter
    count, fault, first = 0, None, None
    loss_sum: Any = 0.0
    gradient_sum: Any = 0.0
    moments: Moments | None = None
    with replay.untouched(evaluate=True), _held_generator(loader):
        for raw in loader:
            batch = replay.prepare(raw)
            size = sample_count(batch)
            gain = 1 if objective.summed(batch) else size
            first = first if count else batch
            with meter.recording(size):
                loss = replay.loss(map_tensors(torch.clone, batch))
                strays = meter.before_backward(loss)
                gradient_sum += widest(gradient(loss, parameters)) * gain
            loss_sum += widest(loss.detach()).reshape(()) * gain
            count += size
            try:
                if not fault:
                    objective.require_exact(batch, strays)
                    if probe.variance:
                        part = Moments.of(meter, parameters, gain).widest()
                        moments = moments + part if moments else part
            except NotExact as error:
                fault = str(error)
            meter.clear()
    if not count:
        raise NotExact("the loader is empty, or can be read only once")
    values = {"loss": loss_sum / count, "grad_norm_sq": norm_sq(gradient_sum / count)}
    if fault:
        probe.warn(
            f"There is no full-data variance, because {fault}. The full-data loss and gradient are means "
            "over the loader's batches, weighted by their sizes."
        )
    elif moments:
        values["variance"] = moments.scatter() / count
    if update and probe.variance and not fault and _same_in_training(probe, first):
        values["batch_variance"] = norm_sq(probe.gradient() / update.gain - gradient_sum / count)
    return values


def _held_generator(loader: Any) -> ExitStack:
    """A loader that also feeds the training must go on to shuffle as it would have."""
    undo = ExitStack()
    for owner in (loader, getattr(loader, "sampler", None)):
        save(getattr(owner, "generator", None), undo)
    return undo


def _same_in_training(probe: Probe, batch: Any) -> bool:
    """With dropout or BatchNorm, g is no estimate of the evaluation-mode ∇F."""
    replay, losses = probe.objective.replay, []
    for evaluate in (False, True):
        with replay.untouched(evaluate):
            losses.append(replay.loss(map_tensors(torch.clone, batch)))
    return torch.equal(*losses)
