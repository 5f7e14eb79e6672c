"""A run in words, for the terminal and the report alike."""

import math
from pathlib import Path
from typing import Any

from sgdstudy.metrics import FINALS, MOST_POINTS
from sgdstudy.runs.run import Run
from sgdstudy.verdicts import VIOLATED, tally

Rows = list[tuple[str, str]]
SYMBOLS = {"L": "L", "L_max": "L_max", "mu": "μ", "variance_at_optimum": "V(θ*)"}


def view_command(folder: str) -> str:
    """TensorBoard shows only 1,000 points of a series unless told otherwise."""
    return f"tensorboard --logdir {folder} --samples_per_plugin scalars={3 * MOST_POINTS}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_error(value: float, error: float) -> str:
    """A value to the precision of its standard error."""
    if not math.isfinite(value):
        return ""
    if not error > 1e-12 * abs(value) or not value:
        return f"{value:.6g}"
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    return f"{value:.{max(digits, 2)}g} ± {error:.2g}"


def data_name(source: dict[str, Any]) -> str:
    return Path(source["path"]).name if source.get("path") else source["name"]


def headline(run: Run) -> str:
    config, last = run.info.config, len(run.steps) - 1
    ending = f"in {run.info.seconds:.1f} s" if run.status == "finished" else f"at step {max(last, 0):,}"
    size = f"{counted(config.seeds, 'seed')} × {counted(config.steps, 'step')}"
    return f"{config.problem['name']} on {data_name(config.data)}, {size}: {run.status} {ending}"


def setting(run: Run) -> Rows:
    info, config, constants = run.info, run.info.config, run.info.constants
    if info.problem.convex:
        values = {symbol: getattr(constants, name) for name, symbol in SYMBOLS.items()}
        known = [f"{symbol} = {value:.4g}" for symbol, value in values.items() if value is not None]
        error = "" if constants.f_star_error is None else f" ± {constants.f_star_error:.0e}"
        known.append(f"F* = {constants.f_star:.10g}{error}")
    else:
        L = max([constants.L, *info.curvature.values()])
        known = [f"L ≈ {L:.3g} (estimate)", counted(info.problem.parameters, "parameter")]
    batch = f"batch {config.batch}" + ("" if config.batch == "full" else f" ({config.sampling})")
    notes = list(info.notes)
    if info.tensorboard_every > 1:
        notes.append(f"Loggers get one step in {info.tensorboard_every:,}; steps.parquet has them all.")
    return [
        ("Data", " ".join([f"n = {info.data.n:,}, d = {info.data.d:,}.", *info.data.notes])),
        ("Constants", ", ".join(known)),
        ("Step size", info.formula),
        ("Method", f"{config.rule}, {batch}, l2 = {config.l2:g}, on {info.device}"),
        *(("Note", note) for note in notes),
    ]


def results(run: Run) -> Rows:
    """The final values, each ± its standard error over the seeds, and a count of the verdicts."""
    finals = {name: run.final(name) for name in FINALS if run.status != "diverged"}
    rows = [(name, with_error(value, error)) for name, (value, error) in finals.items() if not math.isnan(value)]
    if run.info.prediction and run.status == "finished":
        gap = run.steps["expected_suboptimality"].iat[-1]
        shown = f"{gap:.4g}" if gap > run.smallest_gap else "within rounding of 0"
        rows += [] if math.isnan(gap) else [("Predicted", f"suboptimality {shown} ({run.info.prediction})")]
    if counts := tally(run.info.claims):
        violated = ", ".join(claim.id for claim in run.info.claims if claim.verdict == VIOLATED)
        rows.append(("Theory", counts + (f": {violated}" if violated else "")))
    return rows


def facts(run: Run) -> Rows:
    titles = {"phase": "Ended", "safe_step": "Safe step", "noise_scale": "Noise scale"}
    return [(title, run.info.facts[name].text) for name, title in titles.items() if name in run.info.facts]
