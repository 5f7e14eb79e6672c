"""`train`: run a study through Lightning, and return its tables."""

import platform
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.utilities import rank_zero_only

from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality
from sgdstudy.callbacks.checkpoints import Checkpoints
from sgdstudy.callbacks.events import TensorBoard
from sgdstudy.callbacks.progress import Progress
from sgdstudy.callbacks.recorder import Recorder, thinning
from sgdstudy.errors import Interrupted, require_number
from sgdstudy.problems import Linear, Problem
from sgdstudy.runs import folder as files
from sgdstudy.runs.record import Record
from sgdstudy.runs.run import FORMAT_VERSION, Run, flatten
from sgdstudy.schedules import Schedule
from sgdstudy.training import devices, resume, trainers
from sgdstudy.training.blocks import BlockModule
from sgdstudy.training.plain import PlainModule, PlainReadings
from sgdstudy.training.publish import assess, publish
from sgdstudy.training.study import Study

LISTED_WEIGHTS = 1000  # θ* goes into the summary up to this size.


def train(
    problem: Problem,
    schedule: Schedule | Callable[[int], float] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    logger: Any = True,
    trainer: dict[str, Any] | None = None,
    progress: bool = False,
    report: bool = True,
    exact_curve: bool | str = "auto",
    checkpoint_every: float = 60.0,
    command: str | None = None,
    **settings: Any,
) -> Run:
    """Run SGD over many seeds, measured at every step. Nothing is written unless `out` names a folder.

    `settings` are those of `Study`: batch, sampling, optimizer, steps, seeds, seed, measure_every,
    device, dtype and loop. `logger` is True for TensorBoard in `out`, False, or Lightning loggers.
    A folder that holds this run is resumed. SIGINT or SIGTERM saves the run and raises `Interrupted`.
    """
    started = time.perf_counter()
    options = trainers.effective_options(trainer, settings.get("loop", "blocks"))
    seconds = require_number("checkpoint_every", checkpoint_every, zero=True)
    study = Study(problem, schedule, **settings)
    folder = Path(out) if out is not None else None
    writes = folder is not None and rank_zero_only.rank == 0  # DDP's other processes only read.
    with files.claim(folder) if folder and writes else nullcontext(), devices.exact_arithmetic(study.device):
        summary = describe(study, options, command)
        earlier = resume.earlier_run(folder, study, summary) if folder else None
        if earlier and earlier.status != "interrupted" and earlier.config["steps"] == study.steps:
            return earlier
        checkpoint = files.load_checkpoint(folder) if folder and earlier else None
        if earlier and checkpoint:
            resume.keep_earlier_rows(study, earlier, checkpoint["step"])
            summary = describe(study, options, command)
            started -= earlier.summary["timing"]["seconds"]

        session = Session(study, summary, folder if writes else None, started, earlier, checkpoint)
        loggers = list(logger) if isinstance(logger, Sequence) else [logger]
        board = TensorBoard(folder / files.TENSORBOARD) if folder and True in loggers else None
        loggers = [each for each in (board, *loggers) if each and each is not True]
        stop = Checkpoints(session.save if writes else None, seconds)
        bar = [Progress(session.record, study.cost)] if progress and rank_zero_only.rank == 0 else []
        run = session.fit(options, [*callbacks, stop, *bar], loggers)
        if run.status != "interrupted":
            assess(run, study, exact_curve)
            if folder and writes:
                publish(run, board, report)
        session.save(run)
    if stop.signal:
        raise Interrupted(stop.signal, run)
    return run


class Session:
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
        self.record = Record(
            study.plan, study.seeds, study.optimizer.samples(study.plan.batch, study.problem.n)
        )
        if earlier and checkpoint:
            self.record.restore(earlier, checkpoint["step"], checkpoint["sums"])
        # A large step that later shrinks can overshoot by many orders of magnitude and still come back.
        constants = study.problem.constants
        self.scale = max(abs(constants.initial_loss), 1e-100)
        recovers = (
            study.problem.convex
            and study.plan.lr[-1] * constants.expected_smoothness(study.plan.factor[-1]) < 1
        )
        self.recorder = Recorder(self.record, self.scale * (1e60 if recovers else 1e12))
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
        if isinstance(self.source, PlainReadings):
            callbacks = [self.source.probe, self.source, *callbacks]
        with trainers.quiet(), self.source.team.working():
            trainer = trainers.make_trainer(self.study, options, callbacks, loggers, self.folder)
            for logger in loggers:
                settings = flatten(self.summary["config"])
                logger.log_hyperparams({key: v for key, v in settings.items() if key != "measure.steps"})
            trainer.fit(self.module)

        finished = self.record.rows > self.study.steps
        exploded = finished and not abs(self.record.columns["loss"][-1]) <= 1e3 * self.scale
        return self.run(
            "diverged" if self.recorder.diverged or exploded else "finished" if finished else "interrupted"
        )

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


@cache
def versions() -> dict[str, str]:
    packages = ("sgdstudy", "torch", "lightning", "numpy", "numba")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def describe(study: Study, options: dict[str, Any], command: str | None) -> dict[str, Any]:
    """The summary of a run that has not ended."""
    problem = study.problem
    constants = asdict(problem.constants)
    notes = [*constants.pop("notes"), *study.notes]
    constants["L_b"] = problem.constants.expected_smoothness(study.plan.factor[0])
    if isinstance(problem, Linear) and problem.size <= LISTED_WEIGHTS:
        constants["optimum"] = problem.optimum
    arithmetic = {key: value for key, value in options.items() if key not in trainers.HARMLESS}
    return files.plain(
        {
            "format_version": FORMAT_VERSION,
            "status": "interrupted",
            "command": command,
            "config": study.config() | ({"trainer": arithmetic} if arithmetic else {}),
            "formula": study.schedule.formula(),
            "data": {
                "n": problem.n,
                "d": int(np.prod(problem.X.shape[1:])),
                "fingerprint": problem.fingerprint,
                "notes": problem.data_notes,
            },
            "problem": {"parameters": problem.size, "convex": problem.convex, "smooth": problem.smooth},
            "constants": constants,
            "notes": notes,
            "claims": [],
            "tensorboard_every": thinning(study.plan),
            "versions": versions(),
            "device": devices.describe(study.device),
        }
    )
