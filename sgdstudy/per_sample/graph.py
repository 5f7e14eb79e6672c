"""A loss's autograd graph, and further backward passes through it that the training cannot notice.

Such a pass calls the graph's nodes itself. So it runs no hook, frees no saved tensor, and writes no `.grad`.
"""

from collections.abc import Container, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sgdstudy.errors import NotExact

Node = Any  # A `grad_fn`. PyTorch generates a class for each operation.
Edge = tuple[Node, int]  # A node, and the number of one of its results.
SHOWS_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")  # PyTorch 2.8 does not.
HELD = "a hook holds the tensors that were saved for the backward pass"


class Graph:
    """`inputs[node]` are the edges that a node sends gradients along, and `users[node]` say who sends it one."""

    def __init__(self, root: Node, device: torch.device) -> None:
        """`root` made the loss, which is on `device`."""
        self.root, self.device = root, device
        self.inputs: dict[Node, Sequence[Edge]] = {}
        self.users: dict[Node, list[tuple[Node, int]]] = {root: []}
        self.leaves: list[Node] = []
        stack, users = [root], self.users
        while stack:
            node = stack.pop()
            edges = self.inputs[node] = node.next_functions
            if not edges:
                self.leaves.append(node)
            for index, (child, _) in enumerate(edges):
                if child in users:
                    users[child].append((node, index))
                elif child is not None:
                    users[child] = [(node, index)]
                    stack.append(child)

    @cached_property
    def order(self) -> list[Node]:
        """Each node comes after all of its users."""
        waiting = {node: len(users) for node, users in self.users.items()}
        ready, order = [self.root], []
        while ready:
            order.append(ready.pop())
            for child in self.children(order[-1]):
                waiting[child] -= 1
                if not waiting[child]:
                    ready.append(child)
        return order

    def children(self, node: Node) -> list[Node]:
        return [child for child, _ in self.inputs[node] if child is not None]

    def filled(self, edge: Edge, value: float) -> Tensor:
        """A gradient for one of the loss's last results."""
        result = edge[0]._input_metadata[edge[1]]
        return torch.full(result.shape, value, dtype=result.dtype, device=self.device)

    def replay(self, seeds: dict[Edge, Tensor], skipped: Container[Node] = ()) -> Iterator[tuple[Node, Tensor]]:
        """Send `seeds` back, and yield each node that they reach with its first result's gradient.

        It empties `seeds`, so that no gradient outlives its use.
        """
        for node in self.order:
            grads = [seeds.pop((node, slot), None) for slot in range(len(node._input_metadata))]
            if all(grad is None for grad in grads):
                continue
            if grads[0] is not None:
                yield node, grads[0]
            edges = self.inputs[node]
            for edge, grad in zip(edges, send_back(node, grads) if edges else (), strict=True):
                if grad is not None and edge[0] is not None and edge[0] not in skipped:
                    add_to(seeds, edge, fitted(grad, edge))


def add_to(grads: dict[Edge, Tensor], edge: Edge, grad: Tensor) -> None:
    grads[edge] = grads[edge] + grad if edge in grads else grad


def name_of(node: Node) -> str:
    """The operation, such as "Addmm"."""
    return type(node).__name__.partition("Backward")[0]


def shape_of(node: Node, slot: int = 0) -> torch.Size:
    """Of one of the node's results, and so of the gradient that it gets."""
    return torch.Size(node._input_metadata[slot].shape)


def fitted(grad: Tensor, edge: Edge) -> Tensor:
    """As autograd passes a gradient on: summed over what was broadcast, and in the result's type."""
    result = edge[0]._input_metadata[edge[1]]
    summed = grad if list(grad.shape) == list(result.shape) else grad.sum_to_size(result.shape)
    return summed.to(result.dtype)


def call(node: Node, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    found = node(*grads)
    return found if isinstance(found, tuple) else (found,)


def send_back(node: Node, grads: list[Tensor | None]) -> Sequence[Tensor | None]:
    """An opaque node is not run. It hands a gradient to each input of the same shape."""
    if not is_opaque(node):
        return call(node, *grads)
    by_shape = {grad.shape: grad for grad in grads if grad is not None}
    return [None if edge[0] is None else by_shape.get(shape_of(*edge)) for edge in node.next_functions]


@cache
def saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def packed(node: Node) -> list[Any]:
    """What stands for the node's saved tensors where a hook has taken them, as checkpointing does."""
    found = []
    for name in saved_names(node.__class__) if SHOWS_HOOKS else ():
        saved = getattr(node, name)
        for each in saved if type(saved) is tuple else (saved,):
            if each is not None and each.unpack_hook is not None:
                found.append(each.data)
    return found


def is_checkpointed(node: Node) -> bool:
    """Without `SHOWS_HOOKS`, and before the backward pass. Where hooks are disabled, a recomputation cannot start."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("checkpointed"):
            for name in saved_names(node.__class__):
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def is_custom(node: Node) -> bool:
    """Whether it is none of PyTorch's own operations, but a custom function or compiled code."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def is_opaque(node: Node) -> bool:
    """Whether to run it would run the user's code, as a checkpointed layer does too."""
    return is_custom(node) or (bool(packed(node)) if SHOWS_HOOKS else is_checkpointed(node))


def why_hidden(node: Node) -> str | None:
    """Why the node's saved tensors cannot be read during the backward pass, as well as by it."""
    if not SHOWS_HOOKS and is_checkpointed(node):
        return f"PyTorch {torch.__version__} hides what a checkpointed layer saves"
    return None if all(hasattr(holder, "handles") for holder in packed(node)) else HELD


class KeptHandles(dict):
    """Checkpointing allows one read of a recomputed tensor, and then sets its handle to None."""

    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


def allow_reading(node: Node) -> None:
    """During the backward pass, leave the node its saved tensors after they have been read here."""
    for holder in packed(node):
        if not hasattr(holder, "handles"):
            raise NotExact(HELD)
        holder.handles = KeptHandles(holder.handles)


class plain_arithmetic:
    """No graph, and no autocast."""

    def __enter__(self) -> None:
        self._grad, self._autocast = torch.is_grad_enabled(), torch._C._DisableAutocast()
        torch._C._set_grad_enabled(False)
        self._autocast.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._autocast.__exit__(*exception)
        torch._C._set_grad_enabled(self._grad)
