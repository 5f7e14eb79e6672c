"""The b per-sample gradients of one parameter, kept as factors wherever that is smaller."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors
from torch.linalg import vector_norm

HALF = (torch.float16, torch.bfloat16)


class Outer(NamedTuple):
    """g_i = Σ_t left[i, t] ⊗ right[i, t], from [b, T, rows] and [b, T, columns].

    An integer `left` of shape [b, T] stands for one-hot rows. A layer on vectors leaves T out.
    """

    left: Tensor
    right: Tensor


# One use of a parameter. A tensor holds the gradients themselves: [b, *parameter.shape].
Term = Outer | Tensor


def linear_norms(input_sq: Tensor, output_grad_sq: Tensor, bias: bool) -> Tensor:
    """‖δ aᵀ‖² + ‖δ‖² = (‖a‖² + 1) ‖δ‖² for a Linear layer on vectors; the 1 is its bias."""
    return (input_sq + 1 if bias else input_sq) * output_grad_sq


class Norms(NamedTuple):
    """‖g_i‖² over several parameters, as vectors of length b that are yet to be put together.

    `parts` holds ‖a‖ and ‖δ‖ for each Linear layer on vectors, then the squared norms of other parameters.
    """

    parts: list[Tensor]
    biases: tuple[bool, ...]  # One for each of those Linear layers.

    @classmethod
    def of(cls, terms: Mapping[Tensor, Sequence[Term]]) -> "Norms":
        parts: list[Tensor] = []
        done: set[int | None] = set()
        biases = []
        single = [(id(p), uses[0]) for p, uses in terms.items() if len(uses) == 1]
        # The gradient of a bias on vectors is the very δ of its weight.
        bias_of = {id(term): key for key, term in single}
        for key, term in single:
            if type(term) is Outer and term.right.ndim == 2:
                bias = bias_of.pop(id(term.left), None)
                parts += vector_norm(term.right, 2, 1), vector_norm(term.left, 2, 1)
                biases.append(bias is not None)
                done.update((key, bias))
        parts += [_squared_norms(uses, p) for p, uses in terms.items() if id(p) not in done]
        return cls(parts, tuple(biases))

    def each(self) -> Tensor:
        parts = iter(self.parts)
        linear = [linear_norms(next(parts).square(), next(parts).square(), bias) for bias in self.biases]
        return add([*linear, *parts])


def _squared_norms(terms: Sequence[Term], parameter: Tensor) -> Tensor:
    """‖g_i‖² for each sample, where g_i adds up every use of the parameter."""
    terms = [_with_positions(term) for term in terms]
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(outers) == len(terms):
        positions = sum(outer.right.shape[1] for outer in outers)
        # Gram matrices cost T²(rows + columns) a sample; the gradient itself costs T·rows·columns.
        if positions * sum(parameter.shape) <= parameter.numel() or _looks_up(outers):
            return add([_inner(p, q) for p in outers for q in outers]).clamp_(min=0)
    return row_norms(add([_dense(term, parameter) for term in terms]))


def total(terms: Mapping[Tensor, Sequence[Term]], parameters: Sequence[Tensor]) -> Tensor:
    """Σ_i g_i, as one vector over `parameters`."""
    sums = {p: add([_total(_with_positions(term), p) for term in uses]) for p, uses in terms.items()}
    return flatten([sums[p] if p in sums else torch.zeros_like(p) for p in parameters])


def row_norms(rows: Tensor) -> Tensor:
    """The squared norm of each slice along the first axis."""
    rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
    return torch.linalg.vecdot(rows, rows)


def widen(x: Tensor) -> Tensor:
    """Half precision cannot hold sums of squares."""
    return x.float() if x.dtype in HALF else x


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector, which may share memory with a lone tensor."""
    return widen(_flatten_dense_tensors([_real(x) if x.is_sparse or x.is_complex() else x for x in tensors]))


def _real(x: Tensor) -> Tensor:
    """Dense, with a complex number as two real ones."""
    return torch.view_as_real(x.to_dense().resolve_conj()) if x.is_complex() else x.to_dense()


def add(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _with_positions(term: Term) -> Term:
    vectors = isinstance(term, Outer) and term.right.ndim == 2
    return Outer(term[0][:, None], term[1][:, None]) if vectors else term


def _looks_up(outers: Sequence[Outer]) -> bool:
    return any(not outer.left.is_floating_point() for outer in outers)


def _inner(p: Outer, q: Outer) -> Tensor:
    """⟨p_i, q_i⟩ = Σ_ts ⟨p.left_t, q.left_s⟩ ⟨p.right_t, q.right_s⟩."""
    return (_gram(p.left, q.left) * _gram(p.right, q.right)).sum((1, 2))


def _gram(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point() and y.is_floating_point():
        return torch.bmm(x, y.mT)
    if x.is_floating_point():
        return x.gather(2, y[:, None].expand(-1, x.shape[1], -1))
    return _gram(y, x).mT if y.is_floating_point() else x[:, :, None] == y[:, None]


def _dense(term: Term, parameter: Tensor) -> Tensor:
    if isinstance(term, Tensor):
        return term
    left, right = term
    if left.is_floating_point():
        return torch.bmm(left.mT, right)
    zeros = right.new_zeros(len(right), *parameter.shape)
    return zeros.scatter_add_(1, left[..., None].expand_as(right), right)


def _total(term: Term, parameter: Tensor) -> Tensor:
    if isinstance(term, Tensor):
        return term.sum(0)
    left, right = term.left.flatten(0, 1), term.right.flatten(0, 1)
    if left.is_floating_point():
        return left.T @ right
    return right.new_zeros(parameter.shape).index_add_(0, left, right)
