"""`Monitor`: the three meters for any PyTorch loop."""

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn

from sgdstudy.errors import InputError, NotExact, require_integer
from sgdstudy.fits.folder import FitFolder
from sgdstudy.fits.summary import as_run
from sgdstudy.metrics import PART_PREFIX, VARIANCE
from sgdstudy.per_sample.gradients import flatten, norm_sq, widest
from sgdstudy.probe import setups
from sgdstudy.probe.full_data import Copy, Evaluate, full_data
from sgdstudy.probe.loaders import Reader
from sgdstudy.probe.methods import NONE
from sgdstudy.probe.watcher import SPARSE, Watcher
from sgdstudy.readings import Readings, noise_scale
from sgdstudy.runs.gauges import EVERY, GapGauge, Gauge, NormGauge, VarianceGauge
from sgdstudy.runs.record import Record
from sgdstudy.runs.recorder import Recorder
from sgdstudy.runs.run import Run

BLOCK = 100  # Values come from the device after so many steps.
SAVE_EVERY = 60.0
LEAST_LOSS_SCALE = 1024


def require_no_loss_scale(weight: float) -> None:
    """A `GradScaler` starts at 65,536, and a loop divides that by its few micro-batches."""
    if weight >= LEAST_LOSS_SCALE and abs(65536 / weight - round(65536 / weight)) < 1e-3:
        raise InputError(
            f"The loss is multiplied by {weight:g} after watch. If a GradScaler does that, give it to the Monitor "
            "as scaler=. If not, multiply before watch."
        )


