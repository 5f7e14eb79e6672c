"""The one search over step sizes. Its trials share their batches with one another, and none with the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sgdstudy.errors import InputError
from sgdstudy.theory.statistics import standard_error
from sgdstudy.training.trials import GAP, HELDOUT_LOSS, last_values, trial

if TYPE_CHECKING:
    from sgdstudy.training.study import Study

OTHER_SEEDS = 2**40  # Added to the run's `seed`.
SCOUTS, MOST_SEEDS = 4, 16
MORE_SEEDS, MOST_BACK_OFFS = 8, 6
HOPELESS = 2.0  # A trial is dropped if every scout ends this many times above the same seed of the best trial.
TOLERANCE = 0.08  # The search ends when no step can be expected to lower the score by more than this share.
TIE, SCOUTS_TIE = 0.02, 0.1  # Scores this close count as equal.
MOST_WIDENINGS, MOST_REFINEMENTS = 30, 20


def rounded(lr: float) -> float:
    """So that a command can name it."""
    return float(f"{lr:.3g}")


def possible_gain(x: np.ndarray, y: np.ndarray, left: int) -> float:
    """How far below min y a convex curve can dip between the points `left` and `left` + 1.

    It stays above the lines through the pairs of points on either side. Past a cliff the curve bends the other way,
    so a pair that far up says nothing.
    """
    between = np.linspace(x[left], x[left + 1], 9)[1:-1]
    floor = np.full(len(between), -np.inf)
    for a, b in ((left - 1, left), (left + 1, left + 2)):
        if a >= 0 and b < len(x) and np.isfinite(y[[a, b]]).all() and y[[a, b]].min() < y.min() + 1:
            floor = np.maximum(floor, y[a] + (y[b] - y[a]) / (x[b] - x[a]) * (between - x[a]))
    return float(y.min() - floor.min())


def minimise(score: Callable[[float], float], start: float, factor: float = 4.0, tolerance: float = TOLERANCE) -> float:
    """The step with the least score, which is positive, or infinite for a divergence. Ties go to the earlier trial.

    It widens by `factor` until the best step is inside, and then halves the intervals beside it on a log scale.
    """
    scores = {rounded(start): score(rounded(start))}

    def add(lr: float) -> None:
        scores[rounded(lr)] = score(rounded(lr))

    for _ in range(MOST_WIDENINGS):
        best = min(scores, key=scores.__getitem__)
        if scores[best] < math.inf and best == max(scores):
            add(best * factor)
        elif scores[best] == math.inf or best == min(scores):
            add(min(scores) / factor)
        else:
            break
    for _ in range(MOST_REFINEMENTS):
        steps, best = sorted(scores), min(scores, key=scores.__getitem__)
        if scores[best] == math.inf or best in (steps[0], steps[-1]):
            break
        x, y = np.log(steps), np.log([scores[lr] for lr in steps])
        sides = [
            left
            for left in (steps.index(best) - 1, steps.index(best))
            if x[left + 1] - x[left] > max(0.01, tolerance / 2)
        ]
        gain, left = max(((possible_gain(x, y, left), left) for left in sides), default=(0.0, 0))
        if gain < tolerance:
            break
        add(math.sqrt(steps[left] * steps[left + 1]))
    return min(scores, key=scores.__getitem__)


def cautious_mean(values: np.ndarray) -> float:
    """With one standard error added, which keeps away from steps where a rare seed runs off."""
    return float(values.mean() + values.std() / math.sqrt(len(values))) if values.max() < 1e100 else math.inf


def smallest_tied(scores: dict[float, float], margin: float) -> float:
    """Of the steps that do about equally well, the smallest is the furthest from blowing up."""
    return min(lr for lr, score in scores.items() if score <= (1 + margin) * min(scores.values()))


class Point(NamedTuple):
    """A step size, and any of the schedule's other options."""

    lr: float
    options: tuple[tuple[str, Any], ...] = ()


