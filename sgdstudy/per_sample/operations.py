"""Each sample's gradient of an operation's weight, from the saved input a and the result's gradient δ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from sgdstudy.errors import NotExact
from sgdstudy.per_sample.anatomy import RESHAPES
from sgdstudy.per_sample.gradients import Outer, Term, dense, is_factored_cheaper, widen
from sgdstudy.per_sample.graph import Node, call, fitted, name_of, shape_of
from sgdstudy.per_sample.layout import Layout

MOST_LOOPED = 2**22  # An operation with no rule is run for each sample, if that touches no more numbers than this.


class Batch(NamedTuple):
    layout: Layout
    size: int

    def split(self, x: Tensor) -> Tensor:
        return self.layout.split(widen(x), self.size)


Rule = Callable[[Node, int, Tensor, Batch], Term]  # Of the node, the number of its input, and δ.


def input_shape(node: Node, index: int) -> torch.Size:
    return shape_of(*node.next_functions[index])


def linear(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    """∇W = Σ_t a_t δ_tᵀ over a sample's positions t."""
    if getattr(node, "_saved_alpha", 1) != 1 or getattr(node, "_saved_beta", 1) != 1:
        return looped(node, index, delta, batch)
    if index == 0:
        return summed(node, index, delta, batch)
    a = node._saved_mat1 if index == 2 else node._saved_self
    return Outer(batch.split(a), batch.split(delta))


