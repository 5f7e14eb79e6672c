"""What the two Lightning modules share: a study, and the way from readings to its recorder and supervisor."""

from contextlib import nullcontext
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from sgdstudy.readings import Readings
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder
from sgdstudy.training.study import Study
from sgdstudy.training.supervisor import Supervisor


class StudyModule(LightningModule):
    """Lightning calls a module's hooks after every callback's, so the supervisor acts on all that they did."""

    recorder: Recorder
    supervisor: Supervisor | None = None

    def __init__(self, study: Study, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.study, self.start = study, checkpoint["step"] if checkpoint else 0

    def start_recording(self) -> None:
        plan = self.study.plan
        self.recorder = Recorder(Record(self.study.seeds, plan.steps + 1))
        self.recorder.logged, self.recorder.names = plan.logged, {"lr": "lr", "batch": "batch"}
        self.recorder.record.column("samples")[:] = self.study.samples

    def group_states(self) -> list[Any]:
        """What a resumed run starts from, for each group of replicas."""
        raise NotImplementedError

    @property
    def theta(self) -> Tensor:
        """The present parameters, [seeds, parameters]."""
        return torch.cat([state["theta"] for state in self.group_states()]).expand(self.study.seeds, -1)

    def working(self) -> Any:
        """A context that shares out the cores."""
        return nullcontext()

    def release(self) -> None:
        """Free what is on the device."""

    def take(self, readings: Readings) -> None:
        self.recorder.take(readings)
        if self.supervisor:
            self.supervisor.inspect(readings, lambda: self.theta[0])
        self.recorder.log(self.trainer, readings.rows.start)

    def on_train_start(self) -> None:
        if self.supervisor:
            self.supervisor.begin(self.trainer)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.supervisor:
            self.supervisor.pause(self.trainer)
