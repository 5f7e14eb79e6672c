import json
from pathlib import Path

import numpy as np
import pytest
from hydra.core.global_hydra import GlobalHydra
from references import make_problem

import sgdstudy
from sgdstudy import InputError
from sgdstudy.cli.reproduce import dispatch
from sgdstudy.experiments import batch_variance
from sgdstudy.experiments.lab import Lab
from sgdstudy.sampling import Sampler

# What makes each quick enough for a test.
SMALLER = {
    "batch_rate": ["experiment.batches=[1,2,4,16,256,4096]"],
    "batch_variance": ["problem=ridge", "experiment.largest_batch=16", "data.rows=100"],
    "convex": ["experiment.powers=[0.25,0.75]"],
    "divergence": [],
    "noise_floor": ["problem=ridge", "experiment.factors=[1,4]"],
    "nonconvex": ["problem=mlp", "data.rows=200", "experiment.steps=300", "experiment.powers=[1,1.5]"],
    "remedies": ["problem=ridge", "problem.l2=1", "experiment.passes=40"],
    "saddle": [],
    "schedules": ["experiment.steps=300", "experiment.seeds=32"],
    "shuffling": ["problem=logistic", "experiment.factors=[2,8]"],
    "staged": ["problem=ridge", "problem.l2=0.1", "experiment.steps=3000"],
    "strongly_convex": ["experiment.steps=5000"],
}


def reproduce(folder, *overrides):
    try:
        status = dispatch([*overrides, f"hydra.run.dir={folder}"])
    finally:
        GlobalHydra.instance().clear()
    return status, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", sorted(path.stem for path in Path(__file__).parents[1].glob("conf/experiment/*.yaml")))
def test_each_experiment_agrees_with_its_theory(name, tmp_path):
    status, results = reproduce(tmp_path, f"experiment={name}", *SMALLER.get(name, []))
    assert (status, results[name]["verdict"]) == (0, "consistent"), results[name]["checks"]
    page = (tmp_path / "report.html").read_text()
    assert "<figure>" in page and f"experiment={name}" in page
    assert set(sgdstudy.load(tmp_path).table["verdict"]) == {"consistent"}
    if name == "batch_variance":
        assert page.index("95% interval") < page.index("<figure>") < page.index("The checks")
        found = results[name]
        assert (
            found["batch"] == [1, 2, 4, 8, 16]
            and found["slope_interval"][0] < found["slope"] < found["slope_interval"][1]
        )
        assert found["measured"] != found["predicted"]
        np.testing.assert_allclose(found["measured"], found["predicted"], rtol=0.05)


@pytest.mark.parametrize("kind", ["binary", "mlp", "cnn"])
def test_the_law_holds_on_each_problem(kind):
    outcome = batch_variance.run(Lab({kind: make_problem(kind)}), steps=10, largest_batch=16)
    assert outcome.verdict == "consistent" and outcome.numbers["slope"] == pytest.approx(-1, abs=0.03)


@pytest.mark.parametrize("kind", ["ridge", "mlp"])
def test_a_sampler_that_repeats_one_row_fails_the_law(kind, monkeypatch):
    honest = Sampler.rows
    monkeypatch.setattr(Sampler, "rows", lambda *arguments: honest(*arguments[:-1], 1).repeat(1, 1, arguments[-1]))
    outcome = batch_variance.run(Lab({kind: make_problem(kind)}), steps=2, largest_batch=8)
    assert outcome.verdict == "violated" and outcome.numbers["slope"] == pytest.approx(0, abs=0.05)


def test_an_unsuitable_problem_is_not_applicable(tmp_path):
    status, results = reproduce(tmp_path, "experiment=divergence", "problem=logistic")
    assert (status, results["divergence"]["verdict"]) == (0, "not_applicable")


def test_an_unknown_experiment_is_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean saddle"):
        reproduce(tmp_path, "experiment=sadle")
