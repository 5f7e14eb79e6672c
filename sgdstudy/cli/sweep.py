"""Run a sweep to its end, whatever becomes of its runs, and write its table and report."""

import glob
import shlex
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig

from sgdstudy.cli.launch import Command, make_folder, path_override, program, remove_unused, select, write_utf8
from sgdstudy.cli.launch_job import train_job
from sgdstudy.cli.launchers import STOPPED, Died, Launcher, choose_launcher
from sgdstudy.cli.sweep_grid import Grid, make_grid
from sgdstudy.errors import InputError
from sgdstudy.signals import stop
from sgdstudy.verdicts import tally

if TYPE_CHECKING:
    from sgdstudy.runs.run import Run


def line(name: str, width: int, outcome: "Run | str") -> str:
    """A run, or the message of its failure, in one line."""
    from sgdstudy.report import wording

    if isinstance(outcome, str):
        return f"{name:{width}}  crashed   {outcome}"
    if outcome.status != "finished":
        return f"{name:{width}}  {outcome.status} at step {len(outcome.steps) - 1:,}"
    gap = f"gap {wording.final_value(outcome, 'suboptimality') or 'not measured':22}"
    return f"{name:{width}}  finished  {gap}  {tally(outcome.info.claims)}".rstrip()


def record_failure(folder: Path, text: str) -> None:
    from sgdstudy.runs.ownership import ERROR
    from sgdstudy.runs.views import write_views

    with suppress(InputError):  # The disk may be full. The sweep still gets the message from the job.
        write_views(folder, {ERROR: text.strip() + "\n"})


def sweep_job(config: DictConfig, launcher: Launcher, prefix: list[str], names: list[str]) -> str | None:
    """Returns the run's error, because Hydra would end the sweep at the first exception."""
    hydra = HydraConfig.get()
    folder, show = Path(hydra.runtime.output_dir), partial(line, names[hydra.job.num], max(map(len, names)))
    try:
        try:
            with stop.interruptible():
                write_utf8()
                launcher.enter()
                run = train_job(config, prefix, alone=False)
        except KeyboardInterrupt:
            with suppress(OSError):
                folder.rmdir()
            launcher.leave()
            return STOPPED
    except Exception as error:
        from sgdstudy.runs.disk import Busy

        expected = isinstance(error, InputError)
        message = " ".join(f"{'' if expected else f'{type(error).__name__}: '}{error}".split())
        if not isinstance(error, Busy):
            record_failure(folder, f"{message}\n\n{'' if expected else traceback.format_exc()}")
        print(show(message), flush=True)
        return message
    print(show(run), flush=True)
    return None


def launch(command: Command, grid: Grid, launcher: Launcher) -> list[str | None]:
    config, context = grid.config, command.context(grid.config)
    job = partial(sweep_job, launcher=launcher, prefix=command.prefix(), names=list(grid.choices))
    context.callbacks.on_multirun_start(config=config, config_name=command.config_name)
    sender = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=job, config=config)
    stop.check()
    errors = launcher.launch(sender, grid.jobs)
    context.callbacks.on_multirun_end(config=config, config_name=command.config_name)
    return errors


def summarise(folder: Path, errors: dict[str, str | None], launcher: Launcher) -> bool:
    """Write the table and the report, and return whether every run of this command has its result."""
    from sgdstudy.cli.report import write_report
    from sgdstudy.cli.terminal import print_links
    from sgdstudy.metrics import FINALS
    from sgdstudy.report.pooling import pools
    from sgdstudy.report.sweep_page import by_rank, sweep_lead
    from sgdstudy.runs.sweep import load_sweep

    for name, error in errors.items():
        if isinstance(error, Died):
            record_failure(folder / name, error)
    sweep, width = load_sweep(folder), max(map(len, errors))
    failures = sweep.failures | {name: error for name, error in errors.items() if error}
    failed = [name for name in errors if name in failures]
    ended = [
        name
        for name, error in errors.items()
        if error is None and name in sweep.runs and sweep.runs[name].status != "interrupted"
    ]
    for name in errors if not launcher.shares_terminal else ():
        if name in failures or name in ended:
            print(line(name, width, failures.get(name) or sweep.runs[name].only(*FINALS)))
    write_report(sweep)
    lead = sweep_lead(sweep, by_rank(pools(sweep)))
    print(f"\n{lead.verdict}. {lead.sentence}")
    print_links(folder, folder)
    if failed:
        print(f"\n{len(failed)} of {len(errors)} runs crashed: {' '.join(failed)}", file=sys.stderr)
    return len(ended) == len(errors)


def require_room(folder: Path, names: list[str], reports: bool) -> None:
    """Check the sweep's folder and every run's, before the first run starts."""
    from sgdstudy.report.pages import RUN_VIEWS
    from sgdstudy.report.sweep_page import SWEEP_VIEWS
    from sgdstudy.runs.ownership import ERROR, RUN, SWEEP, require_free

    require_free(folder, SWEEP, [*SWEEP_VIEWS, *(f"{glob.escape(name)}/{ERROR}" for name in names)])
    for name in names:
        require_free(folder / name, RUN, RUN_VIEWS if reports else ())


def run_sweep(command: Command) -> int:
    grid = make_grid(command)
    config, names = grid.config, list(grid.choices)
    # The jobs compose their own configs from these overrides, and must find the same folder.
    folder = Path(str(select(config, "hydra.sweep.dir")))
    config.hydra.sweep.dir, config.hydra.mode = str(folder), RunMode.MULTIRUN
    config.hydra.overrides.hydra += [path_override("hydra.sweep.dir", folder), "hydra.mode=MULTIRUN"]
    launcher = choose_launcher(config, len(names))

    from sgdstudy.runs.disk import claim
    from sgdstudy.runs.ownership import ERROR
    from sgdstudy.runs.sweep import announce
    from sgdstudy.runs.views import write_views

    if folder.exists():
        require_room(folder, names, reports=select(config, "report") is True)
    made = make_folder(folder)
    resume = command.resuming("hydra.sweep.dir", folder)
    try:
        with claim(folder):
            announce(folder, grid.choices, shlex.join([*program(), *command.arguments]))
            for name in names:
                write_views(folder / name, {}, stale=[ERROR])
            print(f"{len(names)} run{'s' * (len(names) > 1)} in {folder}", flush=True)
            errors = dict(zip(names, launch(command, grid, launcher), strict=True))
            with stop.interruptible():
                if summarise(folder, errors, launcher):
                    return 0
    except KeyboardInterrupt:
        print(f"Stopped. To resume:\n{resume}", file=sys.stderr)
        return stop.status
    except InputError:
        remove_unused(made)
        raise
    print(f"To run what is missing:\n{resume}", file=sys.stderr)
    return 1
