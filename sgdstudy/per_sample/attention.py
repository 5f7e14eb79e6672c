"""MultiheadAttention, whose projections are calls of `F.linear` that no module hook sees."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgdstudy.per_sample.calls import Call, Layout, NotExact, Terms
from sgdstudy.per_sample.gradients import Outer, widen

# Older versions of torch cannot keep a mode active inside a function that it has intercepted.
redispatch = getattr(torch.overrides, "redispatch_function", None)


class Projections(TorchFunctionMode):
    """While active, hands each projection of `layer` to `record` as a call of its own."""

    def __init__(self, name: str, layer: nn.Module, layout: Layout, record: Callable[[Call, Tensor], None]):
        super().__init__()
        self.name, self.layer, self.layout, self.record = name, layer, layout, record
        self.samples = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward and redispatch and args[0].ndim == 3:
            self.samples = args[0].shape[1]
            with self:
                return redispatch(func, types, args, kwargs or {})
        output = func(*args, **(kwargs or {}))
        if func is F.linear and self.samples and output.requires_grad:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if all(isinstance(_whole(part), nn.Parameter) for part in (weight, bias) if part is not None):
                rule = partial(_projection, weight, bias, self.samples)
                self.record(Call(self.name, self.layer, rule, [x], self.layout), output)
        return output


def _projection(weight: Tensor, bias: Tensor | None, samples: int, call: Call) -> Terms:
    """Inside the layer, rows are in the order [T, b] whatever `batch_first` says."""
    (a,), (delta,), b = call.inputs, call.grads, call.layout.batch_size
    assert delta is not None
    if samples != b:
        raise NotExact(f"{call} does not see one sequence for each sample", "Check its batch_first.")
    a, delta = (widen(x).reshape(-1, b, x.shape[-1]).transpose(0, 1) for x in (a, delta))
    yield _whole(weight), Outer(_in_place(delta, weight), a)
    if bias is not None:
        yield _whole(bias), _in_place(delta.sum(1), bias)


def _whole(part: Tensor) -> Tensor:
    return part if isinstance(part, nn.Parameter) or part._base is None else part._base


def _in_place(delta: Tensor, part: Tensor) -> Tensor:
    """Pad δ with zeros where `part` is only some rows of a packed parameter."""
    whole = _whole(part)
    first = int(part.storage_offset() - whole.storage_offset()) // whole.stride(0)
    return delta if part is whole else F.pad(delta, (first, len(whole) - len(part) - first))
