"""Progress: a bar that estimates a run's time left from its planned cost, and a count of a search's trials."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count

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


@contextmanager
def trial_counter(wanted: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function to call at each trial, with what it is for. A log gets a line for each purpose."""
    console, trials, said = Console(stderr=True, quiet=not wanted, markup=False, highlight=False), count(1), set()
    with console.status("Searching") if wanted and console.is_interactive else nullcontext() as status:

        def show(doing: str) -> None:
            text = f"Searching: {doing}, trial {next(trials)}"
            if status:
                status.update(text)
            elif doing not in said:
                console.print(text)
            said.add(doing)

        yield show
