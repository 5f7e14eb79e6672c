"""One replica's update in a CPU kernel.

`state` is [1 + memory, replicas, size]: θ, and then what the optimiser keeps. G holds the sum of the batch's gradients,
and under SVRG in its later half that at the snapshot.
"""

from typing import Any

from numpy import ndarray

from sgdstudy.compiled import inlined
from sgdstudy.steppers.cpu.simd import lanes, load, rolled, store, zeros
from sgdstudy.steppers.rules import (
    ADAM,
    MOMENTUM,
    VARIANCE_REDUCED,
    adam_heading,
    running_means,
    variance_reduced,
    velocity,
)


@inlined
def update(rule: Any, t: int, state: ndarray, replica: int, G: ndarray, g_at: int, b: int, l2: float, kept: Any) -> Any:
    """Make the chunk's update t and clear G. Returns vectors that add up to ‖θ‖², ‖G/b‖², ‖g‖² and ‖heading‖².

    `kept` is the iterates, the directions, and this step's place in them or −1.
    """
    code, (beta1, beta2, eps), rates = rule
    iterates, directions, place = kept
    size, slot = state.shape[2], state.shape[1] * state.shape[2]
    lr = rates[t, 0]
    w_sq = data_sq = g_sq = heading_sq = zeros(G)
    for c in range(0, size, lanes(G)):
        rolled()
        at = replica * size + c
        w, data = load(state, at), load(G, g_at + c) * (1 / b)
        store(G, g_at + c, 0)
        g = direction = heading = data + l2 * w
        if code == MOMENTUM:
            heading = velocity(g, load(state, at + slot), beta1)
            store(state, at + slot, heading)
        elif code == ADAM:
            mean, mean_sq = running_means(g, load(state, at + slot), load(state, at + 2 * slot), beta1, beta2)
            store(state, at + slot, mean)
            store(state, at + 2 * slot, mean_sq)
            heading = adam_heading(mean, mean_sq, rates[t, 1], rates[t, 2], eps)
        elif code == VARIANCE_REDUCED:
            old = len(G) // 2 + g_at + c
            direction = heading = variance_reduced(g, load(G, old) * (1 / b), load(state, at + 2 * slot))
            store(G, old, 0)
        if place >= 0:
            store(iterates, place * slot + at, w)
            store(directions, place * slot + at, direction)
        store(state, at, w - lr * heading)
        w_sq, data_sq, g_sq, heading_sq = (
            w_sq + w * w,
            data_sq + data * data,
            g_sq + g * g,
            heading_sq + heading * heading,
        )
    return w_sq, data_sq, g_sq, heading_sq
