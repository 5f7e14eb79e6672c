"""Which rows each replica draws: a pure function of (seed, replica, step).

`uniform` and `permute` use integer operators alone, so the same lines run on tensors,
in Numba and in Triton, and every device sees the same batches.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from sgdstudy.errors import require_choice

SCHEMES = ("iid", "distinct", "shuffle")
IID, DISTINCT, SHUFFLE = range(3)


@register_jitable
def uniform(key, counter, n):  # type: ignore[no-untyped-def]  # Triton would evaluate annotations.
    """Output number `counter` of the SplitMix64 stream `key`, scaled to 0 … n − 1 for n < 2³¹.

    The arithmetic is wrapping int64, so each right shift is masked to make it logical.
    """
    z = key + counter * -0x61C8864680B583EB
    z = (z ^ ((z >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    z = (z ^ ((z >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (((z >> 32) & 0xFFFFFFFF) * n + (((z & 0xFFFFFFFF) * n) >> 32)) >> 32


@register_jitable
def permute(key: Any, number: Any, index: Any, n: int, width: int, rounds: int) -> Any:
    """Entry `index` of the stream's permutation `number` of 0 … n − 1.

    The rows lie on a grid `width` wide whose last line may be short. Each round rotates every line,
    then every column, by its own random amount. A last rotation makes each entry exactly uniform.
    """
    lines = (n + width - 1) // width
    last = n - (lines - 1) * width
    line = index // width
    column = index - line * width
    counter = number * (2 * rounds * width + 1)
    for _ in range(rounds):
        length = width - (line == lines - 1) * (width - last)
        column = column + uniform(key, counter + line, length)
        column = column - (column >= length) * length
        length = lines - (column >= last) * 1
        line = line + uniform(key, counter + width + column, length)
        line = line - (line >= length) * length
        counter = counter + 2 * width
    row = line * width + column + uniform(key, counter, n)
    return row - (row >= n) * n


@register_jitable
def draw(key: Any, step: Any, position: Any, j: Any, scheme: int, n: int, width: int, rounds: int) -> Any:
    """Row j of the batch of `step`, which follows `position` samples in earlier batches."""
    if scheme == IID:
        return uniform(key, position + j, n)
    if scheme == DISTINCT:
        return permute(key, step, j, n, width, rounds)
    epoch = (position + j) // n
    return permute(key, epoch, position + j - epoch * n, n, width, rounds)


@dataclass(frozen=True)
class Sampler:
    """`iid` draws with replacement, `distinct` repeats no row in a batch, `shuffle` none in an epoch."""

    n: int
    scheme: str = "iid"
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("sampling", self.scheme, SCHEMES)

    def keys(self, replicas: range) -> Tensor:
        """One stream for each replica, which does not depend on how many there are."""
        words = np.random.Philox(self.seed).random_raw(replicas.stop)
        return torch.from_numpy(words[replicas.start :].view(np.int64))

    @property
    def layout(self) -> tuple[int, int, int, int]:
        """The last four arguments of `draw`. A round divides the pairs' non-uniformity by about n."""
        rounds = max(2, math.ceil(math.log(1e7) / math.log(max(self.n, 2))))
        return SCHEMES.index(self.scheme), self.n, math.isqrt(self.n - 1) + 1, rounds

    def rows(self, keys: Tensor, steps: Tensor, positions: Tensor, batch: int) -> Tensor:
        """The batches of `steps`, all of one size, as [steps, replicas, batch] on the keys' device."""
        j = torch.arange(batch, device=keys.device)
        return draw(keys[:, None], steps[:, None, None], positions[:, None, None], j, *self.layout)

    def factor(self, batch: Any) -> Any:
        """φ in E‖g − ∇F‖² = φV: 1/b with replacement, (n − b)/(b(n − 1)) without."""
        if self.scheme == "iid":
            return 1 / batch
        return (self.n - batch) / (batch * max(self.n - 1, 1))

    @property
    def correction(self) -> float:
        """What makes Σ‖g_j − g‖²/(b − 1) unbiased for V."""
        return 1.0 if self.scheme == "iid" else (self.n - 1) / self.n
