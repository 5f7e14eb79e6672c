"""Test by experiment that a loss is a sum of per-sample terms, which the recorded rows keep apart."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdstudy.per_sample.batches import map_tensors, sample_count, take
from sgdstudy.per_sample.calls import NotExact
from sgdstudy.per_sample.gradients import Norms, flatten, total
from sgdstudy.per_sample.norms import SampleNorms, plain_arithmetic

# Primes, so that a batch is unlikely to share its size with another axis. The later ones are spares.
SIZES = (7, 11, 13)


class Pass(NamedTuple):
    """The gradient is Σ c_i + r, with c_i from the rows of sample i and r from any other path."""

    norms: Tensor
    total: Tensor
    rest: Tensor


def audit(meter: SampleNorms, loss_of: Callable[[Any], Tensor], batch: Any) -> None:
    """Raise `NotExact` unless the meter is exact on `loss_of`, and teach it where the samples lie.

    `loss_of` takes a batch like `batch`, of any size, and returns a scalar. With the random numbers held
    fixed, half of the samples are replaced. That must change neither the other samples' gradients nor r,
    so a penalty passes, while a mean over the batch or over its tokens does not.

    Reads from the device. Leaves `.grad`, the buffers and torch's random streams as they were.
    """
    for size in SIZES:
        try:
            return _audit(meter, loss_of, batch, size)
        except NotExact:
            if size == SIZES[-1] or meter.mixing:
                raise
        finally:
            meter.layout.learning = False
            meter.clear()


def _audit(meter: SampleNorms, loss_of: Callable[[Any], Tensor], batch: Any, size: int) -> None:
    count = sample_count(batch)
    rows = [index * count // size if count > size else index % count for index in range(size)]
    base = take(batch, rows)
    if count == 1:
        base = map_tensors(_vary, base)
    meter.layout.learning = True
    first = _measure(meter, loss_of, base, size)
    meter.layout.learning = False
    # Rows are computed alike whatever their neighbours hold, so the norms agree almost to the bit. r is
    # a difference of two sums, and on a GPU one of them may be in TF32.
    eps = max(torch.finfo(p.dtype).eps for p in meter.module.parameters() if p.requires_grad)
    tolerance = max(eps**0.5, 4 * eps)
    rest_tolerance = max(tolerance, 5e-3) if first.rest.is_cuda else tolerance
    for parity in (0, 1):
        kept = slice(parity, None, 2)
        swapped = [index if index % 2 == parity else parity for index in range(size)]
        second = _measure(meter, loss_of, take(base, swapped), size)
        if _differ(first.norms[kept], second.norms[kept], tolerance * first.norms.norm()):
            raise NotExact(
                "a sample's gradient depends on the other samples in its batch, as it does in a loss "
                "averaged over unequal numbers of tokens or weights, or one that compares samples"
            )
        scale = first.norms.sum().sqrt() + second.total.norm() + first.rest.norm()
        if _differ(first.rest, second.rest, rest_tolerance * scale):
            raise NotExact("part of each sample's gradient comes from a weight used outside its own layer")


def _measure(meter: SampleNorms, loss_of: Callable[[Any], Tensor], batch: Any, size: int) -> Pass:
    parameters = [p for p in meter.module.parameters() if p.requires_grad]
    buffers = [(buffer, buffer.clone()) for buffer in meter.module.buffers()]
    try:
        with held_random_streams(parameters), torch.enable_grad(), meter.recording(size):
            loss = loss_of(map_tensors(torch.clone, batch))
            grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with plain_arithmetic():
            terms = meter.terms()
            norms, shares = Norms.of(terms).each(), total(terms, parameters)
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
    return Pass(norms, shares, flatten(grads) - shares)


def held_random_streams(parameters: Sequence[Tensor]) -> Any:
    """A context that puts back torch's generators, on the CPU and on the parameters' device."""
    device = parameters[0].device
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def _differ(x: Tensor, y: Tensor, tolerance: Tensor) -> bool:
    return bool((x - y).norm() > tolerance)


def _vary(x: Tensor) -> Tensor:
    """Make copies of one sample differ, with values that stay valid as inputs and labels."""
    if x.ndim:
        x = x.clone()
        x[1::3] = x[1::3] / 2 if x.is_floating_point() else x[1::3].flip(-1)
    return x
