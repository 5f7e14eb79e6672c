"""From the lengths that passes leave behind to a step's variance, for many steps at once.

A step's gradient is g = Σ c over its units: samples, or whole passes. A unit of n samples has the share u of the
step's weight, and c/u has the variance V/n. So, with φ = Σ u²/n,

    V̂ = (Σ ‖c‖²/u − ‖g‖²) / (Σ u/n − φ)

is unbiased. Each sum is a scalar, which adds up over passes and over processes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sgdstudy.per_sample.gradients import widest
from sgdstudy.probe.inspector import Lengths, Pass
from sgdstudy.readings import to_device_of

# The columns of `pass_sums`, where w is a pass's weight and b its size. The parts' Σ ‖c‖²·w/u follow.
SIZE, PASSES, LOSS, WEIGHT, WEIGHT_SQ, WEIGHT_BY_UNIT, PARTS = range(7)


class Parts(NamedTuple):
    """The model's top-level submodules, among which each squared length is split."""

    names: list[str]
    of: dict[int, int]  # By the `id` of each trained parameter.

    @classmethod
    def of_model(cls, model: nn.Module, trained: Sequence[Tensor]) -> "Parts":
        """A submodule that holds every parameter is opened, and tied weights count once."""
        named = {id(parameter): name.split(".") for name, parameter in model.named_parameters()}
        paths = [named.get(id(parameter), ["outside the model"]) for parameter in trained]
        depth = 1
        while len({tuple(path[:depth]) for path in paths}) == 1 and all(len(path) > depth + 1 for path in paths):
            depth += 1
        labels = [".".join(path[:depth]) for path in paths]
        names = list(dict.fromkeys(labels))
        return cls(names, {id(p): names.index(label) for p, label in zip(trained, labels, strict=True)})

    def squares(self, rows: Sequence[Lengths], like: Tensor) -> Tensor:
        """[rows, parts]"""
        if values := [length for row in rows for _, length in row]:
            return self._added(rows, joined(torch.stack, values, like).square_(), 1)
        return like.new_zeros(len(rows), len(self.names))

    def sample_squares(self, passes: Sequence[Pass], like: Tensor) -> Tensor:
        """Σ ‖c_i‖², as [passes, parts]."""
        factors = [factor for each in passes for factor in each.samples]
        if not factors:
            return like.new_zeros(len(passes), len(self.names))
        sizes = [each.size for each in passes for _ in each.samples]
        ones = {size: factors[0][1].new_ones(size) for size in set(sizes)}
        x = joined(torch.cat, [x for _, x, _ in factors], like)
        y = joined(
            torch.cat, [ones[size] if y is None else y for (_, _, y), size in zip(factors, sizes, strict=True)], like
        )
        squares = x.mul_(y).square_()
        if len(ones) == 1:
            return self._added([each.samples for each in passes], squares.view(len(sizes), -1).sum(1), 1)
        return self._added([each.samples for each in passes], squares, sizes)

    def _added(self, rows: Sequence[Sequence[tuple]], values: Tensor, repeats: int | list[int]) -> Tensor:
        width, part = len(self.names), self.of
        cells = np.array([place * width + part[id(entry[0])] for place, row in enumerate(rows) for entry in row], int)
        sums = values.new_zeros(len(rows) * width)
        return sums.index_add_(0, to_device_of(cells.repeat(repeats), values), values).view(len(rows), width)


def joined(join: Callable[[list[Tensor]], Tensor], values: list[Tensor], like: Tensor) -> Tensor:
    """In the type of `like` and on its device. A model may lie on several."""
    try:
        return join(values).to(like)
    except RuntimeError:
        return join([value.to(like) for value in values]).to(like)


def pass_sums(passes: Sequence[Pass], parts: Parts) -> Tensor:
    """A row for each pass, to be added up over a step. It stays on the device."""
    losses = widest(torch.stack([each.loss for each in passes]))
    weight = joined(torch.stack, [each.weight for each in passes], losses)
    # A pass's units are its samples if these were measured. Else it is one unit.
    counts = [(each.size, each.size if each.samples or each.signed else 1) for each in passes]
    size, units = to_device_of(np.array(counts, dtype=np.float32), losses).to(losses).T
    squares = units[:, None] * parts.sample_squares(passes, losses)
    if any(each.own for each in passes):
        # What a penalty adds, and what signs give: b·Σ‖c_i‖² − ‖Σ c_i‖² is (b − 1)‖Σ s_i c_i‖².
        own = [each.own if each.total or not each.samples else () for each in passes]
        squares += parts.squares(own, losses) - parts.squares([each.total for each in passes], losses)
        squares += (size[:, None] - 1) * parts.squares([each.signed for each in passes], losses)
    columns = [size, torch.ones_like(size), weight * losses, weight, weight**2 / size, weight * units / size]
    return torch.cat([torch.stack(columns, 1), squares / weight[:, None]], 1)


def factor_of(sums: np.ndarray) -> np.ndarray:
    """φ for independent draws."""
    return sums[:, WEIGHT_SQ] / sums[:, WEIGHT] ** 2


def variance_of(sums: np.ndarray, gradient_sq: np.ndarray, processes: int, rounding: float) -> np.ndarray:
    """V̂ as [steps, parts]. It is NaN for a step of one unit, and 0 where only rounding is left."""
    weight = sums[:, WEIGHT, None]
    mean_sq = sums[:, PARTS:] * weight / processes**2
    freedom = sums[:, WEIGHT_BY_UNIT, None] / weight - factor_of(sums)[:, None]
    scatter = mean_sq - gradient_sq
    scatter[scatter.sum(1) < rounding * mean_sq.sum(1)] = 0.0
    return scatter / np.where(freedom > 1e-6 * factor_of(sums)[:, None], freedom, np.nan)
