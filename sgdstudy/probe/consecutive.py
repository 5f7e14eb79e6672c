"""The variance from consecutive gradients, ‖g_τ − g_{τ−1}‖²/2, and the check that a batch is a random draw."""

import numpy as np
import torch
from torch import Tensor

from sgdstudy.per_sample.gradients import flatten

WIDTH = 65_521  # A prime, so that the rows of a folded weight do not line up with its own.
STRETCH, FEWEST, WINDOW = 10, 19, 99  # In pairs of steps. A check that fails on a whole window stays failed.
MOST_EXCESS = 2.0


class Sketcher:
    """Folds a gradient into about WIDTH numbers with random signs, which keeps lengths and angles to about 1%.

    So no copy of a large gradient is stored. A small one is kept as it is.
    """

    def __init__(self) -> None:
        self._signs: dict[int, Tensor] = {}

    def __call__(self, grads: list[Tensor]) -> Tensor:
        device = grads[0].device
        if sum(grad.numel() for grad in grads) <= 4 * WIDTH:
            flat = flatten([grad.to(device) for grad in grads])
            return flat.clone() if len(grads) == 1 else flat
        groups = [[grad] for grad in grads if grad.numel() >= WIDTH]
        groups.append([grad for grad in grads if grad.numel() < WIDTH])
        sketch = torch.zeros(WIDTH, device=device)
        for place, group in enumerate(filter(None, groups)):
            vector = flatten([grad.to(device) for grad in group]).float()
            rows, rest = divmod(len(vector), WIDTH)
            signs = self._signs_for(place, rows + 1, vector)
            sketch.addmv_(vector[: rows * WIDTH].view(rows, WIDTH).T, signs[:rows])
            sketch[:rest].addcmul_(vector[rows * WIDTH :], signs[rows])
        return sketch

    def _signs_for(self, place: int, count: int, like: Tensor) -> Tensor:
        if place not in self._signs or len(self._signs[place]) != count:
            self._signs[place] = torch.from_numpy(np.random.default_rng(place).choice([-1.0, 1.0], count)).to(like)
        return self._signs[place]


class DrawCheck:
    """Samples that are alike within a batch scatter less than the batches do.

    Consecutive gradients also differ because the weights move. But that comes in bursts, or as a steady descent or
    oscillation, which a multiple of the last gradient explains. Batches that are not random show in every stretch.
    """

    def __init__(self) -> None:
        self.failed = False
        self._pairs = np.empty((0, 2))  # The variance by two steps, and by the later one's own batch.

    def add(self, squares: np.ndarray, variance: np.ndarray) -> None:
        """For each step: ‖g_τ‖², ‖g_{τ−1}‖² and ‖g_τ − g_{τ−1}‖², and the variance of g_τ by its own batch."""
        if self.failed and len(self._pairs) >= WINDOW:
            return
        now_sq, before_sq, change_sq = squares.T
        product = (now_sq + before_sq - change_sq) / 2
        pairs = np.column_stack([np.minimum(now_sq - product**2 / before_sq, change_sq / 2), variance])
        self._pairs = np.vstack([self._pairs, pairs[np.isfinite(pairs).all(1)]])[-WINDOW:]
        if len(self._pairs) >= FEWEST:
            stretches = np.array_split(self._pairs, max(len(self._pairs) // STRETCH, 2))
            self.failed = all(across > MOST_EXCESS * within > 0 for across, within in (x.sum(0) for x in stretches))
