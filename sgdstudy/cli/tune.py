"""`sgdstudy-tune`: search for the best schedule, step and batch, and print the command that uses them."""

import shlex
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgdstudy.cli.launch import Command, key_of, make_folder, program, remove_unused, run_command, select
from sgdstudy.errors import InputError
from sgdstudy.signals import stop

if TYPE_CHECKING:
    from sgdstudy.training.study import Study

GOALS = ("steps", "samples", "epochs", "target")
PASSED_ON = ("rank_by", "sampling", "seeds", "seed", "device", "dtype")
REFUSED = {
    "schedule.lr": "The search chooses the step.",
    "cluster": "A search runs in this process, on every core or on one GPU.",
    "loop": "A search runs many seeds in blocks.",
    "trainer": "A search has no Trainer.",
}


def candidates(command: Command, key: str) -> list[str]:
    """The values of `key=a,b`, as typed."""
    given = [each for each in command.parse(command.overrides) if each.key_or_group == key][-1:]
    if given and given[0].is_sweep_override():
        return list(given[0].sweep_string_iterator())
    return [each.get_value_element_as_str() for each in given]


def schedule_keys(command: Command, names: Iterable[str]) -> dict[str, set[str]]:
    return {name: {f"schedule.{key}" for key in command.compose([f"schedule={name}"]).schedule} for name in names}


def suited(overrides: list[str], name: str, keys: dict[str, set[str]]) -> list[str]:
    """For the schedule `name`: without the keys that only the other schedules have."""
    foreign = set.union(*keys.values()) - keys[name]
    return [text for text in overrides if key_of(text) not in foreign]


def as_typed(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple) else str(value)


def train_command(command: Command, names: dict[type, str], keys: dict[str, set[str]], study: "Study") -> str:
    """The user's own settings, and those that the search chose."""
    from sgdstudy.tuning.bench import options_of

    chosen, name = study.schedule, names.get(type(study.schedule), type(study.schedule).__name__.lower())
    own = {"schedule": name, "schedule.lr": chosen.lr}
    own |= {f"schedule.{key}": as_typed(value) for key, value in options_of(study).items()}
    own |= {"batch": study.batch_setting, "steps": study.steps}
    overrides = suited(command.overrides, name, keys) if name in keys else command.overrides
    kept = [
        text for text in overrides if key_of(text) not in (*GOALS, "rank_by", *own) and not text.startswith("hydra.")
    ]
    start, length = command.prefix(), len(program())
    start[length - 1] = "train".join(start[length - 1].rsplit("tune", 1))
    return shlex.join([*start, *kept, *(f"{key}={value}" for key, value in own.items())])


def dispatch(arguments: list[str]) -> int:
    command = Command(arguments, "tune")
    if command.args.help:
        command.show_help()
        return 0
    for text in command.overrides:
        if why := REFUSED.get(key_of(text)) or REFUSED.get(key_of(text).partition(".")[0]):
            raise InputError(f"{text} is not for this command. {why} Leave it out.")
    for each in command.parse(command.overrides):
        if each.is_sweep_override() and each.key_or_group not in ("schedule", "batch"):
            raise InputError(
                f"{each.input_line} gives several values, and only schedule and batch may. Search once for each."
            )
    shared = [text for text in command.overrides if key_of(text) not in ("schedule", "batch")]
    asked = schedule_keys(command, candidates(command, "schedule"))
    chosen = {name: command.compose([f"schedule={name}", *suited(shared, name, asked)]) for name in asked}
    config = next(iter(chosen.values())) if chosen else command.compose(shared)
    batches = [select(command.compose([f"batch={text}"]), "batch") for text in candidates(command, "batch")]

    from sgdstudy.cli.build import build_optimizer, build_problem, build_schedule
    from sgdstudy.cli.terminal import print_tuning
    from sgdstudy.training.study import as_schedule
    from sgdstudy.tuning.tune import tune

    settings: dict[str, Any] = {
        key: select(config, key) for key in ("problem", "data", "optimizer", *GOALS, *PASSED_ON)
    }
    schedules = {name: as_schedule(build_schedule(select(each, "schedule"))) for name, each in chosen.items()}
    names = {type(schedule): name for name, schedule in schedules.items()}
    problem, optimizer = build_problem(settings["problem"], settings["data"]), build_optimizer(settings["optimizer"])
    folder = Path(str(select(config, "hydra.run.dir")))
    made = make_folder(folder)
    typed = shlex.join([*program(), *(text for text in arguments if not text.startswith("hydra.run"))])
    try:
        with stop.listening(), stop.interruptible():
            found = tune(
                problem, schedule=list(schedules.values()), batch=batches, optimizer=optimizer, out=folder,
                progress=True, command=typed, train_command=partial(train_command, command, names, asked),
                **{key: settings[key] for key in (*GOALS, *PASSED_ON)},
            )  # fmt: skip
    except KeyboardInterrupt:
        remove_unused(made)
        print(f"Stopped. To resume:\n{command.resuming('hydra.run.dir', folder)}", file=sys.stderr)
        return stop.status
    except InputError:
        remove_unused(made)
        raise
    print_tuning(found)
    return 0


def main() -> None:
    run_command(dispatch)
