"""The steps S(b) that each batch needs to reach a gap, at its best constant step, and the critical batch.

S(b) ≈ S_min(1 + B/b). The critical batch B needs twice the fewest steps, and twice the fewest samples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from sgdstudy.errors import InputError
from sgdstudy.schedules import Constant
from sgdstudy.theory.statistics import resampled
from sgdstudy.training import sizing
from sgdstudy.training.search import OTHER_SEEDS, TOLERANCE, minimise, rounded
from sgdstudy.training.study import Study
from sgdstudy.training.trials import GAP, Goal, crossing, trial
from sgdstudy.tuning.bench import Bench, Row, described

SPACING = 1.12  # Between measured steps.
NEIGHBOURS = (0.85, 1.0, 1.18)  # Fresh seeds try these multiples of the best step, so that its error is resampled too.
LARGEST_NETWORK_BATCH = 4096
MOST_WORK = 60 * sizing.SECOND  # For one seed of one trial.
MOST_STEPS = 10**6
EXTRA_SEEDS_WORK = 0.1 * sizing.SECOND
RESAMPLES = 400
OWN_ERROR = 0.01  # Of each S(b), from the spacing of step sizes and of measurements. Seeds do not show it.


class Reached(NamedTuple):
    study: Study  # With the step size, and the steps that it needs.
    steps: float
    resampled: np.ndarray


def measured_steps(first: float, last: int) -> np.ndarray:
    """0, and steps on a log scale from `first` to `last`."""
    count = 2 + math.ceil(math.log(last / max(1, first)) / math.log(SPACING))
    return np.union1d([0], np.geomspace(max(1, first), last, count).round().astype(int))


@dataclass
class Race:
    """To the gap `level`."""

    bench: Bench
    level: float
    metric: str = GAP
    most_seeds: int = 512

    def curve(self, study: Study, seed: int, seeds: int, at: np.ndarray, past: float) -> np.ndarray:
        """The gaps until `past` times the step at which their mean reaches the level."""
        self.bench.show(f"batch {study.batch_setting}")
        return trial(study, seed, seeds, at, self.metric != GAP, Goal(self.metric, self.level, past))[self.metric]

    def best_step(
        self, batch: int | str, horizon: int, start: float | None, seeds: int
    ) -> tuple[float, dict[float, float]]:
        """The best step size, and the steps of each that arrived. A trial is dropped once it is clearly slower."""
        fewest, arrived = math.inf, {}

        def score(lr: float) -> float:
            nonlocal fewest
            study = self.bench.study(Constant(), batch, math.ceil(min(horizon, 1.5 * fewest + 1))).at_step(lr)
            at = measured_steps(min(study.steps / 16, fewest / 4), study.steps)
            means = self.curve(study, study.seed + OTHER_SEEDS, seeds, at, 1.2).mean(1)
            steps = crossing(at, means, self.level)
            status = "finished" if steps < math.inf else "dropped" if means[-1] < 1e100 else "diverged"
            reached = steps if steps < math.inf else math.nan
            self.bench.trials.append(described(study) | {"steps": reached, "seeds": seeds, "status": status})
            fewest = min(fewest, steps)
            if steps < math.inf:
                arrived[lr] = steps
            return steps if steps < math.inf else study.steps * (1 + math.log(max(means[-1] / self.level, 1)))

        first = start or self.bench.study(Constant(), batch, 1).schedule.lr
        # The critical batch rests on the fewest steps, and those have no noise.
        return minimise(score, first, 2.0 if start else 4.0, 0.005 if batch == "full" else TOLERANCE), arrived

    def seeds(self, study: Study, steps: float) -> int:
        """The crossing is shallow, so a cheap problem gets more seeds than a run has."""
        each = steps * sizing.step_cost(study.problem, study.batch) + 20 * study.problem.exact_cost
        return 1 if study.full else max(2, study.seeds, min(self.most_seeds, int(EXTRA_SEEDS_WORK / each)))

    def reach(self, batch: int | str, guess: float, start: float | None) -> Reached | None:
        """The horizon grows from twice the `guess` until some step reaches the level."""
        short = self.bench.study(Constant(), batch, 1)
        longest = min(MOST_STEPS, int(MOST_WORK / sizing.step_cost(short.problem, short.batch)) + 1)
        horizon = guess / 2
        while horizon < longest:
            horizon = min(longest, math.ceil(4 * horizon))
            start, arrived = self.best_step(batch, horizon, start, self.seeds(short, horizon))
            # The fastest may only have dipped under the level, so the next fastest gets its turn.
            for lr, steps in sorted(arrived.items(), key=lambda item: item[::-1]):
                if reached := self.confirm(batch, lr, steps, self.seeds(short, steps)):
                    return reached
            start = min(arrived) / 2 if arrived else start
        return None

    def confirm(self, batch: int | str, lr: float, steps: float, seeds: int) -> Reached | None:
        at, found = measured_steps(steps / 3, math.ceil(3 * steps)), {}
        for each in [lr] if batch == "full" else [rounded(k * lr) for k in NEIGHBOURS]:
            study = self.bench.study(Constant(), batch, int(at[-1])).at_step(each)
            gaps = self.curve(study, study.seed, seeds, at, 1.6).clip(max=1e100)
            means = [gaps.mean(1), *resampled(seeds)[:RESAMPLES] @ gaps.T / seeds]
            found[each] = np.array([crossing(at, mean, self.level) for mean in means])
        best = min(found, key=lambda each: found[each][0])
        if (needed := found[best][0]) == math.inf:
            return None
        study = self.bench.study(Constant(), batch, math.ceil(needed)).at_step(best)
        return Reached(study, needed, np.min(list(found.values()), axis=0)[1:].clip(max=at[-1]))

    def run(self, batches: Sequence[int | str]) -> list[Reached]:
        """By rising batch, and last the largest, which needs the fewest steps.

        The `batches`, by default 1 to 64, are doubled and halved until the critical one lies among them.
        """
        problem = self.bench.problem
        top: int | str = "full" if problem.convex or problem.n <= LARGEST_NETWORK_BATCH else LARGEST_NETWORK_BATCH
        if not (fastest := self.reach(top, 64, None)):
            raise InputError(
                f"No step size reaches a gap of {self.level:.3g}, even at batch={top}, in the steps that a search "
                "can afford. Raise the target."
            )
        largest = fastest.study.batch
        found: dict[int, Reached] = {}

        def add(batch: int, near: Reached) -> Reached | None:
            shrink = 1.0 if near is fastest else min(1.0, batch / near.study.batch)
            if reached := self.reach(batch, near.steps / shrink, near.study.schedule.lr * shrink):
                found[batch] = reached
            return reached

        sizes = sorted({int(b) for b in batches if b not in ("full", top)}, reverse=True)
        enough, last = 2.0 if sizes else 1.2, fastest
        for batch in sizes or [2**k for k in range(6, -1, -1) if 2**k < largest]:
            if not (reached := add(batch, last)):
                break  # A smaller batch would not get there either.
            last = reached
        batch = max([*found, *sizes], default=64)
        while 2 * batch < largest and (batch not in found or found[batch].steps > enough * fastest.steps):
            add(2 * batch, found.get(batch, fastest))
            batch *= 2
        while (
            found
            and (batch := min(found)) > 1
            and found[batch].steps < 2 * fastest.steps
            and add(batch // 2, found[batch])
        ):
            pass
        return [*(found[batch] for batch in sorted(found)), fastest]


def twice_the_fewest(inverse_batch: np.ndarray, steps: np.ndarray) -> float:
    """The batch at which the steps, which are nearly linear in 1/b, are twice their least."""
    falling = isotonic_regression(steps, increasing=False).x
    return float(1 / np.interp(2 * falling[-1], falling[::-1], inverse_batch[::-1]))


def critical_batch(found: list[Reached]) -> Row:
    """With a 95% interval from resampling seeds. Drawn with replacement, only an endless batch is the full one."""
    endless = found[0].study.sampler.scheme == "iid"
    inverse = np.array([0.0 if each.study.full and endless else 1 / each.study.batch for each in found])
    value = twice_the_fewest(inverse, np.array([each.steps for each in found]))
    blur = np.random.default_rng(0).lognormal(0, OWN_ERROR, (RESAMPLES, len(found)))
    others = [twice_the_fewest(inverse, steps) for steps in blur * np.transpose([each.resampled for each in found])]
    low, high = np.percentile(others, [2.5, 97.5])
    twice = 2 * found[-1].steps
    place = "above" if len(found) < 2 or found[-2].steps > twice else "below" if found[0].steps < twice else "among"
    return {"value": value, "interval": [min(low, value), max(high, value)], "beside_those_tried": place}
