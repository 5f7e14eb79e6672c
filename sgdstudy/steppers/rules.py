"""The formulas of the built-in optimisers. The same lines run on tensors and on the CPU kernels' vectors."""

from typing import Any

from numba.extending import register_jitable

PLAIN, MOMENTUM, ADAM, VARIANCE_REDUCED = range(4)


@register_jitable
def velocity(g: Any, v: Any, beta: float) -> Any:
    return beta * v + g


@register_jitable
def running_means(g: Any, mean: Any, mean_sq: Any, beta1: float, beta2: float) -> Any:
    return beta1 * mean + (1 - beta1) * g, beta2 * mean_sq + (1 - beta2) * g * g


@register_jitable
def adam_heading(mean: Any, mean_sq: Any, gain: Any, gain_sq: Any, eps: float) -> Any:
    """The gains 1/(1 − βᵗ) undo the means' start at 0."""
    return gain * mean / ((gain_sq * mean_sq).sqrt() + eps)


@register_jitable
def variance_reduced(g: Any, g_at_snapshot: Any, anchor: Any) -> Any:
    """The penalty's terms at the snapshot cancel, so the last two have none."""
    return g - g_at_snapshot + anchor
