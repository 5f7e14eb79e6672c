"""The optimisers: their settings and state, and their update in PyTorch. θ is [replicas, parameters]."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from sgdstudy.errors import InputError, require_choice, require_integer, require_number
from sgdstudy.per_sample.gradients import flatten
from sgdstudy.problems import Problem
from sgdstudy.problems.network import trainable
from sgdstudy.schedules import AUTO, Scales
from sgdstudy.steppers import rules


@dataclass
class Optimizer:
    """The settings of a rule. `attach` returns a copy that holds the state of one θ."""

    code: ClassVar[int] = rules.PLAIN
    remembers: ClassVar[tuple[str, ...]] = ()  # The arrays of θ's shape that it keeps, by torch's names for them.

    @property
    def built_in(self) -> bool:
        """Whether the kernels have this rule. A subclass may differ."""
        return type(self) in NAMED.values()

    @property
    def plain(self) -> bool:
        """Whether this is θ ← θ − ηg and nothing else, which the bounds are for."""
        return type(self) is SGD

    def attach(self, problem: Problem, theta: Tensor, memory: Tensor | None = None) -> Self:
        attached = copy.copy(self)
        attached.hold(
            problem, theta, theta.new_zeros((len(self.remembers), *theta.shape)) if memory is None else memory
        )
        attached.start()
        return attached

    def hold(self, problem: Problem, theta: Tensor, memory: Tensor) -> None:
        self.problem, self.theta, self.memory = problem, theta, memory
        self.torch_optimizers: list[torch.optim.Optimizer] = []

    def start(self) -> None:
        """Make the state."""

    def make(self, parameters: list[Any], lr: float) -> torch.optim.Optimizer:
        """The same rule as an ordinary optimiser."""
        raise InputError(f"optimizer={self.settings()['name']} has no torch.optim form. Use loop=blocks.")

    def resolve(self, problem: Problem, batch: int, scales: Scales) -> tuple[Self, Scales]:
        """Fill in any "auto", and turn plain SGD's scales into this rule's."""
        return self, scales

    def settings(self) -> dict[str, Any]:
        name = type(self).__name__.lower()
        if NAMED.get(name, type(self)) is not type(self):  # A user's own SGD must not pass for ours.
            name = f"{type(self).__module__}.{name}"
        return {"name": name} | {f.name: getattr(self, f.name) for f in fields(self)}

    def samples(self, batch: np.ndarray, n: int) -> np.ndarray:
        """The per-sample gradients that each update evaluates."""
        return batch

    def direction(self, gradient: Tensor, rows: Tensor, step: int) -> Tensor:
        """The unbiased estimate of ∇F that the update uses."""
        return gradient

    def constants(self) -> tuple[float, float, float]:
        """β₁, β₂ and ε, as the kernels take them."""
        return 0.0, 0.0, 0.0

    def rates(self, lr: np.ndarray, start: int) -> np.ndarray:
        """For each update from `start` on, η and any further arguments of `steer`."""
        return lr[:, None]

    def steer(self, direction: Tensor, *gains: Any) -> Tensor:
        """A built-in rule's v in θ ← θ − ηv. It updates `memory`."""
        return direction

    def update(self, direction: Tensor, rows: Tensor, lr: Any) -> None:
        self.descend(direction, lr)

    def descend(self, direction: Tensor, lr: Any) -> None:
        if isinstance(lr, Tensor):
            self.theta.addcmul_(direction, lr, value=-1)
        else:
            self.theta.sub_(direction, alpha=lr)

    def heading(self, direction: Tensor, memory: dict[str, Any]) -> Tensor | None:
        """v in θ ← θ − ηv, by the textbook formula, from a torch optimiser's state after the update."""
        return None

    def checked_heading(self, direction: Tensor, memory: dict[str, Any]) -> Tensor | None:
        """`heading`, unless a subclass has changed the rule since that was written."""
        latest = next(kind for kind in type(self).__mro__ if {"make", "update", "heading"} & vars(kind).keys())
        return self.heading(direction, memory) if "heading" in vars(latest) else None

    def torch_memory(self) -> dict[str, Any]:
        return self.torch_optimizers[0].state.get(self.theta, {}) if self.torch_optimizers else {}

    def state_dict(self) -> list[Any]:
        """A subclass's tensors and numbers go along, whatever it calls them."""
        if self.built_in:
            return list(self.memory)
        settings = {"theta", *(each.name for each in fields(self))}
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in settings and isinstance(value, Tensor | int | float)
        }
        return [*(optimizer.state_dict() for optimizer in self.torch_optimizers), {"own": own}]

    def arrays(self, state: list[Any]) -> list[Tensor]:
        """Of a built-in rule's `state_dict`. Version 0.1.0 saved a torch optimiser's."""
        if state and isinstance(state[0], dict):
            return [kept[name] for kept in state[0]["state"].values() for name in self.remembers if name in kept]
        return state

    def load_state_dict(self, state: list[Any]) -> None:
        if state and isinstance(state[-1], dict) and "own" in state[-1]:
            for name, value in state[-1]["own"].items():
                setattr(self, name, value.to(self.theta.device, copy=True) if isinstance(value, Tensor) else value)
            state = state[:-1]
        for optimizer, own in zip(self.torch_optimizers, state, strict=False):
            optimizer.load_state_dict(own)
        for kept, saved in zip(self.memory, [] if self.torch_optimizers else self.arrays(state), strict=False):
            kept.copy_(saved)


