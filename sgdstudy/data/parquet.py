"""Parquet, to a table."""

from pathlib import Path

from pyarrow.parquet import ParquetFile

from sgdstudy.data.columns import Table
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import FEWER_ROWS, listed


def read(path: Path, options: FileOptions) -> Table:
    with path.open("rb") as stream:
        file = ParquetFile(stream)
        require_memory(str(path), 8 * file.metadata.num_rows * file.metadata.num_columns, FEWER_ROWS)
        table = file.read()
    saved = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in saved if name in table.column_names and name != options.target]
    return Table(table.drop_columns(index), [f"Left out pandas' index: {listed(index)}."] if index else [])
