"""A run's settings and results in words, for the terminal and the report alike."""

import math
from pathlib import Path
from typing import Any

from sgdstudy.metrics import FINALS, METRICS, MOST_POINTS
from sgdstudy.report.numbers import counted, in_one_style, number, percent, with_error
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import OWN_LOOP

Rows = list[tuple[str, str]]
SYMBOLS = {"L": "L", "L_max": "L_max", "mu": "μ", "variance_at_optimum": "V(θ*)"}
SAMPLING = {"iid": "drawn with replacement", "distinct": "with no repeats in a batch", "shuffle": "shuffled"}


def view_command(folder: str) -> str:
    """TensorBoard shows only 1,000 points of a series unless told otherwise."""
    return f"tensorboard --logdir {folder} --samples_per_plugin scalars={3 * MOST_POINTS}"


def data_name(source: dict[str, Any]) -> str:
    return Path(source["path"]).name if source.get("path") else source["name"]


def headline(run: Run) -> str:
    config, last = run.info.config, len(run.steps) - 1
    if config.loop == OWN_LOOP and run.status == "diverged":  # A user's loop runs on regardless.
        last = run.first_lost_step or last
    ending = f"in {run.info.seconds:.1f} s" if run.status == "finished" else f"at step {max(last, 0):,}"
    size = f"{counted(config.seeds, 'seed')} × {counted(config.steps, 'step')}"
    method = f"{config.rule} at batch {config.batch}"
    if config.loop != OWN_LOOP:
        method += f", {config.schedule['name']} steps from {number(config.schedule['lr'])}"
    elif (lr := run.steps["lr"]).notna().any():
        method += f", {'step size' if lr.nunique() == 1 else 'peak step size'} {number(lr.max())}"
    return f"{config.problem['name']} on {data_name(config.data)}, {method}, {size}: {run.status} {ending}"


def setting(run: Run) -> Rows:
    info, config, constants = run.info, run.info.config, run.info.constants
    if info.problem.convex:
        values = {symbol: getattr(constants, name) for name, symbol in SYMBOLS.items()}
        known = [f"{symbol} = {number(value, 4)}" for symbol, value in values.items() if value is not None]
        error = "" if constants.f_star_error is None else f" (to within {number(constants.f_star_error, 1)})"
        known.append(f"F* = {number(constants.f_star, 10)}{error}")
    else:
        L = number(max([constants.L, *info.curvature.values()]))
        known = [
            f"L ≈ {L}, the largest curvature found, which the bounds use",
            counted(info.problem.parameters, "parameter"),
        ]
    batch = "the full batch" if config.batch == "full" else f"batch {config.batch} {SAMPLING[config.sampling]}"
    searched = f", the best of {len(info.search)} tried on other seeds" if info.search else ""
    notes = [note for note in info.notes if not note.startswith("L is an estimate")]
    if info.tensorboard_every > 1:
        notes.append(f"Loggers get one step in {info.tensorboard_every:,}; steps.parquet has them all.")
    return [
        ("Data", " ".join([f"{counted(info.data.n, 'row')} × {counted(info.data.d, 'feature')}.", *info.data.notes])),
        ("Constants", "; ".join(known)),
        ("Step size", in_one_style(info.formula) + searched),
        ("Method", f"{config.rule}, {batch}, l2 = {number(config.l2, 6)}, on {info.device}"),
        *(("Note", note) for note in notes),
    ]


def final_value(run: Run, name: str) -> str:
    """± its standard error over the seeds."""
    value, error = run.final(name)
    return percent(value, error) if name.endswith("accuracy") else with_error(value, error)


def results(run: Run) -> Rows:
    known = [name for name in FINALS if run.status != "diverged" and not math.isnan(run.final(name)[0])]
    return [(METRICS[name].title, final_value(run, name)) for name in known]


def facts(run: Run) -> Rows:
    titles = {"safe_step": "Safe step", "noise_scale": "Noise scale"}
    return [
        (title, in_one_style(run.info.facts[name].text)) for name, title in titles.items() if name in run.info.facts
    ]
