"""The monitor for `transformers.Trainer`."""

import atexit
import inspect
from os import PathLike
from typing import Any

from torch import Tensor
from torch.utils.data import RandomSampler
from transformers import Trainer, TrainerCallback

from sgdstudy.errors import InputError
from sgdstudy.fits.monitor import Monitor
from sgdstudy.probe.draws import AT_RANDOM, Draws
from sgdstudy.runs.run import Run


def running_trainer() -> Any:
    """A callback is handed neither the loss, nor the batch, nor the Trainer that has them."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise InputError("MonitorCallback works only among the callbacks of a transformers.Trainer.")
    return frame.f_locals["self"]


class MonitorCallback(TrainerCallback):
    """Measures a Trainer's steps. `out` and the `options` are those of `Monitor`."""

    def __init__(self, out: str | PathLike[str] | None = None, **options: Any) -> None:
        self.out, self.options = out, options
        self.monitor: Monitor | None = None
        self._trainer: Any = None

    @property
    def run(self) -> Run | None:
        return self.monitor.run if self.monitor else None

    @property
    def method(self) -> str:
        return self.monitor.method if self.monitor else "none"

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self._end(interrupted=True)  # No hook tells of an exception, so an earlier fit may still be open.
        trainer = running_trainer()
        options = {"scaler": trainer.accelerator.scaler, "start": state.global_step} | self.options
        monitor = self.monitor = Monitor(trainer.model_wrapped, trainer.optimizer, self.out, **options)
        sampler = getattr(train_dataloader, "get_sampler", lambda: None)()
        monitor.draws = Draws(AT_RANDOM if isinstance(sampler, RandomSampler) else None)
        self._trainer, self._own = trainer, vars(trainer).get("compute_loss")
        compute_loss = trainer.compute_loss

        def watched(model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
            sizes = monitor.inspector.sizes(inputs, None) or {"": args.train_batch_size}
            loss = compute_loss(model, inputs, *arguments, **keywords)
            if isinstance(loss, Tensor) and loss.requires_grad:  # Evaluation calls it too.
                loss = loss.mean() if loss.numel() > 1 else loss  # As the Trainer will, under DataParallel.
                monitor.watch_pass(loss, sizes, last=trainer.accelerator.sync_gradients)
            return loss

        trainer.compute_loss = watched
        atexit.register(self._end, interrupted=True)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        assert self.monitor
        self.monitor.end_step()

    def on_evaluate(self, *_: Any, **given: Any) -> None:
        losses = [value for name, value in given["metrics"].items() if name.endswith("_loss")]
        if self._trainer and self.monitor and losses:
            self.monitor.heldout(losses[0])

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._trainer and self.monitor:  # So that the tables reach as far as the checkpoint.
            self.monitor.save()

    def on_train_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.load_best_model_at_end and self.monitor:  # The weights are no longer those of the last step.
            self.monitor.readers = {}
        self._end(interrupted=False)

    def _end(self, interrupted: bool) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer and self.monitor:
            atexit.unregister(self._end)
            del trainer.compute_loss
            if self._own:
                trainer.compute_loss = self._own
            self.monitor.close(interrupted)
