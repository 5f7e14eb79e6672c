"""Learn by experiment what kind of loss a module's `training_step` returns."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from sgdstudy.per_sample import NotExact, SampleNorms, audit
from sgdstudy.per_sample.batches import sample_count, take
from sgdstudy.probe.replay import Replay, gradient, trained

COPIES = 4
REAUDIT_GROWTH = 8


class Objective:
    """Is the loss a mean or a sum over the batch, and do the samples have gradients of their own?"""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.meter = SampleNorms(replay.module)
        self._trial = SampleNorms(replay.module)
        self._trial.layout.axes = self.meter.layout.axes
        self._summed: bool | None = None
        self._faults: dict[Hashable, str | None] = {}
        self._batches, self._reaudit_at = 0, REAUDIT_GROWTH

    def summed(self, batch: Any) -> bool:
        """Whether the loss is a sum over the batch. Copies of a batch leave a mean as it was."""
        if self._summed is None:
            count = sample_count(batch)
            rows = [index % count for index in range(min(max(count // COPIES, 4), 16))]
            try:
                once, copied = (self._pull(take(batch, rows * n)) for n in (1, COPIES))
            except Exception as error:
                raise NotExact(f"a trial of training_step on another batch failed: {error}") from error
            if not 0 < once < float("inf"):
                raise NotExact("the gradient is zero or not finite")
            self._summed = copied > once
        return self._summed

    def _pull(self, batch: Any) -> float:
        """Σ_i ‖δ_i‖² at the last layer, which no penalty reaches: ∝ b for a sum, and ∝ 1/b for a mean."""
        size = sample_count(batch)
        parameters = [p for p in self.replay.module.parameters() if p.requires_grad]
        with self.replay.untouched(evaluate=True), self._trial.recording(size):
            whole = gradient(self.replay.loss(batch), parameters)
        deltas = [grad for call in self._trial.calls for grad in call.grads if grad is not None]
        self._trial.clear()
        return float(deltas[-1].float().square().sum() if deltas else whole.square().sum() / size)

    def require_exact(self, batch: Any, strays: list[Tensor]) -> None:
        """Raise `NotExact` unless `meter` is exact on the pass that it has just recorded.

        Each new shape of the autograd graph is audited. So are batches 8, 64, 512 and so on, because
        the first may hide a fault: it may hold no padding, or meet a layer that starts at zero.
        """
        if self.meter.mixing:
            raise NotExact(self.meter.mixing)
        self._batches += 1
        if self._batches == self._reaudit_at:
            self._reaudit_at *= REAUDIT_GROWTH
            self._faults = {shape: fault for shape, fault in self._faults.items() if fault}
        layers = frozenset(call.name for call in self.meter.calls)
        shape = (self.replay.module.training, layers, frozenset(map(id, strays)))
        if shape not in self._faults:
            self._faults[shape] = self._audit(batch)
        if fault := self._faults[shape]:
            raise NotExact(fault)

    def _audit(self, batch: Any) -> str | None:
        def loss_of(rows: Any) -> Tensor:
            with self.replay.untouched():
                return self.replay.loss(rows)

        if not set(trained(self.replay.module.trainer)) <= set(self.replay.module.parameters()):
            return "the optimiser trains a tensor that is not a parameter of the module"
        try:
            with self.replay.untouched():
                audit(self._trial, loss_of, batch)
        except NotExact as error:
            return str(error)
        except Exception as error:  # The user's code, on a batch that it may not expect.
            return f"a trial of training_step on another batch failed: {error}"
        return None
