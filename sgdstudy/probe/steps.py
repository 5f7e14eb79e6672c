"""Optimiser steps as they are held on the device, and the readings that a block of them gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgdstudy.metrics import PART_PREFIX
from sgdstudy.per_sample.gradients import widen
from sgdstudy.probe import sums as columns
from sgdstudy.probe.consecutive import DrawCheck
from sgdstudy.probe.draws import Draws
from sgdstudy.probe.inspector import EXACT, Lengths, Pass
from sgdstudy.probe.methods import CONSECUTIVE, NONE, SCATTER, Method
from sgdstudy.probe.sums import Parts, factor_of, joined, pass_sums, variance_of
from sgdstudy.readings import NOISE_WINDOW, ROUNDING_ULPS, smoothed_noise_scale, to_device_of

ALIKE = Method(CONSECUTIVE, "the samples of a batch are more alike than random draws would be", approximate=True)


@dataclass
class Step:
    """All that was seen of one update. Lengths still carry any loss scale."""

    lr: float
    passes: list[Pass]
    gradient: Lengths = ()  # Of `.grad` after the last pass, and so before clipping.
    decayed: Lengths = ()  # The same with coupled weight decay, if there is any.
    scale: Tensor | None = None
    share: float = 1.0  # Below 1 where the loop averaged over more passes than it made.
    pair: Tensor | None = None  # ‖g_τ‖², ‖g_{τ−1}‖² and ‖g_τ − g_{τ−1}‖², unscaled, at some steps.
    sums: Tensor | None = None  # Over the processes, if there are several.

    def method(self, processes: int) -> Method:
        inexact = [each.method for each in self.passes if each.method != EXACT]
        if not inexact:
            return EXACT
        if len(self.passes) * processes == 1 or inexact[0].name == NONE:
            return inexact[0]
        return EXACT if all(each.size == 1 for each in self.passes) else Method(SCATTER, inexact[0].because)


class Estimator:
    """It remembers what the next block needs of this one."""

    def __init__(self) -> None:
        self.check = DrawCheck()
        self.methods: dict[Method, int] = {}  # How many steps each has served, with the latest one last.
        self._factor = math.nan
        self._recent = np.empty((3, 0))

    def block(
        self, steps: Sequence[Step], parts: Parts, draws: Draws, processes: int, variance: bool
    ) -> dict[str, Any]:
        """Each value for each of the steps, which all had a backward pass."""
        sums, gradient, decayed, scale, pairs, own = self._fetch(steps, parts, processes)
        share = np.array([step.share for step in steps])
        second = np.where(decayed.any(1), decayed.sum(1), gradient.sum(1)) / scale**2
        overflowed = ~np.isfinite(second) & np.array([step.scale is not None for step in steps])
        factor = factor_of(sums)
        found = {
            "batch": np.where(np.isfinite(factor), sums[:, columns.SIZE], np.nan),
            "factor": draws.factor(factor),
            "batch_loss": sums[:, columns.LOSS] / (processes * scale * share),
            "batch_grad_norm_sq": np.where(overflowed, np.nan, second),
        }
        if variance:
            has_own = (sums[:, columns.PASSES] == 1) & np.array([bool(step.passes[0].own) for step in steps])
            gradient[has_own] = own[has_own]
            rounding = ROUNDING_ULPS * torch.finfo(widen(steps[0].passes[0].loss).dtype).eps
            by_part = variance_of(sums, gradient, processes, rounding) / (scale * share)[:, None] ** 2
            methods = [step.method(processes) for step in steps]
            by_part[overflowed | [method.name == NONE for method in methods]] = np.nan
            found |= self._variance(by_part, pairs, factor, methods, draws, parts)
            window = np.hstack([self._recent, [found["variance_estimate"], second / share**2, found["factor"]]])
            self._recent = window[:, -NOISE_WINDOW:]
            found["smoothed_noise_scale"] = smoothed_noise_scale(*window)[-len(steps) :]
        return found

    def _fetch(self, steps: Sequence[Step], parts: Parts, processes: int) -> list[np.ndarray]:
        """In one transfer."""
        if processes > 1:
            sums = torch.stack([step.sums for step in steps])  # type: ignore[misc]
        else:
            by_pass = pass_sums([each for step in steps for each in step.passes], parts)
            owners = np.repeat(np.arange(len(steps)), [len(step.passes) for step in steps])
            sums = by_pass.new_zeros(len(steps), by_pass.shape[1]).index_add_(0, to_device_of(owners, by_pass), by_pass)
        one, no_pair = sums.new_ones(()), sums.new_full((3,), math.nan)
        tables = [
            sums,
            parts.squares([step.gradient for step in steps], sums[0]),
            parts.squares([step.decayed for step in steps], sums[0]),
            joined(torch.stack, [one if step.scale is None else step.scale for step in steps], sums)[:, None],
            joined(torch.stack, [no_pair if step.pair is None else step.pair for step in steps], sums),
            parts.squares([step.passes[0].own for step in steps], sums[0]),
        ]
        edges = np.cumsum([table.shape[1] for table in tables])[:-1]
        *found, scale, pairs, own = np.split(torch.cat(tables, 1).cpu().double().numpy(), edges, axis=1)
        return [*found, scale[:, 0], pairs, own]

    def _variance(
        self,
        by_part: np.ndarray,
        pairs: np.ndarray,
        factor: np.ndarray,
        methods: list[Method],
        draws: Draws,
        parts: Parts,
    ) -> dict[str, np.ndarray]:
        """By the steps' own batches, or else by consecutive gradients."""
        within = by_part.sum(1)
        self.check.add(pairs, factor * within)
        if self.check.failed:
            methods = [method if method.name == CONSECUTIVE else ALIKE for method in methods]
        consecutive = np.array([method.name == CONSECUTIVE for method in methods])
        across = pairs[:, 2] / (factor + np.append(self._factor, factor[:-1]))
        self._factor = factor[-1]
        variance = np.where(consecutive, across, within) * draws.correction
        variance[~np.isfinite(variance)] = np.nan
        for method, value in zip(methods, variance.tolist(), strict=True):
            self.methods[method] = self.methods.pop(method, 0) + (not math.isnan(value))
        by_part[consecutive] = np.nan
        found = {
            PART_PREFIX + name: values * draws.correction for name, values in zip(parts.names, by_part.T, strict=True)
        }
        return found | {
            "variance_estimate": variance,
            "two_batch_variance": np.where(consecutive, pairs[:, 2] / 2, np.nan),
        }
