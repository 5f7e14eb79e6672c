"""What a command prints when it ends."""

import os
import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sgdstudy.report import wording
from sgdstudy.report.answer import run_lead
from sgdstudy.report.lead import BAD, DOUBT, GOOD, PLAIN, Lead
from sgdstudy.runs.folder import TENSORBOARD
from sgdstudy.runs.run import Run
from sgdstudy.runs.tuning import Tuning
from sgdstudy.runs.views import REPORT, is_untouched

STYLES = {GOOD: "bold green", PLAIN: "bold", DOUBT: "bold yellow", BAD: "bold red"}
MOST_ROWS = 16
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
    print_table(table)


def print_table(table: Table) -> None:
    for line in console.render_lines(table, pad=False):  # Without the padding that a table ends lines with.
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def print_links(folder: Path, events: Path) -> None:
    """Unwrapped, so that they can be copied."""
    link = f"Report: {shown(folder / REPORT)}" if is_untouched(folder, REPORT) else f"Folder: {shown(folder)}"
    console.print(f"\n{link}", soft_wrap=True)
    if any(events.rglob("events.out.*")):
        console.print(f"Curves: {wording.view_command(shown(events))}", soft_wrap=True)


def print_lead(title: str, lead: Lead) -> None:
    console.print(title, style="bold")
    console.print(Text.assemble((f"{lead.verdict}.", STYLES[lead.tone]), " ", lead.sentence))
    for alert in lead.alerts:
        console.print(alert, style=STYLES[BAD])
    console.print()


def print_summary(run: Run) -> None:
    """In the report's order."""
    print_lead(wording.headline(run), lead := run_lead(run))
    tiles = [
        (tile.label, f"{tile.value}. {tile.note[:1].upper()}{tile.note[1:]}".rstrip(". ") + ".") for tile in lead.tiles
    ]
    print_rows([*tiles, ("", ""), *wording.setting(run), *wording.facts(run)])
    if run.folder:
        print_links(run.folder, run.folder / TENSORBOARD)


def print_tuning(found: Tuning) -> None:
    from sgdstudy.report import tuning  # It needs Matplotlib, which a run with no report does not wait for.

    print_lead(tuning.title(found), lead := tuning.lead(found))
    header, *rows = tuning.table(found)
    table = Table(*header, box=None, pad_edge=False)
    for row in rows[:MOST_ROWS]:
        table.add_row(*(Text(getattr(cell, "text", cell)) for cell in row))
    print_table(table)
    if found.folder:
        print_links(found.folder, found.folder / TENSORBOARD)
    console.print(f"\nThe report has each row's command. To run the best:\n{lead.command}", soft_wrap=True)
