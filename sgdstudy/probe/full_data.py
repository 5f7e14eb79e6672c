"""F, ‖∇F‖² and V of the function that is being trained, from passes over a loader."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from sgdstudy.errors import InputError
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.layers import mixes_samples
from sgdstudy.probe.objective import Objective
from sgdstudy.probe.sandbox import Sandbox, held_random_streams
from sgdstudy.probe.sums import SampleSums, norm_sq, widest
from sgdstudy.probe.twin import Twin

LEAST_BATCHES = 256  # For a variance that is estimated from whole batches.
MOST_PASSES = 32


def require_whole(loader: Any) -> Iterable[Any]:
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise InputError(f"loader={loader!r} cannot be read again and again. Give a DataLoader or a list.")
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        whole = not getattr(loader, "drop_last", False)
    else:
        with Sandbox(loader.batch_sampler or loader.sampler).entered(torch.device("cpu")) as sampler:
            drawn = [int(row) for each in sampler for row in (each if isinstance(each, Iterable) else [each])]
        whole = sorted(drawn) == list(range(len(loader.dataset)))  # type: ignore[arg-type]
    if not whole:
        raise InputError(
            "The loader does not give each sample once, so values from it would not be exact. "
            "Give one with drop_last=False and no sampler. To train on some rows only, use a Subset."
        )
    return loader


@dataclass
class Totals:
    """Sums over the samples of one pass."""

    count: int = 0
    loss: Any = 0.0
    gradient: Any = 0.0
    samples: SampleSums | None = None
    fault: NotExact | None = None

    def add(self, size: int, loss: Tensor, gradient: Tensor, gain: float) -> None:
        self.count += size
        self.loss += widest(loss.detach()).reshape(()) * gain
        self.gradient += widest(gradient) * gain


@dataclass
class FullData:
    loss: Tensor
    gradient: Tensor
    grad_norm_sq: Tensor
    variance: Tensor | None
    method: str
    fault: NotExact | None = None


def private(loader: Any) -> Sandbox:
    """Without the workers that may be feeding the training."""
    if isinstance(loader, data.DataLoader):
        loader = copy.copy(loader)
        vars(loader).update(_iterator=None, persistent_workers=False)
    return Sandbox(loader)


def is_random(twin: Twin, batch: Any) -> bool:
    """Whether the loss draws from the global streams, as dropout does. A loss with its own state has no one F."""
    with held_random_streams(twin.module.device):
        first = twin.loss(batch).detach()
    again, third = twin.loss(batch).detach(), twin.loss(batch).detach()
    if not torch.allclose(first, again, rtol=1e-6, atol=0, equal_nan=True):
        raise NotExact("the loss of a batch changes from call to call, through state that the module keeps")
    return not torch.allclose(again, third, rtol=1e-6, atol=0, equal_nan=True)


def one_pass(objective: Objective, twin: Twin, loader: Iterable[Any], variance: bool) -> Totals:
    totals, meter = Totals(), objective.meter_for(twin)
    for index, raw in enumerate(loader):
        batch = twin.prepare(raw)
        size = objective.feed.count_in(loader, batch, index)
        gain = 1 if objective.summed(batch, size) else size
        with meter.recording(size):
            loss = twin.loss(batch)
            strays = meter.before_backward(loss)
            try:
                if not totals.fault:
                    objective.require_exact(meter, batch, strays)
                    meter.watch_shared(loss)
            except NotExact as error:
                totals.fault = error
            totals.add(size, loss, twin.gradient(loss), gain)
        if variance and not totals.fault:
            part = SampleSums.of(meter, twin.parameters, gain).widest()
            totals.samples = totals.samples + part if totals.samples else part
        meter.clear()
    return totals


def by_samples(objective: Objective, twin: Twin, loader: Iterable[Any], variance: bool) -> FullData:
    """A random loss takes two passes: the product of their gradients is unbiased for ‖∇F‖², and a square is not."""
    if (raw := next(iter(loader), None)) is None:
        raise NotExact("the loader is empty")
    random = is_random(twin, twin.prepare(raw))
    passes = [one_pass(objective, twin, loader, variance) for _ in range(1 + random)]
    first, last, n = passes[0], passes[-1], passes[0].count
    if objective.feed.scheme and n != len(objective.feed.rows):
        raise NotExact(f"the loader has {n:,} samples, and the training set {len(objective.feed.rows):,}")
    spread = None
    if first.samples and last.samples and not (first.fault or last.fault):
        # Each pass's own mean holds a share of the noise, which the difference of the two gives back.
        lost = norm_sq(first.samples.total - last.samples.total) / (2 * n**2)
        spread = (first.samples.scatter() + last.samples.scatter()) / (2 * n) + lost
    signal = first.gradient.dot(last.gradient) / n**2
    method = "two passes over the loader, with the training's randomness" if random else "exact, over the loader"
    loss, gradient = (first.loss + last.loss) / (2 * n), (first.gradient + last.gradient) / (2 * n)
    return FullData(loss, gradient, signal, spread, method, first.fault or last.fault)


def by_batches(objective: Objective, twin: Twin, loader: Any, size: int) -> FullData:
    """With BatchNorm, F is the mean loss of random batches of the training's `size`, and V is their variance over φ."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        raise NotExact("BatchNorm needs batches like the training's, which only an indexable DataLoader can give")
    n = len(loader.dataset)  # type: ignore[arg-type]
    if n < size or (objective.feed.scheme and n != len(objective.feed.rows)):
        raise NotExact(f"the loader's {n:,} samples are not the training set")
    options = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers, "drop_last": True}
    shuffled = data.DataLoader(loader.dataset, size, True, generator=torch.Generator().manual_seed(0), **options)  # type: ignore[arg-type]
    passes = min(MOST_PASSES, max(2, -(-LEAST_BATCHES // len(shuffled))))
    halves, squares = [Totals(), Totals()], 0.0
    for number in range(passes):
        for raw in shuffled:
            batch = twin.prepare(raw)
            gain = 1 if objective.summed(batch, size) else size
            gradient = twin.gradient(loss := twin.loss(batch))
            halves[number % 2].add(size, loss, gradient, gain)
            squares += widest(norm_sq(gradient)) * (gain / size) ** 2  # type: ignore[assignment]
    count, (one, other) = halves[0].count + halves[1].count, (half.gradient / half.count for half in halves)
    signal, gradient = one.dot(other), (halves[0].gradient + halves[1].gradient) / count
    factor = (n - size) / (size * max(n - 1, 1))
    spread = (squares * size / count - signal) / factor if n >= 2 * size else None
    method = f"estimated from {count // size:,} random batches of {size}, since BatchNorm mixes their samples"
    return FullData((halves[0].loss + halves[1].loss) / count, gradient, signal, spread, method)


def full_data(objective: Objective, loader: Iterable[Any], variance: bool, batch_size: int) -> FullData:
    module = objective.module
    with objective.twin() as twin, private(loader).entered(module.device) as copied:
        if any(map(mixes_samples, module.modules())):
            return by_batches(objective, twin, copied, batch_size)
        return by_samples(objective, twin, copied, variance)
