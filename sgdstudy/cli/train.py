"""`sgdstudy-train`: one run, or with -m a sweep."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import run_job
from hydra.types import RunMode
from omegaconf import DictConfig

from sgdstudy.cli.hydra_internals import result_of
from sgdstudy.cli.launch import CONFIGS, Command, make_folder, remove_unused, select, write_utf8
from sgdstudy.cli.launch_job import train_job
from sgdstudy.cli.sweep import run_sweep
from sgdstudy.errors import InputError, Interrupted
from sgdstudy.signals import stop


def launch_alone(command: Command, config: DictConfig) -> Any:
    """As `Hydra.run` does, which would compose the config again and print a line of its own on an error."""
    config.hydra.mode = RunMode.RUN
    context, job = command.context(config), partial(train_job, prefix=command.prefix(), alone=True)
    context.callbacks.on_run_start(config=config, config_name=command.config_name)
    result = run_job(job, config, "hydra.run.dir", None, context)
    context.callbacks.on_run_end(config=config, config_name=command.config_name, job_return=result)
    return result_of(result)


def run_alone(command: Command, config: DictConfig) -> int:
    folder = Path(str(select(config, "hydra.run.dir")))
    config.hydra.run.dir = str(folder)  # DDP's other processes are sent here.
    made = make_folder(folder)
    speaks = os.environ.get("LOCAL_RANK", "0") == "0"  # DDP runs this command again for each device.
    try:
        with stop.interruptible():
            run = launch_alone(command, config)
    except KeyboardInterrupt as error:
        run = error.run if isinstance(error, Interrupted) else None
        if not speaks:
            return 0  # Lightning would kill the first process, which is still saving.
        if run is None or run.status == "interrupted":
            return stopped(command, folder, run and len(run.steps))
    except InputError:
        remove_unused(made)
        raise
    if not speaks:
        return 0

    from sgdstudy.cli.terminal import print_summary

    print_summary(run)
    return stopped(command, folder, len(run.steps)) if run.status == "interrupted" else 0


def stopped(command: Command, folder: Path, step: int | None) -> int:
    where = f" at step {step:,}" if step else ""
    print(f"Stopped{where}. To resume:\n{command.resuming('hydra.run.dir', folder)}", file=sys.stderr)
    return stop.status if stop.signal else 1


def dispatch(arguments: list[str]) -> int:
    command = Command(arguments)
    args = command.args
    if args.help:
        command.show_help()
        return 0
    if args.cfg or args.info or args.hydra_help or args.shell_completion:
        if args.cfg:
            command.compose(command.overrides)
        GlobalHydra.instance().clear()
        hydra.main(CONFIGS, "train", version_base="1.3")(lambda config: None)()
        return 0
    # cluster=NAME is a sweep with or without -m, so that a login node never does the work by mistake.
    if args.multirun or any(text.startswith(("cluster=", "hydra.mode=MULTI")) for text in command.overrides):
        return run_sweep(command)
    config = command.compose(command.overrides)
    return run_sweep(command) if config.hydra.mode == RunMode.MULTIRUN else run_alone(command, config)


def main() -> None:
    write_utf8()
    try:
        with stop.listening():
            sys.exit(dispatch(sys.argv[1:]))
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(stop.status)
    finally:
        GlobalHydra.instance().clear()
