"""Turn blocks of per-seed readings into a run's tables.

Means, errors and sums are taken on the device, and come to the host in one transfer for each block.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sgdstudy.compiled import compiled
from sgdstudy.readings import Readings, Series, beside, noise_scale
from sgdstudy.runs.run import METRICS, PER_SEED, RUNNING_SUMS, Run
from sgdstudy.steppers.plan import CHECKPOINT, Plan

COLUMNS = ("samples", *(c for m in METRICS for c in ((m, f"{m}_sem") if m in PER_SEED else (m,))))
SEED_COLUMNS = (*PER_SEED, *RUNNING_SUMS)

Reduced = dict[tuple[str, str], Series]


@compiled
def row_moments(values: np.ndarray) -> np.ndarray:
    """Each row's mean and Σ(x − mean)², about its first entry so that equal seeds give exactly 0."""
    out = np.empty((2, len(values)))
    for i in range(len(values)):
        total = squares = 0.0
        for j in range(values.shape[1]):
            offset = values[i, j] - values[i, 0]
            total, squares = total + offset, squares + offset * offset
        out[0, i], out[1, i] = (
            values[i, 0] + total / values.shape[1],
            squares - total * total / values.shape[1],
        )
    return out


def mean_and_error(values: Tensor) -> tuple[Tensor, Tensor]:
    """Over the seeds. On a CPU, PyTorch's `var_mean` would take longer than the SGD steps."""
    seeds = values.shape[1]
    if values.is_cpu:
        mean, scatter = torch.from_numpy(row_moments(values.numpy()))
    else:
        scatter, mean = torch.var_mean(values, 1, correction=seeds - 1)
    return mean, (scatter.clamp(min=0) / (seeds * (seeds - 1) or torch.nan)).sqrt()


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
        values = torch.addcmul(second, beside(readings.factor, second)[:, None], variance, value=-1)
    else:
        return None
    if exact and known:
        values.index_copy_(0, beside(exact.steps[:known] - readings.steps[0], values), exact.values[:known])
    return values


class Record:
    def __init__(self, plan: Plan, seeds: int, samples: np.ndarray) -> None:
        """`samples` counts the per-sample gradients that each update evaluates."""
        self.plan, self.seeds, self.rows = plan, seeds, 0
        self.checkpoints = plan.kept(CHECKPOINT)
        self.table = np.full((len(COLUMNS), plan.steps + 1), np.nan)
        self.columns = dict(zip(COLUMNS, self.table, strict=True))
        self.columns["lr"][:-1], self.columns["batch"][:-1] = plan.lr, plan.batch
        self.columns["samples"][:] = np.concatenate([[0], np.cumsum(samples)])
        self.per_seed = {name: np.full((len(self.checkpoints), seeds), np.nan) for name in SEED_COLUMNS}
        self.sums = {name: np.zeros(seeds) for name in RUNNING_SUMS}

    def reduce(self, metrics: dict[str, Series], readings: Readings, stop: int) -> Reduced:
        """The part of `add` that runs on the device."""
        reduced = {}
        here = self.checkpoints[(self.checkpoints >= self.rows) & (self.checkpoints < stop)]
        for name, (steps, values) in metrics.items():
            mean, error = mean_and_error(values)
            reduced["mean", name], reduced["mean", f"{name}_sem"] = Series(steps, mean), Series(steps, error)
            at = here[here <= steps[-1]] if len(steps) else steps
            reduced["seeds", name] = Series(at, values.index_select(0, beside(np.searchsorted(steps, at), values)))

        # Each running sum's increase up to each checkpoint in turn, and then to the end of the block.
        edges = [0, *(here - self.rows).tolist(), len(readings.steps)]
        for metric in ("suboptimality", "grad_norm_sq") if len(readings.steps) else ():
            if (best := best_known(metric, metrics, readings)) is not None:
                names = [name for name, (summed, _) in RUNNING_SUMS.items() if summed == metric]
                weights = beside(np.stack([readings.lr ** RUNNING_SUMS[name][1] for name in names]), best)
                parts = torch.stack([weights[:, a:b] @ best[a:b] for a, b in pairwise(edges)], 1)
                reduced |= {("sums", name): Series(here, part) for name, part in zip(names, parts, strict=True)}
        return reduced

    def add(self, metrics: dict[str, Series], readings: Readings, stop: int) -> None:
        """Take in rows `self.rows` … stop − 1."""
        reduced = self.reduce(metrics, readings, stop)
        tensors = [series.values for series in reduced.values()]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu().numpy() if tensors else np.empty(0)
        first, last = np.searchsorted(self.checkpoints, [self.rows, stop])
        increases = {
            name: np.full((last - first + 1, self.seeds), np.nan if len(readings.steps) else 0.0) for name in self.sums
        }
        offset = 0
        for (kind, name), (steps, tensor) in reduced.items():
            values = flat[offset : offset + tensor.numel()].reshape(tensor.shape)
            offset += tensor.numel()
            if kind == "mean":
                self.columns[name][steps] = values
            elif kind == "seeds":
                self.per_seed[name][np.searchsorted(self.checkpoints, steps)] = values
            else:
                increases[name] = values
        with np.errstate(all="ignore"):  # A diverging run overflows here.
            for name, increase in increases.items():
                running = self.sums[name] + increase.cumsum(0)
                self.per_seed[name][first:last], self.sums[name] = running[:-1], running[-1]
                self.per_seed[name][0] = 0.0
            signal = self.columns["grad_norm_sq"][self.rows : stop]
            self.columns["noise_scale"][self.rows : stop] = noise_scale(
                self.columns["variance"][self.rows : stop], signal
            )
        self.rows = stop

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        steps = pd.DataFrame(self.table[:, : self.rows].T, columns=list(COLUMNS), copy=False)
        steps.insert(0, "step", np.arange(self.rows))
        done = self.checkpoints[self.checkpoints < self.rows]
        index = {"step": np.repeat(done, self.seeds), "replica": np.tile(np.arange(self.seeds), len(done))}
        return steps, pd.DataFrame(index | {name: v[: len(done)].ravel() for name, v in self.per_seed.items()})

    def restore(self, run: Run, rows: int, sums: dict[str, Tensor]) -> None:
        """Continue after the first `rows` rows of `run`, whose checkpoints there are this plan's."""
        self.rows, self.sums = rows, {name: value.numpy() for name, value in sums.items()}
        self.table[:, :rows] = run.steps[list(COLUMNS)].to_numpy()[:rows].T
        self.columns["noise_scale"][np.isnan(self.columns["variance"])] = np.nan  # Version 0.1.0 wrote estimates.
        done = np.searchsorted(self.checkpoints, rows)
        for name, values in self.per_seed.items():
            values[:done] = run.per_seed(name)[:done]
