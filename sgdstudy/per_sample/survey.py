"""Find out from a step's own graph whether its samples mix, and along which axis each operation keeps them.

One of the samples' terms gets the gradient NaN and all others 0. NaN survives any weight, so a backward pass
marks every row that this term depends on. If samples do not mix, those rows all belong to one sample.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sgdstudy.errors import NotExact
from sgdstudy.per_sample.anatomy import Anatomy
from sgdstudy.per_sample.graph import Edge, Graph, Node, is_custom, is_opaque, name_of, shape_of, why_hidden
from sgdstudy.per_sample.layout import Layout, layouts
from sgdstudy.per_sample.operations import ROWS_FIRST, why_unreadable

PENALTY = "penalty"
MOST_REDUCTIONS = 3  # So many of a loss's terms are traced.
PLACES = ((-2, -1), (-1, -2))  # Along a tensor's first two axes. No two layouts give both to the same samples.

# From a node, for each kind of use: PENALTY, the layout in which it meets the samples, or that node's own uses.
Route = dict[tuple[type, int], Any]
Marks = dict[Node, list[np.ndarray]]  # The marked places along each of the first two axes of a node's gradient.


class Use(NamedTuple):
    """`parameter` meets the samples as input number `place` of `node`, after the nodes of `chain` have worked on it."""

    parameter: Tensor
    chain: tuple[tuple[Node, int], ...]
    node: Node
    place: int
    layout: Layout


@dataclass
class Survey:
    """It holds no node, so it serves every later graph that is built alike."""

    operations: set[type]
    routes: dict[int, Route] = field(default_factory=dict)  # By the `id` of each parameter.
    terms: dict[tuple[type, type], Layout] = field(default_factory=dict)  # Of what each reduction adds up.
    unreadable: str | None = None  # Why some operation's per-sample gradients would cost too much.
    perturbed: bool = False  # Whether a weight is combined with a constant before it meets the samples.
    ambiguous: bool = False  # Whether another axis could hold the samples as well.

    def learn_from(self, earlier: "Survey") -> None:
        """Add what an earlier graph had and this one lacks."""
        self.operations |= earlier.operations
        self.unreadable = self.unreadable or earlier.unreadable
        for key, route in self.routes.items():
            self.routes[key] = earlier.routes.get(key, {}) | route

    def uses(self, graph: Graph) -> tuple[list[Use], bool]:
        """And whether the loss has a penalty. Raises `KeyError` if the graph is not like the surveyed one."""
        if not self.operations.issuperset(map(type, graph.users)):
            raise KeyError("a new operation")
        found, penalised = [], False
        for leaf in graph.leaves:
            parameter = getattr(leaf, "variable", None)
            stack: list[Any] = [(leaf, (), self.routes[id(parameter)])] if id(parameter) in self.routes else []
            while stack:
                node, chain, route = stack.pop()
                for user, index in graph.users[node]:
                    onward = route[type(user), index]
                    if onward is PENALTY:
                        penalised = True
                    elif type(onward) is Layout:
                        found.append(Use(parameter, chain, user, index, onward))  # type: ignore[arg-type]
                    else:
                        stack.append((user, ((user, index), *chain), onward))
        return found, penalised


def terms_of(anatomy: Anatomy) -> Iterator[tuple[Node, Edge]]:
    """Each reduction, with each tensor that it adds up."""
    for node in anatomy.reductions:
        edges = anatomy.graph.inputs[node]
        yield from ((node, edge) for edge in edges if edge[0] is not None and edge[0] not in anatomy.weights)


def trace(anatomy: Anatomy) -> list[Marks]:
    """The marks of two backward passes from each of the loss's terms."""
    if any(map(is_opaque, anatomy.reductions)):
        raise NotExact("compiled code or a custom autograd function computes the loss")
    traces = []
    for _, edge in list(terms_of(anatomy))[:MOST_REDUCTIONS]:
        for place in PLACES:
            seeds = {edge: anatomy.graph.filled(edge, 0.0)}
            at = [index % length for index, length in zip(place, shape_of(*edge), strict=False)]
            seeds[edge][tuple(at)] = math.nan
            marks = {node: marked(grad) for node, grad in anatomy.graph.replay(seeds, anatomy.weights)}
            traces.append({node: places for node, places in marks.items() if places and len(places[0])})
    return traces


def marked(grad: Tensor) -> list[np.ndarray]:
    grad = grad.to_dense()
    grad = grad.sum(list(range(2, grad.ndim))) if grad.ndim > 2 else grad
    sums = [grad.sum(1), grad.sum(0)] if grad.ndim == 2 else [grad] * grad.ndim
    return [np.flatnonzero(each.isnan().cpu().numpy()) for each in sums]


def samples_reached(node: Node, layout: Layout, traces: list[Marks], b: int) -> tuple[int | None, ...] | None:
    """For each trace, the one sample that it marks at this node, or None. None in all if one marks several."""
    found: list[int | None] = []
    for marks in traces:
        if node not in marks:
            found.append(None)
            continue
        owners = layout.owners(shape_of(node)[layout.axis], b)[marks[node][layout.axis]]
        if (owners != owners[0]).any():
            return None
        found.append(int(owners[0]))
    return tuple(found)


