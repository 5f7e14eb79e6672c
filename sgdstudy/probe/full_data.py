"""F, ‖∇F‖² and V of the function that is being trained, from a copy of the model and passes over a loader."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sgdstudy.errors import NotExact, first_line
from sgdstudy.per_sample.gradients import flatten, widest
from sgdstudy.probe import sums
from sgdstudy.probe.inspector import EXACT, Begin, Inspector, Pass
from sgdstudy.probe.loaders import Reader, held_random_streams
from sgdstudy.probe.methods import CONSECUTIVE, NONE, Method

LEAST_BATCHES = 256  # For a variance that is estimated from whole batches.
MOST_ROUNDS = 32

Evaluate = Callable[[Any, Any], Tensor]  # The loss of a model on a batch.


@dataclass
class Means:
    """Over the samples: of f_i, ∇f_i and ‖∇f_i‖². Where samples mix, a whole batch counts as one."""

    loss: Any = 0.0
    gradient: Any = 0.0
    square: Any = 0.0


@dataclass
class FullData:
    loss: Tensor
    gradient: Tensor
    grad_norm_sq: Tensor
    variance: Tensor | None
    method: str


class Copy:
    """A copy of the model, with its layers in the `modes` that they had in training."""

    def __init__(self, model: nn.Module, trained: Sequence[Tensor], evaluate: Evaluate, modes: Sequence[bool]) -> None:
        if not set(map(id, trained)) <= set(map(id, model.parameters())):
            raise NotExact("the optimiser trains a tensor outside the model")
        held = [value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor)]
        outputs: dict[int, Any] = {
            id(x): x.detach().clone() for x in held if not x.is_leaf
        }  # `deepcopy` refuses these.
        try:
            self.model, self.trained = copy.deepcopy((model, list(trained)), outputs)
        except Exception as error:
            raise NotExact(f"the model cannot be copied: {first_line(error)}") from None
        for layer, training in zip(self.model.modules(), modes, strict=False):
            layer.training = training
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()
        self.evaluate, self.inspector = evaluate, Inspector(self.model, self.trained)
        self.parts = sums.Parts(["all"], dict.fromkeys(map(id, self.trained), 0))

    def loss(self, batch: Any) -> Tensor:
        loss = self.evaluate(self.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
            raise NotExact("the evaluation of a batch gave no loss")
        return loss

    def is_random(self, make: Callable[[], Any]) -> bool:
        """Whether the loss draws from the global streams, as dropout does. A loss with its own state has no one F."""
        with held_random_streams(self.trained[0].device):
            first = self.loss(make()).detach()
        again, third = self.loss(make()).detach(), self.loss(make()).detach()
        if not torch.allclose(first, again, rtol=1e-6, atol=0, equal_nan=True):
            raise NotExact("the loss of a batch changes from call to call, through some state of its own")
        return not torch.allclose(again, third, rtol=1e-6, atol=0, equal_nan=True)

    def is_mean(self, reader: Reader) -> bool:
        """Whether a batch has the same loss as two copies of it, so that its size does not set the units."""
        modes = [(layer, layer.training) for layer in self.model.modules()]
        self.model.eval()
        once, twice = (self.evaluate(self.model, reader.of_rows([0, 1] * copies)).detach() for copies in (1, 2))
        for layer, training in modes:
            layer.training = training
        return torch.allclose(once, twice, rtol=1e-5, atol=0)

    def backward(self, loss: Tensor, begin: Begin) -> tuple[Pass, tuple[Tensor | None, ...]]:
        seen: list[Pass] = []
        loss.grad_fn.register_prehook(lambda grads: seen.append(begin(grads[0].sum(), True)))  # type: ignore[union-attr]
        grads = torch.autograd.grad(loss, self.trained, allow_unused=True)
        if all(grad is None for grad in grads):
            raise NotExact("`evaluate` does not use the model that it is given")
        seen[0].close()
        return seen[0], grads

    def means(self, batches: Iterable[tuple[Any, int | None, float]], variance: bool) -> Means:
        """`batches` come with their sizes, if known, and the number of times that each of their samples counts."""
        found, count = Means(), 0.0
        for number, (batch, expected, times) in enumerate(batches):
            sizes, loss = self.inspector.sizes(batch, expected), self.loss(batch)
            begin = self.inspector.listen(loss, sizes, checked=number < 8, alone=variance, sign_seed=number)
            seen, grads = self.backward(loss, begin)
            if seen.method.name == NONE:
                raise NotExact(seen.method.because)
            whole = [torch.zeros_like(p) if grad is None else grad for p, grad in zip(self.trained, grads, strict=True)]
            weight = times * seen.size
            count += weight
            found.loss += weight * widest(seen.loss)
            found.gradient += widest(flatten([grad.to(loss.device) for grad in whole])) * weight
            found.square += weight * sums.pass_sums([seen], self.parts)[0, sums.PARTS]
        return Means(found.loss / count, found.gradient / count, found.square / count)

    def method_for(self, batch: Any, size: int | None) -> Method:
        self.inspector.inspect(self.loss(batch), self.inspector.sizes(batch, size), checked=True)
        return self.inspector.method


def by_samples(model: Copy, reader: Reader, size: int, variance: bool) -> FullData:
    """A random loss takes two rounds: the product of their gradients is unbiased for ‖∇F‖², and a square is not."""
    random = model.is_random(lambda: reader.of_rows([0, 1]))
    resized = None if reader.has_size(size) or model.is_mean(reader) else size
    rounds = [model.means(reader.each_sample_once(resized), variance) for _ in range(1 + random)]
    first, last, method = rounds[0], rounds[-1], model.inspector.method
    signal = first.gradient.dot(last.gradient)
    spread = ((first.square + last.square) / 2 - signal).clamp(min=0) if variance else None
    how = "two passes over the loader, with the training's randomness" if random else "exact, over the loader"
    if method != EXACT:
        how = f"means over the loader's batches, with V from {method}"
    return FullData((first.loss + last.loss) / 2, (first.gradient + last.gradient) / 2, signal, spread, how)


def by_batches(model: Copy, reader: Reader, size: int) -> FullData:
    """Where samples mix, F is the mean loss of random batches of the training's size, and V their variance over φ."""
    n, because = reader.rows, model.inspector.method.because
    if n < size:
        raise NotExact(f"{because}, and only a DataLoader over an indexable training set gives batches like its own")
    rounds = min(MOST_ROUNDS // 2, math.ceil(LEAST_BATCHES / 2 / (n // size)))
    one, other = (model.means(reader.shuffled(size, rounds, seed), variance=False) for seed in (0, 1))
    signal, factor = one.gradient.dot(other.gradient), (n - size) / (size * max(n - 1, 1))
    spread = ((one.square + other.square) / 2 - signal) / factor if n >= 2 * size else None
    how = f"{2 * rounds * (n // size):,} random batches of {size} (approximate), because {because}"
    return FullData((one.loss + other.loss) / 2, (one.gradient + other.gradient) / 2, signal, spread, how)


def full_data(make_copy: Callable[[], Copy], device: torch.device, loader: Any, size: int, variance: bool) -> FullData:
    """`size` is that of a training batch. Whatever the user's code raises here comes out as `NotExact`."""
    reader = Reader(loader)
    precision = torch.autocast(device.type, enabled=False)
    eager = torch.compiler.set_stance("force_eager")  # Each copy would otherwise be compiled anew.
    with held_random_streams(device, reader.owners()), torch.enable_grad(), precision, eager:
        try:
            twin = make_copy()
            if size > 1 and twin.method_for(*reader.first(size)).name == CONSECUTIVE:
                return by_batches(twin, reader, size)
            return by_samples(twin, reader, size, variance)
        except NotExact:
            raise
        except Exception as error:
            raise NotExact(f"the evaluation on a copy of the model failed: {first_line(error)}") from None
