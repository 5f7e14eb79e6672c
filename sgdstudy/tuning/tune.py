"""`tune`: what to use on a problem, found by search and confirmed on fresh seeds."""

import math
import time
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgdstudy.errors import InputError, require_choice, require_integer, require_number
from sgdstudy.problems import Problem
from sgdstudy.runs import disk
from sgdstudy.runs.journal import Journal
from sgdstudy.runs.summary import FORMAT_VERSION, versions
from sgdstudy.runs.tuning import Tuning, require_room
from sgdstudy.schedules import AUTO, Constant, Cosine, Custom, Inverse, Linear, Schedule, Sqrt, Staged, StagedBatch
from sgdstudy.training.describe import search_settings
from sgdstudy.training.progress import trial_counter
from sgdstudy.training.study import Study, as_schedule
from sgdstudy.training.trials import GAP, HELDOUT_LOSS, trial
from sgdstudy.tuning import budget
from sgdstudy.tuning.bench import Bench, Row
from sgdstudy.tuning.target import Race, critical_batch

RANKINGS = {"gap": GAP, HELDOUT_LOSS: HELDOUT_LOSS}
SCHEDULES = (Constant(), Inverse(), Sqrt(), Staged(), Cosine(), Linear())


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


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


def to_target(bench: Bench, target: float, batches: list[Any]) -> Row:
    level = level_of(bench, target)
    found = Race(bench, level).run(batches)
    critical, rows = critical_batch(found), []
    for study, steps, resampled in found:
        row = bench.outcome(study, bench.on_fresh_seeds(study))
        rows.append(row | {"steps_interval": np.ceil(np.percentile(resampled, [2.5, 97.5])), "crossing": steps})
    best = min(range(len(found)), key=lambda i: abs(math.log(found[i].study.batch / critical["value"])))
    return {"best": rows[best], "target_gap": level, "critical_batch": critical, "batches": rows}


def metric_for(rank_by: str, problem: Problem, target: float | None) -> str:
    if require_choice("rank_by", rank_by, RANKINGS) == HELDOUT_LOSS:
        if not problem.heldout_data:
            raise InputError("rank_by=heldout_loss needs held-out rows. Set data.holdout, or in Python give heldout=.")
        if target is not None:
            raise InputError("target= is a training loss, so rank_by=heldout_loss has no effect on it. Leave one out.")
    return RANKINGS[rank_by]


def tune(
    problem: Problem,
    *,
    steps: int | str = AUTO,
    samples: int | None = None,
    epochs: float | None = None,
    target: float | None = None,
    schedule: Schedule | Sequence[Schedule] | None = None,
    batch: int | str | Sequence[int | str] | None = None,
    rank_by: str = "gap",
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
    schedules = [as_schedule(each) for each in listed(schedule)]
    bench = Bench(problem, settings, command=train_command, named=bool(schedules))
    first, *_ = [bench.study(Constant(), each, steps) for each in batches or [1]]  # Bad settings are refused at once.
    bench.metric = metric_for(rank_by, problem, target)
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

    config = search_settings(first) | {
        "goal": goal or {"steps": first.steps},
        "schedule": [each.formula() if isinstance(each, Custom) else repr(each) for each in schedules],
        "batch": batches,
        "rank_by": rank_by,
    }
    summary = {"format_version": FORMAT_VERSION, "command": command, "config": config}
    summary["problem"] = {
        "convex": problem.convex,
        "f_star": problem.constants.f_star,
        "smallest_gap": first.smallest_gap,
    }

    def search() -> Row:
        if target is not None:
            return to_target(bench, require_number("target", target, signed=True), batches)
        usual = budget.FIRST_BATCH if sampling == "iid" else min(budget.FIRST_BATCH, problem.n)
        rows = budget.ranking(bench, schedules or SCHEDULES, batches or ([] if samples else [usual]), steps, samples)
        return {"best": rows[0], "ranking": rows}

    def result(found: Row) -> Tuning:
        whole = summary | found | {"versions": versions(), "timing": {"seconds": time.perf_counter() - started}}
        return Tuning(pd.DataFrame(bench.trials), disk.plain(whole), None if out is None else Path(out))

    with trial_counter(progress) as bench.show:
        if out is None:
            return result(search())
        from sgdstudy.report.tuning import write_tuning_report  # Only a report needs Matplotlib and Jinja.

        require_room(Path(out), config)
        with disk.claim(Path(out)):
            bench.journal = Journal(Path(out), config)
            with bench.journal.searching():
                tuning = result(search())
            tuning.save()
            bench.journal.discard()
            write_tuning_report(tuning)
    return tuning
