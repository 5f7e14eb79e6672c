"""Put what the meters measure into the run's tables and the loggers, and stop a run that diverges."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer

from sgdstudy.callbacks.events import TensorBoard
from sgdstudy.callbacks.meters import Meter
from sgdstudy.runs.record import Record
from sgdstudy.runs.run import MAX_POINTS, METRICS
from sgdstudy.steppers.plan import CHECKPOINT, MEASURED, Plan


def thinning(plan: Plan) -> int:
    return math.ceil(plan.steps / MAX_POINTS)


def logged_rows(plan: Plan) -> np.ndarray:
    """Every k-th step, the last update, the checkpoints, and the measured steps if they are few."""
    logged = plan.keep >= (MEASURED if np.count_nonzero(plan.keep) <= MAX_POINTS else CHECKPOINT)
    logged[:: thinning(plan)] = logged[-2:] = True
    return logged


class Recorder(Callback):
    """Takes `outputs["block"]`, which is the rows' end and their `Readings`."""

    def __init__(
        self, record: Record, measure_scale: Any, growth: float, undefined: Collection[str], lr_taken: dict[str, float]
    ) -> None:
        self.record, self.growth, self.undefined, self.lr_taken = record, growth, undefined, lr_taken
        self.measure_scale, self.scale = measure_scale, measure_scale(record)
        self.logged = logged_rows(record.plan)
        self.diverged = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.meters = [callback for callback in trainer.callbacks if isinstance(callback, Meter)]  # type: ignore[attr-defined]
        self.write([logger for logger in trainer.loggers if isinstance(logger, TensorBoard)], 0)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if "block" not in outputs:
            return
        (stop, readings), start = outputs["block"], self.record.rows
        metrics = {name: readings.series[name] for name in ("batch_loss", "loss") if name in readings.series}
        for meter in self.meters:
            metrics |= meter.metrics(readings)
        self.record.add({k: v for k, v in metrics.items() if k not in self.undefined}, readings, stop)

        if taken := readings.series.get("lr_taken"):
            for step, values in zip(taken.steps.tolist(), taken.values.cpu().numpy(), strict=True):
                if np.isfinite(errors := abs(values - self.record.plan.lr[step])).any():
                    self.lr_taken[str(step)] = float(values[np.nanargmax(np.where(np.isinf(errors), np.nan, errors))])
        if not start:
            self.scale = self.measure_scale(self.record)

        losses = self.record.columns["batch_loss"][readings.steps]
        if len(wild := np.flatnonzero(~(abs(losses) <= self.growth * self.scale))):
            self.record.rows = start + int(wild[0]) + 1
            self.diverged = trainer.should_stop = True
        self.write(trainer.loggers, start)

    def write(self, loggers: list[Any], start: int) -> None:
        steps = start + np.flatnonzero(self.logged[start : self.record.rows])
        for logger in loggers:
            columns = {name: values[steps] for name, values in self.record.columns.items()}
            if isinstance(logger, TensorBoard):
                logger.log_table(steps, columns)
                continue
            for i, step in enumerate(steps.tolist()):
                row = {name: float(columns[name][i]) for name in METRICS if not np.isnan(columns[name][i])}
                logger.log_metrics(row, step)
