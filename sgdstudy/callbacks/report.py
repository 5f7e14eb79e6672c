"""`Report` makes a user's own fit a run, with the folder and report of any other."""

from os import PathLike

from lightning.pytorch import Callback, LightningModule, Trainer

from sgdstudy.callbacks.own_fit import OwnFit, own_fit
from sgdstudy.runs.run import Run


class Report(Callback):
    """Beside the meters: writes what they measure to the folder `out`, which by default is `trainer.log_dir`."""

    on_train_batch_start = on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = on_train_batch_end = None  # type: ignore[assignment]

    def __init__(self, out: str | PathLike[str] | None = None) -> None:
        self.out = out
        self._fit: OwnFit | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._fit = own_fit(trainer, module)
            self._fit.reports, self._fit.out = True, self.out

    @property
    def run(self) -> Run | None:
        """The latest fit, as `load` gives it."""
        return self._fit.watcher.run if self._fit and hasattr(self._fit, "watcher") else None
