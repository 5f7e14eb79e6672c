"""Correct runs are not violated, wrong ones are, and the line on how a run ended is true."""

from dataclasses import replace
from functools import partial

import lightning
import numpy as np
import pytest
from population import false_alarms, violations
from references import make_data, make_problem
from torch import nn

import sgdstudy
from sgdstudy import schedules
from sgdstudy.steppers.base import Stepper


def ending(run):
    return run.summary["facts"]["phase"]


def awkward(case, rng):
    """X, l2 and the batch."""
    X = rng.normal(size=(300, 3))
    if case == "one long row":
        return np.append(X[1:, 0], 30)[:, None], 0.1, 1
    if case == "rare category":
        return np.column_stack([X, np.arange(300) < 6]), 0.0, 1
    if case == "three rows":
        return X[:3], 0.1, 2
    return np.column_stack([X, 1.7e9 + 3e7 * rng.random(300)]), 0.1, 64


@pytest.mark.parametrize("case", ["one long row", "rare category", "three rows", "unix time"])
def test_awkward_ridge_is_not_violated(case):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X, l2, batch = awkward(case, rng)
        y = (X / abs(X).max(0)) @ rng.normal(size=X.shape[1]) * 5 + rng.normal(size=len(X))
        run = sgdstudy.train(sgdstudy.Ridge(X, y, l2=l2), batch=batch, steps=1000, seed=seed, exact_curve=True)
        assert not violations(run), seed


def test_a_share_of_the_population_raises_no_false_alarm():
    assert not list(false_alarms(range(120)))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("binary", {}),
        ("mlp", {}),
        ("multinomial", {"sampling": "shuffle", "batch": 8, "measure_every": 1000}),
        *(("binary", {"optimizer": name}) for name in ("momentum", "adam", "svrg")),
    ],
)
def test_a_step_other_than_the_logged_one_is_violated(kind, settings, monkeypatch):
    def verdict():
        run = sgdstudy.train(make_problem(kind), steps=50, seeds=4, **settings)
        return next((claim["verdict"], claim["ratio"]) for claim in run.summary["claims"] if claim["id"] == "update")

    assert verdict() == ("consistent", pytest.approx(1, abs=1e-3))
    start = Stepper.__init__
    monkeypatch.setattr(
        Stepper,
        "__init__",
        lambda self, problem, plan, *more: start(self, problem, replace(plan, lr=1.5 * plan.lr), *more),
    )
    assert verdict() == ("violated", pytest.approx(1.5, abs=1e-3))


@pytest.mark.parametrize("kind", ["ridge", "binary"])
def test_an_f_star_that_is_too_high_is_violated(kind):
    problem = make_problem(kind)
    problem.constants = replace(problem.constants, f_star=1.02 * problem.constants.f_star)
    assert "f-star" in violations(sgdstudy.train(problem, steps=500))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_plain_loop_checks_its_step_too(optimizer):
    class Boost(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, torch_optimizer):
            if optimizer == "adam":
                torch_optimizer.param_groups[0]["lr"] *= 1.5
            else:
                module.network.weight.grad *= 1.5

    train = partial(sgdstudy.train, make_problem("binary"), steps=6, loop="plain", optimizer=optimizer)
    assert train().info.claims[0].verdict == "consistent" and "update" in violations(train(callbacks=[Boost()]))


def test_a_network_that_falls_below_f_star():
    run = sgdstudy.train(sgdstudy.MLP(*make_data("multinomial"), f_star=0.8), steps=300, seeds=8)
    assert ending(run)["value"] == "below_f_star" and "Lower problem.f_star" in ending(run)["text"]
    assert list(violations(run)) == ["f-star"]


@pytest.mark.parametrize("batch", [1, 64, "full"])
def test_a_badly_scaled_column_stalls_and_standardising_cures_it(batch):
    X = np.random.default_rng(0).normal(size=(200, 2)) + np.array([1e6, 0])
    y = X[:, 1] + np.random.default_rng(1).normal(size=200) / 10
    stalled = ending(sgdstudy.train(sgdstudy.Ridge(X, y), batch=batch, steps=2000))
    assert stalled["value"] == "stalled" and "data.standardize=true" in stalled["text"]
    cured = sgdstudy.train(sgdstudy.Ridge((X - X.mean(0)) / X.std(0), y), batch=batch, steps=2000)
    assert ending(cured)["level"] < stalled["level"] / 10


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [(schedules.Poly(0.01, 1.5), "shrank too soon"), (schedules.Constant(1e-5), "raise schedule.lr")],
)
def test_small_steps_stall(schedule, cause):
    stalled, cured = (ending(sgdstudy.train(make_problem("binary"), each, steps=500)) for each in (schedule, None))
    assert stalled["value"] == "stalled" and cause in stalled["text"]
    assert cured["value"] == "floor" and cured["level"] < stalled["level"] / 10


