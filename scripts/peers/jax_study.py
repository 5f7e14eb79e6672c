"""The same studies by hand in JAX: one compiled scan, with the seeds shared over every core or GPU.

Each function returns a callable that runs the study and waits for it. The peers are handed θ*, and
keep seed means only: no standard errors, measured batch variance, averaged iterate or verdicts.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the same card.
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", torch.get_num_threads())


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def sharded(study: Callable[[Any, int], Any], seeds: int, platform: str) -> Callable[[], Any]:
    devices = jax.devices(platform)[: 1 if platform == "gpu" else None]
    count = max(k for k in range(1, len(devices) + 1) if seeds % k == 0)
    compiled = jax.pmap(lambda key: study(key, seeds // count), devices=devices[:count])
    keys = jax.random.split(jax.random.key(7), count)
    return lambda: jax.block_until_ready(compiled(keys))


def linear(problem: Any, lr: float, batch: int, seeds: int, steps: int, every: int, platform: str = "cpu") -> Any:
    """Ridge or logistic regression under lr/√(τ+1). A multinomial θ has a leading axis of classes."""
    X = np.asarray(problem.X.todense()) if problem.sparse else problem.X
    n, l2, many, best = len(X), problem.l2, problem.outputs > 1, problem.optimum
    own = (-2, -1) if many else -1
    y, lengths = problem.y.astype(int if many else float), np.sum(X**2, axis=1)

    def link(z: Any, target: Any) -> tuple[Any, Any]:
        if many:
            onehot, log_p = jax.nn.one_hot(target, problem.outputs), jax.nn.log_softmax(z)
            return -(onehot * log_p).sum(-1), jnp.exp(log_p) - onehot
        if problem.classify:
            return jax.nn.softplus(z) - target * z, jax.nn.sigmoid(z) - target
        return 0.5 * (z - target) ** 2, z - target

    def over_classes(values: Any) -> Any:
        return values.sum(-1) if many else values

    def square(vectors: Any) -> Any:
        return (vectors**2).sum(own)

    best_losses, best_slopes = map(np.asarray, link(X @ best.T, y))
    intercepts = best_losses - over_classes(best_slopes * (X @ best.T))
    X, y, lengths, best_slopes, intercepts = map(jnp.asarray, (X, y, lengths, best_slopes, intercepts))
    if not problem.classify:
        S, weighted = X.T @ X / n, X.T @ (lengths[:, None] * X) / n
        drift, at_best = (lengths * best_slopes) @ X / n, (lengths * best_slopes**2).mean()

    def measure(theta: Any) -> Any:
        offset = theta - best
        if problem.classify:
            losses, r = link(jnp.einsum("skd,nd->snk", theta, X) if many else theta @ X.T, y)
            pull = (jnp.einsum("snk,nd->skd", r, X) if many else r @ X) / n
            value, moment = losses.mean(1) + l2 / 2 * square(theta), over_classes(r**2) @ lengths / n
        else:
            curved = offset @ S
            pull, value = curved - l2 * best, ((curved + l2 * offset) * offset).sum(1) / 2
            moment = ((offset @ weighted + 2 * drift) * offset).sum(1) + at_best
        return jnp.stack([value, square(pull + l2 * theta), moment - square(pull), square(offset)]).mean(1)

    def update(theta: Any, inputs: Any) -> Any:
        rate, key = inputs
        picked = jax.random.randint(key, (len(theta), batch), 0, n, jnp.int32)
        x = X[picked]
        z = jnp.einsum("sbd,skd->sbk" if many else "sbd,sd->sb", x, theta)
        losses, r = link(z, y[picked])
        pull = jnp.einsum("sbk,sbd->skd" if many else "sb,sbd->sd", r, x) / batch
        gradient, above = (
            pull + l2 * theta,
            losses - intercepts[picked] - over_classes(best_slopes[picked] * z),
        )
        estimates = [
            losses.mean(1) + l2 / 2 * square(theta),
            square(gradient),
            (over_classes(r**2) * lengths[picked]).mean(1) - square(pull),
            above.mean(1) + l2 / 2 * square(theta - best),
        ]
        return theta - rate * gradient, jnp.stack(estimates).mean(1)

    def between_measurements(theta: Any, inputs: Any) -> Any:
        moved, estimates = jax.lax.scan(update, theta, inputs)
        return moved, (measure(theta), estimates)

    def study(key: Any, replicas: int) -> Any:
        inputs = lr / jnp.sqrt(1.0 + jnp.arange(steps)), jax.random.split(key, steps)
        start = jnp.zeros((replicas, *best.shape))
        return jax.lax.scan(between_measurements, start, tuple(each.reshape(-1, every) for each in inputs))

    return sharded(study, seeds, platform)


def mlp(problem: Any, lr: float, batch: int, seeds: int, steps: int, platform: str = "cpu") -> Any:
    """One tanh hidden layer in float32, with each step's loss, ‖g‖² and Σ‖g_j‖²."""
    X, y = jnp.asarray(problem.X.reshape(problem.n, -1), jnp.float32), jnp.asarray(problem.y)
    start = [jnp.asarray(parameter.detach().numpy().T) for parameter in problem.module.parameters()]

    def update(weights: Any, inputs: Any) -> Any:
        (W1, b1, W2, b2), (rate, key) = weights, inputs
        picked = jax.random.randint(key, (batch,), 0, problem.n, jnp.int32)
        x, onehot = X[picked], jax.nn.one_hot(y[picked], len(b2), dtype=jnp.float32)
        hidden = jnp.tanh(x @ W1 + b1)
        log_p = jax.nn.log_softmax(hidden @ W2 + b2)
        outer = (jnp.exp(log_p) - onehot) / batch
        inner = outer @ W2.T * (1 - hidden**2)
        gradients = x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)
        norms = sum(jnp.dot(1 + (a**2).sum(1), (d**2).sum(1)) for a, d in ((x, inner), (hidden, outer)))
        estimates = -(onehot * log_p).sum() / batch, sum((g**2).sum() for g in gradients), norms
        return [w - rate * g for w, g in zip(weights, gradients, strict=True)], estimates

    def study(key: Any, replicas: int) -> Any:
        rates = jnp.float32(lr / np.sqrt(1.0 + np.arange(steps)))
        stacked = [jnp.broadcast_to(w, (replicas, *w.shape)) for w in start]
        return jax.lax.scan(
            jax.vmap(update, (0, (None, 0))), stacked, (rates, jax.random.split(key, (steps, replicas)))
        )

    return sharded(study, seeds, platform)


