"""The trials that a search has made so far. A search is a function of their results, so it resumes by reading them."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.runs.disk import as_json, plain, replace_in_order, writing

JOURNAL = "trials.npy"
Arrays = dict[str, np.ndarray]  # Of one shape.


def encoded(*arrays: Any) -> bytes:
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, np.asarray(array), allow_pickle=False)
    return buffer.getvalue()


def first_record(file: BinaryIO) -> dict[str, Any]:
    return json.loads(np.load(file, allow_pickle=False).item())["sgdstudy_search"]


def settings_in(folder: Path) -> dict[str, Any] | None:
    """Those of the search that was stopped in this folder, if one was."""
    with (
        suppress(OSError, ValueError, EOFError, KeyError, TypeError, AttributeError),
        open(folder / JOURNAL, "rb") as file,
    ):
        return first_record(file)
    return None


def require_same_search(folder: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    """`probes` are values of a user's own objective, which another machine may round differently."""
    for key, value in plain(settings).items():
        old = stored.get(key)
        if key == "probes" and old and value:
            old, value = (np.nan_to_num(np.array(each, dtype=float)) for each in (old, value))
            if not np.allclose(old, value, rtol=4e-4 if settings["dtype"] == "float32" else 2e-8, atol=0):
                raise InputError(f"{folder} holds a search on another objective. Choose another folder.")
        elif old != value:
            raise InputError(
                f"{folder} holds a search with other settings, which would be lost: {key} is {old!s:.80} there, "
                f"and {value!s:.80} here. Choose another folder."
            )


class Journal:
    """NumPy arrays, one after another: the search's settings, and then each trial's key and names, and its values."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = folder / JOURNAL, settings
        self.trials: dict[str, Arrays] = {}
        self._whole = 0  # The length of the file, less any record that a kill cut short.
        stored = None
        with suppress(FileNotFoundError, ValueError, EOFError), open(self.path, "rb") as file:
            stored = first_record(file)
            while True:
                self._whole = file.tell()
                key, *names = np.load(file, allow_pickle=False).tolist()
                self.trials[key] = dict(zip(names, np.load(file, allow_pickle=False), strict=True))
        if stored is not None:
            require_same_search(folder, stored, settings)

    def add(self, key: str, arrays: Arrays) -> None:
        if not self._whole:
            header = encoded(as_json({"sgdstudy_search": self.settings}))
            replace_in_order([(self.path, header)])
            self._whole = len(header)
        with writing(self.path), open(self.path, "ab") as file:
            file.truncate(self._whole)
            file.write(encoded([key, *arrays], [*arrays.values()]))
            self._whole = file.seek(0, os.SEEK_END)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Bad input takes back a journal that it began, so that the corrected command is not refused."""
        fresh = not self.trials
        try:
            yield
        except InputError as error:
            if fresh and not isinstance(error.__cause__, OSError):
                self.discard()
            raise