def dot_product(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    return batch.split(node._saved_self * delta[:, None]).sum(1)


def summed(node: Node, index: int, grad: Tensor, batch: Batch) -> Term:
    """For a weight that is broadcast. `grad` is its gradient before autograd adds up the copies."""
    shape, parts = input_shape(node, index), batch.split(grad)
    padded = (1,) * (grad.ndim - len(shape)) + shape
    if padded[batch.layout.axis] != 1 or any(own not in (1, all) for own, all in zip(padded, grad.shape, strict=True)):
        raise NotExact(f"a weight of shape {tuple(shape)} is not the same for every sample")
    return parts.sum_to_size(batch.size, *padded).reshape(batch.size, *shape)


def repeated(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    """For a weight that is copied for each sample, such as a class token."""
    try:
        return summed(node, index, delta, batch)
    except NotExact:
        return looped(node, index, delta, batch)


def elementwise(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    return summed(node, index, call(node, delta)[index], batch)  # type: ignore[arg-type]


def embedding(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    if node._saved_scale_grad_by_freq:
        raise NotExact("an Embedding scales its gradient by the batch's own counts")
    return looked_up(node, batch.split(node._saved_indices), batch.split(delta))


def looked_up(node: Node, ids: Tensor, delta: Tensor) -> Outer:
    """A Linear layer on one-hot rows, of which the padding row has no gradient."""
    ids, delta = ids.reshape(len(delta), -1), delta.reshape(len(delta), -1, delta.shape[-1])
    if 0 <= node._saved_padding_idx < node._saved_weight_sym_argsize_0:
        delta = delta.masked_fill((ids == node._saved_padding_idx)[..., None], 0)
    return Outer(ids.long(), delta)


def layer_norm(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    """∇weight = Σ_t δ_t ⊙ â_t, where â is the normalised input."""
    if index == 1:
        mean, scale = node._saved_result1, node._saved_result2
        centred = (widen(node._saved_input) - mean).mul_(delta)
        scale, centred = (batch.split(x).reshape(batch.size, scale.numel() // batch.size, -1) for x in (scale, centred))
        return torch.bmm(scale.mT, centred).view(batch.size, *input_shape(node, index))
    return summed(node, index, delta, batch)


def rms_norm(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    return summed(node, index, widen(node._saved_input) * node._saved_result1 * delta, batch)


def group_norm(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    if index == 1:
        mean, scale = (x[..., None] for x in (node._saved_result1, node._saved_result2))
        groups = widen(node._saved_input).reshape(len(delta), node._saved_group, -1)
        delta = ((groups - mean) * scale).view(delta.shape) * delta
    return by_channel(delta, batch)


def batch_norm(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    """On its running statistics it treats each sample alone."""
    if node._saved_training:
        raise NotExact("BatchNorm mixes the samples")
    if index == 1:
        eps = node._saved_eps if name_of(node) == "NativeBatchNorm" else node._saved_epsilon
        a = widen(node._saved_input)
        delta = F.batch_norm(a, node._saved_running_mean.to(a), node._saved_running_var.to(a), eps=eps) * delta
    return by_channel(delta, batch)


def by_channel(x: Tensor, batch: Batch) -> Tensor:
    return batch.split(x).sum([1, *range(3, x.ndim + 1)])


def convolution(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    """A Linear layer on each patch of the input. In a transposed one, a and δ trade places."""
    if index == 2:
        return by_channel(delta, batch)
    shape, groups, b = input_shape(node, index), node._saved_groups, batch.size
    a, delta = (batch.split(x).flatten(0, 1) for x in (node._saved_input, delta))
    a, delta = (delta, a) if node._saved_transposed else (a, delta)
    images, positions = len(a), math.prod(delta.shape[2:])
    factored = groups == 1 and is_factored_cheaper(positions * images // b, shape[0], shape[1:].numel())
    # With the batch folded into the groups, oneDNN needs no copy of the patches. That wins once they
    # are many. cuDNN would compute it in TF32.
    many = a.shape[1] > 4 and positions > 32
    if many and not factored and a.ndim == 4 and a.is_cpu and a.dtype == torch.float32:
        a, delta = a.flatten(0, 1)[None], delta.flatten(0, 1)[None]
        geometry = node._saved_stride, node._saved_padding, node._saved_dilation
        each = conv2d_weight(a, (images * shape[0], *shape[1:]), delta, *geometry, images * groups)
    else:
        left, right = (x.reshape(images * groups, -1, positions) for x in (delta, patches(node, a, delta, shape[2:])))
        if factored:
            return Outer(*(x.mT.reshape(b, -1, x.shape[1]) for x in (left, right)))
        # BLAS is twice as fast with the thinner factor on the left.
        each = (right @ left.mT).mT if right.shape[1] < left.shape[1] else left @ right.mT
    return each.reshape(b, *shape) if images == b else each.reshape(b, -1, *shape).sum(1)


def patches(node: Node, a: Tensor, delta: Tensor, kernel: torch.Size) -> Tensor:
    """[images, channels, *kernel, *δ's positions], as a view of the padded input."""
    dims = len(kernel)
    a = F.pad(a, [side for width in reversed(node._saved_padding) for side in (width, width)])
    for axis, (size, stride, gap) in enumerate(zip(kernel, node._saved_stride, node._saved_dilation, strict=True), 2):
        a = a.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap].narrow(axis, 0, delta.shape[axis])
    return a.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims))


def looped(node: Node, index: int, delta: Tensor, batch: Batch) -> Term:
    return looped_over_results(node, index, {0: delta}, batch)


def looped_over_results(node: Node, index: int, deltas: dict[int, Tensor], batch: Batch) -> Term:
    """Any other operation: send back each sample's part of each result's δ alone."""
    found = []
    for one in torch.eye(batch.size):
        alone = {slot: delta * batch.layout.spread(one, delta) for slot, delta in deltas.items()}
        found.append(through_node(node, index, alone))
    return torch.stack(found)


def through_node(node: Node, index: int, given: dict[int, Tensor]) -> Tensor:
    slots = range(len(node._input_metadata))
    grads = [fitted(given[slot], (node, slot)) if slot in given else None for slot in slots]
    return widen(fitted(call(node, *grads)[index].to_dense(), node.next_functions[index]))  # type: ignore[union-attr]


# Each with the inputs that may be weights.
RULES: dict[str, tuple[Rule, tuple[int, ...]]] = {
    "Addmm": (linear, (0, 2)),
    "Mm": (linear, (1,)),
    "Mv": (dot_product, (1,)),
    "Embedding": (embedding, (0,)),
    "Convolution": (convolution, (1, 2)),
    "NativeLayerNorm": (layer_norm, (1, 2)),
    "FusedRmsNorm": (rms_norm, (1,)),
    "NativeGroupNorm": (group_norm, (1, 2)),
    **dict.fromkeys(["NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"], (batch_norm, (1, 2))),
    **dict.fromkeys(["Expand", "Repeat"], (repeated, (0,))),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pow", "Addcmul", "PreluKernel"], (elementwise, (0, 1, 2))),
}
ROWS_FIRST = {"Addmm", "Convolution", "NativeGroupNorm"}  # Their second axis holds features.


def rule_for(node: Node, index: int) -> Rule:
    rule, weights = RULES.get(name_of(node), (looped, ()))
    return rule if index in weights else looped


def sample_gradients(node: Node, index: int, deltas: dict[int, Tensor], batch: Batch) -> Term:
    """Of input number `index`, from the gradients of the node's results."""
    if any(delta.is_complex() for delta in deltas.values()):
        raise NotExact("some weights are complex")
    if deltas.keys() == {0}:
        return rule_for(node, index)(node, index, deltas[0], batch)
    return looped_over_results(node, index, deltas, batch)


def why_unreadable(node: Node, index: int, b: int, name: str) -> str | None:
    if rule_for(node, index) is not looped:
        return None
    if name_of(node).endswith(("Rnn", "RnnLayer")):
        return f"{name} belongs to a fused recurrent layer"
    costly = b * shape_of(node).numel() > MOST_LOOPED
    return f"the operation {name_of(node)} uses {name}, and would have to be run for each sample" if costly else None


def pulled_back(term: Term, node: Node, index: int, slot: int) -> Term:
    """Through an operation on weights alone, from its result number `slot` to its input number `index`."""
    name, shape = name_of(node), input_shape(node, index)
    if isinstance(term, Outer) and term.left.is_floating_point() and name == "T":
        return Outer(term.right, term.left)
    if name in RESHAPES and shape == shape_of(node):
        return term
    each: Any = dense(term, shape_of(node, slot))
    if name in RESHAPES:
        return each.reshape(len(each), *shape)
    if name == "Embedding":
        return looked_up(node, node._saved_indices.expand(each.shape[:-1]), each)
    return torch.stack([through_node(node, index, {slot: one}) for one in each])
