"""Text cells: which are empty, and which are numbers."""

import re
from contextlib import suppress
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

# A number with the given decimal mark; then the same with marks between its thousands.
NUMBER = r"^[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?$|^[-+]?(?i:nan|inf|infinity)$"
GROUPED = "^[-+−]?[1-9]\\d?\\d?([{group} '’\u202f]\\d\\d\\d)+([{mark}]\\d*)?$"
MARKS = {"point": {"mark": ".", "group": ","}, "comma": {"mark": ",", "group": "."}}
ANY_NUMBER = re.compile("|".join(form.format(**marks) for form in (NUMBER, GROUPED) for marks in MARKS.values()))


def is_number(cell: str) -> bool:
    """Whether the cell is a number by any convention."""
    return ANY_NUMBER.match(cell.strip(' "')) is not None


def without(column: pa.ChunkedArray, words: tuple[str, ...]) -> pa.ChunkedArray:
    """Trim the cells, and empty those that are blank or one of `words`."""
    column = pc.utf8_trim_whitespace(pc.replace_substring(column, "\u00a0", " "))
    return pc.if_else(pc.is_in(column, pa.array(["", *words], column.type)), None, column)


def without_blanks(table: pa.Table) -> pa.Table:
    """Trim the cells, and drop the rows and columns that hold nothing at all."""
    if not table.num_columns:
        return table
    table = pa.table([without(column, ()) for column in table.columns], table.column_names)
    table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    return table.select([i for i, column in enumerate(table.columns) if column.null_count < len(column)])


def uses_decimal_commas(columns: list[pa.ChunkedArray]) -> bool:
    """True if some number can only have a decimal comma (1,5 but not 1,500), and none has a point."""
    certain = (pc.and_not(_match(c, NUMBER, "comma"), _match(c, GROUPED, "point")) for c in _holding(columns, ","))
    return any(pc.any(found).as_py() for found in certain) and not any(
        pc.any(_match(column, NUMBER, "point")).as_py() for column in _holding(columns, ".")
    )


def possible_thousands(columns: list[pa.ChunkedArray]) -> str | None:
    """A cell such as 1.234, if every number that has a point could be using it for thousands."""
    pointed = [column.filter(_match(column, NUMBER, "point")) for column in _holding(columns, ".")]
    pointed = [column for column in pointed if len(column)]
    if pointed and all(pc.all(_match(column, GROUPED, "comma")).as_py() for column in pointed):
        return pointed[0][0].as_py()
    return None


def numbers(column: pa.ChunkedArray, decimal: str, grouped: bool) -> pa.ChunkedArray:
    """The cells as float64; null where a cell is empty or no number."""
    if decimal == "point":
        with suppress(pa.ArrowInvalid):  # A column of plain numbers needs no patterns.
            return column.cast(pa.float64())
    if grouped:
        bare = pc.replace_substring_regex(column, rf"[^-+−\d{MARKS[decimal]['mark']}]", "")
        column = pc.if_else(_match(column, GROUPED, decimal), bare, column)
    column = pc.if_else(_match(column, NUMBER, decimal), column, None)
    column = pc.replace_substring(pc.replace_substring(column, ",", "."), "−", "-")
    return pc.utf8_ltrim(column, "+").cast(pa.float64())


def _holding(columns: list[pa.ChunkedArray], mark: str) -> list[pa.ChunkedArray]:
    return [column.filter(pc.match_substring(column, mark)) for column in columns]


def _match(column: pa.ChunkedArray, form: str, decimal: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(column, form.format(**MARKS[decimal]))
