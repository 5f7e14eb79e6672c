"""`train`: run a study through Lightning, and return its tables."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from lightning import Callback

from sgdstudy.callbacks.meters import Meter, replay_history
from sgdstudy.errors import InputError, Interrupted, require_number
from sgdstudy.problems import Problem
from sgdstudy.report import views
from sgdstudy.runs import disk
from sgdstudy.runs import folder as files
from sgdstudy.runs.journal import Journal
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import INTERRUPTED, Summary
from sgdstudy.schedules import AUTO, BEST, Schedule
from sgdstudy.signals import stop
from sgdstudy.theory.assessment import assess
from sgdstudy.theory.bounds import Bound, require_new_bounds
from sgdstudy.training import devices, resume, sizing, trainers
from sgdstudy.training.describe import describe, search_settings
from sgdstudy.training.fitting import Fitting
from sgdstudy.training.study import Study


def choose_step(
    study: Study, stored: Summary | None, options: dict[str, Any], progress: bool, folder: Path | None
) -> None:
    """A `folder` keeps the step that was found for it, and until then the trials so far."""
    if altered := {"gradient_clip_val", "precision"} & options.keys():
        raise InputError(f"schedule.lr=best cannot allow for trainer.{min(altered)}. Sweep schedule.lr instead.")
    if stored and stored.search and stored.config.steps == study.steps:
        study.settle(stored.config.schedule["lr"])
        study.search = stored.search
    elif folder is None:
        study.find_step(progress)
    else:
        candidate = {"batch": study.batch_setting, "steps": study.steps, "schedule": type(study.asked).__name__}
        study.journal = Journal(folder, search_settings(study) | candidate)
        with study.journal.searching():
            study.find_step(progress)


def train(
    problem: Problem,
    schedule: Schedule | Callable[[int], float] | None = None,
    *,
    batch: int | str = 64,
    sampling: str = "iid",
    optimizer: Any = "sgd",
    steps: int | str = AUTO,
    seeds: int | str = AUTO,
    seed: int = 0,
    measure_every: int | str = AUTO,
    exact_curve: bool | str = AUTO,
    bounds: Sequence[Bound] = (),
    device: Any = AUTO,
    dtype: Any = AUTO,
    loop: str = "blocks",
    out: str | PathLike[str] | None = None,
    meters: Sequence[Meter] | None = None,
    callbacks: Sequence[Callback] = (),
    logger: Any = True,
    trainer: dict[str, Any] | None = None,
    progress: bool = False,
    report: bool = True,
    checkpoint_every: float = 60.0,
    command: str | None = None,
) -> Run:
    """Run SGD over many seeds, measured at every step. Nothing is written unless `out` names a folder.

    docs/reference.md describes the settings. `meters` replaces the three meters, and `callbacks` adds to them.
    `logger` is True for TensorBoard in `out`, False, or Lightning loggers.
    A folder that holds this run is resumed. SIGINT or SIGTERM saves the run and raises `Interrupted`.
    """
    started = time.perf_counter()
    options = trainers.effective_options(trainer, loop)
    save_every = require_number("checkpoint_every", checkpoint_every, zero=True)
    if exact_curve not in (AUTO, True, False):
        raise InputError(f"measure.exact_curve={exact_curve!r} is not known. Choose auto, true or false.")
    bounds = require_new_bounds(bounds)
    stored = None if out is None else resume.stored_summary(Path(out))
    if stored and seeds == AUTO and loop == "blocks":  # Whatever "auto" would choose today.
        seeds = stored.config.seeds
    study = Study(
        problem, schedule, batch=batch, sampling=sampling, optimizer=optimizer, steps=steps, seeds=seeds, seed=seed,
        measure_every=measure_every, device=device, dtype=dtype, loop=loop, search=False,
    )  # fmt: skip
    callbacks = trainers.with_meters(callbacks, meters, problem)
    folder, first = None if out is None else Path(out), trainers.claim_rank()
    written = folder if first else None  # DDP's other processes only read.
    if written:
        views.require_room(written, report)
    with disk.claim(written) if written else nullcontext(), devices.running_on(study.device):
        if study.asked.lr == BEST:
            choose_step(study, stored, options, progress and first, written)
        summary = describe(study, options, callbacks, command, stored=bool(folder))
        earlier = resume.earlier_run(folder, study, summary) if folder else None
        if (
            earlier
            and earlier.run.status != INTERRUPTED
            and earlier.run.info.config.steps == study.steps
            and not bounds
        ):
            replay_history(earlier.run, callbacks)
            return earlier.run
        summary.seconds = time.perf_counter() - started
        if earlier:
            earlier.carry_over(study, summary)

        fitting = Fitting(study, summary, written, earlier, save_every)
        loggers = list(logger) if isinstance(logger, Sequence) else [logger]
        board = None
        if folder and True in loggers:
            board = trainers.BoardLogger(folder / files.TENSORBOARD, summary.config.short_name)
        if board and problem.heldout_data and getattr(problem, "classify", False):
            board.finals.insert(2, "heldout_accuracy")
        loggers = [each for each in (board, *loggers) if each and each is not True]
        run, claims = fitting.fit(options, callbacks, loggers, progress and first), []
        run.bounds = bounds
        try:
            if run.status != INTERRUPTED:
                claims = assess(run, problem, study.plan, sizing.curve_budget(exact_curve, study.cost, bool(folder)))
        finally:
            fitting.save(run)
            fitting.release()
        if study.journal and len(run.steps):  # The summary now has the step.
            study.journal.discard()
        if written and earlier and (run.status == INTERRUPTED or not report):
            views.withdraw_report(written)
        if run.status != INTERRUPTED and written:
            views.publish(run, claims, study.plan.logged, board, report)
    if stop.signal:
        raise Interrupted(stop.signal, run)
    return run
