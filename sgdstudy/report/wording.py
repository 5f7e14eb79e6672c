"""A run in words, for the terminal and the report alike."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from sgdstudy.runs.run import MAX_POINTS, Run

Rows = list[tuple[str, str]]
FINALS = (
    "loss",
    "suboptimality",
    "grad_norm_sq",
    "distance_sq",
    "variance",
    "heldout_loss",
    "heldout_accuracy",
)
SYMBOLS = {"L": "L", "L_max": "L_max", "mu": "μ", "variance_at_optimum": "V(θ*)"}


def view_command(folder: str) -> str:
    """TensorBoard shows only 1,000 points of a series unless told otherwise."""
    return f"tensorboard --logdir {folder} --samples_per_plugin scalars={3 * MAX_POINTS}"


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
    config, last = run.config, len(run.steps) - 1
    ending = f"in {run.summary['timing']['seconds']:.1f} s" if run.status == "finished" else f"at step {max(last, 0):,}"
    size = f"{counted(config['seeds'], 'seed')} × {counted(config['steps'], 'step')}"
    return f"{config['problem']['name']} on {data_name(config['data'])}, {size}: {run.status} {ending}"


def setting(run: Run) -> Rows:
    summary, config, constants = run.summary, run.config, run.constants
    known = [f"{symbol} = {constants[name]:.4g}" for name, symbol in SYMBOLS.items() if constants[name] is not None]
    if summary["problem"]["convex"]:
        known.append(f"F* = {constants['f_star']:.10g} ± {constants['f_star_error']:.0e}")
    else:
        known = [
            f"L ≈ {constants['L']:.3g} (estimate)",
            counted(summary["problem"]["parameters"], "parameter"),
        ]
    rows = f"batch {config['batch']}" + ("" if config["batch"] == "full" else f" ({config['sampling']})")
    notes = list(summary["notes"])
    if summary["tensorboard_every"] > 1:
        notes.append(f"Loggers get one step in {summary['tensorboard_every']:,}; steps.parquet has them all.")
    return [
        (
            "Data",
            " ".join([f"n = {summary['data']['n']:,}, d = {summary['data']['d']:,}.", *summary["data"]["notes"]]),
        ),
        ("Constants", ", ".join(known)),
        ("Step size", summary["formula"]),
        (
            "Method",
            f"{config['optimizer']['name']}, {rows}, l2 = {config['problem']['l2']:g}, on {summary['device']}",
        ),
        *(("Note", note) for note in notes),
    ]


def results(run: Run) -> Rows:
    """The final values, each ± its standard error over the seeds, and a count of the verdicts."""
    rows = []
    for name in FINALS if run.status != "diverged" else ():
        value, error = run.final(name)
        if not math.isnan(value):
            rows.append((name, with_error(value, error)))
    claims = run.summary["claims"]
    counts = Counter(claim["verdict"] for claim in claims)
    if claims:
        tally = ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in sorted(counts.items()))
        violated = ", ".join(claim["id"] for claim in claims if claim["verdict"] == "violated")
        rows.append(("Theory", tally + (f": {violated}" if violated else "")))
    return rows


def facts(run: Run) -> Rows:
    titles = {"phase": "Ended", "safe_step": "Safe step", "noise_scale": "Noise scale"}
    found = run.summary.get("facts", {})
    return [(title, found[name]["text"]) for name, title in titles.items() if name in found]
