"""A progress bar that counts SGD steps, and estimates the time left from their planned cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(cost: np.ndarray, rows: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with the number of rows that are done."""
    if not wanted or not (console := Console(stderr=True)).is_interactive:
        yield lambda rows: None
        return
    work, steps = np.concatenate([[0], np.cumsum(cost)]), len(cost) - 1
    columns = [
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    ]
    bar = progress.Progress(*columns, "left", console=console, transient=True, refresh_per_second=4)  # type: ignore[arg-type]
    task = bar.add_task("", total=work[-1])

    def show(rows: int) -> None:
        bar.update(task, description=f"step {min(rows, steps):,} of {steps:,}", completed=work[rows])

    show(rows)
    with bar:
        yield show
