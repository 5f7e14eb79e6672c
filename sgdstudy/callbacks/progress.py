"""A progress bar that counts SGD steps, and estimates the time left from their planned cost."""

from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from rich import progress
from rich.console import Console

from sgdstudy.runs.record import Record


class Progress(Callback):
    def __init__(self, record: Record, cost: np.ndarray) -> None:
        self.record, self.work = record, np.concatenate([[0], np.cumsum(cost)])
        console = Console(stderr=True)
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=console,
            transient=True,
            disable=not console.is_interactive,
            refresh_per_second=4,
        )

    def state(self) -> dict[str, Any]:
        steps = self.record.plan.steps
        done = f"step {min(self.record.rows, steps):,} of {steps:,}"
        return {"description": done, "completed": self.work[self.record.rows]}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.task = self.bar.add_task(total=self.work[-1], **self.state())
        self.bar.start()

    def on_train_batch_end(self, *_: Any) -> None:
        self.bar.update(self.task, **self.state())

    def on_train_end(self, *_: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
