"""Wire a study to its Lightning module and callbacks, fit it, and save it."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback

from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality
from sgdstudy.callbacks.curvature import Curvature
from sgdstudy.callbacks.events import TensorBoard
from sgdstudy.callbacks.recorder import Recorder
from sgdstudy.problems import Network
from sgdstudy.runs import folder as files
from sgdstudy.runs.record import Record
from sgdstudy.runs.run import Run, flatten
from sgdstudy.training import trainers
from sgdstudy.training.blocks import BlockModule
from sgdstudy.training.plain import PlainModule, PlainReadings
from sgdstudy.training.study import Study


class Fitting:
    """One process's share of a run: from the start or a checkpoint, to the end or a signal."""

    def __init__(
        self,
        study: Study,
        summary: dict[str, Any],
        folder: Path | None,
        started: float,
        earlier: Run | None,
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self.study, self.summary, self.folder, self.started = study, summary, folder, started
        self.record = Record(study.plan, study.seeds, study.optimizer.samples(study.plan.batch, study.problem.n))
        if earlier and checkpoint:
            ended = checkpoint["step"] == study.steps == len(earlier.steps) - 1  # Only its views are missing.
            self.record.restore(earlier, checkpoint["step"] + ended, checkpoint["sums"])
        # A large step that later shrinks can overshoot by many orders of magnitude and still come back.
        constants = study.problem.constants
        recovers = study.problem.convex and study.plan.lr[-1] * constants.expected_smoothness(study.plan.factor[-1]) < 1
        self.recorder = Recorder(
            self.record, self.scale, 1e60 if recovers else 1e12, study.undefined_metrics(), summary["lr_taken"]
        )
        self.module: BlockModule | PlainModule
        self.source: BlockModule | PlainReadings
        if study.loop == "blocks":
            self.module = self.source = BlockModule(study, checkpoint)
        else:
            self.module = PlainModule(study, checkpoint)
            self.source = PlainReadings(self.module)
        if not earlier:
            self.save()

    def fit(self, options: dict[str, Any], extra: list[Callback], loggers: list[Any]) -> Run:
        callbacks: list[Callback] = [self.recorder, *extra]
        meters = GradientNorm(), GradientVariance(), Suboptimality(f_star=self.study.problem.constants.f_star)
        callbacks += [meter for meter in meters if not any(isinstance(c, type(meter)) for c in extra)]
        if isinstance(problem := self.study.problem, Network):
            steps, found = self.study.curvature_steps, self.summary["curvature"]
            callbacks.insert(1, Curvature(problem, self.first_replica, steps, found))
        if isinstance(self.source, PlainReadings):
            callbacks = [self.source.probe, self.source, *callbacks]
        with trainers.quiet(), self.source.team.working():
            trainer = trainers.make_trainer(self.study, options, callbacks, loggers, self.folder)
            for logger in loggers:
                settings = flatten(self.summary["config"])
                logger.log_hyperparams({key: v for key, v in settings.items() if key != "measure.steps"})
            if self.record.rows <= self.study.steps:
                trainer.fit(self.module)
            else:
                self.recorder.write([logger for logger in loggers if isinstance(logger, TensorBoard)], 0)

        finished = self.record.rows > self.study.steps
        exploded = finished and not self.record.columns["loss"][-1] <= 1e3 * self.recorder.scale
        return self.run("diverged" if self.recorder.diverged or exploded else "finished" if finished else "interrupted")

    def scale(self, record: Record) -> float:
        """The size of F near θ_0. F(θ_0) itself may be 0, so its slope and curvature count too."""
        problem, first = self.study.problem, {name: values[0] for name, values in record.columns.items()}
        sizes = [first["loss"], first["batch_loss"], problem.constants.f_star, 1e-100]
        if not problem.convex:
            L = problem.constants.L
            sizes.append(first["batch_grad_norm_sq"] * (1 / L if L else record.plan.lr.max()))
            sizes.append(1e-3 * L * problem.initial().square().sum().item())
        return float(np.nanmax(np.abs(sizes)))

    def release(self) -> None:
        """Lightning's objects refer to one another, and would hold the steppers until a garbage collection."""
        self.source.team.members.clear()
        self.source.team.buffers.clear()

    def first_replica(self) -> torch.Tensor:
        return self.source.group_states()[0]["theta"][0]

    def run(self, status: str) -> Run:
        timing = {"seconds": time.perf_counter() - self.started}
        return Run(*self.record.tables(), self.summary | {"status": status, "timing": timing}, self.folder)

    def save(self, run: Run | None = None) -> None:
        """Row T is left out of a checkpoint, so that a longer run can fill in its update."""
        if self.folder is None:
            return
        run, record, checkpoint = run or self.run("interrupted"), self.record, None
        if record.rows and not self.recorder.diverged:
            sums = {name: torch.tensor(value) for name, value in record.sums.items()}
            checkpoint = {
                "step": min(record.rows, self.study.steps),
                "groups": self.source.group_states(),
                "sums": sums,
            }
        files.save(run, self.folder, checkpoint)
