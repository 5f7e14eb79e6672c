"""A user's file: which format it has, and the readers that need no more than a library call."""

import bz2
import gzip
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sgdstudy.data.arrays import require_same_rows
from sgdstudy.data.dataset import Source
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FORMATS, FileOptions
from sgdstudy.data.wording import FEWER_ROWS, as_value, listed, override
from sgdstudy.errors import InputError, first_line

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    ".arff": "arff",
    ".npz": "npz",
}
BINARY = ("parquet", "excel", "npz")
ARFF_START = re.compile(r"\s*@relation\s", re.IGNORECASE)
LIBSVM_ROW = re.compile(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s+(\d+|qid):")
MULTI_LABEL_ROW = re.compile(r"^\d+(,\d+)+(?=([ \t]+\d+:[^\s,:]+)+\s*$)", re.MULTILINE)
# What the libraries raise on a damaged file, or on one of another format.
UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    OverflowError,
    NotImplementedError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
# The module that reads each format of table. Their libraries are slow to import.
TABLE_READERS = {"csv": "delimited", "parquet": "parquet", "excel": "workbooks", "arff": "weka"}


def read(options: FileOptions, classify: bool) -> Source:
    path = Path(options.path)
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"data.path={path} {problem} (looked at {path.absolute()}). Give the path of a file.")
    suffix = Path(path.name.lower().removesuffix(_compression(path))).suffix
    kind = options.format or SUFFIXES.get(suffix)
    try:
        with tempfile.TemporaryDirectory() as folder:
            if kind not in BINARY:
                path = _plain_copy(path, Path(folder, "text"), options)
                kind = kind or _text_format(path)
            elif kind == "npz" or zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    require_memory(str(path), sum(entry.file_size for entry in archive.infolist()), FEWER_ROWS)
            options.require_fit(kind)
            if kind in TABLE_READERS:
                from sgdstudy.data import tables

                table = import_module(f"sgdstudy.data.{TABLE_READERS[kind]}").read(path, options)
                source = tables.encode(table, options, classify)
            else:
                source = _npz(path, options) if kind == "npz" else _libsvm(path, options)
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{options.path} is not {options.encoding} text ({first_line(error)}). Set data.encoding (cp1252 and "
            f"utf-16 are usual on Windows), or set data.format if it is not text ({listed(BINARY)})."
        ) from None
    except UNREADABLE as error:
        raise InputError(
            f"{options.path} could not be read as {kind or 'text'} ({first_line(error)}). "
            f"Repair the file, or set data.format to one of: {listed(list(FORMATS))}."
        ) from None
    return replace(source, notes=(f"{Path(options.path).name} ({kind}): {source.notes[0]}", *source.notes[1:]))


def _compression(path: Path) -> str:
    return path.suffix.lower() if path.suffix.lower() in OPENERS else ""


def _plain_copy(path: Path, copy: Path, options: FileOptions) -> Path:
    """Write the text as UTF-8 with Unix line ends, under a name that is no URL or pattern."""
    opener = OPENERS.get(_compression(path), open)
    require_memory(f"The text of {path}", path.stat().st_size, FEWER_ROWS)
    with opener(path, "rt", encoding=options.encoding) as text, copy.open("wb") as out:
        for _ in islice(text, options.skip or 0):
            out.write(b"\n")
        size, blank = 0, True
        while block := text.read(2**24):
            size += out.write(block.encode())
            blank = blank and block.isspace()
            require_memory(f"The text of {path}", size, FEWER_ROWS)
    if blank:
        raise InputError(f"{path} has no rows to read. Check data.path, and data.skip if it is set.")
    return copy


def _text_format(path: Path) -> str:
    with path.open(encoding="utf-8") as lines:
        head = list(islice(lines, 1000))
    if any(map(ARFF_START.match, head)):
        return "arff"
    return "libsvm" if any(LIBSVM_ROW.match(line) or MULTI_LABEL_ROW.match(line) for line in head) else "csv"


def _with_declared_classes(source: Source, target: str, options: FileOptions) -> Source:
    """Outside a table, only the target can be declared categorical."""
    declare = override("categorical", f"[{as_value(target)}]")
    if options.categorical not in ((), (target,)):
        raise InputError(
            f"data.categorical lists {listed(options.categorical)}, and in {options.path} it can only name "
            f"the target. Leave it out, or give {declare}"
        )
    return replace(source, has_classes=bool(options.categorical), declare_classes=declare)


def _libsvm(path: Path, options: FileOptions) -> Source:
    from sklearn.datasets import load_svmlight_file

    try:
        X, y = load_svmlight_file(path)
    except ValueError:
        if labels := MULTI_LABEL_ROW.search(path.read_text(encoding="utf-8")):
            raise InputError(
                f"{options.path} is multi-label LIBSVM: a row has the labels {labels[0]}, and a problem takes one "
                "target a row. Save it with one, such as 1 where a row has the label that you study and 0 elsewhere."
            ) from None
        raise
    n, d = X.shape[0], options.features or X.shape[1]
    if d < X.shape[1]:
        raise InputError(f"data.features={d} is fewer than the file's {X.shape[1]}. Raise it, or leave it out.")
    require_memory(f"One vector of {d} features", 8 * d, "Number the features without gaps.")
    X = sparse.csr_array((X.data, X.indices, X.indptr), (n, d))
    X.eliminate_zeros()
    return _with_declared_classes(Source(X, y, (f"{n} rows × {d} features.",), as_stored=True), "y", options)


def _npz(path: Path, options: FileOptions) -> Source:
    with np.load(path, allow_pickle=False) as archive:
        arrays = {key: np.asarray(archive[key]) for key in archive}
    held = listed([f"{key} {array.shape}" for key, array in arrays.items()])
    is_split = any("train" in key and array.ndim > 1 for key, array in arrays.items())
    training = [key for key in arrays if "train" in key or not is_split]

    def pick(name: str, fits: list[str]) -> str:
        keys = [key for key in arrays if key.lower() == name.lower()] or fits
        if len(keys) != 1:
            raise InputError(
                f"{path} holds {held}, with no clear {name}. Save it with numpy.savez(path, X=X, y=y), "
                "or name the targets' array with data.target."
            )
        return keys[0]

    vectors = [key for key in training if arrays[key].ndim == 1]
    vectors = vectors or [key for key in training if arrays[key].shape[1:] == (1,)]
    target = pick("y", vectors) if options.target is None else pick(str(options.target), [])
    key = pick("X", [key for key in training if arrays[key].ndim > 1 and key != target])
    X, y = arrays[key], arrays[target]
    require_same_rows(X, y)
    notes = [f"{len(X)} rows of shape {X.shape[1:]} in {key}; the target is {target}."]
    if X.ndim == 4 and _as_images(X) is not X:
        notes.append("Took the last axis for the images' channels.")
    test = None
    test_key, test_target = key.replace("train", "test"), target.replace("train", "test")
    if test_key != key and test_target != target and {test_key, test_target} <= arrays.keys():
        test = _as_images(arrays[test_key]), arrays[test_target]
        require_same_rows(*test)
        if arrays[test_key].shape[1:] != X.shape[1:]:
            raise InputError(f"{path} holds {held}. Give the rows of {test_key} the shape of those of {key}.")
    return _with_declared_classes(Source(_as_images(X), y, tuple(notes), test), target, options)


def _as_images(X: np.ndarray) -> np.ndarray:
    if X.ndim == 4 and X.shape[3] in (1, 3) and X.shape[1] not in (1, 3):
        return X.transpose(0, 3, 1, 2)
    return X[:, None] if X.ndim == 3 else X
