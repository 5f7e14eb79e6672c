"""What `tune` found, and its folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from sgdstudy.errors import InputError
from sgdstudy.runs.disk import write_json
from sgdstudy.runs.journal import require_same_search
from sgdstudy.runs.ownership import SEARCH, TUNING, require_free
from sgdstudy.runs.shown import Shown
from sgdstudy.runs.views import FIGURES, REPORT

VIEWS = (REPORT, f"{FIGURES}/gap_by_*.pdf", f"{FIGURES}/*_by_batch.pdf")


@dataclass
class Tuning(Shown):
    """`table` has a row for each trial. `summary` is tune.json, less those rows."""

    table: pd.DataFrame = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    folder: Path | None = None

    def save(self) -> None:
        assert self.folder is not None
        write_json(self.folder / TUNING, self.summary | {"trials": self.table.to_dict("records")})


def load_tuning(folder: Path) -> Tuning:
    try:
        stored = json.loads((folder / TUNING).read_bytes())
        return Tuning(pd.DataFrame(stored.pop("trials")), stored, folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / TUNING} cannot be read ({error}). Restore it, or search again.") from error


def require_room(folder: Path, config: dict[str, Any]) -> None:
    """A search may be repeated or resumed in its folder, but not replaced by another."""
    require_free(folder, SEARCH, VIEWS)
    if (folder / TUNING).exists():
        require_same_search(folder, load_tuning(folder).summary["config"], config)
