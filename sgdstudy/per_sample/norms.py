"""`SampleNorms`: each sample's squared gradient norm, from the backward passes of any code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from sgdstudy.errors import NotExact, first_line
from sgdstudy.gpu import forked_torch_streams
from sgdstudy.per_sample.anatomy import Anatomy
from sgdstudy.per_sample.batches import FIRST_AXIS, possible_sizes, take
from sgdstudy.per_sample.graph import Graph, name_of, plain_arithmetic
from sgdstudy.per_sample.shares import PassLengths, Shares
from sgdstudy.per_sample.survey import Survey, Surveyor, trace

AUDITED = 7  # A prime, so that a batch is unlikely to share its size with another axis.


def batch_norm_in(module: nn.Module) -> _BatchNorm | None:
    """The first that uses the statistics of the batch."""
    layers = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
    return next((layer for layer in layers if layer.training or layer.running_mean is None), None)


def survey(module: nn.Module, anatomy: Anatomy, sizes: Sequence[int], names: Mapping[int, str]) -> tuple[Survey, int]:
    """With the first of `sizes` that the graph bears out. It takes two backward passes, and reads from the device."""
    if layer := batch_norm_in(module):
        raise NotExact(f"{type(layer).__name__} mixes the samples")
    if any(name_of(node) == "CheckpointFunction" for node in anatomy.graph.users):
        raise NotExact("reentrant checkpointing hides some layers")
    if not anatomy.reductions:
        raise NotExact("the graph does not show where the loss depends on the samples")
    try:
        with plain_arithmetic():
            traces = trace(anatomy)
    except RuntimeError as error:
        raise NotExact(f"a second backward pass failed: {first_line(error)}") from None
    faults = []
    for size in sizes:
        try:
            return Surveyor(anatomy, traces, size, names).survey(), size
        except NotExact as error:
            faults.append(str(error))
    raise NotExact(faults[0])


class SampleNorms:
    """‖∇ℓ_i‖² for each sample i, from the backward pass of the sum or the mean of the ℓ_i.

        meter = SampleNorms(module)
        with meter.recording(len(x)):
            loss_fn(module(x), y).backward()
        meter.squared_norms()

    `NotExact` is raised for whatever the autograd graph shows to be inexact. It cannot show that a module mixes
    its inputs (`x - x.mean(0)`), so call `audit` once on a module that you did not write.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.survey: Survey | None = None
        self._passes: list[tuple[Shares | PassLengths, Tensor, bool]] = []

    def listen(self, graph: Graph, size: int, totals: bool = False) -> Shares:
        """To the coming backward pass. Only the first graph of each kind costs a survey."""
        try:
            uses = self.survey.uses(graph)[0] if self.survey else None
        except KeyError:
            uses = None
        if uses is None:
            anatomy = Anatomy(graph)
            names = {id(p): name for name, p in self.module.named_parameters() if p.requires_grad}
            found = survey(self.module, anatomy, [size], names)[0]
            if found.ambiguous:
                raise NotExact("two axes could hold the samples, which `audit` would tell apart")
            if reason := found.unreadable or anatomy.why_unequal(size):
                raise NotExact(reason)
            self.survey, uses = found, found.uses(graph)[0]
        return Shares(uses, size, totals)

    @contextmanager
    def recording(self, batch_size: int) -> Iterator[None]:
        """Each backward pass within it must be that of `batch_size` samples."""

        def before_backward(loss: Tensor) -> None:
            self._close_last()
            graph = Graph((loss.sum() if loss.ndim else loss).grad_fn, loss.device)
            trained = [p for p in self.module.parameters() if p.requires_grad]
            listener = self.listen(graph, batch_size) if batch_size > 1 else PassLengths(trained)
            with plain_arithmetic():
                weight = Anatomy(graph).sample_weight(batch_size) if batch_size > 1 else (torch.ones(()), False)
            self._passes.append((listener, *weight))

        self._passes = []
        try:
            with BeforeBackward(before_backward):
                yield
        finally:
            self._close_last()

    def _close_last(self) -> None:
        if self._passes:
            self._passes[-1][0].close()

    def squared_norms(self) -> Tensor:
        """One value for each sample of the last recording, in the order of its passes, over all trained parameters."""
        if not self._passes:
            raise NotExact("the last recording held no backward pass")
        found = []
        for listener, weight, averaged in self._passes:
            if isinstance(listener, PassLengths):
                found.append(torch.stack([length for _, length in listener.found]).square().sum()[None])
            else:
                found.append(listener.each() * mean_over(weight, averaged, listener.size, len(self._passes)) ** 2)
        return torch.cat(found)


def mean_over(weight: Tensor, averaged: bool, size: int, passes: int) -> Tensor:
    """The number of samples that the loss is a mean over: 1 for a sum. Any other factor is part of ℓ_i."""
    count = torch.full_like(weight, size if averaged else 1)
    for whole in (1, size, size * passes):
        count = count.masked_fill((weight * whole - 1).abs() < 1e-3, whole)
    return count


class BeforeBackward(TorchFunctionMode):
    def __init__(self, notify: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.notify = notify

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self.notify(args[0] if isinstance(args[0], Tensor) else args[0][0])
        return func(*args, **(kwargs or {}))


def audit(meter: SampleNorms, loss_of: Callable[[Any], Tensor], batch: Any) -> None:
    """Raise `NotExact` unless the meter is exact on `loss_of`, and teach it where the samples lie.

    `loss_of` takes a batch like `batch`, of any size, and returns a scalar. With the random numbers held fixed, half
    of the samples are replaced, which must not change the others' gradients.
    Reads from the device. Leaves `.grad`, the buffers and torch's random streams as they were.
    """
    parameters = [p for p in meter.module.parameters() if p.requires_grad]
    device, count = parameters[0].device, possible_sizes(batch).get(FIRST_AXIS)
    if not count:
        raise NotExact("the batch's tensors do not share a first axis to count its samples by")

    def norms_of(rows: list[int]) -> Tensor:
        buffers = [(buffer, buffer.clone()) for buffer in meter.module.buffers()]
        try:
            with forked_torch_streams(device):
                with torch.enable_grad():
                    loss = loss_of(take(batch, rows))
                shares = meter.listen(Graph(loss.grad_fn, loss.device), len(rows))
                torch.autograd.grad(loss, parameters, allow_unused=True)
            return shares.each()
        finally:
            for buffer, saved in buffers:
                buffer.data.copy_(saved)

    meter.survey = None
    rows = [index * count // AUDITED for index in range(AUDITED)]
    try:
        norms = norms_of(rows)
    except NotExact:  # Another axis may have that length too.
        rows = [index * count // 11 for index in range(11)]
        norms = norms_of(rows)
    tolerance = max(torch.finfo(p.dtype).eps for p in parameters) ** 0.5 * norms.norm()
    for kept in (0, 1):
        others = norms_of([row if index % 2 == kept else rows[kept] for index, row in enumerate(rows)])
        if (others - norms)[kept::2].norm() > tolerance:
            raise NotExact("a sample's gradient depends on the other samples in its batch")
