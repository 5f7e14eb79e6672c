"""Exact values at the current weights, from one pass over a loader."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from sgdstudy.errors import InputError
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import map_tensors, sample_count
from sgdstudy.probe.observer import Observer
from sgdstudy.probe.probe import Source
from sgdstudy.probe.replay import gradient, save, trained
from sgdstudy.probe.sums import SampleSums, norm_sq, widest
from sgdstudy.probe.update import Update
from sgdstudy.readings import NOISE_WINDOW, Readings, Series, noise_scale, smoothed_noise_scale

FLUSH_EVERY = 100


def require_whole(loader: Any) -> Iterable[Any]:
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise InputError(f"loader={loader!r} cannot be read again and again. Give a DataLoader or a list.")
    sampler = getattr(loader, "sampler", None)
    partial = getattr(loader, "drop_last", False) or getattr(sampler, "replacement", False)
    if partial or isinstance(sampler, DistributedSampler):
        raise InputError(
            "The loader leaves samples out, so values from it would not be exact. "
            "Give one with drop_last=False, no replacement and no DistributedSampler."
        )
    return loader


class LoaderSource(Source):
    """Each meter reads its own loader, or else the first that any meter has."""

    def __init__(self, meters: list[Any]) -> None:
        first = next((meter for meter in meters if meter.loader is not None), None)
        self.readers = {meter: first if meter.loader is None else meter for meter in meters} if first else {}
        self.recent = np.empty((3, 0))

    def observe(self, observer: Observer, step: int, update: Update | None) -> dict[str, Tensor]:
        passes: dict[int, dict[str, Tensor]] = {}
        found: dict[str, Tensor] = {}
        for meter, owner in self.readers.items():
            if update and step % owner.every:
                continue
            try:
                if id(owner.loader) not in passes:
                    passes[id(owner.loader)] = exact_values(observer, owner.loader, update)
            except NotExact as error:
                observer.warn(f"Full-data values are left out, because {error}.")
                continue
            found |= {name: value for name, value in passes[id(owner.loader)].items() if name in meter.names}
        return found

    def ends_block(self, rows: int) -> bool:
        return rows % FLUSH_EVERY == 0

    def complete(self, readings: Readings, gain: np.ndarray) -> None:
        if len(gain):
            variance, second = (
                readings.series[name].values[:, 0] for name in ("variance_estimate", "batch_grad_norm_sq")
            )
            window = np.hstack([self.recent, [variance.numpy(), second.numpy() / gain**2, readings.factor]])
            self.recent = window[:, -NOISE_WINDOW:]
            smoothed = torch.from_numpy(smoothed_noise_scale(*window)[-len(gain) :, None])
            readings.series["smoothed_noise_scale"] = Series(readings.steps, smoothed)


def exact_values(probe: Observer, loader: Iterable[Any], update: Update | None) -> dict[str, Tensor]:
    """F, ‖∇F‖² and V in evaluation mode, and ‖g − ∇F‖² for the gradient g of `update`."""
    trainer = probe.objective.replay.module.trainer
    if loader is trainer.train_dataloader and getattr(loader, "persistent_workers", False):
        raise NotExact("reading the training loader would restart its persistent workers; give another loader")
    objective, parameters = probe.objective, trained(trainer)
    replay, meter = objective.replay, objective.meter
    count, fault, first = 0, None, None
    loss_sum: Any = 0.0
    gradient_sum: Any = 0.0
    sums: SampleSums | None = None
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
                        part = SampleSums.of(meter, parameters, gain).widest()
                        sums = sums + part if sums else part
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
    elif sums:
        values["variance"] = sums.scatter() / count
        values["noise_scale"] = noise_scale(values["variance"], values["grad_norm_sq"])
    if update and probe.variance and not fault and _same_in_training(probe, first):
        values["batch_variance"] = norm_sq(probe.gradient() / update.gain - gradient_sum / count)
    return values


def _held_generator(loader: Any) -> ExitStack:
    """A loader that also feeds the training must go on to shuffle as it would have."""
    undo = ExitStack()
    for owner in (loader, getattr(loader, "sampler", None)):
        save(getattr(owner, "generator", None), undo)
    return undo


def _same_in_training(probe: Observer, batch: Any) -> bool:
    """With dropout or BatchNorm, g is no estimate of the evaluation-mode ∇F."""
    replay, losses = probe.objective.replay, []
    for evaluate in (False, True):
        with replay.untouched(evaluate):
            losses.append(replay.loss(map_tensors(torch.clone, batch)))
    return torch.equal(*losses)
