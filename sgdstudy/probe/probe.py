"""The producer of `Readings` for an ordinary module. It holds values on the device, and hands them on in bulk."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sgdstudy.probe.observer import Observer
from sgdstudy.probe.update import Update, estimates
from sgdstudy.readings import Readings, Series


class Source:
    """Where a probe gets the values that one batch cannot give: a loader, or a problem."""

    def observe(self, observer: Observer, step: int, update: Update | None) -> dict[str, Tensor]:
        """Values at the present weights. They are the last ones where `update` is None."""
        raise NotImplementedError

    def after_update(self, step: int) -> dict[str, Tensor]:
        """Values that belong to `step`, and are known only once its update is made."""
        return {}

    def ends_block(self, rows: int) -> bool:
        """Whether to hand on the readings, now that there are `rows` of them."""
        raise NotImplementedError

    def ends_run(self, rows: int) -> bool:
        """Whether that was the last update, where this is known before the trainer stops."""
        return False

    def complete(self, readings: Readings, gain: np.ndarray) -> None:
        """Add what only the source knows, such as how the batches were drawn."""
        raise NotImplementedError


class Probe(Observer):
    def __init__(self, source: Any, deliver: Callable[[Readings], None], first_step: int = 0) -> None:
        """`first_step` is added to the trainer's own count."""
        super().__init__()
        self.source, self.deliver, self.first_step = source, deliver, first_step
        self._updates: list[Update] = []
        self._found: dict[str, dict[int, Tensor]] = defaultdict(dict)  # By metric, then by step.

    def join(self, trainer: Any) -> Self:
        """The probe must see the gradient before any callback changes it, wherever the user lists the meters."""
        trainer.callbacks = [self, *trainer.callbacks]
        return self

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        self.trainer, self.step = trainer, self.first_step + trainer.global_step
        self._moved = False

    def on_update(self, update: Update) -> None:
        self._updates.append(update)
        self._note(self.step, self.source.observe(self, self.step, update) | (update.by_part or {}))
        self.step += 1
        self._moved = True

    def on_train_batch_end(self, *_: Any) -> None:
        if self._moved:
            self._moved = False
            self._note(self.step - 1, self.source.after_update(self.step - 1))
            if self.source.ends_run(self.step):
                self.finish()
            elif self.source.ends_block(self.step):
                self.flush()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.source.ends_run(self.step):
            self.finish()

    def finish(self) -> None:
        last = self.source.observe(self, self.step, None)
        self._note(self.step, last)
        self.flush(with_last_row=bool(last))

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, module, exception)
        self.flush()

    def _note(self, step: int, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._found[name][step] = value

    def flush(self, with_last_row: bool = False) -> None:
        if not (self._updates or with_last_row):
            return
        updates, found = self._updates, self._found
        self._updates, self._found = [], defaultdict(dict)

        def numbers(field: str) -> np.ndarray:
            return np.array([getattr(update, field) for update in updates], dtype=float)

        steps = np.arange(self.step - len(updates), self.step)
        series = {name: Series(np.array(list(values)), column(list(values.values()))) for name, values in found.items()}
        if updates:
            loss = column([update.batch_loss for update in updates])
            second, variance = map(column, estimates(updates))
            series["batch_loss"] = Series(steps, loss)
            series["mean_batch_loss"] = Series(steps, loss / torch.from_numpy(numbers("loss_gain"))[:, None])
            series["batch_grad_norm_sq"] = Series(steps, second)
            series["variance_estimate"] = Series(steps, variance)
            if (two := numbers("two_batch") > 0).any():
                factor = torch.from_numpy(np.where(two, numbers("factor"), np.nan))
                series["two_batch_variance"] = Series(steps, variance * factor[:, None])
        rows = range(self.step - len(updates), self.step + with_last_row)
        readings = Readings(rows, numbers("lr"), numbers("batch"), numbers("factor"), series)
        self.source.complete(readings, numbers("gain"))
        self.deliver(readings)


def column(values: list[Tensor] | Tensor) -> Tensor:
    """One replica's values, on the host."""
    return (values if isinstance(values, Tensor) else torch.stack(values)).cpu().double().reshape(-1, 1)
