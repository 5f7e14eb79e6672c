import importlib.util

import numpy as np
import pytest
from references import make_data, make_problem, ridge_by_enumeration

import sgdstudy
from sgdstudy import schedules
from sgdstudy.steppers.base import Stepper
from sgdstudy.theory import ridge
from sgdstudy.theory.bounds import BOUNDS
from sgdstudy.theory.checks import check
from sgdstudy.theory.evidence import Evidence
from sgdstudy.theory.statistics import fit_slope


def verdicts(run):
    return {claim["id"]: claim["verdict"] for claim in run.summary["claims"]}


def test_exact_moments_match_every_batch_sequence():
    (X, y), lr = make_data("ridge", n=4, d=3), np.array([0.2, 0.1, 0.15, 0.05, 0.1])
    curves = ridge.ExactMoments(sgdstudy.Ridge(X, y, l2=0.3)).curves(lr, np.ones(5))
    gap, averaged = ridge_by_enumeration(X, y, 0.3, lr)
    np.testing.assert_allclose(curves["suboptimality"], gap, rtol=1e-12)
    np.testing.assert_allclose(curves["averaged_suboptimality"], averaged, rtol=1e-12)


def test_the_critical_step_of_one_long_row():
    problem = sgdstudy.Ridge(np.sqrt(10) * np.eye(10, 1), np.ones(10), l2=0)
    assert [ridge.ExactMoments(problem).critical_step(factor) for factor in (1, 0)] == pytest.approx([0.2, 2])


def test_the_floor_is_the_curves_limit():
    run = sgdstudy.train(make_problem("ridge"), batch=4, steps=3000, seeds=1, exact_curve=True)
    assert run.constants["exact_floor"] == pytest.approx(run.steps["expected_suboptimality"].iat[-1], rel=1e-9)


@pytest.mark.parametrize("sampling", ["iid", "distinct"])
def test_seed_means_match_the_exact_moments(sampling):
    run = sgdstudy.train(
        make_problem("ridge"),
        schedules.StagedBatch(0.05, [20, 20]),
        batch=3,
        sampling=sampling,
        steps=60,
        seeds=2048,
    )
    rows = run.steps.loc[run.snapshots[1:]]
    for name in ridge.CURVES[:5]:
        assert (abs(rows[name] - rows[f"expected_{name}"]) < 5 * rows[f"{name}_sem"]).all(), name
    np.testing.assert_allclose(2048 * rows["suboptimality_sem"] ** 2, rows["expected_gap_variance"], rtol=0.6)


def test_against_the_independent_oracle(real_data):
    if not (path := real_data.parent / "yardstick/oracle.py").exists():
        pytest.skip("the oracle is not beside the data")
    spec = importlib.util.spec_from_file_location("oracle", path)
    spec.loader.exec_module(oracle := importlib.util.module_from_spec(spec))
    reference = oracle.RidgeOracle(*make_data("ridge"), 0.05)
    run = sgdstudy.train(
        make_problem("ridge"), schedules.Constant(0.05), batch=4, sampling="distinct", steps=50, seeds=1024
    )
    expected = reference.trajectory(np.zeros(5), np.full(50, 0.05), 4, replace=False)
    for ours, theirs in zip(ridge.CURVES[:5], ("gap", "grad_sq", "dist_sq", "variance", "averaged_gap"), strict=True):
        np.testing.assert_allclose(run.steps[f"expected_{ours}"], expected[theirs], rtol=1e-10)
        assert (abs(run.steps[ours] - expected[theirs]) < 5 * run.steps[f"{ours}_sem"] + 1e-12).all()
    assert run.constants["critical_step"] == pytest.approx(reference.critical_step(4, False))
    assert run.constants["exact_floor"] == pytest.approx(reference.stationary(0.05, 4, False)["gap"])


def toy(schedule, **settings):
    """f = (θ − 1 ∓ 1)²/2 at b = 1, from θ = 0: L = μ = V = d_0 = 1, ε_0 = 1/2 and G² = 2."""
    return sgdstudy.train(sgdstudy.Ridge(np.ones((2, 1)), [0.0, 2.0], l2=0), schedule, batch=1, **settings)


@pytest.mark.parametrize(
    ("schedule", "by_hand"),
    [
        (schedules.Constant(0.1), {
            "grad-const": 0.6, "bcn": 1.1, "ghadimi-lan": 1.1, "sc-const": 0.05 + 0.45 * 0.8**10,
            "sc-decay": 0.05 + 0.45 * 0.8**10, "bcn-const": 0.05 + 0.45 * 0.9**10, "cvx-step": 0.6, "handbook": 1.2,
            "cvx-avg": 0.6, "cvx-poly": 0.6, "dekel": 0.5 + 0.1 / 1.8, "dist-const": 0.1 + 0.9 * 0.8**10,
            "gower-const": 0.9**10 + 0.2, "contraction": 1 / 9 + 8 / 9 * 0.82**10,
        }),
        (schedules.Inverse(0.25, 8), {"sc-inv": 4 / 18, "bcn-inv": 4 / 18, "dist-inv": 8 / 18, "offset": 8 / 18}),
        (schedules.Inverse(0.25), {"grad-inv": (2 + np.pi**2 / 24) / np.log(11)}),
        (schedules.Inverse(0.25), {"sc-slow": (0.5 + 2**0.5 * 3 / 16) / 11**0.5}),
        (schedules.Sqrt(0.5), {"cvx-sqrt": 2 / 10**0.5, "grad-sqrt": (0.5 + (1 + np.log(10)) / 4) / (11**0.5 - 1)}),
        (schedules.Staged(0.5, [9]), {"staged": 0.5 + 0.75 * 0.5}),
        (lambda k: 0.5 if k <= 4 else (2 * k + 1) / (k + 1) ** 2, {"gower-switch": 0.8 + 0.16 / np.e**2}),
    ],
)  # fmt: skip
def test_bounds_at_step_ten_by_hand(schedule, by_hand):
    found = {claim.id: claim for claim in check(toy(schedule, steps=10, seeds=256))}
    assert {name: found[name].comparison.theory[-1] for name in by_hand} == pytest.approx(by_hand)
    assert {found[name].verdict for name in by_hand} == {"consistent"}


