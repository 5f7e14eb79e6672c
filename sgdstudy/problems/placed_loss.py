"""A user's loss may hold tensors, such as class weights, in a module, a partial or a closure."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FULL_PRECISION = (torch.float32, torch.float64)


class FollowOutputs(TorchFunctionMode):
    """While active, tensors that meet in one call are brought to the device and precision of `outputs`."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__()
        self.device, self.dtype = outputs.device, outputs.dtype

    def place(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        recast = value.dtype in FULL_PRECISION and self.dtype in FULL_PRECISION
        return value.to(self.device, self.dtype if recast else value.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if sum(isinstance(value, Tensor) for value in (*args, *kwargs.values())) < 2:
            return func(*args, **kwargs)
        return func(*map(self.place, args), **{name: self.place(value) for name, value in kwargs.items()})
