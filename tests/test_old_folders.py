"""Folders that version 0.1.0 wrote, which tests/folders holds without most of their figures."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from test_cli_helpers import command

import sgdstudy
from sgdstudy.cli import report

COMMON = ["device=cpu", "seeds=2", "logger=none", "data.rows=60", "batch=4"]
RUNS = {
    "run": ["problem=ridge", "schedule=sqrt"],
    "interrupted": ["schedule=sqrt", "schedule.lr=0.1"],
    "network": ["problem=mlp", "problem.hidden=[3]", "measure.every=4", "schedule.lr=0.1"],
    "momentum": ["problem=ridge", "optimizer=momentum"],
    "adam": ["problem=ridge", "optimizer=adam"],
    "plain": ["seeds=1", "loop=plain", "optimizer=momentum", "measure.every=4", "schedule.lr=0.01"],
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "folders", tmp_path / "folders"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return whole == part


@pytest.mark.parametrize("name", RUNS)
def test_a_run_loads_whole_rebuilds_its_report_and_goes_on(name, monkeypatch):
    run = sgdstudy.load(name)
    assert holds(run.summary, json.loads(Path(name, "summary.json").read_text()))
    pd.testing.assert_frame_equal(run.steps, pd.read_parquet(f"{name}/steps.parquet"))
    assert run.weights.shape == (run.config["seeds"], run.summary["problem"]["parameters"])
    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", name])
    report.main()
    assert "base64,iVBOR" in Path(name, "report.html").read_text()

    for folder in (name, "fresh"):
        assert command(*COMMON, *RUNS[name], "steps=20", "report=false", f"hydra.run.dir={folder}") == 0
    resumed, fresh = sgdstudy.load(name), sgdstudy.load("fresh")
    rtol, atol = (1e-4, 1e-6) if name == "network" else (1e-9, 1e-12)
    pd.testing.assert_frame_equal(resumed.steps, fresh.steps, rtol=rtol, atol=atol)
    assert resumed.steps["batch_loss"][:7].equals(run.steps["batch_loss"][:7])


def test_a_folder_keeps_its_seeds_where_auto_would_choose_others():
    automatic = [each for each in COMMON if each != "seeds=2"]
    assert command(*automatic, *RUNS["network"], "steps=20", "report=false", "hydra.run.dir=network") == 0
    assert sgdstudy.load("network").weights.shape[0] == 2 and len(sgdstudy.load("network").steps) == 21


def test_a_sweep_loads_whole_and_gains_runs():
    sweep = sgdstudy.load("sweep")
    assert list(sweep.runs) == ["batch=2", "batch=4"] and list(sweep.failures) == ["batch=0"]
    assert sweep.table["loss"].dropna().tolist() == pytest.approx(pd.read_csv("sweep/runs.csv")["loss"].dropna())
    assert command("-m", *COMMON[:-1], "steps=12", "batch=0,2,8", "hydra.sweep.dir=sweep") == 1
    assert list(sgdstudy.load("sweep").runs) == ["batch=2", "batch=4", "batch=8"]
    assert "batch=8" in Path("sweep/report.html").read_text()
