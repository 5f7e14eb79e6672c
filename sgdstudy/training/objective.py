"""Know an objective by what it computes. Names say nothing of a loss's options or of frozen weights."""

import numpy as np
import torch
from torch import Tensor

from sgdstudy.problems import Problem
from sgdstudy.problems.architectures import seeded
from sgdstudy.problems.base import norm_sq
from sgdstudy.runs.run import Run

ROWS = 256
DISTANCES = (0.1, 1.0, 4.0)  # From θ_0, in units of its own size.
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-9}  # What another machine may round differently.


def probes(problem: Problem, dtype: torch.dtype) -> list[list[float]]:
    """F and mean ‖∇f_i‖² on some rows, at fixed random points around θ_0."""
    placed = problem.to(torch.device("cpu"), dtype)
    start = placed.initial()
    noise = np.random.default_rng(0).standard_normal((len(DISTANCES), problem.size)) * np.array(DISTANCES)[:, None]
    points = start + torch.from_numpy(noise).to(dtype) * (start.square().mean().sqrt().item() or 1.0)
    rows = torch.linspace(0, problem.n - 1, min(problem.n, ROWS)).long().expand(len(points), -1)
    with seeded(0):
        moments = placed.moments(points, rows)
    return torch.stack([moments.loss, moments.norm_sq + norm_sq(moments.gradient)], 1).tolist()


def difference(placed: Problem, run: Run, found: list[list[float]] | None, end: Tensor | None) -> str | None:
    """What `placed` computes differently from the objective of `run`, whose first seed finished at `end`."""
    tolerance = TOLERANCE[placed.dtype]
    for row, theta in ((0, placed.initial()), (-1, end)):
        if theta is None:
            continue
        exact = placed.exact(theta.to(placed.device, placed.dtype).repeat(2, 1))[1]
        for name in ("loss", "variance"):
            old, (new, again) = run.per_seed(name)[:, 0], exact[name].tolist()
            allowed = tolerance * (abs(old[0]) + 10 * abs(old[row]))
            repeats = abs(new - again) <= allowed / 100  # A module that draws random numbers does not.
            if repeats and abs(new - old[row]) > allowed:
                return f"at step {run.snapshots[row]:,} its {name} is {old[row]:.6g}, and this one's is {new:.6g}"
    if found and (stored := run.info.problem.probes):
        old, new = (np.nan_to_num(np.array(each, dtype=float), posinf=0, neginf=0) for each in (stored, found))
        if not np.allclose(old, new, rtol=20 * tolerance, atol=tolerance * abs(old[0])):
            return "away from θ_0 it has other values or gradients"
    return None
