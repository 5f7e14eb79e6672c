"""Delimited text, to a table. The first lines give its layout, and DuckDB reads the cells."""

import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import duckdb

from sgdstudy.data import cells, headers, row_labels
from sgdstudy.data.columns import Table
from sgdstudy.data.headers import is_title
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import FEWER_ROWS
from sgdstudy.errors import InputError

DELIMITERS = "\t;|, "  # Those least likely to stand inside a cell come first.
SAMPLE = 200  # Lines.
LONGEST_TITLE = 20  # Lines.
CELL_OVERHEAD = 3  # Bytes in memory for each byte of text.
QUOTED = re.compile(r'(?<!\w)"(?:""|\\"|[^"])*?"(?![\w"])')  # R puts a backslash before a quote inside a cell.
OFFLINE: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
QUERY = """FROM read_csv($path, delim = $mark, columns = $columns, auto_detect = false, quote = '"', escape = '"')"""


class Layout(NamedTuple):
    mark: str
    width: int
    titles: str  # The text above the table.
    rows: str  # The text from there on, with any cell that its first line lacked.
    has_row_labels: bool


def read(path: Path, options: FileOptions) -> Table:
    """`path` is a scratch copy of the user's file, with its first `options.skip` lines blanked."""
    require_memory(f"The cells of {options.path}", CELL_OVERHEAD * path.stat().st_size, FEWER_ROWS)
    body = path.with_name("body")
    with path.open(encoding="utf-8") as file, body.open("w", encoding="utf-8", newline="") as out:
        filled = (line for line in file if line.strip(DELIMITERS + "\u00a0\n"))
        mark, width, titles, rows, has_row_labels = _layout("".join(islice(filled, SAMPLE)), path, options)
        lines: Iterable[str] = chain(io.StringIO(rows), filled)
        if has_row_labels:
            lines = (line.replace('\\"', '""') for line in lines)
        if mark == " ":
            lines = (" ".join(line.removeprefix("# ").split()) + "\n" for line in lines)
        out.writelines(lines)
    given = {"path": str(body), "mark": mark, "columns": {str(position): "VARCHAR" for position in range(width)}}
    with duckdb.connect(config=OFFLINE) as database:
        database.execute("SET enable_progress_bar = false")
        try:
            grid = database.sql(QUERY, params=given).to_arrow_table()
        except duckdb.Error:
            raise _uneven(path, mark, options) from None
    table = headers.named(grid, replace(options, header=has_row_labels or options.header), titles.splitlines())
    return replace(table, european=mark == ";")


def _layout(head: str, path: Path, options: FileOptions) -> Layout:
    """The table starts at the first row of full width, or at a header just above it that is one cell short."""
    records = _records(head)
    mark = options.delimiter or max(DELIMITERS, key=lambda mark: _fit(records, mark))
    rows = [_cells(record, mark) for record in records]
    width = _usual_width(rows)
    most_titles = LONGEST_TITLE if options.skip is None else 0
    start = next((i for i, row in enumerate(rows) if len(row) >= width and not (most_titles and is_title(row))), 0)
    names, below = rows[start - 1], [row for row in rows[start:] if len(row) == width]
    before = after = ""
    if start and len(names) == width - 1 and any(names[1:]):
        if names[-1] and not any(row[-1] for row in below):  # The rows only end with a delimiter.
            start, after = start - 1, mark + '""'
        elif row_labels.lack_a_name(records[start - 1], names, below, options):
            start, before = start - 1, '""' + mark
    if width < 2 or start > most_titles or any(map(_is_data, records[:start])):
        raise _uneven(path, mark, options)
    offset = sum(len(record) + 1 for record in records[:start])
    end = offset + len(records[start])
    first = before + head[offset:end].removeprefix("# ") + after
    return Layout(mark, width, head[:offset], first + head[end:], has_row_labels=bool(before))


def _records(text: str) -> list[str]:
    """The rows, each as long as in the text, with the marks and line ends inside quotes hidden."""
    hidden = str.maketrans(DELIMITERS + ":\n", "." * len(DELIMITERS) + ".\0")  # 1,5 stays a number.
    return QUOTED.sub(lambda quoted: quoted[0].translate(hidden), text).removesuffix("\n").split("\n")


def _cells(record: str, mark: str) -> list[str]:
    row = record.removeprefix("# ").split() if mark == " " else record.split(mark)
    return [cell.strip(' "') for cell in row]


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _fit(records: list[str], mark: str) -> tuple[bool, bool, int, int]:
    """The best delimiter splits most rows evenly and sets numbers apart. Among such, it splits the most of each."""
    rows = [_cells(record, mark) for record in records]
    width = _usual_width(rows)
    even = [number for number, row in enumerate(rows) if len(row) == width > 1]
    if not even:
        return False, False, 0, 0
    numbers = sum(map(cells.is_number, rows[even[-1]]))
    # Spaces also stand inside cells and beside other delimiters, so they must set more apart.
    beside, inside = (re.search(marks, records[even[-1]]) for marks in (r"\t|[;|,] ", "[;|,]"))
    needed = 0 if mark != " " else width if beside else width / 2 if inside else 0
    return len(even) > len(rows) / 2, numbers > needed, len(even), numbers


def _is_data(record: str) -> bool:
    row = re.split(r"[,;|\t]+", record) if re.search(r"[,;|\t]", record) else record.split()
    return len(row) > 1 and sum(map(cells.is_number, row)) > len(row) / 2


def _uneven(path: Path, mark: str, options: FileOptions) -> InputError:
    """Say which line is unlike the others, for a file that did not split into a table."""
    widths, line = {}, 1
    for record in _records(path.read_text(encoding="utf-8")):
        if record.strip(DELIMITERS):
            widths[line] = len(_cells(record, mark))
        line += 1 + record.count("\0")
    usual = max(Counter(widths.values()).items(), key=lambda pair: pair[1], default=(0, 0))[0]
    odd = [number for number, width in widths.items() if width != usual]
    found = f"most lines have {usual}" + (f", line {odd[-1]} has {widths[odd[-1]]}" if odd else "")
    return InputError(
        f"{options.path} is not a table: every row needs the same number of cells, at least 2, with quotes "
        f"closed ({found}). Repair the file, or set data.delimiter, or data.skip for lines above the table."
    )
