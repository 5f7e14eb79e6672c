"""Weka's ARFF, dense or sparse, to a table."""

import re
from pathlib import Path

import arff
import pyarrow as pa

from sgdstudy.data.columns import Table
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import FEWER_ROWS
from sgdstudy.errors import InputError

CELL_BYTES = 40  # A cell is held as a Python object, then in the table.
QUOTED = r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
ATTRIBUTE = re.compile(rf"(?i)@attribute\s+(?:{QUOTED}|([^\s{{]+))\s*(?:{{(.*)}}|(\w+).*)")
COMMENT = re.compile(QUOTED + r"|(?<![^\s,}])%.*|%(?![,}]|$).*")  # The sign that ends a value such as 5% is none.
SEPARATOR = re.compile(QUOTED + r"|\s*,\s*|\s+")
NOT_PLAIN = re.compile(r"[\s%@{]|,$")
# The library cuts the fraction off an `integer`, which ARFF defines as any number, and knows no `date`.
RETYPED = {"integer": "numeric", "date": "string"}
RULES = {
    arff.BadAttributeType: "an attribute must be numeric, nominal, string or date, and not relational",
    arff.BadAttributeName: "each attribute needs a name of its own",
    arff.BadDataFormat: "a row needs one value for each attribute, and no weight",
    arff.BadNominalValue: "a nominal value must be one that its attribute lists",
    arff.BadNumericalValue: "a numeric value must be a number or ?",
}
LAYOUT = "it needs @relation, @attribute lines and @data, with quotes around any name or value that holds a space"


def read(path: Path, options: FileOptions) -> Table:
    lines = [line.strip() for line in path.read_text(encoding="utf-8").split("\n")]
    width = sum(line[:10].lower() == "@attribute" for line in lines)
    require_memory(f"The cells of {options.path}", CELL_BYTES * (len(lines) - width) * width, FEWER_ROWS)
    try:
        content = arff.load(_plain(line, width) if NOT_PLAIN.search(line) else line for line in lines)
    except arff.ArffException as error:
        raise InputError(
            f"{options.path} could not be read as ARFF at line {error.line} ({lines[error.line - 1][:80]!r}): "
            f"{RULES.get(type(error), LAYOUT)}. Correct that line, or save the table as CSV."
        ) from None
    names = [name for name, _ in content["attributes"]]
    columns = [pa.array([row[position] for row in content["data"]]) for position in range(len(names))]
    nominal = {position for position, (_, kind) in enumerate(content["attributes"]) if isinstance(kind, list)}
    return Table(pa.table(columns, names), nominal=nominal)


def _plain(line: str, width: int) -> str:
    """The line in the one spelling that the library knows: no comment or range, and single commas between values."""
    line = COMMENT.sub(r"\1", line).strip() if "%" in line else line
    if declared := ATTRIBUTE.fullmatch(line):
        quoted, bare, values, kind = declared.groups()
        kind = RETYPED.get(kind.lower(), kind) if kind else "{" + _with_commas(values.strip()).rstrip(",") + "}"
        return f"@attribute {quoted or bare} {kind}"
    if line.startswith("@"):
        return re.sub(r"(?i)^@relation\s.*", "@relation table", line)
    if line.startswith("{"):
        return re.sub(r",?\s*}[\s,]*$", "}", line)
    line = _with_commas(line)
    # A comma at the end stands for an empty cell only in a row that would be short without it.
    return line.rstrip(",") if re.sub(QUOTED, "", line.rstrip(",")).count(",") == width - 1 else line


def _with_commas(values: str) -> str:
    return SEPARATOR.sub(lambda found: found[1] or ",", values)
