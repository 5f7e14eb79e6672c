"""One sheet of a workbook, to a table of text cells."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from sgdstudy.data import headers
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import FEWER_ROWS, as_value, listed, override
from sgdstudy.errors import InputError, first_line

CELL_BYTES = 100  # A cell is held by the library, as a Python object and as text.


def read(path: Path, options: FileOptions) -> tuple[pa.Table, list[str]]:
    try:
        with path.open("rb") as stream:
            sheet = _chosen_sheet(CalamineWorkbook.from_filelike(stream), options)
    except CalamineError as error:
        raise InputError(
            f"{options.path} could not be read as a workbook ({first_line(error)}). "
            "Save it again as .xlsx with no password, or set data.format=csv if it is text."
        ) from None
    size = CELL_BYTES * (sheet.total_height + 1) * (sheet.total_width + 1)
    require_memory(f"The cells of {options.path}", size, FEWER_ROWS)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)[options.skip :]
    mark = "," if options.decimal == "comma" else "."
    columns = [pa.array([_text(cell, mark) for cell in column]) for column in zip(*rows, strict=True)]
    grid, titles = headers.without_titles(pa.table(columns, [""] * len(columns)), options)
    if not grid.num_rows:
        raise InputError(f"Sheet {sheet.name!r} of {options.path} has no rows to read. Check data.sheet and data.skip.")
    table, notes = headers.named(grid, titles, options)
    return table, [f"Read the sheet {sheet.name!r}.", *notes]


def _chosen_sheet(book: CalamineWorkbook, options: FileOptions) -> CalamineSheet:
    names = book.sheet_names
    if options.sheet is not None:
        if str(options.sheet) not in names:
            raise InputError(f"data.sheet={options.sheet} is not in {options.path}. Choose from: {listed(names, 30)}.")
        return book.get_sheet_by_name(str(options.sheet), load_merged_cells=False)
    sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise InputError(f"{options.path} has no rows to read. Check data.path.")
    if len(filled) > 1:
        sizes = [f"{sheet.name!r} with {sheet.height} rows" for sheet in filled]
        largest = max(filled, key=lambda sheet: sheet.height)
        raise InputError(
            f"{options.path} has {len(filled)} sheets ({listed(sizes, 30)}), and only one can be read. "
            f"Name it, as in {override('sheet', as_value(largest.name))}"
        )
    return filled[0]


def _text(cell: Any, decimal_mark: str) -> str:
    """The cell as a CSV file would hold it, with every digit of a number."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal_mark)
    return cell.value if isinstance(cell, CellError) else str(cell)
