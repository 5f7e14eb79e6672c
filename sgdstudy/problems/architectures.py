"""The two built-in classifiers. Their defaults are smooth, as the convergence theory asks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgdstudy.errors import InputError, require_choice, require_integer
from sgdstudy.per_sample import linear_norms
from sgdstudy.per_sample.gradients import flatten
from sgdstudy.per_sample.graph import Graph
from sgdstudy.problems.base import Moments, Rows, checked_splits, norm_sq, take
from sgdstudy.problems.network import Network, trainable

aten = torch.ops.aten

# Each layer, and its backward pass from the output's gradient δ, the input z and the output a.
ACTIVATIONS: dict[str, tuple[type[nn.Module], Callable[[Tensor, Tensor, Tensor], Tensor]]] = {
    "tanh": (nn.Tanh, lambda delta, z, a: aten.tanh_backward(delta, a)),
    "gelu": (nn.GELU, lambda delta, z, a: aten.gelu_backward(delta, z)),
    "silu": (nn.SiLU, lambda delta, z, a: aten.silu_backward(delta, z)),
    "sigmoid": (nn.Sigmoid, lambda delta, z, a: aten.sigmoid_backward(delta, a)),
    "relu": (nn.ReLU, lambda delta, z, a: aten.threshold_backward(delta, z, 0)),
}
MAX_PARAMETERS = 10**8


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Classifier(Network):
    """A subclass gives `layers`. It is audited and differentiated like any other `Network`."""

    default_hidden: tuple[int, ...]

    def __init__(
        self,
        X: Any,
        y: Any,
        hidden: int | Sequence[int] | None = None,
        activation: str = "tanh",
        l2: float = 0.0,
        f_star: float = 0.0,
        init_seed: int = 0,
        heldout: tuple[Any, Any] | None = None,
    ) -> None:
        X, y, heldout = checked_splits(X, y, heldout, classify=True)
        if X.dtype.kind != "f":
            X, heldout = X.astype("float32"), heldout and (heldout[0].astype("float32"), heldout[1])
        hidden = self.default_hidden if hidden is None else hidden
        widths = hidden if isinstance(hidden, Sequence) and not isinstance(hidden, str) else [hidden]
        self.hidden = [require_integer("problem.hidden", width) for width in widths]
        self.activation = require_choice("problem.activation", activation, ACTIVATIONS)
        self.init_seed = require_integer("problem.init_seed", init_seed, least=0)
        classes = int(max(y.max(), heldout[1].max() if heldout else 0)) + 1
        with torch.device("meta"):
            size = sum(p.numel() for layer in self.layers(X.shape[1:], classes) for p in layer.parameters())
        if size > MAX_PARAMETERS:
            raise InputError(
                f"problem.hidden={self.hidden} gives {size:,} parameters, and the limit is "
                f"{MAX_PARAMETERS:,}. Use narrower layers."
            )
        with seeded(self.init_seed):
            module = nn.Sequential(*self.layers(X.shape[1:], classes))
        super().__init__(module, X, y, l2=l2, f_star=f_star, heldout=heldout)
        self.capturable = self.built_in
        self.prepared: dict[str, Any] = {}  # What steppers derive from the data, for every copy to share.

    def layers(self, shape: tuple[int, ...], classes: int) -> Iterator[nn.Module]:
        raise NotImplementedError

    @property
    def looped(self) -> bool:  # type: ignore[override]
        return not self.built_in

    def load_tensors(self) -> None:
        super().load_tensors()
        self.sizes = [parameter.numel() for parameter in trainable(self.module)]
        self.nonlinear = ACTIVATIONS[self.activation][0]().forward

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("l2", "hidden", "activation", "f_star", "init_seed")}
        return {"name": type(self).__name__.lower(), **own}


class MLP(Classifier):
    """Linear layers of the `hidden` widths. All the replicas pass through each layer together."""

    default_hidden = (32,)

    def layers(self, shape: tuple[int, ...], classes: int) -> Iterator[nn.Module]:
        widths = [math.prod(shape), *self.hidden]
        yield nn.Flatten()
        for inputs, outputs in pairwise(widths):
            yield nn.Linear(inputs, outputs)
            yield ACTIVATIONS[self.activation][0]()
        yield nn.Linear(widths[-1], classes)

    def load_tensors(self) -> None:
        super().load_tensors()
        self.rows = self.inputs.flatten(1)
        self.row_sq = torch.linalg.vector_norm(self.rows, dim=1).square()

    def moments(self, theta: Tensor, rows: Rows) -> Moments:
        """Backpropagation on tensors shaped [replicas, units, rows]."""
        if not self.built_in:
            return super().moments(theta, rows)
        replicas, parts = len(theta), theta.split_with_sizes(self.sizes, 1)
        biases = [bias.unsqueeze(2) for bias in parts[1::2]]
        weights = [w.view(replicas, bias.shape[1], -1) for w, bias in zip(parts[::2], biases, strict=True)]
        inputs, zs = [take(self.rows, rows).mT.expand(replicas, -1, -1)], []
        for weight, bias in zip(weights, biases, strict=True):
            zs.append(torch.baddbmm(bias, weight, inputs[-1]))
            if len(zs) < len(weights):
                inputs.append(self.nonlinear(zs[-1]))

        label = take(self.targets, rows).unsqueeze(-2).expand(replicas, 1, -1)
        log_p = zs[-1].log_softmax(1)
        own = log_p.gather(1, label)
        delta = log_p.exp_().scatter_(1, label, own.expm1())  # softmax − onehot
        gradients: list[Tensor] = []
        norms: Any = 0
        for layer in reversed(range(len(weights))):
            a = inputs[layer]
            gradients = [torch.bmm(delta, a.mT).view(replicas, -1), delta.sum(2), *gradients]
            input_sq = (a * a).sum(1) if layer else take(self.row_sq, rows)
            norms = norms + linear_norms(input_sq, (delta * delta).sum(1), True)
            if layer:
                delta = ACTIVATIONS[self.activation][1](torch.bmm(weights[layer].mT, delta), zs[layer - 1], a)
        return Moments(own.mean((1, 2)).neg_(), torch.cat(gradients, 1).div_(label.shape[2]), norms.mean(1))


class CNN(Classifier):
    """For each of the `hidden` channel counts a 3 × 3 convolution and 2 × 2 average pooling; then Linear."""

    default_hidden = (16, 32)
    slow = True

    def backward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The samples' gradients add up to the batch's, so autograd need only reach the first layer's bias."""
        if not self.built_in or len(y) == 1:
            return super().backward(x, y)
        with torch.enable_grad():
            loss = self.summed_loss(self.working(x), y)
        shares = self.meter.listen(Graph(loss.grad_fn, loss.device), len(y), totals=True)
        torch.autograd.grad(loss, self.parameters[1])
        return loss.detach(), flatten([shares.totals[p] for p in self.parameters]), shares.each()

    def moments(self, theta: Tensor, rows: Rows) -> Moments:
        """A CPU takes the replicas faster one at a time, unless their batches are small."""
        small = isinstance(rows, Tensor) and rows.shape[1] <= 8
        if self.built_in and (small or self.device.type != "cpu"):
            return self.together(theta, rows)
        return super().moments(theta, rows)

    def together(self, theta: Tensor, rows: Rows) -> Moments:
        """Each replica is one group of a grouped convolution. Autograd gives δ = ∂ℓ/∂z for each layer."""
        replicas, (*kernels, weight, bias) = len(theta), theta.split_with_sizes(self.sizes, 1)
        labels = take(self.targets, rows).expand(replicas, -1)
        images, zs = [take(self.inputs, rows).expand(replicas, -1, -1, -1, -1).transpose(0, 1).flatten(1, 2)], []
        with torch.enable_grad():
            for kernel, shift in zip(kernels[::2], kernels[1::2], strict=True):
                kernel = kernel.reshape(shift.numel(), -1, 3, 3)
                zs.append(F.conv2d(images[-1], kernel, shift.flatten(), padding=1, groups=replicas).requires_grad_())
                images.append(F.avg_pool2d(self.nonlinear(zs[-1]), 2))
            features = images.pop().reshape(labels.shape[1], replicas, -1).transpose(0, 1)
            logits = torch.baddbmm(bias[:, None], features, weight.view(*bias.shape, -1).mT).requires_grad_()
            losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
            *deltas, last = torch.autograd.grad(losses.sum(), [*zs, logits])
        features, gradients = features.detach(), []
        norms = linear_norms(norm_sq(features), norm_sq(last), True)
        for image, delta in zip(images, deltas, strict=True):
            patches = F.pad(image.detach(), [1] * 4).unfold(2, 3, 1).unfold(3, 3, 1).unflatten(1, (replicas, -1))
            delta = delta.unflatten(1, (replicas, -1))
            for each in (torch.einsum("brohw,brchwij->brocij", delta, patches).flatten(2), delta.sum((3, 4))):
                gradients.append(each.sum(0))
                norms = norms + norm_sq(each).T
        gradient = torch.cat([*gradients, torch.bmm(last.mT, features).flatten(1), last.sum(1)], 1)
        return Moments(losses.detach().mean(1), gradient.div_(labels.shape[1]), norms.mean(1))

    def layers(self, shape: tuple[int, ...], classes: int) -> Iterator[nn.Module]:
        shrink = 2 ** len(self.hidden)
        if len(shape) != 3 or min(shape[1:]) < shrink:
            raise InputError(
                f"Each row has shape {shape}, and this CNN needs images [channels, height, width] at least "
                f"{shrink} pixels a side. Reshape X, use fewer layers, or use problem=mlp."
            )
        channels = [shape[0], *self.hidden]
        for inputs, outputs in pairwise(channels):
            yield nn.Conv2d(inputs, outputs, 3, padding=1)
            yield ACTIVATIONS[self.activation][0]()
            yield nn.AvgPool2d(2)
        yield nn.Flatten()
        yield nn.Linear(channels[-1] * (shape[1] // shrink) * (shape[2] // shrink), classes)
