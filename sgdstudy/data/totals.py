"""A row of sums at the foot of a table, which would be trained on as one huge example."""

import numpy as np
import pyarrow as pa

from sgdstudy.errors import InputError

LABELS = ("total", "totals", "grand total", "sum")
FOOT = 3  # Rows. A mean or a count may follow the sums.
FEWEST_TERMS = 3  # 1 + 2 = 3 is no sign of a total.
ROUNDING = 0.01  # How far the sum of rounded cells may be from their rounded sum, as a share of it.


def refuse(labels: pa.ChunkedArray, columns: list[np.ndarray], rows: np.ndarray) -> None:
    """`labels` is the table's first column, and `rows` are the numbers of the rows that have a target."""
    label = str(labels[-1].as_py())
    if label.lower().rstrip(":") in LABELS and labels.to_pylist().count(label) == 1:
        raise InputError(f"The last row starts with {label!r}, so it looks like a sum of the others. Remove it.")
    for row in rows[-FOOT:]:
        if _adds_up([(column[:row], column[row]) for column in columns if np.isfinite(column[row])]):
            raise InputError(
                f"Data row {row + 1} is the sum of the others above it, column by column, so it looks like a total. "
                "Remove it, or move it to the top if it is an example."
            )


def _adds_up(columns: list[tuple[np.ndarray, float]]) -> bool:
    """Most cells are the sum or the mean of those above, and some sum is too unlike them to be chance."""
    agreeing, telling = 0, False
    for above, cell in columns:
        above = above[np.isfinite(above)]
        total = above.sum()
        is_sum = abs(cell - total) <= ROUNDING * abs(total)
        if is_sum and np.count_nonzero(above) >= FEWEST_TERMS and cell not in above:
            is_exact = np.isclose(cell, total, rtol=1e-9, atol=0) and cell not in range(-9, 10)  # One digit is chance.
            telling |= is_exact or abs(cell) > np.abs(above).max()
        agreeing += is_sum or abs(cell * len(above) - total) <= ROUNDING * abs(total)
    return telling and 2 * agreeing > len(columns)