@pytest.mark.parametrize("schedule", [schedules.Constant(2e-4), schedules.Constant(0.1), schedules.Sqrt(0.1)])
def test_endings_and_verdicts_ignore_the_scale_of_the_target(schedule):
    X, y = make_data("ridge")
    runs = [sgdstudy.train(sgdstudy.Ridge(X, scale * y), schedule, steps=200) for scale in (1e-9, 1e-7, 1, 1e9)]
    found = [(ending(run)["value"], [claim["verdict"] for claim in run.summary["claims"]]) for run in runs]
    assert found == [found[0]] * 4 and found[0][0] != "converged"


def linear_network(loss, start=0.0, **options):
    X, y = make_data("binary")
    module = nn.Linear(5, 1, bias=False)
    nn.init.constant_(module.weight, start)
    return sgdstudy.Network(module, X, 2.0 * y - 1, loss=loss, **options)


def test_a_loss_that_starts_at_zero_does_not_diverge():
    problem = linear_network(lambda z, y: z * z / 2 - y * z, f_star=-1.0)
    run = sgdstudy.train(problem, steps=40, seeds=2)
    assert run.steps["loss"][0] == 0 and run.status == "finished" and -1 < run.final("loss")[0] < -0.1


@pytest.mark.parametrize(
    "loss", [lambda z, y: (1 - y * z).relu(), lambda z, y: nn.functional.huber_loss(z, 20 * y, reduction="none")]
)
def test_a_loss_with_a_kink_gets_steps_at_which_it_falls(loss):
    problem = linear_network(loss, l2=1e-3)
    run = sgdstudy.train(problem, steps=60, seeds=2)
    safe = sgdstudy.train(problem, schedules.Constant(run.summary["facts"]["safe_step"]["value"]), steps=60, seeds=2)
    assert all(each.final("loss")[0] < 0.9 * each.steps["loss"][0] for each in (run, safe))
    risen = sgdstudy.train(problem, schedules.Constant(900.0), steps=20, seeds=2)
    assert risen.summary["facts"]["safe_step"]["value"] is None


def test_nothing_is_called_proven_under_shuffling():
    texts = [
        sgdstudy.train(make_problem("binary"), batch=8, steps=9, sampling=each).summary["facts"]["safe_step"]["text"]
        for each in ("iid", "shuffle")
    ]
    assert ["proven" in text for text in texts] == [True, False]


def test_clipped_ridge_has_no_exact_expectation():
    run = sgdstudy.train(
        make_problem("ridge"), steps=9, loop="plain", trainer={"gradient_clip_val": 1}, exact_curve=True
    )
    assert "expected_suboptimality" not in run.steps and "critical_step" not in run.constants


def test_a_warm_up_from_zero_is_checked():
    run = sgdstudy.train(make_problem("ridge"), lambda step: 0.05 * min(1, step / 10), steps=100)
    verdicts = [claim["verdict"] for claim in run.summary["claims"]]
    assert verdicts.count("consistent") >= 15 and "violated" not in verdicts


@pytest.mark.parametrize("optimizer", ["momentum", "adam", "svrg", "huber"])
def test_a_small_step_is_not_blamed_on_conditioning(optimizer):
    X, y = make_data("ridge")
    problem, lr = sgdstudy.Ridge(X, 100 * y), 1e-3 if optimizer == "adam" else 1e-6
    if optimizer == "huber":
        loss = partial(nn.functional.huber_loss, reduction="none")
        problem, lr, optimizer = sgdstudy.LinearModel(X, 1e4 * y, loss, 1, l2=0), 0.3, "sgd"
    slow, bold = (
        ending(sgdstudy.train(problem, schedules.Constant(k * lr), optimizer=optimizer, steps=200, seeds=4))
        for k in (1, 300)
    )
    assert slow["value"] == "stalled" and "schedule.lr" in slow["text"] and bold["level"] < 0.9 * slow["level"]


def test_a_gap_that_grows_again_is_rising():
    problem = make_problem("ridge", d=2)
    run = sgdstudy.train(problem, schedules.Constant(2.001 / problem.constants.L), batch="full", steps=200)
    assert ending(run)["value"] in ("rising", "above_start") and "step" in ending(run)["text"]
