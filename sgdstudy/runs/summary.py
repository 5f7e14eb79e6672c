"""What a run says of itself, as typed values. summary.json is written from these, and read into them."""

import platform
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.metadata import version
from typing import Any, Self

from sgdstudy.constants import Constants
from sgdstudy.runs.disk import plain
from sgdstudy.verdicts import NOT_APPLICABLE

FORMAT_VERSION = 1
FINISHED, INTERRUPTED, DIVERGED = "finished", "interrupted", "diverged"
EXACT, APPROXIMATE = "exact", "approximate"
OWN_LOOP = "own"  # A user's own Trainer, with the `Report` callback.


@cache
def versions() -> dict[str, str]:
    packages = ("sgdstudy", "torch", "lightning", "numpy", "numba")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def given(value: Any, *optional: str) -> dict[str, Any]:
    """A dataclass's fields, less the `optional` ones that are empty."""
    empty = {
        name for name in optional if (each := getattr(value, name)) is None or (isinstance(each, dict) and not each)
    }
    return {name: each for name, each in vars(value).items() if name not in empty}


def known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


@dataclass
class Config:
    """The settings under the command line's names, with every "auto" resolved. Each group has a `name`."""

    problem: dict[str, Any]
    data: dict[str, Any]
    schedule: dict[str, Any]
    batch: int | str
    sampling: str
    optimizer: dict[str, Any]
    steps: int
    seeds: int
    seed: int
    measure: dict[str, Any]
    device: str
    dtype: str
    loop: str
    trainer: dict[str, Any] = field(default_factory=dict)

    @property
    def l2(self) -> float:
        return self.problem["l2"]

    @property
    def rule(self) -> str:
        """The optimiser's name."""
        return self.optimizer["name"]

    @property
    def momentum(self) -> float:
        return self.optimizer["momentum"] if self.rule == "momentum" else 0.0

    @property
    def alteration(self) -> str | None:
        """What the Trainer does to the optimiser's update, if anything."""
        if self.trainer.get("gradient_clip_val"):
            return "clipping"
        return "another precision" if "precision" in self.trainer else None

    @property
    def departure(self) -> str | None:
        """What makes the run other than plain SGD, θ ← θ − ηg."""
        return self.alteration if self.rule == "sgd" else self.rule

    @property
    def meters_left_out(self) -> list[str]:
        return self.measure.get("without", [])

    @property
    def short_name(self) -> str:
        return f"{self.problem['name']}-{self.schedule['name']}-b{self.batch}"

    def flat(self) -> dict[str, Any]:
        return flatten(plain(given(self, "trainer")))


@dataclass
class DataInfo:
    n: int
    d: int
    fingerprint: str
    notes: list[str]


@dataclass
class ProblemInfo:
    parameters: int
    convex: bool
    smooth: bool
    quadratic: bool = False
    probes: list[list[float]] | None = None  # See training/objective.py.


@dataclass(frozen=True)
class RunConstants(Constants):
    """The problem's constants, and those that also depend on the run."""

    L_b: float | None = None
    optimum: Any = None
    critical_step: float | None = None
    exact_floor: float | None = None


@dataclass
class Verdict:
    id: str
    statement: str
    assumes: list[str]
    verdict: str = NOT_APPLICABLE
    reason: str = ""
    ratio: float | None = None  # Of measurement to theory. For a bound, the largest over the tested steps.
    numbers: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in known(Verdict, vars(self)).items() if name != "numbers"} | self.numbers

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        own = known(cls, stored)
        return cls(**own, numbers={name: value for name, value in stored.items() if name not in own})


@dataclass
class Fact:
    value: Any
    text: str
    level: float | None = None  # Of an ending: the gap over the last quarter,
    noise_share: float | None = None  # and how much of it noise explains.


@dataclass
class Summary:
    status: str
    command: str | None
    config: Config
    formula: str
    data: DataInfo
    problem: ProblemInfo
    constants: RunConstants
    versions: dict[str, str]
    device: str
    notes: list[str] = field(default_factory=list)
    tensorboard_every: int = 1
    seconds: float = 0.0
    curvature: dict[str, float] = field(default_factory=dict)  # A network's L, by step.
    lr_taken: dict[str, float] = field(default_factory=dict)  # By step, for the seed that is furthest off.
    claims: list[Verdict] = field(default_factory=list)
    slopes: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Fact] = field(default_factory=dict)
    prediction: str | None = None  # Whether the expected curves are exact or approximate.
    exact_curve_skipped: str | None = None
    search: list[dict[str, Any]] | None = None  # The trials behind schedule.lr=best.
    variance_shares: dict[str, float] = field(default_factory=dict)  # Of a user's own fit, by submodule.
    landscape: dict[str, Any] | None = None  # With two parameters: `F` on the grid of `x` and `y`.

    def as_json(self) -> dict[str, Any]:
        constants = given(self.constants, "optimum", "critical_step", "exact_floor")
        own = given(self, "search", "prediction", "exact_curve_skipped", "variance_shares", "landscape") | {
            "config": given(self.config, "trainer"),
            "data": given(self.data),
            "problem": given(self.problem, "probes"),
            "constants": {name: value for name, value in constants.items() if name != "notes"},
            "claims": [claim.as_json() for claim in self.claims],
            "facts": {name: given(fact, "level", "noise_share") for name, fact in self.facts.items()},
        }
        timing = {"seconds": own.pop("seconds")}
        return plain({"format_version": FORMAT_VERSION, **own, "timing": timing})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        config = Config(**known(Config, stored["config"]))
        problem = {"quadratic": config.problem["name"] == "ridge"} | stored["problem"]  # Version 0.1.0 does not say.
        parts = {
            "config": config,
            "data": DataInfo(**known(DataInfo, stored["data"])),
            "problem": ProblemInfo(**known(ProblemInfo, problem)),
            "constants": RunConstants(**known(RunConstants, stored["constants"])),
            "claims": [Verdict.from_json(claim) for claim in stored["claims"]],
            "facts": {name: Fact(**known(Fact, fact)) for name, fact in stored.get("facts", {}).items()},
            "seconds": stored["timing"]["seconds"],
            # Version 0.1.0 has only exact curves, each with a critical step.
            "prediction": stored.get("prediction", EXACT if "critical_step" in stored["constants"] else None),
        }
        return cls(**known(cls, stored) | parts)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys, as the command line spells them: `schedule`, `schedule.lr`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix[:-1] if key == "name" and prefix else prefix + key] = value
    return flat
