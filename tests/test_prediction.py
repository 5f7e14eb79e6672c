"""The predicted curve against enumeration, exact moments and seeds, and the claim that rests on it."""

import itertools
from dataclasses import replace

import accuracy
import numpy as np
import pytest
import scipy.sparse
import torch
from population import violations
from references import KINDS, make_data, make_problem

import sgdstudy
from sgdstudy import InputError, schedules
from sgdstudy.steppers.base import Stepper
from sgdstudy.theory import prediction
from sgdstudy.theory.bounds import last_iterate_at
from sgdstudy.theory.gaussian import Gaussian

close = np.testing.assert_allclose


def claim(run, name="prediction"):
    return next(each for each in run.summary["claims"] if each["id"] == name)


def curves(problem, schedule=None, growth=prediction.GROWTH, momentum=0.0, **settings):
    study = sgdstudy.Study(problem, schedule, optimizer="momentum" if momentum else "sgd", **settings)
    return prediction.curves(problem, study.plan, momentum, growth)


@pytest.mark.parametrize("sampling", ["iid", "distinct"])
def test_a_pass_at_every_step_gives_ridges_exact_curves(sampling):
    problem = sgdstudy.Ridge(*make_data("ridge"), initial=0.5)
    schedule, settings = schedules.StagedBatch(0.1, [10, 20]), {"batch": 3, "steps": 60, "sampling": sampling}
    exact, found = sgdstudy.predict(problem, schedule, **settings), curves(problem, schedule, 0, **settings)
    assert exact.attrs["prediction"] == "exact"
    for name in exact.columns[1:]:
        close(found[name], exact[name], rtol=1e-9)


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_shuffling_against_every_pair_of_permutations(momentum):
    """With x = 1 a row's noise does not depend on θ, so the recursion is exact. Batches of 3 cross the epochs."""
    y, lr = np.array([0.0, 1.0, 3.0, 8.0]), [0.3, 0.5]
    gaps = []
    for first, second in itertools.product(itertools.permutations(y), repeat=2):
        theta = velocity = 0.0
        for eta, rows in zip(lr, np.reshape([*first, *second][:6], (2, 3)), strict=True):
            velocity = momentum * velocity + theta - rows.mean()
            theta -= eta * velocity
        gaps.append((theta - y.mean()) ** 2 / 2)
    problem = sgdstudy.Ridge(np.ones((4, 1)), y, l2=0)
    found = curves(problem, lr.__getitem__, momentum=momentum, batch=3, steps=2, sampling="shuffle")
    close(found["suboptimality"][-1], np.mean(gaps), rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_averages_against_sampled_weights(kind):
    problem, rng = make_problem(kind), np.random.default_rng(0)
    m, root = rng.normal(size=problem.size) / 2, rng.normal(size=(problem.size,) * 2) / 25
    half = rng.normal(size=(20_000, problem.size)) @ root.T
    placed = problem.to(torch.device("cpu"), torch.float64)
    gradient, metrics = placed.exact(torch.tensor(m + np.vstack([half, -half])))
    found = Gaussian(problem).averages(m, half.T @ half / len(half))
    close(found.loss, metrics["loss"].mean(), rtol=1e-3)
    close(found.gradient, gradient.mean(0), atol=1e-3)
    close(np.trace(found.noise), metrics["variance"].mean(), rtol=5e-3)
    close(found.loss_of_mean, placed.exact(torch.tensor(m)[None])[1]["loss"], rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("sampling", "momentum"), [("iid", 0.0), ("shuffle", 0.0), ("shuffle", 0.9)])
def test_stretches_and_sparse_rows_change_little(kind, sampling, momentum):
    dense, settings = make_problem(kind), {"batch": 6, "steps": 400, "sampling": sampling, "momentum": momentum}
    found, slow = (curves(dense, schedules.Staged(), growth, **settings) for growth in (prediction.GROWTH, 0))
    sparse = curves(type(dense)(scipy.sparse.csr_array(dense.X), dense.y, l2=dense.l2), schedules.Staged(), **settings)
    for name in ("suboptimality", "grad_norm_sq", "distance_sq", "variance"):
        close(found[name], slow[name], rtol=0.02)
        close(sparse[name], found[name], rtol=1e-6)
    assert np.isfinite(found["start_suboptimality"]).sum() < 250  # It is known at the passes.


def test_an_own_loss_is_predicted_like_the_built_in_one():
    X, y = make_data("binary")
    own = sgdstudy.LinearModel(X, y, lambda z, y: torch.nn.functional.softplus(z) - y * z, 0.25)
    close(*(sgdstudy.predict(each, batch=4, steps=50) for each in (own, sgdstudy.Logistic(X, y))), rtol=1e-6)


@pytest.mark.parametrize("name", ["breast_cancer", "diabetes", "heart", "australian", "iris"])
def test_real_data_follows_the_prediction(name, real_data):
    problem = accuracy.load(name)
    for method, settings in accuracy.METHODS.items():
        run, errors = accuracy.errors(problem, schedules.Sqrt(), steps=300, **settings)
        assert np.median(errors) < (0.05 if method == "shuffle" else 0.03) and not violations(run)
        for metric in ("grad_norm_sq", "distance_sq", "variance"):
            close((run.steps[f"expected_{metric}"] / run.steps[metric]).median(), 1, rtol=0.05)


FAULTS = {
    "a step 10% too large": lambda plan: replace(plan, lr=1.1 * plan.lr),
    "a step 10% too small": lambda plan: replace(plan, lr=0.9 * plan.lr),
    "half the batch": lambda plan: replace(plan, batch=plan.batch // 2),
    "shuffled batches": lambda plan: replace(plan, sampler=replace(plan.sampler, scheme="shuffle")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_run_shows_a_fault(fault, monkeypatch):
    problem, start = accuracy.load("breast_cancer"), Stepper.__init__
    assert claim(sgdstudy.train(problem, exact_curve=True))["verdict"] == "consistent"
    monkeypatch.setattr(Stepper, "__init__", lambda self, of, plan, *more: start(self, of, FAULTS[fault](plan), *more))
    for seed in range(5):
        found = claim(sgdstudy.train(problem, seed=seed, exact_curve=True))
        assert found["verdict"] == "violated", found


def test_a_large_step_makes_it_a_guide():
    problem = accuracy.load("breast_cancer")
    found = claim(sgdstudy.train(problem, schedules.Constant(8.0), batch=1, steps=200, seeds=2048, exact_curve=True))
    assert found["verdict"] == "inconclusive" and "only a guide" in found["reason"]


def test_a_step_past_the_curvature_does_not_blow_up_the_prediction(real_data):
    problem = accuracy.load("iris")
    bold = schedules.Constant(20 / problem.constants.expected_smoothness(1 / 16))
    assert accuracy.errors(problem, bold, seeds=256)[1].max() < 2


def test_what_cannot_be_predicted_says_why():
    with pytest.raises(InputError, match="linear model"):
        sgdstudy.predict(make_problem("mlp"))
    with pytest.raises(InputError, match="SGD and momentum"):
        sgdstudy.predict(make_problem("ridge"), optimizer="adam")
    with pytest.raises(InputError, match="at most 1,000 parameters"):
        sgdstudy.predict(make_problem("binary", d=1001))
    run = sgdstudy.train(make_problem("binary"), steps=20, exact_curve=False)
    assert "exact_curve=true" in claim(run)["reason"] and "expected_suboptimality" not in run.steps


def test_a_prediction_that_overflows_ends_in_nulls():
    gap = sgdstudy.predict(make_problem("ridge"), schedules.Constant(50.0), sampling="shuffle", batch=4)[
        "suboptimality"
    ]
    assert gap[10] > 1e20 and np.isnan(gap.iat[-1])


def test_a_run_holds_and_shows_the_prediction(tmp_path):
    problem, settings = make_problem("binary"), {"batch": 4, "steps": 100, "sampling": "shuffle"}
    sgdstudy.train(problem, schedules.Linear(warmup=5, hold=0.5), out=tmp_path, **settings)
    run, table = sgdstudy.load(tmp_path), sgdstudy.predict(problem, schedules.Linear(warmup=5, hold=0.5), **settings)
    assert run.summary["prediction"] == table.attrs["prediction"] == "approximate"
    close(run.steps["expected_suboptimality"], table["suboptimality"], rtol=1e-9)
    labels = [line.get_label() for line in sgdstudy.plot(run)["gap_parts"].axes[0].lines]
    assert labels == ["measured", "predicted (approximate)", "left from the start", "due to noise"]
    assert b"theory/approximate_prediction/variance" in next(tmp_path.glob("tensorboard/*/*")).read_bytes()


def test_the_last_iterate_bound_has_its_closed_form():
    eta, G2, d_0, steps = 0.1, 3.0, 2.0, np.array([1, 7, 99])
    closed = [d_0 / (2 * eta * (t + 1)) + eta * G2 * (1 + sum(1 / np.arange(1, t + 1))) / 2 for t in steps]
    close(last_iterate_at(steps, np.full(100, eta), np.full(100, G2), d_0), closed, rtol=1e-12)
    assert claim(sgdstudy.train(make_problem("binary", l2=0), steps=100), "cvx-last")["verdict"] == "consistent"


def test_only_evidence_is_counted_and_looseness_is_shown(tmp_path):
    from sgdstudy.report.answer import run_lead

    run = sgdstudy.train(make_problem("binary"), steps=300, out=tmp_path)
    passed = {each["id"] for each in run.summary["claims"] if each["verdict"] == "consistent"}
    repeats = {"step-sum", "sc-product", "hit-grad", "hit-gap", "grad-const", "sc-const", "cvx-poly", "gower-const"}
    assert repeats < passed and f"Checks: {len(passed - repeats)} consistent." in run_lead(run).tiles[-1].note
    assert "times too high" in claim(run, "sc-const")["reason"]
    loose = float(f"{1 / claim(run, 'sc-const')['final_ratio']:.2g}")
    assert f">{loose:,g} times too high<" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("settings", [{"hold": 1}, {"hold": -0.1}, {"hold": 0.8, "warmup": 20}])
def test_a_linear_schedule_needs_room_to_fall(settings):
    with pytest.raises(InputError, match=r"schedule\.hold"):
        sgdstudy.Study(make_problem("ridge"), schedules.Linear(**settings), steps=100)
