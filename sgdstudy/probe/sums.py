"""Running sums of per-sample gradients, over micro-batches, processes or a whole data set."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgdstudy.per_sample import SampleNorms
from sgdstudy.per_sample.gradients import Norms, flatten, total
from sgdstudy.per_sample.norms import plain_arithmetic
from sgdstudy.readings import spread

SHORT_VECTOR = 2**17
ACCURATE_NORM = 2**12  # `torch.norm` loses digits on more float32 entries than this.
FULL = (torch.float32, torch.float64)


@dataclass
class SampleSums:
    """Σ ‖g_i‖² and Σ g_i over `count` samples, without any penalty: that shifts every g_i alike."""

    count: int
    norms: Tensor
    total: Tensor

    @classmethod
    def of(cls, meter: SampleNorms, parameters: Sequence[Tensor], gain: float | Tensor) -> "SampleSums":
        """From a recorded pass in which each sample's share of the gradient was g_i / gain."""
        with plain_arithmetic():
            terms = meter.terms(parameters)
            norms = Norms.of(terms).each().sum()
            return cls(meter.layout.batch_size, norms * gain**2, total(terms, parameters) * gain)

    def __add__(self, other: "SampleSums") -> "SampleSums":
        return SampleSums(self.count + other.count, self.norms + other.norms, self.total + other.total)

    def widest(self) -> "SampleSums":
        return SampleSums(self.count, widest(self.norms), widest(self.total))

    def scatter(self) -> Tensor:
        """Σ ‖g_i − ḡ‖² = Σ ‖g_i‖² − ‖Σ g_i‖² / count."""
        return spread(self.norms, norm_sq(self.total) / self.count)


def widest(x: Tensor) -> Tensor:
    """In float64, which Apple's GPUs do not have."""
    return x.float() if x.is_mps else x.double()


def norm_sq(vector: Tensor) -> Tensor:
    """In float32, `dot` is off by 1e-4 on ten million entries and `norm` by 1e-3. `sum` is not."""
    return vector.dot(vector) if len(vector) <= SHORT_VECTOR else torch.square(vector).sum()


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """Lengths whose squares add up to that of all the tensors together. The small ones share one call."""
    small, large = [], []
    for x in tensors or [torch.zeros(1)]:
        if x.numel() <= ACCURATE_NORM and x.dtype in FULL and not x.is_sparse:
            small.append(x)
        else:
            large.append(norm_sq(flatten([x])).sqrt())
    return [*torch._foreach_norm(small), *large] if small else large
