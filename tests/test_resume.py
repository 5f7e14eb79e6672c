import errno
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from test_cli_helpers import BLOCKS, Signal, assert_same_tables, command, logged, start, status_of, wait_for

import sgdstudy
from sgdstudy import InputError, Interrupted, schedules
from sgdstudy.runs import folder as files
from sgdstudy.training import sizing

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 4))
Y = X @ RANDOM.normal(size=4) + RANDOM.normal(size=48)
PROBLEMS = {
    "ridge": sgdstudy.Ridge(X, Y, l2=0.1),
    "logistic": sgdstudy.Logistic(X, (Y > 0).astype(int), l2=0.1),
    "mlp": sgdstudy.MLP(X, (Y > 0).astype(int), hidden=[5]),
}
CASES = [
    ("ridge", {}),
    ("ridge", {"schedule": schedules.StagedBatch(0.05, stages=[20, 30]), "sampling": "distinct"}),
    ("logistic", {"sampling": "shuffle", "measure_every": 7, "schedule": schedules.Cosine(0.1, warmup=5)}),
    ("logistic", {"optimizer": "momentum"}),
    ("logistic", {"optimizer": "adam"}),
    ("logistic", {"optimizer": "svrg"}),
    (
        "logistic",
        {"optimizer": torch.optim.RMSprop, "schedule": schedules.Constant(0.01), "measure_every": 9},
    ),
    ("mlp", {"optimizer": "adam", "measure_every": 9}),
    ("logistic", {"loop": "plain", "seeds": 1, "optimizer": "momentum", "schedule": schedules.Sqrt(0.1)}),
    ("mlp", {"loop": "plain", "seeds": 1, "optimizer": "adam", "measure_every": 9}),
]


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(sizing, "block_ends", lambda cost, *_: [*range(37, len(cost) - 1, 37), len(cost)])


def train(out, problem="ridge", **settings):
    defaults = {"steps": 100, "seeds": 3, "batch": 4, "device": "cpu", "report": False}
    return sgdstudy.train(PROBLEMS.get(problem, problem), out=out, **defaults | settings)


def stopped(out, *problem, numbers=(signal.SIGTERM,), step=1, **settings):
    with pytest.raises(Interrupted) as caught:
        train(out, *problem, callbacks=[Signal(numbers, step)], **settings)
    return caught.value


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def assert_logged_once(folder, run):
    updates = run.steps["batch_loss"].dropna().astype("float32")
    assert logged(folder, "objective/batch_loss") == list(updates.items())


@pytest.mark.parametrize(("problem", "settings"), CASES)
def test_a_run_stopped_twice_equals_the_unbroken_one(tmp_path, short_blocks, problem, settings):
    whole = train(tmp_path / "whole", problem, **settings)
    out = tmp_path / "broken"
    for number, step in ((signal.SIGTERM, 37), (signal.SIGINT, 74)):
        assert stopped(out, problem, numbers=[number], **settings).signal == number
        saved = sgdstudy.load(out)
        assert (saved.status, len(saved.steps)) == ("interrupted", step)
    watch = Signal()
    run = train(out, problem, callbacks=[watch], **settings)
    assert watch.ends == [101]
    assert_same_tables(out, whole)
    assert_logged_once(out, whole)
    assert run.summary["claims"] == whole.summary["claims"]


@pytest.mark.parametrize("loop", [{}, {"loop": "plain", "seeds": 1}])
def test_a_kill_between_any_two_files_loses_nothing(tmp_path, short_blocks, monkeypatch, loop):
    """The folder is copied after each rename, through a run and then through its extension."""
    settings = {"schedule": schedules.Sqrt(0.1), "checkpoint_every": 0, "measure_every": 10, **loop}
    out, replace, copies = tmp_path / "run", Path.replace, []

    def replace_and_copy(draft, path):
        replace(draft, path)
        copies.append((shutil.copytree(out, tmp_path / str(len(copies))), steps))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        whole = {}
        for steps in (50, 90):
            whole[steps] = train(out, "logistic", steps=steps, **settings)
    assert len(copies) > 15
    for copy, steps in copies:
        if (copy / "summary.json").exists() and (seen := sgdstudy.load(copy)).status == "finished":
            assert_same_tables(copy, whole[seen.config["steps"]])
        train(copy, "logistic", steps=steps, **settings)
        assert_same_tables(copy, whole[steps])
        assert_logged_once(copy, whole[steps])


def test_real_signals_at_arbitrary_moments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [*BLOCKS, "steps=10000", "report=false", "checkpoint_every=0"]
    assert command(*arguments, "hydra.run.dir=whole") == 0
    checkpoint, log, delays = tmp_path / "run" / "checkpoint.pt", tmp_path / "log", random.Random(0)

    def version():
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0

    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        before, process = version(), start(log, *arguments, "hydra.run.dir=./run")
        wait_for(lambda: version() != before or not process.is_alive())  # noqa: B023
        time.sleep(delays.uniform(0, 0.03))
        os.kill(process.pid, number)
        assert status_of(process) == (-number if number == signal.SIGKILL else 128 + number), log.read_text()
        assert sgdstudy.load("run").status == "interrupted"
    assert "Traceback" not in log.read_text()
    assert command(*arguments, "hydra.run.dir=run") == 0
    assert_same_tables("run", sgdstudy.load("whole"))
    assert_logged_once("run", sgdstudy.load("whole"))


