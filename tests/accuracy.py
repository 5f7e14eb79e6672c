"""The predicted gap against 2,048 seeds on real data. `python tests/accuracy.py` prints the table of docs/theory.md."""

import os
from pathlib import Path

import numpy as np

import sgdstudy
from sgdstudy import schedules
from sgdstudy.theory.checks import check
from sgdstudy.theory.claims import tightest_bound

# Name: the file under SGDSTUDY_TEST_DATA if it is not built in, whether it has classes, and l2.
SETS = {
    "breast_cancer": (None, True, 0.1),
    "diabetes": (None, False, 0.01),
    "heart": ("libsvm/heart_scale", True, 0.01),
    "australian": ("libsvm/australian", True, 0.01),
    "iris": ("csv/iris.data", True, 0.01),
    "mushrooms": ("libsvm/mushrooms", True, 0.01),
    "a9a": ("libsvm/a9a", True, 0.001),
}
METHODS = {"iid": {}, "momentum": {"optimizer": "momentum"}, "shuffle": {"sampling": "shuffle"}}


def load(name):
    file, classify, l2 = SETS[name]
    options = {"path": str(Path(os.environ["SGDSTUDY_TEST_DATA"], file))} if file else {}
    options |= {"target": -1} if name == "iris" else {"standardize": True} if name == "australian" else {}
    data = sgdstudy.data.load("file" if file else name, classify=classify, **options)
    return (sgdstudy.Logistic if classify else sgdstudy.Ridge)(data.X, data.y, l2=l2)


def errors(problem, schedule, seeds=2048, steps=1000, batch=16, **settings):
    """The run, and |predicted ÷ measured − 1| at its snapshots."""
    run = sgdstudy.train(
        problem,
        schedule,
        batch=batch,
        steps=steps,
        seeds=seeds,
        measure_every=steps // 20,
        exact_curve=True,
        **settings,
    )
    rows = run.steps.iloc[run.snapshots[1:]]
    return run, abs(rows["expected_suboptimality"] / rows["suboptimality"] - 1).to_numpy()


def cell(found):
    return f"{np.median(found):.1%} ({found.max():.1%})"


if __name__ == "__main__":
    print("| data |", " | ".join(METHODS), "| tightest bound ÷ gap | ηL_b = 20 |\n" + "|---" * 6 + "|")
    for name in SETS:
        problem, cells = load(name), []
        for settings in METHODS.values():
            found = [errors(problem, each, **settings) for each in (schedules.Constant(), schedules.Sqrt())]
            cells.append(cell(np.concatenate([each for _, each in found])))
            if not settings:
                loose = " and ".join(
                    f"{tightest_bound(check(run), len(run.snapshots) - 1)[-1] / run.final('suboptimality')[0]:,.0f}"
                    for run, _ in found
                )
        bold = schedules.Constant(20 / problem.constants.expected_smoothness(1 / 16))
        beyond = "diverges" if problem.is_quadratic else cell(errors(problem, bold)[1])
        print("|", " | ".join([name, *cells, loose, beyond]), "|", flush=True)
