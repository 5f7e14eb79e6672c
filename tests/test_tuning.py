"""The search against brute force and exact moments, and the commands that are built on it."""

import json
import math
import shlex
import sys
from unittest import mock

import brute_force
import numpy as np
import pytest
from hydra.core.global_hydra import GlobalHydra
from hypothesis import given
from hypothesis import strategies as st
from references import make_data, make_problem
from test_cli_helpers import command
from torch.nn.functional import huber_loss

import sgdstudy
from sgdstudy import InputError, schedules
from sgdstudy.cli import tune
from sgdstudy.training import search, trials


@given(st.floats(-12, 12), st.floats(0.3, 3), st.floats(0.1, 30))
def test_it_finds_a_minimum_anywhere_even_beside_a_cliff(best, slope, cliff):
    def score(lr):
        x = math.log(lr) - best
        return math.inf if x > cliff else math.exp(slope * math.hypot(x, 0.3))

    assert score(search.minimise(score, 1.0)) < 1.15 * math.exp(0.3 * slope)


def test_a_flat_score_keeps_the_start():
    assert search.minimise(lambda lr: 1.0, 0.25) == 0.25


@pytest.mark.parametrize("name", ["breast_cancer", "diabetes", "california", "digits"])
@pytest.mark.parametrize("kind", [schedules.Inverse, schedules.Cosine])
def test_the_chosen_step_is_near_the_best_of_a_fine_grid(name, kind, real_data):
    size = {"steps": 200, "seeds": 16} if name == "digits" else {}
    assert brute_force.regret(brute_force.load(name), kind, **size) < 1.2


def test_on_california_cosine_wins_and_constant_does_not(real_data):
    gaps = {row["schedule"]: row["gap"] for row in sgdstudy.tune(brute_force.load("california")).summary["ranking"]}
    assert min(gaps, key=gaps.get) == "cosine" and gaps["constant"] > 5 * gaps["cosine"]


@pytest.mark.parametrize("number", [2, 20])
def test_the_critical_batch_of_ridge(number):
    exact, found = brute_force.critical_batch(number)
    assert 1 / 1.2 < found["value"] / exact < 1.2
    assert found["value"] / 1.3 < found["interval"][0] < found["value"] < found["interval"][1] < 1.3 * found["value"]


def test_the_critical_batch_is_never_extrapolated_silently():
    problem, target = brute_force.ridge_case(2)
    usual, few = (sgdstudy.tune(problem, target=target, batch=batch).summary for batch in ([128, 256, 512], [8]))
    assert few["critical_batch"]["value"] == pytest.approx(usual["critical_batch"]["value"], rel=0.15)
    assert all(row["steps_interval"][0] <= row["steps"] <= row["steps_interval"][1] for row in few["batches"])
    places = [
        sgdstudy.tune(make_problem("binary", n=20), target=each).summary["critical_batch"] for each in (0.95, 1e-3)
    ]
    assert [each["beside_those_tried"] for each in places] == ["below", "above"]


def test_best_keeps_the_automatic_offset_and_other_seeds():
    problem = make_problem("ridge")
    run = sgdstudy.train(problem, schedules.Inverse("best"), batch=4, steps=2000)
    lr, offset = run.config["schedule"]["lr"], run.config["schedule"]["offset"]
    assert offset == pytest.approx(2 / (problem.constants.mu * lr))
    tried = {row["lr"]: row["gap"] for row in run.summary["search"]}
    assert min(tried) < lr < max(tried) and tried[lr] != run.final("suboptimality")[0]
    assert sgdstudy.predict(problem, schedules.Inverse("best"), batch=4, steps=2000)["suboptimality"].iat[-1] > 0


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "adam"}, {"optimizer": "svrg"}, {"sampling": "shuffle"}, {"batch": "full"}, {"loop": "plain"}],
)
def test_best_is_no_worse_than_auto(settings):
    runs = [
        sgdstudy.train(make_problem("binary"), schedules.Sqrt(lr), **{"batch": 4, "steps": 30} | settings)
        for lr in ("best", "auto")
    ]
    best, auto = (run.final("suboptimality")[0] for run in runs)
    assert best < (3 if "loop" in settings else 1.2) * auto


def test_a_folder_keeps_the_step_that_was_found(tmp_path, monkeypatch):
    first = sgdstudy.train(make_problem("ridge"), schedules.Cosine("best"), steps=50, out=tmp_path, report=False)
    monkeypatch.setattr(search, "minimise", pytest.fail)
    again = sgdstudy.train(make_problem("ridge"), schedules.Cosine("best"), steps=50, out=tmp_path, report=False)
    assert again.config == first.config


