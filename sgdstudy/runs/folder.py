"""A run's files. Each is replaced whole or not at all, so a kill or a full disk loses nothing.

The tables are written before the checkpoint, so they always reach at least as far as it does.
"""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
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


def write_atomically(path: Path, content: bytes | str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    with writing(path):
        try:
            with open(draft, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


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


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(plain(content), indent=1, ensure_ascii=False) + "\n")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the only process that writes `folder`. The system frees the lock if this one is killed."""
    lock = FileLock(folder / ".lock", timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is writing {folder}. Wait for it to end, or choose another folder."
            ) from None
    try:
        for leftover in folder.glob(".*.part"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def save(run: Run, folder: Path, checkpoint: dict[str, Any] | None = None) -> None:
    for name, table in (("steps", run.steps), ("seeds", run.seeds)):
        content = table.to_parquet(index=False, use_dictionary=False, write_page_checksum=True)
        write_atomically(folder / f"{name}.parquet", content)
    if checkpoint is not None:
        import torch  # Reading results does not wait for it.

        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, buffer)
        write_atomically(folder / CHECKPOINT, buffer.getvalue())
    write_json(folder / SUMMARY, run.summary)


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
        raise InputError(
            f"{path} cannot be read ({error}). Restore it, or run again in a new folder."
        ) from error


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
    except (OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} is damaged ({str(error).splitlines()[0]}). The tables beside it are untouched. "
            "Delete the checkpoint to run again from step 0, or choose another folder."
        ) from error
    return checkpoint
