"""Seeded correct runs on awkward data. `python tests/population.py 1000` counts the false alarms."""

import sys

import numpy as np

import sgdstudy
from sgdstudy import schedules

SHAPES = ("plain", "outlier", "target outlier", "rare category", "heavy tails", "tiny", "wide", "offset", "noiseless")
SCHEDULES = ("Constant", "Constant", "Inverse", "Sqrt", "Poly", "Staged", "StagedBatch", "Cosine", "Linear")


def awkward_problem(rng):
    shape = rng.choice(SHAPES)
    n = int(rng.choice([2, 3, 5] if shape == "tiny" else [8, 15] if shape == "wide" else [50, 300, 2000]))
    d = 20 if shape == "wide" else int(rng.choice([1, 2, 5]))
    X = rng.standard_t(1.5, (n, d)) if shape == "heavy tails" else rng.normal(size=(n, d))
    if shape == "outlier":
        X[0] *= rng.choice([30, 1000])
    if shape == "rare category":
        X[:, 0] = np.arange(n) < max(1, n // 50)
    y = X @ rng.normal(size=d)
    if shape != "noiseless":
        y += rng.standard_t(1.5, n) if shape == "heavy tails" else rng.normal(size=n)
    if shape == "target outlier":
        y[0] = 1e4
    if shape == "offset":
        X[:, 0] = X[:, 0] * 1e6 + 1.7e9 if rng.random() < 0.5 else X[:, 0] + 1e6
    x_scale, y_scale = 10.0 ** rng.choice([-9, -3, 0, 0, 0, 3, 9], 2)
    l2 = float(rng.choice([0, 1e-3, 0.1]) * rng.choice([1, x_scale**2]))
    if rng.random() < 0.65:
        return sgdstudy.Ridge(X * x_scale, y * y_scale, l2=l2), shape
    classes = min(n, int(rng.choice([2, 2, 3])))
    return sgdstudy.Logistic(X * x_scale, y.argsort().argsort() * classes // n, l2=l2), shape


def draw(number):
    """A problem, the arguments of `train`, and the kind of its data."""
    rng = np.random.default_rng(number)
    problem, shape = awkward_problem(rng)
    settings = {
        "schedule": getattr(schedules, rng.choice(SCHEDULES))(),
        "batch": int(rng.choice([1, 1, 2, 8, 64])),
        "steps": int(rng.choice([20, 200, 1000])),
        "seeds": int(rng.choice([8, 32, 32])),
        "measure_every": [1, 1, 1, 10][rng.integers(4)],
        "seed": number,
        "exact_curve": True,
        "device": "cpu",
    }
    if settings["batch"] <= problem.n:
        settings["sampling"] = str(rng.choice(["iid", "iid", "distinct", "shuffle"]))
    if rng.random() < 0.15:
        settings["optimizer"] = "momentum"
    return problem, settings, shape


def violations(run):
    return {claim["id"]: claim["reason"] for claim in run.summary["claims"] if claim["verdict"] == "violated"}


def false_alarms(numbers):
    for number in numbers:
        problem, settings, shape = draw(number)
        if found := violations(sgdstudy.train(problem, **settings)):
            yield number, shape, found


if __name__ == "__main__":
    alarms = list(false_alarms(range(int(sys.argv[1]))))
    print(*alarms, f"{len(alarms)} of {sys.argv[1]} runs have a violated claim.", sep="\n")
