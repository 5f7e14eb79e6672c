"""A grid of text cells, to a table with named columns: its titles and footnotes go, and its header is found."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sgdstudy.data import cells
from sgdstudy.data.columns import Table
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError

COMPARED_ROWS = 10


def named(grid: pa.Table, options: FileOptions, titles: Sequence[str] = ()) -> Table:
    """The rows of data under their columns' names. `titles` stood above the grid."""
    grid = _without_blanks(pa.table([cells.without(column, ()) for column in grid.columns], grid.column_names))
    skipped, height = list(titles), grid.num_rows
    while options.skip is None and grid.num_rows and is_title(_row(grid, 0)):
        skipped.append(_row(grid, 0)[0])
        grid = grid[1:]
    # A label that other rows have too starts a row with gaps, and is no footnote.
    while grid.num_rows and is_title(_row(grid, -1)) and pc.index(grid[0], grid[0][-1]).as_py() == len(grid) - 1:
        skipped.append(_row(grid, -1)[0])
        grid = grid[:-1]
    if not grid.num_rows:
        raise InputError(f"{options.path} has no rows to read. Check data.path, and data.sheet or data.skip if set.")
    grid = _without_blanks(grid) if grid.num_rows < height else grid
    notes = [f"Skipped {len(skipped)} lines around the table, from {skipped[0][:40]!r}."] if skipped else []
    if _has_header(grid, options) if options.header is None else options.header:
        return Table(grid[1:].rename_columns([name.removeprefix("# ") for name in _row(grid, 0)]), notes)
    names = [str(position) for position in range(grid.num_columns)]
    return Table(grid.rename_columns(names), [*notes, "No header: columns are numbered from 0."])


def is_title(row: list[str]) -> bool:
    """A spreadsheet pads a title or a footnote with empty cells to the width of the table."""
    return len(row) > 1 and bool(row[0]) and not any(row[1:]) and not cells.is_number(row[0])


def _without_blanks(grid: pa.Table) -> pa.Table:
    grid = grid.select([i for i, column in enumerate(grid.columns) if column.null_count < len(column)])
    return grid.filter(reduce(pc.or_, map(pc.is_valid, grid.columns))) if grid.num_columns else pa.table({})


def _row(grid: pa.Table, index: int) -> list[str]:
    return [column[index].as_py() or "" for column in grid.columns]


def _has_header(grid: pa.Table, options: FileOptions) -> bool:
    """Names are words that their columns do not repeat. Mixed signs are the user's to settle."""
    first, target = _row(grid, 0), str(options.target)
    is_name = int(target) >= len(first) if target.isdecimal() else not cells.is_number(target)
    if options.target is not None and is_name and target in first:
        return True
    like_names, like_data = _has_numbers_for_names(grid), False
    for cell, column in zip(first, grid[1 : cells.SAMPLE].columns, strict=True):
        below = pc.unique(column.drop_null()).to_pylist()
        is_percentile = cells.UNIT.search(cell) and not any(map(cells.UNIT.search, below))  # 95% above plain numbers.
        if (cells.is_number(cell) and not is_percentile) or cell in below:
            like_data = True
        elif cell and cell not in options.missing and any(map(cells.is_number, below)):
            like_names = True
    if like_names and like_data:
        raise InputError(
            f"The first row of {options.path} ({listed(first)}) could be names or data. "
            "Set data.header=true or data.header=false, and data.skip for any lines above the table."
        )
    return not like_data


def _has_numbers_for_names(grid: pa.Table) -> bool:
    """Whether the first row's numbers are pandas' 0, 1, 2, or have a pattern that most rows below lack."""
    head = pa.concat_arrays([column[: COMPARED_ROWS + 1].combine_chunks() for column in grid.columns])
    rows = (
        cells.numbers(pa.chunked_array([head]), cells.Style(), units=False).to_numpy().reshape(grid.num_columns, -1).T
    )
    rows = rows[:, np.isfinite(rows[0])]
    if len(rows) < 2 or not rows.size:
        return False
    steps = np.diff(rows)
    in_order = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
    years = ((rows >= 1900) & (rows <= 2100) & (rows % 1 == 0)).all(axis=1)
    even = in_order & np.isclose(steps, steps[:, :1]).all(axis=1) & (rows.shape[1] >= 3)
    long_scale = in_order & (rows.shape[1] >= 8)  # Such as wavelengths.
    return rows[0, :3].tolist() == [0, 1, 2] or any(
        has[0] and has[1:].mean() < 0.5 for has in (years, even, long_scale)
    )
