"""Weka's ARFF, dense or sparse, to a table."""

import re
from pathlib import Path

import arff
import pyarrow as pa

from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import FEWER_ROWS
from sgdstudy.errors import InputError

CELL_BYTES = 40  # A cell is held as a Python object, then in the table.
ATTRIBUTE = r"""(?i)^(\s*@attribute)\s+('[^']*'|"[^"]*"|\S+)\s+"""
# The library cuts the fraction off an `integer`, which ARFF defines as any number, and knows no `date`.
RETYPED = {
    re.compile(ATTRIBUTE + r"integer\b.*"): r"\1 \2 numeric",
    re.compile(ATTRIBUTE + r"date\b.*"): r"\1 \2 string",
}
RULES = {
    arff.BadAttributeType: "an attribute must be numeric, nominal, string or date, and not relational",
    arff.BadAttributeName: "each attribute needs a name of its own",
    arff.BadDataFormat: "a row needs one value for each attribute, and no weight",
    arff.BadNominalValue: "a nominal value must be one that its attribute lists",
    arff.BadNumericalValue: "a numeric value must be a number or ?",
}
LAYOUT = "it needs @relation, @attribute lines and @data, with quotes around any name or value that holds a space"


def read(path: Path, options: FileOptions) -> tuple[pa.Table, set[int]]:
    """The table, and the positions of the attributes that the file declares as categories."""
    lines = [_retyped(line) for line in path.read_text(encoding="utf-8").split("\n")]
    width = sum(line.lstrip().lower().startswith("@attribute") for line in lines)
    require_memory(f"The cells of {options.path}", CELL_BYTES * (len(lines) - width) * width, FEWER_ROWS)
    try:
        content = arff.load(lines)
    except arff.ArffException as error:
        raise InputError(
            f"{options.path} could not be read as ARFF at line {error.line} ({lines[error.line - 1][:80]!r}): "
            f"{RULES.get(type(error), LAYOUT)}. Correct that line, or save the table as CSV."
        ) from None
    names = [name for name, _ in content["attributes"]]
    columns = [pa.array([row[position] for row in content["data"]]) for position in range(len(names))]
    nominal = {position for position, (_, kind) in enumerate(content["attributes"]) if isinstance(kind, list)}
    return pa.table(columns, names), nominal


def _retyped(line: str) -> str:
    for declaration, replacement in RETYPED.items():
        line = declaration.sub(replacement, line)
    return line
