"""What a training loader says of how its batches are drawn."""

from typing import Any, NamedTuple, Self

import numpy as np
from torch.utils import data

IN_ORDER, SHUFFLED, WITH_REPLACEMENT, AT_RANDOM = "in order", "shuffled", "with replacement", "at random"


class Draws(NamedTuple):
    """`scheme` is None where it is not known. `rows` is 0 unless each of so many rows is drawn equally often."""

    scheme: str | None = None
    rows: int = 0

    @classmethod
    def of(cls, loader: Any) -> Self:
        if not isinstance(loader, data.DataLoader) or type(loader.batch_sampler) is not data.BatchSampler:
            return cls()
        sampler: Any = loader.batch_sampler.sampler
        if type(sampler) is data.SubsetRandomSampler:
            return cls(SHUFFLED, len(sampler.indices))
        if type(sampler) is data.RandomSampler:
            return cls(WITH_REPLACEMENT if sampler.replacement else SHUFFLED, len(sampler.data_source))  # type: ignore[arg-type]
        if type(sampler) in (data.SequentialSampler, data.DistributedSampler):
            return cls(SHUFFLED if getattr(sampler, "shuffle", False) else IN_ORDER, len(loader.dataset))  # type: ignore[arg-type]
        return cls()

    @property
    def is_random(self) -> bool:
        return self.scheme not in (None, IN_ORDER)

    def factor(self, independent: np.ndarray) -> np.ndarray:
        """φ, from its value for independent draws."""
        if self.scheme not in (IN_ORDER, SHUFFLED):
            return independent
        return np.maximum(self.rows * independent - 1, 0) / max(self.rows - 1, 1)

    @property
    def correction(self) -> float:
        """What makes the scatter within a step unbiased for V."""
        return 1 - 1 / self.rows if self.scheme == SHUFFLED else 1.0
