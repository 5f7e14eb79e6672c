"""The meters in a user's own Trainer: one `Monitor` measures for all of them."""

from functools import partial
from os import PathLike
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from sgdstudy.callbacks.follower import Follower, scaler_of
from sgdstudy.errors import InputError
from sgdstudy.fits.monitor import Monitor
from sgdstudy.metrics import METRICS, VARIANCE
from sgdstudy.probe.draws import Draws
from sgdstudy.readings import Readings
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
COUNTERS = (
    *("global_step", "current_epoch", "max_steps", "max_epochs", "num_training_batches", "accumulate_grad_batches"),
    *("global_rank", "local_rank", "world_size", "is_global_zero", "training", "sanity_checking"),
)


def overrides(owner: Any, hook: str) -> bool:
    """Whether the hook is other than the one of Lightning's base classes."""
    method = getattr(owner, hook, None)
    return method is not None and not (getattr(method, "__module__", None) or "").endswith(".core.hooks")


def ignore(*_: Any, **__: Any) -> None:
    """Stands for `self.log`."""


def step_loss(trainer: Any, copy: Any, batch: Any) -> Any:
    """`training_step` on a copy of the module, which sees the trainer's counters and nothing else of it."""
    if copy._trainer is None:
        counters = SimpleNamespace(logger=None, loggers=[], **{name: getattr(trainer, name) for name in COUNTERS})
        for part in (layer for layer in copy.modules() if "_trainer" in vars(layer)):
            vars(part).update(_trainer=counters, log=ignore, log_dict=ignore, print=ignore)
    batch = trainer.precision_plugin.convert_input(batch)
    for hook in BATCH_HOOKS:
        owner = trainer.datamodule if overrides(trainer.datamodule, hook) else copy
        batch = getattr(owner, hook)(batch, *([copy.device] if hook == "transfer_batch_to_device" else []), 0)
    index = [0] if is_param_in_hook_signature(copy.training_step, "batch_idx", min_args=2) else []
    output = copy.training_step(batch, *index)
    return output if output is None or isinstance(output, Tensor) else output["loss"]


class LoggedMonitor(Monitor):
    """It also shows each block to the trainer's loggers and callbacks."""

    trainer: Trainer

    def deliver(self, readings: Readings) -> None:
        super().deliver(readings)
        self.recorder.log(self.trainer, readings.rows.start)
        for meter in self.recorder.meters:
            if meter.kind == VARIANCE:
                meter.method = self.method


class OwnFit(Follower):
    """It also keeps the rows so far in the trainer's checkpoints, so that a resumed fit has them."""

    state_key = "the sgdstudy meters"
    on_train_batch_end = None  # type: ignore[assignment]  # Nothing here waits for the update.
    watcher: LoggedMonitor

    def __init__(self) -> None:
        self.meters: list[Any] = []
        self.record = Record()
        self.reports = False
        self.out: str | PathLike[str] | None = None
        self.running = False

    def on_train_start(self, trainer: Any, module: LightningModule) -> None:
        if not self.meters:
            raise InputError("Report has nothing to write. Add GradientNorm(), GradientVariance() and Suboptimality().")
        self.watcher = LoggedMonitor(
            trainer.strategy.model,
            trainer.optimizers[0],
            out=(self.out or trainer.log_dir) if self.reports else None,
            scaler=scaler_of(trainer),
            evaluate=partial(step_loss, trainer),
            start=trainer.global_step,
            meters=self.meters,
            record=self.record,
        )
        self.watcher.trainer, self.running = trainer, True
        self.on_train_epoch_start(trainer, module)  # A fit that resumes within an epoch skips it.
        for meter in self.meters:
            meter.follow(self.watcher.recorder)
        # ModelCheckpoint may look between the ends of epochs.
        ours = [each for each in trainer.callbacks if str(getattr(each, "monitor", "")).split("/")[-1] in METRICS]
        timed = any(getattr(each, "_train_time_interval", None) for each in ours)
        self.looks_every = [1] if timed else [n for each in ours if (n := getattr(each, "_every_n_train_steps", 0))]

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.watcher.draws = Draws.of(trainer.train_dataloader)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, module, optimizer)
        if self.looks_every and any(self.watcher.step % steps == 0 for steps in self.looks_every):
            self.flush()

    def flush(self, *_: Any) -> None:
        if self.running:
            self.watcher.flush()

    on_train_epoch_end = on_validation_start = flush  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        """The first logged value with a name such as val_loss or loss/validation."""
        logged = trainer.callback_metrics
        names = [name for name in logged if "val" in name.lower() and "loss" in name.lower()]
        if self.running and names:
            self.watcher.heldout(logged[min(names, key=len)])

    def on_train_end(self, *_: Any) -> None:
        self.running = False
        self.watcher.close()

    def on_exception(self, *_: Any) -> None:
        if self.running:
            self.running = False
            self.watcher.close(interrupted=True)

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {name: torch.tensor(values[: self.record.rows]) for name, values in self.record.columns.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = Record.of_columns({name: values.cpu() for name, values in state.items()})


def own_fit(trainer: Any, module: LightningModule) -> OwnFit:
    if isinstance(getattr(module, "recorder", None), Recorder):
        raise InputError("Report is for a Trainer of your own. Under train(), give out= instead.")
    return next((each for each in trainer.callbacks if isinstance(each, OwnFit)), None) or OwnFit().join(trainer)


def join(trainer: Trainer, module: LightningModule, meter: Any) -> None:
    """Put `meter` among those of this fit. A module that holds a recorder feeds it itself."""
    recorder = getattr(module, "recorder", None)
    if isinstance(recorder, Recorder):
        meters = recorder.meters
        meter.follow(recorder)
    else:
        meters = own_fit(trainer, module).meters
    if meter not in meters:
        if any(other.kind == meter.kind for other in meters):
            raise InputError(f"Two {meter.kind} meters would log under the same names. Keep one.")
        meters.append(meter)
