"""Read a loader for exact values, and leave it and every random stream as the training would find them."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data

from sgdstudy.errors import InputError, NotExact
from sgdstudy.gpu import forked_torch_streams
from sgdstudy.per_sample.batches import map_tensors, possible_sizes, take

Batches = Iterator[tuple[Any, int | None, float]]  # Each with its size, and the times that its samples count.


@contextmanager
def held_random_streams(device: torch.device, owners: Iterable[Any] = ()) -> Iterator[None]:
    """Put back the global streams, and the generators that `owners` have as attributes."""
    attributes = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    with ExitStack() as stack:
        stack.enter_context(forked_torch_streams(device))
        streams: list[Any] = [random, np.random, *attributes]
        for stream in streams:
            if stream is random or type(stream) is random.Random:
                stack.callback(stream.setstate, stream.getstate())
            elif stream is np.random or isinstance(stream, np.random.RandomState | torch.Generator):
                stack.callback(stream.set_state, stream.get_state())  # type: ignore[arg-type]
            elif isinstance(stream, np.random.Generator):
                stack.callback(setattr, stream.bit_generator, "state", stream.bit_generator.state)
        yield


class Reader:
    """`rows` is the size of an indexable data set, whose samples can be batched anew. For any other it is 0."""

    def __init__(self, loader: Any) -> None:
        if isinstance(loader, data.DataLoader):  # Without the workers that may be feeding the training.
            loader = copy.copy(loader)
            vars(loader).update(_iterator=None, persistent_workers=False)
        self.loader = loader
        collates = isinstance(loader, data.DataLoader) and loader.batch_sampler is not None
        self.rows = len(loader.dataset) if collates and not isinstance(loader.dataset, data.IterableDataset) else 0

    def owners(self) -> list[Any]:
        """What may have a generator of its own."""
        found = [self.loader]
        for owner in found:
            parts = (getattr(owner, name, None) for name in ("dataset", "batch_sampler", "sampler", "collate_fn"))
            found += [part for part in parts if part is not None and all(part is not each for each in found)]
        return found

    def _batched(self, batches: list[list[int]], workers: bool = True) -> Iterator[Any]:
        loader = self.loader
        options = {"num_workers": loader.num_workers, "worker_init_fn": loader.worker_init_fn} if workers else {}
        return iter(data.DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn, **options))

    def _as_given(self) -> Iterator[Any]:
        return (map_tensors(torch.clone, batch) for batch in self.loader)  # The loss may change a batch in place.

    def first(self, size: int) -> tuple[Any, int | None]:
        """A batch and its size, which is `size` if that can be had."""
        if self.rows:
            return self.of_rows(list(range(size))), size
        if (batch := next(self._as_given(), None)) is None:
            raise NotExact("the loader is empty")
        return batch, None

    def of_rows(self, rows: list[int]) -> Any:
        if self.rows:
            return next(self._batched([[row % self.rows for row in rows]], workers=False))
        batch = self.first(1)[0]
        return take(batch, [row % size_of(batch) for row in rows])

    def has_size(self, size: int) -> bool:
        """Whether every batch is known to have it."""
        return bool(self.rows) and self.loader.batch_size == size and self.rows % size == 0

    def each_sample_once(self, size: int | None) -> Batches:
        """In batches of exactly `size`, if it is given."""
        if self.rows:
            groups = filled(self.rows, size) if size else cut(self.rows, self.loader.batch_size or 1)
            batches = self._batched([rows for rows, _ in groups])
            yield from ((batch, len(rows), times) for batch, (rows, times) in zip(batches, groups, strict=True))
            return
        for batch in self._as_given():
            if size:
                yield from ((take(batch, rows), size, times) for rows, times in filled(size_of(batch), size))
            else:
                yield batch, None, 1.0

    def shuffled(self, size: int, rounds: int, seed: int) -> Batches:
        stream, whole = np.random.default_rng(seed), self.rows // size * size
        rows = np.concatenate([stream.permutation(self.rows)[:whole] for _ in range(rounds)])
        return ((batch, size, 1.0) for batch in self._batched(rows.reshape(-1, size).tolist()))


def size_of(batch: Any) -> int:
    if not (sizes := possible_sizes(batch)):
        raise NotExact("the samples of the loader's batches cannot be counted")
    return next(iter(sizes.values()))


def cut(count: int, size: int) -> list[tuple[list[int], float]]:
    return [(list(range(start, min(start + size, count))), 1.0) for start in range(0, count, size)]


def filled(count: int, size: int) -> list[tuple[list[int], float]]:
    """A short last batch is filled with copies of row 0, and a batch of only those copies takes them away again."""
    *whole, (last, _) = cut(count, size)
    missing = size - len(last)
    return [*whole, (last + [0] * missing, 1.0), *([([0] * size, -missing / size)] if missing else [])]


def require_whole(loader: Any) -> Iterable[Any]:
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise InputError(f"loader={loader!r} cannot be read again and again. Give a DataLoader or a list.")
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        whole = not getattr(loader, "drop_last", False)
    else:
        with held_random_streams(torch.device("cpu"), Reader(loader).owners()):
            batches = loader.batch_sampler or ([row] for row in loader.sampler)
            drawn = [int(row) for batch in batches for row in batch]
        whole = sorted(drawn) == list(range(len(loader.dataset)))  # type: ignore[arg-type]
    if not whole:
        raise InputError(
            "The loader does not give each sample once, so values from it would not be exact. "
            "Give one with drop_last=False and no sampler. To train on some rows only, use a Subset."
        )
    return loader
