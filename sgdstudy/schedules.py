"""Step-size schedules: frozen values that map the step τ = 0, 1, … to η_τ.

η_τ takes θ_τ to θ_{τ+1}. A field left at "auto" is filled in from the problem by `resolve`.
`lr="best"` is found by search.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sgdstudy.errors import InputError, require_integer, require_number

AUTO, BEST = "auto", "best"
EQUAL_STAGES = 6


@dataclass(frozen=True)
class Scales:
    """What "auto" is derived from. The last three are 0 where unknown."""

    lr: float  # A cautious first step: 1/(2L_b) for plain SGD on a convex problem.
    steps: int
    headroom: float = 4.0  # How much higher a schedule that soon shrinks may start.
    doublings: int = 0  # How often the batch can double before it is the whole data set.
    mu: float = 0.0
    noise: float = 0.0  # σ_b² = φV(θ*)
    distance_sq: float = 0.0  # ‖θ_0 − θ*‖²


@dataclass(frozen=True)
class Schedule:
    """A subclass gives `shape` and `formula`, and `complete` if it has "auto" fields of its own."""

    lr: Any = AUTO
    boldness = 0.0  # The automatic first step is Scales.lr · headroom^boldness.

    def __post_init__(self) -> None:
        if self.lr not in (AUTO, BEST):
            require_number("schedule.lr", self.lr, alternative=f"{AUTO}, or {BEST}")

    def __call__(self, step: Any) -> Any:
        """η at one step, or at an array of steps."""
        if AUTO in vars(self).values() or self.lr == BEST:
            raise InputError(f"{self} has no values yet. Give its 'auto' fields, or pass it to train().")
        values = self.lr * self.shape(np.asarray(step, dtype=float))
        return values if np.ndim(step) else float(values)

    def shape(self, step: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def formula(self) -> str:
        return repr(self)

    def batches(self, step: np.ndarray, batch: int, n: int) -> np.ndarray:
        return np.full(len(step), batch)

    def to_be_searched(self) -> Self:
        return replace(self, lr=BEST)

    def resolve(self, scales: Scales, found: float | None = None) -> tuple[Self, list[str]]:
        """This schedule with every "auto" filled in, and notes on any fallback. `found` stands for "best"."""
        lr = found or (scales.lr * scales.headroom**self.boldness if self.lr in (AUTO, BEST) else self.lr)
        fields, notes = self.complete(lr, scales)
        return replace(self, lr=lr, **fields), notes

    def complete(self, lr: float, scales: Scales) -> tuple[dict[str, Any], list[str]]:
        return {}, []


@dataclass(frozen=True)
class Constant(Schedule):
    """η_τ = lr."""

    def shape(self, step: np.ndarray) -> np.ndarray:
        return np.ones_like(step)

    def formula(self) -> str:
        return f"η = {self.lr:.4g}"


@dataclass(frozen=True)
class Inverse(Schedule):
    """η_τ = lr / (1 + τ/offset). The offset is 1 if lr is a number, and else 2/(μ·lr).

    >>> [Inverse(lr=0.5, offset=100)(step) for step in (0, 100, 300)]
    [0.5, 0.25, 0.125]
    """

    offset: Any = AUTO

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offset != AUTO:
            require_number("schedule.offset", self.offset, alternative=AUTO)
        elif self.lr not in (AUTO, BEST):
            object.__setattr__(self, "offset", 1.0)

    def shape(self, step: np.ndarray) -> np.ndarray:
        return 1 / (1 + step / self.offset)

    def formula(self) -> str:
        return f"η = {self.lr:.4g} / (1 + τ/{self.offset:.4g})"

    def complete(self, lr: float, scales: Scales) -> tuple[dict[str, Any], list[str]]:
        if self.offset != AUTO:
            return {}, []
        if scales.noise > 0 and scales.mu * lr * scales.steps >= 2:
            return {"offset": 2 / (scales.mu * lr)}, []
        note = "The offset is T/100: μ or the noise is zero or unknown, or 2/(μ·lr) would outlast the run."
        return {"offset": max(1.0, scales.steps / 100)}, [note]


@dataclass(frozen=True)
class Poly(Schedule):
    """η_τ = lr / (τ + 1)^power.

    >>> [Poly(lr=1.0, power=2)(step) for step in (0, 1, 3)]
    [1.0, 0.25, 0.0625]
    """

    power: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("schedule.power", self.power, zero=True)

    @property
    def boldness(self) -> float:  # type: ignore[override]
        """2/L_b where the steps soon shrink, sliding to the constant schedule's 1/(2L_b) at power 0."""
        return min(1.0, 2 * self.power)

    def shape(self, step: np.ndarray) -> np.ndarray:
        return (step + 1) ** -self.power

    def formula(self) -> str:
        return f"η = {self.lr:.4g} / (τ+1)^{self.power:g}"


