"""Every "auto" that depends on cost. Costs are rough nanoseconds of one core, from sizes alone."""

import math
from typing import Any

import numpy as np
import torch

from sgdstudy.data.memory import total_memory
from sgdstudy.errors import InputError
from sgdstudy.plan import MEASURED, SNAPSHOT, Plan
from sgdstudy.problems import Network, Problem
from sgdstudy.steppers.groups import cores_for, padded_size, split
from sgdstudy.steppers.optimizers import PerReplica
from sgdstudy.steppers.torch_stepper import replays

SECOND = 1e9
CHEAP = 5 * SECOND  # Measuring may always cost this much.
BLOCK = 0.5 * SECOND
KERNEL_SPEEDUP = 4  # Of a network, over autograd, whose costs the problem gives.
GPU_SPEEDUP = 50  # Over one core, in arithmetic alone. A consumer card is no faster in float64.
# What the host spends on a step, however fast the device is.
MODULE_CALL, TORCH_STEP, OWN_OPTIMIZER, LIGHTNING_STEP, GRAPH_REPLAY = 5e5, 2e5, 3e5, 2e6, 5e3
MOST_SNAPSHOTS = 64
MOST_STEPS = 10**8


def step_cost(problem: Problem, batch: np.ndarray | int) -> np.ndarray:
    """One update of one replica."""
    return np.asarray(batch) * problem.sample_cost + problem.size + (MODULE_CALL if problem.looped else 30)


def default_steps(problem: Problem) -> int:
    """Small data is learnt early."""
    return 10_000 if problem.convex else 500 if problem.slow and problem.n < 5000 else 2_000


def default_seeds(problem: Problem) -> int:
    """32, or fewer where a default run would otherwise be slow."""
    each = default_steps(problem) * step_cost(problem, 64) + 6 * problem.exact_cost
    budget = (120 if problem.convex else 10 if problem.slow else 20) * SECOND
    return next((seeds for seeds in (32, 16, 8, 4) if seeds * each <= budget), 4 if each < budget else 2)


