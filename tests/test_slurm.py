"""Sweeps on a real Slurm. They need a default partition with a GPU, and a `tmp_path` that its nodes see."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from test_cli_helpers import BLOCKS, SCRIPT, assert_same_tables, command, wait_for, with_callback, witnessed

import sgdstudy


def slurm_answers():
    with suppress(OSError, subprocess.TimeoutExpired):
        probe = subprocess.run(["sinfo", "--noheader"], capture_output=True, timeout=5)
        return bool(shutil.which("sbatch") and probe.stdout) and probe.returncode == 0
    return False


@pytest.fixture(scope="module", autouse=True)
def slurm():
    if not slurm_answers():
        pytest.skip("there is no working sbatch")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@contextmanager
def submitted(*arguments):
    line = [sys.executable, SCRIPT, "-m", *arguments, "cluster=slurm", "cluster.cpus=1", "cluster.memory=1"]
    with subprocess.Popen([*line, "hydra.sweep.dir=s"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
            for job in Path("s/slurm").glob("[0-9]*"):
                subprocess.run(["scancel", "--quiet", job.name])


def test_requeued_jobs_finish_with_the_same_numbers():
    """One job is requeued by Slurm, as on preemption. The other gets the warning of its time limit."""
    names = ["batch=2", "batch=4"]
    with submitted(*BLOCKS, "batch=2,4", *with_callback("Witness", hold=True)) as process:
        interventions = {"batch=2": ["scontrol", "requeue"], "batch=4": ["scancel", "--signal=USR2"]}
        for name, intervention in interventions.items():
            wait_for(lambda: witnessed(f"s/{name}") or process.poll() is not None)  # noqa: B023
            subprocess.run([*intervention, witnessed(f"s/{name}")[0]["job"]], check=True)
        printed = process.communicate(timeout=400)[0]
    assert process.returncode == 0 and printed.count("finished") == 2
    assert Path("s/report.html").exists()

    assert command("-m", *BLOCKS, "batch=2,4", "hydra.sweep.dir=whole") == 0
    for name in names:
        attempts = witnessed(f"s/{name}")
        assert [attempt["start"] for attempt in attempts] == [0, 1024]
        assert all(attempt["gpus"].isdigit() and attempt["threads"] == 1 for attempt in attempts)
        assert_same_tables(f"s/{name}", sgdstudy.load(f"whole/{name}"))


def test_a_crashed_job_is_named_and_jobs_can_do_without_a_gpu():
    with submitted(*BLOCKS, "batch=0,4", "cluster.gpus=0", *with_callback("Witness")) as process:
        printed = process.communicate(timeout=400)[0]
    assert process.returncode == 1 and "batch=0  crashed" in printed
    assert list(sgdstudy.load("s").table["status"]) == ["crashed", "finished"]
    assert not witnessed("s/batch=4")[0]["gpus"]


def test_a_refusal_by_slurm_is_a_message():
    message = command("-m", "batch=2,4", "cluster=slurm", "cluster.partition=absent")
    assert "Slurm refused the jobs" in message and "absent" in message
    assert not list(Path().iterdir())
