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
CELL_OVERHEAD = 3  # Bytes in memory for each byte of delimited text.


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
            options.require_fit(kind)
            source = READERS[kind](path, options, classify)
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
    return "libsvm" if any(map(LIBSVM_ROW.match, head)) else "csv"


def _unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def _with_declared_classes(source: Source, target: str, options: FileOptions) -> Source:
    """Outside a table, only the target can be declared categorical."""
    declare = override("categorical", f"[{as_value(target)}]")
    if options.categorical not in ((), (target,)):
        raise InputError(
            f"data.categorical lists {listed(options.categorical)}, and in {options.path} it can only name "
            f"the target. Leave it out, or give {declare}"
        )
    return replace(source, has_classes=bool(options.categorical), declare_classes=declare)


def _libsvm(path: Path, options: FileOptions, classify: bool) -> Source:
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(path)
    n, d = X.shape[0], options.features or X.shape[1]
    if d < X.shape[1]:
        raise InputError(f"data.features={d} is fewer than the file's {X.shape[1]}. Raise it, or leave it out.")
    require_memory(f"One vector of {d} features", 8 * d, "Number the features without gaps.")
    X = sparse.csr_array((X.data, X.indices, X.indptr), (n, d))
    X.eliminate_zeros()
    return _with_declared_classes(Source(X, y, (f"{n} rows × {d} features.",), as_stored=True), "y", options)


def _csv(path: Path, options: FileOptions, classify: bool) -> Source:
    from sgdstudy.data import delimited, tables

    require_memory(f"The cells of {options.path}", CELL_OVERHEAD * path.stat().st_size, FEWER_ROWS)
    table, notes = delimited.read(path, options)
    return tables.encode(table, options, classify, notes)


def _parquet(path: Path, options: FileOptions, classify: bool) -> Source:
    from pyarrow import parquet

    from sgdstudy.data import tables

    with path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        require_memory(str(path), 8 * file.metadata.num_rows * file.metadata.num_columns, FEWER_ROWS)
        table = file.read()
    saved = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in saved if name in table.column_names and name != options.target]
    notes = [f"Left out pandas' index: {listed(index)}."] if index else []
    return tables.encode(table.drop_columns(index), options, classify, notes)


def _excel(path: Path, options: FileOptions, classify: bool) -> Source:
    from sgdstudy.data import tables, workbooks

    require_memory(str(path), _unpacked_size(path) if zipfile.is_zipfile(path) else path.stat().st_size, FEWER_ROWS)
    table, notes = workbooks.read(path, options)
    return tables.encode(table, options, classify, notes)


def _arff(path: Path, options: FileOptions, classify: bool) -> Source:
    from sgdstudy.data import tables, weka

    table, nominal = weka.read(path, options)
    return tables.encode(table, options, classify, [], nominal)


def _npz(path: Path, options: FileOptions, classify: bool) -> Source:
    require_memory(str(path), _unpacked_size(path), FEWER_ROWS)
    with np.load(path, allow_pickle=False) as archive:
        arrays = {key: np.asarray(archive[key]) for key in archive}
    held = listed([f"{key} {array.shape}" for key, array in arrays.items()])

    def pick(name: str, fits: list[str]) -> str:
        keys = [key for key in arrays if key.lower() == name.lower()] or fits
        if len(keys) != 1 or keys[0] not in arrays:
            raise InputError(
                f"{path} holds {held}, with no clear {name}. Save it with numpy.savez(path, X=X, y=y), "
                "or name the targets' array with data.target."
            )
        return keys[0]

    vectors = [key for key, array in arrays.items() if array.ndim == 1]
    target = pick("y", vectors) if options.target is None else pick(str(options.target), [])
    y = arrays.pop(target)
    key = pick("X", [key for key, array in arrays.items() if array.ndim > 1])
    X = arrays[key]
    require_same_rows(X, y)
    notes = [f"{len(X)} rows of shape {X.shape[1:]} in {key}; the target is {target}."]
    if X.ndim == 3:
        X = X[:, None]
    elif X.ndim == 4 and X.shape[3] in (1, 3) and X.shape[1] not in (1, 3):
        X = X.transpose(0, 3, 1, 2)
        notes.append("Took the last axis for the images' channels.")
    return _with_declared_classes(Source(X, y, tuple(notes)), target, options)


READERS = {"libsvm": _libsvm, "csv": _csv, "parquet": _parquet, "excel": _excel, "arff": _arff, "npz": _npz}
