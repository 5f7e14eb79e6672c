"""Running sums of per-sample gradients, over micro-batches, processes or a whole data set."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgdstudy.per_sample import SampleNorms
from sgdstudy.readings import spread


@dataclass
class Moments:
    """Σ ‖g_i‖² and Σ g_i over `count` samples, without any penalty: that shifts every g_i alike."""

    count: int
    norms: Tensor
    total: Tensor

    @classmethod
    def of(cls, meter: SampleNorms, parameters: Sequence[Tensor], gain: float | Tensor) -> "Moments":
        """From a recorded pass in which each sample's share of the gradient was g_i / gain."""
        found = meter.terms()
        terms = {p: found[p] for p in parameters if p in found}
        norms, total = meter.norms(terms).sum(), meter.total(terms, parameters)
        return cls(meter.layout.batch_size, norms * gain**2, total.mul_(gain))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.norms + other.norms, self.total + other.total)

    def double(self) -> "Moments":
        return Moments(self.count, self.norms.double(), self.total.double())

    def scatter(self) -> Tensor:
        """Σ ‖g_i − ḡ‖² = Σ ‖g_i‖² − ‖Σ g_i‖² / count."""
        return spread(self.norms, norm_sq(self.total) / self.count)


def norm_sq(vector: Tensor) -> Tensor:
    return torch.square(vector).sum()
