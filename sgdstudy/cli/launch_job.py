"""One run of a command. Nothing heavy is imported until it starts."""

import shlex
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from sgdstudy.cli.launch import select
from sgdstudy.errors import InputError
from sgdstudy.signals import stop

if TYPE_CHECKING:
    from sgdstudy.runs.run import Run


def train_job(config: DictConfig, prefix: list[str], alone: bool) -> "Run":
    """`prefix` starts the command that repeats this run by itself."""
    settings, hydra = select(config, ""), HydraConfig.get()
    if settings["report"] == "auto":
        settings["report"] = alone
    if not isinstance(settings["report"], bool):
        raise InputError(f"report={settings['report']!r} is not known. Choose one of: auto, true, false.")
    typed: Any = OmegaConf.to_container(hydra.overrides.task)  # type: ignore[arg-type]
    overrides = [text for text in typed if not text.lstrip("+~").startswith(("cluster=", "cluster."))]

    from sgdstudy.cli.build import train_arguments
    from sgdstudy.training.train import train

    arguments = train_arguments(settings)
    stop.check()  # An import can swallow a KeyboardInterrupt.
    command = shlex.join([*prefix, *overrides])
    return train(**arguments, out=hydra.runtime.output_dir, progress=alone, command=command)
