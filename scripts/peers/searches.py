"""Our search beside Optuna, which drives `sgdstudy.train` with as many seeds and no measuring but at the end."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import optuna

import sgdstudy
from sgdstudy import schedules

STEPS, SEEDS, REPEATS, MOST_TRIALS = 2000, 16, 5, 60
AS_CLOSE = 1.02  # Optuna has arrived once its best gap is within this factor of ours.
RANGE = 1000  # It searches this far on each side of the automatic step.


def compare(problem: Any, kind: Any) -> tuple[float, float, float]:
    """Median seconds of each, and the trials of Optuna. Both steps are judged on the seeds that Optuna sees."""

    def gap(lr: float, seed: int) -> float:
        settings = {"steps": STEPS, "seeds": SEEDS, "measure_every": STEPS, "exact_curve": False, "device": "cpu"}
        run = sgdstudy.train(problem, kind(lr), seed=seed, **settings)
        return run.final("suboptimality")[0] if run.status == "finished" else np.inf

    automatic, found = sgdstudy.Study(problem, kind(), steps=STEPS, device="cpu").schedule.lr, []
    for seed in range(REPEATS):
        start = time.perf_counter()
        lr = sgdstudy.Study(problem, kind("best"), steps=STEPS, seed=seed, device="cpu").schedule.lr
        ours, level = time.perf_counter() - start, AS_CLOSE * gap(lr, seed)
        study, start = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), time.perf_counter()
        while len(study.trials) < MOST_TRIALS and not (study.trials and study.best_value <= level):
            trial = study.ask()
            study.tell(trial, gap(trial.suggest_float("lr", automatic / RANGE, automatic * RANGE, log=True), seed))
        found.append((ours, time.perf_counter() - start, len(study.trials)))
    ours, theirs, trials = np.median(found, axis=0)
    return ours, theirs, trials


def rows(problems: dict[str, Any]) -> Iterator[dict[str, Any]]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for label, problem in problems.items():
        for kind in (schedules.Constant, schedules.Cosine):
            ours, theirs, trials = compare(problem, kind)
            row = {"problem": label, "schedule": kind.__name__.lower(), "ours, s": ours, "Optuna, s": theirs}
            yield row | {"its trials": trials, "speed-up": theirs / ours}
