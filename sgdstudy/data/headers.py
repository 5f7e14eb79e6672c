"""A grid of text cells, to a table with named columns: the titles above it go, and its header is found."""

import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.data import cells
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError

LONGEST_TITLE = 20  # Lines.
SAMPLE = 1000  # Rows that the header is compared with.


def without_titles(grid: pa.Table, options: FileOptions) -> tuple[pa.Table, list[str]]:
    """The cells of the table itself, and the titles that stood above them."""
    grid, titles = cells.without_blanks(grid), []
    while options.skip is None and grid.num_columns > 1 and grid.num_rows and _is_title(row := _first_row(grid)):
        titles.append(row[0])
        grid = grid[1:]
    return (cells.without_blanks(grid) if titles else grid), titles


def named(grid: pa.Table, titles: list[str], options: FileOptions) -> tuple[pa.Table, list[str]]:
    """The rows of data under their columns' names, and notes on how they were found."""
    notes = [f"Skipped {len(titles)} lines above the table, from {titles[0][:40]!r}."] if titles else []
    if _has_header(grid, options) if options.header is None else options.header:
        return grid[1:].rename_columns([name.removeprefix("# ") for name in _first_row(grid)]), notes
    names = [str(position) for position in range(grid.num_columns)]
    return grid.rename_columns(names), [*notes, "No header: columns are numbered from 0."]


def _is_title(row: list[str]) -> bool:
    """A spreadsheet pads its title with empty cells to the width of the table."""
    return bool(row[0]) and not any(row[1:]) and not cells.is_number(row[0])


def _first_row(grid: pa.Table) -> list[str]:
    return [column[0].as_py() or "" for column in grid.columns]


def _has_header(grid: pa.Table, options: FileOptions) -> bool:
    """Names are words that their columns do not repeat. Mixed signs are the user's to settle."""
    first = _first_row(grid)
    if isinstance(options.target, str) and options.target in first and not cells.is_number(options.target):
        return True
    like_names = [cell for cell in first if cell][:3] == ["0", "1", "2"]  # pandas' default names.
    like_data = False
    for cell, column in zip(first, grid[1:SAMPLE].columns, strict=True):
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
