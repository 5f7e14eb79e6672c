"""`sgdstudy-report DIR`: build the report of a run or a sweep, finished or not."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sgdstudy.cli.launch import write_utf8
from sgdstudy.errors import InputError

if TYPE_CHECKING:
    from sgdstudy.runs.run import Run
    from sgdstudy.runs.sweep import Sweep


def write_report(result: "Run | Sweep") -> None:
    from sgdstudy.report import pages
    from sgdstudy.runs.ownership import RUNS_TABLE, SWEEP, require_free, write_views
    from sgdstudy.runs.sweep import Sweep

    if isinstance(result, Sweep):
        require_free(result.folder, SWEEP, pages.SWEEP_VIEWS)
        write_views(result.folder, {RUNS_TABLE: result.spreadsheet()})
        pages.write_sweep_report(result)
    elif result.steps.empty:
        raise InputError(f"The run in {result.folder} has saved no step yet. Wait for it, or resume it.")
    else:
        pages.write_run_report(result)


def main() -> None:
    write_utf8()
    parser = argparse.ArgumentParser(description="Build DIR/report.html from a run or a sweep, finished or not.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder of a run or of a sweep")
    folder = parser.parse_args().folder

    from sgdstudy.runs.sweep import load

    try:
        write_report(load(folder))
    except InputError as error:
        sys.exit(f"Error: {error}")
    print(f"Report: {folder / 'report.html'}")
