"""`train`: schedules, tables, loggers, divergence and bad input."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from references import make_data, make_problem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sgdstudy
from sgdstudy import InputError, callbacks, data, schedules
from sgdstudy.theory import facts

TAU = np.arange(40)


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (schedules.Constant(0.02), 0.02 + 0 * TAU),
        (schedules.Inverse(0.3), 0.3 / (TAU + 1)),
        (schedules.Inverse(0.1, 5), 0.1 / (1 + TAU / 5)),
        (schedules.Sqrt(0.1), 0.1 / np.sqrt(TAU + 1)),
        (schedules.Poly(0.1, 0.7), 0.1 / (TAU + 1) ** 0.7),
        (schedules.Staged(0.1, [3, 10]), np.repeat([0.1, 0.05, 0.025], [3, 10, 27])),
        (
            schedules.Cosine(0.1, 4),
            np.where(TAU < 4, (TAU + 1) / 40, 0.05 + 0.05 * np.cos(np.pi * (TAU - 4) / 36)),
        ),
        (lambda step: 0.1 if step % 2 else 0.01, np.where(TAU % 2, 0.1, 0.01)),
    ],
)
def test_the_step_taken_is_the_formulas_and_the_logged_one(schedule, formula):
    """On (θ − 1)²/2 each step multiplies the distance by 1 − η."""
    run = sgdstudy.train(sgdstudy.Ridge(np.ones((3, 1)), np.ones(3), l2=0), schedule, steps=40, seeds=1, batch=2)
    distance = np.sqrt(run.steps["distance_sq"].to_numpy())
    np.testing.assert_allclose(1 - distance[1:] / distance[:-1], formula, atol=1e-12)
    np.testing.assert_allclose(run.steps["lr"][:-1], formula, rtol=1e-13)


def test_the_batch_doubles_up_to_n():
    run = sgdstudy.train(
        make_problem("ridge"), schedules.StagedBatch(0.01, [2, 1, 1]), batch=8, steps=6, sampling="distinct"
    )
    assert run.steps["batch"][:-1].tolist() == [8, 8, 16, 32, 40, 40]
    assert run.steps["batch_variance"][5] < 1e-25


@pytest.fixture(scope="module", params=["breast_cancer", "diabetes"])
def default_problem(request):
    loaded = data.load(request.param, classify=request.param == "breast_cancer")
    return (sgdstudy.Logistic if request.param == "breast_cancer" else sgdstudy.Ridge)(loaded.X, loaded.y)


@pytest.mark.parametrize(("name", "slope"), [("Constant", 0), ("Inverse", -1), ("Sqrt", -0.5), ("Staged", -1)])
def test_defaults_show_the_textbook_behaviour(default_problem, name, slope):
    run = sgdstudy.train(default_problem, getattr(schedules, name)(), measure_every=50)
    assert facts.slope(run, "suboptimality").value == pytest.approx(slope, abs=0.15)
    assert run.summary["facts"]["phase"]["value"] == ("descending" if slope else "floor")
    assert "auto" not in json.dumps(run.config)


def test_what_was_not_measured_is_null(tmp_path):
    run = sgdstudy.train(
        make_problem("binary"), batch=1, steps=25, seeds=3, measure_every=10, out=tmp_path, report=False
    )
    table = pyarrow.parquet.read_table(tmp_path / "steps.parquet")
    assert table["variance_estimate"].null_count == 26
    assert run.steps.dropna(subset="loss")["step"].tolist() == [0, 10, 20, 25]
    assert run.steps.iloc[-1][["lr", "batch", "batch_loss", "batch_variance"]].isna().all()
    edited = sgdstudy.train(make_problem("binary"), steps=3, seeds=1).steps
    edited.loc[0, "heldout_loss"] = 1.0
    assert edited["heldout_loss"][0] == 1 and edited["heldout_accuracy"].isna().all()
    loaded = sgdstudy.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.steps, run.steps)
    pd.testing.assert_frame_equal(loaded.seeds, run.seeds)
    assert loaded.summary == run.summary
    by_step = run.seeds.groupby("step")["loss"]
    np.testing.assert_allclose(
        run.steps.loc[run.snapshots, ["loss", "loss_sem"]], by_step.agg(["mean", "sem"]), atol=1e-15
    )


def test_estimates_are_unbiased():
    steps = sgdstudy.train(make_problem("binary"), batch=5, sampling="distinct", steps=20, seeds=4000).steps[:-1]
    for name in ("variance", "suboptimality"):
        assert (abs(steps[f"{name}_estimate"] - steps[name]) < 5 * steps[f"{name}_estimate_sem"]).all()


def test_the_noise_scale_is_exact_or_null():
    exact, sparse = (sgdstudy.train(make_problem("mlp"), steps=120, seeds=4, measure_every=k).steps for k in (1, 45))
    assert sparse.dropna(subset="noise_scale")["step"].tolist() == [0, 45, 90, 120]
    np.testing.assert_allclose(sparse["noise_scale"].dropna(), exact["noise_scale"][[0, 45, 90, 120]], rtol=1e-3)
    np.testing.assert_allclose(exact["noise_scale"], exact["variance"] / exact["grad_norm_sq"])


def test_the_full_batch_is_gradient_descent():
    run = sgdstudy.train(make_problem("binary"), batch="full", steps=30, seeds=4)
    np.testing.assert_allclose(run.steps["batch_grad_norm_sq"][:-1], run.steps["grad_norm_sq"][:-1])
    assert run.steps["loss_sem"].max() == 0 and len(run.seeds) == 4 * 31
    assert {c["id"]: c["verdict"] for c in run.summary["claims"]}["zero-noise"] == "consistent"


def scalars(folder):
    events = EventAccumulator(str(next((folder / "tensorboard").iterdir())), size_guidance={"scalars": 0}).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_loggers_get_every_step(tmp_path):
    csv = CSVLogger(tmp_path, name="csv", version="")
    run = sgdstudy.train(make_problem("ridge"), steps=137, seeds=4, out=tmp_path, logger=[True, csv], report=False)
    found = scalars(tmp_path)
    assert list(found["gradient/batch_grad_norm_sq"]) == list(range(137))
    np.testing.assert_allclose(list(found["objective/suboptimality"].values()), run.steps["suboptimality"], rtol=1e-6)
    upper = run.steps["loss"] + 2 * run.steps["loss_sem"]
    np.testing.assert_allclose(list(found["within_2_sem/loss/upper"].values()), upper, rtol=1e-6)
    assert found["theory/gower-const"][137] > found["objective/distance_sq"][137]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "csv/metrics.csv")["loss"], run.steps["loss"])


def test_a_long_run_is_thinned_for_loggers_only(monkeypatch, tmp_path):
    monkeypatch.setattr("sgdstudy.plan.MOST_POINTS", 100)
    run = sgdstudy.train(make_problem("ridge"), steps=1001, seeds=2, out=tmp_path, report=False)
    logged = set(scalars(tmp_path)["objective/batch_loss"])
    assert run.summary["tensorboard_every"] == 11 and {*range(0, 1001, 11), 1000} <= logged and len(logged) < 200
    assert run.steps["batch_loss"].count() == 1001


def test_a_run_is_silent_and_leaves_no_trace(tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    problem = make_problem("mlp")
    threads, random = torch.get_num_threads(), torch.get_rng_state()
    sgdstudy.train(problem, steps=5, seeds=2)
    sgdstudy.train(make_problem("ridge"), steps=5)
    assert capfd.readouterr() == ("", "") and not recwarn.list and not list(tmp_path.iterdir())
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("kind", ["ridge", "binary", "mlp"])
def test_a_diverging_run_stops_and_names_a_safe_step(kind, tmp_path):
    problem = make_problem(kind)
    run = sgdstudy.train(
        problem, schedules.Constant(100.0), steps=100_000, seeds=4, out=tmp_path, report=kind == "ridge"
    )
    assert sgdstudy.load(tmp_path).status == "diverged"
    assert 1 < len(run.steps) < 100 and np.isfinite(run.steps["batch_loss"][:-1]).all()
    safe = schedules.Constant(0.9 * run.summary["facts"]["safe_step"]["value"] if problem.convex else 0.1)
    assert sgdstudy.train(problem, safe, steps=500, seeds=4).status == "finished"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch=0.*at least 1, or full"),
        ({"batch": 2.5}, "batch=2.5"),
        ({"batch": 41, "sampling": "distinct"}, "batch=41 is more than the 40 rows"),
        ({"sampling": "random"}, "iid, distinct, shuffle"),
        ({"steps": -1}, "steps=-1"),
        ({"steps": 10**12}, "GB.*Lower steps"),
        ({"seeds": 10**9}, "GB.*Lower steps"),
        ({"seed": -1}, "seed=-1"),
        ({"measure_every": 0}, "measure.every=0"),
        ({"optimizer": "adm"}, "sgd, momentum, adam, svrg"),
        ({"optimizer": "svrg", "loop": "plain"}, "loop=blocks"),
        ({"dtype": "float16"}, "float64, float32"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({"loop": "plain", "seeds": 4}, "runs one"),
        ({"trainer": {"precision": "bf16-mixed"}}, "loop=plain"),
        ({"schedule": lambda step: 1 - step}, "η = -1.0 at step 2"),
        ({"schedule": "sqrt"}, "no schedule"),
        ({"schedule": schedules.Cosine(warmup=50), "steps": 20}, "warmup=50"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        sgdstudy.train(make_problem("ridge"), **options)


def test_bad_problems():
    X, y = make_data("binary")
    for make, message in [
        (lambda: sgdstudy.Logistic(X * np.nan, y), "nan|NaN"),
        (lambda: sgdstudy.Logistic(X, 0 * y), "two classes"),
        (lambda: sgdstudy.Ridge(X, y, l2=-1), "problem.l2=-1"),
        (lambda: sgdstudy.Ridge(0 * X, y), "longest row"),
        (lambda: sgdstudy.CNN(X, y), "problem=mlp"),
        (lambda: sgdstudy.MLP(X, y, hidden=[10**6, 10**6]), "narrower"),
        (lambda: schedules.Sqrt(0), "schedule.lr=0"),
    ]:
        with pytest.raises(InputError, match=message):
            make()


def test_the_meters_do_not_share_a_name_with_the_modules_own_log(tmp_path):
    import lightning

    class Logs(sgdstudy.PlainModule):
        def training_step(self, batch, index):
            self.log("batch_loss", -1.0)
            return super().training_step(batch, index)

    options = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu", "max_epochs": 1}
    logger, meter = CSVLogger(tmp_path, name="", version=""), sgdstudy.callbacks.Suboptimality()
    module = Logs(sgdstudy.Study(make_problem("ridge"), steps=6, loop="plain"))
    lightning.Trainer(logger=logger, callbacks=[meter], log_every_n_steps=1, **options).fit(module)
    table = pd.read_csv(tmp_path / "metrics.csv")
    assert table["batch_loss"].dropna().tolist() == [-1] * 6 and (table["sgdstudy/batch_loss"].dropna() > 0).sum() == 6


@pytest.mark.parametrize("loop", ["blocks", "plain"])
def test_the_meters_are_real_under_train(loop, tmp_path):
    meter = callbacks.GradientVariance()
    train = partial(sgdstudy.train, make_problem("ridge"), steps=20, batch=8, loop=loop)
    run = train(callbacks=[meter])
    assert meter.history["variance"] == run.steps["variance"].to_dict() and "loss" not in meter.history
    for kept in (callbacks.GradientNorm, callbacks.Suboptimality):
        alone = train(meters=[kept()], out=tmp_path / kept.kind, report=loop == "blocks")
        assert set(alone.steps.dropna(axis=1, how="all")) & set(meter.names) == set()
        assert not [tag for tag in scalars(alone.folder) if tag.startswith("variance")]
        name = kept().names[0]
        np.testing.assert_array_equal(alone.steps[name], run.steps[name])
    for idle in (callbacks.GradientNorm(every=5), callbacks.GradientNorm([1]), callbacks.Suboptimality(f_star=7)):
        with pytest.raises(InputError, match="no effect here"):
            train(callbacks=[idle])


def test_a_finished_folder_still_fills_a_meters_history(tmp_path):
    train, meter = (
        partial(sgdstudy.train, make_problem("ridge"), steps=9, out=tmp_path, report=False),
        callbacks.GradientNorm(),
    )
    first = train()
    train(callbacks=[meter])
    assert meter.history["grad_norm_sq"] == first.steps["grad_norm_sq"].to_dict()


@pytest.mark.parametrize(("loop", "key"), [("blocks", "theta"), ("plain", "network.weight")])
def test_model_checkpoint_saves_the_weights(tmp_path, loop, key):
    saver = ModelCheckpoint(tmp_path, monitor="suboptimality")
    run = sgdstudy.train(make_problem("ridge"), steps=20, loop=loop, callbacks=[saver])
    np.testing.assert_array_equal(torch.load(saver.best_model_path)["state_dict"][key], run.weights)
    assert saver.best_model_score == run.final("suboptimality")[0]
