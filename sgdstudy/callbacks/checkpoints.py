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
        self.received: set[int] = set()

    @property
    def signal(self) -> int | None:
        """A preemption sends TERM and USR2, and only USR2 asks for a requeue, so it counts first."""
        return next((number for number in reversed(STOP_SIGNALS) if number in self.received), None)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Replace Lightning's handler, which exits with status 0. Its teardown restores the old ones."""
        self.last = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self.note)
        if trainer.received_sigterm:
            trainer._signal_connector.received_sigterm = False
            self.received.add(signal.SIGTERM)

    def note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.received:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.received.add(number)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        """The last block is left to the run's own save: its last row alone would round differently."""
        if "block" not in outputs or trainer.should_stop or trainer.is_last_batch:
            return
        # Under DDP every process stops here if any one was signalled.
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(bool(self.received), all=False)
        if trainer.should_stop and not self.received:
            self.received.add(signal.SIGTERM)
        # Saved before the handlers are given back, so that a second signal cannot lose it.
        if self.save and (trainer.should_stop or time.monotonic() - self.last >= self.seconds):
            self.save()
            self.last = time.monotonic()
