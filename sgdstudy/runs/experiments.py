"""The folder of a `reproduce.py` command."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from sgdstudy.errors import InputError
from sgdstudy.runs.ownership import RESULTS


@dataclass
class Experiments:
    """`results` is results.json, by experiment. `table` has a row for each check."""

    folder: Path
    results: dict[str, Any] = field(repr=False)
    table: pd.DataFrame = field(repr=False)

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False)


def load_experiments(folder: Path) -> Experiments:
    try:
        results = json.loads((folder / RESULTS).read_bytes())
        rows = [{"experiment": name, **check} for name, found in results.items() for check in found["checks"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / RESULTS} cannot be read ({error}). Restore it, or run the command again."
        ) from error
    return Experiments(folder, results, pd.DataFrame(rows))
