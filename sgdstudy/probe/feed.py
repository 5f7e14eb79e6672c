"""What the training loader says of its batches: how many samples each has, how they are drawn, and more like them."""

from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch.utils import data

from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import Samples
from sgdstudy.probe.sandbox import BATCH_HOOKS, Sandbox
from sgdstudy.probe.support import overrides
from sgdstudy.probe.twin import Twin, twin_of

IN_ORDER, SHUFFLED, WITH_REPLACEMENT = "in order", "shuffled", "with replacement"


def scheme_of(loader: Any) -> tuple[str | None, Any]:
    """How every row is drawn equally often, if it is, and the rows that are drawn from."""
    if not isinstance(loader, data.DataLoader) or type(loader.batch_sampler) is not data.BatchSampler:
        return None, ()
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) is data.SubsetRandomSampler:
        return SHUFFLED, sampler.indices
    if type(sampler) is data.RandomSampler:
        return WITH_REPLACEMENT if sampler.replacement else SHUFFLED, range(len(sampler.data_source))  # type: ignore[arg-type]
    if type(sampler) in (data.SequentialSampler, data.DistributedSampler):
        return SHUFFLED if getattr(sampler, "shuffle", False) else IN_ORDER, range(len(loader.dataset))  # type: ignore[arg-type]
    return None, ()


class Feed:
    """It is made anew for each loader. Its copy of the data set is renewed in each epoch."""

    def __init__(self, module: LightningModule) -> None:
        self.module, self.loader = module, module.trainer.train_dataloader
        self.scheme, self.rows = scheme_of(self.loader)
        self.collates = isinstance(self.loader, data.DataLoader) and self.loader.batch_sampler is not None
        self.samples: Samples | None = None
        self._copy: tuple[int, Sandbox] | None = None

    def factor(self, independent: float) -> float:
        """φ, from its value for independent draws."""
        n = len(self.rows)
        return max(n * independent - 1, 0) / max(n - 1, 1) if self.scheme in (IN_ORDER, SHUFFLED) else independent

    @property
    def correction(self) -> float:
        """What makes a batch's sample variance unbiased for V."""
        return 1 - 1 / len(self.rows) if self.scheme == SHUFFLED else 1.0

    def count(self, batch: Any, index: int) -> int:
        """The samples in batch number `index` of the epoch."""
        if self.samples is None:
            self.samples = self._find_samples(batch)
        return self.count_in(self.loader, batch, index)

    def count_in(self, loader: Any, batch: Any, index: int) -> int:
        """The same for another loader, whose batches are built alike."""
        assert self.samples is not None
        if self.samples.axes and not self.samples.tangled:
            try:
                return self.samples.count(batch)
            except (LookupError, AttributeError, TypeError) as error:
                raise NotExact("the batches differ in their structure") from error
        sampler: Any = getattr(loader, "batch_sampler", None)
        if type(sampler) is not data.BatchSampler or not hasattr(sampler.sampler, "__len__"):
            raise NotExact("the samples of a batch cannot be counted", "Give the DataLoader a batch_size.")
        return min(sampler.batch_size, len(sampler.sampler) - index * sampler.batch_size)  # type: ignore[arg-type]

    def _find_samples(self, batch: Any) -> Samples:
        if not self.collates:
            return Samples.first_axis(batch)
        owners = self.module, self.module.trainer.datamodule  # type: ignore[attr-defined]
        reshaped = any(overrides(owner, hook) for owner in owners for hook in BATCH_HOOKS)
        if self.loader.collate_fn is data.default_collate and not reshaped:  # type: ignore[union-attr]
            return Samples.first_axis(batch)
        with twin_of(self.module) as twin:
            return Samples.between(*(self.batch(twin, [0] * copies, alike=True) for copies in (2, 3)))

    def batch(self, twin: Twin, rows: list[int], alike: bool = False) -> Any:
        """From a copy of the data set, which may own a generator. `alike` fetches one row and repeats it."""
        loader: Any = self.loader
        if self._copy is None or self._copy[0] != self.module.current_epoch:
            self._copy = self.module.current_epoch, Sandbox((loader.dataset, loader.collate_fn))
        with self._copy[1].entered(self.module.device) as (dataset, collate):
            if alike:
                iterable = isinstance(dataset, data.IterableDataset)
                items = [next(iter(dataset)) if iterable else dataset[self.rows[0] if self.scheme else 0]] * len(rows)
            else:
                fetch = getattr(dataset, "__getitems__", None)
                items = fetch(rows) if fetch else [dataset[row] for row in rows]
            return twin.prepare(collate(items))

    def resized(self, twin: Twin, batch: Any, rows: list[int]) -> Any:
        """Some rows of `batch`, or where that cannot be cut, of the data set."""
        assert self.samples is not None
        if self.samples.tangled and self.scheme:
            return self.batch(twin, [self.rows[row] for row in rows])
        return self.samples.take(batch, rows)

    def draw(self, sizes: list[int]) -> list[list[int]]:
        """The rows of this process's micro-batches in a step that is drawn like the one being trained on."""
        if not self.scheme:
            raise NotExact(
                "a second batch can be drawn only from one DataLoader over an indexable data set, "
                "with a batch_size and no custom sampler"
            )
        trainer, n = self.module.trainer, len(self.rows)
        total = sum(sizes) * trainer.world_size
        repeats = self.scheme == WITH_REPLACEMENT or total > n
        drawn = np.random.default_rng(trainer.global_step).choice(n, total, replace=repeats)
        own = drawn[trainer.global_rank :: trainer.world_size]
        return [[int(self.rows[i]) for i in part] for part in np.split(own, np.cumsum(sizes)[:-1])]
