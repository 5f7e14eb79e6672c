"""`train`: run a study through Lightning, and return its tables."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from lightning import Callback

from sgdstudy.callbacks.checkpoints import Checkpoints
from sgdstudy.callbacks.events import TensorBoard
from sgdstudy.callbacks.progress import Progress
from sgdstudy.errors import InputError, Interrupted, require_number
from sgdstudy.problems import Problem
from sgdstudy.runs import disk
from sgdstudy.runs import folder as files
from sgdstudy.runs.run import Run
from sgdstudy.schedules import AUTO, Schedule
from sgdstudy.training import devices, objective, resume, trainers
from sgdstudy.training.fitting import Fitting
from sgdstudy.training.publish import assess, publish, require_room
from sgdstudy.training.study import Study
from sgdstudy.training.summary import describe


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
    exact_curve: bool | str = AUTO,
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
    if exact_curve not in (AUTO, True, False):
        raise InputError(f"measure.exact_curve={exact_curve!r} is not known. Choose auto, true or false.")
    study = Study(problem, schedule, **settings)
    folder = Path(out) if out is not None else None
    first = trainers.claim_rank()
    writes = folder is not None and first  # DDP's other processes only read.
    if folder and writes:
        require_room(folder, report)
    with disk.claim(folder) if folder and writes else nullcontext(), devices.running_on(study.device):
        probes = objective.probes(problem, study.dtype) if folder and not problem.built_in else None
        summary = describe(study, options, command, probes)
        earlier = resume.earlier_run(folder, study, summary) if folder else None
        if earlier and earlier.status != "interrupted" and earlier.config["steps"] == study.steps:
            return earlier
        checkpoint = files.load_checkpoint(folder) if folder and earlier else None
        if earlier and checkpoint:
            resume.keep_earlier_rows(study, earlier, checkpoint["step"])
            summary = describe(study, options, command, probes) | {
                key: earlier.summary.get(key, {}) for key in ("curvature", "lr_taken")
            }
            started -= earlier.summary["timing"]["seconds"]

        fitting = Fitting(study, summary, folder if writes else None, started, earlier, checkpoint)
        loggers = list(logger) if isinstance(logger, Sequence) else [logger]
        board = TensorBoard(folder / files.TENSORBOARD) if folder and True in loggers else None
        loggers = [each for each in (board, *loggers) if each and each is not True]
        stop = Checkpoints(fitting.save if writes else None, seconds)
        bar = [Progress(fitting.record, study.cost)] if progress and first else []
        run = fitting.fit(options, [*callbacks, stop, *bar], loggers)
        try:
            claims = assess(run, study, exact_curve) if run.status != "interrupted" else []
        finally:  # The run counts as ended only once its views are written too.
            fitting.save(replace(run, summary=run.summary | {"status": "interrupted"}))
            fitting.release()
        if run.status != "interrupted" and folder and writes:
            publish(run, claims, study, board, report)
            disk.write_json(folder / files.SUMMARY, run.summary)
    if stop.signal:
        raise Interrupted(stop.signal, run)
    return run
