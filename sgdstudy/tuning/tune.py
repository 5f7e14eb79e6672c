"""`tune`: what to use on a problem, found by search and confirmed on fresh seeds."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgdstudy.errors import InputError, require_integer, require_number
from sgdstudy.problems import Problem
from sgdstudy.runs import disk
from sgdstudy.runs.summary import FORMAT_VERSION, versions
from sgdstudy.runs.tuning import Tuning, require_room
from sgdstudy.schedules import AUTO, Constant, Cosine, Inverse, Linear, Schedule, Sqrt, Staged, StagedBatch
from sgdstudy.training.progress import trial_counter
from sgdstudy.training.study import Study, as_schedule
from sgdstudy.training.trials import GAP, trial
from sgdstudy.tuning import budget
from sgdstudy.tuning.bench import Bench, Row, outcome
from sgdstudy.tuning.target import Race, critical_batch

SCHEDULES = (Constant(), Inverse(), Sqrt(), Staged(), Cosine(), Linear())


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def python_call(study: Study, settings: dict[str, Any]) -> str:
    own = {"batch": study.batch_setting, "steps": study.steps} | settings
    arguments = ", ".join(f"{name}={value!r}" for name, value in own.items() if value != AUTO)
    return f"sgdstudy.train(problem, schedules.{study.schedule!r}, {arguments})"


def level_of(bench: Bench, target: float) -> float:
    """The gap to reach: a share of the first one on a convex problem, and else that of the loss `target`."""
    problem, study = bench.problem, bench.study(Constant(), 1, 1)
    first = float(trial(study, 0, 1, np.array([0, 1]))[GAP][0, 0])
    level = target * first if problem.convex else target - problem.constants.f_star
    if not 100 * study.smallest_gap < level < first:
        low, high = 100 * study.smallest_gap, first
        rule = (
            f"a share of the first gap, above {1.1 * low / first:.2g} and below 1"
            if problem.convex
            else f"a loss above problem.f_star and below the first loss, {high + problem.constants.f_star:.4g}"
        )
        raise InputError(f"target={target:g} cannot be aimed at. Give {rule}.")
    return level


def to_target(bench: Bench, target: float, batches: list[Any]) -> tuple[Study, Row]:
    level = level_of(bench, target)
    found = Race(bench, level).run(batches)
    critical, rows = critical_batch(found), []
    for study, steps, resampled in found:
        row = outcome(study, trial(study, study.seed, study.seeds, snapshots=True))
        rows.append(row | {"steps_interval": np.ceil(np.percentile(resampled, [2.5, 97.5])), "crossing": steps})
    best = min(range(len(found)), key=lambda i: abs(math.log(found[i].study.batch / critical["value"])))
    return found[best].study, {"best": rows[best], "target_gap": level, "critical_batch": critical, "batches": rows}


def tune(
    problem: Problem,
    *,
    steps: int | str = AUTO,
    samples: int | None = None,
    epochs: float | None = None,
    target: float | None = None,
    schedule: Schedule | Sequence[Schedule] | None = None,
    batch: int | str | Sequence[int | str] | None = None,
    sampling: str = "iid",
    optimizer: Any = "sgd",
    seeds: int | str = AUTO,
    seed: int = 0,
    device: Any = AUTO,
    dtype: Any = AUTO,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    command: str | None = None,
    train_command: Callable[[Study], str] | None = None,
) -> Tuning:
    """Give one of `steps`, `samples`, `epochs` and `target`. docs/tuning.md describes the rest.

    `schedule` and `batch` name the candidates. Nothing is written unless `out` names a folder.
    """
    started, batches = time.perf_counter(), list(dict.fromkeys(listed(batch)))
    goals = {"steps": None if steps == AUTO else steps, "samples": samples, "epochs": epochs, "target": target}
    goal = {name: value for name, value in goals.items() if value is not None}
    if len(goal) > 1:
        raise InputError(f"{' and '.join(f'{k}={v}' for k, v in goal.items())} are each a goal. Give only one.")
    settings = {
        "sampling": sampling,
        "optimizer": optimizer,
        "seeds": seeds,
        "seed": seed,
        "device": device,
        "dtype": dtype,
    }
    bench, schedules = Bench(problem, settings), [as_schedule(each) for each in listed(schedule)]
    first, *_ = [bench.study(Constant(), each, steps) for each in batches or [1]]  # Bad settings are refused at once.
    if epochs is not None:
        samples = math.ceil(require_number("epochs", epochs) * problem.n)
    if samples is not None:
        samples = require_integer("samples", samples)
        if large := [each for each in batches if (problem.n if each == "full" else each) > samples]:
            raise InputError(
                f"One step at batch={large[0]} is more than {samples:,} samples. Lower it, or raise the budget."
            )
    if target is not None and any(type(each) is not Constant for each in schedules):
        raise InputError("target= compares batches at constant steps. Leave out schedule, or give steps= or samples=.")
    if samples and any(isinstance(each, StagedBatch) for each in schedules):
        raise InputError("schedule=staged_batch has no fixed batch to share the samples over. Give steps= instead.")

    config = {
        "problem": problem.settings(), "data": problem.data_settings, "fingerprint": problem.fingerprint,
        "goal": goal or {"steps": first.steps}, "schedule": [repr(each) for each in schedules], "batch": batches,
        "sampling": sampling, "optimizer": first.optimizer.settings(), "seeds": first.seeds, "seed": first.seed,
    }  # fmt: skip
    folder = None if out is None else Path(out)
    if folder:
        require_room(folder, config)
    with disk.claim(folder) if folder else nullcontext(), trial_counter(progress) as bench.show:
        if target is not None:
            study, found = to_target(bench, require_number("target", target, signed=True), batches)
        else:
            batches = batches or (
                [] if samples else [budget.FIRST_BATCH if sampling == "iid" else min(budget.FIRST_BATCH, problem.n)]
            )
            ranked = budget.ranking(bench, schedules or SCHEDULES, batches, steps, samples)
            study, found = ranked[0][0], {"best": ranked[0][1], "ranking": [row for _, row in ranked]}
        found["best"] = found["best"] | {
            "command": train_command(study) if train_command else python_call(study, settings)
        }
        about = {"convex": problem.convex, "f_star": problem.constants.f_star, "smallest_gap": first.smallest_gap}
        summary = {"format_version": FORMAT_VERSION, "command": command, "config": config, **found, "problem": about}
        summary |= {"versions": versions(), "timing": {"seconds": time.perf_counter() - started}}
        tuning = Tuning(pd.DataFrame(bench.trials), disk.plain(summary), folder)
        if folder:
            from sgdstudy.report.tuning import write_tuning_report  # Only a report needs Matplotlib and Jinja.

            tuning.save()
            write_tuning_report(tuning)
    return tuning
