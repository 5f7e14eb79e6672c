"""What a user can bring: a loss, a problem, a start and a bound."""

from functools import cached_property, partial

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from population import violations
from references import assert_same_tables, make_data, make_problem
from test_cli_helpers import SMALL, command
from torch.nn import functional as F

import sgdstudy
from sgdstudy import InputError, LinearModel, schedules
from sgdstudy.problems import Constants, Moments, Problem, take
from sgdstudy.report.pages import write_run_report
from sgdstudy.theory import assumptions, bounds

HUBER = partial(F.huber_loss, reduction="none")


def verdicts(run):
    return {claim.id: claim.verdict for claim in run.info.claims}


@pytest.mark.parametrize(
    ("scale", "l2", "sparse"), [(1, 0.1, False), (1, 0, True), (1000, 0, False), (1000, 1e-6, False)]
)
def test_huber_regression_matches_scipy(scale, l2, sparse):
    X, y = make_data("ridge", n=200, sparse=sparse)
    y = scale * (y + np.random.default_rng(0).standard_t(2, 200))
    problem = LinearModel(X, y, loss=HUBER, curvature=1, l2=l2)

    def value(theta):
        return scipy.special.huber(1, X @ theta - y).mean() + l2 / 2 * theta @ theta

    def gradient(theta):
        return (X @ theta - y).clip(-1, 1) @ X / len(y) + l2 * theta

    near = scipy.optimize.minimize(value, np.zeros(5), jac=gradient, tol=1e-13).x
    best = scipy.optimize.root(gradient, near, tol=1e-15).x
    np.testing.assert_allclose(problem.optimum, best, rtol=1e-9)
    assert problem.constants.f_star == pytest.approx(value(best), rel=1e-12)
    run = sgdstudy.train(problem, steps=200, seeds=16)
    assert not violations(run) and verdicts(run)["cvx-step"] == "consistent"


@pytest.mark.parametrize("loop", ["blocks", "plain"])
def test_an_own_logistic_loss_gets_what_the_built_in_one_does(loop):
    X, y = make_data("binary")
    own = LinearModel(X, y, lambda z, y: F.softplus(z) - y * z, 0.25, l2=0.05, heldout=(X, y))
    built_in = sgdstudy.Logistic(X, y, l2=0.05, heldout=(X, y))
    ours, theirs = (sgdstudy.train(each, batch=4, steps=30, loop=loop) for each in (own, built_in))
    for table in (theirs.steps, theirs.seeds):
        table.loc[:, table.columns.str.startswith("heldout_accuracy")] = np.nan
    assert_same_tables(ours, theirs, 1e-9)
    assert verdicts(ours) == verdicts(theirs)


def test_an_own_loss_with_no_minimiser_says_so():
    X, _ = make_data("binary")
    problem = LinearModel(X, np.sign(X[:, 0]), lambda z, y: F.softplus(-y * z), 0.25, l2=0)
    assert problem.optimum is None and problem.constants.f_star < 1e-8


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (HUBER, {"curvature": 0.9}, r"curvature=0.9 is refuted.*at least 1 "),
        (lambda z, y: (z - y).abs(), {"curvature": 1000}, "refuted.*kink"),
        (lambda z, y: z.exp() - y * z, {}, "refuted"),
        (lambda z, y: (z - y).square().log1p() / 2, {}, "not convex"),
        (F.huber_loss, {}, "reduction='none'"),
        (lambda z, y: np.log(z), {}, "written in PyTorch"),
        (lambda z, y: (z - y - 9).abs(), {}, "refuted.*kink"),
        (lambda z, y: (1 - y * z).relu(), {}, "refuted.*kink"),
        (lambda z, y: y * z, {"l2": 0}, "no least value"),
        (HUBER, {"initial": [1, 2]}, "Give 5 finite numbers"),
    ],
)
def test_a_bad_loss_is_refused(loss, options, message):
    with pytest.raises(InputError, match=message):
        LinearModel(*make_data("ridge"), loss, **{"curvature": 1} | options)


@pytest.mark.parametrize(("kind", "l2"), [("ridge", 0.1), ("ridge", 0), ("binary", 0.1), ("multinomial", 0.1)])
def test_every_constant_follows_the_start(kind, l2):
    X, y = make_data(kind)
    X = np.column_stack([X, X[:, 0]])  # With no penalty, a line of minimisers.
    base = sgdstudy.Ridge if kind == "ridge" else sgdstudy.Logistic
    start = np.random.default_rng(1).normal(size=base(X, y).size) * 3

    class Overriding(base):
        def initial(self):
            return torch.tensor(start)

    given, overriding = (
        sgdstudy.train(p, steps=300, batch=8) for p in (base(X, y, l2, initial=start), Overriding(X, y, l2))
    )
    assert_same_tables(given, overriding)
    assert not violations(given)
    assert given.constants["initial_loss"] == pytest.approx(given.steps["loss"][0])
    assert given.constants["initial_distance_sq"] == pytest.approx(given.steps["distance_sq"][0])
    assert given.final("distance_sq")[0] < 0.05 * given.steps["distance_sq"][0]
    plain = sgdstudy.train(base(X, y, l2, initial=start), steps=1, loop="plain")
    assert plain.steps["loss"][0] == pytest.approx(given.steps["loss"][0])


