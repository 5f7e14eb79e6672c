"""The b per-sample gradients of one parameter, kept as factors wherever that is smaller."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors
from torch.linalg import vector_norm

HALF = (torch.float16, torch.bfloat16)
ACCURATE_NORM, SHORT_VECTOR = 2**13, 2**17  # `norm` and `dot` lose digits on more float32 entries than these.
FULL = (torch.float32, torch.float64)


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


def is_factored_cheaper(positions: int, rows: int, columns: int) -> bool:
    """Gram matrices cost T²(rows + columns) a sample. The gradient itself costs T·rows·columns."""
    return positions * (rows + columns) <= rows * columns


def sample_lengths(terms: Sequence[Term], shape: torch.Size) -> Tensor:
    """‖g_i‖ for each sample, where g_i adds up every use of the parameter."""
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(outers) == len(terms):
        lookups = [outer for outer in outers if not outer.left.is_floating_point()]
        groups = [_joined(each) for each in (lookups, [outer for outer in outers if outer.left.ndim == 3]) if each]
        positions = sum(group.right.shape[1] for group in groups)
        if lookups or is_factored_cheaper(positions, shape[0], shape[1:].numel()):
            across = [2 * _inner(*groups)] if len(groups) == 2 else []
            return add([_square(group) for group in groups] + across).clamp_(min=0).sqrt_()
        terms = groups
    rows = add([dense(term, shape) for term in terms])
    rows = rows.reshape(rows.shape[0], -1)
    return vector_norm(rows, 2, 1) if rows.shape[1] <= ACCURATE_NORM else torch.linalg.vecdot(rows, rows).sqrt_()


def total(terms: Sequence[Term], shape: torch.Size) -> Tensor:
    """Σ_i g_i."""
    merged = [Outer(*(x.flatten(0, 1)[None] for x in term)) if isinstance(term, Outer) else term for term in terms]
    return add([dense(term, shape).sum(0) for term in merged])


def dense(term: Term, shape: torch.Size) -> Tensor:
    if isinstance(term, Tensor):
        return term
    left, right = term
    if left.is_floating_point():
        return torch.bmm(left.mT, right).view(len(left), *shape)
    zeros = right.new_zeros(len(right), *shape)
    return zeros.scatter_add_(1, left[..., None].expand_as(right), right)


def _joined(outers: list[Outer]) -> Outer:
    return outers[0] if len(outers) == 1 else Outer(*(torch.cat(each, 1) for each in zip(*outers, strict=True)))


def _square(p: Outer) -> Tensor:
    """⟨p_i, p_i⟩. The Gram matrices are symmetric, so a CPU computes only the strips under their diagonal."""
    if not p.left.is_floating_point():  # Add up the rows of each index at its first position.
        first = _gram(p.left, p.left).to(torch.uint8).max(2).indices
        merged = torch.zeros_like(p.right).scatter_add_(1, first[..., None].expand_as(p.right), p.right)
        return vector_norm(merged, 2, 2).square_().sum(1)
    positions = p.right.shape[1]
    strips = min(positions // 32, (p.left.shape[2] + p.right.shape[2]) // 384 + 1, 4)
    if strips < 2 or not p.right.is_cpu:
        return _inner(p, p)
    width, parts = -(-positions // strips), []
    for start in range(0, positions, width):
        left, right = p.left[:, start:], p.right[:, start:]
        parts.append(_gram(right, right[:, :width]).mul_(_gram(left, left[:, :width])).sum(2))
    under_diagonal = [part[:, width:] for part in parts]
    return torch.cat(parts + under_diagonal, 1).sum(1)


def _inner(p: Outer, q: Outer) -> Tensor:
    """⟨p_i, q_i⟩ = Σ_ts ⟨p.left_t, q.left_s⟩ ⟨p.right_t, q.right_s⟩."""
    return _gram(p.right, q.right).mul_(_gram(p.left, q.left)).sum((1, 2))


def _gram(x: Tensor, y: Tensor) -> Tensor:
    """If only one of them holds indices, it is x."""
    if x.is_floating_point():
        return torch.bmm(x, y.mT)
    if y.is_floating_point():
        return y.gather(2, x[:, None].expand(-1, y.shape[1], -1)).mT
    return x[:, :, None] == y[:, None]


def widen(x: Tensor) -> Tensor:
    """Half precision cannot hold sums of squares."""
    return x.float() if x.dtype in HALF else x


def widest(x: Tensor) -> Tensor:
    """In float64, which Apple's GPUs do not have."""
    return x.float() if x.is_mps else x.double()


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector, which may share memory with a lone tensor."""
    return widen(_flatten_dense_tensors([_real(x) if x.is_sparse or x.is_complex() else x for x in tensors]))


def _real(x: Tensor) -> Tensor:
    """Dense, with a complex number as two real ones."""
    return torch.view_as_real(x.to_dense().resolve_conj()) if x.is_complex() else x.to_dense()


def norm_sq(vector: Tensor) -> Tensor:
    """In float32, `dot` is off by 1e-4 on ten million entries. On pieces it is not."""
    if vector.numel() <= SHORT_VECTOR:
        return vector.dot(vector)
    if not vector.is_cpu:
        return vector_norm(vector).square()
    return torch.stack([piece.dot(piece) for piece in vector.split(SHORT_VECTOR)]).sum()


def length(x: Tensor) -> Tensor:
    if x.is_sparse:
        x = x.coalesce().values()
    elif x.dtype in FULL and x.numel() <= ACCURATE_NORM:
        return vector_norm(x)
    x = x if x.is_contiguous() or x.ndim != 2 else x.T  # A Linear layer's gradient comes transposed.
    return norm_sq(x.reshape(-1) if x.dtype in FULL else flatten([x])).sqrt()


def lengths(tensors: list[Tensor]) -> list[Tensor]:
    """The length of each tensor. The small ones share one call."""
    small = [x.numel() <= ACCURATE_NORM and x.dtype in FULL and not x.is_sparse for x in tensors]
    if small and all(small):
        return list(torch._foreach_norm(tensors))
    shared = [x for x, is_small in zip(tensors, small, strict=True) if is_small]
    found = iter(torch._foreach_norm(shared) if shared else ())
    return [next(found) if is_small else length(x) for x, is_small in zip(tensors, small, strict=True)]


def add(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
