"""`load`: open any folder that a command wrote."""

from os import PathLike
from pathlib import Path

from sgdstudy.errors import InputError
from sgdstudy.runs.experiments import Experiments, load_experiments
from sgdstudy.runs.folder import SUMMARY, load_run
from sgdstudy.runs.journal import JOURNAL
from sgdstudy.runs.ownership import MANIFEST, RESULTS, TUNING
from sgdstudy.runs.run import Run
from sgdstudy.runs.sweep import Sweep, load_sweep
from sgdstudy.runs.tuning import Tuning, load_tuning


def load(path: str | PathLike[str]) -> Run | Sweep | Tuning | Experiments:
    """Read the folder of a run, a sweep, a search or experiments."""
    folder = Path(path)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder of a run or of a sweep.")
    if (folder / JOURNAL).exists() and not any((folder / name).exists() for name in (SUMMARY, TUNING)):
        raise InputError(f"The search in {folder} has not finished. The same command on this folder resumes it.")
    readers = {SUMMARY: load_run, MANIFEST: load_sweep, TUNING: load_tuning, RESULTS: load_experiments}
    return next((read for name, read in readers.items() if (folder / name).exists()), load_sweep)(folder)  # type: ignore[return-value]
