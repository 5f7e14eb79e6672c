"""The one probe that a trainer's meters share. It holds values on the device, and logs them in bulk."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sgdstudy.callbacks.full_data import exact_values
from sgdstudy.callbacks.probe import Probe
from sgdstudy.callbacks.update import Update, variance_estimates
from sgdstudy.per_sample import NotExact
from sgdstudy.readings import NOISE_WINDOW, Readings, Series, smoothed_noise_scale

if TYPE_CHECKING:
    from sgdstudy.callbacks.meters import Meter

FLUSH_EVERY = 100

Exact = dict[str, dict[int, Tensor]]  # By metric, then by step.


class Journal(Probe):
    def __init__(self, meters: Sequence["Meter"]) -> None:
        with_loader = [meter for meter in meters if meter.loader is not None]
        super().__init__(
            self._record,
            variance=any(meter.needs_variance for meter in meters),
            reduction=bool(with_loader) or any(meter.needs_reduction for meter in meters),
        )
        # A meter with no loader of its own reads the first that any meter has.
        self._source = {m: m if m.loader is not None else next(iter(with_loader), m) for m in meters}
        self._with_loader = with_loader
        self._updates: list[Update] = []
        self._exact: dict[Meter, Exact] = defaultdict(lambda: defaultdict(dict))
        self._recent = np.empty((3, 0))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        self._trainer = trainer

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._measure(trainer.global_step, None)
        self._flush()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, module, exception)
        self._flush()

    def _record(self, update: Update) -> None:
        if len(self._updates) == FLUSH_EVERY:
            self._flush()
        self._updates.append(update)
        self._measure(update.step, update)

    def _measure(self, step: int, update: Update | None) -> None:
        passes: dict[int, dict[str, Tensor]] = {}
        for meter in self._with_loader:
            if meter.loader is None or (update and step % meter.every):
                continue
            try:
                if id(meter.loader) not in passes:
                    passes[id(meter.loader)] = exact_values(self, self._trainer, meter.loader, update)
            except NotExact as error:
                self.warn(f"Full-data values are left out, because {error}.")
                continue
            for name, value in passes[id(meter.loader)].items():
                self._exact[meter][name][step] = value

    def _flush(self) -> None:
        if not self._updates:
            return
        updates, self._updates = self._updates, []
        batch = _readings(updates)
        noise = self._smoothed_noise_scale(batch, np.array([update.gain for update in updates]))
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for meter, source in self._source.items():
            exact = {
                name: Series(np.array(list(values)), _column(list(values.values())))
                for name, values in self._exact[source].items()
            }
            readings = Readings(batch.steps, batch.lr, batch.batch, batch.factor, batch.series | exact)
            points = {name: _points(series) for name, series in meter.metrics(readings).items()}
            if meter.needs_variance:
                meter.method = self.method
                points["two_batch_variance"] = _points(batch.series["two_batch_variance"])
                points["noise_scale"], points["smoothed_noise_scale"] = _exact_noise_scale(exact), noise
                meter.history.setdefault("noise_scale", {})
            for name, values in points.items():
                # The module may log a `loss` of its own, and two series must not share a name.
                tag = f"sgdstudy/{name}" if name in self._trainer.callback_metrics else name
                for step, value in values.items():
                    meter.history.setdefault(name, {})[step] = rows[step][tag] = value
        self._exact.clear()
        # `self.log` would keep only one step in `log_every_n_steps`.
        for logger in self._trainer.loggers if self._trainer.is_global_zero else []:
            for step in sorted(rows):
                logger.log_metrics(rows[step], step=step)
            logger.save()

    def _smoothed_noise_scale(self, readings: Readings, gain: np.ndarray) -> dict[int, float]:
        variance, norm_sq = (
            readings.series[name].values[:, 0].numpy() for name in ("variance_estimate", "batch_grad_norm_sq")
        )
        window = np.hstack([self._recent, [variance, norm_sq / gain**2, readings.factor]])
        self._recent = window[:, -NOISE_WINDOW:]
        scale = smoothed_noise_scale(*window)[-len(gain) :]
        return _points(Series(readings.steps, torch.from_numpy(scale)[:, None]))


def _readings(updates: list[Update]) -> Readings:
    def numbers(field: str) -> np.ndarray:
        return np.array([getattr(update, field) for update in updates])

    columns = {
        "batch_loss": _column([update.batch_loss for update in updates]),
        "batch_grad_norm_sq": _column([update.batch_grad_norm_sq for update in updates]),
        "variance_estimate": _column(variance_estimates(updates)),
    }
    two_batch_factor = np.where(numbers("two_batch"), numbers("factor"), np.nan)
    columns["two_batch_variance"] = columns["variance_estimate"] * torch.from_numpy(two_batch_factor)[:, None]
    columns["mean_batch_loss"] = columns["batch_loss"] / torch.from_numpy(numbers("loss_gain"))[:, None]
    steps = numbers("step")
    series = {name: Series(steps, values) for name, values in columns.items()}
    return Readings(steps, numbers("lr"), numbers("batch"), numbers("factor"), series)


def _exact_noise_scale(exact: dict[str, Series]) -> dict[int, float]:
    if "variance" not in exact:
        return {}
    norm_sq = _points(exact["grad_norm_sq"])
    return {step: value / norm_sq[step] for step, value in _points(exact["variance"]).items() if norm_sq.get(step)}


def _column(values: list[Tensor] | Tensor) -> Tensor:
    return (values if isinstance(values, Tensor) else torch.stack(values)).cpu().double()[:, None]


def _points(series: Series) -> dict[int, float]:
    """The values that were measured, by step."""
    values = series.values[:, 0].numpy()
    measured = ~np.isnan(values)
    return dict(zip(series.steps[measured].tolist(), values[measured].tolist(), strict=True))
