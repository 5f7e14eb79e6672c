"""One process's share of a run: from the start or a checkpoint, to the end or a signal."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from sgdstudy.runs import folder as files
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import DIVERGED, INTERRUPTED, Summary
from sgdstudy.runs.tensorboard import TensorBoard
from sgdstudy.signals import IN_TRAINING, stop
from sgdstudy.training import trainers
from sgdstudy.training.blocks import BlockModule
from sgdstudy.training.plain import PlainModule
from sgdstudy.training.progress import progress_bar
from sgdstudy.training.resume import Earlier
from sgdstudy.training.study import Study
from sgdstudy.training.supervisor import Supervisor


class Fitting:
    def __init__(
        self, study: Study, summary: Summary, folder: Path | None, earlier: Earlier | None, save_every: float
    ) -> None:
        """`summary.seconds` is the time that the run has had so far."""
        self.study, self.summary, self.folder = study, summary, folder
        self.started = time.perf_counter() - summary.seconds
        checkpoint = earlier.checkpoint if earlier else None
        self.module = (BlockModule if study.loop == "blocks" else PlainModule)(study, checkpoint)
        if study.loop == "plain":
            self.module.start_recording()
        self.record = self.module.recorder.record
        if earlier and checkpoint:
            self.record.restore(earlier.run, earlier.rows_done(study.steps), checkpoint["sums"])
        self.supervisor = self.module.supervisor = Supervisor(study, self.record, summary, save_every)
        self.supervisor.save = lambda: self.save(self.run())
        if not earlier:
            self.save(self.run())

    def fit(self, options: dict[str, Any], callbacks: list[Callback], loggers: list[Any], progress: bool) -> Run:
        bar = progress_bar(self.study.cost, self.record.rows, progress)
        with trainers.quiet(), self.module.working(), stop.listening(IN_TRAINING), bar as self.supervisor.show:
            self.trainer = trainers.make_trainer(self.study, options, callbacks, loggers, self.folder)
            settings = {key: value for key, value in self.summary.config.flat().items() if key != "measure.steps"}
            for logger in loggers:
                logger.log_hyperparams(
                    settings | ({"batch": self.study.batch} if isinstance(logger, TensorBoard) else {})
                )
            self.module.recorder.write([logger for logger in loggers if isinstance(logger, TensorBoard)], 0)
            if self.record.rows <= self.study.steps:
                self.trainer.fit(self.module)
        run = self.run()
        run.weights = None if run.status == DIVERGED else self.module.theta.numpy().copy()
        return run

    def release(self) -> None:
        """Lightning's objects refer to one another, and would hold all this until a garbage collection."""
        self.module.release()
        vars(self.study).pop("placed", None)
        self.trainer.callbacks, self.module.supervisor = [], None  # type: ignore[attr-defined]
        del self.module.recorder, self.supervisor

    def run(self) -> Run:
        summary = replace(self.summary, status=self.supervisor.status, seconds=time.perf_counter() - self.started)
        return Run(*self.record.tables(), summary, self.folder)

    def save(self, run: Run) -> None:
        """A run counts as ended only once its views are written too, so this marks it as interrupted.

        Row T is left out of a checkpoint, so that a longer run can fill in its update.
        """
        if self.folder is None:
            return
        checkpoint = None
        if self.record.rows and not self.supervisor.diverged:
            checkpoint = {
                "step": min(self.record.rows, self.study.steps),
                "groups": self.module.group_states(),
                "sums": {name: torch.tensor(value) for name, value in self.record.sums.items()},
            }
        files.save(Run(run.steps, run.seeds, replace(run.info, status=INTERRUPTED)), self.folder, checkpoint)
