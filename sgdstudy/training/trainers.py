"""Build a quiet Lightning `Trainer` that uses one device and leaves Slurm alone."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from sgdstudy.callbacks.meters import GradientNorm, GradientVariance, Meter, Suboptimality
from sgdstudy.errors import InputError
from sgdstudy.problems import Problem
from sgdstudy.runs.gauges import EVERY
from sgdstudy.runs.tensorboard import TensorBoard
from sgdstudy.schedules import AUTO
from sgdstudy.training.study import Study

# Options that leave the arithmetic alone, and the values of the others that change nothing.
HARMLESS = ("max_time", "profiler", "deterministic", "benchmark", "log_every_n_steps", "enable_progress_bar")
NEUTRAL = {
    "precision": (32, "32", "32-true"),
    "accumulate_grad_batches": (1,),
    "devices": (1,),
    "num_nodes": (1,),
    "strategy": ("auto",),
}
OURS = {"accelerator": "device", "logger": "logger", "callbacks": "callbacks", "max_epochs": "steps"}
EXPECTED = (
    ".*configure_optimizers` returned `None`",
    ".*does not have many workers",
    ".*smaller than the logging interval",
    "GPU available but not used",
    ".*module.* in eval mode",
    ".*`srun` command is available",
    ".*LeafSpec",
)


class BoardLogger(TensorBoard, Logger):
    """The run's event files as a Lightning logger, so that a user's callback can log to them too."""

    name = "tensorboard"
    version = ""
    append = rank_zero_only(TensorBoard.append)

    @property
    def save_dir(self) -> str:
        return str(self.folder.parent)


def effective_options(options: dict[str, Any] | None, loop: str) -> dict[str, Any]:
    """The options that differ from the defaults. Those that the loop cannot honour are refused."""
    given = {k: v for k, v in (options or {}).items() if v is not None and v not in NEUTRAL.get(k, ())}
    for key, value in given.items():
        if key in OURS:
            raise InputError(f"trainer.{key}={value!r} is set by the study. Use {OURS[key]}= instead.")
        if loop == "blocks" and key not in HARMLESS:
            raise InputError(
                f"trainer.{key}={value!r} cannot be honoured when many seeds step in blocks. "
                "Add loop=plain to run one seed in an ordinary Lightning module."
            )
    if any(word in str(given.get("strategy")) for word in ("spawn", "fork", "notebook")):
        raise InputError(f"trainer.strategy={given['strategy']} would lose the run's tables. Use ddp.")
    return given


def with_meters(callbacks: Sequence[Callback], meters: Sequence[Meter] | None, problem: Problem) -> list[Callback]:
    """The callbacks and `meters`, which by default are those of the three that the callbacks lack."""
    if meters is None:
        kinds = (GradientNorm, GradientVariance, Suboptimality)
        meters = [kind() for kind in kinds if not any(isinstance(each, kind) for each in callbacks)]
    for meter in (each for each in (*meters, *callbacks) if isinstance(each, Meter)):
        if meter.loader is not None or meter.every != EVERY:
            raise InputError(
                f"{meter.kind}'s loader and every have no effect here: exact values come from the problem. "
                "Leave them out, and set measure.every."
            )
        if getattr(meter, "f_star", AUTO) not in (AUTO, problem.constants.f_star):
            raise InputError(
                f"{meter.kind}'s f_star has no effect here: gaps are measured from the problem's own, "
                f"{problem.constants.f_star:.6g}. Leave it out. For a network, set problem.f_star."
            )
    return [*meters, *callbacks]


def claim_rank() -> bool:
    """Whether this is DDP's first process. Lightning would also take a Slurm task's number for its rank."""
    first = os.environ.get("LOCAL_RANK", "0") == os.environ.get("NODE_RANK", "0") == "0"
    if first:
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
    return first


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's tips, and the warnings that do not apply to our modules."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in EXPECTED:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def make_trainer(
    study: Study, options: dict[str, Any], callbacks: list[Callback], loggers: list[Any], folder: Path | None
) -> Trainer:
    defaults: dict[str, Any] = {
        "accelerator": study.device.type,
        "devices": [study.device.index] if study.device.type == "cuda" else 1,
        "plugins": [LightningEnvironment()],
        "default_root_dir": (folder or Path()) / "lightning",  # Holds no hpc_ckpt_* for Lightning to load.
        "max_epochs": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "use_distributed_sampler": False,
    }
    try:
        return Trainer(**defaults | options, callbacks=callbacks, logger=loggers or False)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise InputError(f"Lightning refuses the trainer options {options}: {error}") from error