class Surveyor:
    """Tries each reading of which samples the traces began at, until one explains every use of a parameter."""

    def __init__(self, anatomy: Anatomy, traces: list[Marks], b: int, names: Mapping[int, str]) -> None:
        self.anatomy, self.graph, self.traces, self.b, self.names = anatomy, anatomy.graph, traces, b, names
        self.fits: dict[Node, dict[Layout, tuple[int | None, ...]]] = {}
        self.reached = {node for marks in traces for node in marks}
        for node in self.graph.order:
            if node not in anatomy.weights and node not in anatomy.head:
                options = [
                    each for each in layouts(shape_of(node), b) if each.axis == 0 or name_of(node) not in ROWS_FIRST
                ]
                found = {layout: samples_reached(node, layout, traces, b) for layout in options}
                self.fits[node] = {layout: samples for layout, samples in found.items() if samples is not None}

    def survey(self) -> Survey:
        readings: dict[tuple[int | None, ...], tuple[bool, int]] = {}  # Each with its rank: a merged axis comes last.
        for node, fits in self.fits.items():
            for layout, samples in fits.items():
                if None not in samples:
                    rank = shape_of(node)[layout.axis] != self.b, layout.axis + layout.interleaved
                    readings[samples] = min(rank, readings.get(samples, rank))
        found, fault = [], NotExact("no axis of the loss's terms keeps the samples apart")
        for place, samples in enumerate(sorted(readings, key=readings.__getitem__)):
            try:
                found.append((readings[samples][0], self.explain(samples)))
            except NotExact as error:
                fault = fault if place else NotExact(str(error))
        if not found:
            raise fault
        (merged, best), *others = found
        best.ambiguous = any(merged == also_merged for also_merged, _ in others)
        if merged and best.ambiguous:
            raise NotExact("the rows of a batch may belong to its samples in two ways")
        return best

    def explain(self, samples: tuple[int | None, ...]) -> Survey:
        self.layouts = self.layouts_under(samples)
        self.result = Survey(set(map(type, self.graph.users)))
        self.result.routes = {key: {} for key in self.names}
        for leaf in self.graph.leaves:
            if (key := id(getattr(leaf, "variable", None))) in self.names:
                self.result.routes[key] = self.route(leaf, self.names[key])
        for reduction, (child, _) in terms_of(self.anatomy):
            if child in self.layouts:
                self.result.terms[type(reduction), type(child)] = self.layouts[child]
        return self.result

    def layouts_under(self, samples: tuple[int | None, ...]) -> dict[Node, Layout]:
        """Behind an opaque node there are no marks. There a tensor is read like a marked one of its length."""
        found = {}
        by_length: dict[Any, Layout] = {}
        for node in sorted(self.fits, key=lambda node: node not in self.reached):
            fits = self.fits[node].items()
            agreed = [
                layout for layout, seen in fits if all(s in (None, t) for s, t in zip(seen, samples, strict=True))
            ]
            if agreed:
                leading = shape_of(node)[:-1][:2]
                usual = by_length.setdefault(leading, agreed[0])
                found[node] = usual if node not in self.reached and usual in agreed else agreed[0]
        return found

    def route(self, node: Node, name: str) -> Route:
        route: Route = {}
        for user, index in self.graph.users[node]:
            merge(route, {(type(user), index): self.onward(node, user, index, name)}, name)
        return route

    def onward(self, node: Node, user: Node, index: int, name: str) -> Any:
        anatomy = self.anatomy
        if node in anatomy.penalty or user in anatomy.penalty:
            return PENALTY
        if is_custom(user):
            raise NotExact(f"compiled code or a custom autograd function uses {name}")
        if user in anatomy.weights:
            self.result.perturbed |= len(self.graph.children(user)) < len(self.graph.inputs[user])
            return self.route(user, name)
        if user in anatomy.entries:  # Such as learnt positions, which all the samples may share.
            try:
                return self.route(user, name)
            except NotExact:
                pass
        layout = self.layouts.get(user)
        if layout is None or (node in anatomy.entries and not self.is_broadcast(user, index, layout)):
            raise NotExact(f"the samples mix, or lose their axis, between {name} and the loss")
        self.result.unreadable = self.result.unreadable or why_hidden(user) or why_unreadable(user, index, self.b, name)
        return layout

    def is_broadcast(self, node: Node, index: int, layout: Layout) -> bool:
        """Whether the node adds or hands the same input to every sample."""
        result, given = shape_of(node), shape_of(*self.graph.inputs[node][index])
        axis = layout.axis - (len(result) - len(given))
        return name_of(node) in ("Add", "Expand", "Repeat") and (axis < 0 or given[axis] == 1)


def merge(route: Route, other: Route, name: str) -> None:
    for key, onward in other.items():
        known = route.setdefault(key, onward)
        if isinstance(known, dict) and isinstance(onward, dict):
            merge(known, onward, name)
        elif known != onward:
            raise NotExact(f"{name} is used in two ways that cannot be told apart")