class Mean(Problem):
    """f_i = ‖θ − x_i‖²/2, with only what the contract demands."""

    convex, classify = True, False

    def __init__(self, X, y, heldout=None):
        super().__init__(X, y)
        self.size = X.shape[1]

    @cached_property
    def constants(self):
        return Constants(L=1.0, f_star=self.X.var(0).sum() / 2, initial_loss=((1 - self.X) ** 2).sum(1).mean() / 2)

    def initial(self):
        return torch.ones(self.size)

    def moments(self, theta, rows):
        gradients = theta[:, None] - take(self.inputs, rows)
        squares = gradients.square().sum(2).mean(1)
        return Moments(squares / 2, gradients.mean(1), squares)


NEAR = bounds.Bound("near", "d ≤ 2d_0", bounds.DISTANCE, assumptions.STRONGLY, lambda e: np.full(len(e.t), 2 * e.d_0))


def test_a_problem_a_loss_and_a_bound_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "problem").mkdir()
    (tmp_path / "problem/mean.yaml").write_text(f"_target_: {__name__}.Mean")
    assert command(*SMALL[1:], "-cd", ".", "problem=mean", "hydra.run.dir=mean") == 0
    run = sgdstudy.load("mean")
    assert run.final("suboptimality")[0] == pytest.approx(run.final("loss")[0] - run.constants["f_star"])
    assert run.summary["facts"]["phase"]["value"] == "floor" and verdicts(run)["grad-bound"] == "consistent"

    huber = ["problem=linear", "problem.loss._target_=torch.nn.functional.huber_loss", "+problem.loss.reduction=none"]
    arguments = [*SMALL[1:], *huber, "problem.curvature=1", "report=false", "hydra.run.dir=huber"]
    assert command(*arguments, f"bounds=[{__name__}.NEAR]") == 0
    assert verdicts(sgdstudy.load("huber"))["near"] == "consistent"
    assert "another objective" in command(*arguments, "+problem.loss.delta=2.0")


def test_a_problem_that_breaks_the_contract_is_named():
    with pytest.raises(TypeError, match=r"constants.*initial.*moments"):
        type("Empty", (Problem,), {})(*make_data("ridge"))


def test_an_own_bound_is_judged_drawn_and_kept(tmp_path, monkeypatch):
    false = bounds.Bound("false", "ε ≤ 10⁻⁶", bounds.GAP, (), lambda e: 1e-6)
    train = partial(sgdstudy.train, make_problem("ridge"), steps=50, out=tmp_path, report=False)
    train()
    run = train(bounds=[NEAR, false])
    assert list(violations(run)) == ["false"]
    assert "bound: near" in [line.get_label() for line in sgdstudy.plot(run)["distance_sq_bounds"].axes[0].lines]
    write_run_report(sgdstudy.load(tmp_path))
    assert "ε ≤ 10⁻⁶" in (tmp_path / "report.html").read_text()
    try:
        listed = bounds.BOUNDS
        listed += (NEAR,)
        assert verdicts(train(out=None))["near"] == "consistent"
    finally:
        bounds.BOUNDS.remove(NEAR)


@pytest.mark.parametrize("settings", [{}, {"loop": "plain", "seeds": 1}, {"batch": "full"}])
def test_weights_and_paths(settings, tmp_path):
    problem = make_problem("ridge", d=2)
    run = sgdstudy.train(problem, schedules.Sqrt(), **{"steps": 40, "seeds": 3} | settings, out=tmp_path, report=False)
    loaded = sgdstudy.load(tmp_path)
    np.testing.assert_array_equal(loaded.weights, run.weights)
    np.testing.assert_allclose(
        ((run.weights - problem.optimum) ** 2).sum(1), run.per_seed("distance_sq")[-1], rtol=1e-6
    )
    path = sgdstudy.plot(loaded)["paths"].axes[0].lines[0].get_xydata()
    np.testing.assert_allclose(path[[0, -1]], [[0, 0], run.weights[0]], atol=1e-14)
    grid = loaded.info.landscape
    corner = np.array([grid["x"][0], grid["y"][-1]])
    assert grid["F"][-1][0] == pytest.approx(
        np.mean((problem.X @ corner - problem.y) ** 2) / 2 + 0.025 * corner @ corner
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: (z.detach() - y) ** 2,
        lambda z, y: (z.detach() - y) * (z - y),
        lambda z, y: (z - y) ** 2 + (z > 0),
    ],
)
def test_a_loss_whose_gradient_is_not_its_slope_is_refused(loss):
    with pytest.raises(InputError, match="but its gradient is"):
        sgdstudy.LinearModel(*make_data("ridge"), loss, curvature=2)


@pytest.mark.parametrize("loop", ["blocks", "plain"])
@pytest.mark.parametrize("kind", [sgdstudy.Logistic, sgdstudy.MLP])
def test_a_problem_keeps_the_data_that_it_was_given(kind, loop):
    X, y = make_data("binary")
    problem, untouched = kind(X, y), kind(X.copy(), y.copy())
    X *= 3
    y[:] = 0
    assert_same_tables(*(sgdstudy.train(each, steps=5, seeds=1, loop=loop) for each in (problem, untouched)))
