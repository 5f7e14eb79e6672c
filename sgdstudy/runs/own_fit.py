"""Wire the meters into a user's own fit: one probe measures for all of them, and one recorder takes its readings."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from sgdstudy.errors import InputError
from sgdstudy.metrics import GAP, VARIANCE
from sgdstudy.probe.full_data import LoaderSource
from sgdstudy.probe.probe import Probe
from sgdstudy.readings import Readings
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder


class OwnFit(Probe):
    def __init__(self) -> None:
        self.recorder = Recorder(Record())
        self.recorder.refresh = self.flush
        super().__init__(LoaderSource([]), self.record)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.meters: list[Any] = self.recorder.meters
        self.source = LoaderSource(self.meters)
        self.variance = any(meter.kind == VARIANCE for meter in self.meters)
        self.reduction = any(meter.kind in (VARIANCE, GAP) or meter.loader is not None for meter in self.meters)
        super().on_train_start(trainer, module)

    def record(self, readings: Readings) -> None:
        self.recorder.take(readings)
        self.recorder.log(self.trainer, readings.rows.start)
        for meter in self.meters:
            meter.method = self.method if meter.kind == VARIANCE else meter.method


def recorder_for(trainer: Trainer, module: LightningModule, meter: Any) -> Recorder:
    """The recorder of this fit, with `meter` among its meters. A module that holds one feeds it itself."""
    recorder = getattr(module, "recorder", None)
    if not isinstance(recorder, Recorder):
        probe = next((each for each in trainer.callbacks if isinstance(each, OwnFit)), None)  # type: ignore[attr-defined]
        recorder = (probe or OwnFit().join(trainer)).recorder
    if meter not in recorder.meters:
        if any(getattr(other, "kind", None) == meter.kind for other in recorder.meters):
            raise InputError(f"Two {meter.kind} meters would log under the same names. Keep one.")
        recorder.meters.append(meter)
    return recorder
