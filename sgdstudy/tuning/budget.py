"""The best schedule, step and batch for a budget of steps or of samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdstudy.schedules import Schedule
from sgdstudy.theory.statistics import within_noise
from sgdstudy.training.search import StepSearch
from sgdstudy.training.study import Study
from sgdstudy.training.trials import GAP, trial
from sgdstudy.tuning.bench import Bench, Row, described, outcome

FIRST_BATCH, BATCH_FACTOR, LEAST_STEPS = 64, 4, 10


class Candidate(NamedTuple):
    study: Study
    score: float  # On the search's seeds.


def best_step(
    bench: Bench, schedule: Schedule, batch: int | str, steps: int | str, start: float | None = None
) -> Candidate:
    study = bench.study(schedule, batch, steps)
    shared = described(study)
    search = StepSearch(
        study, max(2, study.seeds), on_trial=lambda: bench.show(f"{shared['schedule']} at batch {batch}")
    )
    lr = search.run(start)
    bench.trials += [shared | row for row in search.rows()]
    return Candidate(study.at_step(lr), search.scores[lr])


def over_batches(bench: Bench, schedule: Schedule, samples: int) -> list[Candidate]:
    """Smaller batches while each is clearly better, and larger ones until one is clearly worse."""
    largest = max(1, min(bench.problem.n, samples // LEAST_STEPS))
    first = FIRST_BATCH
    while first > largest:
        first //= BATCH_FACTOR
    found = [best_step(bench, schedule, first, bench.steps_for(samples, first))]
    for factor, stop_above in ((1 / BATCH_FACTOR, 0.95), (BATCH_FACTOR, 1.5)):
        last = found[0]
        while 1 <= (batch := int(last.study.batch * factor)) <= largest:
            least = min(each.score for each in found)
            last = best_step(
                bench, schedule, batch, bench.steps_for(samples, batch), last.study.schedule.lr * factor**0.5
            )
            found.append(last)
            if last.score > stop_above * least:
                break
    return found


def tied(gaps: np.ndarray, best: np.ndarray) -> bool:
    """The search does not resolve a few percent, however many seeds agree on it."""
    return bool(gaps.mean() <= 1.05 * best.mean() < np.inf) or within_noise(gaps, best)


def ranking(
    bench: Bench, schedules: Sequence[Schedule], batches: Sequence[int | str], steps: int | str, samples: int | None
) -> list[tuple[Study, Row]]:
    """Each candidate on the seeds that `train` would use, the best first. With no `batches` they are searched."""
    found: list[Candidate] = []
    for schedule in schedules:
        found += over_batches(bench, schedule, samples) if samples and not batches else []
        for batch in batches:
            found.append(best_step(bench, schedule, batch, bench.steps_for(samples, batch) if samples else steps))
    ends = []
    for study, _ in found:
        bench.show("fresh seeds")
        ends.append((study, trial(study, study.seed, study.seeds, snapshots=True)))
    ends.sort(key=lambda end: end[1][GAP].mean())
    best = ends[0][1][GAP][-1]
    return [(study, outcome(study, curves) | {"tied": tied(curves[GAP][-1], best)}) for study, curves in ends]
