"""Decide whether a folder's run is the one asked for, and continue it if so."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.runs import folder as files
from sgdstudy.runs.disk import plain
from sgdstudy.runs.ownership import in_the_way
from sgdstudy.runs.record import COLUMNS, SEED_COLUMNS
from sgdstudy.runs.run import Run, flatten
from sgdstudy.steppers.plan import CHECKPOINT, MEASURED
from sgdstudy.training import objective
from sgdstudy.training.study import Study

# These follow the horizon. Where `steps` grows, the step sizes themselves are compared instead.
FOLLOW_STEPS = ("schedule.stages", "schedule.horizon", "schedule.offset")
WAY_OUT = "Choose another folder, or repeat the settings in its summary.json."


def identity(summary: dict[str, Any]) -> dict[str, Any]:
    """What fixes a run's numbers. The data counts by its content, not by its path."""
    config = {key: value for key, value in summary["config"].items() if key not in ("data", "device")}
    return flatten(plain(config)) | {"the data's fingerprint": summary["data"]["fingerprint"]}


def same(old: Any, new: Any) -> bool:
    """An automatic step size may differ in its last digits on another machine."""
    both_floats = isinstance(old, float) and isinstance(new, float)
    return math.isclose(old, new, rel_tol=1e-9) if both_floats else old == new


def earlier_run(folder: Path, study: Study, summary: dict[str, Any]) -> Run | None:
    """The run in `folder`, if there is one. Any but this study's, or a shorter one's, is refused."""
    if not (folder / files.SUMMARY).exists():
        return None
    run = files.load_run(folder)
    if run.steps.empty:  # It never saved a step, so there is nothing to resume or to lose.
        return None
    for name, table, known in (("steps", run.steps, COLUMNS), ("seeds", run.seeds, SEED_COLUMNS)):
        if {column for column in table if not column.startswith("expected_")} - {"replica"} != {"step", *known}:
            raise in_the_way(folder / f"{name}.parquet", "its columns are not those that sgdstudy wrote")
    old, new = identity(run.summary), identity(summary)
    # The rows that "auto" measures depend on the horizons that the run has had.
    skipped = {"measure.steps"}
    if study.every is None and old["measure.every"] in (1, "checkpoints"):
        skipped.add("measure.every")
    if run.summary["problem"].get("probes") and not study.problem.built_in:
        skipped |= {"problem.module", "problem.loss"}
    if new["steps"] > old["steps"]:
        skipped |= {"steps", *FOLLOW_STEPS}
    for key in sorted({*old, *new} - skipped, key=lambda key: (key.startswith(("schedule.", "measure")), key)):
        if not same(old.get(key), new.get(key)):
            raise InputError(
                f"{folder} holds a run with {key}={old.get(key)!s:.80}, and this one has "
                f"{key}={new.get(key)!s:.80}. {WAY_OUT}"
            )
    done, plan = run.steps[["lr", "batch"]].dropna().to_numpy(), study.plan
    if not np.allclose(done, np.column_stack([plan.lr, plan.batch])[: len(done)], rtol=1e-9, atol=0):
        raise InputError(
            f"{folder} holds a run with other step sizes or batches: the schedule differs, or depends on "
            f"the horizon (steps={old['steps']} there, {new['steps']} here). {WAY_OUT}"
        )
    if not study.problem.built_in:
        require_same_objective(folder, run, study, summary["problem"]["probes"])
    return run


def require_same_objective(folder: Path, run: Run, study: Study, probes: list[list[float]]) -> None:
    checkpoint = files.load_checkpoint(folder) if run.status == "finished" else None
    end = checkpoint["groups"][0]["theta"][0] if checkpoint else None
    if run.summary["problem"]["parameters"] != study.problem.size:
        reason: str | None = f"it has {run.summary['problem']['parameters']:,} parameters"
    else:
        reason = objective.difference(study.problem.to(study.device, study.dtype), run, probes, end)
    if reason:
        raise InputError(f"{folder} holds a run on another objective: {reason}. Choose another folder.")


def keep_earlier_rows(study: Study, run: Run, rows: int) -> None:
    """The rows that are done stay measured where they were, whatever a longer run would have chosen."""
    if rows > len(run.steps):
        raise InputError(
            f"The checkpoint in {run.folder} is at step {rows:,}, beyond the tables beside it. "
            "Delete the checkpoint to run again from step 0, or choose another folder."
        )
    keep = study.plan.keep.copy()
    keep[:rows] = np.where(run.steps["loss"].notna().to_numpy()[:rows], MEASURED, 0)
    keep[run.checkpoints[run.checkpoints <= rows]] = CHECKPOINT
    study.plan = replace(study.plan, keep=keep)
