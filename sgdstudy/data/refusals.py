"""Why a column cannot be read as it stands, and one message that settles every such column of a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from sgdstudy.data import cells, columns
from sgdstudy.data.arrays import could_be_classes
from sgdstudy.data.columns import Column
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import as_value, listed, override
from sgdstudy.errors import InputError

MOST_GAP_MARKS = 3  # Different words among numbers that can pass for marks of an empty cell.


@dataclass(frozen=True)
class Refusal:
    """`entries`, added to the list `data.<option>`, settle the column. With no option, the user must choose."""

    message: str
    option: str | None = None
    entries: tuple[str | int, ...] = ()


def nested(column: Column) -> Refusal:
    message = f"{column.label} has type {column.values.type}, and a cell must hold one value. Give each a column."
    return Refusal(message, "drop", (column.key,))


def identifier(column: Column) -> Refusal:
    levels = column.levels.sort()
    message = (
        f"There are {len(levels)} different values in the {column.filled} cells of {column.label} "
        f"({listed(levels[:4].to_pylist(), 3)}), so it looks like an identifier."
    )
    return Refusal(message, "drop", (column.key,))


def not_numbers(column: Column) -> Refusal:
    """For a column that looks numeric, but has cells that are not finite numbers."""
    is_stray = column.values.is_valid().to_numpy() & ~np.isfinite(column.numbers)
    row = int(is_stray.argmax())
    strays = [str(cell) for cell in pc.unique(column.values.filter(is_stray)).to_pylist()]
    place = f"In {column.label}, {strays[0]!r} (data row {row + 1})"
    if np.isinf(column.numbers[is_stray]).all():
        return Refusal(f"{place} is not allowed: every value must be finite.", "missing", tuple(strays))
    message = f"{place} is not a plain number."
    if all(map(cells.is_number, strays)):
        units = {"".join(cells.UNIT.findall(cell)) for cell in column.levels.to_pylist()}
        if len(units - {""}) > 1 or units == {"", "%"}:
            return Refusal(f"{message} The column mixes units: write all of its cells in one.")
        return Refusal(f"{message} Set data.decimal=point (as in 1,234.5) or data.decimal=comma (as in 1.234,5).")
    if re.search(r"\d[\s;|]+-?\d", strays[0]):
        message += " Set data.delimiter if these are several cells."
    elif row < 5 and is_stray.sum() == 1:
        message += " Set data.skip and data.header if it is a title or a name."
    is_category = not columns.looks_like_identifier(column) and len(column.levels) < column.filled
    if np.isfinite(column.numbers).any() and _mark_gaps(strays, is_category):
        return Refusal(message, "missing", tuple(strays))
    return Refusal(message, "categorical" if is_category else "drop", (column.key,))


def _mark_gaps(strays: list[str], is_category: bool) -> bool:
    """A dash or a spreadsheet's #DIV/0! marks an empty cell. So does a word, except among few values: 2, 4, more."""
    telling = r"[^\W_]" if is_category else r"\d"
    are_marks = all(cell.startswith("#") or not re.search(telling, cell) for cell in strays)
    return are_marks and len(strays) <= MOST_GAP_MARKS


def of_target(refusal: Refusal, column: Column, classify: bool) -> Refusal:
    """The target cannot be dropped, and only a classifier can take it as categories."""
    if refusal.option == "missing":
        return refusal
    if not classify and column.is_text:
        way_out = "Regression needs a numeric target: write plain numbers, or use problem=logistic for classes."
        return Refusal(f"{refusal.message} {way_out}")
    if column.is_text and refusal.option is None:
        return Refusal(f"{refusal.message} If it is a class, add it to data.categorical.")
    if column.is_text and could_be_classes(column.values.drop_null().to_numpy()):
        return replace(refusal, option="categorical")
    return Refusal(f"{refusal.message} It is the target: correct it, or pick another data.target.")


def listing(option: str, given: Sequence[str | int], added: Sequence[str | int]) -> str:
    """An override of a list that keeps what the user gave."""
    entries = dict.fromkeys(map(as_value, [*given, *added]))
    return override(option, f"[{','.join(entries)}]")


def together(refusals: list[Refusal], options: FileOptions) -> InputError:
    count = f"{len(refusals)} columns" if len(refusals) > 1 else "a column"
    lines = [f"{options.path} has {count} that cannot be read without your choice:"]
    lines += [f"- {refusal.message}" for refusal in refusals]
    added: dict[str, list[str | int]] = {}
    for refusal in refusals:
        if refusal.option:
            added.setdefault(refusal.option, []).extend(refusal.entries)
    if added:
        settled = "them all" if all(refusal.option for refusal in refusals) else "those with no other advice"
        lines += [
            "Write plain numbers where numbers are meant. Otherwise data.categorical gives each value a column, "
            "data.drop leaves a column out, and data.missing lists the marks of an empty cell.",
            f"This settles {settled}:",
            "  " + " ".join(listing(option, getattr(options, option), added[option]) for option in sorted(added)),
        ]
    return InputError("\n".join(lines))
