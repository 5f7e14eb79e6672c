"""Listen to one backward pass, and keep only the lengths of what flows through it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sgdstudy.errors import NotExact, first_line
from sgdstudy.per_sample import gradients, graph
from sgdstudy.per_sample.gradients import FULL, Term
from sgdstudy.per_sample.graph import Node, allow_reading, name_of, plain_arithmetic, why_hidden
from sgdstudy.per_sample.operations import Batch, pulled_back, sample_gradients
from sgdstudy.per_sample.survey import Use

ADDMM, TRANSPOSE = (getattr(torch._C._functions, name) for name in ("AddmmBackward0", "TBackward0"))  # type: ignore[attr-defined]


class Shares:
    """The gradient is Σ c_i plus any penalty's. This finds each ‖c_i‖, one parameter at a time.

    `factors` has a row (parameter, x, y) with ‖c_i‖ = x_i·y_i, where a missing y is 1. `totals` has each Σ c_i, if
    asked for. An operation is read just before autograd runs it, so no activation lives longer than it would.
    """

    def __init__(self, uses: Sequence[Use], size: int, totals: bool = False) -> None:
        self.size, self.wants_totals = size, totals
        self.factors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self.totals: dict[Tensor, Tensor] = {}
        self.fault: str | None = None
        self._remaining: dict[int, int] = {}  # The uses of each parameter that are still to come.
        self._terms: dict[int, list[Term]] = {}
        by_node: dict[Node, list[tuple[Any, ...]]] = {}
        for parameter, chain, node, index, layout in uses:  # A hook that held its own node would never be freed.
            self._remaining[id(parameter)] = self._remaining.get(id(parameter), 0) + 1
            by_node.setdefault(node, []).append((parameter, chain, index, layout))
        if not graph.SHOWS_HOOKS and (hidden := next(filter(None, map(why_hidden, by_node)), None)):
            self.fault, by_node = hidden, {}  # Checkpointing has begun since the survey.
        self._handles = [node.register_prehook(partial(self._read, own)) for node, own in by_node.items()]

    def _read(self, uses: list[tuple[Any, ...]], grads: tuple[Tensor | None, ...]) -> None:
        """No fault here may stop the training."""
        node = torch._C._current_autograd_node()
        try:
            if not self._read_linear_on_vectors(node, uses, grads[0]):
                allow_reading(node)
                deltas = {slot: grad for slot, grad in enumerate(grads) if grad is not None}
                with plain_arithmetic():
                    for use in uses:
                        self._read_use(node, deltas, *use)
        except (NotExact, RuntimeError) as error:
            self.fault = str(error) if isinstance(error, NotExact) else f"{name_of(node)} failed: {first_line(error)}"

    def _read_linear_on_vectors(self, node: Node, uses: list[tuple[Any, ...]], delta: Tensor | None) -> bool:
        """A short cut for the commonest layer: ‖δ aᵀ‖ = ‖δ‖·‖a‖."""
        if type(node) is not ADDMM or self.wants_totals or delta is None or delta.shape[0] != self.size:
            return False
        for parameter, chain, index, _ in uses:
            if index == 2:
                usual = len(chain) == 1 and type(chain[0][0]) is TRANSPOSE
            else:
                usual = index == 0 and not chain and parameter.shape == delta.shape[1:]
            if not usual or self._remaining[id(parameter)] != 1 or id(parameter) in self._terms:
                return False
        if delta.dtype not in FULL or not node._saved_alpha == node._saved_beta == 1:
            return False
        if torch.is_grad_enabled() or (graph.SHOWS_HOOKS and node._raw_saved_mat1.unpack_hook is not None):
            return False
        outer = vector_norm(delta, 2, 1)
        for parameter, _, index, _ in uses:
            self._remaining[id(parameter)] = 0
            self.factors.append((parameter, outer, vector_norm(node._saved_mat1, 2, 1) if index else None))
        return True

    def _read_use(
        self, node: Node, deltas: dict[int, Tensor], parameter: Tensor, chain: Any, index: int, layout: Any
    ) -> None:
        terms = self._terms.setdefault(id(parameter), [])
        if deltas:
            term = sample_gradients(node, index, deltas, Batch(layout, self.size))
            for below, own_index in chain:
                allow_reading(below)
                term = pulled_back(term, below, own_index, node.next_functions[index][1])
                node, index = below, own_index
            terms.append(term)
        self._remaining[id(parameter)] -= 1
        if not self._remaining[id(parameter)] and self._terms.pop(id(parameter)):
            self.factors.append((parameter, gradients.sample_lengths(terms, parameter.shape), None))
            if self.wants_totals:
                self.totals[parameter] = gradients.total(terms, parameter.shape)

    def close(self) -> None:
        """After the backward pass."""
        for handle in self._handles:
            handle.remove()
        if any(self._remaining.values()):
            self.fault = self.fault or "the backward pass did not reach every use of the weights"
        self._handles, self._terms = [], {}

    def each(self) -> Tensor:
        """‖c_i‖² over all the parameters."""
        self.close()
        if self.fault or not self.factors:
            raise NotExact(self.fault or "no gradient reached a trainable parameter")
        return torch.stack([x if y is None else x * y for _, x, y in self.factors]).square_().sum(0)


class PassLengths:
    """The length of what one backward pass adds to each `.grad`, before other passes or processes join it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.found: list[tuple[Tensor, Tensor]] = []
        self._handles = [p.register_hook(partial(self._read, p)) for p in parameters]

    def _read(self, parameter: Tensor, grad: Tensor | None) -> None:
        if grad is not None:
            self.found.append((parameter, gradients.length(grad.detach())))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