@dataclass
class StepSearch:
    """For the first step size with the lowest final `metric`. `tried` has the last values of each trial's seeds."""

    study: "Study"
    seeds: int
    metric: str = GAP
    on_trial: Callable[[], None] = lambda: None
    tried: dict[Point, np.ndarray] = field(default_factory=dict)
    scores: dict[Point, float] = field(default_factory=dict)

    def study_at(self, point: Point) -> "Study":
        return self.study.at_step(point.lr, **dict(point.options))

    def finals(self, point: Point, part: int, seeds: int) -> np.ndarray:
        seed = self.study.seed + OTHER_SEEDS * (1 + part)
        return last_values(trial(self.study_at(point), seed, seeds, snapshots=self.metric != GAP), self.metric)

    def scouted(self, point: Point) -> np.ndarray:
        if point not in self.tried:
            self.tried[point] = self.finals(point, 0, min(SCOUTS, self.seeds))
            self.on_trial()
        return self.tried[point][:SCOUTS]

    def score(self, point: Point) -> float:
        if point in self.scores:
            return self.scores[point]
        found = self.scouted(point)
        scouts = len(found)
        best = min(self.scores, key=self.scores.__getitem__, default=None)
        with np.errstate(all="ignore"):
            ratios = found / (found if best is None else self.tried[best][:scouts])
            if best is not None and ratios.min() > HOPELESS:
                score = self.scores[best] * np.exp(np.log(ratios).mean())
            else:
                if self.seeds > scouts and not self.study.full and np.isfinite(found).all():
                    found = np.append(found, self.finals(point, 1, self.seeds - scouts))
                score = cautious_mean(found)
        self.tried[point], self.scores[point] = found, float(score) if score < math.inf else math.inf
        return self.scores[point]

    def run(self, start: float | None = None) -> Point:
        return self.settled(self.best_step(start))

    def best_step(self, start: float | None = None) -> Point:
        """The scouts find the neighbourhood, from the automatic step or a nearer `start`. All seeds then decide."""
        first, factor = (start, 2.0) if start else (self.study.schedule.lr, 4.0)
        minimise(lambda lr: cautious_mean(self.scouted(Point(lr))), first, factor, 0.3)
        near = smallest_tied({point.lr: cautious_mean(found) for point, found in self.tried.items()}, SCOUTS_TIE)
        best = Point(minimise(lambda lr: self.score(Point(lr)), near, math.sqrt(2)))
        if self.scores[best] == math.inf:
            raise InputError(
                f"Every step size from {min(self.tried).lr:.3g} to {max(self.tried).lr:.3g} diverged, so none is "
                "best. Check that the loss is finite at the start."
            )
        return best

    def settled(self, best: Point) -> Point:
        """The smallest step that ties with `best`, or if that is close to a cliff, one that many more seeds allow."""
        least = self.scores[best]
        best = min(point for point, score in self.scores.items() if score <= (1 + TIE) * least)
        beyond = [found for point, found in self.tried.items() if best.lr < point.lr <= 2.1 * best.lr]
        scattered = any(10 * np.median(found) < found.max() for found in beyond)
        return self.back_off(best) if scattered and not self.study.full else best

    def back_off(self, point: Point) -> Point:
        """A few seeds ran off at a slightly larger step, so rarer ones may at this one. Many more seeds decide."""
        scores = {}
        for _ in range(MOST_BACK_OFFS):
            found = self.tried[point] = self.finals(point, 2, MORE_SEEDS * self.seeds)
            scores[point] = self.scores[point] = cautious_mean(found)
            self.on_trial()
            if found.max() < (1 + len(found) / 10) * np.median(found):  # No seed adds a tenth to the mean.
                break
            point = point._replace(lr=rounded(point.lr / 1.12))
        return min(reversed(scores), key=scores.__getitem__)

    def rows(self) -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        for point, found in sorted(self.tried.items()):
            diverged, dropped = cautious_mean(found) == math.inf, len(found) < self.seeds and not self.study.full
            row: dict[str, object] = {
                "lr": point.lr,
                "seeds": len(found),
                "status": "diverged" if diverged else "dropped" if dropped else "finished",
            }
            row |= {"options": dict(point.options)} if point.options else {}
            rows.append(row | mean_and_error(HELDOUT_LOSS if self.metric == HELDOUT_LOSS else "gap", found))
        return rows


def mean_and_error(name: str, values: np.ndarray) -> dict[str, float]:
    """NaN after a divergence."""
    values = values if (abs(values) < 1e100).all() else np.full(len(values), np.nan)
    return {name: float(values.mean()), f"{name}_sem": float(standard_error(values))}
