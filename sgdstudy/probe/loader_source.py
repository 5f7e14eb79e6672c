"""What a user's own fit adds to its batches' readings: values from the meters' loaders, and how batches are drawn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.per_sample import NotExact
from sgdstudy.probe.full_data import full_data
from sgdstudy.probe.observer import Observer
from sgdstudy.probe.probe import Source
from sgdstudy.probe.sums import norm_sq
from sgdstudy.probe.update import Update
from sgdstudy.readings import NOISE_WINDOW, Readings, Series, noise_scale, smoothed_noise_scale

FLUSH_EVERY = 100


class LoaderSource(Source):
    """Each meter reads its own loader, or else the first that any meter has."""

    def __init__(self, observer: Observer, meters: list[Any]) -> None:
        first = next((meter for meter in meters if meter.loader is not None), None)
        self.readers = {meter: first if meter.loader is None else meter for meter in meters} if first else {}
        self.observer, self.recent = observer, np.empty((3, 0))
        self.method = "none, since no meter has a loader"

    def observe(self, observer: Observer, step: int, update: Update | None) -> dict[str, Tensor]:
        passes: dict[int, dict[str, Tensor]] = {}
        found: dict[str, Tensor] = {}
        for meter, owner in self.readers.items():
            if update is None or step % owner.every == 0:
                if id(owner.loader) not in passes:
                    passes[id(owner.loader)] = self.measure(owner.loader, update)
                found |= {name: value for name, value in passes[id(owner.loader)].items() if name in meter.names}
        return found

    def measure(self, loader: Any, update: Update | None) -> dict[str, Tensor]:
        observer = self.observer
        try:
            if not observer.largest_batch:
                raise NotExact("the samples of a batch cannot be counted")
            found = full_data(observer.objective, loader, observer.variance, observer.largest_batch)
        except NotExact as error:
            self.method = f"none, because {error}"
            observer.warn(f"Full-data values are left out, because {error}.")
            return {}
        self.method, values = found.method, {"loss": found.loss}
        values["grad_norm_sq"] = found.grad_norm_sq.where(found.grad_norm_sq >= 0, torch.nan)
        if found.fault:
            self.method = "means over the loader's batches, weighted by their sizes"
            observer.warn(f"There is no full-data variance, because {found.fault}. F and ∇F are {self.method}.")
        elif found.variance is not None:
            values |= {"variance": found.variance, "noise_scale": noise_scale(found.variance, found.grad_norm_sq)}
            if update:
                values["batch_variance"] = norm_sq(observer.gradient() / update.gain - found.gradient)
            if not observer.objective.feed.scheme:
                observer.warn("batch_variance_theory is left out, because φ is not known for this sampler.")
        return values

    def ends_block(self, rows: int) -> bool:
        return rows % FLUSH_EVERY == 0

    def complete(self, readings: Readings, gain: np.ndarray) -> None:
        readings.has_batch_theory = bool(self.observer.objective.feed.scheme)
        if len(gain) and self.observer.variance:
            variance = readings.series["variance_estimate"].values[:, 0].numpy()
            second = readings.series["batch_grad_norm_sq"].values[:, 0].numpy() / gain**2
            window = np.hstack([self.recent, [variance, second, readings.factor]])
            self.recent = window[:, -NOISE_WINDOW:]
            smoothed = torch.from_numpy(smoothed_noise_scale(*window)[-len(gain) :, None])
            readings.series["smoothed_noise_scale"] = Series(readings.steps, smoothed)
