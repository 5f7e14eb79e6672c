"""Signals that stop a run. In training they wait for its next save, and elsewhere they act at once."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# Most urgent first. submitit announces a time-out or preemption with USR2, and only that asks for a requeue.
IN_TRAINING = [getattr(signal, name) for name in ("SIGUSR2", "SIGTERM", "SIGINT") if hasattr(signal, name)]
ELSEWHERE = [signal.SIGTERM, signal.SIGINT]


class Stop:
    def __init__(self) -> None:
        self.received: set[int] = set()
        self.at_once = self.active = False
        self.pass_on: Callable[[], None] = lambda: None  # Tells any workers.

    @property
    def signal(self) -> int | None:
        return next((number for number in IN_TRAINING if number in self.received), None)

    @property
    def status(self) -> int:
        """The exit status that a shell gives a process that the signal killed."""
        return 128 + (self.signal or signal.SIGINT)

    def note(self, number: int, frame: Any = None) -> None:
        first, second_ctrl_c = not self.received, number == signal.SIGINT and number in self.received
        self.received.add(number)
        self.pass_on()
        if second_ctrl_c or (first and self.at_once):
            raise KeyboardInterrupt

    def check(self) -> None:
        if self.received:
            raise KeyboardInterrupt

    def listen(self, numbers: Sequence[int] = ELSEWHERE) -> dict[int, Any]:
        """Returns the handlers that it replaced."""
        self.active = True
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, self.note) for number in numbers}

    @contextmanager
    def listening(self, numbers: Sequence[int] = ELSEWHERE) -> Iterator[None]:
        """Note signals, and leave it to the block to act on them."""
        active, at_once = self.active, self.at_once
        if not active:
            self.received.clear()
        self.at_once, before = False, self.listen(numbers)
        try:
            yield
        finally:
            self.active, self.at_once = active, at_once
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A signal ends the block with KeyboardInterrupt, whatever a library has turned that into."""
        self.at_once = True
        try:
            self.check()
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                self.received.add(signal.SIGINT)
            self.check()
            raise
        finally:
            self.at_once = False


stop = Stop()
