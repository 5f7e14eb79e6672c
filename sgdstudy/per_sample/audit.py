"""Test by experiment that a loss is a sum of per-sample terms, which the recorded rows keep apart."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdstudy.per_sample.batches import ITEMS, Samples, map_tensors, walk
from sgdstudy.per_sample.calls import NotExact
from sgdstudy.per_sample.generic import tensors_in
from sgdstudy.per_sample.gradients import Norms, flatten, total
from sgdstudy.per_sample.norms import OUTSIDE, SampleNorms, plain_arithmetic

# Primes, so that a batch is unlikely to share its size with another axis. The later ones are spares.
SIZES = (7, 11, 13)

# Gives a meter and the loss that it listens to, in the same state each time.
Trial = Callable[[], AbstractContextManager[tuple[SampleNorms, Callable[[Any], Tensor]]]]


class Pass(NamedTuple):
    """The gradient is Σ c_i + r, with c_i from the rows of sample i and r from any other path."""

    norms: Tensor
    total: Tensor
    rest: Tensor
    rounding: float


def audit(meter: SampleNorms, loss_of: Callable[[Any], Tensor], batch: Any) -> None:
    """Raise `NotExact` unless the meter is exact on `loss_of`, and teach it where the samples lie.

    `loss_of` takes a batch like `batch`, of any size, and returns a scalar. With the random numbers held
    fixed, half of the samples are replaced. That must change neither the other samples' gradients nor r,
    so a penalty passes, while a mean over the batch or over its tokens does not.

    Reads from the device. Leaves `.grad`, the buffers and torch's random streams as they were.
    """

    @contextmanager
    def trial() -> Iterator[tuple[SampleNorms, Callable[[Any], Tensor]]]:
        buffers = [(buffer, buffer.clone()) for buffer in meter.module.buffers()]
        device = next(meter.module.parameters()).device
        try:
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                yield meter, lambda rows: loss_of(map_tensors(torch.clone, rows))
        finally:
            for buffer, saved in buffers:
                buffer.data.copy_(saved)

    audit_trials(trial, batch, Samples.first_axis(batch))


def audit_trials(trial: Trial, batch: Any, samples: Samples) -> None:
    for size in SIZES:
        try:
            return _audit(trial, batch, samples, size)
        except NotExact:
            if size == SIZES[-1]:
                raise


def _audit(trial: Trial, batch: Any, samples: Samples, size: int) -> None:
    count = 0 if samples.tangled else samples.count(batch)
    base = samples.take(
        batch, [index * count // size if count > size else index % max(count, 1) for index in range(size)]
    )
    if count == 1:
        base = _varied(base, samples)
    first = _measure(trial, base, size, learning=True)
    # Rows are computed alike whatever their neighbours hold, so the norms agree almost to the bit. r is
    # a difference of two sums, and on a GPU one of them may be in TF32.
    tolerance = max(first.rounding**0.5, 4 * first.rounding)
    rest_tolerance = max(tolerance, 5e-3) if first.rest.is_cuda else tolerance
    for parity in (0, 1):
        kept = slice(parity, None, 2)
        swapped = [index if index % 2 == parity else parity for index in range(size)]
        second = _measure(trial, samples.take(base, swapped), size)
        if _differ(first.norms[kept], second.norms[kept], tolerance * first.norms.norm()):
            raise NotExact(
                "a sample's gradient depends on the other samples in its batch, as it does in a loss "
                "averaged over unequal numbers of tokens or weights, or one that compares samples",
                "Reduce each sample's loss on its own, and then take the mean over the samples.",
            )
        scale = first.norms.sum().sqrt() + second.total.norm() + first.rest.norm()
        if _differ(first.rest, second.rest, rest_tolerance * scale):
            raise NotExact("part of each sample's gradient comes from a weight used outside its own layer", OUTSIDE)


def _measure(trial: Trial, batch: Any, size: int, learning: bool = False) -> Pass:
    with trial() as (meter, loss_of):
        parameters = [p for p in meter.module.parameters() if p.requires_grad]
        meter.layout.learning = learning
        try:
            with torch.enable_grad(), meter.recording(size):
                meter.watch_shared(loss := loss_of(batch))
                grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
            with plain_arithmetic():
                terms = meter.terms()
                norms, shares = Norms.of(terms).each(), total(terms, parameters)
        finally:
            meter.layout.learning = False
            meter.clear()
    return Pass(norms, shares, flatten(grads) - shares, max(torch.finfo(p.dtype).eps for p in parameters))


def _differ(x: Tensor, y: Tensor, tolerance: Tensor) -> bool:
    return bool((x - y).norm() > tolerance)


def _varied(batch: Any, samples: Samples) -> Any:
    """Make copies of one sample differ, with values that stay valid as inputs and labels."""
    batch = map_tensors(torch.clone, batch)
    for path, part in walk(batch):
        axis = samples.axes.get(path)
        if axis is not None:
            for x in tensors_in(part[1::3]) if axis == ITEMS else [part.movedim(axis, 0)[1::3]]:
                x.copy_(x / 2 if x.is_floating_point() else x.flip(-1))
    return batch