def cnn(problem: Any, lr: float, batch: int, seeds: int, steps: int, platform: str = "cpu") -> Any:
    """The same for the tanh CNN. Products with patches give each sample's gradient faster than XLA's convolutions."""
    X, y = jnp.asarray(problem.X.transpose(0, 2, 3, 1), jnp.float32), jnp.asarray(problem.y)
    parameters = [parameter.detach().numpy() for parameter in problem.module.parameters()]
    start = [
        (jnp.asarray(w.reshape(len(w), -1).T), jnp.asarray(b))
        for w, b in zip(parameters[::2], parameters[1::2], strict=True)
    ]

    def loss_of(layers: Any, image: Any, label: Any) -> Any:
        for kernel, bias in layers[:-1]:
            height, width, _ = image.shape
            framed = jnp.pad(image, [(1, 1), (1, 1), (0, 0)])
            shifted = [framed[down : down + height, right : right + width] for down, right in np.ndindex(3, 3)]
            active = jnp.tanh(jnp.concatenate(shifted, -1).reshape(height * width, -1) @ kernel + bias)
            even = active.reshape(height, width, -1)[: height & -2, : width & -2]
            image = even.reshape(height // 2, 2, width // 2, 2, -1).mean((1, 3))
        logits = image.reshape(-1) @ layers[-1][0] + layers[-1][1]
        return jax.nn.logsumexp(logits) - logits[label]

    def norm_sq(tree: Any) -> Any:
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))

    def update(layers: Any, inputs: Any) -> Any:
        rate, key = inputs
        picked = jax.random.randint(key, (batch,), 0, problem.n, jnp.int32)
        losses, samples = jax.vmap(jax.value_and_grad(loss_of), (None, 0, 0))(layers, X[picked], y[picked])
        gradient = jax.tree.map(lambda each: each.mean(0), samples)
        moved = jax.tree.map(lambda w, g: w - rate * g, layers, gradient)
        return moved, (losses.mean(), norm_sq(gradient), norm_sq(samples))

    def study(key: Any, replicas: int) -> Any:
        rates = jnp.float32(lr / np.sqrt(1.0 + np.arange(steps)))
        keys = jax.random.split(key, (replicas, steps))
        together = None if platform == "cpu" else replicas
        return jax.lax.map(lambda own: jax.lax.scan(update, start, (rates, own)), keys, batch_size=together)

    return sharded(study, seeds, platform)
