"""Delimited text, to a table of text cells. DuckDB finds the delimiter and the title lines."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.data import cells
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError

OFFLINE: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
AS_TEXT = "all_varchar = true, header = false, comment = '', quote = '\"', escape = '\"'"
LONGEST_TITLE = 20  # Lines.
SAMPLE = 1000  # Rows that the header is compared with.


def read(path: Path, options: FileOptions) -> tuple[pa.Table, list[str]]:
    """`path` is a scratch copy of the user's file, with its first `options.skip` lines blanked."""
    table, titles, delimiter = _split(path, options.delimiter, options)
    if options.delimiter is None and (better := _missed_delimiter(table)):
        table, titles, delimiter = _split(path, better, options)
    if table.num_columns < 2:
        raise _uneven(path, options)
    table = cells.without_blanks(table)
    while options.skip is None and table.num_rows and _is_title(row := _first_row(table)):
        titles.append(row[0])
        table = table[1:]
    if not table.num_rows:
        raise _uneven(path, options)
    if delimiter == ";" and options.decimal is None and (cell := cells.possible_thousands(table.columns)):
        raise InputError(
            f"In {options.path}, {cell} could be a fraction or {cell.replace('.', '')}, since files with "
            "semicolons often mark thousands with points. Set data.decimal=point or data.decimal=comma."
        )
    notes = [f"Skipped {len(titles)} lines above the table, from {titles[0][:40]!r}."] if titles else []
    if _has_header(table, options) if options.header is None else options.header:
        return table[1:].rename_columns([name.removeprefix("# ") for name in _first_row(table)]), notes
    names = [str(position) for position in range(table.num_columns)]
    return table.rename_columns(names), [*notes, "No header: columns are numbered from 0."]


def _split(path: Path, delimiter: str | None, options: FileOptions) -> tuple[pa.Table, list[str], str]:
    """The cells, the lines above them and the delimiter. A file that cannot be split gives no columns."""
    filled = path.with_name("filled")
    with path.open(encoding="utf-8") as lines, filled.open("w", encoding="utf-8", newline="") as out:
        kept = (line for line in lines if not line.isspace())
        out.writelines(
            (" ".join(line.removeprefix("# ").split()) + "\n" for line in kept) if delimiter == " " else kept
        )
    given = {"delim": delimiter, "skip": None if options.skip is None else 0}
    given = {key: value for key, value in given.items() if value is not None}
    arguments = ", ".join(["$path", AS_TEXT, *(f"{key} = ${key}" for key in given)])
    given["path"] = str(filled)
    with duckdb.connect(config=OFFLINE) as database:
        database.execute("SET enable_progress_bar = false")
        try:
            sniffed = database.execute(f"SELECT Delimiter, SkipRows FROM sniff_csv({arguments})", given)
            found, skipped = sniffed.fetchall()[0]
            table = database.sql(f"FROM read_csv({arguments})", params=given).to_arrow_table()
        except duckdb.Error:
            return pa.table({}), [], ""
    with filled.open(encoding="utf-8") as lines:
        titles = [line.strip() for line in islice(lines, skipped)]
    # DuckDB takes every line above a longer row for a title.
    if skipped > LONGEST_TITLE or any(_is_data(title, found) for title in titles):
        return pa.table({}), [], ""
    return table, titles, found


def _missed_delimiter(table: pa.Table) -> str | None:
    """DuckDB does not try spaces, and with no header it can split at decimal commas."""
    if table.num_columns < 2:
        return " "
    rows = [",".join(cell or "" for cell in row.values()) for row in table[:SAMPLE].to_pylist()]
    return next((mark for mark in ";\t" if all(re.search(rf"\d{mark}", row) for row in rows)), None)


def _is_data(line: str, delimiter: str) -> bool:
    row = re.split(rf"[,;\t{re.escape(delimiter)}]+", line)
    return len(row) > 1 and sum(map(cells.is_number, row)) > len(row) / 2


def _is_title(row: list[str]) -> bool:
    """A spreadsheet pads its title with delimiters to the width of the table."""
    return bool(row[0]) and not any(row[1:]) and not cells.is_number(row[0])


def _first_row(table: pa.Table) -> list[str]:
    return [column[0].as_py() or "" for column in table.columns]


def _has_header(table: pa.Table, options: FileOptions) -> bool:
    """Names are words that their columns do not repeat. Mixed signs are the user's to settle."""
    first = _first_row(table)
    if isinstance(options.target, str) and options.target in first and not cells.is_number(options.target):
        return True
    like_names = [cell for cell in first if cell][:3] == ["0", "1", "2"]  # pandas' default names.
    like_data = False
    for cell, column in zip(first, table[1:SAMPLE].columns, strict=True):
        below = pc.unique(column.drop_null()).to_pylist()
        if cells.is_number(cell) or cell in below:
            like_data = True
        elif cell and cell not in options.missing and any(map(cells.is_number, below)):
            like_names = True
    if like_names and like_data:
        raise InputError(
            f"The first row of {options.path} ({listed(first)}) could be names or data. "
            "Set data.header=true or data.header=false, and data.skip for any lines above the table."
        )
    return not like_data


def _uneven(path: Path, options: FileOptions) -> InputError:
    """Say which line is unlike the others, for a file that did not split into a table."""
    with path.open(encoding="utf-8") as lines:
        head = "".join(islice(lines, SAMPLE))
        mark = options.delimiter or max(",;\t|", key=head.count)
        lines.seek(0)
        widths = {
            number: len(re.sub('"[^"]*"', "x", line).split(mark if mark in head and mark != " " else None))
            for number, line in enumerate(lines, 1)
            if not line.isspace()
        }
    usual = Counter(widths.values()).most_common(1)[0][0]
    odd = [number for number, width in widths.items() if width != usual]
    found = f"most lines have {usual}" + (f", line {odd[-1]} has {widths[odd[-1]]}" if odd else "")
    return InputError(
        f"{options.path} is not a table: every row needs the same number of cells, at least 2, with quotes "
        f"closed ({found}). Repair the file, or set data.delimiter, or data.skip for lines above the table."
    )
