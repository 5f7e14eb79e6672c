"""What a graph's structure says of a loss: where the data enters, and how the samples' terms become one number."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from sgdstudy.per_sample.graph import Graph, Node, is_custom, is_opaque, name_of, shape_of

RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze", "Clone", "ToCopy", "Alias"}
REARRANGEMENTS = RESHAPES | {"Permute", "Transpose", "T", "Slice"}
ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "MseLoss"}
ADDITIVE = RESHAPES | {"Add", "Sub", "Rsub", "Neg", "Sum", "Mean"}
INDICES = ("_saved_indices", "_saved_index", "_saved_target", "_saved_mask", "_saved_condition")
MEAN = 1  # A loss function's `reduction`, as its node saves it.


class Anatomy:
    """`weights` are the nodes that depend on parameters alone. `entries` mix those with constants that may be data.

    `head` are the scalars that lead to the loss, and `reductions` those of them that add up the samples' terms.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights: set[Node] = set()
        self.entries: set[Node] = set()
        for node in reversed(graph.order):
            children = graph.children(node)
            if not children:
                if isinstance(getattr(node, "variable", None), nn.Parameter):
                    self.weights.add(node)
            elif self.weights.issuperset(children):
                (self.entries if self._may_take_data(node) else self.weights).add(node)
            elif name_of(node) in REARRANGEMENTS and children[0] in self.entries:
                self.entries.add(node)
        self.head = {graph.root}
        self.reductions: list[Node] = []
        for node in graph.order:
            if node in self.head and node not in self.weights:
                edges = [edge for edge in graph.inputs[node] if edge[0] is not None]
                if all(shape_of(*edge).numel() == 1 for edge in edges):
                    self.head.update(child for child, _ in edges)
                else:
                    self.reductions.append(node)

    def _may_take_data(self, node: Node) -> bool:
        """A constant of a weight's own shape is no data: a mask, or the centre of a penalty."""
        indexes = any(hasattr(type(node), name) for name in INDICES)
        if indexes or is_custom(node) or name_of(node) in ("Expand", "Repeat"):
            return True
        edges = self.graph.inputs[node]
        given = [edge for edge in edges if edge[0] is not None]
        return len(given) < len(edges) and not (name_of(node) in ELEMENTWISE and shape_of(*given[0]) == shape_of(node))

    def is_linear(self, node: Node) -> bool:
        scales = name_of(node) in ("Mul", "Div") and len(self.graph.children(node)) == 1
        return scales or name_of(node) in ADDITIVE

    @cached_property
    def penalty(self) -> set[Node]:
        """The `weights` that are only added to the loss, and so shift every sample's gradient alike."""
        found: set[Node] = set()
        for node in self.graph.order:
            users = [user for user, _ in self.graph.users[node]]
            added = all(user in found or (user in self.head and self.is_linear(user)) for user in users)
            if added and node in self.weights:
                found.add(node)
        return found

    def mean_count(self, reduction: Node) -> Tensor | int | None:
        """What a mean divides by. None for a sum."""
        if getattr(reduction, "_saved_reduction", None) != MEAN and name_of(reduction) != "Mean":
            return None
        if hasattr(type(reduction), "_saved_total_weight"):
            return reduction._saved_total_weight
        return math.prod(shape_of(*self.graph.inputs[reduction][0]))

    def why_unequal(self, b: int) -> str | None:
        """Why the loss is not a plain mean or sum over b samples, if the graph shows it. It reads from the device."""
        combining = self.head - self.weights - set(self.reductions)
        if not all(map(self.is_linear, combining)):
            return "the loss is a nonlinear function of the samples' sum"
        counts = [self.mean_count(node) for node in self.reductions if not is_opaque(node)]
        divisors = [node._saved_other for node in combining if name_of(node) == "Div" and not is_opaque(node)]
        counts += [divisor for divisor in divisors if is_computed(divisor)]
        if any(float(count) % b for count in counts if count is not None) or any(
            map(self._has_shares, self.reductions)
        ):
            return "the loss is averaged over unequal numbers of tokens or weights"
        return None

    def _has_shares(self, reduction: Node) -> bool:
        """Whether it sums terms times unequal constants that add up to 1, such as `mask / mask.sum()`."""
        product = self.graph.inputs[reduction][0][0]
        if name_of(reduction) != "Sum" or name_of(product) != "Mul" or is_opaque(product):
            return False
        if len(self.graph.children(product)) == 2:
            return False
        shares = product._saved_self if self.graph.inputs[product][0][0] is None else product._saved_other
        return isinstance(shares, Tensor) and abs(float(shares.sum()) - 1) < 1e-3 and bool(shares.min() < shares.max())

    def sample_weight(self, b: int) -> tuple[Tensor, bool]:
        """The factor of a sample's term in the loss, and whether a mean gave it its 1/b."""
        root, reduction = (self.graph.root, 0), self.reductions[0]
        factor = next(
            grad for node, grad in self.graph.replay({root: self.graph.filled(root, 1.0)}) if node is reduction
        )
        averaged = self.mean_count(reduction) is not None
        return factor.sum() / (b if averaged else 1), averaged


def is_computed(divisor: Tensor | float) -> bool:
    """Whether it was a tensor, such as `mask.sum()`. A Python number is saved as one that promotes no type."""
    if not isinstance(divisor, Tensor):
        return False
    narrow = torch.zeros((), dtype=torch.float16 if divisor.is_floating_point() else torch.int8)
    return torch.result_type(divisor, narrow) != narrow.dtype
