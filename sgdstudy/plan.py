"""Everything about a run that is fixed before it starts, as arrays over the steps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sgdstudy.metrics import MOST_POINTS
from sgdstudy.sampling import Sampler

MEASURED, SNAPSHOT = 1, 2


@dataclass(frozen=True)
class Plan:
    """`lr` and `batch` have an entry for each update 0 … T − 1, and `keep` for each row 0 … T.

    `keep` is 0, MEASURED (exact metrics), or SNAPSHOT (also per-seed rows, the averaged iterate
    and held-out metrics).
    """

    sampler: Sampler
    lr: np.ndarray
    batch: np.ndarray
    keep: np.ndarray

    @property
    def steps(self) -> int:
        return len(self.lr)

    @cached_property
    def position(self) -> np.ndarray:
        """The samples drawn before each row."""
        return np.concatenate([[0], np.cumsum(self.batch)])

    @cached_property
    def factor(self) -> np.ndarray:
        return self.sampler.factor(self.batch)

    @cached_property
    def checked(self) -> np.ndarray:
        """The updates at which the weights' move is measured, to be compared with `lr`."""
        return np.unique([0, self.steps // 2, self.steps - 1])

    @property
    def thinning(self) -> int:
        """Loggers get one step in this many."""
        return -(-self.steps // MOST_POINTS)

    @cached_property
    def logged(self) -> np.ndarray:
        """The rows for loggers: those of `thinning`, the last two, the snapshots, and the measured ones if few."""
        logged = self.keep >= (MEASURED if np.count_nonzero(self.keep) <= MOST_POINTS else SNAPSHOT)
        logged[:: self.thinning] = logged[-2:] = True
        return logged

    def kept(self, level: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The rows in start … stop − 1 that are kept at `level` or above."""
        return start + np.flatnonzero(self.keep[start:stop] >= level)

    def rows(self, keys: Tensor, start: int, stop: int) -> Tensor:
        """The batches of steps start … stop − 1, which share one size, as [steps, replicas, batch]."""
        batch, offsets = int(self.batch[start]), torch.arange(stop - start, device=keys.device)
        return self.sampler.rows(keys, start + offsets, int(self.position[start]) + batch * offsets, batch)
