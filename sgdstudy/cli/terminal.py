"""What a command prints when a run ends."""

import os
import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sgdstudy.report import wording
from sgdstudy.runs.folder import TENSORBOARD
from sgdstudy.runs.ownership import REPORT, is_ours
from sgdstudy.runs.run import Run

console = Console(markup=False, highlight=False, emoji=False, width=None if os.isatty(1) else 120)


def shown(path: Path) -> str:
    """A path as short as it can be typed."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def print_rows(rows: list[tuple[str, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    for line in console.render_lines(table, pad=False):  # Without the padding that a table ends lines with.
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def print_links(folder: Path, events: Path) -> None:
    """Unwrapped, so that they can be copied."""
    link = f"Report: {shown(folder / REPORT)}" if is_ours(folder, REPORT) else f"Folder: {shown(folder)}"
    console.print(f"\n{link}", soft_wrap=True)
    if any(events.rglob("events.out.*")):
        console.print(f"Curves: {wording.view_command(shown(events))}", soft_wrap=True)


def print_summary(run: Run) -> None:
    console.print(wording.headline(run), style="bold")
    print_rows([*wording.setting(run), *wording.results(run)])
    if run.folder:
        print_links(run.folder, run.folder / TENSORBOARD)
    if facts := wording.facts(run):
        console.print()
        print_rows(facts)
