"""`Report` makes a user's own fit a run, with the folder and report of any other."""

import time
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from sgdstudy.errors import InputError
from sgdstudy.report import views
from sgdstudy.runs import disk, ownership
from sgdstudy.runs import folder as files
from sgdstudy.runs.own_fit import probe_of
from sgdstudy.runs.own_summary import own_run
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import INTERRUPTED
from sgdstudy.runs.tensorboard import TensorBoard

SAVE_EVERY = 60.0


class Report(Callback):
    """Beside the meters: writes what they measure to the folder `out`. Afterwards `run` is what `load` gives."""

    on_train_batch_start = on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    def __init__(self, out: str | PathLike[str]) -> None:
        self.folder = Path(out)
        self.run: Run | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.started: float | None = None
        if stage == "fit":
            self.probe = probe_of(trainer, module)
            self.probe.by_part = True

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.probe.recorder.meters:
            raise InputError("Report has nothing to write. Add GradientNorm(), GradientVariance() and Suboptimality().")
        if trainer.is_global_zero:
            views.require_room(self.folder, report=True)
            self.require_same_fit()
            self.started = self.saved = time.perf_counter()

    def require_same_fit(self) -> None:
        """A folder's run is replaced only by the fit that continues it."""
        if not ownership.has_rows(self.folder):
            return
        stored, columns = files.load_run(self.folder).steps, self.probe.recorder.record.columns
        names = [name for name in ("batch_loss", "batch_grad_norm_sq", "variance_estimate") if name in columns]
        rows = min(len(stored) - 1, self.probe.step)
        alike = [np.array_equal(stored[name][:rows], columns[name][:rows], equal_nan=True) for name in names]
        if not (rows and alike and all(alike)):
            raise InputError(f"{self.folder} holds another run. Choose another folder, or resume it with ckpt_path=.")

    def save(self, ended: bool) -> None:
        if self.started is None:
            return
        self.probe.flush()
        if not self.probe.recorder.record.rows:
            return
        run = self.run = own_run(self.probe, self.folder, ended, time.perf_counter() - self.started)
        with disk.claim(self.folder):
            files.save(Run(run.steps, run.seeds, replace(run.info, status=INTERRUPTED)), self.folder)
            if ended:
                board = TensorBoard(self.folder / files.TENSORBOARD, run.info.config.problem["name"])
                self.probe.recorder.write([board], 0)
                views.publish(run, [], np.empty(0), board, report=True)
        self.saved = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.started is not None and time.perf_counter() - self.saved > SAVE_EVERY:
            with suppress(InputError):  # A full disk must not end the training. The last save says so.
                self.save(ended=False)

    def on_train_end(self, *_: Any) -> None:
        self.save(ended=True)

    def on_exception(self, *_: Any) -> None:
        with suppress(InputError):
            self.save(ended=False)
