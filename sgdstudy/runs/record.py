"""Turn blocks of per-seed metrics into a run's tables.

Means, errors and sums are taken on the device, and come to the host in one transfer for each block.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sgdstudy.metrics import METRICS, PER_SEED, RUNNING_SUMS, TABLE
from sgdstudy.readings import Readings, Series, to_device_of
from sgdstudy.runs.run import Run

USUAL = [metric.name for metric in TABLE if not metric.optional]
COLUMNS = (
    "samples",
    *(column for name in USUAL for column in ((name, f"{name}_sem") if name in PER_SEED else (name,))),
)
SEED_COLUMNS = (*PER_SEED, *RUNNING_SUMS)

COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3  # Empty columns can then share their memory.

Reduced = dict[tuple[str, str], Series]


def mean_and_error(values: Tensor) -> tuple[Tensor, Tensor]:
    """Over two or more seeds. On a CPU, PyTorch's `var_mean` would take longer than the SGD steps."""
    seeds = values.shape[1]
    if values.is_cpu:
        from sgdstudy.runs.moments import row_moments  # One seed does not wait for Numba.

        mean, scatter = torch.from_numpy(row_moments(values.numpy()))
    else:
        scatter, mean = torch.var_mean(values, 1, correction=seeds - 1)
    return mean, (scatter.clamp(min=0) / (seeds * (seeds - 1))).sqrt()


def best_known(name: str, metrics: dict[str, Series], readings: Readings) -> Tensor | None:
    """ε or s at every update: exact where it was measured, and else the batch's unbiased estimate."""
    updates, exact = len(readings.steps), metrics.get(name)
    known = int(np.searchsorted(exact.steps, readings.steps[-1], side="right")) if exact else 0
    if exact and known == updates:
        return exact.values[:updates]
    if name == "suboptimality" and "suboptimality_estimate" in metrics:
        values = metrics["suboptimality_estimate"].values.clone()
    elif name == "grad_norm_sq" and {"batch_grad_norm_sq", "variance_estimate"} <= metrics.keys():
        second, variance = metrics["batch_grad_norm_sq"].values, metrics["variance_estimate"].values
        values = torch.addcmul(second, to_device_of(readings.factor, second)[:, None], variance, value=-1)
    else:
        return None
    if exact and known:
        values.index_copy_(0, to_device_of(exact.steps[:known] - readings.steps[0], values), exact.values[:known])
    return values


def reduce(metrics: dict[str, Series], readings: Readings, summed: bool = True) -> Reduced:
    """The part of `Record.add` that runs on the device: means and errors, the snapshots' rows, and sums."""
    reduced, snapshots = {}, readings.snapshots
    for name, (steps, values) in metrics.items():
        if values.shape[1] > 1:
            mean, error = mean_and_error(values)
            reduced["steps", name], reduced["steps", f"{name}_sem"] = Series(steps, mean), Series(steps, error)
        else:
            reduced["steps", name] = Series(steps, values[:, 0])
        if len(snapshots) and len(steps) and (name not in METRICS or METRICS[name].per_seed):
            at = np.searchsorted(steps, snapshots).clip(max=len(steps) - 1)
            at = at[steps[at] == snapshots]
            reduced["seeds", name] = Series(steps[at], values.index_select(0, to_device_of(at, values)))

    # Each running sum's increase up to each snapshot in turn, and then to the end of the block.
    edges = [0, *(snapshots - readings.rows.start).tolist(), len(readings.steps)]
    for metric in ("suboptimality", "grad_norm_sq") if len(readings.steps) and summed else ():
        if (best := best_known(metric, metrics, readings)) is not None:
            names = [name for name, (term, _) in RUNNING_SUMS.items() if term == metric]
            weights = to_device_of(np.stack([readings.lr ** RUNNING_SUMS[name][1] for name in names]), best)
            parts = torch.stack([weights[:, a:b] @ best[a:b] for a, b in pairwise(edges)], 1)
            reduced |= {("sums", name): Series(snapshots, part) for name, part in zip(names, parts, strict=True)}
    return reduced


