"""`sgdstudy-reproduce`: one experiment, or all of them, with verdicts."""

import copy
import inspect
import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgdstudy.cli import launch_errors as explain
from sgdstudy.cli.launch import Command, key_of, make_folder, run_command, select
from sgdstudy.errors import InputError

if TYPE_CHECKING:
    from sgdstudy.experiments.results import Result

ABOUT_THE_PROBLEM = re.compile(r"[+~]*(problem|data)\b")


def problem_configs(command: Command, defaults: Any, asked: list[str]) -> list[Any]:
    """The train config of each of an experiment's problems. `asked` holds the user's overrides, which win."""
    if defaults is None:
        return []
    if not isinstance(defaults, dict | list):
        raise InputError(f"experiment.problems={defaults!r} is not allowed. Give a list, as in [ridge,logistic].")
    defaults = defaults if isinstance(defaults, dict) else dict.fromkeys(defaults)
    chosen = [text.partition("=")[2] for text in asked if text.startswith("problem=")]
    names = chosen[-1:] or list(defaults) or (["ridge"] if asked else [])
    keys = {key_of(text) for text in asked}
    configs = []
    for name in names:
        own = defaults.get(name) or []
        if "data" in keys and any(text.startswith("data=") for text in own):  # Its keys go with its data.
            own = [text for text in own if not text.startswith("data")]
        own = [text for text in own if text.partition("=")[0] not in keys]
        configs.append(command.compose([f"problem={name}", *own, *asked]))
    return configs


def perform(config: Any, problems: list[Any], command: str) -> "Result":
    from sgdstudy.cli.build import build_problem, make, target
    from sgdstudy.experiments.lab import Lab, NotApplicable, Outcome
    from sgdstudy.experiments.results import Result
    from sgdstudy.report.layout import Finding
    from sgdstudy.report.wording import data_name

    started, node = time.perf_counter(), select(config, "experiment")
    node.pop("problems")
    lab = Lab({}, {key: select(config, key) for key in ("device", "seed")})
    for each in problems:
        source = select(each, "data")
        label = f"{each.hydra.runtime.choices.problem} on {data_name(source)}"
        lab.problems[label] = build_problem(select(each, "problem"), source)
    function = target("experiment", node)
    try:
        outcome = make("experiment", node, _partial_=True)(lab)
    except NotApplicable as reason:
        outcome = Outcome([Finding("problem", "not_applicable", str(reason))])
    summary, method = (inspect.getdoc(each) or "" for each in (inspect.getmodule(function), function))
    return Result(outcome, summary, method, command, time.perf_counter() - started)


def dispatch(arguments: list[str]) -> int:
    command = Command(arguments, "reproduce")
    asked = [text for text in command.overrides if ABOUT_THE_PROBLEM.match(text)]
    command.overrides = [text for text in command.overrides if text not in asked]
    if command.args.help:
        command.show_help()
        return 0
    if command.args.multirun:
        raise InputError("-m is for the train command. Leave out experiment= to run them all.")
    config = command.compose(command.overrides)
    chosen = config.hydra.runtime.choices.experiment
    shared = [text for text in command.overrides if not text.startswith(("experiment=", "hydra."))]
    jobs, trainer = {}, copy.copy(command)
    trainer.config_name = "train"
    for name in [chosen] if chosen else explain.options(command.loader, "experiment"):
        own = command.compose([f"experiment={name}", *shared])
        typed = shlex.join([*command.prefix(), f"experiment={name}", *asked, *shared])
        jobs[name] = own, problem_configs(trainer, select(own, "experiment.problems"), asked), typed

    from sgdstudy.cli.terminal import console, print_links, print_rows
    from sgdstudy.experiments.results import in_order, require_room, write_results
    from sgdstudy.runs.folder import TENSORBOARD

    folder = Path(str(select(config, "hydra.run.dir")))
    require_room(folder, list(jobs))
    made = make_folder(folder)
    results: dict[str, Result] = {}
    try:
        for name in in_order(jobs):
            with console.status(f"{name} ({len(results) + 1} of {len(jobs)})"):
                results[name] = result = perform(*jobs[name])
            console.print(f"{name}: {result.outcome.verdict.replace('_', ' ')} ({result.seconds:.0f} s)", style="bold")
            shown = [each for each in result.outcome.findings if chosen or each.verdict != "consistent"]
            print_rows([(f"  {each.verdict.replace('_', ' ')}", each.sentence) for each in shown])
    finally:  # What is done is kept, whatever stops the rest.
        if results:
            write_results(
                folder,
                results,
                shlex.join([*command.prefix(), *(a for a in arguments if not a.startswith("hydra."))]),
            )
            print_links(folder, folder / TENSORBOARD)
        else:
            for each in made:
                each.rmdir()
    return int(any(result.outcome.verdict == "violated" for result in results.values()))


def main() -> None:
    run_command(dispatch)
