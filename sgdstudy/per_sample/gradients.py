"""The b per-sample gradients of one parameter, kept as factors wherever that is smaller."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Outer(NamedTuple):
    """g_i = Σ_t left[i, t] ⊗ right[i, t], from [b, T, rows] and [b, T, columns].

    An integer `left` of shape [b, T] stands for one-hot rows.
    """

    left: Tensor
    right: Tensor


# One use of a parameter. A tensor holds the gradients themselves: [b, *parameter.shape].
Term = Outer | Tensor


def linear_norms(input_sq: Tensor, output_grad_sq: Tensor, bias: bool) -> Tensor:
    """‖δ aᵀ‖² + ‖δ‖² = (‖a‖² + 1) ‖δ‖² for a Linear layer on vectors; the 1 is its bias."""
    return (input_sq + 1 if bias else input_sq) * output_grad_sq


def squared_norms(terms: Sequence[Term], parameter: Tensor) -> Tensor:
    """‖g_i‖² for each sample, where g_i adds up every use of the parameter."""
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(outers) == len(terms):
        positions = sum(outer.right.shape[1] for outer in outers)
        if positions == 1 and outers[0].left.is_floating_point():
            return linear_norms(row_norms(outers[0].right), row_norms(outers[0].left), bias=False)
        # Gram matrices cost T²(rows + columns) a sample; the gradient itself costs T·rows·columns.
        if positions * sum(parameter.shape) <= parameter.numel() or _looks_up(outers):
            return add([_inner(p, q) for p in outers for q in outers]).clamp_(min=0)
    return row_norms(add([_dense(term, parameter) for term in terms]))


def total(terms: Sequence[Term], parameter: Tensor) -> Tensor:
    """Σ_i g_i, in the parameter's shape."""
    return add([_total(term, parameter) for term in terms])


def row_norms(rows: Tensor) -> Tensor:
    """The squared norm of each slice along the first axis."""
    rows = rows.flatten(1) if rows.ndim > 1 else rows[:, None]
    return torch.linalg.vecdot(rows, rows)


def widen(x: Tensor) -> Tensor:
    """Half precision cannot hold sums of squares."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return widen(torch.cat([(x.to_dense() if x.is_sparse else x).flatten() for x in tensors]))


def add(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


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
