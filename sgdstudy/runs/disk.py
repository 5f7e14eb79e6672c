"""Write files whole or not at all, one process at a time, so a kill or a full disk loses nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from sgdstudy.errors import InputError

LOCK, DRAFT = ".lock", ".sgdstudy-draft-"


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
    drafts = [path.with_name(f"{DRAFT}{os.getpid()}-{i}") for i, (path, _) in enumerate(contents)]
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
    replace_in_order([(path, as_json(content))])


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the only process that writes `folder`. The system frees the lock if this one is killed."""
    lock = FileLock(folder / LOCK, timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"Another process is writing {folder}. Wait for it to end, or choose another folder.") from None
    try:
        for leftover in folder.glob(f"{DRAFT}*"):
            leftover.unlink()
        yield
    finally:
        lock.release()
