"""Delimited text, to a table of text cells. DuckDB finds the delimiter and the title lines."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import duckdb
import pyarrow as pa

from sgdstudy.data import cells, headers, short_header
from sgdstudy.data.headers import LONGEST_TITLE, SAMPLE
from sgdstudy.data.options import FileOptions
from sgdstudy.data.short_header import ShortHeader
from sgdstudy.errors import InputError

OFFLINE: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
AS_TEXT = "all_varchar = true, header = false, comment = '', quote = '\"'"


def read(path: Path, options: FileOptions) -> tuple[pa.Table, list[str]]:
    """`path` is a scratch copy of the user's file, with its first `options.skip` lines blanked."""
    if short := short_header.find(path, options):
        options = replace(options, delimiter=short.delimiter, header=short.above_labels or options.header)
    table, titles, delimiter = _split(path, options.delimiter, options, short)
    if options.delimiter is None and (better := _missed_delimiter(table)):
        table, titles, delimiter = _split(path, better, options)
    if table.num_columns < 2:
        raise _uneven(path, options)
    table, padded_titles = headers.without_titles(table, options)
    if not table.num_rows:
        raise _uneven(path, options)
    if delimiter == ";" and options.decimal is None and (cell := cells.possible_thousands(table.columns)):
        raise InputError(
            f"In {options.path}, {cell} could be a fraction or {cell.replace('.', '')}, since files with "
            "semicolons often mark thousands with points. Set data.decimal=point or data.decimal=comma."
        )
    return headers.named(table, titles + padded_titles, options)


def _split(
    path: Path, delimiter: str | None, options: FileOptions, short: ShortHeader | None = None
) -> tuple[pa.Table, list[str], str]:
    """The cells, the lines above them and the delimiter. A file that cannot be split gives no columns."""
    filled = path.with_name("filled")
    titles: list[str] = []
    with path.open(encoding="utf-8") as lines, filled.open("w", encoding="utf-8", newline="") as out:
        kept: Iterator[str] = (line for line in lines if not line.isspace())
        if short:
            titles = [line.strip() for line in islice(kept, short.line)]
            kept = chain([short.completed + "\n"], islice(kept, 1, None))
        out.writelines(
            (" ".join(line.removeprefix("# ").split()) + "\n" for line in kept) if delimiter == " " else kept
        )
    given: dict[str, str | int | None] = {"delim": delimiter, "skip": None if options.skip is None else 0}
    # R may escape a quote with a backslash, which DuckDB then finds.
    given |= {"skip": 0} if short else {"escape": '"'}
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
        titles += [line.strip() for line in islice(lines, skipped)]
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
