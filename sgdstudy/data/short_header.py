"""A header with one cell fewer than its rows, as R's write.table leaves above its row names."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sgdstudy.data import cells
from sgdstudy.data.headers import LONGEST_TITLE
from sgdstudy.data.options import FileOptions
from sgdstudy.data.row_labels import counts_rows
from sgdstudy.errors import InputError

DELIMITERS = "\t;|, "  # Those least likely to stand inside a cell come first.
SAMPLE = 100  # Lines.
QUOTED = re.compile(r'"(?:\\"|[^"])*"')  # R puts a backslash before a quote inside a cell.


@dataclass(frozen=True)
class ShortHeader:
    line: int  # From 0, among the lines that are not blank.
    delimiter: str
    completed: str  # The line with its missing cell.
    above_labels: bool  # Or else the rows are longer only because they end with a delimiter.


def find(path: Path, options: FileOptions) -> ShortHeader | None:
    with path.open(encoding="utf-8") as file:
        lines = list(islice((line.rstrip("\n") for line in file if not line.isspace()), SAMPLE))
    bare = [QUOTED.sub(_without_delimiters, line) for line in lines]
    split = {mark: [_cells(line, mark) for line in bare] for mark in options.delimiter or DELIMITERS}
    most_titles = LONGEST_TITLE if options.skip is None else 0
    for number, line in enumerate(lines[:-1][: most_titles + 1]):
        for mark, grid in split.items():
            names, *rows = grid[number:]
            if not any(names[1:]):  # One cell, or a title that is padded with delimiters.
                continue
            width = Counter(map(len, rows)).most_common(1)[0][0]
            if len(names) == width:
                return None
            if len(names) + 1 != width:
                continue
            if options.delimiter is None and _has_likelier_delimiter(bare[-1], mark):
                continue
            rows = [row for row in rows if len(row) == width and any(row)]
            if names[-1] and not any(row[-1] for row in rows):
                return ShortHeader(number, mark, line + mark, above_labels=False)
            if _is_header(line, names, rows, mark, options):
                return ShortHeader(number, mark, '""' + mark + line.removeprefix("# "), above_labels=True)
    return None


def _without_delimiters(quoted: re.Match[str]) -> str:
    """Points stand in for them, which leaves a decimal comma's number a number."""
    return re.sub(f"[{DELIMITERS}]", ".", quoted[0])


def _cells(line: str, mark: str) -> list[str]:
    row = line.removeprefix("# ").split() if mark == " " else line.split(mark)
    return [cell.strip(' "') for cell in row]


def _has_likelier_delimiter(line: str, mark: str) -> bool:
    words = "".join(cell for cell in line.split(mark) if not cells.is_number(cell))
    return any(other in words for other in DELIMITERS.partition(mark)[0])


def _is_header(line: str, names: list[str], rows: list[list[str]], mark: str, options: FileOptions) -> bool:
    """Tell the names of all but the first column from a title that happens to have as many words."""
    labels = [row[0] for row in rows]
    if options.header is False:
        return False
    if line.count('"') >= 2 * len(names):
        return True
    distinct = len(set(labels)) == len(labels)
    whole = distinct and all(map(str.isdecimal, labels))
    counter = whole and counts_rows(list(map(int, labels)))
    if not counter and _starts_with_names(rows, options):
        return False
    if options.header or options.target in names:
        return True
    numbers = sum(map(cells.is_number, names))
    if numbers > len(names) / 2:
        return False
    text = distinct and not any(map(cells.is_number, labels))
    reads_like_title = options.skip is None and (mark == " " or f"{mark} " in line)
    if not numbers and (counter or text or (whole and not reads_like_title)):
        return True
    if reads_like_title and not whole:
        return False
    raise InputError(
        f"In {options.path}, {line[:80]!r} has one cell fewer than the rows below it. Set data.header=true if it "
        "names the columns and each row starts with its own label, or data.header=false if it is a title."
    )


def _starts_with_names(rows: list[list[str]], options: FileOptions) -> bool:
    """Whether the first row has a word above a column of numbers."""
    for first, *below in zip(*rows, strict=True):
        is_word = first not in ("", *options.missing) and not cells.is_number(first)
        if is_word and sum(map(cells.is_number, below)) > len(below) / 2:
            return True
    return False
