"""Decide whether a folder's run is the one asked for, and continue it if so."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.metrics import METRICS
from sgdstudy.plan import MEASURED, SNAPSHOT
from sgdstudy.runs import folder as files
from sgdstudy.runs.ownership import has_rows, in_the_way
from sgdstudy.runs.record import COLUMNS, SEED_COLUMNS
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import FINISHED, Summary
from sgdstudy.training import objective
from sgdstudy.training.describe import measure_settings
from sgdstudy.training.study import Study

# These follow the horizon. Where `steps` grows, the step sizes themselves are compared instead.
FOLLOW_STEPS = ("schedule.stages", "schedule.horizon", "schedule.offset")
WAY_OUT = "Choose another folder, or repeat the settings in its summary.json."


@dataclass
class Earlier:
    """The run that a folder holds. With no checkpoint it starts again."""

    run: Run
    folder: Path

    @cached_property
    def checkpoint(self) -> dict[str, Any] | None:
        return files.load_checkpoint(self.folder)

    def rows_done(self, steps: int) -> int:
        """Row T is redone only if the run goes on beyond it."""
        assert self.checkpoint is not None
        complete = self.checkpoint["step"] == steps == len(self.run.steps) - 1
        return steps + 1 if complete else self.checkpoint["step"]

    def carry_over(self, study: Study, summary: Summary) -> None:
        """The rows that are done stay measured where they were, whatever a longer run would have chosen."""
        if self.checkpoint is None:
            return
        run, rows = self.run, self.checkpoint["step"]
        if rows > len(run.steps):
            raise InputError(
                f"The checkpoint in {run.folder} is at step {rows:,}, beyond the tables beside it. "
                "Delete the checkpoint to run again from step 0, or choose another folder."
            )
        keep, exact = study.plan.keep.copy(), run.steps[["loss", "grad_norm_sq", "variance"]].notna().any(axis=1)
        keep[:rows] = np.where(exact.to_numpy()[:rows], MEASURED, 0)
        keep[run.snapshots[run.snapshots <= rows]] = SNAPSHOT
        study.plan = replace(study.plan, keep=keep)
        summary.config.measure.pop("steps", None)
        summary.config.measure |= measure_settings(study)
        summary.curvature, summary.lr_taken = run.info.curvature, run.info.lr_taken
        summary.seconds += run.info.seconds


def stored_summary(folder: Path) -> Summary | None:
    """That of the folder's run, if it has saved a step."""
    with suppress(InputError):  # What is wrong with the folder is said later.
        if (folder / files.SUMMARY).exists() and has_rows(folder):
            return files.read_summary(folder)
    return None


def identity(summary: Summary) -> dict[str, Any]:
    """What fixes a run's numbers. The data counts by its content, not by its path."""
    settings = {
        key: value for key, value in summary.config.flat().items() if key.split(".")[0] not in ("data", "device")
    }
    while settings["schedule"] == "staged" and settings["schedule.stages"][:1] == [0]:  # Up to version 0.2.0.
        settings |= {"schedule.lr": settings["schedule.lr"] / 2, "schedule.stages": settings["schedule.stages"][1:]}
    return settings | {"the data's fingerprint": summary.data.fingerprint}


def same(old: Any, new: Any) -> bool:
    """An automatic step size may differ in its last digits on another machine."""
    both_floats = isinstance(old, float) and isinstance(new, float)
    return math.isclose(old, new, rel_tol=1e-9) if both_floats else old == new


def earlier_run(folder: Path, study: Study, summary: Summary) -> Earlier | None:
    """The run in `folder`, if there is one. Any but this study's, or a shorter one's, is refused."""
    if not (folder / files.SUMMARY).exists():
        return None
    run = files.load_run(folder)
    if run.steps.empty:  # It never saved a step, so there is nothing to resume or to lose.
        return None
    for name, table, usual in (("steps", run.steps, COLUMNS), ("seeds", run.seeds, SEED_COLUMNS)):
        added = table.columns.drop(["step", "replica", *usual], errors="ignore")
        unknown = [each for each in added if each.removesuffix("_sem") not in METRICS and "expected_" not in each]
        if unknown or not set(usual) <= set(table):
            raise in_the_way(folder / f"{name}.parquet", "its columns are not those that sgdstudy wrote")
    require_same_settings(folder, run, study, summary)
    earlier = Earlier(run, folder)
    if not study.problem.built_in:
        require_same_objective(folder, earlier, study, summary)
    return earlier


def require_same_settings(folder: Path, run: Run, study: Study, summary: Summary) -> None:
    old, new = identity(run.info), identity(summary)
    # The rows that "auto" measures depend on the horizons that the run has had.
    skipped = {"measure.steps"} | (set() if run.info.config.meters_left_out else {"measure.without"})
    if study.every is None and old["measure.every"] in (1, "checkpoints"):
        skipped.add("measure.every")
    if run.info.problem.probes and not study.problem.built_in:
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


def require_same_objective(folder: Path, earlier: Earlier, study: Study, summary: Summary) -> None:
    run, checkpoint = earlier.run, earlier.checkpoint
    end = checkpoint["groups"][0]["theta"][0] if checkpoint and run.status == FINISHED else None
    if run.info.problem.parameters != study.problem.size:
        reason: str | None = f"it has {run.info.problem.parameters:,} parameters"
    else:
        reason = objective.difference(study.problem.to(study.device, study.dtype), run, summary.problem.probes, end)
    if reason:
        raise InputError(f"{folder} holds a run on another objective: {reason}. Choose another folder.")
