"""Any `nn.Module` as a problem. θ is its trainable parameters, flattened in order."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.flop_counter import FlopCounterMode

from sgdstudy.errors import InputError, require_number
from sgdstudy.per_sample import NotExact, SampleNorms, audit
from sgdstudy.per_sample.gradients import flatten
from sgdstudy.per_sample.graph import Graph
from sgdstudy.problems.base import Constants, Moments, Problem, Rows, checked_splits, take
from sgdstudy.problems.placed_loss import FollowOutputs
from sgdstudy.problems.recurrent import unfuse

SMOOTH_LOSSES = ("cross_entropy", "CrossEntropyLoss", "mse_loss", "MSELoss", "BCEWithLogitsLoss")
SMOOTH = (nn.Sequential, nn.Linear, nn.modules.conv._ConvNd, nn.modules.pooling._AvgPoolNd, nn.Flatten,
          nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Softplus)  # fmt: skip
FACTORED = (nn.Linear, nn.Embedding)  # Their per-sample gradients are never built.


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def as_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Real numbers in `dtype`, and labels or token ids in int64."""
    return torch.as_tensor(np.require(array, requirements=["C", "W"])).to(
        dtype if array.dtype.kind == "f" else torch.int64
    )


def aligned(y: Tensor, outputs: Tensor) -> Tensor:
    """Real targets [b] beside outputs [b, 1], which a loss would otherwise broadcast to [b, b]."""
    return y[:, None] if y.is_floating_point() and outputs.shape == (*y.shape, 1) else y