@dataclass(frozen=True)
class Sqrt(Schedule):
    """η_τ = lr / √(τ + 1)."""

    boldness = 1.0

    def shape(self, step: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(step + 1)

    def formula(self) -> str:
        return f"η = {self.lr:.4g} / √(τ+1)"


@dataclass(frozen=True)
class Staged(Schedule):
    """The step halves at the end of each of `stages`, which are lengths in steps.

    >>> [Staged(lr=1.0, stages=[2, 3])(step) for step in (1, 2, 4, 5, 99)]
    [1.0, 0.5, 0.5, 0.25, 0.25]
    """

    stages: Any = AUTO
    growth = 2  # Each automatic stage is this many times longer than the last.
    change = "halved"
    halves_step = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.stages, str) and self.stages == AUTO:
            return
        if isinstance(self.stages, str) or not isinstance(self.stages, Sequence | np.ndarray):
            raise InputError(f"schedule.stages={self.stages!r} is no list. Give lengths, as in [1000,2000].")
        lengths = tuple(require_integer("schedule.stages", length, least=0) for length in self.stages)
        if lengths[:1] == (0,) and self.halves_step:
            raise InputError(
                f"schedule.stages={list(lengths)} starts with an empty stage, so the first step would not be "
                "schedule.lr. Leave that stage out, and halve schedule.lr."
            )
        object.__setattr__(self, "stages", lengths)

    def stage(self, step: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.stages), step, side="right")

    def shape(self, step: np.ndarray) -> np.ndarray:
        return 0.5 ** self.stage(step)

    def formula(self) -> str:
        edges = ", ".join(map(str, np.cumsum(self.stages)[:8])) + (", …" if len(self.stages) > 8 else "")
        return f"η = {self.lr:.4g}, {self.change} at τ = {edges or 'no step'}"

    def complete(self, lr: float, scales: Scales) -> tuple[dict[str, Any], list[str]]:
        """A stage ends when the bound (1 − μη)^τ d_0 + Φ has fallen to 2Φ, where Φ = 2ησ_b²/μ."""
        if self.stages != AUTO:
            return {}, []
        if scales.mu > 0 and scales.noise > 0:
            rate, floor = scales.mu * lr, 2 * lr * scales.noise / scales.mu
            first = math.ceil(math.log(max(1, scales.distance_sq / floor - 1)) / rate)
            lengths = [max(first, 1) if self.halves_step else first]
            while sum(lengths) < scales.steps and len(lengths) < 40:
                lengths.append(math.ceil(math.log(3) * self.growth ** len(lengths) / rate))
            if sum(lengths[:2]) < scales.steps and len(lengths) > 1:
                return {"stages": lengths[:-1]}, []
        note = "Six equal stages: μ or the noise is zero or unknown, or a derived stage outlasts the run."
        return {"stages": [max(1, scales.steps // EQUAL_STAGES)] * (EQUAL_STAGES - 1)}, [note]


@dataclass(frozen=True)
class StagedBatch(Staged):
    """η_τ = lr, and the batch doubles at the end of each of `stages`, up to n."""

    growth = 1
    halves_step = False
    change = "and the batch doubles (up to n)"

    def shape(self, step: np.ndarray) -> np.ndarray:
        return np.ones_like(step, dtype=float)

    def complete(self, lr: float, scales: Scales) -> tuple[dict[str, Any], list[str]]:
        found, notes = super().complete(lr, scales)
        return {name: stages[: scales.doublings] for name, stages in found.items()}, notes

    def batches(self, step: np.ndarray, batch: int, n: int) -> np.ndarray:
        return np.minimum(batch << np.minimum(self.stage(step), n.bit_length()), max(n, batch))


@dataclass(frozen=True)
class Annealed(Schedule):
    """A linear rise over `warmup` steps, then a `fall` that reaches 0 at `horizon` (T by default)."""

    warmup: int = 0
    horizon: Any = AUTO

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("schedule.warmup", self.warmup, least=0)
        if self.horizon != AUTO and self.warmup >= require_integer("schedule.horizon", self.horizon):
            raise InputError(
                f"schedule.warmup={self.warmup} must be below the horizon, {self.horizon} steps. "
                "Shorten the warm-up or run more steps."
            )

    def fall(self, step: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def shape(self, step: np.ndarray) -> np.ndarray:
        return np.where(step < self.warmup, (step + 1) / max(self.warmup, 1), self.fall(step))

    def rise(self) -> str:
        return f", after a linear rise over {self.warmup} steps" if self.warmup else ""

    def complete(self, lr: float, scales: Scales) -> tuple[dict[str, Any], list[str]]:
        return ({"horizon": scales.steps} if self.horizon == AUTO else {}), []


@dataclass(frozen=True)
class Cosine(Annealed):
    """After the warm-up, half a cosine down to 0.

    >>> [Cosine(lr=1.0, warmup=2, horizon=6)(step) for step in (0, 1, 2, 4, 6, 9)]
    [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """

    def fall(self, step: np.ndarray) -> np.ndarray:
        progress = np.clip((step - self.warmup) / (self.horizon - self.warmup), 0, 1)
        return (1 + np.cos(np.pi * progress)) / 2

    def formula(self) -> str:
        since = f"(τ−{self.warmup})" if self.warmup else "τ"
        return f"η = {self.lr:.4g} · (1 + cos(π{since}/{self.horizon - self.warmup}))/2{self.rise()}"


@dataclass(frozen=True)
class Linear(Annealed):
    """After the warm-up, flat for the share `hold` of the horizon, and then a straight line down to 0.

    >>> [Linear(lr=1.0, warmup=2, horizon=10, hold=0.4)(step) for step in (0, 1, 6, 7, 9, 10, 12)]
    [0.5, 1.0, 1.0, 0.75, 0.25, 0.0, 0.0]
    """

    hold: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        share = require_number("schedule.hold", self.hold, zero=True)
        if share >= 1 or (self.horizon != AUTO and self.decay <= 0):
            raise InputError(
                f"schedule.hold={self.hold} leaves no step to decay in. It is a share of the run, such as 0.8, "
                "and follows the warm-up: lower either."
            )

    @property
    def decay(self) -> float:
        """The steps that the fall takes."""
        return self.horizon - self.warmup - self.hold * self.horizon

    def fall(self, step: np.ndarray) -> np.ndarray:
        return np.clip((self.horizon - step) / self.decay, 0, 1)

    def formula(self) -> str:
        return f"η = {self.lr:.4g} · min(1, ({self.horizon} − τ)/{self.decay:.10g}){self.rise()}"


@dataclass(frozen=True)
class Custom(Schedule):
    """η_τ = lr · function(τ). `train` wraps any plain function of the step in this."""

    lr: Any = 1.0
    function: Callable[[int], float] = float

    def shape(self, step: np.ndarray) -> np.ndarray:
        return np.reshape([float(self.function(int(each))) for each in step.ravel()], step.shape)

    def formula(self) -> str:
        return f"η = {getattr(self.function, '__name__', type(self.function).__name__)}(τ)"
