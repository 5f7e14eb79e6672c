"""Where a tensor keeps the samples of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sgdstudy.errors import NotExact


class Layout(NamedTuple):
    """The samples run along `axis`. If that is merged with time, it is as [b·T], or if `interleaved` as [T·b]."""

    axis: int
    interleaved: bool = False

    def require_fit(self, x: Tensor, b: int) -> None:
        if x.ndim <= self.axis or x.shape[self.axis] % b:
            raise NotExact(f"a tensor of shape {tuple(x.shape)} does not hold {b} samples")

    def split(self, x: Tensor, b: int) -> Tensor:
        """[b, *a sample's part of x], in which `axis` is b times shorter."""
        self.require_fit(x, b)
        sample_axis = self.axis + self.interleaved
        parts = x.unflatten(self.axis, (-1, b) if self.interleaved else (b, -1))
        return parts.movedim(sample_axis, 0) if sample_axis else parts

    def owners(self, length: int, b: int) -> np.ndarray:
        """The sample of each place along the axis."""
        places = np.arange(length)
        return places % b if self.interleaved else places // (length // b)

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """One value for each sample, in a shape that broadcasts over `like`."""
        self.require_fit(like, len(values))
        along = like.new_empty(like.shape[self.axis]).copy_(values[self.owners(like.shape[self.axis], len(values))])
        return along.view(-1, *[1] * (like.ndim - self.axis - 1))


def layouts(shape: Sequence[int], b: int) -> list[Layout]:
    """Those that fit the shape. An axis of exactly b comes before a merged one."""
    found = [Layout(axis) for axis, length in enumerate(shape[:2]) if length == b]
    if shape and shape[0] > b and shape[0] % b == 0:
        found += [Layout(0), Layout(0, interleaved=True)]
    if len(shape) > 1 and shape[0] == 1 and shape[1] > b and shape[1] % b == 0:
        found.append(Layout(1))
    return found
