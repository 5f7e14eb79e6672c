"""A sweep: a folder of runs, read at any time, finished or not.

`sweep.json` says what was asked for, and a run that crashed has an `error.txt`.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from sgdstudy.errors import InputError
from sgdstudy.metrics import FINALS, PER_SEED
from sgdstudy.runs import folder as files
from sgdstudy.runs.disk import write_json
from sgdstudy.runs.ownership import ERROR, MANIFEST
from sgdstudy.runs.run import Run
from sgdstudy.runs.shown import Shown
from sgdstudy.runs.summary import FORMAT_VERSION

# What a spreadsheet would take for a formula, a number or a date.
NOT_TEXT = re.compile(r"\s*[=+\-@]|[\t\r]|[\d.][\d\s.,:/eE%+-]*$")

Choices = dict[str, dict[str, str]]


class StoredRun(Run):
    """A run whose tables are read when first used, and then kept."""

    folder: Path

    def __init__(self, folder: Path) -> None:
        self.info, self.folder = files.read_summary(folder), folder

    @cached_property
    def steps(self) -> pd.DataFrame:  # type: ignore[override]
        return files.read_table(self.folder, "steps")

    @cached_property
    def seeds(self) -> pd.DataFrame:  # type: ignore[override]
        return files.read_table(self.folder, "seeds")

    def only(self, *metrics: str) -> Run:
        """A light copy with just `step`, `samples`, `replica`, these metrics and their errors."""
        per_seed = [name for name in metrics if name in PER_SEED]
        columns = ["step", "samples", *metrics, *(f"{name}_sem" for name in per_seed)]
        steps = files.read_table(self.folder, "steps", list(dict.fromkeys(columns)))
        seeds = files.read_table(self.folder, "seeds", ["step", "replica", *per_seed])
        return Run(steps, seeds, self.info, self.folder)


@dataclass
class Sweep(Shown):
    """Everything is keyed by the name of a run's folder, in the order of the command line."""

    folder: Path
    swept: list[str]
    command: str | None = None
    choices: Choices = field(default_factory=dict, repr=False)  # Each run's swept values, as typed.
    runs: dict[str, StoredRun] = field(default_factory=dict, repr=False)  # Each has at least one row.
    failures: dict[str, str] = field(default_factory=dict, repr=False)
    waiting: list[str] = field(default_factory=list, repr=False)  # Asked for, and with no rows yet.
    table: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)

    def add(self, name: str) -> dict[str, Any]:
        """File one folder under `runs`, `failures` or `waiting`, and return its row of the table."""
        folder, row = self.folder / name, {"run": name, "status": "waiting", **self.choices.get(name, {})}
        with suppress(OSError):  # The first paragraph is the message, and the rest a traceback.
            self.failures[name] = (folder / ERROR).read_text("utf-8", "replace").split("\n\n")[0].strip()
        try:
            run = StoredRun(folder) if (folder / files.SUMMARY).exists() else None
            # A finished run stays a result when a later command on its folder fails.
            if run and not (name in self.failures and run.status == "interrupted"):
                row |= run.info.config.flat() | outcome(run.only(*FINALS))
                row.pop("measure.steps", None)
                if "last_step" in row:
                    self.runs[name] = run
        except InputError as error:
            self.failures[name], row["status"] = str(error), "unreadable"
        if name in self.failures:
            row |= {"error": self.failures[name]} | ({"status": "crashed"} if row["status"] == "waiting" else {})
        elif name not in self.runs:
            self.waiting.append(name)
        return row

    def spreadsheet(self) -> str:
        """A leading apostrophe keeps text as text, and the byte-order mark says that it is UTF-8."""

        def cell(value: Any) -> Any:
            value = json.dumps(value) if isinstance(value, list) else value
            return f"'{value}" if isinstance(value, str) and NOT_TEXT.match(value) else value

        cells = self.table.astype(object).map(cell).rename(columns=cell)
        return "\ufeff" + cells.to_csv(index=False)


def outcome(run: Run) -> dict[str, Any]:
    """The status, the last values and the verdicts. A diverged run has no final values."""
    if run.steps.empty:
        return {}
    row = {"status": run.status, "last_step": len(run.steps) - 1, "seconds": run.info.seconds}
    for name in FINALS if run.status == "finished" else ():
        row[name], row[f"{name}_sem"] = run.final(name)
    return row | {f"verdict.{claim.id}": claim.verdict for claim in run.info.claims}


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (path := folder / MANIFEST).exists():
        return {"command": None, "runs": {}}
    try:
        manifest = json.loads(path.read_bytes())
        return {"command": manifest["command"], "runs": dict(manifest["runs"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Delete it: the runs do not need it.") from error


def announce(folder: Path, choices: Choices, command: str) -> None:
    """Record the runs that are about to start, after those of earlier commands on this folder."""
    runs = read_manifest(folder)["runs"] | choices
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "command": command, "runs": runs})


def differing(configs: list[dict[str, Any]]) -> list[str]:
    """For runs that no sweep made: the keys that differ, less those that follow from the others."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(str(config.get(key)) for key in keys if key != "seed") for config in configs})

    keys = [k for k in dict.fromkeys(k for c in configs for k in c) if len({str(c.get(k)) for c in configs}) > 1]
    own = [key for key in keys if "." not in key or key.split(".")[0] not in keys]
    chosen = [key for key in own if not key.startswith(("schedule.", "measure."))]
    for key in keys:
        if not key.startswith("measure.") and kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen or keys[:1]


def load_sweep(folder: Path) -> Sweep:
    manifest = read_manifest(folder)
    choices = manifest["runs"]
    found = sorted(path.parent.name for name in (files.SUMMARY, ERROR) for path in folder.glob(f"*/{name}"))
    if not choices and not found:
        raise InputError(f"{folder} holds no run. Give the folder of a run or of a sweep.")
    swept = list(dict.fromkeys(key for each in choices.values() for key in each))
    sweep = Sweep(folder, swept, manifest["command"], choices)
    rows = [sweep.add(name) for name in dict.fromkeys([*choices, *found])]
    if not choices:
        sweep.swept = differing([run.info.config.flat() for run in sweep.runs.values()])

    # Whole numbers stay whole beside an empty cell, and columns that no run has are left out.
    keys = dict.fromkeys(["run", "status", *sweep.swept, *(key for row in rows for key in row)])
    columns = {key: [row.get(key) for row in rows] for key in keys}
    whole = {key for key, values in columns.items() if {type(v) for v in values} == {int, type(None)}}
    table = pd.DataFrame({key: pd.Series(v, dtype="Int64" if key in whole else None) for key, v in columns.items()})
    sweep.table = table.dropna(axis="columns", how="all")
    return sweep
