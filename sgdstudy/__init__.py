"""What SGD really does, beside what the theory says.

Names load on first use, so that `--help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgdstudy.errors import InputError, Interrupted
    from sgdstudy.fits.monitor import Monitor
    from sgdstudy.problems import CNN, MLP, LinearModel, Logistic, Network, Problem, Ridge
    from sgdstudy.report.notebook import plot
    from sgdstudy.runs.loading import load
    from sgdstudy.runs.run import Run
    from sgdstudy.runs.sweep import Sweep
    from sgdstudy.training.blocks import BlockModule
    from sgdstudy.training.plain import PlainModule
    from sgdstudy.training.predict import predict
    from sgdstudy.training.study import Study
    from sgdstudy.training.train import train
    from sgdstudy.tuning.tune import tune

HOMES = {
    "errors": ("InputError", "Interrupted"),
    "fits.monitor": ("Monitor",),
    "problems": ("CNN", "MLP", "LinearModel", "Logistic", "Network", "Problem", "Ridge"),
    "report.notebook": ("plot",),
    "runs.run": ("Run",),
    "runs.loading": ("load",),
    "runs.sweep": ("Sweep",),
    "training.blocks": ("BlockModule",),
    "training.plain": ("PlainModule",),
    "training.predict": ("predict",),
    "training.study": ("Study",),
    "training.train": ("train",),
    "tuning.tune": ("tune",),
}
__all__ = [
    "CNN", "MLP", "BlockModule", "InputError", "Interrupted", "LinearModel", "Logistic", "Monitor",
    "Network", "PlainModule", "Problem", "Ridge", "Run", "Study", "Sweep", "load", "plot", "predict", "train", "tune",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "data", "huggingface", "optimizers", "schedules"):
        return import_module("sgdstudy.steppers.optimizers" if name == "optimizers" else f"sgdstudy.{name}")
    for module, names in HOMES.items():
        if name in names:
            return getattr(import_module(f"sgdstudy.{module}"), name)
    raise AttributeError(f"module 'sgdstudy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
