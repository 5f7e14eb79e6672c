"""Batches of any structure: tensors, and tuples, dicts and dataclasses of them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

FIRST_AXIS, SECOND_AXIS = "first axis", "second axis"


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


def take(batch: Any, rows: Sequence[int]) -> Any:
    """The batch of samples `rows`, which lie along each tensor's first axis and may repeat."""
    return map_tensors(lambda x: x[list(rows)] if x.ndim else x, batch)


def shapes_in(batch: Any) -> Iterator[Sequence[int]]:
    """A list of texts or numbers counts as a vector, and a packed sequence as one entry for each sample."""
    if isinstance(batch, Tensor | np.ndarray):
        yield batch.shape
    elif isinstance(batch, PackedSequence):
        yield (int(batch.batch_sizes[0]),)
    elif isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], str | int | float):
            yield (len(batch),)
        for part in batch:
            yield from shapes_in(part)
    else:
        for part in (parts_of(batch) or {}).values():
            yield from shapes_in(part)


def possible_sizes(batch: Any) -> dict[str, int]:
    """Each way to count the batch's samples, with the likeliest first. A whole number stands for itself."""
    if isinstance(given := getattr(batch, "num_graphs", batch), int):
        return {"given": given}
    shapes = [shape for shape in shapes_in(batch) if shape]
    axes = zip((FIRST_AXIS, SECOND_AXIS), shapes[0] if shapes else (), strict=False)
    sizes = {way: size for way, size in axes if all(size in shape[:2] for shape in shapes)}
    alike = isinstance(batch, list) and all(isinstance(item, Tensor) for item in batch)
    if alike and len({(item.dtype, item.shape[1:]) for item in batch}) == 1 and (sizes or len(batch) > 3):
        sizes["items"] = len(batch)  # A list of sequences.
    return sizes
