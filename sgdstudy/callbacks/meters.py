"""The three meters, as Lightning callbacks."""

from collections.abc import Iterable

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from sgdstudy.callbacks.own_fit import join
from sgdstudy.runs.gauges import GapGauge, Gauge, NormGauge, VarianceGauge
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder
from sgdstudy.runs.run import Run


class Meter(Gauge, Callback):
    """Logs its metrics at every optimiser step, and keeps them in `history[name][step]`.

    Given a `loader` over the training set, it adds exact values every `every` steps and at the end.
    """

    method = "none"  # How the variance was last estimated in a user's module.
    recorder: Recorder | None = None

    # Lightning skips a hook that is None, and would spend microseconds on each empty one at every step.
    on_train_batch_start = on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = on_train_batch_end = None  # type: ignore[assignment]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            join(trainer, module, self)

    def follow(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._history: dict[str, dict[int, float]] = {}
        self._rows = 0  # Of the record, that are in the history.

    @property
    def history(self) -> dict[str, dict[int, float]]:
        """Each metric's values by step, in the latest fit. With many seeds they are means."""
        if self.recorder is None:
            return {}
        if self.recorder.refresh:
            self.recorder.refresh()
        record = self.recorder.record
        for name in self.recorder.names.keys() & set(self.names):
            values = record.column(name)[self._rows : record.rows]
            if len(known := np.flatnonzero(~np.isnan(values))):
                pairs = zip((self._rows + known).tolist(), values[known].tolist(), strict=True)
                self._history.setdefault(name, {}).update(pairs)
        self._rows = max(record.rows - 1, 0)  # The last row gains its update if the fit goes on.
        return self._history


class GradientNorm(Meter, NormGauge):
    """‖g‖² of the batch gradient before clipping, and ‖∇F‖² on the full data."""


class GradientVariance(Meter, VarianceGauge):
    """The variance V of one sample's gradient, and the noise scale. `method` says how V was estimated."""


class Suboptimality(Meter, GapGauge):
    """The loss, and its gap to the least value `f_star`."""


def replay_history(run: Run, callbacks: Iterable[Callback]) -> None:
    """Give each meter the history of a run that is already finished."""
    recorder = Recorder(Record(run.info.config.seeds, len(run.steps)))
    recorder.record.restore(run, len(run.steps), {})
    recorder.names = {name: name for name in recorder.record.columns}
    for meter in callbacks:
        if isinstance(meter, Meter):
            meter.follow(recorder)
