"""The columns in which pandas and R save a frame's row labels, one more each time it is read and saved."""

import re
from collections.abc import Sequence
from itertools import pairwise

import pyarrow as pa

from sgdstudy.data.cells import is_number
from sgdstudy.data.options import FileOptions
from sgdstudy.errors import InputError

# Names that only row labels get, wherever the column has moved to.
LABEL_NAME = re.compile(r"Unnamed(: |\.\.)0([._]\w+)*|__index_level_\d+__|\.\.\.1")
# Names for a column that had none. At the left of a table, that is the row labels.
NO_NAME = re.compile(r"|Unnamed: \d+(\.\d+)*|\.\.\.\d+")
# Names that a real feature may have too, so the values decide.
SHARED_NAME = re.compile(r"X(\.\d+)?|index|level_0")


def positions(table: pa.Table) -> set[int]:
    names = table.column_names
    found = {position for position, name in enumerate(names) if LABEL_NAME.fullmatch(name)}
    for position, name in enumerate(names[:-1]):
        if position in found or NO_NAME.fullmatch(name) or _is_renamed_label(table, position):
            found.add(position)
        else:
            break
    return found


def lack_a_name(line: str, names: list[str], rows: list[list[str]], options: FileOptions) -> bool:
    """Whether a line that is one cell short is R's header above row labels, and not a title of as many words."""
    labels = [row[0] for row in rows]
    if options.header is False:
        return False
    if line.count('"') >= 2 * len(names):
        return True
    distinct = len(set(labels)) == len(labels)
    whole = distinct and all(map(str.isdecimal, labels))
    counter = whole and _counts_rows(list(map(int, labels)))
    if not counter and any(_starts_with_name(column, options) for column in zip(*rows, strict=True)):
        return False
    if options.header or options.target in names:
        return True
    numbers = sum(map(is_number, names))
    text = distinct and not any(map(is_number, labels))
    reads_like_title = options.skip is None and all(f" {name}" in line for name in names[1:])
    if not numbers and (counter or text or (whole and not reads_like_title)):
        return True
    if numbers > len(names) / 2 or (reads_like_title and not whole):
        return False
    raise InputError(
        f"In {options.path}, {line[:80]!r} has one cell fewer than the rows below it. Set data.header=true if it "
        "names the columns and each row starts with its own label, or data.header=false if it is a title."
    )


def _starts_with_name(column: Sequence[str], options: FileOptions) -> bool:
    first, *below = column
    return first not in ("", *options.missing) and not is_number(first) and sum(map(is_number, below)) > len(below) / 2


def _counts_rows(values: Sequence[int]) -> bool:
    """Whether the values are the row numbers from 0 or from 1, in any order."""
    return any(sorted(values) == list(range(start, start + len(values))) for start in (0, 1))


def _is_renamed_label(table: pa.Table, position: int) -> bool:
    """Every column before `position` holds row labels."""
    is_only_feature = position >= table.num_columns - 2
    if is_only_feature or not SHARED_NAME.fullmatch(table.column_names[position]):
        return False
    labels = _text(table.column(position))
    if position and labels == _text(table.column(position - 1)):
        return True
    if not all(map(str.isdecimal, labels)):
        return False
    numbers = list(map(int, labels))
    rises = all(earlier < later for earlier, later in pairwise(numbers))
    return _counts_rows(numbers) or (position > 0 and rises)


def _text(column: pa.ChunkedArray) -> list[str]:
    return [str(value).removesuffix(".0") for value in column.to_pylist()]
