"""One column of a table: numbers, categories, or a refusal that says how to settle it."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.data import cells
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError

MOST_CATEGORIES = 100
FEW_CATEGORIES = 5  # Up to this many, rare categories are no sign of an identifier.
# Amounts with a unit or a currency, dates, times and ranges.
NUMBER_LIKE = re.compile(r"([A-Z]{3} |[A-Z]{1,2}\$)?[\W_]*\d")
# Stricter, for labels, where "<=50K" and "1st" are usual: a number and then perhaps another cell.
NUMBER_FIRST = re.compile(r"[-+.\d]*\d[\s:;]")


@dataclass(frozen=True)
class Column:
    name: str
    position: int
    values: pa.ChunkedArray  # Numbers or text; null where empty.

    @property
    def is_text(self) -> bool:
        return pa.types.is_large_string(self.values.type) or pa.types.is_string(self.values.type)

    @property
    def label(self) -> str:
        return f"column {self.position}" if self.name in ("", str(self.position)) else repr(self.name)

    @property
    def key(self) -> str:
        """How to name the column on a command line."""
        return self.name if self.name.isidentifier() and self.name.isascii() else str(self.position)


def typed(name: str, position: int, values: pa.ChunkedArray, missing: tuple[str, ...]) -> Column:
    """Bring any of Arrow's types to numbers or text."""
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return Column(name, position, values)
    if pa.types.is_nested(kind):
        raise InputError(f"Column {name!r} has type {kind}. Give each value a column, or add it to data.drop.")
    return Column(name, position, cells.without(values.cast(pa.large_string()), missing))


def as_numbers(column: Column, decimal: str, grouped: bool) -> np.ndarray | None:
    """float64 with NaN for empty cells, or None if the column holds other text."""
    values = cells.numbers(column.values, decimal, grouped) if column.is_text else column.values
    if values.null_count > column.values.null_count:
        return None
    values = values.cast(pa.float64(), safe=False)
    if (row := pc.index(pc.is_finite(values), False).as_py()) >= 0:
        cell = column.values[row].as_py()
        hint = f", or set data.missing=\"['{cell}']\" if it means an empty cell" if column.is_text else ""
        raise InputError(
            f"In {column.label}, data row {row + 1} is {cell}, and every value must be finite "
            f"(not NaN or inf). Remove the row or empty the cell{hint}."
        )
    return values.to_numpy()


def not_numbers(column: Column, decimal: str, grouped: bool, way_out: str) -> InputError:
    parsed = cells.numbers(column.values, decimal, grouped)
    row = pc.index(pc.and_not(column.values.is_valid(), parsed.is_valid()), True).as_py()
    cell = column.values[row].as_py()
    if cells.is_number(cell):
        fix = "Set data.decimal=point (as in 1,234.5) or data.decimal=comma (as in 1.234,5)"
    else:
        fix = "Write plain numbers, or list it in data.missing if it means an empty cell"
        fix += ", or set data.skip and data.header if it is a title or a name" if row < 5 else ""
    fix += ", or set data.delimiter if these are several cells" if re.search(r"\d[\s;|]+-?\d", cell) else ""
    return InputError(f"In {column.label}, {cell!r} (data row {row + 1}) is not a plain number. {fix}. {way_out}")


def looks_numeric(column: Column, start: re.Pattern[str] = NUMBER_LIKE) -> bool:
    """Whether at least half of the column's distinct values are numbers, or start like one."""
    distinct = pc.unique(column.values.drop_null())[:1000].to_pylist()
    alike = [cell for cell in distinct if cells.is_number(cell) or start.match(cell)]
    return 2 * len(alike) >= len(distinct)


def as_categories(column: Column, declared: bool) -> tuple[np.ndarray, list[str]]:
    """Each row's category and their names, sorted, with the empty cell as the last."""
    levels = pc.unique(column.values.drop_null()).sort()
    filled = len(column.values) - column.values.null_count
    if not declared and len(levels) > min(MOST_CATEGORIES, max(FEW_CATEGORIES, filled / 2)):
        raise InputError(
            f"There are {len(levels)} different values in the {filled} cells of {column.label} "
            f"({listed(levels[:4].to_pylist(), 3)}), so it looks like an identifier. Leave it out with "
            f"data.drop=[{column.key}], or give each value a column with data.categorical=[{column.key}]."
        )
    codes = pc.index_in(column.values, levels).fill_null(len(levels)).to_numpy()
    return codes, [str(level) for level in levels.to_pylist()] + ["(empty)"] * (filled < len(codes))