class Record:
    """The rows so far. It grows as needed, so a run of unknown length can use it too."""

    def __init__(self, seeds: int = 1, capacity: int = 1024) -> None:
        self.seeds, self.capacity, self.rows = seeds, capacity, 0
        self.columns: dict[str, np.ndarray] = {}
        self.spare: list[np.ndarray] = []  # Of one large array, whose pages are far cheaper to touch than small ones.
        self.snapshots: dict[int, dict[str, np.ndarray]] = defaultdict(dict)  # By step, then by name.
        self.sums = {name: np.zeros(seeds) for name in RUNNING_SUMS}

    @classmethod
    def of_columns(cls, columns: Mapping[str, Any]) -> "Record":
        """The rows so far of one seed."""
        record = cls()
        for name, values in columns.items():
            record.make_room(len(values))
            record.column(name)[: len(values)], record.rows = np.asarray(values), len(values)
        return record

    def column(self, name: str) -> np.ndarray:
        if name not in self.columns:
            self.spare = self.spare or list(np.empty((len(COLUMNS), self.capacity)))
            self.columns[name] = self.spare.pop(0)
            self.columns[name].fill(np.nan)
        return self.columns[name]

    def make_room(self, rows: int) -> None:
        if rows > self.capacity:
            old, self.capacity = self.columns, 2 * rows
            self.columns, self.spare = {}, []
            for name, values in old.items():
                self.column(name)[: len(values)] = values

    def forget_after(self, row: int) -> None:
        self.rows = min(self.rows, row + 1)
        for values in self.columns.values():
            values[self.rows :] = np.nan

    def add(self, metrics: dict[str, Series], readings: Readings) -> None:
        self.make_room(readings.rows.stop)
        updates = slice(readings.rows.start, readings.rows.start + len(readings.steps))
        self.column("lr")[updates], self.column("batch")[updates] = readings.lr, readings.batch
        reduced = reduce(metrics, readings, summed=bool(self.snapshots) or bool(len(readings.snapshots)))
        tensors = [series.values.reshape(-1) for series in reduced.values()]
        flat = torch.cat(tensors).cpu().numpy() if tensors else np.empty(0)
        unknown = np.full((len(readings.snapshots) + 1, self.seeds), np.nan if len(readings.steps) else 0.0)
        increases: dict[str, np.ndarray] = dict.fromkeys(self.sums, unknown)
        offset = 0
        for (kind, name), (steps, tensor) in reduced.items():
            values = flat[offset : offset + tensor.numel()].reshape(tensor.shape)
            offset += tensor.numel()
            if kind == "steps":
                unbroken = len(steps) and steps[-1] - steps[0] == len(steps) - 1
                self.column(name)[slice(steps[0], steps[-1] + 1) if unbroken else steps] = values
            elif kind == "seeds":
                self.keep(name, steps, values)
            else:
                increases[name] = values
        with np.errstate(all="ignore"):  # A diverging run overflows here.
            for name, increase in increases.items():
                running = self.sums[name] + increase.cumsum(0)
                self.keep(name, readings.snapshots, np.where(readings.snapshots[:, None] > 0, running[:-1], 0.0))
                self.sums[name] = running[-1]
        self.rows = readings.rows.stop

    def keep(self, name: str, steps: np.ndarray, values: np.ndarray) -> None:
        for step, row in zip(steps.tolist(), values.copy(), strict=True):
            self.snapshots[step][name] = row

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        steps: dict[str, Any] = {"step": np.arange(self.rows)}
        empty = pd.Series(np.full(self.rows, np.nan), copy=False)
        steps |= {name: empty if COPIES_ON_WRITE or name in self.columns else empty.copy() for name in COLUMNS}
        steps |= {name: values[: self.rows] for name, values in self.columns.items()}
        done, missing = sorted(step for step in self.snapshots if step < self.rows), np.full(self.seeds, np.nan)
        seeds = {"step": np.repeat(done, self.seeds).astype(int), "replica": np.tile(np.arange(self.seeds), len(done))}
        for name in dict.fromkeys([*SEED_COLUMNS, *(name for row in self.snapshots.values() for name in row)]):
            seeds[name] = np.array([self.snapshots[step].get(name, missing) for step in done]).ravel()
        return pd.DataFrame(steps, copy=False), pd.DataFrame(seeds)

    def restore(self, run: Run, rows: int, sums: dict[str, Tensor]) -> None:
        """Continue after the first `rows` rows of `run`."""
        self.rows, self.sums = rows, {name: value.numpy() for name, value in sums.items()}
        for name in run.steps.columns.drop("step"):
            if not name.startswith("expected_"):
                self.column(name)[:rows] = run.steps[name].to_numpy()[:rows]
        self.column("noise_scale")[np.isnan(self.column("variance"))] = np.nan  # Version 0.1.0 wrote estimates.
        done = run.snapshots[run.snapshots < rows]
        for name in run.seeds.columns.drop(["step", "replica"]):
            self.keep(name, done, run.per_seed(name)[: len(done)])
