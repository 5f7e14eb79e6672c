"""Text cells: which are empty, and which are numbers."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.errors import InputError

# A number with the given decimal mark; then the same with marks between its thousands.
NUMBER = r"^[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?$|^[-+]?(?i:nan|inf|infinity)$"
GROUPED = "^[-+−]?[1-9]\\d?\\d?([{group} '’\u202f]\\d\\d\\d)+([{mark}]\\d*)?$"
# 1,234.5 and 1,234,567 can be read in one way only.
SURELY_GROUPED = "^[-+−]?[1-9]\\d?\\d?([{group} '’\u202f]\\d\\d\\d)+([{mark}]\\d+|[{group}]\\d\\d\\d)$"
MARKS = {"point": {"mark": ".", "group": ","}, "comma": {"mark": ",", "group": "."}}
ANY_NUMBER = re.compile("|".join(form.format(**marks) for form in (NUMBER, GROUPED) for marks in MARKS.values()))
UNIT = re.compile(r"[$£¥₹€](?= *[-−(.\d])|(?<=[\d \u202f])[%$£¥₹€]")  # Beside a number.
SAMPLE = 1000  # Cells that show what a column holds.


class Style(NamedTuple):
    """How a table writes its numbers."""

    decimal: str = "point"
    grouped: bool = False  # Whether thousands may be marked.


def is_number(cell: str) -> bool:
    """Whether the cell is a number or an amount, by any convention."""
    return ANY_NUMBER.match(UNIT.sub("", cell, count=1).strip(' "')) is not None


def without(column: pa.ChunkedArray, words: Iterable[str]) -> pa.ChunkedArray:
    """Trim the cells, and empty those that are blank or one of `words`."""
    column = pc.utf8_trim_whitespace(pc.replace_substring(column, "\u00a0", " "))
    return pc.if_else(pc.is_in(column, pa.array(["", *words], column.type)), None, column)


def style_of(columns: list[pa.ChunkedArray], european: bool) -> Style:
    """The style that the cells show. In a `european` table, or one with euros, 1.234 may well be 1234."""
    units = [_unit(column) for column in columns]
    columns = [_without_unit(column, unit) for column, unit in zip(columns, units, strict=True)]
    commas = [column.filter(pc.match_substring(column, ",")) for column in columns]
    pointed = _example(columns, ".", NUMBER, "point")
    has_fractions = _example(columns, ".", NUMBER, "point", unless_grouped="comma")
    if _example(commas, ",", SURELY_GROUPED, "point"):
        return Style("point", grouped=True)
    if not has_fractions and _example(commas, ",", SURELY_GROUPED, "comma"):
        return Style("comma", grouped=True)
    if pointed and not has_fractions and (european or "€" in units):
        raise InputError(
            f"{pointed} could be a fraction or {pointed.replace('.', '')}, since tables with semicolons or euros "
            "often mark thousands with points. Set data.decimal=point or data.decimal=comma."
        )
    dollars = [column for column, unit in zip(commas, units, strict=True) if unit in ("$", "£")]
    if fraction := _example(commas, ",", NUMBER, "comma", unless_grouped="point"):
        amount = _example(dollars, ",", GROUPED, "point")
        if amount and not _example(dollars, ",", NUMBER, "comma", unless_grouped="point"):
            raise InputError(
                f"The comma seems to mark thousands in the amount {amount}, but decimals in {fraction}. "
                "Write both in one way, or set data.decimal=comma if both are decimals."
            )
        return Style("point" if pointed else "comma")
    return Style(grouped=not european and bool(dollars))


def numbers(column: pa.ChunkedArray, style: Style, units: bool = True) -> pa.ChunkedArray:
    """The cells as float64; null where a cell is empty or no number. With `units`, $5 is 5 and 5% is 0.05."""
    if style.decimal == "point":
        with suppress(pa.ArrowInvalid):  # A column of plain numbers needs no patterns.
            return column.cast(pa.float64())
    unit = _unit(column) if units else ""
    column = _without_unit(column, unit)
    if style.grouped:
        bare = pc.replace_substring_regex(column, rf"[^-+−\d{MARKS[style.decimal]['mark']}]", "")
        column = pc.if_else(_match(column, GROUPED, style.decimal), bare, column)
    if unit == "%":  # An exponent gives the very float that 0.07 does, and a division does not.
        column = pc.replace_substring_regex(column, r"(\d)$", r"\1e-2")
    column = pc.if_else(_match(column, NUMBER, style.decimal), column, None)
    column = pc.replace_substring(pc.replace_substring(column, ",", "."), "−", "-")
    return pc.utf8_ltrim(column, "+").cast(pa.float64())


def _unit(column: pa.ChunkedArray) -> str:
    found = UNIT.search("\n".join(column.drop_null()[:SAMPLE].to_pylist()))
    return found[0] if found else ""


def _without_unit(column: pa.ChunkedArray, unit: str) -> pa.ChunkedArray:
    """A cell in another currency stays no number. So does a plain 45 among percentages, which may be 45% or 4500%."""
    if not unit:
        return column
    if unit == "%":
        column = pc.if_else(pc.ends_with(column, "%"), column, None)
    column = pc.replace_substring_regex(column, f"^([-+−(]?)[{unit}] *|[ \u202f]*[{unit}](\\)?)$", r"\1\2")
    return pc.replace_substring_regex(column, r"^\((.*)\)$", r"-\1")  # Accountants write −5 as (5).


def _example(columns: list[pa.ChunkedArray], mark: str, form: str, decimal: str, unless_grouped: str = "") -> str:
    """The first cell of this form that holds `mark`, other than one that is GROUPED in the style `unless_grouped`."""
    for column in columns:
        column = column.filter(pc.match_substring(column, mark))
        found = column.filter(_match(column, form, decimal))
        if unless_grouped:
            found = found.filter(pc.invert(_match(found, GROUPED, unless_grouped)))
        if len(found):
            return found[0].as_py()
    return ""


def _match(column: pa.ChunkedArray, form: str, decimal: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(column, form.format(**MARKS[decimal]))
