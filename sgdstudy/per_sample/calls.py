"""One call of one layer: what went in, the gradient that came back, and where the samples lie."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from sgdstudy.errors import InputError
from sgdstudy.per_sample.gradients import Term, add, widen

Terms = Iterator[tuple[Tensor | None, Term]]
Rule = Callable[["Call"], Terms]


class NotExact(InputError):
    """The samples have no gradients of their own here, or those cannot be told apart."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        """`remedy` is a sentence that says what would make them exact."""
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return self.reason


@dataclass
class Layout:
    """Finds the axis that runs over samples.

    Sizes alone can mislead: a sequence may be as long as the batch. So `audit` has the axes learnt
    at a batch size that no other axis shares, and tests them.
    """

    batch_size: int = 0
    learning: bool = False
    axes: dict[Hashable, int | None] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # The layers whose output has no axis for the samples.

    def axis(self, key: Hashable, leading: Sequence[int]) -> int | None:
        """The axis among sizes `leading`, or None if all samples share the tensor."""
        key = (key, len(leading))
        if not self.learning and key in self.axes:
            axis = self.axes[key]
            fits = axis is None or leading[axis] % self.batch_size == 0
            return axis if fits else None
        found = [axis for axis, size in enumerate(leading) if size == self.batch_size]
        if len(found) > 1 and self.batch_size > 1:
            raise NotExact("more than one axis of a layer's output could run over the samples", "Call `audit` first.")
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
        self.spread: list[Tensor | None] = []  # If its output is shared: the gradients where that is broadcast.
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

    def intact(self) -> bool:
        return [x._version for x in self.inputs] == self._versions

    def terms(self) -> Terms:
        if not self.intact():
            raise NotExact(f"the input of {self} was overwritten after the call", "Do not change it in place.")
        return self.rule(self)

    def by_sample(self, features: int, vectors: bool = False) -> tuple[Tensor, Tensor]:
        """The input and the output gradient as [b, T, *the last `features` axes of the output].

        With `vectors`, T is left out if the layer's input has no such axis.
        """
        (x,), (delta,) = self.inputs, self.grads
        assert delta is not None
        leading, b = delta.shape[: delta.ndim - features], self.layout.batch_size
        if self.spread:
            x, delta = x.expand(b, *x.shape), self.unsummed(delta)
            leading, axis = torch.Size([b, *leading]), 0
        elif (axis := self.layout.axis(self.name, leading)) is None:  # type: ignore[assignment]
            raise self.shared_output()
        x, delta = widen(x), widen(delta)
        if vectors and leading == (b,):
            return x, delta
        if axis:
            x, delta = x.movedim(axis, 0), delta.movedim(axis, 0)
        rest = len(leading)
        return x.reshape(b, -1, *x.shape[rest:]), delta.reshape(b, -1, *delta.shape[rest:])

    def lacks_samples(self) -> bool:
        """While the layout is being learnt: whether this looks up, or projects, something that all samples share."""
        if type(self.layer) not in (nn.Embedding, nn.Linear):
            return False
        leading = self.inputs[0].shape if type(self.layer) is nn.Embedding else self.inputs[0].shape[:-1]
        return self.layout.axis(self.name, leading) is None

    def unsummed(self, summed: Tensor) -> Tensor:
        """Each sample's gradient of a shared output, [b, *its shape]."""
        parts, b = [], self.layout.batch_size
        for use, grad in enumerate(self.spread):
            if grad is None:
                continue
            axis = self.layout.axis((self.name, "use", use), grad.shape[:-1])
            if axis is None or grad.numel() != b * summed.numel():
                raise self.shared_output()
            parts.append(grad.movedim(axis, 0).reshape(b, *summed.shape))
        return add(parts)

    def watch_broadcasts(self, nodes: list[Node]) -> None:
        self.spread = [None] * len(nodes)
        for index, node in enumerate(nodes):
            node.register_prehook(partial(_keep, self.spread, index, 0, None))

    def shared_output(self) -> NotExact:
        return NotExact(
            f"the output of {self} has no axis that runs over the samples",
            "Call it once on the whole batch. If all samples share its output, add that to them as it is.",
        )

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
