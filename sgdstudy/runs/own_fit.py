"""Wire the meters into a user's own fit: one probe measures for all of them, and one recorder takes its readings."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from sgdstudy.errors import InputError
from sgdstudy.metrics import GAP, METRICS, VARIANCE
from sgdstudy.probe.loader_source import LoaderSource
from sgdstudy.probe.probe import Probe
from sgdstudy.probe.update import Update
from sgdstudy.readings import Readings
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder


class OwnFit(Probe):
    """It also keeps the rows so far in the trainer's checkpoints, so that a resumed fit has them."""

    state_key = "the sgdstudy meters"
    on_train_batch_end = None  # type: ignore[assignment]  # Nothing here waits for the update.

    def __init__(self) -> None:
        self.recorder = Recorder(Record())
        self.recorder.refresh = self.flush
        super().__init__(None, self.record)

    def on_train_start(self, trainer: Any, module: LightningModule) -> None:
        self.meters = self.recorder.meters
        self.source = LoaderSource(self, self.meters)
        self.variance = any(meter.kind == VARIANCE for meter in self.meters)
        self.reduction = any(meter.kind in (VARIANCE, GAP) or meter.loader is not None for meter in self.meters)
        super().on_train_start(trainer, module)
        self.recorder.record.forget_after(self.step)
        # ModelCheckpoint may look between the ends of epochs.
        ours = [each for each in trainer.callbacks if str(getattr(each, "monitor", "")).split("/")[-1] in METRICS]
        timed = any(getattr(each, "_train_time_interval", None) for each in ours)
        self.looks_every = [1] if timed else [n for each in ours if (n := getattr(each, "_every_n_train_steps", 0))]

    def on_update(self, update: Update) -> None:
        super().on_update(update)
        if self.source.ends_block(self.step) or any(self.step % steps == 0 for steps in self.looks_every):
            self.flush()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, module)
        self.flush()

    def on_validation_start(self, *_: Any) -> None:
        self.flush()

    def record(self, readings: Readings) -> None:
        self.recorder.take(readings)
        self.recorder.log(self.trainer, readings.rows.start)
        for meter in self.meters:
            meter.method = self.method if meter.kind == VARIANCE else meter.method

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        record = self.recorder.record
        return {name: torch.tensor(values[: record.rows]) for name, values in record.columns.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        record = self.recorder.record = Record()
        for name, values in state.items():
            record.make_room(len(values))
            record.column(name)[: len(values)], record.rows = values.cpu().numpy(), len(values)
        self.recorder.names = {name: name for name in state if name not in ("lr", "batch")} | self.recorder.names


def probe_of(trainer: Any, module: LightningModule) -> OwnFit:
    if isinstance(getattr(module, "recorder", None), Recorder):
        raise InputError("Report is for a Trainer of your own. Under train(), give out= instead.")
    return next((each for each in trainer.callbacks if isinstance(each, OwnFit)), None) or OwnFit().join(trainer)


def recorder_for(trainer: Trainer, module: LightningModule, meter: Any) -> Recorder:
    """The recorder of this fit, with `meter` among its meters. A module that holds one feeds it itself."""
    recorder = getattr(module, "recorder", None)
    if not isinstance(recorder, Recorder):
        recorder = probe_of(trainer, module).recorder
    if meter not in recorder.meters:
        if any(other.kind == meter.kind for other in recorder.meters):
            raise InputError(f"Two {meter.kind} meters would log under the same names. Keep one.")
        recorder.meters.append(meter)
    return recorder