class Network(Problem):
    """F = mean loss(module(x_i), y_i) + (l2/2)‖θ‖², from the module's present weights, which are copied.

    `loss` may return the mean, the sum, or one value a sample. X and y are used as given.
    `f_star` is a lower bound on F; the gaps are measured from it.
    """

    dtype = torch.float32
    looped = True

    def __init__(
        self,
        module: nn.Module,
        X: Any,
        y: Any,
        loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
        l2: float = 0.0,
        f_star: float = 0.0,
        heldout: tuple[Any, Any] | None = None,
    ) -> None:
        splits = [self.checked(*split) for split in [(X, y), *([heldout] if heldout else [])]]
        super().__init__(*splits[0], l2, splits[1] if heldout else None)
        self.f_star = require_number("problem.f_star", f_star, signed=True)
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in module.modules()):
            raise InputError(
                "The module has BatchNorm in training mode, so a sample has no loss of its own. Use "
                "GroupNorm, freeze the statistics with module.eval(), or use sgdstudy.callbacks instead."
            )
        self.module, self.loss = copy.deepcopy(module).cpu().eval(), loss
        unfuse(self.module)
        self.size = sum(parameter.numel() for parameter in trainable(self.module))
        if not self.size:
            raise InputError("The module has no trainable parameter. Set requires_grad on at least one.")
        self.theta_0 = parameters_to_vector(trainable(self.module)).detach().clone()
        self.dtype = self.theta_0.dtype
        self.smooth = getattr(loss, "__name__", type(loss).__name__) in SMOOTH_LOSSES
        self.smooth &= all(isinstance(layer, SMOOTH) for layer in self.module.modules())
        self.inspect()

    @staticmethod
    def checked(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        if scipy.sparse.issparse(X):
            raise InputError("X is sparse, and a network needs dense rows. Pass X.toarray() if it fits.")
        X, _, _ = checked_splits(X, np.zeros(len(y)), None, classify=False)
        y = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y)
        if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
            raise InputError(f"y ({y.dtype}) holds text, NaN or infinity. A network needs finite numbers.")
        return X, y

    def inspect(self) -> None:
        """Run a few rows, to learn the cost of a sample and how `loss` reduces over a batch."""
        x, y = self.some_rows(13)
        widths = [x.numel()]
        hooks = [
            layer.register_forward_hook(lambda _, __, out: widths.append(getattr(out, "numel", int)()))
            for layer in self.module.modules()
        ]
        try:
            with FlopCounterMode(display=False) as counter:
                outputs = self.module(x).detach()
            for hook in hooks:
                hook.remove()
            y = aligned(y, outputs)
            whole = self.placed_loss(outputs, y)
            alone = torch.stack([self.placed_loss(outputs[i : i + 1], y[i : i + 1]).mean() for i in range(len(x))])
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"The module and loss fail on inputs {tuple(x.shape)} and targets {tuple(y.shape)}: "
                f"{error}. Make their shapes and types agree."
            ) from error
        self.is_sum = whole.ndim == 0 and not torch.allclose(whole, alone.mean(), rtol=1e-4)
        if not torch.allclose(self.summed_loss(outputs, y), alone.sum(), rtol=1e-4):
            raise InputError(
                f"The loss of a batch, {whole.mean():.6g}, is neither the mean nor the sum of its samples' "
                "losses. With class weights or ignored targets, pass a loss with reduction='none'."
            )
        self.sample_width = 2 * sum(widths) // len(x)
        self.sample_cost = counter.get_total_flops() / len(x) / 15 + self.sample_width
        factored = {id(p) for layer in self.module.modules() if isinstance(layer, FACTORED) for p in layer.parameters()}
        self.sample_gradient = sum(p.numel() for p in trainable(self.module) if id(p) not in factored)
        self.classify = outputs.ndim == 2 and y.ndim == 1 and not y.is_floating_point()

    @property
    def built_in(self) -> bool:
        return super().built_in and type(self) is not Network

    def settings(self) -> dict[str, Any]:
        start = f"{self.theta_0.double().sum():.12g} {self.theta_0.double().norm():.12g}"
        loss = getattr(self.loss, "__name__", type(self.loss).__name__)
        described = {"module": " ".join(repr(self.module).split()), "loss": loss, "initial_weights": start}
        return {**super().settings(), "f_star": self.f_star, **described}

    def initial(self) -> Tensor:
        return self.theta_0.to(self.device, self.dtype)

    def as_module(self) -> nn.Module:
        return copy.deepcopy(self.module).to(self.dtype)

    def placed_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        with nullcontext() if self.built_in else FollowOutputs(outputs):
            return self.loss(outputs, y)

    def summed_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        value = self.placed_loss(outputs, aligned(y, outputs))
        return value if self.is_sum else (value.mean() if value.ndim else value) * len(y)

    def batch_tensors(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return as_tensor(self.X[rows.numpy()], dtype), as_tensor(self.y[rows.numpy()], dtype)

    def some_rows(self, count: int) -> tuple[Tensor, Tensor]:
        """Evenly spaced rows, for `self.module`."""
        return self.batch_tensors(torch.linspace(0, self.n - 1, count).long(), self.theta_0.dtype)

    def load_tensors(self) -> None:
        arrays = self.X, self.y, *(self.heldout_data or ())
        self.inputs, self.targets, *self.heldout_tensors = (as_tensor(a, self.dtype).to(self.device) for a in arrays)
        # The working copy's trainable parameters are views of `weights`.
        self.weights, originals = self.initial().clone(), trainable(self.module)
        parts = self.weights.split([parameter.numel() for parameter in originals])
        self.parameters = [nn.Parameter(part.view(p.shape)) for part, p in zip(parts, originals, strict=True)]
        moved: dict[int, Any] = {id(p): own for p, own in zip(originals, self.parameters, strict=True)}
        for fixed in (*self.module.parameters(), *self.module.buffers()):
            if id(fixed) not in moved:
                value = fixed.detach().to(self.device, self.dtype if fixed.is_floating_point() else None, copy=True)
                moved[id(fixed)] = nn.Parameter(value, False) if isinstance(fixed, nn.Parameter) else value
        self.working = copy.deepcopy(self.module, moved)
        self.meter = SampleNorms(self.working)
        if not self.built_in:
            self.require_exact_norms()

    def require_exact_norms(self) -> None:
        try:
            batch = self.inputs[:64], self.targets[:64]
            audit(self.meter, lambda batch: self.summed_loss(self.working(batch[0]), batch[1]), batch)
            self.moments(self.initial()[None], slice(0, 7))
        except NotExact as reason:
            raise InputError(
                f"This module's samples have no exact gradient norms: {reason}. "
                "sgdstudy.Monitor can still estimate the variance in a loop of your own."
            ) from reason

    def backward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Σ ℓ_i, its gradient, and each ‖∇ℓ_i‖², at `self.weights`."""
        with torch.enable_grad():
            loss = self.summed_loss(self.working(x), y)
        shares = self.meter.listen(Graph(loss.grad_fn, loss.device), len(y)) if len(y) > 1 else None
        gradient = flatten(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        return loss.detach(), gradient, shares.each() if shares else gradient.square().sum()[None]

    def moments(self, theta: Tensor, rows: Rows) -> Moments:
        results = []
        for replica, weights in enumerate(theta):
            own = rows if isinstance(rows, slice) else rows[replica]
            self.weights.copy_(weights)
            results.append(self.backward(take(self.inputs, own), take(self.targets, own)))
        losses, gradients, norms = map(torch.stack, zip(*results, strict=True))
        return Moments(losses / norms.shape[1], gradients.div_(norms.shape[1]), norms.mean(1))

    def heldout(self, theta: Tensor) -> dict[str, Tensor]:
        inputs, targets = self.heldout_tensors
        rows, totals = self.tile(1)[1], theta.new_zeros((2, len(theta)), dtype=torch.float64)
        for replica, weights in enumerate(theta):
            self.weights.copy_(weights)
            for x, y in zip(inputs.split(rows), targets.split(rows), strict=True):
                with torch.no_grad():
                    outputs = self.working(x)
                    totals[0, replica] += self.summed_loss(outputs, y)
                if self.classify:
                    totals[1, replica] += (outputs.argmax(1) == y).sum()
        loss, accuracy = totals / len(targets)
        return {"heldout_loss": loss} | ({"heldout_accuracy": accuracy} if self.classify else {})

    @property
    def curvature_rows(self) -> int:
        return min(self.n, int(np.clip(1e7 / self.sample_cost, 128, 1024)))

    def sampled_loss(self, theta: Tensor) -> tuple[Tensor, list[nn.Parameter]]:
        """F on `curvature_rows` evenly spaced rows, and the parameters that it is a function of."""
        module = copy.deepcopy(self.module)
        parameters = trainable(module)
        vector_to_parameters(theta.to("cpu", self.theta_0.dtype), parameters)
        x, y = self.some_rows(self.curvature_rows)
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            penalty = self.l2 / 2 * sum(parameter.square().sum() for parameter in parameters)
            return self.summed_loss(module(x), y) / len(y) + penalty, parameters

    def curvature_of_a_step(self, L: float) -> float:
        """L, doubled until the step 1/L lowers F by ‖∇F‖²/(2L). The Hessian does not see a kink ahead."""
        loss, parameters = self.sampled_loss(self.theta_0)
        gradient = flatten(torch.autograd.grad(loss, parameters, materialize_grads=True))
        value, slope_sq = loss.item(), gradient.square().sum().item()
        if not (slope_sq > 0 and value > self.f_star):
            return L
        L = L or slope_sq / (2 * (value - self.f_star))
        while (fall := slope_sq / (2 * L)) > 1e-4 * abs(value):  # A smaller fall is lost in rounding.
            if self.sampled_loss(self.theta_0 - gradient / L)[0].item() <= value - 0.9 * fall:
                break
            L *= 2
        return float(f"{L:.3g}")

    def curvature(self, theta: Tensor) -> float:
        """The largest |eigenvalue| of the Hessian of `sampled_loss` at θ."""
        loss, parameters = self.sampled_loss(theta)
        with torch.enable_grad():
            gradient = flatten(torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True))

        def times(vector: np.ndarray) -> np.ndarray:
            v = torch.tensor(vector.ravel(), dtype=gradient.dtype)
            parts = torch.autograd.grad(gradient, parameters, v, retain_graph=True, materialize_grads=True)
            return flatten(parts).double().numpy()

        start = np.random.default_rng(0).standard_normal(self.size)
        gain = float(np.linalg.norm(times(start)) / np.linalg.norm(start))
        if self.size == 1 or not 0 < gain < np.inf:  # Lanczos cannot start where F is flat or overflows.
            return gain
        hessian = LinearOperator((self.size,) * 2, lambda vector: times(vector) / gain, dtype=float)
        top = eigsh(hessian, k=1, v0=start, ncv=min(self.size, 8), tol=2e-2, return_eigenvectors=False)
        return float(f"{gain * abs(top[0]):.3g}")  # Rounded, so that an automatic step is the same on any machine.

    @cached_property
    def constants(self) -> Constants:
        L = self.curvature(self.theta_0)
        if not self.smooth:
            L = self.curvature_of_a_step(L)
        notes = [
            "L is an estimate: the curvature at θ_0. It can grow in training.",
            f"F* is not known: gaps are measured from the lower bound problem.f_star = {self.f_star:g}.",
        ]
        if any(isinstance(layer, nn.modules.dropout._DropoutNd) for layer in self.module.modules()):
            notes.append("Dropout is off: F is the loss of the module in evaluation mode.")
        return Constants(L, self.f_star, self.sampled_loss(self.theta_0)[0].item(), notes=tuple(notes))
