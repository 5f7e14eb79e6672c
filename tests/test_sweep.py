import csv
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
from joblib import cpu_count
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups
from test_cli_helpers import (
    BLOCKS,
    SMALL,
    assert_same_tables,
    command,
    start,
    status_of,
    wait_for,
    with_callback,
    witnessed,
)

import sgdstudy
from sgdstudy import data
from sgdstudy.cli import build, report, sweep
from sgdstudy.cli.sweep_grid import run_name
from sgdstudy.runs import disk


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """Drawing the page is left to the tests that look at it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sgdstudy.report.sweep_page.write_sweep_report", lambda sweep: None)


@pytest.fixture(scope="module")
def schedules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedules")
    assert command("-m", *SMALL, "schedule=constant,poly,staged", "seed=0,1", f"hydra.sweep.dir={folder}") == 0
    return folder


def spreadsheet(folder):
    with open(Path(folder) / "runs.csv", encoding="utf-8-sig", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def test_a_sweep_has_its_runs_table_and_report(schedules):
    found = sgdstudy.load(schedules)
    names = [f"schedule={name},seed={seed}" for name in ("constant", "poly", "staged") for seed in (0, 1)]
    assert list(found.runs) == list(found.table["run"]) == list(spreadsheet(schedules)) == names
    assert found.swept == ["schedule", "seed"] and not found.failures and not found.waiting
    assert list(schedules.rglob("report.html")) == [schedules / "report.html"]
    assert "steps" not in vars(found.runs[names[0]])  # The tables have not been kept.
    for name, row in spreadsheet(schedules).items():
        run = sgdstudy.load(schedules / name)
        assert float(row["suboptimality"]) == run.steps["suboptimality"].iloc[-1]
        assert float(row["schedule.lr"]) == run.steps["lr"][0]
        assert {f"verdict.{c['id']}": c["verdict"] for c in run.summary["claims"]}.items() <= row.items()
        pd.testing.assert_frame_equal(found.runs[name].steps, run.steps)
    assert run.summary["claims"]


def test_a_run_of_a_sweep_is_repeated_by_its_command(schedules):
    run = sgdstudy.load(schedules / "schedule=poly,seed=1")
    assert command(*shlex.split(run.summary["command"])[2:], "report=false", "hydra.run.dir=alone") == 0
    assert_same_tables("alone", run)


def test_hparams_shows_every_run_key_and_final_metric(schedules):
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(schedules)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(schedules))
    context = RequestContext(), backend_context.Context(TBContext(data_provider=provider)), ""
    experiment = get_experiment.Handler(*context, api_pb2.GetExperimentRequest()).run()
    columns = [column.name for column in experiment.hparam_infos]
    assert [metric.name.tag for metric in experiment.metric_infos][:2] == ["objective/suboptimality", "objective/loss"]

    request = api_pb2.ListSessionGroupsRequest(slice_size=100, allowed_statuses=api_pb2.Status.values())
    shown = {}
    for group in list_session_groups.Handler(*context, request).run().session_groups:
        name = f"schedule={group.hparams['schedule'].string_value},seed={group.hparams['seed'].number_value:g}"
        assert set(group.hparams) == set(columns) and len(group.metric_values) == len(experiment.metric_infos)
        assert ("power=" in group.hparams["schedule.options"].string_value) == ("poly" in name)
        shown[name] = {m.name.tag: m.value for m in group.metric_values}["objective/suboptimality"]
    finals = {name: run.final("suboptimality")[0] for name, run in sgdstudy.load(schedules).runs.items()}
    assert shown == pytest.approx(finals, rel=1e-6)


def test_crashed_runs_are_named_and_only_they_run_again(capsys):
    arguments = ["-m", *SMALL, "batch=0,2,4", "schedule.lr=0.01,1000", "hydra.sweep.dir=./s"]
    assert command(*arguments, *with_callback("Crash", batch=2)) == 1
    found, printed = sgdstudy.load("s"), capsys.readouterr()
    assert list(found.table["status"]) == ["crashed", "crashed", "crashed", "crashed", "finished", "diverged"]
    assert found.failures["batch=2,schedule.lr=0.01"] == "RuntimeError: the callback broke"
    assert found.failures["batch=0,schedule.lr=0.01"].startswith("batch=0 is not allowed")
    assert "on_train_start" in Path("s/batch=2,schedule.lr=0.01/error.txt").read_text()
    assert all(name in printed.err for name in found.failures) and "Traceback" not in printed.out + printed.err
    assert len(printed.out.splitlines()) <= 6 + 6 and printed.out.count("tensorboard --logdir") == 1
    assert spreadsheet("s")["batch=4,schedule.lr=1000"]["suboptimality"] == ""

    assert command(*arguments, "batch=2,4", *with_callback("Witness")) == 0
    assert [path.parent.name[:7] for path in Path("s").glob("*/witness")] == ["batch=2"] * 2
    assert [name[:7] for name in sgdstudy.load("s").failures] == ["batch=0"] * 2


def test_a_refused_command_keeps_the_finished_runs():
    arguments = ["-m", *SMALL, "batch=2,4", "hydra.sweep.dir=s"]
    assert command(*arguments) == 0
    assert command(*arguments, "sampling=shuffle") == 1
    found = sgdstudy.load("s")
    assert list(found.runs) == list(found.failures) == ["batch=2", "batch=4"]
    assert command(*arguments) == 0 and not sgdstudy.load("s").failures


def test_a_run_that_another_process_writes_is_left_alone():
    with disk.claim(Path("s/batch=2")):
        assert command("-m", *SMALL, "batch=2,4", "hydra.sweep.dir=s") == 1
    assert sgdstudy.load("s").waiting == ["batch=2"]
    with disk.claim(Path("s")):
        assert "Another process is writing" in command("-m", *SMALL, "batch=2,4", "hydra.sweep.dir=s")


def test_a_stopped_sweep_prints_the_command_that_resumes_it(capsys):
    stopper = with_callback("Signal", numbers="[15]")
    assert command("-m", *BLOCKS, "batch=2,4", *stopper, program="/bin/sgdstudy-train") == 128 + signal.SIGTERM
    program, *resume = shlex.split(capsys.readouterr().err.splitlines()[-1])
    (folder,) = Path("outputs").iterdir()
    assert program == "sgdstudy-train" and folder.name.startswith("sweep-batch-")
    assert list(sgdstudy.load(folder).table["status"]) == ["interrupted", "waiting"]
    assert command(*(word for word in resume if word not in stopper)) == 0
    assert list(sgdstudy.load(folder).table["status"]) == ["finished", "finished"]


def test_workers_share_the_cores_and_gpus_and_save_when_stopped(tmp_path):
    arguments = ["-m", *BLOCKS, "device=auto", "batch=2,4,8", "hydra.sweep.dir=s"]
    held = with_callback("Witness", hold=True)
    gpus = {"CUDA_VISIBLE_DEVICES": "14,17", "OMP_NUM_THREADS": "64"}  # No machine has these.
    process = start(tmp_path / "log", *arguments, "cluster=local", *held, **gpus)
    wait_for(lambda: (witnessed("s/batch=2") and witnessed("s/batch=4")) or not process.is_alive())
    os.kill(process.pid, signal.SIGTERM)
    assert status_of(process) == 128 + signal.SIGTERM, (tmp_path / "log").read_text()
    seen = witnessed("s/batch=2") + witnessed("s/batch=4")
    assert sorted(each["gpus"] for each in seen) == ["14", "17"]
    assert {each["threads"] for each in seen} == {max(1, cpu_count() // 2)}
    assert list(sgdstudy.load("s").table["status"]) == ["interrupted", "interrupted", "waiting"]

    assert command(*arguments, "device=cpu", "cluster=local", "cluster.workers=1", *with_callback("Witness")) == 0
    assert [witnessed(f"s/batch={batch}")[-1]["start"] for batch in (2, 4, 8)] == [1024, 1024, 0]


def test_a_sweep_loads_its_data_once(monkeypatch):
    loads, load = [], data.load
    monkeypatch.setattr(data, "load", lambda *args, **options: loads.append(1) or load(*args, **options))
    build.cached_problem.cache_clear()
    assert command("-m", *SMALL, "batch=2,4,8") == 0
    assert len(loads) == 1


def test_two_sweeps_of_one_second_are_both_whole(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert command("-m", *SMALL, "batch=2") == command("-m", *SMALL, "batch=4") == 0
    assert sorted(sgdstudy.load(folder).table["batch"][0] for folder in Path("outputs").iterdir()) == [2, 4]


def test_a_key_of_the_swept_options_can_be_set(monkeypatch):
    grids = []
    monkeypatch.setattr(sweep, "launch", lambda command, grid, place: grids.append(grid) or [None, None])
    command("-m", "problem=mlp,cnn", "problem.hidden=[8]", "hydra.sweep.subdir=${hydra.job.num}")
    assert grids[0].choices == {"0": {"problem": "mlp"}, "1": {"problem": "cnn"}}


def test_folder_names_are_readable_safe_and_distinct():
    assert run_name({"schedule": "sqrt", "batch": "8"}) == "batch=8,schedule=sqrt"
    values = [
        "a/x.csv",
        "b/x.csv",
        "x.csv",
        "X.csv",
        "'x .csv'",
        "x_.csv",
        "../..",
        "[1,2]",
        "[1_2]",
        "é" * 300,
    ]
    names = [run_name({f"data.path{i}": value for i in range(4)}) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert not any(set(name) & set("/\\ '[]:*") or len(name.encode()) > 200 for name in names)
    assert names[0].startswith("data.path0=x.csv")


def test_odd_paths_work_and_text_stays_text():
    for path, target in (("a b/x.csv", "=1+1"), ("é,c/x.csv", "=1+1")):
        Path(path).parent.mkdir()
        Path(path).write_text(f"u,{target}\n" + "".join(f"{i},{i * i % 7}\n" for i in range(20)))
    paths = 'data.path="a b/x.csv","é,c/x.csv"'
    assert command("-m", *SMALL, "data=file", paths, 'data.target="=1+1"', 'hydra.sweep.dir="s (1)"') == 0
    rows = list(spreadsheet("s (1)").values())
    assert [row["data.path"] for row in rows] == ["a b/x.csv", "é,c/x.csv"]
    assert rows[0]["data.target"] == "'=1+1" and rows[0]["batch"] == "64"


def test_the_report_command_reads_what_is_there(schedules, monkeypatch):
    monkeypatch.undo()
    copy = Path(shutil.copytree(schedules, schedules.with_name("damaged")))
    (copy / "report.html").unlink()
    (copy / "schedule=poly,seed=0/steps.parquet").write_bytes(b"PAR1")
    (copy / "schedule=poly,seed=1/summary.json").write_text("{")
    shutil.rmtree(copy / "schedule=staged,seed=0")
    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", str(copy)])
    report.main()
    statuses = [row["status"] for row in spreadsheet(copy).values()]
    assert statuses == ["finished", "finished", "unreadable", "unreadable", "waiting", "finished"]
    assert "steps.parquet cannot be read" in (copy / "report.html").read_text()

    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", str(copy / "schedule=constant,seed=0")])
    report.main()
    assert (copy / "schedule=constant,seed=0/report.html").exists()
    (copy / "sweep.json").unlink()
    assert sgdstudy.load(copy).swept == ["schedule", "seed"]
    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", str(copy / "schedule=constant,seed=0/tensorboard")])
    with pytest.raises(SystemExit, match="holds no run"):
        report.main()


def test_a_sweep_without_some_meters_still_has_its_report(monkeypatch, tmp_path):
    monkeypatch.undo()
    left_out = ["~callbacks.suboptimality", "~callbacks.gradient_variance"]
    assert command("-m", *SMALL, *left_out, "batch=2,4", "schedule.lr=0.01,900", f"hydra.sweep.dir={tmp_path}") == 0
    table = sgdstudy.load(tmp_path).table
    assert list(table["status"]) == ["finished", "diverged"] * 2 and "grad_norm_sq" in table and "loss" not in table