def test_a_budget_of_samples_is_kept_and_batches_are_searched():
    found = sgdstudy.tune(make_problem("binary", n=300), epochs=10, schedule=schedules.Constant(), optimizer="svrg")
    rows = found.summary["ranking"]
    assert len({row["batch"] for row in rows}) > 1 and all(2000 < row["samples"] <= 3000 for row in rows)
    assert {"schedule", "lr", "batch", "steps", "gap", "status"} <= set(found.table)
    again = eval(
        found.summary["best"]["command"],
        {"sgdstudy": sgdstudy, "schedules": schedules, "problem": make_problem("binary", n=300)},
    )
    assert again.final("suboptimality")[0] == pytest.approx(found.summary["best"]["gap"], rel=1e-9)


def run_tune(*arguments):
    with mock.patch.object(sys, "argv", ["scripts/tune.py", *arguments]):
        try:
            tune.main()
        except SystemExit as end:
            return end.code
        finally:
            GlobalHydra.instance().clear()


@pytest.mark.parametrize(
    "arguments",
    [
        ["problem=ridge", "steps=300"],
        ["steps=100", "schedule=inverse,staged,poly", "schedule.power=0.6"],
        ["samples=2000", "schedule=constant,linear", "schedule.hold=0.5", "batch=8,32", "problem.l2=0.01"],
        ["problem=mlp", "data.rows=200", "seeds=4", "target=0.5", "batch=4,32"],
    ],
)
def test_the_printed_command_gives_the_printed_gap(arguments, tmp_path, capsys):
    assert run_tune(*arguments, f"hydra.run.dir={tmp_path}/search") == 0
    printed = capsys.readouterr().out
    ranking = json.loads((tmp_path / "search/tune.json").read_text()).get("ranking", [])
    for place, row in enumerate(ranking[1:]):
        assert command(*shlex.split(row["command"])[2:], "report=false", f"hydra.run.dir={tmp_path}/{place}") == 0
        assert sgdstudy.load(tmp_path / str(place)).final("suboptimality")[0] == pytest.approx(row["gap"], rel=1e-5)
    line, best = (
        printed.splitlines()[-1],
        json.loads((tmp_path / "search/tune.json").read_text())["best"],
    )
    assert line == best["command"] and line.startswith("python scripts/train.py ")
    assert command(*shlex.split(line)[2:], "report=false", f"hydra.run.dir={tmp_path}/run") == 0
    np.testing.assert_allclose(
        sgdstudy.load(tmp_path / "run").final("suboptimality"), [best["gap"], best["gap_sem"]], rtol=1e-5
    )
    found = sgdstudy.load(tmp_path / "search")
    assert found.summary["best"] == best and sgdstudy.plot(found) and "Step size" in found._repr_html_()
    assert ("Held-out accuracy" in (tmp_path / "search/report.html").read_text()) == ("problem=mlp" in arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["steps=10", "target=0.1"], "only one"),
        (["target=2"], "share of the first gap"),
        (["problem=mlp", "target=9"], "below the first loss"),
        (["target=0.1", "schedule=cosine"], "constant steps"),
        (["schedule.lr=0.1"], "chooses the step"),
        (["samples=0"], "at least 1"),
        (["samples=10", "batch=64"], "more than 10 samples"),
        (["optimizer=sgd,adam"], "only schedule and batch"),
        (["problem=mlp", "problem.f_star=1", "steps=100"], "below problem.f_star=1"),
        (["batch=0"], "at least 1"),
        (["rank_by=heldout_loss"], "needs held-out rows"),
        (["targt=0.1"], "Did you mean target"),
    ],
)
def test_bad_input_leaves_nothing(arguments, words, tmp_path):
    assert words in run_tune(*arguments, f"hydra.run.dir={tmp_path}/search") and not list(tmp_path.iterdir())


def test_a_search_replaces_no_other_result(tmp_path):
    problem, settings = make_problem("ridge"), {"schedule": schedules.Constant(), "out": tmp_path}
    for _ in range(2):
        sgdstudy.tune(problem, steps=20, **settings)
    before = (tmp_path / "tune.json").read_bytes()
    with pytest.raises(InputError, match="other settings"):
        sgdstudy.tune(problem, steps=30, **settings)
    with pytest.raises(InputError, match="holds a search"):
        sgdstudy.train(problem, steps=30, **settings)
    assert (tmp_path / "tune.json").read_bytes() == before


