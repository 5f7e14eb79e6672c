"""One call of one layer: what went in, the gradient that came back, and where the samples lie."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from sgdstudy.errors import InputError
from sgdstudy.per_sample.gradients import Term, widen

Terms = Iterator[tuple[Tensor | None, Term]]
Rule = Callable[["Call"], Terms]


class NotExact(InputError):
    """The samples have no gradients of their own here, or those cannot be told apart."""


@dataclass
class Layout:
    """Finds the axis that runs over samples.

    Sizes alone can mislead: a sequence may be as long as the batch. So `audit` has the axes learnt
    at a batch size that no other axis shares, and tests them.
    """

    batch_size: int = 0
    learning: bool = False
    axes: dict[Hashable, int | None] = field(default_factory=dict)

    def axis(self, key: Hashable, leading: Sequence[int]) -> int | None:
        """The axis among sizes `leading`, or None if all samples share the tensor."""
        key = (key, len(leading))
        if not self.learning and key in self.axes:
            axis = self.axes[key]
            fits = axis is None or leading[axis] % self.batch_size == 0
            return axis if fits else None
        found = [axis for axis, size in enumerate(leading) if size == self.batch_size]
        if len(found) > 1 and self.batch_size > 1:
            raise NotExact(
                f"a layer has leading axes {tuple(leading)} at a batch of {self.batch_size}, "
                "so more than one of them could run over the samples"
            )
        if self.learning:
            merged = bool(leading) and leading[0] % self.batch_size == 0  # As in [b·T, features].
            self.axes[key] = found[0] if found else 0 if merged else None
            return self.axes[key]
        return found[0] if found else None


class Call:
    """`rule` turns the inputs and the output gradients into terms of the per-sample gradients."""

    def __init__(self, name: str, layer: nn.Module, rule: Rule, inputs: list[Tensor], layout: Layout):
        self.name, self.layer, self.rule, self.inputs, self.layout = name, layer, rule, inputs, layout
        self.grads: list[Tensor | None] = []
        self.nodes: list[Node] = []
        self._versions = [x._version for x in inputs]

    def watch(self, output: Tensor) -> None:
        """Keep the gradient of `output` as it is now, whatever is later done to it in place."""
        self.grads.append(None)
        base, geometry = output._base, None
        # Writing to a view drops its node from the graph, so a mere reshape is watched through its base.
        if base is not None and base.numel() == output.numel() and base.grad_fn is not None:
            output, geometry = base, (base.stride(), output.shape, output.stride())
        if node := output.grad_fn:
            node.register_prehook(partial(_keep, self.grads, len(self.grads) - 1, output.output_nr, geometry))
            self.nodes.append(node)

    def terms(self) -> Terms:
        if [x._version for x in self.inputs] != self._versions:
            raise NotExact(f"the input of {self} was overwritten after the call")
        return self.rule(self)

    def by_sample(self, features: int, vectors: bool = False) -> tuple[Tensor, Tensor]:
        """The input and the output gradient as [b, T, *the last `features` axes of the output].

        With `vectors`, T is left out if the layer's input has no such axis.
        """
        (x,), (delta,) = self.inputs, self.grads
        assert delta is not None
        leading, b = delta.shape[: delta.ndim - features], self.layout.batch_size
        axis = self.layout.axis(self.name, leading)
        if axis is None:
            raise NotExact(f"the output of {self}, {tuple(delta.shape)}, has no axis for {b} samples")
        x, delta = widen(x), widen(delta)
        if vectors and leading == (b,):
            return x, delta
        if axis:
            x, delta = x.movedim(axis, 0), delta.movedim(axis, 0)
        rest = len(leading)
        return x.reshape(b, -1, *x.shape[rest:]), delta.reshape(b, -1, *delta.shape[rest:])

    def __str__(self) -> str:
        return f"{self.name or 'the module'} ({type(self.layer).__name__})"


def _keep(grads: list[Tensor | None], index: int, output: int, geometry: Any, incoming: Any) -> None:
    grad = incoming[output]
    if grad is not None and geometry is not None:
        base_stride, shape, stride = geometry
        if grad.stride() != base_stride:
            grad = grad.new_empty_strided(grad.shape, base_stride).copy_(grad)
        grad = grad.as_strided(shape, stride)
    grads[index] = grad


def nodes_of(tensors: Iterable[Tensor]) -> list[Node]:
    return [x.grad_fn or get_gradient_edge(x).node for x in tensors if x.requires_grad]


def leaves(roots: Iterable[Node], shortcuts: dict[Node, list[Node]]) -> Iterator[Any]:
    """The leaves of the autograd graph under `roots`, passing over each recorded call.

    `shortcuts` leads from a call's output to its inputs, so a parameter found here has a use that no
    call accounts for.
    """
    stack: list[Any] = list(roots)
    seen = {None}
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in shortcuts:
            stack += shortcuts[node]
        elif following := node.next_functions:
            stack += [edge[0] for edge in following]
        elif hasattr(node, "variable"):
            yield node
