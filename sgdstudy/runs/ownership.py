"""What a folder holds, and so whether a command may write there. A record of ours is known by its content."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from sgdstudy.errors import InputError
from sgdstudy.runs.disk import LOCK
from sgdstudy.runs.folder import CHECKPOINT, SUMMARY, TABLES, TENSORBOARD, read_table
from sgdstudy.runs.journal import JOURNAL, settings_in
from sgdstudy.runs.views import DIGESTS, FIGURES, REPORT, digests, is_untouched, matching

RUN, SWEEP, EXPERIMENTS, SEARCH = "a single run", "a sweep", "experiments", "a search"
MANIFEST, RUNS_TABLE, ERROR, RESULTS, TUNING = "sweep.json", "runs.csv", "error.txt", "results.json", "tune.json"

MARKS = {SUMMARY: RUN, MANIFEST: SWEEP, RESULTS: EXPERIMENTS, TUNING: SEARCH}
KEYS = {
    SUMMARY: {"format_version", "config", "versions"},
    MANIFEST: {"format_version", "command", "runs"},
    TUNING: {"format_version", "best", "trials"},
}
RECORDS = {
    RUN: (SUMMARY, *TABLES, CHECKPOINT, JOURNAL),
    SWEEP: (MANIFEST,),
    EXPERIMENTS: (RESULTS,),
    SEARCH: (TUNING, JOURNAL),
}


def is_ours(folder: Path, name: str) -> bool:
    """Of one of the RECORDS."""
    try:
        if name == JOURNAL:
            return settings_in(folder) is not None
        if name == CHECKPOINT:  # A run with rows reads its checkpoint first, and refuses any other file.
            return is_ours(folder, SUMMARY) and has_rows(folder)
        if name in TABLES:  # A run writes empty tables just before its first summary.
            return is_ours(folder, SUMMARY) or read_table(folder, Path(name).stem, ["step", "batch_loss"]).empty
        content = json.loads((folder / name).read_bytes())
        if name == RESULTS:
            return bool(content) and all({"verdict", "checks"} <= each.keys() for each in content.values())
        return KEYS[name] <= content.keys()
    except (OSError, ValueError, AttributeError):
        return False


def has_rows(folder: Path) -> bool:
    """Whether there is a result to lose."""
    return (folder / TABLES[0]).exists() and not read_table(folder, "steps", ["step"]).empty


def in_the_way(path: Path, why: str) -> InputError:
    return InputError(f"{path} is in the way: {why}. Nothing was changed. Move it, or choose another folder.")


def require_free(folder: Path, kind: str, views: Iterable[str] = ()) -> None:
    """Refuse, before anything is touched, a folder where `kind` would do harm.

    `views` are the patterns of those that it writes. Their names may be taken only beside a result of ours.
    """
    marks = [name for name in MARKS if is_ours(folder, name)]
    if other := next((name for name in marks if MARKS[name] != kind), None):
        raise InputError(f"{folder} holds {MARKS[other]} ({other}), so it cannot hold {kind}. Choose another folder.")
    taken = [name for name in RECORDS[kind] if os.path.lexists(folder / name) and not is_ours(folder, name)]
    if not marks:
        taken += matching(folder, [*views, DIGESTS] if digests(folder) is None else views)
    if taken:
        raise in_the_way(folder / taken[0], f"it would be replaced, and is not part of {kind} that sgdstudy can read")
    for path in (folder / FIGURES, folder / TENSORBOARD):
        if os.path.lexists(path) and not path.is_dir():
            raise in_the_way(path, "a folder of that name is needed")
    if (folder / LOCK).exists() and (folder / LOCK).stat().st_size:  # Taking the lock could empty it.
        raise in_the_way(folder / LOCK, "sgdstudy did not write it")


def remove_unused(folder: Path) -> None:
    """Take back what a refused command began. A result stays, and so does any file that is not ours."""
    if has_rows(folder) or (folder / TUNING).exists() or (folder / JOURNAL).exists():
        return
    known = digests(folder)
    written = [name for name in (ERROR, RUNS_TABLE, REPORT) if is_untouched(folder, name)]
    written += [name for name in (*TABLES, SUMMARY, MANIFEST) if is_ours(folder, name)]
    for name in [*written, *([] if known is None else [DIGESTS]), LOCK]:
        (folder / name).unlink(missing_ok=True)
