"""A row of sums at the foot of a table, which would be trained on as one huge example."""

import numpy as np
import pyarrow as pa

from sgdstudy.errors import InputError

LABELS = ("total", "totals", "grand total", "sum")
FOOT = 8  # Rows. A mean, a count and other statistics may follow the sums.
FEWEST_TERMS = 3  # 1 + 2 = 3 is no sign of a total.
ROUNDING = 0.01  # How far the sum of rounded cells may be from their rounded sum, as a share of it.
STANDS_OUT = 2.1  # Over the largest cell. Each term of a doubling series is nearly the sum of those before.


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
    """Half of the cells are the sum or the mean of those above, and some sum is too unlike them to be chance."""
    agreeing, telling = 0, False
    for above, cell in columns:
        above = above[np.isfinite(above)]
        total, largest = above.sum(), np.abs(above).max(initial=0)
        counted_twice = abs(cell) > largest and _is_near(2 * cell, total)  # As under subtotals.
        rows_sum = total / 2 if counted_twice else total
        is_sum = _is_near(cell, rows_sum)
        if is_sum and np.count_nonzero(above) >= FEWEST_TERMS and cell not in above:
            is_exact = np.isclose(cell, rows_sum, rtol=1e-9, atol=0)
            telling |= (is_exact and cell not in range(-9, 10)) or abs(cell) > STANDS_OUT * largest
        agreeing += is_sum or _is_near(cell * len(above), total)
    return telling and agreeing >= max(len(columns) / 2, min(len(columns), 2))


def _is_near(value: float, total: float) -> bool:
    return abs(value - total) <= ROUNDING * abs(total)
