"""Follow a training loop through its backward passes and updates. Values stay on the device until a block ends."""

import operator
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Variable

from sgdstudy import gpu
from sgdstudy.errors import InputError
from sgdstudy.per_sample.gradients import flatten, length, lengths, norm_sq
from sgdstudy.probe import setups
from sgdstudy.probe.consecutive import Sketcher
from sgdstudy.probe.draws import Draws
from sgdstudy.probe.inspector import EXACT, Begin, Inspector, Pass, unmeasured
from sgdstudy.probe.methods import CONSECUTIVE, NONE
from sgdstudy.probe.steps import Estimator, Step
from sgdstudy.probe.sums import Parts, pass_sums
from sgdstudy.readings import Readings, Series

SPARSE = 10  # What costs more than the step's own pass is measured at one step in so many.
DENSE_CHECK = 100  # The draws are checked at each of so many first steps, and then sparsely.
RESURVEYS = {8**power for power in range(2, 11)}  # Steps, counted from the first one watched.
RECHECKS = {0, 1, 8}  # At these steps too, every pass's divisor is read.


class Watcher:
    """It calls none of the user's code. A subclass says where the readings go, and may add exact values.

    Call `watch_pass` before each backward pass, `end_step` while the weights are still θ_τ, and `finish` at the end.
    """

    counts_decay = True  # Whether coupled weight decay is part of the gradient.
    sign_every = SPARSE

    def __init__(self, model: nn.Module, optimizer: Any, scaler: Any, step: int, variance: bool = True) -> None:
        scaler = setups.scaler_of(optimizer) if scaler is None else scaler
        self.model, self.optimizer = setups.bare_model(model), setups.bare_optimizer(optimizer)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.group = setups.process_group(model)
        self.processes = self.group.size() if self.group else 1
        self.step = self._first_step = step
        self.variance, self.draws = variance, Draws()
        self.estimator, self._sketcher = Estimator(), Sketcher()
        self.trained = setups.trained_by(self.optimizer)
        if not self.trained:
            raise InputError("The optimiser trains no parameter. Set requires_grad on at least one.")
        self.inspector, self.parts = Inspector(self.model, self.trained), Parts.of_model(self.model, self.trained)
        self._steps: list[Step] = []
        self._noted: dict[str, dict[int, Any]] = defaultdict(dict)  # By metric, then by step.
        self._alone = True  # Whether the last step had one pass on one process.
        self._before: Tensor | None = None  # The last step's sketch.
        self._running: Pass | None = None
        self._left: list[tuple[int, int]] = []  # The state of `.grad` after the last pass.
        self._begin_step()
        if any(parameter.is_cuda for parameter in self.trained):
            gpu.avoid_broken_triton()

    def deliver(self, readings: Readings) -> None:
        raise NotImplementedError

    def needs_gradient(self) -> bool:
        """Whether `exact_values` is to get this step's gradient."""
        return False

    def exact_values(self, gradient: Tensor | None, last: bool) -> dict[str, Tensor]:
        """What one batch cannot give, at the present weights. `gradient` is this step's, if it is needed and known."""
        return {}

    def _begin_step(self) -> None:
        self._open = Step(np.nan, [])
        self._sketch: Tensor | None = None
        self._gradient: Tensor | None = None
        self._unread = False
        self.wrote_nothing = False  # Whether a watched pass left `.grad` as it was.

    def watch_pass(self, loss: Tensor, sizes: dict[str, int], last: bool = True) -> None:
        """`sizes` come from `inspector.sizes`. It saves work to know that a pass is not its step's `last`."""
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
            raise InputError(f"watch got {loss!r:.60}. Give the one-number loss whose backward() comes next.")
        self.drop_pass()
        if self.was_skipped():
            self.end_step()
        if not self._open.passes:
            self._follow_trained()
        age = self.step - self._first_step
        if self.variance:
            alone = self._alone and last and self.processes == 1 and not self._open.passes
            seed = self.step if self.step % self.sign_every == 0 else None
            checked = age in RECHECKS or age in RESURVEYS
            begin = self.inspector.listen(loss, sizes, checked=checked, alone=alone, sign_seed=seed)
        else:
            begin = unmeasured(loss, sizes)
        loss.grad_fn.register_prehook(partial(self._begin_pass, begin, loss.output_nr, last))

    def drop_pass(self) -> None:
        """Take the hooks off the last backward pass, which has ended or raised."""
        if self._running:
            self._running.close()
            self._running = None

    def _follow_trained(self) -> None:
        """Layers may be frozen or thawed between two steps."""
        trained = setups.trained_by(self.optimizer)
        if trained and (len(trained) != len(self.trained) or not all(map(operator.is_, trained, self.trained))):
            self.flush()
            self.trained, self.parts, self._before = trained, Parts.of_model(self.model, trained), None
            self.inspector.follow(trained)

    def _begin_pass(self, begin: Begin, slot: int, last: bool, grads: tuple[Tensor, ...]) -> None:
        self.drop_pass()
        before = self._state_of_grads()
        if self._open.passes and before != self._left and not any(p.grad.any() for p in self._reached()):
            self._begin_step()  # The loop has thrown their gradient away.
        self._version, weight = self._scale_version(), grads[slot].detach()
        self._running = begin(weight.sum() if weight.ndim else weight, not before or bool(self._open.passes))
        # DDP queues its own last act during the pass, and ours must follow that.
        queue = Variable._execution_engine.queue_callback
        end = partial(self._end_pass, self._running, last, before)
        queue(partial(queue, end) if self.group else end)

    def _reached(self) -> list[Any]:
        return [p for p in self.trained if p.grad is not None]

    def _state_of_grads(self) -> list[tuple[int, int]]:
        """It changes whenever a `.grad` is written."""
        return [(id(grad), grad._version) for p in self.trained if (grad := p.grad) is not None]

    def _scale_version(self) -> Any:
        """It changes with `scaler.update()`."""
        scale = self.scaler and self.scaler._scale
        return None if scale is None else scale._version

    def was_skipped(self) -> bool:
        """Whether the scaler has ended the open step without an update, as it does after an overflow."""
        return bool(self.scaler and self._open.passes) and self._scale_version() != self._version

    def _end_pass(self, found: Pass, last: bool, before: list[tuple[int, int]]) -> None:
        self.drop_pass()
        after = self._state_of_grads()
        if after == before:  # As after `autograd.grad`.
            self.wrote_nothing = True
            return
        self._open.passes.append(found)
        if found.method.name == NONE:
            self.inspector.expire()
        self._left, self._unread = after, not last
        if last:
            self._read_gradient()

    def _read_gradient(self) -> None:
        """Before the loop unscales or clips it."""
        step, reached = self._open, self._reached()
        grads: list[Any] = [p.grad.detach() if p.grad.requires_grad else p.grad for p in reached]
        if self.scaler and self.scaler._scale is not None:
            step.scale = self.scaler._scale.clone()
        step.gradient = list(zip(reached, lengths(grads), strict=True))
        if self.counts_decay and (decay := dict(setups.coupled_decay(self.optimizer))):
            scale = 1.0 if step.scale is None else step.scale
            step.decayed = [
                (p, length(p.detach() * (decay[p] * scale) + grad) if p in decay else undecayed)
                for (p, undecayed), grad in zip(step.gradient, grads, strict=True)
            ]
        wants_sketch, wants_gradient = self.variance and self._needs_sketch(), self.needs_gradient()
        if wants_sketch or wants_gradient:
            grads = [torch.zeros_like(p) if p.grad is None else p.grad.detach() for p in self.trained]
            self._sketch = self._sketcher(grads) if wants_sketch else None
            self._gradient = flatten([grad.to(grads[0].device) for grad in grads]).clone() if wants_gradient else None

    @property
    def doubts_draws(self) -> bool:
        return not self.draws.is_random or self.inspector.may_share_noise

    def _needs_sketch(self) -> bool:
        if self._open.method(self.processes).name == CONSECUTIVE or self.estimator.check.failed:
            return True
        age = self.step - self._first_step
        return self.doubts_draws and (age < DENSE_CHECK or age % (2 * SPARSE) < 2)

    def end_step(self, passes: int | None = None) -> None:
        """`passes` is the number that the loop divided each loss by, if it may have made fewer."""
        step = self._open
        if self._unread:
            self._read_gradient()
        step.lr = setups.step_size(self.optimizer)
        if step.passes:
            step.share = len(step.passes) / passes if passes else 1.0
            self._alone = len(step.passes) == 1
            if not self._alone and step.passes[0].method != EXACT:  # It was measured in case it had no others.
                step.passes[0].samples = step.passes[0].signed = step.passes[0].total = ()
            if self.group:
                step.sums = pass_sums(step.passes, self.parts).sum(0)
                torch.distributed.all_reduce(step.sums, group=self.group)
        sketch, gradient = (self._in_units(each, step) for each in (self._sketch, self._gradient))
        if sketch is not None and self._before is not None:
            step.pair = torch.stack([norm_sq(x) for x in (sketch, self._before, sketch - self._before)])
        self._before = sketch
        self._begin_step()
        for name, value in self.exact_values(gradient, last=False).items():
            self.note(name, value)
        self._steps.append(step)
        self.step += 1
        if self.step - self._first_step in RESURVEYS:
            self.inspector.expire()

    @staticmethod
    def _in_units(vector: Tensor | None, step: Step) -> Tensor | None:
        """Those of the loss."""
        if vector is None or (step.scale is None and step.share == 1):
            return vector
        return vector.div_(step.share if step.scale is None else step.share * step.scale)

    def note(self, name: str, value: Any, step: int | None = None) -> None:
        """A value at the present weights, or at those of an earlier `step` in this block."""
        self._noted[name][self.step if step is None else step] = value

    def finish(self) -> None:
        for name, value in self.exact_values(None, last=True).items():
            self.note(name, value)
        self.flush()

    def flush(self) -> None:
        """Hand on the steps so far, and anything that has been noted of the weights after them."""
        last_row = any(self.step in values for values in self._noted.values())
        steps, self._steps = self._steps, []
        rows = range(self.step - len(steps), self.step + last_row)
        if not rows:
            return
        found: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(steps), np.nan))
        if seen := [place for place, step in enumerate(steps) if step.passes]:
            with np.errstate(all="ignore"):
                block = self.estimator.block(
                    [steps[i] for i in seen], self.parts, self.draws, self.processes, self.variance
                )
            for name, values in block.items():
                found[name][seen] = values
        lr, batch, factor = np.array([step.lr for step in steps]), found["batch"], found["factor"]
        at = rows.start + np.arange(len(steps))
        series = {
            name: Series(at, torch.from_numpy(values)[:, None])
            for name, values in found.items()
            if name not in ("batch", "factor") and (name == "batch_loss" or not np.isnan(values).all())
        }
        for name, noted in self._noted.items():
            if due := sorted(step for step in noted if step in rows):
                values = [torch.as_tensor(noted.pop(step)).cpu().double().reshape(1) for step in due]
                series[name] = Series(np.array(due), torch.stack(values))
        known = bool(self.draws.rows) and not self.estimator.check.failed
        self.deliver(Readings(rows, lr, batch, factor, series, has_batch_theory=known))
