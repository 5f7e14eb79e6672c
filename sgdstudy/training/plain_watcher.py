"""Readings from a `PlainModule`: those of any watched loop, and exact values from its problem."""

from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from sgdstudy.callbacks.follower import Follower, scaler_of
from sgdstudy.metrics import PART_PREFIX
from sgdstudy.plan import SNAPSHOT
from sgdstudy.probe.draws import AT_RANDOM, Draws
from sgdstudy.probe.watcher import Watcher
from sgdstudy.problems.base import norm_sq
from sgdstudy.problems.network import trainable
from sgdstudy.readings import Readings, step_taken

OF_OWN_FITS = ("two_batch_variance", "smoothed_noise_scale", PART_PREFIX)  # A study's tables have no such columns.


class PlainWatcher(Watcher):
    """It measures exactly at the steps of the study's plan."""

    counts_decay = False  # F is the problem's, whatever the optimiser adds.

    def __init__(self, trainer: Trainer, module: Any) -> None:
        step = module.start + trainer.global_step
        super().__init__(trainer.strategy.model, trainer.optimizers[0], scaler_of(trainer), step)  # type: ignore[arg-type]
        self.module, self.plan, self.draws = module, module.study.plan, Draws(AT_RANDOM)
        self.problem = module.study.problem.to(trainer.strategy.root_device, module.study.dtype)
        self.key = self.plan.sampler.keys(range(1)).to(self.problem.device)
        module.total = module.total.to(self.problem.device)

    def needs_gradient(self) -> bool:
        return bool(self.plan.keep[self.step]) or self.step in self.plan.checked

    def exact_values(self, gradient: Tensor | None, last: bool) -> dict[str, Tensor]:
        step, problem, theta = self.step, self.problem, self.module.weights().to(self.problem.device)
        found: dict[str, Tensor] = {}
        self.theta, self.gradient = theta, torch.full_like(theta, torch.nan) if gradient is None else gradient[None]
        if self.plan.keep[step]:
            full, found = problem.exact(theta)
            found["batch_variance"] = norm_sq(full - self.gradient)
        if self.plan.keep[step] == SNAPSHOT:
            mean = ((self.module.total + theta) / (step + 1)).to(theta.dtype)
            found |= {"averaged_suboptimality": problem.exact(mean)[1]["suboptimality"]} if problem.convex else {}
            found |= problem.at_snapshot(theta)
        if problem.convex and not last:
            self.module.total = self.module.total + theta
            if (gap := problem.moments(theta, self.plan.rows(self.key, step, step + 1)[0]).gap) is not None:
                found["suboptimality_estimate"] = gap
        return found

    def note_step_taken(self) -> None:
        """After an update: how far the weights moved, to be compared with its step size."""
        module, step = self.module, self.step - 1
        if step not in self.plan.checked or module.trainer.gradient_clip_val or not self.gradient.isfinite().all():
            return
        parameters, state = trainable(module.network), self.optimizer.state
        parts = zip(self.gradient[0].split([p.numel() for p in parameters]), parameters, strict=True)
        headings = [module.study.optimizer.checked_heading(part.view_as(p), state.get(p, {})) for part, p in parts]
        if any(heading is None for heading in headings) or "16-true" in module.trainer.precision:
            return
        length_sq = torch.stack([heading.square().sum() for heading in headings]).sum()
        self.note("lr_taken", step_taken(self.theta, module.weights(), length_sq, self.plan.lr[step]), step)

    def deliver(self, readings: Readings) -> None:
        readings.factor, readings.has_batch_theory = self.plan.factor[readings.steps], True
        readings.snapshots = self.plan.kept(SNAPSHOT, readings.rows.start, readings.rows.stop)
        readings.f_star, readings.convex = self.problem.constants.f_star, self.problem.convex
        readings.series = {name: each for name, each in readings.series.items() if not name.startswith(OF_OWN_FITS)}
        if estimate := readings.series.get("variance_estimate"):
            estimate.values.mul_(self.plan.sampler.correction)
            estimate.values[torch.from_numpy(readings.batch == 1)] = torch.nan
        self.module.take(readings)


class PlainFollower(Follower):
    watcher: PlainWatcher

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.watcher, self.ends = PlainWatcher(trainer, module), set(module.study.block_ends)
        self.done = self.watcher.step

    def on_train_batch_end(self, *_: Any) -> None:
        if self.watcher.step == self.done:  # The gradient is still being accumulated.
            return
        self.done = self.watcher.step
        self.watcher.note_step_taken()
        if self.done == self.watcher.plan.steps:
            self.watcher.finish()
        elif self.done in self.ends:
            self.watcher.flush()

    def on_train_end(self, *_: Any) -> None:
        self.watcher.flush()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "watcher"):
            self.watcher.flush()
