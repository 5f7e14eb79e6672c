"""The one consumer of `Readings`: the meters derive their metrics, and these are tabulated and logged."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sgdstudy.metrics import METRICS, PART_PREFIX
from sgdstudy.readings import Readings
from sgdstudy.runs.record import Record


def always_recorded(name: str) -> bool:
    return not METRICS[name].meter if name in METRICS else name.startswith(PART_PREFIX)


class Recorder:
    def __init__(self, record: Record, refresh: Callable[[], None] | None = None) -> None:
        """`refresh` asks the producer for the readings that it still holds."""
        self.record, self.refresh = record, refresh
        self.meters: list[Any] = []
        self.logged: np.ndarray | None = None  # Which rows the loggers get, if not all.
        self.names: dict[str, str] = {}  # What the loggers call each metric that has come.
        self.latest: dict[str, torch.Tensor] = {}

    def take(self, readings: Readings) -> None:
        metrics = {name: each for name, each in readings.series.items() if always_recorded(name)}
        for meter in self.meters:
            metrics |= meter.metrics(readings)
        self.record.add(metrics, readings)
        self.names |= {name: name for name in metrics if name not in self.names and not name.startswith(PART_PREFIX)}

    def log(self, trainer: Any, start: int) -> None:
        """Show the rows from `start` on to the loggers, and the last values to callbacks that monitor one."""
        monitored = trainer.callback_metrics
        for name, shown in self.names.items():
            if shown in monitored and monitored[shown] is not self.latest.get(name):  # The module logs it too.
                shown = self.names[name] = f"sgdstudy/{name}"
            values = self.record.column(name)[start : self.record.rows]
            if len(values) and not np.isnan(last := values[-1 - np.isnan(values)[::-1].argmin()]):
                monitored[shown] = self.latest[name] = torch.tensor(last)
        self.write(trainer.loggers if trainer.is_global_zero else [], start)

    def write(self, loggers: list[Any], start: int) -> None:
        """`LightningModule.log` would keep only one step in `log_every_n_steps`."""
        steps = np.arange(start, self.record.rows)
        steps = steps if self.logged is None else steps[self.logged[start : self.record.rows]]
        for logger in loggers:
            columns = {name: values[steps] for name, values in self.record.columns.items()}
            if hasattr(logger, "log_table"):  # Ours, which takes whole blocks.
                logger.log_table(steps, columns)
                continue
            lists = {shown: columns[name].tolist() for name, shown in self.names.items() if name in columns}
            for i, step in enumerate(steps.tolist()):
                if known := {name: values[i] for name, values in lists.items() if not math.isnan(values[i])}:
                    logger.log_metrics(known, step)
            logger.save()
