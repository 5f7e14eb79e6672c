"""Shuffling lowers the floor of a constant step: the noise of an epoch's batches sums to zero."""

import math

import numpy as np

from sgdstudy.experiments.lab import Lab, NotApplicable, Outcome, slug
from sgdstudy.report.charts import STEP, Chart, Line
from sgdstudy.report.figures import expected, measured
from sgdstudy.runs.run import Run
from sgdstudy.schedules import Constant
from sgdstudy.theory.statistics import fit_slope, log_slope, standard_error

SCHEMES = {"iid": "with replacement", "shuffle": "shuffled"}
MOST_STEPS = 200_000
SHOWN_EPOCHS = 4


def floors(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """The mean gap at the snapshots of each run's second half: each seed's, and the predicted one."""
    late = [run.snapshots >= len(run.steps) / 2 for run in runs]
    pairs = list(zip(runs, late, strict=True))
    seeds = [run.per_seed("suboptimality")[at].mean(0) for run, at in pairs]
    predicted = [run.steps["expected_suboptimality"].to_numpy()[run.snapshots[at]].mean() for run, at in pairs]
    return np.array(seeds), np.array(predicted)


def saw_tooth(run: Run, label: str, epoch: float) -> Chart:
    last = Run(run.steps.iloc[-math.ceil(SHOWN_EPOCHS * epoch) :], run.seeds, run.info)
    lines = [measured(last, "suboptimality", SCHEMES["shuffle"], 1), *expected(last, "suboptimality")]
    caption = f"An epoch is {epoch:.3g} steps. The gap is lowest at its end, when every row has been drawn once."
    title = f"The last epochs: {label}"
    return Chart(slug("shuffling_epochs", label), title, STEP, "F − F*", lines, caption, log_x=False, log_y=False)


def run(lab: Lab, batch: int, factors: list[int], seeds: int) -> Outcome:
    """Each run has a constant step, a fraction of the automatic one."""
    outcome = Outcome()
    for label, problem in lab.predictable().items():
        if problem.n <= batch:
            raise NotApplicable(f"It needs over {batch} rows, and {label} has {problem.n}.")
        constants, epoch = problem.constants, problem.n / batch
        rates = 1 / (2 * constants.expected_smoothness(1 / batch) * np.array(factors))
        lengths = np.clip(24 / ((constants.mu or 0) * rates), 2 * SHOWN_EPOCHS * epoch, MOST_STEPS).astype(int)
        intervals = [1, *(2 * (int(steps) // 800) + 1 for steps in lengths[1:])]  # The first run shows the saw-tooth.
        curves = Chart(slug("shuffling", label), f"With and without replacement: {label}", STEP, "F − F*")
        levels = Chart(slug("shuffling_floors", label), f"The floors: {label}", "η", "F − F* at the floor")
        found = outcome.numbers[label] = {"lr": rates}
        for colour, (sampling, name) in enumerate(SCHEMES.items()):
            settings = {"batch": batch, "sampling": sampling, "seeds": seeds, "exact_curve": True}
            runs = [
                lab.train(problem, Constant(float(lr)), steps=int(steps), measure_every=every, **settings)
                for lr, steps, every in zip(rates, lengths, intervals, strict=True)
            ]
            floor, predicted = floors(runs)
            fit, slope = fit_slope(rates, floor), float(log_slope(rates, predicted))
            outcome.claims(f"{name}, {label}", runs, "prediction")
            outcome.slope(f"floor {name}: {label}", "The floor falls with η as predicted", fit, slope, 0.1)
            shown = expected(runs[-1], "suboptimality", "predicted" * colour)
            curves.lines += [measured(runs[-1], "suboptimality", name, colour), *shown]
            levels.lines += [
                Line(f"{name}:\nslope {fit.value:.2f}", rates, floor.mean(1), standard_error(floor), "points", colour),
                Line("predicted" * colour, rates[::-1], predicted[::-1], kind="theory", colour=6),
            ]
            found[sampling] = {"floor": floor.mean(1), "predicted": predicted, "predicted_slope": slope, **fit.record()}
        outcome.charts += [curves, saw_tooth(runs[0], label, epoch), levels]
    return outcome
