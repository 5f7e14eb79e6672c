"""One sheet of a workbook, to a table."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from sgdstudy.data import headers, memory
from sgdstudy.data.columns import Table
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import as_value, listed, override
from sgdstudy.errors import InputError

SCRIPT = Path(__file__).with_name("sheet_cells.py")
LEAST_BUDGET = 400_000_000  # Bytes.
GROWTH = 200  # Bytes in memory for each byte of the file. A sheet of numbers takes about 20.


def read(path: Path, options: FileOptions) -> Table:
    budget = int(min(LEAST_BUDGET + GROWTH * path.stat().st_size, memory.total_memory() / 4))
    wanted = "" if options.sheet is None else str(options.sheet)
    mark = "," if options.decimal == "comma" else "."
    request = json.dumps({"path": str(path), "wanted": wanted, "decimal_mark": mark, "budget": budget})
    environment = os.environ | {"RUST_BACKTRACE": "0"}  # Printing one with no memory left never ends.
    done = subprocess.run([sys.executable, "-P", SCRIPT, request], capture_output=True, text=True, env=environment)
    if done.returncode < 0 or "MemoryError" in done.stderr or "Cell limit" in done.stderr:
        raise InputError(
            f"{path} needs over {budget / 1e9:,.1f} GB, and a workbook may take {LEAST_BUDGET / 1e9} GB plus {GROWTH} "
            "times its size, up to a quarter of memory. Delete any cell far from the table and any long text that "
            "many rows repeat, name the table's sheet with data.sheet, or save it as CSV."
        )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"{path} could not be read as a workbook ({cause}). "
            "Save it again as .xlsx with no password, or set data.format=csv if it is text."
        )
    book = json.loads(done.stdout)
    names, heights = listed([repr(name) for name in book["names"]], 30), book["heights"]
    if wanted and wanted not in book["names"]:
        raise InputError(f"data.sheet={wanted} is not in {path}. Choose from: {names}.")
    if len(heights) > 1:
        raise InputError(
            f"{path} has cells on several of its sheets ({names}), and only one can be read. "
            f"Name it, as in {override('sheet', as_value(max(heights, key=heights.get)))}"
        )
    columns = [pa.array(column[options.skip :], pa.string()) for column in book["columns"]]
    table = headers.named(pa.table(columns, [""] * len(columns)), options)
    return replace(table, notes=[f"Read the sheet {next(iter(heights))!r}.", *table.notes])