def spaced(count: int, last: int) -> np.ndarray:
    """At most `count` of 0 … last, both among them: some evenly spaced, and the rest on a log scale."""
    if count > last:
        return np.arange(last + 1)
    even = np.linspace(0, last, max(2, count // 2))
    logs = np.geomspace(last ** (1 / count), last, count - len(even), endpoint=False)
    return np.unique(np.concatenate([even, logs]).round().astype(int))


def rows_to_keep(problem: Problem, batch: np.ndarray, replicas: int, every: int | None) -> np.ndarray:
    """`Plan.keep`. With no `every`, measuring costs about as much as training, or is cheap."""
    steps = len(batch)
    if every is None:
        training = step_cost(problem, batch).sum()
        budget = training / 2 if problem.looped else max(CHEAP / replicas, training)
        affordable = int(budget / problem.exact_cost)
        measured = spaced(affordable if affordable > steps else int(np.clip(affordable, 6, 400)), steps)
    else:
        measured = np.append(np.arange(0, steps, every), steps)
    keep = np.zeros(steps + 1, np.uint8)
    keep[measured] = MEASURED
    keep[measured[spaced(MOST_SNAPSHOTS, len(measured) - 1)]] = SNAPSHOT
    return keep


def work(problem: Problem, plan: Plan, replicas: int) -> np.ndarray:
    """What each row would take one CPU core, the same on any device."""
    return replicas * (np.append(step_cost(problem, plan.batch), 0) + (plan.keep > 0) * problem.exact_cost)


def planned_time(study: Any) -> np.ndarray:
    """Of each row. A GPU speeds up the arithmetic, but not the calls that start it."""
    problem, on_gpu = study.problem, study.device.type == "cuda"
    if study.loop == "plain":
        calls = LIGHTNING_STEP
    elif replays(problem, study.optimizer, study.device):
        calls = GRAPH_REPLAY
    elif isinstance(study.optimizer, PerReplica):
        calls = TORCH_STEP + study.replicas * OWN_OPTIMIZER
    else:
        calls = 0 if study.kernel else TORCH_STEP
    if study.kernel and not problem.convex:
        return study.work / KERNEL_SPEEDUP
    if not on_gpu:
        return study.work + calls
    module_calls = 1 + (study.plan.keep > 0) * problem.n / problem.tile(1)[1] if problem.looped else 0
    return study.work / GPU_SPEEDUP + calls + study.replicas * module_calls * MODULE_CALL


def curve_budget(wanted: bool | str, cost: np.ndarray, stored: bool) -> float:
    """What the expected curve may cost. "auto" allows 3 s for a run with a folder, and else a tenth of the run."""
    if wanted != "auto":
        return math.inf if wanted else 0.0
    return 3 * SECOND if stored else max(0.03 * SECOND, cost.sum() / 10)


def curvature_steps(problem: Problem, work: np.ndarray) -> list[int]:
    """Where a network's L is estimated again. Each estimate costs about 60 gradients, so a short run gets fewer."""
    if not isinstance(problem, Network):
        return []
    affordable = max(1, int(0.05 * work.sum() / (60 * problem.curvature_rows * problem.sample_cost)))
    return sorted({math.ceil(share * (len(work) - 1)) for share in (1.0, 0.2, 0.02)[:affordable]})


def block_ends(cost: np.ndarray, readings: np.ndarray, device: torch.device) -> list[int]:
    """Where each block stops: soon enough for progress to show, and before its readings outgrow memory."""
    by_memory = readings / (2**25 if device.type == "cuda" else 2**21)
    blocks = np.cumsum(np.maximum(cost / BLOCK, by_memory)).astype(np.int64)
    ends = 1 + np.flatnonzero(np.diff(blocks, prepend=0)[:-2])
    return [*ends.tolist(), len(cost)]


def replica_bytes(study: Any, batch: int) -> float:
    """The working memory of one replica: copies of θ, and a batch with its activations."""
    problem = study.problem
    if study.kernel:
        return 8 * 10 * padded_size(problem, study.dtype)
    row = problem.X.size / problem.n + problem.sample_width + problem.sample_gradient + 8
    return 8 * (10 * problem.size + (0 if problem.looped else batch * row))


def pass_bytes(problem: Problem, batch: int) -> float:
    """Of one batch's activations, which replicas that take turns share."""
    return 16 * batch * (problem.sample_width + problem.sample_gradient + 8)


def replica_groups(study: Any, replicas: int) -> list[range]:
    """The replicas of each stepper."""
    if study.device.type != "cuda":
        # PyTorch's small operations would only queue for the GIL, so they get one group and its threads.
        return split(replicas, cores_for(study.problem, replicas) if study.kernel else 1)
    batch, device = int(study.plan.batch.max()), study.placed.device  # What is free is read after the upload.
    each = replica_bytes(study, batch)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    least = (each + (pass_bytes(study.problem, batch) / 2 if study.problem.looped else 0)) * study.dtype.itemsize / 8
    if least > free:
        raise InputError(
            f"One seed with batch={batch:,} and {study.problem.size:,} parameters needs about {least / 1e9:,.2g} GB, "
            f"and the GPU has {free / 1e9:,.2g} GB free beside the data. Lower batch, or use device=cpu."
        )
    return split(replicas, math.ceil(replicas * each / (free / 2)))


def host_bytes(study: Any, batch: int) -> float:
    """A GPU's seeds leave only their weights and tables on the host."""
    tables = 8 * (100 * study.steps + 80 * study.seeds * min(study.steps + 1, MOST_SNAPSHOTS))
    if study.device.type != "cpu":
        return tables + study.seeds * 16 * study.problem.size
    return tables + study.seeds * replica_bytes(study, batch) + pass_bytes(study.problem, batch)


def require_fit(study: Any, batch: int) -> None:
    needed, limit = host_bytes(study, batch), 0.8 * total_memory()
    if needed > limit or study.steps > MOST_STEPS:
        raise InputError(
            f"steps={study.steps:,} with seeds={study.seeds:,}, batch={batch:,} and {study.problem.size:,} parameters "
            f"needs about {needed / 1e9:,.0f} GB. A run may take {limit / 1e9:,.0f} GB of the memory here, "
            f"and {MOST_STEPS:,} steps. Lower steps, seeds or batch."
        )
