"""One run of a command, and the signals that stop it. Nothing heavy is imported until it starts."""

import multiprocessing
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from sgdstudy.cli.launch import select
from sgdstudy.errors import InputError, Interrupted

if TYPE_CHECKING:
    from sgdstudy.runs.run import Run


class Stop:
    """SIGINT and SIGTERM outside training, which has its own handlers and saves first."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.at_once = False

    def listen(self) -> dict[int, Any]:
        """Returns the handlers that it replaced."""
        return {number: signal.signal(number, self.note) for number in (signal.SIGINT, signal.SIGTERM)}

    def note(self, number: int, frame: Any) -> None:
        first, again = self.signal is None, number == self.signal == signal.SIGINT
        self.signal = self.signal or number
        for worker in multiprocessing.active_children():
            worker.terminate()  # SIGTERM, on which it saves its run.
        if again or (first and self.at_once):
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signal, before = None, self.listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A signal ends the block with KeyboardInterrupt, whatever a library has turned that into."""
        self.at_once = True
        try:
            self.check()
            yield
        except KeyboardInterrupt as error:
            self.signal = error.signal if isinstance(error, Interrupted) else self.signal or signal.SIGINT
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                self.signal = self.signal or signal.SIGINT
            self.check()
            raise
        finally:
            self.at_once = False

    def check(self) -> None:
        if self.signal:
            raise KeyboardInterrupt

    @property
    def status(self) -> int:
        """The exit status that a shell gives a process that the signal killed."""
        return 128 + (self.signal or signal.SIGINT)


stop = Stop()


def train_job(config: DictConfig, prefix: list[str], alone: bool) -> "Run":
    """`prefix` starts the command that repeats this run by itself."""
    settings, hydra = select(config, ""), HydraConfig.get()
    if settings["report"] == "auto":
        settings["report"] = alone
    if not isinstance(settings["report"], bool):
        raise InputError(f"report={settings['report']!r} is not known. Choose one of: auto, true, false.")
    typed: Any = OmegaConf.to_container(hydra.overrides.task)  # type: ignore[arg-type]
    overrides = [text for text in typed if not text.lstrip("+~").startswith(("cluster=", "cluster."))]

    from sgdstudy.cli.build import train_arguments
    from sgdstudy.training.train import train

    arguments = train_arguments(settings)
    stop.check()  # An import can swallow a KeyboardInterrupt.
    command = shlex.join([*prefix, *overrides])
    return train(**arguments, out=hydra.runtime.output_dir, progress=alone, command=command)
