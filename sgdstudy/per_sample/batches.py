"""Batches of any structure: tensors, and tuples, dicts and dataclasses of them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from sgdstudy.per_sample.calls import NotExact

Path = tuple[Any, ...]
ITEMS = -1  # In place of an axis: a list with one item for each sample.


def parts_of(batch: Any) -> dict[Any, Any] | None:
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return dict(batch)
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def with_parts(batch: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(batch, list | tuple):
        return type(batch)(*parts.values()) if hasattr(batch, "_fields") else type(batch)(parts.values())
    if isinstance(batch, Mapping):
        result: Any = copy.copy(batch) if hasattr(batch, "update") else {}
        result.update(parts)
        return result
    result = copy.copy(batch)
    for name, value in parts.items():
        object.__setattr__(result, name, value)
    return result


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if (parts := parts_of(batch)) is None:
        return batch
    return with_parts(batch, {key: map_tensors(function, part) for key, part in parts.items()})


def walk(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, batch
    for key, part in (parts_of(batch) or {}).items():
        yield from walk(part, (*path, key))


@dataclasses.dataclass
class Samples:
    """Where a batch keeps its samples: the axis of each tensor that has one, by its path."""

    axes: dict[Path, int]
    tangled: bool = False  # Whether some part holds the samples in a way that cannot be cut apart.

    @classmethod
    def first_axis(cls, batch: Any) -> "Samples":
        """The convention, for a batch whose making is not known."""
        found = dict(walk(batch))
        lengths = {path: len(x) for path, x in found.items() if isinstance(x, Tensor) and x.ndim}
        if len(set(lengths.values())) != 1:
            raise NotExact(
                "the batch's tensors do not share a first axis to count its samples by",
                "Let a DataLoader with a batch_size make the batches.",
            )
        size = max(lengths.values())
        lists = [path for path, x in found.items() if isinstance(x, list | tuple) and len(x) == size]
        labels = [path for path in lists if all(isinstance(item, str | int | float) for item in found[path])]
        return cls(dict.fromkeys(lengths, 0) | dict.fromkeys(labels, ITEMS))

    @classmethod
    def between(cls, two: Any, three: Any) -> "Samples":
        """From batches of two and of three copies of one sample."""
        samples, larger = cls({}), dict(walk(three))
        for path, part in walk(two):
            if any(samples.axes.get(path[:depth]) == ITEMS for depth in range(len(path))):
                continue
            other = larger.get(path)
            if isinstance(part, Tensor) and isinstance(other, Tensor):
                pairs = enumerate(zip(part.shape, other.shape, strict=True))
                grown = {axis: sizes for axis, sizes in pairs if sizes[0] != sizes[1]}
                if list(grown.values()) == [(2, 3)]:
                    samples.axes[path] = next(iter(grown))
                else:
                    samples.tangled |= bool(grown) or not part.equal(other)
            elif isinstance(part, list | tuple) and isinstance(other, list | tuple) and len(part) != len(other):
                samples.axes[path] = ITEMS
                samples.tangled |= (len(part), len(other)) != (2, 3)
            elif parts_of(part) is None:
                samples.tangled |= not (isinstance(part, str | int | float | None) and part == other)
        return samples

    def count(self, batch: Any) -> int:
        path, axis = next(iter(self.axes.items()))
        for key in path:
            batch = getattr(batch, key) if dataclasses.is_dataclass(batch) else batch[key]
        return len(batch) if axis == ITEMS else batch.shape[axis]

    def take(self, batch: Any, rows: Sequence[int], path: Path = ()) -> Any:
        """The batch of samples `rows`, which may repeat."""
        if self.tangled:
            raise NotExact("a batch cannot be cut into its samples", "Give each sample its own row of a padded tensor.")
        if (axis := self.axes.get(path)) == ITEMS:
            return type(batch)(batch[row] for row in rows)
        if axis is not None:
            return batch[(*[slice(None)] * axis, list(rows))]
        if (parts := parts_of(batch)) is None:
            return batch
        return with_parts(batch, {key: self.take(part, rows, (*path, key)) for key, part in parts.items()})
