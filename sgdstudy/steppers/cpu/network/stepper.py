"""The built-in networks through the CPU kernel: steps, exact passes and held-out passes."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sgdstudy.compiled import compiled
from sgdstudy.plan import Plan
from sgdstudy.problems.architectures import Classifier
from sgdstudy.problems.base import Moments, norm_sq
from sgdstudy.steppers.base import Piece
from sgdstudy.steppers.cpu.batches import AT_ONCE, draw_rows
from sgdstudy.steppers.cpu.functions import ACTIVATIONS
from sgdstudy.steppers.cpu.links import spread
from sgdstudy.steppers.cpu.network.layout import fitted_layout
from sgdstudy.steppers.cpu.network.passes import sums
from sgdstudy.steppers.cpu.simd import lane_sum, lanes, store
from sgdstudy.steppers.cpu.stepper import KernelStepper, aligned_zeros
from sgdstudy.steppers.cpu.update import update
from sgdstudy.steppers.cpu.vector import BYTES, LANES
from sgdstudy.steppers.optimizers import Optimizer
from sgdstudy.steppers.rules import VARIANCE_REDUCED

SUMMED_ROWS = 1024  # An exact pass moves its sums to float64 after this many.


@compiled
def advance(model: Any, own: Any, batches: Any, rule: Any, keep: ndarray, chunk: Any) -> None:
    """Fill `chunk` (see `Chunk`) with one update for each entry of `keep`."""
    (network, X, y, l2), (state, _, G, keys, headings), (estimates, iterates, directions, _) = model, own, chunk
    b, size = batches[2], state.shape[2]
    rows = np.empty((b + LANES + AT_ONCE) & -AT_ONCE, np.int64)
    for replica in range(len(keys)):
        measured = 0
        for t in range(len(keep)):
            draw_rows(batches, keys[replica : replica + 1], t, rows)
            for slot in range(int(rule[0] == VARIANCE_REDUCED), -1, -1):  # SVRG's snapshot, and then θ.
                value, second = sums(network, state[slot, replica], X, y, rows[:b], G[slot * size :])
            kept = iterates, directions, measured if keep[t] else -1
            w_sq, data_sq, g_sq, heading_sq = update(rule, t, state, replica, G, 0, b, l2, kept)
            estimates[0, t, replica] = value / b + (l2 / 2 * lane_sum(w_sq) if l2 else 0.0)
            estimates[1, t, replica] = lane_sum(g_sq)
            estimates[2, t, replica] = spread(second / b, lane_sum(data_sq), np.finfo(G.dtype).eps)
            store(headings, replica * lanes(G), heading_sq)
            measured += keep[t] > 0


@compiled
def full_pass(network: Any, X: ndarray, y: ndarray, iterates: ndarray, G: ndarray, gradients: ndarray) -> ndarray:
    """The means of what `sums` gives. G is zeros to work in, or empty."""
    n, out = len(y), np.zeros((2, len(iterates)))
    rows = np.arange(n + LANES) % n
    for m in range(len(iterates)):
        for first in range(0, n, SUMMED_ROWS):
            value, other = sums(network, iterates[m], X, y, rows[first : min(first + SUMMED_ROWS, n)], G)
            out[0, m] += value / n
            out[1, m] += other / n
            for c in range(len(G)):
                gradients[m, c] += G[c] * (1 / n)
                G[c] = 0
    return out


class Prepared:
    """A classifier's layout and data as the kernel takes them, for every replica to share."""

    def __init__(self, problem: Classifier, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.layout = fitted_layout(problem.module, problem.X.shape[1:], dtype.itemsize, BYTES // dtype.itemsize)
        self.training = self.split(problem.X, problem.y)
        self.heldout = problem.heldout_data and self.split(*problem.heldout_data)

    def split(self, X: ndarray, y: ndarray) -> tuple[ndarray, ndarray]:
        """Images go channels last. A vector may be read past the end."""
        X = X.transpose(0, 2, 3, 1) if self.layout.sizes[0]["window"] > 1 else X
        lines = aligned_zeros((X.size + BYTES,), self.dtype)[: X.size]
        lines.reshape(X.shape)[...] = X
        return lines.reshape(len(X), *self.layout.lines), y.astype(np.int64)


class Coordinates:
    """With a workspace, so for one thread."""

    def __init__(self, problem: Classifier, prepared: Prepared) -> None:
        layout, self.heldout = prepared.layout, prepared.heldout
        self.size, self.places = layout.size, torch.from_numpy(layout.places)
        memory = aligned_zeros((layout.used + BYTES,), prepared.dtype)
        for plane in layout.ones:
            memory[plane] = 1
        fixed = layout.sizes, layout.tables, ACTIVATIONS.index(problem.activation), layout.tile
        self.network = fixed, (memory, aligned_zeros((layout.sizes[-1]["channels"] * LANES,)))
        self.model = self.network, *prepared.training, float(problem.l2)

    def embed(self, theta: Tensor) -> Tensor:
        return theta.new_zeros((len(theta), self.size)).index_copy_(1, self.places, theta)

    def restore(self, padded: Tensor) -> Tensor:
        return padded.index_select(1, self.places)


class NetworkStepper(KernelStepper):
    own: Coordinates
    kernel = staticmethod(advance)

    def __init__(self, problem: Classifier, plan: Plan, replicas: range, optimizer: Optimizer) -> None:
        dtype = np.dtype(str(problem.dtype).removeprefix("torch."))
        if dtype.name not in problem.prepared:
            problem.prepared[dtype.name] = Prepared(problem, dtype)
        super().__init__(problem, plan, replicas, optimizer, Coordinates(problem, problem.prepared[dtype.name]))
        self.scratch = self.arrays[2][: self.own.size]

    def means(self, iterates: Tensor) -> Moments:
        gradient = np.zeros(iterates.shape)
        loss, second = torch.from_numpy(full_pass(*self.own.model[:3], iterates.numpy(), self.scratch, gradient))
        return Moments(loss, torch.from_numpy(gradient), second)

    def data_gradient(self) -> Tensor:
        return self.means(self.theta).gradient

    def exact(self, iterates: Tensor, directions: Tensor) -> Piece:
        gradient, metrics = self.problem.from_means(iterates, self.means(iterates))
        return Piece.of(metrics | {"batch_variance": norm_sq(gradient.sub_(directions))})

    def at_snapshot(self, iterates: Tensor) -> dict[str, Tensor]:
        if not self.own.heldout:
            return {}
        found = full_pass(self.own.network, *self.own.heldout, iterates.numpy(), self.scratch[:0], np.zeros((0, 0)))
        return dict(zip(("heldout_loss", "heldout_accuracy"), torch.from_numpy(found), strict=True))