@dataclass
class Elementwise(Optimizer):
    """A torch optimiser that treats each number alone, so one serves all the replicas."""

    def start(self) -> None:
        self.torch_optimizers = [] if self.built_in else [self.make([self.theta], 1.0)]

    def update(self, direction: Tensor, rows: Tensor, lr: Any) -> None:
        self.theta.grad = direction
        self.torch_optimizers[0].param_groups[0]["lr"] = lr
        self.torch_optimizers[0].step()


@dataclass
class SGD(Elementwise):
    """θ ← θ − ηg."""

    def make(self, parameters: list[Any], lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr=lr)

    def heading(self, direction: Tensor, memory: dict[str, Any]) -> Tensor | None:
        return direction


def require_decay(name: str, value: Any) -> None:
    if require_number(name, value, zero=True) >= 1:
        raise InputError(f"{name}={value} never forgets. Give a number from 0 up to, but not including, 1.")


@dataclass
class Momentum(Elementwise):
    """v ← βv + g, θ ← θ − ηv. In the long run that is SGD with the step η/(1 − β)."""

    momentum: float = 0.9
    code, remembers = rules.MOMENTUM, ("momentum_buffer",)

    def constants(self) -> tuple[float, float, float]:
        return float(self.momentum), 0.0, 0.0

    def steer(self, direction: Tensor, *gains: Any) -> Tensor:
        return self.memory[0].copy_(rules.velocity(direction, self.memory[0], self.momentum))

    def make(self, parameters: list[Any], lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr=lr, momentum=self.momentum)

    def heading(self, direction: Tensor, memory: dict[str, Any]) -> Tensor | None:
        return memory.get("momentum_buffer", direction)

    def resolve(self, problem: Problem, batch: int, scales: Scales) -> tuple[Self, Scales]:
        require_decay("optimizer.momentum", self.momentum)
        gain = 1 / (1 - self.momentum)
        return self, replace(scales, lr=scales.lr / gain, mu=scales.mu * gain, noise=scales.noise * gain**2)


@dataclass
class Adam(Elementwise):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    code, remembers = rules.ADAM, ("exp_avg", "exp_avg_sq")

    def constants(self) -> tuple[float, float, float]:
        return float(self.beta1), float(self.beta2), max(float(self.eps), torch.finfo(self.theta.dtype).tiny)

    def gains(self, updates: Any) -> list[Any]:
        return [1 / (1 - beta**updates) for beta in (self.beta1, self.beta2)]

    def rates(self, lr: np.ndarray, start: int) -> np.ndarray:
        return np.column_stack([lr, *self.gains(start + 1.0 + np.arange(len(lr)))])

    def steer(self, direction: Tensor, *gains: Any) -> Tensor:
        mean, mean_sq = self.memory
        torch.stack(rules.running_means(direction, mean, mean_sq, self.beta1, self.beta2), out=self.memory)
        return rules.adam_heading(mean, mean_sq, gains[0], gains[1], self.eps)

    def make(self, parameters: list[Any], lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr=lr, betas=(self.beta1, self.beta2), eps=self.eps)

    def heading(self, direction: Tensor, memory: dict[str, Any]) -> Tensor | None:
        gain, gain_sq = self.gains(memory["step"])
        return rules.adam_heading(memory["exp_avg"], memory["exp_avg_sq"], gain, gain_sq, self.eps)

    def resolve(self, problem: Problem, batch: int, scales: Scales) -> tuple[Self, Scales]:
        """A step moves each weight by about η: take 2% of θ*'s typical weight, or the usual 0.001."""
        require_decay("optimizer.beta1", self.beta1)
        require_decay("optimizer.beta2", self.beta2)
        require_number("optimizer.eps", self.eps)
        return self, Scales(0.02 * (scales.distance_sq / problem.size) ** 0.5 or 1e-3, scales.steps)


