"""The search against fine grids and exact moments. Run as a script, it prints the figures of docs/tuning.md."""

import os
from pathlib import Path

import accuracy
import numpy as np
from scipy.optimize import brentq

import sgdstudy
from sgdstudy import schedules
from sgdstudy.theory import ridge
from sgdstudy.training.trials import GAP, trial
from sgdstudy.tuning.bench import Bench
from sgdstudy.tuning.target import Race
from sgdstudy.tuning.tune import level_of

KINDS = (schedules.Constant, schedules.Inverse, schedules.Sqrt, schedules.Cosine)


def load(name):
    if name == "california":
        path = Path(os.environ["SGDSTUDY_TEST_DATA"], "csv/california_housing.csv")
        data = sgdstudy.data.load("file", classify=False, path=str(path), target="median_house_value")
        return sgdstudy.Ridge(data.X, data.y, l2=1e-3)
    if name == "digits":
        data = sgdstudy.data.load("digits", classify=True, network=True)
        return sgdstudy.MLP(data.X, data.y, heldout=data.heldout)
    return accuracy.load(name)


def regret(problem, kind, steps=1000, seeds=128):
    """The chosen step's gap over the least on a grid 9% apart, both on fresh seeds."""
    study = sgdstudy.Study(problem, kind("best"), steps=steps)
    grid = study.schedule.lr * 2 ** (np.arange(-16, 17) / 8)
    gaps = [trial(study.at_step(float(lr)), 99, seeds)[GAP].mean() for lr in grid]
    return gaps[16] / min(gaps)


def exact_steps(problem, factor, target, horizon=1500):
    """The fewest steps over a fine grid of constant steps, from ridge's exact moments."""
    moments, found = ridge.moments(problem), []
    for lr in moments.critical_step(factor) * np.geomspace(0.03, 1, 300):
        gaps = moments.curves(np.full(horizon, lr), np.full(horizon, factor))["suboptimality"]
        if len(below := np.flatnonzero(gaps <= target * gaps[0])):
            horizon, pair = below[0], [below[0], below[0] - 1]
            found.append(np.interp(np.log(target * gaps[0]), np.log(gaps[pair]), pair))
    return min(found, default=np.inf)


def exact_critical_batch(problem, target):
    twice = 2 * exact_steps(problem, 0.0, target)
    return np.exp(brentq(lambda b: min(exact_steps(problem, np.exp(-b), target), 1e9) - twice, 0, 12, xtol=1e-3))


def ridge_case(number):
    """A seeded problem, and a target near the level where noise starts to matter."""
    rng = np.random.default_rng(number)
    d = int(rng.choice([4, 8, 16]))
    X = rng.normal(size=(2000, d)) * np.geomspace(1, rng.choice([0.15, 0.3]), d)
    y = X @ rng.normal(size=d) + rng.choice([0.5, 1.0]) * rng.normal(size=2000)
    return sgdstudy.Ridge(X, y, l2=1e-3), float(rng.choice([0.01, 0.003]))


def critical_batch(number):
    """The exact value, and what the search says."""
    problem, target = ridge_case(number)
    return exact_critical_batch(problem, target), sgdstudy.tune(problem, target=target, seed=number).summary[
        "critical_batch"
    ]


def grid_reaches(problem, target, steps=3000):
    """Whether gradient descent ends under the target at some constant step."""
    study = sgdstudy.Study(problem, schedules.Constant("best"), batch="full", steps=steps, search=False)
    gaps = [trial(study.at_step(study.schedule.lr * 2**k), 0, 1)[GAP].item() for k in range(-2, 5)]
    return min(gaps) <= target * (problem.constants.initial_loss - problem.constants.f_star)


def is_refused(problem, target):
    """The largest batch decides, so the smaller ones are not run."""
    bench = Bench(problem, {})
    return Race(bench, level_of(bench, target)).reach("full", 64, None) is None


def hand_set(lr, steps):
    """Members of the searched families, around the step `lr`."""
    for each in lr * 2 ** np.arange(-2, 2.1, 0.5):
        yield from (schedules.Inverse(each, offset=share * steps) for share in (0.003, 0.01, 0.03, 0.1, 0.3))
        yield from (schedules.Staged(each, stages=[steps // (k + 1)] * k) for k in (2, 3, 4, 5, 7, 10))
        yield from (schedules.Linear(each, hold=hold) for hold in (0, 0.3, 0.6))
        yield from (schedules.Cosine(each, warmup=warmup) for warmup in (0, steps // 10))


def winner_over_hand_set(problem, seeds=128, **goal):
    """The winner's gap over that of the best hand-set member at its batch. Other seeds pick five of those."""
    best = sgdstudy.tune(problem, **goal).summary["best"]
    kind = getattr(schedules, best["schedule"].title())

    def gap(schedule, seed, count):
        study = sgdstudy.Study(problem, schedule, batch=best["batch"], steps=best["steps"])
        return trial(study, seed, count)[GAP].clip(max=1e100).mean()

    rivals = sorted(hand_set(best["lr"], best["steps"]), key=lambda schedule: gap(schedule, 98, seeds // 4))[:5]
    return gap(kind(best["lr"], **best["options"]), 99, seeds) / min(gap(each, 99, seeds) for each in rivals)


if __name__ == "__main__":
    for name in ("breast_cancer", "diabetes", "california"):
        problem = load(name)
        reached = [target for target in np.geomspace(0.5, 1e-6, 30) if grid_reaches(problem, target)]
        refused = sum(is_refused(problem, target) for target in reached)
        ratios = [winner_over_hand_set(problem, **goal) for goal in ({"epochs": 20}, {"steps": 1000})]
        print(f"{name}: {refused} of {len(reached)} targets refused. Winner ÷ hand-set: {np.round(ratios, 2)}")
    print(f"digits: winner ÷ hand-set: {winner_over_hand_set(load('digits'), 64, steps=300):.2f}", flush=True)
    print("| data |", " | ".join(kind.__name__.lower() for kind in KINDS), "|\n" + "|---" * 5 + "|")
    for name in ("breast_cancer", "diabetes", "california", "a9a", "digits"):
        problem = load(name)
        print("|", " | ".join([name, *(f"{regret(problem, kind) - 1:.0%}" for kind in KINDS)]), "|", flush=True)
    cases = [critical_batch(number) for number in range(40, 80)]
    ratios = [found["value"] / exact for exact, found in cases]
    covered = sum(found["interval"][0] <= exact <= found["interval"][1] for exact, found in cases)
    print(f"Critical batch ÷ exact: {min(ratios):.2f} to {max(ratios):.2f}. Covered: {covered} of {len(cases)}.")
