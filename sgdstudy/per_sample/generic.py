"""Per-sample gradients of any other layer: run it again on each sample, through `torch.func`."""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, vjp, vmap
from torch.utils._pytree import tree_leaves, tree_map_only

from sgdstudy.per_sample.calls import Call, NotExact, Terms
from sgdstudy.per_sample.gradients import widen


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def rerun(arguments: Any, call: Call) -> Terms:
    """Gradients of the layer's own parameters; its children have calls of their own."""
    layer, b = call.layer, call.layout.batch_size
    if layer._forward_pre_hooks or layer._forward_hooks:
        raise NotExact(f"{call} has hooks, which would act a second time if it were run again", "Remove them.")
    own = {name: p for name, p in layer.named_parameters(recurse=False) if p.requires_grad}
    dtype = next(iter(own.values())).dtype
    used = [index for index, grad in enumerate(call.grads) if grad is not None]
    deltas = [grad for grad in call.grads if grad is not None]
    # Autocast is off here, so its half-precision activations are brought to the parameters' type.
    inputs = [x.to(dtype) if widen(x) is not x else x for x in call.inputs]
    input_axes = [_axis(call, ("input", index), x) for index, x in enumerate(inputs)]
    delta_axes = [_axis(call, ("output", index), x) for index, x in zip(used, deltas, strict=True)]
    if None in delta_axes:
        raise call.shared_output()

    def one_sample(xs: list[Tensor], ds: list[Tensor]) -> dict[str, Tensor]:
        def forward(parameters: dict[str, Tensor]) -> list[Tensor]:
            replacements = iter(xs)
            args, kwargs = tree_map_only(Tensor, lambda _: next(replacements), arguments)
            buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
            output = functional_call(layer, parameters | buffers, args, kwargs, tie_weights=False)
            return [tensors_in(output)[index] for index in used]

        outputs, pull_back = vjp(forward, own)[:2]
        return pull_back([d.to(output.dtype) for d, output in zip(ds, outputs, strict=True)])[0]

    def split(tensors: list[Tensor], axes: list[int | None]) -> list[Tensor]:
        return [x if at is None else x.unflatten(at, (b, -1)) for x, at in zip(tensors, axes, strict=True)]

    try:
        gradients = vmap(one_sample, (input_axes, delta_axes), randomness="error")(
            split(inputs, input_axes), split(deltas, delta_axes)
        )
    except (RuntimeError, ValueError) as error:
        remedy = "Build it from standard layers, such as Linear, Conv, Embedding and LayerNorm, or freeze it."
        raise NotExact(f"{call} cannot be run again on single samples", remedy) from error
    for name, parameter in own.items():
        yield parameter, widen(gradients[name])


def _axis(call: Call, role: tuple[str, int], x: Tensor) -> int | None:
    """Samples come first, or second in a batch of sequences."""
    leading: torch.Size = x.shape[: 2 if x.ndim == 3 else 1]
    return call.layout.axis((call.name, role), leading)
