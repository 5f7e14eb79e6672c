"""A script that prints one sheet of a workbook as JSON, within a budget of memory.

The library builds a whole sheet before its size is known, and aborts if memory runs out. So it gets a process of
its own, which imports nothing from this package and starts at once.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, MergedCellsNotSupported

CELL_BYTES = 100  # A cell is held by the library, as a Python object and as text.
CHARACTER_BYTES = 8  # Text is copied several times on its way to the table.
ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

Range = tuple[tuple[int, int], tuple[int, int]]  # The row and column of its first cell, and of its last.


def read(path: str, wanted: str, decimal_mark: str, budget: int) -> dict[str, Any]:
    """The sheets' names, the heights of those that were opened, and the columns if there is one sheet to read."""
    with open(path, "rb") as stream:
        book = CalamineWorkbook.from_filelike(stream)
    sheets: dict[str, tuple[CalamineSheet, list[Range]]] = {}
    for name in book.sheet_names:
        if wanted in ("", name) and len(sheets) < 2:
            try:
                sheet = book.get_sheet_by_name(name, load_merged_cells=True)
                ranges = sheet.merged_cell_ranges
            except MergedCellsNotSupported:
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
                ranges = list(_ods_ranges(path, name))
            if CELL_BYTES * (sheet.total_height + 1) * (sheet.total_width + 1) > budget:
                raise MemoryError
            if sheet.height:
                sheets[name] = sheet, ranges
    rows: list[list[Any]] = []
    if len(sheets) == 1:
        [(sheet, ranges)] = sheets.values()
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        _spread(rows, ranges)
    columns = [[_text(cell, decimal_mark) for cell in column] for column in zip(*rows, strict=True)]
    if CHARACTER_BYTES * sum(len("".join(column)) for column in columns) > budget:
        raise MemoryError
    heights = {name: sheet.height for name, (sheet, _) in sheets.items()}
    return {"names": book.sheet_names, "heights": heights, "columns": columns}


def _ods_ranges(path: str, name: str) -> Iterator[Range]:
    """The library reads merged ranges from every other format."""
    import zipfile
    from xml.etree import ElementTree

    sheet, row = None, 0
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if event == "start" and element.tag == ODS + "table":
                sheet = element.get(ODS + "name")
            elif event == "end" and element.tag == ODS + "table-row" and sheet == name:
                column = 0
                for cell in element:
                    down, across = (int(cell.get(f"{ODS}number-{axis}-spanned", 1)) for axis in ("rows", "columns"))
                    if down * across > 1:
                        yield (row, column), (row + down - 1, column + across - 1)
                    column += int(cell.get(ODS + "number-columns-repeated", 1))
                row += int(element.get(ODS + "number-rows-repeated", 1))
                element.clear()


def _spread(rows: list[list[Any]], ranges: list[Range]) -> None:
    """Give a merged range's value to its cells, in the rows and columns that hold something else.

    A range that only makes a title wide, or a row tall, adds no cells.
    """
    if not ranges:
        return
    counts = [len(row) - row.count("") for row in rows]
    used = [position for position, column in enumerate(zip(*rows, strict=True)) if column.count("") < len(column)]
    for (top, left), (bottom, right) in ranges:
        for number, row in enumerate(rows[top : bottom + 1], top):
            for position in used:
                if left <= position <= right and counts[number] > (number == top):
                    row[position] = rows[top][left]


def _text(cell: Any, decimal_mark: str) -> str:
    """The cell as a CSV file would hold it, with every digit of a number."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal_mark)
    return cell.value if isinstance(cell, CellError) else str(cell)


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (request["budget"], request["budget"]))
    try:
        print(json.dumps(read(**request)))
    except CalamineError as error:
        sys.exit(str(error))
