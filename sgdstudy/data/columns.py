"""The table that every reader yields, and its columns as numbers or as categories."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.data import cells
from sgdstudy.data.options import FileOptions

MOST_CATEGORIES = 100
FEW_CATEGORIES = 5  # Up to this many, rare categories are no sign of an identifier.
# Amounts with a unit or a currency, dates, times and ranges.
NUMBER_LIKE = re.compile(r"([A-Z]{3} |[A-Z]{1,2}\$)?[\W_]*\d")
# Stricter, for labels, where "<=50K" and "1st" are usual: a number and then perhaps another cell.
NUMBER_FIRST = re.compile(r"[-+.\d]*\d[\s:;]")
PLAIN_NAME = re.compile(r"[\w .()/-]+")


@dataclass(frozen=True)
class Table:
    """Named columns of numbers or text, before any option that is about their values."""

    cells: pa.Table
    notes: Collection[str] = ()
    nominal: Collection[int] = ()  # The positions of the columns that the file declares as categories.
    european: bool = False  # Semicolons divide its cells.

    @cached_property
    def names(self) -> list[str]:
        return self.cells.column_names


@dataclass(frozen=True)
class Column:
    position: int
    label: str  # How a message names the column.
    key: str | int  # How an option names it.
    values: pa.ChunkedArray  # Numbers, text or nested values; null where empty.
    numbers: np.ndarray  # The values as float64; NaN where a cell is empty or no number.

    @property
    def is_text(self) -> bool:
        return pa.types.is_large_string(self.values.type)

    @property
    def filled(self) -> int:
        return len(self.values) - self.values.null_count

    @property
    def is_numeric(self) -> bool:
        return np.isfinite(self.numbers).sum() == self.filled

    @property
    def levels(self) -> pa.Array:
        return pc.unique(self.values).drop_null()


def select(table: Table, position: int, missing: tuple[str, ...]) -> Column:
    """One column, with any of Arrow's types of single values as numbers or text. `parsed` gives it its numbers."""
    names, values = table.names, table.cells.column(position)
    if (position in table.nominal or pa.types.is_dictionary(values.type)) and {*FileOptions.missing} <= {*missing}:
        missing = tuple({*missing} - {*FileOptions.missing})  # A declared NA is a value, unless the user lists it.
    kept_types = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_nested)
    if not any(is_type(values.type) for is_type in kept_types):
        values = cells.without(values.cast(pa.large_string()), missing)
    name = names[position]
    is_named = name not in ("", str(position))
    key = name if is_named and PLAIN_NAME.fullmatch(name) and names.count(name) == 1 else position
    return Column(position, repr(name) if is_named else f"column {position}", key, values, np.empty(0))


def parsed(column: Column, style: cells.Style, codes: np.ndarray, units: bool) -> Column:
    """Read the numbers. One of the `codes` is an empty cell however it is spelt, and so is a NaN among numbers."""
    values = column.values
    if pa.types.is_nested(values.type):
        return replace(column, numbers=np.full(len(values), np.nan))
    if pa.types.is_floating(values.type):  # A code such as −999.9 was rounded to the column's precision.
        codes = codes.astype(values.type.to_pandas_dtype())
    read = cells.numbers(values, style, units) if column.is_text else values.cast(pa.float64(), safe=False)
    numbers = read.to_numpy()
    empty = np.isin(numbers, codes)
    if read.null_count == values.null_count:
        empty |= np.isnan(numbers)
    if empty.any():
        values, numbers = pc.if_else(empty, None, values), np.where(empty, np.nan, numbers)
    return replace(column, values=values, numbers=numbers)


def looks_numeric(column: Column, start: re.Pattern[str] = NUMBER_LIKE) -> bool:
    """Whether at least half of the column's distinct values are numbers, or start like one."""
    if not column.is_text:
        return True
    levels = column.levels[: cells.SAMPLE].to_pylist()
    alike = [cell for cell in levels if cells.ANY_NUMBER.match(cell) or start.match(cell)]
    return 2 * len(alike) >= len(levels)


def looks_like_identifier(column: Column, most: float = MOST_CATEGORIES) -> bool:
    return len(column.levels) > min(most, max(FEW_CATEGORIES, column.filled / 2))


def as_categories(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each row's category and their names, sorted, with the empty cell as the last."""
    levels = column.levels.sort()
    codes = pc.index_in(column.values, levels).fill_null(len(levels)).to_numpy()
    return codes, [str(level) for level in levels.to_pylist()] + ["(empty)"] * (column.filled < len(codes))
