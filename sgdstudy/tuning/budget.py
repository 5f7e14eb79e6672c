"""The best schedule, step and batch for a budget of steps or of samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdstudy.schedules import Schedule
from sgdstudy.theory.statistics import within_noise
from sgdstudy.training.search import StepSearch
from sgdstudy.training.study import Study
from sgdstudy.training.trials import HELDOUT_LOSS, last_values
from sgdstudy.tuning.bench import Bench, Row, described
from sgdstudy.tuning.spans import search_span, span_of

FIRST_BATCH, BATCH_FACTOR, LEAST_STEPS = 64, 4, 10


class Candidate(NamedTuple):
    study: Study
    score: float  # On the search's seeds.
    share: float | None = None  # Of the run, that its best span takes.


def best_step(
    bench: Bench, schedule: Schedule, batch: int | str, steps: int | str, near: Candidate | None = None
) -> Candidate:
    """With its best span, if it has one to search. It starts from the result at a batch that is `near`."""
    study = bench.study(schedule, batch, steps)
    shared = described(study)
    doing = f"{shared['schedule']} at batch {batch}"
    search = StepSearch(study, study.search_seeds, bench.metric, on_trial=lambda: bench.show(doing))
    start = near and near.study.schedule.lr * (study.batch / near.study.batch) ** 0.5
    best, share = search.best_step(start), None
    if span := span_of(schedule, bench.named, bench.problem.convex):
        share = search_span(search, span, best.lr, (near and near.share) or span.first)
        best = min(search.scores, key=search.scores.__getitem__)
    best = search.settled(best)
    bench.trials += [shared | row for row in search.rows()]
    return Candidate(search.study_at(best), search.scores[best], share)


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
            last = best_step(bench, schedule, batch, bench.steps_for(samples, batch), last)
            found.append(last)
            if last.score > stop_above * least:
                break
    return found


def tied(values: np.ndarray, best: np.ndarray) -> bool:
    """The search does not resolve a few percent, however many seeds agree on it."""
    return bool(values.mean() <= 1.05 * best.mean() < np.inf) or within_noise(values, best)


def ranking(
    bench: Bench, schedules: Sequence[Schedule], batches: Sequence[int | str], steps: int | str, samples: int | None
) -> list[Row]:
    """Each candidate on the seeds that `train` would use, the best first. With no `batches` they are searched."""
    found: list[Candidate] = []
    for schedule in schedules:
        found += over_batches(bench, schedule, samples) if samples and not batches else []
        for batch in batches:
            found.append(best_step(bench, schedule, batch, bench.steps_for(samples, batch) if samples else steps))
    ends = [(candidate.study, bench.on_fresh_seeds(candidate.study)) for candidate in found]
    ends.sort(key=lambda end: last_values(end[1], bench.metric).mean())
    best, rows = ends[0][1], []
    for study, curves in ends:
        row = bench.outcome(study, curves) | {
            "tied": tied(last_values(curves, bench.metric), last_values(best, bench.metric))
        }
        if HELDOUT_LOSS in curves:
            own, winners = last_values(curves, HELDOUT_LOSS), last_values(best, HELDOUT_LOSS)
            row["lower_heldout_loss"] = bool(own.mean() < winners.mean()) and not tied(winners, own)
        rows.append(row)
    return rows