@dataclass
class SVRG(Optimizer):
    """θ ← θ − η(g(θ) − g(θ̃) + ∇F(θ̃)), with the snapshot θ̃ ← θ every `epoch` steps (auto: 2n/b)."""

    epoch: Any = AUTO
    code, remembers = rules.VARIANCE_REDUCED, ("snapshot", "anchor")

    def resolve(self, problem: Problem, batch: int, scales: Scales) -> tuple[Self, Scales]:
        epoch = -(-2 * problem.n // batch) if self.epoch == AUTO else self.epoch
        resolved = replace(self, epoch=require_integer("optimizer.epoch", epoch, alternative=AUTO))
        return resolved, Scales(scales.lr / 2, scales.steps)

    def samples(self, batch: np.ndarray, n: int) -> np.ndarray:
        return 2 * batch + n * (np.arange(len(batch)) % self.epoch == 0)

    def direction(self, gradient: Tensor, rows: Tensor, step: int) -> Tensor:
        if step % self.epoch == 0:
            self.take_snapshot(self.problem.exact(self.theta)[0] - self.problem.l2 * self.theta)
        return rules.variance_reduced(gradient, self.problem.moments(self.memory[0], rows).gradient, self.memory[1])

    def take_snapshot(self, anchor: Tensor) -> None:
        """`anchor` is ∇F(θ) without the penalty."""
        self.memory[0], self.memory[1] = self.theta, anchor

    def heading(self, direction: Tensor, memory: dict[str, Any]) -> Tensor | None:
        return direction


@dataclass
class PerReplica(Optimizer):
    """Any torch optimiser. Each replica has its own, over parameters of their true shapes."""

    factory: Callable[..., torch.optim.Optimizer]
    described: dict[str, Any] = field(default_factory=dict)

    def make(self, parameters: list[Any], lr: float) -> torch.optim.Optimizer:
        """`lr` is passed only to a factory that has none of its own."""
        wanted = inspect.signature(self.factory).parameters.get("lr")
        try:
            return self.factory(parameters, **({"lr": lr} if wanted and wanted.default is wanted.empty else {}))
        except (TypeError, ValueError) as error:
            raise InputError(f"The optimizer could not be built: {error}. Check its arguments.") from error

    def resolve(self, problem: Problem, batch: int, scales: Scales) -> tuple[Self, Scales]:
        """An automatic schedule starts from the optimiser's own lr."""
        trial = self.make(trainable(problem.as_module()), scales.lr)
        options = {key: repr(value) for key, value in trial.defaults.items() if key != "lr"}
        described = {"name": f"{type(trial).__module__}.{type(trial).__name__}", **options}
        lr = float(trial.param_groups[0].get("lr") or scales.lr)
        return replace(self, described=described), Scales(lr, scales.steps, headroom=1)

    def settings(self) -> dict[str, Any]:
        return self.described

    def start(self) -> None:
        self.owned = [trainable(self.problem.as_module().to(self.theta.device)) for _ in self.theta]
        self.sizes = [parameter.numel() for parameter in self.owned[0]]
        self.torch_optimizers = [self.make(parameters, 1.0) for parameters in self.owned]

    def update(self, direction: Tensor, rows: Tensor, lr: Any) -> None:
        for replica, optimizer in enumerate(self.torch_optimizers):
            for group in optimizer.param_groups:
                group["lr"] = lr
            self.hand_over(replica, direction[replica])
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(lambda replica=replica: self.reevaluate(replica, rows))  # type: ignore[misc]
            else:
                optimizer.step()
            self.theta[replica] = self.flat(replica)

    def flat(self, replica: int) -> Tensor:
        return flatten([parameter.detach() for parameter in self.owned[replica]])

    def hand_over(self, replica: int, gradient: Tensor) -> None:
        for parameter, part in zip(self.owned[replica], gradient.clone().split(self.sizes), strict=True):
            parameter.grad = part.view_as(parameter)

    def reevaluate(self, replica: int, rows: Tensor) -> Tensor:
        gradient, estimates = self.problem.batch_statistics(self.flat(replica)[None], rows[replica][None])
        self.hand_over(replica, gradient[0])
        return estimates[0, 0]

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        for parameters, theta in zip(self.owned, self.theta, strict=True):
            torch.nn.utils.vector_to_parameters(theta.clone(), parameters)


NAMED: dict[str, type[Optimizer]] = {"sgd": SGD, "momentum": Momentum, "adam": Adam, "svrg": SVRG}


def as_optimizer(value: Any) -> Optimizer:
    """From a name, an `Optimizer`, or a factory such as `partial(torch.optim.RMSprop, alpha=0.9)`."""
    if isinstance(value, Optimizer):
        return value
    return PerReplica(value) if callable(value) else NAMED[require_choice("optimizer", value, NAMED)]()
