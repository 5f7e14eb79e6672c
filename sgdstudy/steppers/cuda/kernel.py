"""The CUDA kernel for SGD on ridge and binary logistic regression. One program runs one replica."""

import types

import triton
import triton.language as tl

from sgdstudy import sampling

# The sampler's own code. Triton wants its language among a function's globals.
uniform = triton.jit(types.FunctionType(sampling.uniform.__code__, globals()))


@triton.jit(do_not_specialize=["position", "steps", "batch", "n"])
def advance(  # type: ignore[no-untyped-def]
    X, table, star, penalty,  # The model. `penalty` is a pointer: a float argument would be float32.
    theta, total, keys,  # The replicas' state.
    lr, slots, drawn,  # For each step: η, its place among the kept iterates and totals, and any given rows.
    estimates, iterates, directions, totals,
    position, steps, batch, n, d, replicas,
    LOGISTIC: tl.constexpr, IID: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """θ stays in registers for all the steps. Batches pass through in tiles of ROWS × WIDTH."""
    replica = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    inside, own = column < d, replica * d + column
    w = tl.load(theta + own, inside, other=0.0)
    running = tl.load(total + own, inside, other=0.0)
    w_star = tl.load(star + column, inside, other=0.0)
    key, l2 = tl.load(keys + replica), tl.load(penalty)
    size = tl.full((), batch, tl.int64)
    plane = tl.full((), steps, tl.int64) * replicas

    for t in range(steps):
        cell = tl.full((), t, tl.int64) * replicas + replica
        summed = tl.zeros_like(w)
        value = tl.zeros((ROWS,), w.dtype)
        second = tl.zeros((ROWS,), w.dtype)
        gap = tl.zeros((ROWS,), w.dtype)
        for first in range(0, batch, ROWS):
            j = first + tl.arange(0, ROWS)
            live = j < batch
            if IID:  # noqa: SIM108  Only the branch that is taken is compiled.
                row = uniform(key, size * t + position + j, n)
            else:
                row = tl.load(drawn + cell * batch + j, live, other=0)
            x = tl.load(X + row[:, None] * d + column[None, :], live[:, None] & inside[None, :], other=0.0)
            y, r_star = tl.load(table + 4 * row), tl.load(table + 4 * row + 3)
            z = tl.sum(x * w[None, :], 1)
            if LOGISTIC:
                against = (1 - 2 * y) * z
                e = tl.exp(-tl.abs(against))
                r = (1 - 2 * y) * tl.where(against < 0, e, 1.0) / (1 + e)
                loss = tl.where(against < 0, 0.0, against) + tl.log(1 + e)
                above = loss - tl.load(table + 4 * row + 2) - r_star * z
            else:
                r = z - y
                loss, above = r * r / 2, (r - r_star) * (r - r_star) / 2
            summed += tl.sum(r[:, None] * x, 0)
            value += tl.where(live, loss, 0.0)
            second += tl.where(live, r * r * tl.load(table + 4 * row + 1), 0.0)
            gap += tl.where(live, above, 0.0)

        data = summed / batch
        g = data + l2 * w
        tl.store(estimates + cell, tl.sum(value) / batch + l2 / 2 * tl.sum(w * w))
        tl.store(estimates + plane + cell, tl.sum(g * g))
        tl.store(estimates + 2 * plane + cell, tl.sum(second) / batch)
        tl.store(estimates + 4 * plane + cell, tl.sum(gap) / batch + l2 / 2 * tl.sum((w - w_star) * (w - w_star)))
        tl.store(estimates + 3 * plane + cell, tl.sum(data * data))
        kept, snapshot = tl.load(slots + 2 * t), tl.load(slots + 2 * t + 1)
        tl.store(iterates + kept * replicas * d + own, w, inside & (kept >= 0))
        tl.store(directions + kept * replicas * d + own, g, inside & (kept >= 0))
        tl.store(totals + snapshot * replicas * d + own, running, inside & (snapshot >= 0))
        running += w
        w -= tl.load(lr + t) * g

    tl.store(theta + own, w, inside)
    tl.store(total + own, running, inside)