@pytest.mark.parametrize(
    "changed", [{"dtype": "float32"}, {"loss": lambda z, y: huber_loss(z, y, reduction="none", delta=0.5)}]
)
def test_a_search_on_another_loss_or_dtype_is_refused(changed, tmp_path):
    def search(loss=lambda z, y: huber_loss(z, y, reduction="none"), **settings):
        problem = sgdstudy.LinearModel(*make_data("ridge"), loss, curvature=1)
        sgdstudy.tune(problem, steps=5, schedule=schedules.Constant(), out=tmp_path, **settings)

    search()
    with pytest.raises(InputError, match=r"dtype is float64 there|another objective"):
        search(**changed)


@pytest.mark.parametrize("name", ["breast_cancer", "diabetes"])
def test_no_target_that_a_grid_reaches_is_refused(name):
    problem = brute_force.load(name)
    reached = [target for target in np.geomspace(0.5, 1e-6, 30) if brute_force.grid_reaches(problem, target, 500)]
    assert len(reached) > 20
    assert [target for target in [1e-3, *reached] if brute_force.is_refused(problem, target)] == []


def test_no_hand_set_schedule_beats_the_winner():
    assert brute_force.winner_over_hand_set(brute_force.load("breast_cancer"), epochs=20) < 1.1


@given(
    st.sampled_from([schedules.Constant, schedules.Inverse, schedules.Poly, schedules.Sqrt, schedules.Staged]),
    st.floats(1e-3, 200),
)
def test_lr_is_the_first_step(kind, lr):
    assert sgdstudy.Study(make_problem("binary"), kind(lr), batch=4, steps=100).plan.lr[0] == lr


def test_an_empty_first_stage_is_refused():
    with pytest.raises(InputError, match="empty stage"):
        schedules.Staged(1.0, stages=[0, 5])


def test_among_ties_the_smallest_step_wins():
    run = sgdstudy.train(make_problem("ridge"), schedules.Constant("best"), batch="full", steps=3000)
    converged = [row["lr"] for row in run.summary["search"] if row["gap"] and row["gap"] <= 1.02 * run.smallest_gap]
    assert len(converged) > 1
    assert run.config["schedule"]["lr"] == min(converged)


def test_few_seeds_choose_the_step_that_many_do():
    problem, settings = make_problem("mlp"), {"optimizer": "momentum", "batch": 8, "steps": 100}
    few, many = (sgdstudy.Study(problem, schedules.Constant("best"), seeds=n, **settings) for n in (4, 32))
    assert few.schedule == many.schedule


def test_a_winner_that_overfits_is_named_and_the_heldout_loss_can_rank():
    X, y = make_data("multinomial", n=120, d=16)
    problem = sgdstudy.MLP(X[:40], y[:40], heldout=(X[40:], y[40:]))
    settings = {"steps": 200, "batch": 8, "schedule": [schedules.Constant(), schedules.Poly(power=3)]}
    usual, heldout = (sgdstudy.tune(problem, rank_by=name, **settings) for name in ("gap", "heldout_loss"))
    lowest = min(row["heldout_loss"] for row in usual.summary["ranking"])
    assert lowest < usual.summary["best"]["heldout_loss"]
    assert "set rank_by=heldout_loss" in usual._repr_html_()
    assert heldout.summary["best"]["heldout_loss"] < lowest
    assert "It ends at a held-out loss of" in heldout._repr_html_()
    assert sgdstudy.plot(heldout)


@pytest.mark.parametrize(
    "start",
    [
        lambda problem, **out: sgdstudy.tune(problem, steps=50, **out).summary["ranking"],
        lambda problem, **out: sgdstudy.tune(problem, target=0.1, **out).summary["batches"],
        lambda problem, **out: sgdstudy.train(problem, schedules.Sqrt("best"), steps=50, **out).summary["search"],
    ],
)
def test_a_stopped_search_repeats_no_trial(start, tmp_path, monkeypatch):
    def counted(*arguments):
        if len(made) == stop_at:
            raise KeyboardInterrupt
        made.append(arguments)
        return run_trial(*arguments)

    run_trial, made, stop_at, problem = trials.run_trial, [], None, make_problem("ridge")
    monkeypatch.setattr(trials, "run_trial", counted)
    whole, count = start(problem, out=tmp_path / "whole"), len(made)
    made, stop_at = [], 6
    with pytest.raises(KeyboardInterrupt):
        start(problem, out=tmp_path / "stopped")
    with pytest.raises(InputError, match="has not finished"):
        sgdstudy.load(tmp_path / "stopped")
    with pytest.raises(InputError, match="other settings"):
        start(make_problem("ridge", l2=1.0), out=tmp_path / "stopped")
    journal, made, stop_at = tmp_path / "stopped/trials.npy", [], None
    journal.write_bytes(journal.read_bytes()[:-5])  # A kill cuts the last trial short.
    assert start(problem, out=tmp_path / "stopped") == whole
    assert len(made) == count - 5
    assert not journal.exists()