@pytest.mark.parametrize("name", ["Constant", "Inverse", "Sqrt", "Poly", "Staged", "StagedBatch", "Cosine"])
def test_no_bound_lies_below_the_exact_expectation(name):
    run = sgdstudy.train(make_problem("ridge", l2=1.0), getattr(schedules, name)(), batch=2, steps=400, seeds=64)
    steps, claims = Evidence(run).t, {claim.id: claim for claim in check(run)}
    checked = [bound for bound in BOUNDS if bound.quantity.metric and claims[bound.id].comparison]
    for bound in checked:
        assert (
            run.steps[f"expected_{bound.quantity.metric}"].to_numpy()[steps] <= claims[bound.id].comparison.theory
        ).all()
    assert checked and "violated" not in verdicts(run).values()


@pytest.mark.parametrize("kind", ["ridge", "binary"])
def test_correct_runs_are_never_violated(kind):
    problem = make_problem(kind)
    for seed in range(20):
        schedule = (schedules.Constant(), schedules.Inverse(), schedules.Sqrt(), schedules.Staged())[seed % 4]
        run = sgdstudy.train(
            problem,
            schedule,
            batch=(1, 8, 64)[seed % 3],
            steps=600,
            seed=seed,
            measure_every=1 + seed // 15 * 99,
        )
        assert "violated" not in verdicts(run).values(), seed
        assert list(verdicts(run).values()).count("consistent") >= 5


@pytest.mark.parametrize("factor", [0.1, 0.7, 1.4])
def test_a_loop_with_the_wrong_step_is_caught(factor, monkeypatch):
    from dataclasses import replace

    start = Stepper.__init__
    monkeypatch.setattr(
        Stepper,
        "__init__",
        lambda self, problem, plan, seeds: start(self, problem, replace(plan, lr=factor * plan.lr), seeds),
    )
    found = verdicts(sgdstudy.train(make_problem("ridge"), steps=200))
    assert found["exact-moments"] == "violated"
    assert factor > 0.5 or found["gower-const"] == found["descent"] == "violated"


@pytest.mark.parametrize(
    ("kind", "settings", "claim", "reason"),
    [
        ("ridge", {"sampling": "shuffle", "batch": 8}, "grad-bound", "Shuffling"),
        ("ridge", {"schedule": schedules.Constant(0.5)}, "gower-const", "1/(2L_b)"),
        ("mlp", {}, "sc-const", "not convex"),
        ("binary", {}, "exact-moments", "ridge only"),
    ],
)
def test_a_broken_assumption_is_named(kind, settings, claim, reason):
    run = sgdstudy.train(make_problem(kind), steps=20, seeds=4, **settings)
    record = next(each for each in run.summary["claims"] if each["id"] == claim)
    assert record["verdict"] == "not_applicable" and reason in record["reason"]


def test_one_seed_tests_no_expectation():
    found = verdicts(sgdstudy.train(make_problem("ridge"), steps=50, seeds=1))
    assert found["gower-const"] == found["exact-moments"] == "inconclusive" and found["pl"] == "consistent"


def test_slope_intervals_cover():
    rng, x = np.random.default_rng(0), np.geomspace(10, 100, 12)
    fits = [
        fit_slope(x, x[:, None] ** (-1 + 0.1 * rng.normal(size=64)) * rng.chisquare(3, (12, 64))) for _ in range(200)
    ]
    true = -1 + 0.01 * np.log(x).mean()  # The slope of E x^(−1 + 0.1Z).
    assert 0.88 < np.mean([fit.low < true < fit.high for fit in fits]) < 0.99


@pytest.mark.parametrize("seed", range(3))
def test_one_outlier_that_no_seed_draws_violates_nothing(seed):
    X = np.random.default_rng(0).standard_normal((5000, 5))
    run = sgdstudy.train(sgdstudy.Ridge(X, np.append(1e4, X[1:].sum(1))), steps=200, seed=seed)
    assert "violated" not in verdicts(run).values()


def test_two_seeds_that_coincide_violate_nothing():
    problem = sgdstudy.Ridge(np.ones((2, 1)), [1.0, -1.0])
    assert "violated" not in verdicts(sgdstudy.train(problem, batch=1, steps=200, seeds=2, seed=9)).values()
