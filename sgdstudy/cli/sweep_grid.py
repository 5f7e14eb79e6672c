"""The runs that a command asks for, each checked and named before any starts."""

import hashlib
import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from sgdstudy.cli.hydra_internals import BasicSweeper
from sgdstudy.cli.launch import Command, select
from sgdstudy.cli.launch_errors import groups, require_unsplit_path
from sgdstudy.errors import InputError

LONGEST_NAME = 120
MOST_RUNS = 10_000


@dataclass
class Grid:
    config: DictConfig  # The first run's, which stands for the sweep.
    jobs: list[list[str]]  # Each run's overrides.
    choices: dict[str, dict[str, str]]  # Each run's swept values, under its folder's name.


def run_name(choice: dict[str, str]) -> str:
    """`batch=8,schedule=sqrt`. A name that cannot spell its values exactly ends in a hash of them."""
    pairs = sorted(choice.items())
    exact = ",".join(f"{key}={value}" for key, value in pairs)
    tails = [(key, value.strip("'\"").rstrip("/").rpartition("/")[2][-40:]) for key, value in pairs]
    words = [[re.sub(r"[^\w.+-]+", "_", word).strip("_") for word in pair] for pair in tails]
    name = ",".join("=".join(pair) for pair in words).encode()[:LONGEST_NAME].decode(errors="ignore")
    if name == exact == exact.lower():  # Some file systems ignore case.
        return name or "run"
    return f"{name}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def require_few_runs(overrides: list[Override]) -> None:
    """Counts no further than the limit, since a range may be endless."""
    swept = [each for each in overrides if each.is_discrete_sweep()]
    counts = [len(list(islice(each.sweep_iterator(), MOST_RUNS + 1))) for each in swept]
    if math.prod(counts) > MOST_RUNS:
        size = f"over {MOST_RUNS:,}" if max(counts) > MOST_RUNS else f"{math.prod(counts):,}"
        raise InputError(
            f"The sweep over {', '.join(each.key_or_group for each in swept)} has {size} runs, and the limit is "
            f"{MOST_RUNS:,}. Give fewer values. For more replicas raise seeds=, which needs no more runs."
        )


def expand(command: Command, texts: list[str]) -> tuple[list[list[str]], list[dict[str, str]]]:
    """Each run's overrides, and its swept values under the keys that summary.json uses."""
    overrides = [override for override in command.parse(texts) if not override.is_hydra_override()]
    for override in overrides:
        require_unsplit_path(override)
    last = {override.get_key_element(): override for override in overrides}
    swept = {typed: each.key_or_group for typed, each in last.items() if each.is_sweep_override()}
    if fixed := [key for key in swept.values() if key.partition(".")[0] == "cluster"]:
        raise InputError(f"{fixed[0]} cannot be swept: all runs go to one launcher. Give it one value.")
    require_few_runs(list(last.values()))
    try:
        (jobs,) = BasicSweeper.split_arguments(overrides, None)
    except HydraException as error:
        raise InputError(f"{error}. List the values, as in batch=1,8 or seed='range(4)'.") from None
    if not jobs:
        raise InputError(f"The sweep over {', '.join(swept.values())} is empty. Give each key a value.")
    keys = {typed: re.sub(r"\.(_target_|name)$", "", key) for typed, key in swept.items()}
    pairs = [[text.split("=", 1) for text in job] for job in jobs]
    return jobs, [{keys[typed]: value for typed, value in job if typed in keys} for job in pairs]


def require_one_device(config: DictConfig) -> None:
    trainer = select(config, "trainer") or {}
    devices, strategy = trainer.get("devices", 1), trainer.get("strategy") or "auto"
    one = devices in (None, 1) or (isinstance(devices, list) and len(devices) == 1)
    if not one or trainer.get("num_nodes", 1) != 1 or re.search("ddp|fsdp|deepspeed", str(strategy), re.I):
        raise InputError(
            f"trainer.strategy={strategy} with trainer.devices={devices} is not possible in a sweep, where "
            "each run has one device. Use cluster=local to spread the runs over the GPUs, or run without -m."
        )


def make_grid(command: Command) -> Grid:
    own = [str(each.input_line) for each in command.parse(command.overrides) if each.is_hydra_override()]
    jobs, choices = expand(command, command.overrides)
    first = command.compose([*own, *jobs[0]])
    if not (sweeper := first.hydra.sweeper)._target_.endswith(".BasicSweeper"):
        raise InputError(f"hydra/sweeper={sweeper._target_} is not supported. List the values to sweep.")
    if sweeper.params:
        params = [f"{key}={values}" for key, values in sweeper.params.items()]
        jobs, choices = expand(command, [*params, *command.overrides])
        first = command.compose([*own, *jobs[0]])

    # Hydra hands its resolvers on to the jobs.
    defaults = [run_name(choice) for choice in choices]
    OmegaConf.register_new_resolver("run_name", lambda number: defaults[number], replace=True)
    OmegaConf.register_new_resolver("swept_keys", lambda: "-".join(choices[0]), replace=True)

    # Composing is slow. Runs that choose the same files and trainer pass or fail these checks together.
    own_names = "${run_name:${hydra.job.num}}" not in OmegaConf.to_yaml(first.hydra.sweep)
    telling = (*(f"{group}=" for group in groups(first)), "trainer.")

    def kind(job: list[str]) -> str:
        return str([text for text in job if own_names or text.lstrip("+").startswith(telling)])

    names, configs = [], {kind(jobs[0]): first}
    for number, job in enumerate(jobs):
        config = configs[kind(job)] = configs.get(kind(job)) or command.compose([*own, *job])
        require_one_device(config)
        config.hydra.job.num = config.hydra.job.id = number
        names.append(str(select(config, "hydra.sweep.subdir")))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} runs would share the folder {name}. Give each value once.")
    return Grid(first, jobs, dict(zip(names, choices, strict=True)))
