"""Per-sample gradients of the common layers, from the input a and the output gradient δ."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight
from torch.nn.modules.batchnorm import _BatchNorm

from sgdstudy.per_sample.calls import Call, Rule, Terms
from sgdstudy.per_sample.gradients import Outer


def linear(call: Call) -> Terms:
    """∇W = Σ_t δ_t a_tᵀ and ∇bias = Σ_t δ_t, over a sample's positions t."""
    own = call.layer._parameters
    a, delta = call.by_sample(features=1, vectors=True)
    yield own["weight"], Outer(delta, a)
    yield own.get("bias"), delta if delta.ndim == 2 else delta.sum(1)


def convolution(call: Call) -> Terms:
    """A Linear layer on each patch of the input."""
    layer: Any = call.layer
    a, delta = call.by_sample(features=layer.weight.ndim - 1)
    if layer.weight.requires_grad:
        gradients = _kernel_gradients(layer, a.flatten(0, 1), delta.flatten(0, 1))
        gradients = gradients.reshape(*a.shape[:2], *layer.weight.shape)
        yield layer.weight, gradients[:, 0] if a.shape[1] == 1 else gradients.sum(1)
    yield layer.bias, delta.flatten(3).sum((1, 3))


def _kernel_gradients(layer: Any, a: Tensor, delta: Tensor) -> Tensor:
    b, dims, groups, positions = len(a), a.ndim - 2, layer.groups, math.prod(delta.shape[2:])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    # With the batch folded into the groups, oneDNN needs no copy of the patches. That wins once they
    # are many. cuDNN would compute it in TF32.
    many = layer.in_channels > 4 and positions > 32
    simple = dims == 2 and mode == "constant" and not isinstance(layer.padding, str)
    if many and simple and a.is_cpu and a.dtype == torch.float32:
        shape = (b * layer.out_channels, *layer.weight.shape[1:])
        a, delta = a.flatten(0, 1)[None], delta.flatten(0, 1)[None]
        return conv2d_weight(a, shape, delta, layer.stride, layer.padding, layer.dilation, b * groups)
    patches = F.pad(a, layer._reversed_padding_repeated_twice, mode)
    for axis, size, stride, gap in zip(
        range(2, 2 + dims), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        patches = patches.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    patches = patches.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims))
    delta, patches = (x.reshape(b * groups, -1, positions) for x in (delta, patches))
    # BLAS is twice as fast with the thinner factor on the left.
    return (patches @ delta.mT).mT if patches.shape[1] < delta.shape[1] else delta @ patches.mT


def embedding(call: Call) -> Terms:
    """A Linear layer on one-hot rows, of which the padding row has no gradient."""
    layer: Any = call.layer
    ids, delta = call.by_sample(features=1)
    if layer.padding_idx is not None:
        delta = delta.masked_fill((ids == layer.padding_idx)[..., None], 0)
    yield layer.weight, Outer(ids.long(), delta)


def layer_norm(call: Call) -> Terms:
    """∇weight = Σ_t δ_t ⊙ â_t, where â is the normalised input."""
    layer: Any = call.layer
    a, delta = call.by_sample(features=len(layer.normalized_shape))
    yield layer.weight, (delta * F.layer_norm(a, layer.normalized_shape, eps=layer.eps)).sum(1)
    yield layer.bias, delta.sum(1)


def group_norm(call: Call) -> Terms:
    layer: Any = call.layer
    a, delta = call.by_sample(features=call.inputs[0].ndim - 1)
    normalised = F.group_norm(a.flatten(0, 1), layer.num_groups, eps=layer.eps).view_as(a)
    yield layer.weight, _channel_sums(delta * normalised)
    yield layer.bias, _channel_sums(delta)


def frozen_batch_norm(call: Call) -> Terms:
    """BatchNorm on its running statistics, which treats each sample alone."""
    layer: Any = call.layer
    a, delta = call.by_sample(features=call.inputs[0].ndim - 1)
    mean, variance = layer.running_mean.to(a.dtype), layer.running_var.to(a.dtype)
    normalised = F.batch_norm(a.flatten(0, 1), mean, variance, eps=layer.eps).view_as(a)
    yield layer.weight, _channel_sums(delta * normalised)
    yield layer.bias, _channel_sums(delta)


def _channel_sums(x: Tensor) -> Tensor:
    return x.sum([1, *range(3, x.ndim)])


RULES: dict[type, Rule] = {
    nn.Linear: linear,
    nn.modules.linear.NonDynamicallyQuantizableLinear: linear,
    **dict.fromkeys([nn.Conv1d, nn.Conv2d, nn.Conv3d], convolution),
    nn.Embedding: embedding,
    nn.LayerNorm: layer_norm,
    nn.GroupNorm: group_norm,
    **dict.fromkeys([nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d], frozen_batch_norm),
}


def rule_for(layer: nn.Module) -> Rule | None:
    """None for any layer that may compute something else: a subclass, or a reparametrised weight."""
    if type(layer) is nn.Embedding and layer.scale_grad_by_freq:
        return None
    return RULES.get(type(layer)) if "weight" in layer._parameters and "forward" not in vars(layer) else None


def mixes_samples(layer: nn.Module) -> bool:
    """Whether this is BatchNorm on the statistics of the batch."""
    return isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)
