"""One column of a table, as numbers or as categories."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.data import cells

MOST_CATEGORIES = 100
FEW_CATEGORIES = 5  # Up to this many, rare categories are no sign of an identifier.
# Amounts with a unit or a currency, dates, times and ranges.
NUMBER_LIKE = re.compile(r"([A-Z]{3} |[A-Z]{1,2}\$)?[\W_]*\d")
# Stricter, for labels, where "<=50K" and "1st" are usual: a number and then perhaps another cell.
NUMBER_FIRST = re.compile(r"[-+.\d]*\d[\s:;]")
PLAIN_NAME = re.compile(r"[\w .()/-]+")


class Style(NamedTuple):
    """How a table writes its numbers."""

    decimal: str
    grouped: bool  # Whether thousands may be marked.


@dataclass(frozen=True)
class Column:
    name: str
    position: int
    key: str | int  # How an option names the column.
    values: pa.ChunkedArray  # Numbers, text or nested values; null where empty.

    @property
    def is_text(self) -> bool:
        return pa.types.is_large_string(self.values.type) or pa.types.is_string(self.values.type)

    @property
    def is_nested(self) -> bool:
        return pa.types.is_nested(self.values.type)

    @property
    def filled(self) -> int:
        return len(self.values) - self.values.null_count

    @property
    def label(self) -> str:
        return f"column {self.position}" if self.name in ("", str(self.position)) else repr(self.name)


def typed(table: pa.Table, position: int, names: list[str], missing: tuple[str, ...]) -> Column:
    """Bring any of Arrow's types of single values to numbers or text."""
    name, values = names[position], table.column(position)
    kept_types = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_nested)
    if not any(is_type(values.type) for is_type in kept_types):
        values = cells.without(values.cast(pa.large_string()), missing)
    goes_by_name = name != str(position) and PLAIN_NAME.fullmatch(name) and names.count(name) == 1
    return Column(name, position, name if goes_by_name else position, values)


def parsed(column: Column, style: Style) -> pa.ChunkedArray:
    """The cells as float64; null where a cell is empty or no number."""
    return cells.numbers(column.values, *style) if column.is_text else column.values.cast(pa.float64(), safe=False)


def as_numbers(column: Column, style: Style) -> np.ndarray | None:
    """float64 with NaN for empty cells, or None if some other cell is not a finite number."""
    values = parsed(column, style)
    if values.null_count > column.values.null_count or pc.index(pc.is_finite(values), False).as_py() >= 0:
        return None
    return values.to_numpy()


def looks_numeric(column: Column, start: re.Pattern[str] = NUMBER_LIKE) -> bool:
    """Whether at least half of the column's distinct values are numbers, or start like one."""
    if not column.is_text:
        return True
    levels = pc.unique(column.values.drop_null())[:1000].to_pylist()
    alike = [cell for cell in levels if cells.is_number(cell) or start.match(cell)]
    return 2 * len(alike) >= len(levels)


def distinct(column: Column) -> int:
    return pc.count_distinct(column.values).as_py()


def looks_like_identifier(column: Column) -> bool:
    return distinct(column) > min(MOST_CATEGORIES, max(FEW_CATEGORIES, column.filled / 2))


def as_categories(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each row's category and their names, sorted, with the empty cell as the last."""
    levels = pc.unique(column.values.drop_null()).sort()
    codes = pc.index_in(column.values, levels).fill_null(len(levels)).to_numpy()
    return codes, [str(level) for level in levels.to_pylist()] + ["(empty)"] * (column.filled < len(codes))
