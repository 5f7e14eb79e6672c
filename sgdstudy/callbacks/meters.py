"""The three meters. Each picks and derives its metrics from `Readings`, whoever produces those."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from sgdstudy import metrics as table
from sgdstudy.errors import require_integer, require_number
from sgdstudy.probe.full_data import require_whole
from sgdstudy.readings import Readings, Series, noise_scale, to_device_of
from sgdstudy.runs.own_fit import recorder_for
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder
from sgdstudy.runs.run import Run
from sgdstudy.schedules import AUTO

EVERY = 100


class Meter(Callback):
    """Logs its metrics at every optimiser step, and keeps them in `history[name][step]`.

    Given a `loader` over the training set, it adds exact values every `every` steps and at the end.
    """

    kind: ClassVar[str]  # Its name in the table of metrics.

    # Lightning skips a hook that is None, and would spend microseconds on each empty one at every step.
    on_train_batch_start = on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = on_train_batch_end = None  # type: ignore[assignment]

    def __init__(self, loader: Iterable[Any] | None = None, every: int = EVERY) -> None:
        self.loader, self.every = loader if loader is None else require_whole(loader), require_integer("every", every)
        self.names = [metric.name for metric in table.TABLE if metric.meter == self.kind]
        self.method = "none"
        self.recorder: Recorder | None = None
        self._history: dict[str, dict[int, float]] = {}
        self._rows = 0  # Of the record, that are in the history.

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.follow(recorder_for(trainer, module, self))

    def follow(self, recorder: Recorder) -> None:
        self.recorder, self._history, self._rows = recorder, {}, 0

    @property
    def history(self) -> dict[str, dict[int, float]]:
        """Each metric's values by step, in the latest fit. With many seeds they are means."""
        if self.recorder:
            self.recorder.refresh()
            record = self.recorder.record
            for name in self.recorder.names.keys() & set(self.names):
                values = record.column(name)[self._rows : record.rows]
                if len(known := np.flatnonzero(~np.isnan(values))):
                    pairs = zip((self._rows + known).tolist(), values[known].tolist(), strict=True)
                    self._history.setdefault(name, {}).update(pairs)
            self._rows = max(record.rows - 1, 0)  # The last row gains its update if the fit goes on.
        return self._history

    def metrics(self, readings: Readings) -> dict[str, Series]:
        """This meter's metrics, as far as `readings` allows. Reads nothing back from the device."""
        return {name: readings.series[name] for name in self.names if name in readings.series}


class GradientNorm(Meter):
    """‖g‖² of the batch gradient before clipping, and ‖∇F‖² on the full data."""

    kind = table.NORM


class GradientVariance(Meter):
    """The one-sample variance V = mean ‖∇f_i − ∇F‖², the batch's ‖g − ∇F‖², its expectation φV, and V/‖∇F‖².

    In a user's module, `method` says how V was estimated.
    """

    kind = table.VARIANCE

    def metrics(self, readings: Readings) -> dict[str, Series]:
        metrics = super().metrics(readings)
        if "variance" not in metrics:
            return metrics
        steps, variance = metrics["variance"]
        if "noise_scale" not in metrics:
            signal = readings.series["grad_norm_sq"].values
            metrics["noise_scale"] = Series(steps, noise_scale(variance.mean(1), signal.mean(1))[:, None])
        if readings.has_batch_theory:
            factor = np.append(readings.factor, np.nan)[steps - readings.rows.start]  # Row T has no batch.
            metrics["batch_variance_theory"] = Series(steps, to_device_of(factor, variance)[:, None] * variance)
        return metrics


class Suboptimality(Meter):
    """The loss, and its gap to the least value `f_star`: the problem's own, or in a user's module 0."""

    kind = table.GAP

    def __init__(self, f_star: Any = AUTO, loader: Iterable[Any] | None = None, every: int = EVERY) -> None:
        super().__init__(loader, every)
        self.f_star = f_star if f_star == AUTO else require_number("f_star", f_star, signed=True)

    def metrics(self, readings: Readings) -> dict[str, Series]:
        metrics = super().metrics(readings)
        if readings.convex:  # A gap then goes below zero only by rounding.
            for name in {"suboptimality_estimate", "suboptimality", "averaged_suboptimality"} & metrics.keys():
                metrics[name] = Series(metrics[name].steps, metrics[name].values.clamp_(min=0))
        f_star = readings.f_star if self.f_star == AUTO else self.f_star
        losses = {
            "suboptimality_estimate": readings.series.get("mean_batch_loss", metrics.get("batch_loss")),
            "suboptimality": metrics.get("loss"),
        }
        for name, loss in losses.items():
            if name not in metrics and loss is not None:
                metrics[name] = Series(loss.steps, loss.values - f_star)
        return metrics


def replay_history(run: Run, callbacks: Iterable[Callback]) -> None:
    """Give each meter the history of a run that is already finished."""
    recorder = Recorder(Record(run.info.config.seeds, len(run.steps)))
    recorder.record.restore(run, len(run.steps), {})
    recorder.names = {name: name for name in recorder.record.columns}
    for meter in callbacks:
        if isinstance(meter, Meter):
            meter.follow(recorder)
