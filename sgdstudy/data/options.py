"""Each source's options, checked. The fields and defaults are those of conf/data/*.yaml."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

from sgdstudy.errors import InputError, require_choice, require_integer, require_number

TEXT = ("skip", "encoding")
TABLE = ("target", "categorical", "drop", "missing")
# The options that only some formats have.
FORMATS = {
    "libsvm": (*TEXT, "features", "categorical"),
    "csv": (*TEXT, *TABLE, "delimiter", "header", "decimal"),
    "parquet": (*TABLE, "decimal"),
    "excel": (*TABLE, "sheet", "skip", "header", "decimal"),
    "arff": (*TEXT, *TABLE),
    "npz": ("target", "categorical"),
}
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "whitespace": " "}


@dataclass
class Options:
    """How rows are prepared. None leaves the choice to the source."""

    rows: int | None = None
    standardize: bool | None = None
    intercept: bool | None = None
    holdout: float | None = None
    seed: int = 0

    @classmethod
    def parse(cls, name: str, given: dict[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for key in given:
            if key not in known:
                raise InputError(f"data.{key} is not an option of data={name}. Choose from: {', '.join(known)}.")
        return cls(**{key: value for key, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        self._integers(rows=1, seed=0)
        self._flags("standardize", "intercept")
        if self.holdout is not None and require_number("data.holdout", self.holdout, zero=True) >= 1:
            raise InputError(f"data.holdout={self.holdout} is not allowed. Give a fraction below 1, such as 0.2.")

    def _integers(self, **least: int) -> None:
        for key, bound in least.items():
            if (value := getattr(self, key)) is not None:
                setattr(self, key, require_integer(f"data.{key}", value, bound))

    def _flags(self, *keys: str) -> None:
        for key in keys:
            if not isinstance(value := getattr(self, key), bool | None):
                raise InputError(f"data.{key}={value!r} is not allowed. Give true or false.")


@dataclass
class SyntheticOptions(Options):
    n: int = 4096
    d: int = 64
    condition: float = 10.0
    noise: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integers(n=1, d=1)
        require_number("data.noise", self.noise, zero=True)
        if require_number("data.condition", self.condition) < 1:
            raise InputError(f"data.condition={self.condition} is not allowed. Give a number of at least 1.")


@dataclass
class ImageOptions(Options):
    root: str = "datasets"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.root = _path("root", self.root)


@dataclass
class FileOptions(Options):
    path: str = ""
    target: str | int | None = None
    format: str | None = None
    sparse: bool | None = None
    features: int | None = None
    sheet: str | int | None = None
    categorical: tuple[str | int, ...] = ()
    drop: tuple[str | int, ...] = ()
    missing: tuple[str, ...] = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "?")
    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path == "":
            raise InputError("data=file needs a file to read. Add data.path=PATH.")
        self.path = _path("path", self.path)
        self._integers(features=1, skip=0)
        self._flags("sparse", "header")
        if self.format is not None:
            require_choice("data.format", self.format, FORMATS)
        if self.decimal is not None:
            require_choice("data.decimal", self.decimal, ("point", "comma"))
        if isinstance(self.target, bool) or not isinstance(self.target, str | int | None):
            raise InputError(f"data.target={self.target!r} is not allowed. Give one column's name or position.")
        for key in ("categorical", "drop", "missing"):
            value = getattr(self, key)
            several = isinstance(value, Iterable) and not isinstance(value, str)
            setattr(self, key, tuple(value) if several else (value,))
        self.missing = tuple(map(str, self.missing))
        if self.delimiter is not None:
            if not isinstance(self.delimiter, str) or len(self.delimiter) != 1:
                require_choice("data.delimiter", self.delimiter, DELIMITERS)
            self.delimiter = DELIMITERS.get(self.delimiter, self.delimiter)
        try:
            "a".encode(self.encoding)
        except (LookupError, TypeError):
            raise InputError(f"data.encoding={self.encoding!r} is not known. Try cp1252 or utf-16.") from None

    def require_fit(self, kind: str) -> None:
        """Refuse an option that this format would ignore."""
        for key in sorted(set().union(*FORMATS.values()) - set(FORMATS[kind])):
            if getattr(self, key) != getattr(FileOptions, key):
                raise InputError(
                    f"data.{key} does not apply to {self.path}, which is read as {kind}. "
                    "Leave it out, or set data.format."
                )


def _path(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"data.{key}={value!r} is not allowed. Give a path, in quotes if it reads as a number.")
    return os.path.expanduser(value)
