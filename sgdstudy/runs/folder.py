"""A run's tables, summary and checkpoint on the disk.

The tables always reach at least as far as the checkpoint, and a summary that says "finished" or
"diverged" always describes the tables beside it.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
from pyarrow import ArrowException

from sgdstudy.errors import InputError
from sgdstudy.runs.disk import as_json, replace_in_order
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import FORMAT_VERSION, Summary

SUMMARY, CHECKPOINT, TENSORBOARD = "summary.json", "checkpoint.pt", "tensorboard"
TABLES = ("steps.parquet", "seeds.parquet")


def save(run: Run, folder: Path, checkpoint: dict[str, Any] | None = None) -> None:
    """Save a run that is marked as interrupted."""
    contents: list[tuple[Path, bytes | str]] = []
    if not run.steps.empty:  # The summary of a finished run must not stand beside longer tables.
        contents.append((folder / SUMMARY, as_json(run.summary)))
    for name, table in (("steps", run.steps), ("seeds", run.seeds)):
        content = table.to_parquet(index=False, use_dictionary=False, write_page_checksum=True)
        contents.append((folder / f"{name}.parquet", content))
    if run.steps.empty:
        contents.append((folder / SUMMARY, as_json(run.summary)))
    if checkpoint is not None:
        import torch  # Reading results does not wait for it.

        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, buffer)
        contents.append((folder / CHECKPOINT, buffer.getvalue()))
    replace_in_order(contents)


def read_summary(folder: Path) -> Summary:
    try:
        stored = json.loads((folder / SUMMARY).read_bytes())
        if (version := int(stored["format_version"])) <= FORMAT_VERSION:
            return Summary.from_json(stored)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} cannot be read ({error}). Give the folder of a run.") from error
    raise InputError(
        f"{folder} has format version {version}, and this sgdstudy reads up to {FORMAT_VERSION}. Upgrade it."
    )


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
        if not isinstance(checkpoint, dict) or not {"format_version", "step", "groups"} <= checkpoint.keys():
            raise ValueError("sgdstudy did not write it")
    except Exception as error:  # Damage can raise nearly anything from zipfile, zlib or pickle.
        raise InputError(
            f"{path} is damaged ({(str(error) or repr(error)).splitlines()[0]}). The tables beside it are "
            "untouched. Delete the checkpoint, or move it if it is your own, to run again from step 0."
        ) from error
    return checkpoint
