"""What every problem offers: F(θ) = mean_i f_i(θ), with f_i = ℓ_i + (l2/2)‖θ‖²."""

import copy
import hashlib
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sgdstudy.constants import Constants
from sgdstudy.data import checked_arrays
from sgdstudy.data.arrays import checked_features, checked_target
from sgdstudy.errors import InputError, require_number
from sgdstudy.readings import spread, to_device_of

Rows = Tensor | slice  # A batch for each replica, [replicas, b], or a run of rows that all share.


# The copies of problems that are in use, by the original's `id`, the device and the type.
PLACED: WeakValueDictionary[tuple[int, torch.device, torch.dtype], Any] = WeakValueDictionary()


class Moments(NamedTuple):
    """Means over some rows, for each replica, without the penalty."""

    loss: Tensor
    gradient: Tensor
    norm_sq: Tensor  # mean ‖∇ℓ_i‖²
    gap: Tensor | None = None  # mean of ℓ_i(θ) − ℓ_i(θ*) − ⟨∇ℓ_i(θ*), θ − θ*⟩


def take(values: Tensor, rows: Rows) -> Tensor:
    """values[rows], by the faster `index_select`: [replicas, b, …] for batches, and [b, …] for a slice."""
    if isinstance(rows, slice):
        return values[rows]
    return values.index_select(0, rows.reshape(-1)).view(*rows.shape, *values.shape[1:])


def norm_sq(vectors: Tensor) -> Tensor:
    return torch.linalg.vecdot(vectors, vectors)


def checked_splits(X: Any, y: Any, heldout: Any, classify: bool) -> tuple[Any, np.ndarray, Any]:
    """Valid training and held-out arrays, whose labels share one numbering."""
    X, codes = checked_arrays(X, y, classify=classify)
    if heldout is None:
        return X, codes, None
    other_X, other_y = checked_features(heldout[0]), checked_target(heldout[1], classify=classify)
    if other_X.shape != (len(other_y), *X.shape[1:]):
        raise InputError(
            f"The held-out X has shape {other_X.shape}, with {len(other_y)} targets. "
            f"Give one target a row, and rows of shape {X.shape[1:]} as in X."
        )
    both = np.concatenate([checked_target(y, classify=classify), other_y])
    _, codes = checked_arrays(np.zeros((len(both), 1)), both, classify=classify)
    return X, codes[: X.shape[0]], (other_X, codes[X.shape[0] :])