class Monitor(Watcher):
    """Measures the gradient's norm and variance at each step of a loop, which it only watches.

        with Monitor(model, optimizer, out="my-run") as monitor:
            for batch in loader:
                loss = loss_of(model, batch)
                monitor.watch(loss, batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    docs/callbacks.md describes the arguments. `meters` and `record` are for adapters, which have their own.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        out: str | PathLike[str] | None = None,
        *,
        scaler: Any = None,
        evaluate: Evaluate | None = None,
        loader: Iterable[Any] | None = None,
        every: int = EVERY,
        f_star: float = 0.0,
        start: int = 0,
        meters: Sequence[Gauge] | None = None,
        record: Record | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not hasattr(optimizer, "param_groups"):
            raise InputError(f"Monitor got {model!r:.40} and {optimizer!r:.40}. Give the model, then its optimiser.")
        if loader is not None and evaluate is None:
            raise InputError("loader= needs evaluate=, a function of (model, batch) that returns the loss.")
        if meters is None:
            meters = [NormGauge(loader, every), VarianceGauge(every=every), GapGauge(f_star, every=every)]
        variance = next((meter for meter in meters if meter.kind == VARIANCE), None)
        super().__init__(model, optimizer, scaler, require_integer("start", start, least=0), variance is not None)
        self.sign_every = min(SPARSE, variance.every) if variance else SPARSE
        self.evaluate = evaluate
        first = next((meter for meter in meters if meter.loader is not None), None)
        self.readers = {meter: first if meter.loader is None else meter for meter in meters} if first else {}
        self.full_data_method = "none, since no loader was given"
        self.notes: list[str] = []
        self.ended = self._updating = False
        self._largest_pass = 0
        self._modes: list[bool] = []  # Whether each layer was in training mode.
        self._hooks: list[Any] = []
        self._closed: Run | None = None
        self.started = self._saved = time.perf_counter()

        writes = out is not None and (self.group is None or self.group.rank() == 0)
        self.folder = FitFolder(out) if writes else None  # type: ignore[arg-type]
        if self.folder:
            record = self.folder.continued(self.step, record, type(self.model).__name__)
        self.recorder = Recorder(record or Record(), refresh=self.flush)
        self.recorder.record.forget_after(self.step)
        self.recorder.meters = list(meters)
        earlier = (name for name in self.recorder.record.columns if not name.startswith(PART_PREFIX))
        self.recorder.names = {name: name for name in earlier if name not in ("lr", "batch")}

    def __enter__(self) -> Self:
        if not self._hooks:
            self._hooks = [
                self.optimizer.register_step_pre_hook(self._before_update),
                self.optimizer.register_step_post_hook(self._after_update),
            ]
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self.close(interrupted=kind is not None)

    def watch(self, loss: Tensor, batch: Any) -> None:
        """Call it before each backward pass. Of `batch` it reads only the number of samples, which may be given."""
        if self._closed:
            raise InputError("This Monitor is closed. Make a new one for more training.")
        self.__enter__()
        if not self._updating:  # LBFGS goes on to evaluate other weights within the same step.
            self.watch_pass(loss, self.inspector.sizes(batch, None))

    def heldout(self, loss: Tensor | float) -> None:
        """Record a validation loss at the present weights."""
        self.note("heldout_loss", loss.detach().clone() if isinstance(loss, Tensor) else float(loss))

    @property
    def method(self) -> str:
        """How the latest variance was estimated."""
        self.flush()
        return str(next(reversed(self.estimator.methods), NONE))

    @property
    def run(self) -> Run:
        """The steps so far, as `load` gives them."""
        self.flush()
        return self._closed or as_run(self)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._update()

        def measured() -> Any:
            loss = closure()
            self._update()
            return loss

        return (args, kwargs | {"closure": measured}) if "closure" in kwargs else ((args[0], measured), kwargs)

    def _update(self) -> None:
        if not self._updating:
            self._updating = True
            self.end_step()

    def _after_update(self, *_: Any) -> None:
        self._updating = False

    def end_step(self, passes: int | None = None) -> None:
        if self._open.passes:
            if not self._largest_pass and not self.scaler:
                require_no_loss_scale(float(self._open.passes[0].weight))
            self._largest_pass = max(self._largest_pass, self._open.passes[0].size)
            self._modes = [layer.training for layer in self.model.modules()] if self.readers else []
        elif self.wrote_nothing:
            self.warn("Some steps are not measured, because the watched loss's backward pass wrote no `.grad`.")
        super().end_step(passes)
        if self.step % BLOCK == 0:
            self.flush()
        if self.folder and time.perf_counter() - self._saved > SAVE_EVERY:
            self.save()

    def _due(self, last: bool = False) -> dict[Gauge, Gauge]:
        """The meters that want exact values now, each with the one whose loader it reads."""
        return {meter: owner for meter, owner in self.readers.items() if last or self.step % owner.every == 0}

    def needs_gradient(self) -> bool:
        return bool(self.readers and self._due())

    def exact_values(self, gradient: Tensor | None, last: bool) -> dict[str, Tensor]:
        by_loader: dict[int, dict[str, Tensor]] = {}
        found: dict[str, Tensor] = {}
        for meter, owner in self._due(last).items() if self._largest_pass else ():
            if id(owner.loader) not in by_loader:
                by_loader[id(owner.loader)] = self._measure(owner.loader, gradient)
            found |= {name: value for name, value in by_loader[id(owner.loader)].items() if name in meter.names}
        return found

    def _measure(self, loader: Any, gradient: Tensor | None) -> dict[str, Tensor]:
        assert self.evaluate
        try:
            rows = Reader(loader).rows
            if rows and self.draws.rows and rows != self.draws.rows:
                raise NotExact(f"the loader has {rows:,} samples, and the training set {self.draws.rows:,}")
            make_copy = partial(Copy, self.model, self.trained, self.evaluate, self._modes)
            found = full_data(make_copy, self.trained[0].device, loader, self._largest_pass, self.variance)
        except NotExact as error:
            self.full_data_method = f"none, because {error}"
            self.warn(f"Full-data values are left out, because {error}.")
            return {}
        self.full_data_method, signal = found.method, found.grad_norm_sq
        if decay := dict(setups.coupled_decay(self.optimizer)):
            pull = flatten([(p.detach() * decay.get(p, 0.0)).to(found.gradient) for p in self.trained])
            signal = signal + (2 * found.gradient + pull).dot(pull)
        values = {"loss": found.loss, "grad_norm_sq": signal.where(signal >= 0, torch.nan)}
        if found.variance is not None:
            values |= {"variance": found.variance, "noise_scale": noise_scale(found.variance, signal)}
            if gradient is not None:
                values["batch_variance"] = norm_sq(widest(gradient).to(found.gradient) - found.gradient)
        return values

    def warn(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            warnings.warn(message, stacklevel=2)

    def deliver(self, readings: Readings) -> None:
        self.recorder.take(readings)
        for method in self.estimator.methods:
            if method.name == NONE:
                self.warn(f"The gradient variance is left out at some steps, because {method.because}.")

    def save(self) -> None:
        """Write the tables so far. A full disk does not end the training: the last save says so."""
        with suppress(InputError):
            if self.folder:
                self.folder.save(self.run)
        self._saved = time.perf_counter()

    def close(self, interrupted: bool = False) -> None:
        """Measure the last weights, write the report and let go of the folder. `with` does this."""
        if self._closed:
            return
        for hook in self._hooks:
            hook.remove()
        try:
            self.drop_pass()
            if not interrupted:
                if self.was_skipped():
                    self.end_step()
                self.finish()
            self.ended = not interrupted
            self._closed = self.run
            with suppress(*[InputError] if interrupted else []):  # It would hide what stopped the training.
                if self.folder:
                    self.folder.publish(self._closed)
        finally:
            if self.folder:
                self.folder.release()
