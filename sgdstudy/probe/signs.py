"""A batch's variance from a second backward pass, in which half of the samples count negatively.

With g = Σ c_i and balanced random signs s_i, E‖Σ s_i c_i‖² = b/(b − 1)·Σ‖c_i − c̄‖².
"""

from collections.abc import Container

import torch
from torch import Tensor

from sgdstudy.errors import NotExact
from sgdstudy.per_sample.anatomy import Anatomy
from sgdstudy.per_sample.gradients import length
from sgdstudy.per_sample.graph import Edge, add_to, call, fitted, is_opaque, plain_arithmetic, shape_of
from sgdstudy.per_sample.survey import Survey, terms_of


def has_signs(anatomy: Anatomy, survey: Survey) -> bool:
    """Whether each term of the loss has a known sample, and a second pass would run none of the user's code."""
    known = all((type(node), type(edge[0])) in survey.terms for node, edge in terms_of(anatomy))
    return known and not any(map(is_opaque, anatomy.graph.users))


def signed_lengths(
    anatomy: Anatomy, survey: Survey, size: int, weight: Tensor, trained: Container[int], seed: int
) -> list[tuple[Tensor, Tensor]]:
    """For each parameter, the length of Σ s_i c_i. `weight` is the gradient that the loss itself gets."""
    if not has_signs(anatomy, survey):
        raise NotExact("the loss's terms cannot be given signs")
    signs = (torch.randperm(size, generator=torch.Generator().manual_seed(seed)) % 2).double()
    signs = (signs - signs.mean()) / signs.std(correction=0)  # An odd batch has no equal halves.
    graph = anatomy.graph
    seeds: dict[Edge, Tensor] = {}
    below_head = graph.users.keys() - anatomy.head
    with plain_arithmetic():
        at_head = dict(graph.replay({(graph.root, 0): weight.view(shape_of(graph.root))}, below_head | anatomy.weights))
        for node, edge in terms_of(anatomy):
            grad = fitted(call(node, at_head[node])[graph.inputs[node].index(edge)], edge)  # type: ignore[arg-type]
            layout = survey.terms[type(node), type(edge[0])]
            add_to(seeds, edge, grad * layout.spread(signs, grad))
        reached = ((getattr(node, "variable", None), grad) for node, grad in graph.replay(seeds))
        return [(parameter, length(grad)) for parameter, grad in reached if id(parameter) in trained]  # type: ignore[misc]