class Problem(ABC):
    """An objective over n rows. θ is flat, and many are handled at once, as [replicas, parameters].

    A subclass passes its data to `__init__`, and must give `size`, `initial`, `constants` and `moments`.
    Batch and full-data statistics follow from those. A run computes on a copy made by `to`, in which
    `load_tensors` has put the data on `device` in `dtype`: by default as `inputs` and `targets`.

    It may also give:
    - `convex = True`, for the convex claims. Those that need θ* also need `optimum`, and the `Constants`
      that describe it;
    - `heldout`, for held-out metrics;
    - `as_module`, `summed_loss` and `batch_tensors`, for loop=plain and for torch's own optimisers;
    - the costs below, from which "auto" decides how many seeds to run and how often to measure.
    """

    size: int  # Parameters in θ.
    classify: bool  # For the command line: whether the target holds classes. It assumes so if this is not set.
    convex = False  # Whether each f_i is.
    smooth = True
    is_quadratic = False
    optimum: Any = None  # θ*, as an array.
    dtype = torch.float64
    device = torch.device("cpu")
    original: Any = None  # The problem that `to` made this copy of.

    sample_cost = 100.0  # Rough nanoseconds of one core for one sample's gradient.
    sample_width = 64  # Rough count of the numbers held for one sample of one replica.
    sample_gradient = 0  # The numbers of one sample's own gradient that are built.
    looped = False  # Whether `moments` takes the replicas one at a time.
    capturable = False  # Whether `moments` reads nothing back, so that it can be replayed as a CUDA graph.
    sparse = False

    def __init__(self, X: Any, y: np.ndarray, l2: float = 0.0, heldout: tuple[Any, Any] | None = None) -> None:
        self.X, self.y, self.heldout_data = copy.deepcopy((X, y, heldout))  # The caller may go on to change them.
        self.n = X.shape[0]
        self.l2 = require_number("problem.l2", l2, zero=True)
        self.data_settings: dict[str, Any] = {"name": "arrays"}
        self.data_notes: tuple[str, ...] = ()

    @property
    @abstractmethod
    def constants(self) -> Constants:
        """They describe F with its penalty, and θ_0. Make it a `cached_property`: it is read often."""

    @abstractmethod
    def initial(self) -> Tensor:
        """θ_0, as [parameters]."""

    @abstractmethod
    def moments(self, theta: Tensor, rows: Rows) -> Moments:
        """Means of ℓ_i over `rows`, without the penalty, in new tensors. `take` picks the rows."""

    def load_tensors(self) -> None:
        self.inputs, self.targets = (torch.tensor(each, dtype=self.dtype).to(self.device) for each in (self.X, self.y))

    def heldout(self, theta: Tensor) -> dict[str, Tensor]:
        """`heldout_loss`, without the penalty, and `heldout_accuracy` for a classifier."""
        return {}

    def as_module(self) -> torch.nn.Module:
        """An ordinary module at θ_0 on the CPU, whose trainable parameters, in order, make up θ."""
        raise InputError(f"{type(self).__name__} has no as_module. Use loop=blocks and a built-in optimizer.")

    def summed_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Σ ℓ_i from the outputs of `as_module()`."""
        raise NotImplementedError

    def batch_tensors(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The inputs and targets of `rows`, for `as_module()`, on the CPU."""
        return torch.tensor(self.X[rows.numpy()], dtype=dtype), torch.tensor(self.y[rows.numpy()], dtype=dtype)

    @property
    def built_in(self) -> bool:
        """Whether `settings` and the data say all about F. Of a subclass they do not."""
        return type(self).__module__.startswith("sgdstudy.problems.")

    def settings(self) -> dict[str, Any]:
        """What defines the objective, besides its data."""
        return {"name": type(self).__name__.lower(), "l2": self.l2}

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """A copy that computes on `device`, in one thread at a time. While it is in use, it is the only one."""
        _ = self.constants  # Found once, and shared by each copy.
        original = self.original or self
        if (placed := PLACED.get((id(original), device, dtype))) is None:
            placed = copy.copy(original)
            placed.original, placed.device, placed.dtype = original, device, dtype
            placed.load_tensors()
            PLACED[id(original), device, dtype] = placed
        return placed

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        parts: list[Any] = [self.X, self.y, *(self.heldout_data or ())]
        for part in parts:
            arrays = (part.data, part.indices, part.indptr) if scipy.sparse.issparse(part) else (part,)
            for array in arrays:
                digest.update(str(array.shape).encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    @property
    def slow(self) -> bool:
        """Whether "auto" should give it fewer steps and seeds."""
        return self.looped

    @property
    def exact_cost(self) -> float:
        return self.n * self.sample_cost

    def tile(self, replicas: int) -> tuple[int, int]:
        """How many iterates and rows a full pass takes at once: it fits a CPU's cache, or fills a GPU."""
        numbers = 2**19 if self.device.type == "cpu" else 2**27
        most = min(self.n, max(1, 2**27 // (1 + self.sample_gradient)))
        if self.looped:  # Each call has a high fixed cost, and takes one replica.
            room = 2**21 if self.device.type == "cpu" else 2**28
            return replicas, min(most, max(64, room // self.sample_width))
        width = self.sample_width + self.sample_gradient
        rows = min(most, max(64 if self.sample_gradient else 256, numbers // (width * replicas)))
        return max(1, numbers // (rows * width)), rows

    def batch_statistics(self, theta: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient g, and as rows: the objective, ‖g‖², both sides of `spread`, and any gap."""
        loss, gradient, second, gap = self.moments(theta, rows)
        data_sq = gradient_sq = norm_sq(gradient)  # The penalty is the same in every f_i, so V has none.
        if self.l2:
            gradient = gradient.add_(theta, alpha=self.l2)
            loss, gradient_sq = loss.add_(norm_sq(theta), alpha=self.l2 / 2), norm_sq(gradient)
        return gradient, torch.stack([loss, gradient_sq, second, data_sq] + ([] if gap is None else [gap]))

    def at_snapshot(self, theta: Tensor) -> dict[str, Tensor]:
        """The held-out metrics, and θ itself where its path can be drawn."""
        found = self.heldout(theta) if self.heldout_data else {}
        return found | ({"theta_1": theta[:, 0], "theta_2": theta[:, 1]} if self.size == 2 else {})

    def exact(self, theta: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """∇F and the exact metrics of each θ, in float64."""
        at_once, rows = self.tile(len(theta))
        loss, second = theta.new_zeros((2, len(theta)), dtype=torch.float64)
        gradient = torch.zeros_like(theta, dtype=torch.float64)
        for first in range(0, len(theta), at_once):
            these = slice(first, first + at_once)
            for start in range(0, self.n, rows):
                stop = min(start + rows, self.n)
                part = self.moments(theta[these], slice(start, stop))
                for total, mean in ((loss, part.loss), (gradient, part.gradient), (second, part.norm_sq)):
                    total[these].add_(mean, alpha=(stop - start) / self.n)
        return self.from_means(theta, Moments(loss, gradient, second))

    def from_means(self, theta: Tensor, means: Moments) -> tuple[Tensor, dict[str, Tensor]]:
        """`exact`, from the means over all the rows, which it changes in place."""
        loss, gradient, second, _ = means
        variance = spread(second, norm_sq(gradient))
        gradient.add_(theta, alpha=self.l2)
        loss.add_(norm_sq(theta), alpha=self.l2 / 2)
        metrics = {"loss": loss, "suboptimality": loss - self.constants.f_star}
        metrics |= {"grad_norm_sq": norm_sq(gradient), "variance": variance}
        if self.optimum is not None:
            metrics["distance_sq"] = norm_sq(theta - to_device_of(np.ravel(self.optimum).astype(float), theta))
        return gradient, metrics
