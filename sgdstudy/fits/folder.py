"""The folder of a user's own fit, which is held from its first step to its last."""

from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.runs import disk, ownership
from sgdstudy.runs import folder as files
from sgdstudy.runs.record import Record
from sgdstudy.runs.run import Run
from sgdstudy.runs.summary import INTERRUPTED, OWN_LOOP
from sgdstudy.runs.views import FIGURES, REPORT

CHARTS = ("loss", "grad_norm_sq", "variance", "noise_scale", "lr", "variance_shares")
VIEWS = (REPORT, *(f"{FIGURES}/{name}.pdf" for name in CHARTS))
COMPARED = ("batch_loss", "batch_grad_norm_sq", "variance_estimate")


class FitFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).absolute()
        ownership.require_free(self.path, ownership.RUN, VIEWS)
        self._held = ExitStack()
        self._held.enter_context(disk.claim(self.path))

    def release(self) -> None:
        self._held.close()

    def continued(self, step: int, record: Record | None, model: str) -> Record | None:
        """The rows before `step`: those of `record`, or else the folder's. Only the fit that it holds may go on."""
        try:
            if not ownership.has_rows(self.path):
                return record
            stored = files.load_run(self.path)
            config = stored.info.config
            same = step > 0 and config.loop == OWN_LOOP and config.problem["name"] == model
            if not (same and (record is None or begins_alike(stored, record, step))):
                raise InputError(f"{self.path} holds another run. Choose another folder, or resume that run.")
            if stored.status != INTERRUPTED and config.steps > step:
                raise InputError(
                    f"{self.path} holds a run that ended at step {config.steps:,}, and to go on from step {step:,} "
                    "would cut it. Choose another folder, or resume from its last checkpoint."
                )
        except InputError:
            self.release()
            raise
        if record is None:
            table = stored.steps.drop(columns=["step", "samples"]).dropna(axis="columns", how="all")
            record = Record.of_columns({name: table[name][: step + 1] for name in table})
        return record

    def save(self, run: Run) -> None:
        """It counts as ended only once its views are written too."""
        if len(run.steps):
            files.save(Run(run.steps, run.seeds, replace(run.info, status=INTERRUPTED)), self.path)

    def publish(self, run: Run) -> None:
        from sgdstudy.report.layout import write_page  # Only a report needs Matplotlib, Jinja and TensorBoard.
        from sgdstudy.report.own_fit import own_page
        from sgdstudy.runs.tensorboard import TensorBoard

        if not len(run.steps):
            return
        self.save(run)
        board = TensorBoard(self.path / files.TENSORBOARD, run.info.config.problem["name"])
        known = run.steps.dropna(axis="columns", how="all")
        board.log_table(known["step"].to_numpy(), {name: known[name].to_numpy() for name in known})
        board.log_figures(write_page(self.path, own_page(run)))
        disk.write_json(self.path / files.SUMMARY, run.summary)


def begins_alike(stored: Run, record: Record, step: int) -> bool:
    rows = min(len(stored.steps) - 1, step, record.rows)
    names = [name for name in COMPARED if name in record.columns]
    alike = [np.array_equal(stored.steps[name][:rows], record.columns[name][:rows], equal_nan=True) for name in names]
    return bool(rows and alike and all(alike))
