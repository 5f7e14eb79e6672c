"""Watch a run between its blocks: stop it if it diverges or a signal comes, save it, and show its progress."""

import math
import signal
import time
from collections.abc import Callable

import numpy as np
from lightning import Trainer
from torch import Tensor

from sgdstudy.problems import Network
from sgdstudy.readings import Readings
from sgdstudy.runs.record import Record
from sgdstudy.runs.summary import DIVERGED, FINISHED, INTERRUPTED, Summary
from sgdstudy.signals import IN_TRAINING, stop
from sgdstudy.training.study import Study


class Supervisor:
    def __init__(self, study: Study, record: Record, summary: Summary, save_every: float) -> None:
        self.study, self.record, self.summary, self.save_every = study, record, summary, save_every
        self.save: Callable[[], None] = lambda: None
        self.show: Callable[[int], None] = lambda rows: None
        self.diverged = self.exploded = self.at_edge = False
        self.scale = self.size_of_loss(*(record.columns.get(name, [0.0])[0] for name in ("loss", "batch_grad_norm_sq")))
        # A large step that later shrinks can overshoot by many orders of magnitude and still come back.
        last_step = study.plan.lr[-1] * study.problem.constants.expected_smoothness(study.plan.factor[-1])
        self.growth = 1e60 if study.problem.convex and last_step < 1 else 1e12

    def size_of_loss(self, loss: float, gradient_sq: float) -> float:
        """The scale of F near θ_0. F(θ_0) itself may be 0, so a network's slope and curvature count too."""
        problem, constants = self.study.problem, self.study.problem.constants
        sizes = [loss, constants.initial_loss, constants.f_star, 1e-100]
        if not problem.convex:
            sizes.append(gradient_sq * (1 / constants.L if constants.L else self.study.plan.lr.max()))
        sizes.append(1e-3 * constants.L * problem.initial().square().sum().item())
        return float(np.nanmax(np.abs(sizes)))

    @property
    def status(self) -> str:
        if self.diverged or self.exploded:
            return DIVERGED
        return FINISHED if self.record.rows > self.study.steps else INTERRUPTED

    def inspect(self, readings: Readings, theta: Callable[[], Tensor]) -> None:
        """Look at a block that has just been recorded."""
        rows = readings.rows

        def mean(name: str) -> np.ndarray:
            if name in self.record.columns and not np.isnan(self.record.columns[name][rows.start]):
                return self.record.columns[name][rows.start : rows.stop]
            return readings.series[name].values.mean(1).cpu().numpy()  # Its meter was left out.

        self.note_steps_taken(readings)
        if not rows.start:
            self.scale = self.size_of_loss(mean("loss")[0], mean("batch_grad_norm_sq")[0])
        losses = mean("batch_loss")[: len(readings.steps)] if len(readings.steps) else np.empty(0)
        if len(wild := np.flatnonzero(~(abs(losses) <= self.growth * self.scale))):
            self.record.rows, self.diverged = rows.start + int(wild[0]) + 1, True
        elif rows.stop > self.study.steps:
            self.exploded = not readings.series["loss"].values[-1].mean().item() <= 1e3 * self.scale
        step, problem = min(rows.stop, self.study.steps), self.study.problem
        due = step in self.study.curvature_steps and not self.diverged
        if due and isinstance(problem, Network) and math.isfinite(found := problem.curvature(theta())):
            self.summary.curvature[str(step)] = found
        self.at_edge = True

    def note_steps_taken(self, readings: Readings) -> None:
        if taken := readings.series.get("lr_taken"):
            for step, values in zip(taken.steps.tolist(), taken.values.cpu().numpy(), strict=True):
                if len(values := values[np.isfinite(values)]):
                    self.summary.lr_taken[str(step)] = float(values[abs(values - self.study.plan.lr[step]).argmax()])

    def begin(self, trainer: Trainer) -> None:
        """Take SIGTERM back from Lightning, which would exit with status 0."""
        self.saved = time.monotonic()
        stop.listen(IN_TRAINING)
        trainer._signal_connector.received_sigterm = False

    def pause(self, trainer: Trainer) -> None:
        """Between two blocks. The last one is left to the run's own save."""
        if not self.at_edge:
            return
        self.at_edge = False
        self.show(self.record.rows)
        if self.status != INTERRUPTED or trainer.should_stop:
            trainer.should_stop = True
            return
        # Under DDP every process stops here if any one was signalled.
        if trainer.strategy.reduce_boolean_decision(bool(stop.received), all=False):
            trainer.should_stop = True
            stop.received |= set() if stop.received else {signal.SIGTERM}
        # Saved before the handlers are given back, so that a second signal cannot lose it.
        if trainer.should_stop or time.monotonic() - self.saved >= self.save_every:
            self.save()
            self.saved = time.monotonic()
