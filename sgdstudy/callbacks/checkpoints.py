"""Save at a block's edge: every so many seconds, and when a signal asks the run to stop."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

# submitit announces a time-out or preemption with USR2.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class Checkpoints(Callback):
    def __init__(self, save: Callable[[], None] | None, seconds: float) -> None:
        self.save, self.seconds = save, seconds
        self.signal: int | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """These replace Lightning's handlers, which exit with status 0. Its teardown restores the old ones."""
        self.last = time.monotonic()
        if threading.current_thread() is threading.main_thread() and trainer.world_size == 1:
            for number in STOP_SIGNALS:
                signal.signal(number, self.note)

    def note(self, number: int, frame: Any) -> None:
        if number == self.signal == signal.SIGINT:  # A second Ctrl-C does not wait for the block's end.
            raise KeyboardInterrupt
        self.signal = self.signal or number

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if "block" not in outputs or trainer.should_stop:
            return
        if self.signal:
            trainer.should_stop = True
        elif self.save and time.monotonic() - self.last >= self.seconds:
            self.save()
            self.last = time.monotonic()
