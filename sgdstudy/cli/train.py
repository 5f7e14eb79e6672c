"""`sgdstudy-train`: one run, or with -m a sweep. Nothing heavy is imported until a job starts."""

import re
import secrets
import shlex
import sys
import time
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from sgdstudy.errors import InputError


def folder_name(*parts: Any) -> str:
    """Says what ran and when. The random end keeps two runs of one second apart."""
    words = re.sub(r"[^\w.-]+", "_", "-".join(map(str, parts)))
    return f"{words}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


OmegaConf.register_new_resolver("folder_name", folder_name, use_cache=True, replace=True)


@hydra.main(config_path="pkg://sgdstudy.conf", config_name="train", version_base="1.3")
def job(config: DictConfig) -> None:
    from sgdstudy.cli.build import train_arguments
    from sgdstudy.cli.terminal import print_summary
    from sgdstudy.training.train import train

    hydra_config = HydraConfig.get()
    command = shlex.join(["sgdstudy-train", *hydra_config.overrides.task])
    try:
        settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        run = train(
            **train_arguments(settings), out=hydra_config.runtime.output_dir, progress=True, command=command
        )
    except InputError as error:
        sys.exit(f"Error: {error}")
    print_summary(run)


def main() -> None:
    job()
