"""A table of any format, to features and a target. The options about columns and values apply here, once."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sgdstudy.data import cells, columns, refusals, row_labels, totals
from sgdstudy.data.arrays import classes_of, could_be_classes
from sgdstudy.data.columns import Column, Table
from sgdstudy.data.dataset import Source
from sgdstudy.data.memory import require_memory
from sgdstudy.data.options import FileOptions
from sgdstudy.data.refusals import Refusal
from sgdstudy.data.wording import listed
from sgdstudy.errors import InputError

Block = tuple[np.ndarray, int]  # A column's numbers and 0, or each row's category and how many there are.


def encode(table: Table, options: FileOptions, classify: bool) -> Source:
    """Rows with no target are dropped. Empty numbers become NaN; an empty category is a category."""
    names = table.names
    if not names:
        raise InputError(f"{options.path} has no columns. Check data.path.")
    asked = {_position("categorical", key, names) for key in options.categorical}
    categorical = asked | set(table.nominal)
    dropped = {_position("drop", key, names) for key in options.drop} | (row_labels.positions(table.cells) - asked)
    kept = [position for position in range(len(names)) if position not in dropped]
    where = max(kept, default=0) if options.target is None else _position("target", options.target, names)
    chosen = [columns.select(table, i, options.missing) for i in [where, *(other for other in kept if other != where)]]
    text = [column.values for column in chosen if column.is_text and column.position not in categorical]
    style = cells.Style(options.decimal, grouped=True) if options.decimal else cells.style_of(text, table.european)
    codes = cells.numbers(pa.chunked_array([options.missing], pa.string()), cells.Style(), units=False).to_numpy()
    # A class such as 5% is a label, and no amount.
    target = columns.parsed(chosen[0], style, codes, units=not classify)
    inputs = [columns.parsed(column, style, codes, units=True) for column in chosen[1:]]
    inputs = [column for column in inputs if column.filled]
    labelled = target.values.is_valid().to_numpy()
    if not inputs or not labelled.any():
        raise InputError(
            f"{options.path} has {labelled.sum()} rows with a target in {target.label}, and {len(inputs)} "
            "other columns with values. It needs one of each: check data.target and data.drop."
        )
    used = sorted([target, *inputs], key=lambda column: column.position)
    totals.refuse(used[0].values, [column.numbers for column in used], np.flatnonzero(labelled))
    notes = [f"{labelled.sum()} rows × {len(inputs)} features; the target is {target.label}.", *table.notes]
    if unused := sorted(set(range(len(names))) - {column.position for column in used}):
        notes.append(f"Left out columns: {listed([names[i] or str(i) for i in unused])}.")
    if not labelled.all():
        notes.append(f"Dropped {np.sum(~labelled)} rows with no target.")
    if style.decimal == "comma":
        notes.append("Read commas as decimal marks.")

    y = _target(target, classify, where in categorical)
    features = [_feature(column, asked, table, labelled, notes) for column in inputs]
    refused = [feature for feature in features if isinstance(feature, Refusal)]
    if isinstance(y, Refusal):
        raise refusals.together([*refused, y], options)
    if refused:
        refused += _unfit_classes(target, y[labelled][: options.rows]) if classify else []
        raise refusals.together(refused, options)
    X = _assemble([feature for feature in features if not isinstance(feature, Refusal)])
    declare = refusals.listing("categorical", options.categorical, [target.key])
    return Source(X, y[labelled], tuple(notes), has_gaps=True, declare_classes=declare)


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


def _target(column: Column, classify: bool, declared: bool) -> np.ndarray | Refusal:
    if pa.types.is_nested(column.values.type):
        return refusals.of_target(refusals.nested(column), column, classify)
    if not (classify and declared):
        if column.is_numeric:
            return column.numbers
        if not classify or columns.looks_numeric(column, columns.NUMBER_FIRST):
            return refusals.of_target(refusals.not_numbers(column), column, classify)
    return column.values.cast(pa.large_string()).to_numpy()


def _unfit_classes(column: Column, y: np.ndarray) -> list[Refusal]:
    """What the loader would say of the target next, so that it is said with the other refusals."""
    try:
        classes_of(y.astype(str) if y.dtype == object else y)
    except InputError as error:
        return [Refusal(str(error), "categorical", (column.key,)) if could_be_classes(y) else Refusal(str(error))]
    return []


def _feature(column: Column, asked: set[int], table: Table, rows: np.ndarray, notes: list[str]) -> Block | Refusal:
    if pa.types.is_nested(column.values.type):
        return refusals.nested(column)
    if column.position not in asked:
        is_nominal = column.position in table.nominal
        if not is_nominal and column.is_numeric:
            _describe_numbers(column, rows, notes)
            return column.numbers[rows], 0
        if not is_nominal and columns.looks_numeric(column):
            return refusals.not_numbers(column)
        if columns.looks_like_identifier(column, math.inf if is_nominal else columns.MOST_CATEGORIES):
            return refusals.identifier(column)
    codes, levels = columns.as_categories(column)
    notes.append(f"Encoded {column.label} as {len(levels)} columns of 0 and 1: {listed(levels)}.")
    return codes[rows], len(levels)


def _describe_numbers(column: Column, rows: np.ndarray, notes: list[str]) -> None:
    numbers = column.numbers
    if gaps := np.isnan(numbers[rows]).sum():
        notes.append(f"Filled {gaps} empty cells of {column.label} with the training rows' median.")
    if len(numbers) > columns.FEW_CATEGORIES and numbers[0] in (0, 1) and np.all(np.diff(numbers) == 1):
        notes.append(f"Kept {column.label}, which counts the rows; list it in data.drop to leave it out.")


def _assemble(blocks: list[Block]) -> np.ndarray:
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