def test_a_signal_before_the_first_step_is_not_an_exit_with_status_0(tmp_path, short_blocks):
    class Early(Callback):
        def on_train_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        train(tmp_path, callbacks=[Early()])


def test_the_requeue_signal_counts_first_and_handlers_come_back(tmp_path, short_blocks):
    numbers = [signal.SIGTERM, signal.SIGUSR2, signal.SIGINT]
    before = [signal.getsignal(number) for number in numbers]
    assert stopped(tmp_path, numbers=numbers).signal == signal.SIGUSR2
    assert [signal.getsignal(number) for number in numbers] == before


def test_a_finished_run_is_left_alone(tmp_path):
    train(tmp_path)
    before, watch = contents(tmp_path), Signal()
    assert train(tmp_path, callbacks=[watch]).status == "finished"
    assert watch.ends == [] and contents(tmp_path) == before


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adam"}, {"loop": "plain", "seeds": 1}])
def test_more_steps_extend_a_run(tmp_path, short_blocks, monkeypatch, settings):
    monkeypatch.setattr(sizing, "CHEAP", 0)  # "auto" then measures rows that depend on the horizon.
    settings = {"schedule": schedules.Sqrt(0.1), **settings}
    short, watch = train(tmp_path, "logistic", steps=50, **settings), Signal()
    assert short.config["measure"]["every"] == "checkpoints"
    assert len(stopped(tmp_path, "logistic", **settings).run.steps) == 74
    longer = train(tmp_path, "logistic", callbacks=[watch], **settings)
    train(tmp_path, "logistic", callbacks=[watch], **settings)
    assert watch.ends == [101]
    pd.testing.assert_frame_equal(longer.steps[:50], short.steps[:50], check_exact=True)
    assert_logged_once(tmp_path, longer)

    whole = train(None, "logistic", measure_every=1, **settings)
    for name in ("lr", "samples", "batch_loss", "suboptimality", "averaged_suboptimality"):
        known = longer.steps[name][whole.steps[name].notna()].dropna()
        assert known.index[-1] >= 99
        np.testing.assert_allclose(known, whole.steps[name][known.index], rtol=1e-9)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"batch": 8}, "batch=4, and this one has batch=8"),
        ({}, {"seed": 1}, "seed=0"),
        ({}, {"steps": 50}, "steps=100"),
        ({}, {"problem": sgdstudy.Ridge(X, Y + 1e-9, l2=0.1)}, "fingerprint"),
        ({"measure_every": 5}, {"measure_every": 10, "steps": 200}, "measure.every=5"),
        ({"measure_every": 5}, {"measure_every": "auto"}, "measure.every=5"),
        ({"schedule": schedules.Cosine(0.1)}, {"steps": 200}, "depends on the horizon"),
        (
            {"schedule": lambda step: 0.1},
            {"schedule": lambda step: 0.1 / (1 + (step > 9))},
            "other step sizes",
        ),
    ],
)
def test_another_config_is_refused(tmp_path, first, second, message):
    train(tmp_path, **first)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        train(tmp_path, **first | second)
    assert contents(tmp_path) == before


def test_two_writers_cannot_share_a_run(tmp_path):
    class Intruder(Callback):
        def on_train_start(self, *_):
            with pytest.raises(InputError, match="Another process is writing"):
                train(tmp_path)
            self.tried = True

    assert train(tmp_path, callbacks=[intruder := Intruder()]).status == "finished" and intruder.tried


@pytest.mark.parametrize("room", range(4))
def test_a_full_disk_leaves_earlier_results_whole(tmp_path, monkeypatch, room):
    """The disk fills at each file of a save in turn."""
    schedule, synced = schedules.Sqrt(0.1), iter(range(room))
    train(tmp_path, schedule=schedule, steps=50)
    before = contents(tmp_path)

    def fsync(_):
        if next(synced, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space left.*Free some space"):
        patch.setattr(os, "fsync", fsync)
        train(tmp_path, schedule=schedule)
    assert contents(tmp_path) == before
    assert len(train(tmp_path, schedule=schedule).steps) == 101


def test_a_damaged_checkpoint_is_named_and_can_be_deleted(tmp_path, short_blocks):
    stopped(tmp_path)
    path = tmp_path / "checkpoint.pt"
    sound, theta = path.read_bytes(), files.load_checkpoint(tmp_path)["groups"][0]["theta"].numpy().tobytes()
    flipped = sound.replace(theta, bytes([theta[0] ^ 1]) + theta[1:])
    for damaged in (b"", sound[: len(sound) // 2], flipped):
        path.write_bytes(damaged)
        before = contents(tmp_path)
        with pytest.raises(InputError, match=r"checkpoint\.pt is damaged.*Delete the checkpoint"):
            train(tmp_path)
        assert contents(tmp_path) == before
    path.unlink()
    train(tmp_path)
    assert_same_tables(tmp_path, train(tmp_path / "whole"))


def test_a_run_that_saved_no_step_does_not_hold_its_folder(tmp_path):
    class Broken(Callback):
        def on_train_start(self, *_):
            raise RuntimeError

    with pytest.raises(RuntimeError):
        train(tmp_path, callbacks=[Broken()], seed=2)
    assert train(tmp_path, seed=3).status == "finished"
