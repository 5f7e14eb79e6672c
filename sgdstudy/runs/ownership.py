"""Which files in a folder are ours to replace. No other file is ever changed or deleted.

A run's record is known by its content. Each view of it, such as a report, gets a receipt when it is
written: an empty file named after its digest. A view that someone has edited therefore counts as theirs.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sgdstudy.errors import InputError
from sgdstudy.runs.disk import LOCK, replace_in_order, writing
from sgdstudy.runs.folder import CHECKPOINT, SUMMARY, TABLES, TENSORBOARD, read_table

RUN, SWEEP, EXPERIMENTS, SEARCH = "a single run", "a sweep", "experiments", "a search"
REPORT, FIGURES = "report.html", "figures"
MANIFEST, RUNS_TABLE, ERROR, RESULTS = "sweep.json", "runs.csv", "error.txt", "results.json"
TUNING, RECEIPTS = "tune.json", ".sgdstudy-receipts"

KEYS = {
    SUMMARY: {"format_version", "config", "versions"},
    MANIFEST: {"format_version", "command", "runs"},
    TUNING: {"format_version", "best", "trials"},
}
MARKS = {SUMMARY: RUN, MANIFEST: SWEEP, RUNS_TABLE: SWEEP, RESULTS: EXPERIMENTS, TUNING: SEARCH}
ALWAYS_WRITTEN = {
    RUN: (SUMMARY, *TABLES, CHECKPOINT),
    SWEEP: (MANIFEST, RUNS_TABLE, REPORT),
    EXPERIMENTS: (RESULTS, REPORT),
    SEARCH: (TUNING, REPORT),
}
# How to know a view in a folder that has no receipts, as those of version 0.1.0 have none.
SIGNATURES = {
    REPORT: b'<h2>Notation</h2>\n<p class="aside">Lines are means over seeds',
    RUNS_TABLE: "\ufeffrun,status".encode(),
    RESULTS: b'\n  "checks": [',
}


def receipt(folder: Path, name: str, content: bytes) -> Path:
    return folder / RECEIPTS / hashlib.sha256(name.encode() + content).hexdigest()[:32]


def has_signature(folder: Path, name: str, content: bytes) -> bool:
    if name == ERROR:
        return is_ours(folder.parent, MANIFEST) and not (folder.parent / RECEIPTS).exists()
    if name in SIGNATURES:
        return SIGNATURES[name] in content
    return is_ours(folder, REPORT) and f'="{name}"'.encode() in (folder / REPORT).read_bytes()


def is_ours(folder: Path, name: str) -> bool:
    try:
        if name == CHECKPOINT:  # A run with rows reads its checkpoint first, and refuses any other file.
            return is_ours(folder, SUMMARY) and has_rows(folder)
        if name in TABLES:  # A run writes empty tables just before its first summary.
            return is_ours(folder, SUMMARY) or read_table(folder, Path(name).stem, ["step", "batch_loss"]).empty
        content = (folder / name).read_bytes()
        if name in KEYS:
            return KEYS[name] <= json.loads(content).keys()
        if (folder / RECEIPTS).exists():
            return receipt(folder, name, content).exists()
        return has_signature(folder, name, content)
    except (OSError, ValueError, AttributeError):
        return False


def has_rows(folder: Path) -> bool:
    """Whether there is a result to lose."""
    return (folder / TABLES[0]).exists() and not read_table(folder, "steps", ["step"]).empty


def in_the_way(path: Path, why: str) -> InputError:
    return InputError(f"{path} is in the way: {why}. Nothing was changed. Move it, or choose another folder.")


def require_ours(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name) and not is_ours(folder, name):
            raise in_the_way(folder / name, "sgdstudy did not write it, or it has been changed since")


def require_free(folder: Path, kind: str, views: Iterable[str] = ()) -> None:
    """Refuse, before anything is touched, a folder where `kind` and its `views` (patterns) would do harm."""
    marks = [name for name in MARKS if is_ours(folder, name)]
    if other := next((name for name in marks if MARKS[name] != kind), None):
        raise InputError(f"{folder} holds {MARKS[other]} ({other}), so it cannot hold {kind}. Choose another folder.")
    viewed = [path.relative_to(folder).as_posix() for pattern in views for path in sorted(folder.glob(pattern))]
    present = [name for name in (*ALWAYS_WRITTEN[kind], *viewed) if os.path.lexists(folder / name)]
    for name in () if marks else present:
        if not (name in TABLES and is_ours(folder, name)):
            raise in_the_way(folder / name, f"it would be replaced, and is not part of {kind} that sgdstudy can read")
    require_ours(folder, present)
    for path in (folder / FIGURES, folder / TENSORBOARD):
        if os.path.lexists(path) and not path.is_dir():
            raise in_the_way(path, "a folder of that name is needed")
    if (folder / LOCK).exists() and (folder / LOCK).stat().st_size:  # Taking the lock could empty it.
        raise in_the_way(folder / LOCK, "sgdstudy did not write it")


def our_views(folder: Path) -> list[str]:
    figures = [path.relative_to(folder).as_posix() for path in folder.glob(f"{FIGURES}/*.pdf")]
    return [name for name in (*SIGNATURES, ERROR, *figures) if is_ours(folder, name)]


def write_views(folder: Path, views: Mapping[str, bytes | str]) -> None:
    """Write all of the files or none. The new receipts come first, so a kill leaves every file with one."""
    require_ours(folder, views)
    contents = {name: view.encode() if isinstance(view, str) else view for name, view in views.items()}
    for error in folder.glob(f"*/{ERROR}"):  # Receipts here would end these files' signature.
        if has_signature(error.parent, ERROR, b""):
            write_views(error.parent, {})
    with writing(folder):
        before = {name: receipt(folder, name, (folder / name).read_bytes()) for name in our_views(folder)}
        after = before | {name: receipt(folder, name, content) for name, content in contents.items()}
        for parent in {folder / RECEIPTS, *((folder / name).parent for name in contents)}:
            parent.mkdir(parents=True, exist_ok=True)
        for path in {*before.values(), *after.values()}:
            path.touch()
        replace_in_order([(folder / name, content) for name, content in contents.items()])
        for path in set(before.values()) - set(after.values()):
            path.unlink(missing_ok=True)


def remove_unused(folder: Path) -> None:
    """Take back what a refused command began. A result stays, and so does any file that is not ours."""
    if has_rows(folder) or (folder / TUNING).exists():
        return
    for name in [*our_views(folder), *(name for name in (*TABLES, SUMMARY, MANIFEST) if is_ours(folder, name))]:
        (folder / name).unlink()
    for path in (*folder.glob(f"{RECEIPTS}/*"), folder / LOCK):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / RECEIPTS).rmdir()
