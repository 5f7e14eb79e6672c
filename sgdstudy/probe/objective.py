"""Learn by experiment what kind of loss a module's `training_step` returns."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from sgdstudy.per_sample import NotExact, SampleNorms
from sgdstudy.per_sample.audit import audit_trials
from sgdstudy.probe.feed import Feed
from sgdstudy.probe.twin import Twin, trained, twin_of

COPIES = 4
REAUDIT_GROWTH = 8


class Objective:
    """Is the loss a mean or a sum over the batch, and do the samples have gradients of their own?"""

    def __init__(self, module: LightningModule) -> None:
        self.module, self.meter, self.feed = module, SampleNorms(module), Feed(module)
        self.batch_index = 0
        self._summed: bool | None = None
        self._faults: dict[Hashable, NotExact | None] = {}
        self._batches, self._reaudit_at = 0, REAUDIT_GROWTH

    def twin(self) -> Any:
        return twin_of(self.module, self.batch_index)

    def meter_for(self, twin: Twin) -> SampleNorms:
        """It shares what the audits learn of the samples' axes."""
        meter = SampleNorms(twin.module)
        meter.layout.axes, meter.layout.shared = self.meter.layout.axes, self.meter.layout.shared
        return meter

    def summed(self, batch: Any, count: int) -> bool:
        """Whether the loss is a sum over the batch. Copies of a batch leave a mean as it was."""
        if self._summed is None:
            rows = [index % count for index in range(min(max(count // COPIES, 4), 16))]
            once, copied = (self._pull(batch, rows * n) for n in (1, COPIES))
            if not 0 < once < float("inf"):
                raise NotExact("the gradient is zero or not finite")
            self._summed = copied > once
        return self._summed

    def _pull(self, batch: Any, rows: list[int]) -> float:
        """Σ_i ‖δ_i‖² at the last layer, which no penalty reaches: ∝ b for a sum, and ∝ 1/b for a mean."""
        with self.twin() as twin:
            meter = SampleNorms(twin.module.eval())
            for layer in twin.module.modules():
                if hasattr(layer, "flatten_parameters"):  # cuDNN differentiates an RNN only in training mode.
                    layer.training, layer.dropout = True, 0.0
            with meter.recording(len(rows)):
                whole = twin.gradient(twin.loss(self.feed.resized(twin, batch, rows)))
        last = [call for call in meter.calls if any(grad is not None for grad in call.grads)][-1:]
        uses = [call for call in meter.calls if last and call.layer is last[0].layer]
        deltas = [grad.abs().float().square().sum() for call in uses for grad in call.grads if grad is not None]
        return float(sum(deltas) if deltas else whole.square().sum() / len(rows))

    def require_exact(self, meter: SampleNorms, batch: Any, strays: list[Tensor]) -> None:
        """Raise `NotExact` unless `meter` is exact on the pass that it has just recorded.

        Each new shape of the autograd graph is audited. So are batches 8, 64, 512 and so on, because
        the first may hide a fault: it may hold no padding, or meet a layer that starts at zero.
        """
        if meter.mixing:
            raise meter.mixing
        self._batches += 1
        if self._batches == self._reaudit_at:
            self._reaudit_at *= REAUDIT_GROWTH
            self._faults = {shape: fault for shape, fault in self._faults.items() if fault}
        shape = (
            self.module.training,
            frozenset([call.name for call in meter.calls]),
            meter.names(strays) if strays else None,
        )
        if shape not in self._faults:
            self._faults[shape] = self._audit(batch)
        if fault := self._faults[shape]:
            raise NotExact(*fault.args)

    def _audit(self, batch: Any) -> NotExact | None:
        @contextmanager
        def trial() -> Iterator[tuple[SampleNorms, Callable[[Any], Tensor]]]:
            with self.twin() as twin:
                yield self.meter_for(twin), twin.loss

        parameters = trained(self.module.trainer)
        if not set(parameters) <= set(self.module.parameters()):
            return NotExact("the optimiser trains a tensor outside the module", "Make it a parameter of a layer.")
        if any(parameter.is_complex() for parameter in parameters):
            return NotExact("some weights are complex", "Hold their real and imaginary parts in real layers.")
        try:
            assert self.feed.samples is not None
            audit_trials(trial, batch, self.feed.samples)
        except NotExact as error:
            return NotExact(*error.args)  # Without its traceback, which holds the copy.
        return None
