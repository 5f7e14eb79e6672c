"""A run's files. Each is replaced whole or not at all, so a kill or a full disk loses nothing.

The tables always reach at least as far as the checkpoint, and a summary that says "finished" or
"diverged" always describes the tables beside it.
"""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from pyarrow import ArrowException

from sgdstudy.errors import InputError
from sgdstudy.runs.run import FORMAT_VERSION, Run

SUMMARY, CHECKPOINT, TENSORBOARD = "summary.json", "checkpoint.pt", "tensorboard"


class Busy(InputError):
    """Another process holds the folder, so nothing in it may be touched."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Earlier results are whole. Free some space "
            "or choose a folder that you can write to, and run the command again."
        ) from error


def replace_in_order(contents: list[tuple[Path, bytes | str]]) -> None:
    """Every file is on the disk before the first takes its place, so a full disk changes none of them."""
    drafts = [path.with_name(f".{path.name}.{os.getpid()}.{i}.part") for i, (path, _) in enumerate(contents)]
    try:
        for draft, (path, content) in zip(drafts, contents, strict=True):
            with writing(path), open(draft, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for draft, (path, _) in zip(drafts, contents, strict=True):
            with writing(path):
                draft.replace(path)
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    replace_in_order([(path, content)])


def plain(value: Any) -> Any:
    """`value` in JSON's own types, with null for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def as_json(content: Any) -> str:
    return json.dumps(plain(content), indent=1, ensure_ascii=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, as_json(content))


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the only process that writes `folder`. The system frees the lock if this one is killed."""
    lock = FileLock(folder / ".lock", timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"Another process is writing {folder}. Wait for it to end, or choose another folder.") from None
    try:
        for leftover in folder.glob(".*.part"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def save(run: Run, folder: Path, checkpoint: dict[str, Any] | None = None) -> None:
    contents: list[tuple[Path, bytes | str]] = []
    if run.steps.empty:  # A fresh start, which an older checkpoint must not outlive.
        with writing(folder):
            (folder / CHECKPOINT).unlink(missing_ok=True)
    elif (folder / SUMMARY).exists():
        contents.append((folder / SUMMARY, as_json(run.summary | {"status": "interrupted"})))
    for name, table in (("steps", run.steps), ("seeds", run.seeds)):
        content = table.to_parquet(index=False, use_dictionary=False, write_page_checksum=True)
        contents.append((folder / f"{name}.parquet", content))
    contents.append((folder / SUMMARY, as_json(run.summary)))
    if checkpoint is not None:
        import torch  # Reading results does not wait for it.

        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, buffer)
        contents.append((folder / CHECKPOINT, buffer.getvalue()))
    replace_in_order(contents)


def has_rows(folder: Path) -> bool:
    """Whether there is a result to lose. A run writes empty tables when it starts."""
    return (folder / "steps.parquet").exists() and not read_table(folder, "steps", ["step"]).empty


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        version = int(summary["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} cannot be read ({error}). Give the folder of a run.") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this sgdstudy reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return summary


def read_table(folder: Path, name: str, columns: list[str] | None = None) -> pd.DataFrame:
    path = folder / f"{name}.parquet"
    try:
        with open(path, "rb") as file, pq.ParquetFile(file, page_checksum_verification=True) as table:
            return table.read(columns, use_threads=False).to_pandas(use_threads=False)
    except (OSError, ValueError, ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it, or run again in a new folder.") from error


def load_run(folder: Path) -> Run:
    summary = read_summary(folder)
    return Run(read_table(folder, "steps"), read_table(folder, "seeds"), summary, folder)


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    import torch

    path = folder / CHECKPOINT
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums.
                raise ValueError("a checksum is wrong")
        checkpoint = torch.load(path, weights_only=True)
        if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
            raise ValueError("sgdstudy did not write it")
    except Exception as error:  # Damage can raise nearly anything from zipfile, zlib or pickle.
        raise InputError(
            f"{path} is damaged ({(str(error) or repr(error)).splitlines()[0]}). The tables beside it are "
            "untouched. Delete the checkpoint to run again from step 0, or choose another folder."
        ) from error
    return checkpoint
