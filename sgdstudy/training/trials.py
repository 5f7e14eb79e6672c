"""A trial: some seeds at one step size, with only the measurements that a search needs, and no Trainer."""

import hashlib
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from sgdstudy.errors import InputError
from sgdstudy.plan import MEASURED, SNAPSHOT
from sgdstudy.steppers.groups import ReplicaGroups
from sgdstudy.training import devices, sizing

if TYPE_CHECKING:
    from sgdstudy.training.study import Study

GAP, AVERAGED = "suboptimality", "averaged_suboptimality"
HELDOUT_LOSS = "heldout_loss"
HELDOUT = (HELDOUT_LOSS, "heldout_accuracy")
BLOWN_UP = 1e9  # Times the first loss. A step that later shrinks may come back from less.
WORTH_A_LOOK = 0.1 * sizing.SECOND  # A longer trial is checked early for a divergence.
Curves = dict[str, np.ndarray]  # Each metric as [measured steps, seeds].


def measurements(
    study: "Study", seed: int, seeds: int, at: np.ndarray, level: int, ends: np.ndarray
) -> Generator[Curves, None, None]:
    """The exact metrics of each block in turn. It stops early if a seed diverges."""
    keep = np.zeros(study.steps + 1, np.uint8)
    keep[at] = level
    plan = replace(study.plan, sampler=replace(study.sampler, seed=seed), keep=keep)
    problem, replicas = study.problem, 1 if study.full else seeds
    cost = np.append(sizing.step_cost(problem, plan.batch), 0) * replicas
    if cost.sum() > WORTH_A_LOOK:
        ends = np.append(ends, [study.steps // 16 + 1, study.steps // 4 + 1])
    ends = np.union1d(ends, sizing.block_ends(cost, np.full(len(cost), 4 * seeds), study.device)).astype(int)
    limit = BLOWN_UP * max(abs(problem.constants.initial_loss or 1.0), abs(problem.constants.f_star))
    with devices.running_on(study.device):
        ranges = sizing.replica_groups(study, replicas)
        groups = ReplicaGroups(problem, plan, study.optimizer, ranges, study.device, study.dtype, seeds)
        with groups.working():
            for start, stop in zip([0, *ends.tolist()], ends.tolist(), strict=False):
                series = groups.advance(range(start, stop)).series
                if "batch_loss" in series and not series["batch_loss"].values[-1].abs().max() < limit:
                    return
                if GAP in series:
                    exact = series[GAP].steps
                    yield {
                        name: each.values.cpu().numpy().copy()
                        for name, each in series.items()
                        if np.array_equal(each.steps, exact)
                    }


class Goal(NamedTuple):
    """A trial ends at `past` times the step at which the seeds' mean of `metric` falls to `level`."""

    metric: str
    level: float
    past: float

    def is_met(self, at: np.ndarray, curves: Curves) -> bool:
        return bool(at[len(curves[GAP]) - 1] >= self.past * crossing(at, curves[self.metric].mean(1), self.level))


def crossing(at: np.ndarray, gaps: np.ndarray, level: float) -> float:
    """The step at which the gaps fall to `level`, or infinity. A falling fit keeps a lucky dip from counting."""
    logs = isotonic_regression(np.log(gaps.clip(max=1e100)), increasing=False).x
    if not len(below := np.flatnonzero(logs <= math.log(level))):
        return math.inf
    pair = [below[0], max(0, below[0] - 1)]
    return max(1.0, float(np.interp(math.log(level), logs[pair], at[pair])))


def trial(
    study: "Study",
    seed: int,
    seeds: int,
    at: np.ndarray | None = None,
    snapshots: bool = False,
    goal: Goal | None = None,
) -> Curves:
    """The metrics at the steps `at`, which end with the last. The gap is infinite after a divergence.

    `snapshots` adds the averaged iterate and held-out metrics. A trial that the study's journal has is not run again.
    """
    at = np.array([study.steps]) if at is None else at
    if study.journal is None:
        return run_trial(study, seed, seeds, at, snapshots, goal)
    key = hashlib.sha256(repr((seed, seeds, snapshots, goal, study.full, at.tolist())).encode())
    for array in (study.plan.lr, study.plan.batch):
        key.update(array.tobytes())
    if (curves := study.journal.trials.get(key.hexdigest())) is None:
        study.journal.add(key.hexdigest(), curves := run_trial(study, seed, seeds, at, snapshots, goal))
    return curves


def run_trial(study: "Study", seed: int, seeds: int, at: np.ndarray, snapshots: bool, goal: Goal | None) -> Curves:
    looks = 1 + at[3::4] if goal else at[:0]
    wanted = [GAP, *([AVERAGED] if snapshots and study.problem.convex else [])]
    curves: Curves = {name: np.empty((0, seeds)) for name in wanted}
    with closing(measurements(study, seed, seeds, at, SNAPSHOT if snapshots else MEASURED, looks)) as blocks:
        for block in blocks:
            if not study.problem.convex and (block[GAP] < -study.smallest_gap).any():
                f_star = study.problem.constants.f_star
                raise InputError(f"The loss falls below problem.f_star={f_star:g}, so gaps rank nothing. Lower it.")
            for name in wanted:
                block[name] = np.where(np.isfinite(block[name]), np.maximum(block[name], study.smallest_gap), np.inf)
            for name in block.keys() & {*wanted, *HELDOUT}:
                curves[name] = np.vstack([curves.get(name, np.empty((0, seeds))), block[name]])
            if goal and goal.is_met(at, curves):
                return curves
    lost = np.full((len(at) - len(curves[GAP]), seeds), np.inf)
    return {name: np.vstack([values, lost]) for name, values in curves.items()}


def last_values(curves: Curves, metric: str) -> np.ndarray:
    """Each seed's last value, which is infinite after a divergence."""
    return curves[metric][-1] if np.isfinite(curves[GAP]).all() else np.full(curves[GAP].shape[1], np.inf)
