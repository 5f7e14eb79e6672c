"""Batches of any structure: tensors, and tuples, dicts and dataclasses of them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sgdstudy.per_sample.calls import NotExact


def map_tensors(function: Callable[[Tensor], Any], batch: Any, rows: Sequence[int] = (), size: int = 0) -> Any:
    """Apply `function` to each tensor, and take `rows` from each list of `size` strings or numbers."""

    def visit(part: Any) -> Any:
        if isinstance(part, Tensor):
            return function(part)
        if isinstance(part, (list, tuple)):
            if size and len(part) == size and all(isinstance(item, str | int | float) for item in part):
                return [part[row] for row in rows]
            items = [visit(item) for item in part]
            return type(part)(*items) if hasattr(part, "_fields") else type(part)(items)
        if isinstance(part, Mapping):
            result: Any = copy.copy(part) if hasattr(part, "update") else {}
            result.update({key: visit(value) for key, value in part.items()})
            return result
        if dataclasses.is_dataclass(part):
            result = copy.copy(part)
            for field in dataclasses.fields(part):
                object.__setattr__(result, field.name, visit(getattr(part, field.name)))
            return result
        return part

    return visit(batch)


def sample_count(batch: Any) -> int:
    """The commonest length among the batch's tensors."""
    return survey(batch)[1]


def survey(batch: Any) -> tuple[Any, int]:
    """The same tensors in containers of their own, and the number of samples."""
    lengths: list[int] = []

    def note(x: Tensor) -> Tensor:
        lengths.extend(x.shape[:1])
        return x

    batch = map_tensors(note, batch)
    if not lengths:
        raise NotExact(f"a batch of type {type(batch).__name__} holds no tensor to count its samples by")
    return batch, max(lengths, key=lengths.count)


def take(batch: Any, rows: Sequence[int]) -> Any:
    """The batch of samples `rows`, which may repeat."""
    size, index = sample_count(batch), list(rows)
    return map_tensors(lambda x: x[index] if x.shape[:1] == (size,) else x, batch, index, size)
