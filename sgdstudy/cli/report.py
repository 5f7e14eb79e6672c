"""`sgdstudy-report DIR`: build the report of a run or a sweep, finished or not."""

import argparse
import sys
from pathlib import Path
from typing import Any

from sgdstudy.cli.launch import write_utf8
from sgdstudy.errors import InputError


def write_report(result: Any) -> None:
    from sgdstudy.report import pages, sweep_page
    from sgdstudy.report.tuning import write_tuning_report
    from sgdstudy.runs.experiments import Experiments
    from sgdstudy.runs.ownership import RUNS_TABLE, SWEEP, require_free
    from sgdstudy.runs.sweep import Sweep
    from sgdstudy.runs.tuning import Tuning
    from sgdstudy.runs.views import write_views

    if isinstance(result, Experiments):
        raise InputError(f"{result.folder} holds experiments, which keep no runs. Run reproduce.py again instead.")
    if isinstance(result, Tuning):
        write_tuning_report(result)
    elif isinstance(result, Sweep):
        require_free(result.folder, SWEEP)
        write_views(result.folder, {RUNS_TABLE: result.spreadsheet()})
        sweep_page.write_sweep_report(result)
    elif result.steps.empty:
        raise InputError(f"The run in {result.folder} has saved no step yet. Wait for it, or resume it.")
    else:
        pages.write_run_report(result)


def main() -> None:
    write_utf8()
    parser = argparse.ArgumentParser(description="Build DIR/report.html from a run or a sweep, finished or not.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder of a run or of a sweep")
    folder = parser.parse_args().folder

    from sgdstudy.runs.loading import load

    try:
        write_report(load(folder))
    except InputError as error:
        sys.exit(f"Error: {error}")
    print(f"Report: {folder / 'report.html'}")
