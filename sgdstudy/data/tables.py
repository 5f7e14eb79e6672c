"""A table with named columns, to features and a target."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sgdstudy.data import cells, columns
from sgdstudy.data.columns import Column
from sgdstudy.data.dataset import Source
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError


def encode(table: pa.Table, options: FileOptions, classify: bool, notes: list[str]) -> Source:
    """Rows with no target are dropped. Empty numbers become NaN; an empty category is a category."""
    if not (names := table.column_names):
        raise InputError(f"{options.path} has no columns. Check data.path.")
    categorical = {_position("categorical", key, names) for key in options.categorical}
    dropped = {_position("drop", key, names) for key in options.drop}
    kept = [position for position in range(len(names)) if position not in dropped]
    where = max(kept, default=0) if options.target is None else _position("target", options.target, names)
    if where != 0 and names[0] in ("", "Unnamed: 0"):  # As pandas and R save their row labels.
        dropped.add(0)
    target, *inputs = (
        columns.typed(names[position], position, table.column(position), options.missing)
        for position in [where, *(other for other in kept if other != where and other not in dropped)]
    )
    dropped |= {column.position for column in inputs if column.values.null_count == table.num_rows}
    inputs = [column for column in inputs if column.position not in dropped]
    labelled = target.values.is_valid().to_numpy()
    if not inputs or not labelled.any():
        raise InputError(
            f"{options.path} has {labelled.sum()} rows with a target in {target.label}, and {len(inputs)} "
            "other columns with values. It needs one of each: check data.target and data.drop."
        )
    _refuse_totals([target, *inputs])
    notes = [f"{labelled.sum()} rows × {len(inputs)} features; the target is {target.label}.", *notes]
    if dropped:
        notes.append(f"Left out columns: {listed([names[i] or str(i) for i in sorted(dropped)])}.")
    if not labelled.all():
        notes.append(f"Dropped {np.sum(~labelled)} rows with no target.")

    text = [c.values for c in [target, *inputs] if c.is_text and c.position not in categorical]
    decimal = options.decimal or ("comma" if cells.uses_decimal_commas(text) else "point")
    if decimal == "comma":
        notes.append("Read commas as decimal marks.")
    style = (decimal, options.decimal is not None)
    y = _target(target, style, classify, where in categorical)
    blocks = [_feature(column, style, column.position in categorical, labelled, notes) for column in inputs]
    return Source(_assemble(blocks), y[labelled], tuple(notes), has_gaps=True)


def _position(option: str, key: str | int, names: Sequence[str]) -> int:
    """Text is a column's name. A number is its position, or its name where there is no such position."""
    if isinstance(key, int) and -len(names) <= key < len(names):
        return key % len(names)
    found = [position for position, name in enumerate(names) if name == str(key)]
    if len(found) != 1:
        raise InputError(
            f"data.{option}={key} names {len(found) or 'none'} of the columns ({listed(names, 30)}). "
            f"Give one column's name, or a position from 0 to {len(names) - 1}."
        )
    return found[0]


def _refuse_totals(table: list[Column]) -> None:
    first = min(table, key=lambda column: column.position).values
    cell = str(first[-1].as_py())
    if cell.lower().rstrip(":") in ("total", "totals", "grand total", "sum") and first.to_pylist().count(cell) == 1:
        raise InputError(f"The last row starts with {cell!r}, so it looks like a sum of the others. Remove it.")


def _target(column: Column, style: tuple[str, bool], classify: bool, declared: bool) -> np.ndarray:
    if not (classify and declared) and (numbers := columns.as_numbers(column, *style)) is not None:
        return numbers
    if not classify:
        way_out = "Regression needs a numeric target: use problem=logistic, or pick another data.target."
        raise columns.not_numbers(column, *style, way_out)
    if not declared and columns.looks_numeric(column, columns.NUMBER_FIRST):
        raise columns.not_numbers(column, *style, f"If it is a class, set data.categorical=[{column.key}].")
    return column.values.cast(pa.large_string()).to_numpy()


def _feature(
    column: Column, style: tuple[str, bool], declared: bool, rows: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, int]:
    """The numbers and 0, or each row's category and how many there are."""
    if not declared and (numbers := columns.as_numbers(column, *style)) is not None:
        if gaps := np.isnan(numbers[rows]).sum():
            notes.append(f"Filled {gaps} empty cells of {column.label} with the training rows' median.")
        if len(numbers) > columns.FEW_CATEGORIES and numbers[0] in (0, 1) and np.all(np.diff(numbers) == 1):
            notes.append(f"Kept {column.label}, which counts the rows; data.drop=[{column.key}] leaves it out.")
        return numbers[rows], 0
    if not declared and columns.looks_numeric(column):
        way_out = f"If the column is not numeric, set data.categorical=[{column.key}] or data.drop=[{column.key}]."
        raise columns.not_numbers(column, *style, way_out)
    codes, levels = columns.as_categories(column, declared)
    notes.append(f"Encoded {column.label} as {len(levels)} columns of 0 and 1: {listed(levels)}.")
    return codes[rows], len(levels)


def _assemble(blocks: list[tuple[np.ndarray, int]]) -> np.ndarray:
    n, d = len(blocks[0][0]), sum(max(1, levels) for _, levels in blocks)
    require_memory(f"The encoded table of {n} × {d}", 8 * n * d, "Leave out columns with data.drop.")
    X, start = np.zeros((n, d), order="F"), 0
    for values, levels in blocks:
        if levels:
            X[np.arange(n), start + values] = 1
        else:
            X[:, start] = values
        start += max(1, levels)
    return X
